"""Rendering self-contained HTML pages from Jinja templates, and the filters that the templates use."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Undefined
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from ctreg.report.colors import assign_distinct_colors
from ctreg.results.provenance import Identity
from ctreg.results.record import Record

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
MAX_SOURCE_LENGTH = 60


def format_number(value: float | None | Undefined, digits: int = 3, scale: float = 1) -> str:
    """Format `value` times `scale` with `digits` decimals and no negative zero; a dash if there is no value."""
    if value is None or isinstance(value, Undefined):
        return "–"
    return f"{value * scale:z.{digits}f}"


def format_polyline(values: Sequence[float], width: float, height: float) -> str:
    """Return the SVG points of evenly spaced `values` from 0 to 1, in a plot of `width` by `height` pixels."""
    last_index = len(values) - 1
    return " ".join(
        f"{index * width / last_index:.1f},{(1 - value) * height:.1f}" for index, value in enumerate(values)
    )


def compute_norm(vector: Sequence[float]) -> float:
    """Return the Euclidean length of `vector`."""
    return math.hypot(*vector)


def compute_ticks(maximum: float) -> list[float]:
    """Return up to eleven round axis ticks from 0 to `maximum`."""
    return [tick for tick in MaxNLocator(10, steps=[1, 2, 5, 10]).tick_values(0, maximum) if 0 <= tick <= maximum]


def describe_identity(identity: Identity | None) -> str:
    """Return the patient IDs and scan dates of `identity`, or the last scan's path if the headers have neither."""
    if identity is None:
        return ""
    patient_ids = " and ".join(dict.fromkeys(scan.patient_id for scan in identity.scans if scan.patient_id))
    dates = " and ".join(dict.fromkeys(scan.date for scan in identity.scans if scan.date))
    description = ", ".join(filter(None, (patient_ids and f"patient {patient_ids}", dates)))
    return description or identity.scans[-1].source[-MAX_SOURCE_LENGTH:]


def escape_css(text: str) -> str:
    """Escape `text` for a quoted string in a style sheet, where HTML escapes have no effect."""
    return "".join(char if char.isascii() and char.isalnum() else f"\\{ord(char):06x}" for char in text)


def get_if_set(record: Record, name: str) -> Any:
    """Return the attribute `name` of `record`, or an undefined value if it does not apply. None means not measured."""
    return getattr(record, name) if record.has_field(name) else StrictUndefined(name=name)


def with_distinct_colors(records: Sequence[Any]) -> list[Any]:
    """Return copies of `records` in which the field `color` is visible and differs between all of them."""
    colors = assign_distinct_colors([record.color for record in records])
    return [record.replace(color=color) for record, color in zip(records, colors, strict=True)]


@cache
def read_asset(name: str) -> Markup:
    """Return the script or style sheet `name` of the template directory, marked as safe HTML."""
    return Markup((TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8"))


FILTERS = (
    format_number,
    format_polyline,
    compute_norm,
    compute_ticks,
    describe_identity,
    escape_css,
    get_if_set,
    with_distinct_colors,
    read_asset,
)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in FILTERS}
    return environment


def render_template(template: str, **variables: object) -> str:
    """Render a page.

    Args:
        template: the name of a template that extends base.html.
        **variables: its variables. base.html needs `record`, a `Provenance` that also has an `identity`.
    """
    return _get_environment().get_template(template).render(**variables)


def write_page(path: Path, page: str) -> None:
    """Write the HTML text `page` to `path` as UTF-8."""
    path.write_text(page, encoding="utf-8")
