"""The accuracy of a course, on simulated CBCTs with the whole pipeline."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest

from ctreg_vxmpp.simulated_course import PHANTOM_FRACTIONS, TUMOR_CENTER_LPS, write_fraction, write_phantom_plan
from helpers import THORAX, build_bundle_component

pytestmark = pytest.mark.slow

DATES = ["2020-01-13", "2020-01-14", "2020-01-20", "2020-01-27"]


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    """Four fractions: as planned, with a set-up error, after a weight loss, and with a shrunken tumor."""
    directory = tmp_path_factory.mktemp("simulated_course")
    ct = write_phantom_plan(directory / "export", spacing_mm=3)
    for fraction in PHANTOM_FRACTIONS:
        write_fraction(directory / "export" / fraction.date, ct, fraction, (3, 3, 3))
    (directory / "goals.txt").write_text("CTV D95 > 57 Gy\nSpine Dmax < 45 Gy a/b 2\n")
    options = {"export_dir": directory / "export", "output_dir": directory / "out", "goals": directory / "goals.txt"}
    outcome = build_bundle_component(THORAX, "course", "job", **options).run()
    metrics = json.loads((directory / "out" / "metrics.json").read_text())
    return SimpleNamespace(output_directory=directory / "out", ct=ct, outcome=outcome, metrics=metrics)


def read_target_rows(path):
    return [row for row in csv.DictReader(path.read_text("utf-8").splitlines()) if row["structure"] == "CTV"]


def test_alerts_name_the_setup_error_the_weight_loss_and_the_shrinkage(course):
    _, setup_error, weight_loss, shrinkage = (" ".join(day["attention"]) for day in course.metrics["days"])
    assert course.metrics["attention"] == DATES[1:]
    assert course.metrics["days"][0]["status"] == "clear"
    assert all(words in setup_error for words in ("outside PTV", "D95 of CTV fell", "missed its goal", "skeleton"))
    assert "outline moved by -" in weight_loss and "CTV" not in weight_loss
    assert "volume of CTV changed by -" in shrinkage
    assert "eroded" not in setup_error + weight_loss
    assert course.outcome.lines[0] == "ATTENTION on 3 of 4 days:"
    assert not course.outcome.failed_verdict
    assert any("RECALCULATE" in line and DATES[2] in line and DATES[0] not in line for line in course.outcome.lines)


def test_table_has_the_simulated_shift_volume_and_dose(course):
    rows = read_target_rows(course.output_directory / "course.csv")
    assert [row["date"] for row in rows] == DATES
    assert [float(row["shift_mm"]) for row in rows] == pytest.approx([0, np.hypot(10, 22), 0, 0], abs=2)
    assert [float(row["volume_ml"]) for row in rows[:3]] == pytest.approx([24.4] * 3, rel=0.08)
    offsets_mm = np.random.default_rng(0).uniform(-18, 18, (20_000, 3))
    points_lps = (
        TUMOR_CENTER_LPS + offsets_mm[np.linalg.norm(offsets_mm, axis=1) < 18] + PHANTOM_FRACTIONS[1].setup_error_mm
    )
    expected_gy = float(course.ct.dose.volume.sample_points(points_lps).mean())
    assert float(rows[1]["mean_gy"]) == pytest.approx(expected_gy, abs=2)
    assert all(float(row["d95_low_gy"]) <= float(row["d95_gy"]) <= float(row["d95_high_gy"]) for row in rows)


def test_sums_and_goals_agree_with_the_fractions(course):
    directory = course.output_directory
    means_gy = {row["dose"]: float(row["mean_gy"]) for row in read_target_rows(directory / "totals.csv")}
    fraction_means_gy = [day["structures"][0]["dose"]["mean"] for day in course.metrics["days"]]
    projected_gy = means_gy["delivered"] + 26 / 30 * np.mean(fraction_means_gy[1:])
    assert means_gy["delivered"] == pytest.approx(sum(fraction_means_gy) / 30, rel=0.01)
    assert means_gy["projected"] == pytest.approx(projected_gy, rel=0.01)
    statuses = [row["status"] for row in read_target_rows(directory / "goals.csv")]
    assert statuses == ["met", "met", "missed", "met", "met", "missed"]
    dvh_rows = csv.DictReader((directory / "histograms.csv").read_text("utf-8").splitlines())
    assert len({(row["structure"], row["dose"]) for row in dvh_rows}) == 3 * (4 + 4)
