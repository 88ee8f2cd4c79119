"""HTML rendering with Jinja. Autoescaping applies to every value."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bayesrobust.render.tables import Overview


def render_overview_html(overview: Overview) -> str:
    return render_template("overview.html", overview=overview)


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Environment:
    return Environment(
        loader=PackageLoader("bayesrobust.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
