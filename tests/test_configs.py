import shutil
import sys

import monai.bundle
import pytest

from ctreg import InputError
from ctreg.cli.arguments import format_help
from ctreg.cli.command import find_runs
from ctreg.cli.runner import _validate_cli_arguments
from ctreg.configs import build_component, load_config
from ctreg.errors import find_input_error
from ctreg.storage.digest import describe_component
from ctreg.workflows.calibration import CalibrationRun
from helpers import ABDOMEN, ROOT, THORAX

DERIVED_RUNS = [
    pytest.param(bundle, run_id, run.path.name, id=f"{bundle}-{run_id}")
    for run_id, runs in find_runs().items()
    for bundle, run in runs.items()
    if run_id not in ("inference", "training")
]


@pytest.fixture
def capture_job(monkeypatch):
    """Return a function that calls MONAI's runner and returns the job instead of running it."""
    jobs = []
    monkeypatch.setattr("ctreg.cli.runner.run_job", jobs.append)
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(run_id, config_file, **overrides):
        monai.bundle.run(run_id, config_file=config_file, logging_file=False, device="cpu", **overrides)
        return jobs.pop()

    return run


def copy_configs(bundle, tmp_path, *replacements):
    directory = shutil.copytree(ROOT / "bundles" / bundle / "configs", tmp_path / "configs")
    text = (directory / "inference.yaml").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (directory / "inference.yaml").write_text(text)
    return directory


def get_pipeline(job):
    if isinstance(job, CalibrationRun):
        return job.build_registrar(job.options).pipeline
    return getattr(job, "registrar", job).pipeline


@pytest.mark.parametrize(("bundle", "run_id", "name"), DERIVED_RUNS)
def test_edit_of_the_inference_config_reaches_every_run(bundle, run_id, name, capture_job, tmp_path):
    replacements = ("min_jacobian: 0.", "min_jacobian: 0.4"), ("\nrefine: true", "\nrefine: false")
    directory = copy_configs(bundle, tmp_path, *replacements, ("\nfixed: null", "\nfixed: scan.nii\nstart: headers"))
    for job in capture_job(run_id, str(directory / name)), build_component([directory / name], "job", {}):
        assert get_pipeline(job).unfold.min_jacobian > 0.4
        assert ("refine" in get_pipeline(job).stages) == (run_id == "calibration")  # It has no such option.
        assert job.options.fixed is None and job.options.output_dir.parent.name == bundle


@pytest.mark.parametrize(("bundle", "run_id", "name"), DERIVED_RUNS)
def test_nested_override_reaches_every_run(bundle, run_id, name, capture_job):
    overrides = {
        "inferer::stages::linear::_disabled_": True,
        "fine_levels": [[6, 1]],
        "inferer::unfold::min_jacobian": 1,
    }
    pipeline = get_pipeline(capture_job(run_id, str(ROOT / "bundles" / bundle / "configs" / name), **overrides))
    assert "linear" not in pipeline.stages and "network" in pipeline.stages
    assert (pipeline.stages["refine"].levels, pipeline.unfold.min_jacobian) == ([[6, 1]], 1)


def test_overlay_replaces_the_stages_and_refers_to_the_base(capture_job, tmp_path):
    directory = copy_configs(THORAX, tmp_path)
    (directory / "overlay.yaml").write_text(
        "solver::bending: 3\n"
        "inferer::stages:\n"
        "  only: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: '@similarity',\n"
        "    solver: '@solver', levels: [[8, 1]]}\n"
    )
    job = capture_job("course", [str(directory / "course.yaml"), str(directory / "overlay.yaml")])
    assert list(stages := get_pipeline(job).stages) == ["only"] and stages["only"].solver.bending == 3


def test_stage_that_is_deleted_from_the_inference_config_leaves_every_run(capture_job, tmp_path):
    directory = copy_configs(THORAX, tmp_path, ("\n    taper:", "\n    # taper:"))
    stages = get_pipeline(capture_job("course", str(directory / "course.yaml"))).stages
    assert "taper" not in stages and "hold" in stages
    with pytest.raises(RuntimeError) as error:
        capture_job("course", str(directory / "course.yaml"), **{"inferer::stages::taper::_disabled_": True})
    assert "cannot override inferer::stages::taper" in str(find_input_error(error.value))


@pytest.mark.parametrize(
    "overrides",
    [
        {"inferer::stages": {"steer": "@guidance"}},
        {"stiff_solver": "%solver", "solver::bending": 3},
        {"fine_levels::0::1": 9},
        {"inferer::stages::taper": "%inferer::stages::hold"},
    ],
    ids=["replaced mapping", "macro", "list item", "nested macro"],
)
def test_override_gives_inference_and_another_run_the_same_pipeline(overrides, capture_job):
    directory = ROOT / "bundles" / THORAX / "configs"
    default = capture_job("inference", str(directory / "inference.yaml")).registrar.pipeline
    inference = capture_job("inference", str(directory / "inference.yaml"), **overrides).registrar.pipeline
    course = get_pipeline(capture_job("course", str(directory / "course.yaml"), **overrides))
    assert describe_component(course) == describe_component(inference) != describe_component(default)


def test_misspelt_option_in_an_args_file_is_rejected(monkeypatch, tmp_path):
    directory = ROOT / "bundles" / THORAX / "configs"
    (tmp_path / "args.yaml").write_text(f"config_file: {directory / 'inference.yaml'}\nanonymus: true\n")
    monkeypatch.setattr("sys.argv", ["monai.bundle", "run", "inference", f"--args_file={tmp_path / 'args.yaml'}"])
    with pytest.raises(InputError, match="did you mean --anonymous"):
        _validate_cli_arguments(directory)


def test_option_that_the_config_does_not_list_can_be_set(capture_job):
    job = capture_job("course", str(ROOT / "bundles" / THORAX / "configs" / "course.yaml"), max_shift_mm="$1 + 2")
    assert job.options.max_shift_mm == 3


def test_option_of_the_base_that_the_run_lacks_is_rejected():
    with pytest.raises(InputError, match="there is no option --moving"):
        build_component([ROOT / "bundles" / THORAX / "configs" / "course.yaml"], "job", {"moving": "scan.nii"})


def test_missing_base_config_is_named(tmp_path):
    shutil.copy(ROOT / "bundles" / THORAX / "configs" / "course.yaml", tmp_path)
    with pytest.raises(InputError, match="inference.yaml does not exist"):
        load_config([tmp_path / "course.yaml"])


def test_help_lists_every_option_in_the_bundle_s_terms():
    for run_id, runs in find_runs().items():
        for bundle, run in runs.items():
            text = format_help(run.path, load_config([run.path]))
            assert f"--output_dir output/{bundle}" in text and "--device auto" in text
            assert bundle != ABDOMEN or "planning" not in text and "CBCT" not in text, run_id
