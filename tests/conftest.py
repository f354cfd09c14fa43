"""Phantoms and registrations that several test files use. Each is computed once per test run: do not modify it."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock

import ctreg
import ctreg_rcn.example
import ctreg_vxmpp.example
from ctreg.cli.process import keep_freed_memory
from ctreg.geometry.grid import Grid
from ctreg.io.cases import write_case
from dicom_files import (
    FFS,
    create_circle,
    create_slice_grid,
    create_sphere_contours,
    write_ct,
    write_rtdose,
    write_rtstruct,
)
from helpers import ABDOMEN, THORAX, build_registrar, scale_case

keep_freed_memory()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("CUDA is not available")


@pytest.fixture(scope="session")
def compute_once_per_run(tmp_path_factory):
    """A function of `(key, compute)` that returns `compute()`, which only the first xdist worker to ask calls.

    The other workers unpickle the value from the run's base temporary directory.
    """

    def compute_once_per_run(key, compute):
        if "PYTEST_XDIST_WORKER" not in os.environ:
            return compute()
        path = tmp_path_factory.getbasetemp().parent / f"{key}.pt"
        with FileLock(path.with_suffix(".lock")):
            if path.is_file():
                return torch.load(path, weights_only=False)
            value = compute()
            partial_path = path.with_suffix(".partial")
            torch.save(value, partial_path)
            partial_path.rename(path)
            return value

    return compute_once_per_run


@pytest.fixture(scope="session")
def thorax(compute_once_per_run):
    """A planning CT and a CBCT of the thorax phantom at 2.5 mm, with landmarks."""
    return compute_once_per_run("thorax", lambda: ctreg_vxmpp.example.phantom_case(spacing_mm=2.5))


@pytest.fixture(scope="session")
def abdomen():
    """Two abdomen phantoms at 3 mm, with organ labels."""
    return ctreg_rcn.example.phantom_case(spacing_mm=3)


@pytest.fixture(scope="session")
def coarse_abdomen():
    """Two abdomen phantoms at 5 mm, for tests whose subject is not accuracy."""
    return ctreg_rcn.example.phantom_case(spacing_mm=5)


@pytest.fixture(scope="session")
def thorax_files(thorax, tmp_path_factory):
    """The files of `thorax`, by option name."""
    return write_case(tmp_path_factory.mktemp("thorax"), thorax)


@pytest.fixture(scope="session")
def coarse_phantom(compute_once_per_run):
    """A thorax phantom at 5 mm, for tests whose subject is not accuracy."""
    return compute_once_per_run("coarse_phantom", lambda: ctreg_vxmpp.example.phantom_case(spacing_mm=5))


@pytest.fixture(scope="session")
def coarse_phantom_files(coarse_phantom, tmp_path_factory):
    """The files of `coarse_phantom`, by option name."""
    return write_case(tmp_path_factory.mktemp("coarse_phantom"), coarse_phantom)


@pytest.fixture(scope="session")
def half_scale_phantom(coarse_phantom):
    """`coarse_phantom` at half its size in mm. It registers two to four times faster, and its verdict is still pass."""
    return scale_case(coarse_phantom, 0.5)


@pytest.fixture(scope="session")
def half_scale_phantom_files(half_scale_phantom, tmp_path_factory):
    """The files of `half_scale_phantom`, by option name."""
    return write_case(tmp_path_factory.mktemp("half_scale_phantom"), half_scale_phantom)


@pytest.fixture(scope="session")
def thorax_result(thorax, compute_once_per_run):
    """The registration of `thorax` with the default options."""
    return compute_once_per_run("thorax_result", lambda: build_registrar(THORAX).register(thorax))


@pytest.fixture(scope="session")
def abdomen_result(abdomen, compute_once_per_run):
    """The registration of `abdomen` with the default options."""
    return compute_once_per_run("abdomen_result", lambda: build_registrar(ABDOMEN).register(abdomen))


def write_resampled_series(directory, image, grid, date):
    """Resample `image` to `grid`, with air outside it, and write it as a CT series of `date` (YYYYMMDD)."""
    offset_image = image.with_data(image.data + 1000.0).resample_to(grid, "zeros", antialias=False)
    return write_ct(directory, offset_image.with_data(offset_image.data - 1000), SeriesDate=date, SeriesTime="103200")


def write_dicom_dataset(directory, case, scale=1):
    """Write a thorax phantom `case` of that `scale` as two CT series, with an RTSTRUCT and an RTDOSE of the CT."""
    ct_grid = create_slice_grid(case.fixed.grid)
    cbct_grid = create_slice_grid(case.moving.grid, FFS, (2, 2.25, 2))
    ct = write_resampled_series(directory / "ct", case.fixed.image, ct_grid, "20200101")
    cbct = write_resampled_series(directory / "cbct", case.moving.image, cbct_grid, "20200117")
    center_lps = case.fixed.points.lps.mean(0)
    target_contours = create_sphere_contours(ct_grid, center_lps, 22 * scale)
    cord_slice_positions = {contour[0, 2] for contour in create_sphere_contours(ct_grid, center_lps, 150 * scale)}
    contours_by_name = {
        "PTV": target_contours,
        "Shell": target_contours + create_sphere_contours(ct_grid, center_lps, 32 * scale),
        "<b>Cord</b> é": [create_circle((0, 62 * scale, z), 6) for z in cord_slice_positions],
        "Isocenter": [center_lps[None]],
        "Empty": [],
    }
    dose_box = Grid.from_center([50] * 3, 5 * scale, (20 * scale, 0, 60 * scale))
    dose_grid = create_slice_grid(dose_box, spacing_mm=(5, 4, 4))
    files = {
        "fixed": ct,
        "moving": cbct,
        "fixed_structures": write_rtstruct(directory / "rtstruct.dcm", ct, contours_by_name),
        "fixed_dose": write_rtdose(directory / "rtdose.dcm", ct, dose_grid),
    }
    return SimpleNamespace(
        directory=directory,
        files=files,
        grids=(ct_grid, cbct_grid),
        contours_by_name=contours_by_name,
        center_lps=np.array(center_lps),
    )


@pytest.fixture(scope="session")
def dicom_dataset(thorax, compute_once_per_run, tmp_path_factory):
    """`thorax` as DICOM. The CBCT is feet-first, and has a separate frame of reference and study.

    Its attributes are the directory, the paths by option name, the CT's and the CBCT's grid, the contours by structure
    name, and the PTV's center in LPS mm.
    """
    return compute_once_per_run(
        "dicom_dataset", lambda: write_dicom_dataset(tmp_path_factory.mktemp("dicom_dataset"), thorax)
    )


@pytest.fixture(scope="session")
def half_scale_dicom_dataset(half_scale_phantom, tmp_path_factory):
    """`half_scale_phantom` as DICOM, with the attributes of `dicom_dataset`."""
    return write_dicom_dataset(tmp_path_factory.mktemp("half_scale_dicom_dataset"), half_scale_phantom, scale=0.5)


@pytest.fixture(scope="session")
def dicom_result(dicom_dataset, compute_once_per_run):
    """The registration of `dicom_dataset` with the default options."""
    return compute_once_per_run("dicom_result", lambda: ctreg.register(**dicom_dataset.files, device="cpu"))


@pytest.fixture(scope="session")
def dicom_output(dicom_result, compute_once_per_run, tmp_path_factory):
    """The output directory of `dicom_result`."""

    def save_result():
        output_directory = tmp_path_factory.mktemp("dicom_output")
        dicom_result.save(output_directory)
        return output_directory

    return compute_once_per_run("dicom_output", save_result)
