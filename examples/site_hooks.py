"""MkDocs hooks that run the notebooks and the manual's snippets, and show what they print and draw.

A page that fails or warns stops the build.
"""

import base64
import importlib.util
import io
import re
import tempfile
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

EXAMPLES_DIRECTORY = Path(__file__).parent
SNIPPET = re.compile(r"^```python\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
EXECUTED_PAGES = ("tutorial.md", "how-to/", "groups.md", "families.md", "questions.md", "curves.md")

_spec = importlib.util.spec_from_file_location("run", EXAMPLES_DIRECTORY / "run.py")
runner = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(runner)


def _format_text(text):
    return f"\n```text\n{text.rstrip()}\n```\n" if text.strip() else ""


def _format_image(png):
    return f"\n![The figure that this code draws](data:image/png;base64,{png})\n"


def on_files(files, config):
    for path in sorted(EXAMPLES_DIRECTORY.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        if runner.can_run(notebook) and (error_message := runner.execute_notebook(notebook)):
            raise PluginError(f"{path.name}: {error_message}")
        page = "\n".join(map(_format_cell, notebook.cells))
        files.append(File.generated(config, f"notebooks/{path.stem}.md", content=page))
    return files


def _format_cell(cell):
    if cell.cell_type == "markdown":
        return cell.source + "\n"
    parts = [f"```python\n{cell.source}\n```\n"]
    for output in cell.outputs:
        data = output.get("data", {})
        png, text = data.get("image/png"), output.get("text") or data.get("text/plain", "")
        parts.append(_format_image(png.strip()) if png else _format_text(text))
    return "".join(parts)


def on_page_markdown(markdown, page, **_):
    if not page.file.src_uri.startswith(EXECUTED_PAGES):
        return markdown
    plt.switch_backend("Agg")
    namespace = {}

    def append_output(snippet):
        with redirect_stdout(io.StringIO()) as printed:
            exec(snippet[1], namespace)
        images = []
        for number in plt.get_fignums():
            plt.figure(number).savefig(png := io.BytesIO(), dpi=110)
            images.append(_format_image(base64.b64encode(png.getvalue()).decode()))
        plt.close("all")
        return snippet[0] + _format_text(printed.getvalue()) + "".join(images)

    display = pd.option_context(
        "display.width", 120, "display.max_columns", 12, "display.precision", 3
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        display,
        warnings.catch_warnings(action="error"),
    ):
        return SNIPPET.sub(append_output, markdown)
