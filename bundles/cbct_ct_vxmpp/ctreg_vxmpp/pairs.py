"""The training pairs: real CT and CBCT pairs, or fractions simulated from CTs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import SIDES, DatasetEntry, find_cases
from ctreg.io.scans import read_voxels
from ctreg.networks.patches import PatchInference
from ctreg.registration.constraints import PairContext
from ctreg.registration.pair import ImagePair, compute_joint_weight
from ctreg.registration.pipeline import run_stages
from ctreg.registration.preprocessing.scans import compute_bone_mask, create_input_channels, preprocess_scan
from ctreg.registration.preprocessing.shading import ShadingCorrection
from ctreg.registration.stages.rigid import RigidStage
from ctreg.registration.stages.skeleton import BoneRigidStage
from ctreg.simulation.motion import sample_affine, sample_elastic_deformation
from ctreg.simulation.phantom import THORAX_CENTER_LPS, create_phantom
from ctreg.training.cache import Volumes
from ctreg.training.samples import PHANTOM_COUNT, Sample, TrainingDataset
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.fraction_simulation import AnatomicalChange, sample_cone_beam_geometry, simulate_fraction
from ctreg_vxmpp.options import ThoraxTrainingOptions


@dataclass(eq=False, kw_only=True)
class TrainingPairs(TrainingDataset):
    """Rigidly aligned pairs on one grid, or with `patching` all patches of each pair in turn.

    A sample has `fixed` and `moving` (the image and its field of view), `truth` (the ground-truth displacement in
    voxels) and `known` (the weight of each voxel of the ground truth, which is 0 for a real pair).

    Attributes:
        options: The options of the training run.
    """

    options: ThoraxTrainingOptions = field(repr=False)

    def __post_init__(self) -> None:
        self.spacing_mm: float = min(self.settings["passes_mm"])
        self.window_hu: Sequence[float] = self.settings["window_hu"]
        self.grid = Grid.from_center(self.settings["volume"], self.spacing_mm)
        patching = self.settings["patching"]
        self.patch_slices = (
            list(PatchInference(**patching).iterate_windows(self.grid.shape)) if patching else [(slice(None),) * 3]
        )
        self.load_patient = self.cache_in_memory(self._load_patient)

    @cached_property
    def patients(self) -> list[int | DatasetEntry]:
        """The cases of this split, or without a data set the seeds of its phantoms."""
        if self.dataset_dir is None:
            return [*self.select_split(range(PHANTOM_COUNT))]
        entries = find_cases(self.dataset_dir, training=True)
        for name, entry in entries.items():
            if "fixed" not in entry.files:
                raise InputError(f"the case {name} in {self.dataset_dir} has no planning CT; name it fixed or ct")
        return [*self.select_split(list(entries.values()), lambda entry: entry.patient)]

    def _preprocess_files(self, files: Mapping[str, Path]) -> Volumes:
        """Return a single CT's anatomy; or a pair after shading correction and bone registration, with its region."""
        scans = [Scan(read_voxels(path)[0].to(self.device), name=str(path)) for path in files.values()]
        channels = [preprocess_scan(scan, self.spacing_mm, self.window_hu) for scan in scans]
        if len(scans) == 1:
            return {"anatomy": Anatomy.from_ct(scans[0].image, self.spacing_mm).volume}
        fixed, moving = channels
        context = PairContext(bone_mask=compute_bone_mask(fixed, self.window_hu))
        pair = ImagePair(fixed, moving, window_hu=self.window_hu, context=context)
        pair, rigid = run_stages((RigidStage(), ShadingCorrection(), BoneRigidStage()), pair)
        aligned = Volume(pair.moving.data, pair.moving.grid.apply_affine(np.linalg.inv(rigid.linear)))
        return {"fixed": pair.fixed, "moving": aligned, "region": Volume(rigid.deformation, rigid.grid)}

    def _load_patient(self, index: int) -> Anatomy | tuple[ImagePair, Field]:
        """Load an anatomy to simulate from, or an aligned real pair with the identity field on its common region."""
        entry = self.patients[index]
        if isinstance(entry, int):
            ct, _ = create_phantom(Grid.from_center((112, 84, 112), 3.0, THORAX_CENTER_LPS), entry)
            return Anatomy.from_ct(ct.to(self.device), self.spacing_mm)
        files = {side: entry.files[side] for side in SIDES if side in entry.files}
        cache_key = ["thorax", self.spacing_mm, self.window_hu]
        volumes = self.load_preprocessed(files, cache_key, partial(self._preprocess_files, files))
        if "anatomy" in volumes:
            return Anatomy(volumes["anatomy"])
        region = volumes["region"]
        return ImagePair(volumes["fixed"], volumes["moving"]), Field(region.data, region.grid, np.eye(4))

    def list_loaders(self) -> list[Callable[[], object]]:
        """Return a function that loads each case of this split."""
        return [partial(self.load_patient, index) for index in range(len(self.patients))]

    def _generate_real_sample(self, pair: ImagePair, rigid: Field, rng: np.random.Generator) -> Sample:
        """Crop a real pair to the sample grid. Augmentation shifts the crop, deforms the moving scan and mirrors."""
        region = rigid.grid
        max_shift_mm = np.maximum(region.extent_mm - self.grid.extent_mm, 0) / 2 * self.augment
        center_lps = region.center_lps + rng.uniform(-max_shift_mm, max_shift_mm)
        grid = Grid.from_center(self.grid.shape, self.spacing_mm, center_lps, region.steps_mm / region.spacing_mm)
        if self.augment:
            deformation = sample_elastic_deformation(rng, grid, 0.02, (180, 90), self.device)
            moving_field = Field(deformation, grid, rigid.linear @ sample_affine(rng, grid.center_lps, 1.5, 2))
        else:
            moving_field = rigid.resample_to(grid)
        zeros = torch.zeros_like(moving_field.deformation)
        fixed = pair.fixed.resample_to(grid, padding="zeros").data
        moving = moving_field.warp_volume(pair.moving, padding="zeros").data
        if self.augment and rng.uniform() < 0.5:
            fixed, moving = fixed.flip(2), moving.flip(2)
        return {"fixed": fixed, "moving": moving, "truth": zeros, "known": zeros[:, :1]}

    def _generate_simulated_sample(self, anatomy: Anatomy, rng: np.random.Generator) -> Sample:
        geometry = sample_cone_beam_geometry(rng)
        change = AnatomicalChange.from_rng(rng, self.options.max_motion_mm, anatomy.is_head_and_neck)
        fraction = simulate_fraction(anatomy, self.grid, geometry, change, rng)
        fixed = create_input_channels(fraction.ct, fraction.ct_fov.float(), self.window_hu)
        moving = create_input_channels(fraction.cbct, fraction.cbct_fov.float(), self.window_hu)
        warped_fov = fraction.ground_truth.warp_volume(moving, padding="zeros").data[:, -1:]
        common_fov = compute_joint_weight(fixed.data[:, -1:], warped_fov)
        # Air and tissue outside the field of view keep a small weight, so that the field stays plausible there.
        weight = common_fov * (0.5 * fraction.body + 0.5 * (fraction.lungs | fraction.bones)) + 0.01
        return {"fixed": fixed.data, "moving": moving.data, "truth": fraction.ground_truth.deformation, "known": weight}

    def generate_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Generate the whole pair at `index` of the run, with all random draws from `rng`."""
        patient = self.load_patient(index % len(self.patients))
        if isinstance(patient, Anatomy):
            return self._generate_simulated_sample(patient, rng)
        return self._generate_real_sample(*patient, rng)

    def __len__(self) -> int:
        return (self.pair_count or len(self.patients)) * len(self.patch_slices)

    def __getitem__(self, index: int) -> Sample:
        patch_count = len(self.patch_slices)
        pair_index, patch_index = divmod(self.epoch * len(self) + index, patch_count)
        x, y, z = self.patch_slices[np.random.default_rng(pair_index).permutation(patch_count)[patch_index]]
        return {name: tensor[0, :, x, y, z] for name, tensor in self.get_sample(pair_index).items()}
