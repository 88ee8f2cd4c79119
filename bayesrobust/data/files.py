"""Open a data file, decompress it, and pass it to the reader of its format."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any

import pandas as pd

from bayesrobust.data.formats import get_reader
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError, get_keyword_names, require_choice, require_count

# pandas would decompress these too, but it cannot stop at `_MAX_BYTES`.
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_MAX_BYTES = 10**9  # after decompression; parsing takes several times as much memory


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    skip_rows: int | None = None,
) -> pd.DataFrame:
    """Read a table from a file of up to 1 GB, in the format that its suffix names.

    The formats are delimited text, Excel, Parquet, Stata and SAS; and, with the extras ``spss``
    and ``astronomy``, SPSS, FITS, ECSV, VOTable and MRT. Any may be compressed. Ambiguous input
    raises an `InputError` that names the option to set.

    Parameters
    ----------
    path : str or path-like
    separator : str, optional
        One character, for text files. By default it is detected among tab, semicolon, comma, "|"
        and space. A space matches any run of spaces and tabs.
    decimal : {".", ","}, optional
        The decimal mark; the other may separate thousands. By default it is detected.
    encoding : str, optional
        For text and SAS files. By default UTF-8, or the encoding that a .sas7bdat file declares.
    sheet : str, optional
        The name of a worksheet. Required if more than one visible sheet contains numbers.
    skip_rows : int, optional
        The number of rows above the header. By default the header is detected.

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> import bayesrobust as br
    >>> br.datasets.load("stars").to_csv("stars.csv.gz", sep=";", decimal=",", index=False)
    >>> read_table("stars.csv.gz").shape
    (47, 2)
    """
    path = Path(os.path.expanduser(path))
    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    if skip_rows is not None:
        require_count("skip_rows", skip_rows, 0)
    options = {
        "separator": separator,
        "decimal": decimal,
        "encoding": encoding,
        "sheet": sheet,
        "skip_rows": skip_rows,
    }
    options = {option: value for option, value in options.items() if value is not None}
    try:
        name, source = _open_source(path)
        reader = get_reader(name)
        if unsupported := options.keys() - get_keyword_names(reader):
            raise InputError(f"the {min(unsupported)} option does not apply. Leave it out.")
        return reader(source, **options)
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or give the "
            "encoding option, such as cp1252 or utf-16."
        ) from error
    except Exception as error:  # each library has its own exception types for a damaged file
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        raise InputError(f"Cannot read {path.name}: {reason}") from error


def _open_source(path: Path) -> tuple[str, Any]:
    """Return the name that gives the format, and the decompressed content as a binary stream."""
    name, suffix = path.name, path.suffix.lower()
    if path.is_dir() and suffix in (".parquet", ".pq"):  # a partitioned data set
        return name, path
    _require_size(path.stat().st_size)
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            member = _get_only_member(archive)
            _require_size(member.file_size)
            name, content = member.filename, archive.read(member)
    else:
        with _DECOMPRESSORS.get(suffix, open)(path, "rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        _require_size(len(content))
        name = path.stem if suffix in _DECOMPRESSORS else name
    if zipfile.is_zipfile(io.BytesIO(content)):  # a workbook is itself a zip archive
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _require_size(sum(member.file_size for member in archive.infolist()))
    return name, io.BytesIO(content)


def _get_only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """Return the one file in `archive`, ignoring the hidden files that macOS adds."""
    members = [
        member
        for member in archive.infolist()
        if not (member.is_dir() or Path(member.filename).name.startswith("."))
    ]
    if len(members) != 1:
        names = describe_choices(member.filename for member in members) or "none"
        raise InputError(f"a zip archive must hold one file, but it holds {names}. Extract one.")
    return members[0]


def _require_size(byte_count: int) -> None:
    if byte_count > _MAX_BYTES:
        raise InputError(
            f"its uncompressed size exceeds the limit of {_MAX_BYTES / 1e9:g} GB. Save only the "
            "columns that the model uses, or read them in Python and pass the DataFrame."
        )
