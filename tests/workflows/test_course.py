"""A small course from its export to its pages, and later runs in its directory.

The CBCTs are copies of a half-scale planning CT, and are registered rigidly.
"""

import csv
import errno
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import torch
from pydicom.uid import RTPlanStorage

import ctreg
import dicom_files as files
from browser import open_browser
from ctreg.geometry.volume import Volume
from ctreg.io import images
from ctreg.io.dicom.dose import read_dose
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.dicom.registration import create_rigid_registration
from ctreg.io.dicom.series import read_series
from ctreg.io.export.course import read_export
from ctreg.io.export.options import ExportOptions
from ctreg.ops.affine import create_affine
from ctreg.workflows import course_fractions
from ctreg_vxmpp.simulated_course import TUMOR_CENTER_LPS, write_phantom_plan
from dicom_files import skip_without_program
from helpers import THORAX, build_bundle_component

CLEAR, MISSED, UNMATCHED, OFF_TARGET, INCOMPLETE, NARROW = DATES = [f"2020-01-{day}" for day in range(13, 19)]
GOALS = "CTV D95 > 57 Gy\nSpine Dmax < 45 Gy\n"
SCALE = 0.5


def scale_dicom_files(directory):
    """Scale the geometry of all files in `directory` by `SCALE`. The run time follows the physical volume."""
    keywords = {"ImagePositionPatient", "PixelSpacing", "SliceThickness", "GridFrameOffsetVector", "ContourData"}
    for path in directory.iterdir():
        dataset = pydicom.dcmread(path)
        for element in dataset.iterall():
            if element.keyword in keywords and not element.is_empty:
                element.value = (SCALE * np.array(element.value, float)).round(4).tolist()
        dataset.save_as(path)


def write_cbct(export_directory, ct, date, image=None, fov_mask=None, setup_error_mm=0):
    """Write `image`, by default the CT's, as a CBCT. Its couch match is omitted if `setup_error_mm` is None."""
    image = image or ct.image
    if fov_mask is not None:
        image = image.with_data(image.data.where(fov_mask, -1024)).crop(
            image.with_data(fov_mask).compute_bounding_box()
        )
    dicom_date = date.replace("-", "")
    tags = {"PatientID": "PHANTOM", "SeriesDate": dicom_date, "SeriesDescription": "CBCT"}
    series = read_series(files.write_ct(export_directory / date, image, **tags))[1]
    if setup_error_mm is not None:
        stamp = SeriesStamp.from_header(series.first_header)
        match = create_rigid_registration(create_affine(shift=(0, 0, setup_error_mm)), ct.series, series, stamp)
        match.update({"Manufacturer": "simulation", "SeriesDescription": "Couch match", "ContentDate": dicom_date})
        write_object(export_directory / date / "match.dcm", match)
    return series


def run_course(directory, goals=GOALS, **options):
    """Run the course of `directory`/export into `directory`/out. `days` are the fractions' JSON objects by date."""
    if goals:
        options["goals"] = directory / "goals.txt"
        options["goals"].write_text(goals)
    options |= {"network": False, "refine": False, "export_dir": directory / "export", "output_dir": directory / "out"}
    outcome = build_bundle_component(THORAX, "course", "job", **options).run()
    metrics = json.loads((directory / "out/metrics.json").read_text())
    days = {day["date"]: day for day in metrics["days"]}
    return SimpleNamespace(lines=outcome.lines, error=outcome.error, metrics=metrics, days=days)


def read_rows(path, structure_name):
    return [row for row in csv.DictReader(path.read_text("utf-8").splitlines()) if row["structure"] == structure_name]


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    """A course with one fraction of each of `DATES`. The last CBCT arrives after a first run."""
    directory = tmp_path_factory.mktemp("course")
    export_directory = directory / "export"
    planning_ct = write_phantom_plan(export_directory, spacing_mm=5)
    scale_dicom_files(export_directory)
    image = Volume(planning_ct.image.data, planning_ct.grid.apply_affine(create_affine(SCALE * np.eye(3))))
    ct = SimpleNamespace(image=image, series=planning_ct.series)
    x, y, z = torch.from_numpy(files.get_voxel_positions(planning_ct.grid) - TUMOR_CENTER_LPS)[None, None].unbind(-1)
    eroded_image = image.with_data(image.data.masked_fill(torch.hypot(x, torch.hypot(y, z)) < 22, -800))
    write_cbct(export_directory, ct, CLEAR)
    write_cbct(export_directory, ct, MISSED, eroded_image, setup_error_mm=24)
    write_cbct(export_directory, ct, UNMATCHED, setup_error_mm=None)
    write_cbct(export_directory, ct, OFF_TARGET, fov_mask=z < -30)
    for header in write_cbct(export_directory, ct, INCOMPLETE).headers[:5]:
        (export_directory / INCOMPLETE / header.filename).unlink()
    run_course(directory)
    write_cbct(export_directory, ct, NARROW, fov_mask=torch.hypot(x - 20, y - 5) < 70)
    result = run_course(directory)
    return SimpleNamespace(directory=directory, output_directory=directory / "out", ct=ct, **vars(result))


