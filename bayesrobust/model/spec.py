"""The model specification, from which every backend builds its computation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.errors import InputError
from bayesrobust.model.columns import LIKELIHOOD_WEIGHT, Columns, Moments
from bayesrobust.model.contamination import Contamination
from bayesrobust.model.contamination.candidate_models import ModelIndicator
from bayesrobust.model.layout import Layout
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.measurement.noise_scale import NoiseScale
from bayesrobust.model.noise import Component
from bayesrobust.model.noise.two_piece import TwoPieceNormal
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.probability_cap import ProbabilityCap
from bayesrobust.model.serial import ROW_INDICES, Serial, iter_arrays
from bayesrobust.model.terms import LOG_SCALE, MEAN, Mean, Term
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import gather_columns

# The key in ``values`` of the precomputed mean of all rows, if it cannot be computed by row.
_ALL_ROWS_MEAN_KEY = "mean of all rows"


@dataclass(frozen=True)
class RowKind:
    """The properties that determine the form of a row's density.

    Attributes
    ----------
    censoring_side : int
        0 for an observed value, -1 for an upper limit, and +1 for a lower limit.
    is_trusted : bool
        Whether the row is known to be an inlier.
    """

    censoring_side: int = 0
    is_trusted: bool = False


@dataclass(frozen=True, eq=False)
class Spec(Serial):
    """An immutable model specification with all defaults resolved.

    The methods accept parameter ``values`` as NumPy arrays, taped arrays or PyTensor variables.

    Attributes
    ----------
    mean : Mean
        The regression function and its coefficients.
    terms : tuple of Term
        Additive terms of the mean, of a curve parameter, of the log scale, or of a family's field.
    noise_scale : NoiseScale
        The inlier standard deviation.
    adjustment : Adjustment or None
        Conditions the inlier moments on predictors measured with error, or on earlier rows.
    likelihood : Likelihood
        Supplies the components of a row's density.
    noise_parameters : tuple of Parameter
        The parameters of ``likelihood``.
    contamination : tuple of Contamination
        Rules that add outlier components, applied in order.
    trusted_rows : array
        The indices of the rows that cannot be outliers.
    model_indicator : ModelIndicator or None
        Selects a candidate model of the outliers, if there are several.
    probability_cap : ProbabilityCap or None
        Bounds the outlier probability of rows in a long tail or at a point mass.
    is_calibrated : bool
        Whether the coefficients are reported with a sandwich covariance.
    has_likelihood_weights : bool
        Whether ``weights=`` multiplies each row's log likelihood, as it does under a link.
    """

    mean: Mean
    terms: tuple[Term, ...]
    noise_scale: NoiseScale
    adjustment: Adjustment | None
    likelihood: Likelihood
    noise_parameters: tuple[Parameter, ...]
    contamination: tuple[Contamination, ...]
    trusted_rows: Array = field(metadata=ROW_INDICES)
    model_indicator: ModelIndicator | None = None
    probability_cap: ProbabilityCap | None = None
    is_calibrated: bool = False
    has_likelihood_weights: bool = False

    def __post_init__(self) -> None:
        has_scale = self.noise_scale.sigma or not self.likelihood.is_additive
        predictors = [MEAN, LOG_SCALE] if has_scale else [MEAN]
        predictors += [*self.mean.predictors, *self.likelihood.predictor_names]
        for term in self.terms:
            if term.predictor not in predictors:
                raise InputError(
                    f"{type(term).__name__} adds to {term.predictor!r}, but this model's "
                    f"predictors are {', '.join(predictors)}."
                )
        for array in iter_arrays(self):
            array.flags.writeable = False

    @property
    def coefficient_names(self) -> list[str]:
        return list(self.mean.coefficients.terms)

    @property
    def ratio_name(self) -> str:
        """The name of ``exp(coefficient)``, or "". A curve's parameters are not log ratios."""
        return self.likelihood.ratio_name if self.mean.is_linear else ""

    @property
    def needs_inlier_model(self) -> bool:
        """Whether the reported coefficients come from a second, plain fit to the inliers."""
        is_plain = self.likelihood.has_plain_inliers and self.probability_cap is None
        return self.is_calibrated and not is_plain

    @property
    def primary_parameters(self) -> list[Parameter]:
        """The parameters of the inlier regression, without those of outliers or of true x."""
        adjustment = self.adjustment
        return [
            self.mean.coefficients,
            *filter(None, [self.noise_scale.sigma]),
            *(parameter for term in self.terms if term.is_primary for parameter in term.parameters),
            *(adjustment.parameters if adjustment and adjustment.is_primary else ()),
        ]

    @cached_property
    def layout(self) -> Layout:
        adjustment, parameters = self.adjustment, self.primary_parameters
        parameters += adjustment.parameters if adjustment and not adjustment.is_primary else ()
        parameters += [p for term in self.terms if not term.is_primary for p in term.parameters]
        parameters += self.noise_parameters
        parameters += filter(None, [self.model_indicator])
        return Layout(parameters + [p for rule in self.contamination for p in rule.parameters])

    @property
    def is_primary(self) -> Array:
        """A mask over the entries that summaries list, true for those of primary parameters."""
        primary = self.primary_parameters
        listed = [p for p in self.layout.parameters if p.is_listed]
        return np.repeat([p in primary for p in listed], [p.size for p in listed])

    @property
    def groups(self) -> list[GroupTerm]:
        return [term for term in self.terms if isinstance(term, GroupTerm)]

    @cached_property
    def per_row_names(self) -> list[str]:
        """The names of parameters with an entry for each fitted row."""
        return [parameter.name for parameter in self.layout.parameters if parameter.dim == "row"]

    @property
    def priors(self) -> dict[str, str]:
        """A description of each prior in the user's units, by its key in ``priors=``."""
        return {
            k: prior for p in self.layout.parameters for k, prior in p.describe_priors().items()
        }

    def get_coords(self, design: Design) -> dict[str, Sequence[Any]]:
        coords = {p.dim: p.coords for p in self.layout.parameters if p.dim}
        for term in self.terms:
            coords |= term.get_coords(design)
        return coords

    def get_labels(self, design: Design) -> list[str]:
        """Return a label for each entry of the layout."""
        coords = self.get_coords(design)
        return [
            k for p in self.layout.parameters for k in p.get_labels(coords.get(p.dim or "", ()))
        ]

    def build_columns(self, design: Design, fitted: bool) -> Columns:
        """Build the per-row arrays that the model reads. ``fitted`` is false for new rows."""
        columns = self.build_inlier_columns(design, fitted)
        return columns | self.build_outlier_columns(design) if fitted else columns

    def build_inlier_columns(self, design: Design, fitted: bool) -> Columns:
        """Build the columns of the response, the mean, the terms and any adjustment."""
        columns = {"position": np.arange(design.n), "observed": design.y}
        columns |= self.mean.build_columns(design, fitted)
        columns["y"] = design.y - columns["baseline"]
        if design.yerr is not None:
            columns["error"] = design.yerr
        if design.yerr_asymmetry is not None:
            columns["asymmetry"] = design.yerr_asymmetry
        if design.trials is not None:
            columns["trials"] = design.trials
        if self.has_likelihood_weights and fitted and design.weights is not None:
            # A calibrated model counts each row as one observation, whatever the weights' unit.
            unit = design.weights.mean() if self.is_calibrated else 1.0
            columns[LIKELIHOOD_WEIGHT] = design.weights / unit
        for term in self.terms:
            columns |= term.columns(design, fitted)
        if self.adjustment is not None:
            columns |= self.adjustment.build_columns(design, fitted, columns)
        return columns

    def build_outlier_columns(self, design: Design) -> Columns:
        """Build the columns of the contamination rules, which only the fitted rows have."""
        columns: Columns = {}
        for rule in self.contamination:
            columns |= rule.build_columns(design)
        return columns

    def group_rows_by_kind(self, design: Design, rows: Array) -> list[tuple[RowKind, Array]]:
        """Partition the indices ``rows`` of fitted rows by `RowKind`."""
        # The code of a kind is 3 * is_trusted + censoring_side + 1.
        codes = (
            np.ones(design.n, int) if design.censored is None else design.censored.astype(int) + 1
        )
        codes[self.trusted_rows] += 3
        codes = codes[rows]
        return [
            (RowKind(code % 3 - 1, code >= 3), rows[codes == code])
            for code in np.flatnonzero(np.bincount(codes)).tolist()
        ]

    @property
    def candidate_count(self) -> int:
        return self.model_indicator.candidate_count if self.model_indicator else 1

    def find_candidate_index(self, theta: Array) -> int:
        """Return the index of the candidate model at the unconstrained point ``theta``."""
        if self.model_indicator is None:
            return 0
        values = self.layout.constrain(theta[None])[0]
        return int(self.model_indicator.compute_candidate_index(values).item())

    def apply_model_indicator(self, values: Values) -> Values:
        """Return ``values`` updated by `ModelIndicator.compute_gated_values`, if it applies."""
        gated = self.model_indicator.compute_gated_values(values) if self.model_indicator else {}
        return values | gated

    def prepare_values(self, values: Values, columns: Columns) -> Values:
        """Return ``values`` with the derived values that all rows in ``columns`` share."""
        values = self.apply_model_indicator(values)
        values |= self.likelihood.compute_derived_values(values)
        if not self.mean.is_rowwise:
            # An adjustment may also need the curve at shifted predictor values.
            column_overrides = {_ALL_ROWS_MEAN_KEY: {}, **columns.get("nearby", {})}
            values |= {
                name: self.compute_mean(values, columns | override)
                for name, override in column_overrides.items()
            }
        return values | (self.adjustment.compute_derived_values(values) if self.adjustment else {})

    def compute_predictor(self, name: str, values: Values, columns: Columns) -> Tensor:
        """Sum the terms' contributions to the predictor ``name``; return None if there are none."""
        contributions = (term.compute_contribution(name, values, columns) for term in self.terms)
        parts = [part for part in contributions if part is not None]
        return sum(parts[1:], parts[0]) if parts else None

    def compute_mean(self, values: Values, columns: Columns) -> Tensor:
        """Compute the mean minus ``columns["baseline"]``, before any adjustment."""
        if _ALL_ROWS_MEAN_KEY in values:
            return gather_columns(values[_ALL_ROWS_MEAN_KEY], columns["position"])
        sums = {
            name: self.compute_predictor(name, values, columns)
            for name in (MEAN, *self.mean.predictors)
        }
        term_sum = sums.pop(MEAN)
        mean = self.mean.compute_deviation(
            values, columns, {k: v for k, v in sums.items() if v is not None}
        )
        return mean if term_sum is None else mean + term_sum

    def compute_family_fields(self, values: Values, columns: Columns) -> Values:
        """Compute the inlier family's fields that come from terms, such as a zero's logit."""
        names = self.likelihood.predictor_names
        return {name: self.compute_predictor(name, values, columns) for name in names}

    def compute_mean_response(self, values: Values, columns: Columns, eta: Array) -> Array:
        """Compute an inlier's expected response at predictor ``eta``; for a binomial, per trial."""
        if self.likelihood.is_mean_inverse_link:
            return self.likelihood.compute_mean_response(eta)
        family = self.likelihood.get_inlier_family(
            values | self.compute_family_fields(values, columns)
        )
        log_scale = self.compute_predictor(LOG_SCALE, values, columns)
        scale = self.noise_scale.compute_total_sd(values, columns, log_scale)
        return family.with_scale(scale).compute_mean(eta)

    def compute_moments(self, values: Values, columns: Columns) -> Moments:
        """Compute the inlier mean and standard deviation, including any adjustment."""
        if self.adjustment is None:
            return self._compute_unadjusted_moments(values, columns)
        return self.adjustment.adjust_moments(
            values, columns, partial(self._compute_unadjusted_moments, values)
        )

    def _compute_unadjusted_moments(self, values: Values, columns: Columns) -> Moments:
        log_scale_offset = self.compute_predictor(LOG_SCALE, values, columns)
        if "asymmetry" in columns:
            scale, asymmetry = self.noise_scale.compute_asymmetric_sd(
                values, columns, log_scale_offset
            )
            return Moments(self.compute_mean(values, columns), scale, asymmetry=asymmetry)
        return Moments(
            self.compute_mean(values, columns),
            self.noise_scale.compute_total_sd(values, columns, log_scale_offset),
        )

    def build_components(
        self, values: Values, columns: Columns, moments: Moments, kind: RowKind
    ) -> list[Component]:
        """Build the mixture for rows of one ``kind``: the inlier component, then any others."""
        row_values = {
            k: gather_columns(values[k], columns["position"])
            for k in self.per_row_names
            if k in values
        }
        if "trials" in columns:
            row_values["trials"] = columns["trials"]
        row_values |= self.compute_family_fields(values, columns)
        values = values | row_values if row_values else values
        if kind.is_trusted:
            components = [Component(self.likelihood.get_inlier_family(values), moments.scale)]
        else:
            components = self.likelihood.components(values, moments.scale)
        components[0].family = components[0].family.with_scale(moments.scale)
        if moments.asymmetry is not None:
            components[0].family = TwoPieceNormal(moments.asymmetry)
        for rule in () if kind.is_trusted else self.contamination:
            components = rule.add_components(components, values, columns, moments)
        return components
