"""The keys under which a saved file records each built-in class and its fields.

The keys are the file format, and never change. Each entry lists its field keys, separated by
spaces. A key is the field's name unless it is written ``key:field_name``, which is how to record a
renamed field. A new field needs a default, which earlier files then get.
"""

from bayesrobust.inference.mode_partition import ModeSummary
from bayesrobust.inference.trace import Trace
from bayesrobust.model import likelihoods, noise
from bayesrobust.model.contamination.candidate_models import (
    LearnedBackground,
    ModelIndicator,
    OutlierClusters,
)
from bayesrobust.model.contamination.glm import BoundedFraction, GlmContamination
from bayesrobust.model.contamination.parametric import (
    BackgroundOutliers,
    NormalOutliers,
    UniformOutliers,
    WideOutliers,
)
from bayesrobust.model.excess_dispersion import ExcessDispersion
from bayesrobust.model.family_terms import Thresholds, ThresholdTerm, ZeroFormula
from bayesrobust.model.likelihoods.gaussian import Gaussian
from bayesrobust.model.likelihoods.mixture import Mixture
from bayesrobust.model.likelihoods.nuisance import Nuisance
from bayesrobust.model.likelihoods.plain import PlainLikelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.measurement.autocorrelation import Autocorrelation
from bayesrobust.model.measurement.curve_errors import CurveErrorsInX
from bayesrobust.model.measurement.errors_in_x import (
    ErrorsInX,
    ExcludedRows,
    MixtureSd,
    NoisyPredictor,
    StandardizedMixture,
)
from bayesrobust.model.measurement.noise_scale import NoiseScale
from bayesrobust.model.noise import hurdle, zero_inflated
from bayesrobust.model.noise.bernoulli import Bernoulli
from bayesrobust.model.noise.beta import Beta, ProportionOutliers
from bayesrobust.model.noise.binomial import BetaBinomial, Binomial, BinomialOutliers
from bayesrobust.model.noise.cumulative import CategoryOutliers, Cumulative
from bayesrobust.model.noise.gamma import Gamma
from bayesrobust.model.noise.log_logistic import LogLogisticOutliers
from bayesrobust.model.noise.lognormal import LogNormal
from bayesrobust.model.noise.negative_binomial import NegativeBinomial
from bayesrobust.model.noise.normal import Normal
from bayesrobust.model.noise.piecewise_linear import PiecewiseLinearDensity
from bayesrobust.model.noise.poisson import OverdispersedPoisson, Poisson
from bayesrobust.model.noise.sinh_arcsinh import SinhArcsinh
from bayesrobust.model.noise.two_part import PositiveOutliers
from bayesrobust.model.noise.uniform import Uniform
from bayesrobust.model.noise.weibull import Weibull
from bayesrobust.model.parameters import (
    AuxiliaryCoefficients,
    Coefficients,
    CorrelatedCoefficients,
    NonCenteredScaling,
    Parameter,
    ScaledParameter,
)
from bayesrobust.model.probability_cap import ProbabilityCap
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms.curve import Curve, CurveMean
from bayesrobust.model.terms.effects import CrossInformation, GaussianApproximation
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.model.terms.linear import LinearMean, ScaleFormula
from bayesrobust.model.terms.population import Correlation, OutlyingLevels, Population, PopulationSd
from bayesrobust.model.terms.scale_trend import NormalScore, ScaleTrend
from bayesrobust.model.terms.smooth import Smooth
from bayesrobust.model.terms.weights import Weights
from bayesrobust.results.verdict import Diagnostics
from bayesrobust.storage.version_1.parts import HighLeverageOutliers, ScatterAboveFloor
from bayesrobust.storage.version_2 import MisspecificationTerm

_PARAMETER = "name prior dim size is_listed"

