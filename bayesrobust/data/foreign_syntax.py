"""Remedies for formula syntax of R, brms and Bambi that is written differently here."""

_TRIALS = "Write the successes k as the response, and pass the total as trials='n'."
_CENSORED = (
    "Write y as the response, and pass censored=, a column with -1 or 'left' for an upper limit, "
    "1 or 'right' for a lower limit, and 0 or 'none' for a measurement."
)
_YERR = "Write y as the response, and pass its standard errors as yerr=."
_XERR = "For a predictor measured with error, write x and pass xerr={'x': 'x_err'}."
_FACTOR = "Write C(g) for a factor."
_SURFACE = "A smooth has one variable. Write s(x) + s(z), s(x, by=g) or cr(x, df=4) * cr(z, df=4)."

# By function name. brms's response modifiers, as in ``k | trials(n)``, are included.
FUNCTION_REMEDIES = {
    "cbind": (
        "For cbind(k, n - k), write the successes k as the response, and pass successes plus "
        "failures as trials='n'."
    ),
    **dict.fromkeys(["p", "prop", "proportion", "trials"], _TRIALS),
    "Surv": (
        "Write the time as the response, and pass family='weibull' and event=, the column that is "
        "1 where the event was observed."
    ),
    **dict.fromkeys(["censored", "cens"], _CENSORED),
    **dict.fromkeys(["weighted", "weights"], "Write y as the response, and pass weights=."),
    "se": _YERR,
    "me": _XERR,
    "mi": (
        "Rows with missing values are dropped. To keep them, impute several tables, fit each, and "
        f"combine the fits with br.pool_fits. {_XERR}"
    ),
    **dict.fromkeys(["factor", "as.factor"], _FACTOR),
    "ns": "Write cr(x, df=4) for a natural spline, or s(x) for a penalized one.",
    **dict.fromkeys(["te", "ti", "t2"], _SURFACE),
    "lag": "Add the lagged column, with Series.shift().",
    "ifelse": "Write np.where(condition, a, b).",
}
