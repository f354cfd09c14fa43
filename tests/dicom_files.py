"""Write DICOM files as other systems do, and read ctreg's outputs, independently of `ctreg.io`."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from scipy.ndimage import map_coordinates

from ctreg.geometry.grid import Grid
from ctreg.ops.affine import transform_points

# The ImageOrientationPatient of axial slices, by Patient Position.
HFS = (1, 0, 0, 0, 1, 0)
FFS = (-1, 0, 0, 0, 1, 0)
HFP = (-1, 0, 0, 0, -1, 0)

RESCALE_INTERCEPT = -1024
DOSE_GRID_SCALING = 0.002
FIRST_ROI_NUMBER = 3


def skip_without_program(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"{program} is not installed")


def create_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def save_dataset(path, sop_class, **attributes):
    """Write a new instance of `sop_class` with implicit VR, and return `path`."""
    dataset = create_dataset(
        SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), SpecificCharacterSet="ISO_IR 100"
    )
    dataset.update(attributes)
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def update_attributes(path, **attributes):
    """Set attributes of the DICOM file at `path` in place, and return `path`."""
    dataset = pydicom.dcmread(path)
    dataset.update(attributes)
    dataset.save_as(path)
    return path


def create_slice_grid(bounding_grid, orientation=HFS, spacing_mm=(3, 2.5, 2.25)):
    """Return a grid with the axes (slice, row, column) that covers `bounding_grid`."""
    row, column = np.reshape(orientation, (2, 3))
    shape = np.ceil(np.ptp(bounding_grid.corners_lps, axis=0)[::-1] / spacing_mm)
    axes = np.transpose([np.cross(row, column), column, row])
    return Grid.from_center(shape, spacing_mm, bounding_grid.center_lps, axes)


def get_plane_attributes(grid, slice_index=0):
    """Return the geometry and the unsigned 16-bit pixel format of one slice of `grid`."""
    _, column, row = (grid.steps_mm / grid.spacing_mm).T
    return {
        "ImagePositionPatient": transform_points(grid.index_to_lps, np.array([slice_index, 0, 0])).round(4).tolist(),
        "ImageOrientationPatient": [*row.round(8), *column.round(8)],
        "PixelSpacing": grid.spacing_mm[1:].round(6).tolist(),
        "Rows": grid.shape[1],
        "Columns": grid.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
    }


def write_ct(directory, scan, **attributes):
    """Write `scan` as an unsigned CT series. The file names have no suffix, and are not in slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    series = {f"{name}UID": uid.generate_uid() for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")}
    series |= {"Modality": "CT", "PatientID": "P1", "PatientName": "Phäntom^Test", "PatientBirthDate": "19510203"}
    series |= {"RescaleIntercept": RESCALE_INTERCEPT, "RescaleSlope": 1}
    pixels = (scan.data[0, 0].numpy().clip(RESCALE_INTERCEPT).round() - RESCALE_INTERCEPT).astype("<u2")
    for slice_index, file_number in enumerate(np.random.default_rng(0).permutation(len(pixels))):
        save_dataset(
            directory / f"{series['SeriesInstanceUID'][-6:]}_{file_number}",
            uid.CTImageStorage,
            **series | get_plane_attributes(scan.grid, slice_index) | attributes,
            PixelData=pixels[slice_index].tobytes(),
        )
    return directory


def read_first_header(directory):
    return pydicom.dcmread(min(directory.iterdir()), stop_before_pixels=True)


def create_circle(center_lps, radius_mm, vertex_count=72):
    """Return a regular polygon of shape (`vertex_count`, 3) in an axial plane."""
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    return np.add(center_lps, radius_mm * np.transpose([np.cos(angles), np.sin(angles), 0 * angles]))


def create_sphere_contours(grid, center_lps, radius_mm):
    """Return the contours of a sphere on the slices of `grid`."""
    slice_z_mm = transform_points(grid.index_to_lps, np.outer(range(grid.shape[0]), (1, 0, 0)))[:, 2]
    squared_radii = {z: radius_mm**2 - (z - center_lps[2]) ** 2 for z in slice_z_mm}
    return [create_circle((*center_lps[:2], z), squared**0.5) for z, squared in squared_radii.items() if squared > 0.1]


def _create_contour_item(points_lps):
    return create_dataset(
        ContourGeometricType="POINT" if len(points_lps) == 1 else "CLOSED_PLANAR",
        NumberOfContourPoints=len(points_lps),
        ContourData=np.ravel(points_lps).round(3).tolist(),
    )


def write_rtstruct(path, series_directory, contours_by_name, **attributes):
    """Write a structure set on a series. A contour of a single point has the type POINT."""
    image = read_first_header(series_directory)
    frame_uid = image.FrameOfReferenceUID
    names = dict(enumerate(contours_by_name, start=FIRST_ROI_NUMBER))
    study = create_dataset(RTReferencedSeriesSequence=[create_dataset(SeriesInstanceUID=image.SeriesInstanceUID)])
    defaults = {
        "ReferencedFrameOfReferenceSequence": [
            create_dataset(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
        ],
        "StructureSetROISequence": [
            create_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame_uid)
            for number, name in names.items()
        ],
        "ROIContourSequence": [  # Reversed, so that a reader must match the items by number.
            create_dataset(
                ReferencedROINumber=number,
                ROIDisplayColor=[number, 200, 50],
                ContourSequence=[_create_contour_item(contour) for contour in contours_by_name[name]],
            )
            for number, name in reversed(names.items())
        ],
        "RTROIObservationsSequence": [
            create_dataset(ReferencedROINumber=number, RTROIInterpretedType="PTV" if name == "PTV" else "ORGAN")
            for number, name in names.items()
        ],
    }
    return save_dataset(path, uid.RTStructureSetStorage, **defaults | attributes)


def compute_beam_dose(points_lps):
    """Return a Gaussian dose distribution in Gy at `points_lps`."""
    return 60 * np.exp(-np.square((points_lps - (30, 0, 60)) / (50, 40, 45)).sum(-1))


def get_voxel_positions(grid):
    return transform_points(grid.index_to_lps, np.moveaxis(np.indices(grid.shape), 0, -1))


def write_rtdose(path, series_directory, grid, factor=1, **attributes):
    """Write `factor` times `compute_beam_dose` on `grid`, in the frame of reference of a series."""
    dose_gy = factor * compute_beam_dose(get_voxel_positions(grid))
    defaults = get_plane_attributes(grid) | {
        "FrameOfReferenceUID": read_first_header(series_directory).FrameOfReferenceUID,
        "NumberOfFrames": grid.shape[0],
        "GridFrameOffsetVector": (np.arange(grid.shape[0]) * grid.spacing_mm[0]).round(4).tolist(),
        "DoseUnits": "GY",
        "DoseType": "PHYSICAL",
        "DoseSummationType": "PLAN",
        "DoseGridScaling": DOSE_GRID_SCALING,
        "TissueHeterogeneityCorrection": ["IMAGE", "ROI_OVERRIDE"],
        "ReferencedRTPlanSequence": [
            create_dataset(ReferencedSOPClassUID=uid.RTPlanStorage, ReferencedSOPInstanceUID="1.2.3")
        ],
        "PixelData": (dose_gy / DOSE_GRID_SCALING).round().astype("<u2").tobytes(),
    }
    return save_dataset(path, uid.RTDoseStorage, **defaults | attributes)


def create_registration_item(frame_uid, matrix, **attributes):
    """Return an item of the Registration Sequence with the 4×4 `matrix`."""
    matrix_item = create_dataset(FrameOfReferenceTransformationMatrix=matrix.ravel().round(8).tolist())
    return create_dataset(
        FrameOfReferenceUID=frame_uid,
        MatrixRegistrationSequence=[create_dataset(MatrixSequence=[matrix_item])],
        **attributes,
    )


def copy_as_recalculated(source, path, **attributes):
    """Copy a dose that ctreg warped, with the header of a dose that a planning system calculated."""
    dose = pydicom.dcmread(source)
    dose.update(
        {"Manufacturer": "TPS", "SeriesDescription": "", "DoseComment": "", "SOPInstanceUID": uid.generate_uid()}
    )
    dose.update(attributes)
    dose.save_as(path)
    return path


def _interpolate_values(values, header, spacing_mm, points_lps):
    """Sample `values` trilinearly. `values` and `spacing_mm` have the axes (slice, row, column)."""
    row, column = np.reshape(header.ImageOrientationPatient, (2, 3)).astype(float)
    offsets_mm = points_lps - np.array(header.ImagePositionPatient, float)
    indices = offsets_mm @ np.transpose([np.cross(row, column), column, row]) / np.array(spacing_mm, float)
    return map_coordinates(values, indices.T, order=1, mode="nearest")


def sample_dose(path, points_lps):
    dose = pydicom.dcmread(path)
    spacing_mm = (dose.GridFrameOffsetVector[1], *dose.PixelSpacing)
    return _interpolate_values(dose.pixel_array * float(dose.DoseGridScaling), dose, spacing_mm, points_lps)


def get_matrix(matrix_item):
    return np.reshape(matrix_item.FrameOfReferenceTransformationMatrix, (4, 4)).astype(float)


def map_through_registration(path, points_lps):
    """Map points from the registered frame to the source frame, as PS3.3 C.20.3.1.1 defines."""
    (item,) = pydicom.dcmread(path).DeformableRegistrationSequence
    (grid,) = item.DeformableRegistrationGridSequence
    pre_matrix = get_matrix(item.PreDeformationMatrixRegistrationSequence[0])
    post_matrix = get_matrix(item.PostDeformationMatrixRegistrationSequence[0])
    vectors = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    components = [
        _interpolate_values(vectors[..., axis], grid, grid.GridResolution[::-1], points_lps) for axis in range(3)
    ]
    return transform_points(post_matrix, transform_points(pre_matrix, points_lps) + np.transpose(components))


def read_contours(path):
    """Return the (N, 3) contours of a structure set by ROI name."""
    dataset = pydicom.dcmread(path)
    names = {roi.ROINumber: roi.ROIName for roi in dataset.StructureSetROISequence}
    return {
        names[item.ReferencedROINumber]: [
            np.reshape(contour.ContourData, (-1, 3)).astype(float) for contour in item.get("ContourSequence", [])
        ]
        for item in dataset.ROIContourSequence
    }


def list_dciodvfy_errors(path):
    """Validate a file. dciodvfy prints nothing when it aborts, so a nonzero exit status is an error too."""
    process = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace")
    errors = [line for line in process.stderr.splitlines() if line.startswith("Error")]
    return [*errors, "exit status"] if process.returncode else errors


def run_plastimatch(*arguments):
    subprocess.run(["plastimatch", "convert", *map(str, arguments)], check=True, capture_output=True)


def rasterize_with_plastimatch(structure_set_path, series_directory, output_directory):
    """Rasterize a structure set on the grid of a series, and return the directory with one `<name>.nii.gz` per ROI."""
    scan_path, mask_directory = output_directory / "scan.mha", output_directory / "masks"
    run_plastimatch("--input", series_directory, "--output-img", scan_path)
    output_options = ["--output-prefix", mask_directory, "--prefix-format", "nii.gz"]
    run_plastimatch("--input", structure_set_path, "--fixed", scan_path, *output_options)
    return mask_directory
