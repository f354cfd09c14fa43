"""The GPU path: compared with the CPU where CUDA is available, and checked for device mismatches everywhere."""

import json

import numpy as np
import pytest
import torch

import ctreg
from ctreg.devices import ITERATIONS_PER_SYNC
from ctreg.geometry.field import Field
from ctreg.geometry.fold_correction import raise_min_jacobian
from ctreg.geometry.grid import Grid
from ctreg.geometry.inverse import invert_field
from ctreg.geometry.jacobian import ALL_CORNERS, compute_min_determinant
from ctreg.geometry.volume import Volume
from ctreg.losses.similarity import MaskedLocalCorrelationLoss
from ctreg.losses.warp import create_spatial_transformer
from ctreg.registration.pair import ImagePair
from ctreg_rcn.network import RecursiveCascades
from ctreg_rcn.objective import compute_segmentation_loss
from ctreg_vxmpp.network import VoxelMorph
from ctreg_vxmpp.passes import run_passes
from emulated_cuda import emulate_cuda
from helpers import (
    ABDOMEN,
    THORAX,
    build_bundle_component,
    build_registrar,
    compute_rms,
    create_random_field,
    create_random_grid,
    for_each_bundle,
    for_each_seed,
    get_mean_landmark_error,
    read_case_files,
    replace_scans,
    run_job,
    sample_inner_points,
    scale_case,
)

GRID = Grid.from_center((32, 24, 28), 4)
META_VOLUME = Volume(torch.empty(1, 2, *GRID.shape, device="meta"), GRID)
"""A meta tensor has no values: reading one on the host fails, and so does mixing it with a CPU tensor."""


@for_each_bundle
def test_the_refinement_stays_on_its_device_without_synchronizing(bundle):
    pair = ImagePair(META_VOLUME, META_VOLUME)
    refine = build_bundle_component(bundle, "inference", "inferer::stages::refine")
    *_, step = refine(pair, pair.create_identity_field())
    assert step.field.deformation.is_meta


def test_the_networks_stay_on_their_device_without_synchronizing():
    initial_field = Field.from_linear(GRID.index_to_lps @ GRID.lps_to_index, GRID, META_VOLUME.data)
    *_, field = run_passes(
        VoxelMorph(evidence=True).to("meta"), ImagePair(META_VOLUME, META_VOLUME), initial_field, GRID, [8, 4]
    )
    cascades = RecursiveCascades(**build_bundle_component(ABDOMEN, "train", "architecture")).to("meta")
    assert field.deformation.is_meta and cascades(META_VOLUME.data).is_meta


def test_the_losses_of_a_cuda_graph_step_do_not_synchronize():
    image, field = META_VOLUME.data[:, :1], META_VOLUME.data.repeat(1, 2, 1, 1, 1)[:, :3]
    warped = create_spatial_transformer("zeros", uses_cuda_graph=True)(image, field)
    assert MaskedLocalCorrelationLoss()(warped, image, image).is_meta
    assert compute_segmentation_loss(field, image.long(), field[:, 1:, 0, 0, 0]).is_meta


@for_each_seed
def test_fold_correction_and_inversion_converge_with_the_cuda_synchronization_interval(seed, monkeypatch):
    monkeypatch.setitem(ITERATIONS_PER_SYNC, "cpu", ITERATIONS_PER_SYNC["cuda"])
    rng = np.random.default_rng(seed)
    folded, smooth = (create_random_field(rng, create_random_grid(rng)) for _ in range(2))
    folded.deformation[..., 8:14, 8:14, 8:14] += torch.tensor(rng.normal(0, 0.6, (3, 6, 6, 6)))
    assert compute_min_determinant(folded.deformation).min() < 0
    assert raise_min_jacobian(folded, 0.05, ALL_CORNERS)
    assert compute_min_determinant(folded.deformation, ALL_CORNERS).min() * np.linalg.det(folded.linear) > 0.0499
    points = sample_inner_points(rng, smooth.grid)
    assert compute_rms(invert_field(smooth).map_points(smooth.map_points(points)) - points) < 0.06


@pytest.mark.parametrize(
    ("operation", "mismatch_count"),
    [
        (lambda cuda, cpu: 2 * cuda[:2] + cpu[:2], 1),
        (lambda cuda, cpu: cuda.numpy(), 1),
        (lambda cuda, cpu: cpu[cuda > 0], 1),
        (lambda cuda, cpu: cuda[cpu > 0] * cpu[0], 0),
        (lambda cuda, cpu: cpu.to(cuda.device) + cuda.new_ones(3), 0),
        (lambda cuda, cpu: (cuda.cpu() + cpu).numpy(), 0),
    ],
)
def test_the_emulation_records_what_cuda_rejects(operation, mismatch_count):
    with emulate_cuda() as mismatches:
        operation(torch.ones(3, device="cuda"), torch.ones(3))
    assert len(mismatches) == mismatch_count


