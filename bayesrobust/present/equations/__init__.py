"""A model's equations, priors and constants, as LaTeX and as MathML.

`regression`, `noise` and `priors` write their parts to a `Notation`, which `output` formats.
"""

from bayesrobust.backends.posterior import Posterior
from bayesrobust.present.equations.noise import write_estimand, write_noise_model
from bayesrobust.present.equations.notation import Notation
from bayesrobust.present.equations.priors import write_priors
from bayesrobust.present.equations.regression import write_regression


def build_notation(posterior: Posterior) -> Notation:
    """State the whole model, from the regression function to the reported posterior."""
    notation = Notation(posterior.design, posterior.spec)
    for write_part in (write_regression, write_noise_model, write_priors, write_estimand):
        write_part(notation)
    return notation
