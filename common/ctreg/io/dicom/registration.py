"""Read and create Spatial Registration (PS3.3 C.20.2) and Deformable Spatial Registration (C.20.3) objects.

The rigid kind maps moving points to fixed points. The deformable kind maps fixed points to moving points.
"""

from pathlib import Path
from typing import Protocol

import numpy as np
from pydicom import Dataset
from pydicom.uid import UID, DeformableSpatialRegistrationStorage, SpatialRegistrationStorage

from ctreg.data.attributes import create_dataset, get_items, set_attributes
from ctreg.data.series import Series
from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.io.dicom import objects
from ctreg.io.dicom.objects import SeriesStamp

# Registration type codes, as (value, meaning).
IDENTITY_CODE = ("125021", "Frame of Reference Identity")
IMAGE_CONTENT_CODE = ("125024", "Image Content-based Alignment")


class SeriesIdentifiers(Protocol):
    """The UIDs by which a registration references a series."""

    @property
    def frame_of_reference_uid(self) -> str:
        """The FrameOfReferenceUID."""

    @property
    def instance_uids(self) -> set[str]:
        """The SOPInstanceUID of each slice."""


def _get_item_image_uids(item: Dataset) -> set[str]:
    return {image.ReferencedSOPInstanceUID for image in get_items(item, "ReferencedImageSequence")}


def get_image_uids(dataset: Dataset, frame_uid: str | None = None) -> set[str]:
    """Return the SOP Instance UIDs of the images that a rigid registration references.

    Args:
        dataset: the Spatial Registration.
        frame_uid: limits the result to the items with this FrameOfReferenceUID; None includes all items.
    """
    return {
        uid
        for item in get_items(dataset, "RegistrationSequence")
        if frame_uid in (None, item.get("FrameOfReferenceUID"))
        for uid in _get_item_image_uids(item)
    }


def _compose_matrices(item: Dataset) -> np.ndarray:
    """Return the 4×4 product of the Matrix Sequence of a registration item, whose first matrix applies first."""
    matrix = np.eye(4)
    for matrix_item in item.MatrixRegistrationSequence[0].MatrixSequence:
        matrix = np.array(matrix_item.FrameOfReferenceTransformationMatrix, float).reshape(4, 4) @ matrix
    return matrix


def _get_series_to_registered(
    dataset: Dataset, series: SeriesIdentifiers, other_series: SeriesIdentifiers, side: str
) -> np.ndarray:
    """Return the 4×4 matrix from `series` to the registered frame of reference.

    The item of `series` is identified by its images, or else by its frame of reference. If both series share a frame,
    the scans of other fractions may too, so the frame alone identifies nothing.
    """
    frame_uid = series.frame_of_reference_uid
    is_frame_shared = frame_uid == other_series.frame_of_reference_uid
    all_items = get_items(dataset, "RegistrationSequence")
    series_uids, other_uids = series.instance_uids, other_series.instance_uids
    items = [item for item in all_items if _get_item_image_uids(item) & series_uids]
    other_items = [item for item in all_items if _get_item_image_uids(item) & other_uids]
    if not items and (other_items or not is_frame_shared):
        items = [
            item
            for item in all_items
            if item.get("FrameOfReferenceUID") == frame_uid and not (is_frame_shared and _get_item_image_uids(item))
        ]
    if len(items) == 1:
        return _compose_matrices(items[0])
    is_other_moved = any(not np.allclose(_compose_matrices(item), np.eye(4)) for item in other_items)
    if not items and dataset.get("FrameOfReferenceUID") == frame_uid and (is_other_moved or not is_frame_shared):
        return np.eye(4)
    if is_frame_shared and not other_items:
        cause = "both scans share a frame of reference, and it does not reference their images"
    else:
        cause = "it registers other scans"
    raise InputError(f"has no transformation matrix for the {side} scan: {cause}")


def get_rigid_matrix(dataset: Dataset, fixed: SeriesIdentifiers, moving: SeriesIdentifiers) -> np.ndarray:
    """Return the 4×4 matrix of a Spatial Registration from moving to fixed points in LPS mm.

    Args:
        dataset: the Spatial Registration.
        fixed: the series that the matrix maps to.
        moving: the series that the matrix maps from.

    Raises:
        InputError: if `dataset` does not register both series.
    """
    moving_to_registered = _get_series_to_registered(dataset, moving, fixed, "moving")
    fixed_to_registered = _get_series_to_registered(dataset, fixed, moving, "fixed")
    return np.linalg.inv(fixed_to_registered) @ moving_to_registered


def read_rigid_registration(path: Path, fixed: Series, moving: Series) -> np.ndarray:
    """Read the 4×4 matrix from moving to fixed points in LPS mm.

    Args:
        path: a Spatial Registration file.
        fixed: the series that the matrix maps to.
        moving: the series that the matrix maps from.

    Raises:
        InputError: if the file is not a Spatial Registration of both series.
    """
    return get_rigid_matrix(objects.read_object(path, SpatialRegistrationStorage), fixed, moving)


