"""Predictions for new rows, and replicates of the fitted rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior, RowBlock
from bayesrobust.errors import InputError, require_choice, require_flag, require_probability
from bayesrobust.model.columns import Columns, take_rows
from bayesrobust.model.noise import Component
from bayesrobust.model.parameters import Values
from bayesrobust.model.spec import RowKind
from bayesrobust.model.terms import LOG_SCALE
from bayesrobust.numerics.arrays import Array, split_row_blocks, thin_evenly
from bayesrobust.numerics.scale import median
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.results.quantities import compute_equal_tailed_interval
from bayesrobust.results.simulation import DrawBudget, RandomStream

PREDICTION_KINDS = ("mean", "inlier", "any")
_BLOCK_CELLS = 2**18  # draws times rows evaluated at once
_INTERVAL_BUDGET = DrawBudget(max_cells=8_000_000, min_draws=1000)
_SIGMA_DRAW_COUNT = 500  # draws averaged by `predict_sigma`


class Predictor:
    """Posterior draws of predictions, evaluated in blocks of rows to bound memory.

    ``design`` holds the complete rows of ``new``, or the fitted rows if ``new`` is None. ``kind``
    and ``groups`` are as in `Fit.predict`; ``groups`` may also be a frozenset of the grouping
    factors whose effects are kept. The methods take constrained draws of shape (draws, ndim).
    """

    def __init__(
        self,
        posterior: Posterior,
        new: Any,
        seed: int,
        kind: str = "mean",
        groups: bool | frozenset[str] = True,
    ) -> None:
        require_choice("kind", kind, PREDICTION_KINDS)
        self.spec, self._seed, self._kind = posterior.spec, seed, kind
        fitted = posterior.design
        if not isinstance(groups, frozenset):
            require_flag("groups", groups)
            groups = frozenset(group.name for group in fitted.groups if groups)
        self._zeroed_terms = [
            term for term in self.spec.groups if fitted.groups[term.factor_index].name not in groups
        ]
        self.design = design = fitted if new is None else fitted.encode_new_rows(new)
        needs_scale = kind != "mean" or not self.spec.likelihood.is_mean_inverse_link
        if needs_scale and fitted.scale_X is not None and design.scale_X is None:
            raise InputError(
                f"The model has sigma={fitted.options['sigma']!r}, so new must include the columns "
                "of that formula."
            )
        lacks_trials = design.trials is None or np.isnan(design.trials).any()
        if kind != "mean" and fitted.trials is not None and lacks_trials:
            name = fitted.options["trials"]
            raise InputError(
                f"Drawing responses needs the number of trials, so new must include {name!r}."
            )
        self.columns = columns = self.spec.build_columns(design, fitted=False)
        if fitted.yerr is not None:
            errors = columns.get("error", np.full(design.n, np.nan))
            columns["error"] = np.where(np.isnan(errors), median(fitted.yerr), errors)

    def iter_blocks(self, draws: Array) -> Iterator[tuple[slice, Values, Columns]]:
        """Yield each block's row slice, parameter values and columns."""
        spec, rng = self.spec, RandomStream.NEW_EFFECTS.create_rng(self._seed)
        values = {
            k: v for k, v in spec.layout.split_values(draws).items() if k not in spec.per_row_names
        }
        for term in spec.terms:
            values = term.draw_new_effects(values, self.columns, rng)
        for name in (name for term in self._zeroed_terms for name in term.names):
            values[name] = np.broadcast_to(0.0, values[name].shape)
        size = max(1, _BLOCK_CELLS // len(draws) if spec.mean.is_rowwise else self.design.n)
        with limit_blas_threads(), np.errstate(all="ignore"):
            for rows in split_row_blocks(self.design.n, size):
                block_columns = take_rows(self.columns, rows)
                yield rows, spec.prepare_values(values, block_columns), block_columns

    def iter_row_blocks(self, draws: Array) -> Iterator[tuple[slice, RowBlock]]:
        """Yield each block's row slice, and the distribution of its rows."""
        for rows, values, columns in self.iter_blocks(draws):
            yield rows, self.build_row_block(values, columns, RowKind())

    def build_row_block(self, values: Values, columns: Columns, kind: RowKind) -> RowBlock:
        spec = self.spec
        moments = spec.compute_moments(values, columns)
        components = spec.build_components(values, columns, moments, kind)
        return RowBlock(
            spec, values, slice(None), columns, kind, moments, components, is_fitted=False
        )

    def iter_responses(self, block: RowBlock) -> Iterator[Array]:
        """Yield an endless sequence of new responses for ``block``, each as (draws, rows)."""
        # Rows share random numbers where the family allows, so that bands are smooth.
        rng, mean = RandomStream.NEW_RESPONSES.create_rng(self._seed), block.moments.mean
        baseline, size = block.columns["baseline"], (len(mean), 1)
        while True:
            if self._kind == "any":
                yield draw_from_components(block.components, mean, baseline, rng, size)
            else:
                yield _simulate_inliers(block, rng, size)

    def iter_draws(self, draws: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield each block's row slice, expected responses and predictions, as (draws, rows)."""
        spec = self.spec
        if self._kind == "mean":
            for rows, values, columns in self.iter_blocks(draws):
                eta = columns["baseline"] + spec.compute_mean(values, columns)
                mean = spec.compute_mean_response(values, columns, eta)
                yield rows, mean, mean
            return
        for rows, block in self.iter_row_blocks(draws):
            eta = block.columns["baseline"] + block.moments.mean
            mean = spec.compute_mean_response(block.values, block.columns, eta)
            yield rows, mean * block.columns.get("trials", 1.0), next(self.iter_responses(block))

    def compute_draws(self, draws: Array) -> Array:
        """Compute the predictions for all rows, with shape (draws, rows)."""
        table = np.empty((len(draws), self.design.n))
        for rows, _, predictions in self.iter_draws(draws):
            table[:, rows] = predictions
        return table

    def thin_draws(self, draws: Array) -> Array:
        """Thin ``draws`` for computing intervals; the more rows, the fewer draws."""
        return _INTERVAL_BUDGET.thin_draws(draws, self.design.n)


def summarize_predictions(
    predictor: Predictor, draws: Array, fitted_predictors: Array, ci_prob: float
) -> pd.DataFrame:
    """Compute each row's mean and equal-tailed interval, and mark extrapolation."""
    require_probability("ci_prob", ci_prob)
    design, table = predictor.design, np.empty((3, predictor.design.n))
    for rows, mean, predictions in predictor.iter_draws(predictor.thin_draws(draws)):
        table[0, rows] = mean.mean(axis=0)
        table[1:, rows] = compute_equal_tailed_interval(predictions, ci_prob)
    columns = {
        name: design.to_row_series(column, name).array
        for name, column in zip(("mean", "lower", "upper"), table, strict=True)
    }
    is_extrapolated = np.zeros(len(design.row_mask), dtype=bool)
    is_extrapolated[design.row_mask] = np.any(
        (design.predictors < fitted_predictors.min(axis=0))
        | (design.predictors > fitted_predictors.max(axis=0)),
        axis=1,
    )
    return pd.DataFrame(columns | {"extrapolated": is_extrapolated}, index=design.index)


def predict_sigma(predictor: Predictor, draws: Array) -> pd.Series:
    """Compute the posterior mean of the intrinsic scatter at each row."""
    spec, sigma = predictor.spec, np.empty(predictor.design.n)
    if not spec.likelihood.is_additive:
        raise InputError(
            "scatter() is undefined for a GLM family, which has no sigma. Use "
            "predict(kind='inlier') for the spread of new responses."
        )
    for rows, values, block_columns in predictor.iter_blocks(thin_evenly(draws, _SIGMA_DRAW_COUNT)):
        log_scale = spec.compute_predictor(LOG_SCALE, values, block_columns)
        sigma[rows] = np.mean(
            np.atleast_2d(spec.noise_scale.compute_intrinsic_sd(values, log_scale)), axis=0
        )
    return predictor.design.to_row_series(sigma, "sigma")


def draw_replicates(block: RowBlock, rng: np.random.Generator, kind: str = "any") -> Array:
    """Draw one replicated response for each row of ``block`` under each posterior draw."""
    mean, baseline = block.moments.mean, block.columns["baseline"]
    if kind == "inlier":
        return _simulate_inliers(block, rng, mean.shape)
    return draw_from_components(block.components, mean, baseline, rng, mean.shape)


def draw_from_components(
    components: Sequence[Component],
    mean: Array,
    baseline: Array,
    rng: np.random.Generator,
    size: tuple[int, ...],
) -> Array:
    """Draw responses from the mixture ``components``, with random numbers of shape ``size``."""
    uniforms, cumulative_weight, result = rng.random(size), 0.0, mean
    for index, component in enumerate(components):
        family, centre = component.family, component.get_location(baseline + mean)
        # Rows with different dispersions cannot share their random numbers.
        shape = np.broadcast_shapes(size, np.shape(getattr(family, family.dispersion_name, 1.0)))
        responses = family.random(centre, component.scale, rng, shape)
        result = np.where(uniforms >= cumulative_weight, responses, result) if index else responses
        cumulative_weight = cumulative_weight + component.weight
    return result


def _simulate_inliers(block: RowBlock, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
    """Draw new inliers, including outlier-component draws that the probability cap reclassifies."""
    mean, baseline = block.moments.mean, block.columns["baseline"]
    inliers, *outliers = block.components
    responses = draw_from_components([inliers], mean, baseline, rng, size)
    if (cap := block.spec.probability_cap) is None or not outliers:
        return responses
    background = outliers[0]  # any others are clusters, which the cap does not reclassify
    tail = draw_from_components([background], mean, baseline, rng, size)
    columns = block.columns | {"observed": tail, "y": tail - baseline}
    bounds = cap.compute_bounds(
        block.values, tail, replace(block, columns=columns).standardize_residuals()
    )
    is_tail = rng.random(size) < background.weight * (1 - bounds)
    return np.where(is_tail, tail, responses).clip(*cap.support)
