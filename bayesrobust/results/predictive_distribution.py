"""Methods of `Fit` that describe the posterior predictive distribution of a new inlier."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import RowBlock
from bayesrobust.data.family_options import compute_category_scores
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.result import Result
from bayesrobust.results.simulation import DrawBudget

# Quantiles use _SIMULATED_CELLS / rows responses for each row, up to a maximum at which the Monte
# Carlo error of a Normal's 99th centile is about 1% of its sd.
_SIMULATED_CELLS, _MAX_SIMULATED_RESPONSES = 2**23, 100_000
_SURVIVAL_BUDGET = DrawBudget(max_cells=2**22, min_draws=100)  # each time counts as a row


class PredictiveDistribution(Result):
    """The quantiles, category probabilities and survival function of a new inlier."""

    def predict_quantiles(
        self,
        new: Any = None,
        probabilities: float | Sequence[float] = (0.1, 0.5, 0.9),
        *,
        groups: bool = True,
    ) -> pd.DataFrame:
        """Predict quantiles of a new inlier, such as the centile curves of a growth chart.

        They are simulated from the posterior predictive distribution, so they include the
        uncertainty of the parameters.

        Parameters
        ----------
        new : table, or for a curve an array like x, optional
            The default is the fitted rows.
        probabilities : float or list of float, default (0.1, 0.5, 0.9)
            Each strictly between 0 and 1.
        groups : bool, default True
            If False, group effects are zero.

        Returns
        -------
        DataFrame
            One column for each probability; NaN where a predictor is missing.

        Examples
        --------
        >>> import bayesrobust as br
        >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
        >>> fit.predict_quantiles({"log_te": [4.4, 4.5]}, [0.1, 0.9]).columns.tolist()
        [0.1, 0.9]
        """
        levels = _read_numbers("probabilities", probabilities)
        if not np.all((levels > 0) & (levels < 1)):
            raise InputError(
                f"probabilities must lie strictly between 0 and 1; got {probabilities!r}."
            )
        predictor = Predictor(self.posterior, new, self.seed, "inlier", groups)
        draws = predictor.thin_draws(self.get_predictive_draws("inlier"))
        count = min(_SIMULATED_CELLS // max(predictor.design.n, 1), _MAX_SIMULATED_RESPONSES)

        def compute_quantiles(block: RowBlock) -> Array:
            replicates = islice(predictor.iter_responses(block), max(1, count // len(draws)))
            responses = np.sort(np.hstack([replicate.T for replicate in replicates]))
            return responses[:, (levels * responses.shape[1]).astype(int)].T

        return _tabulate_blocks(predictor, draws, compute_quantiles, levels)

    def predict_probabilities(self, new: Any = None, *, groups: bool = True) -> pd.DataFrame:
        """Predict the probability of each category of an ordinal or binary response.

        Parameters
        ----------
        new : table, optional
            The default is the fitted rows.
        groups : bool, default True
            If False, group effects are zero.

        Returns
        -------
        DataFrame
            The posterior mean probabilities of a new inlier, with one column for each category.

        Examples
        --------
        >>> import bayesrobust as br
        >>> data = {"dose": range(9), "grade": [1, 1, 2, 1, 2, 3, 2, 3, 3]}
        >>> fit = br.fit("grade ~ dose", data, family="cumulative", seed=1)
        >>> fit.predict_probabilities({"dose": [4]}).columns.tolist()
        [1, 2, 3]
        """
        if not (family := self.spec.likelihood.inlier_family).is_categorical:
            raise InputError(
                "predict_probabilities needs family='cumulative' or 'bernoulli'. For other "
                "responses, use predict_quantiles."
            )
        scores, labels = np.array([0.0, 1.0]), self.design.outcomes or [0, 1]
        if self.design.is_ordinal:
            scores = compute_category_scores(labels)

        def compute_probabilities(block: RowBlock) -> list[Array]:
            inliers, eta = block.components[0].family, _get_location(block)
            return [
                inliers.density(y, eta, np.ones(1)).mean(axis=0) * family.is_in_support(y)
                for y in scores[:, None]
            ]

        predictor = Predictor(self.posterior, new, self.seed, "inlier", groups)
        draws = predictor.thin_draws(self.draws)
        return _tabulate_blocks(predictor, draws, compute_probabilities, labels)

    def predict_survival(
        self, new: Any, times: float | Sequence[float], *, groups: bool = True
    ) -> pd.DataFrame:
        """Predict the probability that a new inlier's response exceeds each time.

        Parameters
        ----------
        new : table or None
            None selects the fitted rows.
        times : float or list of float
            Non-negative times, in the response's units.
        groups : bool, default True
            If False, group effects are zero.

        Returns
        -------
        DataFrame
            The posterior mean probabilities, with one column for each time.

        Examples
        --------
        >>> import bayesrobust as br
        >>> data = {"days": [5, 8, 12, 20, 25, 30], "died": [1, 1, 1, 0, 1, 0], "age": range(6)}
        >>> fit = br.fit("days ~ age", data, event="died", seed=1)
        >>> fit.predict_survival({"age": [3]}, [10, 20]).shape
        (1, 2)
        """
        if (family := self.spec.likelihood.inlier_family).is_discrete or family.is_additive:
            raise InputError(
                "predict_survival needs a family for times, such as 'weibull', 'lognormal' or "
                "'gamma'. For other responses, use predict_quantiles."
            )
        if (limits := _read_numbers("times", times)).min() < 0:
            raise InputError(f"times must not be negative; got {times!r}.")

        def compute_survival(block: RowBlock) -> list[Array]:
            inliers, eta = block.components[0].family, _get_location(block)
            # The next number above each time excludes a point mass there.
            return [
                inliers.compute_tail_probability(time, eta, np.ones(1), 1).mean(axis=0)
                for time in np.nextafter(limits[:, None], np.inf)
            ]

        predictor = Predictor(self.posterior, new, self.seed, "inlier", groups)
        draws = _SURVIVAL_BUDGET.thin_draws(self.draws, len(limits) * predictor.design.n)
        return _tabulate_blocks(predictor, draws, compute_survival, limits)


def _get_location(block: RowBlock) -> Array:
    return block.columns["baseline"] + block.moments.mean


def _read_numbers(argument: str, numbers: Any) -> Array:
    """Convert a number, or a non-empty sequence of them, to a one-dimensional array."""
    array = np.atleast_1d(np.asarray(numbers, dtype=object))
    is_number = [isinstance(x, Real) and math.isfinite(x) for x in array.flat]
    if array.ndim != 1 or not is_number or not all(is_number):
        raise InputError(f"{argument} must be one or more finite numbers; got {numbers!r}.")
    return np.array(array.tolist())


def _tabulate_blocks(
    predictor: Predictor, draws: Array, statistic: Callable[[RowBlock], Any], labels: Any
) -> pd.DataFrame:
    """Tabulate ``statistic``, of shape (labels, rows) for a block, with a column for each label."""
    design = predictor.design
    table = np.full((len(design.index), len(labels)), np.nan)
    positions = np.flatnonzero(design.row_mask)
    for rows, block in predictor.iter_row_blocks(draws):
        table[positions[rows]] = np.transpose(statistic(block))
    return pd.DataFrame(table, design.index, labels)
