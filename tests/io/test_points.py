"""Point lists: tables, 3D Slicer's files and elastix's files."""

import json

import numpy as np
import pytest
import SimpleITK as sitk

from ctreg import InputError
from ctreg.data.points import Points
from ctreg.io.images import read_image, write_image
from ctreg.io.points import read_points, write_points
from helpers import create_random_grid, create_random_volume

EXPECTED_LPS = [[1.5, -2, 30], [4, 5.25, -6]]


def parse_points(tmp_path, text, name="p.csv", grid=None):
    (tmp_path / name).write_bytes(text.encode())
    return read_points(tmp_path / name, grid)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 30\n4 5.25 -6",
        "1.5, -2, 3e1\r\n\r\n4, 5.25, -6\r\n,,\r\n",
        "\ufeffX;Y;Z\n1,5;-2;30\n4;5,25;-6\n",
        "1,5 -2 30\n4 5,25 -6",
        "Landmarks of day 3\n\nx (mm)\ty (mm)\tz (mm)\n1.5\t-2\t30\n4\t5.25\t-6",
        'id,z,x,y,remark\n1,30,1.5,-2,"a, b"\n2,-6,4,5.25,',
        "carina,1.5,-2,30\nleft apex,4,5.25,-6",
        "# x y z\n1.5 \u22122 30\n# a remark\n4 5.25 -6",
        "name,x,y,z\n,mm,mm,mm\na; b,1.5,-2,30\nc,4,5.25,-6",
        "pos_z,pos_y,pos_x\n30,-2,1.5\n-6,5.25,4",
        "PosX;PosY;PosZ\n1.5;-2;30\n4;5.25;-6",
        "x_ras,y_ras,z_ras\n-1.5,2,30\n-4,-5.25,-6",
        "X (LPS mm),Y (LPS mm),Z (LPS mm)\n1.5,-2,30\n4,5.25,-6",
        "2024\nx y z\n1.5 -2 30\n4 5.25 -6",
        "My three landmarks\n1.5 -2 30\n4 5.25 -6",
        "R,A,S\n-1.5,2,30\n-4,-5.25,-6",
        "point\n2\n1.5 -2 30\n4 5.25 -6",
        'x,y,z\n"1,5",-2,30\n4,"5,25",-6',
    ],
)
def test_table_dialects_give_the_same_points(tmp_path, text):
    assert parse_points(tmp_path, text).lps.tolist() == EXPECTED_LPS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no points"),
        ("1 2 3\n4 5", "line 2"),
        ("1 x 3\n4 5 6", "line 1"),
        ("1 2 3\n4 nan 6", "line 2"),
        ("1,5,2,5,3,5", "line 1"),
        ("1 10 20 30", "name these x, y and z"),
        ("index\n1\n1 2 3", "not LPS"),
        ("a,1,2,3\nTotal,1,2,3", "line 2 looks like a summary"),
        ("i,j,k\n1,2,3", "line 1 .*--points_in_voxels"),
        ("# i j k\n1 2 3", "not LPS"),
        ("slice row col\n1 2 3", "not LPS"),
        ("x_vox,y_vox,z_vox\n1,2,3", "not LPS"),
        ("x (m),y (m),z (m)\n1,2,3", "not LPS"),
        ("x,y,z\ncm,cm,cm\n1,2,3", "not LPS"),
        ("x_lpi,y_lpi,z_lpi\n1,2,3", "not LPS"),
        ("left;up;back\n1;2;3", "not LPS"),
        ("2\n1 2 3\n4 5 6", "line 1 holds only a count"),
        ("# RAS\n1 2 3", "not LPS"),
        ("point\n2\n1 2 3", "announces 2 points"),
        ("1 2 1e999", "not a position"),
    ],
)
def test_an_ambiguous_table_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=f"p.csv .*{message}"):
        parse_points(tmp_path, text)


