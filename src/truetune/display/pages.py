"""HTML from the templates, in which users' text stays text."""

from functools import cache
from typing import TYPE_CHECKING, Any

from truetune.display import wording

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: Any) -> str:
    return wording.printable(_environment().get_template(template).render(values))


@cache
def _environment() -> "Environment":
    import jinja2  # here, so that `--help` does not wait for it

    return jinja2.Environment(
        loader=jinja2.PackageLoader("truetune.display"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
