"""`Model`: its arguments, and the methods that maximize and sample its posterior."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bayesrobust.api.map_fit import MAP_TOLERANCE, MapFit, build_map_fit
from bayesrobust.api.model_base import ModelBase
from bayesrobust.api.posterior_fit import Fit, sample_model
from bayesrobust.data import build_design
from bayesrobust.defaults.family_selection import read_response
from bayesrobust.errors import (
    get_keyword_names,
    raise_for_unknown_keywords,
    warn_not_converged,
)
from bayesrobust.inference.modes import find_modes
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.noise import Family
from bayesrobust.model.settings import Settings
from bayesrobust.numerics.threads import limit_blas_threads


class Model(ModelBase):
    """A Bayesian regression model for data with outliers.

    Parameters
    ----------
    formula : str
        Such as ``"log(y) ~ x + I(x**2) + C(site)"``. It may add group terms such as ``(1 | g)`` and
        ``(x | g)``, smooths such as ``s(x)``, and ``offset(x)``.
    data : DataFrame, Polars frame or dict of columns
        Incomplete rows are dropped, and counted in the summary.
    likelihood : {"mixture", "student_t", "gaussian", "nuisance", "plain"} or a likelihood object
        See `Mixture`, `StudentT`, `Gaussian` and `Nuisance` for their settings. "plain" is
        ``family`` without an outlier component.
    yerr : column name, array or number, optional
        Known measurement standard deviations (error bars) of the response. A pair
        ``(minus, plus)`` gives asymmetric errors.
    scatter : bool, default True
        False fixes the intrinsic scatter at zero, which leaves only the error bars.
    priors : "flat" or dict, optional
        "flat" puts flat priors on the coefficients. A dict maps parameter names to a `Prior` or
        to the ``(mean, sd)`` of a normal prior, in the units of the data.
    family : str or Family, optional
        "gaussian", "bernoulli", "binomial", "beta", "cumulative", "poisson", "negativebinomial",
        "gamma", "lognormal" or "weibull"; "zero_inflated_" before either count family; or "hurdle_"
        before those, "gamma" or "lognormal". By default a response with two values is Bernoulli, an
        ordered Categorical is cumulative, times with ``event`` are Weibull, and others continuous.
    link : str, optional
        "logit", "probit" or "cloglog" for Bernoulli, binomial and beta; "logit" or "probit" for
        cumulative; "log" or "inverse" for gamma.
    trials : column name, array or number, optional
        The number of trials of a binomial response.
    zero : str, optional
        A formula for the logit of the probability of a zero, such as ``"~ x"``. By default a hurdle
        family uses the fixed terms of ``formula``, and a zero-inflated family a constant.
    event : column name or array, optional
        For a survival time: 1 or True if the event was observed, and 0 or False if it is censored.
    weights : column name or array, optional
        Relative precisions, as in weighted least squares. Under a link, they multiply each row's
        log likelihood, as in R's ``glm``.
    xerr : dict, optional
        Error bars by predictor, each given as for ``yerr``.
    xy_corr : column name, array, number, or dict of these by predictor, optional
        The correlation between the errors in a predictor and in the response.
    censored : column name or array, optional
        -1 or "upper" where y is an upper limit, 1 or "lower" for a lower limit, otherwise 0.
    group : column name, optional
        The grouping factor for partially pooled intercepts.
    group_slopes : term or list of terms, optional
        Terms whose slopes also vary by ``group``.
    sigma : str, optional
        A formula for the log of the noise standard deviation, such as ``"~ x"``.
    autocorrelation : True or column name, optional
        AR(1) errors, in row order or in the order of a time column.
    trusted : boolean mask or column name, optional
        Rows known to be inliers.
    cluster : column name or array, optional
        Labels of clusters within which errors may be correlated. It makes the intervals
        cluster-robust under any likelihood.
    context : dict, optional
        User-defined functions and constants that the formulas may use, by name.

    Examples
    --------
    >>> import bayesrobust as br
    >>> model = br.Model("log_light ~ log_te", br.datasets.load("stars"))
    >>> model.parameter_names[:2]
    ['Intercept', 'log_te']
    >>> result = model.sample(seed=1)
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        likelihood: str | Likelihood = "mixture",
        yerr: Any = None,
        scatter: bool = True,
        priors: Mapping[str, Any] | str | None = None,
        *,
        xerr: Mapping[str, Any] | None = None,
        xy_corr: Any = None,
        family: str | Family | None = None,
        link: str | None = None,
        trials: Any = None,
        zero: str | None = None,
        event: Any = None,
        weights: Any = None,
        censored: Any = None,
        group: Any = None,
        group_slopes: str | Sequence[str] | None = None,
        sigma: str | None = None,
        autocorrelation: Any = None,
        trusted: Any = None,
        cluster: Any = None,
        context: Mapping[str, Any] | None = None,
        **unknown_options: Any,
    ) -> None:
        raise_for_unknown_keywords(list(unknown_options), get_keyword_names(Model))
        slopes = [group_slopes] if isinstance(group_slopes, str) else group_slopes
        build = partial(
            build_design,
            formula,
            data,
            yerr=yerr,
            xerr=xerr,
            xy_corr=xy_corr,
            weights=weights,
            trials=trials,
            zero=zero,
            event=event,
            censored=censored,
            trusted=trusted,
            cluster=cluster,
            group=group,
            group_slopes=None if slopes is None else list(slopes) or None,
            sigma=sigma,
            autocorrelation=autocorrelation,
            context=context,
        )
        design, selected_likelihood = read_response(build, likelihood, family, link)
        settings = Settings.from_arguments(
            selected_likelihood, scatter, priors, None, family is not None
        )
        self._resolve_defaults(design, settings)

    def map(self, start: Any = None) -> MapFit:
        """Find the MAP estimate by multistart EM, followed by Newton's method.

        Scales are optimized on the log scale and mixture weights on the probit scale, which keeps
        them away from their bounds.

        Parameters
        ----------
        start : sequence, dict or list of these, optional
            Additional starting points: all coefficients in order, or values by parameter name.

        Returns
        -------
        MapFit
        """
        model = self._with_starts(start)
        with limit_blas_threads():
            mode = find_modes(model.posterior, model.search.starts, MAP_TOLERANCE)[0]
        if not mode.has_converged:
            warn_not_converged(
                "The search for the MAP stopped before it converged. Try another start."
            )
        return build_map_fit(model.posterior, mode)

    def sample(
        self,
        sampler: str = "auto",
        draws: int = 1000,
        chains: int = 4,
        seed: int | None = None,
        start: Any = None,
        progress: bool = True,
        **unknown_options: Any,
    ) -> Fit[Model]:
        """Draw samples from the posterior.

        Parameters
        ----------
        sampler : {"auto", "pymc", "emcee"}, default "auto"
            Vectorized MCMC in NumPy, NUTS, or emcee. Sampling continues until R-hat <= 1.01 and
            bulk and tail ESS >= 400; a `ConvergenceWarning` is issued if that fails.
        draws : int, default 1000
            Draws to keep per chain. More are kept if the convergence criteria require it.
        chains : int, default 4
            The number of chains.
        seed : int, optional
            The random seed. By default one is generated and stored as ``fit.seed``.
        start : sequence, dict or list of these, optional
            Additional starting points for the mode search, as for `map`.
        progress : bool, default True
            Show a progress bar once sampling has taken two seconds.

        Returns
        -------
        Fit
        """
        raise_for_unknown_keywords(list(unknown_options), get_keyword_names(Model.sample))
        fit = self.run(
            start, sampler=sampler, draws=draws, chains=chains, seed=seed, progress=progress
        )
        if not fit.diagnostics.converged:
            warn_not_converged(fit.diagnostics.headline)
        return fit

    def run(self, start: Any = None, **options: Any) -> Fit[Model]:
        """Sample as `sample` does, but without issuing a `ConvergenceWarning`."""
        return sample_model(self._with_starts(start), **options)
