"""One reader for each file format. Its keyword parameters are the options that it accepts."""

import importlib
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import IO, Any

import pandas as pd
import pyarrow.parquet as pq

from bayesrobust.data.cells import SAMPLE_ROWS, build_table, find_units
from bayesrobust.data.columns import COLUMN_NOTES_KEY, cast_categories_to_str, to_dataframe
from bayesrobust.data.delimited import SAMPLE_CHARACTERS, read_delimited_text
from bayesrobust.data.layout import find_first_full_row
from bayesrobust.data.messages import describe_choices
from bayesrobust.data.number_parsing import is_number
from bayesrobust.errors import InputError, require_memory

_SMALLER_TABLE_HELP = "Save only the rows and columns that the model uses."
# Excel's built-in date formats for East Asian and Thai locales, which openpyxl reads as numbers.
_LOCALE_DATE_IDS = frozenset([*range(27, 37), *range(50, 59), *range(71, 82)])
_XPORT_ZERO = 16.0**-65  # what pandas makes of a zero in a SAS transport file
_VIZIER_SIGNATURE = re.compile(r"^#\s+VizieR Astronomical Server", re.MULTILINE)
# The line of names, an optional line of units, and dashes between separators.
_VIZIER_HEADER = re.compile(r"^(.+\n)(?:.*\n)?-+(?:([\t;|])[-\t;|]+)?\n", re.MULTILINE)


def get_reader(name: str) -> Callable[..., pd.DataFrame]:
    """Return the reader for the file name `name`. The default is delimited text."""
    if name.lower().endswith((".xls", ".xlsb", ".ods", ".numbers", ".rds", ".rdata")):
        raise InputError("its format is unsupported. Save it as .xlsx or .csv.")
    matches = (reader for suffixes, reader in _READERS.items() if name.lower().endswith(suffixes))
    return next(matches, _read_text)


def _read_text(
    source: IO[bytes],
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    skip_rows: int | None = None,
) -> pd.DataFrame:
    text = io.TextIOWrapper(source, encoding).read().removeprefix("\ufeff")
    if skip_rows is None and _VIZIER_SIGNATURE.search(text, 0, SAMPLE_CHARACTERS):
        text, separator = _strip_vizier_metadata(text)
        decimal, skip_rows = ".", 0
    return read_delimited_text(text, separator, decimal, skip_rows)


def _strip_vizier_metadata(text: str) -> tuple[str, str]:
    """Return the names and rows of a VizieR export, and their separator."""
    text = re.sub(r"(?m)^#.*\n?", "", text)
    header = _VIZIER_HEADER.search(text)
    if header is None or re.search(r"(?m)^---[-\t;|]*$", text[header.end() :]):
        raise InputError("a VizieR export must hold one table, as separated values.")
    return header[1] + text[header.end() :], header[2] or "\t"


def _read_excel(
    source: IO[bytes],
    sheet: str | None = None,
    decimal: str | None = None,
    skip_rows: int | None = None,
) -> pd.DataFrame:
    import openpyxl

    workbook = openpyxl.load_workbook(source, read_only=True, data_only=True)
    if sheet is None:
        names = [
            worksheet.title
            for worksheet in workbook.worksheets
            if worksheet.sheet_state == "visible" and _has_numbers(worksheet)
        ] or [worksheet.title for worksheet in workbook if any(_iter_nonempty_rows(worksheet))]
        if len(names) > 1:
            raise InputError(f"choose among {describe_choices(names)} with the sheet option.")
        sheet = (names or workbook.sheetnames)[0]
    if sheet not in workbook.sheetnames:
        choices = describe_choices(workbook.sheetnames)
        raise InputError(f"it has no sheet {sheet!r}, only {choices}.")
    rows = list(_iter_nonempty_rows(workbook[sheet], skip_rows or 0))
    require_memory("sheet", len(rows) * len(set().union(*rows)), _SMALLER_TABLE_HELP)
    cells = pd.DataFrame(rows, dtype=object).sort_index(axis=1).fillna("")
    if cells.empty:
        raise InputError("it is empty.")
    sample = cells.head(SAMPLE_ROWS).astype("str").to_numpy().tolist()
    index = find_first_full_row(sample) if skip_rows is None else 0
    units, skipped_count = find_units(sample[index + 1 :])
    body = cells.iloc[index + 1 + skipped_count :]
    return build_table(sample[index], units, body, decimal, ".", skip_rows is not None)


