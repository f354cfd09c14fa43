"""The base class of the bundles' training data sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ctreg import distributed
from ctreg.errors import InputError
from ctreg.io.datasets import find_cases
from ctreg.progress import create_progress_bar
from ctreg.storage.digest import compute_digest
from ctreg.training.cache import Volumes, load_cached_volumes
from ctreg.training.options import TrainingOptions
from ctreg.version import __version__

Sample = dict[str, Tensor]

PHANTOM_COUNT = 4
MIN_CACHED_PATIENTS = 12
GPU_BYTES_PER_CACHED_PATIENT = 2**29
"""A preprocessed patient takes a quarter to two thirds of this, which leaves the rest to training."""
REUSE_WINDOW = 32
"""A reused sample is one of this many most recent samples."""

GPU_REUSE = 3
"""A GPU replays about this many steps while the host simulates the samples for one."""

TRAINING_ROLES = ("fixed", "moving", "fixed_labels", "moving_labels")
"""The files of a case that affect the weights."""


@dataclass(eq=False, kw_only=True)
class TrainingDataset(Dataset):
    """Samples that depend only on seed, epoch and index, so that a resumed run equals an uninterrupted one.

    Attributes:
        options: the options of the run.
        settings: the network's preprocessing settings, as model.json stores them.
        device: where samples are generated.
        held_out: whether this is the validation set, whose samples are neither augmented nor reused.
        epoch: the current epoch from 0, which the trainer sets.
    """

    options: TrainingOptions = field(repr=False)
    settings: dict = field(repr=False)
    device: torch.device = field(repr=False)
    held_out: bool = False
    epoch: int = field(default=0, repr=False)

    @property
    def dataset_dir(self) -> Path | None:
        """The user's data set; None to train on phantoms."""
        return self.options.dataset_dir

    @property
    def pair_count(self) -> int | None:
        """The number of pairs per epoch; None for one per patient."""
        return self.options.validation_pairs if self.held_out else self.options.pairs_per_epoch

    @property
    def reuse(self) -> int:
        """The mean number of uses of each pair. By default, an epoch of one pair per patient has no repeats."""
        if self.held_out:
            return 1
        if self.options.reuse is not None:
            return max(self.options.reuse, 1)
        return GPU_REUSE if self.options.uses_cuda_graph and self.pair_count else 1

    @property
    def augment(self) -> bool:
        """Whether samples are deformed at random."""
        return self.options.augment and not self.held_out

    def create_validation_set(self) -> Self:
        """Create the same kind of data set from the held-out patients."""
        return replace(self, held_out=True, epoch=0)

    def compute_content_digest(self) -> str | None:
        """Hash the scans, label maps and patient grouping of the data set, but not its paths. None for phantoms."""
        if self.dataset_dir is None:
            return None
        entries = list(find_cases(self.dataset_dir, training=True).values())
        files = {
            f"{index} {role}": path
            for index, entry in enumerate(entries)
            for role, path in entry.files.items()
            if role in TRAINING_ROLES
        }
        patients = dict.fromkeys(entry.patient for entry in entries)
        patient_indices = {patient: index for index, patient in enumerate(patients)}
        return compute_digest(files, [patient_indices[entry.patient] for entry in entries])

    def select_split[Item](self, cases: Sequence[Item], get_patient: Callable[[Item], object] = str) -> list[Item]:
        """Return this set's side of a deterministic split by patient, with at least one patient on each side.

        Args:
            cases: all cases of the data set.
            get_patient: returns a hashable identifier of a case's patient.
        """
        patients = list(dict.fromkeys(map(get_patient, cases)))
        if len(patients) < 2:
            raise InputError(f"--dataset_dir {self.dataset_dir} has too few patients to hold one out for validation")
        validation_count = min(max(round(len(patients) * self.options.validation_fraction), 1), len(patients) - 1)
        validation_indices = np.random.default_rng(0).permutation(len(patients))[:validation_count]
        validation_patients = {patients[index] for index in validation_indices}
        return [case for case in cases if (get_patient(case) in validation_patients) == self.held_out]

    def cache_in_memory[Patient](self, load: Callable[..., Patient]) -> Callable[..., Patient]:
        """Wrap `load` in an LRU cache whose size suits the device."""
        gpu_bytes = torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0
        return lru_cache(max(MIN_CACHED_PATIENTS, gpu_bytes // GPU_BYTES_PER_CACHED_PATIENT))(load)

    def load_preprocessed(self, files: Mapping[str, Path], settings: object, build: Callable[[], Volumes]) -> Volumes:
        """Return a patient's preprocessed volumes on the device, through the disk cache.

        Args:
            files: the patient's files by role. Their content is part of the cache key, as is ctreg's version.
            settings: the JSON values that `build` depends on, which are the rest of the key.
            build: preprocesses the files.
        """
        cache_directory = self.options.cache_dir or self.options.output_dir / "cache"
        volumes = load_cached_volumes(cache_directory / f"{compute_digest(files, [settings, __version__])}.pt", build)
        return {name: volume.to(self.device) for name, volume in volumes.items()}

    def list_loaders(self) -> list[Callable[[], object]]:
        """Return a function for each case of this set that loads the case."""
        raise NotImplementedError

    def preprocess(self) -> None:
        """Fill the cache, so that an unusable file is rejected now and not hours into the run."""
        if self.dataset_dir is not None:
            for load in create_progress_bar(distributed.get_shard(self.list_loaders()), "patient"):
                load()

    def generate_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Generate the run's distinct sample `index`, with `rng` as the only source of randomness."""
        raise NotImplementedError

    def _generate_seeded_sample(self, index: int) -> Sample:
        return self.generate_sample(index, np.random.default_rng([self.options.seed, self.held_out, index]))

    @cached_property
    def _get_cached_sample(self) -> Callable[[int], Sample]:
        return lru_cache(2 * REUSE_WINDOW if self.reuse > 1 else 1)(self._generate_seeded_sample)

    def get_sample(self, position: int) -> Sample:
        """Return the sample at `position`, counted over all epochs: a new one or, with `reuse`, a recent one."""
        index, repetition = divmod(position, self.reuse)
        if repetition:
            index -= int(np.random.default_rng([self.options.seed, position]).integers(min(index + 1, REUSE_WINDOW)))
        return self._get_cached_sample(index)

    def __len__(self) -> int:
        raise NotImplementedError
