"""Expand the smooth terms of the formulas to one spline for each level of ``by``."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayesrobust.data.columns import format_level
from bayesrobust.data.encoder import CompleteRows, Encoder
from bayesrobust.data.predictors import qualify_label
from bayesrobust.data.smooth_formula import SmoothFormula
from bayesrobust.errors import InputError

MIN_DISTINCT_VALUES = 3  # of a spline's covariate; a straight line fits fewer
_MAX_BY_LEVELS = 30  # each level adds a smoothing parameter and a dense block of coefficients


@dataclass(frozen=True)
class SplineComponent:
    """One penalized spline: the term ``formula`` of ``predictor``, for one level of its ``by``.

    ``level`` is a label such as "sex[F]". Without ``by`` it is empty, and ``level_code`` is None.
    """

    predictor: str
    formula: SmoothFormula
    level: str = ""
    level_code: int | None = None

    @property
    def name(self) -> str:
        """The key in ``Design.smooths``, and the name of the spline's coefficients."""
        name = qualify_label(self.predictor, self.formula.label)
        return f"{name}:{self.level}" if self.level else name

    @property
    def covariate_label(self) -> str:
        return self.formula.x.label + (f" for {self.level}" if self.level else "")


def iter_spline_components(encoder: Encoder) -> Iterator[SplineComponent]:
    """Yield the splines of every formula. The training rows must have been encoded."""
    for predictor, formula in encoder.predictor_formulas.items():
        for smooth in formula.smooths:
            if smooth.by is None:
                yield SplineComponent(predictor, smooth)
                continue
            for code, level in enumerate(encoder.by_levels[smooth.by.label]):
                label = f"{smooth.by.label}[{format_level(level)}]"
                yield SplineComponent(predictor, smooth, label, code)


def encode_smooths(
    encoder: Encoder, rows: CompleteRows, is_training: bool
) -> dict[str, np.ndarray]:
    """Return each spline's covariate by name, with NaN in the rows of other levels of ``by``.

    A spline is omitted if `rows` lacks a column of its formula, which only ``sigma`` allows.
    """
    values: dict[object, tuple[np.ndarray, np.ndarray | None]] = {}
    for predictor, formula in encoder.predictor_formulas.items():
        for smooth in formula.smooths if encoder.can_evaluate(formula.factors, rows) else ():
            x = encoder.encode_numeric_factor(smooth.x, rows, "s", is_training=is_training)
            codes = None
            if smooth.by is not None:
                codes = encoder.encode_by_factor(smooth.by, rows, is_training=is_training).codes
                _validate_level_count(smooth.by.label, encoder.by_levels[smooth.by.label])
            values[predictor, smooth.key] = x, codes
    covariates = {}
    for component in iter_spline_components(encoder):
        if (key := (component.predictor, component.formula.key)) in values:
            x, codes = values[key]
            x = x if codes is None else np.where(codes == component.level_code, x, np.nan)
            if is_training:
                _validate_covariate(component, x)
            covariates[component.name] = x
    return covariates


def _validate_level_count(label: str, levels: list[object]) -> None:
    if len(levels) > _MAX_BY_LEVELS:
        raise InputError(
            f"by={label} has {len(levels):,} levels, and the limit is {_MAX_BY_LEVELS}. Pool them, "
            "as in s(x) + (x | g)."
        )


def _validate_covariate(component: SplineComponent, x: np.ndarray) -> None:
    period, values = component.formula.period, x[~np.isnan(x)]
    value_count = len(np.unique(values if period is None else values % period))
    if value_count < MIN_DISTINCT_VALUES:
        raise InputError(
            f"{component.name} needs {MIN_DISTINCT_VALUES} distinct values"
            f"{'' if period is None else ' within its period'}, and has {value_count}. "
            f"Use the linear term {component.formula.x.label} instead."
        )