@pytest.fixture
def course_copy(course, tmp_path):
    """A copy of the export and the output directory of `course`."""
    shutil.copytree(course.directory, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_each_fraction_has_its_status_and_reason(course):
    assert [day["status"] for day in course.days.values()] == ["clear", "attention", *["unchecked"] * 4]
    assert (course.metrics["attention"], course.metrics["unchecked"]) == ([MISSED], DATES[1:])
    expected = ["no couch match", "100% of CTV lies outside", "lacks 5 of its slices", "where most beams enter"]
    for date, words in zip(DATES[2:], expected, strict=True):
        assert words in course.days[date]["unchecked"][0]
        assert any(line.startswith(f"  {date}: ") and words in line for line in course.lines)
    assert "COULD NOT BE CHECKED on 5 of 6 days:" in course.lines
    assert "Clear" not in " ".join(course.lines)


def test_only_a_new_cbct_is_registered(course):
    assert "Registered 6 CBCTs, 5 of them earlier." in course.lines


def test_eroded_target_raises_an_alert_without_a_volume_change(course):
    day = course.days[MISSED]
    assert day["structures"][0]["volume_change"] is None
    assert day["structures"][0]["eroded"] > 0.9
    assert "surface uncertainty of CTV" in day["unchecked"][0]
    assert "of the solid tissue in CTV eroded" in " ".join(day["attention"])


def test_target_that_was_not_imaged_has_no_values(course):
    directory = course.output_directory
    rows = {row["date"]: row for row in read_rows(directory / "course.csv", "CTV")}
    columns = ("shift_mm", "mean_gy", "d95_gy", "d95_low_gy", "d2_gy", "outside_ptv", "eroded")
    assert not any(rows[OFF_TARGET][column] for column in columns)
    assert all(rows[CLEAR][column] for column in columns)
    goals = {row["when"]: (row["status"], bool(row["value"])) for row in read_rows(directory / "goals.csv", "CTV")}
    assert goals[CLEAR] == ("met", True)
    assert goals[OFF_TARGET] == goals[UNMATCHED] == goals["projected"] == ("unchecked", False)
    assert not any(OFF_TARGET in row["dose"] for row in read_rows(directory / "histograms.csv", "CTV"))
    totals = {row["dose"]: row["d95_gy"] for row in read_rows(directory / "totals.csv", "CTV")}
    assert totals["planned"] and not totals["delivered"] and not totals["projected"]
    assert course.days[NARROW]["day"]["outline_change_mm"] is None
    assert course.days[OFF_TARGET]["day"]["changed_in_dose_ml"] is None


def test_settings_of_a_fraction_omit_the_export(course):
    path = (course.output_directory / course.days[CLEAR]["report"]).with_name("metrics.json")
    assert "export" not in json.dumps(json.loads(path.read_text())["settings"])


def test_accumulated_dose_is_a_thirtieth_of_each_fraction(course):
    paths = list(course.output_directory.glob("fractions/*/dose_of_the_day.dcm"))
    accumulated = read_dose(course.output_directory / "accumulated_dose.dcm")
    assert len(paths) == len(DATES) and accumulated.is_warped
    assert (accumulated.volume.data - sum(read_dose(path).volume.data for path in paths) / 30).abs().max() < 0.005


@skip_without_program("dciodvfy")
def test_accumulated_dose_is_valid_dicom(course):
    assert files.list_dciodvfy_errors(course.output_directory / "accumulated_dose.dcm") == []


def test_evaluation_options_register_nothing_again(course_copy):
    result = run_course(course_copy, goals=None, until=MISSED, delivered=5, targets="Spi*", max_set_up_mm=30)
    assert "Registered 2 CBCTs, 2 of them earlier." in result.lines
    assert [day["stands_for"] for day in result.days.values()] == [1, 4]
    assert "Spine lay 24 mm" in result.days[MISSED]["attention"][0]
    assert not any("skeleton" in alert or "CTV" in alert for alert in result.days[MISSED]["attention"])
    assert not (course_copy / "out" / "goals.csv").exists()


def test_disabled_checks_leave_a_fraction_clear(course_copy):
    result = run_course(course_copy, since=NARROW, goals="CTV D95 > 57 Gy", max_outline_mm="none", max_depth_mm="none")
    assert result.lines[0].startswith("Clear on 1 of 1 days")


def test_new_goal_updates_the_page_of_a_cached_fraction(course, course_copy):
    goal = course.days[CLEAR]["goals"][1]
    limit_gy = (goal["value"] + goal["range"][0]) / 2
    result = run_course(course_copy, until=CLEAR, goals=f"Spine Dmax < {limit_gy:.2f} Gy")
    assert goal["range"][0] < limit_gy < goal["value"]
    assert result.metrics["attention"] == [CLEAR]
    assert "Registered 1 CBCTs, 1 of them earlier." in result.lines
    assert "Spine missed its goal" in (course_copy / "out" / result.days[CLEAR]["report"]).read_text("utf-8")


def test_cache_of_another_format_is_not_read(course_copy, monkeypatch):
    monkeypatch.setattr(course_fractions, "CACHE_FORMAT_VERSION", 0)
    assert "Registered 1 CBCTs, 0 of them earlier." in run_course(course_copy, since=NARROW).lines


def test_recalculated_dose_replaces_the_planned_one(course, course_copy):
    (warped_path,) = course_copy.glob(f"out/fractions/{CLEAR}*/fixed_dose_on_moving.dcm")
    plans = [files.create_dataset(ReferencedSOPClassUID=RTPlanStorage, ReferencedSOPInstanceUID="1.2.3.4")]
    tags = {"DoseGridScaling": 1.1 * read_dose(warped_path).grid_scaling, "ReferencedRTPlanSequence": plans}
    files.copy_as_recalculated(warped_path, course_copy / "export" / "qa.dcm", **tags)
    day = run_course(course_copy, until=CLEAR).days[CLEAR]
    assert (day["day"]["dose"], day["day"]["dose_holds"]) == ("recalculated", True)
    assert day["structures"][0]["dose"]["mean"] == pytest.approx(1.1 * 59.9, rel=0.01)
    assert read_dose(warped_path.with_name("dose_of_the_day.dcm")).plan_references == plans


def test_tumor_that_is_no_target_by_type_or_name_needs_the_targets_option(course_copy):
    (path,) = course_copy.glob("export/RTSTRUCT*")
    dataset = pydicom.dcmread(path)
    dataset.StructureSetROISequence[0].ROIName, dataset.StructureSetROISequence[1].ROIName = "Tumor_c50", "Margin"
    for observation in dataset.RTROIObservationsSequence:
        observation.RTROIInterpretedType = "ORGAN"
    dataset.save_as(path)
    guessed = run_course(course_copy, goals=None, until=CLEAR)
    assert "only Tumor_c50, by a guess, is watched" in guessed.days[CLEAR]["unchecked"][0]
    assert run_course(course_copy, goals=None, until=CLEAR, targets="Tumor*").days[CLEAR]["status"] == "clear"


def test_delivered_count_above_the_planned_one_is_rejected(course_copy):
    with pytest.raises(ctreg.InputError, match="--delivered must lie between"):
        run_course(course_copy, delivered=31)


def test_unreadable_fraction_fails_alone_and_prevents_the_dicom_sum(course_copy):
    slice_paths = (course_copy / "export" / UNMATCHED).iterdir()
    sorted(slice_paths, key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])[9].unlink()
    result = run_course(course_copy, until=UNMATCHED)
    assert UNMATCHED in result.error
    assert (result.metrics["verdict"], result.metrics["attention"]) == ("fail", [MISSED])
    assert result.metrics["delivered_fractions"] == 2
    assert not (course_copy / "out" / "accumulated_dose.dcm").exists()


