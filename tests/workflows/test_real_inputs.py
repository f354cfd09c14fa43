"""The storage format of a scan does not change its registration, and an unusable scan gives a one-line error."""

import gzip
import resource
import subprocess
import sys
from dataclasses import replace
from functools import partial

import nibabel
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import ctreg
from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import compute_jacobian_determinant
from ctreg.geometry.volume import Volume
from ctreg.io.cases import write_case
from ctreg.io.images import write_image
from ctreg.io.scans import read_scan_labels
from ctreg.io.tensors import to_meta_tensor
from ctreg.ops.affine import create_affine, create_affine_about_center, transform_points
from ctreg.ops.filters import compute_box_max
from ctreg.registration.pair import split_fov
from ctreg.tissue import TISSUE_THRESHOLD_HU
from ctreg.transforms.hounsfield import compute_hu_and_fov
from dicom_files import get_voxel_positions
from helpers import (
    ABDOMEN,
    LINEAR_ONLY,
    THORAX,
    build_bundle_component,
    build_registrar,
    for_each_bundle,
    get_config_path,
    get_mean_landmark_error,
    read_case_files,
    replace_scans,
    run_command,
)

METAL_OFFSET_MM = (0, 45, 0)
METAL_RADIUS_MM = 8
METAL_HU = 20000


def permute_axes(image):
    """Store `image` with its axes permuted and one reversed, without moving any voxel in LPS."""
    flipped = image.grid.index_to_lps @ create_affine(np.diag([1, 1, -1]), (0, 0, image.grid.shape[2] - 1))
    data = image.data.flip(4).permute(0, 1, 4, 2, 3).contiguous()
    return Volume(data, Grid(tuple(data.shape[2:]), flipped[:, [2, 0, 1, 3]]))


def crop_to_odd_shape(image):
    return image.crop(image.grid.get_subgrid((0, 0, 0), [size - 1 + size % 2 for size in image.grid.shape]))


def pad_corners(image, value):
    """Set the air outside the ellipse inscribed in each axial slice to the padding `value`."""
    offsets_mm = (get_voxel_positions(image.grid) - image.grid.center_lps)[..., :2]
    is_corner = torch.from_numpy(np.linalg.norm(2 * offsets_mm / image.grid.extent_mm[:2], axis=-1) > 1.05)
    return image.with_data(image.data.float().masked_fill(is_corner & (image.data < -990), value))


def create_sphere_mask(grid, center_lps, radius_mm):
    return torch.from_numpy(np.linalg.norm(get_voxel_positions(grid) - center_lps, axis=-1) < radius_mm)[None, None]


def add_metal(image):
    is_metal = create_sphere_mask(image.grid, image.grid.center_lps + METAL_OFFSET_MM, METAL_RADIUS_MM)
    return image.with_data(image.data.masked_fill(is_metal, METAL_HU))


def store_unsigned(image):
    return image.with_data(image.data + 1024)


def remove_calibration(image):
    return image.with_data((image.data + 1000) * 2.3 + 150)


