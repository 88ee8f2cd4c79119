"""The table that `Fit.compare` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DISPLAY_OPTIONS: dict[str, Any] = {"max_rows": 60, "float_format": "{:.4g}".format}
_MAX_DISPLAYED_LABELS = 5  # entries of a "rejected" cell, including the ellipsis


class Comparison(pd.DataFrame):
    """Posterior and frequentist estimates, as a DataFrame indexed by term and method.

    ============  ==========================================================================
    estimate      the posterior mean, or the point estimate
    lower, upper  the credible or confidence interval
    shift         the estimate minus the posterior mean, in posterior standard deviations
    disagrees     whether the estimate lies outside the posterior's interval
    n_rejected    the number of rows that the method rejects as outliers
    n_disputed    the number of rows rejected by the method or by the posterior, but not both
    converged     whether the iteration, or the sampler, converged
    rejected      the labels of the rejected rows
    ============  ==========================================================================

    ``attrs["notes"]`` lists the parts of the model that the frequentist fits ignore.
    """

    def plot(self, ax: Axes | None = None, *, term: str | None = None) -> Axes:
        """Plot every method's interval for the coefficient ``term``.

        The default ``term`` is the slope with the largest absolute ``shift``.
        """
        from bayesrobust.plots.comparison import plot_comparison

        return plot_comparison(self, ax, term)

    def __repr__(self) -> str:
        return "\n".join(
            [self._truncate_labels().to_string(**_DISPLAY_OPTIONS), *self.attrs.get("notes", ())]
        )

    def _repr_html_(self) -> str:
        from bayesrobust.render.html import render_template

        return render_template(
            "frame.html",
            table=self._truncate_labels().to_html(**_DISPLAY_OPTIONS),
            notes=self.attrs.get("notes", ()),
        )

    def _truncate_labels(self) -> pd.DataFrame:
        """Return a copy for display, with long lists in ``rejected`` truncated."""
        if "rejected" not in self:
            return pd.DataFrame(self)
        limit = _MAX_DISPLAYED_LABELS
        truncated = [
            [*labels[: limit - 1], "..."] if len(labels) > limit else labels
            for labels in self["rejected"]
        ]
        return self.assign(rejected=truncated)
