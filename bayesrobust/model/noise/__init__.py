"""Response distributions, one per module, and the mixture components built from them."""

from bayesrobust.model.noise.bernoulli import Bernoulli
from bayesrobust.model.noise.beta import Beta
from bayesrobust.model.noise.binomial import Binomial
from bayesrobust.model.noise.component import Component
from bayesrobust.model.noise.cumulative import Cumulative
from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.gamma import Gamma
from bayesrobust.model.noise.hurdle import (
    HurdleGamma,
    HurdleLogNormal,
    HurdleNegativeBinomial,
    HurdlePoisson,
)
from bayesrobust.model.noise.location_scale import LocationScale
from bayesrobust.model.noise.lognormal import LogNormal
from bayesrobust.model.noise.negative_binomial import NegativeBinomial
from bayesrobust.model.noise.normal import Normal
from bayesrobust.model.noise.piecewise_linear import PiecewiseLinearDensity
from bayesrobust.model.noise.poisson import Poisson
from bayesrobust.model.noise.sinh_arcsinh import SinhArcsinh
from bayesrobust.model.noise.student_t import StudentT
from bayesrobust.model.noise.uniform import Uniform
from bayesrobust.model.noise.weibull import Weibull
from bayesrobust.model.noise.zero_inflated import ZeroInflatedNegativeBinomial, ZeroInflatedPoisson

# The families that ``family=`` selects by name, apart from "gaussian".
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        Bernoulli(),
        Binomial(),
        Poisson(),
        NegativeBinomial(),
        Gamma(),
        LogNormal(),
        Weibull(),
        Beta(),
        Cumulative(),
        ZeroInflatedPoisson(),
        ZeroInflatedNegativeBinomial(),
        HurdlePoisson(),
        HurdleNegativeBinomial(),
        HurdleGamma(),
        HurdleLogNormal(),
    )
}

__all__ = [
    "FAMILIES",
    "Component",
    "Family",
    "LocationScale",
    "Normal",
    "PiecewiseLinearDensity",
    "SinhArcsinh",
    "StudentT",
    "Uniform",
]
