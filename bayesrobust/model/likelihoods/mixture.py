"""The inlier/outlier mixture likelihood, with the outlier indicators marginalized."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayesrobust.data.design import Design
from bayesrobust.errors import InputError, require_choice, require_flag, require_positive
from bayesrobust.model.columns import Moments
from bayesrobust.model.contamination import Contamination, parametric
from bayesrobust.model.initial_fit import InitialFit, compute_inlier_pseudocount
from bayesrobust.model.likelihoods.base import Likelihood
from bayesrobust.model.noise import Component, Family, Normal, SinhArcsinh
from bayesrobust.model.parameters import Parameter, ScaledParameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Tensor
from bayesrobust.numerics.scale import compute_robust_scale, median

_INLIER_FAMILIES = {"flexible": SinhArcsinh(), "normal": Normal()}
_WIDE_PARAMETERS = {"outlier_scale", "outlier_shift", "gross_share"}
_OUTLIER_DESCRIPTIONS = {
    "learned": "a distribution that was estimated from the outlying observations before sampling",
    "wide": "a wide, heavy-tailed distribution with an estimated offset from the regression mean",
    "normal": "a wider Normal distribution about the regression mean",
    "uniform": "a uniform distribution",
    "background": "a background Normal distribution with its own mean and variance",
}

# Widths, scales and z-scores below are in inlier standard deviations.
_MIN_WIDTH = 4.0  # of the outlier density; a narrower one could be confused with the inliers
_HIGH_FRACTION_WIDTH = 25.0  # times outlier_share**3, is added to _MIN_WIDTH
_CAUCHY_TAIL_WEIGHT = 0.03  # the weight of the Cauchy within the "wide" density
_OUTLIER_SCALE_PRIOR_MEDIAN = 4
_BACKGROUND_MEAN_PRIOR_SD = 3  # in robust standard deviations of the response

# "wide" gets a gross-error component if the initial fit has both gross and moderate outliers.
_GROSS_Z_THRESHOLD = 1000.0
_MIN_GROSS_COUNT = 3
_MIN_MODERATE_Z = 5
_MAX_MODERATE_Z = 100.0
_MIN_MODERATE_COUNT = 2

# The default bounds of "uniform" have a margin, so that the extreme rows are strictly inside.
_MARGIN_PER_RANGE = 1e-4
_MARGIN_PER_SCALE = 1e-3
_TYPICAL_BOUNDS = (-20.0, 20.0)  # for `compute_loss`, which has no data

# Starting values.
_START_SHARE_MULTIPLIER = 1.2  # times the outlier fraction of the initial fit
_MAX_START_SHARE = 0.8
_DEFAULT_START_SCALE = 5  # outlier_scale, if there are too few outliers to estimate it
_MIN_START_SCALE = 2
_START_WIDTH_OFFSET = 5  # for "wide", subtracted from the outliers' median absolute residual
_MIN_START_OUTLIER_COUNT = 3  # for "wide", the outliers needed to estimate scale and shift


def build_outlier_share_parameter(
    design: Design, initial_fit: InitialFit, priors: UserPriors, max_share: float = 1.0
) -> Parameter:
    """Build "outlier_share", whose default prior is Beta(1, b) truncated at ``max_share``."""
    pseudocount = compute_inlier_pseudocount(design.n, len(initial_fit.coefficients))
    default = Prior("Beta", alpha=1.0, beta=pseudocount, upper=max_share)
    return priors.scalar("outlier_share", default)


@dataclass(frozen=True)
class Mixture(Likelihood):
    """A mixture of inliers and outliers. This is the default likelihood.

    A row has the density
    ``(1 - outlier_share) * inlier density + outlier_share * outlier density``, where
    ``outlier_share`` is estimated.

    Parameters
    ----------
    outlier : {"learned", "wide", "normal", "uniform", "background"}, optional
        The outlier density. The default is "learned" with flexible inliers, and otherwise "wide".

        - "learned": estimated before sampling and then held fixed, so that outliers have no
          influence on the fit. The other choices are parametric.
        - "wide": flat-topped, with Cauchy tails and an estimated offset from the regression mean.
          It is at least 4 inlier standard deviations wide.
        - "normal": a Normal about the regression mean, with the same minimum width.
        - "uniform": uniform over ``bounds``.
        - "background": a Normal for the response with estimated mean and standard deviation,
          independent of the predictors (Hogg, Bovy and Lang 2010).
    leverage : bool, default True
        Whether to model clusters of outliers in predictor space, so that a high-leverage cluster
        does not bias the fit.
    bounds : (float, float), optional
        The support of the "uniform" density. The default is the range of the response.
    gross_scale : float, optional
        The scale of an additional Cauchy component of "wide", for placeholder values such as
        -999999. By default it is added only if three or more such values would otherwise make the
        outlier density too wide for the other outliers.
    inliers : {"flexible", "normal"} or Family, default "flexible"
        The inlier distribution. "flexible" is a sinh-arcsinh distribution with estimated skew,
        tail weight and scale trend. "normal" gives the classical mixture model.

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60")
    >>> fit = br.fit("y ~ x", data, br.Mixture(inliers="normal", outlier="uniform"), seed=1)
    """

    name = "mixture"
    outlier: str | None = None
    leverage: bool = True
    bounds: tuple[float, float] | None = None
    gross_scale: float | None = None
    inliers: str | Family = "flexible"

    def __post_init__(self) -> None:
        if not isinstance(self.inliers, Family):
            require_choice("inliers", self.inliers, tuple(_INLIER_FAMILIES))
        if self.outlier is not None:
            require_choice("outlier", self.outlier, tuple(_OUTLIER_DESCRIPTIONS))
        require_flag("leverage", self.leverage)
        if self.gross_scale is not None:
            require_positive("gross_scale", self.gross_scale)
            if self.outlier not in (None, "wide"):
                raise InputError(
                    f'gross_scale applies only with outlier="wide"; got outlier={self.outlier!r}.'
                )
        if self.bounds is None:
            return
        if self.outlier != "uniform":
            raise InputError(
                f'bounds applies only with outlier="uniform"; got outlier={self.outlier!r}.'
            )
        if np.shape(self.bounds) != (2,) or not 0 < self.bounds[1] - self.bounds[0] < np.inf:
            raise InputError(
                f"bounds must be finite (lower, upper) with lower < upper; got {self.bounds!r}."
            )
        vars(self)["bounds"] = tuple(np.asarray(self.bounds).tolist())

    @property
    def guards_leverage(self) -> bool:
        return self.leverage

    @property
    def is_flexible(self) -> bool:
        return self.inliers == "flexible"

    @property
    def learns_outliers(self) -> bool:
        return self.outlier == "learned"

    @property
    def inlier_family(self) -> Family:
        return self.inliers if isinstance(self.inliers, Family) else _INLIER_FAMILIES[self.inliers]

    def describe(self) -> str:
        bounds_text = f" from {self.bounds[0]:.4g} to {self.bounds[1]:.4g}" if self.bounds else ""
        inlier_text = f"a {type(self.inlier_family).__name__} error"
        if self.is_flexible:
            inlier_text = "a sinh-arcsinh error of mean zero, whose skew and tails were estimated,"
        return (
            f"Each observation was modelled as either an inlier with {inlier_text} or an outlier "
            f"from {_OUTLIER_DESCRIPTIONS[self.outlier or 'learned']}{bounds_text}; the outlier "
            "fraction was estimated, and the outlier indicators were marginalized."
        )

    def fill_defaults(self, design: Design, scatter: bool, priors: Collection[str]) -> Self:
        # A prior on a parameter of the "wide" density selects that density.
        is_wide = not self.is_flexible or self.gross_scale or _WIDE_PARAMETERS & set(priors)
        outlier = self.outlier or ("wide" if is_wide else "learned")
        # Error bars determine the inlier distribution if they are asymmetric or the only noise.
        has_known_shape = not scatter or design.yerr_asymmetry is not None
        inliers = "normal" if self.is_flexible and has_known_shape else self.inliers
        return replace(self, outlier=outlier, inliers=inliers)

    def resolve_settings(self, design: Design, initial_fit: InitialFit) -> Self:
        if self.outlier == "wide" and self.gross_scale is None:
            abs_z = np.abs(initial_fit.z_scores)
            is_gross = abs_z > _GROSS_Z_THRESHOLD
            is_moderate = (abs_z > _MIN_MODERATE_Z) & (abs_z < _MAX_MODERATE_Z)
            if is_gross.sum() >= _MIN_GROSS_COUNT and is_moderate.sum() >= _MIN_MODERATE_COUNT:
                return replace(
                    self, gross_scale=float(median(np.abs(initial_fit.residuals[is_gross])))
                )
        if self.outlier != "uniform" or self.bounds is not None:
            return self
        low, high = float(design.y.min()), float(design.y.max())
        margin = _MARGIN_PER_RANGE * (high - low) + _MARGIN_PER_SCALE * initial_fit.scale
        return replace(self, bounds=(low - margin, high + margin))

    def build_contamination(
        self, design: Design, initial_fit: InitialFit, priors: UserPriors
    ) -> list[Contamination]:
        if self.learns_outliers:
            return []  # the search for candidate models supplies them
        parameters = [build_outlier_share_parameter(design, initial_fit, priors)]
        if self.outlier == "background":
            y = design.y
            typical_scale = max(compute_robust_scale(y), initial_fit.scale)
            mean_prior = Prior(
                "Normal", mu=float(median(y)), sigma=_BACKGROUND_MEAN_PRIOR_SD * typical_scale
            )
            parameters.append(
                ScaledParameter(
                    "outlier_mean",
                    priors.resolve_prior("outlier_mean", mean_prior),
                    unit=typical_scale,
                    origin=float(median(y)),
                )
            )
        else:
            typical_scale = _OUTLIER_SCALE_PRIOR_MEDIAN * initial_fit.scale
        if self.outlier != "uniform":
            scale_prior = Prior("LogNormal", mu=float(np.log(typical_scale)), sigma=1.0)
            parameters.append(priors.scalar("outlier_scale", scale_prior))
        if self.outlier == "wide":
            parameters.append(priors.scalar("outlier_shift", Prior("Normal", mu=0.0, sigma=1.0)))
        if self.gross_scale is not None:
            parameters.append(priors.scalar("gross_share", Prior("Beta", alpha=1.0, beta=1.0)))
        return [self._build_parametric_outliers(tuple(parameters))]

    def _build_parametric_outliers(
        self, parameters: tuple[Parameter, ...]
    ) -> parametric.ParametricOutliers:
        if self.outlier == "uniform":
            return parametric.UniformOutliers(parameters, *(self.bounds or _TYPICAL_BOUNDS))
        if self.outlier == "background":
            return parametric.BackgroundOutliers(parameters)
        if self.outlier == "normal":
            return parametric.NormalOutliers(parameters, _MIN_WIDTH, _HIGH_FRACTION_WIDTH)
        return parametric.WideOutliers(
            parameters, _MIN_WIDTH, _HIGH_FRACTION_WIDTH, _CAUCHY_TAIL_WEIGHT, self.gross_scale
        )

    def initial(self, design: Design, initial_fit: InitialFit) -> dict[str, Any]:
        is_outlier = initial_fit.off_line
        is_gross = (
            is_outlier
            & (np.abs(initial_fit.z_scores) > _GROSS_Z_THRESHOLD)
            & (self.gross_scale is not None)
        )
        start = {
            "outlier_share": np.clip(
                _START_SHARE_MULTIPLIER * is_outlier.mean(), 0.5 / len(is_outlier), _MAX_START_SHARE
            ),
            "gross_share": (is_gross.sum() + 1) / (is_outlier.sum() + 2),
            "outlier_mean": median(design.y[is_outlier] if is_outlier.any() else design.y),
            "outlier_scale": _DEFAULT_START_SCALE * initial_fit.scale,
            "outlier_shift": 0.0,
        }
        residuals = initial_fit.residuals[is_outlier & ~is_gross]
        if self.outlier == "background":
            residuals = design.y[is_outlier] - start["outlier_mean"]
        min_scale = _MIN_START_SCALE * initial_fit.scale
        if self.outlier == "wide" and len(residuals) >= _MIN_START_OUTLIER_COUNT:
            start["outlier_scale"] = max(
                median(np.abs(residuals)) - _START_WIDTH_OFFSET * initial_fit.scale, min_scale
            )
            start["outlier_shift"] = np.mean(np.sign(residuals))
        elif self.outlier != "wide" and len(residuals):
            # A Normal has light tails, so use the root mean square to cover the largest residuals.
            start["outlier_scale"] = max(np.sqrt(np.mean(residuals**2)), min_scale)
        return start | self.inlier_family.get_field_values()

    def components(self, values: Values, scale: Tensor) -> list[Component]:
        return [Component(self.get_inlier_family(values), scale)]

    def _build_typical_components(self) -> list[Component]:
        values = self.get_typical_values()
        return self._build_parametric_outliers(()).add_components(
            self.components(values, 1.0), values, {}, Moments(0.0, 1.0)
        )

    def get_typical_values(self) -> dict[str, float]:
        return {
            "outlier_share": 0.1,
            "gross_share": 0.5,
            "outlier_scale": 8.0,
            "outlier_shift": 0.0,
            "outlier_mean": 0.0,
        }
