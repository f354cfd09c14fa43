"""A scan: an image with its labels, points, structures and dose."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ctreg.data.dose import Dose
from ctreg.data.plan import Plan
from ctreg.data.points import Points
from ctreg.data.series import Series
from ctreg.data.structures import Structure
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.threads import compute_once
from ctreg.transforms.hounsfield import compute_hu_and_fov

RegionOfInterest = Volume | Sequence[Structure]
"""A part of a scan, as a mask or as structures."""


@dataclass(frozen=True, eq=False)
class Scan:
    """An image and its annotations, all in the image's frame of reference.

    Attributes:
        image: the voxels in the file's units, of shape (1, 1, D, H, W).
        labels: an integer label map, on any grid.
        points: landmarks.
        structures: the structures of its RT Structure Set.
        dose: the dose that was calculated on it.
        series: the DICOM headers, which identify the scan; None for other input.
        name: the image's name in messages.
        labels_name: the label map's name in messages.
        region: the only part to register.
        exclude: a part to exclude from the registration.
        keep_rigid: a part that the DVF must keep rigid.
        mask: where Learn2Reg's SDlogJ is computed.
        plan: the plan of `dose`, if it is known.
    """

    image: Volume
    labels: Volume | None = None
    points: Points | None = None
    structures: Sequence[Structure] = ()
    dose: Dose | None = None
    series: Series | None = None
    name: str = "the scan"
    labels_name: str = "the label map"
    region: RegionOfInterest | None = None
    exclude: RegionOfInterest | None = None
    keep_rigid: RegionOfInterest | None = None
    mask: Volume | None = None
    plan: Plan | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def grid(self) -> Grid:
        """The grid of `image`."""
        return self.image.grid

    def get_cached[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return a derived value, which is computed once for all cases that contain this scan.

        Args:
            key: identifies the value and its parameters.
            compute: computes the value. It may depend only on the image, the structures and the dose.
        """
        return compute_once(self._cache, key, compute)

    def get_hu_and_fov(self, spacing_mm: float) -> tuple[Volume, Volume]:
        """Return the image in HU and its field of view, on a canonical isotropic grid of `spacing_mm`.

        The field of view is a partial-volume mask: the part of each voxel, from 0 to 1, that the scanner measured.
        """
        hu, fov = self.get_cached(("hu_and_fov", spacing_mm), lambda: compute_hu_and_fov(self.image, spacing_mm))
        return hu, hu.with_data(fov)

    def copy_with(self, **changes: Any) -> Scan:
        """Return a copy with the attributes `changes`, which shares the cache of this scan.

        Only regions of interest and devices may change. A cached value stays on the device that computed it.
        """
        scan = replace(self, **changes)
        object.__setattr__(scan, "_cache", self._cache)
        return scan

    def to(self, device: torch.device) -> Scan:
        """Return the scan with its image and labels on `device`."""
        return self.copy_with(image=self.image.to(device), labels=self.labels and self.labels.to(device))
