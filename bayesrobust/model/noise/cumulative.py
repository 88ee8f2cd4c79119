"""The cumulative link family for ordered categories, and its outlier distribution."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesrobust.model.noise.family import Family
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import gather_columns, normal_cdf

THRESHOLDS = "thresholds"  # the field, and the predictor, that holds the thresholds
_OUTER_THRESHOLD = 1e4  # the distance of the outermost bounds, which stands for infinity
_PSEUDOCOUNT = 0.5  # added to each category's frequency


@dataclass(frozen=True, eq=False)
class Cumulative(Family):
    """``P(Y <= scores[k]) = F(thresholds[k] - eta)``, with inverse link ``F`` (McCullagh 1980).

    ``scores`` are the increasing whole numbers that stand for the categories. ``thresholds`` has
    one entry fewer along its last axis.
    """

    name, supported_links, predictor_names = "cumulative", ("logit", "probit"), (THRESHOLDS,)
    latex = (
        r"\operatorname{Categorical}"
        r"(P(y_i \le k) = \operatorname{link}^{-1}(\tau_k - \eta_i))"
    )
    support_description = "one of the fitted categories"
    is_discrete = is_categorical = True
    is_exponential_dispersion = is_mean_inverse_link = False

    link: str = "logit"
    scores: tuple[int, ...] = ()
    thresholds: Tensor = None

    def is_in_support(self, y: Array) -> Array:
        return np.isin(y, self.scores)

    def get_start_values(self, y: Array) -> dict[str, Tensor]:
        """Return the scores, and the thresholds that reproduce the categories' frequencies."""
        scores = self.scores or tuple(np.unique(y).astype(int).tolist())
        cumulative_counts = np.cumsum([np.sum(y == score) + _PSEUDOCOUNT for score in scores])
        thresholds = self.link_functions.predictor(cumulative_counts[:-1] / cumulative_counts[-1])
        return {"scores": scores, THRESHOLDS: thresholds}

    def _get_thresholds(self) -> Tensor:
        return self.thresholds

    def _get_bounds(self, y: Array) -> tuple[Tensor, Tensor]:
        """Return the thresholds below and above each response."""
        thresholds, last = self._get_thresholds(), len(self.scores) - 1
        index = np.searchsorted(self.scores, y).clip(0, last)
        # Replicated responses, unlike observed ones, differ between draws.
        gather = np.take_along_axis if y.ndim > 1 else gather_columns
        lower = gather(thresholds, np.maximum(index - 1, 0))
        upper = gather(thresholds, np.minimum(index, last - 1))
        is_first, is_last = ((index == end).astype(y.dtype) for end in (0, last))
        return lower - _OUTER_THRESHOLD * is_first, upper + _OUTER_THRESHOLD * is_last

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        lower, upper = (bound - mean for bound in self._get_bounds(y))
        # F is symmetric, so the interval can be reflected into the lower tail, where F is accurate.
        log_cdf = self.link_functions.log_mean
        log_high, log_low = log_cdf(np.minimum(upper, -lower)), log_cdf(np.minimum(lower, -upper))
        return log_high + np.log(-np.expm1(log_low - log_high))

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        lower, upper = self._get_bounds(y)
        return np.exp(self.link_functions.log_mean(upper - mean if side < 0 else mean - lower))

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        latent = mean + self.link_functions.predictor(rng.random(size))
        return self._sum_score_steps(lambda threshold: latent > threshold)

    def _sum_score_steps(self, compute_exceedance: Callable[[Array], Array]) -> Array:
        """Add to the first score each step between scores, times its threshold's exceedance."""
        steps = (
            step * compute_exceedance(self._get_thresholds()[..., [k]])
            for k, step in enumerate(np.diff(self.scores))
        )
        return sum(steps, np.full(1, float(self.scores[0])))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        # `pm.OrderedLogistic` has no reflection, so it gives a far outlier zero probability.
        cdf = pm.math.invlogit if self.link == "logit" else normal_cdf
        bounds = pt.concatenate([[-_OUTER_THRESHOLD], self._get_thresholds(), [_OUTER_THRESHOLD]])
        lower, upper = bounds[:-1] - mean[:, None], bounds[1:] - mean[:, None]
        probabilities = cdf(pt.minimum(upper, -lower)) - cdf(pt.minimum(lower, -upper))
        return _build_pymc_scores(probabilities, self.scores)

    @property
    def ratio_name(self) -> str:
        return self.link_functions.ratio_name

    def compute_mean(self, eta: Array) -> Array:
        return self._sum_score_steps(lambda threshold: self.link_functions.mean(eta - threshold))

    def compute_saturated_eta(self, y: Array, shrinkage: float) -> Array:
        """Return the middle of each category's interval, or a point beyond an outer threshold."""
        lower, upper = self._get_bounds(y)
        margin = self.link_functions.predictor(np.array((1 + shrinkage) / (1 + 2 * shrinkage)))
        is_first, is_last = y == self.scores[0], y == self.scores[-1]
        return np.select([is_first, is_last], [upper - margin, lower + margin], (lower + upper) / 2)

    def _compute_score(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Compute the derivative of each response's log probability, and that probability."""
        link, log_probability = self.link_functions, self.log_density(y, eta, 1.0)
        lower, upper = (
            np.exp(link.log_mean(x) - log_probability) * link.log_mean_derivative(x)
            for x in (-np.abs(bound - eta) for bound in self._get_bounds(y))
        )
        return lower - upper, np.exp(log_probability)

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        score, information = np.zeros((2, *np.broadcast_shapes(y.shape, eta.shape)))
        for category in self.scores:
            category_score, probability = self._compute_score(np.full(1, float(category)), eta)
            score += (y == category) * category_score
            information += probability * np.square(category_score)
        return (1 - outlier_probability) * score, (1 - outlier_probability) * information

    def compute_pearson_residuals(self, y: Array, eta: Array) -> Array:
        """Compute quantile residuals instead, since the scores' distances are arbitrary."""
        return self.compute_residuals(y, eta)

    def fit_outlier_family(self, y: Array) -> Family:
        counts = np.array([np.sum(y == score) for score in self.scores]) + _PSEUDOCOUNT
        return CategoryOutliers(self.scores, counts / counts.sum())


@dataclass(frozen=True, eq=False)
class CategoryOutliers(Family):
    """A category drawn with fixed ``probabilities``, whatever the row's predictors."""

    scores: tuple[int, ...]
    probabilities: Array

    @property
    def latex(self) -> str:  # type: ignore[override]
        entries = ", ".join(f"{probability:.6g}" for probability in self.probabilities)
        return rf"\operatorname{{Categorical}}({entries})"

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        return np.log(np.interp(y, self.scores, self.probabilities)).astype(y.dtype)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return 1.0 * rng.choice(self.scores, size, p=self.probabilities)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        return _build_pymc_scores(self.probabilities, self.scores)


def _build_pymc_scores(probabilities: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Build the distribution of ``scores``, in which the other whole numbers have probability 0."""
    import pymc as pm

    return pm.Categorical.dist(probabilities @ np.eye(scores[-1] + 1)[list(scores)])
