"""User-specified priors, which override the defaults while a spec is built."""

from collections.abc import Iterable, Mapping
from typing import Any

from bayesrobust.errors import InputError
from bayesrobust.model.parameters import Parameter
from bayesrobust.model.priors import Prior


def parse_priors(setting: Any) -> tuple[tuple[tuple[str, Prior], ...], bool]:
    """Parse ``priors=`` into (name, prior) pairs, and whether coefficient priors are flat."""
    is_flat = isinstance(setting, str) and setting == "flat"
    if not (is_flat or setting is None or isinstance(setting, Mapping)):
        raise InputError(
            f'priors must be None, "flat" or a dict by parameter name; got {setting!r}.'
        )
    named = setting if isinstance(setting, Mapping) else {}
    return tuple((name, Prior.from_setting(name, value)) for name, value in named.items()), is_flat


class UserPriors:
    """Looks up the user's priors by parameter name, and records the names requested."""

    def __init__(self, overrides: Iterable[tuple[str, Prior]] = ()) -> None:
        self.overrides = dict(overrides)
        self._resolved_names: list[str] = []

    def resolve_prior(self, name: str, default: Prior) -> Prior:
        """Return the user's prior truncated to the support of ``default``, or else ``default``."""
        if name in self.overrides and name in self._resolved_names:
            raise InputError(
                f"priors names {name!r}, which is both a term and a parameter of the model. "
                "Rename the column."
            )
        self._resolved_names.append(name)
        if name not in self.overrides:
            return default
        return self.overrides[name].truncate_to(default.lower, default.upper)

    def scalar(self, name: str, default: Prior) -> Parameter:
        """Create a scalar parameter with the user's prior for ``name``, or else ``default``."""
        return Parameter(name, self.resolve_prior(name, default))

    def require_all_used(self) -> None:
        """Raise `InputError` if an override does not match any parameter of the model."""
        if unknown := [name for name in self.overrides if name not in self._resolved_names]:
            raise InputError(
                f"priors names {unknown[0]!r}, which this model does not have. "
                f"Its parameters are: {', '.join(self._resolved_names)}."
            )
