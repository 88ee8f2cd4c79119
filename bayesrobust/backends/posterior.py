"""The log posterior of a batch of draws in NumPy, evaluated in cache-sized blocks."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesrobust.backends.row_density import RowDensity
from bayesrobust.data import Design
from bayesrobust.model.columns import LIKELIHOOD_WEIGHT, Columns, Moments, take_rows
from bayesrobust.model.noise import Component
from bayesrobust.model.outlier_bound import compute_outlier_bound
from bayesrobust.model.parameters import Values
from bayesrobust.model.spec import RowKind, Spec
from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.tape import Tape, TapedArray, add_to_objective
from bayesrobust.numerics.threads import get_thread_count, map_in_threads

# Conditions for single precision.
_FLOAT32_MIN_ROWS = 16
_FLOAT32_MIN_LOG_DENSITY = -70.0  # of any row; leaves a margin above underflow
_FLOAT32_TOLERANCE = 0.005  # for the range of the log posterior's errors
_FLOAT32_TOLERANCE_PER_ROW = 3e-7  # added to that tolerance

# Work sizes. A cell is one row under one draw.
_BLOCK_ROWS = 8192
_MIN_BLOCK_ROWS_PER_PARAMETER = 4
_BLOCK_CELLS = 2**18
_THREAD_CELLS = 2**19  # below this, threads cost more than they save
_TASK_CELLS = 2**25  # per thread task, which cannot be interrupted: about 0.1 s
_GRADIENT_COST = 3  # relative to evaluating the log density alone
_UFUNC_BUFFER_SIZE = 512
_ALLOCATOR_WARMUP_BYTES = 2**24


@dataclass(frozen=True)
class RowBlock:
    """The model evaluated on a block of rows of one `RowKind`, for a slice of the draws."""

    spec: Spec
    values: Values
    draws: slice
    columns: Columns
    kind: RowKind
    moments: Moments
    components: list[Component]
    is_fitted: bool = True  # false for new rows

    def build_density(self) -> RowDensity:
        return RowDensity(
            self.components, self.moments.mean, self.columns, self.kind.censoring_side
        )

    def standardize_residuals(self) -> Array:
        """Compute each row's residual, in inlier standard deviations."""
        family = self.components[0].family
        return self.spec.likelihood.standardize_residuals(family, self.columns, self.moments)

    def compute_outlier_probability(self, n: int) -> Array:
        """Compute the outlier probabilities, of shape (draws, rows), for a data set of ``n`` rows.

        A likelihood with one component gives a boolean indicator for each draw.
        """
        if self.kind.is_trusted:
            return np.zeros_like(self.moments.mean)
        if len(self.components) > 1:
            probability = self.build_density().compute_outlier_probability()
            cap = self.spec.probability_cap
            if cap is None:
                return probability
            if self.is_fitted:
                bounds = cap.get_row_bounds(self.values, self.columns["position"])
            else:
                y = self.columns["observed"]
                bounds = cap.compute_bounds(self.values, y, self.standardize_residuals())
            return np.fmin(probability, bounds)
        (component,) = self.components
        z = component.family.compute_normal_scores(self.columns, self.moments.mean, component.scale)
        deviation = self.kind.censoring_side * z if self.kind.censoring_side else np.abs(z)
        return deviation > compute_outlier_bound(n)


def _compute_mixture_log_density(block: RowBlock) -> Array:
    """Compute the row log densities if `RowDensity` sums the block on the linear scale; else 0."""
    is_summed = len(block.components) > 1 and not block.kind.censoring_side
    return block.build_density().log_density() if is_summed else np.zeros(1)


