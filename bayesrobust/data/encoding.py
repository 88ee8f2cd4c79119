"""Compute the row-dependent fields of a `Design`, for training rows and for new rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data import options as row_options
from bayesrobust.data.columns import to_column
from bayesrobust.data.encoder import CompleteRows, Encoder
from bayesrobust.data.expression import find_used_columns
from bayesrobust.data.groups import Grouping, build_formula_groupings, build_keyword_grouping
from bayesrobust.data.smooths import encode_smooths
from bayesrobust.errors import InputError

type DesignFields = dict[str, Any]


def encode_design_fields(
    encoder: Encoder,
    options: Mapping[str, Any],
    columns: dict[str, pd.Series],
    row_mask: np.ndarray,
    index: pd.Index,
    training_fields: DesignFields | None,
) -> DesignFields:
    """Encode the rows in `row_mask` as keyword arguments of `Design`.

    `training_fields` is None for the training rows, and the training design's fields for new rows.
    """
    is_training = training_fields is None
    rows = encoder.read_rows(columns, row_mask, index)
    fields = row_options.read_numeric_options(options, rows)
    response = encoder.encode_response(rows, options.get("outcomes", ()), is_training=is_training)
    fields["y"] = np.full(row_mask.sum(), np.nan) if response is None else response
    matrices, names = _encode_matrices(encoder, rows, is_training)
    fields |= matrices | (names if is_training else {})
    fields["predictors"] = rows.stack_columns(list((training_fields or names)["predictor_names"]))

    training_groups = None if training_fields is None else training_fields["groups"]
    groups = list(build_formula_groupings(encoder, rows, training_groups))
    if "group" in options:
        groups.append(
            build_keyword_grouping(
                options, rows, fields["X"], names["terms"], training_groups and training_groups[-1]
            )
        )
    time_option = options.get("autocorrelation")
    fields["time"] = None
    if time_option is True and is_training:
        fields["time"] = np.flatnonzero(row_mask).astype(np.float64)
    elif time_option in rows.values:
        fields["time"] = rows.values[time_option].to_numpy(np.float64, copy=True)
        if is_training:
            row_options.validate_times(
                time_option, fields["time"], get_series_codes(groups), rows.labels
            )

    table = pd.DataFrame(
        {name: column.reset_index(drop=True) for name, column in columns.items()},
        index=pd.RangeIndex(len(index)),
        copy=False,
    )
    return fields | {
        "groups": tuple(groups),
        "censored": row_options.read_censored(options.get("censored"), rows),
        "trusted": row_options.read_trusted(options.get("trusted"), rows),
        "cluster": row_options.read_cluster(options.get("cluster"), rows) if is_training else None,
        "table": table.set_axis(index),
        "row_mask": row_mask,
    }


def _encode_matrices(
    encoder: Encoder, rows: CompleteRows, is_training: bool
) -> tuple[DesignFields, DesignFields]:
    """Evaluate the formulas, and return the array fields and the fields of column names."""
    mean, scale = encoder.mean, encoder.scale
    X, terms, numeric_factors = encoder.encode_terms(mean.terms, rows, is_training=is_training)
    if not (terms or mean.groups or mean.smooths):
        raise InputError("The formula gives no columns. Add a term or an intercept.")
    parameter_terms: list[tuple[str, str]] = []
    for parameter, formula in encoder.parameter_formulas.items():
        parameter_X, labels, parameter_factors = encoder.encode_terms(
            formula.terms, rows, is_training=is_training
        )
        X, numeric_factors = np.hstack([X, parameter_X[:, 1:]]), numeric_factors + parameter_factors
        parameter_terms += [(parameter, label) for label in labels[1:]]
    scale_X, scale_terms = None, tuple[str, ...]()
    if scale and encoder.can_evaluate(scale.factors, rows):
        scale_X, scale_terms, _ = encoder.encode_terms(scale.terms, rows, is_training=is_training)
    offsets = [
        encoder.encode_numeric_factor(factor, rows, "offset", is_training=is_training)
        for factor in mean.offsets
    ]
    smooths = encode_smooths(encoder, rows, is_training)
    for formula in (mean, *encoder.parameter_formulas.values()):
        numeric_factors += [smooth.x for smooth in formula.smooths]  # X lacks it if it is cyclic
    predictor_names = (
        name
        for name in find_used_columns(numeric_factors, rows.columns)
        if rows.values[name].dtype == float
    )
    offset = np.sum(offsets, axis=0) if offsets else None
    arrays = {"X": X, "scale_X": scale_X, "offset": offset, "smooths": smooths}
    return arrays, {
        "terms": terms,
        "scale_terms": scale_terms,
        "parameter_terms": tuple(parameter_terms),
        "predictor_names": tuple(predictor_names),
    }


def get_series_codes(groups: Sequence[Grouping]) -> np.ndarray | None:
    """Return each row's time series: its level of the mean's factor with the most levels."""
    groups = [group for group in groups if not group.is_in_scale]
    return max(groups, key=lambda group: len(group.levels)).codes if groups else None


def build_curve_table(x: Any, names: Any, index: pd.Index | None = None) -> pd.DataFrame:
    """Convert a curve's `x`, shape (n,) or (k, n), to a table, with columns `names` if given."""
    if isinstance(x, pd.DataFrame):
        raise InputError("x must have shape (n,) or (k, n). Pass a list of the frame's columns.")
    x = x if np.iterable(x) and not isinstance(x, str) else [x]
    is_stacked = np.ndim(next(iter(x), 0)) > 0
    variables = {f"x{i}": values for i, values in enumerate(x)} if is_stacked else {"x": x}
    if names is not None:
        if len(variables) != len(names):
            raise InputError(f"The fit has {len(names)} x variables, but new has {len(variables)}.")
        variables = dict(zip(names, variables.values(), strict=True))
    first = next(iter(variables.values()))
    if index is None:
        index = first.index if isinstance(first, pd.Series) else pd.RangeIndex(len(first))
    columns = {name: to_column(values, index, name).array for name, values in variables.items()}
    return pd.DataFrame(columns, index=index)
