"""The equations of the inlier and outlier densities, and of the reported posterior."""

from functools import singledispatch

import numpy as np

from bayesrobust.model import likelihoods
from bayesrobust.model.contamination import Contamination, parametric
from bayesrobust.model.contamination.candidate_models import LearnedBackground, OutlierClusters
from bayesrobust.model.contamination.glm import GlmContamination
from bayesrobust.model.noise import Family
from bayesrobust.present.equations.notation import Notation, format_latex_number

_SHARE = r"\varepsilon"
_NORMAL = r"\operatorname{Normal}"
_STUDENT_T = r"\operatorname{StudentT}"
_RESIDUAL_NORMAL = rf"{_NORMAL}(y; \mu_i, \sigma_i)"


def write_noise_model(notation: Notation) -> None:
    """State the density of a row: the inlier density, and then each rule that contaminates it."""
    spec, design = notation.spec, notation.design
    if indicator := spec.model_indicator:
        notation.add_constant("P", np.exp(indicator.log_prior_weights))
        notation.add_paragraph(
            f"One index k selects, for all rows, one of {indicator.candidate_count} candidate "
            "models of the outliers. They and their prior probabilities were chosen by a search of "
            "the same data, with odds adjusted for sampling variation (Huggins and Miller 2023). "
            "In fit.idata, k is named account, and is sampled through a continuous variable:",
            r"k &\sim \operatorname{Categorical}(P)",
            rf"\text{{account\_coordinate}} &\sim {_NORMAL}({indicator.spacing:g} k, 1)",
        )
    elif spec.likelihood.learns_outliers or spec.likelihood.guards_leverage:
        notation.add_paragraph("There is one candidate model of the outliers, so k is 0.")
    _write_inlier_density(notation)
    for rule in spec.contamination:
        _write_contamination(rule, notation)
    sentences = ["Rows are independent given the parameters, with the last density p above."]
    if len(spec.trusted_rows) and spec.likelihood.has_outlier_component:
        sentences.append("Rows where is_trusted is 1 have the inlier density instead.")
    if not design.is_uncensored.all():
        sentences.append("A censored row contributes the probability of lying beyond y[limit].")
    if spec.has_likelihood_weights:
        sentences.append("Each log likelihood is multiplied by data::likelihood_weight.")
    notation.add_paragraph(" ".join(sentences), r"y_i &\sim p_i")


def write_estimand(notation: Notation) -> None:
    """State how the reported posterior follows from the noise model."""
    spec = notation.spec
    if spec.probability_cap is not None:
        notation.add_paragraph(
            "A row at a point mass or in a log-normal tail counts as an inlier: its outlier "
            "probability is at most max_outlier_probability, by candidate and row."
        )
    if spec.needs_inlier_model:
        notation.add_paragraph(
            "The reported parameters have a cut posterior (Plummer 2015). In each mode of the "
            "model above, w is a row's posterior probability of being an inlier, and q is its "
            "density under the non-robust model with the same regression and priors.",
            r"p(\theta \mid y) &\propto p(\theta) \prod_i q_i(y_i \mid \theta)^{w_i}",
        )
    if spec.is_calibrated:
        notation.add_paragraph(
            "An affine map then calibrates the coefficients' precision (Müller 2013). H is the "
            "inliers' information, Q the priors' precision, and V the covariance of the scores, "
            "with a small-sample correction (Bell and McCaffrey 2002).",
            r"H + Q &\to H V^{-1} H + Q",
        )


