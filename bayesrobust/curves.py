"""Built-in curves for `fit_curve`. Each estimates its initial values, so ``p0`` is optional."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesrobust.numerics.arrays import Array, Tensor

__all__ = [
    "exponential_decay",
    "gaussian_peak",
    "logistic4",
    "logistic5",
    "michaelis_menten",
    "power_law",
]

_LOG_OFFSET = 1e-300  # keeps logarithms and their derivatives finite at zero
_END_SEGMENT_DIVISOR = 6  # the level at each end of x is the median of n // 6 rows
_MIN_FILTER_WINDOW = 3  # rows in the median filter that locates a peak
_ROWS_PER_WINDOW_STEP = 100  # that window grows by two for each 100 rows
_FWHM_PER_SD = 2.355  # full width at half maximum of a Gaussian, 2 * sqrt(2 * log(2))


def _with_initializer(
    guess: Callable[[Array, Array], dict[str, Any]], *positive: str
) -> Callable[..., Any]:
    """Return a decorator that sets the ``guess`` and ``positive`` attributes of a curve.

    ``guess(x, y)`` returns ``p0`` from rows sorted by x. The parameters named in ``positive`` get
    log-normal priors.
    """

    def attach_attributes(function: Any) -> Any:
        function.guess, function.positive = guess, positive
        return function

    return attach_attributes


def _estimate_end_levels(y: Array) -> tuple[float, float]:
    """Return the median of ``y`` over its first rows and over its last rows."""
    row_count = max(1, len(y) // _END_SEGMENT_DIVISOR)
    return float(np.median(y[:row_count])), float(np.median(y[-row_count:]))


def _compute_median_magnitude(x: Array) -> float:
    return float(np.median(np.abs(x[x != 0]))) if x.any() else 1.0


def _guess_logistic(x: Array, y: Array) -> dict[str, Any]:
    first, last = _estimate_end_levels(y)
    asymptotes = {"bottom": min(first, last), "top": max(first, last)}
    return asymptotes | {
        "ec50": _compute_median_magnitude(x),
        "hill": 1.0 if last >= first else -1.0,
    }


def _compute_logistic_fraction(x: Array, ec50: Tensor, hill: Tensor) -> Tensor:
    """Compute ``1 / (1 + (ec50 / x)**hill)``, through tanh to avoid overflow."""
    return 0.5 + 0.5 * np.tanh(0.5 * hill * (np.log(x + _LOG_OFFSET) - np.log(ec50)))


@_with_initializer(_guess_logistic, "ec50")
def logistic4(x: Array, bottom: Tensor, top: Tensor, ec50: Tensor, hill: Tensor) -> Tensor:
    """Evaluate the four-parameter logistic curve, for a dose ``x >= 0``.

    ``bottom + (top - bottom) / (1 + (ec50 / x)**hill)``. An inhibitor has a negative ``hill``, and
    ``ec50`` is then its IC50.
    """
    return bottom + (top - bottom) * _compute_logistic_fraction(x, ec50, hill)


@_with_initializer(lambda x, y: _guess_logistic(x, y) | {"asymmetry": 1.0}, "ec50", "asymmetry")
def logistic5(
    x: Array, bottom: Tensor, top: Tensor, ec50: Tensor, hill: Tensor, asymmetry: Tensor
) -> Tensor:
    """Evaluate the five-parameter (asymmetric) logistic curve, for a dose ``x >= 0``.

    ``bottom + (top - bottom) / (1 + (c / x)**hill)**asymmetry``, where
    ``c = ec50 * (2**(1 / asymmetry) - 1)**(1 / hill)``, so that ``ec50`` is the half-maximal dose.
    """
    shift = np.expm1(np.log(2) / asymmetry) ** (1 / hill)
    fraction = _compute_logistic_fraction(x, ec50 * shift, hill) + _LOG_OFFSET
    return bottom + (top - bottom) * fraction**asymmetry


@_with_initializer(
    lambda x, y: {"vmax": _estimate_end_levels(y)[1], "km": _compute_median_magnitude(x)}, "km"
)
def michaelis_menten(x: Array, vmax: Tensor, km: Tensor) -> Tensor:
    """Evaluate ``vmax * x / (km + x)``."""
    return vmax * x / (km + x)


def _guess_exponential_decay(x: Array, y: Array) -> dict[str, Any]:
    first, last = _estimate_end_levels(y)
    return {"amplitude": first - last, "rate": 1 / _compute_median_magnitude(x), "baseline": last}


@_with_initializer(_guess_exponential_decay, "rate")
def exponential_decay(x: Array, amplitude: Tensor, rate: Tensor, baseline: Tensor) -> Tensor:
    """Evaluate ``baseline + amplitude * exp(-rate * x)``, which rises if ``amplitude < 0``."""
    return baseline + amplitude * np.exp(-rate * x)


def _guess_power_law(x: Array, y: Array) -> dict[str, Any]:
    exponent = 1.0 if np.diff(np.abs(_estimate_end_levels(y)))[0] >= 0 else -1.0
    return {"scale": np.median(y) / _compute_median_magnitude(x) ** exponent, "exponent": exponent}


@_with_initializer(_guess_power_law)
def power_law(x: Array, scale: Tensor, exponent: Tensor) -> Tensor:
    """Evaluate ``scale * x**exponent``."""
    return scale * (x + _LOG_OFFSET) ** exponent


def _guess_gaussian_peak(x: Array, y: Array) -> dict[str, Any]:
    from scipy.ndimage import median_filter

    baseline = float(np.mean(_estimate_end_levels(y)))
    window = _MIN_FILTER_WINDOW + 2 * (len(y) // _ROWS_PER_WINDOW_STEP)
    deviations = median_filter(y, window, mode="nearest") - baseline
    peak_index = np.abs(deviations).argmax()
    height = deviations[peak_index]
    width = np.ptp(x) * np.mean(np.abs(deviations) >= abs(height) / 2) / _FWHM_PER_SD
    return {"height": height, "centre": x[peak_index], "width": width or 1.0, "baseline": baseline}


@_with_initializer(_guess_gaussian_peak, "width")
def gaussian_peak(
    x: Array, height: Tensor, centre: Tensor, width: Tensor, baseline: Tensor
) -> Tensor:
    """Evaluate ``baseline + height * exp(-(x - centre)**2 / (2 * width**2))``."""
    return baseline + height * np.exp(-0.5 * ((x - centre) / width) ** 2)
