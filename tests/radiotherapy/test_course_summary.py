"""The statuses, sums and tables of a course, from constructed records and uniform doses. Nothing is registered."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydicom import Dataset

from ctreg.data.dose import Dose
from ctreg.data.goals import Constraint, Goal
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.outputs import course_tables as tables
from ctreg.outputs.course import describe_course
from ctreg.radiotherapy.course.alerts import ActionLevels
from ctreg.radiotherapy.course.dose_sums import CoursePlan, compute_course_sums
from ctreg.radiotherapy.course.fraction_result import FractionDose, FractionResult, RegistrationInfo
from ctreg.radiotherapy.course.summary import CourseSummary
from ctreg.radiotherapy.course.unchecked import list_plan_reasons
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.report.course import render_course_page
from ctreg.report.trends import MAX_GOAL_CHART_COUNT, create_trend_charts
from ctreg.results.course import CourseRecord
from ctreg.results.dose import DoseComparison, DoseGridSummary, DoseRanges, DoseStatistics
from ctreg.results.fraction import FractionMetrics, SetupError
from ctreg.results.provenance import Provenance
from ctreg.results.registration import QualityLimits, RegistrationRecord
from ctreg.results.scores import FieldStatistics
from ctreg.results.structures import RatioOutsidePtv, StructureRecord, UncertaintyStatistics
from dicom_files import create_slice_grid, create_sphere_contours

GRID = create_slice_grid(Grid.from_center((30, 30, 30), 1, (0, 0, 0)), spacing_mm=(3, 3, 3))
TARGET = Structure(1, "CTV", create_sphere_contours(GRID, (0, 0, 0), 6))
COVERAGE_GOAL = Goal(TARGET, Constraint("D", 95, at_most=False, limit=57, text="D95 > 57 Gy"))
DATES = ["2020-01-13", "2020-01-14", "2020-01-20", "2020-01-27"]


def create_uniform_volume(value, channel_count=1):
    return Volume(torch.full((1, channel_count, *GRID.shape), float(value)), GRID)


CT = Scan(create_uniform_volume(0), structures=[TARGET], dose=Dose(create_uniform_volume(60)), name="ct")


def create_statistics(dose_gy):
    bounds = None if dose_gy is None else [dose_gy - 1, dose_gy + 1]
    ranges = DoseRanges(mean=bounds, d95=bounds, d2=bounds)
    return DoseStatistics(mean=dose_gy, d95=dose_gy, d2=dose_gy, dvh=dose_gy and [1, 1, 0], ranges=ranges)


def create_fraction(date=DATES[0], dose_gy=60, *, is_deformable=True, is_imaged=True, **changes):
    """Return a fraction like the plan, and its dose. `changes` has attributes for `target`, `metrics` and so on."""
    target = StructureRecord(
        name="CTV",
        roi_number=1,
        volume_ml=20,
        volume_change=0,
        shift_mm=0,
        shift_lps=[0, 0, 0],
        eroded_ratio=0,
        ptv_name="PTV",
        ratio_outside_ptv=RatioOutsidePtv(before=0.02, after=0.02),
        uncertainty_mm=UncertaintyStatistics(mean=2, p95=3, mean_in_fov=2),
        doses={"fixed": DoseComparison(before=create_statistics(60), after=create_statistics(dose_gy))},
    ).replace(**changes.get("target", {}))
    metrics = FractionMetrics(
        couch_match="given",
        dose_source="held",
        outline_change_mm=0,
        depth_change_mm=0,
        changed_in_dose_ml=0,
        setup_error=SetupError(shift_lps=[0, 0, 0], angles_deg=[0, 0, 0]),
    ).replace(**changes.get("metrics", {}))
    record = RegistrationRecord(
        format_version=1,
        rigid=None,
        linear_fixed_to_moving=np.eye(4).tolist(),
        field=FieldStatistics(folded_voxels=0, min_jacobian=1, max_jacobian=1, sd_log_jacobian=0),
        verdict="pass",
        verdict_reasons=[],
        quality_limits=QualityLimits(max_surface_uncertainty_mm=6, mismatch_warning_level=0.35),
        structures=[target],
        doses={"fixed": DoseGridSummary(units="GY", max_dose=60)},
        fraction_metrics=metrics,
    ).replace(**changes.get("record", {}))
    cbct = SimpleNamespace(stamp=SimpleNamespace(iso_date=date, date_time=f"{date} 09:00"), header=Dataset())
    inputs = {"cbct": cbct, "identifier": "3FA2", "missing_slice_count": 0, "is_dose_rejected": False}
    dose = create_uniform_volume(dose_gy)
    mapped_dose = MappedDose(dose, create_uniform_volume(0, 2), imaged=create_uniform_volume(is_imaged))
    result = FractionResult(SimpleNamespace(**inputs | changes.get("inputs", {})), f"fractions/{date}", record)
    return result, FractionDose(mapped_dose, RegistrationInfo(Dataset(), is_deformable))


def create_unreadable_fraction(date):
    result, _ = create_fraction(date)
    return FractionResult(result.inputs, result.directory_name, error_message="A slice is missing."), None


def summarize_course(*fractions, goals=(), delivered_count=None, anonymous=False, absent_dates=(), **levels):
    results = [result for result, _ in fractions]
    doses = {result.directory_name: dose for result, dose in fractions}
    export = SimpleNamespace(
        ct=SimpleNamespace(header=Dataset()),
        imaged_fractions=[result.inputs for result in results],
        planned_fraction_count=30,
        absent_dates=absent_dates,
        warnings=[],
        describe_contents=list,
    )
    plan = CoursePlan(CT, 30, goals, {TARGET.number})
    return CourseSummary(
        export=export,
        ct=CT,
        fractions=results,
        sums=compute_course_sums(plan, results, lambda result: doses[result.directory_name], delivered_count),
        targets=[TARGET],
        plan_reasons=[],
        levels=ActionLevels(**levels),
        delivered_count=delivered_count,
        provenance=Provenance(bundle="bundle", settings={"device": "cpu"}),
        anonymous=anonymous,
    )


def test_fraction_like_the_plan_is_clear():
    record = summarize_course(create_fraction(), goals=[COVERAGE_GOAL]).record
    assert record.fractions[0].status == "clear"
    assert record.attention_dates == record.unchecked_dates == record.warnings == []
    assert next(describe_course(record)).startswith("Clear on 1 of 1 days")


@pytest.mark.parametrize(
    ("changes", "option", "message"),
    [
        ({"target": {"shift_mm": 6}}, "max_shift_mm", "CTV lay 6 mm"),
        ({"target": {"volume_change": -0.16}}, "max_volume_percent", "volume of CTV changed by -16%"),
        ({"target": {"is_rigid": True, "tissue_volume_change": 0.2}}, "max_volume_percent", "changed by +20%"),
        ({"target": {"eroded_ratio": 0.3}}, "max_eroded_percent", "30% of the solid tissue in CTV eroded"),
        ({"target": {"ratio_outside_ptv": {"before": 0.1, "after": 0.16}}}, "max_outside_percent", "outside PTV"),
        ({"dose_gy": 56}, "max_d95_percent", "D95 of CTV fell from 60.0 to 56.0 Gy"),
        ({"metrics": {"setup_error": {"shift_lps": [0, 5, 12], "angles_deg": [0] * 3}}}, "max_set_up_mm", "13 mm"),
        ({"metrics": {"outline_change_mm": -6}}, "max_outline_mm", "outline moved by -6 mm"),
        ({"metrics": {"depth_change_mm": 11}}, "max_depth_mm", "depth changed by +11 mm"),
        ({"metrics": {"changed_in_dose_ml": 11}}, "max_changed_ml", "11 ml"),
    ],
)
def test_exceeded_action_level_raises_one_alert(changes, option, message):
    fraction = create_fraction(**changes)
    record = summarize_course(fraction).record
    (alert,) = record.fractions[0].alerts
    assert message in alert
    assert (record.fractions[0].status, record.attention_dates) == ("attention", DATES[:1])
    assert summarize_course(fraction, **{option: 50}).record.fractions[0].status == "clear"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": {"couch_match": "assumed"}}, "no couch match"),
        ({"record": {"quality_metrics": {"doubt": 0.4}}}, "mismatch score is 0.40, above the limit of 0.35"),
        ({"target": {"ratio_outside_fov": 0.06}}, "6% of CTV lies outside"),
        ({"target": {"uncertainty_mm": {"mean": 9, "p95": 9, "mean_in_fov": 7}}}, "7.0 mm, above the limit of 6 mm"),
        (
            {"target": {"doses": {"fixed": {"before": create_statistics(None), "after": create_statistics(60)}}}},
            "D95 of CTV is unknown",
        ),
        ({"metrics": {"imaged_treated_ratio": 0.7}}, "only 70% of the volume"),
        ({"metrics": {"depth_change_mm": None}}, "give --max_depth_mm none."),
        ({"metrics": {"dose_rejection_reason": "ctreg warped it"}}, "is not used: ctreg warped it"),
        ({"inputs": {"is_dose_rejected": True}}, "is not used; see the warning"),
        ({"inputs": {"missing_slice_count": 5}}, "lacks 5 of its slices"),
        ({"record": {"structures": []}}, "CTV could not be propagated"),
        ({"record": {"verdict": "fail", "fraction_metrics": None}}, "registration failed"),
    ],
)
def test_impossible_check_leaves_the_fraction_unchecked(changes, message):
    record = summarize_course(create_fraction(**changes)).record
    (reason,) = record.fractions[0].unchecked_reasons
    assert message in reason
    assert (record.fractions[0].status, record.unchecked_dates) == ("unchecked", DATES[:1])
    assert list(describe_course(record))[:2] == ["COULD NOT BE CHECKED on 1 of 1 days:", f"  {DATES[0]}: {reason}"]


def test_fraction_with_an_alert_and_an_unchecked_reason_is_in_both_lists():
    record = summarize_course(create_fraction(target={"shift_mm": 9}, inputs={"missing_slice_count": 1})).record
    assert (record.fractions[0].status, record.attention_dates, record.unchecked_dates) == (
        "attention",
        *[DATES[:1]] * 2,
    )


@pytest.mark.parametrize(
    ("uncertainty_mm", "max_uncertainty_mm", "mismatch", "max_mismatch", "reason_count"),
    [(4, 3, 0.3, 0.2, 2), (8, 9, 0.4, 0.5, 0)],
    ids=["stricter", "looser"],
)
def test_configured_quality_limits_apply(uncertainty_mm, max_uncertainty_mm, mismatch, max_mismatch, reason_count):
    limits = QualityLimits(max_surface_uncertainty_mm=max_uncertainty_mm, mismatch_warning_level=max_mismatch)
    fraction = create_fraction(
        record={"quality_limits": limits, "quality_metrics": {"doubt": mismatch}},
        target={"uncertainty_mm": UncertaintyStatistics(mean=9, p95=9, mean_in_fov=uncertainty_mm)},
    )
    assert len(summarize_course(fraction).record.fractions[0].unchecked_reasons) == reason_count


def test_disabled_action_levels_need_no_measurement():
    fraction = create_fraction(metrics={"outline_change_mm": None, "depth_change_mm": None})
    assert summarize_course(fraction, max_outline_mm=None, max_depth_mm=None).record.fractions[0].status == "clear"


def test_plan_without_a_typed_target_cannot_be_checked():
    (reason,) = list_plan_reasons([Structure(1, "Tumor_c50", TARGET.contours)])
    assert "only Tumor_c50, by a guess, is watched" in reason
    assert "no target is watched" in next(list_plan_reasons([]))
    assert not list(list_plan_reasons([TARGET]))


def test_target_outside_the_field_of_view_has_no_dose_volume_or_dvh():
    summary = summarize_course(create_fraction(target={"ratio_outside_fov": 0.06}))
    (row,) = tables.list_structure_rows(summary.record)
    assert {row[column] for column in ("volume_ml", "mean_gy", "d95_gy", "d95_low_gy", "outside_ptv")} == {None}
    assert {row["dose"] for row in tables.list_dvh_rows(summary)} == {"planned", "planned_so_far"}


def test_rigid_registration_has_no_volume_change_and_a_warning():
    rigid = create_fraction(DATES[1], is_deformable=False)
    assert summarize_course(rigid).record.warnings[0].endswith("The registration was rigid.")
    record = summarize_course(create_fraction(), rigid).record
    assert [fraction.structures[0].volume_change for fraction in record.fractions] == [0, None]
    assert record.warnings[0].startswith("NOT CHECKED") and record.warnings[0].endswith(f"rigid on {DATES[1]}.")


def test_missed_goal_raises_an_alert_that_names_a_miss_of_the_plan():
    goals = [Goal(TARGET, Constraint("max", limit=limit, text=f"Dmax < {limit} Gy")) for limit in (61, 45)]
    assert summarize_course(create_fraction(dose_gy=62), goals=goals).record.fractions[0].alerts == [
        "CTV missed its goal, Dmax < 61 Gy, with 62.0 Gy.",
        "CTV missed its goal, Dmax < 45 Gy, with 62.0 Gy, as the plan does with 60.0.",
    ]


@pytest.mark.parametrize(("dose_gy", "status"), [(60, "unchecked"), (50, "missed")])
def test_goal_without_a_couch_match_can_be_missed_but_not_met(dose_gy, status):
    fractions = create_fraction(dose_gy=dose_gy, metrics={"couch_match": "assumed"})
    record = summarize_course(fractions, goals=[COVERAGE_GOAL]).record
    assert (record.fractions[0].goals[0].status, record.goals[0].projected.status) == (status, status)
    assert len(record.fractions[0].unchecked_reasons) == 1


@pytest.mark.parametrize(("limit_gy", "reason_count"), [(70, 1), (1300, 0)])
def test_unchecked_goal_far_below_its_limit_leaves_the_fraction_clear(limit_gy, reason_count):
    goals = [Goal(TARGET, Constraint("max", limit=limit_gy))]
    (fraction,) = summarize_course(create_fraction(is_imaged=False), goals=goals).record.fractions
    assert (fraction.goals[0].status, len(fraction.unchecked_reasons)) == ("unchecked", reason_count)


@pytest.mark.parametrize(("delivered_count", "counts"), [(None, [1, 1, 1, 1]), (15, [1, 3, 4, 7])])
def test_sums_weight_each_fraction_by_the_fractions_that_it_represents(delivered_count, counts):
    doses_gy = np.array([60, 30, 54, 63])
    summary = summarize_course(*map(create_fraction, DATES, doses_gy, strict=True), delivered_count=delivered_count)
    means_gy = {row["dose"]: row["mean_gy"] for row in tables.list_total_rows(summary.record)}
    delivered_gy = doses_gy @ counts / 30
    assert [fraction.represented_count for fraction in summary.record.fractions] == counts
    assert means_gy == pytest.approx(
        {
            "planned": 60,
            "planned_so_far": 60 * sum(counts) / 30,
            "delivered": delivered_gy,
            "projected": delivered_gy + (30 - sum(counts)) / 30 * doses_gy[1:].mean(),
        },
        rel=1e-4,
    )
    assert torch.allclose(summary.sums.imaged_dose.data, torch.tensor(doses_gy.sum() / 30).float())


@pytest.mark.parametrize(("delivered_count", "is_known"), [(4, False), (15, True)])
def test_statistic_of_a_sum_is_unknown_if_over_a_tenth_of_its_fractions_lack_it(delivered_count, is_known):
    fractions = [create_fraction(target={"ratio_outside_fov": 1}), *map(create_fraction, DATES[1:])]
    doses = summarize_course(*fractions, delivered_count=delivered_count).record.structures[0].doses
    assert (doses.delivered.d95 is not None) == is_known
    assert doses.projected.d95 == pytest.approx(60)


def test_sparse_cbcts_without_a_delivered_count_are_reported():
    fractions = [create_fraction(DATES[0]), create_fraction(DATES[2])]
    assert "--delivered" in " ".join(summarize_course(*fractions).record.assumptions)
    assert "--delivered" not in " ".join(summarize_course(*fractions, delivered_count=6).record.assumptions)


def test_unreadable_and_absent_fractions_are_listed_in_order_and_omitted_from_the_sums():
    fractions = [create_fraction(DATES[1]), create_unreadable_fraction(DATES[2])]
    summary = summarize_course(*fractions, absent_dates=DATES[:1], goals=[COVERAGE_GOAL])
    rows = list(tables.list_fraction_rows(summary.record))
    assert [(row["date"], row["status"], row["stands_for"], row["verdict"]) for row in rows] == [
        (DATES[0], "unchecked", 0, None),
        (DATES[1], "clear", 1, "pass"),
        (DATES[2], "unchecked", 0, "fail"),
    ]
    assert [row["when"] for row in tables.list_goal_rows(summary.record)] == ["planned", DATES[1], "projected"]
    assert (summary.record.verdict, summary.record.delivered_fraction_count) == ("fail", 1)
    assert "A slice is missing." in render_course_page(summary.record)


def test_course_without_any_dose_has_only_the_planned_values():
    record = summarize_course(create_unreadable_fraction(DATES[0]), goals=[COVERAGE_GOAL]).record
    assert list(record.to_json()["structures"][0]["dose"]) == ["planned"]
    assert record.goals[0].projected is None
    assert "could not be checked" in render_course_page(record)


def test_anonymous_course_counts_days_and_omits_error_messages():
    record = summarize_course(create_fraction(), create_unreadable_fraction(DATES[2]), anonymous=True).record
    assert [(fraction.date, fraction.time) for fraction in record.fractions] == [("day 1", ""), ("day 8", "")]
    assert "2020" not in str(record.replace(fractions=record.fractions[1:]).to_json())
    assert "slice" not in str(record.to_json())


def test_record_survives_a_json_round_trip():
    record = summarize_course(create_fraction(), create_unreadable_fraction(DATES[1]), goals=[COVERAGE_GOAL]).record
    assert CourseRecord.from_json(record.to_json()) == record


def test_goal_charts_are_limited_and_prefer_missed_goals():
    limits_gy = [*range(70, 70 + MAX_GOAL_CHART_COUNT), 45]
    goals = [Goal(TARGET, Constraint("max", limit=limit)) for limit in limits_gy]
    charts = create_trend_charts(summarize_course(create_fraction(), goals=goals).record)
    assert [chart.limits for chart in charts[9:]] == [[limit] for limit in (*limits_gy[:-2], 45)]
