"""The names that the PyMC model and the ArviZ DataTree share. This module does not import PyMC."""

from collections.abc import Collection, Iterator

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns
from bayesrobust.model.contamination.glm import BoundedFraction
from bayesrobust.model.parameters import to_variable_name
from bayesrobust.model.spec import Spec
from bayesrobust.numerics.arrays import Array

# PyMC's submodels, whose variables are named "submodel::variable".
NOISE_SUBMODEL, _DATA_SUBMODEL = "noise", "data"
RELATIVE_SHARE_NAME = "relative_outlier_share"  # a `BoundedFraction` divided by its upper bound
CONTAMINATION_DIMS = ("candidate", "outlier_cluster")  # the leading axes of their columns

type ColumnPath = tuple[str, ...]


def iter_data_arrays(
    design: Design, spec: Spec, fitted: bool = True
) -> Iterator[tuple[ColumnPath, str, tuple[str, ...], Array]]:
    """Yield the path in `Columns`, name, dimensions and values of each per-row input array.

    A linear mean has its model matrix "X" and any "offset" instead of its whitened columns.
    """
    outlier_columns = spec.build_outlier_columns(design) if fitted else {}
    columns = spec.build_inlier_columns(design, fitted) | outlier_columns
    omitted = {"position", "y", "observed"}
    if spec.mean.is_linear:
        omitted |= {"baseline", "basis"}
        yield ("X",), to_data_name("X"), ("term", "row"), design.X.T
        if design.offset is not None:
            columns["offset"] = design.offset
    for path, array in _iter_leaves({k: v for k, v in columns.items() if k not in omitted}):
        name = "_".join(filter(None, path))
        dims = [to_variable_name(f"{name}_axis_{axis}") for axis in range(array.ndim - 1)]
        if path[0] in outlier_columns:
            dims = list(CONTAMINATION_DIMS[: array.ndim - 1])
        yield path, to_data_name(name), (*dims, "row"), array


def to_data_name(name: str) -> str:
    return to_variable_name(f"{_DATA_SUBMODEL}::{name}").replace(" ", "_")


def _iter_leaves(columns: Columns, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, Array]]:
    for key, column in columns.items():
        if isinstance(column, dict):
            yield from _iter_leaves(column, (*path, key))
        else:
            yield (*path, key), column


def list_noise_names(spec: Spec, replaced_names: Collection[str]) -> list[str]:
    """List the parameters whose reported draws are not the noise model's.

    Besides ``replaced_names``, these are the parameters that are sampled relative to others.
    """
    parameters = spec.layout.parameters if replaced_names else []
    return [p.name for p in parameters if p.name in replaced_names or p.stage > 0]


def find_bounded_fraction(spec: Spec) -> BoundedFraction | None:
    """Return the parameter whose support depends on the candidate model, if there is one."""
    return next((p for p in spec.layout.parameters if isinstance(p, BoundedFraction)), None)


def build_row_coordinates(design: Design) -> Array:
    """Return the row labels if they are unique integers or strings, and else row positions."""
    labels = design.labels
    if labels.inferred_type in ("integer", "string") and labels.is_unique and not labels.hasnans:
        return (
            np.array(labels.tolist()) if labels.inferred_type == "string" else labels.to_numpy(int)
        )
    return np.flatnonzero(design.row_mask)
