"""Parse numbers written with a decimal point or comma and optional thousands separators.

pandas' ``thousands=`` option deletes the separator wherever it stands, so that "1,5" becomes 15.
The patterns here accept it only between groups of three digits.
"""

import re

import numpy as np
import pandas as pd

from bayesrobust.data.columns import MAX_EXACT_INTEGER
from bayesrobust.data.text_columns import NA_STRINGS
from bayesrobust.errors import InputError

_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS_SEPARATORS = " '\u00a0\u202f"
_NUMBER_PATTERNS = {
    mark: rf"[-+]?(?:(?:[1-9][0-9]{{0,2}}(?:[{other}{_THOUSANDS_SEPARATORS}][0-9]{{3}})+|[0-9]+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    for mark, other in _OTHER_MARK.items()
}
_ANY_NUMBER = re.compile("|".join(_NUMBER_PATTERNS.values()))
_PRECHECK_ROWS = 20  # cells matched first, to reject a non-numeric column quickly


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number under either decimal mark."""
    return bool(_ANY_NUMBER.fullmatch(cell.strip().replace("\u2212", "-")))


def find_decimal_mark(rows: list[list[str]], default: str | None) -> str | None:
    """Return the mark of the cells that are valid under only one, or None if they disagree."""
    cells = pd.Series([cell.strip() for row in rows for cell in row], dtype="str")
    is_valid = {mark: cells.str.fullmatch(pattern) for mark, pattern in _NUMBER_PATTERNS.items()}
    marks = [mark for mark, other in _OTHER_MARK.items() if any(is_valid[mark] & ~is_valid[other])]
    return None if len(marks) > 1 else next(iter(marks), default)


def parse_numeric_columns(
    table: pd.DataFrame, decimal: str | None, default_mark: str | None
) -> pd.DataFrame:
    """Convert, in place, the columns whose text is only numbers or only true and false.

    If `decimal` is None, a column that is valid under both marks uses its symbol as the unambiguous
    columns do. If there are none, the mark is `default_mark`.
    """
    candidates: dict[int, tuple[pd.Series, list[str]]] = {}
    for index, (_, column) in enumerate(table.items()):
        is_mixed = column.dtype == object  # a worksheet's column of text and typed cells
        if column.dtype.kind in "iuf":
            table.isetitem(index, _to_numpy_dtype(column))
        if column.dtype.kind != "O":
            continue
        text = column[column.map(type).isin([str])].astype("str") if is_mixed else column.dropna()
        text = text.str.lower().str.replace("\u2212", "-")
        text = text[~text.isin(NA_STRINGS)]
        if marks := [m for m in decimal or ".," if _match_all_cells(text, _NUMBER_PATTERNS[m])]:
            candidates[index] = text, marks
        elif not is_mixed and _match_all_cells(text, "true|false"):
            table.isetitem(index, (text == "true").astype("boolean").reindex(table.index))

    resolved = [(text, marks[0]) for text, marks in candidates.values() if len(marks) == 1]
    for index, (text, marks) in candidates.items():
        mark = marks[0] if len(marks) == 1 else _resolve_mark(text, resolved, default_mark)
        numbers, column = _parse_numbers(text, mark).reindex(table.index), table.iloc[:, index]
        if column.dtype == object:
            numbers = column.mask(column.map(type).isin([str]), numbers).infer_objects()
        table.isetitem(index, numbers)
    return table


def _parse_numbers(text: pd.Series, mark: str) -> pd.Series:
    digits = text.str.replace(f"[{_OTHER_MARK[mark]}{_THOUSANDS_SEPARATORS}]", "", regex=True)
    return _to_numpy_dtype(pd.to_numeric(digits.str.replace(mark, ".")))


def _to_numpy_dtype(numbers: pd.Series) -> pd.Series:
    """Convert to int64 or float64. Integers that a float would round are kept apart as text."""
    floats = numbers.astype(np.float64)
    if numbers.dtype.kind != "f" and floats.abs().max() >= MAX_EXACT_INTEGER:
        return numbers.astype("str")
    return floats if numbers.dtype.kind == "f" or floats.hasnans else numbers.astype(np.int64)


def _match_all_cells(cells: pd.Series, pattern: str) -> bool:
    return all(part.str.fullmatch(pattern).all() for part in (cells.head(_PRECHECK_ROWS), cells))


def _resolve_mark(
    text: pd.Series, resolved: list[tuple[pd.Series, str]], default_mark: str | None
) -> str:
    """Return the decimal mark of a column such as "1,234", given the `resolved` columns' marks."""
    if (cells_with_symbol := text[text.str.contains("[.,]")]).empty:
        return "."
    value = cells_with_symbol.iloc[0]
    symbol = "." if "." in value else ","
    marks = {mark for _, mark in resolved} or set(default_mark or "")
    if len(marks) == 1 and (
        symbol in marks
        or any(cells.str.contains(symbol, regex=False).any() for cells, _ in resolved)
    ):
        return marks.pop()
    raise InputError(
        f"column {text.name!r} has {value!r}, which could mean {value.replace(symbol, '')} or "
        f"about {value.partition(symbol)[0]}. Give the decimal option, as '.' or ','."
    )
