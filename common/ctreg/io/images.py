"""Read and write images, label maps and DVFs.

Tensor axes keep the file's storage order, slowest first, so reading and writing transpose nothing.
"""

import math
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import nibabel
import numpy as np
import torch
from isal import igzip
from torch import Tensor

from ctreg.errors import InputError, wrap_read_errors
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.limits import REVERSED_AXES, check_shape, compute_shear, create_validated_grid
from ctreg.ops.affine import create_affine
from ctreg.ops.sampling import add_affine_displacement, transform_vectors
from ctreg.ops.slabs import split_into_slabs

NIFTI_SUFFIXES = (".nii", ".nii.gz")
IMAGE_SUFFIXES = (*NIFTI_SUFFIXES, ".mha", ".mhd", ".nrrd", ".nhdr")
MAX_LABEL = 2**24
"""float32, in which label maps are resampled, represents every integer up to this exactly."""

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
NIFTI_XFORM_SCANNER_ANAT = 1
ITK_MAX_SHEAR = 1e-4
CHUNK_BYTES = 2**26
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def _select_nifti_affine(header: Any) -> np.ndarray:
    """Return the sform or the qform, whichever ITK selects. Reject a header that ITK would guess at or contradict."""
    sform, sform_code = header.get_sform(coded=True)
    has_qform = header["qform_code"] > 0
    prefers_sform = sform_code == NIFTI_XFORM_SCANNER_ANAT and compute_shear(sform) < ITK_MAX_SHEAR
    if sform_code and (prefers_sform or not has_qform):
        pixdim = np.abs(header["pixdim"][1:4])
        spacing = np.linalg.norm(sform[:3, :3], axis=0)
        if not np.allclose(pixdim, spacing, rtol=1e-3):
            raise InputError(
                f"has the spacing {pixdim.round(4)} in pixdim but {spacing.round(4)} in its sform; fix one"
            )
        return sform
    if not has_qform:
        raise InputError(
            "has neither a qform nor an sform, so its left and right are unknown; save it with its orientation"
        )
    return header.get_qform()


def _create_nifti_grid(image: Any, shape: tuple[int, ...]) -> Grid:
    check_shape(shape)
    to_mm = create_affine(MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0) * np.eye(3))
    return create_validated_grid(shape, RAS_TO_LPS @ to_mm @ _select_nifti_affine(image.header))


