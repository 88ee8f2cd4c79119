"""The interface of every response distribution."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtri

from bayesrobust.data import Design
from bayesrobust.data.messages import raise_for_invalid_rows
from bayesrobust.errors import InputError
from bayesrobust.model.noise.links import LINKS, Link
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import Serial
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import TapedArray, apply_elementwise

_MAX_DISPERSION = 1e10  # above this, differences of gammaln lose their precision
_SATURATED_SHRINKAGE = 1e-9  # keeps the saturated eta finite for a response on a bound
# The two upper bounds on the outlier fraction, and the log prior penalty per row for the higher.
_LOW_FRACTION_BOUND, _HIGH_FRACTION_BOUND = 0.05, 0.5
_HIGH_FRACTION_PENALTY_PER_ROW = 0.1


@dataclass(frozen=True, eq=False)
class Family(Serial, ABC):
    """The distribution of a response, given its predictor. Pass an instance as ``family=``.

    A subclass is a frozen dataclass that implements `log_density`, `random` and `to_pymc`. Its
    fields are its shape parameters: scalars, or arrays that broadcast to (draws, rows).

    An additive family describes ``y = mean + scale * noise``. A family that lists
    ``supported_links`` is that of a generalized linear model: it has the field ``link``, and
    implements `compute_relative_variance`. Its ``mean`` argument is the predictor ``eta``, and it
    ignores ``scale``. ``docs/extending.md`` has an example of each.

    Attributes
    ----------
    name : str
        The name used in messages and reports.
    latex : str
        The distribution of row ``i`` in LaTeX, for the report. ``\\mu_i`` is the inverse link of
        the predictor ``\\eta_i``.
    supported_links : tuple of str
        The valid values of ``link``; empty for an additive family.
    support_description : str
        The valid responses, for error messages.
    dispersion_name : str
        The field that sets the variance under a link, or "". Larger values give less variance,
        unless the family overrides `with_scale`.
    log_dispersion_prior_sd : float
        The sd of the default Normal prior on the log of that field. It is halved for a field that
        scales as an sd rather than as a variance.
    predictor_names : tuple of str
        The fields whose values come from terms of the model, such as the ``zero=`` formula.
    is_discrete : bool
        Whether the responses are whole numbers.
    is_categorical : bool
        Whether the responses are a few categories, so that an outlier is a valid but wrong one.
    is_exponential_dispersion : bool
        Whether the score follows from the mean and variance, as in a textbook GLM. If not, the
        family overrides `compute_score_and_information`.
    has_probability_mean : bool
        Whether the inverse link gives a probability.
    is_mean_inverse_link : bool
        Whether the mean response is the inverse link of ``eta``. If not, it is `compute_mean`.
    overdispersion_name : str
        If this family is an overdispersed extension of ``name``, the name of the extension.
    """

    category = "family"
    name: ClassVar[str] = "custom"
    latex: ClassVar[str] = ""
    supported_links: ClassVar[tuple[str, ...]] = ()
    support_description: ClassVar[str] = "responses within its support"
    dispersion_name: ClassVar[str] = ""
    log_dispersion_prior_sd: ClassVar[float] = 3.0
    predictor_names: ClassVar[tuple[str, ...]] = ()
    is_discrete: ClassVar[bool] = False
    is_categorical: ClassVar[bool] = False
    is_exponential_dispersion: ClassVar[bool] = True
    has_probability_mean: ClassVar[bool] = False
    is_mean_inverse_link: ClassVar[bool] = True
    overdispersion_name: ClassVar[str] = ""
    link = "identity"

    # The distribution

    @abstractmethod
    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        """Compute the log density of ``y`` with operators and ufuncs, which are differentiable."""

    def density(self, y: Array, mean: Array, scale: Array) -> Array:
        """Compute the density of ``y``. Override this if it is faster to avoid the logarithm."""
        return np.exp(self.log_density(y, mean, scale))

    @abstractmethod
    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        """Draw responses. A ``size`` of (draws, 1) asks for common random numbers across rows."""

    @abstractmethod
    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        """Build the equivalent unnamed PyMC distribution, as returned by ``.dist()``."""

    def is_in_support(self, y: Array) -> Array:
        return np.isfinite(y)

    def is_point_mass(self, y: Array) -> Array:
        """Mark the responses that a separate point mass explains. They are never outliers."""
        return np.zeros(y.shape, bool)

    def validate_response(self, design: Design) -> None:
        """Raise `InputError` if a non-missing response is outside the support."""
        remedy = f"family={self.name!r} needs {self.support_description}."
        is_invalid = ~self.with_trials(design).is_in_support(design.y) & ~np.isnan(design.y)
        raise_for_invalid_rows(
            is_invalid, design.y, design.labels, f"The response {design.response}", remedy
        )

    def require_unconstrained_eta(self) -> None:
        """Raise `InputError` unless every ``eta``, such as a prior draw, gives a valid mean."""
        if self.link_functions.needs_positive_eta:
            raise InputError(
                f'With link="{self.link}" the priors allow a negative mean, so responses cannot be '
                'drawn from them. Use link="log".'
            )

    # Censoring

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        """Compute ``P(Y <= y)`` if ``side`` is -1, or ``P(Y >= y)`` if +1, from NumPy arrays."""
        raise InputError(
            f"censored= is not supported by {type(self).__name__}, which implements neither "
            "log_tail nor compute_tail_probability. Omit censored=."
        )

    def log_tail(self, y: Array, mean: Tensor, scale: Tensor, side: int) -> Tensor:
        """Compute the log of `compute_tail_probability`, with finite-difference derivatives.

        Override it, with operators and ufuncs only, where there is a closed form.
        """
        taped = {k: v for k, v in self.get_field_values().items() if type(v) is TapedArray}

        def compute_log_tail(mean: Array, scale: Array, *fields: Array) -> Array:
            family = self.with_values(dict(zip(taped, fields, strict=True)))
            tail = family.compute_tail_probability(y.astype(float), mean, scale, side)
            return np.log(np.maximum(tail, 1e-300))

        return apply_elementwise(compute_log_tail, mean, scale, *taped.values())

    def build_pymc_log_tail(self, y: Array, mean: Tensor, scale: Tensor, side: int) -> Tensor:
        """Build the PyTensor expression for `log_tail`."""
        import pymc as pm

        if side < 0:
            return pm.logcdf(self.to_pymc(mean, scale), y)
        return pm.logccdf(self.to_pymc(mean, scale), y - 1 if self.is_discrete else y)

    # Parameters

    def parameters(self, priors: UserPriors) -> list[Parameter]:
        """Return a `Parameter` for each field to estimate, named after that field.

        The current value of the field is the starting value, and the median of the default prior
        on the dispersion.
        """
        if not self.dispersion_name:
            return []
        log_median = float(np.log(getattr(self, self.dispersion_name)))
        default = Prior("LogNormal", mu=log_median, sigma=self.log_dispersion_prior_sd)
        return [priors.scalar(self.dispersion_name, default)]

    def compute_dispersion_unit(self, y: Array) -> float | None:
        """Compute the dispersion at which a typical row has twice its least possible variance.

        None unless the variance has a positive limit, as a negative binomial's is the Poisson's.
        """
        return None

    def get_start_values(self, y: Array) -> Values:
        """Return the starting values that depend on the responses ``y``, by field."""
        return {}

    def compute_derived_values(self, values: Values) -> Values:
        """Compute the fields that are functions of the estimated fields in ``values``."""
        return {}

    def with_values(self, values: Values) -> Self:
        """Return a copy in which each field named in ``values`` has that value."""
        return replace(
            self, **{name: values[name] for name in self.get_field_values() if name in values}
        )

    def with_median_values(self, draws: Values) -> Self:
        """Return a copy with each estimated field at its median in ``draws``."""
        names = self.get_field_values().keys() & draws.keys()
        return self.with_values({name: float(np.median(draws[name])) for name in names})

    def with_trials(self, design: Design) -> Self:
        return self if design.trials is None else self.with_values({"trials": design.trials})

    def with_scale(self, scale: Tensor) -> Self:
        """Return a copy whose dispersion parameter is divided by ``scale**2``."""
        if not (name := self.dispersion_name) or isinstance(scale, float):
            return self
        return self.with_values({name: getattr(self, name) / np.square(scale)})

    # Moments, scores and residuals

    @property
    def is_additive(self) -> bool:
        return not self.supported_links

    @property
    def link_functions(self) -> Link:
        if self.link == "identity" and not self.is_additive:
            return LINKS["probability" if self.has_probability_mean else "positive"]
        return LINKS[self.link]

    @property
    def ratio_name(self) -> str:
        """The name of ``exp(coefficient)``, such as "odds ratio", or "" if it has none."""
        if self.link == "log" and not self.is_discrete:
            return "ratio of means"
        return self.link_functions.ratio_name

    def compute_log_ratios(self, beta: Array, has_constant_dispersion: bool) -> Values:
        """Convert draws of the coefficients to the log of each ratio that summaries show."""
        return {self.ratio_name: beta} if self.ratio_name else {}

    def compute_mean(self, eta: Array) -> Array:
        """Compute ``E[Y]``. For a binomial this is a count, not a proportion."""
        return self.link_functions.mean(eta)

    def compute_relative_variance(self, eta: Array) -> Array:
        """Compute ``Var(Y) / E[Y]**2``."""
        raise InputError(
            f"{type(self).__name__} lists supported_links, so it must implement "
            "compute_relative_variance(eta)."
        )

    def compute_partial_mean(self, y: Array, eta: Array) -> Array:
        """Compute ``E[Y * (Y <= y)] / E[Y]``. Only the "mqle" estimator uses it."""
        raise NotImplementedError

    def compute_robust_sd(self) -> Any:
        """Compute the sd of the Normal that has this family's quartiles at ``scale=1``."""
        return 1.0

    def compute_saturated_eta(self, y: Array, shrinkage: float) -> Array:
        """Compute ``eta`` of the saturated model, with ``y`` moved ``shrinkage`` off its bounds."""
        return self.link_functions.predictor(y + shrinkage if self.is_discrete else y)

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Compute each row's quasi-likelihood score and Fisher information for ``eta``.

        Both are weighted by ``1 - outlier_probability``.
        """
        eta = eta.clip(*self.link_functions.eta_range)
        log_mean_derivative = self.link_functions.log_mean_derivative(eta)
        relative_variance = self.compute_relative_variance(eta) + 1e-300
        weight = (1 - outlier_probability) * log_mean_derivative / relative_variance
        return weight * (y / self.compute_mean(eta) - 1), weight * log_mean_derivative

    def compute_deviance_residuals(self, y: Array, eta: Array) -> Array:
        saturated_eta = self.compute_saturated_eta(y.astype(float), _SATURATED_SHRINKAGE)
        saturated_eta = saturated_eta + np.zeros_like(eta)
        half_deviance = self.log_density(y, saturated_eta, 1.0) - self.log_density(y, eta, 1.0)
        return np.sign(y - self.compute_mean(eta)) * np.sqrt(2 * np.maximum(half_deviance, 0.0))

    def compute_residuals(self, y: Array, eta: Array) -> Array:
        """Compute deviance residuals for a textbook GLM, and otherwise quantile residuals.

        Those are the Normal quantiles of ``P(Y < y) + P(Y = y) / 2`` (Dunn and Smyth 1996).
        """
        if self.is_exponential_dispersion:
            return self.compute_deviance_residuals(y, eta)
        y, eta = y.astype(float), eta.astype(float)
        below, above = (self.compute_tail_probability(y, eta, np.ones(1), side) for side in (-1, 1))
        tail = np.minimum(below, above).clip(1e-300)
        return np.sign(above - below) * ndtri(tail - np.clip(below + above - 1, 0, tail) / 2)

    def compute_pearson_residuals(self, y: Array, eta: Array) -> Array:
        """Compute Pearson residuals, with ``log(y / mean)`` for ``y / mean - 1`` below the mean.

        Pearson residuals are bounded below, so they would not reveal a response that is orders of
        magnitude too small.
        """
        ratios = y / self.compute_mean(eta)
        relative_residuals = np.where(ratios < 1, np.log(np.maximum(ratios, 1e-300)), ratios - 1)
        return relative_residuals / np.sqrt(self.compute_relative_variance(eta))

    def compute_normal_scores(self, columns: dict[str, Any], mean: Array, scale: Array) -> Array:
        """Compute each row's residual on the scale of a standard Normal variate."""
        if self.is_additive:
            return (columns["y"] - mean) / (scale * self.compute_robust_sd())
        return self.compute_residuals(columns["observed"], columns["baseline"] + mean)

    # The robust fit under a link

    @property
    def has_log_normal_tail(self) -> bool:
        """Whether rows in a log-normal tail of the Pearson residuals may count as inliers."""
        return self.supported_links[0] == "log"

    def to_overdispersed(self, design: Design) -> Family:
        """Return the extension of this family that allows overdispersion, or else the family."""
        return self

    def to_nominal(self) -> Family:
        """Invert `to_overdispersed`."""
        return self

    def build_outlier_family(self) -> Family | None:
        """Build the outlier distribution; None selects a log-logistic for non-negative data."""
        return None

    def fit_outlier_family(self, y: Array) -> Family | None:
        """Build an outlier distribution scaled to ``y``; by default `build_outlier_family`."""
        return self.build_outlier_family()

    def get_max_outlier_fractions(self, row_count: int) -> dict[float, float]:
        """Map increasing upper bounds on the outlier fraction to their log prior penalties.

        The likelihood gained by rejecting rows of a misspecified model grows with ``row_count``, so
        the penalty for a high outlier fraction does too.
        """
        high_penalty = _HIGH_FRACTION_PENALTY_PER_ROW * row_count
        return {_LOW_FRACTION_BOUND: 0.0, _HIGH_FRACTION_BOUND: high_penalty}


def clip_dispersion(dispersion: Tensor) -> Tensor:
    """Cast ``dispersion`` to double precision and clip it at ``_MAX_DISPERSION``."""
    return np.minimum((dispersion + np.zeros(1)).astype(float, copy=False), _MAX_DISPERSION)


def compute_row_log_densities(
    family: Family, y: Array, censored: Array | None, mean: Tensor, scale: Tensor
) -> Array:
    """Compute each row's log density, or its log tail probability where ``censored`` is not 0."""
    with np.errstate(divide="ignore", over="ignore"):
        log_density = family.log_density(y, mean, scale)
        for side in () if censored is None else (-1, 1):
            log_tail = family.log_tail(y, mean, scale, side)
            log_density = np.where(censored == side, log_tail, log_density)
    return log_density
