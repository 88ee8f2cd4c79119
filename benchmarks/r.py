"""Evaluation of R code on data frames. Requires Rscript and jsonlite."""

import json
import subprocess
import tempfile
from pathlib import Path


def run_r(packages, code, tables):
    """Evaluate the R `code` for each table, bound to the variable `d`, and return the values."""
    library_calls = "; ".join(f"library({name})" for name in packages)
    script = f"""
        suppressMessages({{{library_calls}}}); set.seed(1)
        results <- lapply(commandArgs(TRUE), function(file) {{
          d <- read.csv(file); suppressWarnings({{ {code} }})
        }})
        cat(jsonlite::toJSON(results, digits = NA, na = "null"))
    """
    with tempfile.TemporaryDirectory() as directory:
        file_names = [f"{index}.csv" for index in range(len(tables))]
        for file_name, table in zip(file_names, tables, strict=True):
            table.to_csv(Path(directory, file_name), index=False)
        Path(directory, "fit.R").write_text(script)
        return json.loads(subprocess.check_output(["Rscript", "fit.R", *file_names], cwd=directory))
