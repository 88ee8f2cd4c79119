"""Names of columns and of levels that differ only in spelling, such as letter case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from bayesrobust.data.columns import COLUMN_NOTES_KEY, UNITS_KEY
from bayesrobust.data.design import Design
from bayesrobust.data.expression import is_global
from bayesrobust.data.messages import join_truncated

_MAX_REPORTED_LEVELS = 3
# A name in backticks, or a bare name that is neither a function nor a keyword argument.
_NAME_PATTERN = re.compile(r"`([^`]+)`|([\w.]++)(?!\s*(?:\(|=[^=]))")


def describe_spelling_variants(design: Design) -> Iterator[str]:
    """Yield a message for each factor with levels that are probably one level."""
    factors = design.encoder.levels | {group.name: group.levels for group in design.groups}
    for name, levels in factors.items():
        spellings = _group_spellings(level for level in levels if isinstance(level, str))
        if variants := [" and ".join(map(repr, s)) for s in spellings.values() if len(s) > 1]:
            yield (
                f"Levels of {name} differ only in letter case, spacing or a final period, and were "
                f"fitted separately: {join_truncated(variants, _MAX_REPORTED_LEVELS)}. If they "
                "are the same level, give them one spelling."
            )


def match_column_spelling(table: pd.DataFrame, texts: Iterable[str]) -> pd.DataFrame:
    """Rename columns to the spelling used in `texts`, which are formulas or column names.

    A column is renamed only if it and that name match each other and nothing else.
    """
    names = {
        name
        for text in texts
        for name in (text, *map("".join, _NAME_PATTERN.findall(text)))
        if not is_global(name, {})
    }
    requested = _group_spellings(names)
    new_names = {
        columns[0]: requested[key][0]
        for key, columns in _group_spellings(table.columns).items()
        if len(columns) == len(requested[key]) == 1 and columns != requested[key]
    }
    table = table.rename(columns=new_names)
    for key in table.attrs.keys() & {COLUMN_NOTES_KEY, UNITS_KEY}:
        table.attrs[key] = {new_names.get(k, k): value for k, value in table.attrs[key].items()}
    return table


def _group_spellings(names: Iterable[Any]) -> defaultdict[str, list[Any]]:
    groups = defaultdict(list)
    for name in names:
        words = unicodedata.normalize("NFKC", str(name)).casefold().split()
        groups[" ".join(words).removesuffix(".")].append(name)
    return groups
