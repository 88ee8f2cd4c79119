"""The default fit and its classical peers, behind one interface for the accuracy benchmarks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.optimize import minimize_scalar

import bayesrobust as br

_MAX_OUTLIER_WEIGHT = 0.1  # MM flags the rows with a smaller robustness weight
_GLM_FAMILIES = {"poisson": sm.families.Poisson, "bernoulli": sm.families.Binomial}


@dataclass(frozen=True)
class Estimate:
    """Coefficients in the column order of `problem.X`, their 95% intervals, and an outlier mask."""

    coefficients: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_flagged: np.ndarray
    cautions: tuple = ()
    converged: bool = True

    @property
    def standard_errors(self):
        return (self.upper - self.lower) / (2 * 1.96)

    def is_covered(self, truth):
        return (self.lower <= truth) & (truth <= self.upper)


def fit_bayesian(problem, likelihood="mixture"):
    fit = br.fit(
        problem.formula, problem.data, likelihood, family=problem.family, seed=1, progress=False
    )
    summary = fit.summary().loc[fit.params.index, ["mean", "lower", "upper"]]
    is_flagged, diagnostics = fit.outlier_probability.to_numpy() > 0.5, fit.diagnostics
    return Estimate(*summary.to_numpy().T, is_flagged, diagnostics.cautions, diagnostics.converged)


def fit_mm(problem):
    fit = br.estimate(problem.formula, problem.data, "mm")
    summary = fit.summary()[["estimate", "lower", "upper"]]
    return Estimate(*summary.to_numpy().T, fit.weights.to_numpy() < _MAX_OUTLIER_WEIGHT)


def _fit_random_intercepts(X, y, groups):
    """Fit generalized least squares at the REML estimate of the intraclass correlation.

    statsmodels' MixedLM fails on many real datasets, and one parameter needs only a line search.
    """
    Xy = pd.DataFrame(np.column_stack([X, y]))
    by_group = Xy.groupby(groups.to_numpy())
    means, sizes = by_group.transform("mean").to_numpy(), by_group[0].transform("size").to_numpy()

    def fit_gls(log_ratio):
        """Return the fit and the REML criterion at a log ratio of group to residual variance."""
        design_effects = 1 + sizes * np.exp(log_ratio)
        whitened = Xy.to_numpy() - means * (1 - design_effects**-0.5)[:, None]
        fit = sm.OLS(whitened[:, -1], whitened[:, :-1]).fit()
        log_determinants = np.sum(np.log(design_effects) / sizes)
        log_determinants -= np.linalg.slogdet(fit.normalized_cov_params)[1]
        return fit, fit.df_resid * np.log(fit.ssr) + log_determinants

    return fit_gls(minimize_scalar(lambda x: fit_gls(x)[1], bounds=(-12, 16)).x)[0]


def fit_classical(problem, robust_errors=True):
    """Fit least squares, a maximum-likelihood GLM or the Gaussian mixed model.

    With `robust_errors`, least squares has HC3 errors and maximum likelihood has HC0 errors.
    """
    X, y = problem.X, problem.data.y.to_numpy()
    column_scales = np.abs(X).max(axis=0)
    scaled_X = X / column_scales
    if "g" in problem.data:
        fit = _fit_random_intercepts(scaled_X, y, problem.data.g)
    elif problem.family == "gaussian":
        fit = sm.OLS(y, scaled_X).fit(cov_type="HC3" if robust_errors else "nonrobust", use_t=True)
    else:
        model = sm.GLM(y, scaled_X, _GLM_FAMILIES[problem.family]())
        fit = model.fit(cov_type="HC0" if robust_errors else "nonrobust")
    table = np.column_stack([fit.params, fit.conf_int()]) / column_scales[:, None]
    return Estimate(*table.T, np.zeros(len(y), bool))


METHODS = {"bayesrobust": fit_bayesian, "classical": fit_classical, "MM": fit_mm}
