"""Read and write a case: two scans with the options that constrain their registration."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctreg.data.case import Case, PatientMode
from ctreg.data.point_pairs import pair_points
from ctreg.data.scan import RegionOfInterest, Scan
from ctreg.data.structures import Structure, find_structures, pair_structures
from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.case_options import CaseOptions
from ctreg.io.guidance import parse_guidance
from ctreg.io.images import read_image, write_image
from ctreg.io.initial_transform import read_initial_transform
from ctreg.io.points import write_points
from ctreg.io.scans import read_scan, read_scan_labels


def _infer_patient_mode(fixed: Scan, moving: Scan, default_mode: PatientMode) -> PatientMode:
    """Return the mode that the DICOM headers imply, or the bundle's `default_mode` without headers."""
    if fixed.series is None or moving.series is None:
        return default_mode
    fixed_patient, moving_patient = fixed.series.patient, moving.series.patient
    if default_mode is PatientMode.INTER:
        # De-identification tools give many patients one ID, so all identifying attributes must agree.
        return PatientMode.INTRA if fixed_patient == moving_patient and fixed_patient.id else PatientMode.INTER
    if fixed_patient.id and moving_patient.id and fixed_patient.id != moving_patient.id:
        raise InputError(
            f"{fixed.name} and {moving.name} have different patient IDs; "
            "if that is meant, give --allow_other_patient True"
        )
    return PatientMode.INTRA


def _is_on_moving_grid_only(mask: Volume, fixed: Scan, moving: Scan) -> bool:
    return mask.grid.is_aligned_with(moving.grid) and not mask.grid.is_aligned_with(fixed.grid)


def _read_regions(
    source: str | Path | None, side: str | None, option: str, fixed: Scan, moving: Scan
) -> tuple[RegionOfInterest | None, RegionOfInterest | None]:
    """Return the (fixed, moving) regions of `option`, at most one of which is set.

    `source` is a mask file or structure names. If it evidently belongs to the moving scan, `side` is required.
    """
    if source is None:
        return None, None
    scan = moving if side == "moving" else fixed
    mask_or_names = read_image(source) if isinstance(source, Path) else source
    if isinstance(mask_or_names, Volume):
        belongs_to_moving = _is_on_moving_grid_only(mask_or_names, fixed, moving)
    else:
        belongs_to_moving = bool(moving.structures) and not fixed.structures
    if side is None and belongs_to_moving:
        raise InputError(
            f"{option} {source} seems drawn on the moving scan; give {option}_on moving, or {option}_on fixed"
        )
    region: RegionOfInterest
    if isinstance(mask_or_names, Volume):
        region = read_scan_labels(scan.grid, mask_or_names, str(source))
    else:
        region = find_structures(scan.structures, mask_or_names, option)
    return (None, region) if side == "moving" else (region, None)


def _read_rigid_region(source: str | Path | None, fixed: Scan, moving: Scan) -> RegionOfInterest | None:
    """Return the fixed scan's region that `--keep_rigid` selects by a mask file or structure names."""
    if not isinstance(source, Path):
        return find_structures(fixed.structures, source, "--keep_rigid") if source else None
    mask = read_image(source)
    if _is_on_moving_grid_only(mask, fixed, moving):
        raise InputError(f"--keep_rigid {source} seems drawn on the moving scan; it must be the fixed scan's")
    return read_scan_labels(fixed.grid, mask, str(source))


def _resolve_initial_transform(start: str | Path | None, fixed: Scan, moving: Scan) -> np.ndarray | None:
    """Return the fixed-to-moving matrix of `--start`: a file's, or the identity for `headers`."""
    if isinstance(start, Path):
        return read_initial_transform(start, fixed.series, moving.series)
    return np.eye(4) if start else None


def read_case(options: CaseOptions, default_mode: PatientMode = PatientMode.INTRA, fixed: Scan | None = None) -> Case:
    """Read both scans of a case, and the regions and constraints that its options select.

    Args:
        options: the files and constraints of the case.
        default_mode: the bundle's patient mode, which applies where the DICOM headers imply none.
        fixed: the fixed scan, if it was read already.
    """
    fixed = fixed or read_scan(options.fixed_sources)
    moving = read_scan(options.moving_sources)
    rt_path = options.fixed_structures or options.fixed_dose or options.moving_structures or options.moving_dose
    if rt_path and not (fixed.series and moving.series):
        raise InputError(f"{rt_path} needs both scans as DICOM directories")
    if fixed.points and moving.points:  # Reject lists that cannot be paired before the registration starts.
        pair_points(fixed.points, moving.points, (str(options.fixed_points), str(options.moving_points)))
    if options.same_structures:
        structures = pair_structures(fixed.structures, moving.structures, options.same_structures)
        moving = replace(moving, structures=structures)
    return create_case(options, fixed, moving, default_mode)


def create_case(options: CaseOptions, fixed: Scan, moving: Scan, default_mode: PatientMode = PatientMode.INTRA) -> Case:
    """Create the case of two scans that were read already.

    Args:
        options: the regions, constraints and initial transform. Their files are read here.
        fixed: the fixed scan.
        moving: the moving scan.
        default_mode: the bundle's patient mode, which applies where the DICOM headers imply none.
    """
    rigid_structures: Sequence[Structure] = ()
    if options.rigid_structures:
        structures = [*fixed.structures, *moving.structures]
        rigid_structures = find_structures(structures, options.rigid_structures, "--rigid_structures")
    fixed_region, moving_region = _read_regions(options.region, options.region_on, "--region", fixed, moving)
    fixed_exclusion, moving_exclusion = _read_regions(options.exclude, options.exclude_on, "--exclude", fixed, moving)
    rigid_region = _read_rigid_region(options.keep_rigid, fixed, moving)
    initial_transform = _resolve_initial_transform(options.start, fixed, moving)
    mode = PatientMode.INTRA if options.allow_other_patient else _infer_patient_mode(fixed, moving, default_mode)
    return Case(
        fixed=fixed.copy_with(region=fixed_region, exclude=fixed_exclusion, keep_rigid=rigid_region),
        moving=moving.copy_with(region=moving_region, exclude=moving_exclusion),
        initial_transform=initial_transform,
        rigid_structures=frozenset(structure.name for structure in rigid_structures),
        patient_mode=mode,
        input_paths=tuple(options.get_input_files().values()),
        guidance=parse_guidance(options.steer, fixed, moving),
    )


def write_case(directory: Path, case: Case) -> dict[str, Path]:
    """Write the images, labels and points of `case` to `directory`, as one case of a data set.

    Returns:
        The path of each file, by the name of its option.
    """
    files = {}
    directory.mkdir(parents=True, exist_ok=True)
    for name, volume in (
        ("fixed", case.fixed.image),
        ("moving", case.moving.image),
        ("fixed_labels", case.fixed.labels),
        ("moving_labels", case.moving.labels),
    ):
        if volume is not None:
            files[name] = directory / f"{name}.nii.gz"
            write_image(files[name], volume)
    for name, points in (("fixed_points", case.fixed.points), ("moving_points", case.moving.points)):
        if points is not None:
            files[name] = directory / f"{name}.csv"
            write_points(files[name], points)
    return files
