"""The rows that leave-one-out cross-validation refits, and the notes that report them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayesrobust.data import describe_rows
from bayesrobust.numerics.arrays import Array
from bayesrobust.progress import Progress
from bayesrobust.render.tables import format_count
from bayesrobust.results.outlier_folds import Resolver, score_fold
from bayesrobust.results.refit import compute_exact_loo_log_density
from bayesrobust.results.result import Result

_MAX_LISTED_REFITS = 10  # rows named in the note on refits
# More outliers than this determine their density so well that leaving one out hardly changes it.
_MAX_REFITTED_OUTLIERS = 200


@dataclass(frozen=True)
class RefitPlan:
    """The rows that importance sampling cannot score.

    Attributes
    ----------
    outliers : array of row indices
        The possible outliers, which are refitted from scratch in `fold_count` folds. It is
        empty if they are so many that importance sampling scores them.
    high_k_rows : array of row indices
        The other rows with a Pareto k above ``good_k``, highest first. The first ``max_refits``
        are refitted singly.
    """

    outliers: Array
    high_k_rows: Array
    good_k: float
    max_refits: int

    @classmethod
    def from_pareto_k(cls, outliers: Array, k: Array, good_k: float, max_refits: int) -> Self:
        if len(outliers) > max(_MAX_REFITTED_OUTLIERS, max_refits):
            outliers = outliers[:0]
        rows = np.setdiff1d(np.flatnonzero(k > good_k), outliers)
        return cls(outliers, rows[np.argsort(-k[rows], kind="stable")], good_k, max_refits)

    @property
    def fold_count(self) -> int:
        return min(self.max_refits, len(self.outliers))

    def compute_scores(self, fit: Result, starts: Array, resolve: Resolver, bar: Progress) -> Array:
        """Compute each row's log predictive density; NaN where it has no successful refit."""
        scores, single_rows = np.full(fit.design.n, np.nan), self.high_k_rows[: self.max_refits]
        bar.start_stage("Refitting", self.fold_count + len(single_rows))
        for start in range(self.fold_count):
            fold = self.outliers[start :: self.fold_count]
            scores[fold] = score_fold(fit, resolve, fold, len(self.outliers))
            bar.add_steps()
        for row in single_rows.tolist():
            scores[row] = compute_exact_loo_log_density(fit, starts, row)
            bar.add_steps()
        return scores

    def describe_successes(self, labels: pd.Index, is_refitted: Array) -> Iterator[str]:
        folds = format_count(self.fold_count, "fold")
        for reason, rows in (
            (f"from scratch in {folds}, as possible outliers", self.outliers),
            (f"exactly, for a Pareto k above {self.good_k:.2g}", self.high_k_rows),
        ):
            if len(refitted := labels[np.sort(rows[is_refitted[rows]])]):
                yield f"Refitted {reason}: {describe_rows(refitted, _MAX_LISTED_REFITS)}."

    def find_unreliable_rows(self, is_refitted: Array) -> Array:
        rows = np.union1d(self.outliers, self.high_k_rows)
        return rows[~is_refitted[rows]]

    def describe_unreliable_rows(self, labels: pd.Index) -> str:
        required_count = max(len(self.high_k_rows), 0 if self.max_refits else len(self.outliers))
        reason = "The model could not be refitted reliably without them; tighter priors may help."
        if required_count > self.max_refits:
            reason = (
                f"Refits stop at max_refits={self.max_refits}; pass max_refits={required_count} "
                "to refit all."
            )
        return (
            f"The elpd is unreliable, and probably too high, in {describe_rows(labels)}, which "
            f"may be outliers or have a Pareto k above {self.good_k:.2g}. {reason}"
        )
