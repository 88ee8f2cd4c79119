"""Find the separator and the header in the first lines of a file.

No library option does this: `csv.Sniffer`, which pandas' ``sep=None`` calls, is misled by titles.
"""

import csv
import re
from collections import Counter

from bayesrobust.data.number_parsing import is_number
from bayesrobust.data.text_columns import NA_STRINGS
from bayesrobust.errors import InputError

type Rows = list[list[str]]

WHITESPACE = " "  # as a separator, any run of spaces and tabs
_SEPARATORS = ("\t", ";", ",", "|")  # ties go to the first, since commas also occur in numbers


def find_header(sample: str, separator: str, skip_rows: int | None) -> tuple[list[str], int]:
    """Return the column names, and the index of the row at which the data start."""
    rows = split_rows(sample, separator)
    content = _clear_comments(rows, separator)
    if skip_rows is not None:
        index = skip_rows + int(separator == WHITESPACE and content[skip_rows:][:1] == [[]])
    elif separator == WHITESPACE:
        index = _find_whitespace_header(content)
    else:
        index = find_first_full_row(content)
    index = next((i for i in range(index, len(rows)) if any(rows[i])), len(rows))
    if index == len(rows):
        raise InputError("it is empty.")
    names = _parse_comment_header(sample.split("\n")[skip_rows:index], rows[index], separator)
    return (names, index) if names else (rows[index], index + 1)


def find_first_full_row(rows: Rows) -> int:
    """Find the first row with over half the maximum number of non-empty cells."""
    counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    max_count = max(counts, default=0)
    return next((index for index, count in enumerate(counts) if 2 * count > max_count), 0)


def split_rows(text: str, separator: str) -> Rows:
    lines = text.split("\n")
    if separator == WHITESPACE:
        lines = [" ".join(line.split()) for line in lines]
    return list(
        csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    )


def _clear_comments(rows: Rows, separator: str) -> Rows:
    """Replace each comment by an empty row. "# of items" is a name, and "#N/A" a value."""
    marker = re.compile("#(?! of )" if separator == WHITESPACE else "# (?!of )")
    return [
        [] if row and marker.match(row[0]) and row[0].lower() not in NA_STRINGS else row
        for row in rows
    ]


def _find_modal_width(rows: Rows) -> tuple[int, int]:
    """Return the most common field count above 1, and the number of rows that have it."""
    return (Counter(len(row) for row in rows if len(row) > 1).most_common(1) or [(1, 0)])[0]


def find_separator(sample: str, start: int) -> str:
    """Choose the separator that splits the most rows into equally many fields."""
    rows = {
        separator: [
            *filter(None, _clear_comments(split_rows(sample, separator), separator)[start:])
        ]
        for separator in (*_SEPARATORS, WHITESPACE)
    }
    scores = {separator: _find_modal_width(rows[separator])[1] for separator in rows}
    best = max(_SEPARATORS, key=scores.__getitem__)
    if 2 * scores[WHITESPACE] <= len(rows[WHITESPACE]):
        return best
    # Titles and labels also contain spaces, so choose whitespace only if the best delimiter is
    # rare, or occurs only in numbers and quoted text.
    is_rare = scores[WHITESPACE] > 2 * scores[best] and len(rows[best][-1]) == 1
    cells = {cell for row in rows[WHITESPACE] for cell in row if best in cell}
    unquoted_cells = cells - set(re.findall(r'"([^"]*)"', sample))
    return WHITESPACE if is_rare or (cells and all(map(is_number, unquoted_cells))) else best


def _find_whitespace_header(rows: Rows) -> int:
    """Find the first row with the modal field count, since a title may have more fields."""
    width = _find_modal_width(rows)[0]
    index = next((index for index, row in enumerate(rows) if len(row) == width), 0)
    if not (index and rows[index - 1] and any(map(is_number, rows[index]))):
        return index
    if (name_count := len(rows[index - 1])) != width - 1:
        raise InputError(
            f"line {index} has {name_count} names for {width} columns. Put quotes around names "
            "with spaces, or give the separator or skip-rows option."
        )
    return index - 1


def _parse_comment_header(
    title_lines: list[str], first_row: list[str], separator: str
) -> list[str]:
    """Parse column names from the last comment above the data, as `numpy.savetxt` writes it."""
    lines = [line.strip() for line in title_lines if line.lstrip().startswith("#")]
    comment = next((line.lstrip("# \t") for line in reversed(lines) if re.search(r"\w", line)), "")
    is_numeric = [is_number(cell) for cell in first_row if cell.strip().lower() not in NA_STRINGS]
    if not (comment and any(is_numeric)):
        return []
    # A row that mixes text and numbers may itself be a header (with years, for example). In that
    # case, a comment with spaces after its separators is prose, unless it has a word per column.
    words = re.findall(r'[^\s,;|"]+', comment)
    is_prose = separator != WHITESPACE and f"{separator} " in comment and not all(is_numeric)
    fields = words if is_prose else split_rows(comment, separator)[0]
    return next((names for names in (words, fields) if len(names) == len(first_row)), [])
