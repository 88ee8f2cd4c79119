"""Convergence diagnostics of a fit, with the messages of the model checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bayesrobust.inference.samplers.draws import MAX_R_HAT, MIN_ESS
from bayesrobust.inference.trace import Trace
from bayesrobust.render.text import render_diagnostics_text


@dataclass(frozen=True)
class Diagnostics:
    """Convergence statistics and the messages of the model checks.

    Attributes
    ----------
    headline : str
        A short statement of convergence, and of whether there are cautions.
    converged : bool
        Whether every parameter has R-hat <= 1.01 and bulk and tail ESS >= 400.
    cautions : tuple of str
        Failed model checks. They can invalidate the results even if the sampler converged.
    notes : tuple of str
        Information on how the input was read and how the model adapted to it.
    sampler : {"auto", "pymc", "emcee"}
    algorithm : {"independence", "sequential", "hamiltonian", "nuts", "ensemble"}
    min_ess, min_tail_ess, max_r_hat : float
        The worst bulk ESS, tail ESS and R-hat over all parameters.
    divergences : int
        The number of divergent transitions.
    serial_correlation : float
        The lag-1 rank autocorrelation of the inliers' residuals, in row order.
    seed : int
        The seed that reproduces the fit.

    Examples
    --------
    >>> import bayesrobust as br
    >>> fit = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
    >>> fit.diagnostics.converged
    True
    """

    headline: str
    converged: bool
    cautions: tuple[str, ...]
    notes: tuple[str, ...]
    sampler: str
    algorithm: str
    min_ess: float
    min_tail_ess: float
    max_r_hat: float
    divergences: int
    serial_correlation: float
    seed: int

    @classmethod
    def from_trace(
        cls, trace: Trace, cautions: Sequence[str], notes: Sequence[str], serial_correlation: float
    ) -> Self:
        ess, tail_ess, r_hat = trace.ess.min(), trace.tail_ess.min(), trace.r_hat.max()
        ending = "but read the cautions before you trust it" if cautions else "with no cautions"
        headline = f"Converged (R-hat {r_hat:.3f}, ESS {ess:,.0f}), {ending}."
        if not trace.has_converged:
            headline = _describe_nonconvergence(min(ess, tail_ess), r_hat)
        return cls(
            headline=headline,
            converged=trace.has_converged,
            cautions=tuple(cautions),
            notes=tuple(notes),
            sampler={"nuts": "pymc", "ensemble": "emcee"}.get(trace.sampler, "auto"),
            algorithm=trace.sampler,
            min_ess=float(ess),
            min_tail_ess=float(tail_ess),
            max_r_hat=float(r_hat),
            divergences=int(trace.diverging.sum()),
            serial_correlation=serial_correlation,
            seed=trace.seed,
        )

    @property
    def ok(self) -> bool:
        """An alias of `converged`."""
        return self.converged

    @property
    def trustworthy(self) -> bool:
        """Whether the sampler converged and there are no cautions."""
        return self.converged and not self.cautions

    @property
    def messages(self) -> list[str]:
        """The headline if the sampler did not converge, then the cautions and the notes."""
        messages = [*self.cautions, *self.notes]
        return messages if self.converged else [self.headline, *messages]

    def __repr__(self) -> str:
        return render_diagnostics_text(self)

    def _repr_html_(self) -> str:
        from bayesrobust.render.html import render_template

        return render_template("diagnostics.html", diagnostics=self)


def _describe_nonconvergence(ess: float, r_hat: float) -> str:
    return (
        f"NOT CONVERGED: R-hat is {r_hat:.3f} and ESS {ess:,.0f}, where at most {MAX_R_HAT} and at "
        f"least {MIN_ESS} are needed. Do not use these numbers. Try more draws, fewer terms or "
        "tighter priors."
    )
