"""The likelihood of a `Spec` as a PyTensor graph. Importing this module imports PyMC."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesrobust.data import Design
from bayesrobust.model.columns import LIKELIHOOD_WEIGHT, Columns, take_rows
from bayesrobust.model.noise import Component
from bayesrobust.model.parameters import Values, to_variable_name
from bayesrobust.model.spec import RowKind, Spec
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.symbolic import to_symbolic, to_variables


@dataclass(frozen=True)
class MixtureTerm:
    """The mixture that one observed variable follows, on the rows of one `RowKind`.

    Attributes
    ----------
    name : str
        "y" or "x[term]".
    rows : array
        The indices of the rows.
    components : list of (Component, Tensor)
        Each component, with its location.
    observed, weight : Tensor
        The observed values or censoring limits, and any factor of their log likelihoods.
    """

    name: str
    kind: RowKind
    rows: Array
    components: list[tuple[Component, Tensor]]
    observed: Tensor
    censoring_side: int = 0
    weight: Tensor = None

    def build_log_density(self) -> Tensor:
        """Build each row's log density, or its log tail probability if it is censored.

        Cached component densities make the graph far smaller than that of `build_distribution`.
        """
        y, side, terms, cached = self.observed, self.censoring_side, [], []
        for c, loc in self.components:
            if c.cached_density is not None:
                cached.append(c.weight * c.cached_density)
            elif side:
                terms.append(pt.log(c.weight) + c.family.build_pymc_log_tail(y, loc, c.scale, side))
            else:
                terms.append(pt.log(c.weight) + pm.logp(c.family.to_pymc(loc, c.scale), y))
        if cached:
            terms.append(pt.log(sum(cached[1:], cached[0])))
        return reduce(pt.logaddexp, terms)

    def build_distribution(self) -> Tensor:
        """Build the unnamed PyMC distribution of the observed variable.

        For censored rows this is the Bernoulli event that the value is beyond its limit, because
        `pm.Censored` loses precision in the far tail.
        """
        if self.censoring_side:
            return pm.CustomDist.dist(
                self.build_log_density(),
                dist=lambda log_p, size: pm.Bernoulli.dist(pt.exp(pt.minimum(log_p, 0)), size=size),
                logp=lambda value, log_p: pt.switch(
                    value, log_p, pt.log1mexp(pt.minimum(log_p, -1e-300))
                ),
                class_name="CensoringEvent",
            )
        distributions = [c.family.to_pymc(loc, c.scale) for c, loc in self.components]
        if len(distributions) == 1:
            return distributions[0]
        weights = [pt.as_tensor(c.weight).astype("float64") for c, _ in self.components]
        return pm.Mixture.dist(pt.stack(pt.broadcast_arrays(*weights), axis=-1), distributions)


def iter_mixture_terms(
    design: Design, spec: Spec, values: Values, all_columns: Columns, fitted: bool = True
) -> Iterator[MixtureTerm]:
    """Yield the terms of the likelihood. ``all_columns`` may hold arrays or PyTensor variables."""
    values = to_variables(spec.prepare_values(to_symbolic(values), to_symbolic(all_columns)))
    all_rows = np.arange(design.n)
    kinds = spec.group_rows_by_kind(design, all_rows) if fitted else [(RowKind(), all_rows)]
    for kind, rows in kinds:
        columns = take_rows(all_columns, rows) if len(kinds) > 1 else all_columns
        moments = to_variables(spec.compute_moments(to_symbolic(values), to_symbolic(columns)))
        mean = columns["baseline"] + moments.mean
        components = spec.build_components(values, columns, moments, kind)
        yield MixtureTerm(
            "y",
            kind,
            rows,
            [(c, c.get_location(mean)) for c in components],
            columns["observed"],
            kind.censoring_side,
            columns.get(LIKELIHOOD_WEIGHT),
        )
        for term, (x, components) in zip(design.xerr, moments.covariates, strict=False):
            located = [(c, c.loc) for c in components]
            yield MixtureTerm(to_variable_name(f"x[{term}]"), kind, rows, located, x)


def build_log_likelihood(design: Design, spec: Spec, values: Values) -> Tensor:
    """Build the total log likelihood, with the data as constants."""
    terms = iter_mixture_terms(design, spec, values, spec.build_columns(design, fitted=True))
    return sum(
        pt.sum(term.build_log_density() * (1.0 if term.weight is None else term.weight))
        for term in terms
    )
