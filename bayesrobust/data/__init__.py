"""Input handling: convert a table and a formula to a validated `Design`."""

from bayesrobust.data.builder import build_curve_design, build_design
from bayesrobust.data.design import Design
from bayesrobust.data.messages import describe_rows

__all__ = ["Design", "build_curve_design", "build_design", "describe_rows"]
