"""Loading a checkpoint."""

import json
import shutil

import pytest
import torch

from ctreg import InputError
from ctreg.io.checkpoint import Checkpoint
from ctreg_vxmpp.network import VoxelMorph
from helpers import ABDOMEN, ROOT, THORAX


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(ROOT / "bundles" / THORAX / "models", tmp_path / "models")


def assert_rejected(directory, message):
    with pytest.raises(InputError, match=message):
        _ = Checkpoint(directory / "model.pt", THORAX, VoxelMorph).network


def test_a_truncated_checkpoint_is_rejected(model_directory):
    (model_directory / "model.pt").write_bytes(b"PK")
    assert_rejected(model_directory, "damaged")


def test_non_finite_weights_are_rejected(model_directory):
    weights = torch.load(model_directory / "model.pt")
    weights["head.bias"][0] = torch.nan
    torch.save(weights, model_directory / "model.pt")
    assert_rejected(model_directory, "weights that are not finite")


def test_a_checkpoint_without_its_description_is_rejected(model_directory):
    (model_directory / "model.json").unlink()
    assert_rejected(model_directory, "needs the model.json")


@pytest.mark.parametrize(
    ("edit_description", "message"),
    [
        (lambda description: description.update(bundle=ABDOMEN), "belongs to the bundle"),
        (lambda description: description.update(format_version=2), "upgrade"),
        (lambda description: description["architecture"].update(nested=False), "not the network"),
    ],
)
def test_a_mismatched_description_is_rejected(model_directory, edit_description, message):
    description = json.loads((model_directory / "model.json").read_text())
    edit_description(description)
    (model_directory / "model.json").write_text(json.dumps(description))
    assert_rejected(model_directory, message)
