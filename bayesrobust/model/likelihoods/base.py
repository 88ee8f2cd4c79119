"""The base class for likelihoods."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bayesrobust.data.design import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.contamination import Contamination
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.noise import Component, Family, Normal
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.serial import Serial
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array, Tensor


@dataclass(frozen=True)
class Likelihood(Serial, ABC):
    """The distribution of a response about its mean, as a mixture of noise components.

    A subclass is a frozen dataclass whose fields are its settings. It must set ``name`` and
    implement `components`, from which densities, gradients, censoring, outlier probabilities,
    random draws and the PyMC model are derived. See "Adding a likelihood" in ``docs/extending.md``
    for an example.

    Attributes
    ----------
    name : str
        The value of ``likelihood=`` that selects it, and its key in ``registry``.
    has_outlier_component : bool
        Whether the mixture has components for outliers.
    is_robust : bool
        Whether the influence of an outlier on the fit vanishes as its residual grows.
    is_additive : bool
        Whether the response is its mean plus noise. False for a GLM.
    """

    category = "likelihood"
    name: ClassVar[str]
    registry: ClassVar[dict[str, type[Likelihood]]] = {}
    has_outlier_component: ClassVar[bool] = True
    is_robust: ClassVar[bool] = True
    is_additive: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            Likelihood.registry[cls.name] = cls

    @property
    def guards_leverage(self) -> bool:
        """Whether the model may include clusters of high-leverage outliers."""
        return False

    @property
    def is_flexible(self) -> bool:
        """Whether the inliers' skew, tail weight and scale trend are estimated."""
        return False

    @property
    def learns_outliers(self) -> bool:
        """Whether the outlier density is estimated by the search for candidate models."""
        return False

    @property
    def has_plain_inliers(self) -> bool:
        """Whether the inlier distribution is exactly the one that the user named or implied."""
        return not self.is_flexible

    @property
    def has_log_normal_tail(self) -> bool:
        """Whether rows in a log-normal tail beyond the fitted density may count as inliers."""
        return self.is_flexible and self.learns_outliers

    def fill_defaults(self, design: Design, scatter: bool, priors: Collection[str]) -> Self:
        """Return a copy with the defaults that depend on other model options filled in.

        ``scatter`` is the ``scatter=`` option, and ``priors`` holds the names of the user's priors.
        """
        return self

    def describe(self) -> str:
        """Describe the likelihood in one sentence, for the report's methods paragraph."""
        return f"Errors followed the {self.name} likelihood."

    def resolve_settings(self, design: Design, initial_fit: InitialFit) -> Self:
        """Validate the settings against the data, and return a copy with data-based defaults."""
        return self

    def parameters(
        self, design: Design, initial_fit: InitialFit, priors: UserPriors
    ) -> list[Parameter]:
        """Return the likelihood's parameters, with default priors scaled by ``initial_fit``."""
        return self.inlier_family.parameters(priors)

    def build_contamination(
        self, design: Design, initial_fit: InitialFit, priors: UserPriors
    ) -> list[Contamination]:
        """Build the rules that add outlier components to those returned by `components`."""
        return []

    def initial(self, design: Design, initial_fit: InitialFit) -> dict[str, Any]:
        """Return starting values, by name, for the likelihood's and contamination's parameters."""
        return {}

    @abstractmethod
    def components(self, values: Values, scale: Tensor) -> list[Component]:
        """Build the mixture components: the inlier component first, then any outlier components.

        ``values`` holds the parameters by name, and ``scale`` is the inlier standard deviation.
        """

    def compute_derived_values(self, values: Values) -> Values:
        """Compute the functions of the parameters that all blocks of rows share."""
        return self.inlier_family.compute_derived_values(values)

    @property
    def inlier_family(self) -> Family:
        """The family of a row that is known to be an inlier, with its starting values."""
        return Normal()

    def get_inlier_family(self, values: Values) -> Family:
        """Return `inlier_family` with its estimated fields set from ``values``."""
        return self.inlier_family.with_values(values)

    @property
    def ratio_name(self) -> str:
        """The name of ``exp(coefficient)``, such as "odds ratio", or "" if it has none."""
        return ""

    @property
    def is_mean_inverse_link(self) -> bool:
        """Whether `compute_mean_response` gives the mean. See `Spec.compute_mean_response`."""
        return True

    @property
    def predictor_names(self) -> tuple[str, ...]:
        """The fields of the inlier family whose values the spec's terms supply."""
        return ()

    def compute_mean_response(self, predictor: Array) -> Array:
        """Apply the inverse link to the linear ``predictor``."""
        return predictor

    def standardize_residuals(self, family: Family, columns: Columns, moments: Moments) -> Array:
        """Compute each row's residual in standard deviations of an inlier from ``family``."""
        return (columns["y"] - moments.mean) / moments.scale

    def get_typical_values(self) -> dict[str, float]:
        """Return representative parameter values for an inlier scale of 1."""
        return {}

    @property
    def has_row_draws(self) -> bool:
        """Whether `draw_row_parameters` returns any parameters."""
        return False

    def draw_row_parameters(
        self, outlier_probability: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Draw the marginalized per-row parameters from their conditional posterior."""
        return {}

    def compute_loss(self, u: Array) -> Array:
        """Compute ``log p(0) - log p(u)`` for standardized residuals, at `get_typical_values`."""
        points = np.append(np.asarray(u, dtype=float).ravel(), 0.0)
        with np.errstate(all="ignore"):
            terms = [
                np.log(c.weight) + c.family.log_density(points, c.get_location(0.0), c.scale)
                for c in self._build_typical_components()
            ]
        log_density = np.logaddexp.reduce(terms)
        return (log_density[-1] - log_density[:-1]).reshape(np.shape(u))

    def _build_typical_components(self) -> list[Component]:
        return self.components(self.get_typical_values(), 1.0)
