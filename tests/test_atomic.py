import os
import stat
from pathlib import Path

import pytest

from bayesrobust.atomic import write_atomically
from bayesrobust.data.files import read_table

posix_only = pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes")


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@posix_only
@pytest.mark.parametrize("original_mode", [0o600, 0o640, 0o666, 0o400])
def test_replaced_file_keeps_mode_and_is_created_private(tmp_path, monkeypatch, original_mode):
    path, creation_modes, original_open = tmp_path / "fit.nc", [], os.open

    def record_open(*arguments):
        descriptor = original_open(*arguments)
        creation_modes.append(get_mode(descriptor))
        return descriptor

    path.write_text("old")
    path.chmod(original_mode)
    monkeypatch.setattr(os, "open", record_open)
    write_atomically(path, b"new")
    assert (path.read_text(), get_mode(path)) == ("new", original_mode)
    assert creation_modes == [original_mode & 0o700]


@posix_only
def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    write_atomically(tmp_path / "new", b"")
    assert get_mode(tmp_path / "new") == get_mode(tmp_path / "reference")


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    write_atomically(Path("~/table.csv"), b"x,y\n1,2\n")
    assert (tmp_path / "table.csv").exists()
    assert read_table("~/table.csv").y.tolist() == [2]
