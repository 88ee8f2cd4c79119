"""Build a table from the cells of a text file or a worksheet."""

import re
import unicodedata
from itertools import zip_longest

import pandas as pd

from bayesrobust.data.columns import NOTES_KEY
from bayesrobust.data.layout import Rows
from bayesrobust.data.messages import describe_choices
from bayesrobust.data.number_parsing import is_number, parse_numeric_columns
from bayesrobust.data.text_columns import NA_STRINGS, NUMBER_LIKE_PATTERN, SHEET_ERRORS
from bayesrobust.errors import InputError

MISSING_TEXT = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", *SHEET_ERRORS)
_TOTAL_ROW_PATTERN = r"(?i)(?:grand |sub)?totals?:?|sum:?|average:?|mean:?"
SAMPLE_ROWS = 200  # rows examined to find a worksheet's header, or a row of units


def build_table(
    header: list[str],
    units: list[str],
    body: pd.DataFrame,
    decimal: str | None,
    default_mark: str | None,
    is_header_explicit: bool,
) -> pd.DataFrame:
    """Name the columns of `body`, drop blank rows and unnamed blank columns, and parse numbers.

    `decimal` and `default_mark` are as in `parse_numeric_columns`.
    """
    names = pd.Index([unicodedata.normalize("NFC", " ".join(cell.split())) for cell in header])
    if not is_header_explicit and all(is_number(name) for name in names if name):
        raise InputError(
            f"the first row holds numbers ({describe_choices(names, 3)}) where names should be. "
            "Add a header, or give the number of rows above it with the skip-rows option."
        )
    if body.empty:
        raise InputError("it has no rows below its header.")
    table = body.apply(_clean_cells)
    table.columns = [name or f"column_{i + 1}" for i, name in zip(body, names, strict=True)]
    is_present = table.notna()
    table = table.loc[is_present.any(axis=1), (names != "") | is_present.any().to_numpy()]
    _reject_total_row(table)
    table = parse_numeric_columns(table.reset_index(drop=True), decimal, default_mark)
    if units:
        note = f"The row below the header was left out as units: {describe_choices(units)}."
        table.attrs[NOTES_KEY] = [note]
    return table


def find_units(rows: Rows) -> tuple[list[str], int]:
    """Return the units that start `rows`, if any, and the number of rows to skip for them.

    Units are text above mostly numeric columns, in a row that has no number.
    """
    index = next((index for index, row in enumerate(rows) if any(row)), 0)
    sample = [[cell.strip() for cell in row] for row in rows[index:][:SAMPLE_ROWS]] or [[]]
    if any(is_number(cell) or re.fullmatch(NUMBER_LIKE_PATTERN, cell) for cell in sample[0]):
        return [], 0
    units = []
    for unit, *column in zip_longest(*sample, fillvalue=""):
        nonmissing_cells = [cell for cell in column if cell.lower() not in NA_STRINGS]
        is_numeric = 2 * sum(map(is_number, nonmissing_cells)) > len(nonmissing_cells)
        if is_numeric and unit.lower() not in NA_STRINGS:
            units.append(unit)
    return units, index + 1 if units else 0


def _clean_cells(column: pd.Series) -> pd.Series:
    """Strip whitespace from text cells, and mask those in `MISSING_TEXT`."""
    if column.dtype.kind != "O":
        return column
    if column.dtype == object:
        column = column.map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
        return column.mask(column.isin(MISSING_TEXT)).infer_objects()
    column = column.astype("str").str.strip()
    return column.mask(column.isin(MISSING_TEXT))


def _reject_total_row(table: pd.DataFrame) -> None:
    """Raise if the last row starts with a label such as "Total" that no other row has."""
    if table.empty:
        return
    last_row = table.iloc[-1]
    index = int(last_row.notna().argmax())
    label = str(last_row.iloc[index])
    if re.fullmatch(_TOTAL_ROW_PATTERN, label) and (table.iloc[:, index] == label).sum() == 1:
        raise InputError(
            f"the last row starts with {label!r}, so it looks like a summary of the others. "
            "Delete it or, if it is data, rename it."
        )
