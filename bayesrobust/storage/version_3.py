"""Migration from formats 2 and 3, which record class and field names instead of keys."""

import re
from typing import Any

# The key of each class whose key is not its name in snake case, and those of its renamed fields.
_KEYS: dict[str, tuple[str, dict[str, str]]] = {
    "parameter Scaled": ("scaled_parameter", {}),
    "part Stretch": ("non_centered_scaling", {"scales": "scale_names", "base": "base_variance"}),
    "parameter Coefficients": ("coefficients", {"spread": "scale_matrix", "stretch": "scaling"}),
    "parameter Entries": (
        "auxiliary_coefficients",
        {"spread": "scale_matrix", "stretch": "scaling"},
    ),
    "family StudentT": ("student_t_family", {}),
    "family Polygon": ("piecewise_linear_density", {"reach": "cauchy_scale"}),
    "contamination NormalOutliers": ("normal_outliers", {"crowd_width": "high_fraction_width"}),
    "contamination WideOutliers": (
        "wide_outliers",
        {"crowd_width": "high_fraction_width", "tail_share": "tail_weight"},
    ),
    "likelihood StudentT": ("student_t_likelihood", {}),
    "parameter AccountChoice": (
        "model_indicator",
        {"log_masses": "log_prior_weights", "flexible": "is_flexible"},
    ),
    "contamination Strays": ("learned_background", {"line": "mean", "reach": "cauchy_scale"}),
    "contamination Clusters": ("outlier_clusters", {}),
    "part Scatter": ("noise_scale", {"floor": "min_scale"}),
    "parameter Spread": ("population_sd", {"least": "resolution"}),
    "parameter Correlation": ("correlation", {"pairs": "correlation_names"}),
    "part OutlyingLevels": ("outlying_levels", {"share": "fraction", "root": "cholesky_factor"}),
    "part Population": ("population", {"pairs": "correlation_names"}),
    "part Crossing": ("cross_information", {"number": "effect_index", "width": "column_count"}),
    "part Likeness": (
        "gaussian_approximation",
        {
            "pull": "coefficient_information",
            "crossings": "cross_information",
            "inlying": "is_inlier",
            "doubtful": "is_multimodal",
        },
    ),
    "term GroupTerm": (
        "group_term",
        {"likeness": "gaussian_approximation", "position": "factor_index"},
    ),
    "part Spec": (
        "spec",
        {"scatter": "noise_scale", "trusted": "trusted_rows", "account": "model_indicator"},
    ),
    "part Curve": ("curve", {"positive": "positive_names", "parts": "formula_targets"}),
    "mean CurveMean": ("curve_mean", {"steps": "difference_steps", "linear": "linear_indices"}),
    "part Search": ("search_summary", {"gross_rows": "gross_error_rows"}),
    "family AnyCount": ("binomial_outliers", {}),
    "family Spikes": ("log_logistic_outliers", {"zeros": "zero_probability"}),
    "family NearlyPoisson": ("overdispersed_poisson", {}),
    "likelihood Response": ("glm_likelihood", {}),
    "mean LinearMean": ("linear_mean", {"step": "step_size"}),
    "term ScatterFormula": ("scale_formula", {}),
    "part NormalScore": ("normal_score", {"of_matrix": "uses_model_matrix"}),
    "term ScatterTrend": ("scale_trend", {}),
    "term Smooth": (
        "smooth",
        {"likeness": "gaussian_approximation", "x": "predictor_name", "at_knots": "basis_at_knots"},
    ),
    "adjustment Autocorrelation": ("autocorrelation", {"doubt": "rejection_threshold"}),
    "term Weights": ("weights", {"typical": "default_weight"}),
    "adjustment CurveErrors": (
        "curve_errors_in_x",
        {"column": "column_index", "true": "true_x_mean", "doubt": "true_x_sd"},
    ),
    "part NoisyPredictor": ("noisy_predictor", {"column": "column_index"}),
    "part Shape": ("standardized_mixture", {"factors": "cholesky_factors"}),
    "adjustment ErrorsInX": (
        "errors_in_x",
        {"noisy": "noisy_predictors", "left_out": "excluded_rows"},
    ),
    "parameter BoundedShare": (
        "bounded_fraction",
        {"ceilings": "max_fractions", "account": "model_indicator"},
    ),
    "contamination Misreported": ("glm_contamination", {}),
    "part ScatterAboveFloor": ("scatter_above_floor", {"floor": "min_scale"}),
}
_TRACE_KEYS = {
    "natural": "constrained_draws",
    "converged": "has_converged",
    "alternatives": "mode_summaries",
    "noise_values": "noise_model_draws",
    "sd_shortfalls": "sandwich_sd_ratios",
}


def migrate_state(state: dict[str, Any]) -> None:
    """Convert ``state`` from format 3 to format 4 in place."""
    trace = _replace_keys(state["trace"], _TRACE_KEYS)
    trace["mode_summaries"] = [
        {"type": "mode_summary", "fields": _replace_keys(mode, {"rejected": "outlier_indices"})}
        for mode in trace["mode_summaries"]
    ]
    trace["noise_model_draws"] = {"mapping": trace.get("noise_model_draws", {})}
    state["trace"] = {"type": "trace", "fields": trace}
    state["diagnostics"] = {"type": "diagnostics", "fields": state.pop("verdict")}
    state["model"] = _migrate_value(state["model"])


def _migrate_value(value: Any) -> Any:
    match value:
        case {"class": tag, "fields": fields}:
            fields = {name: _migrate_value(field) for name, field in fields.items()}
            if tag.startswith("own "):
                return {"user_type": tag.removeprefix("own "), "fields": fields}
            snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", tag.split()[1]).lower()
            key, field_keys = _KEYS.get(tag, (snake_case, {}))
            field_keys = field_keys | {"listed": "is_listed"}
            return {"type": key, "fields": _replace_keys(fields, field_keys)}
        case list():
            return [_migrate_value(entry) for entry in value]
    return value


def _replace_keys(fields: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {keys.get(name, name): value for name, value in fields.items()}
