"""A scikit-learn regressor. It needs the package's ``sklearn`` extra."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from bayesrobust import api
from bayesrobust.errors import InputError, require_flag
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.numerics.arrays import Array

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bayesrobust.sklearn needs scikit-learn. Run: pip install scikit-learn",
        name=error.name,
    ) from error


class BayesRobustRegressor(RegressorMixin, BaseEstimator):
    """Robust Bayesian linear regression on arrays: `bayesrobust.fit` as an estimator.

    Parameters
    ----------
    likelihood : {"mixture", "student_t", "gaussian", "nuisance"} or a likelihood object
        The noise model, "mixture" by default. See `bayesrobust.Model`.
    fit_intercept : bool, default True
        Whether the model has an intercept.
    priors : "flat" or dict, optional
        As for `bayesrobust.Model`. The keys are "Intercept" and either DataFrame column names or
        the positional names "x0", "x1", ... A column name takes precedence over a positional one.
    sampler : {"auto", "pymc", "emcee"}, default "auto"
        See `bayesrobust.Model.sample`.
    draws : int, default 1000
        Draws per chain.
    chains : int, default 4
        The number of chains.
    random_state : int or RandomState, optional
        None draws a seed from NumPy's global generator.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        Posterior means of the slopes; for collinear columns, the minimum-norm solution.
    intercept_ : float
        Posterior mean of the intercept, or 0.0 without one.
    outlier_probability_ : ndarray of shape (n_samples,)
        Posterior outlier probability of each training row.
    result_ : Fit
        The full posterior, with summaries, diagnostics and plots. Its terms are "x0", "x1", ...

    Examples
    --------
    >>> import bayesrobust as br
    >>> stars = br.datasets.load("stars")
    >>> regressor = BayesRobustRegressor(random_state=1).fit(stars[["log_te"]], stars["log_light"])
    >>> bool(regressor.coef_[0] > 1.5)
    True
    """

    def __init__(
        self,
        likelihood: str | Likelihood = "mixture",
        *,
        fit_intercept: bool = True,
        priors: Mapping[str, Any] | str | None = None,
        sampler: str = "auto",
        draws: int = 1000,
        chains: int = 4,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.fit_intercept = fit_intercept
        self.priors = priors
        self.sampler = sampler
        self.draws = draws
        self.chains = chains
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self
        """
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        if not isinstance(self.fit_intercept, np.bool_):
            require_flag("fit_intercept", self.fit_intercept)
        seed: Any = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(np.iinfo(np.int32).max)
        formula = "y ~ ." if self.fit_intercept else "y ~ 0 + ."
        table = _to_dataframe(X).assign(y=y)
        self.result_ = api.fit(
            formula,
            table,
            self.likelihood,
            family="gaussian",
            priors=self._map_prior_names(formula, table),
            sampler=self.sampler,
            draws=self.draws,
            chains=self.chains,
            seed=seed,
            progress=False,
        )
        params = _compute_minimum_norm_coefficients(self.result_, X.shape[1])
        self.intercept_ = float(params[0]) if self.fit_intercept else 0.0
        self.coef_ = params[-X.shape[1] :]
        self.outlier_probability_ = self.result_.outlier_probability.to_numpy(copy=True)
        return self

    def predict(self, X: Any) -> Array:
        """Predict the posterior mean of the response.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._validate_features(X) @ self.coef_ + self.intercept_

    def predict_interval(self, X: Any, kind: str = "mean", ci_prob: float = 0.95) -> Array:
        """Compute a credible or predictive interval for each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        kind : str, default "mean"
            The quantity to predict, as for `Fit.predict`.
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and upper bounds.
        """
        table = _to_dataframe(self._validate_features(X))
        return self.result_.predict(table, kind, ci_prob)[["lower", "upper"]].to_numpy()

    def _map_prior_names(self, formula: str, table: pd.DataFrame) -> Any:
        """Return ``priors`` with feature names replaced by the positional names in ``table``."""
        term_by_feature = dict(zip(getattr(self, "feature_names_in_", ()), table, strict=False))
        if not isinstance(self.priors, Mapping) or term_by_feature.keys().isdisjoint(self.priors):
            return self.priors
        model = api.Model(formula, table, self.likelihood, family="gaussian")
        # A model parameter such as "sigma" takes precedence over a column of the same name.
        parameter_names = set(model.spec.priors) - set(table)
        name_by_term: dict[str, str] = {}
        for name in self.priors:
            term = name if name in parameter_names else term_by_feature.get(name, name)
            if name_by_term.setdefault(term, name) != name:
                raise InputError(
                    f"priors names one column twice, as {name_by_term[term]!r} and as {name!r}. "
                    "Use only the DataFrame's column names."
                )
        return {term: self.priors[name] for term, name in name_by_term.items()}

    def _validate_features(self, X: Any) -> Array:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)


def _compute_minimum_norm_coefficients(fit: api.Fit, slope_count: int) -> Array:
    """Return the posterior means, with unidentified directions set to minimize the slopes' norm.

    A direction is unidentified if it is in the null space of the design and no user prior
    constrains it. Its posterior mean is only Monte Carlo noise from a very wide prior.
    """
    params, null_basis = fit.params, fit.spec.mean.build_basis(fit.design).null_space
    if null_basis.size:
        null_basis = null_basis @ null_space(
            null_basis[params.index.isin(dict(fit.settings.priors))]
        )
    means = params.to_numpy()
    return means - null_basis @ np.linalg.lstsq(null_basis[-slope_count:], means[-slope_count:])[0]


def _to_dataframe(X: Array) -> pd.DataFrame:
    return pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])])
