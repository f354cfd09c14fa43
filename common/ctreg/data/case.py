"""A case: the two scans of one registration, with the user's constraints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np
import torch

from ctreg.data.scan import Scan
from ctreg.data.structures import Structure


class PatientMode(StrEnum):
    """Whether two scans show one patient (`INTRA`) or two (`INTER`)."""

    INTRA = "intra"
    INTER = "inter"


@dataclass(frozen=True)
class Guidance:
    """The correspondences that guide a registration, from `--steer`.

    Attributes:
        points: whether the paired points of both scans are constraints.
        labels: the label values whose surfaces are constraints.
        structures: the (fixed, moving) structures whose contours are constraints.
    """

    points: bool = False
    labels: Sequence[int] = ()
    structures: Sequence[tuple[Structure, Structure]] = ()

    def __bool__(self) -> bool:
        return bool(self.points or self.labels or self.structures)

    @property
    def names(self) -> list[str]:
        """The names of the labels and structures in the rows of metrics.json."""
        return [*(f"label {value}" for value in self.labels), *(fixed.name for fixed, _ in self.structures)]


@dataclass(frozen=True)
class Case:
    """The input of one registration.

    Attributes:
        fixed: the planning CT or the atlas.
        moving: the CBCT or the other patient.
        initial_transform: an approximate rigid 4x4 matrix from fixed to moving points in LPS mm, if one is known.
        rigid_structures: the names of the structures that are propagated by the linear part alone.
        patient_mode: whether the scans show one patient, according to the DICOM headers or the user.
        input_paths: the files that the case was read from, which no output may replace.
        guidance: the points, labels and structures that constrain the registration.
    """

    fixed: Scan
    moving: Scan
    initial_transform: np.ndarray | None = None
    rigid_structures: frozenset[str] = frozenset()
    patient_mode: PatientMode = PatientMode.INTRA
    input_paths: Sequence[Path] = ()
    guidance: Guidance = Guidance()

    @property
    def initial_moving_to_fixed(self) -> list[list[float]] | None:
        """The inverse of `initial_transform`, which is the convention of `--start`."""
        return None if self.initial_transform is None else np.linalg.inv(self.initial_transform).tolist()

    def swap_sides(self) -> Case:
        """Return the case with fixed and moving exchanged, for propagation. It has no initial transform."""
        return replace(self, fixed=self.moving, moving=self.fixed, initial_transform=None)

    def to(self, device: torch.device) -> Case:
        """Return the case with the images and labels of both scans on `device`."""
        return replace(self, fixed=self.fixed.to(device), moving=self.moving.to(device))

    def apply_selected_mode(self, selected_mode: PatientMode | None) -> Case:
        """Return the case as intra-patient if it was registered as such.

        Two DICOM series keep the mode of their headers, so that no object is filed under another patient's ID.

        Args:
            selected_mode: the mode that the bundle's preprocessor selected; None if it has no choice.
        """
        if selected_mode is PatientMode.INTRA and not (self.fixed.series and self.moving.series):
            return replace(self, patient_mode=PatientMode.INTRA)
        return self

    @property
    def is_intra_patient(self) -> bool:
        """Whether both scans show the same patient."""
        return self.patient_mode is PatientMode.INTRA
