"""Parse and validate the per-row options: error bars, weights, censoring, times and clusters."""

from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.columns import to_categorical, to_column
from bayesrobust.data.encoder import CompleteRows
from bayesrobust.data.formula import ParsedFormula
from bayesrobust.data.messages import describe_choices, describe_rows, raise_for_invalid_rows
from bayesrobust.data.text_columns import ColumnRole
from bayesrobust.errors import InputError

# What uses a column (an argument or a part of the formula), the column's name, and its role.
type ColumnUse = tuple[str, str, ColumnRole]

_CENSORING_CODES = {
    **dict.fromkeys(["-1", "-1.0", "upper", "left", "<"], -1),
    **dict.fromkeys(["0", "0.0", "none", "=", ""], 0),
    **dict.fromkeys(["1", "1.0", "+1", "lower", "right", ">"], 1),
}
_CENSORING_HELP = (
    "Write -1 or 'upper' for an upper limit, 1 or 'lower' for a lower limit, and 0 or 'none' "
    "for a measurement, as in numpy.where(is_upper_limit, -1, 0)."
)
_BOOLEAN_CODES = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0, "": 0}
_LABEL_OPTIONS = ("censored", "event", "trusted", "group", "cluster")
_NON_SCALAR_OPTIONS = (*_LABEL_OPTIONS, "autocorrelation")
# In these options a missing value means uncensored or not trusted, so the row is retained.
DEFAULTED_OPTIONS = ("censored", "trusted")
ROW_OPTIONS = ("yerr", "xerr", "xy_corr", "weights", "trials", *_NON_SCALAR_OPTIONS)


def normalize_row_options(
    keywords: Mapping[str, Any], index: pd.Index
) -> tuple[dict[str, Any], dict[str, pd.Series]]:
    """Replace each array or scalar per-row option by the name of a generated column.

    Return the options, and the generated columns, whose names have the form ``__yerr__``.
    """
    options = {key: value for key, value in keywords.items() if value is not None}
    generated_columns: dict[str, pd.Series] = {}

    def register_column(value: Any, argument: str, base_name: str) -> str:
        if isinstance(value, str):
            return value
        if np.isscalar(value) and (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or argument in _NON_SCALAR_OPTIONS
        ):
            raise InputError(f"{argument}={value!r} is not valid. Give a column name or an array.")
        generated_columns[f"__{base_name}__"] = to_column(value, index, argument)
        return f"__{base_name}__"

    _normalize_xy_corr(options)
    for key, value in list(options.items()):
        if key in ("xerr", "xy_corr"):
            options[key] = {
                term: register_column(values, f"{key}[{term!r}]", f"{key}_{term}")
                for term, values in value.items()
            }
        elif key == "autocorrelation" and isinstance(value, bool | np.bool_):
            options[key] = True
            if not value:
                del options[key]
        elif key == "yerr" and _is_asymmetric_pair(value, len(index)):
            sides = zip(value, ("yerr_minus", "yerr_plus"), strict=True)
            options[key] = [register_column(values, key, base_name) for values, base_name in sides]
        elif key in ROW_OPTIONS:
            options[key] = register_column(value, key, key)
    return options, generated_columns


def _is_asymmetric_pair(yerr: Any, row_count: int) -> bool:
    """Return whether `yerr` is a (minus, plus) pair, rather than the values of two rows."""
    if not (isinstance(yerr, tuple | list) or np.ndim(yerr) == 2) or len(yerr) != 2:
        return False
    return not all(isinstance(value, Real) for value in yerr) or (
        isinstance(yerr, tuple) and row_count != 2
    )


def get_yerr_columns(options: Mapping[str, Any]) -> list[str]:
    """Return the names of the ``yerr`` columns: none, one, or two if asymmetric."""
    names = options.get("yerr", [])
    return [names] if isinstance(names, str) else names


def _normalize_xy_corr(options: dict[str, Any]) -> None:
    """Validate ``xerr`` and ``xy_corr``, and convert ``xy_corr`` to a dict in place."""
    xerr = options.get("xerr", {})
    if not isinstance(xerr, Mapping):
        raise InputError("xerr must map predictors to error bars, as in xerr={'x': 'x_err'}.")
    if "xy_corr" not in options:
        return
    if not xerr or "yerr" not in options:
        raise InputError("xy_corr correlates the errors in x and y, so it needs xerr and yerr.")
    if not isinstance(options["xy_corr"], Mapping):
        if len(xerr) > 1:
            raise InputError(f"xy_corr must be a dict, since xerr has {describe_choices(xerr)}.")
        options["xy_corr"] = dict.fromkeys(xerr, options["xy_corr"])
    for term in options["xy_corr"]:
        if term not in xerr:
            raise InputError(f"xy_corr names {term!r}, but xerr has {describe_choices(xerr)}.")


