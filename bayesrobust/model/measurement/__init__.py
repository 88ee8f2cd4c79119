"""The measurement model: noise scale, errors in predictors and autocorrelation."""
