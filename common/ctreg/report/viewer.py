"""The volumes of the report's viewer. All lie in the moving scan's frame, so that scan is displayed as acquired."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from ctreg.analysis.structures import format_label_name
from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import compute_min_determinant
from ctreg.geometry.transform import FOV_SPACING_MM
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import gaussian_blur
from ctreg.ops.sampling import transform_vectors
from ctreg.ops.vectors import compute_norms
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.registration.pipeline import Registration
from ctreg.report.rows import StructureRow
from ctreg.report.volume_encoding import EncodedVolume, create_display_grid, encode_integers, encode_volume
from ctreg.results.record import JsonObject
from ctreg.results.regions import Region
from ctreg.results.scores import FieldStatistics
from ctreg.threads import locked_cached_property, run_parallel
from ctreg.tissue import AIR_HU
from ctreg.transforms.intensity import calibrate_hu
from ctreg.transforms.labels import compute_label_boxes, get_label_values
from ctreg.transforms.warping import warp_image

MAX_FINE_VOXELS = 6e6
MAX_COARSE_VOXELS = 5e5
MAX_MASK_VOXELS = 2.5e5
MIN_FINE_SPACING_MM = 1.0
MAX_FINE_SPACING_MM = 2.5
COARSE_SPACING_MM = 4.0

HU_LEVELS = np.interp(np.arange(256), (0, 45, 220, 255), (AIR_HU, -500, 375, 2000))
"""The HU of each 8-bit level. Soft tissue gets steps of 5 HU, also in a CBCT that is far too dark."""

UNIT_LEVELS = np.linspace(0, 1, 256)
PARTIAL_VOLUME_STEPS = 8
SOFT_TISSUE_RANGE_HU = (-120, 100)
SOFT_TISSUE_WINDOW_HU = (40.0, 400.0)
"""The level and the width."""

LUNG_RANGE_HU = (-900, -500)
MIN_LUNG_RATIO = 0.1
"""A scan with a larger ratio of lung voxels opens with the wide window."""

MAX_INCONSISTENCY_MM = 4.0

type Alignment = Literal["before", "after"]
"""The linear registration alone, or the whole registration."""

type Annotations = dict[int | str | None, Volume | np.ndarray]
"""A scan's structures by ROI number and its labels by name, each as a partial-volume mask or as one point (1, 3)."""


class FieldPair(NamedTuple):
    """The DVFs from the fixed scan to the moving scan, and back."""

    forward: Field
    inverse: Field

    @classmethod
    def from_linear(cls, fixed_to_moving: np.ndarray) -> FieldPair:
        """Create the fields of the 4×4 matrix `fixed_to_moving` in LPS mm, on the CPU."""
        grid, prototype = Grid.from_center((2, 2, 2), 1), torch.zeros(1)
        return cls(
            Field.from_linear(fixed_to_moving, grid, prototype),
            Field.from_linear(np.linalg.inv(fixed_to_moving), grid, prototype),
        )


class LabeledRegions(NamedTuple):
    """Regions of the fixed scan. In `labels`, the value N marks `regions[N - 1]`."""

    labels: Volume
    regions: Sequence[Region]


def _coarsen_grid(grid: Grid, spacing_mm: float) -> Grid:
    """Return `grid` with a spacing of about `spacing_mm` along each axis on which it is finer than that."""
    return grid.resize(np.minimum(np.ceil(grid.extent_mm / spacing_mm), grid.shape))


def _compute_display_hu(scan: Scan, display_grid: Grid) -> Volume:
    """Return `scan` in HU, with air outside its field of view, at a resolution sufficient for `display_grid`."""
    hu, fov = (volume.to("cpu") for volume in scan.get_hu_and_fov(FOV_SPACING_MM))
    if max(display_grid.spacing_mm.min(), scan.grid.spacing_mm.min()) > 0.9 * FOV_SPACING_MM:
        return hu
    fine_grid = _coarsen_grid(scan.grid, display_grid.spacing_mm.min())
    finite_image = scan.image.with_data(scan.image.data.cpu().nan_to_num(AIR_HU, AIR_HU, AIR_HU))
    image = finite_image.resample_to(fine_grid, antialias=False)
    return image.with_data(calibrate_hu(image.data, fov.resample_to(fine_grid, "zeros").data > 0.6))


