"""Names of the linear predictors that terms add to, other than the parameters of a curve."""

MEAN = "mean"
LOG_SCALE = "log_scatter"


def qualify_label(predictor: str, label: str) -> str:
    """Prefix a term's `label` with its `predictor`, as in "vmax:x", unless that is the mean."""
    if predictor == MEAN:
        return label
    prefix = "log_sigma" if predictor == LOG_SCALE else predictor
    return prefix if label == "Intercept" else f"{prefix}:{label}"
