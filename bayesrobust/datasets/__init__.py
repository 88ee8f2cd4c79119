"""Small example data sets with well-known outliers."""

from importlib import resources

import pandas as pd

from bayesrobust.errors import InputError

__all__ = ["load"]

_ROUSSEEUW_LEROY_CREDIT = (
    "As tabulated in Rousseeuw and Leroy (1987), Robust Regression and Outlier Detection"
)
_LECTURE_CREDIT = "Simulated, after the aegean.ai lecture Least Squares with Outliers"
_CREDITS = {
    "line20": "J. VanderPlas, Frequentism and Bayesianism II (2014)",
    "line60": _LECTURE_CREDIT,
    "line60_clean": _LECTURE_CREDIT,
    "two_lines": "Simulated for bayesrobust",
    "stars": _ROUSSEEUW_LEROY_CREDIT,
    "hbk": _ROUSSEEUW_LEROY_CREDIT,
    "telef": _ROUSSEEUW_LEROY_CREDIT,
    "wood": _ROUSSEEUW_LEROY_CREDIT,
    "stackloss": _ROUSSEEUW_LEROY_CREDIT,
}


def load(name: str) -> pd.DataFrame:
    """Load a bundled data set.

    Parameters
    ----------
    name : str
        - ``"line20"``: a line with error bars and three outliers (x, y, e), from
          J. VanderPlas, *Frequentism and Bayesianism II* (2014).
        - ``"line60"``, ``"line60_clean"``: a line with and without outliers (x, y, planted),
          simulated after the aegean.ai lecture *Least Squares with Outliers*.
        - ``"two_lines"``: two simulated crossing lines (x, y, e).
        - ``"stars"``: the star cluster CYG OB1 (log_te, log_light).
        - ``"hbk"``: the Hawkins-Bradu-Kass data (X1, X2, X3, Y).
        - ``"telef"``: Belgian phone calls (Year, Calls).
        - ``"wood"``: modified wood gravity (x1 to x5, y).
        - ``"stackloss"``: stack loss (Air.Flow, Water.Temp, Acid.Conc., stack.loss).

        The last five are as tabulated in Rousseeuw and Leroy, *Robust Regression and Outlier
        Detection* (1987). The book counts rows from 1, and the index here from 0.

    Returns
    -------
    DataFrame
        A new copy, with its credit in ``attrs["credit"]``.

    Examples
    --------
    >>> import bayesrobust as br
    >>> br.datasets.load("stars").shape
    (47, 2)
    """
    if not isinstance(name, str) or name not in _CREDITS:
        raise InputError(f"There is no data set {name!r}. Choose from: {', '.join(_CREDITS)}.")
    with resources.files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        frame = pd.read_csv(file)
    frame.attrs["credit"] = _CREDITS[name]
    return frame