class Posterior:
    """The unnormalized log posterior of unconstrained ``theta``, for optimizers and samplers.

    ``theta`` has shape (draws, ndim) in every method, and ``n`` is the number of data rows.
    """

    def __init__(self, design: Design, spec: Spec) -> None:
        self.design, self.spec, self.layout = design, spec, spec.layout
        self.ndim, self.n = self.layout.size, design.n
        outlier_columns = spec.build_outlier_columns(design)
        self.columns = spec.build_inlier_columns(design, fitted=True) | outlier_columns
        self._outlier_keys = set(outlier_columns)
        self.rows_by_kind = spec.group_rows_by_kind(design, np.arange(design.n))
        # Multiplies each row's log likelihood, apart from any inlier probability.
        self.precision_weights: Array | float = self.columns.get(LIKELIHOOD_WEIGHT, 1.0)
        self._precision: type = np.float64
        # After one large block is freed, glibc reuses the pages of temporary arrays, which makes
        # evaluation up to twice as fast.
        np.empty(_ALLOCATOR_WARMUP_BYTES, dtype=np.uint8)

    def __reduce__(self) -> tuple[type, tuple[Design, Spec]]:
        return type(self), (self.design, self.spec)

    def _copy_with(self, **changes: Any) -> Posterior:
        variant = Posterior.__new__(Posterior)
        vars(variant).update({k: v for k, v in vars(self).items() if k != "_row_chunks"} | changes)
        return variant

    def select_rows(self, rows: Array) -> Posterior:
        """Return a copy whose likelihood includes only ``rows``, which must be sorted."""
        return self._copy_with(rows_by_kind=self.spec.group_rows_by_kind(self.design, rows))

    def with_spec(self, spec: Spec) -> Posterior:
        """Return a copy that uses ``spec``, which must have the same parameters and columns."""
        return self._copy_with(spec=spec)

    def drop_outlier_columns(self) -> Posterior:
        """Return a copy in which each row has the outlier components of a new row."""
        columns = {k: v for k, v in self.columns.items() if k not in self._outlier_keys}
        return self._copy_with(columns=columns)

    def with_weights(self, weights: Array, dispersion: float = 1.0) -> Posterior:
        """Return a copy with each row's log likelihood multiplied by ``weights / dispersion``."""
        precision_weights = self.precision_weights / dispersion
        return self._copy_with(
            columns=self.columns | {LIKELIHOOD_WEIGHT: weights * precision_weights},
            rows_by_kind=self.spec.group_rows_by_kind(self.design, np.flatnonzero(weights)),
            precision_weights=precision_weights,
        )

    def to_single_precision(self) -> Posterior:
        """Return a copy that evaluates rows in float32, which is twice as fast.

        Priors and totals stay in float64.
        """
        return self._copy_with(_precision=np.float32)

    def select_precision(self, points: Array) -> Posterior:
        """Return the float32 copy if it is accurate at ``points``; otherwise return ``self``."""
        if self.n < _FLOAT32_MIN_ROWS:
            return self
        with np.errstate(all="ignore"):
            float32_posterior = self.to_single_precision()
            error = np.ptp(float32_posterior.log_density(points) - self.log_density(points))
            min_log_density = self.evaluate_all_rows(points[:1], _compute_mixture_log_density).min()
        is_accurate = error < _FLOAT32_TOLERANCE + _FLOAT32_TOLERANCE_PER_ROW * self.n
        is_above_underflow = min_log_density > _FLOAT32_MIN_LOG_DENSITY
        return float32_posterior if is_accurate and is_above_underflow else self

    @cached_property
    def _row_chunks(self) -> list[tuple[RowKind, Columns]]:
        return [
            (
                kind,
                take_rows(
                    self.columns, block if len(rows) == self.n else rows[block], self._precision
                ),
            )
            for kind, rows in self.rows_by_kind
            for block in split_row_blocks(len(rows), self._rows_per_block)
        ]

    @property
    def _rows_per_block(self) -> int:
        # Each block accumulates a gradient for every group level. That cost must stay below the
        # cost of the block's rows.
        return max(_BLOCK_ROWS, _MIN_BLOCK_ROWS_PER_PARAMETER * self.ndim)

    @property
    def _draws_per_block(self) -> int:
        width = min(self.n, self._rows_per_block) if self.spec.mean.is_rowwise else self.n
        return max(1, _BLOCK_CELLS // max(width, self.ndim))

    def log_density(self, theta: Array) -> Array:
        """Compute the log posterior at each row of ``theta``; ``-inf`` where it is not finite."""
        return np.concatenate(self._map_batches(self._compute_log_density, theta))

    def compute_value_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        """Compute the log posterior and its gradient; ``-inf`` and 0 where either is not finite."""
        results = self._map_batches(self._differentiate_log_density, theta, _GRADIENT_COST)
        densities, gradients = zip(*results, strict=True)
        return np.concatenate(densities), np.concatenate(gradients)

    def constrained_log_density(self, constrained: Array) -> Array:
        """Compute the log prior plus the log likelihood at constrained values, with no Jacobian."""
        theta = self.layout.to_theta(constrained)
        return np.concatenate(
            self._map_batches(lambda t: self._compute_log_density(t, False), theta)
        )

    def iter_blocks(self, theta: Array) -> Iterator[RowBlock]:
        """Iterate over blocks that cover every row under every draw."""
        return self.iter_blocks_at(self.layout.constrain(theta)[0])

    def iter_blocks_at(self, values: Values) -> Iterator[RowBlock]:
        return self._generate_blocks(values, len(values["beta"]))

    def evaluate_all_rows(self, theta: Array, statistic: Callable[[RowBlock], Array]) -> Array:
        """Evaluate ``statistic`` for each draw and row, as an array of shape (draws, n)."""
        table = np.zeros((len(theta), self.n))
        with np.errstate(all="ignore"):
            for block in self.iter_blocks(theta):
                table[block.draws, block.columns["position"]] = statistic(block)
        return table

    def evaluate_rows(
        self, theta: Array, rows: Array, statistic: Callable[[RowBlock], Array]
    ) -> Array:
        """Evaluate ``statistic`` on sorted ``rows``, as an array of shape (draws, len(rows))."""
        table = np.empty((len(theta), len(rows)))
        with np.errstate(all="ignore"):
            for block in self.select_rows(rows).iter_blocks(theta) if len(rows) else ():
                table[block.draws, rows.searchsorted(block.columns["position"])] = statistic(block)
        return table

    def compute_outlier_probability(self, theta: Array) -> Array:
        """Compute each row's outlier probability, averaged over the draws in ``theta``."""

        def sum_probabilities(batch: Array) -> Array:
            totals = np.zeros(self.n)
            for block in self._generate_blocks(self.layout.constrain(batch)[0], len(batch)):
                probability = block.compute_outlier_probability(self.n)
                totals[block.columns["position"]] += probability.sum(axis=0)
            return totals

        return np.clip(sum(self._map_batches(sum_probabilities, theta)) / len(theta), 0.0, 1.0)

    def _map_batches[T](
        self, function: Callable[[Array], T], theta: Array, cost: int = 1
    ) -> list[T]:
        """Apply ``function`` to batches of ``theta``, in threads if the work is large enough.

        ``cost`` is the work per cell, relative to that of the log density.
        """

        def evaluate_batch(draws: slice) -> T:
            with np.errstate(all="ignore"):
                # Array rows shorter than the ufunc buffer are copied whenever a column is
                # broadcast along them, which triples the cost. Exiting errstate restores the size.
                np.setbufsize(_UFUNC_BUFFER_SIZE)
                return function(theta[draws])

        cell_count = cost * len(theta) * self.n
        if cell_count < _THREAD_CELLS:
            return [evaluate_batch(slice(None))]
        blocks_per_task = max(1, _TASK_CELLS // (cost * self.n * self._draws_per_block))
        max_batch_size = self._draws_per_block * blocks_per_task
        batch_size = min(max_batch_size, -(-len(theta) // get_thread_count()))
        return map_in_threads(evaluate_batch, split_row_blocks(len(theta), batch_size))

    def _compute_log_density(
        self, theta: Array | TapedArray, include_jacobian: bool = True
    ) -> Array:
        values, log_jacobians = self.layout.constrain(theta)
        tape, draw_count = (
            (theta.tape, len(theta.value)) if isinstance(theta, TapedArray) else (None, len(theta))
        )
        total = np.zeros(draw_count)
        log_priors = self.layout.compute_log_priors(values)
        for term in log_priors + (log_jacobians if include_jacobian else []):
            total += term if isinstance(term, float) else add_to_objective(term)
        for block in self._generate_blocks(values, draw_count, tape):
            total[block.draws] += block.build_density().sum_log_density()
            for x, components in block.moments.covariates:
                covariate_columns = {"y": x, "observed": x}
                total[block.draws] += RowDensity(
                    components, components[0].loc, covariate_columns
                ).sum_log_density()
        return np.where(np.isfinite(total), total, -np.inf)

    def _differentiate_log_density(self, theta: Array) -> tuple[Array, Array]:
        taped = TapedArray(Tape(), theta)
        with taped.tape.record_segment():
            density = self._compute_log_density(taped)
        assert taped.gradient is not None
        is_finite = np.isfinite(density + taped.gradient.sum(axis=1))
        gradient = np.where(is_finite[:, None], taped.gradient, 0.0)
        return np.where(is_finite, density, -np.inf), gradient

    def _generate_blocks(
        self, values: Values, draw_count: int, tape: Tape | None = None
    ) -> Iterator[RowBlock]:
        segment = tape.record_segment if tape else nullcontext
        chunks = split_row_blocks(draw_count, self._draws_per_block)
        for draws in chunks:
            with segment():
                block_values = (
                    values if len(chunks) == 1 else {k: v[draws] for k, v in values.items()}
                )
                block_values = self.spec.prepare_values(block_values, self.columns)
                if self._precision is not np.float64:
                    block_values = {
                        k: v.astype(self._precision, copy=False) for k, v in block_values.items()
                    }
                for kind, columns in self._row_chunks:
                    with segment():
                        moments = self.spec.compute_moments(block_values, columns)
                        components = self.spec.build_components(
                            block_values, columns, moments, kind
                        )
                        yield RowBlock(
                            self.spec, block_values, draws, columns, kind, moments, components
                        )
