"""The state that the builders of a spec's parts share."""

from collections.abc import Callable
from typing import Any

from bayesrobust.data import Design
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.settings import Settings
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.scale import median
from bayesrobust.search.result import SearchResult


class BuildContext:
    """The inputs to every part of a spec, and the start values that the parts register.

    ``reference_fit`` centres and scales the default priors. Each of ``start_rules`` maps a fit of
    the mean to start values for some of the parameters.
    """

    def __init__(
        self, design: Design, settings: Settings, priors: UserPriors, search: SearchResult
    ) -> None:
        self.design, self.settings, self.priors, self.search = design, settings, priors, search
        self.initial_fits, self.reference_fit = search.initial_fits, search.starts[0].fit
        self.median_yerr = 0.0 if design.yerr is None else float(median(design.yerr))
        self.has_sigma = settings.scatter and settings.likelihood.is_additive
        self.start_rules: list[Callable[[InitialFit], dict[str, Any]]] = []
        self._fixed_starts: dict[str, Any] = {}

    def add_fixed_starts(self, values: dict[str, Any]) -> None:
        self._fixed_starts |= values

    def build_start(self, fit: InitialFit) -> dict[str, Any]:
        values = {name: value for rule in self.start_rules for name, value in rule(fit).items()}
        return self._fixed_starts | values
