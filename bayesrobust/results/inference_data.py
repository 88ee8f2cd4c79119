"""Conversion of a fit to an ArviZ DataTree. Importing this module loads xarray."""

from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesrobust.backends import pymc_names
from bayesrobust.backends.posterior import Posterior
from bayesrobust.data.variables import Variables
from bayesrobust.inference.trace import Trace
from bayesrobust.model.parameters import CorrelatedCoefficients, Parameter, to_variable_name
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.simulation import RandomStream

_MAX_POINTWISE_CELLS = 25_000_000  # draws times rows up to which per-row draws are included
_SAMPLE_DIMS = ("chain", "draw")
_POINTWISE_DIMS = (*_SAMPLE_DIMS, "row")
_MIXTURE_LOO_NOTE = (
    "The outlier densities in log_likelihood were estimated from these rows, so az.loo can "
    "overestimate the elpd. Use fit.loo(), or fit.loo().to_arviz() for az.compare."
)

type DataVariables = dict[str, Any]  # (dimensions, values) by name


def to_datatree(posterior: Posterior, trace: Trace, theta: Array) -> xr.DataTree:
    """Extend `build_draws_datatree` with the PyMC model's free variables and data."""
    groups = _build_draw_groups(posterior, trace, theta, _MAX_POINTWISE_CELLS)
    groups["posterior"] |= _build_noise_variables(posterior, trace, theta)
    groups["constant_data"] = build_constant_variables(posterior)
    tree = build_datatree(posterior, groups, trace.seed, sampler=trace.sampler)
    if "log_likelihood" not in groups:
        tree.attrs["note"] = "log_likelihood is too large to include. Use fit.loo()."
    elif posterior.spec.contamination:
        tree.attrs["note"] = tree["log_likelihood"].attrs["note"] = _MIXTURE_LOO_NOTE
    return tree


def build_draws_datatree(
    posterior: Posterior, trace: Trace, theta: Array, max_pointwise_cells: int
) -> xr.DataTree:
    """Build the DataTree from ``trace`` and the noise model's unconstrained draws ``theta``.

    Per-row draws and log_likelihood are omitted if draws times rows exceeds
    ``max_pointwise_cells``.
    """
    groups = _build_draw_groups(posterior, trace, theta, max_pointwise_cells)
    return build_datatree(posterior, groups, trace.seed, sampler=trace.sampler)


def _build_draw_groups(
    posterior: Posterior, trace: Trace, theta: Array, max_pointwise_cells: int
) -> dict[str, DataVariables]:
    likelihood, shape = posterior.spec.likelihood, trace.log_density.shape
    statistics = {"lp": trace.log_density.copy(), "diverging": trace.diverging.copy()}
    if trace.kinetic_energy is not None:
        statistics["energy"] = trace.kinetic_energy - trace.log_density
    groups = {
        "posterior": build_parameter_variables(posterior, trace.constrained_draws),
        "log_prior": _build_log_prior_variables(posterior, trace),
        "observed_data": build_response_variable(posterior, posterior.design.y),
        "sample_stats": {name: (_SAMPLE_DIMS, value) for name, value in statistics.items()},
    }
    if len(theta) * posterior.n > max_pointwise_cells:
        return groups
    if likelihood.has_row_draws:
        probability = posterior.evaluate_all_rows(
            theta, lambda block: block.compute_outlier_probability(posterior.n)
        )
        rng = RandomStream.ROW_PARAMETERS.create_rng(trace.seed)
        for name, value in likelihood.draw_row_parameters(probability, rng).items():
            groups["posterior"][name] = (_POINTWISE_DIMS, value.reshape(*shape, -1))
    pointwise = posterior.evaluate_all_rows(theta, lambda b: b.build_density().log_density())
    return groups | {"log_likelihood": {"y": (_POINTWISE_DIMS, pointwise.reshape(*shape, -1))}}


def build_parameter_variables(posterior: Posterior, draws: Array) -> DataVariables:
    """Name the constrained ``draws``, of shape (chain, draw, ndim), and add the candidate index."""
    layout = posterior.layout
    variables: DataVariables = {}
    for parameter in layout.parameters:
        variables |= _split_parameter(parameter, draws[..., layout.slices[parameter.name]].copy())
    if indicator := posterior.spec.model_indicator:
        index = indicator.compute_candidate_index(layout.split_values(draws))
        variables[indicator.name] = (_SAMPLE_DIMS, index[..., 0])
    return variables


