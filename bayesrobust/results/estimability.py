"""Whether the data determine a function of the coefficients.

A function is estimable if it is constant along the null space of the model matrices (Searle 1971):
those of the mean, of ``zero=`` and of ``sigma=``. Otherwise its posterior reflects the prior, as
for the mean of an empty cell.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from bayesrobust.model.family_terms import THRESHOLD_NAME, ZeroFormula
from bayesrobust.model.terms.linear import ScaleFormula
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.results.result import Result

_DIRECTION_COUNT = 3  # several, since one random direction can be orthogonal to a gradient
_RELATIVE_STEP = 0.01  # of a term, as a fraction of the size of its linear predictor
_TOLERANCE = 1e-6  # the change along the null space, relative to that in any direction
_ROUNDING_TOLERANCE = 1e-10  # a smaller change, relative to the quantity, is rounding error


class _LinearPredictor(NamedTuple):
    """A model matrix ``X`` of shape (n, p), whose coefficients are parameters of the model.

    ``to_parameters``, of shape (p, ndim + 1), maps a step in the coefficients to a step in the
    parameters. Its last column is the step in the intercept of ``sigma=``, which is no parameter.
    """

    X: Array
    null_space: Array
    to_parameters: Array
    step_size: float = _RELATIVE_STEP

    def draw_steps(self, rng: np.random.Generator) -> Array:
        """Draw random steps in the parameters, followed by their projections on the null space."""
        magnitudes = np.maximum(self.X.max(axis=0), -self.X.min(axis=0))
        magnitudes[magnitudes == 0] = 1
        basis = np.linalg.qr(self.null_space * magnitudes[:, None]).Q
        directions = rng.normal(size=(_DIRECTION_COUNT, len(magnitudes)))
        steps = np.vstack([directions, directions @ basis @ basis.T])
        return steps * (self.step_size / magnitudes) @ self.to_parameters


class EstimabilityCheck:
    """Appends test points to the draws, so that one evaluation also determines estimability.

    Evaluate the quantities on ``points``, and pass the result to `split_values`. The test points
    are a centre, random steps from it, and the projections of those steps onto the null space.
    """

    def __init__(self, fit: Result) -> None:
        self.points, self._draw_count = fit.draws, len(fit.draws)
        if not fit.spec.mean.is_linear:  # the null space of a Jacobian holds only at one point
            return
        predictors = [_build_mean_predictor(fit), *_build_family_predictors(fit)]
        if not any(predictor.null_space.size for predictor in predictors):
            return
        rng = create_search_rng()
        steps = np.sum([predictor.draw_steps(rng) for predictor in predictors], axis=0)
        # Averaging the other parameters would be invalid for those that are discrete.
        centre = np.where(steps[:, :-1].any(axis=0), fit.draws.mean(axis=0), fit.draws[0])
        test_points = _scale_dispersion(fit, centre + steps[:, :-1], np.exp(steps[:, -1:]))
        self.points = np.vstack([fit.draws, centre, test_points])

    def split_values(self, values: Array) -> tuple[Array, Array]:
        """Split ``values``, of shape (points, quantities), into draws and an estimability mask."""
        draws, test_values = np.split(values, [self._draw_count])
        changes = np.abs(test_values[1:] - test_values[:1])
        any_change, null_change = (part.max(axis=0, initial=0) for part in np.split(changes, 2))
        rounding_error = _ROUNDING_TOLERANCE * np.abs(test_values).max(axis=0, initial=0)
        return draws, null_change <= _TOLERANCE * any_change + rounding_error


def _build_mean_predictor(fit: Result) -> _LinearPredictor:
    X, null_space = fit.design.X, fit.spec.mean.whitening.null_space
    to_parameters = np.eye(X.shape[1], fit.posterior.ndim + 1)
    step_size = _RELATIVE_STEP * np.abs(X @ fit.params.to_numpy()).max()
    if fit.design.is_ordinal:  # a shift of all thresholds is a negative intercept
        X = np.column_stack([X, -np.ones(len(X))])
        null_space = build_orthogonal_basis(X).null_space
        to_parameters = np.vstack([to_parameters, np.zeros(fit.posterior.ndim + 1)])
        to_parameters[-1, fit.spec.layout.slices[THRESHOLD_NAME]] = 1
    return _LinearPredictor(X, null_space, to_parameters, step_size)


def _build_family_predictors(fit: Result) -> Iterator[_LinearPredictor]:
    """Yield the predictors of ``zero=`` and ``sigma=``, if the mean response depends on them."""
    if fit.spec.likelihood.is_mean_inverse_link:
        return
    for term in fit.spec.terms:
        if not isinstance(term, ZeroFormula | ScaleFormula):
            continue
        (X,) = (column.T for column in term.columns(fit.design, fitted=True).values())
        start = fit.spec.layout.slices[term.coefficients.name].start
        to_parameters = np.eye(X.shape[1], fit.posterior.ndim + 1, start)
        if isinstance(term, ScaleFormula):
            X = np.column_stack([X, np.ones(len(X))])
            to_parameters = block_diag(to_parameters[:, :-1], 1.0)
        yield _LinearPredictor(X, build_orthogonal_basis(X).null_space, to_parameters)


def _scale_dispersion(fit: Result, points: Array, scales: Array) -> Array:
    """Change the dispersion in ``points`` as ``sigma=`` does for ``scales``, of shape (k, 1)."""
    layout = fit.spec.layout
    family = fit.spec.likelihood.get_inlier_family(layout.split_values(points))
    if (name := family.dispersion_name) in layout.slices:
        points[:, layout.slices[name]] = getattr(family.with_scale(scales), name)
    return points