@pytest.mark.slow
def test_a_dicom_run_has_no_device_mismatch(half_scale_dicom_dataset, tmp_path):
    with emulate_cuda() as mismatches:
        run_job(THORAX, device="cuda", output_dir=tmp_path, keep_rigid="PTV", **half_scale_dicom_dataset.files)
    assert not mismatches
    step_names = {step["step"].split()[0] for step in ctreg.Result.load(tmp_path).metrics["steps"]}
    assert step_names >= {"linear", "bones", "network", "skeleton", "refine", "taper", "hold", "keep_rigid"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("same_patient", "scale", "expected_stages"),
    [
        (False, 0.65, {"linear", "network", "refine"}),
        (True, 0.5, {"linear", "bones", "coarse", "skeleton", "change", "refine", "taper", "hold", "steer"}),
    ],
    ids=["inter-patient", "intra-patient"],
)
def test_an_abdomen_registration_has_no_device_mismatch(coarse_abdomen, same_patient, scale, expected_stages, tmp_path):
    case = scale_case(coarse_abdomen, scale)  # It has new scans, so the fixture caches no emulated tensor.
    with emulate_cuda() as mismatches:
        result = build_registrar(ABDOMEN, device="cuda", same_patient=same_patient).register(case)
        result.save(tmp_path)
        assert result.transform.forward.deformation.is_cuda
    assert not mismatches
    assert {step.stage for step in result.case_result.registration.steps} >= expected_stages


@pytest.mark.cuda
def test_a_thorax_registration_on_cuda_agrees_with_the_cpu(thorax, thorax_result, tmp_path):
    result = build_registrar(THORAX, device="cuda").register(replace_scans(thorax))
    result.save(tmp_path)
    assert result.transform.forward.deformation.is_cuda and result.metrics["field"]["folded_voxels"] == 0
    assert get_mean_landmark_error(result) == pytest.approx(get_mean_landmark_error(thorax_result), abs=0.03)
    difference = result.case_result.onto_moving.points.lps - thorax_result.case_result.onto_moving.points.lps
    assert abs(difference).mean() < 0.05


@pytest.mark.cuda
@pytest.mark.parametrize("use_labels", [True, False])
def test_an_abdomen_registration_on_cuda_agrees_with_the_cpu(abdomen, use_labels, tmp_path):
    cpu, gpu = (
        build_registrar(ABDOMEN, device=device, use_labels=use_labels).register(abdomen) for device in ("cpu", "cuda")
    )
    gpu.save(tmp_path)
    assert gpu.transform.forward.deformation.is_cuda and gpu.metrics["field"]["folded_voxels"] == 0
    assert gpu.metrics["after"]["dice"]["mean"] == pytest.approx(cpu.metrics["after"]["dice"]["mean"], abs=0.01)


@pytest.mark.cuda
def test_structure_and_dose_metrics_on_cuda_agree_with_the_cpu(dicom_dataset):
    cpu, gpu = (
        build_registrar(THORAX, device=device).register(read_case_files(dicom_dataset.files))
        for device in ("cpu", "cuda")
    )
    gpu_ptv, cpu_ptv = (result.metrics["structures"][0] for result in (gpu, cpu))
    assert gpu_ptv["volume_change"] == pytest.approx(cpu_ptv["volume_change"], abs=0.01)
    expected_mean_gy = cpu_ptv["dose"]["fixed"]["after"]["mean"]
    assert gpu_ptv["dose"]["fixed"]["after"]["mean"] == pytest.approx(expected_mean_gy, rel=0.01)
    assert gpu.verdict == cpu.verdict
    assert "Verdict" in gpu.inverse().report()


@pytest.mark.cuda
def test_an_evaluation_runs_on_cuda(thorax_files, tmp_path):
    (tmp_path / "list.csv").write_text(f"ct,cbct\n{thorax_files['fixed']},{thorax_files['moving']}")
    run_job(THORAX, "evaluate", device="cuda", dataset_dir=tmp_path / "list.csv", output_dir=tmp_path)
    assert json.loads((tmp_path / "cases.json").read_text())["cases"][-1]["own_masks_dice"] > 0.96


def flatten_gradients(network):
    return torch.cat([parameter.grad.flatten().cpu() for parameter in network.parameters()])


@pytest.mark.cuda
@for_each_bundle
def test_a_cuda_graph_training_step_has_the_loss_and_gradient_of_the_cpu(bundle, tmp_path):
    cpu, gpu = (
        build_bundle_component(bundle, "train", "train::trainer", device=device, output_dir=tmp_path, reuse=1)
        for device in ("cpu", "cuda")
    )
    capture_batch, replay_batch = ({name: value[None] for name, value in gpu.dataset[i].items()} for i in (0, 1))
    gpu.compute_gradients(capture_batch)
    expected_loss = cpu.compute_gradients({name: value.cpu() for name, value in replay_batch.items()})["loss"].item()
    assert gpu.compute_gradients(replay_batch)["loss"].item() == pytest.approx(expected_loss, rel=0.02)
    assert torch.cosine_similarity(flatten_gradients(cpu.network), flatten_gradients(gpu.network), dim=0) > 0.95
