"""Statistics of the uncertainty on the surfaces of structures and labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.transform import Transform
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.registration.pipeline import Registration
from ctreg.transforms.labels import compute_label_boxes, get_label_values

SURFACE_POINT_COUNT = 2000
MAX_LABEL_COUNT = 128


def _is_in_fov(fov: Volume, points_lps: np.ndarray) -> np.ndarray:
    return fov.grid.contains(points_lps) & (fov.to("cpu").sample_points(points_lps)[:, 0].numpy() > 0.5)


@dataclass(frozen=True)
class SurfaceUncertainty:
    """The 95 % error bound on the surface of one structure.

    Attributes:
        mean_mm: its mean over the surface.
        p95_mm: its 95th percentile over the surface.
        mean_in_fov_mm: its mean over the part inside the common FOV; None if there is no such part.
    """

    mean_mm: float
    p95_mm: float
    mean_in_fov_mm: float | None

    @classmethod
    def from_points(cls, points_lps: np.ndarray, transform: Transform) -> SurfaceUncertainty:
        """Sample the uncertainty of `transform` at the surface points `points_lps` (N, 3) of its fixed scan."""
        assert transform.uncertainty_mm is not None
        bounds_mm = transform.uncertainty_mm[0].sample_points(points_lps)[:, 0].numpy()
        is_in_fov = _is_in_fov(transform.fields_of_view.fixed, points_lps)
        is_in_fov &= _is_in_fov(transform.fields_of_view.moving, transform.coarse_forward.map_points(points_lps))
        mean_in_fov_mm = float(bounds_mm[is_in_fov].mean()) if is_in_fov.any() else None
        return cls(float(bounds_mm.mean()), float(np.percentile(bounds_mm, 95)), mean_in_fov_mm)


SurfaceUncertainties = dict[tuple[str, int], SurfaceUncertainty]
"""By ROI name and number. A label has the name "label N", and its value as the number."""


def _sample_contours(structure: Structure) -> np.ndarray:
    """Sample the closed contours at equal arc lengths; without any, return the vertices of the open contours."""
    if not structure.contours:
        return np.concatenate(structure.open_contours)
    starts = np.concatenate(structure.contours)
    ends = np.concatenate([np.roll(contour, -1, axis=0) for contour in structure.contours])
    lengths = np.linalg.norm(ends - starts, axis=1)
    cumulative_lengths = lengths.cumsum()
    arc_lengths = np.linspace(0, lengths.sum(), SURFACE_POINT_COUNT, endpoint=False)
    segments = np.searchsorted(cumulative_lengths, arc_lengths, side="right").clip(max=len(lengths) - 1)
    ratios = 1 - (cumulative_lengths[segments] - arc_lengths) / lengths[segments].clip(min=1e-9)
    return starts[segments] + ratios[:, None] * (ends - starts)[segments]


def _sample_label_surfaces(labels: Volume) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each label's value and a subsample, in LPS mm, of the centers of its boundary voxel faces."""
    for value, box in compute_label_boxes(labels, sorted(get_label_values(labels))[:MAX_LABEL_COUNT]).items():
        mask = np.pad((labels.crop(box).data[0, 0] == value).cpu().numpy(), 1)
        faces = np.concatenate([np.argwhere(np.diff(mask, axis=axis)) + np.eye(3)[axis] / 2 for axis in range(3)]) - 1
        yield value, transform_points(box.index_to_lps, faces[:: len(faces) // SURFACE_POINT_COUNT + 1])


def compute_surface_uncertainties(scan: Scan, transform: Transform) -> SurfaceUncertainties:
    """Measure each structure and label of `scan`, the fixed scan of `transform`; none if that has no uncertainty."""
    if transform.uncertainty_mm is None:
        return {}
    surfaces_lps = {
        (structure.name, structure.number): _sample_contours(structure)
        for structure in scan.structures
        if structure.contours or structure.open_contours
    }
    if scan.labels:
        surfaces_lps |= {(f"label {value}", value): points for value, points in _sample_label_surfaces(scan.labels)}
    return {key: SurfaceUncertainty.from_points(points, transform) for key, points in surfaces_lps.items()}


def get_surface_uncertainties(registration: Registration) -> tuple[SurfaceUncertainties, SurfaceUncertainties]:
    """Return the surface uncertainties of the fixed and of the moving scan, computed once per `registration`."""

    def compute_both_sides() -> tuple[SurfaceUncertainties, SurfaceUncertainties]:
        case, transform = registration.case, registration.transform
        return (
            compute_surface_uncertainties(case.fixed, transform),
            compute_surface_uncertainties(case.moving, transform.swap_sides()),
        )

    return registration.get_cached("surface_uncertainties", compute_both_sides)