def _has_numbers(worksheet: Any) -> bool:
    """Return whether a sheet may hold data, rather than only notes."""
    rows = _iter_nonempty_rows(worksheet)
    return any(is_number(str(cell)) for row in rows for cell in row.values())


def _iter_nonempty_rows(worksheet: Any, skip_rows: int = 0) -> Iterator[dict[int, Any]]:
    """Yield the values of each row by column index, so that a distant cell adds one column."""
    worksheet.reset_dimensions()  # the stored ones may be wrong, or include formatted blank cells
    for row in worksheet.iter_rows(min_row=skip_rows + 1):
        if values := {i: _read_cell(cell) for i, cell in enumerate(row) if cell.value is not None}:
            yield values


def _read_cell(cell: Any) -> Any:
    """Return a cell's value. A number is a date only if the cell has a date format."""
    if cell.data_type == "n" and cell.has_style and cell.style_array.numFmtId in _LOCALE_DATE_IDS:
        from openpyxl.utils.datetime import from_excel

        return from_excel(cell.value, cell.parent.parent.epoch)
    return cell.value


def _read_parquet(source: Any) -> pd.DataFrame:
    dataset = pq.ParquetDataset(source)
    row_count = sum(fragment.count_rows() for fragment in dataset.fragments)
    require_memory("table", row_count * len(dataset.schema), _SMALLER_TABLE_HELP)
    polars_categoricals = [
        field.name
        for field in dataset.schema
        if any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())
    ]
    return cast_categories_to_str(pd.read_parquet(source), polars_categoricals)


def _read_stata(source: io.BytesIO) -> pd.DataFrame:
    codes = pd.read_stata(io.BytesIO(source.getvalue()), convert_categoricals=False)
    return _apply_value_labels(codes, pd.read_stata(source))


def _read_spss(source: io.BytesIO) -> pd.DataFrame:
    pyreadstat = _import_extra("pyreadstat", "spss")
    codes, metadata = pyreadstat.read_sav(source)
    return _apply_value_labels(codes, pyreadstat.set_value_labels(codes, metadata))


def _apply_value_labels(codes: pd.DataFrame, labelled: pd.DataFrame) -> pd.DataFrame:
    """Make a factor, with levels in code order, of each column whose values all have labels.

    Any other column keeps its codes, since labels also mark the ends of a numeric scale.
    """
    for name in labelled.select_dtypes("category"):
        levels = labelled[name][codes[name].sort_values().index].dropna().unique().tolist()
        labels = [level for level in levels if isinstance(level, str)]
        if labels == levels:
            codes[name] = pd.Categorical(labelled[name].astype(object), levels)
        elif labels:
            codes.attrs.setdefault(COLUMN_NOTES_KEY, {})[name] = (
                f"Column {name!r} was read as numbers, including the codes labelled "
                f"{describe_choices(labels)}, since its other values have no label."
            )
    return codes


def _read_sas(source: IO[bytes], encoding: str = "infer") -> pd.DataFrame:
    return pd.read_sas(source, format="sas7bdat", encoding=encoding)


def _read_sas_transport(source: IO[bytes], encoding: str = "utf-8") -> pd.DataFrame:
    return pd.read_sas(source, format="xport", encoding=encoding).replace(_XPORT_ZERO, 0.0)


def _read_astropy(format_name: str, source: IO[bytes]) -> pd.DataFrame:
    table_module = _import_extra("astropy.table", "astronomy")
    return to_dataframe(table_module.Table.read(source, format=format_name), "it")


def _import_extra(module_name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"its format needs {module_name.partition('.')[0]}. Install it with "
            f'pip install "bayesrobust[{extra}]".'
        ) from error


_READERS: dict[tuple[str, ...], Callable[..., pd.DataFrame]] = {
    (".xlsx", ".xlsm"): _read_excel,
    (".parquet", ".pq"): _read_parquet,
    (".dta",): _read_stata,
    (".sas7bdat",): _read_sas,
    (".xpt",): _read_sas_transport,
    (".sav", ".zsav"): _read_spss,
    (".fits", ".fit", ".fts"): partial(_read_astropy, "fits"),
    (".ecsv",): partial(_read_astropy, "ascii.ecsv"),
    (".vot", ".votable", ".xml"): partial(_read_astropy, "votable"),
    (".mrt", "_mrt.txt"): partial(_read_astropy, "ascii.mrt"),
}