SCHEMA: dict[str, tuple[type, str]] = {
    "parameter": (Parameter, _PARAMETER),
    "mixture_sd": (MixtureSd, _PARAMETER),
    "scaled_parameter": (ScaledParameter, f"{_PARAMETER} unit origin"),
    "excess_dispersion": (ExcessDispersion, f"{_PARAMETER} unit resolution"),
    "non_centered_scaling": (NonCenteredScaling, "scale_names loadings base_variance axes"),
    "coefficients": (Coefficients, f"{_PARAMETER} terms priors centre scale_matrix scaling"),
    "correlated_coefficients": (
        CorrelatedCoefficients,
        f"{_PARAMETER} terms priors centre scale_matrix scaling coordinate_sd",
    ),
    "auxiliary_coefficients": (
        AuxiliaryCoefficients,
        f"{_PARAMETER} terms priors centre scale_matrix scaling",
    ),
    "normal": (Normal, ""),
    "student_t_family": (noise.StudentT, "nu"),
    "piecewise_linear_density": (PiecewiseLinearDensity, "knots weights cauchy_scale"),
    "sinh_arcsinh": (SinhArcsinh, "skew tail offset stretch"),
    "uniform": (Uniform, ""),
    "gaussian": (Gaussian, ""),
    "uniform_outliers": (UniformOutliers, "parameters lower upper"),
    "background_outliers": (BackgroundOutliers, "parameters"),
    "normal_outliers": (NormalOutliers, "parameters min_width high_fraction_width"),
    "wide_outliers": (
        WideOutliers,
        "parameters min_width high_fraction_width tail_weight gross_scale",
    ),
    "mixture": (Mixture, "outlier leverage bounds gross_scale inliers"),
    "nuisance": (Nuisance, "sigma_b marginalize"),
    "student_t_likelihood": (likelihoods.StudentT, "nu"),
    "model_indicator": (ModelIndicator, f"{_PARAMETER} log_prior_weights is_flexible spacing"),
    "learned_background": (LearnedBackground, "parameters mean scale knots weights cauchy_scale"),
    "outlier_clusters": (OutlierClusters, "parameters membership centre scale nu"),
    "noise_scale": (NoiseScale, "sigma min_scale"),
    "probability_cap": (ProbabilityCap, "intervals support row_bounds knots knot_bounds"),
    "population_sd": (PopulationSd, f"{_PARAMETER} resolution"),
    "correlation": (Correlation, f"{_PARAMETER} correlation_names"),
    "outlying_levels": (OutlyingLevels, "fraction nu cholesky_factor is_in_tail"),
    "population": (Population, "sds correlations correlation_names outliers"),
    "cross_information": (CrossInformation, "effect_index source data indices indptr column_count"),
    "gaussian_approximation": (
        GaussianApproximation,
        "information score coefficient_information centre cross_information variance "
        "typical_error is_inlier is_multimodal stage",
    ),
    "group_term": (
        GroupTerm,
        "names population gaussian_approximation factor_index factor predictors",
    ),
    "spec": (
        Spec,
        "mean terms noise_scale adjustment likelihood noise_parameters contamination "
        "trusted_rows model_indicator probability_cap is_calibrated "
        "has_likelihood_weights",
    ),
    "curve": (Curve, "name names start lower upper fixed positive_names formula_targets"),
    "curve_mean": (CurveMean, "coefficients whitening curve difference_steps linear_indices"),
    "settings": (Settings, "likelihood scatter priors flat_coefficients curve is_continuous"),
    "search_summary": (SearchSummary, "starts gross_error_rows leverage_rows regions"),
    "bernoulli": (Bernoulli, "link mislabelled"),
    "binomial": (Binomial, "link trials"),
    "beta_binomial": (BetaBinomial, "link trials kappa"),
    "binomial_outliers": (BinomialOutliers, "trials"),
    "log_logistic_outliers": (LogLogisticOutliers, "centre width zero_probability"),
    "gamma": (Gamma, "link alpha"),
    "negative_binomial": (NegativeBinomial, "link alpha"),
    "poisson": (Poisson, "link"),
    "overdispersed_poisson": (OverdispersedPoisson, "link alpha"),
    "lognormal": (LogNormal, "link sigma"),
    "weibull": (Weibull, "link alpha"),
    "beta": (Beta, "link kappa"),
    "proportion_outliers": (ProportionOutliers, "centre width zero_probability"),
    "cumulative": (Cumulative, "link scores thresholds"),
    "category_outliers": (CategoryOutliers, "scores probabilities"),
    "thresholds": (Thresholds, f"{_PARAMETER} gap_prior labels predictor_means anchor start"),
    "threshold_term": (ThresholdTerm, "thresholds"),
    "hurdle_gamma": (hurdle.HurdleGamma, "link zero_logit alpha"),
    "hurdle_lognormal": (hurdle.HurdleLogNormal, "link zero_logit sigma"),
    "hurdle_poisson": (hurdle.HurdlePoisson, "link zero_logit"),
    "hurdle_negative_binomial": (hurdle.HurdleNegativeBinomial, "link zero_logit alpha"),
    "overdispersed_hurdle_poisson": (hurdle.OverdispersedHurdlePoisson, "link zero_logit alpha"),
    "zero_inflated_poisson": (zero_inflated.ZeroInflatedPoisson, "link zero_logit"),
    "zero_inflated_negative_binomial": (
        zero_inflated.ZeroInflatedNegativeBinomial,
        "link zero_logit alpha",
    ),
    "overdispersed_zero_inflated_poisson": (
        zero_inflated.OverdispersedZeroInflatedPoisson,
        "link zero_logit alpha",
    ),
    "positive_outliers": (PositiveOutliers, "centre width zero_probability"),
    "zero_formula": (ZeroFormula, "coefficients"),
    "plain_likelihood": (PlainLikelihood, "family"),
    "glm_likelihood": (GlmLikelihood, "family is_plain leverage"),
    "linear_mean": (LinearMean, "coefficients whitening step_size"),
    "scale_formula": (ScaleFormula, "coefficients origin"),
    "normal_score": (NormalScore, "name weights uses_model_matrix knots scores"),
    "scale_trend": (ScaleTrend, "coefficients scores"),
    "smooth": (
        Smooth,
        "names population gaussian_approximation predictor_name knots basis_at_knots "
        "is_cyclic target",
    ),
    "autocorrelation": (Autocorrelation, "rho gaps rejection_threshold"),
    "weights": (Weights, "default_weight"),
    "curve_errors_in_x": (CurveErrorsInX, "column_index true_x_mean true_x_sd"),
    "noisy_predictor": (NoisyPredictor, "term column_index mean sd loadings"),
    "standardized_mixture": (StandardizedMixture, "weights means cholesky_factors"),
    "left_out": (ExcludedRows, "rows score curvature"),
    "errors_in_x": (ErrorsInX, "noisy_predictors shape excluded_rows:left_out"),
    "bounded_fraction": (BoundedFraction, f"{_PARAMETER} max_fractions model_indicator"),
    "glm_contamination": (GlmContamination, "parameters family membership is_eligible"),
    "remote_population": (
        HighLeverageOutliers,
        "parameters name rows remoteness:leverage_weight line:mean min_scale",
    ),
    "scatter_above_floor": (ScatterAboveFloor, "sigma min_scale"),
    "misfit": (MisspecificationTerm, "scores directions"),
    "trace": (
        Trace,
        "constrained_draws log_density diverging ess tail_ess r_hat has_converged "
        "outlier_probability mode_summaries sampler seed noise_model_draws sandwich_sd_ratios "
        "all_rows_coefficients kinetic_energy",
    ),
    "mode_summary": (ModeSummary, "weight coefficients outlier_indices is_separate"),
    "diagnostics": (
        Diagnostics,
        "headline converged cautions notes sampler algorithm min_ess min_tail_ess max_r_hat "
        "divergences serial_correlation seed",
    ),
}
