"""The Student-t likelihood."""

from dataclasses import dataclass
from typing import Any

from bayesrobust.data.design import Design
from bayesrobust.errors import require_positive
from bayesrobust.model import noise
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods.base import Likelihood
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Tensor

# Without the lower bound, one extreme outlier would drive nu toward zero.
_NU_PRIOR = Prior("Gamma", alpha=2.0, beta=0.1, lower=1.0)
# nu starts at BASE + NUMERATOR / (outlier fraction of the initial fit + FRACTION_OFFSET).
_START_NU_BASE = 1.2
_START_NU_NUMERATOR = 0.2
_START_NU_FRACTION_OFFSET = 0.01
_TYPICAL_NU = 4.0  # for `get_typical_values`


@dataclass(frozen=True)
class StudentT(Likelihood):
    """The Student-t likelihood, for heavy-tailed errors (Lange, Little and Taylor 1989).

    A residual ``r`` has the density ``StudentT(r; nu, 0, s)``, where ``s`` is the noise scale.

    Parameters
    ----------
    nu : float, optional
        The degrees of freedom, which must be positive. By default they are estimated, under a
        ``Gamma(2, 0.1)`` prior truncated below at 1.

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60")
    >>> fit = br.fit("y ~ x", data, br.StudentT(nu=4), seed=1)
    """

    name = "student_t"
    has_outlier_component = False
    nu: float | None = None

    def __post_init__(self) -> None:
        if self.nu is not None:
            require_positive("nu", self.nu)

    def describe(self) -> str:
        nu_text = "estimated" if self.nu is None else f"{self.nu:g}"
        return f"Errors followed a Student-t distribution with {nu_text} degrees of freedom."

    def parameters(
        self, design: Design, initial_fit: InitialFit, priors: UserPriors
    ) -> list[Parameter]:
        if self.nu is not None:
            return []
        return [priors.scalar("nu", _NU_PRIOR)]

    def initial(self, design: Design, initial_fit: InitialFit) -> dict[str, Any]:
        fraction = initial_fit.off_line.mean()
        return {"nu": _START_NU_BASE + _START_NU_NUMERATOR / (fraction + _START_NU_FRACTION_OFFSET)}

    def components(self, values: Values, scale: Tensor) -> list[noise.Component]:
        nu = values["nu"] if self.nu is None else float(self.nu)
        return [noise.Component(noise.StudentT(nu), scale)]

    def get_typical_values(self) -> dict[str, float]:
        return {"nu": _TYPICAL_NU}
