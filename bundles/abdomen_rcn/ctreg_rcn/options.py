"""The options of this bundle's runs."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ctreg.api.options import RegistrationOptions
from ctreg.options import declare_option
from ctreg.training.options import TrainingOptions
from ctreg.workflows.calibration import CalibrationOptions
from ctreg.workflows.evaluation_options import EvaluationOptions

SINGLE_PAIR_OPTIONS = (
    *("fixed", "fixed_labels", "fixed_points", "moving_points", "points_in_voxels", "fixed_mask", "fixed_series"),
    *("fixed_structures", "moving_structures", "fixed_dose", "moving_dose", "allow_other_patient", "learn2reg"),
    *("demons", "unfold", "same_structures", "anonymous"),
)
"""The options that the runs on many atlases or scans lack."""


@dataclass(frozen=True, kw_only=True)
class AbdomenOptions(RegistrationOptions):
    """The options of the inference run."""

    excluded_options: ClassVar[Collection[str]] = (
        *("start", "region", "region_on", "exclude", "exclude_on"),
        *("rigid_structures", "steer", "keep_rigid"),
    )
    pipeline_options = (*RegistrationOptions.pipeline_options, "use_labels", "same_patient")

    use_labels: bool = declare_option(True, "two label maps guide the registration; false only scores them")
    same_patient: bool | None = declare_option(None, "whether both scans show one patient; None: the images decide")


@dataclass(frozen=True, kw_only=True)
class AbdomenEvaluationOptions(EvaluationOptions, AbdomenOptions):
    """The options of the evaluation run."""

    excluded_options = (*EvaluationOptions.excluded_options, *AbdomenOptions.excluded_options)


@dataclass(frozen=True, kw_only=True)
class SegmentationOptions(AbdomenOptions):
    """The options of the multi-atlas segmentation run."""

    excluded_options = (*AbdomenOptions.excluded_options, *SINGLE_PAIR_OPTIONS, "dataset_dir", "use_labels")

    moving: Path | None = declare_option(None, "the scan to segment: a NIfTI, MHA or NRRD file or a DICOM directory")
    moving_labels: Path | None = declare_option(None, "its ground-truth label map, which is only scored")
    atlases: Path | None = declare_option(None, "scans with label maps: a directory, a CSV list or a Decathlon list")


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(AbdomenOptions):
    """The options of the template run."""

    excluded_options = (
        *AbdomenOptions.excluded_options,
        *SINGLE_PAIR_OPTIONS,
        *("moving", "moving_labels", "moving_series", "same_patient"),
    )

    dataset_dir: Path | None = declare_option(None, "the scans, with or without label maps: a directory or a list")
    same_patient: bool | None = declare_option(False, "registration to a template is always inter-patient")
    rounds: int = declare_option(2, "the number of times that each scan is registered to the current template")
    spacing_mm: float = declare_option(2.0, "the template's voxel size")


@dataclass(frozen=True, kw_only=True)
class AbdomenTrainingOptions(TrainingOptions):
    """The options of the training run."""

    cascades: int = declare_option(5, "the number of cascades, from 0")
    atlas: str | None = declare_option(None, "the patient who is always fixed, or first; None: any two make a pair")
    organs: dict[str, int] = declare_option(
        {"spleen": 1, "right kidney": 2, "left kidney": 3, "liver": 5}
        | {"gallbladder": 4, "stomach": 6, "aorta": 7, "pancreas": 8},
        "each organ's value in the label maps",
    )
    finder_only: bool = declare_option(False, "true trains only the segmentation network, several times faster")
    variation_weight: float = declare_option(0.03, "the weight of the total variation loss: the paper's lambda 3")
    jacobian_weight: float = declare_option(10, "the weight of the negative Jacobian loss: the paper's lambda 4")


@dataclass(frozen=True, kw_only=True)
class AbdomenCalibrationOptions(CalibrationOptions, AbdomenOptions):
    """The options of the calibration run, which registers two scans of one patient."""

    excluded_options = (*CalibrationOptions.excluded_options, "use_labels", "same_patient")

    same_patient: bool | None = declare_option(True, "only an intra-patient registration has an uncertainty")
