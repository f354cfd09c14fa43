"""The page of a treatment fraction, rendered from stored metrics and content."""

import pytest

from browser import print_pages
from ctreg.report.registration import render_registration_page
from ctreg.results.registration import RegistrationRecord
from dicom_files import skip_without_program

pytestmark = [pytest.mark.slow, skip_without_program("chromium")]
ALERT = "<b>CTV</b> lay 24 mm from its planned position."
UNCHECKED_REASON = "GTV lies outside the CBCT."


def create_fraction(status="clear", **overrides):
    fraction = {"title": "Fraction 3", "overview": "../../report.html", "status": status}
    return fraction | {"attention": [], "unchecked": [], "action_levels": {}, "targets": []} | overrides


def test_stored_metrics_and_content_render_the_same_page(dicom_result, metrics, content):
    assert (render_registration_page(RegistrationRecord.from_json(metrics), content) == dicom_result.report()) is True


@skip_without_program("pdftotext")
def test_the_status_and_its_reasons_come_first_on_screen_and_in_print(metrics, content, open_page, tmp_path):
    backgrounds = set()
    for status, heading, attention, unchecked in [
        ("clear", "is clear", [], []),
        ("attention", "needs attention", [ALERT], [UNCHECKED_REASON]),
        ("unchecked", "could not be checked", [], [UNCHECKED_REASON]),
    ]:
        metrics["fraction"] = create_fraction(status, attention=attention, unchecked=unchecked)
        browser = open_page(metrics, content)
        assert heading in browser.get_texts("#day-status h2")[0]
        assert browser.get_texts("#day-status li") == attention + unchecked
        assert browser.evaluate_on_element("#day-status", "e.getBoundingClientRect().bottom < innerHeight / 2")
        backgrounds.add(browser.evaluate_on_element("#day-status", "getComputedStyle(e).background"))
        first_page = print_pages(browser, tmp_path)[0][0]
        assert all(
            0 < first_page.index(text) < first_page.index("Verdict") for text in [heading, *attention, *unchecked]
        )
    assert len(backgrounds) == 3


def test_a_fraction_without_a_status_has_no_status_section(metrics, content, open_page):
    metrics["fraction"] = {"title": "Fraction 1 of the list", "overview": "../report.html"}
    browser = open_page(metrics, content)
    assert browser.get_texts("#fraction") and not browser.get_texts("#day-status")


def test_null_metrics_are_displayed_as_not_imaged(metrics, content, open_page):
    shell = metrics["structures"][1]
    shell.update(volume_change=None, shift_mm=None, shift_lps=None, outside_ptv=None)
    metrics["day"].update(outline_change_mm=None, depth_change_mm=None, dose_holds=None, changed_in_dose_ml=None)
    browser = open_page(metrics, content)
    assert [row.count("not imaged") for row in browser.get_texts("#structures tbody tr")] == [0, 3, 0, 0, 0]
    assert browser.get_texts("#day")[0].count("not imaged") == 3


def get_cell_texts(browser, column):
    index = browser.get_texts("#structures thead th").index(column)
    return [" ".join(text.split()) for text in browser.get_texts(f"#structures td:nth-child({index + 1})")]


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [
        (None, ["-20.0 ✗ (± 15)", "+20.0"]),
        ({"targets": [3, 4]}, ["-20.0 ✗ (± 15)", "+20.0 ✗ (± 15)"]),
        ({"targets": [4], "action_levels": {"max_volume_percent": 25}}, ["-20.0", "+20.0 (± 25)"]),
        ({"targets": [3, 4], "action_levels": {"max_volume_percent": 0}}, ["-20.0 ✗ (± 0)", "+20.0 ✗ (± 0)"]),
        ({"targets": [3, 4], "action_levels": {"max_volume_percent": None}}, ["-20.0", "+20.0"]),
    ],
)
def test_volume_change_has_the_action_level_of_monitored_structures(metrics, content, open_page, fraction, expected):
    metrics["structures"][0]["volume_change"], metrics["structures"][1]["volume_change"] = -0.2, 0.2
    if fraction:
        metrics["fraction"] = create_fraction(**fraction)
    assert get_cell_texts(open_page(metrics, content), "Volume change (%)")[:2] == expected


def test_scores_have_their_limits_and_a_guiding_structure_is_marked(metrics, content, open_page):
    for row, dice, distance_mm in zip(metrics["structures"], (0.79, 0.8), (6.5, 3.0), strict=False):
        row.update(dice=dice, mean_distance_mm=distance_mm, hd95_mm=9, linear={"dice": 0.5, "mean_distance_mm": 8})
        row["uncertainty_mm"]["shown"] = distance_mm
    metrics["structures"][1]["steered"], metrics["structures"][2]["uncertainty_mm"]["shown"] = True, None
    browser = open_page(metrics, content)
    assert get_cell_texts(browser, "Dice")[:3] == ["0.50 → 0.79 ✗ (≥ 0.8)", "0.50 → 0.80 (≥ 0.8)", "–"]
    assert get_cell_texts(browser, "Mean distance (mm)")[:2] == ["8.0 → 6.5 ✗ (≤ 3)", "8.0 → 3.0 (≤ 3)"]
    assert get_cell_texts(browser, "Uncertainty where imaged (mm)")[:3] == ["6.5 ✗ (≤ 6)", "3.0 (≤ 6)", "not imaged"]
    assert "Shell (steered the match)" in browser.get_texts("#structures tbody th")


@pytest.mark.parametrize(("limit_mm", "expected"), [(4, "5.0 ✗ (≤ 4)"), (None, "5.0")])
def test_the_uncertainty_has_the_limit_of_the_quality_check(metrics, content, open_page, limit_mm, expected):
    metrics["quality_limits"]["max_surface_uncertainty_mm"] = limit_mm
    metrics["structures"][0]["uncertainty_mm"]["shown"] = 5
    assert get_cell_texts(open_page(metrics, content), "Uncertainty where imaged (mm)")[0] == expected


def test_position_and_beam_metrics_have_their_action_levels(metrics, content, open_page):
    metrics["structures"][0].update(shift_mm=24, outside_ptv={"before": 0.04, "after": 0.08})
    setup_error = {"shift_lps": [0, 9, -12], "angles_deg": [0, 0, 0]}
    metrics["day"].update(outline_change_mm=-6, depth_change_mm=9, set_up_error=setup_error)
    browser = open_page(metrics, content)
    assert get_cell_texts(browser, "Shift (mm)")[0] == "24.0 ✗ (≤ 5)"
    assert get_cell_texts(browser, "Outside the PTV (%)")[0] == "4 → 8 (≤ 9)"
    assert [text.split()[0] for text in browser.get_texts("#day .beyond")] == ["15.0", "-6.0"]
