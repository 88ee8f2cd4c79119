"""Reconstruction of the settings, spec and trace of a format 1 file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design
from bayesrobust.data.groups import MEAN, Grouping
from bayesrobust.inference.mode_partition import ModeSummary
from bayesrobust.inference.trace import Trace
from bayesrobust.model.contamination import Contamination, parametric
from bayesrobust.model.curve_parsing import parse_curve
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods import Likelihood, Mixture
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.measurement.autocorrelation import Autocorrelation, find_predecessors
from bayesrobust.model.measurement.errors_in_x import (
    ErrorsInX,
    NoisyPredictor,
    select_exact_columns,
)
from bayesrobust.model.parameters import Coefficients, Parameter, ScaledParameter
from bayesrobust.model.priors import Prior
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms import Mean, Term
from bayesrobust.model.terms.curve import CurveMean
from bayesrobust.model.terms.effects import GaussianApproximation
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.model.terms.linear import LinearMean, ScaleFormula
from bayesrobust.model.terms.population import Population, PopulationSd
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.convergence import compute_convergence_stats
from bayesrobust.numerics.mixed_model import EffectBlock
from bayesrobust.numerics.scale import median
from bayesrobust.results.fitted import compute_fitted_mean
from bayesrobust.results.result import Result
from bayesrobust.storage.archive import create_unknown_class_error
from bayesrobust.storage.version_1.diagnostics import run_diagnostics
from bayesrobust.storage.version_1.initial_fit import rebuild_initial_fit
from bayesrobust.storage.version_1.parts import HighLeverageOutliers, ScatterAboveFloor

type State = dict[str, Any]

_MIN_ESS, _MAX_R_HAT = 400, 1.01  # the convergence criteria
_START_COUNT = 12  # approximate number of saved draws that become starting points for resampling
_OUTLIER_Z = 3  # |z| that marks a high-leverage outlier; a gross error adds sqrt(2 log n)
_MAX_INLIER_Z = 4  # rows with a larger |z| are left out of the group effects' approximation
_PRIOR_SD_RATIO = 100  # prior sd / posterior sd, assumed for a prior that has no sigma
_REJECTION_THRESHOLD = 3.0  # see Autocorrelation.rejection_threshold
_MIN_WIDTH, _HIGH_FRACTION_WIDTH, _TAIL_WEIGHT = 4.0, 25.0, 0.03  # see parametric.WideOutliers


def migrate_state(state: State) -> None:
    """Set the "curve" and "options" entries of ``state`` as later formats store them."""
    curve = state["settings"]["curve"]
    state["curve"] = curve and {"name": curve["name"], "parameters": list(curve["p0"])}
    state["options"]["group_slopes"] = state["settings"]["group_slopes"] or None


def mask_dropped_limits(table: pd.DataFrame, options: State) -> pd.DataFrame:
    """Set ``censored`` to missing where ``yerr`` is missing: release 0.1.0 dropped those rows."""
    if not {"yerr", "censored"} <= set(options):
        return table
    limits = table[options["censored"]].mask(table[options["yerr"]].isna().to_numpy())
    return table.assign(**{options["censored"]: limits})


def read_settings(state: State, design: Design, f: Any) -> Settings:
    if state["likelihood"] not in Likelihood.registry:
        raise create_unknown_class_error("likelihood", state["likelihood"])
    arguments = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in state["likelihood_settings"].items()
    }
    priors, curve = state["priors"], state["curve"]
    if isinstance(priors, list):
        priors = {name: Prior(**prior) for name, prior in priors}
    if curve:
        bounds = dict(zip(curve["p0"], curve["bounds"], strict=True))
        curve = parse_curve(f, design, curve["p0"], bounds)
    if state["likelihood"] == Mixture.name:
        arguments["inliers"] = "normal"
    likelihood = Likelihood.registry[state["likelihood"]](**arguments)
    return Settings.from_arguments(likelihood, state["scatter"], priors, curve)


def build_result(
    state: State,
    design: Design,
    settings: Settings,
    draws: dict[str, Array],
    constrained_draws: Array,
) -> tuple[Result, SearchSummary]:
    trace, reader = _build_trace(state["record"], constrained_draws), _ParameterReader(state, draws)
    flat_draws = constrained_draws.reshape(-1, constrained_draws.shape[2])
    coefficient_priors = reader.priors[0]
    initial_fit, basis = rebuild_initial_fit(
        design,
        settings,
        reader.priors,
        flat_draws[trace.log_density.argmax(), : len(coefficient_priors)],
    )
    spec = _build_spec(
        state["derived"], state["suspects"], design, settings, reader, initial_fit, basis
    )
    posterior = Posterior(design, spec)
    leverage_rows = np.sort(np.concatenate([np.empty(0, int), *state["suspects"]]))
    search = SearchSummary(
        spec.layout.to_theta(flat_draws[:: max(1, len(flat_draws) // _START_COUNT)]),
        np.flatnonzero(np.abs(initial_fit.z_scores) > _OUTLIER_Z + np.sqrt(2 * np.log(design.n))),
        leverage_rows[np.abs(initial_fit.z_scores[leverage_rows]) > _OUTLIER_Z],
    )
    residuals = posterior.columns["y"] - compute_fitted_mean(posterior, flat_draws)
    diagnostics = run_diagnostics(
        posterior, trace, search, basis, initial_fit.relative_scales, residuals
    )
    return Result(posterior, settings, trace, diagnostics), search


def _build_trace(record: State, constrained_draws: Array) -> Trace:
    return Trace(
        constrained_draws,
        record["log_density"],
        record["diverging"],
        record["ess"],
        compute_convergence_stats(constrained_draws).tail_ess,
        record["r_hat"],
        bool(record["ess"].min() >= _MIN_ESS and record["r_hat"].max() <= _MAX_R_HAT),
        record["outlier_probability"],
        [
            ModeSummary(mode["weight"], mode["coefficients"], mode["rejected"])
            for mode in record["stories"]
        ],
        record["sampler"],
        record["seed"],
    )


class _ParameterReader:
    """A queue of the file's parameters, in the order in which they were written."""

    def __init__(self, state: State, draws: dict[str, Array]) -> None:
        self.priors = [
            [Prior(**prior) for prior in entries] for entries in state["derived"]["priors"]
        ]
        self._labels = iter(state["parameters"])
        self.remaining = list(zip(draws, self.priors, draws.values(), strict=True))

    def read_vector(self) -> tuple[dict[str, Prior], Array]:
        """Return the next parameter's priors by label, and its draws with shape (draws, size)."""
        _, priors, draws = self.remaining.pop(0)
        draws = draws.reshape(draws.shape[0] * draws.shape[1], -1)
        labels = [next(self._labels) for _ in range(draws.shape[1])]
        return dict(zip(labels, priors, strict=False)), draws

    def read_parameter(self, row_count: int = 0) -> Parameter:
        name, is_vector = self.remaining[0][0], self.remaining[0][2].ndim > 2
        priors, draws = self.read_vector()
        ((label, prior),) = priors.items()
        if is_vector:
            is_per_row = draws.shape[1] == row_count
            return Parameter(
                name, prior, "row" if is_per_row else f"{name}_dim", draws.shape[1], not is_per_row
            )
        return ScaledParameter(
            label, prior, unit=float(draws.std()) or 1.0, origin=float(draws.mean())
        )


