"""Selecting, adding and checking the doses of an export."""

import numpy as np
import pytest

import dicom_files
from ctreg import InputError
from ctreg.io.dicom.dose import read_dose
from ctreg.io.dicom.objects import create_code
from ctreg.io.export.scans import read_fraction_scan, read_planning_scan
from ctreg.io.fraction_list import FractionEntry, compute_fraction_weights
from dicom_files import create_dataset, update_attributes
from export_files import GRID, join_remarks, read_reference

MAX_GY = dicom_files.compute_beam_dose(dicom_files.get_voxel_positions(GRID)).max()


def get_max_gy(scan):
    return float(scan.dose.volume.data.max())


def create_group(number, fraction_count, **beams):
    """Create a fraction group. Each keyword, such as `b1`, gives a beam's number and its attributes."""
    references = [create_dataset(ReferencedBeamNumber=name[1:], **attributes) for name, attributes in beams.items()]
    return create_dataset(
        FractionGroupNumber=number, NumberOfFractionsPlanned=fraction_count, ReferencedBeamSequence=references
    )


def write_dose(path, scan, plan, factor=1, summation_type="PLAN", *, beam=None, group=None, grid=GRID, **attributes):
    plan_reference = read_reference(plan)
    if beam or group:
        beams = [create_dataset(ReferencedBeamNumber=beam)] if beam else []
        item = create_dataset(ReferencedFractionGroupNumber=group or 1, ReferencedBeamSequence=beams)
        plan_reference.ReferencedFractionGroupSequence = [item]
    attributes = {"DoseSummationType": summation_type, "ReferencedRTPlanSequence": [plan_reference]} | attributes
    return dicom_files.write_rtdose(path, scan, grid, factor, **attributes)


def set_prescriptions(plan, *doses_gy):
    update_attributes(
        plan, DoseReferenceSequence=[create_dataset(TargetPrescriptionDose=dose_gy) for dose_gy in doses_gy]
    )


UNSUITABLE_HEADERS = [
    ({"DoseSummationType": "MULTI_PLAN"}, "sum of several plans"),
    ({"DoseType": "ERROR"}, "DoseType ERROR"),
    ({"DoseSummationType": "CONTROL_POINT"}, "CONTROL_POINT"),
    ({"DoseSummationType": "BEAM"}, "all beams"),
    ({"DerivationCodeSequence": [create_code("121377", "")]}, "radiobiological"),
]
EFFECTIVE_DOSE_HEADER = ({"DoseType": "EFFECTIVE"}, "DoseType EFFECTIVE")


@pytest.mark.parametrize("options", [{}, {"dose": "dA"}])
@pytest.mark.parametrize(("attributes", "message"), [*UNSUITABLE_HEADERS, EFFECTIVE_DOSE_HEADER])
def test_unsuitable_plan_dose_is_rejected_even_if_named(builder, tmp_path, attributes, message, options):
    update_attributes(tmp_path / "dA", **attributes)
    with pytest.raises(InputError, match=message):
        builder.read_export(**options)


@pytest.mark.parametrize(("attributes", "message"), [*UNSUITABLE_HEADERS, EFFECTIVE_DOSE_HEADER])
def test_unsuitable_dose_beside_the_plan_dose_is_ignored(builder, tmp_path, attributes, message):
    write_dose(tmp_path / "d0", builder.ct, tmp_path / "pA", 1.1, **attributes)
    export = builder.read_export()
    assert [dose.path.name for dose in export.doses] == ["dA"]
    assert "Not used: dose d0" in join_remarks(export)


@pytest.mark.parametrize(("attributes", "message"), [*UNSUITABLE_HEADERS, EFFECTIVE_DOSE_HEADER])
def test_unsuitable_recalculated_dose_is_excluded_with_a_remark(builder, attributes, message):
    builder.add_plan("QA", builder.add_series("z", "20200110", SeriesDescription="CBCT"), **attributes)
    export = builder.read_export()
    assert not export.imaged_fractions[2].dose
    assert message in join_remarks(export)


@pytest.mark.parametrize(("attributes", "message"), UNSUITABLE_HEADERS)
def test_unsuitable_dose_is_not_accumulated(builder, tmp_path, attributes, message):
    with pytest.raises(InputError, match=message):
        compute_fraction_weights(
            [FractionEntry(1, {"moving_dose": update_attributes(tmp_path / "dA", **attributes)}, 0.1)], None
        )


