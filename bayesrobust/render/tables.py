"""Format-independent tables and overviews, and number formatting."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class DiagnosticMessages(Protocol):
    @property
    def headline(self) -> str: ...

    @property
    def cautions(self) -> Sequence[str]: ...

    @property
    def notes(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Table:
    """A titled table of strings. ``text_columns`` are left-aligned; the others hold numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Overview:
    """The printed summary of a model or a fit, with its fields in display order."""

    diagnostics: DiagnosticMessages | None
    title: str
    lines: Sequence[str]
    tables: Sequence[Table]


def format_interval_labels(ci_prob: float) -> list[str]:
    return [f"{50 * (1 + side * ci_prob):.6g}%" for side in (-1, 1)]


def format_rounded(values: Iterable[float], error: float) -> list[str]:
    """Format ``values`` to the decimal position of the second significant digit of ``error``."""
    if not 0 < error < math.inf:
        return [f"{value:.4g}" for value in values]
    exponent = math.floor(math.log10(error)) - 1

    def format_value(value: float) -> str:
        if -7 <= exponent <= 5 and abs(value) < 1e15:
            return f"{value:z.{max(0, -exponent)}f}"
        precision = int(np.clip(np.log10(abs(value) or error) - exponent, 1, 15))
        return f"{value:.{precision}e}"

    return [format_value(value) for value in values]


def format_count(number: Any, noun: str) -> str:
    suffix = "" if number == 1 else "s"
    return f"{number:,} {noun}{suffix}"
