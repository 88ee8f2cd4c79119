"""Encode what some families need: ordered categories, event indicators and the ``zero`` formula."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.columns import get_column, to_categorical
from bayesrobust.data.encoding import DesignFields
from bayesrobust.data.options import read_event
from bayesrobust.errors import InputError

_MAX_CATEGORIES = 101  # a scale from 0 to 100


def find_ordered_levels(
    frame: pd.DataFrame, response: str, require_order: bool
) -> list[Any] | None:
    """Return the used levels of ``response`` if it is an ordered Categorical with over two."""
    if response not in frame.columns:
        return None
    column = get_column(frame, response, "The response")
    if not (isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered):
        is_text = (
            require_order and pd.to_numeric(column.astype(object), errors="coerce").isna().all()
        )
        if is_text and column.nunique() > 2:
            raise InputError(
                f"family='cumulative' needs the order of the labels of {response!r}. Convert it "
                "with pandas.Categorical(column, categories=[lowest, ..., highest], ordered=True)."
            )
        return None
    levels = column.cat.remove_unused_categories().cat.categories.tolist()
    levels = [level if isinstance(level, int | float) else str(level) for level in levels]
    return levels if len(levels) > 2 else None


def list_categories(y: np.ndarray) -> list[float]:
    """List the distinct values of a numeric response, as its ordered categories."""
    return to_categorical(y).categories.tolist()


def format_categories(categories: Iterable[Any]) -> list[str]:
    return [f"{value:g}" if isinstance(value, float) else str(value) for value in categories]


def compute_category_scores(categories: Sequence[Any]) -> np.ndarray:
    """Return the categories themselves if they are small increasing counts, and else 1, 2, ..."""
    values = pd.to_numeric(np.array(categories, object), errors="coerce").astype(float)
    is_count = np.isin(values, np.arange(_MAX_CATEGORIES)).all() and np.all(np.diff(values) > 0)
    return values if is_count else np.arange(1.0, len(categories) + 1)


def apply_family_options(
    fields: DesignFields, options: Mapping[str, Any], training_fields: DesignFields | None
) -> DesignFields:
    """Update the encoded ``fields``. ``training_fields`` is None for the training rows."""
    if "event" in options:
        fields = fields | _read_censoring(fields, options)
    if "zero" in options:
        fields = fields | _split_zero_columns(fields, training_fields)
    elif options.get("zero_uses_mean_terms"):
        fields = fields | {
            "zero_X": fields["X"],
            "zero_terms": (training_fields or fields)["terms"],
        }
    if options.get("ordinal"):
        if training_fields is None:
            _validate_ordinal_fields(fields, options["outcomes"])
        fields = fields | _encode_ordinal_fields(fields, options["outcomes"])
    return fields


def _read_censoring(fields: DesignFields, options: Mapping[str, Any]) -> DesignFields:
    if "censored" in options:
        raise InputError("event together with censored is not supported. Leave one out.")
    if (name := options["event"]) not in fields["table"]:  # new rows need not have it
        return {}
    column = fields["table"][name][fields["row_mask"]]
    return {"censored": read_event(name, column, column.index)}


def _split_zero_columns(fields: DesignFields, training_fields: DesignFields | None) -> DesignFields:
    """Move the columns of the ``zero`` formula, which the encoder appends to ``X``."""
    X, names = fields["X"], dict[str, Any]()
    term_count = len((training_fields or fields)["terms"])
    if training_fields is None:
        zero_terms = ("Intercept", *(term for _, term in fields["parameter_terms"]))
        names = {"zero_terms": zero_terms, "parameter_terms": ()}
    zero_X = np.column_stack([np.ones(len(X)), X[:, term_count:]])
    return names | {"X": X[:, :term_count], "zero_X": zero_X}


def _validate_ordinal_fields(fields: DesignFields, categories: Sequence[Any]) -> None:
    if not 2 <= (count := len(np.unique(fields["y"]))) <= len(categories) <= _MAX_CATEGORIES:
        raise InputError(
            f"family='cumulative' needs a response with 2 to {_MAX_CATEGORIES} categories, and "
            f"this one has {count:,}."
        )
    if "Intercept" not in fields["terms"][:1]:
        raise InputError(
            "With family='cumulative', the thresholds replace the intercept. Remove the 0 or -1 "
            "from the formula."
        )


def _encode_ordinal_fields(fields: DesignFields, categories: Sequence[Any]) -> DesignFields:
    """Convert category codes to scores, and remove the intercept, which thresholds replace."""
    scores = np.append(compute_category_scores(categories), np.nan)
    y = scores[np.nan_to_num(fields["y"], nan=-1).astype(int)]
    names = {"terms": fields["terms"][1:]} if "terms" in fields else {}
    return names | {"y": y, "X": fields["X"][:, 1:]}
