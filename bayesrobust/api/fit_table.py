"""The table that `tabulate_fits` returns."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bayesrobust.atomic import write_atomically
from bayesrobust.errors import InputError
from bayesrobust.render import documents, spreadsheet
from bayesrobust.render.publication import PublicationTable, to_cell_text
from bayesrobust.render.tables import Table, format_interval_labels
from bayesrobust.render.text import render_table_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RENDERERS = {
    ".tex": documents.render_latex,
    ".md": documents.render_markdown,
    ".html": documents.render_html,
    ".docx": documents.render_word,
    ".csv": spreadsheet.render_csv,
    ".xlsx": spreadsheet.render_excel,
}


class FitTable(pd.DataFrame):
    """A DataFrame of text with one column per fit, and one row per parameter or statistic.

    A parameter's cell reads "estimate [lower, upper]", and its attribute ``values`` holds the
    three numbers unrounded. ``attrs["notes"]`` is the list of sentences beneath the table. The
    result of ``rename``, ``drop`` or ``loc`` is again a `FitTable`.
    """

    @property
    def _constructor(self) -> type[FitTable]:
        return FitTable

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the table in the format of the path's suffix.

        An existing file is replaced only once the new one is complete.

        Parameters
        ----------
        path : str or Path
            Ends in .tex (for ``\\input``; it needs booktabs), .md, .html, .docx, .csv or .xlsx. The
            last two hold unrounded numbers, with the limits in their own columns.

        Returns
        -------
        Path

        Examples
        --------
        >>> import bayesrobust as br
        >>> table = br.tabulate_fits({"MM": br.estimate("y ~ x", br.datasets.load("line60"))})
        >>> table.rename(index={"x": "Dose (mg)"}).save("table.docx").name
        'table.docx'
        """
        if not isinstance(path, str | PathLike) or Path(path).suffix.lower() not in _RENDERERS:
            raise InputError(f"path must end in one of {', '.join(_RENDERERS)}; got {path!r}.")
        path = Path(path)
        write_atomically(path, _RENDERERS[path.suffix.lower()](self._to_publication_table()))
        return path

    def plot(self, ax: Axes | None = None, *, terms: Sequence[str] | None = None) -> Axes:
        """Draw a forest plot of the estimates and intervals.

        Parameters
        ----------
        ax : Axes, optional
            The axes to draw on; by default a new figure.
        terms : list of str, optional
            The rows to draw. The default is the coefficients other than the intercept.

        Returns
        -------
        Axes

        Examples
        --------
        >>> import bayesrobust as br
        >>> table = br.tabulate_fits({"MM": br.estimate("y ~ x", br.datasets.load("line60"))})
        >>> table.plot().get_xlabel()
        'Estimate, with its 95% interval'
        """
        from bayesrobust.plots.coefficients import plot_coefficients

        return plot_coefficients(self, ax, terms)

    def __repr__(self) -> str:
        table = self._to_publication_table()
        return render_table_text(Table("", table.header, table.rows, " ".join(table.notes)))

    def _repr_html_(self) -> str:
        return documents.render_html_fragment(self._to_publication_table())

    def _to_publication_table(self) -> PublicationTable:
        rows = [["", *self.columns], *self.astype(object).fillna("").itertuples(name=None)]
        header, *body = ([to_cell_text(cell) for cell in row] for row in rows)
        notes = [to_cell_text(note) for note in self.attrs.get("notes", ())]
        ci_prob = self.attrs.get("ci_prob")
        limits = format_interval_labels(ci_prob) if ci_prob else ["lower", "upper"]
        return PublicationTable(header, body, notes, limits)