def test_broken_link_is_reported_as_a_warning(course_copy):
    (course_copy / "export" / "later").symlink_to(course_copy / "unmounted")
    result = run_course(course_copy, until=CLEAR)
    assert result.lines[2].startswith("NOT READ: later")
    assert result.metrics["warnings"] == result.lines[1:3]


def test_couch_match_without_its_cbct_is_an_unchecked_fraction(course_copy):
    for path in (course_copy / "export" / MISSED).glob("*_*"):
        path.write_bytes(b"")
    result = run_course(course_copy, until=MISSED)
    assert result.metrics["unchecked"] == [MISSED]
    assert "no readable slice" in result.days[MISSED]["unchecked"][0]


def test_truncated_couch_match_affects_no_other_fraction(course_copy):
    path, item_tag = course_copy / "export" / CLEAR / "match.dcm", b"\xfe\xff\x00\xe0"
    path.write_bytes(path.read_bytes().rpartition(item_tag)[0] + item_tag[:2])
    export = read_export(ExportOptions(export_dir=course_copy / "export"), course_copy / "out")
    assert [fraction.couch_transform is None for fraction in export.imaged_fractions[:2]] == [True, False]
    assert "match.dcm (damaged" in export.warnings[0]


def test_removed_cbct_is_withdrawn_and_restored_without_a_registration(course_copy):
    (course_copy / "export" / MISSED).rename(course_copy / "removed")
    assert "no longer part of the course" in " ".join(run_course(course_copy).lines)
    assert not list(course_copy.glob(f"out/fractions/{MISSED}*"))
    assert list(course_copy.glob(f"out/withdrawn/{MISSED}*/*.dcm"))
    (course_copy / "removed").rename(course_copy / "export" / MISSED)
    assert "Registered 6 CBCTs, 6 of them earlier." in run_course(course_copy).lines
    assert not (course_copy / "out/withdrawn").exists()


