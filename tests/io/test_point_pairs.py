"""Points are paired by name where both lists have names."""

import shutil

import numpy as np
import pytest

from ctreg import InputError, Result
from ctreg.data.point_pairs import check_points_on_scans, pair_points
from ctreg.data.points import Points
from ctreg.geometry.grid import Grid
from ctreg.io.points import read_points, write_points
from ctreg_vxmpp.constraints import create_user_constraints
from helpers import RELEASED, read_case_files, sample_inner_points


def create_points(names, count=3):
    """Return points whose x coordinate is their row index."""
    return Points(np.outer(range(len(names) if names else count), (1.0, 0, 0)), names)


@pytest.mark.parametrize(
    ("fixed_names", "moving_names", "expected_rows"),
    [
        (["a", "b", "c"], ["c", "a", "b"], [1, 2, 0]),
        (["Left apex", "P01", "a"], ["A", "p1", "left_apex"], [2, 1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["F-1", "F-2"], ["F-2", "F-1"], [1, 0]),
        (["F-1", "F-2"], ["F_1-1", "F_1-2"], [0, 1]),
        (["seed", "seed", ""], ["seed", "seed", ""], [0, 1, 2]),
        (["c", "b", "a"], None, [0, 1, 2]),
        (None, None, [0, 1, 2]),
    ],
)
def test_points_are_paired_by_normalized_name_or_by_row(fixed_names, moving_names, expected_rows):
    assert pair_points(create_points(fixed_names), create_points(moving_names))[1][:, 0].tolist() == expected_rows


@pytest.mark.parametrize(
    ("fixed_names", "moving_names", "message"),
    [
        (["a", "b"], ["a", "c"], "only the fixed list has 'b', and only the moving list has 'c'"),
        (["a", "b"], ["a"], "only the fixed list has 'b'"),
        (["F-1", "F-3"], ["M-1", "M-2"], "only the fixed list has 'F-1', 'F-3'"),
        (["a", "a", "b"], ["a", "b", "a"], "several points named 'a'"),
        (["a", "b"], None, "has 2 points but .* 3 points"),
    ],
)
def test_points_without_a_counterpart_are_rejected(fixed_names, moving_names, message):
    with pytest.raises(InputError, match=message):
        pair_points(create_points(fixed_names), create_points(moving_names))


@pytest.mark.parametrize("title", ["Landmark", "Point name", "point_id", "Marker", "No.", "Point"])
def test_the_name_column_is_recognized(tmp_path, title):
    (tmp_path / "points.csv").write_text(f"Patient ID,{title},x,y,z\nP1,apex,1,2,3\n")
    assert read_points(tmp_path / "points.csv").names == ["apex"]


def test_guiding_points_are_paired_by_name(coarse_phantom, coarse_phantom_files, tmp_path):
    names = ["a", "b", "c"]
    fixed_lps, moving_lps = (scan.points.lps[:3].round(4) for scan in (coarse_phantom.fixed, coarse_phantom.moving))
    files = {"fixed_points": tmp_path / "fixed.csv", "moving_points": tmp_path / "moving.csv"}
    write_points(files["fixed_points"], Points(fixed_lps, names))
    write_points(files["moving_points"], Points(moving_lps[::-1], names[::-1]))
    case = read_case_files(coarse_phantom_files | files, steer="points")
    assert np.allclose(create_user_constraints(case).points, (fixed_lps, moving_lps))


def test_scored_points_are_paired_by_name(tmp_path):
    result = Result.load(shutil.copytree(RELEASED / "registration_with_fields", tmp_path / "result"))
    rng = np.random.default_rng(0)
    fixed_lps = sample_inner_points(rng, result.transform.forward.grid, 20)
    errors = rng.normal(size=fixed_lps.shape)
    moving_lps = result.warp_points(fixed_lps, onto="moving") + errors
    names = [f"p{index}" for index in range(len(fixed_lps))]
    write_points(tmp_path / "fixed.csv", Points(fixed_lps, names))
    write_points(tmp_path / "moving.csv", Points(moving_lps[::-1], names[::-1]))
    scores = result.score(points=(tmp_path / "fixed.csv", tmp_path / "moving.csv"))["landmark_error_mm"]
    assert scores == pytest.approx(result.score(points=(fixed_lps, moving_lps))["landmark_error_mm"], abs=1e-3)
    assert scores["mean"] == pytest.approx(np.linalg.norm(errors, axis=1).mean(), abs=1e-3)


def test_points_in_another_coordinate_system_are_not_scored():
    grids, points = [Grid.from_center((9, 9, 9), 1)] * 2, create_points(None, 4)
    check_points_on_scans((points, Points(4 * points.lps)), grids)
    with pytest.raises(InputError, match="100% of the fixed and 0% of the moving points lie inside"):
        check_points_on_scans((points, Points(points.lps + 100)), grids)
