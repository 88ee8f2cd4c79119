"""Methods of `Fit` that compute derived quantities from the draws."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesrobust.errors import require_memory
from bayesrobust.results import derived, inversion, marginal_means, screening, slopes
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.result import Result

if TYPE_CHECKING:
    import xarray as xr


class PosteriorQueries(Result):
    """Derived quantities of a fit: expressions, means, contrasts, slopes and inversions."""

    def derive(
        self,
        expression: str | Sequence[str] | Mapping[str, str],
        ci_prob: float = 0.95,
        context: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Summarize the posterior of expressions of the parameters.

        Parameters
        ----------
        expression : str, list of str or dict of str
            Such as ``"-Intercept / x"``, in the names of `summary`. The keys of a dict label the
            rows. The mean of a comparison, such as ``"x > 0"``, is its posterior probability.
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.
        context : dict, optional
            Additional functions and constants that the expression may use, as for a formula.

        Returns
        -------
        DataFrame
            One row per expression, with columns mean, sd, lower, upper and median. Where a few
            extreme draws dominate, mean and sd are NaN, and an additional column, note, says so.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> table = fit.derive({"root": "-Intercept / log_te", "positive": "log_te > 0"})
        """
        labels = self.spec.get_labels(self.design)
        context = {**self.design.context, **(context or {})}
        return derived.summarize_expressions(self.draws, labels, expression, context, ci_prob)

    def estimate_means(
        self,
        factor: str,
        by: str | Sequence[str] | None = None,
        ci_prob: float = 0.95,
        *,
        scale: str = "response",
    ) -> pd.DataFrame:
        """Compute the estimated marginal mean of each level of a factor, as emmeans does.

        Numeric predictors are held at their means. The levels of other factors are weighted
        equally, and a nested factor is averaged within its parent. A GLM is averaged on the link
        scale.

        Parameters
        ----------
        factor : str
            The column whose levels each get a mean.
        by : str or list of str, optional
            Columns within whose levels the means are computed.
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.
        scale : {"response", "link"}, default "response"
            The scale of the mean response, or that of the linear predictor.

        Returns
        -------
        DataFrame
            Columns mean, sd, lower, upper and median. A mean that depends on an empty cell is NaN,
            and an additional column, note, says "not estimable".

        Examples
        --------
        >>> import bayesrobust as br
        >>> data = {"y": [4.1, 3.8, 4.3, 4.0, 6.2, 5.9, 6.1, 5.7], "site": list("aaaabbbb")}
        >>> br.fit("y ~ site", data, seed=1).estimate_means("site")["median"].round().tolist()
        [4.0, 6.0]
        """
        return marginal_means.compute_marginal_means(self, factor, by, ci_prob, scale)

    def contrasts(
        self,
        factor: str,
        by: str | Sequence[str] | None = None,
        ci_prob: float = 0.95,
        *,
        scale: str = "response",
    ) -> pd.DataFrame:
        """Compare the `estimate_means` of each pair of a factor's levels.

        Parameters
        ----------
        factor : str
            The column whose levels are compared.
        by : str or list of str, optional
            Columns within whose levels the comparisons are made.
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.
        scale : {"response", "link", "ratio"}, default "response"
            The difference of the mean responses, the difference of the linear predictors, or the
            ratio of the mean responses. For a response such as ``log(y)``, the ratio is that of
            the geometric means of y.

        Returns
        -------
        DataFrame
            Columns mean, sd, lower, upper, probability (of a difference above 0, or a ratio above
            1) and median. If any entry is NaN, an additional column, note, gives the reason.

        Examples
        --------
        >>> import bayesrobust as br
        >>> data = {"y": [4.1, 3.8, 4.3, 4.0, 6.2, 5.9, 6.1, 5.7], "site": list("aaaabbbb")}
        >>> br.fit("y ~ site", data, seed=1).contrasts("site").index.tolist()
        ['b - a']
        """
        return marginal_means.compute_contrasts(self, factor, by, ci_prob, scale)

    def slopes(
        self, predictor: str, by: str | Sequence[str] | None = None, ci_prob: float = 0.95
    ) -> pd.DataFrame:
        """Compute the average marginal effect of a predictor on the mean response.

        Parameters
        ----------
        predictor : str
            A numeric column. The derivative with respect to it is averaged over the fitted rows.
        by : str or list of str, optional
            Columns within whose levels the average is taken.
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.

        Returns
        -------
        DataFrame
            Columns mean, sd, lower, upper, probability (of a positive slope) and median.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> table = fit.slopes("log_te")
        """
        return slopes.compute_average_slopes(self, predictor, by, ci_prob)

    def invert(
        self,
        y: Any,
        replicates: int = 1,
        ci_prob: float = 0.95,
        *,
        x: str | None = None,
        at: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Estimate a predictor from newly measured responses (inverse prediction).

        Parameters
        ----------
        y : number, list or Series
            The responses. Under a GLM family each is a mean response: for the binomial, 0.5 gives
            the median effective dose.
        replicates : int, default 1
            The number of measurements that each ``y`` is the mean of.
        ci_prob : float, default 0.95
            Probability of the equal-tailed credible interval.
        x : str, optional
            The predictor to solve for; required if there are several.
        at : dict, optional
            Values of the other columns. The defaults are typical values and a new group.

        Returns
        -------
        DataFrame
            One row per response, with columns mean, sd, lower and upper, and:

            - critical_value: the estimate that 5% of blanks (x = 0) exceed.
            - detection_limit: the x whose estimate exceeds critical_value 95% of the time.
            - note: marks extrapolation, and a ``y`` near or outside the limits of the curve.
            - median: the estimate to report where mean and sd are NaN.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> table = fit.invert([4.8, 5.0], replicates=3)
        """
        noise_draws = self.get_predictive_draws("inlier")
        return inversion.predict_inverse(
            self.posterior, self.draws, noise_draws, self.seed, y, x, at, replicates, ci_prob
        )

    def screen(self, new: Any) -> pd.DataFrame:
        """Compute outlier probabilities for new rows, without refitting.

        Parameters
        ----------
        new : table
            The predictors and the response. Each row is evaluated separately.

        Returns
        -------
        DataFrame
            Columns fitted, residual, outlier_probability, and log_density: the log of the row's
            posterior predictive density.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> table = fit.screen({"log_te": [4.4, 4.4], "log_light": [5.0, 9.0]})
        >>> (table["outlier_probability"] > 0.5).tolist()
        [False, True]
        """
        predictor = Predictor(self.posterior, new, self.seed, "any")
        return screening.screen_new_rows(
            predictor, self.draws, self.get_predictive_draws("any"), self.design.n
        )

    def predict_draws(
        self, new: Any = None, kind: str = "mean", *, groups: bool = True
    ) -> xr.DataArray:
        """Return the posterior draws that `predict` summarizes.

        Parameters
        ----------
        new, kind, groups
            As in `predict`.

        Returns
        -------
        xarray.DataArray
            With dimensions (chain, draw, row); NaN where a predictor is missing.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> fit.predict_draws({"log_te": [4.0, 4.5]}).dims
        ('chain', 'draw', 'row')
        """
        import xarray as xr

        predictor = Predictor(self.posterior, new, self.seed, kind, groups)
        row_mask = predictor.design.row_mask
        chain_count, draw_count = self.trace.log_density.shape
        require_memory(
            "draws", chain_count * draw_count * len(row_mask), "Use predict, or fewer rows."
        )
        table = np.full((chain_count * draw_count, len(row_mask)), np.nan)
        indices = np.flatnonzero(row_mask)
        for rows, _, predictions in predictor.iter_draws(self.get_predictive_draws(kind)):
            table[:, indices[rows]] = predictions
        labels = predictor.design.index.to_flat_index().rename("row")
        coords = {"chain": np.arange(chain_count), "draw": np.arange(draw_count), "row": labels}
        return xr.DataArray(
            table.reshape(chain_count, draw_count, -1), coords, list(coords), name=kind
        )
