"""Image and DVF files, compared with SimpleITK as an independent reader and writer."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from ctreg import InputError
from ctreg.io.images import read_field, read_image, read_labels, write_field, write_image, write_learn2reg_field
from ctreg.ops.affine import create_affine, transform_points
from ctreg.transforms.warping import warp_image, warp_labels
from helpers import (
    create_random_field,
    create_random_grid,
    create_random_volume,
    for_each_seed,
    read_itk_transform,
    sample_inner_points,
)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "mha", "nrrd"])
def test_voxels_and_geometry_survive_a_round_trip_through_itk(tmp_path, suffix):
    rng = np.random.default_rng(0)
    volume = create_random_volume(rng, create_random_grid(rng))
    write_image(tmp_path / "ctreg.nii.gz", volume)
    image = sitk.ReadImage(str(tmp_path / "ctreg.nii.gz"))
    assert np.allclose(
        image.TransformIndexToPhysicalPoint((3, 5, 7)),
        transform_points(volume.grid.index_to_lps, np.array([7, 5, 3])),
        atol=1e-3,
    )
    sitk.WriteImage(image, str(tmp_path / f"itk.{suffix}"))
    reread = read_image(tmp_path / f"itk.{suffix}")
    assert torch.equal(reread.data, volume.data)
    assert np.allclose(reread.grid.index_to_lps, volume.grid.index_to_lps, atol=1e-3)


@for_each_seed
def test_itk_reproduces_warped_images_labels_and_points_from_a_written_dvf(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(
        "ctreg.transforms.warping.MAX_NEAREST_UPSAMPLING", np.inf
    )  # ITK does not smooth labels on a finer grid.
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng))
    moving = create_random_volume(rng, create_random_grid(rng))
    labels = moving.with_data((moving.data.abs() * 2).short() * 7)
    write_field(tmp_path / "field.nii.gz", field)
    transform, reference = read_itk_transform(tmp_path / "field.nii.gz"), sitk.ReadImage(str(tmp_path / "field.nii.gz"))
    for volume, warp, mode, outside in (
        (moving, warp_image, sitk.sitkLinear, moving.data.min()),
        (labels, warp_labels, sitk.sitkNearestNeighbor, 0),
    ):
        write_image(tmp_path / "moving.nii.gz", volume)
        expected = sitk.Resample(
            sitk.ReadImage(str(tmp_path / "moving.nii.gz")), reference, transform, mode, float(outside)
        )
        assert np.isclose(warp(field, volume).data[0, 0], sitk.GetArrayFromImage(expected), atol=2e-3).mean() > 0.9995
    points = sample_inner_points(rng, field.grid)
    assert np.allclose(field.map_points(points), [transform.TransformPoint(point) for point in points], atol=1e-3)


@for_each_seed
def test_a_dvf_is_read_as_itk_reads_it_under_either_intent(tmp_path, seed):
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng))
    points = sample_inner_points(rng, field.grid)
    lps_path, ras_path = tmp_path / "lps.nii.gz", tmp_path / "ras.nii.gz"
    write_field(lps_path, field)
    assert np.allclose(read_field(lps_path).map_points(points), field.map_points(points), atol=1e-3)
    image = nibabel.load(lps_path)
    image.header.set_intent("displacement vector")
    nibabel.save(image, ras_path)
    transform = read_itk_transform(ras_path)
    expected = [transform.TransformPoint(point) for point in points]
    assert np.allclose(read_field(ras_path).map_points(points), expected, atol=1e-3)


@for_each_seed
def test_a_learn2reg_dvf_maps_fixed_to_moving_array_indices(tmp_path, seed):
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng))
    moving = create_random_volume(rng, create_random_grid(rng))
    write_learn2reg_field(tmp_path / "dvf.nii.gz", field, moving.grid)
    write_image(tmp_path / "moving.nii.gz", moving)
    dvf_image, moving_image = nibabel.load(tmp_path / "dvf.nii.gz"), nibabel.load(tmp_path / "moving.nii.gz")
    ras_to_lps = np.diag([-1, -1, 1, 1])
    index = np.array([5, 9, 14])
    fixed_lps = transform_points(ras_to_lps @ dvf_image.affine, index)
    moving_lps = transform_points(ras_to_lps @ moving_image.affine, index + dvf_image.get_fdata()[*index])
    assert np.allclose(moving_lps, field.map_points(fixed_lps[None]), atol=2e-3)


def write_nifti(path, array, spacing=2.0):
    nibabel.Nifti1Image(array, np.diag([spacing] * 3 + [1])).to_filename(path)
    return path


def test_a_singleton_axis_is_dropped_and_the_rescale_is_applied(tmp_path):
    values = np.random.default_rng(0).uniform(-1000, 1000, (10, 11, 12, 1))
    image = nibabel.Nifti1Image(values, np.diag([2, 2, 2, 1]), dtype=np.uint16)
    image.to_filename(tmp_path / "a.nii.gz")
    assert np.allclose(read_image(tmp_path / "a.nii.gz").data[0, 0], values[..., 0].T, atol=0.05)


@pytest.mark.parametrize(
    ("shape", "spacing", "message"),
    [
        ((20, 20, 1), 2, "single slice"),
        ((20, 20, 20, 2), 2, "4D"),
        ((20, 20, 20), 0.002, "spacing"),
        ((20, 20, 20), 900, "spacing"),
    ],
)
def test_an_unusable_shape_or_spacing_is_rejected(tmp_path, shape, spacing, message):
    with pytest.raises(InputError, match=f"a.nii .*{message}"):
        read_image(write_nifti(tmp_path / "a.nii", np.zeros(shape, np.int16), spacing))


def test_an_oversized_header_is_rejected_before_reading_voxels(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(InputError, match="the limit is"):
        read_image(tmp_path / "a.nii")


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.nrrd"])
@pytest.mark.parametrize("kept_ratio", [0, 0.5])
def test_a_truncated_file_is_rejected_with_a_single_line_error(tmp_path, name, kept_ratio):
    path = tmp_path / name
    sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(0).random((20, 20, 20))), str(path))
    path.write_bytes(path.read_bytes()[: int(kept_ratio * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} (cannot be read|is cut short)") as raised:
        read_image(path)
    assert "\n" not in str(raised.value)


def test_floating_point_labels_must_be_integral(tmp_path):
    assert read_labels(write_nifti(tmp_path / "a.nii", np.full((9, 9, 9), 70000.0))).data.unique().tolist() == [70000]
    with pytest.raises(InputError, match="whole numbers"):
        read_labels(write_nifti(tmp_path / "b.nii", np.full((9, 9, 9), 0.5)))


@pytest.mark.parametrize("sform_code", [0, 1, 2, 4])
@pytest.mark.parametrize("qform_code", [0, 1, 2])
@pytest.mark.parametrize(
    "sform_factor", [np.eye(3)[[1, 0, 2]], np.diag([1, 1.2, 1]), [[1, 0.2, 0], [0, 1, 0], [0, 0, 1]]]
)
def test_the_nifti_affine_agrees_with_itk_or_the_file_is_rejected(tmp_path, sform_code, qform_code, sform_factor):
    image = nibabel.Nifti1Image(np.zeros((9, 10, 11), np.int16), None)
    qform = create_affine(3 * np.diag([1, -1, 1]), (5, 6, 7))
    image.set_qform(qform, qform_code)
    image.set_sform(qform @ create_affine(sform_factor, (10, 0, 0)), sform_code)
    image.to_filename(path := tmp_path / "a.nii")
    is_permutation, is_scaling = np.trace(sform_factor) == 1, np.trace(sform_factor) > 3
    if (not qform_code and not (sform_code and is_permutation)) or (sform_code == 1 and is_scaling):
        with pytest.raises(InputError, match="neither a qform nor an sform|in pixdim but|sheared"):
            read_image(path)
    else:
        expected = sitk.ReadImage(str(path)).TransformIndexToPhysicalPoint((3, 5, 7))
        assert np.allclose(
            transform_points(read_image(path).grid.index_to_lps, np.array([7, 5, 3])), expected, atol=1e-3
        )


def test_an_intercept_with_a_zero_slope_is_applied_as_in_itk(tmp_path):
    content = bytearray(write_nifti(tmp_path / "a.nii", np.full((9, 9, 9), 24, np.int16)).read_bytes())
    content[112:120] = np.array([0, -1024], "<f4").tobytes()
    (tmp_path / "a.nii").write_bytes(content)
    assert read_image(tmp_path / "a.nii").data.max() == sitk.ReadImage(str(tmp_path / "a.nii"))[0, 0, 0] == -1000


@pytest.mark.parametrize("suffix", ["mha", "nrrd"])
@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "i4", "u4", "i8", "u8"])
def test_labels_of_every_integer_type_are_read_exactly(tmp_path, suffix, dtype):
    values = (np.arange(20**3).reshape(20, 20, 20) % min(np.iinfo(dtype).max, 70000)).astype(dtype)
    sitk.WriteImage(sitk.GetImageFromArray(values), str(tmp_path / f"a.{suffix}"))
    assert np.array_equal(read_labels(tmp_path / f"a.{suffix}").data[0, 0], values)
