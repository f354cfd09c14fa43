import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import monai.bundle
import pytest
import torch

from ctreg import InputError
from ctreg.io.cases import write_case
from ctreg.io.checkpoint import write_checkpoint
from ctreg.packaging.archive import build_archive
from ctreg_vxmpp.network import VoxelMorph
from helpers import (
    ABDOMEN,
    DATA_DIRECTORY,
    ROOT,
    THORAX,
    build_bundle_component,
    for_each_bundle,
    get_config_path,
    needs_data,
)


@pytest.fixture
def run_isolated_python(tmp_path):
    """Return a function that runs an interpreter outside the checkout that has our dependencies, but not ctreg."""
    venv.create(tmp_path / "env")
    # Unlike site-packages, a directory on PYTHONPATH has its .pth files ignored, and with them the editable install.
    paths = [tmp_path / "installed", sysconfig.get_path("purelib")]

    def run_python(*arguments):
        python = next(path for path in (tmp_path / "env").glob("*/python*") if path.stem == "python")
        process = subprocess.run(
            [python, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_python


@pytest.mark.slow
def test_installed_wheel_registers_and_packs(run_isolated_python, half_scale_phantom_files, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--target",
            tmp_path / "installed",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    files = {name: str(path) for name, path in half_scale_phantom_files.items()}
    package_path = run_isolated_python(
        "-c", f"import ctreg; ctreg.register(**{files!r}).save('out'); print(ctreg.__file__)"
    )
    assert Path(package_path.strip()).is_relative_to(tmp_path)
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["after"]["landmark_error_mm"]["mean"] < 0.9
    archives = tmp_path / run_isolated_python("-m", "ctreg", "pack", ABDOMEN).strip(), build_archive(ABDOMEN, tmp_path)
    with ZipFile(archives[0]) as from_wheel, ZipFile(archives[1]) as from_checkout:
        assert sorted(from_wheel.namelist()) == sorted(from_checkout.namelist())


def download_archive(archive, name):
    monai.bundle.download(name, url=archive.as_uri(), bundle_dir=archive.parent / "zoo")
    assert (archive.parent / "zoo" / name / "models" / "model.pt").is_file()  # Or `load` would ask the real zoo.


def format_options(files):
    return [f"--{name}={path}" for name, path in files.items()]


LOAD_SCRIPT = """
import torch, monai.bundle
network = monai.bundle.load({name!r}, bundle_dir="zoo", device="cpu")
stored = torch.load("zoo/{name}/models/model.pt")
assert isinstance(network, torch.nn.Module) and network.state_dict().keys() == stored.keys()
assert all(torch.equal(value, stored[key]) for key, value in network.state_dict().items())
"""


@for_each_bundle
@pytest.mark.slow
def test_downloaded_archive_infers_trains_and_loads(bundle, run_isolated_python, thorax, abdomen, tmp_path):
    with ZipFile(path := build_archive(bundle, tmp_path)) as archive:
        assert max(item.file_size for item in archive.infolist()) < 25e6
        expected = (
            "LICENSE",
            "docs/README.md",
            "docs/data_license.txt",
            "configs/logging.conf",
            "configs/metadata.json",
        )
        assert {f"{bundle}/{name}" for name in expected} <= set(archive.namelist())
    download_archive(path, bundle)
    run, configs = ("-m", "monai.bundle", "run"), f"--config_file=zoo/{bundle}/configs"
    files = write_case(tmp_path / "case", thorax if bundle == THORAX else abdomen)
    run_isolated_python(*run, "inference", f"{configs}/inference.json", "--output_dir=out", *format_options(files))
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["steps"][-1]["dice"]["mean"] > 0.96
    short_schedule = "--max_epochs=1", "--pairs_per_epoch=1", "--validation_pairs=1", "--batch_size=1"
    run_isolated_python(*run, "training", f"{configs}/train.yaml", "--output_dir=trained", *short_schedule)
    assert (tmp_path / "trained" / "model.pt").is_file()
    run_isolated_python("-c", LOAD_SCRIPT.format(name=bundle))


@pytest.mark.slow
def test_user_weights_are_packed_with_their_settings(run_isolated_python, half_scale_phantom_files, tmp_path):
    architecture, settings = {"channels": [4, 4], "nested": False}, build_bundle_component(THORAX, "train", "settings")
    write_checkpoint(
        tmp_path, VoxelMorph(**architecture), {"bundle": THORAX, "architecture": architecture, "settings": settings}
    )
    path = build_archive(THORAX, tmp_path, str(tmp_path / "model.pt"), "ours", "2.1.0")
    assert path.name == "ours_v2.1.0.zip"
    download_archive(path, "ours")
    run_isolated_python("-c", LOAD_SCRIPT.format(name="ours"))
    run_isolated_python(
        "-m",
        "monai.bundle",
        "run",
        "inference",
        "--config_file=zoo/ours/configs/inference.yaml",
        "--output_dir=out",
        *format_options(half_scale_phantom_files),
    )
    steps = [step["step"] for step in json.loads((tmp_path / "out" / "metrics.json").read_text())["steps"]]
    assert "coarse 1" in steps  # Untrained weights need the whole pyramid.
    with pytest.raises(InputError, match="belongs to the bundle"):
        build_archive(ABDOMEN, tmp_path, str(tmp_path / "model.pt"), "ours")


@for_each_bundle
@pytest.mark.slow
def test_torchscript_export_matches_eager_network_at_any_size(bundle, tmp_path, monkeypatch):
    root = ROOT / "bundles" / bundle
    files = {"config_file": get_config_path(bundle, "inference"), "meta_file": str(root / "configs" / "metadata.json")}
    monai.bundle.verify_net_in_out("network_def", device="cpu", **files)
    monai.bundle.ckpt_export(
        "network_def", tmp_path / "model.ts", str(root / "models" / "model.pt"), device="cpu", **files
    )
    monkeypatch.setattr("ctreg.devices.has_bfloat16", lambda device: False)
    exported, eager = torch.jit.load(tmp_path / "model.ts"), build_bundle_component(bundle, "inference", "network_def")
    for shape in ((1, 2, 48, 48, 48), (2, 2, 36, 64, 28)):
        image = torch.nn.functional.interpolate(
            torch.rand(*shape[:2], 6, 6, 6, generator=torch.manual_seed(0)), shape[2:], mode="trilinear"
        )
        with torch.no_grad():
            assert (field := eager(image)).abs().max() > 0.3 and torch.allclose(exported(image), field, atol=2e-3)


@for_each_bundle
@pytest.mark.parametrize(("config", "workflow_type"), [("train", "train"), ("inference", "infer")])
def test_configs_have_the_required_bundle_properties(bundle, config, workflow_type):
    workflow = monai.bundle.ConfigWorkflow(
        get_config_path(bundle, config), workflow_type=workflow_type, logging_file=False
    )
    workflow.initialize()
    assert workflow.check_properties() == []


@needs_data
@for_each_bundle
def test_metadata_follows_the_schema(bundle):
    path = ROOT / "bundles" / bundle / "configs" / "metadata.json"
    monai.bundle.verify_metadata(str(path), DATA_DIRECTORY / "meta_schema_20240725.json")
    metadata = json.loads(path.read_text())
    assert metadata["version"] in metadata["changelog"]


@for_each_bundle
@pytest.mark.parametrize("workflow_type", ["train", "inference"])
def test_monai_loads_the_trained_network_from_the_checkout(bundle, workflow_type):
    assert (path := ROOT / "bundles" / bundle / "models" / "model.pt").is_file()  # Or `load` would ask the real zoo.
    network = monai.bundle.load(bundle, bundle_dir=ROOT / "bundles", workflow_type=workflow_type, device="cpu")
    stored, loaded = torch.load(path), network.state_dict()
    assert loaded.keys() == stored.keys() and all(torch.equal(loaded[key], stored[key]) for key in stored)
    assert not network.training


def test_packing_replaces_only_its_own_archive(tmp_path):
    assert build_archive(THORAX, tmp_path) == (path := build_archive(THORAX, tmp_path))
    shutil.unpack_archive(path, tmp_path / "edited")
    shutil.make_archive(str(path.with_suffix("")), "zip", tmp_path / "edited")
    with pytest.raises(InputError, match="was not written by ctreg"):
        build_archive(THORAX, tmp_path)
