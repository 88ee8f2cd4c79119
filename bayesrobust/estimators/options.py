"""The options of an estimator, validated once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.messages import describe_choices, suggest_name
from bayesrobust.errors import (
    InputError,
    require_choice,
    require_count,
    require_positive,
    require_probability,
)
from bayesrobust.estimators.losses import FunctionLoss, Loss, TunedLoss
from bayesrobust.estimators.tuning import find_c_for_efficiency
from bayesrobust.numerics.arrays import Array


@dataclass(frozen=True)
class EstimatorOptions:
    """The validated options of `estimate`. None selects the method's default."""

    c: float | None = None
    scale: float | None = None
    start: Array | None = None
    tol: float = 1e-8
    max_iter: int = 5000
    efficiency: float | None = None
    breakdown: float | None = None
    nu: float | None = None
    inlier_share: float = 0.5
    loss: Loss | None = None
    seed: int = 0
    covariance: str | None = None

    def build_tuned_loss[T: TunedLoss](self, loss_class: type[T], default_c: float) -> T:
        """Build a ``loss_class`` from ``efficiency``, ``c`` or ``default_c``, in that order."""
        if self.efficiency is not None:
            return loss_class(find_c_for_efficiency(loss_class, self.efficiency))
        return loss_class(self.c or default_c)


def read_options(
    given: Mapping[str, Any], method: str, allowed: Sequence[str], terms: Sequence[str]
) -> EstimatorOptions:
    """Validate the ``given`` options, which must be among those ``allowed`` for ``method``."""
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        if name not in allowed:
            raise InputError(
                f"method={method!r} does not use {name!r}.{suggest_name(name, allowed)} "
                f"Its options are {describe_choices(allowed)}."
            )
    # Each of these sets the loss. The breakdown point of MM belongs to its first stage.
    exclusive_names = ["c", "efficiency", "loss"]
    if method == "s":
        exclusive_names.append("breakdown")
    if len(conflicts := [name for name in exclusive_names if name in given]) > 1:
        raise InputError(f"{' and '.join(conflicts)} each set the loss. Give only one of them.")

    for name, value in given.items():
        if name in ("c", "scale", "nu", "tol"):
            require_positive(name, value)
            given[name] = float(value)
        elif name in ("efficiency", "breakdown", "inlier_share"):
            require_probability(name, value)
        elif name in ("max_iter", "seed"):
            require_count(name, value, minimum=1 if name == "max_iter" else 0)
        elif name == "covariance":
            require_choice(name, value, ("HC3",))
        elif name == "start":
            given[name] = _read_start(value, terms)
        else:
            given[name] = read_loss(value)
    return EstimatorOptions(**given)


def _read_start(start: Any, terms: Sequence[str]) -> Array:
    if not isinstance(start, pd.Series):  # a Series exposes a term named "params" as an attribute
        start = getattr(start, "params", start)
    remedy = f"Give one finite number for each of {describe_choices(terms)}."
    if isinstance(start, Mapping | pd.Series):
        if set(start.keys()) != set(terms):
            raise InputError(f"start names {describe_choices(start.keys())}. {remedy}")
        start = [start[term] for term in terms]
    try:
        values = np.asarray(start, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"start={start!r} is not valid. {remedy}") from error
    if values.shape != (len(terms),) or not np.isfinite(values).all():
        raise InputError(f"start={start!r} is not valid. {remedy}")
    return values


def read_loss(loss: Any) -> Loss:
    """Validate ``loss``, and wrap a function rho(u) in a `FunctionLoss`."""
    if isinstance(loss, Loss):
        return loss
    if not callable(loss) or isinstance(loss, type):
        raise InputError(f"loss={loss!r} is not valid. Give a function rho(u), or a Loss instance.")
    return FunctionLoss(loss)
