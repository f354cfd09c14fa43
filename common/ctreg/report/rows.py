"""The rows in which a page lists structures: one for each, also if both scans have it."""

from collections.abc import Sequence

from ctreg.report.colors import assign_distinct_colors
from ctreg.report.limits import DICE_LIMIT, DISTANCE_LIMIT_MM, Limit
from ctreg.results.structures import StructureRecord


class StructureRow(StructureRecord):
    """A structure on a page. Its `color` differs from that of every other row.

    Attributes:
        id: its index among the page's rows.
        counterpart: the corresponding structure of the moving scan.
    """

    id: int
    counterpart: StructureRecord | None


def list_structure_rows(structures: Sequence[StructureRecord]) -> list[StructureRow]:
    """Return a row for each of `structures`, except for those of the moving scan that have a counterpart."""
    listed = [record for record in structures if record.side == "fixed" or record.counterpart_name is None]
    moving_by_name: dict[str | None, StructureRecord] = {
        record.name: record for record in structures if record.side == "moving"
    }
    colors = assign_distinct_colors([record.color for record in listed])
    return [
        StructureRow(
            **record.replace(color=color).get_fields(),
            id=index,
            counterpart=moving_by_name.get(record.counterpart_name),
        )
        for index, (record, color) in enumerate(zip(listed, colors, strict=True))
    ]


def select_drawn_rows(
    rows: Sequence[StructureRow], max_count: int, uncertainty_limit: Limit | None
) -> list[StructureRow]:
    """Select the rows whose contours the viewer draws. Targets take priority, and then rows that exceed a limit.

    Args:
        rows: all rows of the page. The selection keeps their order.
        max_count: the largest number of rows to select.
        uncertainty_limit: the limit on the mean surface uncertainty in mm, if there is one.
    """

    def get_priority(row: StructureRow) -> tuple[bool, bool]:
        exceeds_limit = DICE_LIMIT.is_exceeded_by(row.dice) or DISTANCE_LIMIT_MM.is_exceeded_by(row.mean_distance_mm)
        if uncertainty_limit and row.uncertainty_mm:
            exceeds_limit |= uncertainty_limit.is_exceeded_by(row.uncertainty_mm.mean_in_fov)
        return row.target_kind is not None, exceeds_limit

    return sorted(sorted(rows, key=get_priority, reverse=True)[:max_count], key=lambda row: row.id)