def _read_nifti(path: Path) -> tuple[np.ndarray, Grid]:
    image: Any = nibabel.load(path)
    grid = _create_nifti_grid(image, image.shape)
    expected_bytes = image.dataobj.offset + math.prod(grid.shape) * image.get_data_dtype().itemsize
    with (igzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
        # Read in chunks, so that a header that overstates the size allocates no more memory than the file holds.
        chunks = takewhile(len, (stream.read(CHUNK_BYTES) for _ in range(expected_bytes // CHUNK_BYTES + 1)))
        content = b"".join(chunks)
    if len(content) < expected_bytes:
        raise InputError(f"is cut short: it holds {len(content):,} of {expected_bytes:,} bytes")
    voxels = np.asarray(type(image).from_bytes(content).dataobj).T.reshape(grid.shape)
    raw_header = image.header_class(content[: image.header.sizeof_hdr], check=False)
    # With a slope of zero, ITK still adds the intercept, and nibabel does not.
    if raw_header["scl_slope"] == 0 and np.nan_to_num(raw_header["scl_inter"]):
        voxels = voxels + np.float32(raw_header["scl_inter"])
    return voxels, grid


def _read_with_itk(path: Path) -> tuple[np.ndarray, Grid]:
    import itk  # The import takes seconds, so NIfTI files are read without it.

    image_io = (itk.MetaImageIO if path.suffix.lower() in (".mha", ".mhd") else itk.NrrdImageIO).New()
    image_io.SetFileName(str(path))
    image_io.ReadImageInformation()
    shape = tuple(image_io.GetDimensions(axis) for axis in range(image_io.GetNumberOfDimensions()))
    index_to_lps = np.eye(4)
    if len(shape) >= 3:
        steps = [np.array(image_io.GetDirection(axis))[:3] * image_io.GetSpacing(axis) for axis in range(3)]
        index_to_lps = create_affine(np.transpose(steps), [image_io.GetOrigin(axis) for axis in range(3)])
    if (component_count := image_io.GetNumberOfComponents()) > 1:
        shape += (component_count,)
    grid = create_validated_grid(shape, index_to_lps)
    # ITK's Python wheel wraps few pixel types, but its reader converts any type to these.
    fits_int16 = image_io.GetComponentSize() == 1 or image_io.GetComponentType() == itk.CommonEnums.IOComponent_SHORT
    image = itk.imread(str(path), itk.SS if fits_int16 else itk.F, imageio=image_io)
    return itk.array_from_image(image).reshape(grid.shape), grid


def _to_volume(array: np.ndarray, grid: Grid) -> Volume:
    dtype = np.int16 if np.can_cast(array.dtype, np.int16) else np.float32
    return Volume(torch.from_numpy(array.astype(dtype, order="C", casting="same_kind"))[None, None], grid)


def read_image(path: Path) -> Volume:
    """Read the 3D NIfTI, MHA or NRRD file `path`.

    Returns:
        The voxels in the file's units, of shape (1, 1, D, H, W): int16 if the file's type fits it, else float32.
    """
    with wrap_read_errors(path):
        if path.is_dir() or not path.name.lower().endswith(IMAGE_SUFFIXES):
            raise InputError(
                f"is not a NIfTI, MHA or NRRD file ({', '.join(IMAGE_SUFFIXES)}); for DICOM, give a directory"
            )
        array, grid = _read_nifti(path) if path.name.lower().endswith(NIFTI_SUFFIXES) else _read_with_itk(path)
        return _to_volume(array, grid)


def read_grid(path: Path) -> Grid:
    """Read the grid of the NIfTI file `path` from its header alone."""
    with wrap_read_errors(path):
        image: Any = nibabel.load(path)
        return _create_nifti_grid(image, image.shape[:3])


def to_label_map(image: Volume, name: object) -> Volume:
    """Convert an image to an integer label map, with 0 for the background and for NaN.

    Args:
        image: a volume of whole numbers, of any type.
        name: the label map's name in error messages.

    Raises:
        InputError: if a value is negative, fractional or above `MAX_LABEL`.
    """
    data = image.data
    if data.is_floating_point():
        data = data.nan_to_num(0, torch.inf, -torch.inf)
        if not bool(((data - data.round()).abs() < 1e-3).all() and data.abs().max() <= MAX_LABEL):
            raise InputError(f"{name} is not a label map: its values must be whole numbers up to {MAX_LABEL:,}")
        data = data.round().int()
    if data.min() < 0:
        raise InputError(f"{name} is not a label map: it has negative values")
    return image.with_data(data)


def read_labels(path: Path) -> Volume:
    """Read the image file `path` as an integer label map."""
    return to_label_map(read_image(path), path)


def read_field(path: Path) -> Field:
    """Read the DVF in the NIfTI file `path` by ITK's convention.

    The vectors are in LPS mm, or in RAS mm if the intent is "displacement vector".
    """
    with wrap_read_errors(path):
        image: Any = nibabel.load(path)
        if image.shape[3:] != (1, 3):
            raise InputError(f"has the shape {image.shape}, not that of an ITK displacement field, (X, Y, Z, 1, 3)")
        grid = _create_nifti_grid(image, image.shape[:3])
        vectors = torch.from_numpy(np.ascontiguousarray(np.asarray(image.dataobj)[:, :, :, 0].T, np.float32))[None]
        if not vectors.isfinite().all():
            raise InputError("holds vectors that are not finite")
        to_lps = RAS_TO_LPS if image.header.get_intent()[0] == "displacement vector" else np.eye(4)
        return Field.from_displacement(transform_vectors(to_lps, vectors), grid)


def _write_nifti(
    path: Path, chunks: Iterable[Tensor], grid: Grid, trailing_shape: tuple[int, ...] = (), intent: str = "none"
) -> None:
    """Write consecutive `chunks` of voxels to a .nii.gz file whose shape is the grid's and then `trailing_shape`."""
    index_to_ras = RAS_TO_LPS @ grid.index_to_lps[:, REVERSED_AXES]
    header = nibabel.Nifti1Header()
    header.set_data_shape((*grid.shape[::-1], *trailing_shape))
    header.set_qform(index_to_ras, code="scanner")
    header.set_sform(index_to_ras, code="scanner")
    header.set_xyzt_units("mm")
    header.set_intent(intent)
    with igzip.open(path, "wb", compresslevel=1) as stream:
        for index, chunk in enumerate(chunks):
            voxels = chunk.cpu().contiguous().numpy()
            if index == 0:
                header.set_data_dtype(voxels.dtype)
                header.write_to(cast(Any, stream))
            stream.write(voxels.reshape(-1).data)


def write_image(path: Path, volume: Volume) -> None:
    """Write the single-channel `volume` to the .nii.gz file `path`."""
    voxels = volume.data[0, 0]
    _write_nifti(path, (voxels[rows] for rows in split_into_slabs(volume.grid.shape, voxels.device)), volume.grid)


def write_field(path: Path, field: Field) -> None:
    """Write `field` to the .nii.gz file `path` as a DVF that ITK reads.

    The file has the shape (X, Y, Z, 1, 3) and the intent "vector", under which the components stay in LPS mm.
    """
    chunks = (slab for axis in range(3) for slab in field.iterate_displacement_component(axis))
    _write_nifti(path, chunks, field.grid, (1, 3), intent="vector")


def write_learn2reg_field(path: Path, field: Field, moving_grid: Grid) -> None:
    """Write a DVF in Learn2Reg's format: of shape (X, Y, Z, 3), the moving voxel index minus the fixed voxel index.

    Args:
        path: a .nii.gz file.
        field: the map from fixed to moving points, on the fixed scan's grid.
        moving_grid: the grid of the moving scan's file.
    """
    fixed_to_moving_index = moving_grid.lps_to_index @ field.linear @ field.grid.index_to_lps
    deformation = transform_vectors(fixed_to_moving_index, field.deformation)
    displacement = add_affine_displacement(deformation, fixed_to_moving_index - np.eye(4))
    _write_nifti(path, displacement[0].flip(0), field.grid, (3,))
