"""The rows of an evaluation's cases.json and cases.csv."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast

from ctreg.metrics.statistics import AUTOMATIC_MASKS_PREFIX, DISTANCES, OVERLAPS

LossCurves = Mapping[str, Sequence[float]]
"""The value of each logged term after each epoch of one training run."""


class CaseRow(TypedDict):
    """The scores of one method on one case. Each metric is a further key, because the labels determine the columns.

    Attributes:
        case: the case's name.
        method: the method's name.
        status: `done`, or `failed: ` and the problem.
        structures: `given` if the user's labels were scored, `found` if the bundle's automatic masks were.
        seconds: the registration time; None for a method that this run did not time.
        problem: why the case failed.
    """

    case: str
    method: str
    status: str
    structures: NotRequired[Literal["given", "found"]]
    seconds: NotRequired[float | None]
    problem: NotRequired[str]


def create_scored_row(
    case_name: str, method: str, has_user_labels: bool, scores: Mapping[str, float | None], seconds: float | None
) -> CaseRow:
    """Create the row of a method that was scored.

    Args:
        case_name: the case's name.
        method: the method's name.
        has_user_labels: whether the user's labels were scored rather than automatic masks.
        scores: the metrics by column name.
        seconds: the registration time, if it was measured.
    """
    row = CaseRow(case=case_name, status="done", structures="given" if has_user_labels else "found", method=method)
    return cast(CaseRow, {**row, **scores, "seconds": seconds})


def create_failed_row(case_name: str, method: str, problem: str) -> CaseRow:
    """Create the only row of the case `case_name`, on which `method` failed with the message `problem`."""
    return CaseRow(case=case_name, method=method, status=f"failed: {problem}", problem=problem)


def prefix_automatic_mask_metrics[Value](columns: Mapping[str, Value]) -> dict[str, Value]:
    """Rename the overlaps and distances among `columns` to those of the bundle's automatic masks."""
    return {
        AUTOMATIC_MASKS_PREFIX + name if name in (*OVERLAPS, *DISTANCES) else name: value
        for name, value in columns.items()
    }


def replace_non_finite_scores(row: CaseRow) -> CaseRow:
    """Return `row` with None for NaN and infinity, which JSON cannot represent."""
    non_finite_names = [name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
    return cast(CaseRow, {**row, **dict.fromkeys(non_finite_names)})


def migrate_version_1_row(row: dict[str, Any]) -> CaseRow:
    """Convert a `row` of format version 1, where `dice` was that of the union and automatic masks had no prefix."""
    if "dice" in row:
        row = row | {"dice_union": row["dice"], "dice": row["dice_per_label"]}
    return cast(CaseRow, prefix_automatic_mask_metrics(row) if row.get("structures") == "found" else row)