def test_points_survive_a_round_trip_with_formulas_escaped(tmp_path):
    write_points(tmp_path / "p.csv", Points(np.array(EXPECTED_LPS), ["=SUM(A1)", "a; b, 1 2 3"]))
    reread = read_points(tmp_path / "p.csv")
    assert reread.lps.tolist() == EXPECTED_LPS and reread.names == ["'=SUM(A1)", "a; b, 1 2 3"]


def test_random_text_gives_finite_points_or_an_input_error(tmp_path):
    rng, accepted_count = np.random.default_rng(0), 0
    for _ in range(500):
        text = "".join(rng.choice([*'1 2 3,;.\t\n"-e#xyz', "1 2 3\n"], rng.integers(12)))
        try:
            points = parse_points(tmp_path, text)
        except InputError:
            continue
        accepted_count += 1
        assert points.lps.shape[1] == 3 and np.isfinite(points.lps).all()
    assert accepted_count


def format_markups(system, positions, **point):
    points = [{"label": f"F-{index}", "position": position} | point for index, position in enumerate(positions)]
    return json.dumps({"markups": [{"type": "Fiducial", "coordinateSystem": system, "controlPoints": points}]})


def format_fcsv(system, positions):
    header = f"# Markups fiducial file version = 5.2\n# CoordinateSystem = {system}\n"
    header += "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    return header + "".join(
        f"{index + 1},{x},{y},{z},0,0,0,1,1,1,0,F-{index},,,2,0\n" for index, (x, y, z) in enumerate(positions)
    )


EXPECTED_RAS = (np.array(EXPECTED_LPS) * (-1, -1, 1)).tolist()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.mrk.json", format_markups("LPS", EXPECTED_LPS)),
        ("p.mrk.json", format_markups("RAS", EXPECTED_RAS)),
        ("p.fcsv", format_fcsv("LPS", EXPECTED_LPS)),
        ("p.fcsv", format_fcsv("RAS", EXPECTED_RAS)),
        ("p.FCSV", format_fcsv("0", EXPECTED_RAS)),
    ],
)
def test_slicer_files_are_converted_to_lps(tmp_path, name, text):
    points = parse_points(tmp_path, text, name)
    assert points.lps.tolist() == EXPECTED_LPS and points.names == ["F-0", "F-1"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", format_markups("LPS", EXPECTED_LPS, positionStatus="undefined"), "not placed"),
        ("p.fcsv", format_fcsv("2", EXPECTED_LPS), "coordinate system 2"),
        ("p.json", "{", "cannot be read"),
    ],
)
def test_slicer_files_without_valid_positions_are_rejected(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        parse_points(tmp_path, text, name)


def test_voxel_indices_follow_the_itk_convention(tmp_path):
    rng = np.random.default_rng(0)
    write_image(tmp_path / "scan.nii.gz", create_random_volume(rng, create_random_grid(rng)))
    points = parse_points(tmp_path, "index\n1\n3 10.5 20\n", "p.txt", read_image(tmp_path / "scan.nii.gz").grid)
    (tmp_path / "table.csv").write_text("k,j,i\n20,10.5,3")
    assert np.allclose(
        read_points(tmp_path / "table.csv", read_image(tmp_path / "scan.nii.gz").grid, True).lps, points.lps
    )
    expected = sitk.ReadImage(str(tmp_path / "scan.nii.gz")).TransformContinuousIndexToPhysicalPoint((3, 10.5, 20))
    assert np.allclose(points.lps, [expected], atol=1e-3)


def test_transformix_output_points_are_read(tmp_path):
    lines = [
        f"Point\t0\t; InputPoint = [ 0 0 0 ]\t; OutputPoint = [ {x} {y} {z} ]\t; Deformation = [ 1 1 1 ]"
        for x, y, z in EXPECTED_LPS
    ]
    assert parse_points(tmp_path, "\n".join(lines), "outputpoints.txt").lps.tolist() == EXPECTED_LPS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name,x,y,z\n"Left\napex",1,2,3', "line 2 has a quoted cell with a line break"),
        ("Left apex 1 2 3\nCarina 4 5 6", "line 1 may be a point or a title"),
    ],
)
def test_the_first_point_is_never_skipped_as_a_title(tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_points(tmp_path / "points.csv")
