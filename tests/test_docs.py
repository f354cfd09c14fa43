"""Every code block of the docs runs, in order, and every link in them resolves.

The reference pages run on small phantoms under the file names that they use. The walk-throughs create their own
data, at the documented size, because their numbers are checked.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from ctreg.cli.process import keep_freed_memory
from ctreg.io.cases import write_case
from ctreg.io.images import write_image
from ctreg.io.points import write_points
from ctreg_vxmpp import commission, known_motion
from ctreg_vxmpp.simulated_course import PHANTOM_FRACTIONS, write_fraction, write_phantom_plan
from dicom_files import create_slice_grid, write_rtdose
from experiments import arms
from helpers import ROOT, THORAX, run_with_torchrun

SHORT_TRAINING_OPTIONS = ["--max_epochs=1", "--pairs_per_epoch=2"]
SMALL_TRAINING_OPTIONS = [
    *SHORT_TRAINING_OPTIONS,
    "--validation_pairs=1",
    "--settings::passes_mm=[12]",
    "--settings::volume=[32,24,24]",
]
SKIPPED_PROGRAMS = ("make", "pip")
SKIPPED_MODULES = ("experiments",)
"""The documented experiments take over an hour. A reduced one has a separate test."""

INPUT_FILE_BY_LANGUAGE = {"text": "goals.txt", "csv": "fractions.csv"}
"""The file that a page's commands expect a code block of that language in."""

OUTPUTS_BY_PAGES = {
    ("README.md", "docs/coordinates.md"): ["out/report.html"],
    ("docs/usage.md",): ["segmented/fixed_labels_on_moving.nii.gz", "many/case_1/metrics.json", "back/metrics.json"],
    ("docs/radiotherapy.md",): ["today/registration.dcm", "summed/accumulated_dose.dcm"],
    ("docs/course.md",): ["followed/goals.csv", "commissioned/report.html"],
    ("docs/atlases.md",): ["fused/labels.nii.gz", "mean_patient/template.nii.gz"],
    ("docs/training.md",): ["mine/metrics.json", "my_larger_model/model.pt", "dist/our_thorax_v1.0.0.zip"],
    ("docs/papers.md",): ["scores/summary.csv", "demons/summary.csv"],
}
"""Reference pages that run one after the other, and files that they must create."""

PHYSICIST_PAGE = "docs/physicist.md"
RESEARCHER_PAGE = "docs/researcher.md"


def read_page(relative_path):
    return (ROOT / relative_path).read_text(encoding="utf-8")


def find_code_blocks(text, languages):
    """Return the (language, content) of each fenced block of the Markdown `text` in one of `languages`."""
    return re.findall(rf"(?s)```({'|'.join(languages)})\n(.*?)```", text)


def parse_commands(script):
    """Return the arguments of each command of a shell `script`, except those that the tests skip."""
    commands = [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]
    return [
        arguments
        for arguments in commands
        if arguments and arguments[0] not in SKIPPED_PROGRAMS and not set(arguments[2:3]) & set(SKIPPED_MODULES)
    ]


def run_module(module, arguments):
    """Run `python -m module` in this process, which saves the time of its imports."""
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def run_documented_command(arguments):
    """Run a `ctreg`, `python -m` or `torchrun` command. A training is shortened."""
    if "training" in arguments:
        arguments = [*arguments, *SMALL_TRAINING_OPTIONS]
    if arguments[0] == "torchrun":
        run_with_torchrun("training", *arguments[arguments.index("--config_file") + 1 :])
    elif arguments[0] == "ctreg":
        run_module("ctreg", arguments[1:])
    else:
        run_module(arguments[2], arguments[3:])


def run_documented_commands(text):
    """Write the input files that the Markdown `text` shows, then run its shell and Python blocks in order."""
    for language, content in find_code_blocks(text, INPUT_FILE_BY_LANGUAGE):
        Path(INPUT_FILE_BY_LANGUAGE[language]).write_text(content)
    for language, content in find_code_blocks(text, ["sh", "python"]):
        if language == "python":
            exec(content, {})
        else:
            for arguments in parse_commands(content):
                run_documented_command(arguments)


@pytest.fixture
def working_directory(tmp_path, monkeypatch, half_scale_phantom):
    """An empty working directory. Commissioning runs only its first test, and its default CT is the half-scale one."""
    monkeypatch.chdir(tmp_path)
    # The commands modify these.
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(
        commission, "iterate_commissioning_tests", lambda ct: islice(known_motion.iterate_commissioning_tests(ct), 1)
    )
    monkeypatch.setattr(commission, "phantom_ct", lambda: half_scale_phantom.fixed.image)
    yield tmp_path
    keep_freed_memory()  # A course sets the allocator to a slower mode.


@pytest.fixture(scope="module")
def documented_inputs(half_scale_phantom, half_scale_dicom_dataset, coarse_abdomen, tmp_path_factory):
    """A directory with the scans, label maps, points and data sets that the reference pages name."""
    directory = tmp_path_factory.mktemp("documented_inputs")
    for name, scan in (("ct", half_scale_phantom.fixed), ("cbct", half_scale_phantom.moving)):
        write_image(directory / f"{name}.nii.gz", scan.image)
        write_points(directory / f"{name}_points.csv", scan.points)
    write_image(directory / "atlas.nii.gz", coarse_abdomen.fixed.image)
    write_image(directory / "atlas_labels.nii.gz", coarse_abdomen.fixed.labels)
    write_image(directory / "patient.nii.gz", coarse_abdomen.moving.image)
    for kind, source_name in (("images", "atlas.nii.gz"), ("labels", "atlas_labels.nii.gz")):
        (directory / "atlases" / kind).mkdir(parents=True)
        for patient in "ab":
            shutil.copy(directory / source_name, directory / "atlases" / kind / f"{patient}.nii.gz")
    for patient in "ab":
        write_case(directory / "my_patients" / patient, half_scale_phantom)
    shutil.copytree(half_scale_dicom_dataset.directory, directory, dirs_exist_ok=True)
    (directory / "cases.csv").write_text("ct,cbct\nct.nii.gz,cbct.nii.gz\n")
    return directory


