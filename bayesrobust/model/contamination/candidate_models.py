"""The default contamination: an average over a few candidate models of the outliers.

The outlier densities of a candidate model are fixed, so its outliers have no influence on the fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.contamination.contamination import Contamination, scale_weights
from bayesrobust.model.noise import Component, Family, PiecewiseLinearDensity, StudentT
from bayesrobust.model.noise.family import compute_row_log_densities
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import BY_ROW
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import strip_tape

MODEL_INDICATOR_NAME = "account"  # the parameter's name; in ArviZ and PyMC, the candidate's index
FLEXIBLE_INLIER_PARAMETERS = ("skew", "tail", "scatter_trend")
_CANDIDATE_INDEX_KEY = "candidate index"
_MIN_ROW_DENSITY = 1e-290  # replaces an outlier density that underflows, to keep its log finite


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelIndicator(Parameter):
    """A continuous parameter that selects candidate model ``k`` when it is near ``k * spacing``.

    Its prior is a mixture of unit-variance Normals. This keeps all parameters continuous, and makes
    each candidate model a separate posterior mode.

    Attributes
    ----------
    log_prior_weights : array of shape (candidates,)
        The normalized log prior probability of each candidate.
    is_flexible : bool array of shape (candidates,)
        Whether each candidate has flexible inliers rather than Normal inliers.
    spacing : float
        Large enough that no sampler step or jittered starting point falls between two modes.
    """

    log_prior_weights: Array
    is_flexible: Array
    spacing: float = 20.0

    @classmethod
    def from_log_weights(cls, log_weights: Array, is_flexible: Array) -> ModelIndicator:
        """Build the indicator from unnormalized log prior weights."""
        standard_normal = Prior("Normal", mu=0.0, sigma=1.0)
        return cls(
            MODEL_INDICATOR_NAME,
            standard_normal,
            is_listed=False,
            log_prior_weights=log_weights - logsumexp(log_weights),
            is_flexible=is_flexible,
        )

    @classmethod
    def get_mode_location(cls, index: int) -> float:
        return cls.spacing * index

    @property
    def candidate_count(self) -> int:
        return len(self.log_prior_weights)

    @property
    def variable_names(self) -> list[str]:
        return [f"{self.name}_coordinate"]

    def compute_candidate_index(self, values: Values) -> Tensor:
        u = strip_tape(values[MODEL_INDICATOR_NAME])
        return sum((u > self.spacing * (k + 0.5)) * 1 for k in range(self.candidate_count - 1))

    def compute_gated_values(self, values: Values) -> Values:
        """Compute each draw's candidate index and its effective flexible inlier parameters.

        ``FLEXIBLE_INLIER_PARAMETERS`` are zero in draws whose candidate has Normal inliers.
        """
        gated = {_CANDIDATE_INDEX_KEY: self.compute_candidate_index(values)}
        if self.is_flexible.all():
            return gated
        gate = select_by_candidate(gated, self.is_flexible[:, None].astype(float))
        return gated | {
            name: gate * values[name] for name in FLEXIBLE_INLIER_PARAMETERS if name in values
        }

    def describe_priors(self) -> dict[str, str]:
        return {}

    def log_prior(self, values: Values) -> Tensor:
        u = values[MODEL_INDICATOR_NAME] - self.spacing * self.compute_candidate_index(values)
        return self.prior.log_density(u) + self.select_entry(values, self.log_prior_weights)

    def select_entry(self, values: Values, entries: Array) -> Tensor:
        """Select ``entries[k]`` for each draw's candidate ``k``, using arithmetic, not indexing."""
        index = self.compute_candidate_index(values)
        return sum(
            (index > k - 1) * increment for k, increment in enumerate(np.diff(entries, prepend=0))
        )

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        return {}

    def to_pymc(self, values: Values, log_likelihoods: Tensor = None) -> Tensor:
        """Add the variable. Given each candidate's ``log_likelihoods``, NUTS marginalizes it."""
        from bayesrobust.model.pymc_support import create_model_indicator

        return create_model_indicator(
            self.variable_names[0],
            self.log_prior_weights,
            self.spacing,
            lambda u: self.log_prior({MODEL_INDICATOR_NAME: u}),
            np.zeros(self.candidate_count) if log_likelihoods is None else log_likelihoods,
        )


