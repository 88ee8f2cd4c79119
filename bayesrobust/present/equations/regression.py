"""The equations of the regression function, the noise scale and their adjustments."""

from collections import defaultdict
from collections.abc import Iterator
from functools import singledispatch

from bayesrobust.model.family_terms import ThresholdTerm, ZeroFormula
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.measurement.autocorrelation import Autocorrelation
from bayesrobust.model.measurement.curve_errors import CurveErrorsInX
from bayesrobust.model.measurement.errors_in_x import ErrorsInX
from bayesrobust.model.noise.cumulative import THRESHOLDS
from bayesrobust.model.noise.two_part import ZERO_LOGIT
from bayesrobust.model.terms import LOG_SCALE, MEAN, Term
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.model.terms.linear import ScaleTerm
from bayesrobust.model.terms.scale_trend import ScaleTrend
from bayesrobust.model.terms.smooth import Smooth
from bayesrobust.model.terms.weights import Weights
from bayesrobust.present.equations.notation import Notation, format_latex_number

_MAX_WRITTEN_TERMS = 3  # a linear predictor with more is written as a sum
_FIELD_SYMBOLS = {ZERO_LOGIT: r"\operatorname{logit} \pi_i", THRESHOLDS: r"\tau"}
_LINKS = {
    "identity": r"\eta_i",
    "log": r"\exp(\eta_i)",
    "logit": r"1 / (1 + \exp(-\eta_i))",
    "probit": r"\Phi(\eta_i)",
    "cloglog": r"1 - \exp(-\exp(\eta_i))",
    "inverse": r"1 / \eta_i",
}

# The predictor that a term adds to, its summand, and the equations that define its symbols.
type Summand = tuple[str, str, list[str]]


def write_regression(notation: Notation) -> None:
    spec = notation.spec
    summands, definitions = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for term in spec.terms:
        for predictor, summand, equations in _iter_summands(term, notation):
            summands[predictor].append(summand)
            definitions[predictor] += equations
    scale_summands, scale_definitions = summands.pop(LOG_SCALE, []), definitions.pop(LOG_SCALE, [])
    mean, equations = _format_mean(notation, summands)
    eta = rf"\eta_i &= {' + '.join([mean, *summands.pop(MEAN, [])])}"
    link = spec.likelihood.inlier_family.link
    notation.add_paragraph(
        f"For each of the {notation.design.n:,} rows i, with the response "
        f"{notation.design.response} as y, the regression function is as follows. Names that begin "
        "with data:: are variables of fit.idata.constant_data.",
        eta,
        rf"\mu_i &= {_LINKS[link]}",
        *(
            f"{_FIELD_SYMBOLS.get(name) or notation.quote_name(name) + '_i'} &= {' + '.join(parts)}"
            for name, parts in summands.items()
        ),
        *equations,
        *(equation for equations in definitions.values() for equation in equations),
    )
    _write_scale(notation, scale_summands, scale_definitions)
    if spec.adjustment is not None:
        _write_adjustment(spec.adjustment, notation)


def _format_mean(notation: Notation, summands: dict[str, list[str]]) -> tuple[str, list[str]]:
    """Return the mean function, and the equations that define its symbols."""
    mean, quote = notation.spec.mean, notation.quote_name
    if not mean.is_linear:
        curve = mean.curve  # type: ignore[attr-defined]
        for target, name in zip(
            curve.formula_targets, curve.names[len(curve.arguments) :], strict=True
        ):
            summands[target].append(rf"\beta_{{{quote(name)}}} \, x_{{{quote(name)},i}}")
        for name in curve.arguments:
            summands[name].insert(0, rf"\beta_{{{quote(name)}}}")
        arguments = [f"{quote(name)}_i" for name in curve.arguments]
        arguments += [f"{quote(name)} = {format_latex_number(x)}" for name, x in curve.fixed]
        return f"{quote(curve.name)}(x_i, {', '.join(arguments)})", [
            notation.define_column("x", "x")
        ]
    terms = mean.coefficients.terms
    text, equations = r"\sum_j \beta_j X_{ji}", [notation.define_column("X", "X")]
    if len(terms) <= _MAX_WRITTEN_TERMS:
        products = [
            rf"\beta_{{{quote(term)}}}" + ("" if term == "Intercept" else rf" \, {quote(term)}_i")
            for term in terms
        ]
        text = " + ".join(products)
        columns = ", ".join("1" if term == "Intercept" else quote(term) for term in terms)
        equations = [notation.define_column(f"({columns})", "X")]
    if notation.design.offset is None:
        return text, equations
    return f"{text} + o_i", [*equations, notation.define_column("o", "offset")]


