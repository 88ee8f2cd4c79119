"""Parse a column of text as dates, numbers or categories."""

from typing import Literal

import numpy as np
import pandas as pd

from bayesrobust.data.messages import raise_for_invalid_rows
from bayesrobust.errors import InputError

# How a text column is parsed: as numbers, as category labels, or ("either") by its content.
type ColumnRole = Literal["number", "label", "either"]

SHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
NA_STRINGS = (
    "",
    "na",
    "n/a",
    "<na>",
    "nan",
    "null",
    "-",
    ".",
    "?",
    *map(str.lower, SHEET_ERRORS),
)
_INEQUALITY_SIGN = "[<>\u2264\u2265]=?"
# Formatted numbers, such as "1,5", "1 234", "$5", "5%", "<0.1" and "3.2 kg".
NUMBER_LIKE_PATTERN = (
    f"(?:{_INEQUALITY_SIGN}|[~(])?"
    "\\s*[-+\u2212]?[$€£]?\\s*[.,]?\\d[\\d.,' \u00a0\u202f]*(?:[eE][-+]?\\d+)?"
    "(?:\\s*[%$€£)]|\\s\\w{1,3})?"
)
_TIME = r"(?:[T ]\d\d?:\d\d.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
# The two unambiguous date formats: 2024/01/31, and 31 Jan 2024 or Jan 31, 2024.
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?" + _TIME
_NAMED_MONTH = rf"(?:\d\d?[- ]{_MONTH}|{_MONTH}[- ]\d\d?),?[- ]\d{{4}}{_TIME}"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.]\d{4}" + _TIME  # 31/01/2024 or 01/31/2024
_MONTH_COUNT = 12
_DATE_LIKE = (
    r"(?:(?:\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4})(?:[T ].*)?"
    f"|{_YEAR_FIRST}|{_NAMED_MONTH})"
)


def parse_text(column: pd.Series, name: str, role: ColumnRole, notes: list[str]) -> pd.Series:
    """Parse `column` according to `role` and content, and append to `notes` unless it is labels."""
    text = _FactorizedText(column, name)
    if role != "label" and _match_majority(text.values[text.is_present], _DATE_LIKE):
        return text.parse_dates(notes)
    # "<18" may be a censored number or the name of a level, so the other values decide.
    if role == "number" or (
        role == "either"
        and _match_majority(text.values[text.is_present & ~text.is_inequality], NUMBER_LIKE_PATTERN)
    ):
        return text.parse_numbers(role, notes)
    # Only an empty string counts as missing: "NA" and "None" are common names for a level.
    return text.expand_to_rows(pd.Categorical(text.values.where(text.values != "")))


class _FactorizedText:
    """The distinct ``values`` of a text column, stripped and normalized, so each is parsed once."""

    def __init__(self, column: pd.Series, name: str) -> None:
        self._column, self._name = column, name
        self._codes, unique_values = pd.factorize(column, use_na_sentinel=False)
        self.values = unique_values.fillna("").str.strip().str.normalize("NFC")
        self.is_present = ~self.values.str.lower().isin(NA_STRINGS)
        self.is_inequality = self.values.str.match(rf"{_INEQUALITY_SIGN}\s*[-+.\d]")

    def expand_to_rows(self, parsed_values: pd.Index | pd.Categorical) -> pd.Series:
        return pd.Series(parsed_values[self._codes], index=self._column.index)

    def parse_dates(self, notes: list[str]) -> pd.Series:
        text, name = self.values, self._name
        is_day_first = _infer_day_first(text)
        is_year_last = text.str.fullmatch(_YEAR_LAST) & (is_day_first is not None)
        needs_conversion = is_year_last | text.str.fullmatch(_NAMED_MONTH)
        self._reject_values(
            self.is_present & ~needs_conversion & ~text.str.fullmatch(_YEAR_FIRST),
            "looks like dates",
            "It is not a date, or its day, month or century is ambiguous. Write 2024-01-31 or "
            f"31 Jan 2024, convert with pandas.to_datetime, or use C({name}) for categories.",
        )
        order = f", {'day' if is_day_first else 'month'} first" if is_year_last.any() else ""
        notes.append(f"Column {name!r} held text, which was read as dates{order}.")
        if needs_conversion.any():
            non_iso_text = pd.Series(text.where(needs_conversion))
            dates = convert_to_datetime(non_iso_text, name, "mixed", bool(is_day_first))
            text = text.where(~needs_conversion, dates.astype("str"))
        return convert_to_datetime(self.expand_to_rows(text.where(self.is_present)), name)

    def parse_numbers(self, role: ColumnRole, notes: list[str]) -> pd.Series:
        alternative = f", or use C({self._name}) for categories." if role == "either" else "."
        self._reject_values(
            self.is_inequality,
            "must hold numbers",
            "For a censored response, write the number alone, put the < or > in a separate "
            f"column, and name that column in the censored option{alternative}",
        )
        self._reject_values(
            self.is_present & pd.to_numeric(self.values, errors="coerce").isna(),
            "must hold numbers",
            f"Write plain numbers with a decimal point{alternative}",
        )
        notes.append(f"Column {self._name!r} held text, which was read as numbers.")
        return self.expand_to_rows(self.values.where(self.is_present).astype(np.float64))

    def _reject_values(self, is_invalid: np.ndarray, problem: str, remedy: str) -> None:
        column, subject = self._column, f"Column {self._name!r} {problem} but"
        raise_for_invalid_rows(is_invalid[self._codes], column, column.index, subject, remedy)


def _match_majority(values: pd.Index, pattern: str) -> bool:
    return 2 * values.str.fullmatch(pattern).sum() >= max(1, len(values))


def convert_to_datetime(
    column: pd.Series, name: str, date_format: str = "ISO8601", is_day_first: bool = False
) -> pd.Series:
    try:
        return pd.to_datetime(column, format=date_format, dayfirst=is_day_first)
    except ValueError as error:
        reason = str(error).splitlines()[0].removesuffix(" You might want to try:").rstrip(".")
        raise InputError(
            f"Column {name!r} cannot be read as dates: {reason}. "
            "Convert it with pandas.to_datetime."
        ) from error


def _infer_day_first(text: pd.Index) -> bool | None:
    """Return whether dates such as 03/01/2024 start with the day, or None if that is ambiguous.

    The order is known if exactly one of the first two fields ever exceeds 12.
    """
    fields = text.str.extract(f"^{_YEAR_LAST}$").dropna().map(int)
    is_first_day, is_second_day = (fields > _MONTH_COUNT).any().tolist()
    return None if is_first_day == is_second_day else is_first_day
