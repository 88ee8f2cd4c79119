"""Atomic file writes: a failed write leaves the existing file unchanged."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from bayesrobust.errors import InputError


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write ``content`` to a temporary file in the target's directory, then rename it to ``path``.

    Symbolic links are followed. A file that is replaced keeps its mode and its group.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is a directory or a device. Give a file path.")
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        old_stat = target.stat() if target.exists() else None
        # Permissions are checked at open time, so create a replacement file as owner-only.
        mode = old_stat.st_mode & stat.S_IRWXU if old_stat else 0o666
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old_stat:
            _copy_permissions(old_stat, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def _copy_permissions(old_stat: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(old_stat.st_mode)
    if path.stat().st_gid != old_stat.st_gid:
        try:
            os.chown(path, -1, old_stat.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # do not grant these permissions to a different group
    with suppress(OSError):  # some file systems do not support modes
        path.chmod(mode)