def _build_spec(
    derived: State,
    leverage_sets: list[Array],
    design: Design,
    settings: Settings,
    reader: _ParameterReader,
    initial_fit: InitialFit,
    basis: Basis,
) -> Spec:
    mean = _build_mean(design, settings, reader, initial_fit, basis)
    noise_scale = ScatterAboveFloor(
        reader.read_parameter() if settings.scatter else None, derived["floor"]
    )
    terms = tuple(_iter_terms(design, reader, initial_fit))
    adjustment = _build_adjustment(design, settings.likelihood, reader)
    noise_parameter_count = len(reader.remaining) - 3 * len(derived["remote"])
    noise_parameters = tuple(reader.read_parameter(design.n) for _ in range(noise_parameter_count))
    rules: list[Contamination] = []
    if isinstance(settings.likelihood, Mixture):
        rules, noise_parameters = [_build_contamination(settings.likelihood, noise_parameters)], ()
    for index, entry in enumerate(derived["remote"]):
        parameters = tuple(reader.read_parameter() for _ in range(3))
        fields = entry["remoteness"], entry["line"], entry["min_scale"]
        rules.append(
            HighLeverageOutliers(parameters, f"remote_{index + 1}", leverage_sets[index], *fields)
        )
    likelihood, trusted = settings.likelihood, derived["trusted"]
    return Spec(
        mean, terms, noise_scale, adjustment, likelihood, noise_parameters, tuple(rules), trusted
    )


def _build_mean(
    design: Design,
    settings: Settings,
    reader: _ParameterReader,
    initial_fit: InitialFit,
    basis: Basis,
) -> Mean:
    priors, draws = reader.read_vector()
    centre, prior_sds = initial_fit.coefficients, _compute_prior_sds(priors, draws)
    unit = (
        initial_fit.scale
        if settings.likelihood.is_robust
        else max(initial_fit.scale, initial_fit.rms)
    )
    if settings.curve is None:
        step = unit / np.sqrt(design.n)
        return LinearMean.from_centre("beta", priors, centre, basis.whitening, step, prior_sds)
    J = (
        settings.curve.compute_jacobian(design.X.T, centre)
        / initial_fit.relative_scales[:, None]
        / unit
    )
    return CurveMean.from_centre(settings.curve, priors, centre, basis.whitening, J, prior_sds)


