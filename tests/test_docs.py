"""The Python snippets of each page, and the examples in docstrings, run as written."""

import doctest
import importlib
import os
import re
import runpy
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    pytest.param(page, id=page.name, marks=() if page.parent == ROOT else pytest.mark.slow)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if SNIPPET.search(page.read_text())
]
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("bayesrobust/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


def collect_warnings(script):
    os.chdir(script.parent)
    matplotlib.use("Agg")
    with warnings.catch_warnings(record=True) as caught:
        runpy.run_path(str(script), run_name="__main__")
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("page", PAGES)
def test_snippets_run_without_warnings(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPET.findall(page.read_text())))
    # Each page runs in a new process. The fork server imports the slow modules only once.
    process_context = get_context("forkserver")
    process_context.set_forkserver_preload(
        ["bayesrobust.api.functions", "matplotlib.pyplot", "xarray"]
    )
    with ProcessPoolExecutor(1, process_context) as pool:
        assert not pool.submit(collect_warnings, script).result()


def test_doctest_modules_are_discovered():
    assert {"bayesrobust.api.functions", "bayesrobust.datasets"} <= set(DOCTEST_MODULES)


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_docstring_examples_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # examples may write files
    result = doctest.testmod(importlib.import_module(module_name), verbose=False)
    plt.close("all")
    assert result.attempted > 0
    assert not result.failed
