"""Read one scan with its labels, points, structures and dose."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctreg.data.scan import Scan
from ctreg.data.series import Series
from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose import read_dose
from ctreg.io.dicom.objects import disable_dicom_validation
from ctreg.io.dicom.series import read_series
from ctreg.io.dicom.structures import read_structures
from ctreg.io.images import read_image, to_label_map
from ctreg.io.limits import REVERSED_AXES
from ctreg.io.points import read_points
from ctreg.ops.affine import transform_points

LABEL_SAMPLE_COUNT = 20_000
"""This many labeled voxels suffice to test whether a label map lies on its scan."""


@dataclass(frozen=True)
class ScanSources:
    """The files of one scan.

    Attributes:
        option: the flag that named the image, such as `--fixed`, for messages.
        image: an image file, a DICOM directory or a volume.
        series: the number, description or UID of the series, if the directory has several.
        labels: a label map.
        points: a point list.
        structures: an RT Structure Set, which requires a DICOM image.
        dose: an RT Dose, which requires a DICOM image.
        points_in_voxels: whether a plain table of points holds voxel indices rather than LPS mm.
        mask: the mask for Learn2Reg's SDlogJ.
    """

    option: str
    image: Path | Volume | None
    series: str | None = None
    labels: Path | Volume | None = None
    points: Path | None = None
    structures: Path | None = None
    dose: Path | None = None
    points_in_voxels: bool = False
    mask: Path | None = None


@disable_dicom_validation()
def read_voxels(path: Path, selector: str | None = None, option: str = "--fixed") -> tuple[Volume, Series | None]:
    """Read an image file or a DICOM series.

    Args:
        path: an image file or a DICOM directory.
        selector: the number, description or UID of the series, if the directory has several.
        option: the flag that named `path`, for messages.

    Returns:
        The image, and its DICOM headers or None.
    """
    return read_series(path, selector, f"{option}_series") if path.is_dir() else (read_image(path), None)


def read_scan_labels(scan_grid: Grid, source: Path | Volume, name: str) -> Volume:
    """Read a label map or mask, and check that it lies on its scan.

    Args:
        scan_grid: the grid of the scan. The label map keeps its grid.
        source: an image file or a volume.
        name: the label map's name in messages.

    Raises:
        InputError: if the label map has lost its geometry, or lies mostly outside the scan.
    """
    labels = to_label_map(source if isinstance(source, Volume) else read_image(source), name)
    has_identity_affine = np.array_equal(np.abs(labels.grid.index_to_lps[:, REVERSED_AXES]), np.eye(4))
    if has_identity_affine and labels.grid.shape == scan_grid.shape and not labels.grid.is_close(scan_grid):
        raise InputError(
            f"{name} does not lie on its scan: it has its size, but no origin or spacing. Copy the scan's header"
        )
    if not scan_grid.contains(labels.grid.corner_voxels_lps).all():
        indices = labels.data[0, 0].nonzero()
        sampled_indices = indices[:: len(indices) // LABEL_SAMPLE_COUNT + 1].cpu().numpy()
        is_inside = scan_grid.contains(transform_points(labels.grid.index_to_lps, sampled_indices))
        if len(is_inside) and is_inside.mean() < 0.5:
            raise InputError(
                f"{name} does not lie on its scan: {1 - is_inside.mean():.0%} of its labelled voxels are outside. "
                "Is it another scan's, or did it lose its origin and spacing?"
            )
    return labels


@disable_dicom_validation()
def read_scan(sources: ScanSources) -> Scan:
    """Read the image and all annotations that `sources` names."""
    if sources.image is None:
        side = sources.option.lstrip("-")
        raise InputError(f"there is no {side} scan: give {sources.option}, or in a data set a file named {side}")
    if isinstance(sources.image, Volume):
        image, series, name = sources.image, None, sources.option
    else:
        image, series = read_voxels(sources.image, sources.series, sources.option)
        name = str(sources.image)
    labels_name = str(sources.labels) if isinstance(sources.labels, Path) else f"{sources.option}_labels"
    if series is None and (rt_path := sources.structures or sources.dose):
        raise InputError(f"{rt_path} needs both scans as DICOM directories")
    return Scan(
        image=image,
        labels=None if sources.labels is None else read_scan_labels(image.grid, sources.labels, labels_name),
        points=read_points(sources.points, image.grid, sources.points_in_voxels) if sources.points else None,
        structures=read_structures(sources.structures, series) if series and sources.structures else (),
        dose=read_dose(sources.dose, series) if series and sources.dose else None,
        series=series,
        name=name,
        labels_name=labels_name,
        mask=read_scan_labels(image.grid, sources.mask, str(sources.mask)) if sources.mask else None,
    )
