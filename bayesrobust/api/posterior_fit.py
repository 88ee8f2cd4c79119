"""`Fit`, the sampled posterior of a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from bayesrobust.api.comparison import Comparison
from bayesrobust.api.model_base import ModelBase
from bayesrobust.errors import (
    get_keyword_names,
    raise_for_unknown_keywords,
)
from bayesrobust.estimand.reporting import is_total_affected, sample_trace
from bayesrobust.inference.modes import find_modes
from bayesrobust.inference.trace import Trace
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.plots import plot
from bayesrobust.present.content import build_fit_overview
from bayesrobust.render.text import render_overview_text
from bayesrobust.results.checks import run_diagnostics
from bayesrobust.results.comparison import compare_estimators
from bayesrobust.results.loo import Loo, cross_validate
from bayesrobust.results.predictive_distribution import PredictiveDistribution
from bayesrobust.results.queries import PosteriorQueries
from bayesrobust.results.sensitivity import compute_prior_sensitivity
from bayesrobust.results.verdict import Diagnostics

_ALL_ROWS_TOLERANCE = 1e-4  # convergence tolerance of the all-rows estimate, in log density


class Fit[ModelT: ModelBase = Any](PosteriorQueries, PredictiveDistribution):
    """Posterior draws, with summaries, predictions, diagnostics and plots.

    Returned by `fit`, `fit_curve`, `Model.sample` and `load`.

    Attributes
    ----------
    model : Model
        The model that was sampled.
    diagnostics : Diagnostics
        Convergence and model checks: `ok`, `trustworthy`, `messages` and their statistics.
    seed : int
        The seed that reproduces this result.
    """

    def __init__(self, model: ModelT, trace: Trace, diagnostics: Diagnostics) -> None:
        super().__init__(model.posterior, model.settings, trace, diagnostics)
        self.model = model

    def classical(self) -> Fit[ModelT]:
        """Fit the same model without allowance for outliers, under the same priors (cached)."""
        return self._classical_fit if self.spec.likelihood.is_robust else self

    @cached_property
    def _classical_fit(self) -> Fit[ModelT]:
        return sample_model(self.model.build_classical_model(), seed=self.seed)

    def compare(self, methods: Sequence[str] | None = None, ci_prob: float = 0.95) -> Comparison:
        """Compare the posterior with frequentist estimates from the same data.

        Parameters
        ----------
        methods : list of str, optional
            Estimator names, as for `estimate`. The default depends on the model and its size.
        ci_prob : float, default 0.95
            The level of the credible and confidence intervals.

        Returns
        -------
        Comparison
            A DataFrame indexed by term and method, with a ``plot`` method.
        """
        table = compare_estimators(self, methods, ci_prob)
        comparison = Comparison(table)
        comparison.attrs = table.attrs
        return comparison

    def loo(
        self,
        max_refits: int = 10,
        subsample: int | None = 2000,
        progress: bool = True,
        **unknown_options: Any,
    ) -> Loo:
        """Run leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS).

        Rows that may be outliers helped to select the outlier density, so they are scored by
        refitting from scratch without them, unless they number over 200 and over ``max_refits``.

        Parameters
        ----------
        max_refits : int, default 10
            The number of folds into which those rows are split. Also the maximum number of other
            rows with a high Pareto k to refit exactly; any remaining ones are listed in a warning.
        subsample : int or None, default 2000
            With more rows than this, PSIS runs on this many and WAIC approximates the rest. None
            runs PSIS on every row.
        progress : bool, default True
            Show a progress bar during long runs.

        Returns
        -------
        Loo
            The expected log predictive density, its standard error and pointwise values.
        """
        raise_for_unknown_keywords(list(unknown_options), get_keyword_names(Fit.loo))
        starts, resolve = self.model.search.starts, self.model.resolve_for_design
        return cross_validate(self, starts, resolve, max_refits, subsample, progress)

    def prior_sensitivity(self) -> pd.DataFrame:
        """Measure each parameter's sensitivity to the priors, by power-scaling.

        Returns
        -------
        DataFrame
            One row per parameter, with these columns:

            - ``sensitivity``: the rate at which its distribution changes with the priors' exponent.
            - ``shift``: the change in its mean, in posterior sds, when that exponent doubles.
            - ``priors_matter``: whether ``sensitivity`` exceeds 0.05.
            - ``main_prior``: if so, the name of the most influential prior.
        """
        return compute_prior_sensitivity(self)

    def plot(self, kind: str = "fit", *, ax: Any = None, **options: Any) -> Any:
        """Draw a plot and return its Matplotlib axes. See `bayesrobust.plots.plot` for options."""
        return plot(self, kind, ax=ax, **options)

    def report(self, path: str | PathLike[str]) -> Path:
        """Write a self-contained HTML report to ``path``, and return the path."""
        from bayesrobust.present.report import write_report

        return write_report(self, path)

    def save(self, path: str | PathLike[str]) -> None:
        """Save the fit to ``path`` as one netCDF file, which `load` and ArviZ can read."""
        from bayesrobust.storage.saving import save_fit

        save_fit(self, self.model.search, path)

    def __reduce__(self) -> tuple[type[Fit], tuple[ModelT, Trace, Diagnostics]]:
        # Do not pickle cached results, which can be far larger than the draws.
        return type(self), (self.model, self.trace, self.diagnostics)

    def __repr__(self) -> str:
        return render_overview_text(build_fit_overview(self))

    def _repr_html_(self) -> str:
        from bayesrobust.render.html import render_overview_html

        return render_overview_html(build_fit_overview(self, max_terms=None))


def sample_model[ModelT: ModelBase](model: ModelT, **options: Any) -> Fit[ModelT]:
    """Sample ``model`` and run the diagnostics. ``options`` are passed to `sample_trace`."""
    with limit_blas_threads():
        trace = sample_trace(model.posterior, model.find_posterior_modes(), **options)
        if is_total_affected(model.posterior, trace):
            trace = replace(trace, all_rows_coefficients=_estimate_with_all_rows(model))
        diagnostics = run_diagnostics(model.posterior, model.settings, trace, model.search)
        return Fit(model, trace, diagnostics)


def _estimate_with_all_rows(robust_model: ModelBase) -> Array:
    """Compute the MAP coefficients of the non-robust model, which downweights no row."""
    model = robust_model.build_classical_model()
    mode = find_modes(model.posterior, model.search.starts[:1], tol=_ALL_ROWS_TOLERANCE)[0]
    return model.spec.layout.constrain(mode.theta[None])[0]["beta"][0]
