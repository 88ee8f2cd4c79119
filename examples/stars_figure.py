"""Draw docs/images/stars.png, the README's opening figure."""

from pathlib import Path

import matplotlib.pyplot as plt

import bayesrobust as br
from bayesrobust.plots.style import VERMILION, add_legend_below

FORMULA = "log_light ~ log_te"

stars = br.datasets.load("stars").sort_values("log_te")
fit = br.fit(FORMULA, stars, seed=1)
least_squares = br.estimate(FORMULA, stars, "ols").predict()["mean"]

figure, ax = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
fit.plot(ax=ax)
ax.plot(stars["log_te"], least_squares, "--", color=VERMILION, label="Least squares")
giants = stars.loc[fit.outliers].mean()
ax.text(giants["log_te"] + 0.03, giants["log_light"], "four giants", color=VERMILION)
ax.set(xlabel="log surface temperature", ylabel="log light intensity")
ax.set_title("47 stars of the cluster CYG OB1", loc="left")
add_legend_below(ax)
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "stars.png", dpi=130)
