"""The DICOM headers and the patient identity of a CT series."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydicom import Dataset

from ctreg.data.attributes import create_reference, get_text
from ctreg.geometry.grid import Grid
from ctreg.ops.affine import transform_points


@dataclass(frozen=True)
class PatientIdentity:
    """The case-folded attributes that identify a patient. A missing attribute is empty.

    Attributes:
        id: the PatientID.
        name: the PatientName.
        birth_date: the PatientBirthDate.
    """

    id: str
    name: str
    birth_date: str


@dataclass(frozen=True)
class Series:
    """The headers and the geometry of a CT series.

    Attributes:
        headers: one dataset per slice, ordered along the first axis of `grid`.
        grid: a grid with the axes (slice, row, column). It is evenly spaced even if the slices are not.
    """

    headers: Sequence[Dataset]
    grid: Grid

    @property
    def first_header(self) -> Dataset:
        """The header of the first slice, which supplies the attributes of the series."""
        return self.headers[0]

    @property
    def frame_of_reference_uid(self) -> str:
        """The FrameOfReferenceUID."""
        return self.first_header.FrameOfReferenceUID

    @property
    def instance_uids(self) -> set[str]:
        """The SOPInstanceUID of each slice."""
        return {header.SOPInstanceUID for header in self.headers}

    @property
    def patient(self) -> PatientIdentity:
        """The identity of the patient."""
        keywords = ("PatientID", "PatientName", "PatientBirthDate")
        return PatientIdentity(*(get_text(self.first_header, keyword).casefold() for keyword in keywords))

    @cached_property
    def slice_positions(self) -> np.ndarray:
        """The position of each slice as a continuous index along the first axis of `grid`."""
        positions_lps = np.array([header.ImagePositionPatient for header in self.headers], float)
        return transform_points(self.grid.lps_to_index, positions_lps)[:, 0]

    def create_references(self) -> list[Dataset]:
        """Create a sequence item for each slice that references it."""
        return [create_reference(header) for header in self.headers]