def select_by_candidate(values: Values, entries: Array) -> Tensor:
    """Select the entry of each draw's candidate model along the first axis of ``entries``."""
    if _CANDIDATE_INDEX_KEY not in values:
        return entries[0]
    if isinstance(index := values[_CANDIDATE_INDEX_KEY], np.ndarray):
        return entries[index[:, 0].astype(int)]
    import pytensor.tensor as pt

    return pt.as_tensor(entries)[index.squeeze()]


def get_candidate_indices(values: Values, draw_count: int) -> Array:
    """Return each draw's candidate index, given the result of `Spec.apply_model_indicator`."""
    if _CANDIDATE_INDEX_KEY not in values:
        return np.zeros(draw_count, int)
    return values[_CANDIDATE_INDEX_KEY][:, 0].astype(int)


def compute_row_densities(design: Design, family: Family, centre: Tensor, scale: Tensor) -> Array:
    """Compute the density of each fitted row, or the tail probability of a censored row."""
    log_density = compute_row_log_densities(family, design.y, design.censored, centre, scale)
    return np.maximum(np.exp(log_density), _MIN_ROW_DENSITY)


@dataclass(frozen=True, eq=False)
class LearnedBackground(Contamination):
    """Background outliers, a fraction "outlier_share" of rows, with a fixed density per candidate.

    Attributes
    ----------
    mean, scale : arrays of shape (candidates, rows)
        The fixed location and scale at the fitted rows. New rows use the inlier mean and standard
        deviation of each draw instead.
    knots, weights, cauchy_scale : arrays
        The fields of a `PiecewiseLinearDensity`, in units of ``scale``, with one row per candidate.
    """

    mean: Array = field(metadata=BY_ROW)
    scale: Array = field(metadata=BY_ROW)
    knots: Array
    weights: Array
    cauchy_scale: Array

    def build_columns(self, design: Design) -> Columns:
        candidates = zip(
            self.knots, self.weights, self.cauchy_scale, self.mean, self.scale, strict=True
        )
        density = np.array(
            [
                compute_row_densities(design, PiecewiseLinearDensity(*shape), mean, scale)
                for *shape, mean, scale in candidates
            ]
        )
        return {"background": {"mean": self.mean, "scale": self.scale, "density": density}}

    def add_components(
        self, components: Sequence[Component], values: Values, columns: Columns, moments: Moments
    ) -> list[Component]:
        fraction = values["outlier_share"]
        family = PiecewiseLinearDensity(
            *(select_by_candidate(values, x) for x in (self.knots, self.weights, self.cauchy_scale))
        )
        background = Component(family, moments.scale, fraction)
        if "background" in columns:
            selected = {
                name: select_by_candidate(values, x) for name, x in columns["background"].items()
            }
            background = Component(
                family,
                selected["scale"],
                fraction,
                selected["mean"],
                is_background=True,
                cached_density=selected["density"],
            )
        return [*scale_weights(components, 1 - fraction), background]


@dataclass(frozen=True, eq=False)
class OutlierClusters(Contamination):
    """Student-t clusters of outliers, each in one region of predictor space.

    New rows belong to no cluster.

    Attributes
    ----------
    membership, centre : arrays of shape (candidates, clusters, rows)
        Each row's prior probability of belonging to a cluster, and its location if it does.
    scale : array of shape (candidates, clusters, 1)
        The scale of the Student-t.
    nu : float
        The degrees of freedom of the Student-t.
    """

    membership: Array = field(metadata=BY_ROW)
    centre: Array = field(metadata=BY_ROW)
    scale: Array
    nu: float

    def describe(self) -> str:
        return (
            "Observations in some regions of the predictors could also belong to a cluster of "
            "outliers, whose location was estimated from the same data before sampling."
        )

    def build_columns(self, design: Design) -> Columns:
        density = compute_row_densities(design, StudentT(self.nu), self.centre, self.scale)
        return {"clusters": {"weight": self.membership, "centre": self.centre, "density": density}}

    def add_components(
        self, components: Sequence[Component], values: Values, columns: Columns, moments: Moments
    ) -> list[Component]:
        mixture = list(components)
        if "clusters" not in columns:
            return mixture
        for k in range(self.scale.shape[1]):
            selected = {
                name: select_by_candidate(values, x[:, k])
                for name, x in columns["clusters"].items()
            }
            scale, weight = select_by_candidate(values, self.scale[:, k]), selected["weight"]
            cluster = Component(
                StudentT(self.nu),
                scale,
                weight,
                selected["centre"],
                is_background=True,
                cached_density=selected["density"],
            )
            mixture = [*scale_weights(mixture, 1 - weight), cluster]
        return mixture
