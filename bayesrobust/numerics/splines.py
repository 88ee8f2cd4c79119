"""Natural and periodic cubic splines, in bases whose roughness penalty is a sum of squares."""

import numpy as np

from bayesrobust.numerics.arrays import Array, thin_evenly

_MAX_SAMPLE_ROWS = 5000  # the maximum number of values of x on which the basis is orthogonalised


def build_spline_basis(x: Array, max_knot_count: int) -> tuple[Array, Array]:
    """Return at most ``max_knot_count`` knots, and each basis function's values at them.

    The functions are natural splines that are orthogonal on ``x`` to a straight line.
    """
    distinct = np.unique(x)
    knots = np.quantile(distinct, np.linspace(0, 1, min(max_knot_count, len(distinct))))
    gaps = np.diff(knots) / np.ptp(knots)
    # Green and Silverman's (1994) Q and R: the penalty on values v at the knots is v' Q R^-1 Q' v.
    Q = np.diff(np.diff(np.eye(len(knots)), axis=0) / gaps[:, None], axis=0).T
    R = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, -1)
    values = np.linalg.pinv(Q.T) @ np.linalg.cholesky(R + np.tril(R, -1).T)
    line = np.column_stack([np.ones(len(knots)), (knots - knots[0]) / np.ptp(knots)])
    cardinal = evaluate_splines(knots, np.eye(len(knots)), _sample_covariate(x, knots))
    return knots, _orthogonalize_basis(values, line, cardinal)


def build_cyclic_basis(x: Array, max_knot_count: int, period: float) -> tuple[Array, Array]:
    """Return evenly spaced knots over one period, and each basis function's values at them.

    The functions are periodic splines that are orthogonal on ``x`` to a constant. The last knot is
    one ``period`` after the first, and repeats its values.
    """
    count = min(max_knot_count, len(np.unique(x % period)))
    knots = x.min() + period * np.arange(count + 1) / count
    # With unit gaps, Q and R of `build_spline_basis` become symmetric circulant matrices.
    identity = np.eye(count)
    neighbors = np.roll(identity, 1, axis=0) + np.roll(identity, -1, axis=0)
    Q, R = neighbors - 2 * identity, (neighbors + 4 * identity) / 6
    penalties, axes = np.linalg.eigh(Q @ np.linalg.solve(R, Q))
    values = axes[:, 1:] / np.sqrt(penalties[1:])  # the first eigenvector is the constant
    closed = np.arange(count + 1) % count
    cardinal = evaluate_splines(
        knots, identity[closed], _sample_covariate(x, knots[:-1]), is_cyclic=True
    )
    return knots, _orthogonalize_basis(values, np.ones((count, 1)), cardinal)[closed]


def estimate_period(x: Array) -> float:
    """Estimate the period as the range plus the median gap, so that months 1 to 12 give 12."""
    distinct = np.unique(x)
    return float(np.ptp(distinct) + np.median(np.diff(distinct)))


def _sample_covariate(x: Array, knots: Array) -> Array:
    return np.append(thin_evenly(np.sort(x), _MAX_SAMPLE_ROWS), knots)


def _orthogonalize_basis(values: Array, null_space: Array, cardinal: Array) -> Array:
    """Make splines orthogonal to ``null_space`` and to one another (Demmler and Reinsch 1975).

    Splines are columns of values at the knots, which ``cardinal`` maps to values at the data. With
    standard Normal coefficients, the sum of the returned splines has a mean square of one.
    """
    values = values - null_space @ np.linalg.lstsq(cardinal @ null_space, cardinal @ values)[0]
    _, singular_values, axes = np.linalg.svd(cardinal @ values, full_matrices=False)
    return values @ axes.T * (np.sqrt(len(cardinal)) / np.linalg.norm(singular_values))


def evaluate_splines(
    knots: Array, values: Array, x: Array, is_cyclic: bool = False, is_clamped: bool = False
) -> Array:
    """Evaluate the splines at ``x``; the shape is (len(x), functions). NaN in ``x`` gives zeros.

    Beyond their knots, natural splines are linear, or constant if ``is_clamped``.
    """
    from scipy.interpolate import CubicSpline

    if is_cyclic:
        basis = CubicSpline(knots, values, bc_type="periodic")(x)
    else:
        spline, clipped = CubicSpline(knots, values, bc_type="natural"), x.clip(*knots[[0, -1]])
        basis = spline(clipped)
        if not is_clamped:
            basis += (x - clipped)[:, None] * spline(clipped, 1)
    return np.where(np.isnan(x)[:, None], 0.0, basis)
