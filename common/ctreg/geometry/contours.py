"""Geometry of closed planar contours."""

import numpy as np

SAME_PLANE_MM = 0.2
"""Contours whose slice positions differ by less than this are coplanar."""

MAX_ADJACENT_SLICE_GAP = 1.45
"""Two contour planes that are more slice spacings apart than this are not adjacent."""


def compute_area_mm2(contour: np.ndarray) -> float:
    """Compute the area that a closed planar `contour`, (N, 3) in mm, encloses."""
    offsets = contour - contour[0]
    products = offsets[:-1].T @ offsets[1:]  # Its antisymmetric part is the sum of the cross products.
    return float(np.linalg.norm(products - products.T) / np.sqrt(8))
