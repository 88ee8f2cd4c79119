"""Prior distributions as plain data, with one NumPy density and one PyMC form each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI, t_log_pdf
from bayesrobust.numerics.tape import normal_cdf

_MIN_MARGINS_PER_SUPPORT = 10  # a clipping margin is at most the support's width divided by this
_BOUND_TOLERANCE = 1e-6  # a value within this fraction of the margin counts as on the bound


def _normal_log_pdf(x: Tensor, mu: Any, sigma: Any) -> Tensor:
    return -0.5 * np.square((x - mu) / sigma) - (np.log(sigma) + LOG_SQRT_TWO_PI)


def _student_t_log_pdf(x: Tensor, nu: float, mu: float, sigma: float) -> Tensor:
    return t_log_pdf(np.square((x - mu) / sigma), nu) - np.log(sigma)


def _lognormal_log_pdf(x: Tensor, mu: float, sigma: float) -> Tensor:
    return _normal_log_pdf(log := np.log(x), mu, sigma) - log


def _gamma_log_pdf(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha - 1) * np.log(x) - beta * x + (alpha * np.log(beta) - special.gammaln(alpha))


def _beta_log_pdf(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha - 1) * np.log(x) + (beta - 1) * np.log1p(-x) - special.betaln(alpha, beta)


@dataclass(frozen=True)
class _PriorFamily:
    arguments: tuple[str, ...]
    log_density: Callable[..., Tensor]
    cdf: Callable[..., Any]
    support: tuple[float, float] = (-np.inf, np.inf)


_POSITIVE_SUPPORT = (0.0, np.inf)
_FAMILIES = {
    "Normal": _PriorFamily(
        ("mu", "sigma"), _normal_log_pdf, lambda x, m, s: special.ndtr((x - m) / s)
    ),
    "StudentT": _PriorFamily(
        ("nu", "mu", "sigma"),
        _student_t_log_pdf,
        lambda x, nu, m, s: special.stdtr(nu, (x - m) / s),
    ),
    "HalfNormal": _PriorFamily(
        ("sigma",),
        lambda x, s: _normal_log_pdf(x, 0.0, s) + np.log(2),
        lambda x, s: 2 * special.ndtr(x / s) - 1,
        _POSITIVE_SUPPORT,
    ),
    "HalfCauchy": _PriorFamily(
        ("beta",),
        lambda x, s: np.log(2 / (np.pi * s)) - np.log1p(np.square(x / s)),
        lambda x, s: 2 / np.pi * np.arctan(x / s),
        _POSITIVE_SUPPORT,
    ),
    "LogNormal": _PriorFamily(
        ("mu", "sigma"),
        _lognormal_log_pdf,
        lambda x, m, s: special.ndtr((np.log(x) - m) / s),
        _POSITIVE_SUPPORT,
    ),
    "Gamma": _PriorFamily(
        ("alpha", "beta"),
        _gamma_log_pdf,
        lambda x, a, b: special.gammainc(a, b * x),
        _POSITIVE_SUPPORT,
    ),
    "Beta": _PriorFamily(
        ("alpha", "beta"), _beta_log_pdf, lambda x, a, b: special.betainc(a, b, x), (0.0, 1.0)
    ),
    "Uniform": _PriorFamily((), lambda x: 0.0 * x, lambda x: x),
    "Flat": _PriorFamily((), lambda x: 0.0 * x, lambda x: x),
}


class Prior:
    """A prior distribution in the user's units, named and parameterized as in PyMC.

    Parameters
    ----------
    family : str
        One of the following, shown with its required ``arguments``:

        - "Normal", "LogNormal": ``mu``, ``sigma``
        - "StudentT": ``nu``, ``mu``, ``sigma``
        - "HalfNormal": ``sigma``
        - "HalfCauchy": ``beta``
        - "Gamma" (shape and rate), "Beta": ``alpha``, ``beta``
        - "Uniform", "Flat": none
    lower, upper : float, optional
        Truncation bounds. "Uniform" requires both.
    **arguments : float
        The family's parameters. All must be finite, and all except ``mu`` must be positive.

    Raises
    ------
    InputError
        If the family is unknown, an argument is missing or invalid, or the support is empty.

    Examples
    --------
    >>> import bayesrobust as br
    >>> br.Prior("Normal", mu=0.5, sigma=0.1, lower=0)
    Normal(mu=0.5, sigma=0.1, lower=0)

    Pass priors by parameter name:

    >>> priors = {"sigma": br.Prior("HalfNormal", sigma=2)}
    >>> model = br.Model("y ~ x", br.datasets.load("line60"), priors=priors)
    """

    def __init__(
        self, family: str, *, lower: float = -np.inf, upper: float = np.inf, **arguments: Any
    ) -> None:
        if family not in _FAMILIES:
            raise InputError(f"Unknown prior family {family!r}. Use one of {', '.join(_FAMILIES)}.")
        names, support = _FAMILIES[family].arguments, _FAMILIES[family].support
        if set(arguments) != set(names):
            raise InputError(
                f"A {family} prior takes {', '.join((*names, 'lower', 'upper'))}; "
                f"got {', '.join(arguments) or 'nothing'}."
            )
        for name, value in arguments.items():
            is_finite = (
                isinstance(value, Real | np.ndarray) and np.isfinite(np.asarray(value, float)).all()
            )
            if not is_finite or (name != "mu" and np.any(value <= 0)):
                requirement = "finite" if name == "mu" else "positive"
                raise InputError(
                    f"{name} of a {family} prior must be {requirement}; got {value!r}."
                )
        self.family = family
        self.arguments = {name: arguments[name] for name in names}
        self.lower, self.upper = float(max(lower, support[0])), float(min(upper, support[1]))
        if not self.lower < self.upper:
            raise InputError(f"A {family} prior has no values between {lower} and {upper}.")
        if family == "Uniform" and not np.isfinite(self.upper - self.lower):
            raise InputError('A Uniform prior needs finite lower and upper; or use "flat".')

    @classmethod
    def from_setting(cls, name: str, setting: Any) -> Prior:
        """Parse the ``setting`` for parameter ``name``: a `Prior`, a (mean, sd) pair or "flat"."""
        if isinstance(setting, Prior):
            return setting
        if isinstance(setting, str) and setting == "flat":
            return cls("Flat")
        if isinstance(setting, tuple | list) and len(setting) == 2:
            return cls("Normal", mu=setting[0], sigma=setting[1])
        raise InputError(
            f'The prior for {name!r} must be a br.Prior, a (mean, sd) pair or "flat"; '
            f"got {setting!r}."
        )

    def truncate_to(self, lower: float, upper: float = np.inf) -> Prior:
        """Return this prior restricted to the interval from ``lower`` to ``upper``."""
        lower, upper = max(lower, self.lower), min(upper, self.upper)
        return Prior(self.family, lower=lower, upper=upper, **self.arguments)

    @property
    def is_bounded(self) -> bool:
        return self.lower > -np.inf or self.upper < np.inf

    @property
    def _truncation(self) -> dict[str, float]:
        """The bounds that differ from those of the family's support."""
        bounds = zip(("lower", "upper"), (self.lower, self.upper), strict=True)
        return {
            name: bound for name, bound in bounds if bound not in _FAMILIES[self.family].support
        }

    @cached_property
    def _log_mass(self) -> float:
        """The log probability between the bounds, which normalizes a truncated density."""
        if self.family == "Flat" or not self._truncation:
            return 0.0
        with np.errstate(divide="ignore"):
            cdf = _FAMILIES[self.family].cdf(
                np.array([self.lower, self.upper]), *self.arguments.values()
            )
        if not cdf[1] > cdf[0]:
            raise InputError(
                f"The prior {self} has zero probability between its bounds; widen them."
            )
        return float(np.log(cdf[1] - cdf[0]))

    def log_density(self, x: Tensor) -> Tensor:
        """Compute the log density at ``x``, which must be inside the support."""
        density = _FAMILIES[self.family].log_density(x, *self.arguments.values())
        return density - self._log_mass if self._log_mass else density

    def constrain(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Map real ``u`` onto the support; return the value and the log Jacobian."""
        if not self.is_bounded:
            return u, 0.0
        if self.upper == np.inf:
            return (self.lower + np.exp(u) if self.lower else np.exp(u)), u
        if self.lower == -np.inf:
            return self.upper - np.exp(u), u
        # For a posterior close to a bound, a probit gives Normal tails; a logit, exponential ones.
        width = self.upper - self.lower
        return self.lower + width * normal_cdf(u), np.log(width) + _normal_log_pdf(u, 0.0, 1.0)

    def unconstrain(self, x: Array) -> Array:
        """Invert `constrain`. Values outside the support give non-finite results."""
        if not self.is_bounded:
            return x
        if self.upper == np.inf:
            return np.log(x - self.lower)
        if self.lower == -np.inf:
            return np.log(self.upper - x)
        return special.ndtri((x - self.lower) / (self.upper - self.lower))

    def clip_to_support(self, x: Array, margin: Any) -> Array:
        """Move values that lie on or beyond a bound to ``margin`` within it."""
        margin = np.minimum(margin, (self.upper - self.lower) / _MIN_MARGINS_PER_SUPPORT)
        x = np.where(x <= self.lower + _BOUND_TOLERANCE * margin, self.lower + margin, x)
        return np.where(x >= self.upper - _BOUND_TOLERANCE * margin, self.upper - margin, x)

    def build_distribution(self) -> Tensor:
        """Build the unnamed PyMC distribution, for random draws."""
        import pymc as pm

        family, bounds = getattr(pm, self.family), self._truncation
        if self.family == "Uniform":
            return family.dist(**bounds)
        distribution = family.dist(**self.arguments)
        is_truncated = bounds and self.family != "Flat"
        return pm.Truncated.dist(distribution, **bounds) if is_truncated else distribution

    def to_pymc(self, name: str, **options: Any) -> Tensor:
        """Add a variable with this prior to the current PyMC model."""
        import pymc as pm
        from pymc.distributions.transforms import Interval

        family, bounds = getattr(pm, self.family), self._truncation
        if not bounds or self.family == "Uniform":
            return family(name, **self.arguments, **bounds, **options)
        if self.family == "Flat":
            interval = Interval(bounds.get("lower"), bounds.get("upper"))
            return pm.Flat(name, default_transform=interval, **options)
        if (
            self.family == "Normal"
            and len(bounds) == 2
            and self.lower < self.arguments["mu"] < self.upper
        ):
            from bayesrobust.model.pymc_support import create_truncated_normal

            return create_truncated_normal(name, **self.arguments, **bounds, **options)
        return pm.Truncated(name, family.dist(**self.arguments), **bounds, **options)

    def to_dict(self) -> dict[str, Any]:
        """Return the keyword arguments that reconstruct this prior."""
        numbers = {name: float(value) for name, value in self.arguments.items()}
        return {"family": self.family, **numbers, **self._truncation}

    def __repr__(self) -> str:
        settings = self.arguments | self._truncation
        return f"{self.family}({', '.join(f'{k}={v:.4g}' for k, v in settings.items())})"
