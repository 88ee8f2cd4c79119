"""The nuisance-parameter likelihood, with one mixture weight per row."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayesrobust.data.design import Design
from bayesrobust.errors import InputError, require_flag, require_positive
from bayesrobust.model import noise
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods.base import Likelihood
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.scale import median

_SUGGESTED_WIDTH_RATIO = 15  # sigma_b over the inlier sd, as suggested in the error message


@dataclass(frozen=True)
class Nuisance(Likelihood):
    """A mixture of two Normals in which every row has a separate mixture weight.

    The residual ``r`` of row ``i`` has the density
    ``g_i * Normal(r; 0, s) + (1 - g_i) * Normal(r; 0, sigma_b)``, where ``s`` is the inlier
    standard deviation and ``g_i ~ Uniform(0, 1)``. This is the model of VanderPlas, *Frequentism
    and Bayesianism II* (2014). ``g_i`` is not an outlier probability: its posterior mean is
    ``(2 - P(outlier)) / 3``.

    Parameters
    ----------
    sigma_b : float, default 50.0
        The standard deviation of an outlier, in the units of the response. It must exceed the
        inlier standard deviation.
    marginalize : bool, default True
        If true, integrate each ``g_i`` out for sampling, and then draw it from its exact
        conditional posterior. If false, sample every ``g_i`` explicitly, as VanderPlas does.

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line20")
    >>> fit = br.fit("y ~ x", data, br.Nuisance(sigma_b=50), yerr="e", scatter=False, seed=1)
    """

    name = "nuisance"
    sigma_b: float = 50.0
    marginalize: bool = True

    def __post_init__(self) -> None:
        require_positive("sigma_b", self.sigma_b)
        require_flag("marginalize", self.marginalize)

    def describe(self) -> str:
        return (
            "Each error followed a mixture of the inliers' Normal distribution and a Normal with "
            f"standard deviation {self.sigma_b:g}; the mixture weights, one per observation, had "
            f"uniform priors and were {'integrated out' if self.marginalize else 'sampled'}."
        )

    def resolve_settings(self, design: Design, initial_fit: InitialFit) -> Self:
        inlier_sd = initial_fit.scale if design.yerr is None else float(median(design.yerr))
        if self.sigma_b <= inlier_sd:
            raise InputError(
                f"sigma_b must exceed the inlier standard deviation, about {inlier_sd:.3g}; got "
                f"{self.sigma_b:g}. Give it in the units of {design.response}, for example "
                f"br.Nuisance(sigma_b={_SUGGESTED_WIDTH_RATIO * inlier_sd:.2g})."
            )
        return self

    def parameters(
        self, design: Design, initial_fit: InitialFit, priors: UserPriors
    ) -> list[Parameter]:
        if self.marginalize:
            return []
        return [Parameter("g", Prior("Uniform", lower=0.0, upper=1.0), "row", design.n, False)]

    def initial(self, design: Design, initial_fit: InitialFit) -> dict[str, Any]:
        # The conditional means of g for an outlier and for an inlier.
        return {"g": np.where(initial_fit.off_line, 1 / 3, 2 / 3)}

    def components(self, values: Values, scale: Tensor) -> list[noise.Component]:
        g = values.get("g", 0.5)  # marginalizing g gives equal weights
        return [
            noise.Component(noise.Normal(), scale, g),
            noise.Component(noise.Normal(), float(self.sigma_b), 1 - g),
        ]

    @property
    def has_row_draws(self) -> bool:
        return self.marginalize

    def draw_row_parameters(
        self, outlier_probability: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        # g is Beta(2, 1) for an inlier, and 1 - g is Beta(2, 1) for an outlier.
        g = np.sqrt(rng.random(outlier_probability.shape))
        return {"g": np.where(rng.random(g.shape) < outlier_probability, 1 - g, g)}
