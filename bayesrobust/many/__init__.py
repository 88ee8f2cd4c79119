"""An independent fit for each group of rows, and the selection of effects among them."""

from bayesrobust.many.collection import ManyFits
from bayesrobust.many.fitting import fit_many

__all__ = ["ManyFits", "fit_many"]
