"""The command-line parser, and the conversion of its options to keyword arguments."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from bayesrobust import curves
from bayesrobust.errors import InputError
from bayesrobust.inference.samplers.dispatch import SAMPLER_NAMES
from bayesrobust.model.likelihoods import Likelihood, to_likelihood
from bayesrobust.model.noise import FAMILIES
from bayesrobust.model.priors import Prior

_READING_OPTIONS = ("separator", "decimal", "encoding", "sheet", "skip_rows")
_MODEL_OPTIONS = (
    "family",
    "link",
    "trials",
    "zero",
    "event",
    "weights",
    "yerr",
    "scatter",
    "censored",
    "group",
    "group_slopes",
    "sigma",
    "autocorrelation",
    "trusted",
    "cluster",
)
_SAMPLING_OPTIONS = ("sampler", "draws", "chains", "seed", "start")
# Repeatable NAME=VALUE flags, and the keyword that receives each as a dict.
_MAPPING_FLAGS = {
    "--xerr": "xerr",
    "--xy-corr": "xy_corr",
    "--prior": "priors",
    "--fixed": "fixed",
    "--vary": "formulas",
}
# Fields of the likelihood classes, and the flag that sets each.
_LIKELIHOOD_FLAGS = {
    "nu": "--nu",
    "inliers": "--inliers",
    "outlier": "--outlier",
    "bounds": "--outlier-bounds",
    "leverage": "--no-leverage",
    "sigma_b": "--sigma-b",
    "marginalize": "--no-marginalize",
}


class _Parser(ArgumentParser):
    """A parser that raises `InputError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="bayesrobust", description="Bayesian regression for data with outliers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('bayesrobust')}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_help = "fit the stars data set, and write bayesrobust-demo.png and bayesrobust-demo.html"
    commands.add_parser("demo", help=demo_help, description=demo_help)
    fit_parser = commands.add_parser(
        "fit",
        help="fit a formula to a table",
        usage='%(prog)s FILE "y ~ x" [options]',
        description="Fit a formula to a table; print the diagnostics, coefficients and outliers.",
        epilog="Exit status: 0 for a converged fit, 2 for an error, 3 if it did not converge.",
        allow_abbrev=False,
    )
    fit_parser.add_argument(
        "file",
        type=_parse_path,
        metavar="FILE",
        help="delimited text, Excel, Parquet, Stata, SAS, SPSS or FITS; may be compressed",
    )
    fit_parser.add_argument("formula", metavar="FORMULA", help='such as "log(y) ~ x + C(site)"')
    _add_output_arguments(fit_parser.add_argument_group("output").add_argument)
    _add_likelihood_arguments(fit_parser.add_argument_group("likelihood").add_argument)
    _add_model_arguments(fit_parser.add_argument_group("model").add_argument)
    _add_curve_arguments(fit_parser.add_argument_group("curves").add_argument)
    _add_sampling_arguments(fit_parser.add_argument_group("sampling").add_argument)
    _add_reading_arguments(fit_parser.add_argument_group("reading the file").add_argument)
    return parser


def _add_output_arguments(add: Any) -> None:
    add("--json", action="store_true", help="print the summary as JSON, and nothing else")
    add("--compare", action="store_true", help="add the frequentist fits to the summary")
    add(
        "--ci-prob",
        type=float,
        default=0.95,
        metavar="P",
        help="interval probability (default 0.95)",
    )
    add("--report", type=_parse_path, metavar="HTML", help="write a self-contained report")
    add("--plot", type=_parse_path, metavar="IMAGE", help="draw the fit, as .png, .pdf or .svg")
    add("--rows", type=_parse_path, metavar="CSV", help="write the table with each row's results")
    add(
        "--save",
        type=_parse_path,
        metavar="NC",
        help="save the fit, for bayesrobust.load and ArviZ",
    )
    add("--quiet", action="store_true", help="show no progress bar and no list of files")


def _add_likelihood_arguments(add: Any) -> None:
    negating_flag = {"action": "store_false", "default": None}
    names = ["gaussian", *FAMILIES]
    add("--family", choices=names, metavar="NAME", help=f"one of {', '.join(names)}")
    add("--link", metavar="NAME", help="logit, probit or cloglog; for the gamma, log or inverse")
    add(
        "--trials",
        type=_parse_number_or_name,
        metavar="COLUMN",
        help="binomial trials; or one number",
    )
    add("--zero", metavar='"~ x"', help="a formula for the logit of the probability of a zero")
    add("--event", metavar="COLUMN", help="survival times: 1 if observed, 0 if censored")
    choices = [*Likelihood.registry, "plain"]
    add("--likelihood", choices=choices, default="mixture", help="default mixture")
    add("--inliers", metavar="KIND", help="mixture: flexible (default) or normal")
    add("--outlier", metavar="KIND", help="mixture: learned, wide, normal, uniform or background")
    add(
        "--outlier-bounds",
        dest="bounds",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="mixture: the bounds of the uniform outlier density",
    )
    add(
        "--no-leverage",
        dest="leverage",
        **negating_flag,
        help="mixture: no high-leverage outlier clusters",
    )
    add("--nu", type=float, help="student_t: fix the degrees of freedom")
    add("--sigma-b", type=float, metavar="SD", help="nuisance: the outliers' sd (default 50)")
    add(
        "--no-marginalize",
        dest="marginalize",
        **negating_flag,
        help="nuisance: sample each row's weight g",
    )


def _add_model_arguments(add: Any) -> None:
    repeatable_pair = {"action": "append", "type": _parse_pair}
    add("--yerr", type=_parse_number_or_name, metavar="COLUMN", help="error bars; or one number")
    add("--yerr-plus", metavar="COLUMN", help="upper error bars; --yerr then gives the lower ones")
    add("--weights", metavar="COLUMN", help="relative precisions")
    add("--no-scatter", dest="scatter", action="store_false", help="no intrinsic scatter")
    add(
        "--xerr", **repeatable_pair, metavar="X=COLUMN", help="a predictor's error bars; repeatable"
    )
    add(
        "--xy-corr",
        **repeatable_pair,
        metavar="X=COLUMN",
        help="their correlation with the error in y",
    )
    add("--censored", metavar="COLUMN", help="-1 or upper, 1 or lower, 0 for a measurement")
    add("--group", metavar="COLUMN", help="partially pooled intercepts")
    add(
        "--group-slope",
        dest="group_slopes",
        action="append",
        metavar="TERM",
        help="a term whose slope varies by --group; repeatable",
    )
    add("--sigma", metavar='"~ x"', help="a formula for the log of the noise sd")
    add(
        "--autocorrelation",
        nargs="?",
        const=True,
        metavar="COLUMN",
        help="AR(1) errors, in row order or by a time column",
    )
    add("--trusted", metavar="COLUMN", help="true or 1 for rows known to be inliers")
    add("--cluster", metavar="COLUMN", help="labels for cluster-robust intervals")
    add(
        "--prior",
        action="append",
        type=_parse_prior,
        metavar="NAME=PRIOR",
        help='"x=0.5,0.1" (mean, sd), "x=flat" or "sigma=HalfNormal(sigma=2)"; repeatable',
    )
    add("--flat-priors", action="store_true", help="flat priors on all the coefficients")


def _add_curve_arguments(add: Any) -> None:
    repeatable_pair = {"action": "append", "type": _parse_pair}
    add("--curve", choices=curves.__all__, help='fit this curve; FORMULA is then "y ~ x"')
    add("--fixed", **repeatable_pair, metavar="NAME=VALUE", help="fix a parameter; repeatable")
    add(
        "--vary",
        **repeatable_pair,
        metavar="NAME=FORMULA",
        help='such as "top=(1|plate)"; repeatable',
    )


def _add_sampling_arguments(add: Any) -> None:
    add("--sampler", choices=SAMPLER_NAMES, help="default auto")
    add("--draws", type=int, metavar="N", help="draws per chain (default 1000)")
    add("--chains", type=int, metavar="N", help="default 4")
    add("--seed", type=int, metavar="N", help="random seed, for a reproducible result")
    add(
        "--start",
        action="append",
        type=float,
        nargs="+",
        metavar="B",
        help="an additional starting point: every coefficient, in order",
    )


def _add_reading_arguments(add: Any) -> None:
    add("--index", metavar="COLUMN", help="labels for the rows; by default they count from 0")
    add(
        "--separator", type=_parse_separator, metavar="CHAR", help='one character, "tab" or "space"'
    )
    add("--decimal", metavar="MARK", help='"." or ","')
    add("--encoding", metavar="NAME", help="such as cp1252 (default UTF-8)")
    add("--sheet", metavar="NAME", help="the worksheet of an Excel file")
    add("--skip-rows", type=int, metavar="N", help="the number of rows above the header")


def get_reading_options(arguments: Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `read_table`."""
    return _get_supplied_options(arguments, _READING_OPTIONS)


def build_model_options(arguments: Namespace) -> dict[str, Any]:
    """Build the keyword arguments for `fit`, or for `fit_curve` with ``--curve``."""
    options = _get_supplied_options(arguments, _MODEL_OPTIONS + _SAMPLING_OPTIONS)
    for flag, keyword in _MAPPING_FLAGS.items():
        if pairs := getattr(arguments, flag[2:].replace("-", "_")):
            if len(dict(pairs)) < len(pairs):
                raise InputError(f"{flag} is given twice for the same name. Keep one.")
            options[keyword] = dict(pairs)
    if (arguments.fixed or arguments.vary) and not arguments.curve:
        raise InputError("--fixed and --vary are for the parameters of a --curve.")
    if arguments.yerr_plus is not None:
        if arguments.yerr is None:
            raise InputError("--yerr-plus needs --yerr, the lower error bars.")
        options["yerr"] = arguments.yerr, arguments.yerr_plus
    if arguments.flat_priors:
        if arguments.prior:
            raise InputError("--flat-priors does not combine with --prior. Use --prior NAME=flat.")
        options["priors"] = "flat"
    return options | {"likelihood": _build_likelihood(arguments), "progress": not arguments.quiet}


def _build_likelihood(arguments: Namespace) -> Likelihood | str:
    likelihood_class = type(to_likelihood(arguments.likelihood))
    settings = _get_supplied_options(arguments, _LIKELIHOOD_FLAGS)
    for name in settings:
        if name not in (field.name for field in fields(likelihood_class)):
            raise InputError(
                f"{_LIKELIHOOD_FLAGS[name]} does not apply to --likelihood {arguments.likelihood}. "
                "Leave it out, or choose the likelihood that it belongs to."
            )
    if "bounds" in settings:
        settings["bounds"] = tuple(settings["bounds"])
    return likelihood_class(**settings) if settings else arguments.likelihood


def _get_supplied_options(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parse_number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _parse_separator(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)


def _parse_pair(text: str) -> tuple[str, float | str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise ArgumentTypeError(f"expected NAME=VALUE, as in x=x_err; got {text!r}")
    return name, _parse_number_or_name(value)


def _parse_prior(text: str) -> tuple[str, Any]:
    """Parse ``NAME=PRIOR`` into (name, prior). The name may itself contain "="."""
    try:
        if match := re.fullmatch(r"(.+?)=\s*([A-Z]\w*)\(([^()]*)\)", text):
            name, family, parameter_text = match.groups()
            pairs = (part.split("=") for part in parameter_text.split(",") if part.strip())
            return name.strip(), Prior(family, **{key.strip(): float(v) for key, v in pairs})
        name, setting = (part.strip() for part in text.rsplit("=", 1))
        if setting == "flat":
            return name, setting
        mean, sd = map(float, setting.split(","))
        return name, Prior("Normal", mu=mean, sigma=sd)
    except InputError as error:
        raise ArgumentTypeError(str(error).rstrip(".")) from error
    except (ValueError, TypeError) as error:
        raise ArgumentTypeError(
            f"expected x=MEAN,SD or x=flat or x=Family(name=value, ...); got {text!r}"
        ) from error
