"""Spreadsheet output, in which numbers stay numbers and text is never a formula."""

import csv
import io
import math

import pandas as pd

from bayesrobust.render.publication import Estimate, Number, PublicationTable

_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r\n])"
_COLUMN_WIDTH = 14  # in characters; enough for an unrounded number in Excel's General format


def escape_formulas(column: pd.Series) -> pd.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if column.dtype.kind in "biufM":
        return column
    return column.astype("str").str.replace(_FORMULA_PATTERN, r"'\1", regex=True)


def render_csv(table: PublicationTable) -> bytes:
    """Render the rows without the notes, with a UTF-8 byte-order mark for Excel."""
    cells = pd.DataFrame(_expand_numbers(table), dtype=object)
    cells = cells.mask(cells.map(lambda cell: isinstance(cell, str)), cells.apply(escape_formulas))
    text = cells.to_csv(
        header=False, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    return text.encode("utf-8-sig")


def render_excel(table: PublicationTable) -> bytes:
    from openpyxl import Workbook
    from openpyxl.styles import Font

    workbook, rows = Workbook(), _expand_numbers(table)
    sheet = workbook.active
    note_rows: list[list[str | float]] = [[note] for note in ("", *table.notes)]
    for i, row in enumerate(rows + note_rows, 1):
        for j, value in enumerate(row, 1):
            is_text = isinstance(value, str) or not math.isfinite(value)
            cell = sheet.cell(i, j, (str(value) or None) if is_text else value)
            if is_text:
                cell.data_type = "s"  # openpyxl takes text that starts with "=" for a formula
    for cell, column in zip(sheet[1], zip(*rows, strict=True), strict=True):
        cell.font = Font(bold=True)
        lengths = (len(value) + 2 for value in column if isinstance(value, str))
        sheet.column_dimensions[cell.column_letter].width = max(_COLUMN_WIDTH, *lengths)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def _expand_numbers(table: PublicationTable) -> list[list[str | float]]:
    """Give each fit three columns, for its unrounded estimates and their limits."""

    def expand_cell(cell: str) -> list[str | float]:
        if isinstance(cell, Estimate):
            return list(cell.values)
        return [cell.values[0] if isinstance(cell, Number) else cell, "", ""]

    corner, *names = table.header
    suffixes = ["", *(f" {label}" for label in table.interval_labels)]
    return [
        [corner or "term", *(name + suffix for name in names for suffix in suffixes)],
        *(
            [label, *(x for cell in cells for x in expand_cell(cell))]
            for label, *cells in table.rows
        ),
    ]
