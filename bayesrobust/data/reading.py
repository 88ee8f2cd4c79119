"""Select and clean the columns that a model uses, and find the complete rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.columns import (
    COLUMN_NOTES_KEY,
    UNITS_KEY,
    clean_column,
    get_column,
    normalize_labels,
    to_categorical,
)
from bayesrobust.data.encoder import Encoder
from bayesrobust.data.expression import find_used_columns, is_global
from bayesrobust.data.messages import describe_rows
from bayesrobust.data.options import (
    DEFAULTED_OPTIONS,
    ColumnUse,
    describe_column,
    find_censored_rows,
    get_yerr_columns,
    iter_option_columns,
)
from bayesrobust.data.text_columns import NUMBER_LIKE_PATTERN, ColumnRole
from bayesrobust.errors import InputError

_ROLE_PRECEDENCE = ("number", "either", "label")  # strictest first
# The maximum number of distinct strings in a binary response, counting case and NA variants.
_MAX_BINARY_SPELLINGS = 20
_TIME_KIND_NAMES = {"M": "dates", "m": "durations"}


def read_training_columns(
    frame: pd.DataFrame,
    generated_columns: Mapping[str, pd.Series],
    encoder: Encoder,
    options: Mapping[str, Any],
    notes: list[str],
) -> tuple[dict[str, pd.Series], np.ndarray]:
    """Return the cleaned training columns and the mask of complete rows.

    Record each column's role in ``encoder.roles``, and append parsing messages to `notes`.
    """
    has_labels = any(isinstance(outcome, str) for outcome in options.get("outcomes", ()))
    uses = [
        *_iter_formula_columns(encoder, frame.columns, "label" if has_labels else "number"),
        *iter_option_columns(options),
    ]
    cleaned = {}
    # A column with several uses is parsed with the strictest role.
    for used_by, name, role in sorted(uses, key=lambda use: _ROLE_PRECEDENCE.index(use[2])):
        if name not in cleaned:
            column = (
                generated_columns[name]
                if name in generated_columns
                else get_column(frame, name, used_by)
            )
            if used_by == "The response" and has_labels:
                column = normalize_labels(column)
            cleaned[name] = clean_column(column, name, role, notes)
            encoder.roles[name] = role
    # Preserve the input column order, which determines how "." expands.
    columns = {
        name: cleaned[name] for name in (*frame.columns, *generated_columns) if name in cleaned
    }
    notes.extend(
        note for name, note in frame.attrs.get(COLUMN_NOTES_KEY, {}).items() if name in columns
    )
    _record_units(frame.attrs.get(UNITS_KEY, {}), encoder, options, notes)
    row_mask = find_complete_rows(
        _select_required_columns(columns, uses, options), frame.index, notes
    )
    if not row_mask.any():
        raise InputError(f"No complete rows are left. {notes[-1]}")
    return columns, row_mask


def _iter_formula_columns(
    encoder: Encoder, table_columns: pd.Index, response_role: ColumnRole
) -> Iterator[ColumnUse]:
    """Yield each use of a column in a formula. A bare response column has `response_role`."""
    for used_by, factors in (
        ("The response", [encoder.mean.response] if encoder.mean.response else []),
        ("The formula", encoder.factors),
        ("sigma", encoder.scale.factors if encoder.scale else []),
    ):
        for factor in factors:
            for name, is_label in factor.iter_names():
                if name == factor.label:
                    yield used_by, name, response_role if used_by == "The response" else "either"
                elif name in table_columns or not is_global(name, encoder.context):
                    yield used_by, name, "label" if is_label else "either"
    for factor in encoder.group_factors:
        yield "The formula", factor.label, "label"


def _select_required_columns(
    columns: Mapping[str, pd.Series], uses: Iterable[ColumnUse], options: Mapping[str, Any]
) -> dict[str, pd.Series]:
    """Select the columns in which a missing value drops the row."""
    users: dict[str, set[str]] = {}
    for used_by, name, _ in uses:
        if used_by not in DEFAULTED_OPTIONS:
            users.setdefault(name, set()).add(used_by)
    required_columns = {name: column for name, column in columns.items() if name in users}
    for name in required_columns:
        if "censored" in options and users[name] == {"yerr"}:
            # Censored values usually have no error bar, so a missing yerr does not drop them.
            is_censored = find_censored_rows(columns[options["censored"]])
            is_complete = columns[name].notna().to_numpy() | is_censored
            required_columns[name] = pd.Series(np.where(is_complete, 0.0, np.nan))
    return required_columns


def _record_units(
    units: Mapping[str, Any], encoder: Encoder, options: Mapping[str, Any], notes: list[str]
) -> None:
    """Note the used columns' Astropy units, and reject error bars in a multiple of their unit."""
    encoder.units.update({name: units[name] for name in units if name in encoder.roles})
    if encoder.units:
        notes.append(f"Units: {', '.join(f'{k} in {u}' for k, u in encoder.units.items())}.")
    response = encoder.mean.response.label if encoder.mean.response else ""
    pairs = [(response, name) for name in get_yerr_columns(options)]
    for name, error_name in (*pairs, *options.get("xerr", {}).items()):
        if name in units and error_name in units:
            unit, error_unit = units[name], units[error_name]
            if unit != error_unit and unit.is_equivalent(error_unit):
                raise InputError(
                    f"Column {name!r} is in {unit}, but its error bars {error_name!r} are in "
                    f"{error_unit}. Convert them with .to('{unit}')."
                )