def _encode_scan(hu: Volume) -> EncodedVolume:
    return encode_volume(hu, HU_LEVELS, "jpeg")


def _fit_soft_tissue_window(warped_ct: Volume, moving: Volume) -> list[float]:
    """Return the level and width that display the CT's soft tissue in `moving`, whatever its shading."""
    ct_hu, moving_hu = (scan.data[..., ::3, ::3, ::3] for scan in (warped_ct, moving))
    is_soft_tissue = (ct_hu > SOFT_TISSUE_RANGE_HU[0]) & (ct_hu < SOFT_TISSUE_RANGE_HU[1]) & (moving_hu > AIR_HU + 100)
    differences = (moving_hu - ct_hu)[is_soft_tissue]
    p10, median, p90 = np.percentile(differences.numpy(), (10, 50, 90)) if len(differences) else (0, 0, 0)
    level, width = SOFT_TISSUE_WINDOW_HU
    return [float(round(level + median, -1)), float(round(max(width, 2 * (p90 - p10)), -1))]


def _collect_annotations(scan: Scan, names: Collection[str]) -> Annotations:
    """Return all structures of `scan`, and its labels that are among `names`."""
    annotations: Annotations = {
        structure.number: structure.open_contours[0][:1] for structure in scan.structures if structure.open_contours
    }
    annotations.update(get_roi_masks(scan).items())
    if scan.labels:
        labels = scan.labels.to("cpu")
        values = sorted(value for value in get_label_values(labels) if format_label_name(value) in names)
        for value, box in compute_label_boxes(labels, values).items():
            annotations[format_label_name(value)] = Volume((labels.crop(box).data == value).float(), box)
    return annotations


def _find_anchor_lps(mask: np.ndarray, grid: Grid) -> list[float]:
    """Return the position of the voxel of `mask` nearest to its centroid, which may itself lie outside the mask."""
    indices = np.argwhere(mask)
    nearest_index = indices[np.square(indices - indices.mean(0)).sum(1).argmin()]
    return transform_points(grid.index_to_lps, nearest_index).tolist()


def _create_grid_around(points_lps: np.ndarray, margin_mm: float, spacing_mm: float, max_voxels: float) -> Grid:
    bounds_lps = np.stack([points_lps.min(0) - margin_mm, points_lps.max(0) + margin_mm])
    return create_display_grid(bounds_lps, spacing_mm, max_voxels)


def _encode_mask(mask: Volume, fields: FieldPair | None) -> EncodedVolume | None:
    """Encode a partial-volume mask, whose 0.5 isoline the script draws. With `fields`, warp it from the fixed scan."""
    points_lps = transform_points(mask.grid.resize((5, 5, 5)).index_to_lps, np.argwhere(np.ones((6, 6, 6))) - 0.5)
    if fields:
        points_lps = fields.forward.map_points(points_lps)
    margin_mm = 3 + 0.03 * np.ptp(points_lps, axis=0).max()
    grid = _create_grid_around(points_lps, margin_mm, MIN_FINE_SPACING_MM, MAX_MASK_VOXELS)
    antialiased = mask.resample_to(_coarsen_grid(mask.grid, grid.spacing_mm.min()))
    if fields:
        weights = fields.inverse.resample_approximately(grid).warp_volume(antialiased, padding="zeros")
    else:
        weights = antialiased.resample_to(grid, "zeros")
    max_weight = float(weights.data.max())
    if max_weight == 0:
        return None
    quantized = (weights.data * (PARTIAL_VOLUME_STEPS / max_weight)).round_().div_(PARTIAL_VOLUME_STEPS)
    anchor_lps = _find_anchor_lps(quantized[0, 0].numpy() == 1, grid)
    return encode_volume(weights.with_data(quantized), UNIT_LEVELS) | {"at": anchor_lps}


