"""Simulation and sensitivity studies that compare frequentist and Bayesian estimators.

Each study returns an object with a long-format ``table`` and a ``plot`` method. The ``methods``
argument is one method, a list of methods, or a dict from labels to methods. A method is one of:

- a method name of `estimate`, such as ``"mm"``;
- ``"bayes"`` for the default likelihood, or ``"bayes:student_t"`` for a named one;
- a likelihood, such as ``StudentT(nu=4)``;
- a function of ``(formula, data)`` whose result has a ``params`` attribute.
"""

from bayesrobust.studies.curves import LossCurves, loss_curves
from bayesrobust.studies.sensitivity_curve import Sensitivity, sensitivity
from bayesrobust.studies.simulations import (
    Contamination,
    Efficiency,
    Scenario,
    contamination,
    efficiency,
)

__all__ = [
    "Contamination",
    "Efficiency",
    "LossCurves",
    "Scenario",
    "Sensitivity",
    "contamination",
    "efficiency",
    "loss_curves",
    "sensitivity",
]
