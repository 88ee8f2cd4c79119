"""Read delimited text with pandas, using the options that its first lines imply."""

import io

import pandas as pd

from bayesrobust.data.cells import MISSING_TEXT, build_table, find_units
from bayesrobust.data.columns import NOTES_KEY
from bayesrobust.data.layout import WHITESPACE, Rows, find_header, find_separator, split_rows
from bayesrobust.data.number_parsing import find_decimal_mark, is_number
from bayesrobust.errors import InputError

SAMPLE_CHARACTERS = 100_000  # below the csv module's limit on one field
_QUOTES_HELP = (
    "Put quotes around text that holds the separator, or give the separator or skip-rows option."
)
_ROW_NAMES_NOTE = "The header has one name too few, so the first column was read as row names."


def read_delimited_text(
    text: str, separator: str | None, decimal: str | None, skip_rows: int | None
) -> pd.DataFrame:
    """Parse `text` as a table. The options are those of `read_table`."""
    if "\0" in text:
        raise InputError("it holds NUL characters. If it is UTF-16, give the encoding option.")
    if separator is not None and len(separator) != 1:
        raise InputError(f"the separator must be one character, not {separator!r}.")
    sample = text[: text.find("\n", SAMPLE_CHARACTERS) + 1 or None]
    separator = separator or find_separator(sample[:SAMPLE_CHARACTERS], skip_rows or 0)
    header, start = find_header(sample, separator, skip_rows)
    rows = split_rows(sample, separator)[start:]
    # In a comma-separated file, an extra field may be a decimal comma unless R quoted the names.
    names = _complete_header(header, rows, separator != "," or text.startswith('"'))
    for line_number, row in enumerate(rows, start + 1):
        if len(row) > len(names):
            raise InputError(
                f"Expected {len(names)} fields in line {line_number}, saw {len(row)}. "
                f"{_QUOTES_HELP}"
            )
    units, skipped_count = find_units(rows)
    rows = rows[skipped_count:]
    mark = decimal or find_decimal_mark(rows, None if separator == ";" else ".")
    # pandas parses the columns that start with numbers, and returns text where it cannot.
    number_columns = {i for row in rows for i, cell in enumerate(row) if mark and is_number(cell)}
    try:
        body = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if separator == WHITESPACE else separator,
            skiprows=start + skipped_count,
            names=range(len(names)),
            dtype={i: "str" for i in range(len(names)) if i not in number_columns},
            decimal=mark or ".",
            na_values=[cell for cell in MISSING_TEXT if cell or separator != WHITESPACE],
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
            dtype_backend="numpy_nullable",  # keeps integers exact beside missing values
        )
    except pd.errors.ParserError as error:
        raise InputError(
            f"{str(error).rpartition('error: ')[2].strip()}. {_QUOTES_HELP}"
        ) from error
    if separator == WHITESPACE:
        _require_complete_rows(body)
    table = build_table(names, units, body, decimal, mark, skip_rows is not None)
    if names == ["", *header]:
        table.attrs.setdefault(NOTES_KEY, []).append(_ROW_NAMES_NOTE)
    return table


def _complete_header(header: list[str], rows: Rows, allows_row_names: bool) -> list[str]:
    """Pad a header that is one name short: for trailing separators, or for R's row names."""
    rows = [row for row in rows if any(row)]
    if {len(row) for row in rows} != {len(header) + 1}:
        return header
    if not any(row[-1] for row in rows):
        return [*header, ""]
    has_row_names = allows_row_names and len({row[0] for row in rows}) == len(rows)
    return ["", *header] if has_row_names else header


def _require_complete_rows(body: pd.DataFrame) -> None:
    """Raise for a short row, since whitespace does not show which value is missing."""
    if len(short_rows := body[body.iloc[:, -1].isin([""])]):
        line = " ".join(map(str, short_rows.iloc[0])).strip()
        raise InputError(
            f"the row {line!r} has fewer than {body.shape[1]} values. Between columns separated "
            "by spaces, write NA for a missing value. Otherwise give the separator option."
        )
