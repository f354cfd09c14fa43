"""The report of one registered case."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from ctreg.analysis.case_result import CaseResult
from ctreg.data.dose import Dose
from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.course.alerts import ActionLevels
from ctreg.radiotherapy.fraction import FractionAnalysis
from ctreg.radiotherapy.targets import get_target_kind
from ctreg.registration.changed_tissue import ChangedTissue
from ctreg.report.limits import create_limits, get_uncertainty_limit
from ctreg.report.page import render_template
from ctreg.report.rows import StructureRow, list_structure_rows, select_drawn_rows
from ctreg.report.summary import describe_fraction
from ctreg.report.viewer import LabeledRegions, Viewer
from ctreg.results.fraction import FractionContext
from ctreg.results.record import JsonObject
from ctreg.results.registration import RegistrationRecord

MAX_DRAWN_STRUCTURES = 48


def _get_fraction_analysis(case_result: CaseResult) -> FractionAnalysis | None:
    """Return the analysis if its planning CT is the fixed scan, which it is not in an inverted result."""
    analysis = case_result.fraction_analysis
    return analysis if analysis and analysis.registration.case.fixed is case_result.case.fixed else None


def _create_dose_legend(dose: Dose, title: str) -> JsonObject:
    return {"title": title, "unit": "Gy" if dose.units == "GY" else "relative"}


def _select_dose(case_result: CaseResult) -> tuple[Volume | None, JsonObject | None]:
    """Return the dose to display in the moving scan's frame, and its legend."""
    case, analysis = case_result.case, _get_fraction_analysis(case_result)
    if analysis and case.fixed.dose:
        return analysis.dose, _create_dose_legend(case.fixed.dose, "Dose of the day, for the whole course")
    if case.moving.dose:
        return case.moving.dose.volume, _create_dose_legend(case.moving.dose, "The moving scan's dose")
    if warped_dose := case_result.onto_moving.dose:
        return warped_dose.volume, _create_dose_legend(warped_dose, "The fixed scan's dose, warped")
    return None, None


def _collect_regions(case_result: CaseResult, record: RegistrationRecord) -> dict[str, LabeledRegions]:
    """Return the flagged regions by kind, without the kinds that have none."""
    verdict, changed_tissue = case_result.verdict, case_result.changed_tissue
    regions = {}
    if record.unmatched_regions:
        regions["unmatched"] = LabeledRegions(verdict.unmatched.region_labels, record.unmatched_regions)
    if verdict.uncertain and record.uncertain_regions:
        regions["uncertain"] = LabeledRegions(verdict.uncertain.region_labels, record.uncertain_regions)
    if changed_tissue and record.changed_regions:
        regions["changed"] = LabeledRegions(changed_tissue.region_labels, record.changed_regions)
    return regions


def _override_densities(changed_tissue: ChangedTissue, case_result: CaseResult, warped_ct: Volume) -> None:
    transform = case_result.registration.transform
    changed_tissue.override_densities(warped_ct, transform.coarse_forward, transform.coarse_inverse)


def compute_viewer_content(case_result: CaseResult, record: RegistrationRecord) -> JsonObject:
    """Compute the JSON that the page's viewer script reads, from `case_result` and its `record`.

    It does not depend on `record.fraction_context`, so a course can store it and render the page again.
    """
    case, analysis = case_result.case, _get_fraction_analysis(case_result)
    changed_tissue = case_result.changed_tissue if case_result.has_deformed_ct else None
    dose, dose_legend = _select_dose(case_result)
    ptv_numbers = [structure.number for structure in case.fixed.structures if get_target_kind(structure) == "planning"]
    viewer = Viewer(
        registration=case_result.registration,
        regions=_collect_regions(case_result, record),
        dose=dose,
        override_densities=partial(_override_densities, changed_tissue, case_result) if changed_tissue else None,
        room_to_moving=dict.fromkeys(ptv_numbers, analysis.couch_transform) if analysis else {},
    )
    rows = select_drawn_rows(
        list_structure_rows(record.structures), MAX_DRAWN_STRUCTURES, get_uncertainty_limit(record)
    )
    return viewer.encode_content(rows, record.field) | {
        "doseLegend": dose_legend,
        "onePatient": case.is_intra_patient,
        "hasDeformedCt": case_result.has_deformed_ct,
    }


def _select_monitored_ids(
    rows: Sequence[StructureRow], context: FractionContext | None, is_intra_patient: bool
) -> list[int]:
    """Return the `id` of each row that the action levels apply to.

    A course names them in `context`. Otherwise they are the clinical targets, or else the planning targets, or else
    all structures of an intra-patient case, since any of them may be the target.
    """
    if context and context.target_numbers is not None:
        return [row.id for row in rows if row.side == "fixed" and row.roi_number in context.target_numbers]
    for kind in ("clinical", "planning"):
        if target_ids := [row.id for row in rows if row.target_kind == kind]:
            return target_ids
    return [row.id for row in rows] if is_intra_patient else []


def render_registration_page(record: RegistrationRecord, viewer_content: JsonObject) -> str:
    """Render the report from `record` and the result of `compute_viewer_content`. Both may have been stored as JSON."""
    rows, context = list_structure_rows(record.structures), record.fraction_context
    action_levels = asdict(ActionLevels()) | (context.action_levels if context else {})
    return render_template(
        "report.html",
        record=record,
        fraction_lines=list(describe_fraction(record)),
        viewer_content=viewer_content,
        rows=rows,
        limits=create_limits(record, action_levels),
        monitored_ids=_select_monitored_ids(rows, context, viewer_content["onePatient"]),
    )
