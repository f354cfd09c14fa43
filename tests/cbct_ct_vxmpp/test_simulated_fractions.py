"""Registration of simulated fractions with anatomical change and CBCT artifacts, scored in the whole patient."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.fractions import simulate_scenario
from ctreg.devices import Stopwatch
from ctreg.io.images import read_image, read_labels
from ctreg.ops.affine import transform_points
from ctreg.registration.pair import split_fov
from ctreg.registration.preprocessing.shading import ShadingCorrection
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg_vxmpp.example import phantom_ct, simulate_case
from ctreg_vxmpp.fraction_simulation import LESIONS, AnatomicalChange
from helpers import CPU, DATA_DIRECTORY, THORAX, build_registrar, create_case_from_volumes, needs_data, replace_scans

VOXEL_ML = 0.008


def compute_offsets_mm(grid, center_lps=(0, 0, 0)):
    """Return the L, P and S offset of each voxel of `grid` from `center_lps`."""
    return ConeBeamGeometry(np.array(center_lps), 0, 0).compute_center_offsets(grid, CPU)


def run_stages(case, **settings):
    """Return the last field of each stage by name, and the final field."""
    _, steps, final_field = build_registrar(THORAX, **settings).pipeline.estimate_forward_field(case, Stopwatch(CPU))
    return {step.stage: step.field for step in steps}, final_field


@pytest.fixture(scope="module")
def ct():
    return phantom_ct()


@pytest.fixture(scope="module")
def ct_slab(ct):
    """The central 80 mm of `ct`."""
    center_slice = ct.grid.shape[2] // 2
    return ct.crop(ct.grid.get_subgrid((0, 0, center_slice - 20), (*ct.grid.shape[:2], center_slice + 20)))


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in ("collapses", "melts")])
def lesion(request, ct, tmp_path_factory):
    """A fraction with atelectasis or with a tumor that has vanished, its result, and the sign of the HU change."""
    fraction = simulate_scenario(ct, request.param, seed=1)
    result = build_registrar(THORAX).register(fraction.case)
    output_directory = tmp_path_factory.mktemp(request.param)
    result.save(output_directory)
    change_sign = 1 if request.param == "collapses" else -1
    return SimpleNamespace(fraction=fraction, result=result, output_directory=output_directory, sign=change_sign)


def test_rigid_registration_aligns_the_bones(lesion):
    assert lesion.fraction.compute_errors_mm(lesion.result.transform.forward.get_linear_field())["bone"].mean() < 0.4


def test_bones_stay_rigid_inside_and_outside_the_field_of_view(lesion):
    fraction, field = lesion.fraction, lesion.result.transform.forward
    errors_mm = fraction.compute_errors_mm(field)
    assert errors_mm["bone"].max() < 2
    assert errors_mm["unseen"].mean() < 0.8
    bone_indices = (
        transform_points(fraction.case.fixed.grid.lps_to_index, fraction.points_by_tissue["bone"][0])
        .round()
        .astype(int)
    )
    assert field.compute_jacobian().data[0, 0][tuple(bone_indices.T)].log().abs().quantile(0.95) < 0.1


def test_anatomical_change_does_not_distort_the_surrounding_lung(lesion):
    errors_mm = lesion.fraction.compute_errors_mm(lesion.result.transform.forward)
    assert errors_mm["lung"].mean() < 0.8
    assert errors_mm["near"].mean() < 1.2


def test_changed_tissue_is_reported_with_its_position_and_volume(lesion):
    (region,) = lesion.result.metrics["changed_tissue"]
    expected = lesion.fraction.lesion_mask
    expected_lps = transform_points(expected.grid.index_to_lps, expected.data[0, 0].nonzero().float().mean(0).numpy())
    assert region["ml"] == pytest.approx(int(expected.data.sum()) * VOXEL_ML, rel=0.25)
    assert lesion.sign * region["change_hu"] > 500
    assert np.linalg.norm(region["centre_lps"] - expected_lps) < 4
    written_labels = read_labels(lesion.output_directory / "changed_tissue.nii.gz").data
    assert (written_labels == 1).sum() * VOXEL_ML == pytest.approx(region["ml"])
    assert "no counterpart" in lesion.result.summary()
    assert 'value="changed 0"' in (lesion.output_directory / "report.html").read_text("utf-8")


def test_deformed_ct_has_the_densities_of_the_fraction(lesion):
    transform, expected = lesion.result.transform, lesion.fraction.true_hu
    deformed_ct = read_image(lesion.output_directory / "deformed_ct.nii.gz")
    deformed_hu = deformed_ct.with_data(deformed_ct.data.float()).resample_to(expected.grid).data
    is_incorrect = (deformed_hu - expected.data).abs() > 200
    planned_lesion = lesion.fraction.lesion_mask.with_data(lesion.fraction.lesion_mask.data.float())
    inverse = transform.coarse_inverse.resample_to(expected.grid)
    is_lesion = inverse.warp_volume(planned_lesion, padding="zeros").data > 0.99
    is_in_fov = transform.fields_of_view.moving.resample_to(expected.grid, padding="zeros").data > 0.99
    assert is_incorrect[is_lesion & is_in_fov].float().mean() < 0.1
    assert is_incorrect[~is_lesion & is_in_fov & (expected.data > -900)].float().mean() < 0.03


@pytest.mark.slow
def test_fiducial_marker_in_the_lung_is_not_constrained_like_bone(ct):
    fraction = simulate_scenario(ct, "breathing", seed=2)
    fixed_lps, moving_lps = fraction.points_by_tissue["lung"]
    central_indices = np.flatnonzero(np.abs(np.abs(fixed_lps[:, 0]) - 60) + np.abs(fixed_lps[:, 1]) < 30)
    index = central_indices[fixed_lps[central_indices, 2].argmin()]

    def add_marker(image, position_lps):
        x, y, z = compute_offsets_mm(image.grid, position_lps)
        return image.with_data(image.data.masked_fill((torch.hypot(x, z) < 4) & (y.abs() < 14), 2000))

    fixed = add_marker(fraction.case.fixed.image, fixed_lps[index])
    moving = add_marker(fraction.case.moving.image, moving_lps[index])
    _, field = run_stages(replace_scans(fraction.case, fixed, moving))
    assert fraction.compute_errors_mm(field.get_linear_field())["lung"][index] > 8
    assert fraction.compute_errors_mm(field)["lung"][index] < 1


@pytest.mark.slow
@needs_data
def test_diaphragm_motion_of_a_deep_breath_is_not_excluded_as_anatomical_change():
    real_ct = read_image(DATA_DIRECTORY / "cases" / "thorax_b" / "fixed.nii.gz")
    case = simulate_case(real_ct, 5, motion_mm=30, diameter_mm=460)
    fields, _ = run_stages(case, fine_levels=[])

    def compute_mean_error_mm(stage):
        return np.linalg.norm(fields[stage].map_points(case.fixed.points.lps) - case.moving.points.lps, axis=1).mean()

    assert compute_mean_error_mm("change") < 1.1 * compute_mean_error_mm("skeleton")


@pytest.mark.slow
def test_refinement_improves_on_the_network_for_coarse_scans(ct):
    fraction = simulate_scenario(ct, "coarse CTs", seed=3)
    fields, final_field = run_stages(fraction.case)
    assert (
        fraction.compute_errors_mm(final_field)["lung"].mean()
        < fraction.compute_errors_mm(fields["network"])["lung"].mean()
    )


def test_shading_correction_removes_a_gradient_and_excludes_a_bright_rim(ct_slab):
    x, y, _ = compute_offsets_mm(ct_slab.grid)
    radius_mm = torch.hypot(x, y)
    shaded_hu = (ct_slab.data + 1000) * (0.85 + x / 600) - 1000 + 900 * (radius_mm > 114) * (x > 60)
    cbct = ct_slab.with_data(shaded_hu.where(radius_mm < 120, -1000))
    pair = build_registrar(THORAX).pipeline.preprocess(create_case_from_volumes(ct_slab, cbct)).pair
    corrected = ShadingCorrection()(pair, pair.create_identity_field())
    image, fov = split_fov(corrected.moving.resample_to(ct_slab.grid, padding="zeros").data)
    is_central_tissue = (radius_mm < 95) & (fov > 0.9) & (ct_slab.data.abs() < 100)
    assert (shaded_hu - ct_slab.data)[is_central_tissue].abs().mean() > 100
    assert (pair.to_hu(image) - ct_slab.data)[is_central_tissue].abs().mean() < 20
    assert fov[(radius_mm > 115) & (x > 100)].mean() < 0.1
    assert fov[(radius_mm < 110) & (x < -100)].mean() > 0.9


def test_dark_arc_at_the_edge_of_the_field_of_view_is_not_changed_tissue(ct_slab):
    x, y, z = compute_offsets_mm(ct_slab.grid, ct_slab.grid.center_lps)
    radius_mm = torch.hypot(x, y)
    is_arc = (radius_mm > 86) & (y < -60) & (z.abs() < 12) & (ct_slab.data > -200)
    cbct = ct_slab.with_data(ct_slab.data.masked_fill(is_arc, -900).where(radius_mm < 96, -1000))
    assert (is_arc & (radius_mm < 96)).sum() * VOXEL_ML > 10
    result = build_registrar(THORAX, network=False).register(create_case_from_volumes(ct_slab, cbct))
    assert result.metrics["changed_tissue"] == []


def test_random_changes_cover_every_lesion_and_the_range_of_motion():
    changes = [AnatomicalChange.from_rng(np.random.default_rng(seed), 45, False) for seed in range(200)]
    assert {change.lesion for change in changes} == {None, *LESIONS}
    deep_breaths = [change for change in changes if change.bone_motion_scale > 1]
    assert {change.bone_motion_scale for change in changes if change not in deep_breaths} == {0, 1}
    assert len(deep_breaths) > 20 and all(abs(change.breath_mm) > 25 for change in deep_breaths)
    assert any(change.breath_mm == change.strain == 0 for change in changes)
    assert max(change.breath_mm for change in changes) > 30
