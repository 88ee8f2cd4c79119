"""Encoding of a DataFrame as JSON values and NumPy arrays, preserving dtypes and labels."""

import datetime
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

# Non-JSON label types, each with a parser for its str(). A subclass precedes its parent.
_LABEL_PARSERS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "NA": (type(pd.NA), lambda _: pd.NA),
    "NaT": (type(pd.NaT), lambda _: pd.NaT),
    "timestamp": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, pd.Timedelta),
    "decimal": (Decimal, Decimal),
    "uuid": (UUID, UUID),
}


def encode_table(table: pd.DataFrame) -> dict[str, Any]:
    return {
        "index": _encode_values(table.index),
        "index_names": [_encode_label(name) for name in table.index.names],
        "columns": [[name, _encode_values(column)] for name, column in table.items()],
    }


def decode_table(encoded: dict[str, Any]) -> pd.DataFrame:
    index = _decode_values(encoded["index"])
    index.names = [_decode_label(name) for name in encoded["index_names"]]
    columns = {name: _decode_values(column).array for name, column in encoded["columns"]}
    return pd.DataFrame(columns, index=index, copy=False)


def _encode_values(values: pd.Index | pd.Series) -> dict[str, Any]:
    dtype = values.dtype
    if isinstance(values, pd.RangeIndex):
        return {"range": [values.start, values.stop, values.step]}
    if isinstance(values, pd.MultiIndex):
        return {
            "levels": [_encode_values(level) for level in values.levels],
            "codes": list(values.codes),
        }
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _encode_values(dtype.categories)
        return {"categories": categories, "codes": values.array.codes, "ordered": dtype.ordered}
    if dtype == np.dtype(object):
        return {"labels": [_encode_label(label) for label in values]}
    frequency = {"frequency": getattr(values, "freqstr", None)} if dtype.kind in "mM" else {}
    if isinstance(dtype, np.dtype):
        return {"numpy": values.to_numpy(), **frequency}
    # Arrow has a stable encoding for pandas extension dtypes: string, nullable, tz-aware, period.
    table = pa.Table.from_pandas(pd.DataFrame({"values": values.array}))
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return {"arrow": np.frombuffer(stream.getvalue(), np.uint8), **frequency}


def _decode_values(encoded: dict[str, Any]) -> pd.Index:
    match encoded:
        case {"range": arguments}:
            return pd.RangeIndex(*arguments)
        case {"levels": levels, "codes": codes}:
            return pd.MultiIndex([_decode_values(level) for level in levels], codes)
        case {"categories": categories, "codes": codes, "ordered": ordered}:
            return pd.Index(pd.Categorical.from_codes(codes, _decode_values(categories), ordered))
        case {"labels": labels}:
            return pd.Index(list(map(_decode_label, labels)), dtype=object, tupleize_cols=False)
        case {"numpy": array}:
            values = pd.Index(array)
        case _:
            table = pa.ipc.open_stream(encoded["arrow"].tobytes()).read_all()
            table.validate(full=True)
            values = pd.Index(table.to_pandas()["values"].array)
    if encoded.get("frequency"):
        with suppress(ValueError):  # freqstr omits the holidays of a custom calendar
            return type(values)(values, freq=encoded["frequency"])
    return values


def _encode_label(label: Any) -> Any:
    """Encode one label. An instance of an unsupported class is stored as its ``str``."""
    if isinstance(label, np.number | np.bool_):
        label = label.item()
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, tuple):
        return [_encode_label(part) for part in label]
    for name, (label_type, _) in _LABEL_PARSERS.items():
        if isinstance(label, label_type):
            return {"type": name, "text": str(label)}
    return str(label)


def _decode_label(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return tuple(map(_decode_label, encoded))
    if isinstance(encoded, dict):
        return _LABEL_PARSERS[encoded["type"]][1](encoded["text"])
    return encoded
