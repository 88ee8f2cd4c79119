"""The Gaussian likelihood."""

from dataclasses import dataclass

from bayesrobust.model import noise
from bayesrobust.model.likelihoods.base import Likelihood
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Tensor


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """The Normal likelihood of least squares, which is not robust to outliers.

    A residual ``r`` has the density ``Normal(r; 0, s)``, where ``s`` is the noise standard
    deviation. It has no settings.

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60")
    >>> fit = br.fit("y ~ x", data, br.Gaussian(), seed=1)
    """

    name = "gaussian"
    is_robust = False
    has_outlier_component = False

    def describe(self) -> str:
        return "Errors were Normal, with no allowance for outliers."

    def components(self, values: Values, scale: Tensor) -> list[noise.Component]:
        return [noise.Component(noise.Normal(), scale)]