@pytest.fixture
def populated_directory(documented_inputs, working_directory):
    """The working directory, with a copy of `documented_inputs` and a link to the bundles."""
    shutil.copytree(documented_inputs, working_directory, dirs_exist_ok=True)
    (working_directory / "bundles").symlink_to(ROOT / "bundles")
    return working_directory


@pytest.mark.slow
@pytest.mark.parametrize("pages", OUTPUTS_BY_PAGES, ids="+".join)
def test_the_code_of_a_reference_page_creates_its_outputs(populated_directory, half_scale_dicom_dataset, pages):
    text = "".join(map(read_page, pages))
    if "recalculated.dcm" in text:
        dose_grid = create_slice_grid(half_scale_dicom_dataset.grids[1], spacing_mm=(5, 4, 4))
        write_rtdose(populated_directory / "recalculated.dcm", populated_directory / "cbct", dose_grid)
    if "--export_dir export" in text:
        export_directory = populated_directory / "export"
        write_fraction(export_directory, write_phantom_plan(export_directory, 4), PHANTOM_FRACTIONS[0], (4, 4, 4))
    run_documented_commands(text)
    assert [name for name in OUTPUTS_BY_PAGES[pages] if not (populated_directory / name).is_file()] == []


@pytest.mark.slow
def test_the_physicists_walk_through_gives_the_documented_alerts(working_directory, capsys):
    run_documented_commands(read_page(PHYSICIST_PAGE))
    first_output, second_output = capsys.readouterr().out.split("Report:")[:2]
    alert_date_pattern = r"(?m)^  (2020\S+):"
    assert re.findall(alert_date_pattern, first_output) == ["2020-01-14", "2020-01-20", "2020-01-27"]
    assert "Verdict: pass" in first_output
    assert float(re.search(r"CTV fell from \S+ to (\S+) Gy", first_output)[1]) == pytest.approx(17, abs=1.5)
    assert re.findall(alert_date_pattern, second_output) == ["2020-01-14", "2020-01-27"]
    assert "4 of them earlier" in second_output
    assert "57 Gy would be missed" in second_output
    assert (working_directory / "commissioned" / "report.html").is_file()


@pytest.mark.slow
def test_the_researchers_walk_through_runs_without_input_files(working_directory, capsys):
    run_documented_commands(read_page(RESEARCHER_PAGE))
    matches = re.findall(r"landmark_error_mm, (\w+): (\S+)", capsys.readouterr().out)
    errors_mm = {method: float(value) for method, value in matches}
    assert errors_mm["shipped"] < 1.1
    assert errors_mm["shipped"] < errors_mm["mine"]
    assert json.loads((working_directory / "refined" / "metrics.json").read_text())["verdict"] != "fail"
    assert (working_directory / "dist" / "phantom_thorax_v1.0.0.zip").is_file()


@pytest.mark.slow
def test_an_experiment_trains_scores_and_compares_its_arms(coarse_phantom, working_directory, monkeypatch, capsys):
    for patient in "ab":
        write_case(working_directory / "my_patients" / patient, coarse_phantom)
    run_subprocess = subprocess.run

    def run_in_process(arguments, **options):
        if list(arguments[1:3]) != ["-m", "monai.bundle"]:
            return run_subprocess(arguments, **options)
        run_module("monai.bundle", arguments[3:])
        return subprocess.CompletedProcess(arguments, returncode=0)

    monkeypatch.setattr(subprocess, "run", run_in_process)
    experiment = arms.Experiment(THORAX, [arms.Arm("rigid", None, "rigid"), arms.EXPERIMENTS["nested"].arms[0]])
    monkeypatch.setitem(arms.EXPERIMENTS, "nested", experiment)
    options = ["--train_dir=my_patients", "--test_dir=my_patients", "--device=cpu", *SHORT_TRAINING_OPTIONS]
    run_module("experiments", ["nested", *options])
    assert re.search(r"\| VoxelMorph-2 seed 0 \|  \| 0\.9\d* ± ", capsys.readouterr().out)
    assert (working_directory / "output" / "experiments" / "nested" / "losses.png").is_file()


def list_pages(*patterns):
    """List the files that match the glob `patterns`, relative to the repository's root."""
    return sorted(path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern))


def has_runnable_code(text):
    blocks = find_code_blocks(text, ["sh", "python"])
    return any(language == "python" or parse_commands(content) for language, content in blocks)


def test_every_page_with_runnable_code_has_a_test():
    tested_pages = {PHYSICIST_PAGE, RESEARCHER_PAGE}.union(*OUTPUTS_BY_PAGES)
    assert {page for page in list_pages("README.md", "docs/*.md") if has_runnable_code(read_page(page))} == tested_pages


def list_anchors(text):
    """List the anchors that GitHub derives from the headings of the Markdown `text`."""
    headings = re.findall(r"(?m)^#+ (.*)", text)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", list_pages("README.md", "CONTRIBUTING.md", "docs/*.md", "bundles/*/docs/README.md"))
def test_every_relative_link_resolves(page):
    page_path = ROOT / page
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target_path = page_path.parent / target if target else page_path
        assert target_path.is_file()
        if anchor:
            assert anchor in list_anchors(target_path.read_text(encoding="utf-8"))
