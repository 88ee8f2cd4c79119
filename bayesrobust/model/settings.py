"""The user's model options, and the summary of the search that accompanies a spec."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayesrobust.errors import require_flag
from bayesrobust.model.likelihoods import Likelihood, to_likelihood
from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import Serial
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms import Term
from bayesrobust.model.terms.curve import Curve
from bayesrobust.model.user_priors import parse_priors
from bayesrobust.numerics.arrays import Array


@dataclass(frozen=True)
class Settings(Serial):
    """The user's model options, other than those that define the design.

    ``priors`` holds (name, prior) pairs. ``is_continuous`` is true if ``family=`` declared the
    response continuous, whatever values it takes.
    """

    likelihood: Likelihood
    scatter: bool = True
    priors: tuple[tuple[str, Prior], ...] = ()
    flat_coefficients: bool = False
    curve: Curve | None = None
    is_continuous: bool = False

    @classmethod
    def from_arguments(
        cls,
        likelihood: str | Likelihood,
        scatter: bool = True,
        priors: Any = None,
        curve: Curve | None = None,
        is_continuous: bool = False,
    ) -> Self:
        require_flag("scatter", scatter)
        return cls(to_likelihood(likelihood), scatter, *parse_priors(priors), curve, is_continuous)


@dataclass(frozen=True, eq=False)
class SearchSummary(Serial):
    """The results of the high-breakdown search, for any likelihood.

    Attributes
    ----------
    starts : array of shape (starts, parameters)
        Starting points in the samplers' unconstrained coordinates.
    gross_error_rows : array
        Indices of the rows whose residuals from the best fit are too large for Normal noise.
    leverage_rows : array
        Indices of the rows rejected as a cluster of high-leverage outliers.
    regions : tuple of arrays
        Indices of each set of rows that is separated from the others in predictor space.
    """

    starts: Array
    gross_error_rows: Array
    leverage_rows: Array
    regions: tuple[Array, ...] = ()

    def reindex_rows(self, order: Array) -> Self:
        """Convert row indices of the reordered design to those of the original design.

        Row ``i`` of the reordered design is row ``order[i]`` of the original.
        """
        gross, leverage, *regions = (
            np.sort(order[rows])
            for rows in (self.gross_error_rows, self.leverage_rows, *self.regions)
        )
        return replace(self, gross_error_rows=gross, leverage_rows=leverage, regions=tuple(regions))

    def add_term(self, spec: Spec, term: Term) -> tuple[Spec, Self]:
        """Return ``spec`` with ``term`` appended, and a summary whose ``starts`` are 0 for it."""
        extended = replace(spec, terms=(*spec.terms, term))
        starts = np.zeros((len(self.starts), extended.layout.size))
        for name, source_slice in spec.layout.slices.items():
            starts[:, extended.layout.slices[name]] = self.starts[:, source_slice]
        return extended, replace(self, starts=starts)
