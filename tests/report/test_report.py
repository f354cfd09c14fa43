"""The report of a registration: its text, its viewer in a browser, and its printed form."""

import base64
import io
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from browser import CTRL, SHIFT, print_pages
from ctreg.data.scan import Scan
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.identity import redact_patient_names
from ctreg.io.dicom.series import read_series
from ctreg.report.colors import assign_distinct_colors
from ctreg.report.page import escape_css
from dicom_files import skip_without_program
from helpers import THORAX, build_registrar, replace_scans

requires_chromium = skip_without_program("chromium")
requires_pdftotext = skip_without_program("pdftotext")
HIGHLIGHT_RGB = (255, 255, 0)


@pytest.fixture
def page(dicom_output):
    return (dicom_output / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def browser(shared_browser, dicom_output):
    shared_browser.open_file(dicom_output / "report.html")
    yield shared_browser
    assert not shared_browser.page_errors
    assert all(url.startswith(("file:", "data:")) for url in shared_browser.requested_urls)


@pytest.fixture(scope="module")
def failed_report(half_scale_phantom, tmp_path_factory):
    """The report of a registration with a mirrored moving scan, and its number of regions by kind."""
    moving = half_scale_phantom.moving.image
    case = replace_scans(half_scale_phantom, moving=replace(moving, data=moving.data.flip(2)))
    result = build_registrar(THORAX, network=False).register(case)
    assert result.verdict == "fail"
    path = tmp_path_factory.mktemp("failed_report") / "page.html"
    path.write_text(result.report(), encoding="utf-8")
    region_counts = {
        "uncertain": len(result.record.uncertain_regions),
        "unmatched": len(result.record.unmatched_regions),
        "changed": len(result.record.changed_regions),
    }
    return SimpleNamespace(path=path, region_counts=region_counts)


def get_view_state(browser):
    return {
        name: np.array(value)
        for name, value in json.loads(browser.evaluate_on_element("#viewer", "e.dataset.view")).items()
    }


def get_canvas_url(browser, plane_index=0):
    return browser.evaluate_on_element("#viewer canvas", "e.toDataURL()", plane_index)


def get_canvas_pixels(browser, plane_index=0):
    png = base64.b64decode(get_canvas_url(browser, plane_index).partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int)


def has_highlight(browser):
    return (np.abs(get_canvas_pixels(browser) - HIGHLIGHT_RGB).sum(2) < 20).sum() > 15


def get_readouts(browser, names):
    text = browser.get_texts("#values")[0]
    return [float(re.search(rf"{name} (-?[\d.]+)", text)[1]) for name in names]


def test_the_page_is_self_contained(page):
    assert re.findall(r'(?:src|href)="([^"]*)"', page) == ["data:,"] and "://" not in page


def test_the_page_identifies_the_scans_without_name_or_birth_date(page, dicom_dataset, dicom_result):
    text = re.sub(r"data:image[^\"]*", "", page)
    assert not re.search("Phäntom|Ph.u00e4ntom|19510203", text) and "Research software" in text
    positions = [text.index(words) for words in ("2020-01-17", "Verdict: ", "<canvas", "TG-132", "Dose-volume")]
    assert positions == sorted(positions)
    assert [(scan.patient_id, scan.date, scan.source) for scan in dicom_result.record.identity.scans] == [
        ("P1", "2020-01-01", str(dicom_dataset.files["fixed"])),
        ("P1", "2020-01-17", str(dicom_dataset.files["moving"])),
    ]


def test_a_name_or_birth_date_in_a_path_is_redacted(dicom_dataset):
    scan = Scan(None, series=read_series(dicom_dataset.files["fixed"])[1])
    assert redact_patient_names("/data/PHÄNTOM_test 03.02.1951/latest", scan) == "/data/…_… …/latest"


def test_escaped_text_cannot_close_the_style_sheet():
    assert re.fullmatch(r"[\w\\]+", escape_css('"}</style><script>ü'))


def test_structures_get_distinct_colors():
    colors = np.array(assign_distinct_colors([(255, 0, 0), (250, 5, 0), (255, 255, 255), None, *[(255, 0, 0)] * 8]))
    assert colors[0].tolist() == [255, 0, 0]
    assert np.linalg.norm(colors[:, None] - colors, axis=2)[np.triu_indices(12, 1)].min() >= 60


def test_a_dark_cbct_gets_a_separate_soft_tissue_window(half_scale_phantom):
    ct = half_scale_phantom.fixed.image
    case = replace_scans(half_scale_phantom, moving=ct.with_data(((ct.data + 1000) * 0.8 - 1000).short()))
    page = build_registrar(THORAX, network=False, refine=False).register(case).report()
    level, _ = json.loads(re.search(r'id="volumes">(.*?)</script>', page)[1])["softWindows"]["moving"]
    assert level == pytest.approx(-165, abs=20)


@requires_chromium
def test_the_viewer_fits_a_laptop_screen_and_each_control_redraws_it(browser):
    assert browser.evaluate_on_element(
        "#viewer", "e.offsetHeight <= innerHeight && document.body.scrollWidth <= innerWidth"
    )
    assert all(get_canvas_pixels(browser, plane_index).std() > 20 for plane_index in range(3))
    images = {get_canvas_url(browser)}
    for name, value in [
        *(("mode", mode) for mode in ("fixed", "blend", "checkerboard", "difference")),
        *(("map", name) for name in ("uncertainty", "jacobian", "inconsistency", "grid")),
        ("preset", "lung"),
        ("movingLevel", 0),
        ("fixedWidth", 300),
    ]:
        browser.set_control(name, value)
        image = get_canvas_url(browser)
        assert image not in images, (name, value)
        images.add(image)
    assert browser.evaluate_on_element("[name=preset]", "e.value") == "free"
    browser.press_key("b")
    assert get_canvas_url(browser) != image and browser.evaluate_on_element("[value=before]", "e.checked")
    browser.click("[value=after]")
    assert get_canvas_url(browser) == image
    coronal_image = get_canvas_url(browser, 1)
    browser.click("[name=isodoses]")
    assert get_canvas_url(browser, 1) != coronal_image


@requires_chromium
def test_the_mouse_selects_scrolls_zooms_pans_and_windows(browser):
    (x, y), initial = browser.scroll_to_center("#viewer canvas"), get_view_state(browser)
    mm_per_pixel = initial["span"] / browser.evaluate_on_element(
        "#viewer canvas", "Math.min(e.clientWidth, e.clientHeight)"
    )
    browser.drag((x + 40, y - 20), (x + 40, y - 20))
    selected_lps = get_view_state(browser)["position"]
    assert selected_lps[:2] == pytest.approx(initial["middle"][:2] + np.array([40, -20]) * mm_per_pixel, abs=1)
    browser.scroll_wheel((x, y), -100)
    assert get_view_state(browser)["position"] - selected_lps == pytest.approx([0, 0, 2], abs=0.05)
    browser.scroll_wheel((x, y), -100, modifiers=CTRL)
    zoomed = get_view_state(browser)
    assert zoomed["span"] == pytest.approx(initial["span"] / 1.2)
    browser.drag((x, y), (x + 30, y), modifiers=SHIFT)
    assert get_view_state(browser)["middle"] - zoomed["middle"] == pytest.approx([-25 * mm_per_pixel, 0, 0], abs=0.5)
    browser.drag((x, y), (x - 100, y + 10), button="right")
    fixed_width, moving_width = (
        browser.evaluate_on_element(f"[name={side}Width]", "+e.value") for side in ("fixed", "moving")
    )
    assert fixed_width - moving_width == 300


@requires_chromium
def test_the_readout_has_the_values_at_the_pointer(browser, dicom_result):
    cbct = dicom_result.case_result.case.moving.image
    volumes = {
        "moving scan": Volume(cbct.data.float(), cbct.grid),
        "dose": dicom_result.case_result.fraction_analysis.dose,
        "uncertainty": dicom_result.transform.uncertainty_mm[1],
    }
    (x, y), errors = browser.scroll_to_center("#viewer canvas"), []
    for offset in range(-90, 91, 20):
        browser.move_pointer((x + offset, y))
        point_lps = np.array([get_readouts(browser, "LPS")])
        expected = [float(volume.sample_points(point_lps)) for volume in volumes.values()]
        errors.append(np.abs(np.subtract(get_readouts(browser, volumes), expected)))
    assert (np.median(errors, axis=0) < (30, 1, 0.3)).all()


@requires_chromium
def test_a_structure_is_listed_as_text_and_can_be_located_and_isolated(browser, dicom_dataset, dicom_result):
    assert "<b>Cord</b> é" in browser.get_texts("#viewer aside .link") and not browser.get_texts(
        "#viewer b, #structures b"
    )
    header, *rows = browser.get_texts("#structures tr")
    assert len(rows) == len(dicom_dataset.contours_by_name) and "Dice" not in header
    browser.click("#structures [data-act=go]", 3)
    isocenter_lps = dicom_result.warp_points(dicom_dataset.center_lps, "moving")[0]
    assert get_view_state(browser)["position"] == pytest.approx(isocenter_lps, abs=0.2)
    browser.click("[name=room]")  # The PTV then follows the anatomy, like the isocenter.
    browser.click("#structures [data-act=go]", 0)
    assert np.linalg.norm(get_view_state(browser)["position"] - isocenter_lps) < 3
    image_with_all = get_canvas_url(browser)
    browser.click("[data-act=isolate]")
    assert len(browser.get_texts("[name=shown]:checked")) == 1 and get_canvas_url(browser) != image_with_all
    browser.click("[data-act=isolate]")
    assert get_canvas_url(browser) == image_with_all


@requires_chromium
def test_the_jacobian_map_has_the_tabulated_extremes_at_their_positions(browser, dicom_result):
    statistics = dicom_result.record.field
    for index, expected in enumerate((statistics.min_jacobian, statistics.max_jacobian)):
        browser.click("#field [data-act=go]", index)
        assert get_readouts(browser, ["Jacobian"]) == pytest.approx([expected], abs=0.006) and has_highlight(browser)
        assert f"{expected:.2f} times" in browser.get_texts("#scale")[0]


@requires_chromium
def test_the_controls_match_the_canvas_after_history_navigation(browser):
    browser.set_control("mode", "difference")
    browser.click("[value=before]")
    browser.send_devtools_command("Page.navigate", url="data:text/html,elsewhere")
    browser.wait_for_page("elsewhere")
    browser.evaluate_script("history.back()")
    browser.wait_for_page("report.html")
    restored_image = get_canvas_url(browser)
    browser.set_control("mode", browser.evaluate_on_element("[name=mode]", "e.value"))
    assert get_canvas_url(browser) == restored_image


@requires_chromium
def test_a_dvh_can_be_isolated_and_read_at_the_pointer(browser, dicom_result):
    browser.click("[data-alone]")
    assert len(browser.get_texts(".histograms polyline:not(.faint)")) == 2
    browser.move_pointer(browser.scroll_to_center(".histograms .plot"))
    doses = dicom_result.record.structures[0].doses["fixed"]
    expected_percentages = [100 * statistics.dvh[100] for statistics in (doses.before, doses.after)]
    readout = browser.get_texts(".histograms output")[0]
    assert readout.startswith("PTV")
    assert np.array(re.findall(r"([\d.]+) %", readout), float) == pytest.approx(expected_percentages, abs=0.1)


@requires_chromium
def test_each_region_of_a_failed_result_has_a_button_that_locates_it(shared_browser, failed_report):
    shared_browser.open_file(failed_report.path)
    assert "Do not use" in shared_browser.get_texts("#verdict")[0]
    for kind, region_count in failed_report.region_counts.items():
        selector = f"[data-act=go][value^={kind}]"
        assert len(shared_browser.get_texts(selector)) == region_count
        if region_count:
            shared_browser.click(selector, region_count - 1)
            label = shared_browser.evaluate_script(f"""Volume.load(JSON.parse(volumes.textContent).regions.{kind})
                .then((labels) => labels.sampleNearest(JSON.parse(viewer.dataset.view).position))""")
            assert label == region_count and has_highlight(shared_browser)


@requires_chromium
@requires_pdftotext
def test_each_printed_page_identifies_the_patient_and_the_last_has_the_signature(browser, tmp_path):
    pages, _ = print_pages(browser, tmp_path)
    for number, text in enumerate(pages, start=1):
        assert "patient P1, 2020-01-01 and 2020-01-17" in text and f"Page {number} of {len(pages)}" in text
        assert not re.search("Whole view|Crosshair|Ctrl|Point at", text)
    assert all(word in pages[-1] for word in ("Reviewer", "Date", "Decision"))


@requires_chromium
@requires_pdftotext
def test_each_flagged_region_is_printed_in_three_planes(shared_browser, failed_report, tmp_path):
    shared_browser.open_file(failed_report.path)
    _, pdf = print_pages(shared_browser, tmp_path)
    region_count = sum(failed_report.region_counts.values())
    blank_count = shared_browser.evaluate_script(
        "[...document.querySelectorAll('.paper canvas')].filter((e) => e.toDataURL().length < 9000).length"
    )
    assert region_count > 1 and blank_count == 0 and pdf.count(b"/Subtype /Image") >= 3 * (region_count + 1)


@requires_chromium
def test_the_abdomen_report_lists_each_organ_once_with_linear_and_final_dice(shared_browser, abdomen_result, tmp_path):
    (tmp_path / "page.html").write_text(abdomen_result.report(), encoding="utf-8")
    shared_browser.open_file(tmp_path / "page.html")
    assert 1 <= len(re.findall(rb"/Type /Page\b", shared_browser.print_pdf())) <= 5
    _, *rows = shared_browser.get_texts("#structures tr")
    organ = abdomen_result.record.structures[0]
    assert len(rows) == 4 and f"{organ.linear_overlap.dice:.2f} → {organ.dice:.2f}" in rows[0]
    assert "uncertainty" not in shared_browser.get_texts("[name=map]")[0]
    assert shared_browser.evaluate_on_element("[name=preset]", "e.value") == "soft"
