"""A pair of labeled abdomen phantoms for the demo, the tests and the benchmarks."""

import numpy as np

from ctreg.data.case import Case, PatientMode
from ctreg.data.scan import Scan
from ctreg.geometry.grid import Grid
from ctreg.simulation.phantom import ABDOMEN_CENTER_LPS, LIVER, create_phantom

PHANTOM_EXTENT_MM = (340, 250, 310)


def _create_phantom_scan(grid: Grid, seed: int, name: str) -> Scan:
    image, labels = create_phantom(grid, seed, include_aorta=True)
    organs = labels.with_data(labels.data * (labels.data <= LIVER))
    return Scan(image.with_data(image.data.round().short()), organs, name=name, labels_name=f"{name}_labels")


def phantom_case(seed: int = 100, spacing_mm: float = 2.5) -> Case:
    """Create an inter-patient case of two abdomen phantoms with labels of the spleen, the kidneys and the liver.

    Args:
        seed: The seed of the fixed phantom's anatomy. The moving phantom has `seed + 1`.
        spacing_mm: The isotropic voxel size of both scans.
    """
    grid = Grid.from_center(np.ceil(np.array(PHANTOM_EXTENT_MM) / spacing_mm), spacing_mm, ABDOMEN_CENTER_LPS)
    fixed = _create_phantom_scan(grid, seed, "--fixed")
    moving = _create_phantom_scan(grid, seed + 1, "--moving")
    return Case(fixed, moving, patient_mode=PatientMode.INTER)
