"""The statement of a model: paragraphs with equations, and the constants that they use."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesrobust.backends.pymc_names import to_data_name
from bayesrobust.data import Design
from bayesrobust.model.spec import Spec

_SIGNIFICANT_DIGITS = 7  # enough to reproduce a log density to about 1e-5


@dataclass(frozen=True)
class Paragraph:
    """Plain text, followed by LaTeX equations that each have one "&" to align on."""

    text: str
    equations: tuple[str, ...]


@dataclass(frozen=True)
class Notation:
    """Collects the paragraphs and constants of ``spec``.

    A name from the user's data never enters an equation. `quote_name` puts a placeholder there,
    which each output format replaces with text that it has escaped.
    """

    design: Design
    spec: Spec
    paragraphs: list[Paragraph] = field(default_factory=list)
    constants: dict[str, list[float]] = field(default_factory=dict)  # by LaTeX symbol
    names: dict[str, str] = field(default_factory=dict)  # by placeholder

    def add_paragraph(self, text: str, *equations: str) -> None:
        self.paragraphs.append(Paragraph(text, equations))

    def add_constant(self, symbol: str, value: Any) -> str:
        """Record a scalar or vector, and return its ``symbol``."""
        self.constants[symbol] = np.ravel(value).tolist()
        return symbol

    def add_candidate_constants(self, template: str, values: Any) -> None:
        """Record ``values[k]`` for each candidate model, with ``k`` for "#" in ``template``."""
        for k, value in enumerate(values):
            self.add_constant(template.replace("#", str(k)), value)

    def quote_name(self, name: str) -> str:
        self.names[placeholder := f"NAME{len(self.names)}X"] = name
        return rf"\text{{{placeholder}}}"

    def define_column(self, symbol: str, name: str) -> str:
        """Return the equation that identifies ``symbol`` with a variable of constant_data."""
        return f"{symbol} &= {self.quote_name(to_data_name(name))}"


def format_number(value: float) -> str:
    """Format ``value`` as Python and most other languages read it."""
    return f"{value:z.{_SIGNIFICANT_DIGITS}g}"


def format_latex_number(value: float) -> str:
    mantissa, _, exponent = format_number(value).partition("e")
    return rf"{mantissa} \times 10^{{{int(exponent)}}}" if exponent else mantissa
