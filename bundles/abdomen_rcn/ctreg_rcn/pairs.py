"""The training samples: a pair for the cascades and a patch for the segmentation network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.ops.filters import get_device_constant
from ctreg.registration.pair import append_fov
from ctreg.training.samples import PHANTOM_COUNT, Sample, TrainingDataset
from ctreg_rcn.augmentation import PAPER_ORGANS, sample_axial_fov, sample_deformation, sample_segmentation_patch
from ctreg_rcn.context_masks import append_context_masks
from ctreg_rcn.finetuning import read_pretrained_organs
from ctreg_rcn.options import AbdomenTrainingOptions
from ctreg_rcn.organs import create_registration_channels
from ctreg_rcn.patients import Patient, PatientSource, find_patient_sources, preprocess_patient

REAL_IMAGE_PROBABILITY = 0.88
"""The probability that a segmentation patch must come from a CT. Otherwise a label map alone may give it."""
CONTEXT_PROBABILITY = 0.55
"""The probability that a pair has spine and body masks."""
PAPER_ORGANS_PROBABILITY = 0.6
"""The probability that a pair without those masks has only `PAPER_ORGANS`."""


@dataclass(eq=False, kw_only=True)
class TrainingPairs(TrainingDataset):
    """Augmented samples from labeled abdominal CTs, or from phantoms if there is no data set.

    A sample has `fixed` and `moving` for the cascades, on one grid and in the layout of `append_fov`; and `scan`,
    `scan_labels` and `scan_ignored` for the segmentation network.

    Attributes:
        options: The options of the training run.
        finder_patch: The shape of the segmentation network's patches, or None if there is no such network.
    """

    options: AbdomenTrainingOptions = field(repr=False)
    finder_patch: list[int] | None

    def __post_init__(self) -> None:
        if self.options.finder_only and self.finder_patch is None:
            raise InputError("--finder_only needs a segmentation network, but architecture::finder is null")
        self.load_patient = self.cache_in_memory(self._load_patient)
        self.uses_masked_ct = self.settings["match"] == "masked_ct"

    def _load_patient(self, source: PatientSource) -> Patient:
        label_values = [self.options.organs.get(name) for name in self.settings["organs"]]
        preprocess = partial(preprocess_patient, source, label_values, self.settings, self.device)
        if not source.files:
            return Patient.from_volumes(preprocess())
        cache_key = ["abdomen_rcn", label_values, self.settings["spacing_mm"], self.settings["window_hu"]]
        return Patient.from_volumes(self.load_preprocessed(source.files, cache_key, preprocess))

    def list_loaders(self) -> list[Callable[[], object]]:
        """Return a function that loads the atlas, if there is one, and one for each patient of this split."""
        sources = (self.fixed_source, *self.sources)
        return [partial(self.load_patient, source) for source in sources if source is not None]

    @cached_property
    def all_sources(self) -> list[PatientSource]:
        """The patients of both splits."""
        if self.dataset_dir is None:
            return [PatientSource(str(seed), str(seed)) for seed in range(PHANTOM_COUNT + 1)]
        sources = find_patient_sources(self.dataset_dir)
        return [source for source in sources if source.image_path or not self.uses_masked_ct]

    @cached_property
    def fixed_source(self) -> PatientSource | None:
        """The patient that `--atlas` makes the fixed side of every pair."""
        if self.options.atlas is None:
            return None
        for source in self.all_sources:
            if source.name == self.options.atlas or (self.options.atlas == "first" and source.has_image):
                return source
        raise InputError(f"--atlas {self.options.atlas} is not a patient of the data set")

    @cached_property
    def sources(self) -> list[PatientSource]:
        """The patients of this split, those with a CT first.

        Patients with and without a CT are split separately, so that both splits have CTs.
        """
        get_patient_id = attrgetter("patient_id")
        sources = [source for source in self.all_sources if source != self.fixed_source]
        imaged_ids = {source.patient_id for source in sources if source.has_image}
        imaged = self.select_split([source for source in sources if source.patient_id in imaged_ids], get_patient_id)
        labels_only = [source for source in sources if source.patient_id not in imaged_ids]
        if len({source.patient_id for source in labels_only}) > 1:
            return imaged + self.select_split(labels_only, get_patient_id)
        return imaged if self.held_out else imaged + labels_only

    @cached_property
    def is_supervised(self) -> np.ndarray:
        """For each organ, whether it is pretrained or some map labels it.

        The loss must not ignore any other organ, or nothing would keep that class from taking over the background.
        """
        pretrained = read_pretrained_organs(self.options)
        is_supervised = np.array([name in pretrained for name in self.settings["organs"]])
        for source in self.all_sources:
            if is_supervised.all():
                break
            is_supervised |= self.load_patient(source).radii_mm > 0
        return is_supervised

    def __len__(self) -> int:
        return self.pair_count or len(self.sources)

    def __getitem__(self, index: int) -> Sample:
        return self.get_sample(self.epoch * len(self) + index)

    def _sample_channels(
        self,
        patient: Patient,
        grid: Grid,
        linear: np.ndarray,
        is_selected: Tensor,
        use_context: bool,
        rng: np.random.Generator,
    ) -> Tensor:
        """Sample one side of a pair on `grid`, which `linear` maps to the patient. `is_selected` is (1, organs)."""
        if self.augment:
            deformation = sample_deformation(grid, linear, 0.8, rng, self.device)
        else:
            deformation = Field.from_linear(linear, grid, is_selected)
        selected_organs = patient.organs.with_data(patient.organs.data[:, is_selected[0]])
        organs = deformation.warp_volume(selected_organs, padding="zeros")
        fov = sample_axial_fov(grid.shape[2], 0.08 * self.augment, rng, self.device).expand(1, 1, *grid.shape)
        if self.uses_masked_ct:
            image = deformation.warp_volume(patient.image, padding="zeros").data if patient.image else None
            return create_registration_channels(organs, image, fov).data[0]

        channels = fov.new_zeros(1, is_selected.shape[1], *grid.shape)
        channels[:, is_selected[0]] = organs.data
        if self.settings["match"] != "anatomy":
            return append_fov(channels, fov)[0]
        if use_context and patient.context:
            context = deformation.warp_volume(patient.context, padding="zeros").data * fov
        else:
            context = append_fov(channels.new_zeros(1, 2, *grid.shape), fov)
        return append_context_masks(append_fov(channels, torch.ones_like(fov)), context)[0]

    def _select_organs(
        self, fixed: Patient, moving: Patient, use_context: bool, rng: np.random.Generator
    ) -> np.ndarray:
        """Select the organs that both patients have, as inference does, with random dropout."""
        is_common = np.minimum(fixed.radii_mm, moving.radii_mm) > 0
        is_selected = is_common & (rng.uniform(size=len(is_common)) > 0.05 * self.augment)
        if not use_context and rng.uniform() < PAPER_ORGANS_PROBABILITY:
            is_selected &= np.isin(list(self.settings["organs"]), PAPER_ORGANS)
        return is_selected if is_selected.any() else is_common

    def _select_patients(self, index: int, needs_image: bool, rng: np.random.Generator) -> tuple[Patient, Patient]:
        """Return the atlas or a random fixed patient, and the moving patient whose turn is `index`."""
        sources = [source for source in self.sources if source.has_image or not needs_image] or self.sources
        moving_source = sources[index % len(sources)]
        candidates = [
            source
            for source in (self.all_sources if self.held_out else sources)
            if source != moving_source and (source.has_image or not needs_image)
        ] or [moving_source]
        fixed = self.load_patient(self.fixed_source or candidates[rng.integers(len(candidates))])
        moving = self.load_patient(moving_source)
        if not np.minimum(fixed.radii_mm, moving.radii_mm).any():  # Partial label maps may have no organ in common.
            return moving, moving
        return fixed, moving

    def _generate_registration_sample(self, index: int, rng: np.random.Generator) -> Sample:
        use_context = self.settings["match"] == "anatomy" and rng.uniform() < CONTEXT_PROBABILITY
        fixed, moving = self._select_patients(index, use_context, rng)
        use_context = use_context and fixed.context is not None and moving.context is not None
        selection = self._select_organs(fixed, moving, use_context, rng)
        is_selected = get_device_constant(selection[None], fixed.organs.data) > 0
        fixed_extent = fixed.compute_extent(is_selected[0], use_context)
        moving_extent = moving.compute_extent(is_selected[0], use_context)
        fixed_to_moving = fixed_extent.compute_alignment(moving_extent)
        grid = fixed_extent.create_common_grid(moving_extent, fixed_to_moving, self.settings["box"])
        return {
            "fixed": self._sample_channels(fixed, grid, np.eye(4), is_selected, use_context, rng),
            "moving": self._sample_channels(moving, grid, fixed_to_moving, is_selected, use_context, rng),
        }

    def _generate_segmentation_sample(self, shape: list[int], rng: np.random.Generator) -> Sample:
        allow_labels_only = self.augment and rng.uniform() >= REAL_IMAGE_PROBABILITY
        sources = [source for source in self.sources if allow_labels_only or source.has_image]
        patient = self.load_patient(sources[rng.integers(len(sources))])
        grid = Grid.from_center(shape, self.settings["spacing_mm"])
        image, labels = sample_segmentation_patch(patient, list(self.settings["organs"]), grid, self.augment, rng)
        ignored = get_device_constant(self.is_supervised & (patient.radii_mm == 0), image)
        return {"scan": image[0], "scan_labels": labels[0], "scan_ignored": ignored}

    def generate_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Generate the sample at `index` of the whole run, with all random draws from `rng`."""
        sample = {} if self.options.finder_only else self._generate_registration_sample(index, rng)
        if self.finder_patch is not None:
            sample |= self._generate_segmentation_sample(self.finder_patch, rng)
        return sample
