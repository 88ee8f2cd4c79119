"""Convert tables to pandas, and columns to a small set of dtypes.

A cleaned column is float64, int64, bool, nullable boolean, category, datetime or timedelta.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesrobust.data.messages import describe_choices, suggest_name
from bayesrobust.data.text_columns import NA_STRINGS, ColumnRole, convert_to_datetime, parse_text
from bayesrobust.errors import InputError

# Keys of ``DataFrame.attrs``: notes on how a file was parsed; and, by column name, a note to
# report if the column is used, and an Astropy unit.
NOTES_KEY = "bayesrobust_notes"
COLUMN_NOTES_KEY = "bayesrobust_column_notes"
UNITS_KEY = "bayesrobust_units"
MAX_EXACT_INTEGER = 2**53  # float64 rounds larger integers
_DAY = pd.Timedelta(days=1)


def to_dataframe(data: Any, argument: str = "data") -> pd.DataFrame:
    """Convert `data` to a DataFrame with string column names and native byte order."""
    if isinstance(data, pd.DataFrame):
        frame = data
    elif type(data).__module__.startswith("polars.dataframe"):
        frame = _from_polars(data)
    elif hasattr(data, "colnames") and hasattr(data, "to_pandas"):
        frame = _from_astropy(data)
    elif hasattr(data, "to_pandas"):
        frame = pd.DataFrame(data.to_pandas())
    elif isinstance(data, Mapping) or (isinstance(data, np.ndarray) and data.dtype.names):
        names = data if isinstance(data, Mapping) else data.dtype.names or ()
        columns = {name: _to_numpy_masked(data[name]) for name in names}
        is_single_row = bool(columns) and all(map(pd.api.types.is_scalar, columns.values()))
        try:
            frame = pd.DataFrame([columns] if is_single_row else columns)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{argument} is not a table ({error}). Give flat columns of equal length."
            ) from error
    else:
        raise InputError(
            f"{argument} must be a DataFrame, a dict of columns or a structured array, "
            f"not {type(data).__name__}."
        )
    if len(frame) == 0:
        raise InputError(f"{argument} has no rows.")
    if frame.columns.inferred_type != "string":
        frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
    swapped_positions = [
        position for position, dtype in enumerate(frame.dtypes) if _is_byte_swapped(dtype)
    ]
    frame = frame.copy(deep=False) if swapped_positions else frame
    for position in swapped_positions:
        frame.isetitem(position, _to_native_byte_order(frame.iloc[:, position]))
    return frame


def _from_polars(data: Any) -> pd.DataFrame:
    dtype_names = {name: str(dtype) for name, dtype in data.schema.items()}
    # Arrow, through which Polars converts, has no integers of 128 bits.
    int128_columns = {
        name: data[name].to_list()
        for name, dtype_name in dtype_names.items()
        if "Int128" in dtype_name
    }
    frame = pd.DataFrame(
        {**data.drop(list(int128_columns)).to_pandas(), **int128_columns}, columns=list(dtype_names)
    )
    return cast_categories_to_str(
        frame, [name for name in dtype_names if dtype_names[name].startswith("Categorical")]
    )


def _from_astropy(table: Any) -> pd.DataFrame:
    """Convert an Astropy table, keeping its units. Columns of arrays are left out, with a note."""
    array_names = [name for name in table.colnames if len(table[name].shape) > 1]
    table = table[[name for name in table.colnames if name not in array_names]]
    frame = table.to_pandas(index=False)
    units = {name: getattr(table[name], "unit", None) for name in table.colnames}
    frame.attrs[UNITS_KEY] = {name: unit for name, unit in units.items() if str(unit or "")}
    if array_names:
        note = f"Columns that hold arrays were left out: {describe_choices(array_names)}."
        frame.attrs[NOTES_KEY] = [note]
    return frame


def _to_numpy_masked(values: Any) -> Any:
    """Convert Astropy's `Masked` array, whose mask pandas ignores, to NumPy's."""
    if hasattr(type(values), "unmasked"):
        return np.ma.array(np.asarray(values.unmasked), mask=values.mask)
    return values


def cast_categories_to_str(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Cast the columns `names` to str.

    The level order of a Polars Categorical is only the order of appearance, so it is discarded.
    """
    return frame.astype(dict.fromkeys(names, "str"))


