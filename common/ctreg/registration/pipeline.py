"""Registration of one case: preprocessing, stages, fold correction, inversion and uncertainty estimation."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from itertools import takewhile
from typing import Any, Protocol

import numpy as np
import torch
from monai.inferers import Inferer

from ctreg.data.case import Case, PatientMode
from ctreg.devices import Stopwatch
from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.fold_correction import MINIMAL_FOLD_CORRECTION, CorrectedField, FoldCorrection
from ctreg.geometry.grid import Grid
from ctreg.geometry.inverse import invert_field
from ctreg.geometry.transform import Transform
from ctreg.geometry.volume import Volume
from ctreg.registration.changed_tissue import ChangedTissue
from ctreg.registration.pair import ImagePair
from ctreg.registration.preprocessing.case import PreprocessedCase
from ctreg.registration.steps import IntensityCorrection, Stage, Step, StepKind
from ctreg.threads import compute_once, locked_cached_property


def select_linear_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the `steps` before the first deformable one. The last of them is the linear registration."""
    return list(takewhile(lambda step: step.kind is StepKind.LINEAR, steps))


def run_stages(
    stages: Iterable[Stage | IntensityCorrection],
    pair: ImagePair,
    field: Field | None = None,
    *,
    on_step: Callable[[Step], None] | None = None,
) -> tuple[ImagePair, Field]:
    """Run stages and intensity corrections in order.

    Args:
        stages: each receives the pair and the field that result from those before it.
        pair: the scans to register.
        field: the initial map from fixed to moving points; by default the identity.
        on_step: called with every step that a stage yields.

    Returns:
        The pair, with corrected intensities and the steps' outputs in its context, and the last field.
    """
    if field is None:
        field = pair.create_identity_field()
    for stage in stages:
        if isinstance(stage, IntensityCorrection):
            pair = stage(pair, field)
            continue
        for step in stage(pair, field):
            pair, field = _merge_outputs(pair, step), step.field
            if on_step is not None:
                on_step(step)
    return pair, field


def _merge_outputs(pair: ImagePair, step: Step) -> ImagePair:
    """Return `pair` with the named outputs of `step` in its context."""
    if step.bones is not None:
        pair = pair.with_context(bone_mask=step.bones.mask, bone_prior=step.bones.prior)
    if step.exclusion_mask is not None:
        pair = pair.with_context(exclusion_mask=step.exclusion_mask)
    if step.sliding_lungs is not None:
        pair = pair.with_context(sliding_lungs=step.sliding_lungs)
    return pair


def _validate_and_name_steps(stage_key: str, steps: Sequence[Step]) -> list[Step]:
    """Name the steps of one stage. Reject a field that is not finite, which no later stage could repair."""
    if not all(np.isfinite(step.field.linear).all() and step.field.deformation.sum().isfinite() for step in steps):
        raise InputError(f"the {stage_key} stage gave a field that is not finite; check its weights and settings")
    return [
        replace(step, stage=stage_key, name=f"{stage_key} {index}" if len(steps) > 1 else stage_key)
        for index, step in enumerate(steps)
    ]


