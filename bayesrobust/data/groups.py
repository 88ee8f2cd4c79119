"""Grouping factors and their random-effects design matrices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.columns import format_level, match_levels, to_categorical
from bayesrobust.data.encoder import CompleteRows, Encoder
from bayesrobust.data.formula import GroupFormula, collect_factors
from bayesrobust.data.messages import describe_rows
from bayesrobust.data.predictors import LOG_SCALE, MEAN, qualify_label
from bayesrobust.errors import InputError

_MAX_EFFECTS = 12  # random effects per level
# A term is centered if its median is more than this many standard deviations from zero.
# Loading a saved fit recomputes the origins, so this value must not change.
_CENTERING_THRESHOLD = 10


@dataclass(frozen=True)
class Effect:
    """One random effect: the coefficient of ``term - origin`` in a linear predictor.

    `predictor` is `MEAN`, `LOG_SCALE` or a curve parameter. Effects with the same `block` are
    correlated.
    """

    term: str
    predictor: str
    block: int
    origin: float = 0.0

    @property
    def label(self) -> str:
        return qualify_label(self.predictor, self.term)


@dataclass(frozen=True, eq=False)
class Grouping:
    """One grouping factor, with all of its random effects in the mean, or in the log scale.

    Attributes
    ----------
    columns : tuple of str
        The table columns whose combinations define the levels.
    codes : int ndarray of shape (n,)
        Indices into `levels`. Each level not seen in training has a distinct negative code.
    Z : ndarray of shape (n, len(effects))
        The covariate of each effect, minus its origin.
    is_from_keyword : bool
        Whether the factor came from ``group=``, whose parameters are labelled differently.
    """

    columns: tuple[str, ...]
    levels: tuple[Any, ...]
    codes: np.ndarray
    effects: tuple[Effect, ...]
    Z: np.ndarray
    is_from_keyword: bool = False

    @property
    def is_in_scale(self) -> bool:
        return self.effects[0].predictor == LOG_SCALE

    @property
    def factor_label(self) -> str:
        return ":".join(self.columns).replace("__group__", "group")

    @property
    def name(self) -> str:
        """The factor's label, which is "sigma|g" if ``g`` is a grouping factor of ``sigma``."""
        return f"sigma|{self.factor_label}" if self.is_in_scale else self.factor_label

    def describe_levels(self, codes: np.ndarray) -> str:
        """Format the levels with these `codes`, as in "plate 3 and 7"."""
        rows = describe_rows([self.levels[code] for code in codes])
        return f"{self.name} {rows.partition(' ')[2]}"

    def select_rows(self, rows: np.ndarray) -> Grouping:
        return replace(self, codes=self.codes[rows], Z=self.Z[rows])


def build_formula_groupings(
    encoder: Encoder, rows: CompleteRows, training_groups: Sequence[Grouping] | None
) -> Iterator[Grouping]:
    """Yield one `Grouping` per distinct factor, merging the group terms that share it.

    The terms of ``sigma`` are merged only with one another, and come last.
    """
    by_factor: dict[object, list[tuple[str, GroupFormula]]] = {}
    for predictor, formula in encoder.predictor_formulas.items():
        for group in formula.groups:
            key = frozenset(factor.label for factor in group.factor), predictor == LOG_SCALE
            by_factor.setdefault(key, []).append((predictor, group))
    for index, group_terms in enumerate(by_factor.values()):
        slopes = collect_factors(term for _, group in group_terms for term in group.terms)
        if training_groups and not encoder.can_evaluate(slopes, rows):
            # New rows need the columns of ``sigma`` only for prediction intervals.
            yield training_groups[index].select_rows(np.zeros(len(rows.labels), int))
            continue
        effects, matrices = list[Effect](), []
        for predictor, group in group_terms:
            Z, terms, _ = encoder.encode_terms(
                group.terms, rows, is_training=training_groups is None
            )
            start, origins = len(effects), np.zeros(len(terms))
            if training_groups:
                training_effects = training_groups[index].effects[start : start + len(terms)]
                origins[:] = [effect.origin for effect in training_effects]
            elif group.is_correlated and "Intercept" in terms:
                origins = _compute_origins(Z)
            effects += [
                Effect(
                    term, predictor, start if group.is_correlated else start + j, float(origins[j])
                )
                for j, term in enumerate(terms)
            ]
            matrices.append(Z - origins)
        columns = tuple(factor.label for factor in group_terms[0][1].factor)
        codes, levels = _read_levels(
            columns, rows, training_groups[index].levels if training_groups else None
        )
        yield _validate_grouping(
            Grouping(columns, levels, codes, tuple(effects), np.hstack(matrices))
        )


