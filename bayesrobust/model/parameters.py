"""Model parameters, with their priors and their transforms to unconstrained coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import Serial
from bayesrobust.numerics.arrays import Array, Tensor

# Constrained values by parameter name, in the user's units. In NumPy each has shape (draws, size).
type Values = dict[str, Tensor]
# Marks temporary entries of Values that parameters share during `Layout.constrain`.
CACHE_KEY_PREFIX = "\0"
LINEAR_STEP_LIMIT = 20.0  # `step_limit` of standardized coordinates with a linear transform
# A starting value outside the support is moved inside by this fraction of the bound's magnitude.
_RELATIVE_MARGIN = 0.1
_ZERO_BOUND_OFFSET = 1e-3  # at a bound of zero, the magnitude is abs(x) plus this


def to_variable_name(name: str) -> str:
    """Replace "/", which a term may contain but PyMC and netCDF reserve."""
    return name.replace("/", "÷")


def to_dimension_name(name: str) -> str:
    """Also replace ",", at which nutpie splits a variable's dimensions."""
    return to_variable_name(name).replace(",", ";")


@dataclass(frozen=True, eq=False)
class Parameter(Serial):
    """A scalar parameter, or a vector whose entries have the same prior.

    Parameters
    ----------
    name : str
        The key of the parameter in ``values``, and its label in results.
    prior : Prior
        Its support determines the transform to unconstrained coordinates.
    dim : str, optional
        The name of a vector's dimension. None for a scalar.
    size : int, default 1
        The number of entries.
    is_listed : bool, default True
        Whether summaries show the parameter.

    Examples
    --------
    >>> Parameter("change", Prior("Normal", mu=0, sigma=1)).describe_priors()
    {'change': 'Normal(mu=0, sigma=1)'}
    """

    category = "parameter"
    step_limit: ClassVar[float] = 1.5  # maximum change of a coordinate in one optimizer step
    is_per_level: ClassVar[bool] = False  # whether it has an entry for each level of a factor

    name: str
    prior: Prior
    dim: str | None = None
    size: int = 1
    is_listed: bool = True

    @property
    def stage(self) -> int:
        """The sort key that orders the transforms.

        A transform may read parameters of lower stages, and earlier parameters of the same stage.
        """
        return -2 if self.name == "sigma" else 0

    @property
    def coords(self) -> Sequence[Any]:
        """The labels along ``dim``, unless a term takes them from the design."""
        return range(self.size)

    def get_labels(self, coords: Sequence[Any]) -> list[str]:
        return [f"{self.name}[{label}]" for label in coords] if self.dim else [self.name]

    @property
    def variable_names(self) -> list[str]:
        """The PyMC and ArviZ variable names: one in total, or one for each entry."""
        return [to_variable_name(self.name)]

    def describe_priors(self) -> dict[str, str]:
        """Return each prior as text, keyed by the name that overrides it in ``priors=``."""
        return {self.name: repr(self.prior)}

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        """Set ``values[name]`` from unconstrained ``u``, and return the log Jacobian."""
        values[self.name], log_jacobian = self.prior.constrain(u)
        return log_jacobian

    def unconstrain(self, x: Array, values: Values) -> Array:
        """Invert `constrain` at ``x``, given the earlier parameters in ``values``."""
        return self.prior.unconstrain(x)

    def clip_to_support(self, x: Array) -> Array:
        """Return a starting value near ``x`` that is strictly inside the prior's support."""
        nearest = np.clip(x, self.prior.lower, self.prior.upper)
        magnitude = np.where(nearest, np.abs(nearest), np.abs(x) + _ZERO_BOUND_OFFSET)
        return self.prior.clip_to_support(x, _RELATIVE_MARGIN * magnitude)

    def log_prior(self, values: Values) -> Tensor:
        return self.prior.log_density(values[self.name])

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        """Compute the log density, of shape (draws,), of each prior that a user can override."""
        return {self.name: self.log_prior(values).sum(axis=1)}

    def to_pymc(self, values: Values) -> Tensor:
        return self.prior.to_pymc(to_variable_name(self.name), dims=self.dim)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledParameter(Parameter):
    """A parameter in the response's units: ``origin + unit * u``, unless its prior is bounded."""

    step_limit = LINEAR_STEP_LIMIT

    unit: float
    origin: float = 0.0

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        if self.prior.is_bounded:
            return super().constrain(u, values)
        return super().constrain(self.origin + u * self.unit, values) + float(np.log(self.unit))

    def unconstrain(self, x: Array, values: Values) -> Array:
        return self.prior.unconstrain(x) if self.prior.is_bounded else (x - self.origin) / self.unit


def compute_typical_variance(values: Values, typical_error: float) -> Tensor:
    """Compute ``sigma**2 + typical_error**2``, the variance of a typical inlier."""
    return np.square(values.get("sigma", 0.0)) + typical_error**2


