"""A `PublicationTable` as LaTeX, Markdown, HTML or Word. Labels are always literal text."""

import io
import re
from collections.abc import Sequence
from string import Template
from typing import Any

from bayesrobust.render.html import render_template
from bayesrobust.render.latex import escape_latex
from bayesrobust.render.publication import Interval, Number, PublicationTable, typeset_minus_signs

# Characters that start inline markup, math or a citation in CommonMark, GitHub's or Pandoc's.
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]|~^$@#]")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_WORD_FONT = "Times New Roman"
_WORD_POINTS, _WORD_SMALL_POINTS = 10, 8.5
_WORD_MARGIN_POINTS = 72
_WORD_RULE_EIGHTHS = 6  # rule width, in eighths of a point
_WORD_CHARACTER_WIDTH = 0.5  # of a digit, as a fraction of the font size
_WORD_PADDING_POINTS = 12  # of a cell, left and right together
_LATEX_TEMPLATE = Template(r"""% Needs \usepackage{booktabs}.
% With \usepackage{graphicx}, a wide table is scaled to the width of the line.
\ifdefined\fittable\else\newsavebox{\fittable}\fi
\sbox{\fittable}{\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}%
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\begin{tabular}{$alignments}
\toprule
$rows
\bottomrule
\end{tabular}}}
\noindent\begin{minipage}{\wd\fittable}
\usebox{\fittable}\par\smallskip
\footnotesize\raggedright $notes
\end{minipage}
""")


def render_latex(table: PublicationTable) -> bytes:
    """Render a ``tabular`` with its notes, to be included in a ``table`` environment."""
    sections = [
        "\n".join(" & ".join(map(_format_latex_cell, row)) + r" \\" for row in rows)
        for rows in ([table.header], *table.stacked_sections)
    ]
    return _LATEX_TEMPLATE.substitute(
        alignments="l" + "c" * (len(table.header) - 1),
        rows="\n\\midrule\n".join(sections),
        notes=escape_latex(" ".join(table.notes)),
    ).encode()


def _format_latex_cell(cell: str) -> str:
    if not isinstance(cell, Number):
        return escape_latex(cell)
    text = re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", cell).replace("inf", r"\infty")
    text = re.sub(r",(?=\d)", "{,}", text).replace(", ", r",\,")
    return rf"{{\footnotesize ${text}$}}" if isinstance(cell, Interval) else f"${text}$"


def render_markdown(table: PublicationTable) -> bytes:
    from tabulate import tabulate

    def escape_cell(cell: str) -> str:
        if isinstance(cell, Number):
            return cell
        return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", cell).translate(_HTML_ENTITIES)

    header, *rows = ([escape_cell(cell) for cell in row] for row in (table.header, *table.rows))
    alignments = ["left"] + ["center"] * (len(header) - 1)
    text = tabulate(rows, header, "pipe", colalign=alignments, disable_numparse=True)
    return f"{text}\n\n{escape_cell(' '.join(table.notes))}\n".encode()


def render_html_fragment(table: PublicationTable) -> str:
    return render_template("publication.html", table=table, typeset=typeset_minus_signs)


def render_html(table: PublicationTable) -> bytes:
    page = render_template("publication_page.html", table=table, typeset=typeset_minus_signs)
    return page.encode()


def render_word(table: PublicationTable) -> bytes:
    from docx import Document
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Pt

    document: Any = Document()
    document.core_properties.author = document.core_properties.comments = ""
    page, style = document.sections[0], document.styles["Normal"]
    page.left_margin = page.right_margin = Pt(_WORD_MARGIN_POINTS)
    style.font.name, style.font.size = _WORD_FONT, Pt(_WORD_POINTS)
    style.paragraph_format.line_spacing = 1
    style.paragraph_format.space_before = style.paragraph_format.space_after = Pt(1)
    grid = document.add_table(0, len(table.header))
    widths = [0.0] * len(table.header)
    for index, rows in enumerate([[table.header], *table.stacked_sections]):
        for row in rows:
            cells = grid.add_row().cells
            for j, (cell, text) in enumerate(zip(cells, row, strict=True)):
                size = _WORD_SMALL_POINTS if isinstance(text, Interval) else _WORD_POINTS
                paragraph = cell.paragraphs[0]
                paragraph.add_run(typeset_minus_signs(text)).font.size = Pt(size)
                paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER if j else WD_ALIGN_PARAGRAPH.LEFT
                width = _WORD_CHARACTER_WIDTH * size * len(text) + _WORD_PADDING_POINTS
                widths[j] = max(widths[j], width)
        _add_word_rules(cells, ["bottom"] if index else ["top", "bottom"])
    scale = min(1, (page.page_width.pt - 2 * _WORD_MARGIN_POINTS) / sum(widths))
    for column, width in zip(grid.columns, widths, strict=True):
        # Word reads the cells' widths, and LibreOffice the column's.
        for part in (column, *column.cells):
            part.width = Pt(scale * width)
    document.add_paragraph().add_run(" ".join(table.notes)).font.size = Pt(_WORD_SMALL_POINTS)
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def _add_word_rules(cells: Sequence[Any], sides: Sequence[str]) -> None:
    """Add horizontal borders to ``cells``; python-docx has no interface for borders."""
    from docx.oxml import parse_xml
    from docx.oxml.ns import nsdecls

    rules = "".join(f'<w:{side} w:val="single" w:sz="{_WORD_RULE_EIGHTHS}"/>' for side in sides)
    for cell in cells:
        borders = parse_xml(f"<w:tcBorders {nsdecls('w')}>{rules}</w:tcBorders>")
        cell._tc.get_or_add_tcPr().append(borders)
