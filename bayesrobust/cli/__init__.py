"""The command line: ``bayesrobust fit`` and ``bayesrobust demo``."""

import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bayesrobust import api, curves, datasets
from bayesrobust.api import Fit
from bayesrobust.cli import outputs
from bayesrobust.cli.arguments import build_model_options, build_parser, get_reading_options
from bayesrobust.data.columns import get_column
from bayesrobust.data.files import read_table
from bayesrobust.data.spelling import match_column_spelling
from bayesrobust.errors import ConvergenceWarning, InputError, require_probability
from bayesrobust.present.content import build_comparison_tables, build_fit_overview
from bayesrobust.render.text import escape_unprintable, render_overview_text, render_table_text

_EXIT_ERROR = 2
_EXIT_NOT_CONVERGED = 3
_EXIT_INTERRUPTED = 130  # 128 + SIGINT
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_status(f"warning: {message}")
            warnings.simplefilter("always", ConvergenceWarning)
            arguments = build_parser().parse_args(argv)
            fit = _run_demo() if arguments.command == "demo" else _run_fit(arguments)
    except KeyboardInterrupt:
        _print_status("interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (InputError, OSError, MemoryError) as error:
        _print_status(f"error: {str(error) or 'Out of memory.'}")
        return _EXIT_ERROR
    return 0 if fit.diagnostics.converged else _EXIT_NOT_CONVERGED


def _run_fit(arguments: Namespace) -> Fit:
    require_probability("--ci-prob", arguments.ci_prob)
    output_paths = {name: getattr(arguments, name) for name in outputs.OUTPUT_KINDS}
    output_paths = {name: path for name, path in output_paths.items() if path is not None}
    outputs.validate_output_paths(output_paths, arguments.file)
    options = build_model_options(arguments)
    table = read_table(arguments.file, **get_reading_options(arguments))
    texts = _iter_strings([arguments.formula, arguments.index, options])
    table = match_column_spelling(table, texts)
    if arguments.index is not None:
        get_column(table, arguments.index, "--index")
        table = table.set_index(arguments.index)
    if arguments.curve is None:
        fit = api.fit(arguments.formula, table, **options)
    else:
        y, tilde, x = (part.strip("` ") for part in arguments.formula.partition("~"))
        if not tilde:
            raise InputError(f'With --curve, name two columns as "y ~ x"; got {y!r}.')
        fit = api.fit_curve(getattr(curves, arguments.curve), x, y, data=table, **options)
    comparison = fit.compare(ci_prob=arguments.ci_prob) if arguments.compare else None
    # Write files before printing, so that a closed pipe (as with `| head`) does not skip them.
    _write_outputs(fit, table, output_paths, arguments.quiet)
    if arguments.json:
        text = outputs.format_summary_json(fit, arguments.ci_prob, comparison)
    else:
        text = render_overview_text(build_fit_overview(fit, arguments.ci_prob, max_terms=None))
        if comparison is not None:
            text = "\n\n".join([text, *map(render_table_text, build_comparison_tables(comparison))])
    print(text, flush=True)
    return fit


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings among the values of nested dicts, lists and tuples."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(entry)


def _run_demo() -> Fit:
    stars = datasets.load("stars")
    fit = api.fit("log_light ~ log_te", stars, seed=1)
    print(
        "47 stars of the cluster CYG OB1: brightness against temperature. Four giants lie far\n"
        f"from the main sequence, and reverse the sign of the least-squares slope.\n\n{fit}\n",
        flush=True,
    )
    output_paths = {"plot": Path("bayesrobust-demo.png"), "report": Path("bayesrobust-demo.html")}
    _write_outputs(fit, stars, output_paths, quiet=False)
    return fit


def _write_outputs(
    fit: Fit, table: pd.DataFrame, output_paths: dict[str, Path], quiet: bool
) -> None:
    for kind, path in output_paths.items():
        outputs.write_output(kind, path, fit, table)
        if not quiet:
            _print_status(f"wrote {path}")


def _print_status(message: str) -> None:
    print(f"bayesrobust: {escape_unprintable(message)}", file=sys.stderr)
