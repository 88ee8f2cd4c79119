"""A mixture of multivariate t distributions, fitted to a posterior by importance sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log

import numpy as np

from bayesrobust.inference.metric import DenseMetric, Ellipsoid
from bayesrobust.inference.newton import Density, Mode
from bayesrobust.inference.yeo_johnson import YeoJohnsonTransform
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import compute_t_log_normalizer, t_log_pdf

_DEFAULT_DEFENSIVE_WEIGHT = 0.02
_DEFAULT_DEFENSIVE_NU = 6.0
_DEFENSIVE_SQUARED_SCALE = 1.7  # of the defensive t, relative to its ellipsoid
_MODE_WEIGHT_OFFSET = 0.05  # added to each mode's initial relative weight

# Degrees of freedom. Around a mode they are ndim**2 / _NU_DIVISOR, subject to a minimum.
_NU_DIVISOR = 8
_MIN_INITIAL_NU = 10.0  # for a new proposal
_MIN_ASSIGNMENT_NU = 5.0  # for assigning points to modes
_NU_CHOICES = (5.0, 10.0, 30.0, 100.0)  # for a refitted proposal

# EM updates.
_PRUNING_WEIGHT = 2e-4  # a component with no more than this weight is removed
_WEIGHT_FLOOR, _WEIGHT_EXPONENT = 0.01, 0.7  # flatten the remaining weights
_MIN_POINT_WEIGHT = 1e-5  # relative to the largest; a refit excludes points with less weight

# Adding components.
_MAX_ELLIPSOIDS = 32  # a long curved ridge needs about this many
_UNDERCOVERAGE_RATIO = 1.3  # points with a larger relative importance ratio are undercovered
_NEW_COMPONENT_WEIGHT = 0.3  # relative to its parent's

_MIN_EXPONENT, _MAX_EXPONENT = -60, 50  # prevent underflow and overflow in np.exp

# Points in the coordinates of each transform, with their log Jacobians.
type TransformedPoints = dict[YeoJohnsonTransform, tuple[Array, Array]]


def _create_unit_ellipsoid(ndim: int) -> Ellipsoid:
    return Ellipsoid(np.zeros(ndim), DenseMetric(np.eye(ndim)))


@dataclass(frozen=True)
class Proposal:
    """A mixture with one component for each ellipsoid, in the coordinates of its transform.

    A component is a t with ``nu`` degrees of freedom and the ellipsoid's mean and covariance. With
    probability ``defensive_weight`` it is instead a wider t with ``defensive_nu`` degrees of
    freedom, whose heavier tails keep the importance weights bounded.
    """

    ellipsoids: Sequence[Ellipsoid]
    transforms: Sequence[YeoJohnsonTransform]
    mixture_weights: Array
    nu: float
    defensive_weight: float = _DEFAULT_DEFENSIVE_WEIGHT
    defensive_nu: float = _DEFAULT_DEFENSIVE_NU

    @property
    def _t_parameters(self) -> tuple[tuple[float, float], ...]:
        """``(nu, nu * scale**2)`` for the main t and for the defensive t."""
        defensive = self.defensive_nu, _DEFENSIVE_SQUARED_SCALE * self.defensive_nu
        return (self.nu, self.nu - 2), defensive

    @classmethod
    def from_ellipsoid(cls, ellipsoid: Ellipsoid, nu: float) -> Proposal:
        """Create a one-component proposal with no power transform."""
        ones = np.ones(len(ellipsoid.centre), np.float32)
        return cls(
            [_create_unit_ellipsoid(len(ones))],
            [YeoJohnsonTransform(ellipsoid.centre, ellipsoid.metric, ones, ones)],
            np.ones(1),
            nu,
        )

    @classmethod
    def from_modes(
        cls,
        target: Density,
        modes: Sequence[Mode],
        defensive_weight: float = _DEFAULT_DEFENSIVE_WEIGHT,
    ) -> Proposal:
        """Create a proposal with one component at each mode."""
        log_weights = np.array([mode.log_weight for mode in modes])
        # Laplace weights are approximate, so they are flattened to explore every mode at first.
        proportions = np.exp((log_weights - log_weights.max()) / 2) + _MODE_WEIGHT_OFFSET
        transforms = [YeoJohnsonTransform.from_mode(target, m) for m in modes]
        ellipsoids = [_create_unit_ellipsoid(target.ndim)] * len(modes)
        nu = max(_MIN_INITIAL_NU, target.ndim**2 / _NU_DIVISOR)
        return cls(ellipsoids, transforms, proportions / proportions.sum(), nu, defensive_weight)

    def sample_points(self, count: int, rng: np.random.Generator) -> Array:
        return self._sample_with_signs(count, rng, np.ones(1))

    def sample_antithetic_pairs(self, count: int, rng: np.random.Generator) -> Array:
        """Draw ``count`` points, followed by their reflections about their components' centres."""
        return self._sample_with_signs(count, rng, np.array([1.0, -1.0]))

    def _sample_with_signs(self, count: int, rng: np.random.Generator, signs: Array) -> Array:
        is_defensive = rng.random(count) < self.defensive_weight
        nu, nu_scale = np.array(self._t_parameters)[is_defensive.astype(int)].T
        z = rng.standard_normal((count, len(self.ellipsoids[0].centre)))
        z *= np.sqrt(nu_scale / rng.chisquare(nu))[:, None]
        z_by_component = np.split(z, np.cumsum(rng.multinomial(count, self.mixture_weights))[:-1])
        theta = [
            np.array(
                [transform.inverse_transform(ellipsoid.centre + sign * offsets) for sign in signs]
            )
            for ellipsoid, transform, component_z in zip(
                self.ellipsoids, self.transforms, z_by_component, strict=True
            )
            for offsets in [ellipsoid.metric.unwhiten(component_z)]
        ]
        shuffled = (
            np.hstack(theta).take(rng.permutation(count), axis=1)
            if len(z_by_component) > 1
            else theta[0]
        )
        return shuffled.reshape(-1, z.shape[1])

    def log_density(self, theta: Array) -> Array:
        return self._evaluate_mixture(*self._compute_distances(self._transform_points(theta)))[0]

    def _transform_points(self, theta: Array) -> TransformedPoints:
        return {transform: transform.transform_points(theta) for transform in set(self.transforms)}

    def _compute_distances(self, points: TransformedPoints) -> tuple[Array, Array]:
        """Compute squared Mahalanobis distances and log density factors: (components, points)."""
        distances, log_factors = [], []
        for ellipsoid, transform, weight in zip(
            self.ellipsoids, self.transforms, self.mixture_weights, strict=True
        ):
            distances.append(ellipsoid.compute_squared_distance(points[transform][0]))
            log_factors.append(
                points[transform][1] + (np.log(weight) - ellipsoid.metric.log_determinant)
            )
        return np.array(distances), np.array(log_factors)

    def _evaluate_mixture(self, distances: Array, log_factors: Array) -> tuple[Array, Array]:
        """Compute the log density, and responsibilities of shape (2, components, points).

        The first axis separates the main t from the defensive t.
        """
        d = len(self.ellipsoids[0].centre)
        terms = np.empty((2, *distances.shape), np.float32)
        common = log_factors.max(axis=0)  # factored out, so that float32 suffices for the rest
        relative_factors = (log_factors - common).astype(np.float32)
        for term, (nu, nu_scale), weight in zip(
            terms,
            self._t_parameters,
            (1 - self.defensive_weight, self.defensive_weight),
            strict=True,
        ):
            np.log(1 + distances / nu_scale, out=term)
            term *= -0.5 * (nu + d)
            term += relative_factors
            term += compute_t_log_normalizer(nu, d) + log(weight) + d / 2 * log(nu / nu_scale)
        peak = terms.max(axis=(0, 1))
        terms -= peak
        responsibilities = np.exp(np.maximum(terms, _MIN_EXPONENT, out=terms), out=terms)
        total = responsibilities.sum(axis=(0, 1))
        responsibilities /= total
        return common + peak + np.log(total), responsibilities

    def evaluate_components(self, theta: Array) -> tuple[Array, Array]:
        """Compute the log density at ``theta``, and the ``statistics`` for `propose_step`.

        These have shape (3, components, points): main and defensive responsibilities, then squared
        distances.
        """
        distances, log_factors = self._compute_distances(self._transform_points(theta))
        log_density, responsibilities = self._evaluate_mixture(distances, log_factors)
        return log_density, np.concatenate([responsibilities, distances[None]])

    def propose_step(
        self,
        theta: Array,
        statistics: Array,
        step_sizes: Array,
        is_jump: Array,
        rng: np.random.Generator,
    ) -> Array:
        """Propose a step from each point that is reversible with respect to this mixture.

        Given its component and that t's latent scale, a point is Normal. It takes a preconditioned
        Crank-Nicolson step (Cotter et al. 2013), which is independent of the point at a step size
        of 1. Points where ``is_jump`` is true get an independent draw from the whole mixture.
        """
        (count, d), component_count = theta.shape, len(self.ellipsoids)
        proportions = np.outer(
            [1 - self.defensive_weight, self.defensive_weight], self.mixture_weights
        ).reshape(-1, 1)
        probabilities = np.where(
            is_jump, proportions, statistics[:2].reshape(2 * component_count, count)
        )
        cumulative = np.cumsum(probabilities, axis=0)[:-1]
        is_defensive, components = np.divmod(
            np.sum(cumulative < rng.random(count), axis=0), component_count
        )
        nu, nu_scale = np.array(self._t_parameters)[is_defensive].T
        nu_scale += np.where(is_jump, 0.0, statistics[2, components, np.arange(count)])
        step_sizes = np.where(is_jump, 1.0, step_sizes)[:, None]
        noise = rng.standard_normal(theta.shape) * step_sizes
        noise *= np.sqrt(nu_scale / rng.chisquare(nu + d * ~is_jump))[:, None]
        centres = np.array([ellipsoid.centre for ellipsoid in self.ellipsoids])[components]
        for k, ellipsoid in enumerate(self.ellipsoids):
            noise[components == k] = ellipsoid.metric.unwhiten(noise[components == k])
        moved, persistence = np.empty_like(theta), np.sqrt(1 - step_sizes**2)
        for transform in set(self.transforms):
            is_selected = np.array([other is transform for other in self.transforms])[components]
            transformed = transform.transform_points(theta[is_selected])[0]
            offsets = (transformed - centres[is_selected]) * persistence[is_selected]
            moved[is_selected] = transform.inverse_transform(
                centres[is_selected] + offsets + noise[is_selected]
            )
        return moved

    def refit_to_points(
        self, theta: Array, log_density: Array, weights: Array, should_grow: bool
    ) -> Proposal:
        """Take an EM step on weighted points, and choose ``nu``.

        ``log_density`` is the target's at ``theta``. ``should_grow`` adds a component where the
        proposal most undercovers the target.
        """
        points = self._transform_points(theta)
        proposal = self._run_em_step(points, weights)
        if should_grow and len(proposal.ellipsoids) < _MAX_ELLIPSOIDS:
            proposal = proposal._add_component(points, log_density, weights)
            proposal = proposal._run_em_step(points, weights)
        distances_and_factors = proposal._compute_distances(points)
        candidates = [replace(proposal, nu=nu) for nu in _NU_CHOICES]
        log_ratios = np.array(
            [
                log_density - candidate._evaluate_mixture(*distances_and_factors)[0]
                for candidate in candidates
            ]
        )
        # Minimize the importance weights' third moment, since the largest weights stall a chain.
        moments = np.exp(2 * np.minimum(log_ratios - log_ratios[0].max(), _MAX_EXPONENT)) @ weights
        return candidates[int(np.argmin(moments))]

    def _run_em_step(self, points: TransformedPoints, weights: Array) -> Proposal:
        responsibilities = self._evaluate_mixture(*self._compute_distances(points))[1]
        component_weights = responsibilities.sum(axis=0) * weights
        proportions = component_weights.sum(axis=1) / weights.sum()
        retained = np.flatnonzero(proportions > _PRUNING_WEIGHT).tolist()
        transforms = [self.transforms[k] for k in retained]
        # Components of low weight are the least accurately fitted, so they are oversampled.
        proportions = np.maximum(proportions[retained], _WEIGHT_FLOOR) ** _WEIGHT_EXPONENT
        ellipsoids = [self._refit_component(k, points, component_weights[k]) for k in retained]
        return replace(
            self,
            ellipsoids=ellipsoids,
            transforms=transforms,
            mixture_weights=proportions / proportions.sum(),
        )

    def _refit_component(self, k: int, points: TransformedPoints, weights: Array) -> Ellipsoid:
        is_included = weights > _MIN_POINT_WEIGHT * weights.max()
        return self.ellipsoids[k].refit_to_points(
            points[self.transforms[k]][0][is_included], weights[is_included]
        )

    def _add_component(
        self, points: TransformedPoints, log_density: Array, weights: Array
    ) -> Proposal:
        """Add a component fitted to the undercovered points of the component that has the most."""
        log_proposal, responsibilities = self._evaluate_mixture(*self._compute_distances(points))
        log_ratio = log_density - log_proposal
        ratio = np.exp(np.minimum(log_ratio - weights @ log_ratio / weights.sum(), _MAX_EXPONENT))
        excess = np.maximum(0.0, 1 - _UNDERCOVERAGE_RATIO / (ratio + 1e-300))
        deficits = responsibilities.sum(axis=0) * weights * excess**2
        if not deficits.any():
            return self
        parent = int(np.argmax(deficits.sum(axis=1)))
        proportions = np.append(
            self.mixture_weights, _NEW_COMPONENT_WEIGHT * self.mixture_weights[parent]
        )
        return replace(
            self,
            ellipsoids=[*self.ellipsoids, self._refit_component(parent, points, deficits[parent])],
            transforms=[*self.transforms, self.transforms[parent]],
            mixture_weights=proportions / proportions.sum(),
        )


def find_nearest_mode(modes: Sequence[Mode], theta: Array) -> Array:
    """Assign each point to the mode whose mass-weighted t approximation is densest there."""
    d = theta.shape[1]
    nu = max(_MIN_ASSIGNMENT_NU, d**2 / _NU_DIVISOR)
    whitened = (mode.metric.whiten(theta - mode.theta) for mode in modes)
    log_kernels = [t_log_pdf(np.vecdot(z, z), nu, d) for z in whitened]
    return np.argmax(
        [m.log_density + log_kernel for m, log_kernel in zip(modes, log_kernels, strict=True)],
        axis=0,
    )
