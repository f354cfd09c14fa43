"""Series with several slice spacings, and series with missing slices."""

import numpy as np
import pytest

from ctreg import InputError
from dicom_files import get_voxel_positions
from ramp_series import EVEN_POSITIONS_MM, MIXED_POSITIONS_MM, write_and_read_slices


@pytest.mark.parametrize(
    "positions_mm",
    [
        pytest.param(MIXED_POSITIONS_MM, id="3 and 6 mm"),
        pytest.param([*range(-30, -5, 5), *range(-6, 10, 3), *range(13, 35, 5)], id="3 and 5 mm"),
        pytest.param([-9, -6, -3, 0, 4.5, 10.5, 16.5, 22.5], id="intermediate gap between sections"),
    ],
)
def test_sections_of_different_spacing_are_resampled_to_the_finest(tmp_path, positions_mm):
    scan, _ = write_and_read_slices(tmp_path, positions_mm, range(len(positions_mm)))
    z_mm = get_voxel_positions(scan.grid)[:, 0, 0, 2]
    assert scan.grid.spacing_mm[0] == pytest.approx(3)
    assert np.allclose(z_mm[[0, -1]], [positions_mm[0], positions_mm[-1]], atol=1.5)
    assert np.allclose(scan.data[0, 0, :, 0, 0], 10 * z_mm.clip(positions_mm[0], positions_mm[-1]), atol=0.1)


@pytest.mark.parametrize(
    ("positions_mm", "missing_indices", "has_instance_numbers"),
    [
        (EVEN_POSITIONS_MM, [1], False),
        (EVEN_POSITIONS_MM, [7], False),
        (EVEN_POSITIONS_MM, [7, 8], False),
        (EVEN_POSITIONS_MM, [7, 9], False),
        (MIXED_POSITIONS_MM, [2], False),
        (MIXED_POSITIONS_MM, [8], False),
        (MIXED_POSITIONS_MM, [5], True),
        (EVEN_POSITIONS_MM, [3, 5, 7, 9], True),
    ],
)
def test_missing_slice_is_rejected(tmp_path, positions_mm, missing_indices, has_instance_numbers):
    indices = [index for index in range(len(positions_mm)) if index not in missing_indices]
    with pytest.raises(InputError, match="has a missing slice"):
        write_and_read_slices(
            tmp_path, [positions_mm[index] for index in indices], indices if has_instance_numbers else None
        )
