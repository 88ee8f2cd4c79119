"""Execute the notebooks, and fail on any error or warning.

    python examples/run.py [NOTEBOOK ...]

The Winter Storm Uri notebook runs only if BAYESROBUST_URI_FILE names its data.
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat.v4 import new_code_cell
from traitlets.config import Config

URI_FILE_VARIABLE = "BAYESROBUST_URI_FILE"
CELL_TIMEOUT_SECONDS = 600
# Run before and after the notebook's cells, so that a warning fails the cell that issued it.
RAISE_WARNINGS = "import warnings; warnings.simplefilter('error')"
IGNORE_WARNINGS = "warnings.simplefilter('ignore')"


def execute_notebook(notebook: nbformat.NotebookNode) -> str:
    """Execute a notebook in a temporary directory; return an error message, or "" on success."""
    if any(cell.get("outputs") for cell in notebook.cells):
        return "It was saved with outputs. Clear them."
    if os.environ.get(URI_FILE_VARIABLE):
        os.environ[URI_FILE_VARIABLE] = str(Path(os.environ[URI_FILE_VARIABLE]).resolve())
    os.environ["TQDM_DISABLE"] = "1"  # progress bars would count as output on standard error
    notebook.cells = [
        new_code_cell(RAISE_WARNINGS),
        *notebook.cells,
        new_code_cell(IGNORE_WARNINGS),
    ]
    with tempfile.TemporaryDirectory() as directory:
        # On POSIX, use IPC sockets in the private directory instead of TCP ports.
        sockets = {"transport": "ipc", "ip": f"{directory}/kernel"} if os.name == "posix" else {}
        client = NotebookClient(
            notebook,
            config=Config({"KernelManager": sockets}),
            timeout=CELL_TIMEOUT_SECONDS,
            resources={"metadata": {"path": directory}},
        )
        try:
            client.execute()
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            return str(error)
    notebook.cells = notebook.cells[1:-1]
    # Libraries also warn through logging, which reaches standard error.
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    stderr_text = "".join(output.text for output in outputs if output.get("name") == "stderr")
    return stderr_text and f"It wrote to standard error:\n{stderr_text}"


def can_run(notebook: nbformat.NotebookNode) -> bool:
    needs_uri = any(URI_FILE_VARIABLE in cell.source for cell in notebook.cells)
    return not needs_uri or bool(os.environ.get(URI_FILE_VARIABLE))


def main(names: list[str]) -> int:
    failures = 0
    for path in [Path(name) for name in names] or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        if not can_run(notebook):
            outcome = (
                f"skipped: it would download its data, since {URI_FILE_VARIABLE} names no file"
            )
        elif error_message := execute_notebook(notebook):
            outcome, failures = f"FAILED\n{error_message}", failures + 1
        else:
            outcome = "ok"
        print(f"{path.name}: {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
