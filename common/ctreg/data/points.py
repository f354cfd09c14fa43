"""A list of points, such as landmarks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Points:
    """Points in the frame of one scan.

    Attributes:
        lps: the positions in LPS mm, of shape (N, 3).
        names: a name for each point; None if the file had no names.
        uncertainty_mm: the 95 % error bound of each propagated point, of shape (N,); None if it is unknown.
    """

    lps: np.ndarray
    names: Sequence[str] | None = None
    uncertainty_mm: np.ndarray | None = None
