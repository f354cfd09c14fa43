"""Fraction groups and beam directions of an RT Plan."""

import numpy as np
import pytest

from ctreg.io.dicom.plan import parse_plan
from dicom_files import create_dataset


def create_beam(number, *control_points, **attributes):
    return create_dataset(
        BeamNumber=number, ControlPointSequence=[create_dataset(**point) for point in control_points], **attributes
    )


def create_group(fraction_count, beam_dose_gy, meterset):
    beams = [
        create_dataset(ReferencedBeamNumber=1, BeamDose=beam_dose_gy, BeamMeterset=meterset),
        create_dataset(ReferencedBeamNumber=9),
    ]
    return create_dataset(NumberOfFractionsPlanned=fraction_count, ReferencedBeamSequence=beams)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        pytest.param([(16, 2.54, 437), (4, 0.32, 476)], [16, 4], id="boost with a low BeamDose"),
        pytest.param([(16, 2.54, None), (4, 0.32, None)], [16, 4], id="the same without monitor units"),
        pytest.param([(30, 2, 900), (4, 0, 250)], [30, 4], id="electron boost after VMAT"),
        pytest.param([(30, 2, 300), (5, None, None)], [30, 5], id="boost without values"),
        pytest.param([(35, 1.96, 409), (10, 0.14, 14)], [35], id="portal images"),
        pytest.param([(35, None, 409), (10, None, 14)], [35], id="portal images without BeamDose"),
        pytest.param([(10, 0.2, 27)], [10], id="only group with few monitor units"),
    ],
)
def test_only_imaging_groups_are_excluded(groups, expected):
    plan = parse_plan(create_dataset(FractionGroupSequence=[create_group(*group) for group in groups]), "HFS")
    assert plan.group_fraction_counts == expected


@pytest.mark.parametrize(
    ("direction", "point_count", "expected"), [("CW", 2, 24), ("CC", 2, 24), ("NONE", 2, 1), ("CW", 4, 1)]
)
def test_two_control_points_at_one_angle_are_a_full_rotation(direction, point_count, expected):
    points = [{"GantryAngle": 180, "GantryRotationDirection": direction}] * point_count
    assert (
        len(parse_plan(create_dataset(BeamSequence=[create_beam(1, *points)]), "HFS").source_directions_lps) == expected
    )


@pytest.mark.parametrize(
    ("position", "orientation"),
    [
        ("HFDL", (0, -1, 0, 1, 0, 0)),
        ("HFDR", (0, 1, 0, -1, 0, 0)),
        ("FFDL", (0, 1, 0, 1, 0, 0)),
        ("FFDR", (0, -1, 0, -1, 0, 0)),
    ],
)
def test_decubitus_directions_follow_the_image_orientation(position, orientation):
    """Gantry 90 is on the right of an axial image, and gantry 180 below it."""
    beams = [create_beam(angle, {"GantryAngle": angle}) for angle in (90, 180)]
    assert np.allclose(
        parse_plan(create_dataset(BeamSequence=beams), position).source_directions_lps, np.reshape(orientation, (2, 3))
    )


def test_each_beam_uses_its_own_patient_setup():
    setups = [
        create_dataset(PatientSetupNumber=number, PatientPosition=position)
        for number, position in ((1, "HFS"), (2, "FFS"))
    ]
    beams = [create_beam(number, {"GantryAngle": 90}, ReferencedPatientSetupNumber=number) for number in (2, 1)]
    plan = parse_plan(create_dataset(BeamSequence=beams, PatientSetupSequence=setups), "HFP")
    assert np.allclose(plan.source_directions_lps, [(-1, 0, 0), (1, 0, 0)])


def test_eccentric_angle_adds_to_the_couch_angle():
    beam = create_beam(1, {"GantryAngle": 90, "PatientSupportAngle": 300, "TableTopEccentricAngle": 330})
    assert np.allclose(parse_plan(create_dataset(BeamSequence=[beam]), "HFS").source_directions_lps, [(0, 0, 1)])


@pytest.mark.parametrize(
    ("position", "gantry_deg", "couch_deg", "expected_lps"),
    [
        ("HFS", 0, 0, (0, -1, 0)),
        ("HFS", 90, 0, (1, 0, 0)),
        ("FFS", 90, 0, (-1, 0, 0)),
        ("HFP", 0, 0, (0, 1, 0)),
        ("HFS", 90, 270, (0, 0, 1)),
    ],
)
def test_source_direction_follows_iec_61217_and_omits_setup_fields(position, gantry_deg, couch_deg, expected_lps):
    beams = [
        create_beam(1, {"GantryAngle": gantry_deg, "PatientSupportAngle": couch_deg}),
        create_beam(2, {"GantryAngle": 33}, TreatmentDeliveryType="SETUP"),
    ]
    assert np.allclose(parse_plan(create_dataset(BeamSequence=beams), position).source_directions_lps, [expected_lps])


def test_arc_is_sampled_in_its_rotation_direction_without_the_imaging_beams():
    beams = [
        create_beam(1, {"GantryAngle": 300, "GantryRotationDirection": "CW"}, {"GantryAngle": 60}),
        create_beam(2, {"GantryAngle": 180}),
    ]
    groups = [
        create_dataset(
            NumberOfFractionsPlanned=fraction_count,
            ReferencedBeamSequence=[create_dataset(ReferencedBeamNumber=beam_number, BeamDose=beam_dose_gy)],
        )
        for beam_number, fraction_count, beam_dose_gy in ((1, 35, 2), (2, 10, 0.1))
    ]
    plan = parse_plan(create_dataset(BeamSequence=beams, FractionGroupSequence=groups), "HFS")
    assert plan.group_fraction_counts == [35]
    assert len(plan.source_directions_lps) == 9
    assert (plan.source_directions_lps[:, 1] < -0.49).all()