def _is_byte_swapped(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and not dtype.isnative


def _to_native_byte_order(column: pd.Series) -> pd.Series:
    """Convert to native byte order, which pandas needs for grouping and indexing."""
    return (
        column.astype(column.dtype.newbyteorder("=")) if _is_byte_swapped(column.dtype) else column
    )


def get_column(frame: pd.DataFrame, name: str, used_by: str) -> pd.Series:
    """Return the unique column `name`. Errors cite `used_by`, the formula or an argument."""
    if name not in frame.columns:
        raise InputError(
            f"{used_by} uses {name!r}, which is not a column.{suggest_name(name, frame.columns)} "
            f"The columns are {describe_choices(frame.columns)}."
        )
    column = frame[name]
    if column.ndim > 1:
        raise InputError(f"{column.shape[1]} columns are named {name!r}. Rename or drop the rest.")
    return column


def to_column(value: Any, index: pd.Index, argument: str) -> pd.Series:
    """Convert a scalar, array or Series to a column on `index`, aligning a Series by label."""
    if isinstance(value, pd.Series):
        value = _to_native_byte_order(value)
        if value.index.equals(index):
            return value
        if not (value.index.is_unique and index.isin(value.index).all()):
            raise InputError(
                f"{argument} is a Series whose index does not match the rows' labels. "
                "Give it the same index, or pass its .to_numpy() to match by position."
            )
        return value.reindex(index)
    try:
        shape = np.shape(value)
    except ValueError as error:
        raise InputError(f"{argument} is ragged. Give one value for each row.") from error
    if shape not in ((), (len(index),)) or isinstance(value, Mapping | set):
        raise InputError(
            f"{argument} must hold one value for each of the {len(index):,} rows, "
            f"but is a {type(value).__name__} of shape {shape}."
        )
    return _to_native_byte_order(pd.Series(_to_numpy_masked(value), index=index))


def clean_column(column: pd.Series, name: str, role: ColumnRole, notes: list[str]) -> pd.Series:
    """Convert `column` to a supported dtype, and append to `notes` if text was parsed."""
    dtype = column.dtype
    if dtype == np.float64:
        return column
    if isinstance(dtype, pd.ArrowDtype) and getattr(dtype.pyarrow_dtype, "ordered", False):
        column = pa.array(column.array).to_pandas().set_axis(column.index)
    # Leave categories unchanged, so that a saved table reproduces its original encoding.
    if isinstance(column.dtype, pd.CategoricalDtype) and role != "number":
        return column
    if isinstance(dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if dtype.kind in "mM" and not isinstance(dtype, pd.ArrowDtype):
        return column
    if not (dtype.kind in "iufb" or isinstance(dtype, pd.StringDtype)):
        column = column.astype(object)
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type == "boolean":
        return column.astype("boolean" if column.hasnans else bool)
    if inferred_type == "integer" and dtype.kind == "i" and not column.hasnans:
        return column.astype(np.int64)
    if inferred_type in ("integer", "floating", "mixed-integer-float", "decimal"):
        numbers = pd.Series(column.to_numpy(np.float64, na_value=np.nan), index=column.index)
        is_rounded = dtype.kind != "f" and numbers.abs().max() >= MAX_EXACT_INTEGER
        if role == "label" and is_rounded:  # distinct identifiers must stay distinct
            return parse_text(column.astype("str"), name, role, notes)
        return numbers
    if inferred_type in ("datetime", "datetime64", "date"):
        return convert_to_datetime(column, name)
    if inferred_type in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column)
    if inferred_type == "complex":
        raise InputError(f"Column {name!r} is complex. Use its real part or its modulus.")
    return parse_text(column.astype("str"), name, role, notes)


def normalize_labels(column: pd.Series) -> pd.Series:
    """Mask `NA_STRINGS`, and merge labels that differ in case into their first spelling."""
    if pd.api.types.infer_dtype(column) != "string":
        return column
    text = column.astype("str").str.strip()
    lowercase = text.str.lower()
    return text.groupby(lowercase.to_numpy()).transform("first").mask(lowercase.isin(NA_STRINGS))


def to_days(column: pd.Series, origin: pd.Timestamp | None) -> pd.Series:
    """Convert durations to days, or dates to days since `origin`."""
    return (column if origin is None else column - origin) / _DAY


def to_categorical(values: Any) -> pd.Categorical:
    """Convert to a Categorical without unused categories, in which 3.0 and 3 are one level."""
    factor = pd.Categorical(values)
    is_used = np.bincount(factor.codes + np.intp(1), minlength=len(factor.categories) + 1)[1:] > 0
    if not is_used.all():
        factor = factor.set_categories(factor.categories[is_used])
    levels = factor.categories
    if levels.dtype.kind == "f" and np.all((levels == np.round(levels)) & (abs(levels) < 2**63)):
        factor = factor.rename_categories(levels.astype(np.int64))
    return factor


def match_levels(factor: pd.Categorical, levels: Any) -> np.ndarray:
    """Return the index in `levels` of each category of `factor`, or -1 if it is absent.

    Levels are compared as strings, since one table may store as text what another stores as
    numbers. If there is no exact match, they are compared after Unicode NFC normalization.
    """
    exact_index = {format_level(level): position for position, level in enumerate(levels)}
    normalized_index = {
        unicodedata.normalize("NFC", text): position for text, position in exact_index.items()
    }
    positions = [
        exact_index.get(text, normalized_index.get(unicodedata.normalize("NFC", text), -1))
        for text in map(format_level, factor.categories)
    ]
    return np.array(positions, dtype=np.intp)


def format_level(level: Any) -> str:
    """Format a level so that its text does not depend on the dtype: 3.0 and 3 are both "3"."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)
