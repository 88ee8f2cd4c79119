"""Plain-text rendering of overviews and tables."""

import textwrap

from bayesrobust.render.tables import DiagnosticMessages, Overview, Table

_LINE_WIDTH = 96


def render_overview_text(overview: Overview) -> str:
    blocks = [] if overview.diagnostics is None else [render_diagnostics_text(overview.diagnostics)]
    blocks.append("\n".join([escape_unprintable(overview.title), *map(_wrap_text, overview.lines)]))
    return "\n\n".join([*blocks, *map(render_table_text, overview.tables)])


def render_diagnostics_text(diagnostics: DiagnosticMessages) -> str:
    messages = [_wrap_text(text, "! ") for text in diagnostics.cautions]
    messages += [_wrap_text(text, "- ") for text in diagnostics.notes]
    return "\n".join([_wrap_text(diagnostics.headline), *messages])


def render_table_text(table: Table) -> str:
    cells = [[escape_unprintable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "".join(
            "  " + (cell.ljust(width) if j in table.text_columns else cell.rjust(width))
            for j, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
    return "\n".join(
        filter(None, [escape_unprintable(table.title), *lines, _wrap_text(table.note, "  ")])
    )


def escape_unprintable(text: str) -> str:
    """Escape line breaks and control characters, so that a label cannot corrupt terminal output."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def _wrap_text(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        escape_unprintable(text),
        _LINE_WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
