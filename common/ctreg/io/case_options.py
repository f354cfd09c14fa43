"""The options that specify one pair of scans and the constraints of its registration."""

from dataclasses import dataclass, fields
from pathlib import Path

from ctreg.geometry.volume import Volume
from ctreg.io.datasets import SIDES
from ctreg.io.images import IMAGE_SUFFIXES
from ctreg.io.scans import ScanSources
from ctreg.options import Options, create_choice_parser, declare_option, to_absolute_path, to_text


def _parse_initial_transform(value: object) -> str | Path:
    return "headers" if str(value).lower() == "headers" else to_absolute_path(value)


def _parse_region(value: object) -> str | Path:
    """Return the path of a mask file, or else comma-separated structure names."""
    return to_absolute_path(value) if str(value).lower().endswith(IMAGE_SUFFIXES) else to_text(value)


@dataclass(frozen=True, kw_only=True)
class CaseOptions(Options):
    """The options that can differ between cases. A row of a data set sets those that are files."""

    fixed: Path | Volume | None = declare_option(
        None, "the reference scan: a NIfTI, MHA or NRRD file or a DICOM directory"
    )
    moving: Path | Volume | None = declare_option(None, "the scan to align with it; without either scan, phantoms")
    fixed_labels: Path | Volume | None = declare_option(
        None, "a label map to propagate; scored when both scans have one"
    )
    moving_labels: Path | Volume | None = declare_option(None, "the moving scan's label map")
    fixed_points: Path | None = declare_option(
        None, "points in LPS mm to propagate; scored when both scans have points"
    )
    moving_points: Path | None = declare_option(None, "the moving scan's points")
    points_in_voxels: bool = declare_option(
        False, "true reads tables of points as the scan's voxel indices i, j, k, from 0"
    )
    fixed_mask: Path | None = declare_option(
        None, "the mask of Learn2Reg's SDlogJ; it does not affect the registration"
    )
    fixed_structures: Path | None = declare_option(None, "the fixed scan's RTSTRUCT; both scans must be DICOM")
    moving_structures: Path | None = declare_option(None, "the moving scan's RTSTRUCT")
    fixed_dose: Path | None = declare_option(None, "the fixed scan's RTDOSE; both scans must be DICOM")
    moving_dose: Path | None = declare_option(None, "the moving scan's RTDOSE")
    fixed_series: str | None = declare_option(
        None, "the number, description or UID of the series, if the directory has several"
    )
    moving_series: str | None = declare_option(None, "the moving scan's series")
    start: str | Path | None = declare_option(
        None, "the couch match: headers, a rigid DICOM registration, or a 4x4 matrix", _parse_initial_transform
    )
    region: str | Path | None = declare_option(
        None, "the only region to register: comma-separated structure names, or a mask file", _parse_region
    )
    region_on: str | None = declare_option(
        None,
        "the scan that region was drawn on: fixed, by default, or moving",
        create_choice_parser("region_on", *SIDES),
    )
    exclude: str | Path | None = declare_option(None, "a region to exclude, specified like region", _parse_region)
    exclude_on: str | None = declare_option(
        None, "the scan that exclude was drawn on", create_choice_parser("exclude_on", *SIDES)
    )
    rigid_structures: str | None = declare_option(None, 'structures to propagate rigidly, such as "PTV*, Isocenter*"')
    steer: str | None = declare_option(
        None, 'comma-separated constraints that guide the registration: points, labels, "label 2", structure names'
    )
    keep_rigid: str | Path | None = declare_option(
        None, "regions of the fixed scan that the field moves rigidly, specified like region", _parse_region
    )
    same_structures: str | None = declare_option(
        None, 'corresponding structures with different names, fixed first: "GTV=GTV_day, Bowel=Gut"'
    )
    allow_other_patient: bool = declare_option(
        False, "true treats DICOM scans with different patient IDs as one patient's"
    )

    @property
    def fixed_sources(self) -> ScanSources:
        """The inputs of the fixed scan."""
        return ScanSources(
            "--fixed",
            self.fixed,
            self.fixed_series,
            self.fixed_labels,
            self.fixed_points,
            self.fixed_structures,
            self.fixed_dose,
            self.points_in_voxels,
            self.fixed_mask,
        )

    @property
    def moving_sources(self) -> ScanSources:
        """The inputs of the moving scan."""
        return ScanSources(
            "--moving",
            self.moving,
            self.moving_series,
            self.moving_labels,
            self.moving_points,
            self.moving_structures,
            self.moving_dose,
            self.points_in_voxels,
        )

    def get_input_files(self) -> dict[str, Path]:
        """Return the case's input files by option name."""
        values = {option.name: getattr(self, option.name) for option in fields(CaseOptions)}
        return {name: value for name, value in values.items() if isinstance(value, Path)}