def iter_option_columns(options: Mapping[str, Any]) -> Iterator[ColumnUse]:
    """Yield each use of a column in `options`."""
    for key, value in options.items():
        names = value.values() if isinstance(value, dict) else [value]
        for name in get_yerr_columns(options) if key == "yerr" else names:
            if key in ROW_OPTIONS and isinstance(name, str):
                yield key, name, "label" if key in _LABEL_OPTIONS else "number"


def validate_xerr_terms(
    xerr: Mapping[str, str], formula: ParsedFormula, numeric_names: Collection[str]
) -> None:
    """Raise unless each key of `xerr` enters `formula` only as an untransformed numeric term."""
    for name in xerr:
        term_labels = [
            ":".join(factor.label for factor in term)
            for term in formula.terms
            if any(name in dict(factor.iter_names()) for factor in term)
        ]
        if term_labels != [name] or name not in numeric_names:
            usage = (
                f"enters as {describe_choices(term_labels)}"
                if term_labels
                else "is not a predictor"
            )
            raise InputError(
                f"xerr names {name!r}, which must enter the formula only as one plain numeric "
                f"term, but it {usage}. Transform the column and its error bars before fitting."
            )


def read_numeric_options(options: Mapping[str, Any], rows: CompleteRows) -> dict[str, Any]:
    """Read the `Design` fields for error bars, correlations, weights and trials from `rows`."""

    def read_numbers(name: str, argument: str) -> tuple[np.ndarray, str]:
        subject = _describe_argument(argument, name)
        if rows.columns[name].dtype.kind in "bM":
            raise InputError(f"{subject} must hold numbers, not {rows.columns[name].dtype}.")
        return rows.values[name].to_numpy(np.float64, copy=True), subject

    def read_error_bars(name: str, argument: str) -> np.ndarray:
        values, subject = read_numbers(name, argument)
        remedy = "Error bars must be finite and not negative."
        raise_for_invalid_rows(
            (values < 0) | np.isinf(values), values, rows.labels, subject, remedy
        )
        return values

    def read_correlations(name: str, argument: str) -> np.ndarray:
        values, subject = read_numbers(name, argument)
        remedy = "Correlations must lie strictly between -1 and 1."
        raise_for_invalid_rows(np.abs(values) >= 1, values, rows.labels, subject, remedy)
        return values

    fields: dict[str, Any] = dict.fromkeys(["yerr", "yerr_asymmetry", "weights", "trials"])
    if (names := get_yerr_columns(options)) and all(name in rows.values for name in names):
        minus, plus = read_error_bars(names[0], "yerr"), read_error_bars(names[-1], "yerr")
        fields["yerr"] = minus + (plus - minus) / 2
        if names[1:]:
            fields["yerr_asymmetry"] = np.nan_to_num((plus - minus) / (plus + minus + 1e-300))
    for key, requirement in (("weights", "positive"), ("trials", "positive whole")):
        if options.get(key) in rows.values:
            values, subject = read_numbers(options[key], key)
            fields[key] = values
            is_invalid = (
                (values <= 0) | np.isinf(values) | ((key == "trials") & (np.floor(values) < values))
            )
            remedy = (
                f"The {key} must be {requirement} numbers. To exclude a row, drop it from the data."
            )
            raise_for_invalid_rows(is_invalid, values, rows.labels, subject, remedy)
    for key, read_values in (("xerr", read_error_bars), ("xy_corr", read_correlations)):
        fields[key] = {
            term: read_values(name, f"{key}[{term!r}]")
            for term, name in options.get(key, {}).items()
            if name in rows.values
        }
    if len(fields["xy_corr"]) > 1:
        total = np.square(list(fields["xy_corr"].values())).sum(axis=0)
        remedy = "It must be below 1, or the errors have no valid covariance."
        raise_for_invalid_rows(
            total >= 1, total, rows.labels, "The sum of squares of xy_corr", remedy
        )
    return fields


def add_constant_trials(frame: pd.DataFrame, name: str, trials: np.ndarray) -> pd.DataFrame:
    """Add the column `name` to the new rows `frame` if ``trials=`` was one number."""
    if name in frame or not _is_generated_column(name) or np.ptp(trials):
        return frame
    return frame.assign(**{name: trials[0]})


