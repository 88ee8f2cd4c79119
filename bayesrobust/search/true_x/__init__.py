"""The distribution of predictors that are measured with error."""
