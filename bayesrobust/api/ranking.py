"""Model comparison by leave-one-out cross-validation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.api.posterior_fit import Fit
from bayesrobust.data import Design
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.threads import limit_blas_threads

_STACKING_TOLERANCES = {"ftol": 1e-15, "gtol": 1e-9}  # stopping rules of L-BFGS-B
_WEIGHT_DECIMALS = 10  # rounds stacking weights at the lower bound to zero


def compare(fits: Mapping[Any, Fit], **options: Any) -> pd.DataFrame:
    """Rank fits of the same rows by leave-one-out cross-validation, best first.

    Parameters
    ----------
    fits : dict of Fit
        Two or more fits by name, with the same rows, response and censoring.
    **options
        Keyword arguments of `Fit.loo`.

    Returns
    -------
    DataFrame
        One row per fit. ``attrs["notes"]`` holds each fit's notes. The columns are:

        - ``rank``: 0 for the best fit.
        - ``elpd``, ``se``, ``p``: as in `Fit.loo`.
        - ``elpd_diff``, ``dse``: the difference from the best elpd, and its standard error.
        - ``weight``: the stacking weight.
        - ``refitted``, ``unreliable``: the numbers of rows that needed a refit and got one, and
          that did not.
        - ``converged``: whether the sampler converged.

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60")
    >>> fits = {name: br.fit("y ~ x", data, name, seed=1) for name in ("gaussian", "mixture")}
    >>> br.compare(fits).index.tolist()
    ['mixture', 'gaussian']
    """
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise InputError('fits must be a dict of two or more fits, as in {"t": a, "mixture": b}.')
    first_name = next(iter(fits))
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise InputError(f"fits[{name!r}] must be a Bayesian fit, not a {type(fit).__name__}.")
        _require_same_data(
            fits[first_name].design, fit.design, f"The fits {first_name!r} and {name!r}"
        )

    results = [fit.loo(**options) for fit in fits.values()]
    pointwise_elpd = np.array([result.elpd_i.dropna() for result in results])
    best_index = int(np.argmax([result.elpd for result in results]))
    best = results[best_index]
    subsampling_se = [np.hypot(result.subsampling_se, best.subsampling_se) for result in results]
    subsampling_se[best_index] = 0.0
    differences = pointwise_elpd - pointwise_elpd[best_index]
    difference_se = np.sqrt(np.var(differences, axis=1, ddof=1) * differences.shape[1])
    columns = {
        **{field: [getattr(result, field) for result in results] for field in ("elpd", "se", "p")},
        "elpd_diff": [result.elpd - best.elpd for result in results],
        "dse": np.hypot(difference_se, subsampling_se),
        "weight": _compute_stacking_weights(pointwise_elpd),
        "refitted": [len(result.refitted) for result in results],
        "unreliable": [len(result.unreliable) for result in results],
        "converged": [fit.trace.has_converged for fit in fits.values()],
    }
    table = pd.DataFrame(columns, list(fits)).sort_values("elpd", ascending=False, kind="stable")
    table.insert(0, "rank", range(len(table)))
    table.attrs["notes"] = {name: result.notes for name, result in zip(fits, results, strict=True)}
    return table


def _require_same_data(first: Design, second: Design, subject: str) -> None:
    if not first.labels.equals(second.labels):
        raise InputError(
            f"{subject} use different rows ({first.n:,} and {second.n:,}), or another order. Fit "
            "both to one table, after dropping the rows that are incomplete for either."
        )
    if not np.allclose(first.y, second.y, rtol=1e-12, atol=0):
        raise InputError(
            f"{subject} have different responses ({first.response} and {second.response} differ "
            "in value), so their densities cannot be compared. Fit both to the same response."
        )
    censoring = [0 if design.censored is None else design.censored for design in (first, second)]
    if np.any(censoring[0] != censoring[1]):
        raise InputError(
            f"{subject} differ in which rows are censored. Give both the same censored=."
        )


def _compute_stacking_weights(pointwise_elpd: Array) -> Array:
    """Compute stacking weights (Yao, Vehtari, Simpson and Gelman 2018).

    The weights w maximize ``sum_i log(sum_k w[k] * exp(pointwise_elpd[k, i]))`` on the simplex.
    ``pointwise_elpd`` has shape (fits, rows).
    """
    from scipy.optimize import minimize

    densities, fit_count = np.exp(pointwise_elpd - pointwise_elpd.max(axis=0)), len(pointwise_elpd)

    # Adding sum(w) to the loss makes the optimum sum to one, so no equality constraint is needed.
    def compute_loss_and_gradient(weights: Array) -> tuple[float, Array]:
        mixture_density = weights @ densities
        loss = weights.sum() - np.log(mixture_density).mean()
        gradient = 1 - densities @ (1 / mixture_density) / len(mixture_density)
        return loss, gradient

    start, bounds = np.full(fit_count, 1 / fit_count), [(1e-12, None)] * fit_count
    with limit_blas_threads():
        weights = minimize(
            compute_loss_and_gradient, start, jac=True, bounds=bounds, options=_STACKING_TOLERANCES
        ).x
    return np.round(weights / weights.sum(), _WEIGHT_DECIMALS)
