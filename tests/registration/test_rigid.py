"""The rigid stage's global search."""

import numpy as np
import pytest

from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.images import read_image
from ctreg.ops.affine import transform_points
from ctreg.registration.pair import ImagePair
from ctreg.registration.pipeline import run_stages
from ctreg.registration.preprocessing.scans import preprocess_scan
from ctreg.registration.stages.rigid import RigidStage
from ctreg.simulation.conebeam import ConeBeamGeometry, simulate_cone_beam
from ctreg.simulation.motion import sample_affine
from ctreg.simulation.phantom import THORAX_CENTER_LPS, create_phantom
from helpers import DATA_DIRECTORY, for_each_seed, needs_data, sample_inner_points


def preprocess_image(image):
    return preprocess_scan(Scan(image), spacing_mm=2, window_hu=(-1000, 2000))


@pytest.fixture(scope="module")
def ct():
    return create_phantom(Grid.from_center((112, 84, 112), 3, THORAX_CENTER_LPS))[0]


@pytest.fixture(scope="module")
def preprocessed_ct(ct):
    return preprocess_image(ct)


@for_each_seed
def test_short_rotated_off_center_cbct_with_distant_origin_is_registered(ct, preprocessed_ct, seed):
    rng = np.random.default_rng(seed)
    isocenter_lps = THORAX_CENTER_LPS + rng.uniform(-1, 1, 3) * (60, 20, 70)
    setup_error = sample_affine(rng, isocenter_lps, 6, 10)
    header_offset = sample_affine(rng, isocenter_lps, 0, 600)
    displaced_ct = Field.from_linear(setup_error, ct.grid, ct.data).warp_volume(ct)
    cbct, fov = simulate_cone_beam(displaced_ct, ConeBeamGeometry(isocenter_lps, 240, 90), rng)
    cbct = cbct.crop(cbct.with_data(fov).compute_bounding_box())
    cbct = Volume(cbct.data, cbct.grid.apply_affine(header_offset))

    _, field = run_stages([RigidStage()], ImagePair(preprocessed_ct, preprocess_image(cbct)))

    moving_lps = sample_inner_points(rng, cbct.grid)
    fixed_lps = transform_points(setup_error @ np.linalg.inv(header_offset), moving_lps)
    assert np.linalg.norm(field.map_points(fixed_lps) - moving_lps, axis=1).max() < 2


@pytest.mark.slow
@needs_data
def test_real_cbct_that_extends_beyond_the_ct_is_not_shifted_toward_a_larger_overlap():
    directory = DATA_DIRECTORY / "cases" / "pancreas_cb02"
    ct, cbct = read_image(directory / "fixed.nii.gz"), read_image(directory / "moving.nii.gz")
    moving, center_lps = preprocess_image(cbct), cbct.grid.center_lps[None]
    for cropped_voxel_count in (1, 2, 3):  # Each shifts the CT relative to the search grid.
        fixed = preprocess_image(ct.crop(ct.grid.get_subgrid([cropped_voxel_count] * 3, ct.grid.shape)))
        _, field = run_stages([RigidStage()], ImagePair(fixed, moving))
        # The headers contain the couch match.
        assert np.linalg.norm(field.map_points(center_lps) - center_lps) < 20, cropped_voxel_count