@dataclass(frozen=True)
class Viewer:
    """Encodes the fixed scan and its annotations for each `Alignment`, with the moving scan and the DVF's maps.

    Attributes:
        registration: the registration to display.
        regions: the flagged regions, by kind.
        dose: in the moving scan's frame.
        override_densities: turns the warped fixed scan into the deformed CT, in place; None if the two are equal.
        room_to_moving: by ROI number, the couch match of each structure that is fixed in the treatment room.
    """

    registration: Registration
    regions: Mapping[str, LabeledRegions]
    dose: Volume | None
    override_densities: Callable[[Volume], None] | None
    room_to_moving: Mapping[int, np.ndarray]

    @locked_cached_property
    def _fields(self) -> dict[Alignment, FieldPair]:
        linear, transform = self.registration.linear_field.to("cpu"), self.registration.transform
        return {
            "before": FieldPair(linear, FieldPair.from_linear(linear.linear).inverse),
            "after": FieldPair(transform.coarse_forward.to("cpu"), transform.coarse_inverse.to("cpu")),
        }

    @locked_cached_property
    def _coarse_grid(self) -> Grid:
        """A grid that covers the whole fixed scan."""
        fixed_grid = self.registration.case.fixed.grid
        corners_lps = transform_points(self.registration.linear_field.linear, fixed_grid.corners_lps)
        return create_display_grid(corners_lps, COARSE_SPACING_MM, MAX_COARSE_VOXELS)

    @locked_cached_property
    def _fine_grid(self) -> Grid:
        """A grid with the moving scan's spacing, around the tissue in that scan."""
        moving = self.registration.case.moving
        hu, fov = moving.get_hu_and_fov(FOV_SPACING_MM)
        values, grid = hu.data[..., ::2, ::2, ::2], fov.grid.downsample()
        minimum = float(values.min())
        threshold = minimum + 0.35 * (min(float(values.max()), 0) - minimum) + 1
        tissue = (gaussian_blur((values > threshold).float(), 1.5) > 0.6).cpu()
        box = grid.crop_to_points(Volume(tissue, grid).compute_bounding_box().corners_lps, 16) if tissue.any() else grid
        spacing_mm = moving.grid.spacing_mm[moving.grid.find_nearest_axes(np.eye(3))]
        spacing_mm = spacing_mm.clip(MIN_FINE_SPACING_MM, MAX_FINE_SPACING_MM)
        return create_display_grid(box.corners_lps, spacing_mm, MAX_FINE_VOXELS)

    @locked_cached_property
    def _moving_hu(self) -> Volume:
        hu = _compute_display_hu(self.registration.case.moving, self._fine_grid)
        return hu.resample_to(self._fine_grid, antialias=False)

    @locked_cached_property
    def _fixed_hu(self) -> Volume:
        return _compute_display_hu(self.registration.case.fixed, self._fine_grid)

    def _warp_fixed_scan(self, alignment: Alignment, grid: Grid) -> Volume:
        return warp_image(self._fields[alignment].inverse.resample_approximately(grid), self._fixed_hu, AIR_HU)

    def _encode_registered_scan(self) -> tuple[EncodedVolume, JsonObject]:
        """Return the warped fixed scan, and the content derived from it: default windows and `deformedCtPatch`."""
        warped = self._warp_fixed_scan("after", self._fine_grid)
        samples = warped.data[..., ::3, ::3, ::3]
        lung_ratio = ((samples > LUNG_RANGE_HU[0]) & (samples < LUNG_RANGE_HU[1])).float().mean()
        return _encode_scan(warped), {
            "showsLung": bool(lung_ratio > MIN_LUNG_RATIO),
            "softWindows": {"fixed": SOFT_TISSUE_WINDOW_HU, "moving": _fit_soft_tissue_window(warped, self._moving_hu)},
            "deformedCtPatch": self._encode_overridden_voxels(warped),
        }

    def _encode_overridden_voxels(self, warped: Volume) -> EncodedVolume | None:
        """Encode the voxels where the deformed CT differs from `warped`. All others get level 0, which compresses."""
        if self.override_densities is None:
            return None
        deformed = warped.with_data(warped.data.clone())
        self.override_densities(deformed)
        patch = deformed.data.clamp(min=float(HU_LEVELS[1]))
        patch.masked_fill_(deformed.data == warped.data, float(HU_LEVELS[0]))
        return encode_volume(warped.with_data(patch), HU_LEVELS)

    def _encode_structure(self, row: StructureRow, fixed: Annotations, moving: Annotations) -> JsonObject:
        """Encode the fixed scan's mask `before`, `after` and in the `room`, and the mask `drawn` on the moving scan."""
        is_label, is_on_fixed = row.roi_number is None, row.side == "fixed"
        key = row.name if is_label else row.roi_number
        annotation = (fixed if is_on_fixed else moving).get(key)
        if row.counterpart:
            drawn = moving.get(row.counterpart.roi_number)
        else:
            drawn = moving.get(key) if is_label or not is_on_fixed else None
        content: JsonObject = {"drawn": _encode_mask(drawn, None) if isinstance(drawn, Volume) else None}
        for alignment in self._fields:
            fields = self._fields["before" if row.is_rigid else alignment]
            if isinstance(annotation, np.ndarray):
                point_lps = fields.forward.map_points(annotation) if is_on_fixed else annotation
                content[alignment] = {"at": point_lps[0].tolist()}
            else:
                content[alignment] = _encode_mask(annotation, fields) if annotation and is_on_fixed else None
        room_to_moving = None if row.roi_number is None else self.room_to_moving.get(row.roi_number)
        if is_on_fixed and isinstance(annotation, Volume) and room_to_moving is not None:
            content["room"] = _encode_mask(annotation, FieldPair.from_linear(room_to_moving))
        return content | {"id": row.id, "name": row.name, "colour": row.color}

    def _encode_regions(self, labels: Volume, regions: Sequence[Region]) -> EncodedVolume:
        """Encode the warped region `labels`, with a position inside each of `regions`."""
        forward, inverse = self._fields["after"]
        labels = labels.to("cpu")
        voxels_lps = forward.map_points(transform_points(labels.grid.index_to_lps, labels.data[0, 0].nonzero().numpy()))
        centers_lps = forward.map_points(np.array([region.center_lps for region in regions]))
        points_lps = np.concatenate([voxels_lps, centers_lps])
        grid = _create_grid_around(points_lps, 8, labels.grid.spacing_mm.min(), 4 * MAX_COARSE_VOXELS)
        warped = warp_image(inverse.resample_approximately(grid), labels, fill_value=0, interpolation="nearest")
        values, anchors_lps = warped.data[0, 0].numpy(), centers_lps.tolist()
        for index, slices in enumerate(ndimage.find_objects(values, len(regions))):
            if slices is not None:
                subgrid = grid.get_subgrid([axis_slice.start for axis_slice in slices], grid.shape)
                anchors_lps[index] = _find_anchor_lps(values[slices] == index + 1, subgrid)
        return encode_integers(warped) | {"anchors": anchors_lps}

    def _encode_jacobian(self, inverse: Field, statistics: FieldStatistics) -> tuple[EncodedVolume, list[list[float]]]:
        """Return the Jacobian determinant on the grid of `inverse`, and the positions of its minimum and maximum."""
        forward, grid = self._fields["after"].forward, inverse.grid
        cell_grid = Grid(
            tuple(size - 1 for size in forward.grid.shape),
            forward.grid.index_to_lps @ create_affine(shift=(0.5, 0.5, 0.5)),
        )
        determinants = compute_min_determinant(forward.deformation)[:, None] * np.linalg.det(forward.linear)
        jacobian = inverse.warp_volume(Volume(determinants, cell_grid))
        # The table's extremes are those of the written DVF, which is finer, so they are inserted into the map.
        minimum, maximum = max(statistics.min_jacobian, 0.01), max(statistics.max_jacobian, 0.01)
        extremes_lps = forward.map_points(np.array([statistics.min_jacobian_lps, statistics.max_jacobian_lps]))
        indices = transform_points(grid.lps_to_index, extremes_lps).round()
        indices = indices.clip(0, np.subtract(grid.shape, 1)).astype(int)
        jacobian.data[0, 0, *indices.T] = torch.tensor([minimum, maximum])
        levels = np.geomspace(minimum, max(maximum, minimum * 1.001), 256)
        return encode_volume(jacobian, levels), transform_points(grid.index_to_lps, indices).tolist()

    def _encode_maps(self, statistics: FieldStatistics) -> JsonObject:
        """Encode the maps of the DVF on the coarse grid."""
        grid, transform = self._coarse_grid, self.registration.transform
        forward, inverse = self._fields["after"].forward, self._fields["after"].inverse.resample_to(grid)
        jacobian, extremes_lps = self._encode_jacobian(inverse, statistics)
        inconsistency_mm = compute_norms(inverse.compose(forward).compute_displacement_lps())
        linear_displacement = self._fields["before"].inverse.resample_to(grid).compute_displacement_lps()
        deformation_mm = transform_vectors(forward.linear, inverse.compute_displacement_lps() - linear_displacement)
        max_deformation_mm = float(deformation_mm.abs().max()) + 1e-3
        deformation_levels = np.linspace(-max_deformation_mm, max_deformation_mm, 256)
        maps = {
            "jacobian": jacobian,
            "inconsistency": encode_volume(Volume(inconsistency_mm, grid), UNIT_LEVELS * MAX_INCONSISTENCY_MM),
            "seen": encode_volume(Volume(transform.swap_sides().compute_common_fov(grid).round(), grid), UNIT_LEVELS),
            "motion": encode_volume(Volume(deformation_mm, grid), deformation_levels),
        }
        if transform.uncertainty_mm:
            uncertainty_mm = transform.uncertainty_mm[1].resample_to(grid)
            maps["uncertainty"] = encode_volume(uncertainty_mm, np.geomspace(0.25, 100, 256))
        return {"maps": maps, "extremes": extremes_lps}

    def _encode_doses(self) -> dict[str, EncodedVolume | None]:
        """Encode the dose finely around its isodose lines, and coarsely over its whole grid for the readout."""
        dose = self.dose
        max_dose = float(dose.data.max()) if dose else 0.0
        if dose is None or not max_dose > 0:
            return {"dose": None, "coarseDose": None}
        isodose_box = dose.with_data(dose.data > 0.1 * max_dose).compute_bounding_box()
        box = dose.grid.crop_to_points(isodose_box.corners_lps, 10)
        grids = {
            "dose": create_display_grid(box.corners_lps, FOV_SPACING_MM, 2 * MAX_COARSE_VOXELS),
            "coarseDose": create_display_grid(dose.grid.corners_lps, COARSE_SPACING_MM, MAX_COARSE_VOXELS),
        }
        return {
            name: encode_volume(dose.resample_to(grid, "zeros", antialias=False), UNIT_LEVELS * max_dose)
            for name, grid in grids.items()
        }

    def encode_content(self, rows: Sequence[StructureRow], field_statistics: FieldStatistics) -> JsonObject:
        """Return the JSON that the page's script reads, with the contours of `rows` and the DVF's extremes."""
        case, names = self.registration.case, {row.name for row in rows}
        fixed_annotations, moving_annotations = (
            _collect_annotations(scan, names) for scan in (case.fixed, case.moving)
        )
        moving, maps, (after, windows), before, backdrops, regions, doses, *structures = run_parallel(
            lambda: _encode_scan(self._moving_hu),
            partial(self._encode_maps, field_statistics),
            self._encode_registered_scan,
            lambda: _encode_scan(self._warp_fixed_scan("before", self._fine_grid)),
            lambda: {name: _encode_scan(self._warp_fixed_scan(name, self._coarse_grid)) for name in self._fields},
            lambda: {kind: self._encode_regions(*labeled) for kind, labeled in self.regions.items()},
            self._encode_doses,
            *(partial(self._encode_structure, row, fixed_annotations, moving_annotations) for row in rows),
        )
        scans = {"scans": {"moving": moving, "before": before, "after": after}, "backdrops": backdrops}
        return scans | windows | maps | doses | {"structures": structures, "regions": regions}
