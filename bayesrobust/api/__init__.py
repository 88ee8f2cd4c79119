"""The public classes and functions, as thin wrappers over the other subpackages."""

from bayesrobust.api.functions import fit, fit_curve, load
from bayesrobust.api.map_fit import MapFit
from bayesrobust.api.model import Model
from bayesrobust.api.posterior_fit import Fit
from bayesrobust.api.ranking import compare

__all__ = ["Fit", "MapFit", "Model", "compare", "fit", "fit_curve", "load"]
