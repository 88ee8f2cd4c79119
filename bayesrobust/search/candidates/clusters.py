"""Outlier clusters: rows with similar large residuals, in one region of predictor space."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bayesrobust.model.initial_fit import OUTLIER_Z_THRESHOLD
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI, t_log_pdf
from bayesrobust.numerics.projection_pursuit import MIN_CLUSTER_SEPARATION, find_best_splits
from bayesrobust.numerics.scale import compute_mad, compute_robust_scale, median
from bayesrobust.search.candidates.batch import ClusterMemberships
from bayesrobust.search.candidates.penalties import compute_cluster_penalty

CLUSTER_NU = 5.0  # degrees of freedom of a cluster's Student-t
MAX_MEMBERSHIP = 0.99  # leaves a region's rows some probability of being inliers
_MAX_CLUSTERS = 3
_OFFSET_PRIOR_SCALE = 8.0  # of the Cauchy prior on a cluster's offset, in inlier sds
_MAX_SEPARATION, _MAX_SPLIT_Z = 100, 1e3  # clip limits for standardized residuals

# Greedy selection.
_SELECTION_MARGIN = 3.0  # a cluster that loses fewer log units may still have posterior weight
_EXPLAINED_DENSITY_RATIO = 0.1  # cluster / background density at which a row is explained
_INITIAL_FRACTION, _MAX_FRACTION = 0.1, 0.9  # of background outliers, refitted for each proposal
_FRACTION_ITERATIONS = 3  # EM steps of that refit

# Clusters in high-leverage regions.
_SINGLETON_PENALTY = 3.0  # log units: a one-row cluster is about as unlikely as any other outlier
_MEMBERSHIP_PSEUDOCOUNT = 0.25  # added to both the members and the non-members of a region

# Clusters found by discriminant analysis of the rows on one side of the mean.
_MIN_ROWS = 4  # for such a cluster, and for splitting a region's cluster in two
_DISCRIMINANT_NU = 8.0  # degrees of freedom of each class's multivariate t
_DISCRIMINANT_PENALTY = 2.0  # log units for fitting the discriminant
_MIN_LOG_ENRICHMENT = 0.3  # members' mean log ratio of membership to its base rate


@dataclass(frozen=True)
class Cluster:
    """A Student-t mixture component, with prior probability ``membership[i]`` for row ``i``.

    Attributes
    ----------
    membership, centre, density : arrays of shape (n,)
    overfit_penalty : float
        Log density that the cluster gains by having been fitted to ``rows``.
    residual_scale, separation : float
        Scale of those rows' residuals, and their absolute median in units of that scale.
    is_adjacent : bool
        Whether the response was needed to identify its region.
    """

    membership: Array
    centre: Array
    scale: float
    density: Array
    overfit_penalty: float
    residual_scale: float
    rows: Array
    separation: float
    is_adjacent: bool


@dataclass(frozen=True)
class CandidateResiduals:
    """Per-row values of one fit. The densities are of ``y``, without their mixture weights."""

    y: Array
    mean: Array
    z: Array
    scale: Array
    inlier_pdf: Array
    background_pdf: Array
    is_eligible: Array  # to be an outlier: neither censored nor trusted


def combine_memberships(clusters: Sequence[Cluster], n: int) -> ClusterMemberships:
    """Combine clusters by stick breaking, with later clusters taking precedence."""
    unclustered_probability, density = np.ones(n, np.float32), np.zeros(n)
    for cluster in clusters:
        unclustered_probability *= 1 - cluster.membership
        density = density * (1 - cluster.membership) + cluster.membership * cluster.density
    return ClusterMemberships(unclustered_probability, density)


def compute_total_cluster_penalty(
    clusters: Sequence[Cluster],
    clustered_probability: Array,
    residuals: Array,
    scale: Array,
    compute_mean_se: Callable[[Array], Array],
) -> float:
    """Sum the overfit and prior penalties of ``clusters`` at a converged fit.

    ``clustered_probability`` is each row's posterior probability of being in any cluster.
    ``compute_mean_se(weights)`` gives the fitted mean's standard error at weighted means of rows.
    """
    if not clusters:
        return 0.0
    densities = np.array([cluster.membership * cluster.density for cluster in clusters])
    weights = clustered_probability * densities / (densities.sum(axis=0) + 1e-300)
    counts = weights.sum(axis=1)
    weights /= counts[:, None] + 1e-300
    # A cluster is not separated from a mean whose extrapolation to it is highly uncertain.
    widths = np.maximum(
        [c.residual_scale for c in clusters], compute_mean_se(weights) / OUTLIER_Z_THRESHOLD
    )
    z = (residuals / np.maximum(widths[:, None], scale)).clip(-_MAX_SEPARATION, _MAX_SEPARATION)
    separations = np.abs(np.vecdot(weights, z))
    is_adjacent = np.array([cluster.is_adjacent for cluster in clusters])
    overfit_penalty = sum(cluster.overfit_penalty for cluster in clusters)
    return overfit_penalty + compute_cluster_penalty(counts, separations, is_adjacent, len(scale))


def find_clusters(
    fit: CandidateResiduals, scaled_predictors: Array, regions: Sequence[Array]
) -> list[Cluster]:
    """Greedily add up to `_MAX_CLUSTERS` clusters, by penalized log likelihood.

    The search stops when the best addition lowers it by more than `_SELECTION_MARGIN`.
    """
    clusters: list[Cluster] = []
    is_flagged = fit.is_eligible & (np.abs(fit.z) > OUTLIER_Z_THRESHOLD - 0.5)
    if not is_flagged.any():
        return clusters
    current_score = _compute_penalized_log_likelihood(fit, clusters)
    region_clusters = list(_propose_region_clusters(fit, is_flagged, regions))
    while len(clusters) < _MAX_CLUSTERS:
        proposals = [*region_clusters, *_propose_side_clusters(fit, is_flagged, scaled_predictors)]
        # Half of the rows or more would be the bulk.
        max_size = fit.is_eligible.sum() / 2 - sum(len(cluster.rows) for cluster in clusters)
        proposals = [proposal for proposal in proposals if len(proposal.rows) < max_size]
        scores = [_compute_penalized_log_likelihood(fit, [*clusters, c]) for c in proposals]
        if not scores or max(scores) < current_score - _SELECTION_MARGIN:
            break
        current_score, best = max(scores), proposals[int(np.argmax(scores))]
        clusters.append(best)
        is_flagged = is_flagged & (
            best.membership * best.density < _EXPLAINED_DENSITY_RATIO * fit.background_pdf
        )
        region_clusters = [c for c in region_clusters if is_flagged[c.rows].mean() > 0.5]
    return clusters


def _compute_penalized_log_likelihood(
    fit: CandidateResiduals, clusters: Sequence[Cluster]
) -> float:
    """Refit the background outlier fraction, and subtract the penalties of ``clusters``."""
    memberships = combine_memberships(clusters, len(fit.y))
    unclustered = memberships.unclustered_probability
    inlier, background = unclustered * fit.inlier_pdf, unclustered * fit.background_pdf
    fraction = _INITIAL_FRACTION
    for _ in range(_FRACTION_ITERATIONS):
        density = (1 - fraction) * inlier + fraction * background + memberships.density + 1e-300
        background_count = fraction * (background / density) @ fit.is_eligible
        fraction = float(background_count + 0.5) / (unclustered @ fit.is_eligible + 2)
        fraction = min(fraction, _MAX_FRACTION)
    counts, separations, is_adjacent = np.reshape(
        [(len(c.rows), c.separation, c.is_adjacent) for c in clusters], (-1, 3)
    ).T
    prior_penalty = compute_cluster_penalty(counts, separations, is_adjacent, len(density))
    penalty = sum(cluster.overfit_penalty for cluster in clusters) + prior_penalty
    return float(np.log(density) @ fit.is_eligible) - penalty


def _propose_region_clusters(
    fit: CandidateResiduals, is_flagged: Array, regions: Sequence[Array]
) -> Iterator[Cluster]:
    for region in regions:
        region = region[fit.is_eligible[region]]
        if not is_flagged[region].any():
            continue
        # If most of a region is flagged, its rows with smaller residuals are members too.
        members = region if is_flagged[region].mean() > 0.5 else region[is_flagged[region]]
        for rows in (members, *_split_by_residual(fit, members)):
            yield build_region_cluster(fit, region, rows)


def _split_by_residual(fit: CandidateResiduals, rows: Array) -> list[Array]:
    """Split ``rows`` into two groups with well-separated residuals, or return no groups."""
    if len(rows) < _MIN_ROWS:
        return []
    (separation,), (is_upper,) = find_best_splits(
        fit.z[None, rows].clip(-_MAX_SPLIT_Z, _MAX_SPLIT_Z)
    )
    upper, lower = rows[is_upper], rows[~is_upper]
    gap = fit.z[upper].mean() - fit.z[lower].mean() if is_upper.any() else 0.0
    return [upper, lower] if min(separation, gap) > MIN_CLUSTER_SEPARATION else []


def build_region_cluster(fit: CandidateResiduals, region: Array, members: Array) -> Cluster:
    """Fit a cluster to the rows ``members``, with equal prior membership throughout ``region``."""
    membership = np.zeros(len(fit.y))
    membership[region] = (len(members) + _MEMBERSHIP_PSEUDOCOUNT) / (
        len(region) + 2 * _MEMBERSHIP_PSEUDOCOUNT
    )
    penalty = _SINGLETON_PENALTY / len(members)
    if len(members) < len(region):
        penalty += 0.5 * np.log(len(region))  # BIC term for the fitted membership
    return _fit_cluster(fit, members, membership, penalty, is_adjacent=False)


def _propose_side_clusters(
    fit: CandidateResiduals, is_flagged: Array, scaled_predictors: Array
) -> Iterator[Cluster]:
    """Yield the outliers on each side of the mean, if the predictors distinguish them."""
    n, k = scaled_predictors.shape
    if k == 0:
        return
    for side in (-1, 1):
        is_member = is_flagged & (side * fit.z > OUTLIER_Z_THRESHOLD)
        if not _MIN_ROWS <= is_member.sum() < n - 2 * k - _MIN_ROWS:
            continue
        reference = scaled_predictors[~is_member]
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(reference.T)))
        whitening = axes / np.sqrt(np.maximum(variances, 1e-6))
        whitened = (scaled_predictors - reference.mean(axis=0)) @ whitening
        membership = _estimate_membership(whitened, is_member)
        # Background outliers on the same side blur the region, so refit without them.
        is_core = is_member & (membership > 0.5 * np.median(membership[is_member]))
        if (core_count := is_core.sum()) < _MIN_ROWS:
            continue
        if core_count < is_member.sum():
            membership = _estimate_membership(whitened, is_core)
        if np.mean(np.log(membership[is_core] * n / core_count)) > _MIN_LOG_ENRICHMENT:
            members, membership = np.flatnonzero(is_core), membership * fit.is_eligible
            yield _fit_cluster(fit, members, membership, _DISCRIMINANT_PENALTY, is_adjacent=True)


def _estimate_membership(whitened: Array, is_member: Array) -> Array:
    """Estimate each row's membership probability by discriminant analysis with spherical t's.

    A member's distance is measured from the mean of the other members.
    """
    count, k = int(is_member.sum()), whitened.shape[1]
    squared_distances = np.sum(np.square(whitened - whitened[is_member].mean(axis=0)), axis=1)
    squared_distances[is_member] *= (count / (count - 1)) ** 2
    variance = (squared_distances[is_member].sum() + 1) / (k * count + 1)
    log_odds = (
        t_log_pdf(squared_distances / variance, _DISCRIMINANT_NU, k)
        - k / 2 * np.log(variance)
        - t_log_pdf(np.vecdot(whitened, whitened), _DISCRIMINANT_NU, k)
        + np.log(count / (len(whitened) - count))
    )
    return np.clip(expit(log_odds), 1e-12, MAX_MEMBERSHIP)


def _fit_cluster(
    fit: CandidateResiduals, members: Array, membership: Array, penalty: float, is_adjacent: bool
) -> Cluster:
    """Fit a Student-t about the mean plus an offset, or about a constant if that is tighter."""
    y, mean, inlier_sd = fit.y[members], fit.mean[members], float(median(fit.scale[members]))
    level, offset = float(median(y)), float(median(y - mean))
    residual_mad, response_mad = float(compute_mad(y - mean)), float(compute_mad(y))
    is_constant = response_mad < residual_mad - inlier_sd
    centre = np.full(len(fit.y), level) if is_constant else fit.mean + offset
    # The lower bound makes a cluster gain only by its separation, not by a smaller scale.
    scale = max(response_mad if is_constant else residual_mad, inlier_sd)
    density = np.exp(t_log_pdf(np.square((fit.y - centre) / scale), CLUSTER_NU)) / scale

    # Occam factor of the location, under equal Cauchy priors on the offset and on the level.
    offset_scale = _OFFSET_PRIOR_SCALE * inlier_sd
    level_scale = max(compute_robust_scale(fit.y), offset_scale)
    log_priors = (
        t_log_pdf((offset / offset_scale) ** 2, 1.0) - np.log(offset_scale),
        t_log_pdf(((level - median(fit.y)) / level_scale) ** 2, 1.0) - np.log(level_scale),
    )
    log_posterior_width = np.log(scale / np.sqrt(len(members))) + LOG_SQRT_TWO_PI
    penalty -= np.logaddexp(*log_priors) - np.log(2) + log_posterior_width
    residual_scale = max(residual_mad, inlier_sd)
    return Cluster(
        membership,
        centre,
        scale,
        density,
        max(float(penalty), 0.0),
        residual_scale,
        members,
        abs(offset) / residual_scale,
        is_adjacent,
    )
