"""The accumulation run, from a fraction list to its RT Dose object."""

import json
from contextlib import nullcontext

import numpy as np
import pydicom
import pytest

import ctreg
import dicom_files as files
from ctreg.io.dicom.dose import WARPED_DOSE_COMMENT, create_dose_object, read_dose
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.dicom.series import read_series
from ctreg.io.fraction_list import FractionEntry, compute_fraction_weights
from ctreg.ops.affine import create_affine
from dicom_files import skip_without_program
from helpers import THORAX, build_bundle_component


@pytest.fixture(scope="module")
def paths(half_scale_dicom_dataset):
    return half_scale_dicom_dataset.files


def run_accumulation(paths, directory, rows, **options):
    """Accumulate `rows` of (CBCT, dose, weight) into `directory`, and return the content of metrics.json."""
    lines = ["Week 1", "", "Moving;Dose;Weight", *(";".join(map(str, row)) for row in rows)]
    (directory / "list.csv").write_text("\n".join(lines))
    options |= {"fixed": paths["fixed"], "fractions": directory / "list.csv", "output_dir": directory}
    build_bundle_component(THORAX, "accumulate", "job", **options).run()
    return json.loads((directory / "metrics.json").read_text())


@pytest.fixture(scope="module")
def identity_output(paths, tmp_path_factory):
    """The output directory of two fractions whose CBCT is the planning CT, and whose dose is the plan's."""
    directory = tmp_path_factory.mktemp("accumulation")
    rows = [(paths["fixed"], paths["fixed_dose"], weight) for weight in ("1/4", "0,75")]
    run_accumulation(paths, directory, rows, network=False, refine=False)
    return directory


def test_fractions_of_the_planning_ct_sum_to_the_plan(half_scale_phantom, paths, identity_output):
    points_lps = half_scale_phantom.fixed.points.lps
    accumulated_gy = files.sample_dose(identity_output / "accumulated_dose.dcm", points_lps)
    assert np.allclose(accumulated_gy, files.sample_dose(paths["fixed_dose"], points_lps), atol=0.05)


def test_sum_refers_to_its_plan_and_registrations(paths, identity_output):
    dose = pydicom.dcmread(identity_output / "accumulated_dose.dcm")
    assert [code.CodeValue for code in dose.DerivationCodeSequence] == ["121370", "121378"]
    assert [reference.ReferencedSOPInstanceUID for reference in dose.ReferencedSpatialRegistrationSequence] == [
        pydicom.dcmread(identity_output / "fractions" / name).SOPInstanceUID for name in ("01.dcm", "02.dcm")
    ]
    assert dose.TissueHeterogeneityCorrection == ["IMAGE", "ROI_OVERRIDE"]
    assert dose.ReferencedRTPlanSequence == pydicom.dcmread(paths["fixed_dose"]).ReferencedRTPlanSequence


@skip_without_program("dciodvfy")
def test_sum_is_valid_dicom(identity_output):
    assert files.list_dciodvfy_errors(identity_output / "accumulated_dose.dcm") == []


def test_recalculated_dose_is_warped_to_the_planning_ct(half_scale_phantom, paths, tmp_path):
    fixed_lps, moving_lps = half_scale_phantom.fixed.points.lps, half_scale_phantom.moving.points.lps
    shift_mm = (moving_lps - fixed_lps).mean(0)
    grid = read_dose(paths["fixed_dose"]).volume.grid.pad(20)
    shifted_geometry = files.get_plane_attributes(grid.apply_affine(create_affine(shift=shift_mm)))
    dose_path = files.write_rtdose(tmp_path / "fraction.dcm", paths["moving"], grid, **shifted_geometry)
    options = {name: paths[name] for name in ("fixed_dose", "fixed_structures")}
    metrics = run_accumulation(paths, tmp_path, [(paths["moving"], dose_path, "20%")], **options)

    path = tmp_path / "accumulated_dose.dcm"
    registered_lps = files.map_through_registration(tmp_path / "fractions" / "01.dcm", fixed_lps)
    expected_gy = files.compute_beam_dose(registered_lps - shift_mm) / 5
    assert np.linalg.norm(registered_lps - moving_lps, axis=1).mean() < 0.9
    assert np.abs(files.sample_dose(path, fixed_lps) - expected_gy).max() < 0.15
    assert pydicom.dcmread(path).SpatialTransformOfDose == "NON_RIGID"
    assert "outside a CBCT's field of view" in metrics["assumptions"][0]
    assert metrics["structures"][0]["seen"] > 0.99
    dose = metrics["structures"][0]["dose"]["fixed"]["after"]
    assert dose["range"]["mean"][0] < dose["mean"] < dose["range"]["mean"][1]
    assert "&lt;b&gt;Cord" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("tags", "weight", "message"),
    [
        ({}, "", "whole plan.*line 4 of the list needs a weight"),
        ({"DoseSummationType": "FRACTION"}, "", "needs a weight"),
        ({"DoseUnits": "RELATIVE"}, "0.5", "relative dose"),
        ({}, "20", "whole plan.*not 20"),
        ({}, "-1", "line 4 has the weight '-1'"),
    ],
)
def test_invalid_dose_or_weight_is_rejected_without_output(half_scale_dicom_dataset, tmp_path, tags, weight, message):
    paths, grid = half_scale_dicom_dataset.files, half_scale_dicom_dataset.grids[0].resize((9, 9, 9))
    dose_path = files.write_rtdose(tmp_path / "dose.dcm", paths["fixed"], grid, **tags)
    with pytest.raises(ctreg.InputError, match=message):
        run_accumulation(paths, tmp_path, [(paths["fixed"], dose_path, weight)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dose.dcm", "list.csv"]


def test_dose_that_ctreg_warped_is_rejected(paths, tmp_path):
    series = read_series(paths["moving"])[1]
    stamp = SeriesStamp.from_header(series.first_header)
    write_object(
        tmp_path / "warped.dcm",
        create_dose_object(read_dose(paths["fixed_dose"]), series, WARPED_DOSE_COMMENT, stamp, []),
    )
    with pytest.raises(ctreg.InputError, match="ctreg warped.*ctreg course"):
        run_accumulation(paths, tmp_path, [(paths["moving"], tmp_path / "warped.dcm", "1/30")])


@pytest.mark.parametrize(
    ("dose_factor", "weights", "has_plan", "is_accepted"),
    [
        (1, [0.6, 0.6], True, False),
        (1, [0.6, 0.6], False, False),
        (1, [0.034] * 30, False, True),
        (1 / 3, [1] * 3, True, True),
        (1 / 3, [1] * 4, True, False),
    ],
)
def test_weighted_doses_may_not_exceed_the_plan(paths, tmp_path, dose_factor, weights, has_plan, is_accepted):
    planned = read_dose(paths["fixed_dose"])
    path = files.write_rtdose(tmp_path / "dose.dcm", paths["fixed"], planned.volume.grid, dose_factor)
    entries = [FractionEntry(1, {"moving_dose": path}, weight) for weight in weights]
    with nullcontext() if is_accepted else pytest.raises(ctreg.InputError, match="times the plan"):
        assert compute_fraction_weights(entries, planned if has_plan else None) == weights
