"""The result of a classical estimator."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bayesrobust.data.design import Design
from bayesrobust.data.messages import describe_rows
from bayesrobust.errors import require_probability
from bayesrobust.estimators.notes import describe_fit
from bayesrobust.estimators.options import EstimatorOptions
from bayesrobust.estimators.problem import (
    REJECTION_DISTANCE,
    RegressionProblem,
    Solution,
    guard_floating_point,
)
from bayesrobust.estimators.uncertainty import CovarianceEstimator
from bayesrobust.numerics.arrays import Array
from bayesrobust.render.tables import Overview, Table, format_interval_labels, format_rounded
from bayesrobust.render.text import render_overview_text


class PointFit:
    """A point estimate with its standard errors, as `estimate` returns it.

    Per-row results are Series on the index of the data, with NaN where a row was dropped.

    Attributes
    ----------
    method : str
        The name of the estimator.
    params : Series
        The coefficients.
    scale : float
        The residual scale. With error bars, it is in units of them.
    converged : bool
        Whether the iteration converged within ``max_iter`` steps.
    tuning : dict
        The constants used or estimated: ``c``, ``breakdown``, ``nu`` or ``inlier_share``.
    loss : Loss
        The loss of the standardised residuals that the coefficients minimise.

    Examples
    --------
    >>> import bayesrobust as br
    >>> fit = br.estimate("log_light ~ log_te", br.datasets.load("stars"))
    >>> list(fit.summary().columns)
    ['estimate', 'se', 'lower', 'upper']
    """

    def __init__(
        self,
        method: str,
        design: Design,
        problem: RegressionProblem,
        solution: Solution,
        options: EstimatorOptions,
    ) -> None:
        self.design, self._problem = design, problem
        self._solution, self._options = solution, options
        self.method = method
        coefficients = problem.to_coefficients @ solution.irls_result.coefficients[0]
        self.params = pd.Series(coefficients, index=list(design.terms), name="estimate")
        self.scale = solution.scale
        self.converged = bool(solution.irls_result.converged[0])
        self.tuning = solution.tuning
        self.loss = solution.loss

    @property
    def weights(self) -> pd.Series:
        """The final IRLS weights, excluding error bars; for a mixture, P(inlier)."""
        return self.design.to_row_series(self._solution.irls_result.weights[0], "weight")

    @property
    def residuals(self) -> pd.Series:
        """The response minus the fit, in the response's units."""
        values = self._solution.irls_result.residuals[0] * self._problem.error_bars
        return self.design.to_row_series(values, "residual")

    @property
    def leverage(self) -> pd.Series:
        """The diagonal of the hat matrix of least squares, weighted by error bars alone."""
        with guard_floating_point():
            orthonormal = np.linalg.qr(self._problem.Q).Q
        return self.design.to_row_series(np.vecdot(orthonormal, orthonormal), "leverage")

    @property
    def rejected(self) -> pd.Series:
        """True for the rows that the fit treats as outliers; False for dropped rows.

        Their residuals exceed 3.87 times ``scale``, where the weight of MM falls below 0.1. Least
        squares rejects none, RANSAC those outside its consensus set, and the mixture those with
        P(inlier) below 0.5. Student-t uses the residuals' MAD where that exceeds ``scale``.
        """
        rejected = self._solution.rejected
        if rejected is None:
            rejected = np.abs(self._solution.standardized_residuals) > REJECTION_DISTANCE
        return self.design.to_row_series(rejected.astype(float), "rejected") == 1

    @property
    def history(self) -> pd.DataFrame:
        """The coefficients at the start (row 0) and after each step of the last stage."""
        steps = self._solution.irls_result.history[:, 0] @ self._problem.to_coefficients.T
        return pd.DataFrame(steps, columns=self.params.index).rename_axis("iteration")

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Sentences on dropped rows, ties, exact fits and poorly determined coefficients."""
        with guard_floating_point():
            parts = self.design, self._problem, self._solution, self._covariance_estimator
            return tuple(describe_fit(*parts))

    @property
    def standard_errors(self) -> pd.Series:
        """The coefficients' standard errors; infinite for those that are not identified."""
        errors = self._compute_standard_errors(np.eye(len(self.params)))
        return pd.Series(errors, index=self.params.index, name="se")

    def conf_int(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Compute Student-t confidence intervals for the coefficients.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The confidence level.

        Returns
        -------
        DataFrame
            One row per coefficient, with columns ``lower`` and ``upper``.

        Examples
        --------
        >>> import bayesrobust as br
        >>> br.estimate("y ~ x", br.datasets.load("line60")).conf_int(0.9).shape
        (2, 2)
        """
        margin = self._compute_quantiles(ci_prob) * self.standard_errors
        return pd.DataFrame({"lower": self.params - margin, "upper": self.params + margin})

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate the coefficients with their standard errors and confidence intervals.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The confidence level.

        Returns
        -------
        DataFrame
            One row per coefficient, with columns ``estimate``, ``se``, ``lower`` and ``upper``.

        Examples
        --------
        >>> import bayesrobust as br
        >>> list(br.estimate("y ~ x", br.datasets.load("line60")).summary().index)
        ['Intercept', 'x']
        """
        return pd.concat([self.params, self.standard_errors, self.conf_int(ci_prob)], axis=1)

    def predict(self, new: Any = None, ci_prob: float = 0.95) -> pd.DataFrame:
        """Predict the mean response, with confidence limits.

        Parameters
        ----------
        new : table, optional
            Rows with the predictors; by default, the fitted rows. A missing value gives NaN.
        ci_prob : float, default 0.95
            The confidence level.

        Returns
        -------
        DataFrame
            One row per input row, with columns ``mean``, ``lower`` and ``upper``.

        Examples
        --------
        >>> import bayesrobust as br
        >>> br.estimate("y ~ x", br.datasets.load("line60")).predict({"x": [0, 5]}).shape
        (2, 3)
        """
        rows = self.design if new is None else self.design.encode_new_rows(new)
        mean = rows.X @ self.params.to_numpy() + (0.0 if rows.offset is None else rows.offset)
        margin = self._compute_quantiles(ci_prob).max() * self._compute_standard_errors(rows.X)
        columns = {"mean": mean, "lower": mean - margin, "upper": mean + margin}
        values = {
            name: rows.to_row_series(column, name).to_numpy() for name, column in columns.items()
        }
        return pd.DataFrame(values, index=rows.index)

    def __repr__(self) -> str:
        return render_overview_text(self._build_overview())

    def _repr_html_(self) -> str:
        from bayesrobust.render.html import render_overview_html

        return render_overview_html(self._build_overview())

    def _build_overview(self) -> Overview:
        title, *remarks = self._describe_fit()
        summary = self.summary().itertuples()
        rows = [[str(term), *format_rounded(values, values[1])] for term, *values in summary]
        table = Table("Coefficients", ["", "estimate", "se", *format_interval_labels(0.95)], rows)
        return Overview(None, title, remarks, [table])

    def _describe_fit(self) -> list[str]:
        constants = {"scale": self.scale} | self.tuning
        rejected = self.design.index[self.rejected.to_numpy()]
        return [
            f"{self.design.formula}, method {self.method!r}, {self.design.n:,} rows",
            ", ".join(f"{name} {value:.4g}" for name, value in constants.items())
            + f"; 95% intervals from {self.covariance_type} standard errors.",
            f"Rejects {describe_rows(rejected, max_count=10)}.",
            *self.notes,
        ]

    @property
    def covariance_type(self) -> str:
        """The name of the estimator of the standard errors, such as "HC3"."""
        with guard_floating_point():
            return self._covariance_estimator.covariance_type

    @cached_property
    def _covariance_estimator(self) -> CovarianceEstimator:
        with guard_floating_point():
            return CovarianceEstimator(
                self._problem, self._solution, self._options, self.design.cluster
            )

    def _compute_standard_errors(self, contrasts: Array) -> Array:
        with guard_floating_point():
            return self._covariance_estimator.compute_standard_errors(contrasts)

    def _compute_quantiles(self, ci_prob: float) -> Array:
        require_probability("ci_prob", ci_prob)
        with guard_floating_point():
            return stdtrit(self._covariance_estimator.count_degrees_of_freedom(), (1 + ci_prob) / 2)
