"""A table of estimates for publication, and its layout in documents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bayesrobust.render.tables import format_rounded
from bayesrobust.render.text import escape_unprintable


class Number(str):
    """Formatted numbers, which documents typeset with minus signs. ``values`` are unrounded."""

    values: tuple[float, ...]

    @classmethod
    def from_values(cls, text: str, *values: float) -> Self:
        number = cls(text)
        number.values = tuple(map(float, values))
        return number


class Estimate(Number):
    """The text "estimate [lower, upper]", whose ``values`` are those three numbers.

    ``is_slope`` is false for the intercept and for parameters such as sigma.
    """

    is_slope: bool

    @classmethod
    def from_interval(cls, values: Sequence[float], margin: float, is_slope: bool) -> Self:
        """Round ``values`` to the second significant digit of ``margin``."""
        cell = cls.from_values("{} [{}, {}]".format(*format_rounded(values, margin)), *values)
        cell.is_slope = is_slope
        return cell


class Interval(Number):
    """The text "[lower, upper]", which documents set in smaller type beneath its estimate."""


@dataclass(frozen=True)
class PublicationTable:
    """A table whose rows each start with a label. A cell is an `Estimate`, a `Number` or text.

    ``interval_labels`` name the limits of the estimates, such as "2.5%" and "97.5%".
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]
    interval_labels: Sequence[str]

    @property
    def sections(self) -> list[list[Sequence[str]]]:
        """The rows up to the last with an estimate, and the remaining rows, where not empty."""
        end = max((k + 1 for k, row in enumerate(self.rows) if _has_estimate(row)), default=0)
        return [list(rows) for rows in (self.rows[:end], self.rows[end:]) if rows]

    @property
    def stacked_sections(self) -> list[list[Sequence[str]]]:
        """`sections`, with the intervals in a row beneath their estimates."""
        return [[line for row in rows for line in _stack_row(row)] for rows in self.sections]


def _has_estimate(row: Sequence[str]) -> bool:
    return any(isinstance(cell, Estimate) for cell in row)


def _stack_row(row: Sequence[str]) -> list[Sequence[str]]:
    if not _has_estimate(row):
        return [row]
    return list(zip(*map(_split_cell, row), strict=True))


def _split_cell(cell: str) -> tuple[str, str]:
    if not isinstance(cell, Estimate):
        return cell, ""
    estimate, interval = cell.split(" ", 1)
    return Number(estimate), Interval(interval)


def to_cell_text(value: object) -> str:
    """Convert ``value`` to one line of printable text, which every format can hold."""
    if isinstance(value, Number):
        return value
    return escape_unprintable(re.sub(r"\s", " ", str(value)))


def typeset_minus_signs(cell: str) -> str:
    return cell.replace("-", "\N{MINUS SIGN}") if isinstance(cell, Number) else cell
