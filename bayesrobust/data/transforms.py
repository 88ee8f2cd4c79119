"""Formula functions that differ from those of the same name in formulaic or NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from formulaic.materializers import FactorValues
from formulaic.utils.stateful_transforms import stateful_transform


def compute_logarithm(x: Any, base: Any = None) -> Any:
    """Compute R's ``log(x, base)``. The second argument of ``np.log`` is an output array."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


def center_spline_transform(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap formulaic's ``cr`` or ``cc``, whose columns sum to 1, so that they are centered.

    Column 0 is constant. As with a factor's reference level, formulaic drops it if another term
    spans the intercept. An explicit ``constraints=`` selects formulaic's own basis.
    """

    def evaluate_spline(x: Any, *arguments: Any, _state: Any = None, **keywords: Any) -> Any:
        if "constraints" in keywords:
            return transform(x, *arguments, **keywords, _state=_state)
        basis = transform(x, *arguments, **keywords, constraints="center", _state=_state)
        metadata = basis.__formulaic_metadata__.replace(spans_intercept=True, drop_field=0)
        return FactorValues({0: np.ones(len(x)), **basis}, metadata=metadata)

    return stateful_transform(evaluate_spline)
