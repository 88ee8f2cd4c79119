"""A reparameterization of a curve's conditionally linear parameters, which decorrelates them.

Given the other parameters, those that enter the curve linearly have a nearly Normal posterior,
found by weighted least squares. They are sampled as standard scores of that Normal, so only the
ridges among the other parameters remain.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.metric import DenseMetric
from bayesrobust.inference.newton import DIFFERENCE_STEP, Density, Mode
from bayesrobust.inference.samplers.draws import Draws
from bayesrobust.numerics import triangular
from bayesrobust.numerics.arrays import Array, split_row_blocks

_MAX_ROWS = 2000  # larger data sets are not reparameterized
_PROBE_COUNT = 200  # points used to compare the two parameterizations
_MIN_EFFICIENCY_RATIO = 1.2  # required of the new parameterization, relative to the original
_VAGUE_PRIOR_SD = 30.0  # in posterior sds, of the Normal that replaces a non-Normal prior
_BLOCK_CELLS = 2**16  # points times rows in one block


class ReparameterizedPosterior:
    """A posterior in which the coefficients at ``linear_indices`` are conditional z-scores."""

    def __init__(self, posterior: Posterior, mode: Mode, linear_indices: Sequence[int]) -> None:
        self._posterior, self._linear_indices = posterior, list(linear_indices)
        self.ndim, self.n = posterior.ndim, posterior.n
        theta, layout = mode.theta[None], posterior.layout
        (scale,) = posterior.evaluate_all_rows(theta, lambda block: block.moments.scale)
        inlier_probability = 1 - posterior.compute_outlier_probability(theta)
        # A row excluded from the posterior has scale 0, and gets weight 0.
        self._weights = inlier_probability / np.square(np.where(scale > 0, scale, np.inf))
        points = layout.to_constrained(
            mode.theta + DIFFERENCE_STEP * mode.metric.to_dense().factor.T
        )
        centre = layout.split_values(layout.to_constrained(theta))["beta"]
        differences = layout.split_values(points)["beta"] - centre
        derivatives = differences[:, linear_indices] / DIFFERENCE_STEP
        self._origin, self._sds = centre[0, linear_indices], np.linalg.norm(derivatives, axis=0)
        self._priors = [
            (prior.arguments["mu"], prior.arguments["sigma"])
            if (prior := posterior.spec.mean.coefficients.priors[j]).family == "Normal"
            else (origin, _VAGUE_PRIOR_SD * sd)
            for j, origin, sd in zip(linear_indices, self._origin, self._sds, strict=True)
        ]

    def _compute_conditional(self, beta: Array) -> tuple[triangular.LowerTriangle, Sequence[Array]]:
        """Compute the linear coefficients' conditional Normal, as ``(cholesky, shift)``.

        The standard scores are ``cholesky.T @ offsets - shift``, for scaled offsets from the mode.
        """
        posterior, k = self._posterior, len(self._linear_indices)
        probes = np.repeat(beta[None], k + 1, axis=0)
        probes[..., self._linear_indices] = (self._origin + np.eye(k + 1, k) * self._sds)[:, None]
        probe_values = {"beta": probes.reshape(-1, beta.shape[1])}
        *perturbed, base = posterior.spec.mean.compute_deviation(
            probe_values, posterior.columns, {}
        ).reshape(k + 1, len(beta), -1)
        columns, gram, right_side = [column - base for column in perturbed], [], []
        for i, (mu, sigma) in enumerate(self._priors):
            weighted, precision = columns[i] * self._weights, (self._sds[i] / sigma) ** 2
            gram.append([np.vecdot(weighted, column) for column in columns[: i + 1]])
            gram[i][i] += precision
            prior_term = precision * (mu - self._origin[i]) / self._sds[i]
            right_side.append(np.vecdot(weighted, posterior.columns["y"] - base) + prior_term)
        cholesky = triangular.cholesky(gram)
        return cholesky, triangular.solve(cholesky, right_side)

    def _transform_points(self, points: Array, is_inverse: bool) -> tuple[Array, Array]:
        """Map ``points`` to the new coordinates, or back to the original ones if ``is_inverse``.

        Also return the log Jacobian of the map from new to original coordinates.
        """
        layout, coefficients = self._posterior.layout, self._posterior.spec.mean.coefficients
        values = layout.constrain(points)[0]
        beta = values["beta"].copy()
        cholesky, shift = self._compute_conditional(beta)
        inputs = ((beta[:, self._linear_indices] - self._origin) / self._sds).T
        outputs: list[Array] = []
        for i in reversed(range(len(cholesky))):
            column = [row[i] for row in cholesky[i:]]
            if is_inverse:
                remainder = triangular.subtract_dot(inputs[i] + shift[i], column[1:], outputs)
                outputs.insert(0, remainder / column[0])
            else:
                outputs.insert(0, triangular.dot(column, list(inputs[i:])) - shift[i])
        beta[:, self._linear_indices] = self._origin + self._sds * np.transpose(outputs)
        transformed = points.copy()
        transformed[:, layout.slices["beta"]] = coefficients.unconstrain(beta, values)
        return transformed, -np.log([row[-1] for row in cholesky]).sum(axis=0)

    def restore_points(self, points: Array) -> tuple[Array, Array]:
        """Map ``points`` to the original coordinates, and return the log Jacobian too."""
        blocks = split_row_blocks(len(points), _BLOCK_CELLS // self.n)
        with np.errstate(all="ignore"):
            results = (self._transform_points(points[block], is_inverse=True) for block in blocks)
            theta, log_jacobians = zip(*results, strict=True)
        return np.concatenate(theta), np.concatenate(log_jacobians)

    def restore_draws(self, draws: Draws) -> Draws:
        theta, log_jacobian = self.restore_points(draws.theta.reshape(-1, self.ndim))
        log_density = draws.log_density - log_jacobian.reshape(draws.log_density.shape)
        return Draws(theta.reshape(draws.theta.shape), log_density, draws.diverging)

    def log_density(self, theta: Array) -> Array:
        restored, log_jacobian = self.restore_points(theta)
        density = self._posterior.log_density(restored) + log_jacobian
        return np.where(np.isfinite(density), density, -np.inf)

    def transform_mode(self, mode: Mode) -> Mode:
        """Express ``mode`` in the new coordinates."""
        steps = DIFFERENCE_STEP * mode.metric.to_dense().factor.T
        with np.errstate(all="ignore"):
            points = np.vstack([mode.theta, mode.theta + steps, mode.theta - steps])
            transformed, log_jacobians = self._transform_points(points, is_inverse=False)
        above, below = np.split(transformed[1:], 2)
        metric = DenseMetric((above - below).T / (2 * DIFFERENCE_STEP))
        log_density = mode.log_density + float(log_jacobians[0])
        return replace(mode, theta=transformed[0], metric=metric, log_density=log_density)


def reparameterize_posterior(
    posterior: Posterior, modes: Sequence[Mode], rng: np.random.Generator
) -> tuple[ReparameterizedPosterior, list[Mode]] | None:
    """Return the reparameterized posterior and modes if they are closer to Normal; else None."""
    spec, design = posterior.spec, posterior.design
    linear_indices = [
        j
        for j in spec.mean.conditionally_linear_indices
        if not spec.mean.coefficients.priors[j].is_bounded
    ]
    if not linear_indices or design.has_random_effects or spec.adjustment or design.n > _MAX_ROWS:
        return None
    target = ReparameterizedPosterior(posterior, modes[0], linear_indices)
    new_modes = list(map(target.transform_mode, modes))
    if not all(np.isfinite(mode.metric.to_dense().factor).all() for mode in new_modes):
        return None
    z = rng.standard_normal((_PROBE_COUNT, posterior.ndim))

    def estimate_efficiency(density: Density, mode: Mode) -> float:
        log_densities = density.log_density(mode.theta + mode.metric.unwhiten(z))
        return float(
            np.exp(np.minimum(log_densities + np.vecdot(z, z) / 2 - mode.log_density, 0)).mean()
        )

    new_efficiency = estimate_efficiency(target, new_modes[0])
    is_better = new_efficiency > _MIN_EFFICIENCY_RATIO * estimate_efficiency(posterior, modes[0])
    return (target, new_modes) if is_better else None
