"""The viewer renders the registration, and its readout and captions agree with the rendered image."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from browser import print_pages
from ctreg.ops.affine import create_affine, transform_points
from ctreg.report.registration import compute_viewer_content
from ctreg.results.registration import RegistrationRecord
from dicom_files import get_voxel_positions, skip_without_program
from helpers import THORAX, build_registrar, replace_scans

pytestmark = [pytest.mark.slow, skip_without_program("chromium")]
CANVAS = "#viewer canvas"


def get_crosshair(browser):
    return np.array(json.loads(browser.evaluate_on_element("#viewer", "e.dataset.view"))["position"])


def get_readout(browser, name):
    return float(re.search(rf"{name} (-?[\d.]+)", browser.get_texts("#values")[0])[1])


def get_readout_position(browser):
    return np.array([get_readout(browser, axis) for axis in "LPS"])


def get_center_pixel(browser):
    return browser.evaluate_on_element(
        CANVAS, '[...e.getContext("2d").getImageData(e.width / 2, e.height / 2, 1, 1).data.slice(0, 3)]'
    )


@pytest.fixture(scope="module")
def collapsed_lung(half_scale_phantom):
    """The metrics and the viewer's content of a registration in whose CBCT two parts of the lungs are consolidated."""
    cbct, landmarks_lps = half_scale_phantom.moving.image, half_scale_phantom.moving.points.lps
    data = cbct.data.clone()
    for center_lps, radius_mm in zip(np.quantile(landmarks_lps, [0.3, 0.85], axis=0), (20, 14), strict=True):
        distance_mm = torch.from_numpy(np.linalg.norm(get_voxel_positions(cbct.grid) - center_lps, axis=-1))
        data[(distance_mm < radius_mm) & (data < 0)] = 0
    result = build_registrar(THORAX).register(replace_scans(half_scale_phantom, moving=cbct.with_data(data)))
    return result.metrics, compute_viewer_content(result.case_result, result.record)


def test_the_warped_scan_is_unfilled_and_the_deformed_ct_is_a_separate_mode(collapsed_lung, open_page):
    browser = open_page(*collapsed_lung)
    browser.click("[value='changed 0']")
    assert get_readout(browser, "fixed scan") < -600 and get_readout(browser, "moving scan") > -350
    pixels = {}
    for mode in ("fixed", "deformed", "blend", "difference"):
        browser.set_control("mode", mode)
        pixels[mode] = get_center_pixel(browser)
    assert pixels["deformed"][0] > pixels["fixed"][0] + 70
    assert pixels["blend"][1] > pixels["blend"][0] + 50 and pixels["difference"][2] < 150
    browser.set_control("mode", "deformed")
    assert get_readout(browser, "deformed CT") > -250
    assert "changed tissue filled in" in browser.evaluate_on_element("[name=mode]", "e.selectedOptions[0].text")


def test_the_deformed_ct_patch_is_under_a_tenth_of_the_content(collapsed_lung):
    _, content = collapsed_lung
    assert len(json.dumps(content["deformedCtPatch"])) < 0.1 * len(json.dumps(content))


