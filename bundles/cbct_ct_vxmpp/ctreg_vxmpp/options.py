"""The options of this bundle's runs."""

from dataclasses import dataclass
from pathlib import Path

from ctreg.api.options import RegistrationOptions
from ctreg.options import declare_option
from ctreg.training.options import TrainingOptions
from ctreg.workflows.evaluation_options import EvaluationOptions


@dataclass(frozen=True, kw_only=True)
class ThoraxEvaluationOptions(EvaluationOptions):
    """The options of the evaluation run, which takes pairs and no atlas."""

    excluded_options = (*EvaluationOptions.excluded_options, "fixed", "fixed_labels")


@dataclass(frozen=True, kw_only=True)
class CommissioningOptions(RegistrationOptions):
    """The options of the commission run."""

    excluded_options = RegistrationOptions.list_options_except(
        "fixed", "fixed_series", "output_dir", "anonymous", "checkpoint", "device", "network", "refine"
    )

    fixed: Path | None = declare_option(
        None, "your own CT: a NIfTI, MHA or NRRD file or a DICOM directory; without it, a phantom"
    )


@dataclass(frozen=True, kw_only=True)
class ThoraxTrainingOptions(TrainingOptions):
    """The options of the training run."""

    diffusion_weight: float = declare_option(1.5, "the weight of the diffusion regulariser: the paper's lambda")
    known_field_weight: float = declare_option(1.0, "the weight per mm of error on simulated pairs; 0: unsupervised")
    max_motion_mm: float = declare_option(45, "the largest simulated motion of the diaphragm")
    nested: bool = declare_option(True, "true is VoxelMorph++, and false VoxelMorph-2")
