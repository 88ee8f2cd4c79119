"""Migration from formats 1 to 4, in which two kinds of formula term had another meaning."""

import re
from collections.abc import Collection
from typing import Any

# A call of cr(), cs() or cc(), with up to two levels of parentheses in its arguments.
_SPLINE_CALL = re.compile(r"(?<![\w.`])(c[crs])\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
_MINUS_BEFORE_SPECIAL_TERM = re.compile(r"-(?=\s*(?:(s|offset)\(|\((?:[^()|]|\([^()]*\))*\|))")


def migrate_state(state: dict[str, Any]) -> None:
    """Rewrite the formulas of ``state`` in place, so that they give the design that was fitted."""
    options, context = state["options"], state["context"]
    state["formula"] = _migrate_formula(state["formula"], context)
    if "sigma" in options:
        options["sigma"] = _migrate_formula(options["sigma"], context)
    for name, formula in options.get("formulas", {}).items():
        options["formulas"][name] = _migrate_formula(formula, context)


def _migrate_formula(formula: str, context: Collection[str]) -> str:
    """Cubic splines were not centered, and a subtracted smooth, offset or group term was added."""

    def remove_centering(call: re.Match[str]) -> str:
        if call[1] in context or "constraints" in call[2]:
            return call[0]
        return f"{call[1]}({call[2].rstrip(', ')}, constraints=None)"

    def restore_term(minus: re.Match[str]) -> str:
        prefix = formula[: minus.start()]
        is_arithmetic = minus[1] in context or prefix.count("(") > prefix.count(")")
        return "-" if is_arithmetic else "+"

    return _SPLINE_CALL.sub(remove_centering, _MINUS_BEFORE_SPECIAL_TERM.sub(restore_term, formula))
