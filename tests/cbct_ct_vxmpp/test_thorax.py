"""The VoxelMorph networks, and the accuracy of the thorax pipeline with and without each of its stages."""

import numpy as np
import pytest
import torch

import ctreg
from ctreg.devices import Stopwatch
from ctreg.metrics.scores import compute_field_statistics
from ctreg_vxmpp.network import VoxelMorph
from helpers import (
    CPU,
    DATA_DIRECTORY,
    THORAX,
    build_registrar,
    get_mean_landmark_error,
    needs_data,
    replace_scans,
)


def run_forward_pass(registrar, case):
    """Return the steps and the final field, without the inverse, the uncertainty and the quality check."""
    _, steps, field = registrar.pipeline.estimate_forward_field(case, Stopwatch(CPU))
    return steps, field


def compute_mean_error_mm(field, case):
    return np.linalg.norm(field.map_points(case.fixed.points.lps) - case.moving.points.lps, axis=1).mean()


@pytest.mark.parametrize(("nested", "decoder_count"), [(True, 10), (False, 4 + 2)])
def test_network_has_the_convolutions_of_its_paper(nested, decoder_count):
    """Both have five encoder convolutions and a head. VoxelMorph-2 has four decoder nodes and two more convolutions."""
    convolutions = [module for module in VoxelMorph(nested=nested).modules() if isinstance(module, torch.nn.Conv3d)]
    assert len(convolutions) == 5 + decoder_count + 1


@pytest.mark.parametrize("architecture", [{}, {"nested": False}, {"evidence": True}])
def test_untrained_network_predicts_a_near_zero_field_of_the_input_size(architecture):
    displacement = VoxelMorph(**architecture)(torch.rand(1, 2, 22, 34, 18))
    assert displacement.shape == (1, 3, 22, 34, 18)
    assert 0 < displacement.abs().max() < 0.05


def test_phantom_registration_is_accurate_invertible_and_free_of_folds(thorax_result):
    metrics = thorax_result.metrics
    assert get_mean_landmark_error(thorax_result, "linear") > 3
    assert get_mean_landmark_error(thorax_result) < 0.9
    assert metrics["field"]["min_jacobian"] > 0.15
    assert metrics["inverse_consistency_mm"]["p95"] < 0.3
    assert metrics["steps"][-1]["dice"]["each"]["lungs"] > 0.96


@pytest.mark.parametrize(("disabled_stage", "max_error_mm"), [("refine", 2.0), ("network", 1.5)])
@pytest.mark.slow
def test_network_and_refinement_each_work_without_the_other(thorax, disabled_stage, max_error_mm):
    steps, field = run_forward_pass(build_registrar(THORAX, **{disabled_stage: "false"}), thorax)
    assert disabled_stage not in {step.stage for step in steps}
    assert compute_mean_error_mm(field, thorax) < max_error_mm
    assert compute_field_statistics(field).folded_voxels == 0


@pytest.mark.slow
def test_coarse_levels_run_only_after_an_ineffective_network(thorax, thorax_result):
    registrar = build_registrar(THORAX)
    for parameter in registrar.weights.network.parameters():
        parameter.data.zero_()
    steps, field = run_forward_pass(registrar, thorax)
    assert "coarse" in {step.stage for step in steps}
    assert not any(step["step"].startswith("coarse") for step in thorax_result.metrics["steps"])
    assert compute_mean_error_mm(field, thorax) < 1


def test_rigid_registration_without_bones_uses_all_tissue_and_adds_a_note(thorax):
    fixed, moving = (scan.image.with_data(scan.image.data.clamp(max=100)) for scan in (thorax.fixed, thorax.moving))
    steps, field = run_forward_pass(build_registrar(THORAX, network=False), replace_scans(thorax, fixed, moving))
    assert "Too little bone" in next(note for step in steps for note in step.notes)
    assert compute_mean_error_mm(field, thorax) < 1.5


@pytest.mark.slow
def test_registration_is_deterministic(half_scale_phantom):
    _, first = run_forward_pass(build_registrar(THORAX), replace_scans(half_scale_phantom))
    _, second = run_forward_pass(build_registrar(THORAX), replace_scans(half_scale_phantom))
    assert torch.equal(first.deformation, second.deformation)


def test_bfloat16_is_as_accurate_as_float32(half_scale_phantom, monkeypatch):
    """Torch emulates bfloat16 on a CPU that lacks it. Refinement is off, since it would hide a difference."""
    registrar = build_registrar(THORAX, refine=False)
    output_dtypes = set()
    registrar.weights.network.head.register_forward_hook(lambda module, inputs, output: output_dtypes.add(output.dtype))
    errors_mm = {}
    for dtype in (torch.bfloat16, torch.float32):
        monkeypatch.setattr("ctreg.devices.has_bfloat16", lambda device, dtype=dtype: dtype is torch.bfloat16)
        output_dtypes.clear()
        _, field = run_forward_pass(registrar, half_scale_phantom)
        errors_mm[dtype] = compute_mean_error_mm(field, half_scale_phantom)
        assert output_dtypes == {dtype}
        assert errors_mm[dtype] < 0.7 * compute_mean_error_mm(field.get_linear_field(), half_scale_phantom)
    assert errors_mm[torch.bfloat16] != errors_mm[torch.float32]
    assert errors_mm[torch.bfloat16] == pytest.approx(errors_mm[torch.float32], abs=0.02)


def test_scan_of_air_is_rejected(half_scale_phantom):
    moving = half_scale_phantom.moving.image
    air = moving.with_data(torch.full_like(moving.data, -1000))
    with pytest.raises(ctreg.InputError, match="--moving shows no anatomy"):
        build_registrar(THORAX).register(replace_scans(half_scale_phantom, moving=air))


@pytest.mark.slow
@needs_data
def test_real_ct_is_registered_to_its_simulated_cbct():
    case_directory = DATA_DIRECTORY / "cases" / "thorax_b"
    points = {f"{side}_points": case_directory / f"{side}_points.txt" for side in ("fixed", "moving")}
    result = ctreg.register(case_directory / "fixed.nii.gz", case_directory / "moving.nii.gz", **points)
    assert get_mean_landmark_error(result) < 0.7
