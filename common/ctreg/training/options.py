"""The options of the training run that both bundles have."""

from dataclasses import dataclass
from pathlib import Path

from ctreg.devices import select_device
from ctreg.distributed import get_world_size
from ctreg.options import Options, declare_option


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """The data, the schedule and the device of a training run."""

    dataset_dir: Path | None = declare_option(None, "the patients: a directory or a list; without it, phantoms")
    output_dir: Path = declare_option("output", "the directory of model.pt, model.json, logs/ and the training state")
    cache_dir: Path | None = declare_option(None, "the cache of preprocessed patients; None: cache/ in output_dir")
    max_epochs: int = declare_option(40, "the number of epochs; a larger one continues a finished run")
    pairs_per_epoch: int | None = declare_option(400, "the number of training pairs; None: one for each patient")
    validation_pairs: int | None = declare_option(24, "the number of validation pairs; None: one for each patient")
    validation_fraction: float = declare_option(0.2, "the ratio of the patients that is held out for validation")
    batch_size: int = declare_option(2, "the number of pairs in one step, in each process")
    reuse: int | None = declare_option(None, "how often each pair is used; None: once, or 3 times with a CUDA graph")
    learning_rate: float = declare_option(1e-3, "Adam's learning rate")
    anneal: bool = declare_option(True, "warm the learning rate up, then decay it linearly to zero")
    augment: bool = declare_option(True, "apply random deformations to the patients")
    initial_weights: Path | None = declare_option(None, "a model.pt to fine-tune")
    resume: bool = declare_option(True, "continue the run in output_dir; false replaces it")
    replay: bool = declare_option(True, "on one GPU, run each step as a CUDA graph, with ctreg's warp and not MONAI's")
    seed: int = declare_option(0, "the random seed of the initial weights and the pairs")
    device: str = declare_option("auto", "cpu, cuda or cuda:N")

    @property
    def uses_cuda_graph(self) -> bool:
        """Whether steps run as a CUDA graph. MONAI's warp and local correlation synchronize, so cannot be captured."""
        return self.replay and select_device(self.device).type == "cuda" and get_world_size() == 1
