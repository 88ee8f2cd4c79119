"""The loss, influence and weight functions of each method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesrobust.errors import InputError
from bayesrobust.estimators import PointFit, losses
from bayesrobust.estimators.em import INITIAL_NU
from bayesrobust.estimators.high_breakdown import RANSAC_C
from bayesrobust.estimators.m_estimators import BIWEIGHT_C, CAUCHY_C, HUBER_C
from bayesrobust.estimators.options import read_loss
from bayesrobust.estimators.tuning import find_c_for_breakdown
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.plots.style import add_legend_beside, create_axes, format_axes
from bayesrobust.studies.methods import DEFAULT_METHODS, label_methods
from bayesrobust.studies.study import Study, iter_method_styles, read_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = {
    "loss": r"Loss $\rho(u)$",
    "influence": r"Influence $\psi(u)$",
    "weight": "Weight $w(u)$",
}
# The outlier-to-inlier density ratio at u = 0 for the "mixture" curve: 10% outliers, uniform over
# 50 standard deviations.
_MIXTURE_OUTLIER_ODDS = (0.1 / 50) / (0.9 / np.sqrt(2 * np.pi))
_DEFAULT_GRID = (-6, 6, 241)  # start, stop and point count of u
_CURVATURE_STEP = 1e-3  # the finite-difference step that normalizes rho to u**2 / 2 near zero


class LossCurves(Study):
    """The result of `loss_curves`.

    ``table`` has the columns ``method``, ``u``, ``loss``, ``influence`` and ``weight``.
    """

    def plot(self, ax: Sequence[Axes] | None = None) -> list[Axes]:
        """Plot the loss, influence and weight functions in three panels.

        Parameters
        ----------
        ax : sequence of 3 Axes, optional
            By default, a new figure is created.

        Returns
        -------
        list of Axes
        """
        axes = np.ravel(
            np.asarray(create_axes(len(_PANELS), (10, 3)) if ax is None else ax)
        ).tolist()
        if len(axes) != len(_PANELS):
            raise InputError(f"ax must hold 3 axes, as from plt.subplots(1, 3); got {len(axes)}.")
        for panel, (column, title) in zip(axes, _PANELS.items(), strict=True):
            for group, style in iter_method_styles(self.table):
                panel.plot(group["u"], group[column], **style | {"marker": None})
            format_axes(panel, "Standardized residual $u$", title)
        add_legend_beside(axes[-1])
        return axes


def loss_curves(methods: Any = DEFAULT_METHODS, *, u: Any = None) -> LossCurves:
    """Tabulate the loss rho(u), influence psi(u) and weight w(u) = psi(u) / u of each method.

    The functions are normalized to match least squares near zero: rho(u) ~ u**2 / 2 and w(0) = 1.

    Parameters
    ----------
    methods : method, list or dict
        Names and likelihoods, as in `bayesrobust.studies`, are evaluated at default or typical
        tuning constants, and results of `estimate` at their fitted ones. `Loss` objects are also
        accepted. A function is interpreted as a loss rho(u).
    u : sequence of float, optional
        Standardized residuals (residual / scale). The default is a grid from -6 to 6.

    Returns
    -------
    LossCurves

    Examples
    --------
    >>> import bayesrobust as br
    >>> axes = br.studies.loss_curves(["huber", "tukey", "bayes"]).plot()
    """
    grid = np.linspace(*_DEFAULT_GRID) if u is None else read_grid(u, "u")
    tables = []
    for label, method in label_methods(methods).items():
        loss = _resolve_loss(method)
        weight = loss.weight(grid) / loss.weight(np.zeros(1))
        rho_at_zero, rho_at_step = loss.rho(np.array([0, _CURVATURE_STEP]))
        rho = (
            (loss.rho(grid) - rho_at_zero) * (_CURVATURE_STEP**2 / 2) / (rho_at_step - rho_at_zero)
        )
        columns = {"u": grid, "loss": rho, "influence": grid * weight, "weight": weight}
        tables.append(pd.DataFrame({"method": label} | columns))
    return LossCurves(pd.concat(tables, ignore_index=True))


def _resolve_loss(method: Any) -> losses.Loss:
    if isinstance(method, Likelihood | PointFit):
        return read_loss(method.loss if isinstance(method, PointFit) else method.compute_loss)
    if not isinstance(method, str):
        return read_loss(method)
    if method == "m":
        raise InputError("method 'm' has no default loss. Pass the function rho(u) instead.")
    return {
        "ols": losses.SquaredLoss(),
        "huber": losses.Huber(HUBER_C),
        "cauchy": losses.Cauchy(CAUCHY_C),
        "tukey": losses.Biweight(BIWEIGHT_C),
        "s": losses.Biweight(find_c_for_breakdown(0.5)),
        "mm": losses.Biweight(BIWEIGHT_C),
        "ransac": losses.TruncatedLoss(RANSAC_C),
        "student_t": losses.StudentTLoss(INITIAL_NU),
        "mixture": losses.NormalUniformLoss(_MIXTURE_OUTLIER_ODDS),
    }[method]
