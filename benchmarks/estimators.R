# Time lmrob on a table of doubles, stored by column with the response last.
# Usage: Rscript estimators.R FILE ROWS REPEATS. Prints JSON.
suppressMessages(library(robustbase))
arguments <- commandArgs(trailingOnly = TRUE)
values <- readBin(arguments[1], "double", file.size(arguments[1]) / 8)
table <- as.data.frame(matrix(values, nrow = as.integer(arguments[2])))
names(table)[ncol(table)] <- "y"

set.seed(0)
seconds <- Inf
for (i in seq_len(as.integer(arguments[3]))) {
  seconds <- min(seconds, system.time(fit <- lmrob(y ~ ., table))[["elapsed"]])
}
cat(jsonlite::toJSON(
  list(seconds = seconds, params = unname(coef(fit)), se = unname(sqrt(diag(vcov(fit))))),
  auto_unbox = TRUE, digits = NA
))
