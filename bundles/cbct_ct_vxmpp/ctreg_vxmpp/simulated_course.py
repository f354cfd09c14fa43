"""A simulated treatment course, written as a planning system's DICOM export, for the demo, tests and benchmarks."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydicom import Dataset
from pydicom.uid import RTPlanStorage, generate_uid

from ctreg.data.attributes import create_dataset, create_reference, set_attributes
from ctreg.data.dose import Dose
from ctreg.data.scan import Scan
from ctreg.data.series import Series
from ctreg.data.structures import Structure
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose import create_dose_object
from ctreg.io.dicom.objects import SeriesStamp, copy_attributes, create_object, write_object
from ctreg.io.dicom.registration import create_rigid_registration
from ctreg.io.dicom.series import create_series
from ctreg.io.dicom.structures import create_structure_set
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import gaussian_blur
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.radiotherapy.targets import WeightedPoints, get_target_kind
from ctreg.simulation.conebeam import ConeBeamGeometry, simulate_cone_beam
from ctreg.simulation.motion import (
    sample_affine,
    sample_elastic_deformation,
    simulate_contraction,
    simulate_weight_loss,
)
from ctreg.simulation.tissue import add_solid_tissue
from ctreg.transforms.anatomy import segment_bones
from ctreg.transforms.masks import segment_body_and_lungs
from ctreg_vxmpp.example import phantom_ct

SLP_AXES = np.eye(3)[:, ::-1]
"""The directions of a DICOM series' slice, row and column indices."""
TUMOR_CENTER_LPS = np.array([-66.0, 10, 90])
TUMOR_RADIUS_MM = 18
PTV_MARGIN_MM = 7
PRESCRIPTION_GY = 60
UNIT_SPHERE_VOLUME = 4.19


@dataclass(frozen=True)
class FractionSimulation:
    """The parameters of one simulated fraction.

    Attributes:
        date: The date as YYYYMMDD, which is also the seed.
        weight_loss_mm: The inward displacement of the skin.
        shrinkage: The ratio by which the radius of the first clinical target decreases.
        setup_error_mm: The error of the couch match, as an LPS translation.
    """

    date: str
    weight_loss_mm: float = 0.0
    shrinkage: float = 0.0
    setup_error_mm: tuple[float, float, float] = (0, 0, 0)


PHANTOM_FRACTIONS = (
    FractionSimulation("20200113"),
    FractionSimulation("20200114", setup_error_mm=(0, 10, 22)),
    FractionSimulation("20200120", weight_loss_mm=13),
    FractionSimulation("20200127", shrinkage=0.25),
)


def _write_datasets(directory: Path, description: str, datasets: Iterable[Dataset]) -> None:
    """Write `datasets` with another Manufacturer, since a course ignores objects that ctreg wrote."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        set_attributes(dataset, {"Manufacturer": "simulation", "SeriesDescription": description})
        write_object(directory / f"{dataset.Modality}.{dataset.SeriesInstanceUID[-6:]}.{index}.dcm", dataset)


def _create_ct_series(hu: Volume, patient_header: Dataset, date: str) -> Series:
    """Create a CT series in the study of `patient_header`, with a new frame of reference."""
    header = copy_attributes(patient_header, ("PatientID", "PatientName", "StudyInstanceUID", "PatientPosition"))
    header.FrameOfReferenceUID = generate_uid(None)
    return create_series(hu, header, "simulated", SeriesStamp(date, "090000", ""))


def _to_slice_grid(grid: Grid, spacing_mm: tuple[float, float, float]) -> Grid:
    """Return a grid in DICOM's axis order that covers the LPS `grid`."""
    return Grid.from_center(np.ceil(grid.extent_mm[::-1] / spacing_mm), spacing_mm, grid.center_lps, SLP_AXES)


def _measure_clinical_target(ct: Scan) -> tuple[np.ndarray, float]:
    """Return the centroid in LPS and the equivalent sphere radius in mm of the first clinical target."""
    target = next(structure for structure in ct.structures if get_target_kind(structure) == "clinical")
    mask = get_roi_masks(ct)[target.number]
    volume_mm3 = float(mask.data.sum()) * mask.grid.spacing_mm.prod()
    return WeightedPoints.from_mask(mask).center_lps, np.cbrt(volume_mm3 / UNIT_SPHERE_VOLUME)


