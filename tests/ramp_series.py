"""Small CT series whose values encode the positions of their voxels."""

import numpy as np
import pydicom
import torch

import dicom_files
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.series import read_series

BOUNDING_GRID = Grid.from_center((45, 40, 36), 1, (30, -7, 60))

# The z positions of slices in mm.
EVEN_POSITIONS_MM = range(-30, 31, 3)
MIXED_POSITIONS_MM = [*range(-36, -12, 6), *range(-12, 12, 3), *range(12, 37, 6)]


def create_ramp(grid):
    """Return a volume on `grid` whose values are a linear function of the LPS position."""
    values = (dicom_files.get_voxel_positions(grid) @ (3, -5, 7)).round()
    return Volume(torch.from_numpy(values).float()[None, None], grid)


RAMP = create_ramp(dicom_files.create_slice_grid(BOUNDING_GRID))


def write_and_read_slices(directory, positions_mm, instance_numbers=None):
    """Write one axial slice at each z of `positions_mm`, with the value 10 z, and return what `read_series` reads."""
    bounding_grid = Grid.from_center((60, 60, 3 * len(positions_mm)), 1)
    grid = dicom_files.create_slice_grid(bounding_grid, spacing_mm=(3, 5, 5))
    dicom_files.write_ct(directory, Volume(torch.zeros(1, 1, *grid.shape), grid))
    for index, (path, z_mm) in enumerate(zip(sorted(directory.iterdir()), positions_mm, strict=True)):
        image = pydicom.dcmread(path)
        image.ImagePositionPatient[2] = z_mm
        image.InstanceNumber = instance_numbers[index] if instance_numbers else None
        image.PixelData = np.full(grid.shape[1:], round(10 * z_mm) - dicom_files.RESCALE_INTERCEPT, "<u2").tobytes()
        image.save_as(path)
    return read_series(directory)
