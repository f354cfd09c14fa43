"""Notes on labels, points and structures that a registration could not use as the user may expect."""

from collections.abc import Iterator

from ctreg.analysis.structures import MAX_SCORED_LABELS
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.transforms.labels import get_label_values

MAX_LISTED_STRUCTURES = 8


def _get_contoured_keys(scan: Scan) -> set[str]:
    return {structure.key for structure in scan.structures if structure.contours}


def _list_unpaired_structures(scan: Scan, other: Scan) -> str:
    """Return the names of the contoured structures of `scan` that have no contoured counterpart on `other`."""
    other_keys = _get_contoured_keys(other)
    names = [structure.name for structure in scan.structures if structure.contours and structure.key not in other_keys]
    remaining_count = len(names) - MAX_LISTED_STRUCTURES
    return ", ".join(names[:MAX_LISTED_STRUCTURES]) + (f" and {remaining_count} more" if remaining_count > 0 else "")


def _describe_unpaired_structures(fixed: Scan, moving: Scan) -> Iterator[str]:
    if not (fixed.structures and moving.structures):
        return
    fixed_names, moving_names = _list_unpaired_structures(fixed, moving), _list_unpaired_structures(moving, fixed)
    details = (
        f"(fixed: {fixed_names or 'none'}; moving: {moving_names or 'none'}). "
        'Pair them with --same_structures "FIXED=MOVING".'
    )
    if _get_contoured_keys(fixed).isdisjoint(_get_contoured_keys(moving)):
        yield f"The structure sets have no contoured structure with a name in common, so none was scored {details}"
    elif fixed_names and moving_names:
        yield f"Some structures have no counterpart of the same name and were not scored {details}"


def describe_unused_inputs(case: Case) -> Iterator[str]:
    """Yield a note for each input of `case` that is empty, unpaired or only partly reported."""
    fixed, moving = case.fixed, case.moving
    yield from _describe_unpaired_structures(fixed, moving)
    if fixed.points and moving.points and bool(fixed.points.names) != bool(moving.points.names):
        yield f"Only the {'fixed' if fixed.points.names else 'moving'} points have names, so they were paired by row."
    for side, labels in (("fixed", fixed.labels), ("moving", moving.labels)):
        label_count = len(get_label_values(labels)) if labels else None
        if label_count == 0:
            yield f"The {side} label map is empty: all its voxels are 0."
        elif label_count and label_count > MAX_SCORED_LABELS:
            yield f"The {side} label map has {label_count} labels; only the first {MAX_SCORED_LABELS} are listed."
