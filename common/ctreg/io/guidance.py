"""Parse `--steer`, which selects the points, labels and structures that guide a registration."""

import re

from ctreg.data.case import Guidance
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure, find_structures
from ctreg.errors import InputError
from ctreg.transforms.labels import get_label_values

MAX_POINTS = 1000
MAX_CONTOURS = 32


def _select_label_values(terms: list[str], fixed: Scan, moving: Scan) -> list[int]:
    """Return the label values that the `terms` `labels` and `label N` select."""
    if not terms:
        return []
    if not (fixed.labels and moving.labels):
        raise InputError(f"--steer {terms[0]} needs --fixed_labels and --moving_labels")
    common_values = get_label_values(fixed.labels) & get_label_values(moving.labels)
    requested_values = {int(digits) for term in terms for digits in re.findall(r"\d+", term)}
    if missing_values := requested_values - common_values:
        raise InputError(f"--steer: label {min(missing_values)} is not in both label maps")
    if not common_values:
        raise InputError("--steer: the label maps have no value in common")
    return sorted(common_values if any(term.casefold() == "labels" for term in terms) else requested_values)


def _select_structure_pairs(names: list[str], fixed: Scan, moving: Scan) -> list[tuple[Structure, Structure]]:
    """Return the (fixed, moving) structures of `names`. A pattern with * selects only those that both scans have."""
    moving_by_key = {structure.key: structure for structure in moving.structures if structure.contours}
    pairs_by_number: dict[int, tuple[Structure, Structure]] = {}
    for name in names:
        if not fixed.structures:
            raise InputError(f"--steer {name}: give points, labels, label N, or a structure of --fixed_structures")
        pairs = {
            structure.number: (structure, moving_by_key[structure.key])
            for structure in find_structures(fixed.structures, name, "--steer")
            if structure.contours and structure.key in moving_by_key
        }
        if not pairs:
            raise InputError(
                f"--steer: {name!r} must be drawn on both scans, under the same name or paired by --same_structures"
            )
        pairs_by_number |= pairs
    return list(pairs_by_number.values())


def _check_guiding_points(fixed: Scan, moving: Scan) -> None:
    if not (fixed.points and moving.points):
        raise InputError("--steer points needs --fixed_points and --moving_points")
    if len(fixed.points.lps) > MAX_POINTS:
        raise InputError(f"--steer takes at most {MAX_POINTS} points, not {len(fixed.points.lps)}")
    for scan, points in ((fixed, fixed.points), (moving, moving.points)):
        is_inside = scan.grid.contains(points.lps)
        if not is_inside.all():
            raise InputError(f"--steer: point {is_inside.argmin() + 1} lies outside {scan.name}. Is it in LPS mm?")


def parse_guidance(text: str | None, fixed: Scan, moving: Scan) -> Guidance:
    """Resolve the value of `--steer` against the annotations of both scans.

    Args:
        text: comma-separated terms: `points`, `labels`, `label N`, or structure names. None selects nothing.
        fixed: the fixed scan.
        moving: the moving scan.

    Raises:
        InputError: if a term is not available on both scans, or the terms select too many constraints.
    """
    text = (text or "").strip()
    if not text:
        return Guidance()
    is_single_name = any(structure.name.casefold() == text.casefold() for structure in fixed.structures)
    terms = [text] if is_single_name else [term.strip() for term in text.split(",") if term.strip()]
    point_terms = [term for term in terms if term.casefold() == "points"]
    label_terms = [term for term in terms if re.fullmatch(r"labels|label\s*\d+", term, re.IGNORECASE)]
    structure_names = [term for term in terms if term not in (*point_terms, *label_terms)]
    if point_terms:
        _check_guiding_points(fixed, moving)
    guidance = Guidance(
        points=bool(point_terms),
        labels=_select_label_values(label_terms, fixed, moving),
        structures=_select_structure_pairs(structure_names, fixed, moving),
    )
    if len(guidance.names) > MAX_CONTOURS:
        raise InputError(f"--steer takes at most {MAX_CONTOURS} labels and structures, not {len(guidance.names)}")
    return guidance