def test_the_ptv_and_the_dose_are_positioned_by_the_couch_match(dicom_dataset, dicom_result, metrics, open_page):
    case_result = dicom_result.case_result
    couch = create_affine(shift=(0, 12, -20)) @ case_result.registration.linear_field.linear
    registration = replace(
        case_result.registration, case=replace(case_result.registration.case, initial_transform=couch)
    )
    case_result = replace(
        case_result, fraction_analysis=replace(case_result.fraction_analysis, registration=registration)
    )
    metrics["day"]["couch_match"] = "given"
    browser = open_page(metrics, compute_viewer_content(case_result, RegistrationRecord.from_json(metrics)))
    planned_gy = float(case_result.fraction_analysis.planned_dose.sample_points(dicom_dataset.center_lps[None]))
    for state in ("before", "after"):
        browser.click(f"[value={state}]")
        browser.click("aside [value='structure 0']")
        assert np.linalg.norm(get_crosshair(browser) - transform_points(couch, dicom_dataset.center_lps)) < 2
        assert get_readout(browser, "dose") == pytest.approx(planned_gy, abs=0.7)
    assert browser.get_texts("#room-legend") == [
        "The PTV is fixed in the room, like the dose: placed by the couch match."
    ]
    propagated_center_lps = dicom_result.warp_points(dicom_dataset.center_lps, "moving")[0]
    fixed_in_room_image = browser.evaluate_on_element(CANVAS, "e.toDataURL()")
    browser.click("[name=room]")
    assert (
        browser.evaluate_on_element(CANVAS, "e.toDataURL()") != fixed_in_room_image
        and "with the anatomy" in browser.get_texts("#room-legend")[0]
    )
    browser.click("aside [value='structure 0']")
    assert np.linalg.norm(get_crosshair(browser) - propagated_center_lps) < 3


def test_only_the_ptv_of_a_treatment_is_fixed_in_the_room(dicom_result, content):
    assert [structure["name"] for structure in content["structures"] if "room" in structure] == ["PTV"]
    assert 'name="room"' not in dicom_result.inverse().report()


def test_the_readout_updates_on_toggling_before_and_after_without_pointer_motion(metrics, content, open_page):
    scans = content["scans"]
    scans = scans | {"before": scans["after"] | {"values": [hu + 500 for hu in scans["after"]["values"]]}}
    browser = open_page(metrics, content | {"scans": scans})
    x, y = browser.scroll_to_center(CANVAS)
    browser.move_pointer((x + 30, y))
    after_hu = get_readout(browser, "fixed scan")
    browser.press_key("b")
    assert get_readout(browser, "fixed scan") == pytest.approx(after_hu + 500, abs=1)
    browser.click("[value=after]")
    after_hu = get_readout(browser, "fixed scan")
    browser.click("[value=before]")
    assert get_readout(browser, "fixed scan") == pytest.approx(after_hu + 500, abs=1)


def test_the_readout_updates_on_keys_zoom_reset_and_pointer_exit(metrics, content, open_page):
    browser = open_page(metrics, content)
    x, y = browser.scroll_to_center(CANVAS, 1)
    initial_crosshair = get_crosshair(browser)
    browser.move_pointer((x + 40, y))
    position = get_readout_position(browser)
    browser.evaluate_on_element("[data-act=zoom]", "e.click()")
    browser.set_control("mode", "blend")
    assert np.linalg.norm(get_readout_position(browser) - position) > 3
    browser.evaluate_on_element(CANVAS, "e.focus()")
    for key in ("ArrowUp", "PageUp"):
        browser.press_key(key)
        assert get_readout_position(browser) == pytest.approx(get_crosshair(browser), abs=0.06)
    assert get_crosshair(browser)[2] > initial_crosshair[2] + 3
    browser.move_pointer((x + 50, y))
    browser.move_pointer((2, 2))
    assert get_readout_position(browser) == pytest.approx(get_crosshair(browser), abs=0.06)
    browser.click("[data-act=reset]")
    assert get_readout_position(browser) == pytest.approx(initial_crosshair, abs=0.06)


