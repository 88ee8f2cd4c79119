"""Build a PyMC model from a `Spec`. Importing this module imports PyMC."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from bayesrobust.backends.pymc_likelihood import (
    MixtureTerm,
    build_log_likelihood,
    iter_mixture_terms,
)
from bayesrobust.backends.pymc_names import (
    NOISE_SUBMODEL,
    RELATIVE_SHARE_NAME,
    build_row_coordinates,
    find_bounded_fraction,
    iter_data_arrays,
    to_data_name,
)
from bayesrobust.data import Design
from bayesrobust.errors import InputError
from bayesrobust.model.columns import Columns
from bayesrobust.model.contamination.candidate_models import MODEL_INDICATOR_NAME
from bayesrobust.model.parameters import Values
from bayesrobust.model.spec import Spec
from bayesrobust.numerics.arrays import Array, Tensor

_INTERPRETED_MODE = pytensor.compile.mode.Mode(linker="py", optimizer=None)

type DataDims = dict[Tensor, tuple[str, ...]]


def build_constrained_model(
    design: Design, spec: Spec, noise_names: Collection[str] = (), new: Design | None = None
) -> tuple[pm.Model, Values]:
    """Build the model in the user's units, and return it with its parameters by name.

    The parameters in ``noise_names`` are created in the submodel ``NOISE_SUBMODEL``. The observed
    variables are those of the rows ``new``, or by default of the fitted rows, ``design``.
    """
    coords = {dim: list(labels) for dim, labels in spec.get_coords(design).items()}
    with pm.Model(coords=coords | {"row": build_row_coordinates(new or design)}) as model:
        values = _add_parameters(design, spec, noise_names, new is None)
        _add_observed_variables(new or design, spec, values, new is None)
    return model, values


def build_whitened_model(
    design: Design, spec: Spec, centre: Array, scale_matrix: Array
) -> pm.Model:
    """Build the same posterior in ``z``, where ``theta = centre + scale_matrix @ z``.

    ``centre`` and ``scale_matrix`` are `pm.Data`, so they can be replaced after compilation.
    """
    with pm.Model() as model:
        z = pm.Flat("z", shape=len(centre))
        theta = pm.Data("centre", centre) + pm.Data("scale_matrix", scale_matrix) @ z
        values, log_jacobians = spec.layout.constrain(pt.specify_shape(theta, centre.shape))
        terms = log_jacobians + spec.layout.compute_log_priors(values)
        pm.Potential("priors", sum(pt.sum(term) for term in terms))
        pm.Potential("likelihood", build_log_likelihood(design, spec, values))
    return model


def draw_from_priors(design: Design, spec: Spec, count: int, seed: int) -> Array:
    """Draw the constrained parameters from their priors, with shape (count, ndim)."""
    if flat_names := [name for name, prior in spec.priors.items() if prior.startswith("Flat")]:
        raise InputError(
            f"The prior of {', '.join(flat_names)} is flat, so it cannot be sampled. Use a proper "
            "prior."
        )
    with pm.Model(coords={dim: list(labels) for dim, labels in spec.get_coords(design).items()}):
        values: Values = {}
        for parameter in spec.layout.parameters:
            values[parameter.name] = parameter.to_pymc(values)
    vector = pt.concatenate([pt.atleast_1d(value) for value in values.values()])
    return pm.draw(vector, count, random_seed=seed, mode=_INTERPRETED_MODE).reshape(count, -1)


def _add_parameters(
    design: Design, spec: Spec, noise_names: Collection[str], fitted: bool
) -> Values:
    """Add the priors. The model indicator comes last, because its transform reads the others."""

    def enter_submodel(name: str) -> Any:
        return pm.Model(NOISE_SUBMODEL) if name in noise_names else nullcontext()

    indicator, fraction = spec.model_indicator, find_bounded_fraction(spec)
    values: Values = {}
    for parameter in spec.layout.parameters:
        is_of_fitted_rows = parameter.dim == "row"
        if parameter not in (indicator, fraction) and (fitted or not is_of_fitted_rows):
            with enter_submodel(parameter.name):
                values[parameter.name] = parameter.to_pymc(values)
    if indicator is None:
        return values
    # In this parameterization, no prior depends on the candidate model.
    relative_share = fraction and pm.Uniform(RELATIVE_SHARE_NAME, 0.0, 1.0)

    def select_candidate(coordinate: Tensor) -> Values:
        selected = values | {MODEL_INDICATOR_NAME: coordinate}
        if fraction:
            max_fraction = indicator.select_entry(selected, fraction.max_fractions)
            selected[fraction.name] = relative_share * max_fraction
        return selected

    log_likelihoods = [
        build_log_likelihood(design, spec, select_candidate(pt.constant(location, dtype="float64")))
        for location in map(indicator.get_mode_location, range(indicator.candidate_count))
    ]
    values = select_candidate(indicator.to_pymc(values, pt.stack(log_likelihoods)))
    pm.Deterministic(MODEL_INDICATOR_NAME, indicator.compute_candidate_index(values))
    if fraction:
        with enter_submodel(fraction.name):
            pm.Deterministic(fraction.name, values[fraction.name])
    return values


def _add_observed_variables(design: Design, spec: Spec, values: Values, fitted: bool) -> None:
    """Add a variable for each `RowKind`, and register the data that those variables read."""
    model, (columns, data_dims) = pm.modelcontext(None), _build_data(design, spec, values, fitted)
    try:
        terms = list(iter_mixture_terms(design, spec, values, columns, fitted))
    except InputError:  # a curve may apply to x a function that PyTensor lacks
        columns["x"] = design.X.T
        terms = list(iter_mixture_terms(design, spec, values, columns, fitted))
    for term in terms:
        _add_observed_variable(design, term)
    inputs = set(ancestors(model.observed_RVs + model.potentials))
    for variable, dims in data_dims.items():
        if variable in inputs:
            for dim, length in zip(dims, variable.get_value().shape, strict=True):
                if dim not in model.coords:
                    model.add_coord(dim, range(length))
            model.register_data_var(variable, dims)


def _build_data(
    design: Design, spec: Spec, values: Values, fitted: bool
) -> tuple[Columns, DataDims]:
    """Build the spec's columns from shared variables, whose number of rows may change."""
    columns: Columns = {}
    data_dims: DataDims = {}
    for (*parents, key), name, dims, array in iter_data_arrays(design, spec, fitted):
        shape = (*array.shape[:-1], None)
        variable = pytensor.shared(np.ascontiguousarray(array), name, shape=shape)
        data_dims[variable], branch = dims, columns
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = variable
    if spec.mean.is_linear:
        baseline = values["beta"] @ columns.pop("X") + columns.pop("offset", 0.0)
        columns |= {"baseline": baseline, "basis": pt.zeros((1, baseline.shape[0]))}
    position = pt.arange(columns["baseline"].shape[0])
    return columns | {"position": position, "observed": np.nan_to_num(design.y)}, data_dims


def _add_observed_variable(design: Design, term: MixtureTerm) -> None:
    """Add "y", "y_trusted", "y_upper_limit" or the like, with its observed values as data."""
    model, distribution = pm.modelcontext(None), term.build_distribution()
    suffix = "_trusted" if term.kind.is_trusted else ""
    suffix += ("_upper_limit", "", "_lower_limit")[term.kind.censoring_side + 1]
    name, dim = term.name + suffix, "row"
    if len(term.rows) < design.n:
        dim = f"row{suffix or '_ordinary'}"
        model.add_coord(dim, build_row_coordinates(design)[term.rows])
    if term.censoring_side:
        observed = np.ones(len(term.rows))
    else:
        observed = pt.as_tensor(term.observed).eval(mode=_INTERPRETED_MODE)
    data = pytensor.shared(observed.astype(distribution.dtype), to_data_name(name))
    model.register_data_var(data, (dim,))
    resized = pm.distributions.shape_utils.change_dist_size(distribution, model.dim_lengths[dim])
    model.register_rv(resized, name, observed=data, dims=(dim,))
    if term.weight is not None:  # the variable above counts each row once
        log_density = pm.logp(distribution, data)
        pm.Potential(f"{name}_weights", log_density @ (term.weight - 1))