def _add_common_instance_references(dataset: Dataset, *all_series: Series) -> None:
    """Fill the Common Instance Reference module, which separates the series of the object's study from others."""
    series_by_uid = {series.first_header.SeriesInstanceUID: series for series in all_series}
    for series_uid, series in series_by_uid.items():
        study_uid = series.first_header.StudyInstanceUID
        item = create_dataset(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=series.create_references())
        if study_uid == dataset.StudyInstanceUID:
            dataset.ReferencedSeriesSequence = [*get_items(dataset, "ReferencedSeriesSequence"), item]
        else:
            dataset.StudiesContainingOtherReferencedInstancesSequence = [
                create_dataset(StudyInstanceUID=study_uid, ReferencedSeriesSequence=[item])
            ]


def _create_registration_object(
    sop_class: UID, description: str, label_prefix: str, fixed: Series, moving: Series, stamp: SeriesStamp
) -> Dataset:
    """Create a registration without items, in the frame of reference of `fixed`."""
    dataset = objects.create_object(sop_class, "REG", description, fixed.first_header, stamp)
    _add_common_instance_references(dataset, fixed, moving)
    return set_attributes(
        dataset,
        {
            **objects.get_content_timestamp(dataset),
            "ContentLabel": stamp.format_label(label_prefix),
            "ContentDescription": objects.RESEARCH_ONLY,
            "ContentCreatorName": None,
            "Laterality": None,
        },
    )


def _create_matrix_item(matrix: np.ndarray) -> Dataset:
    values = objects.format_decimal_strings(matrix)
    return create_dataset(FrameOfReferenceTransformationMatrix=values, FrameOfReferenceTransformationMatrixType="RIGID")


def _create_rigid_item(series: Series, matrix: np.ndarray, type_code: tuple[str, str]) -> Dataset:
    matrix_registration = create_dataset(
        MatrixSequence=[_create_matrix_item(matrix)], RegistrationTypeCodeSequence=[objects.create_code(*type_code)]
    )
    return create_dataset(
        FrameOfReferenceUID=series.frame_of_reference_uid,
        ReferencedImageSequence=series.create_references(),
        MatrixRegistrationSequence=[matrix_registration],
    )


def create_rigid_registration(
    moving_to_fixed: np.ndarray, fixed: Series, moving: Series, stamp: SeriesStamp
) -> Dataset:
    """Create a Spatial Registration with one item per series, each of which references its images.

    Args:
        moving_to_fixed: the rigid 4×4 matrix from moving to fixed points in LPS mm.
        fixed: the series in the registered frame of reference, whose item has the identity.
        moving: the series whose item has `moving_to_fixed`.
        stamp: the scan that the registration is a result for.
    """
    dataset = _create_registration_object(SpatialRegistrationStorage, "rigid match", "RM", fixed, moving, stamp)
    dataset.RegistrationSequence = [
        _create_rigid_item(fixed, np.eye(4), IDENTITY_CODE),
        _create_rigid_item(moving, moving_to_fixed, IMAGE_CONTENT_CODE),
    ]
    return dataset


def create_deformable_registration(
    fixed_to_moving: Field, fixed: Series, moving: Series, stamp: SeriesStamp
) -> Dataset:
    """Create a Deformable Spatial Registration with a single item.

    Readers disagree about the pre- and post-deformation matrices, so both are the identity, and the vectors include the
    linear part of the field.

    Args:
        fixed_to_moving: the displacement vector field, on a grid with the axes (slice, row, column).
        fixed: the series in the registered frame of reference.
        moving: the series in the source frame of reference.
        stamp: the scan that the registration is a result for.
    """
    grid = fixed_to_moving.grid
    vectors_lps = fixed_to_moving.compute_displacement_lps()[0].movedim(0, -1).cpu().numpy()
    grid_item = create_dataset(
        **objects.get_plane_attributes(grid),
        GridDimensions=list(grid.shape[::-1]),
        GridResolution=grid.spacing_mm[::-1].tolist(),
        VectorGridData=vectors_lps.astype("<f4").tobytes(),
    )
    identity = _create_matrix_item(np.eye(4))
    item = create_dataset(
        SourceFrameOfReferenceUID=moving.frame_of_reference_uid,
        ReferencedImageSequence=moving.create_references(),
        RegistrationTypeCodeSequence=[objects.create_code(*IMAGE_CONTENT_CODE)],
        PreDeformationMatrixRegistrationSequence=[identity],
        PostDeformationMatrixRegistrationSequence=[identity],
        DeformableRegistrationGridSequence=[grid_item],
    )
    dataset = _create_registration_object(
        DeformableSpatialRegistrationStorage, "deformation", "DR", fixed, moving, stamp
    )
    dataset.DeformableRegistrationSequence = [item]
    return dataset
