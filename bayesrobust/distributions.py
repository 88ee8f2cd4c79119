"""An outlier component for any PyMC model. Importing this module imports PyMC."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import support_point
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.transforms import _default_transform as get_default_transform
from pymc.model.transform.conditioning import remove_value_transforms

from bayesrobust.errors import InputError, require_choice
from bayesrobust.model.noise import StudentT
from bayesrobust.model.noise.log_logistic import LogLogisticOutliers
from bayesrobust.model.priors import Prior
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.scale import compute_robust_scale

__all__ = ["OutlierMixture", "compute_outlier_probability"]

# The bound keeps the two components from exchanging roles.
_OUTLIER_SHARE_PRIOR = Prior("Beta", alpha=1.0, beta=9.0, upper=0.5)
_CAUCHY_SCALE = 4.0  # in robust sds of the response; a narrower density could pass for inliers


def OutlierMixture(
    name: str,
    inliers: Tensor,
    *,
    observed: Any = None,
    outliers: Tensor = None,
    outlier_share: Tensor = None,
    **options: Any,
) -> Tensor:
    """Add a mixture of inliers and outliers to the current PyMC model.

    Each value has the density ``(1 - outlier_share) * inliers + outlier_share * outliers``.

    Parameters
    ----------
    name : str
        The name of the variable.
    inliers : unnamed PyMC distribution
        A univariate distribution from ``.dist()``, continuous or discrete.
    observed : array or pm.Data, optional
        The responses. Without them, ``outliers`` is required.
    outliers : unnamed PyMC distribution, optional
        By default a broad distribution on the support of ``inliers``, with no free parameters:

        - the real line: a Cauchy about the inliers' centre, 4 robust sds of ``observed`` wide.
        - positive values or counts: a log-logistic; a third of outlying counts are zeros.
        - continuous values from 0, of which some are 0: that Cauchy, truncated at 0.
        - a bounded interval, or finitely many values: a uniform distribution.
    outlier_share : float or PyMC variable, optional
        By default a new variable "outlier_share", or "<name>_outlier_share" if that exists, with a
        Beta(1, 9) prior truncated at 0.5.
    **options
        Passed to ``pm.Mixture``, such as ``dims``.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> import pymc as pm
    >>> from bayesrobust.distributions import OutlierMixture
    >>> with pm.Model() as model:
    ...     mu, sigma = pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 5)
    ...     y = OutlierMixture("y", pm.Normal.dist(mu, sigma), observed=[1.1, 0.8, 1.0, 25.0])
    >>> [variable.name for variable in model.free_RVs]
    ['mu', 'sigma', 'outlier_share']
    """
    model = pm.modelcontext(None)
    for argument, distribution in (("inliers", inliers), ("outliers", outliers)):
        if distribution is not None:
            _require_univariate_distribution(argument, distribution, model)
    if outliers is None:
        outliers = _build_default_outliers(inliers, _read_observed_values(observed))
    if outlier_share is None:
        is_taken = model.name_for("outlier_share") in model.named_vars
        share_name = f"{name}_outlier_share" if is_taken else "outlier_share"
        outlier_share = _OUTLIER_SHARE_PRIOR.to_pymc(share_name)
    elif isinstance(outlier_share, float | int) and not 0 <= outlier_share < 1:
        raise InputError(f"outlier_share must be at least 0 and below 1; got {outlier_share!r}.")
    share = pt.as_tensor(outlier_share, dtype="float64")
    weights = pt.stack([1 - share, share], axis=-1)
    return pm.Mixture(name, weights, [inliers, outliers], observed=observed, **options)


def compute_outlier_probability(
    idata: xr.DataTree, model: pm.Model | None = None, var_name: str | None = None
) -> xr.DataArray:
    """Compute the posterior probability that each observation of an `OutlierMixture` is an outlier.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of ``pm.sample``.
    model : pymc.Model, optional
        The model that was sampled; by default, that of the enclosing ``with`` block.
    var_name : str, optional
        The name of the observed mixture; required if there are several.

    Returns
    -------
    xarray.DataArray
        With the dimensions and coordinates of the observed variable.

    Examples
    --------
    >>> with pm.Model() as model:  # doctest: +SKIP
    ...     mu, sigma = pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 5)
    ...     y = OutlierMixture("y", pm.Normal.dist(mu, sigma), observed=[1.1, 0.8, 1.0, 25.0])
    ...     probability = compute_outlier_probability(pm.sample())
    """
    model = remove_value_transforms(pm.modelcontext(model))
    mixtures = {rv.name: rv for rv in model.observed_RVs if isinstance(rv.owner.op, MixtureRV)}
    if not mixtures:
        raise InputError("The model has no observed OutlierMixture.")
    var_name = next(iter(mixtures)) if var_name is None and len(mixtures) == 1 else var_name
    require_choice("var_name", var_name, sorted(mixtures))
    mixture = mixtures[var_name]
    _, weights, inliers, *_ = mixture.owner.inputs
    y = model.rvs_to_values[mixture]
    log_inlier_probability = pt.log(weights[..., 0]) + pm.logp(inliers, y) - pm.logp(mixture, y)
    with model:
        name = f"{var_name}_is_outlier"
        dims = model.named_vars_to_dims.get(var_name)
        pm.Deterministic(name, pt.clip(-pt.expm1(log_inlier_probability), 0, 1), dims=dims)
        draws = pm.compute_deterministics(idata["posterior"], var_names=[name], progressbar=False)
    return draws[name].mean(["chain", "draw"]).rename("outlier_probability")


def _require_univariate_distribution(argument: str, distribution: Any, model: pm.Model) -> None:
    operation = getattr(getattr(distribution, "owner", None), "op", None)
    if getattr(operation, "ndim_supp", None) != 0 or distribution in model.basic_RVs:
        raise InputError(
            f"{argument} must be an unnamed univariate distribution, such as "
            f"pm.Normal.dist(mu, sigma); got {distribution!r}."
        )


def _read_observed_values(observed: Any) -> Array:
    if observed is None:
        raise InputError("Pass observed=, which scales the default outliers, or else outliers=.")
    is_variable = isinstance(observed, pt.TensorVariable)
    y = np.ravel(np.asarray(observed.eval() if is_variable else observed, float))
    if not np.isfinite(y).all():
        raise InputError("observed has missing or infinite values. Drop those rows.")
    return y


def _build_default_outliers(inliers: Tensor, y: Array) -> Tensor:
    """Build a broad distribution with the support of ``inliers``."""
    is_discrete = inliers.dtype.startswith("int")
    lower, upper = _find_discrete_support(inliers, y) if is_discrete else _find_support(inliers)
    if lower is not None and upper is not None:
        return (pm.DiscreteUniform if is_discrete else pm.Uniform).dist(lower, upper)
    # The continuous log-logistic has no finite density at zero.
    if isinstance(lower, int) and (is_discrete or y.min() > 0):
        return LogLogisticOutliers.from_responses(y, is_discrete).to_pymc(0.0, 1.0)
    if is_discrete:
        raise InputError("There is no default for negative whole numbers. Pass outliers=.")
    # About the inliers' centre, the tails give NUTS a gradient however far from the data it starts.
    scale = _CAUCHY_SCALE * (compute_robust_scale(y) or 1.0)
    cauchy = StudentT(1).to_pymc(support_point(inliers), scale)
    return cauchy if lower is None and upper is None else pm.Truncated.dist(cauchy, lower, upper)


def _find_support(distribution: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bounds of a continuous ``distribution``, or None where it has none."""
    transform = get_default_transform(distribution.owner.op, distribution)
    match getattr(transform, "name", None):
        case "log":
            return 0, None
        case "logodds":
            return 0, 1
        case "circular":
            return -np.pi, np.pi
        case "interval":
            return transform.args_fn(*distribution.owner.inputs)
    return None, None


def _find_discrete_support(distribution: Tensor, y: Array) -> tuple[Tensor, Tensor]:
    node = distribution.owner
    if isinstance(node.op, pm.Bernoulli):
        return 0, 1
    if isinstance(node.op, pm.Binomial | pm.BetaBinomial):
        return 0, node.op.dist_params(node)[0]
    if isinstance(node.op, pm.Categorical):
        return 0, node.op.dist_params(node)[0].shape[-1] - 1
    return (0 if y.min() >= 0 else None), None