def find_binary_labels(frame: pd.DataFrame, response: str) -> list[str] | None:
    """Return [failure, success] if `response` is a column of two text labels, else None."""
    if response not in frame.columns:
        return None
    column = get_column(frame, response, "The response")
    if column.dtype.kind != "O" or column.nunique() > _MAX_BINARY_SPELLINGS:
        return None
    labels = to_categorical(normalize_labels(column)).categories
    if len(labels) != 2 or labels.inferred_type != "string":
        return None
    return None if labels.str.fullmatch(NUMBER_LIKE_PATTERN).any() else labels.tolist()


def read_new_columns(
    frame: pd.DataFrame, training_table: pd.DataFrame, encoder: Encoder, notes: list[str]
) -> dict[str, pd.Series]:
    """Clean the columns of `frame` as in `training_table`. Only predictors are required."""
    required_names = find_used_columns(encoder.factors, training_table.columns)
    for name, unit in frame.attrs.get(UNITS_KEY, {}).items():
        if unit != (fitted_unit := encoder.units.get(name, unit)):
            raise InputError(
                f"Column {name!r} was in {fitted_unit} in the fit, but the new rows are in {unit}. "
                f"Convert it with .to('{fitted_unit}')."
            )
    columns = {}
    for name, dtype in training_table.dtypes.items():
        if name not in required_names and name not in frame.columns:
            continue
        # Dates are parsed even as labels, so that "2024-01-31" matches the level of that day.
        is_label = dtype.kind != "M" and (
            encoder.roles[name] == "label" or isinstance(dtype, pd.CategoricalDtype)
        )
        column = get_column(frame, name, "The fit")
        if column.isna().all():
            columns[name] = pd.Series(np.nan, index=frame.index)
            continue
        column = columns[name] = clean_column(
            column, name, "label" if is_label else "number", notes
        )
        if not is_label and _describe_dtype(column.dtype) != _describe_dtype(dtype):
            raise InputError(
                f"Column {name!r} held {_describe_dtype(dtype)} in the fit, but the new rows hold "
                f"{_describe_dtype(column.dtype)}. Convert it to match."
            )
    return columns


def _describe_dtype(dtype: Any) -> str:
    zone = " with a time zone" if isinstance(dtype, pd.DatetimeTZDtype) else ""
    return _TIME_KIND_NAMES.get(dtype.kind, "numbers") + zone


def find_complete_rows(
    columns: Mapping[str, pd.Series], index: pd.Index, notes: list[str]
) -> np.ndarray:
    """Return the mask of rows with no missing value, and append to `notes` if any is dropped."""
    is_incomplete = np.zeros(len(index), dtype=bool)
    causes = []
    for name, column in columns.items():
        is_missing = np.asarray(pd.isna(column.array))
        if is_missing.any():
            is_incomplete |= is_missing
            causes.append(f"{describe_column(name)} ({is_missing.sum():,})")
    if causes:
        notes.append(
            f"Dropped {is_incomplete.sum():,} of {len(index):,} rows for missing values in "
            f"{', '.join(causes)}: {describe_rows(index[is_incomplete])}."
        )
    return ~is_incomplete


def describe_time_units(columns: Mapping[str, pd.Series], encoder: Encoder) -> list[str]:
    """Return a note giving the unit and origin of each date or duration column."""
    return [
        f"Column {describe_column(name)} is measured in days"
        + (f" since {encoder.origins[name]}." if name in encoder.origins else ".")
        for name, column in columns.items()
        if column.dtype.kind in _TIME_KIND_NAMES and encoder.roles[name] != "label"
    ]


def match_outcome_spelling(column: pd.Series, outcomes: Iterable[Any]) -> pd.Series:
    """Apply to a binary response in new rows what `normalize_labels` did to the training rows."""
    spellings = {label.lower(): label for label in outcomes if isinstance(label, str)}
    if not spellings or pd.api.types.infer_dtype(column) != "string":
        return column
    labels = normalize_labels(column)
    return labels.str.lower().map(spellings).fillna(labels)
