"""Regions of interest, their selection by name, and their correspondence between two scans."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np
from pydicom import Dataset

from ctreg.errors import InputError

DEFAULT_COLOR = (255, 200, 0)


@dataclass(frozen=True)
class Structure:
    """One region of interest (ROI) of a structure set. Each contour has the shape (N, 3), in LPS mm.

    Attributes:
        number: the ROINumber.
        name: the ROIName, or a generated name if that is empty.
        contours: closed planar contours on evenly spaced planes parallel to the slices of the scan. A contour inside
            another is a hole.
        open_contours: points and open polylines.
        color: the ROIDisplayColor, as RGB from 0 to 255.
        interpreted_type: the RTROIInterpretedType, such as PTV.
        description: the ROIDescription.
        physical_properties: the items of the ROI Physical Properties Sequence, which are density overrides.
        counterpart_key: the `key` of the corresponding structure on the other scan, if that has another name.
        unique_key: replaces a generated `name` in `key`, so that two unnamed ROIs are never paired by their numbers.
    """

    number: int
    name: str
    contours: Sequence[np.ndarray] = ()
    open_contours: Sequence[np.ndarray] = ()
    color: tuple[int, ...] = DEFAULT_COLOR
    interpreted_type: str = ""
    description: str = ""
    physical_properties: Sequence[Dataset] = field(default=(), repr=False)
    counterpart_key: str = ""
    unique_key: str = ""

    @property
    def key(self) -> str:
        """The case-folded identifier that is equal for corresponding structures of two scans."""
        return (self.counterpart_key or self.unique_key or self.name).casefold()


def _match_pattern(structures: Sequence[Structure], pattern: str) -> list[Structure]:
    """Return the structures whose names match the wildcard `pattern`, in which brackets are literal."""
    escaped = pattern.strip().casefold().replace("[", "[[]")
    return [structure for structure in structures if fnmatchcase(structure.name.casefold(), escaped)]


def find_structures(structures: Sequence[Structure], names: str, option: str) -> list[Structure]:
    """Return the structures that `names` selects.

    Args:
        structures: the structures of one scan.
        names: comma-separated, case-insensitive names, with `*` as a wildcard. A single name may contain commas.
        option: the option that supplied `names`, for the error message.

    Raises:
        InputError: if a name matches no structure.
    """
    if matches := _match_pattern(structures, names):
        return matches
    selected = []
    for pattern in filter(None, map(str.strip, names.split(","))):
        if not (matches := _match_pattern(structures, pattern)):
            suggestions = get_close_matches(pattern, [structure.name for structure in structures], n=1, cutoff=0)
            hint = f"did you mean {suggestions[0]!r}?" if suggestions else "give the structure set too"
            raise InputError(f"{option}: there is no structure {pattern!r}; {hint}")
        selected += matches
    return selected


def _parse_pair(fixed: Sequence[Structure], moving: Sequence[Structure], pair: str) -> tuple[Structure, Structure]:
    """Return the fixed and the moving structure that `pair` names as `fixed=moving`."""
    names = pair.split("=")
    matches = [
        find_structures(structures, name, "--same_structures")
        for structures, name in zip((fixed, moving), names, strict=False)
    ]
    if len(names) != 2 or any(len(structures) != 1 for structures in matches):
        raise InputError(f"--same_structures takes pairs of single names, such as GTV=GTV_day, not {pair.strip()!r}")
    return matches[0][0], matches[1][0]


def pair_structures(fixed: Sequence[Structure], moving: Sequence[Structure], pairs: str) -> list[Structure]:
    """Return `moving` with the `counterpart_key` of each structure that `pairs` names.

    An explicit pair takes precedence over equal names: a moving structure with the name of a paired fixed structure
    gets a key that matches nothing.

    Args:
        fixed: the structures of the fixed scan.
        moving: the structures of the moving scan.
        pairs: comma-separated `fixed=moving` names.

    Raises:
        InputError: if a pair does not name exactly one structure of each scan.
    """
    keys_by_number = {}
    for pair in filter(str.strip, pairs.split(",")):
        fixed_structure, moving_structure = _parse_pair(fixed, moving, pair)
        keys_by_number[moving_structure.number] = fixed_structure.unique_key or fixed_structure.name
    paired_keys = {key.casefold() for key in keys_by_number.values()}

    def get_counterpart_key(structure: Structure) -> str:
        if structure.number in keys_by_number:
            return keys_by_number[structure.number]
        return f"another {structure.name}" if structure.key in paired_keys else ""

    return [replace(structure, counterpart_key=get_counterpart_key(structure)) for structure in moving]
