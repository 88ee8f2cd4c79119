"""Literal text in LaTeX."""

import re
from functools import cache
from typing import Any

# What pylatexenc leaves to be misread: "|" is a dash in LaTeX's default font encoding, "[" and "*"
# can be arguments of a preceding \\, and the others form ligatures.
_REPLACEMENTS = {"|": r"\textbar", "[": "{[}", "*": "{*}", "`": r"\`{}", "-": "-{}"}


@cache
def _build_encoder() -> Any:
    from pylatexenc import latexencode

    replacements = {ord(character): code for character, code in _REPLACEMENTS.items()}
    rule = latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, replacements)
    return latexencode.UnicodeToLatexEncoder(
        conversion_rules=[rule, "defaults"], unknown_char_warning=False
    )


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets ``text`` as it is."""
    return re.sub(r"-\{\}(?!-)", "-", _build_encoder().unicode_to_latex(text))