def test_beam_doses_are_accumulated_only_if_each_cbct_has_all(builder, tmp_path):
    def create_fraction(cbct, beam):
        path = write_dose(tmp_path / f"b{beam}", cbct, tmp_path / "pA", 0.5, "BEAM", beam=beam)
        return FractionEntry(1, {"moving": cbct, "moving_dose": path}, 0.1)

    fractions = [create_fraction(cbct, beam) for cbct in builder.cbcts for beam in (1, 2)]
    assert compute_fraction_weights(fractions, None) == [0.1] * 4
    for incomplete in (fractions[:3], fractions[::2]):
        with pytest.raises(InputError, match="all beams"):
            compute_fraction_weights(incomplete, read_dose(tmp_path / "dA"))


def test_dose_that_references_two_plans_needs_dose_fractions(builder, tmp_path):
    builder.add_plan("B", builder.ct)
    update_attributes(
        tmp_path / "dA", ReferencedRTPlanSequence=[read_reference(tmp_path / name) for name in ("pB", "pA")]
    )
    with pytest.raises(InputError, match="sum of several plans.*--dose_fractions"):
        builder.read_export(plan="A")
    assert "sum of several plans" in join_remarks(builder.read_export(plan="A", dose_fractions=30))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"plan": "A", "dose": "dB"}, "is the dose of plan pB"), ({"leave_out": "pB,dA"}, "no dose")],
)
def test_dose_of_another_plan_is_rejected(builder, options, message):
    builder.add_plan("B", builder.ct)
    with pytest.raises(InputError, match=message):
        builder.read_export(**options)


@pytest.mark.parametrize(
    ("prescriptions_gy", "fraction_count", "factor", "expected"),
    [
        ((60,), 30, 1.1, "accepted"),
        ((54, 60, 54), 30, 1.05, "accepted"),
        ((36,), 3, 1, "accepted"),
        ((60,), 30, 0.85, "remark"),
        ((60,), 30, 1 / 30, "rejected"),
        ((54,), 3, 0.4, "rejected"),
        ((44,), 22, 1, "rejected"),
        ((), 30, 1 / 30, "rejected"),
    ],
)
def test_dose_is_checked_against_prescription(builder, tmp_path, prescriptions_gy, fraction_count, factor, expected):
    builder.add_plan("A", builder.ct, (fraction_count,), factor=factor)
    set_prescriptions(tmp_path / "pA", *prescriptions_gy)
    if expected == "rejected":
        with pytest.raises(InputError, match="prescription.*--dose_fractions"):
            builder.read_export()
    export = builder.read_export(**{"dose_fractions": fraction_count} if expected == "rejected" else {})
    assert ("prescription" in join_remarks(export)) == (expected != "accepted")
    assert export.plan.prescriptions_gy == sorted(set(prescriptions_gy))


def test_beam_dose_replaces_a_missing_prescription_and_confirms_part_of_a_total(builder, tmp_path):
    update_attributes(tmp_path / "pA", FractionGroupSequence=[create_group(1, 3, b1={"BeamDose": 20})])
    set_prescriptions(tmp_path / "pA", 120)
    assert "prescription is 120 Gy" in join_remarks(builder.read_export())
    set_prescriptions(tmp_path / "pA")
    write_dose(tmp_path / "dA", builder.ct, tmp_path / "pA", 1 / 3)
    with pytest.raises(InputError, match="BeamDose implies a prescription of 60 Gy"):
        builder.read_export()


@pytest.mark.parametrize(("summation_type", "options"), [("FRACTION", {"dose_fractions": 1}), ("FRACTION_SESSION", {})])
def test_dose_of_one_fraction_is_scaled_to_the_plan(builder, tmp_path, summation_type, options):
    set_prescriptions(tmp_path / "pA", 60)
    write_dose(tmp_path / "dA", builder.ct, tmp_path / "pA", 1 / 30, summation_type)
    assert get_max_gy(read_planning_scan(builder.read_export(**options))) == pytest.approx(MAX_GY, abs=0.05)


def test_plan_dose_that_is_labeled_as_one_session_is_rejected(builder, tmp_path):
    update_attributes(tmp_path / "dA", DoseSummationType="FRACTION_SESSION")
    with pytest.raises(InputError, match="prescription"):
        builder.read_export()


def test_dose_of_a_fraction_group_needs_the_fraction_count_of_that_group(builder, tmp_path):
    groups = [create_group(1, 25, b1={}), create_group(2, 5, b2={})]
    set_prescriptions(update_attributes(tmp_path / "pA", FractionGroupSequence=groups), 50, 10)
    with pytest.raises(InputError, match="sum of all groups with their 30 fractions.*--dose_fractions"):
        builder.read_export(planned_fractions=25)
    assert builder.read_export(planned_fractions=25, dose_fractions=25).planned_fraction_count == 25
    write_dose(tmp_path / "dA", builder.ct, tmp_path / "pA", 1 / 6, "FRACTION", group=2)
    with pytest.raises(InputError, match="group of 5 fractions, not of 25"):
        builder.read_export(planned_fractions=25, dose="dA")
    assert builder.read_export(planned_fractions=5).plan.beam_numbers == {"2"}