def test_the_readout_marks_clipped_values_and_positions_that_were_not_imaged(metrics, content, open_page):
    moving = content["scans"]["moving"] | {"values": [2000] * 256}
    browser = open_page(metrics, content | {"scans": content["scans"] | {"moving": moving}})
    assert "moving scan 2000 HU or more" in browser.get_texts("#values")[0]
    assert "not imaged" not in browser.get_texts("#values")[0]
    x, y = browser.scroll_to_center(CANVAS, 1)
    browser.move_pointer((x, y - browser.evaluate_on_element(CANVAS, "e.clientHeight") // 2 + 3))
    assert "not imaged" in browser.get_texts("#values")[0]


def test_a_shortcut_does_not_change_the_focused_select(metrics, content, open_page):
    browser = open_page(metrics, content)
    browser.evaluate_on_element("[name=mode]", "e.focus()")
    browser.press_key("b")
    assert browser.evaluate_on_element("[name=mode]", "e.value") == "moving" and browser.evaluate_on_element(
        "[value=before]", "e.checked"
    )


def test_isolating_a_structure_moves_the_crosshair_to_it(metrics, content, open_page):
    browser = open_page(metrics, content)
    browser.click("[data-act=isolate]", 2)
    assert get_crosshair(browser) == pytest.approx(content["structures"][2]["after"]["at"])


@skip_without_program("pdftotext")
def test_the_print_names_its_image_mode_window_and_map(collapsed_lung, open_page, tmp_path):
    def get_printed_text():
        return " ".join(" ".join(print_pages(browser, tmp_path)[0]).split())

    browser = open_page(*collapsed_lung)
    for name, value in [("mode", "difference"), ("preset", "lung"), ("movingLevel", -500), ("map", "jacobian")]:
        browser.set_control(name, value)
    browser.press_key("b")
    text = get_printed_text()
    assert "Image: difference of the moving scan and the fixed scan before (linear match)." in text
    assert "moving scan level -500, width 1200 HU; fixed scan level -550, width 1200 HU. Map: Jacobian." in text
    assert "Image: moving scan. Window: moving scan level -500, width 1200 HU." in text
    browser.press_key("b")
    browser.set_control("mode", "deformed")
    assert "Image: deformed CT. Window: fixed scan level -550" in get_printed_text()


def test_regions_are_visible_and_reached_by_keyboard_despite_many_structures(collapsed_lung, content, open_page):
    metrics, lung_content = collapsed_lung
    structures = [content["structures"][1] | {"id": index} for index in range(48)]
    browser = open_page(metrics, lung_content | {"structures": structures})
    button_values = browser.evaluate_script('[...document.querySelectorAll("#regions button")].map((e) => e.value)')
    assert len(button_values) > 1 and browser.evaluate_on_element("#viewer", "e.offsetHeight <= innerHeight")
    browser.scroll_to_center("#viewer")
    for index in range(len(button_values)):
        is_on_top = "(({x, y}) => document.elementFromPoint(x + 4, y + 4) === e)(e.getBoundingClientRect())"
        assert browser.evaluate_on_element("#regions button", is_on_top, index)
    for _ in range(2):
        browser.press_key("Tab")
    assert browser.evaluate_script("document.activeElement.value") == button_values[0]
    for key, index in [("r", 0), ("ArrowRight", 1), ("Shift+R", 0), ("ArrowLeft", -1), ("r", 0)]:
        browser.press_key(key)
        kind, region_index = button_values[index].split()
        assert browser.evaluate_script("document.activeElement.value") == button_values[index]
        assert get_crosshair(browser) == pytest.approx(lung_content["regions"][kind]["anchors"][int(region_index)])


def test_only_48_of_500_structures_are_drawn_including_targets_and_flagged_ones(dicom_result, metrics, open_page):
    ptv, shell = metrics["structures"][:2]
    metrics["structures"] = [*(shell | {"name": f"Shell {index}"} for index in range(499)), ptv]
    metrics["structures"][300]["uncertainty_mm"] = {"mean": 9, "p95": 12, "shown": 9}
    content = compute_viewer_content(dicom_result.case_result, RegistrationRecord.from_json(metrics))
    assert [structure["id"] for structure in content["structures"]] == [*range(46), 300, 499]
    browser = open_page(metrics, content)
    assert "452 of the 500 structures are not drawn" in browser.get_texts("#viewer")[0]
    browser.click("#structures [value='structure 300']")
    assert get_crosshair(browser) == pytest.approx(content["structures"][46]["after"]["at"])