def _write_inlier_density(notation: Notation) -> None:
    likelihood, text = notation.spec.likelihood, "The inlier density is:"
    if notation.design.yerr_asymmetry is not None:
        notation.add_paragraph(
            "The inlier density is a two-piece Normal with its mode at the regression function. "
            "Its scale is as above, with e(1 - a) for e below the mode and e(1 + a) above it.",
            notation.define_column("a", "asymmetry"),
        )
        return
    match likelihood:
        case likelihoods.Gaussian() | likelihoods.Mixture(inliers="normal"):
            density = _RESIDUAL_NORMAL
        case likelihoods.StudentT(nu=nu):
            nu_text = r"\text{nu}" if nu is None else format_latex_number(nu)
            density = rf"{_STUDENT_T}(y; {nu_text}, \mu_i, \sigma_i)"
        case likelihoods.Nuisance(sigma_b=sigma_b):
            text = "Each row has a separate mixture weight g, which is Uniform(0, 1):"
            outliers = rf"{_NORMAL}(y; \mu_i, {format_latex_number(sigma_b)})"
            density = f"g_i {_RESIDUAL_NORMAL} + (1 - g_i) {outliers}"
        case likelihoods.Mixture(inliers="flexible"):
            _write_sinh_arcsinh(notation)
            return
        case _:
            family = getattr(likelihood, "family", getattr(likelihood, "inliers", None))
            density = (
                _format_family(family, notation) if family else notation.quote_name(likelihood.name)
            )
    notation.add_paragraph(text, f"p_i(y) &= {density}")


def _write_sinh_arcsinh(notation: Notation) -> None:
    indicator, gate, text = notation.spec.model_indicator, "", ""
    if indicator and not indicator.is_flexible.all():
        notation.add_constant("F", indicator.is_flexible.astype(int))
        gate, text = r"F_k \, ", " Where F is 0, candidate k has Normal inliers."
    notation.add_paragraph(
        "Inliers follow a sinh-arcsinh distribution (Jones and Pewsey 2009), standardized to mean "
        f"0 and variance 1.{text} Its density p is that of:",
        r"y &= \mu_i + \sigma_i (T - \operatorname{E} T) / \sqrt{\operatorname{Var} T}",
        rf"T &= \sinh((1 + {gate}\text{{tail}}) \operatorname{{arcsinh}} U + {gate}\text{{skew}})",
        rf"U &\sim {_NORMAL}(0, 1)",
    )


def _format_family(family: Family, notation: Notation) -> str:
    """Return the family's distribution, and record its fields that are constants."""
    for name, value in family.get_field_values().items():
        is_fixed = name not in notation.spec.layout.slices and name != "trials"
        if is_fixed and isinstance(value, float) and name in family.latex.replace("\\", ""):
            notation.add_constant(notation.quote_name(name), value)
    return family.latex or rf"{notation.quote_name(type(family).__name__)}(\mu_i, \sigma_i)"


def _add_outliers(notation: Notation, text: str, weight: str, *equations: str) -> None:
    mixture = rf"p_i(y) &\leftarrow (1 - {weight}) \, p_i(y) + {weight} \, h_i(y)"
    notation.add_paragraph(text, mixture, *equations)


@singledispatch
def _write_contamination(rule: Contamination, notation: Notation) -> None:
    notation.add_paragraph(rule.describe() or f"{type(rule).__name__} adds outlier components.")


@_write_contamination.register
def _write_background(rule: LearnedBackground, notation: Notation) -> None:
    notation.add_candidate_constants("t^{(#)}", rule.knots)
    notation.add_candidate_constants("a^{(#)}", rule.weights[:, :-1])
    notation.add_constant("A", rule.weights[:, -1])
    notation.add_constant("C", rule.cauchy_scale)
    _add_outliers(
        notation,
        "Background outliers have a fixed density, estimated from the same data: a mixture of "
        "triangular densities, each given by its lower limit, mode and upper limit, and a Cauchy.",
        _SHARE,
        r"h_i(y) &= f_k((y - m_{ki}) / s_{ki}) / s_{ki}",
        r"f_k(z) &= \sum_j a^{(k)}_j \operatorname{Triangular}(z; t^{(k)}_j, t^{(k)}_{j+1}, "
        r"t^{(k)}_{j+2}) + A_k \operatorname{Cauchy}(z; 0, C_k)",
        notation.define_column("m", "background_mean"),
        notation.define_column("s", "background_scale"),
    )