@pytest.mark.parametrize(("summation_type", "factor"), [("PLAN", 1), ("FRACTION", 1), ("FRACTION_SESSION", 1 / 30)])
def test_dose_that_was_exported_twice_is_used_once(builder, tmp_path, summation_type, factor):
    write_dose(tmp_path / "d0", builder.ct, tmp_path / "pA", factor, summation_type)
    assert get_max_gy(read_planning_scan(builder.read_export())) == pytest.approx(MAX_GY, abs=0.01)


@pytest.mark.parametrize("setup_field", [{}, {"BeamMeterset": 0, "BeamDose": 0}])
def test_beam_doses_are_added_on_a_grid_that_contains_all(builder, tmp_path, setup_field):
    group = create_group(1, 30, b1={"BeamMeterset": 90}, b2={"BeamMeterset": 90}, b3=setup_field)
    update_attributes(tmp_path / "pA", FractionGroupSequence=[group])
    (tmp_path / "dA").unlink()
    for name, beam, grid in (("b1", 1, GRID.get_subgrid((0, 0, 0), (2, 4, 4))), ("b2", 2, GRID), ("b2 copy", 2, GRID)):
        write_dose(tmp_path / name, builder.ct, tmp_path / "pA", 0.5, "BEAM", beam=beam, grid=grid)
    dose = read_planning_scan(builder.read_export()).dose.volume
    expected = dicom_files.compute_beam_dose(dicom_files.get_voxel_positions(GRID)) * np.reshape(
        [1, 1, 0.5, 0.5], (4, 1, 1)
    )
    assert dose.grid.is_close(GRID)
    assert np.allclose(dose.data[0, 0], expected, atol=0.01)


@pytest.mark.parametrize(("plan_name", "factor"), [("pQA", 0.5 / 30), ("pA", 0.5)])
def test_beam_doses_of_a_fraction_are_added(builder, tmp_path, plan_name, factor):
    cbct = builder.add_series("z", "20200110", SeriesDescription="CBCT")
    builder.add_plan("QA", cbct, (1,))
    (tmp_path / "dQA").unlink()
    for beam in (1, 2):
        write_dose(tmp_path / f"b{beam}", cbct, tmp_path / plan_name, factor, "BEAM", beam=beam)
    export = builder.read_export()
    fraction = export.imaged_fractions[2]
    assert fraction.dose
    assert {tmp_path / "b1", tmp_path / "b2"} <= set(fraction.files)
    scan = read_fraction_scan(fraction, 30, read_planning_scan(export), None)
    assert get_max_gy(scan) == pytest.approx(MAX_GY, abs=0.1)


def test_beam_doses_are_added_only_if_all_beams_are_present(builder, tmp_path):
    expected_gy = read_planning_scan(builder.read_export()).dose.volume.data
    (tmp_path / "dA").unlink()
    for beam in (1, 2):
        with pytest.raises(InputError, match="no dose|all beams"):
            builder.read_export()
        write_dose(tmp_path / f"b{beam}", builder.ct, tmp_path / "pA", 0.5, "BEAM", beam=beam)
    assert np.allclose(read_planning_scan(builder.read_export()).dose.volume.data, expected_gy, atol=0.01)


def test_recalculated_dose_above_the_prescription_is_excluded(builder, tmp_path):
    set_prescriptions(tmp_path / "pA", 60)
    builder.add_plan("QA", builder.add_series("z", "20200110", SeriesDescription="CBCT"), factor=1.35)
    export = builder.read_export()
    assert not export.imaged_fractions[2].dose
    assert "prescription is 60 Gy" in join_remarks(export)


@pytest.mark.parametrize("scaling", ["1e30", "1e308", "500", "nan", "inf", "-0.002", "0"])
def test_invalid_dose_grid_scaling_is_rejected(builder, tmp_path, scaling):
    content = update_attributes(tmp_path / "dA", DoseGridScaling="0.123456").read_bytes()
    (tmp_path / "dA").write_bytes(content.replace(b"0.123456", scaling.ljust(8).encode()))
    with pytest.raises(InputError, match="dA has the DoseGridScaling"):
        builder.read_export()