def write_fraction(
    directory: Path, ct: Scan, fraction: FractionSimulation, voxel_mm: tuple[float, float, float] = (2, 2, 2)
) -> None:
    """Simulate a fraction, and write its CBCT series and its couch match as a spatial registration object.

    Args:
        directory: The directory to write to, which is created if necessary.
        ct: The planning CT, with its DICOM series and at least one clinical target.
        fraction: The fraction's parameters.
        voxel_mm: The spacing of the CBCT's slices, rows and columns.
    """
    assert ct.series is not None
    rng = np.random.default_rng(int(fraction.date))
    hu, fov = ct.get_hu_and_fov(min(max(voxel_mm), 3))
    grid, device = hu.grid, hu.data.device
    target_lps, target_radius_mm = _measure_clinical_target(ct)
    body = segment_body_and_lungs(hu, fov.data > 0.5)[0].float()
    bones = segment_bones(hu)
    mobility = (1 - 6 * gaussian_blur(bones.with_data(bones.data.float()).resample_to(grid).data, 2)).clamp(min=0)

    # This displacement maps the fraction's points to the plan's, so the changes enter with a negative sign.
    displacement = sample_elastic_deformation(rng, grid, 0.006, (90,), device)
    displacement = displacement - simulate_weight_loss(grid, body, fraction.weight_loss_mm)
    target_index = transform_points(grid.lps_to_index, target_lps)
    displacement -= simulate_contraction(grid, target_index, target_radius_mm, fraction.shrinkage, device)
    treated_ct = Field(displacement * gaussian_blur(mobility, 2), grid, np.eye(4)).warp_volume(hu)

    geometry = ConeBeamGeometry(np.array([*grid.center_lps[:2], target_lps[2]]), 460, 170, 0.7)
    cbct, cbct_fov = simulate_cone_beam(treated_ct, geometry, rng)
    cbct = cbct.resample_to(_to_slice_grid(cbct.with_data(cbct_fov).compute_bounding_box(), voxel_mm), antialias=False)
    plan_to_cbct = create_affine(shift=rng.uniform(-40, 40, 3))
    cbct = Volume(cbct.data, cbct.grid.apply_affine(plan_to_cbct))
    series = _create_ct_series(cbct, ct.series.first_header, fraction.date)
    _write_datasets(directory, "CBCT", series.headers)

    setup_error = create_affine(shift=fraction.setup_error_mm) @ sample_affine(rng, target_lps, 0.3, 0.7)
    stamp = SeriesStamp.from_header(series.first_header)
    couch_match = create_rigid_registration(setup_error @ np.linalg.inv(plan_to_cbct), ct.series, series, stamp)
    _write_datasets(directory, "Couch match", [set_attributes(couch_match, stamp.to_attributes("Content"))])


