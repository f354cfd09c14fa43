"""The inference run on one pair, from Python and as a command."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import ctreg
import ctreg_rcn.example
from ctreg.geometry.volume import Volume
from ctreg.io.cases import write_case
from ctreg.io.points import read_points
from ctreg.simulation.motion import sample_affine
from helpers import (
    ABDOMEN,
    THORAX,
    build_registrar,
    create_case_from_volumes,
    for_each_bundle,
    get_config_path,
    list_output_files,
    read_itk_transform,
    replace_scans,
    run_command,
    run_job,
    scale_case,
)


def create_oblique_anisotropic_scan(scan, seed):
    grid = scan.grid.resize(np.array(scan.grid.shape) // (1.3, 1.1, 1.7))
    resampled = scan.with_data(scan.data.float()).resample_to(grid)
    return Volume(resampled.data, grid.apply_affine(sample_affine(np.random.default_rng(seed), grid.center_lps, 4, 0)))


@pytest.fixture(scope="module")
def oblique_output(half_scale_phantom, tmp_path_factory):
    """A directory with the files of an oblique, anisotropic thorax pair, and the outputs of its registration."""
    directory = tmp_path_factory.mktemp("oblique_output")
    fixed = create_oblique_anisotropic_scan(half_scale_phantom.fixed.image, 0)
    moving = create_oblique_anisotropic_scan(half_scale_phantom.moving.image, 1)
    files = write_case(directory, replace_scans(half_scale_phantom, fixed=fixed, moving=moving))
    ctreg.register(**files, network=False).save(directory)
    return directory


@pytest.fixture(scope="module")
def half_scale_abdomen():
    return scale_case(ctreg_rcn.example.phantom_case(spacing_mm=6), 0.5)


def test_itk_reproduces_the_warped_scan_on_oblique_anisotropic_grids(oblique_output):
    fixed, moving, warped = (
        sitk.ReadImage(str(oblique_output / f"{name}.nii.gz")) for name in ("fixed", "moving", "warped")
    )
    transform = read_itk_transform(oblique_output / "displacement.nii.gz")
    expected = sitk.Resample(moving, fixed, transform, sitk.sitkLinear, float(sitk.GetArrayViewFromImage(moving).min()))
    assert np.isclose(sitk.GetArrayFromImage(expected), sitk.GetArrayFromImage(warped), atol=0.5).mean() > 0.9999


@pytest.mark.parametrize(
    ("side", "other_side", "field_name"),
    [("fixed", "moving", "displacement"), ("moving", "fixed", "inverse_displacement")],
)
def test_itk_reproduces_the_propagated_points(half_scale_phantom, oblique_output, side, other_side, field_name):
    transform = read_itk_transform(oblique_output / f"{field_name}.nii.gz")
    expected_lps = [transform.TransformPoint(point) for point in getattr(half_scale_phantom, side).points.lps]
    assert np.allclose(read_points(oblique_output / f"{side}_points_on_{other_side}.csv").lps, expected_lps, atol=2e-3)


@for_each_bundle
def test_registering_a_scan_with_itself_gives_the_identity(bundle, half_scale_phantom, half_scale_abdomen):
    scan = (half_scale_phantom if bundle == THORAX else half_scale_abdomen).fixed
    case = create_case_from_volumes(scan.image, scan.image, scan.labels, scan.labels)
    assert build_registrar(bundle).pipeline(case).transform.forward.compute_displacement_lps().abs().max() < 0.1


def test_a_second_result_removes_all_outputs_of_the_first(oblique_output, abdomen_result, tmp_path):
    ctreg.Result.load(oblique_output).save(tmp_path)
    (tmp_path / "notes.txt").touch()
    abdomen_result.save(tmp_path)
    image_names = [
        "displacement",
        "inverse_displacement",
        "warped",
        "view_of_fixed",
        "view_of_moving",
        "found_organs_of_fixed",
        "found_organs_of_moving",
        "moving_labels_on_fixed",
        "fixed_labels_on_moving",
    ]
    expected_names = {"notes.txt", "metrics.json", "report.html", *(f"{name}.nii.gz" for name in image_names)}
    assert set(list_output_files(tmp_path)) == expected_names


def test_an_input_is_never_overwritten(half_scale_phantom_files, tmp_path):
    moving_path = shutil.copy(half_scale_phantom_files["moving"], tmp_path / "warped.nii.gz")
    with pytest.raises(ctreg.InputError, match="would be overwritten"):
        run_job(THORAX, fixed=half_scale_phantom_files["fixed"], moving=moving_path, output_dir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bundle": "lung"}, "no bundle lung"),
        ({"refin": False}, "did you mean --refine"),
        ({"refine": "maybe"}, "True or False"),
        ({"device": "gpu"}, "--device gpu"),
    ],
)
def test_register_names_an_invalid_option(half_scale_phantom_files, options, message):
    with pytest.raises(ctreg.InputError, match=message):
        ctreg.register(half_scale_phantom_files["fixed"], half_scale_phantom_files["moving"], **options)


@pytest.mark.slow
def test_the_command_parses_paths_and_booleans_literally(half_scale_phantom_files, tmp_path):
    shutil.copy(half_scale_phantom_files["fixed"], tmp_path / "é #1, a.nii.gz")
    scans = ["--fixed", "é #1, a.nii.gz", "--moving", half_scale_phantom_files["moving"]]
    options = ["--output_dir=2024.10", "--refine", "false"]
    process = run_command(get_config_path(THORAX, "inference"), *scans, *options, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    seconds = json.loads((tmp_path / "2024.10" / "metrics.json").read_text())["seconds"]
    assert "refine" not in seconds and seconds["registration"] > seconds["network"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fixed", "a.nii", "--moving", "b.nii"], "{}/a.nii does not exist"),
        (["--movng", "b.nii"], "there is no option --movng; did you mean --moving?"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, options, message):
    process = run_command(get_config_path(ABDOMEN, "inference"), *options, cwd=tmp_path)
    monai_log_words = ("parsing config_file", "create_workflow")
    lines = [line for line in process.stderr.splitlines() if not any(words in line for words in monai_log_words)]
    assert (process.returncode, lines, list(tmp_path.iterdir())) == (1, [f"error: {message.format(tmp_path)}"], [])


@pytest.mark.slow
def test_help_lists_the_options_and_writes_nothing(tmp_path):
    process = run_command(get_config_path(THORAX, "train"), "--help", run_id="training", cwd=tmp_path)
    assert process.returncode == 0 and "--max_epochs" in process.stdout and not list(tmp_path.iterdir())
