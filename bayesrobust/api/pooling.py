"""`pool_fits`, which combines fits of one model to multiply imputed tables."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.api.posterior_fit import Fit
from bayesrobust.data import describe_rows
from bayesrobust.errors import InputError
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.present.content import (
    MAX_OVERVIEW_TERMS,
    build_estimates_table,
    build_ratio_tables,
    describe_likelihood,
    describe_model,
)
from bayesrobust.render.tables import Overview, format_count
from bayesrobust.render.text import render_overview_text
from bayesrobust.results.derived import evaluate_expressions
from bayesrobust.results.pooling import apply_rubins_rules, stack_draws
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.quantities import summarize_quantities
from bayesrobust.results.verdict import Diagnostics

_OVERVIEW_CI_PROB = 0.95


def pool_fits(fits: Iterable[Fit]) -> PooledFit:
    """Pool fits of one model to multiply imputed tables, by Rubin's rules.

    Parameters
    ----------
    fits : list of Fit
        Two or more fits with the same formula, options and rows: one for each imputed table.

    Returns
    -------
    PooledFit

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60")
    >>> tables = [data.assign(x=[value, *data.x[1:]]) for value in (0.1, 0.4, 0.2)]
    >>> pooled = br.pool_fits([br.fit("y ~ x", table, seed=1) for table in tables])
    >>> pooled.params.index.tolist()
    ['Intercept', 'x']
    """
    if isinstance(fits, Mapping) or not isinstance(fits, Iterable):
        raise InputError(f"fits must be a list of fits, not a {type(fits).__name__}.")
    fits = tuple(fits)
    for index, fit in enumerate(fits):
        if not isinstance(fit, Fit):
            raise InputError(f"fits[{index}] must be a Bayesian fit, not a {type(fit).__name__}.")
    if len(fits) < 2:
        raise InputError(f"pool_fits needs a fit for each of 2 or more tables; got {len(fits)}.")
    first_model = _describe_model_parts(fits[0])
    for index, fit in enumerate(fits[1:], 1):
        for part, value in _describe_model_parts(fit).items():
            if value != first_model[part]:
                raise InputError(
                    f"fits[0] and fits[{index}] differ in their {part}: {first_model[part]!r} and "
                    f"{value!r}. Fit the same model to each imputed table."
                )
        if not fit.design.labels.equals(fits[0].design.labels):
            raise InputError(
                f"fits[0] and fits[{index}] use different rows ({fits[0].design.n:,} and "
                f"{fit.design.n:,}), or another order. Imputed tables must share one index."
            )
    return PooledFit(fits)


def _describe_model_parts(fit: Fit) -> dict[str, Any]:
    """Describe what the user chose. Defaults that adapt to the data may differ among fits."""
    settings, curve = fit.settings, fit.settings.curve
    return {
        "formula": "".join(fit.design.formula.split()),
        "curve": curve and (curve.name, curve.fixed),
        "likelihood": describe_likelihood(settings.likelihood),
        "coefficients": fit.spec.coefficient_names,
        "options": fit.design.options | {"scatter": settings.scatter},
        "priors": "flat"
        if settings.flat_coefficients
        else repr(sorted(dict(settings.priors).items())),
    }


class PooledFit:
    """Fits of one model to multiply imputed tables. Returned by `pool_fits`.

    Estimates are those of the mixed draws. Standard deviations and intervals follow Rubin's rules,
    which also allow for the finite number of imputations.

    Attributes
    ----------
    fits : tuple of Fit
        One for each imputed table.
    """

    def __init__(self, fits: Sequence[Fit]) -> None:
        self.fits = tuple(fits)
        self.design, self.spec, self.settings = fits[0].design, fits[0].spec, fits[0].settings

    @property
    def params(self) -> pd.Series:
        """The posterior means of the coefficients, averaged over the imputations."""
        return _average_series([fit.params for fit in self.fits])

    @property
    def outlier_probability(self) -> pd.Series:
        """Each row's outlier probability, averaged over the imputations."""
        return _average_series([fit.outlier_probability for fit in self.fits])

    @property
    def outliers(self) -> pd.Index:
        """The labels of the rows whose `outlier_probability` is above one half."""
        return self.design.index[self.outlier_probability.to_numpy() > OUTLIER_THRESHOLD]

    @property
    def draws(self) -> pd.DataFrame:
        """The mixed draws of the parameters of `summary`, indexed by (imputation, draw)."""
        labels, draws = self._collect_parameter_draws()
        index = pd.MultiIndex.from_product(
            map(range, draws.shape[:2]), names=["imputation", "draw"]
        )
        return pd.DataFrame(np.concatenate(draws), index, labels)

    def _collect_parameter_draws(self) -> tuple[pd.Index, Array]:
        """Return the labels of the parameters that every fit has, and their stacked draws."""
        tables = []
        for fit in self.fits:
            layout = fit.spec.layout
            columns = np.r_[*(layout.slices[p.name] for p in layout.parameters if p.is_listed)]
            tables.append(pd.DataFrame(fit.draws[:, columns], columns=fit.summary().index))
        labels = pd.concat([table.head(1) for table in tables], join="inner").columns
        return labels, stack_draws([table[labels].to_numpy() for table in tables])

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Summarize the coefficients, followed by the other parameters that every fit has.

        Parameters
        ----------
        ci_prob : float, default 0.95
            Probability of the equal-tailed interval.

        Returns
        -------
        DataFrame
            The columns of `Fit.summary`, with the total ess and the largest r_hat of the fits, and
            missing_information: the fraction of each variance that is due to the missing values.
        """
        labels, draws = self._collect_parameter_draws()
        pooled = apply_rubins_rules(draws, labels, ci_prob)
        by_parameter = pd.concat(fit.summary().loc[labels] for fit in self.fits).groupby(level=0)
        table = by_parameter.agg({"mean": "mean", "ess": "sum", "r_hat": "max"})
        table = pooled.join(table)[["mean", "sd", "lower", "upper", "ess", "r_hat"]]
        log_ratios = [fit._compute_log_ratios() for fit in self.fits]
        for ratio_name in log_ratios[0]:
            name = ratio_name.replace(" ", "_")
            draws = stack_draws([values[ratio_name] for values in log_ratios])
            limits = apply_rubins_rules(draws, self.params.index, ci_prob)[["lower", "upper"]]
            limits.insert(0, "median", np.median(draws, axis=(0, 1)))
            with np.errstate(over="ignore"):
                table[[name, f"{name}_lower", f"{name}_upper"]] = np.exp(limits)
        return table.join(pooled["missing_information"])

    def derive(
        self,
        expression: str | Sequence[str] | Mapping[str, str],
        ci_prob: float = 0.95,
        context: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Summarize expressions of the parameters.

        Parameters
        ----------
        expression, ci_prob, context
            As in `Fit.derive`.

        Returns
        -------
        DataFrame
            The columns of `Fit.derive`, and missing_information.
        """
        values = [
            evaluate_expressions(
                fit.draws,
                fit.spec.get_labels(fit.design),
                expression,
                {**fit.design.context, **(context or {})},
            )
            for fit in self.fits
        ]
        labels, draws = values[0].columns, stack_draws([part.to_numpy() for part in values])
        table = summarize_quantities(np.concatenate(draws), labels, ci_prob)
        pooled = apply_rubins_rules(draws, labels, ci_prob)
        pooled["sd"] = np.where(table["sd"].isna(), np.nan, pooled["sd"])  # the mean is unstable
        return table.assign(**{name: column.to_numpy() for name, column in pooled.items()})

    def predict(
        self, new: Any = None, kind: str = "mean", ci_prob: float = 0.95, *, groups: bool = True
    ) -> pd.DataFrame:
        """Predict the response, with an equal-tailed interval.

        Parameters
        ----------
        new, kind, ci_prob, groups
            As in `Fit.predict`. By default each fit predicts the rows of its own imputed table.

        Returns
        -------
        DataFrame
            The columns of `Fit.predict`. A row is extrapolated if it is so for any fit.
        """
        tables = [fit.predict(new, kind, ci_prob, groups=groups) for fit in self.fits]
        table = tables[0].assign(
            mean=np.mean([table["mean"] for table in tables], axis=0),
            extrapolated=np.any([table["extrapolated"] for table in tables], axis=0),
        )
        predictors = [Predictor(fit.posterior, new, fit.seed, kind, groups) for fit in self.fits]
        draws = [fit.get_predictive_draws(kind) for fit in self.fits]
        draw_count = len(predictors[0].thin_draws(min(draws, key=len)))
        iterators = [
            predictor.iter_draws(thin_evenly(part, draw_count))
            for predictor, part in zip(predictors, draws, strict=True)
        ]
        limits, indices = (
            np.full((len(table), 2), np.nan),
            np.flatnonzero(predictors[0].design.row_mask),
        )
        # The interleaved iterators restore NumPy's error state out of order; this resets it.
        with np.errstate():
            for blocks in zip(*iterators, strict=True):
                pooled = apply_rubins_rules(np.stack([block[2] for block in blocks]), None, ci_prob)
                limits[indices[blocks[0][0]]] = pooled[["lower", "upper"]]
        return table.assign(lower=limits[:, 0], upper=limits[:, 1])

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """The worst convergence statistics of the fits, and the messages of the worst fit."""
        results = [fit.diagnostics for fit in self.fits]
        worst = max(results, key=lambda result: (not result.converged, len(result.cautions)))
        cautions = list(self._iter_cautions(results.index(worst)))
        ending = "but read the cautions before you trust them" if cautions else "with no cautions"
        headline = f"All {len(results)} fits converged, {ending}."
        if failure_count := sum(not result.converged for result in results):
            headline = f"{worst.headline} This applies to {failure_count} of {len(results)} fits."
        return replace(
            worst,
            headline=headline,
            cautions=tuple(cautions),
            notes=(*self._iter_imputation_notes(), *worst.notes),
            min_ess=min(result.min_ess for result in results),
            min_tail_ess=min(result.min_tail_ess for result in results),
            max_r_hat=max(result.max_r_hat for result in results),
            divergences=sum(result.divergences for result in results),
        )

    def _iter_cautions(self, worst_index: int) -> Iterator[str]:
        if all(fit.design.table.equals(self.design.table) for fit in self.fits):
            yield (
                "The tables are identical in the columns that the model uses. If values were "
                "imputed there, the intervals are too narrow: draw them at random for each table."
            )
        elif len(outliers := self.outliers):
            yield (
                f"The fits reject {describe_rows(outliers)}, but most imputers do not, so outliers "
                "bias the imputed values. Drop pooled.outliers from the table and impute again."
            )
        if cautions := self.fits[worst_index].diagnostics.cautions:
            count = sum(bool(fit.diagnostics.cautions) for fit in self.fits)
            yield f"Cautions apply to {count} of the fits. Those of fits[{worst_index}] follow."
            yield from cautions

    def _iter_imputation_notes(self) -> Iterator[str]:
        """Advise one imputation per percent of missing information (White et al. 2011)."""
        fraction = self.summary()["missing_information"][self.params.index].max()
        if (count := math.ceil(100 * fraction)) > len(self.fits):
            yield (
                f"Up to {fraction:.0%} of the information is missing. The intervals allow for "
                f"having {len(self.fits)} imputations; about {count} would make them reproducible."
            )

    def _build_overview(self, max_terms: int | None) -> Overview:
        summary = self.summary(_OVERVIEW_CI_PROB).loc[self.params.index]
        shown = summary.iloc[:max_terms]
        hidden_count = len(summary) - len(shown)
        note = (
            f"{format_count(hidden_count, 'more coefficient')} in summary()."
            if hidden_count
            else ""
        )
        estimates = build_estimates_table("Coefficients", shown, _OVERVIEW_CI_PROB, note)
        estimates = replace(
            estimates,
            header=[*estimates.header, "missing information"],
            rows=[
                [*row, f"{fraction:.0%}"]
                for row, fraction in zip(estimates.rows, shown["missing_information"], strict=True)
            ],
        )
        ratios = build_ratio_tables(
            self.fits[0], shown.drop(columns="missing_information"), _OVERVIEW_CI_PROB
        )
        lines = [
            describe_model(self.fits[0].posterior, self.settings),
            f"{len(self.fits)} imputations, pooled by Rubin's rules",
        ]
        return Overview(self.diagnostics, self.design.formula, lines, [estimates, *ratios])

    def __repr__(self) -> str:
        return render_overview_text(self._build_overview(MAX_OVERVIEW_TERMS))

    def _repr_html_(self) -> str:
        from bayesrobust.render.html import render_overview_html

        return render_overview_html(self._build_overview(None))


def _average_series(series: Sequence[pd.Series]) -> pd.Series:
    return pd.Series(np.mean(series, axis=0), series[0].index, name=series[0].name)