def _build_noise_variables(posterior: Posterior, trace: Trace, theta: Array) -> DataVariables:
    """Build the variables of the PyMC model that are not reported parameters."""
    layout, shape = posterior.layout, trace.log_density.shape
    variables: DataVariables = {}
    names = pymc_names.list_noise_names(posterior.spec, trace.noise_model_draws)
    values = layout.split_values(layout.to_constrained(theta).reshape(*shape, -1))
    for parameter in (p for p in layout.parameters if p.name in names):
        entries = _split_parameter(parameter, values[parameter.name])
        variables |= {f"{pymc_names.NOISE_SUBMODEL}::{k}": v for k, v in entries.items()}
    if fraction := pymc_names.find_bounded_fraction(posterior.spec):
        relative = fraction.prior.constrain(theta[:, layout.slices[fraction.name]])[0]
        variables[pymc_names.RELATIVE_SHARE_NAME] = (_SAMPLE_DIMS, relative.reshape(shape))
    return variables


def _split_parameter(parameter: Parameter, entries: Array) -> DataVariables:
    """Build one variable along the parameter's dimension, or a scalar one for each name."""
    names = parameter.variable_names
    if (
        parameter.dim
        and names == [to_variable_name(parameter.name)]
        and entries.shape[-1] == parameter.size
    ):
        return {names[0]: ((*_SAMPLE_DIMS, parameter.dim), entries)}
    return {name: (_SAMPLE_DIMS, entries[..., j]) for j, name in enumerate(names)}


def _build_log_prior_variables(posterior: Posterior, trace: Trace) -> DataVariables:
    """Build the log densities of the priors that users can set, shaped as in the posterior."""
    layout, shape = posterior.layout, trace.log_density.shape
    values = layout.split_values(trace.constrained_draws.reshape(-1, layout.size))
    variables: DataVariables = {}
    for parameter in layout.parameters:
        if log_priors := parameter.compute_named_log_priors(values):
            variables |= _split_parameter(
                parameter, np.stack(list(log_priors.values()), -1).reshape(*shape, -1)
            )
    return variables


def build_response_variable(posterior: Posterior, y: Array) -> DataVariables:
    """Name the responses ``y``. ArviZ treats them as discrete only if they are integers."""
    is_discrete = posterior.spec.likelihood.inlier_family.is_discrete
    return {"y": (_POINTWISE_DIMS[-y.ndim :], y.astype(int if is_discrete else float))}


def build_constant_variables(posterior: Posterior) -> DataVariables:
    """Build the predictors, the censoring limits, and the constants of the PyMC model."""
    design, spec = posterior.design, posterior.spec
    predictors = dict(zip(design.predictor_names, design.predictors.T, strict=True))
    for name in Variables(design).names:
        if name not in predictors and name in design.table:
            predictors[name] = pd.factorize(design.table[name][design.row_mask], sort=True)[0]
    # A variable must not have the name of a dimension.
    dims = {*_POINTWISE_DIMS, "term", "coordinate", *pymc_names.CONTAMINATION_DIMS}
    variables: DataVariables = {
        f"x[{name}]" if name in dims else to_variable_name(str(name)): ("row", column.copy())
        for name, column in predictors.items()
    }
    if not design.is_uncensored.all():
        variables["y[limit]"] = ("row", np.where(design.is_uncensored, np.nan, design.y))
    if len(spec.trusted_rows):
        variables["is_trusted"] = ("row", np.isin(np.arange(design.n), spec.trusted_rows) * 1)
    if cap := spec.probability_cap:
        variables["max_outlier_probability"] = (("candidate", "row"), cap.row_bounds.copy())
    if isinstance(beta := spec.mean.coefficients, CorrelatedCoefficients):
        name = pymc_names.to_data_name("beta_prior_root")
        variables[name] = (("term", "coordinate"), beta.covariance_root)
    for _, name, array_dims, array in pymc_names.iter_data_arrays(design, spec):
        variables[name] = (array_dims, array.copy())
    return variables


def build_datatree(
    posterior: Posterior,
    groups: dict[str, DataVariables],
    seed: int,
    **further_attrs: str,
) -> xr.DataTree:
    attrs: dict[Any, Any] = {
        "inference_library": "bayesrobust",
        "inference_library_version": version("bayesrobust"),
        "formula": posterior.design.formula,
        **further_attrs,
        "seed": str(seed) if seed >= 2**63 else seed,
    }
    tree = xr.DataTree.from_dict(
        {name: build_dataset(posterior, group, attrs) for name, group in groups.items()}
    )
    tree.attrs = attrs
    return tree


def build_dataset(
    posterior: Posterior, variables: DataVariables, attrs: dict[Any, Any], **further_coords: Any
) -> xr.Dataset:
    design = posterior.design
    coords: dict[str, Any] = {k: list(v) for k, v in posterior.spec.get_coords(design).items()}
    coords |= {"row": pymc_names.build_row_coordinates(design), **further_coords}
    dataset = xr.Dataset(variables, attrs=attrs)
    return dataset.assign_coords(
        {dim: coords.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
    )