def _write_scale(notation: Notation, summands: list[str], definitions: list[str]) -> None:
    noise_scale, has_errors = notation.spec.noise_scale, notation.design.yerr is not None
    factors = [r"\sigma"] if noise_scale.sigma else []
    if summands:
        factors.append(rf"\exp\left({' + '.join(summands)}\right)")
    scale = " ".join(factors)
    if summands and noise_scale.sigma and noise_scale.min_scale:
        floor = notation.add_constant(r"\sigma_{\min}", noise_scale.min_scale)
        scale = rf"\max\left({scale}, {floor}\right)"
    if has_errors:
        scale = rf"\sqrt{{({scale})^2 + e_i^2}}" if scale else "e_i"
        definitions = [*definitions, notation.define_column("e", "error")]
    if not scale:
        return
    text = "The inliers' scale is:"
    if not notation.spec.likelihood.is_additive and not noise_scale.sigma:
        text = "The dispersion parameter is divided by the square of:"
    notation.add_paragraph(text, rf"\sigma_i &= {scale}", *definitions)


@singledispatch
def _iter_summands(term: Term, notation: Notation) -> Iterator[Summand]:
    names = ", ".join(notation.quote_name(parameter.name) for parameter in term.parameters)
    yield term.predictor, f"{notation.quote_name(type(term).__name__)}_i({names})", []


@_iter_summands.register
def _iter_scale_summands(term: ScaleTerm, notation: Notation) -> Iterator[Summand]:
    symbol = "S" if isinstance(term, ScaleTrend) else "W"
    names = ", ".join(map(notation.quote_name, term.coefficients.terms))
    equations = [rf"\gamma &= ({names})", notation.define_column(symbol, term.column_key)]
    indicator = notation.spec.model_indicator
    gate = "F_k " if symbol == "S" and indicator and not indicator.is_flexible.all() else ""
    yield LOG_SCALE, rf"{gate}\sum_j \gamma_j {symbol}_{{ji}}", equations


@_iter_summands.register
def _iter_weight_summands(term: Weights, notation: Notation) -> Iterator[Summand]:
    summand = r"-\frac{1}{2} \log v_i"
    yield LOG_SCALE, f"({summand})", [notation.define_column(summand, "weighting")]


@_iter_summands.register
def _iter_zero_summands(term: ZeroFormula, notation: Notation) -> Iterator[Summand]:
    names = ", ".join(map(notation.quote_name, term.coefficients.terms))
    equations = [rf"\zeta &= ({names})", notation.define_column("Z", "zero_basis")]
    yield term.predictor, r"\sum_j \zeta_j Z_{ji}", equations


@_iter_summands.register
def _iter_threshold_summands(term: ThresholdTerm, notation: Notation) -> Iterator[Summand]:
    yield term.predictor, notation.quote_name(term.thresholds.name), []


@_iter_summands.register
def _iter_smooth_summands(term: Smooth, notation: Notation) -> Iterator[Summand]:
    (name,) = term.names
    basis = f"B^{{{notation.quote_name(name)}}}"
    summand = rf"\sum_j b^{{{notation.quote_name(name)}}}_j {basis}_{{ji}}"
    yield term.predictor, summand, [notation.define_column(basis, name)]


