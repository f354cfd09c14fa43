"""Convert between volumes and MONAI's tensors, which have the shape (C, X, Y, Z) and an affine to RAS."""

import numpy as np
import torch
from monai.data import MetaTensor

from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.images import RAS_TO_LPS
from ctreg.io.limits import REVERSED_AXES, create_validated_grid


def from_meta_tensor(image: object, name: str, channels: bool = False) -> Volume:
    """Copy a `MetaTensor` to a float32 volume on the CPU.

    Args:
        image: a tensor of shape (C, X, Y, Z). Its affine is to RAS, unless its metadata has the `space` LPS.
        name: the tensor's name in error messages.
        channels: accept any number of channels, rather than exactly one.
    """
    if not isinstance(image, MetaTensor):
        raise InputError(f"{name} must be a path or a MetaTensor, whose affine locates the voxels")
    shape = tuple(image.shape)
    if np.prod(shape[: -4 if channels else -3]) != 1:
        expected = "one image, (C, X, Y, Z)" if channels else "one scan with one channel, (1, X, Y, Z)"
        raise InputError(f"{name} has the shape {shape}; give {expected}")
    to_lps = np.eye(4) if str(image.meta.get("space", "RAS")) == "LPS" else RAS_TO_LPS
    try:
        grid = create_validated_grid(shape[-3:], to_lps @ image.affine.cpu().numpy().reshape(4, 4))
    except ValueError as error:
        raise InputError(f"{name} {error}") from None
    voxels = image.as_tensor().detach().float().cpu().reshape(1, -1, *shape[-3:]).permute(0, 1, 4, 3, 2)
    return Volume(voxels.clone(memory_format=torch.contiguous_format), grid)


def to_meta_tensor(volume: Volume) -> MetaTensor:
    """Convert `volume` to a CPU tensor of shape (C, X, Y, Z) with an affine to RAS."""
    affine = torch.from_numpy(RAS_TO_LPS @ volume.grid.index_to_lps[:, REVERSED_AXES])
    return MetaTensor(volume.data[0].permute(0, 3, 2, 1).cpu(), affine=affine)
