"""Reading a couch match from a Spatial Registration or from a text file."""

import numpy as np
import pytest
from pydicom import uid

from ctreg import InputError
from ctreg.io.dicom.series import read_series
from ctreg.io.initial_transform import read_initial_transform
from ctreg.ops.affine import create_affine
from dicom_files import create_registration_item, save_dataset, write_ct
from ramp_series import RAMP

IDENTITY = np.eye(4)
MOVING_TO_FIXED = create_affine([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]], (10.5, -20, 30))
SHARED_FRAME_UID = "1.2.4"


@pytest.mark.parametrize(
    "text",
    [
        "0.8 -0.6 0 10.5\n0.6 0.8 0 -20\n0 0 1 30\n0 0 0 1",
        "\ufeffCouch match, day 3\r\n\r\n0,8;-0,6;0;10,5\r\n0,6;0,8;0;-20\r\n0;0;1;30\r\n",
        str(MOVING_TO_FIXED),
    ],
)
def test_text_matrix_maps_moving_points_to_fixed_points(tmp_path, text):
    (tmp_path / "m.txt").write_text(text, encoding="utf-8")
    assert np.allclose(read_initial_transform(tmp_path / "m.txt") @ MOVING_TO_FIXED, IDENTITY)


@pytest.mark.parametrize("matrix", [MOVING_TO_FIXED.T, MOVING_TO_FIXED * (2, 1, 1, 1), MOVING_TO_FIXED[:2]])
def test_text_matrix_that_is_not_rigid_is_rejected(tmp_path, matrix):
    np.savetxt(tmp_path / "m.txt", matrix)
    with pytest.raises(InputError, match="m.txt (is not a rigid|does not hold a matrix)"):
        read_initial_transform(tmp_path / "m.txt")


def test_items_are_identified_by_frame_of_reference(tmp_path):
    fixed, moving, other = (read_series(write_ct(tmp_path / name, RAMP))[1] for name in ("fixed", "moving", "other"))
    items = [
        create_registration_item(moving.frame_of_reference_uid, MOVING_TO_FIXED),
        create_registration_item(fixed.frame_of_reference_uid, IDENTITY),
    ]
    path = save_dataset(tmp_path / "reg.dcm", uid.SpatialRegistrationStorage, RegistrationSequence=items)
    assert np.allclose(read_initial_transform(path, fixed, moving) @ MOVING_TO_FIXED, IDENTITY)
    assert np.allclose(read_initial_transform(path, moving, fixed), MOVING_TO_FIXED)
    with pytest.raises(InputError, match="no transformation matrix for the moving scan"):
        read_initial_transform(path, fixed, other)


@pytest.fixture(scope="module")
def shared_frame_series(tmp_path_factory):
    """Three series in one frame of reference, by name."""
    return {
        name: read_series(write_ct(tmp_path_factory.mktemp(name), RAMP, FrameOfReferenceUID=SHARED_FRAME_UID))[1]
        for name in ("fixed", "moving", "other")
    }


def read_shared_frame_transform(path, series_by_name, matrices):
    """Write and read a registration with an item for each (series name, matrix). The name None references no image."""
    items = [
        create_registration_item(
            SHARED_FRAME_UID, matrix, ReferencedImageSequence=series_by_name[name].create_references() if name else []
        )
        for name, matrix in matrices
    ]
    save_dataset(path, uid.SpatialRegistrationStorage, RegistrationSequence=items, FrameOfReferenceUID=SHARED_FRAME_UID)
    return read_initial_transform(path, series_by_name["fixed"], series_by_name["moving"])


@pytest.mark.parametrize(
    "matrices",
    [
        [("moving", MOVING_TO_FIXED)],
        [("fixed", IDENTITY), ("moving", MOVING_TO_FIXED)],
        [(None, IDENTITY), ("moving", MOVING_TO_FIXED)],
        [("fixed", IDENTITY), (None, MOVING_TO_FIXED)],
        [("fixed", np.linalg.inv(MOVING_TO_FIXED))],
    ],
)
def test_items_in_a_shared_frame_are_identified_by_their_images(shared_frame_series, tmp_path, matrices):
    fixed_to_moving = read_shared_frame_transform(tmp_path / "reg.dcm", shared_frame_series, matrices)
    assert np.allclose(fixed_to_moving @ MOVING_TO_FIXED, IDENTITY, atol=1e-6)


@pytest.mark.parametrize(
    "matrices",
    [
        [(None, MOVING_TO_FIXED)],
        [(None, IDENTITY), (None, MOVING_TO_FIXED)],
        [("fixed", IDENTITY), ("other", MOVING_TO_FIXED)],
    ],
)
def test_shared_frame_without_an_item_for_the_moving_scan_is_rejected(shared_frame_series, tmp_path, matrices):
    with pytest.raises(InputError, match="no transformation matrix for the moving scan"):
        read_shared_frame_transform(tmp_path / "reg.dcm", shared_frame_series, matrices)