@dataclass(frozen=True)
class Registration:
    """The result of the pipeline for one case.

    Attributes:
        case: the input, in the patient mode that preprocessing selected.
        preprocessed: the preprocessed case, with its `corrected_pair`.
        steps: the first is the identity transform, and the last has the field of `transform`.
        transform: the forward and inverse fields, with their uncertainty.
    """

    case: Case
    preprocessed: PreprocessedCase
    steps: Sequence[Step]
    transform: Transform
    _cache: dict[Hashable, Any] = dataclass_field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def identity_field(self) -> Field:
        """The alignment that the scans' headers imply."""
        return self.steps[0].field

    @property
    def linear_field(self) -> Field:
        """The linear registration, from which the deformable stages started."""
        return select_linear_steps(self.steps)[-1].field

    @property
    def is_deformable(self) -> bool:
        """Whether any deformable stage yielded a step."""
        return self.steps[-1].kind is StepKind.DEFORMABLE

    @locked_cached_property
    def changed_tissue(self) -> ChangedTissue | None:
        """The anatomical change that remains under the final field.

        None if nothing changed, or if change cannot be detected: in organ masks, or without a deformable stage.
        """
        pair = self.preprocessed.corrected_pair
        if pair is None or pair.window_hu is None or not self.is_deformable:
            return None
        return ChangedTissue.from_pair(pair, self.transform.coarse_forward, self.linear_field.grid)

    def get_cached[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the quantity that is cached with this registration under `key`, calling `compute` on first use."""
        return compute_once(self._cache, key, compute)

    def swap_sides(self) -> Registration:
        """Exchange fixed and moving. Only the first, the last linear and the final step are kept, with all notes."""
        preprocessed = self.preprocessed.swap_sides()
        inverse, linear = self.transform.coarse_inverse, self.linear_field
        linear_inverse = Field.from_linear(
            np.linalg.inv(linear.linear), linear.grid.apply_affine(linear.linear), inverse.deformation
        )
        steps = [
            replace(self.steps[0], field=preprocessed.pair.create_identity_field()),
            Step(linear_inverse, StepKind.LINEAR, name="linear"),
            replace(self.steps[-1], field=inverse, notes=[note for step in self.steps for note in step.notes]),
        ]
        return Registration(self.case.swap_sides(), preprocessed, steps, self.transform.swap_sides())


class UncertaintyModel(Protocol):
    """Estimates the error bound of a registration."""

    @property
    def model(self) -> torch.nn.Module:
        """The fitted model, loaded on first use."""

    def __call__(self, pair: ImagePair, steps: Sequence[Step]) -> Volume:
        """Return the 95 % error bound in mm, in the fixed frame, of the last of the `steps` that registered `pair`."""


@dataclass(frozen=True)
class Pipeline(Inferer):
    """The registration pipeline of both bundles.

    Attributes:
        preprocess: turns a case into the pair to register.
        stages: stages and intensity corrections, in order. Their keys name the steps and timings, and nothing else.
        device: where the registration is computed.
        unfold: the fold correction of the final field; None, which also leaves the inverse uncorrected, only for
            experiments.
        same_patient_stages: replace `stages` when `preprocess` selects the intra-patient mode.
        uncertainty: estimates the error bound of intra-patient registrations.
    """

    preprocess: Callable[[Case], PreprocessedCase]
    stages: Mapping[str, Stage | IntensityCorrection]
    device: torch.device = dataclass_field(repr=False)
    unfold: FoldCorrection | None = None
    same_patient_stages: Mapping[str, Stage | IntensityCorrection] = dataclass_field(default_factory=dict)
    uncertainty: UncertaintyModel | None = None

    def _correct_folds(self, correction: FoldCorrection | None, field: Field, output_grid: Grid) -> CorrectedField:
        if self.unfold is None or correction is None:
            return CorrectedField(field, field.resample_lazily(output_grid))
        return correction(field, output_grid)

    @staticmethod
    def _create_initial_steps(case: Case, pair: ImagePair) -> list[Step]:
        """Create the step of the identity transform, and that of the case's initial transform if it has one."""
        identity = pair.create_identity_field()
        steps = _validate_and_name_steps("headers", [Step(identity, StepKind.LINEAR)])
        if case.initial_transform is not None:
            initial_field = replace(identity, linear=case.initial_transform)
            steps += _validate_and_name_steps("start", [Step(initial_field, StepKind.LINEAR)])
        return steps

    @torch.no_grad()
    def estimate_forward_field(self, case: Case, stopwatch: Stopwatch) -> tuple[PreprocessedCase, list[Step], Field]:
        """Estimate the forward field of `case`, timing every stage with `stopwatch`.

        Returns:
            The preprocessed case with its `corrected_pair`, all steps, and the final field on the fixed scan's grid.

        Raises:
            InputError: if a stage yields a field that is not finite.
        """
        with stopwatch("registration"):
            with stopwatch("prepare"):
                preprocessed = self.preprocess(case.to(self.device))
            pair = preprocessed.pair
            steps = self._create_initial_steps(case, pair)
            stages = self.same_patient_stages if preprocessed.patient_mode is PatientMode.INTRA else self.stages
            for key, stage in stages.items():
                with stopwatch(key):
                    stage_steps: list[Step] = []
                    next_pair, _ = run_stages([stage], pair, steps[-1].field, on_step=stage_steps.append)
                    steps += _validate_and_name_steps(key, stage_steps)
                if isinstance(stage, IntensityCorrection) and next_pair is not pair:
                    steps[-1] = replace(steps[-1], correction_keys=(*steps[-1].correction_keys, key))
                pair = next_pair
            with stopwatch("unfold"):
                corrected = self._correct_folds(self.unfold, steps[-1].field, case.fixed.grid)
            is_linear = all(step.kind is StepKind.LINEAR for step in steps)
            kind = StepKind.LINEAR if is_linear else StepKind.DEFORMABLE
            warnings, failures = corrected.describe_problems("field")
            steps += _validate_and_name_steps("final", [Step(corrected.field, kind, (), warnings, failures)])
        return replace(preprocessed, corrected_pair=pair), steps, corrected.output_field

    @torch.no_grad()
    def __call__(self, inputs: Case, stopwatch: Stopwatch | None = None, *args: Any, **kwargs: Any) -> Registration:  # type: ignore[override]
        """Register the case `inputs`, invert the field and estimate its uncertainty, timing each with `stopwatch`."""
        stopwatch = stopwatch or Stopwatch(self.device)
        preprocessed, steps, forward_field = self.estimate_forward_field(inputs, stopwatch)
        final, moving_grid = steps[-1], inputs.moving.grid
        with stopwatch("inverse"):
            inverse = self._correct_folds(MINIMAL_FOLD_CORRECTION, invert_field(final.field, moving_grid), moving_grid)
        warnings, failures = inverse.describe_problems("inverse field")
        steps[-1] = replace(final, warnings=[*final.warnings, *warnings], failures=[*final.failures, *failures])
        transform = Transform(
            forward_field, inverse.output_field, final.field, inverse.field, preprocessed.fields_of_view
        )
        # Between two patients no point has a true position, so there is no error to bound.
        if self.uncertainty and preprocessed.corrected_pair and preprocessed.patient_mode is not PatientMode.INTER:
            with stopwatch("uncertainty"):
                transform = transform.with_uncertainty(self.uncertainty(preprocessed.corrected_pair, steps))
        return Registration(inputs.apply_selected_mode(preprocessed.patient_mode), preprocessed, steps, transform)
