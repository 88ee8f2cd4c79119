"""The draws and diagnostics of a fitted model, with its summaries and predictions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.errors import InputError, require_choice
from bayesrobust.inference.trace import Trace
from bayesrobust.model.parameters import Values
from bayesrobust.model.settings import Settings
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.results import prediction
from bayesrobust.results.fitted import compute_fitted_mean, compute_fitted_response
from bayesrobust.results.quantities import compute_equal_tailed_interval, summarize_draws
from bayesrobust.results.verdict import Diagnostics

if TYPE_CHECKING:
    import xarray as xr

_MAX_COPIED_COLUMNS = 1000  # fewer columns of draws are summarized as one copy, not as views


class Result:
    """The base class of `Fit`: everything that can be computed without sampling again."""

    def __init__(
        self, posterior: Posterior, settings: Settings, trace: Trace, diagnostics: Diagnostics
    ) -> None:
        self.posterior, self.spec, self.design = posterior, posterior.spec, posterior.design
        self.settings, self.trace, self.seed = settings, trace, trace.seed
        self.diagnostics = diagnostics

    @cached_property
    def theta(self) -> Array:
        """The noise model's draws in the samplers' coordinates, of shape (draws, ndim)."""
        return self.spec.layout.to_theta(self.noise_draws)

    @property
    def noise_draws(self) -> Array:
        """The noise model's constrained draws, of shape (draws, ndim); they give row densities."""
        values = self.trace.noise_model_draws
        return (
            self.spec.layout.substitute_values(self.draws, dict(values)) if values else self.draws
        )

    @property
    def draws(self) -> Array:
        """The reported draws in the user's units, of shape (draws, ndim)."""
        return self.trace.constrained_draws.reshape(-1, self.posterior.ndim)

    @property
    def params(self) -> pd.Series:
        """The posterior means of the coefficients."""
        terms = self.spec.coefficient_names
        return pd.Series(self.draws[:, : len(terms)].mean(axis=0), terms, name="mean")

    @property
    def all_rows_params(self) -> pd.Series | None:
        """The coefficients of the non-robust model fitted to all rows, flagged or not.

        None unless the flagged rows change the mean of a non-negative response by over 5%.
        """
        if (coefficients := self.trace.all_rows_coefficients) is None:
            return None
        return pd.Series(coefficients, self.spec.coefficient_names, name="all_rows", copy=True)

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Summarize the posterior of the coefficients, followed by the other parameters.

        Parameters
        ----------
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.

        Returns
        -------
        DataFrame
            Columns mean, sd, lower, upper, ess (bulk) and r_hat. Under a logit or log link, three
            more give each coefficient's exponentiated median and limits, such as odds_ratio,
            odds_ratio_lower and odds_ratio_upper. A Weibull has time_ratio and hazard_ratio.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> fit.summary().columns.tolist()
        ['mean', 'sd', 'lower', 'upper', 'ess', 'r_hat']
        """
        parameters = [p for p in self.spec.layout.parameters if p.is_listed]
        terms, coords = self.spec.coefficient_names, self.spec.get_coords(self.design)
        other_labels = [
            label
            for parameter in parameters[1:]
            for label in parameter.get_labels(coords.get(parameter.dim or "", ()))
        ]
        labels = [
            *terms,
            *(f"{label} (model)" if label in terms else label for label in other_labels),
        ]
        table = self._summarize_parameters(
            [parameter.name for parameter in parameters], labels, ci_prob
        )
        for ratio_name, draws in self._compute_log_ratios().items():
            name = ratio_name.replace(" ", "_")
            limits = compute_equal_tailed_interval(draws, ci_prob)
            with np.errstate(over="ignore"):
                ratios = np.exp([np.median(draws, axis=0), *limits])
            table[[name, f"{name}_lower", f"{name}_upper"]] = pd.DataFrame(ratios.T, terms)
        return table

    def _compute_log_ratios(self) -> Values:
        if not self.spec.ratio_name:
            return {}
        values = self.spec.layout.split_values(self.draws)
        family = self.spec.likelihood.get_inlier_family(values)
        return family.compute_log_ratios(values["beta"], self.design.scale_X is None)

    def group_effects(self, factor: Any = None, ci_prob: float = 0.95) -> pd.DataFrame:
        """Summarize each level's deviation from the population coefficients.

        Parameters
        ----------
        factor : str, optional
            The grouping factor; required if the model has several.
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.

        Returns
        -------
        DataFrame
            Indexed by (effect, group), with columns mean, sd, lower, upper, ess, r_hat and the
            level's outlier_probability.

        Examples
        --------
        >>> import bayesrobust as br
        >>> data = br.datasets.load("line60").assign(site=list("abcdef") * 10)
        >>> table = br.fit("y ~ x + (1 | site)", data, seed=1).group_effects("site")
        """
        if isinstance(factor, float):  # as in group_effects(0.9)
            factor, ci_prob = None, factor
        term = self.get_group_term(factor)
        group = self.design.groups[term.factor_index]
        effects = (
            term.names if group.is_from_keyword else [effect.label for effect in group.effects]
        )
        index = pd.MultiIndex.from_product([effects, group.levels], names=["effect", "group"])
        probabilities = term.compute_outlier_probability(self.spec.layout.split_values(self.draws))
        table = self._summarize_parameters(term.names, index, ci_prob)
        return table.assign(outlier_probability=np.tile(probabilities, len(effects)))

    def get_group_term(self, factor: str | None) -> GroupTerm:
        """Return the term for ``factor``, which may be None if the model has only one."""
        terms = {self.design.groups[term.factor_index].name: term for term in self.spec.groups}
        if not terms:
            raise InputError("This model has no groups. Add a term such as (1 | g), or group=.")
        factor = next(iter(terms)) if factor is None and len(terms) == 1 else factor
        require_choice("factor", factor, list(terms))
        return terms[str(factor)]

    def _summarize_parameters(
        self, names: Sequence[str], index: Any, ci_prob: float
    ) -> pd.DataFrame:
        blocks = [self.spec.layout.slices[name] for name in names]
        if sum(block.stop - block.start for block in blocks) < _MAX_COPIED_COLUMNS:
            blocks = [np.r_[*blocks]]  # one copy is faster than many small tables
        parts = [summarize_draws(self.draws[:, block], None, ci_prob) for block in blocks]
        columns = np.r_[*blocks]
        table = pd.concat(parts).set_axis(index)
        return table.assign(ess=self.trace.ess[columns], r_hat=self.trace.r_hat[columns])

    def classical(self) -> Result:
        """Fit the same model without allowance for outliers. Implemented by `Fit`."""
        raise NotImplementedError

    @property
    def outlier_probability(self) -> pd.Series:
        """The posterior probability that each row is an outlier; NaN where a row was dropped.

        Under a mixture, it is the probability of belonging to an outlier component. Under the
        Gaussian and Student-t, it is the probability that the row's absolute residual, in robust
        sds, exceeds the 95% quantile of the largest of n absolute standard Normal values.
        """
        return self.design.to_row_series(
            self.trace.outlier_probability.copy(), "outlier_probability"
        )

    @property
    def outliers(self) -> pd.Index:
        """The labels of the rows whose outlier probability is above one half."""
        return self.design.labels[self.trace.is_flagged]

    @cached_property
    def _fitted_and_residuals(self) -> tuple[Array, Array]:
        columns = self.posterior.columns
        with limit_blas_threads():
            if not self.spec.likelihood.is_additive:
                fitted = compute_fitted_response(self.posterior, self.draws)
                return fitted, self.design.y_per_trial - fitted
            mean = compute_fitted_mean(self.posterior, self.draws)
        return columns["baseline"] + mean, columns["y"] - mean

    @property
    def residuals(self) -> pd.Series:
        """The response minus `fitted`; NaN where a row was dropped."""
        return self.design.to_row_series(self._fitted_and_residuals[1].copy(), "residual")

    @property
    def fitted(self) -> pd.Series:
        """The posterior mean of each row's expected response, for a binomial as a proportion."""
        return self.design.to_row_series(self._fitted_and_residuals[0].copy(), "fitted")

    @property
    def modes(self) -> pd.DataFrame:
        """The posterior's modes by decreasing weight: weight, coefficients and rejected rows.

        If ``pm.sample`` could not cross from the first mode to another, the additional column
        ``separate`` marks that mode.
        """
        modes = self.trace.mode_summaries
        terms = [
            f"beta[{t}]" if t in ("weight", "rejected", "separate") else t
            for t in self.spec.coefficient_names
        ]
        table = pd.DataFrame([mode.coefficients for mode in modes], columns=terms)
        table.insert(0, "weight", [mode.weight for mode in modes])
        rejected = pd.Series(
            [self.design.labels[mode.outlier_indices].tolist() for mode in modes],
            name="rejected",
        )
        table = pd.concat([table, rejected], axis=1).rename_axis("mode")
        is_separate = [mode.is_separate for mode in modes]
        return table.assign(separate=is_separate) if any(is_separate) else table

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws as an ArviZ DataTree, in the data's units.

        It includes log_likelihood if draws times rows is at most 25 million; `loo` does not need
        that group. Under a mixture, ``az.loo`` can overestimate the elpd, because the outlier
        densities were estimated from the same rows; use `loo`. The DataTree holds copies, so
        changing it does not change the fit.
        """
        from bayesrobust.results.inference_data import to_datatree

        with limit_blas_threads():
            return to_datatree(self.posterior, self.trace, self.theta)

    def posterior_predictive(self, draws: int | None = None, kind: str = "inlier") -> xr.DataTree:
        """Return `idata` with replicated responses, for ArviZ's posterior predictive checks.

        Parameters
        ----------
        draws : int, optional
            The maximum number of draws per chain. The default gives up to 10 million replicates.
        kind : {"inlier", "any"}, default "inlier"
            Whether each replicate is a new inlier, or a new row that may be an outlier.

        Returns
        -------
        xarray.DataTree
            The thinned `idata`, with a posterior_predictive group.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> fit.posterior_predictive(100)["posterior_predictive"].sizes["draw"]
        100
        """
        from bayesrobust.results.predictive_data import build_predictive_datatree

        with limit_blas_threads():
            return build_predictive_datatree(self.posterior, self.trace, self.theta, draws, kind)

    def predict(
        self, new: Any = None, kind: str = "mean", ci_prob: float = 0.95, *, groups: bool = True
    ) -> pd.DataFrame:
        """Predict the response, with an equal-tailed interval.

        Parameters
        ----------
        new : table, or for a curve an array like x, optional
            The default is the fitted rows. Rows without an error bar get the median one. Effects
            of unseen groups are drawn from the population distribution.
        kind : {"mean", "inlier", "any"}, default "mean"
            Whether the interval is for the mean response, a new inlier, or a new observation that
            may be an outlier. A binomial's mean is a proportion, and its new responses are counts.
        ci_prob : float, default 0.95
            Probability of the interval.
        groups : bool, default True
            If False, group effects are zero, which gives the population-level prediction.

        Returns
        -------
        DataFrame
            Columns mean, lower and upper (NaN where a predictor is missing), and extrapolated
            (whether a predictor lies outside its fitted range).

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> fit.predict({"log_te": [4.4, 6.0]}, kind="inlier")["extrapolated"].tolist()
        [False, True]
        """
        predictor = prediction.Predictor(self.posterior, new, self.seed, kind, groups)
        draws = self.get_predictive_draws(kind)
        table = prediction.summarize_predictions(predictor, draws, self.design.predictors, ci_prob)
        if kind != "mean" and self.spec.needs_inlier_model:
            mean = self.predict(new, groups=groups)["mean"].to_numpy()
            trials = predictor.design.trials
            table["mean"] = mean * (
                1 if trials is None else predictor.design.to_row_series(trials, "").array
            )
        return table

    def get_predictive_draws(self, kind: str) -> Array:
        """Return the draws for predictions of ``kind``; new responses need the noise model's."""
        return self.noise_draws if kind != "mean" and self.spec.needs_inlier_model else self.draws

    def scatter(self, new: Any = None) -> pd.Series:
        """Compute the posterior mean of the intrinsic scatter (sigma) at each row.

        Parameters
        ----------
        new : table, optional
            The default is the fitted rows.

        Returns
        -------
        Series
            Standard deviations in the response's units, excluding any error bars.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> sigma = fit.scatter({"log_te": [4.0, 4.5]})
        """
        predictor = prediction.Predictor(self.posterior, new, self.seed, "inlier")
        has_trend = "scatter_trend" in self.spec.layout.slices
        return prediction.predict_sigma(predictor, self.noise_draws if has_trend else self.draws)
