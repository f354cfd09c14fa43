"""The output files of one registration."""

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from ctreg.analysis.case_result import CaseResult
from ctreg.geometry.transform import Transform
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.objects import write_object
from ctreg.io.dicom.series import write_series
from ctreg.io.images import write_field, write_image, write_learn2reg_field
from ctreg.io.points import write_points
from ctreg.outputs.dicom import DicomObjects
from ctreg.outputs.output import Output
from ctreg.report.page import write_page
from ctreg.report.registration import compute_viewer_content, render_registration_page
from ctreg.results.record import JsonObject
from ctreg.results.registration import RegistrationRecord
from ctreg.threads import locked_cached_property
from ctreg.transforms.warping import resample_labels_smoothly, warp_image

METRICS_NAME = "metrics.json"
REPORT_NAME = "report.html"
UNCERTAINTY_STEP_MM = 1 / 64


@dataclass(frozen=True)
class OutputSource:
    """What the outputs of a registered case are computed from.

    Attributes:
        case_result: the scans, the registration and the propagated annotations.
        record: the measurements that the report shows.
    """

    case_result: CaseResult
    record: RegistrationRecord

    @locked_cached_property
    def dicom(self) -> DicomObjects:
        """The DICOM objects, which are shared because they reference each other."""
        return DicomObjects(self.case_result)

    @locked_cached_property
    def viewer_content(self) -> JsonObject:
        """The encoded volumes of the report's viewer."""
        return compute_viewer_content(self.case_result, self.record)

    def warp_moving_scan(self) -> Volume:
        """Return the moving scan on the fixed scan's grid."""
        return warp_image(self.case_result.registration.transform.forward, self.case_result.case.moving.image)

    def compute_deformed_ct_image(self) -> Volume | None:
        """Return the deformed CT, unless both scans are DICOM series, in which case it is written as a series."""
        case = self.case_result.case
        return None if case.fixed.series and case.moving.series else self.case_result.compute_deformed_ct()

    def resample_changed_tissue(self) -> Volume | None:
        """Return the numbered regions of changed tissue on the fixed scan's grid, if there are any."""
        changed_tissue, grid = self.case_result.changed_tissue, self.case_result.case.fixed.grid
        return resample_labels_smoothly(changed_tissue.region_labels, grid) if changed_tissue else None

    def resample_segmentation(self, scan_index: int) -> Volume | None:
        """Return the bundle's organ segmentation of the fixed (0) or moving (1) scan on that scan's grid, if any."""
        case = self.case_result.case
        segmentation = self.case_result.registration.preprocessed.segmentations[scan_index]
        grid = (case.fixed, case.moving)[scan_index].grid
        return resample_labels_smoothly(segmentation.to_label_map(), grid) if segmentation else None

    def render_report(self) -> str:
        """Return the HTML report."""
        return render_registration_page(self.record, self.viewer_content)


def resample_uncertainty(transform: Transform) -> Volume | None:
    """Return the uncertainty of `transform` in mm on its fixed scan's grid, rounded up so that the file compresses."""
    if transform.uncertainty_mm is None:
        return None
    uncertainty_mm = transform.uncertainty_mm[0]
    steps = uncertainty_mm.with_data(uncertainty_mm.data / UNCERTAINTY_STEP_MM)
    steps = steps.resample_to(transform.forward.grid, antialias=False)
    return steps.with_data(steps.data.ceil_().mul_(UNCERTAINTY_STEP_MM))


def _write_learn2reg_field(path: Path, transform: Transform) -> None:
    write_learn2reg_field(path, transform.forward, transform.inverse.grid)


FORWARD = Output[Transform]("displacement.nii.gz", attrgetter("forward"), write_field)
INVERSE = Output[Transform]("inverse_displacement.nii.gz", attrgetter("inverse"), write_field)
FIXED_FOV = Output[Transform]("view_of_fixed.nii.gz", attrgetter("fields_of_view.fixed"), write_image)
MOVING_FOV = Output[Transform]("view_of_moving.nii.gz", attrgetter("fields_of_view.moving"), write_image)
UNCERTAINTY = Output[Transform]("uncertainty.nii.gz", resample_uncertainty, write_image)
TRANSFORM_OUTPUTS = (FORWARD, INVERSE, FIXED_FOV, MOVING_FOV, UNCERTAINTY)
"""The files that contain the transform itself, which `Result.load` reads."""

LEARN2REG = Output[Transform]("learn2reg_displacement.nii.gz", lambda transform: transform, _write_learn2reg_field)
"""Written only with `--learn2reg True`."""

CASE_OUTPUTS: tuple[Output[OutputSource], ...] = (
    Output("warped.nii.gz", OutputSource.warp_moving_scan, write_image),
    Output("deformed_ct.nii.gz", OutputSource.compute_deformed_ct_image, write_image),
    Output("changed_tissue.nii.gz", OutputSource.resample_changed_tissue, write_image),
    Output("found_organs_of_fixed.nii.gz", lambda source: source.resample_segmentation(0), write_image),
    Output("found_organs_of_moving.nii.gz", lambda source: source.resample_segmentation(1), write_image),
    Output("fixed_labels_on_moving.nii.gz", lambda source: source.case_result.onto_moving.labels, write_image),
    Output("moving_labels_on_fixed.nii.gz", lambda source: source.case_result.onto_fixed.labels, write_image),
    Output("fixed_points_on_moving.csv", lambda source: source.case_result.onto_moving.points, write_points),
    Output("moving_points_on_fixed.csv", lambda source: source.case_result.onto_fixed.points, write_points),
    Output(
        "uncertainty_of_fixed_points.csv",
        lambda source: source.case_result.onto_moving.points_with_uncertainty,
        write_points,
    ),
    Output(
        "uncertainty_of_moving_points.csv",
        lambda source: source.case_result.onto_fixed.points_with_uncertainty,
        write_points,
    ),
    Output(REPORT_NAME, OutputSource.render_report, write_page),
    Output("registration.dcm", lambda source: source.dicom.deformable_registration, write_object),
    Output("rigid_registration.dcm", lambda source: source.dicom.rigid_registration, write_object),
    Output(
        "fixed_structures_on_moving.dcm",
        lambda source: source.dicom.create_propagated_structure_set(source.case_result.onto_moving),
        write_object,
    ),
    Output(
        "moving_structures_on_fixed.dcm",
        lambda source: source.dicom.create_propagated_structure_set(source.case_result.onto_fixed),
        write_object,
    ),
    Output(
        "fixed_dose_on_moving.dcm",
        lambda source: source.dicom.create_warped_dose(source.case_result.onto_moving),
        write_object,
    ),
    Output(
        "moving_dose_on_fixed.dcm",
        lambda source: source.dicom.create_warped_dose(source.case_result.onto_fixed),
        write_object,
    ),
    Output("dose_of_the_day.dcm", lambda source: source.dicom.create_fraction_dose(), write_object),
    Output("deformed_ct", lambda source: source.dicom.deformed_ct, write_series),
    Output("deformed_ct_structures.dcm", lambda source: source.dicom.create_deformed_ct_structure_set(), write_object),
)
"""The files that need the scans."""

OUTPUT_NAMES = (
    *(output.name for output in TRANSFORM_OUTPUTS),
    LEARN2REG.name,
    *(output.name for output in CASE_OUTPUTS),
    METRICS_NAME,
)
