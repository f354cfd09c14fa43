"""ITK's Demons, the classical baseline of both papers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import Step, StepKind


@dataclass(frozen=True)
class DemonsStage:
    """Symmetric-forces Demons on an image pyramid.

    Attributes:
        levels: (spacing in mm, iterations) of each level.
        sigma: the standard deviation, in voxels, of the Gaussian that smooths the field.
    """

    levels: Sequence[tuple[float, int]] = ((16.0, 100), (8.0, 100), (4.0, 60), (2.0, 20))
    sigma: float = 1.5

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Register `pair` from `field`, and yield a step per level.

        Raises:
            InputError: if SimpleITK is not installed.
        """
        if find_spec("SimpleITK") is None:
            raise InputError("--demons needs SimpleITK: pip install SimpleITK")
        import SimpleITK as sitk

        region = pair.fixed.grid.crop_to_points(field.grid.corners_lps)
        for spacing_mm, iterations in self.levels:
            level = pair.create_level(region, spacing_mm)
            field = field.resample_to(level.grid)
            warped, weight = level.warp_moving(field)
            warped = level.fixed.lerp(warped, weight)  # Equal images exert no force outside the common FOV.
            images = [sitk.GetImageFromArray(255 * image[0].sum(0).cpu().numpy()) for image in (level.fixed, warped)]
            demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
            demons.SetNumberOfIterations(iterations)
            demons.SetStandardDeviations(self.sigma)
            update = torch.from_numpy(sitk.GetArrayFromImage(demons.Execute(*images))).flip(3).movedim(3, 0)
            field = field.precompose(update[None].to(field.deformation))
            yield Step(field, StepKind.DEFORMABLE)
