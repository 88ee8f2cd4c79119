"""`ManyFits`: the fits of all groups, with tables over them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from bayesrobust.api import Fit
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import require_choice, require_probability
from bayesrobust.many.groups import STORED_CI_PROB, GroupFitter, GroupResult
from bayesrobust.many.selection import select_by_fdr
from bayesrobust.numerics.arrays import Array

_MAX_LISTED_GROUPS = 5  # group labels per message


class ManyFits(Mapping[Hashable, Fit]):
    """A mapping from the label of each successfully fitted group to its `Fit`.

    Returned by `fit_many`. Up to 200 MB of draws are stored in total. Any other group is sampled
    again from its seed when its `Fit` is accessed; the summary tables need no draws.

    Attributes
    ----------
    failures : dict
        The error message of each group that could not be fitted.
    seed : int
        The seed that reproduces all of the fits.
    """

    def __init__(
        self,
        fitter: GroupFitter,
        table: pd.DataFrame,
        by: list[str],
        row_indices: dict[Hashable, Array],
        results: Mapping[Hashable, GroupResult | str],
    ) -> None:
        self._fitter, self._table, self._by, self._row_indices = fitter, table, by, row_indices
        ordered = [(key, results[key]) for key in row_indices]
        self._results = {key: result for key, result in ordered if isinstance(result, GroupResult)}
        self.failures = {key: result for key, result in ordered if isinstance(result, str)}
        self.seed = fitter.seed

    def __getitem__(self, key: Hashable) -> Fit:
        if key in self.failures:
            raise KeyError(f"Group {key!r} could not be fitted: {self.failures[key]}")
        table, result = self._table.iloc[self._row_indices[key]], self._results[key]
        if result.trace is None:
            return self._fitter.fit(key, table)
        return Fit(self._fitter.build_model(key, table), result.trace, result.diagnostics)

    def __contains__(self, key: object) -> bool:
        return key in self._results

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def summary(self, ci_prob: float = STORED_CI_PROB) -> pd.DataFrame:
        """Concatenate every group's `Fit.summary`, indexed by group and parameter."""
        require_probability("ci_prob", ci_prob)
        tables = [
            result.summary if ci_prob == STORED_CI_PROB else self[key].summary(ci_prob)
            for key, result in self._results.items()
        ]
        return pd.concat(tables, keys=self._build_index(self), names=[*self._by, "parameter"])

    def select_effects(self, term: str, fdr: float = 0.05) -> pd.DataFrame:
        """Select the groups in which a coefficient is not zero, at a false discovery rate.

        This is Benjamini and Hochberg's procedure, applied to each group's two-sided posterior
        tail probability at zero. It assumes a weak prior on the coefficient, such as the default.

        Parameters
        ----------
        term : str
            A coefficient, named as in `params`.
        fdr : float, default 0.05
            The bound on the expected fraction of selected groups whose coefficient is zero.

        Returns
        -------
        DataFrame
            One row per group, with the columns mean, sd, lower, upper, p_value, q_value (the least
            ``fdr`` that selects the group) and selected. A group that failed, lacks the term or did
            not converge has no p_value, and is not selected.

        Examples
        --------
        >>> import bayesrobust as br
        >>> data = br.datasets.load("line60").assign(site=["north", "south"] * 30)
        >>> br.fit_many("y ~ x", data, "site", seed=1).select_effects("x")["selected"].tolist()
        [True, True]
        """
        require_choice("term", term, self.params.columns.tolist())
        require_probability("fdr", fdr)
        columns = ["mean", "sd", "lower", "upper"]
        rows = np.full((len(self._row_indices), len(columns) + 1), np.nan)
        for row, key in zip(rows, self._row_indices, strict=True):
            result = self._results.get(key)
            if result and term in (terms := result.summary.index[: len(result.p_values)]):
                row[:-1] = result.summary.loc[term, columns]
                if result.diagnostics.converged:
                    row[-1] = result.p_values[terms.get_loc(term)]
        table = pd.DataFrame(rows, self._build_index(self._row_indices), [*columns, "p_value"])
        return table.assign(**select_by_fdr(table["p_value"], fdr))

    @property
    def params(self) -> pd.DataFrame:
        """The posterior means of the coefficients; NaN where a group lacks a term."""
        means = [
            result.summary["mean"].iloc[: len(result.p_values)].to_dict()
            for result in self._results.values()
        ]
        return pd.DataFrame(means, self._build_index(self))

    @property
    def outlier_probability(self) -> pd.Series:
        """Each row's outlier probability; NaN where the row was dropped or its group failed."""
        probability = np.full(len(self._table), np.nan)
        for key, result in self._results.items():
            probability[self._row_indices[key]] = result.outlier_probability
        return pd.Series(probability, self._table.index, name="outlier_probability")

    @property
    def diagnostics(self) -> pd.DataFrame:
        """The main fields of `Fit.diagnostics`, with one row per group."""
        fields = ("converged", "trustworthy", "min_ess", "max_r_hat", "seed", "messages")
        records = [result.diagnostics for result in self._results.values()]
        columns = {field: [getattr(record, field) for record in records] for field in fields}
        return pd.DataFrame(columns, self._build_index(self))

    def _build_index(self, keys: Iterable[Hashable]) -> pd.Index:
        if len(self._by) > 1:
            return pd.MultiIndex.from_tuples(list(keys), names=self._by)
        return pd.Index(list(keys), name=self._by[0], tupleize_cols=False)

    def describe_problems(self) -> list[str]:
        """Describe the groups that did not converge, and those that have no fit."""
        problems = []
        unconverged_keys = [
            key for key, result in self._results.items() if not result.diagnostics.converged
        ]
        if unconverged_keys:
            problems.append(
                f"NOT CONVERGED in {len(unconverged_keys):,} of {len(self):,} groups: "
                f"{describe_choices(unconverged_keys, _MAX_LISTED_GROUPS)}. "
                "Do not use their estimates; see .diagnostics."
            )
        if self.failures:
            problems.append(
                f"No fit for {len(self.failures):,} of {len(self._row_indices):,} groups: "
                f"{describe_choices(self.failures, _MAX_LISTED_GROUPS)}. "
                "The reasons are in .failures."
            )
        return problems

    def __repr__(self) -> str:
        notes = self.describe_problems()
        if keys := [key for key, result in self._results.items() if result.diagnostics.cautions]:
            labels = describe_choices(keys, _MAX_LISTED_GROUPS)
            notes.append(f"Cautions on {labels}: see .diagnostics.")
        if ungrouped_count := len(self._table) - sum(map(len, self._row_indices.values())):
            notes.append(
                f"Dropped {ungrouped_count:,} of {len(self._table):,} rows with no group label."
            )
        subject = getattr(self._fitter.formula, "__name__", self._fitter.formula)
        lines = [f"{len(self):,} fits of {subject} by {', '.join(self._by)}"]
        lines += [f"- {note}" for note in notes]
        return "\n".join([*lines, self.params.to_string(max_rows=10, max_cols=10)])
