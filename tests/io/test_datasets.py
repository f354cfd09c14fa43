"""Finding the cases of a data set in tables, data lists and directories."""

import json

import numpy as np
import pytest

from ctreg import InputError
from ctreg.io.datasets import find_cases, to_directory_name
from ctreg.io.fraction_list import read_fraction_list


def find_listed_files(tmp_path, text, name="cases.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    cases = find_cases(tmp_path / name, **options)
    return {
        case: {role: path.relative_to(tmp_path).as_posix() for role, path in entry.files.items()}
        for case, entry in cases.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        'case,fixed,moving\n007,a/ct.nii,"é, 1.nii"\n',
        "\ufeffCase ID;CT;CBCT;Remark\r\n007;a\\ct.nii;é, 1.nii;ok\r\n;;;\r\n",
        "Study of May, by fixed site\n\nMOVING\tName\tFixed (path)\né, 1.nii\t007\t a/ct.nii \n\n",
        "sep=;\ncase;fixed;moving;fixed_labels\n007;a/ct.nii;é, 1.nii;\ncase;fixed;moving;fixed_labels\n",
    ],
)
def test_table_dialects_give_the_same_cases(tmp_path, text):
    assert find_listed_files(tmp_path, text) == {"007": {"fixed": "a/ct.nii", "moving": "é, 1.nii"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.nii,b.nii", "no header row"),
        ("fixed,moving\n", "no rows"),
        ("ct,cbct,rtstruct\na,b,c", "unknown column 'rtstruct'; did you mean fixed_structures"),
        ("ct,cbct,Moving lables\na,b,c", "did you mean moving_labels"),
        ("ct,cbct,\na,b,c", "line 2 has 'c' in a column without a title"),
        ("fixed,ct\na,b", "two columns for fixed"),
        ("fixed,moving\na, 1.nii,b.nii", "line 2 has more cells"),
        ("case,fixed\na/b,x\nA:B,y", "would share a directory"),
        ("case,fixed\na,x\nb,", "line 3 names no file"),
    ],
)
def test_an_ambiguous_table_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=f"cases.csv .*{message}"):
        find_listed_files(tmp_path, text)


def test_random_text_gives_safe_directory_names_or_a_single_line_error(tmp_path):
    rng = np.random.default_rng(0)
    accepted_count = 0
    for _ in range(500):
        header = rng.choice(["case,fixed,moving\n", "moving,dose,weight\n", ""], p=[0.5, 0.3, 0.2])
        text = header + "".join(rng.choice([*',,,;\n"/.\\#1 \0', "..", "a"], rng.integers(14)))
        path = tmp_path / "list.csv"
        path.write_text(text)
        for read_list in (find_cases, read_fraction_list):
            try:
                entries = read_list(path)
            except InputError as error:
                assert "\n" not in str(error) and str(path) in str(error)
                continue
            accepted_count += 1
            assert read_list is read_fraction_list or all(
                (tmp_path / to_directory_name(name)).resolve().parent == tmp_path for name in entries
            )
    assert accepted_count


def test_rows_with_one_fixed_scan_or_patient_id_are_one_patient(tmp_path):
    (tmp_path / "a.csv").write_text("fixed,moving\nct1,day1\nct1,day2\nct2,day3")
    (tmp_path / "b.csv").write_text("patient,fixed\nP1,ct1\np1,replan\nP2,ct2")
    for name in ("a.csv", "b.csv"):
        first, second, third = (entry.patient for entry in find_cases(tmp_path / name).values())
        assert first == second != third


def test_file_roles_are_case_insensitive_and_unique(tmp_path):
    for name in ("a/CT.nii.gz", "a/Cbct.MHA", "a/notes.txt", "a/._CT.nii.gz", "b.nrrd"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    roles = {name: sorted(entry.files) for name, entry in find_cases(tmp_path).items()}
    assert roles == {"a": ["fixed", "moving"], "b": ["fixed"]}
    (tmp_path / "a" / "fixed.nii").touch()
    with pytest.raises(InputError, match="both the fixed file"):
        find_cases(tmp_path)


def test_a_decathlon_list_gives_one_case_per_image(tmp_path):
    document = {
        "training": [{"image": "./imagesTr/a_1.nii.gz", "label": "./labelsTr/a_1.nii.gz"}],
        "test": ["./b.nii.gz"],
    }
    expected = {"a_1": {"fixed": "imagesTr/a_1.nii.gz", "fixed_labels": "labelsTr/a_1.nii.gz"}}
    assert find_listed_files(tmp_path, json.dumps(document), "dataset.json") == expected | {"b": {"fixed": "b.nii.gz"}}
    assert list(find_cases(tmp_path, training=True)) == ["a_1"]


def test_a_learn2reg_list_gives_its_validation_or_training_pairs(tmp_path):
    def format_scan_path(patient, number, directory="imagesTr"):
        return f"{directory}/Task_{patient:04}_{number:04}.nii.gz"

    document = {
        "training": [
            {"image": format_scan_path(patient, number), "label": format_scan_path(patient, number, "labelsTr")}
            for patient in (1, 2)
            for number in (0, 1)
        ],
        "training_paired_images": [
            {"fixed": format_scan_path(1, 0), "moving": format_scan_path(1, number)} for number in (1, 2)
        ],
        "registration_val": [{"fixed": format_scan_path(1, 0), "moving": format_scan_path(2, 0)}],
    }
    cases = find_listed_files(tmp_path, json.dumps(document), "Task_dataset.json")
    assert cases["0001_0000_0002_0000"]["moving_labels"] == format_scan_path(2, 0, "labelsTr") and len(cases) == 1
    pairs = find_cases(tmp_path, training=True)
    assert {name: entry.patient for name, entry in pairs.items()} == dict.fromkeys(
        ["0001_0001", "0001_0000_0001_0002"], "Task_0001"
    )


def test_a_fraction_list_rejects_a_misspelled_weight_column(tmp_path):
    (tmp_path / "list.csv").write_text("cbct,dose,wieght\n.,.,0.2")
    with pytest.raises(InputError, match="unknown column 'wieght'; did you mean weight"):
        read_fraction_list(tmp_path / "list.csv")