def _compute_prior_sds(priors: dict[str, Prior], draws: Array) -> Array:
    pairs = zip(priors.values(), draws.std(axis=0), strict=True)
    return np.array(
        [prior.arguments.get("sigma") or _PRIOR_SD_RATIO * sd or 1.0 for prior, sd in pairs]
    )


def _iter_terms(
    design: Design, reader: _ParameterReader, initial_fit: InitialFit
) -> Iterator[Term]:
    if design.scale_X is not None and design.scale_X.shape[1] > 1:
        Z, (priors, draws) = design.scale_X[:, 1:], reader.read_vector()
        origin = np.where(np.all((Z == 0) | (Z == 1), axis=0), 0.0, median(Z.T))
        shape = draws.mean(axis=0), np.diag(draws.std(axis=0))
        yield ScaleFormula(
            Coefficients.from_priors("log_sigma", "sigma_term", priors, *shape), origin
        )
    for group in design.groups:
        yield _build_group_term(design, group, reader, initial_fit)


def _build_group_term(
    design: Design, group: Grouping, reader: _ParameterReader, initial_fit: InitialFit
) -> GroupTerm:
    names, sds, level_count = list[str](), [], len(group.levels)
    for _ in group.effects:
        sd = reader.read_parameter()
        sds.append(PopulationSd(sd.name, sd.prior, resolution=initial_fit.scale))
        names.append(sd.name.replace("_sd", "_slope" if names else "_intercept", 1))
        reader.read_vector()  # skip the effects, whose parameters GroupTerm creates
    block = EffectBlock(group.Z, group.codes, level_count, np.eye(len(sds), dtype=bool))
    is_inlier = np.abs(initial_fit.z_scores) < _MAX_INLIER_Z
    weights = is_inlier / np.square(initial_fit.scale * initial_fit.relative_scales)
    residuals_and_X = np.column_stack([design.y - design.X @ initial_fit.coefficients, design.X])
    sums = (block.matrix.T @ (residuals_and_X * weights[:, None])).reshape(
        level_count, len(sds), -1
    )
    approximation = GaussianApproximation(
        information=block.compute_information(group.Z * weights[:, None]).transpose(1, 2, 0),
        score=sums[..., 0].T,
        coefficient_information=sums[..., 1:].transpose(1, 2, 0),
        centre=initial_fit.coefficients,
        cross_information=(),
        variance=0.0,
        typical_error=0.0,
        is_inlier=np.ones(level_count, bool),
        is_multimodal=np.zeros(level_count, bool),
        stage=0,
    )
    population = Population(tuple(sds), (), tuple(("",) * c for c in range(len(sds))), None)
    return GroupTerm(tuple(names), population, approximation, 0, "", (MEAN,) * len(sds))


def _build_adjustment(
    design: Design, likelihood: Likelihood, reader: _ParameterReader
) -> Adjustment | None:
    if design.time is not None:
        gaps = np.unique(find_predecessors(design)[1])
        threshold = _REJECTION_THRESHOLD if likelihood.is_robust else None
        return Autocorrelation(reader.read_parameter(), gaps, threshold)
    if not design.xerr:
        return None
    exact_columns, names = select_exact_columns(design, list(design.xerr))
    basis, noisy_predictors = build_orthogonal_basis(exact_columns), list[NoisyPredictor]()
    for term in design.xerr:
        x, (priors, draws) = design.X[:, column := design.terms.index(term)], reader.read_vector()
        mean = LinearMean.from_centre(
            f"x_mean[{term}]",
            priors,
            basis.to_coefficients @ (x @ basis.Q / design.n),
            basis.whitening,
            (float(x.std()) or 1.0) / np.sqrt(design.n),
            _compute_prior_sds(priors, draws),
            is_listed=not names,
        )
        sd = reader.read_parameter()
        noisy_predictors.append(
            NoisyPredictor(
                term, column, mean, sd, tuple(reader.read_parameter() for _ in noisy_predictors)
            )
        )
    return ErrorsInX(tuple(noisy_predictors))


def _build_contamination(mixture: Mixture, parameters: tuple[Parameter, ...]) -> Contamination:
    if mixture.bounds is not None:
        return parametric.UniformOutliers(parameters, *mixture.bounds)
    if mixture.outlier == "background":
        return parametric.BackgroundOutliers(parameters)
    if mixture.outlier == "normal":
        return parametric.NormalOutliers(parameters, _MIN_WIDTH, _HIGH_FRACTION_WIDTH)
    return parametric.WideOutliers(
        parameters, _MIN_WIDTH, _HIGH_FRACTION_WIDTH, _TAIL_WEIGHT, mixture.gross_scale
    )