@_write_contamination.register
def _write_clusters(rule: OutlierClusters, notation: Notation) -> None:
    notation.add_candidate_constants("d^{(#)}", rule.scale)
    _add_outliers(
        notation,
        "Then each cluster c of outliers is added in turn. Its location, scale and membership "
        "probabilities were estimated from the same data.",
        r"\omega_{kci}",
        rf"h_i(y) &= {_STUDENT_T}(y; {rule.nu:g}, \lambda_{{kci}}, d^{{(k)}}_c)",
        notation.define_column(r"\omega", "clusters_weight"),
        notation.define_column(r"\lambda", "clusters_centre"),
    )


@_write_contamination.register
def _write_glm_outliers(rule: GlmContamination, notation: Notation) -> None:
    weight, definitions = _SHARE, []
    if rule.is_eligible is not None:
        weight = f"{_SHARE} E_i"
        definitions.append(notation.define_column("E", "eligibility"))
    if rule.membership is not None:
        weight += rf" + (1 - {weight}) \omega_{{ki}}"
        definitions.append(notation.define_column(r"\omega", "membership"))
    density = f"h_i(y) &= {_format_family(rule.family, notation)}"
    _add_outliers(notation, rule.describe(), "r_i", f"r_i &= {weight}", density, *definitions)


@_write_contamination.register
def _write_uniform(rule: parametric.UniformOutliers, notation: Notation) -> None:
    bounds = ", ".join(map(format_latex_number, (rule.lower, rule.upper)))
    density = rf"h_i(y) &= \operatorname{{Uniform}}(y; {bounds})"
    _add_outliers(notation, "Outliers are uniform:", _SHARE, density)


@_write_contamination.register
def _write_normal_background(rule: parametric.BackgroundOutliers, notation: Notation) -> None:
    _add_outliers(
        notation,
        "Outliers are independent of the predictors (Hogg, Bovy and Lang 2010):",
        _SHARE,
        rf"h_i(y) &= {_NORMAL}(y; \text{{outlier\_mean}}, "
        r"\sqrt{\sigma_i^2 + \text{outlier\_scale}^2})",
    )


@_write_contamination.register
def _write_normal_outliers(rule: parametric.NormalOutliers, notation: Notation) -> None:
    density = rf"h_i(y) &= {_NORMAL}(y; \mu_i, w_i)"
    _add_outliers(
        notation, "Outliers have a larger variance:", _SHARE, density, _format_width(rule)
    )


@_write_contamination.register
def _write_wide_outliers(rule: parametric.WideOutliers, notation: Notation) -> None:
    density, shift = "f_i(y)", r"\text{outlier\_shift}"
    if rule.gross_scale is not None:
        share, scale = r"\text{gross\_share}", format_latex_number(rule.gross_scale)
        density = rf"(1 - {share}) f_i(y) + {share} \operatorname{{Cauchy}}(y; \mu_i, {scale})"
    _add_outliers(
        notation,
        "Outliers have a flat-topped density with Cauchy tails:",
        _SHARE,
        f"h_i(y) &= {density}",
        rf"f_i(y) &= {(1 - rule.tail_weight) / 2:g} \sum_{{\pm}} {_NORMAL}(y; c_i \pm v_i / "
        rf"\sqrt{{2}}, v_i / \sqrt{{2}}) + {rule.tail_weight:g} "
        r"\operatorname{Cauchy}(y; c_i, v_i)",
        rf"c_i &= \mu_i + {shift} \, w_i / \sqrt{{1 + {shift}^2}}",
        rf"v_i &= \sqrt{{w_i^2 / (1 + {shift}^2) + \sigma_i^2}}",
        _format_width(rule),
    )


def _format_width(rule: parametric.NormalOutliers) -> str:
    ratio = f"{rule.min_width:g} + {rule.high_fraction_width:g} {_SHARE}^3"
    return rf"w_i &= ({ratio}) \sigma_i + \text{{outlier\_scale}}"