@_iter_summands.register
def _iter_group_summands(term: GroupTerm, notation: Notation) -> Iterator[Summand]:
    group, quote = notation.design.groups[term.factor_index], notation.quote_name
    level = f"l_{{{term.factor_index + 1}}}"
    equations = [notation.define_column(level, term.names[0])]
    for name, predictor, effect in zip(term.names, term.predictors, group.effects, strict=True):
        summand = f"b^{{{quote(name)}}}_{{{level}(i)}}"
        if effect.term != "Intercept":
            summand += rf" \, {quote(effect.term)}_i"
            equations.append(notation.define_column(quote(effect.term), f"{term.names[0]}_{name}"))
        yield predictor, summand, equations
        equations = []


@singledispatch
def _write_adjustment(adjustment: Adjustment, notation: Notation) -> None:
    notation.add_paragraph(f"The mean and scale are adjusted for {adjustment.description}.")


@_write_adjustment.register
def _write_autocorrelation(adjustment: Autocorrelation, notation: Notation) -> None:
    text, weight = "the previous row", "1"
    if (threshold := adjustment.rejection_threshold) is not None:
        text = "the two previous rows, by a robust filter (Masreliez 1975)"
        constant = notation.add_constant(r"c_{\rho}", threshold)
        weight = rf"1 / (1 + \exp((u^2 / V - {constant}^2) / 2))"
    spread = "V" if threshold is None else r"(V + a u^2)"
    notation.add_paragraph(
        f"Errors are first-order autoregressive, so each row is conditioned on {text}. Starting "
        "from M = 0 and V = 1, each such row j of the series, followed by a gap of d median time "
        "steps, updates M and V. These then adjust row i.",
        r"u &= (y_j - \mu_j) / \sigma_j - M",
        f"a &= {weight}",
        r"M &\leftarrow \text{rho}^d (M + a u)",
        rf"V &\leftarrow 1 - \text{{rho}}^{{2d}} (1 - (1 - a) {spread})",
        r"(\mu_i, \sigma_i) &\leftarrow (\mu_i + \sigma_i M, \sigma_i \sqrt{V})",
    )


@_write_adjustment.register
def _write_errors_in_x(adjustment: ErrorsInX, notation: Notation) -> None:
    population = r"\operatorname{Normal}(0, I)"
    if shape := adjustment.shape:
        population = r"\sum_c q_c \operatorname{Normal}(a_c, C_c C_c^{\top})"
        notation.add_constant("q", shape.weights)
        notation.add_candidate_constants("a_{#}", shape.means)
        notation.add_candidate_constants("C_{#}", shape.cholesky_factors)
    excluded = ""
    if adjustment.left_out is not None:
        excluded = " Rows where data::excluded_is_included is 0 are left out of that population."
    notation.add_paragraph(
        f"The regression is on the true values of "
        f"{', '.join(x.term for x in adjustment.noisy_predictors)}, which are integrated out "
        "(Kelly 2007). Their mean is linear in the exact predictors Z, and L is the Cholesky "
        "factor formed by their sds and loadings. The mean and scale of y are then those given the "
        f"measured x, whose density is also part of the likelihood.{excluded}",
        r"x_i &\sim \operatorname{Normal}(\xi_i, \text{xerr}_i)",
        r"\xi_i &= A Z_i + L u_i",
        rf"u_i &\sim {population}",
    )


@_write_adjustment.register
def _write_curve_errors(adjustment: CurveErrorsInX, notation: Notation) -> None:
    notation.add_paragraph(
        "The true x of each row has a fixed Normal distribution. The mean of the curve over it "
        "replaces the regression function, and its variance is added to the squared scale. Both "
        "use Gauss-Hermite weights 1/6, 2/3 and 1/6, at the three nodes named data::nearby."
    )
