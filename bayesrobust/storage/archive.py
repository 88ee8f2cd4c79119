"""The container of a saved fit: a netCDF file for ArviZ, with an additional bayesrobust group.

That group holds a NumPy ``.npz`` archive of non-object arrays, one of which is the JSON state.
The zip format checksums the archive. The draws are stored only in ArviZ's posterior group, so the
archive records a CRC-32 for each variable.
"""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from bayesrobust.atomic import write_atomically
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 5
_GROUP_NAME, _VERSION_ATTRIBUTE = "bayesrobust", "bayesrobust_format_version"
_ARRAY_KEY = "__array__"


def write_archive(path: Path, tree: xr.DataTree, variable_names: Sequence[str], state: Any) -> None:
    """Write ``tree`` and ``state`` atomically. ``state`` is a JSON value that may contain arrays.

    ``variable_names`` lists the posterior variables that `read_archive` returns.
    """
    import xarray as xr

    checksums = {
        name: _compute_checksum(tree["posterior"].dataset[name].values) for name in variable_names
    }
    packed = np.frombuffer(_pack_archive({"state": state, "draws": checksums}), np.uint8)
    tree[_GROUP_NAME] = xr.Dataset({"archive": ("byte", packed)})
    tree.attrs[_VERSION_ATTRIBUTE] = FORMAT_VERSION
    write_atomically(path, tree.to_netcdf(engine="h5netcdf"))


def read_archive(path: Path) -> tuple[int, Any, dict[str, Array]]:
    """Return the format version, the state, and the draws by variable name."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with h5py.File(path, "r", locking=False) as file:
            version = _read_format_version(path, file)
            content = _unpack_archive(file[_GROUP_NAME]["archive"][()].tobytes())
            draws = {name: file["posterior"][name][()] for name in content["draws"]}
        if list(map(_compute_checksum, draws.values())) != list(content["draws"].values()):
            raise ValueError("the draws do not match their checksums")
        return version, content["state"], draws
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: permission denied.") from error
    except Exception as error:  # HDF5, zip, NumPy and JSON raise many types on corrupt input
        raise create_damaged_file_error(path, error) from error


def create_damaged_file_error(path: Path, cause: Exception) -> InputError:
    return InputError(
        f"{path} is damaged, or was not written by Fit.save ({cause}). Restore it from a copy, "
        "or fit and save again."
    )


def create_unknown_class_error(category: str, name: str) -> InputError:
    return InputError(
        f"The fit's {category}, {name!r}, is not built in. Import the module that defines it "
        "before loading."
    )


def _read_format_version(path: Path, file: h5py.File) -> int:
    if _VERSION_ATTRIBUTE not in file.attrs:
        raise InputError(
            f"{path} is not a saved bayesrobust fit. Open other netCDF files with "
            "arviz.from_netcdf."
        )
    if (version := np.asarray(file.attrs[_VERSION_ATTRIBUTE]).item()) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade bayesrobust."
        )
    return int(version)


def _compute_checksum(draws: Array) -> int:
    return zlib.crc32(draws.astype("<f8").tobytes())


def _pack_archive(content: Any) -> bytes:
    arrays: dict[str, Any] = {}

    def extract_array(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = value
        return {_ARRAY_KEY: name}

    text = json.dumps(content, default=extract_array)
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, json=np.frombuffer(text.encode(), np.uint8), **arrays)
    return buffer.getvalue()


def _unpack_archive(packed: bytes) -> Any:
    with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
        return json.loads(
            arrays["json"].tobytes(),
            object_hook=lambda entry: arrays[entry[_ARRAY_KEY]] if _ARRAY_KEY in entry else entry,
        )
