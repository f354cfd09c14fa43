"""The contract between the pipeline, its stages and its intensity corrections."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from ctreg.devices import Stopwatch
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.registration.constraints import DisplacementPrior
from ctreg.registration.pair import ImagePair
from ctreg.registration.pipeline import run_stages
from ctreg.registration.preprocessing.contrast import ContrastCorrection
from ctreg.registration.steps import BoneEstimate, IntensityCorrection, Step, StepKind
from helpers import ABDOMEN, CPU, THORAX, build_registrar, replace_scans

GRID = Grid.from_center((12, 10, 8), (4, 5, 6))


def create_mask():
    return Volume(torch.ones(1, 1, *GRID.shape), GRID)


@pytest.fixture
def pair():
    scan = Volume(torch.ones(1, 2, *GRID.shape), GRID)
    return ImagePair(scan, scan)


@pytest.fixture(scope="module")
def pipeline():
    return build_registrar(THORAX, network=False).pipeline


@pytest.fixture(scope="module")
def case_with_gas(half_scale_phantom):
    """A CT, and the same CT with a gas pocket of 24 mm diameter in the thickest soft tissue."""
    ct = half_scale_phantom.fixed.image
    depth_mm = ndimage.distance_transform_edt(np.pad(ct.data[0, 0].numpy() > -200, 1), ct.grid.spacing_mm)
    is_background = np.ones(depth_mm.shape, bool)
    is_background.flat[depth_mm.argmax()] = False
    is_gas = ndimage.distance_transform_edt(is_background, ct.grid.spacing_mm)[1:-1, 1:-1, 1:-1] < 12
    return replace_scans(half_scale_phantom, moving=ct.with_data(ct.data.masked_fill(torch.from_numpy(is_gas), -1000)))


@pytest.fixture(scope="module")
def stopwatch():
    return Stopwatch(CPU)


@pytest.fixture(scope="module")
def registration(pipeline, case_with_gas, stopwatch):
    return pipeline(case_with_gas, stopwatch)


def shift_twice(pair, field):
    for _ in range(2):
        field = replace(field, linear=create_affine(shift=(3, 0, 0)) @ field.linear)
        yield Step(field, StepKind.LINEAR)


def create_output_stage(**outputs):
    return lambda pair, field: iter([Step(field, StepKind.DEFORMABLE, **outputs)])


@dataclass(frozen=True)
class ShiftDependentGain(IntensityCorrection):
    def __call__(self, pair, field):
        return replace(pair, moving=pair.moving.with_data(pair.moving.data * float(field.linear[0, 3])))


def test_each_stage_starts_from_the_last_field_before_it(pair):
    steps = []
    stages = [shift_twice, lambda pair, field: iter(()), shift_twice]
    final_pair, field = run_stages(stages, pair, on_step=steps.append)
    assert [step.field.linear[0, 3] for step in steps] == [3, 6, 9, 12]
    assert field is steps[-1].field and final_pair is pair


def test_intensity_correction_receives_the_current_field_and_yields_no_step(pair):
    steps = []
    corrected, field = run_stages([shift_twice, ShiftDependentGain()], pair, on_step=steps.append)
    assert (corrected.moving.data == 6).all() and len(steps) == 2 and field is steps[-1].field


def test_applied_intensity_correction_is_recorded_on_the_step_before_it(pipeline, half_scale_phantom):
    stages = {"couch": shift_twice, "gain": ShiftDependentGain()}
    _, steps, _ = replace(pipeline, stages=stages).estimate_forward_field(half_scale_phantom, Stopwatch(CPU))
    assert {step.name: step.correction_keys for step in steps} == {
        "headers": (),
        "couch 0": (),
        "couch 1": ("gain",),
        "final": (),
    }


def test_contrast_correction_returns_scans_of_one_phase_unchanged(pipeline, half_scale_phantom):
    case = replace_scans(half_scale_phantom, moving=half_scale_phantom.fixed.image)
    pair = pipeline.preprocess(case).pair
    assert ContrastCorrection()(pair, pair.create_identity_field()) is pair


def test_named_outputs_accumulate_in_the_context_of_later_stages(pair):
    bones = BoneEstimate(create_mask(), DisplacementPrior(pair.create_identity_field(), create_mask()))
    exclusion_mask, received_contexts = create_mask(), []

    def record_context(pair, field):
        received_contexts.append(pair.context)
        yield Step(field, StepKind.DEFORMABLE)

    stages = [create_output_stage(bones=bones), create_output_stage(exclusion_mask=exclusion_mask), record_context]
    final_pair, _ = run_stages(stages, pair)
    for context in (*received_contexts, final_pair.context):
        assert context.bone_mask is bones.mask and context.bone_prior is bones.prior
        assert context.exclusion_mask is exclusion_mask
    assert pair.context.bone_mask is None and pair.context.exclusion_mask is None


def test_bone_estimate_without_a_prior_discards_the_earlier_prior(pair):
    pair = pair.with_context(bone_prior=DisplacementPrior(pair.create_identity_field(), create_mask()))
    final_pair, _ = run_stages([create_output_stage(bones=BoneEstimate(create_mask(), prior=None))], pair)
    assert final_pair.context.bone_prior is None


def test_intensity_correction_is_timed_but_is_not_a_step(registration, stopwatch):
    assert "scanner" in stopwatch.seconds
    assert [step.name for step in registration.steps[:3]] == ["headers", "linear", "bones"]
    preprocessed = registration.preprocessed
    assert not torch.equal(preprocessed.corrected_pair.moving.data, preprocessed.pair.moving.data)


def test_change_stage_outputs_the_exclusion_mask(registration):
    (step,) = (step for step in registration.steps if step.exclusion_mask is not None)
    assert step.stage == "change" and step.exclusion_mask.data.any()
    assert registration.preprocessed.corrected_pair.context.exclusion_mask is step.exclusion_mask


def test_changed_tissue_is_computed_once(registration):
    assert registration.changed_tissue.volume_ml == pytest.approx(4 / 3 * np.pi * 1.2**3, rel=0.25)
    assert registration.changed_tissue is registration.changed_tissue


def test_renaming_stage_keys_changes_neither_field_nor_uncertainty(pipeline, case_with_gas, registration):
    stages = {f"stage_{index}": stage for index, stage in enumerate(pipeline.stages.values())}
    renamed = replace(pipeline, stages=stages)(case_with_gas).transform
    assert torch.equal(renamed.coarse_forward.deformation, registration.transform.coarse_forward.deformation)
    assert torch.equal(renamed.uncertainty_mm[0].data, registration.transform.uncertainty_mm[0].data)


def test_uncertainty_depends_on_the_final_refinement_flag(pipeline, registration):
    assert {step.stage for step in registration.steps if step.is_final_refinement} == {"refine"}
    unflagged_steps = [replace(step, is_final_refinement=False) for step in registration.steps]
    uncertainty_mm = pipeline.uncertainty(registration.preprocessed.corrected_pair, unflagged_steps)
    assert not torch.equal(uncertainty_mm.data, registration.transform.uncertainty_mm[0].data)


def test_abdomen_config_flags_its_intra_patient_final_refinement():
    stages = build_registrar(ABDOMEN).pipeline.same_patient_stages
    assert [key for key, stage in stages.items() if getattr(stage, "is_final", False)] == ["refine"]
