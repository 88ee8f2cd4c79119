"""The equations of the priors and of the random effects' distributions."""

from collections.abc import Iterator
from functools import singledispatch

from bayesrobust.model.contamination.candidate_models import ModelIndicator
from bayesrobust.model.contamination.glm import BoundedFraction
from bayesrobust.model.family_terms import Thresholds
from bayesrobust.model.parameters import Coefficients, CorrelatedCoefficients, Parameter
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms.effects import PooledTerm
from bayesrobust.present.equations.notation import Notation, format_latex_number

_MAX_LISTED_MATRIX_SIZE = 10  # a larger covariance root is only in constant_data
_SYMBOLS = {"sigma": r"\sigma", "outlier_share": r"\varepsilon = \text{outlier\_share}"}


def write_priors(notation: Notation) -> None:
    pooled_terms = [term for term in notation.spec.terms if isinstance(term, PooledTerm)]
    for term in pooled_terms:
        _write_population(term, notation)
    effect_names = {name for term in pooled_terms for name in term.names}
    parameters = [p for p in notation.spec.layout.parameters if p.name not in effect_names]
    notation.add_paragraph(
        "The priors are independent, and parameterized as in PyMC. The defaults were scaled to the "
        "data. The arguments lower and upper truncate a prior.",
        *(equation for parameter in parameters for equation in _iter_priors(parameter, notation)),
    )


def _write_population(term: PooledTerm, notation: Notation) -> None:
    population, quote = term.population, notation.quote_name
    effects = ", ".join(f"b^{{{quote(name)}}}_j" for name in term.names)
    sds = ", ".join(quote(sd.name) for sd in population.sds)
    text, equations = f"The effects for {term.description} are independent over j.", []
    distribution = rf"\operatorname{{Normal}}(0, {sds})"
    if len(term.names) > 1:
        effects, distribution = f"({effects})", r"\operatorname{MvNormal}(0, D R D)"
        equations.append(rf"D &= \operatorname{{diag}}({sds})")
        text += (
            " R is their correlation matrix: the priors below are for its partial correlations, "
            "given the earlier effects, and the other entries are 0."
        )
    if outliers := population.outliers:
        root = notation.add_constant(f"L^{{{quote(term.names[0])}}}", outliers.cholesky_factor)
        distribution = (
            rf"{1 - outliers.fraction:g} {distribution} + {outliers.fraction:g} \, {root} "
            rf"\operatorname{{StudentT}}({outliers.nu:g}, 0, 1)"
        )
        text += " An outlying level is the matrix L, listed by rows, times independent t variables."
        if outliers.is_in_tail is not None and outliers.is_in_tail.any():
            symbol = f"J^{{{quote(term.names[0])}}}"
            notation.add_constant(symbol, outliers.is_in_tail.nonzero()[0])
            text += (
                " The levels J, counted from 0, lie in a log-normal tail and are never outlying."
            )
    notation.add_paragraph(text, rf"{effects} &\sim {distribution}", *equations)


def _format_prior(symbol: str, prior: Prior) -> str:
    family, *arguments = prior.to_dict().items()
    settings = ", ".join(rf"\text{{{name}}} = {format_latex_number(x)}" for name, x in arguments)
    return rf"{symbol} &\sim \operatorname{{{family[1]}}}" + (f"({settings})" if settings else "")


@singledispatch
def _iter_priors(parameter: Parameter, notation: Notation) -> Iterator[str]:
    symbol = _SYMBOLS.get(parameter.name) or notation.quote_name(parameter.name)
    yield _format_prior(symbol, parameter.prior)


@_iter_priors.register
def _iter_coefficient_priors(parameter: Coefficients, notation: Notation) -> Iterator[str]:
    for term, prior in zip(parameter.terms, parameter.priors, strict=True):
        name = notation.quote_name(term)
        yield _format_prior(rf"\beta_{{{name}}}" if parameter.name == "beta" else name, prior)


@_iter_priors.register
def _iter_joint_priors(parameter: CorrelatedCoefficients, notation: Notation) -> Iterator[str]:
    centre = notation.add_constant(r"\hat{\beta}", parameter.centre)
    yield rf"\beta &\sim \operatorname{{MvNormal}}({centre}, G G^{{\top}})"
    if parameter.size > _MAX_LISTED_MATRIX_SIZE:
        yield notation.define_column("G", "beta_prior_root")
        return
    for j, row in enumerate(parameter.covariance_root):
        notation.add_constant(rf"G_{{{j}, \cdot}}", row)


@_iter_priors.register
def _iter_threshold_priors(parameter: Thresholds, notation: Notation) -> Iterator[str]:
    yield _format_prior(r"\operatorname{mean}(\tau)", parameter.prior)
    yield _format_prior(r"\tau_{k+1} - \tau_k", parameter.gap_prior)


@_iter_priors.register
def _iter_fraction_priors(parameter: BoundedFraction, notation: Notation) -> Iterator[str]:
    notation.add_constant("U", parameter.max_fractions)
    yield rf"{_SYMBOLS[parameter.name]} &\sim \operatorname{{Uniform}}(0, U_k)"


@_iter_priors.register
def _iter_indicator_priors(parameter: ModelIndicator, notation: Notation) -> Iterator[str]:
    yield from ()  # stated with the candidate models