def double_slice_thickness(image):
    size_x, size_y, size_z = image.grid.shape
    return image.with_data(image.data.float()).resample_to(image.grid.resize((size_x, size_y, size_z // 2)))


def move_moving_header(case, fixed_to_moving, rotation_degrees, shift_mm=0):
    """Move the moving scan and its points by changing only the header.

    Args:
        case: the case to change.
        fixed_to_moving: its linear registration, (4, 4), whose rotation is removed first.
        rotation_degrees: the rotation vector between the scans afterwards.
        shift_mm: the translation along each axis.
    """
    grid, points = case.moving.grid, case.moving.points
    rotation = Rotation.from_rotvec(rotation_degrees, degrees=True).as_matrix() @ fixed_to_moving[:3, :3].T
    matrix = create_affine_about_center(grid.center_lps, rotation, [shift_mm] * 3)
    return replace_scans(
        case,
        moving=Volume(case.moving.image.data, grid.apply_affine(matrix)),
        moving_points=replace(points, lps=transform_points(matrix, points.lps)),
    )


def compute_mean_landmark_error(field, case):
    return np.linalg.norm(field.map_points(case.fixed.points.lps) - case.moving.points.lps, axis=1).mean()


@pytest.fixture(scope="module")
def linear_pipeline():
    return build_registrar(THORAX, **LINEAR_ONLY, **{"inferer::uncertainty": None}).pipeline


@pytest.fixture(scope="module")
def reference(linear_pipeline, thorax):
    """The linear registration of the unchanged thorax phantom."""
    return linear_pipeline(thorax)


def assert_same_channels(pair, reference_pair, side, tolerance_hu, ignored_center_lps=None):
    """Assert that one `side` of two preprocessed pairs has the same tissue in its FOV, and the same intensities.

    `tolerance_hu` bounds the mean absolute difference, outside 20 mm around `ignored_center_lps`.
    """
    channels, expected_channels = getattr(pair, side), getattr(reference_pair, side)
    assert channels.data.isfinite().all() and 0 <= channels.data.min() <= channels.data.max() <= 1.001
    image, fov = split_fov(channels.resample_to(expected_channels.grid, padding="zeros").data)
    expected_image, expected_fov = split_fov(expected_channels.data)
    hu, expected_hu = pair.to_hu(image), reference_pair.to_hu(expected_image)
    is_compared = (fov > 0.5) & (expected_fov > 0.5)
    if ignored_center_lps is not None:
        is_compared &= ~create_sphere_mask(expected_channels.grid, ignored_center_lps, 20)
    is_interior = ~compute_box_max(expected_fov <= 0.5, 7)  # A padded scan's FOV is eroded by a few voxels.
    assert (fov > 0.5)[is_interior & (expected_hu > TISSUE_THRESHOLD_HU)].float().mean() > 0.99
    assert (expected_fov > 0.5)[(fov > 0.5) & (hu > TISSUE_THRESHOLD_HU)].float().mean() > 0.99
    assert (hu - expected_hu)[is_compared].abs().mean() < tolerance_hu


@pytest.mark.parametrize(
    ("convert", "tolerance_hu"),
    [
        pytest.param(permute_axes, 0.001, id="permuted axes"),
        pytest.param(crop_to_odd_shape, 3, id="odd shape"),
        pytest.param(partial(pad_corners, value=-2048), 2, id="padding -2048"),
        pytest.param(partial(pad_corners, value=-3024), 2, id="padding -3024"),
        pytest.param(partial(pad_corners, value=np.nan), 2, id="padding NaN"),
    ],
)
def test_the_storage_format_does_not_change_the_preprocessed_scans(
    thorax, linear_pipeline, reference, convert, tolerance_hu
):
    case = replace_scans(thorax, fixed=convert(thorax.fixed.image), moving=convert(thorax.moving.image))
    pair = linear_pipeline.preprocess(case).pair
    for side in ("fixed", "moving"):
        assert_same_channels(pair, reference.preprocessed.pair, side, tolerance_hu)


@pytest.mark.parametrize("convert", [store_unsigned, remove_calibration])
def test_the_intensity_scale_does_not_change_the_preprocessed_cbct(thorax, linear_pipeline, reference, convert):
    case = replace(thorax, moving=replace(thorax.moving, image=convert(thorax.moving.image)))
    pair = linear_pipeline(case).preprocessed.corrected_pair  # The shading correction completes the calibration.
    assert_same_channels(pair, reference.preprocessed.corrected_pair, "moving", tolerance_hu=10)


def test_metal_changes_the_preprocessed_cbct_only_locally(thorax, linear_pipeline, reference):
    case = replace(thorax, moving=replace(thorax.moving, image=add_metal(thorax.moving.image)))
    pair = linear_pipeline.preprocess(case).pair
    metal_center_lps = thorax.moving.grid.center_lps + METAL_OFFSET_MM
    assert_same_channels(pair, reference.preprocessed.pair, "moving", 0.001, metal_center_lps)


@pytest.mark.parametrize(
    ("rotation_degrees", "shift_mm"),
    [
        pytest.param((0, 10, 0), 0, id="couch rotation"),
        pytest.param((0, 0, -10), 0, id="roll"),
        pytest.param((5, -6, 6), 0, id="oblique"),
        pytest.param((0, 0, 0), 1500, id="distant origin"),
    ],
)
def test_the_header_pose_does_not_change_the_linear_registration(
    thorax, linear_pipeline, reference, rotation_degrees, shift_mm
):
    case = move_moving_header(thorax, reference.linear_field.linear, rotation_degrees, shift_mm)
    case = replace(case, fixed=thorax.fixed)  # Its preprocessing is cached.
    points_lps = thorax.fixed.points.lps
    errors_mm = np.linalg.norm(
        linear_pipeline(case).linear_field.map_points(points_lps) - case.moving.points.lps, axis=1
    )
    expected_mm = np.linalg.norm(reference.linear_field.map_points(points_lps) - thorax.moving.points.lps, axis=1)
    assert errors_mm == pytest.approx(expected_mm, abs=0.1)


def assert_accurate_registration(case, reference_result):
    """Register `case`, and assert that it is as accurate as `reference_result`, inverse consistent and not failed."""
    registrar = build_registrar(THORAX)
    registration = registrar.pipeline(case)
    forward, inverse = registration.transform.forward, registration.transform.inverse
    assert compute_mean_landmark_error(forward, case) < get_mean_landmark_error(reference_result) + 0.25

    points_lps = case.fixed.points.lps
    residual_mm = np.linalg.norm(inverse.map_points(forward.map_points(points_lps)) - points_lps, axis=1)
    indices = transform_points(forward.grid.lps_to_index, points_lps).round().astype(int)
    determinant = compute_jacobian_determinant(forward.deformation)[0, 0].numpy()[*indices.T]
    # Where the determinant is below 0.5, one moving voxel spans several cells of the field. Even the exact inverse,
    # sampled on that grid, then has a residual of 0.9 mm, so there the bound is half a voxel.
    assert (residual_mm < np.where(determinant > 0.5, 0.5, 1.25)).all()
    assert (determinant > 0.5).mean() > 0.98
    assert not registrar.quality_check(registration).failures


@pytest.mark.slow
def test_an_oblique_distant_uncalibrated_permuted_cbct_registers_as_accurately(thorax, thorax_result):
    case = replace_scans(
        thorax,
        fixed=permute_axes(crop_to_odd_shape(pad_corners(thorax.fixed.image, -3024))),
        moving=permute_axes(crop_to_odd_shape(remove_calibration(pad_corners(thorax.moving.image, np.nan)))),
    )
    linear = thorax_result.case_result.registration.linear_field.linear
    assert_accurate_registration(move_moving_header(case, linear, (5, -6, 6), 1500), thorax_result)


@pytest.mark.slow
def test_a_thick_slice_ct_and_a_cbct_with_metal_register_as_accurately(thorax, thorax_result):
    case = replace_scans(
        thorax, fixed=double_slice_thickness(thorax.fixed.image), moving=add_metal(thorax.moving.image)
    )
    assert_accurate_registration(case, thorax_result)


@pytest.mark.slow
def test_abdomen_accuracy_is_independent_of_file_format_label_grid_and_header(abdomen, abdomen_result, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    rotation = Rotation.from_rotvec((0, 10, 0), degrees=True).as_matrix()
    matrix = create_affine_about_center(np.zeros(3), rotation, (900, 0, -700))
    image = Volume(pad_corners(abdomen.moving.image, np.nan).data, abdomen.moving.grid.apply_affine(matrix))
    labels = Volume(abdomen.moving.labels.data, abdomen.moving.labels.grid.apply_affine(matrix))
    labels = labels.crop(labels.compute_bounding_box().pad(6))
    case = replace_scans(abdomen, moving=permute_axes(image), moving_labels=labels.with_data(labels.data.float()))
    files = write_case(tmp_path, case)
    for side, suffix in (("fixed", "mha"), ("moving", "nrrd")):
        converted_path = tmp_path / f"{side}.{suffix}"
        sitk.WriteImage(sitk.ReadImage(str(files[side])), str(converted_path))
        files[side] = converted_path
    result = ctreg.register(**files, bundle=ABDOMEN)
    assert result.metrics["after"]["dice"]["mean"] > abdomen_result.metrics["after"]["dice"]["mean"] - 0.015
    assert result.case_result.onto_fixed.labels.data.unique().tolist() == [0, 1, 2, 3, 5]
    assert result.warp_image(files["moving"]).isfinite().all()


@for_each_bundle
def test_training_rejects_an_unreadable_scan_before_the_first_epoch(bundle, coarse_abdomen, tmp_path):
    dataset_directory, output_directory = tmp_path / "data", tmp_path / "out"
    for patient in "abc":
        (dataset_directory / patient).mkdir(parents=True)
        write_image(dataset_directory / patient / "ct.nii.gz", permute_axes(coarse_abdomen.fixed.image))
        write_image(dataset_directory / patient / "labels.nii.gz", coarse_abdomen.fixed.labels)
    (dataset_directory / "c" / "ct.nii.gz").write_bytes(b"")
    with pytest.raises(ctreg.InputError, match="c/ct.nii.gz"):
        build_bundle_component(
            bundle, "train", "train::trainer", dataset_dir=dataset_directory, output_dir=output_directory
        ).run()
    assert [path.name for path in output_directory.iterdir()] == ["cache"]


@pytest.mark.slow
@pytest.mark.parametrize(("axis_size", "message"), [(30000, "the limit is"), (1000, "cut short")])
def test_a_header_with_a_huge_shape_is_rejected_under_a_memory_limit(tmp_path, axis_size, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape([axis_size] * 3)
    header.set_data_dtype(np.float64)
    header.set_qform(np.eye(4), "scanner")
    header["vox_offset"] = 352
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    options = "--fixed=huge.nii.gz", "--moving=huge.nii.gz", "--device=cpu"
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
    process = run_command(get_config_path(THORAX, "inference"), *options, cwd=tmp_path, preexec_fn=limit_memory)
    assert process.returncode == 1
    assert message in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_a_run_on_nifti_files_loads_no_itk_and_opens_no_connection(half_scale_phantom_files, tmp_path):
    fixed, moving = (str(half_scale_phantom_files[side]) for side in ("fixed", "moving"))
    script = f"""
import sys, ctreg
ctreg.register
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
ctreg.register({fixed!r}, {moving!r}, refine=False).save("out")
assert not [name for name in sys.modules if name.endswith("ITKCommonPython")]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("padding", [-2048, -3024])
@pytest.mark.parametrize("offset", [0, 1024])
def test_padding_that_was_interpolated_into_the_fov_edge_does_not_change_the_calibration(thorax, padding, offset):
    unpadded = thorax.moving.image.with_data(thorax.moving.image.data.float())
    finer_grid = unpadded.grid.resize(np.round(np.array(unpadded.grid.shape) * 1.3))

    def compute_hu(image):
        return compute_hu_and_fov(image.with_data(image.data + offset).resample_to(finer_grid), 4)[0].data

    hu, expected_hu = compute_hu(pad_corners(unpadded, padding)), compute_hu(unpadded)
    assert (hu - expected_hu)[expected_hu > -900].abs().median() < 10


@for_each_bundle
@pytest.mark.parametrize("max_value", [1, 255])
def test_a_normalized_scan_is_rejected_as_not_in_hounsfield_units(bundle, coarse_abdomen, max_value):
    image = coarse_abdomen.moving.image
    normalized = image.with_data((image.data.clamp(-125, 275) + 125) / 400 * max_value)
    with pytest.raises(ctreg.InputError, match="--fixed is not in Hounsfield units"):
        ctreg.register(to_meta_tensor(normalized), to_meta_tensor(image), bundle)


def test_a_label_map_without_geometry_is_rejected_even_inside_its_scan(abdomen):
    labels = Volume(abdomen.fixed.labels.data, Grid(abdomen.fixed.grid.shape, np.eye(4)[:, [2, 1, 0, 3]]))
    with pytest.raises(ctreg.InputError, match="no origin or spacing"):
        read_scan_labels(abdomen.fixed.grid.apply_affine(create_affine(shift=(50, 50, 130))), labels, "labels")


def test_the_summary_counts_points_outside_their_scan(half_scale_phantom_files, tmp_path):
    (tmp_path / "points.csv").write_text("0,0,40\n0,0,900\n0,0,-900")
    fixed, moving = (half_scale_phantom_files[side] for side in ("fixed", "moving"))
    result = ctreg.register(fixed, moving, fixed_points=tmp_path / "points.csv", **LINEAR_ONLY)
    assert "2 of the 3 fixed points lie outside their scan" in result.summary()


@pytest.fixture
def cbct_mask(half_scale_phantom, tmp_path):
    """The path and the tensor of a spherical mask on the grid of the half-scale CBCT."""
    scan = half_scale_phantom.moving
    mask = create_sphere_mask(scan.grid, scan.points.lps[0], 20)
    write_image(tmp_path / "mask.nii.gz", scan.image.with_data(mask.short()))
    return tmp_path / "mask.nii.gz", mask


def test_a_mask_on_the_cbct_grid_requires_its_side_option(half_scale_phantom_files, cbct_mask):
    with pytest.raises(ctreg.InputError, match="seems drawn on the moving scan; give --exclude_on moving"):
        read_case_files(half_scale_phantom_files, exclude=cbct_mask[0])


@pytest.mark.parametrize(("option", "keeps_inside"), [("exclude", False), ("region", True)])
def test_a_mask_on_the_cbct_limits_only_the_moving_fov(
    half_scale_phantom_files, linear_pipeline, cbct_mask, option, keeps_inside
):
    path, mask = cbct_mask
    case = read_case_files(half_scale_phantom_files, **{option: path, f"{option}_on": "Moving"})
    pair = linear_pipeline.preprocess(case).pair
    fov = pair.moving.resample_to(case.moving.grid).data[:, -1:]
    assert (fov[mask] > 0.5).float().mean() == pytest.approx(float(keeps_inside), abs=0.2)
    assert (fov[~mask].mean() > 0.3) == (not keeps_inside)
    assert torch.equal(pair.fixed.data, pair.unmasked.fixed.data)
