"""Formatting helpers for error messages and notes about the input."""

import difflib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.errors import InputError


def describe_rows(labels: Any, max_count: int = 5) -> str:
    """Format up to `max_count` row labels, as in "row 3" or "rows 3, 7 and 2 more"."""
    names = [str(label) for label in islice(labels, max_count)]
    if len(labels) > max_count:
        names.append(f"{len(labels) - max_count:,} more")
    if len(names) < 2:
        return f"row {names[0]}" if names else "no rows"
    return f"rows {', '.join(names[:-1])} and {names[-1]}"


def describe_choices(choices: Iterable[Any], max_count: int = 12) -> str:
    """Format up to `max_count` choices as a comma-separated list of their reprs."""
    return join_truncated([repr(name) for name in choices], max_count)


def join_truncated(names: Sequence[str], max_count: int = 8) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice closest to `name`, or "" if none is close."""
    by_casefold = {choice.strip().casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=1)
    return f" Did you mean {by_casefold[matches[0]]!r}?" if matches else ""


def raise_for_invalid_rows(
    is_invalid: np.ndarray, values: Any, labels: pd.Index, subject: str, remedy: str
) -> None:
    """Raise `InputError` with the first invalid value and the row labels, if any is invalid."""
    if is_invalid.any():
        value = np.asarray(values)[is_invalid][:1].tolist()[0]
        raise InputError(
            f"{subject} has {value!r} in {describe_rows(labels[is_invalid])}. {remedy}"
        )