def _create_spheroid_contours(
    grid: Grid, center_lps: np.ndarray, radius_mm: float, axial_scale: float = 1.0
) -> list[np.ndarray]:
    """Return the contours, on the slices of `grid`, of a sphere that is stretched axially by `axial_scale`."""
    slice_positions = transform_points(grid.index_to_lps, np.outer(range(grid.shape[0]), (1, 0, 0)))[:, 2]
    squared_radii = radius_mm**2 - ((slice_positions - center_lps[2]) / axial_scale) ** 2
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    unit_circle = np.transpose([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    return [
        unit_circle * np.sqrt(squared_radius) + (*center_lps[:2], position)
        for position, squared_radius in zip(slice_positions, squared_radii, strict=True)
        if squared_radius > 1
    ]


def _compute_tumor_distance_mm(grid: Grid) -> torch.Tensor:
    """Return each voxel's distance from the tumor's center."""
    offsets_mm = ConeBeamGeometry(TUMOR_CENTER_LPS, 0, 0).compute_center_offsets(grid, torch.device("cpu"))
    return torch.cat(offsets_mm, dim=1).norm(dim=1, keepdim=True)


def _create_phantom_structures(grid: Grid) -> list[Structure]:
    ctv = _create_spheroid_contours(grid, TUMOR_CENTER_LPS, TUMOR_RADIUS_MM)
    ptv = _create_spheroid_contours(grid, TUMOR_CENTER_LPS, TUMOR_RADIUS_MM + PTV_MARGIN_MM)
    spine = _create_spheroid_contours(grid, np.array([0, 62, 90]), 12, axial_scale=6)
    return [
        Structure(1, "CTV", ctv, color=(255, 60, 60), interpreted_type="CTV"),
        Structure(2, "PTV", ptv, color=(60, 120, 255), interpreted_type="PTV"),
        Structure(3, "Spine", spine, color=(60, 200, 60), interpreted_type="ORGAN"),
    ]


def _compute_phantom_dose() -> Volume:
    """Return a spherical dose in Gy around the PTV: a sigmoid penumbra plus an exponential low-dose tail."""
    grid = Grid.from_center((45, 51, 61), 4, np.add(TUMOR_CENTER_LPS, (30, 0, 0)), SLP_AXES)
    ptv_distance_mm = _compute_tumor_distance_mm(grid) - TUMOR_RADIUS_MM - PTV_MARGIN_MM
    penumbra = torch.sigmoid((8 - ptv_distance_mm) / 2.5)
    tail = torch.exp(-ptv_distance_mm.clamp(min=0) / 45)
    return Volume(PRESCRIPTION_GY * (0.7 * penumbra + 0.3 * tail), grid)


def write_phantom_plan(directory: Path, spacing_mm: float = 2.5, fractions: int = 30) -> Scan:
    """Write the planning CT, RTSTRUCT, RTPLAN and RTDOSE of a phantom with a tumor in its right lung.

    Args:
        directory: The directory to write to, which is created if necessary.
        spacing_mm: The isotropic voxel size of the CT.
        fractions: The plan's Number of Fractions Planned.

    Returns:
        The planning CT with its structures, dose and series.
    """
    hu = phantom_ct(spacing_mm=spacing_mm)
    hu = hu.with_data(add_solid_tissue(hu.data, TUMOR_RADIUS_MM - _compute_tumor_distance_mm(hu.grid), spacing_mm))
    hu = hu.resample_to(_to_slice_grid(hu.grid, (spacing_mm, spacing_mm, spacing_mm)))
    patient_header = create_dataset(
        PatientID="PHANTOM", PatientName="Phantom", StudyInstanceUID=generate_uid(None), PatientPosition="HFS"
    )
    series = _create_ct_series(hu, patient_header, "20200102")
    stamp = SeriesStamp.from_header(series.first_header)
    structures = _create_phantom_structures(hu.grid)
    structure_set = create_structure_set(structures, series, "planned", "RS", stamp)

    plan = create_object(RTPlanStorage, "RTPLAN", "planned", series.first_header, stamp)
    set_attributes(
        plan,
        {
            "RTPlanLabel": "Lung",
            "FractionGroupSequence": [create_dataset(FractionGroupNumber=1, NumberOfFractionsPlanned=fractions)],
            "ReferencedStructureSetSequence": [create_reference(structure_set)],
        },
    )
    dose = Dose(_compute_phantom_dose(), plan_references=[create_reference(plan)])
    dose_object = create_dose_object(dose, series, "Made up", stamp, [], "planned")
    # A calculated dose lacks the attributes that mark a dose as warped.
    for keyword in ("SpatialTransformOfDose", "ReferencedSpatialRegistrationSequence", "DerivationCodeSequence"):
        delattr(dose_object, keyword)
    _write_datasets(directory, "Planning CT", series.headers)
    _write_datasets(directory, "Plan", [structure_set, plan, dose_object])
    return Scan(hu, structures=structures, dose=dose, series=series)


def write_phantom_course(directory: Path) -> None:
    """Write the phantom's plan and all `PHANTOM_FRACTIONS` to `directory`."""
    ct = write_phantom_plan(directory)
    for fraction in PHANTOM_FRACTIONS:
        write_fraction(directory, ct, fraction, (2.5, 2.5, 2.5))