def test_full_disk_keeps_the_earlier_summary(course, course_copy, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_cbct(course_copy / "export", course.ct, "2020-01-20")
    monkeypatch.setattr(images, "_write_nifti", raise_disk_full)
    with pytest.raises(ctreg.InputError, match="No space left"):
        run_course(course_copy)
    for name in ("metrics.json", "accumulated_dose.dcm", "report.html"):
        assert (course_copy / "out" / name).read_bytes() == (course.output_directory / name).read_bytes()


def test_anonymous_run_deletes_nothing_if_a_fraction_has_a_file_of_the_user(course_copy):
    (next(course_copy.glob(f"out/fractions/{MISSED}*")) / "signed.pdf").write_text("signed")
    paths = sorted(course_copy.rglob("*"))
    with pytest.raises(ctreg.InputError, match="--anonymous.*signed.pdf was not written by ctreg"):
        run_course(course_copy, until=CLEAR, anonymous=True)
    assert sorted(course_copy.rglob("*")) == paths


def test_anonymous_run_leaves_no_identified_fraction_id_date_or_path(course_copy):
    output_directory = course_copy / "out"
    (output_directory / "withdrawn").mkdir()
    directory = next(output_directory.glob(f"fractions/{NARROW}*"))
    directory.rename(output_directory / "withdrawn" / directory.name)
    run_course(course_copy, goals=None, until=CLEAR, anonymous=True)
    assert not list(output_directory.glob("**/2020*"))
    assert len(list(output_directory.glob("*/*/report.html"))) == 1
    patterns = ("[!.]*.*", "fractions/????/report.html", "fractions/????/metrics.json")
    paths = [path for pattern in patterns for path in output_directory.glob(pattern) if path.suffix != ".dcm"]
    assert len(paths) == 8
    for path in paths:
        assert not any(word in path.read_text("utf-8") for word in ("PHANTOM", "2020-0", str(course_copy))), path


@pytest.mark.slow
def test_page_shows_each_status_on_the_first_screen_and_links_to_the_fractions(course):
    with open_browser() as browser:
        browser.open_file(course.output_directory / "report.html")
        assert browser.get_texts("h2")[:3] == ["Attention on 1 of 6 days", "5 of 6 days could not be checked", "Trends"]
        assert (browser.get_texts("#attention a"), browser.get_texts("#unchecked a")) == ([MISSED], DATES[1:])
        for selector in ("#attention", "#unchecked"):
            assert browser.evaluate_on_element(selector, "e.getBoundingClientRect().bottom < innerHeight")
        statuses = ["clear", "⚠ needs attention; not fully checked", *["could not be checked"] * 4]
        assert browser.get_texts("#days td:first-of-type") == statuses
        assert len(browser.get_texts(".trends figure")) == 8 + 2  # A rigid registration has no volume chart.
        assert MISSED in browser.get_texts("#goals tr")[1]

        browser.follow_link("#attention a", course.days[MISSED]["report"])
        assert MISSED in browser.get_texts("#fraction")[0]
        assert "CTV lay 2" in browser.get_texts("#targets")[0]
        browser.follow_link("#fraction a", "out/report.html")
        assert browser.print_pdf().startswith(b"%PDF")
        browser.follow_link("#unchecked li:nth-child(2) a", course.days[UNMATCHED]["report"])
        assert "no couch match" in browser.get_texts("#day-status")[0]
        assert not browser.page_errors