def _compute_origins(Z: np.ndarray) -> np.ndarray:
    """Return the median of each column of `Z` that is far from zero, and 0 for the others.

    For a term such as a calendar year, the data do not identify the group intercepts at zero.
    With correlated effects, shifting the origin gives an equivalent model.
    """
    medians, sds = np.median(Z, axis=0), Z.std(axis=0)
    return np.where((sds > 0) & (np.abs(medians) > _CENTERING_THRESHOLD * sds), medians, 0.0)


def build_keyword_grouping(
    options: Mapping[str, Any],
    rows: CompleteRows,
    X: np.ndarray,
    terms: Sequence[str],
    training_group: Grouping | None,
) -> Grouping:
    """Build the `Grouping` of ``group=``: independent effects, with median-centered slopes."""
    slopes = list(dict.fromkeys(options.get("group_slopes", ())))
    allowed_terms = [term for term in terms if term != "Intercept"]
    if unknown := [slope for slope in slopes if slope not in allowed_terms]:
        raise InputError(
            f"group_slopes names {unknown[0]!r}, which is not one of the terms: "
            f"{', '.join(allowed_terms)}."
        )
    Z = np.column_stack([np.ones(len(X)), *(X[:, terms.index(slope)] for slope in slopes)])
    effects = (
        training_group.effects
        if training_group
        else tuple(
            Effect(term, MEAN, j, float(np.median(Z[:, j])) if j else 0.0)
            for j, term in enumerate(["Intercept", *slopes])
        )
    )
    columns = (options["group"],)
    codes, levels = _read_levels(columns, rows, training_group.levels if training_group else None)
    return Grouping(
        columns,
        levels,
        codes,
        effects,
        Z - [effect.origin for effect in effects],
        is_from_keyword=True,
    )


def _validate_grouping(group: Grouping) -> Grouping:
    """Return `group`, or raise if it has a repeated effect or too many effects."""
    factor, labels = group.factor_label, [effect.label for effect in group.effects]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise InputError(
            f"{repeated[0]} varies by {factor} in two group terms. A term has an intercept "
            f"unless it starts with 0, as in (1 | {factor}) + (0 + x | {factor})."
        )
    if len(labels) > _MAX_EFFECTS:
        raise InputError(
            f"Each level of {factor} would have {len(labels)} effects; the limit is "
            f"{_MAX_EFFECTS}. For a factor f, write (1 | {factor}/f)."
        )
    return group


def _read_levels(
    columns: Sequence[str], rows: CompleteRows, levels: tuple[Any, ...] | None
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Return the codes and levels of a factor. `levels` is None for the training rows."""
    missing_column = np.full(len(rows.labels), np.nan)
    parts = [to_categorical(rows.columns.get(name, missing_column)) for name in columns]
    factor = parts[0] if len(parts) == 1 else _combine_factors(parts)
    if levels is None:
        return factor.codes.astype(np.intp), tuple(factor.categories.tolist())
    codes = match_levels(factor, levels)
    codes = np.append(codes, -1)  # a missing label has code -1, which indexes this entry
    codes[codes < 0] = -1 - np.arange(np.sum(codes < 0))
    return codes[factor.codes], levels


def _combine_factors(parts: Sequence[pd.Categorical]) -> pd.Categorical:
    """Combine factors into one, with a level "a:b" for each observed combination."""
    combinations, codes = np.unique([part.codes for part in parts], axis=1, return_inverse=True)
    level_names = [
        [*(format_level(level).replace(":", r"\:") for level in part.categories), "\0"]
        for part in parts
    ]
    labels = [
        ":".join(map(list.__getitem__, level_names, combination, strict=True))
        for combination in combinations.T.tolist()
    ]
    return pd.Categorical.from_codes(codes, labels)