def read_censored(name: str | None, rows: CompleteRows) -> np.ndarray | None:
    """Read the column `name` as -1 (upper limit), 1 (lower limit) or 0 (uncensored)."""
    if name is None or name not in rows.columns:
        return None
    subject = _describe_argument("censored", name)
    if rows.columns[name].dtype.kind == "b":
        raise InputError(
            f"{subject} is boolean, so the censoring direction is unknown. {_CENSORING_HELP}"
        )
    return _map_to_codes(
        rows.columns[name], _CENSORING_CODES, rows.labels, subject, _CENSORING_HELP
    )


def find_censored_rows(column: pd.Series) -> np.ndarray:
    """Return the mask of censored rows, treating unrecognized values as uncensored."""
    codes, strings = _factorize_lowercase(column)
    return np.array([bool(_CENSORING_CODES.get(string)) for string in strings])[codes]


def impute_censored_yerr(
    yerr: np.ndarray, censored: np.ndarray, labels: pd.Index, notes: list[str]
) -> np.ndarray:
    """Replace a missing `yerr` in censored rows by the median of the uncensored rows."""
    is_missing = np.isnan(yerr)
    if not is_missing.any():
        return yerr
    median_yerr = np.median(yerr[censored == 0])
    notes.append(
        "Censored rows with no yerr were given the median yerr of the uncensored rows, "
        f"{median_yerr:.3g}: {describe_rows(labels[is_missing])}."
    )
    return np.where(is_missing, median_yerr, yerr)


def read_trusted(name: str | None, rows: CompleteRows) -> np.ndarray | None:
    """Read the column `name` as a mask of the rows known to be inliers."""
    if name is None or name not in rows.columns:
        return None
    remedy = "Give True or False for each row, as in data.index.isin(labels)."
    subject = _describe_argument("trusted", name)
    codes = _map_to_codes(rows.columns[name], _BOOLEAN_CODES, rows.labels, subject, remedy)
    return codes.astype(bool)


def read_event(name: str, column: pd.Series, labels: pd.Index) -> np.ndarray:
    """Read event indicators as censoring codes: 1 (a lower limit) where no event was observed."""
    remedy = (
        "Give 1 or True where the event was observed, and 0 or False where the time is censored. "
        "For other codes, pass a comparison, as in event=data['status'] == 2."
    )
    subject = _describe_argument("event", name)
    return 1 - _map_to_codes(column, _BOOLEAN_CODES | {"": 1}, labels, subject, remedy)


def read_cluster(name: str | None, rows: CompleteRows) -> np.ndarray | None:
    """Read the column `name` as zero-based cluster codes."""
    if name is None:
        return None
    codes = to_categorical(rows.columns[name]).codes.astype(np.intp)
    if not codes.any():
        raise InputError(
            f"{_describe_argument('cluster', name)} has one value, and cluster-robust intervals "
            "need at least 2 clusters."
        )
    return codes


def _factorize_lowercase(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, unique_values = pd.factorize(column)
    # A missing value has code -1, which indexes the trailing empty string.
    return codes, [*(str(value).strip().lower() for value in unique_values), ""]


def _map_to_codes(
    column: pd.Series, mapping: Mapping[str, int], labels: pd.Index, subject: str, remedy: str
) -> np.ndarray:
    """Map the lowercase text of `column` through `mapping`, and raise for any other value."""
    codes, strings = _factorize_lowercase(column)
    is_unknown = np.array([string not in mapping for string in strings])
    raise_for_invalid_rows(is_unknown[codes], column, labels, subject, remedy)
    return np.array([mapping[string] for string in strings], dtype=np.int8)[codes]


def validate_times(name: str, time: np.ndarray, group: np.ndarray | None, labels: pd.Index) -> None:
    """Raise if `time` is infinite, or is repeated within a series."""
    subject = _describe_argument("autocorrelation", name)
    raise_for_invalid_rows(np.isinf(time), time, labels, subject, "Times must be finite.")
    keys = pd.DataFrame({"time": time, "group": 0 if group is None else group})
    is_repeated = keys.duplicated(keep=False).to_numpy()
    if is_repeated.any():
        raise InputError(
            f"{subject} repeats a time in {describe_rows(labels[is_repeated])}. Times must be "
            "unique within a series. Use a grouping factor to separate several series."
        )


def describe_column(name: str) -> str:
    """Format a column name for a message. A generated column is named by its argument."""
    return name[2:-2] if _is_generated_column(name) else repr(name)


def _is_generated_column(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _describe_argument(argument: str, name: str) -> str:
    return argument if _is_generated_column(name) else f"{argument} (column {name!r})"
