"""Errors in variables, with the true predictors integrated out under a fitted distribution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.noise import Component, Normal
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.serial import ROW_INDICES, Serial
from bayesrobust.model.terms.linear import LinearMean
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import strip_tape

_START_JITTER = 0.05  # in the log of a `MixtureSd`


class MixtureSd(Parameter):
    """The sd of a `StandardizedMixture`, whose posterior has further modes far from its start.

    In those, one stretched component covers the rows of several.
    """

    def to_pymc(self, values: Values) -> Tensor:
        from bayesrobust.model.pymc_support import ScaledLogTransform

        if (self.prior.lower, self.prior.upper) != (0, np.inf):
            return super().to_pymc(values)
        transform = ScaledLogTransform(_START_JITTER)
        return self.prior.to_pymc(self.variable_names[0], default_transform=transform)


@dataclass(frozen=True)
class NoisyPredictor(Serial):
    """The population distribution of one predictor's true values.

    ``mean`` is linear in the error-free columns. ``loadings``, one for each earlier noisy
    predictor, and ``sd`` form this predictor's row of the Cholesky factor of the covariance.
    """

    term: str
    column_index: int
    mean: LinearMean
    sd: Parameter
    loadings: tuple[Parameter, ...]


@dataclass(frozen=True, eq=False)
class StandardizedMixture(Serial):
    """A mixture of Normals whose mean is zero and whose covariance is the identity.

    Attributes
    ----------
    weights : array of shape (components,)
    means : array of shape (components, predictors)
    cholesky_factors : array of shape (components, predictors, predictors)
        The Cholesky factors of the covariances.
    """

    weights: Array
    means: Array
    cholesky_factors: Array


@dataclass(frozen=True, eq=False)
class ExcludedRows(Serial):
    """Training rows that are excluded from the fitted distribution of x and use a fixed one.

    Attributes
    ----------
    rows : array
        Indices of the excluded rows.
    score, curvature : arrays of shape (predictors, rows) and (predictors, predictors, rows)
        The negative first and second derivatives of the log density of their measured x. The
        conditional moments of y depend on that density only through these.
    """

    rows: Array = field(metadata=ROW_INDICES)
    score: Array
    curvature: Array

    def build_columns(self, n: int) -> Columns:
        columns = {"is_included": np.ones(n)}
        columns["is_included"][self.rows] = 0.0
        for name, entries in (("score", self.score), ("curvature", self.curvature)):
            columns[name] = np.zeros((*entries.shape[:-1], n))
            columns[name][..., self.rows] = entries
        return columns


@dataclass(frozen=True)
class _ConditionalMoments:
    """The conditional moments of a block of rows under one Normal component of the true x.

    ``locs`` and ``sds`` describe each measured x given the earlier ones. Given all measured x, the
    mean of y increases by ``shift`` and its variance decreases by ``explained_variance``.
    """

    locs: list[Tensor]
    sds: list[Tensor]
    shift: Tensor
    explained_variance: Tensor


@dataclass(frozen=True, eq=False)
class ErrorsInX(Adjustment):
    """Linear regression with measurement error in the predictors (Kelly 2007).

    The true predictors are jointly Normal, or an affine transform of the mixture ``shape``.
    Conditioning on the measured x shifts each row's mean and increases its variance, which
    corrects the attenuation of the slope.
    """

    is_primary = False

    noisy_predictors: tuple[NoisyPredictor, ...]
    shape: StandardizedMixture | None = None
    left_out: ExcludedRows | None = None

    @property
    def parameters(self) -> Sequence[Parameter]:
        return [p for x in self.noisy_predictors for p in (x.mean.coefficients, x.sd, *x.loadings)]

    @property
    def description(self) -> str:
        return f"errors in {', '.join(x.term for x in self.noisy_predictors)}"

    def build_columns(self, design: Design, fitted: bool, term_columns: Columns) -> Columns:
        terms = [x.term for x in self.noisy_predictors]
        if set(design.xerr) != set(terms):
            return {}  # new rows without error bars are treated as exact
        exact_X, measured = select_exact_columns(design, terms)[0], {}
        for x in self.noisy_predictors:
            x_columns = x.mean.build_matrix_columns(exact_X, fitted)
            error = np.nan_to_num(design.xerr[x.term])
            x_columns |= {
                "deviation": design.X[:, x.column_index] - x_columns.pop("baseline"),
                "variance": error**2,
            }
            if x.term in design.xy_corr and design.yerr is not None:
                x_columns["covariance"] = np.nan_to_num(
                    design.xy_corr[x.term] * error * design.yerr
                )
            measured[x.term] = x_columns
        if not fitted or self.left_out is None:
            return {"measured": measured}
        excluded = self.left_out.build_columns(design.n)
        for x_columns in measured.values():
            x_columns |= {
                name: x_columns[name] * excluded["is_included"] for name in ("deviation", "basis")
            }
        return {"measured": measured, "excluded": excluded}

    def adjust_moments(
        self, values: Values, columns: Columns, compute_moments: Callable[[Columns], Moments]
    ) -> Moments:
        moments = compute_moments(columns)
        if "measured" not in columns:
            return moments
        measured = list(columns["measured"].values())
        # The variance of the residual at the measured x, and its covariance with each measured x.
        variance, residual_covariances = np.square(moments.scale), []
        for predictor, x in zip(self.noisy_predictors, measured, strict=True):
            slope = values["beta"][..., predictor.column_index, None]
            slope_error = slope * x["variance"]
            residual_covariances.append(
                x["covariance"] - slope_error if "covariance" in x else -slope_error
            )
            cross_term = slope_error - 2 * x["covariance"] if "covariance" in x else slope_error
            variance = variance + slope * cross_term

        conditionals = [
            _condition_on_measured_x(measured, residual_covariances, means, factor)
            for means, factor in self._compute_component_parameters(values, measured)
        ]
        *weights, final_weights = self._compute_component_weights(conditionals, measured)
        shift, explained_variance = conditionals[0].shift, conditionals[0].explained_variance
        if len(conditionals) > 1:
            shift = _sum_products(
                final_weights, [conditional.shift for conditional in conditionals]
            )
            explained_variance = _sum_products(
                final_weights,
                [p.explained_variance - np.square(p.shift - shift) for p in conditionals],
            )
        densities = [
            [
                Component(
                    Normal(), conditional.sds[j], weight, conditional.locs[j], is_background=True
                )
                for conditional, weight in zip(conditionals, weights[j], strict=True)
            ]
            for j in range(len(measured))
        ]
        if excluded := columns.get("excluded"):
            is_included = excluded["is_included"]
            shift = shift * is_included + _sum_products(residual_covariances, excluded["score"])
            projected = [_sum_products(residual_covariances, row) for row in excluded["curvature"]]
            excluded_variance = _sum_products(residual_covariances, projected)
            explained_variance = explained_variance * is_included + excluded_variance
            # An excluded row's x becomes 0 under a standard Normal, so its density is constant.
            for c in (component for density in densities for component in density):
                c.loc, c.scale = c.loc * is_included, c.scale * is_included + (1 - is_included)
        covariates = tuple((x["deviation"], d) for x, d in zip(measured, densities, strict=True))
        return Moments(moments.mean + shift, np.sqrt(variance - explained_variance), covariates)

    def _compute_component_parameters(
        self, values: Values, measured: Sequence[Columns]
    ) -> list[tuple[list[Tensor], list[list[Tensor]]]]:
        """Compute the means and the Cholesky rows of each Normal component of the true x."""
        means = [
            x.mean.compute_deviation(values, x_columns, {})
            for x, x_columns in zip(self.noisy_predictors, measured, strict=True)
        ]
        factor = [[values[p.name] for p in (*x.loadings, x.sd)] for x in self.noisy_predictors]
        if self.shape is None:
            return [(means, factor)]
        # Convert to Python floats, which do not promote float32 arrays to float64.
        return [
            (
                [
                    mean + _sum_products(row, centre)
                    for mean, row in zip(means, factor, strict=True)
                ],
                [
                    [_sum_products(row[m:], component_factor[m][m:]) for m in range(len(row))]
                    for row in factor
                ],
            )
            for centre, component_factor in zip(
                self.shape.means.tolist(), self.shape.cholesky_factors.mT.tolist(), strict=True
            )
        ]

    def _compute_component_weights(
        self, conditionals: Sequence[_ConditionalMoments], measured: Sequence[Columns]
    ) -> list[list[Tensor]]:
        """Compute component probabilities given the first 0, 1, ..., k measured predictors."""
        if self.shape is None:
            return [[1.0] for _ in range(len(measured) + 1)]
        weights, log_weights = [self.shape.weights.tolist()], np.log(self.shape.weights).tolist()
        for j, x in enumerate(measured):
            log_weights = [
                log_weight
                - np.log(p.sds[j])
                - 0.5 * np.square((x["deviation"] - p.locs[j]) / p.sds[j])
                for log_weight, p in zip(log_weights, conditionals, strict=True)
            ]
            max_log_weight = reduce(
                lambda a, b: (a > b) * a + (a <= b) * b, map(strip_tape, log_weights)
            )
            unnormalized = [np.exp(log_weight - max_log_weight) for log_weight in log_weights]
            inverse_total = 1 / sum(unnormalized[1:], unnormalized[0])
            # A weight that underflows to 0 would make the gradient of its log NaN in PyTensor.
            weights.append([weight * inverse_total + 1e-300 for weight in unnormalized])
        return weights


def _condition_on_measured_x(
    measured: Sequence[Columns],
    residual_covariances: Sequence[Tensor],
    means: Sequence[Tensor],
    factor: Sequence[Sequence[Tensor]],
) -> _ConditionalMoments:
    """Condition the joint Normal of the measured x's and y on each x in turn."""
    k, locs, residual_covariances = len(measured), list(means), list(residual_covariances)
    covariance = {
        (j, i): _sum_products(factor[j], factor[i]) for j in range(k) for i in range(j + 1)
    }
    sds, innovations, slopes = [], [], []
    for j, x in enumerate(measured):
        variance = covariance[j, j] + x["variance"]
        precision = 1 / variance
        sds.append(np.sqrt(variance))
        innovations.append(x["deviation"] - locs[j])
        slopes.append(residual_covariances[j] * precision)
        for i in range(j + 1, k):
            slope = covariance[i, j] * precision
            locs[i] = locs[i] + slope * innovations[j]
            residual_covariances[i] = residual_covariances[i] - slope * residual_covariances[j]
            for m in range(j + 1, i + 1):
                covariance[i, m] = covariance[i, m] - slope * covariance[m, j]
    return _ConditionalMoments(
        locs, sds, _sum_products(slopes, innovations), _sum_products(slopes, residual_covariances)
    )


def _sum_products(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    """Compute a dot product, truncated to the shorter of ``left`` and ``right``."""
    first, *others = (a * b for a, b in zip(left, right, strict=False))
    return sum(others, first)


def select_exact_columns(design: Design, noisy_terms: Sequence[str]) -> tuple[Array, list[str]]:
    """Return an intercept column with the error-free columns, and the names of the latter."""
    exact_indices = [
        j for j, term in enumerate(design.terms) if term not in (*noisy_terms, "Intercept")
    ]
    matrix = np.column_stack([np.ones(design.n), design.X[:, exact_indices]])
    return matrix, [design.terms[j] for j in exact_indices]
