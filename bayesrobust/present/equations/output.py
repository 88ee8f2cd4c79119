"""Format a `Notation` as LaTeX, or as MathML for the report."""

import html
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

from bayesrobust.present.equations.notation import Notation, format_number
from bayesrobust.render.latex import escape_latex

_PLACEHOLDER = re.compile(r"NAME\d+X")
_CONSTANTS_TEXT = "The constants are as follows, with vectors indexed from 0."


@dataclass(frozen=True)
class MathmlParagraph:
    text: str
    equations: list[str]


def format_latex(notation: Notation) -> str:
    """Format the paragraphs and constants, for a document that uses amsmath."""
    blocks = []
    for paragraph in notation.paragraphs:
        blocks.append(escape_latex(paragraph.text))
        if paragraph.equations:
            lines = _insert_latex_names(" \\\\\n".join(paragraph.equations), notation)
            blocks[-1] += f"\n\\begin{{align*}}\n{lines}\n\\end{{align*}}"
    if notation.constants:
        blocks.append(_CONSTANTS_TEXT)
    for symbol, values in notation.constants.items():
        numbers = ", ".join(map(format_number, values))
        blocks.append(f"${_insert_latex_names(symbol, notation)}$: {numbers}")
    return "\n\n".join(blocks) + "\n"


def build_mathml_paragraphs(notation: Notation) -> list[MathmlParagraph]:
    paragraphs = [
        MathmlParagraph(p.text, [_convert_to_mathml(e, notation) for e in p.equations])
        for p in notation.paragraphs
    ]
    return [*paragraphs, MathmlParagraph(_CONSTANTS_TEXT, [])] if notation.constants else paragraphs


def build_mathml_constants(notation: Notation) -> list[tuple[str, str]]:
    """Return each constant's symbol as MathML, and its values as text."""
    return [
        (_convert_to_mathml(symbol, notation), ", ".join(map(format_number, values)))
        for symbol, values in notation.constants.items()
    ]


def _insert_latex_names(latex: str, notation: Notation) -> str:
    return _PLACEHOLDER.sub(lambda match: escape_latex(notation.names[match[0]]), latex)


def _convert_to_mathml(latex: str, notation: Notation) -> str:
    root = convert_to_element(latex.replace("&", ""))
    for element in root.iter():
        text = html.unescape(element.text or "").replace("\\_", "_")
        if text == "~":  # the converter's \sim is an identifier, without an operator's spacing
            element.tag, text = "mo", "\N{TILDE OPERATOR}"
        element.text = notation.names.get(text, text)
    return ElementTree.tostring(root, "unicode")
