"""Selecting the targets among a plan's structures, and representing a structure as a weighted point set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.radiotherapy.rasterization import get_roi_masks

MAX_POINT_COUNT = 20_000

MIN_ENCLOSED_RATIO = 0.95
"""A region encloses a structure if it contains this ratio of its volume."""

_TARGET_KIND_PATTERN = re.compile(r"[^a-z]*(?:i?(?P<clinical>gtv|ctv|itv)|(?P<planning>ptv))", re.IGNORECASE)
_TUMOR_NAME_PATTERN = re.compile(r"(?<![a-z])(?:tumou?r|lesion|nodule|target|metasta|i?gtv|ctv|itv)", re.IGNORECASE)


def get_target_kind(structure: Structure) -> str | None:
    """Return `clinical` if `structure` is a GTV, CTV or ITV, `planning` if it is a PTV, and otherwise None.

    Its interpreted type decides, or else the start of its name. A structure without closed contours is no target.
    """
    match = _TARGET_KIND_PATTERN.match(structure.interpreted_type) or _TARGET_KIND_PATTERN.match(structure.name)
    return match.lastgroup if match and structure.contours else None


@dataclass(frozen=True)
class WeightedPoints:
    """A point set that samples the volume of a structure.

    Attributes:
        points_lps: (N, 3), in LPS mm.
        weights: (N,), the relative volume that each point represents.
    """

    points_lps: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_mask(cls, mask: Volume) -> WeightedPoints:
        """Sample up to `MAX_POINT_COUNT` non-zero voxels of a partial-volume `mask`, reproducibly."""
        index = mask.data[0, 0].nonzero().numpy()
        index = index[np.random.default_rng(0).permutation(len(index))[:MAX_POINT_COUNT]]
        return cls(transform_points(mask.grid.index_to_lps, index), mask.data[0, 0].numpy()[*index.T])

    def select(self, mask: np.ndarray) -> WeightedPoints:
        """Return the points for which the boolean `mask`, of shape (N,), is true."""
        return WeightedPoints(self.points_lps[mask], self.weights[mask])

    def map_through(self, field: Field, jacobian: Volume) -> WeightedPoints:
        """Map the points through `field`, and scale their weights by its determinant `jacobian`."""
        volume_ratios = jacobian.sample_points(self.points_lps)[:, 0].cpu().numpy()
        return WeightedPoints(field.map_points(self.points_lps), self.weights * volume_ratios)

    @property
    def center_lps(self) -> np.ndarray:
        """The weighted centroid, (3,), in LPS mm."""
        return np.average(self.points_lps, axis=0, weights=self.weights)

    def compute_ratio_outside(self, mask: Volume) -> float:
        """Return the ratio of the volume that lies outside the partial-volume `mask`."""
        is_inside = mask.grid.contains(self.points_lps) & (mask.sample_points(self.points_lps)[:, 0].numpy() >= 0.5)
        return float(np.average(~is_inside, weights=self.weights))


def find_enclosing_ptv(target: WeightedPoints, ptvs: Sequence[Volume]) -> int | None:
    """Return the index of the smallest of the masks `ptvs` that encloses `target`.

    If none encloses it, this is the PTV that contains the most of it; None if none overlaps it.
    """
    enclosed_ratios = np.array([1 - target.compute_ratio_outside(ptv) for ptv in ptvs])
    if not enclosed_ratios.any():
        return None
    volumes_ml = [ptv.volume_ml for ptv in ptvs]
    return int(np.where(enclosed_ratios >= min(MIN_ENCLOSED_RATIO, enclosed_ratios.max()), volumes_ml, np.inf).argmin())


def get_roi_points(ct: Scan, structure: Structure) -> WeightedPoints:
    """Return the cached point set of a `structure` of `ct` that has closed contours."""
    return ct.get_cached(
        ("roi_points", structure.number), lambda: WeightedPoints.from_mask(get_roi_masks(ct)[structure.number])
    )


def list_volumetric_structures(ct: Scan) -> list[Structure]:
    """Return the structures of `ct` that have a volume."""
    return [
        structure
        for structure in ct.structures
        if structure.contours and get_roi_masks(ct)[structure.number].data.any()
    ]


def _has_overlap(ct: Scan, structure: Structure, others: Sequence[Structure]) -> bool:
    return any(
        get_roi_points(ct, structure).compute_ratio_outside(get_roi_masks(ct)[other.number]) < 1 for other in others
    )


def _is_probable_tumor(ct: Scan, structure: Structure) -> bool:
    """Return whether `structure` is named like a tumor and lies in the high-dose region, unlike `Lungs-GTV`."""
    if ct.dose is None or not _TUMOR_NAME_PATTERN.search(structure.name):
        return False
    dose = ct.dose.volume
    is_high_dose = dose.sample_points(get_roi_points(ct, structure).points_lps) > dose.data.max() / 2
    return float(is_high_dose.float().mean()) > MIN_ENCLOSED_RATIO


def select_targets(ct: Scan) -> list[Structure]:
    """Return each GTV, CTV and ITV of `ct`, each PTV that overlaps none of those, and each probable tumor."""
    structures = list_volumetric_structures(ct)
    clinical = [structure for structure in structures if get_target_kind(structure) == "clinical"]
    planning = [structure for structure in structures if get_target_kind(structure) == "planning"]
    others = [structure for structure in structures if get_target_kind(structure) is None]
    return [
        *clinical,
        *(ptv for ptv in planning if not _has_overlap(ct, ptv, clinical)),
        *(structure for structure in others if _is_probable_tumor(ct, structure)),
    ]
