"""Read the initial transform of a registration, such as the couch match."""

import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from ctreg.data.series import Series
from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.dicom.objects import disable_dicom_validation
from ctreg.io.dicom.registration import read_rigid_registration
from ctreg.io.tables import TABLE_SUFFIXES, detect_separator, parse_number, read_lines, split_cells
from ctreg.ops.affine import create_affine, is_rigid

RIGIDITY_TOLERANCE = 0.02
"""A matrix that was rounded to two decimals is orthonormal only to within this."""


def _read_text_matrix(path: Path) -> np.ndarray:
    """Read a 3x4 or 4x4 matrix from a text file, skipping titles and brackets."""
    rows = []
    for line_number, line in enumerate(read_lines(path), start=1):
        line = re.sub(r"[][]", " ", line)
        values = [parse_number(cell) for cell in split_cells(line, detect_separator(line)) if cell]
        if len(values) == 4 and values.count(None) == 1:
            raise InputError(f"line {line_number} has a cell that is not a number: {line.strip()[:80]!r}")
        if len(values) > 1 and None not in values:
            rows.append(values)
    if len(rows) not in (3, 4) or {len(row) for row in rows} != {4}:
        raise InputError("does not hold a matrix: three or four rows of four numbers")
    return np.array([*rows, (0, 0, 0, 1)][:4], float)


def to_initial_transform(moving_to_fixed: np.ndarray) -> np.ndarray:
    """Orthonormalize and invert the 4x4 matrix `moving_to_fixed`. Raise an `InputError` unless it is nearly rigid."""
    if not is_rigid(moving_to_fixed, RIGIDITY_TOLERANCE) or not np.allclose(moving_to_fixed[3], (0, 0, 0, 1)):
        raise InputError("is not a rigid transform with its shift in the last column")
    rotation = Rotation.from_matrix(moving_to_fixed[:3, :3]).as_matrix()
    return np.linalg.inv(create_affine(rotation, moving_to_fixed[:3, 3]))


@disable_dicom_validation()
def read_initial_transform(path: Path, fixed: Series | None = None, moving: Series | None = None) -> np.ndarray:
    """Read a rigid transform, and return the 4x4 matrix from fixed to moving points in LPS mm.

    Args:
        path: a text matrix or a DICOM Spatial Registration. Both store the inverse, as planning systems display it.
        fixed: the fixed series, which a DICOM registration requires.
        moving: the moving series, which a DICOM registration requires.
    """
    with wrap_read_errors(path):
        if path.suffix.lower() in TABLE_SUFFIXES:
            matrix = _read_text_matrix(path)
        elif fixed and moving:
            matrix = read_rigid_registration(path, fixed, moving)
        else:
            raise InputError(f"is no matrix ({', '.join(TABLE_SUFFIXES)}); a DICOM registration needs two DICOM scans")
        return to_initial_transform(matrix)