@dataclass(frozen=True, eq=False)
class NonCenteredScaling(Serial):
    """A non-centred parameterization that scales coordinates by standard deviation parameters.

    Maps ``u`` to ``axes @ (sd * u)``, where
    ``sd**2 = base_variance + sum(values[scale_names[k]]**2 * loadings[k])``. This removes the
    funnel that arises when few rows or few levels leave those parameters uncertain.
    """

    scale_names: tuple[str, ...]
    loadings: Array
    base_variance: Array
    axes: Array

    @cached_property
    def _axes_log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.axes)[1])

    def _compute_axis_sds(self, values: Values) -> Tensor:
        pairs = zip(self.scale_names, self.loadings, strict=True)
        return np.sqrt(
            sum((np.square(values[name]) * row for name, row in pairs), self.base_variance)
        )

    def apply_scaling(self, u: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """Return the scaled coordinates and the log Jacobian."""
        axis_sds = self._compute_axis_sds(values)
        scaled = (u * axis_sds) @ self.axes.T
        ones = np.ones((len(self.base_variance), 1))
        return scaled, np.log(axis_sds) @ ones + self._axes_log_determinant

    def invert_scaling(self, u: Array, values: Values) -> Array:
        return np.linalg.solve(self.axes, u.T).T / self._compute_axis_sds(values)


@dataclass(frozen=True, eq=False, kw_only=True)
class Coefficients(Parameter):
    """A vector with one prior for each of ``terms``, sampled in whitened coordinates.

    For standard Normal ``u``, ``centre + scale_matrix @ u`` should approximate the posterior.
    Any ``scaling`` is applied to ``u`` first. The inherited ``prior`` is a flat placeholder.
    """

    step_limit = np.inf

    terms: tuple[str, ...]
    priors: tuple[Prior, ...]
    centre: Array
    scale_matrix: Array
    scaling: NonCenteredScaling | None = None

    @classmethod
    def from_priors(
        cls,
        name: str,
        dim: str,
        priors: dict[str, Prior],
        centre: Array,
        scale_matrix: Array,
        **options: Any,
    ) -> Coefficients:
        entries: dict[str, Any] = {"terms": tuple(priors), "priors": tuple(priors.values())}
        flat = Prior("Flat")
        return cls(
            name,
            flat,
            dim,
            len(priors),
            **entries,
            centre=centre,
            scale_matrix=scale_matrix,
            **options,
        )

    @property
    def coords(self) -> Sequence[Any]:
        return self.terms

    def get_labels(self, coords: Sequence[Any]) -> list[str]:
        return list(self.terms)

    def describe_priors(self) -> dict[str, str]:
        return dict(zip(self.terms, map(repr, self.priors), strict=True))

    @cached_property
    def _bounded_priors(self) -> list[tuple[int, Prior]]:
        return [(j, prior) for j, prior in enumerate(self.priors) if prior.is_bounded]

    @cached_property
    def _affine_map(self) -> tuple[Array, Array, float]:
        """The centre, scale matrix and log determinant, with bounded entries unconstrained."""
        centre, scale_matrix = self.clip_to_support(self.centre), self.scale_matrix.copy()
        for j, prior in self._bounded_priors:
            unbounded = prior.unconstrain(centre[j : j + 1])
            centre[j] = unbounded[0]
            scale_matrix[j] /= max(
                np.exp(prior.constrain(unbounded)[1][0]), np.linalg.norm(self.scale_matrix[j])
            )
        return centre, scale_matrix, float(np.linalg.slogdet(scale_matrix)[1])

    @cached_property
    def inverse_scale_matrix(self) -> Array:
        return _invert_equilibrated(self.scale_matrix)

    @cached_property
    def _affine_map_inverse(self) -> Array:
        if self._bounded_priors:
            return _invert_equilibrated(self._affine_map[1])
        return self.inverse_scale_matrix

    def compute_coordinates(self, values: Values, count: int) -> Tensor:
        """Solve ``x = centre + scale_matrix @ u`` for the first ``count`` entries of ``u``."""
        if self._bounded_priors or (u := values.get(self.name + ":coordinates")) is None:
            return (values[self.name] - self.centre) @ self.inverse_scale_matrix[:count].T
        return u if count == self.size else u[..., :count]

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        log_jacobian = self._affine_map[2]
        if self.scaling is not None:
            u, scaling_log_jacobian = self.scaling.apply_scaling(u, values)
            log_jacobian = log_jacobian + scaling_log_jacobian
        values[self.name], log_jacobian = self._unwhiten(u, log_jacobian)
        values[self.name + ":coordinates"] = u
        return log_jacobian

    def _unwhiten(self, u: Tensor, log_jacobian: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the affine map and the bounds, and add the bounds' terms to ``log_jacobian``."""
        centre, scale_matrix, _ = self._affine_map
        x = centre + u @ scale_matrix.T
        for j, prior in self._bounded_priors:
            entry, entry_jacobian = prior.constrain(x[..., j, None])
            one_hot = np.eye(1, self.size, j)[0]
            x, log_jacobian = x * (1 - one_hot) + entry * one_hot, log_jacobian + entry_jacobian
        return x, log_jacobian

    def _whiten(self, x: Tensor) -> Tensor:
        for j, prior in self._bounded_priors:
            x = np.where(np.arange(self.size) == j, prior.unconstrain(x[..., j, None]), x)
        return (x - self._affine_map[0]) @ self._affine_map_inverse.T

    def unconstrain(self, x: Array, values: Values) -> Array:
        u = self._whiten(x)
        return u if self.scaling is None else self.scaling.invert_scaling(u, values)

    def clip_to_support(self, x: Array) -> Array:
        x = x.astype(float)
        for j, prior in self._bounded_priors:
            margin = min(np.linalg.norm(self.scale_matrix[j]), abs(self.centre[j]) or np.inf)
            x[..., j] = prior.clip_to_support(x[..., j], margin)
        return x

    @cached_property
    def _shared_prior(self) -> Prior | None:
        """One vectorized prior if all entries have the same unbounded family; otherwise None."""
        first = self.priors[0] if self.priors else self.prior
        if self._bounded_priors or any(prior.family != first.family for prior in self.priors):
            return None
        columns: dict[str, Any] = {
            name: np.array([prior.arguments[name] for prior in self.priors])
            for name in first.arguments
        }
        return Prior(first.family, **columns)

    def log_prior(self, values: Values) -> Tensor:
        x = values[self.name]
        if self._shared_prior is not None:
            return self._shared_prior.log_density(x)
        return sum(prior.log_density(x[..., j, None]) for j, prior in enumerate(self.priors))

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        entries = zip(self.terms, self.priors, values[self.name].T, strict=True)
        return {term: prior.log_density(x) for term, prior, x in entries}

    def to_pymc(self, values: Values) -> Tensor:
        from bayesrobust.model.pymc_support import VectorTransform, create_vector_variable

        transform = VectorTransform(lambda u: self._unwhiten(u, self._affine_map[2]), self._whiten)
        name, options = to_variable_name(self.name), {"default_transform": transform}
        if self._shared_prior is not None:
            return self._shared_prior.to_pymc(name, dims=self.dim, **options)
        return create_vector_variable(
            name,
            self._build_pymc_distribution,
            lambda x: self.log_prior({self.name: x}),
            self.clip_to_support(self.centre),
            dims=self.dim,
            **options,
        )

    def _build_pymc_distribution(self) -> Tensor:
        import pytensor.tensor as pt

        return pt.stack([prior.build_distribution() for prior in self.priors])


@dataclass(frozen=True, eq=False, kw_only=True)
class CorrelatedCoefficients(Coefficients):
    """Coefficients ``centre + scale_matrix @ u``, with the prior ``u ~ Normal(0, coordinate_sd)``.

    This is Zellner's g-prior: it is isotropic in the fitted values, wherever the predictors have
    their origin. ``priors`` holds its marginal distributions.
    """

    coordinate_sd: float

    @cached_property
    def _shared_prior(self) -> None:
        return None

    @property
    def covariance_root(self) -> Array:
        return self.coordinate_sd * self.scale_matrix

    @cached_property
    def _coordinate_prior(self) -> Prior:
        return Prior("Normal", mu=0.0, sigma=self.coordinate_sd)

    def log_prior(self, values: Values) -> Tensor:
        u = self.compute_coordinates(values, self.size)
        return self._coordinate_prior.log_density(u) - self._affine_map[2] / self.size

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        return dict(zip(self.terms, self.log_prior(values).T, strict=True))

    def _build_pymc_distribution(self) -> Tensor:
        import pymc as pm

        return self.centre + pm.Normal.dist(shape=self.size) @ self.covariance_root.T


@dataclass(frozen=True, eq=False, kw_only=True)
class AuxiliaryCoefficients(Coefficients):
    """Coefficients added by the default model. Each is a separate variable named by its term.

    If ``is_listed`` is False, their priors are part of the model and cannot be overridden.
    """

    @property
    def variable_names(self) -> list[str]:
        return list(map(to_variable_name, self.terms))

    def describe_priors(self) -> dict[str, str]:
        return super().describe_priors() if self.is_listed else {}

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        return super().compute_named_log_priors(values) if self.is_listed else {}

    def to_pymc(self, values: Values) -> Tensor:
        import pymc as pm

        entries = [p.to_pymc(k) for k, p in zip(self.variable_names, self.priors, strict=True)]
        return pm.math.stack(entries)


def _invert_equilibrated(matrix: Array) -> Array:
    """Invert ``matrix`` after scaling each row to a maximum magnitude of 1."""
    row_scales = np.abs(matrix).max(axis=1, initial=0)
    return np.linalg.inv(matrix / row_scales[:, None]) / row_scales
