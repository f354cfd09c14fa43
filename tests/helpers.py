"""Random geometry that exposes axis and sign errors, and functions that run the shipped configs."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from ctreg.cli import terminal
from ctreg.configs import build_component
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.case_options import CaseOptions
from ctreg.io.cases import read_case
from ctreg.ops.affine import create_affine, transform_points
from ctreg.simulation.motion import sample_affine
from ctreg.simulation.noise import sample_smooth_noise

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = ROOT.parent / "shared" / "data"
RELEASED = ROOT / "tests" / "released" / "0.2.0"
THORAX = "cbct_ct_vxmpp"
ABDOMEN = "abdomen_rcn"
CPU = torch.device("cpu")
LINEAR_ONLY = {"network": False, "refine": False}
MANIFEST_NAME = ".ctreg.json"
TORCHRUN_TIMEOUT_SECONDS = 300

for_each_seed = pytest.mark.parametrize("seed", range(5))
for_each_bundle = pytest.mark.parametrize("bundle", [THORAX, ABDOMEN])
needs_data = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="../shared/data with the public scans is absent")


def create_random_grid(rng, center_lps=(30, -70, 200)):
    """Create an oblique, anisotropic, non-cubic grid of random handedness around `center_lps`, in LPS mm."""
    axes = Rotation.random(random_state=rng).as_matrix() * rng.choice([-1, 1], 3)
    return Grid.from_center(rng.permutation([23, 28, 34]), rng.uniform(2, 4, 3), center_lps, axes)


def create_random_volume(rng, grid):
    """Create one channel of smooth noise on `grid`."""
    return Volume(sample_smooth_noise(rng, grid, 30, 1, CPU), grid)


def create_random_field(rng, grid, voxels=0.6):
    """Create a field on `grid`: a random affine part, and a smooth deformation with an amplitude of `voxels`."""
    return Field(
        voxels * sample_smooth_noise(rng, grid, 60, 3, CPU), grid, sample_affine(rng, grid.center_lps, 10, 5, 0.1)
    )


def sample_inner_points(rng, grid, count=100):
    """Sample `count` points, (count, 3) in LPS mm, from the central 40 % of each axis of `grid`."""
    return transform_points(grid.index_to_lps, rng.uniform(0.3, 0.7, (count, 3)) * grid.shape)


def read_itk_transform(path):
    """Read the displacement field at `path` as a SimpleITK transform, an independent implementation."""
    sitk = pytest.importorskip("SimpleITK")
    return sitk.DisplacementFieldTransform(sitk.ReadImage(str(path), sitk.sitkVectorFloat64))


def get_config_path(bundle, name):
    """Return the path, as a string, of the config `name` of `bundle`."""
    return str(ROOT / "bundles" / bundle / "configs" / f"{name}.yaml")


def build_bundle_component(bundle, configs, name, **settings):
    """Build the entry `name` of the space-separated `configs` of `bundle`, by default on the CPU."""
    paths = [Path(get_config_path(bundle, config)) for config in configs.split()]
    return build_component(paths, name, {"device": "cpu"} | settings)


def build_registrar(bundle, **settings):
    """Build the registrar of `bundle`. `settings` override options or config entries."""
    return build_bundle_component(bundle, "inference", "registrar", **settings)


def run_job(bundle, configs="inference", **settings):
    """Run the job of the space-separated `configs` of `bundle` in this process, as the command does."""
    terminal.run_job(
        build_bundle_component(bundle, configs, "evaluator" if configs.startswith("inference") else "job", **settings)
    )


def create_case_from_volumes(fixed, moving, fixed_labels=None, moving_labels=None):
    """Create a case from image and label volumes, with the scan names that the command line gives."""
    return Case(Scan(fixed, fixed_labels, name="--fixed"), Scan(moving, moving_labels, name="--moving"))


def replace_scans(case, fixed=None, moving=None, **attributes):
    """Return a copy of `case` with new scans, whose caches are empty.

    Args:
        case: the case to copy.
        fixed: the new fixed image; None keeps it.
        moving: the new moving image; None keeps it.
        **attributes: other attributes of a scan, prefixed with its side, such as `moving_labels`.
    """

    def replace_scan(side, image):
        prefix = f"{side}_"
        changes = {name.removeprefix(prefix): value for name, value in attributes.items() if name.startswith(prefix)}
        if image is not None:
            changes["image"] = image
        return replace(getattr(case, side), **changes)

    return replace(case, fixed=replace_scan("fixed", fixed), moving=replace_scan("moving", moving))


def scale_case(case, factor):
    """Scale the images, labels and points of `case` by `factor` about the origin, without resampling.

    The stages work at fixed spacings in mm, so their cost follows the physical volume, and hardly the voxel count.
    """
    matrix = create_affine(factor * np.eye(3))

    def scale_volume(volume):
        return volume and Volume(volume.data, volume.grid.apply_affine(matrix))

    def scale_scan(scan):
        points = scan.points and replace(scan.points, lps=factor * scan.points.lps)
        return replace(scan, image=scale_volume(scan.image), labels=scale_volume(scan.labels), points=points)

    return replace(case, fixed=scale_scan(case.fixed), moving=scale_scan(case.moving))


def read_case_files(files, **options):
    """Read a case from `files`, a mapping from option names to paths, with further case `options`."""
    return read_case(CaseOptions().with_values(**files, **options))


def list_output_files(directory):
    """List the sorted names in `directory`, without the manifest."""
    return sorted(path.name for path in directory.iterdir() if path.name != MANIFEST_NAME)


def get_mean_landmark_error(result, stage="after"):
    """Return the mean target registration error of `result` in mm, at the key `stage` of its metrics."""
    return result.metrics[stage]["landmark_error_mm"]["mean"]


def run_command(config, *options, run_id="inference", **kwargs):
    """Run `run_id` of `config` with MONAI's runner in a subprocess. `kwargs` go to `subprocess.run`."""
    arguments = [sys.executable, "-m", "monai.bundle", "run", run_id, "--config_file", config, *options]
    return subprocess.run([str(argument) for argument in arguments], capture_output=True, text=True, **kwargs)


def run_with_torchrun(run_id, config, *options):
    """Run `run_id` of `config` in two CPU processes on the loopback interface, and assert that it succeeds."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    runner = ["monai.bundle", "run", run_id, "--config_file", config, "--device=cpu", *options]
    # AVX2 has no bfloat16, so that two processes can be compared closely with one.
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        [*launcher, "--nproc_per_node=2", "-m", "--", *runner],
        capture_output=True,
        text=True,
        env=environment,
        timeout=TORCHRUN_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def have_equal_weights(first_network, second_network):
    """Return whether the state dictionaries of two networks hold identical tensors."""
    tensor_pairs = zip(first_network.state_dict().values(), second_network.state_dict().values(), strict=True)
    return all(torch.equal(first, second) for first, second in tensor_pairs)


def compute_rms(difference):
    """Compute the root mean square of all elements of `difference`."""
    return float(np.sqrt(np.mean(np.square(np.asarray(difference)))))
