"""The commissioning run, on three of its tests."""

import csv

import pytest

from ctreg_vxmpp import commission, known_motion
from helpers import THORAX, build_bundle_component


@pytest.mark.slow
def test_commissioning_lists_each_error_with_its_tolerance(coarse_phantom_files, tmp_path, monkeypatch):
    monkeypatch.setattr(
        commission,
        "iterate_commissioning_tests",
        lambda ct: [list(known_motion.iterate_commissioning_tests(ct))[index] for index in (1, 6, 7)],
    )
    options = {"fixed": coarse_phantom_files["fixed"], "output_dir": tmp_path, "refine": False}
    outcome = build_bundle_component(THORAX, "commission", "job", **options).run()
    rows = list(csv.DictReader((tmp_path / "commissioning.csv").read_text("utf-8").splitlines()))
    assert rows[0]["measure"].startswith("Largest error of the rigid")
    assert float(rows[0]["value"]) < 0.5
    assert [row["value"] == "fail" for row in rows if row["measure"] == "Verdict"] == [False, False, True]
    exceeded_count = sum(row["within"] == "False" for row in rows)
    assert len(outcome.lines) == 2 + exceeded_count
    assert (tmp_path / "report.html").read_text("utf-8").count(" ✗<") == exceeded_count
