"""Training on partially labeled data, and adding organ classes to trained weights."""

import pytest
import torch
from monai.losses import DiceCELoss

from ctreg import InputError
from ctreg_rcn.objective import compute_segmentation_loss
from helpers import ABDOMEN, ROOT, build_bundle_component

SHIPPED_WEIGHTS = ROOT / "bundles" / ABDOMEN / "models" / "model.pt"


def compute_loss(logits, labels, ignored):
    return float(compute_segmentation_loss(logits, labels, ignored))


@pytest.fixture
def logits_and_labels():
    """A batch of two samples with three organ classes, of which the labels lack the last."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 4, 5, 6, 7, generator=generator), torch.randint(3, (2, 1, 5, 6, 7), generator=generator)


def test_segmentation_loss_equals_monai_loss_if_no_organ_is_ignored(logits_and_labels):
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    expected = float(loss(*logits_and_labels))
    assert compute_loss(*logits_and_labels, torch.zeros(2, 3)) == pytest.approx(expected, rel=1e-5)


def test_ignored_organ_is_interchangeable_with_the_background(logits_and_labels):
    logits, labels = logits_and_labels
    swapped_logits = logits[:, [3, 1, 2, 0]]
    last_ignored, none_ignored = torch.tensor([[0.0, 0, 1]] * 2), torch.zeros(2, 3)
    assert compute_loss(swapped_logits, labels, last_ignored) == pytest.approx(
        compute_loss(logits, labels, last_ignored)
    )
    assert compute_loss(swapped_logits, labels, none_ignored) != pytest.approx(
        compute_loss(logits, labels, none_ignored)
    )


@pytest.mark.parametrize(("initial_weights", "ignored_count"), [(SHIPPED_WEIGHTS, 4), (None, 0)])
def test_unlabeled_organ_is_ignored_only_if_it_is_pretrained(initial_weights, ignored_count):
    """The phantoms label four of eight organs. An ignored class without supervision could replace the background."""
    settings = {"initial_weights": initial_weights, "finder_only": True, "finder_patch": [32, 32, 32]}
    sample = build_bundle_component(ABDOMEN, "train", "train::dataset", **settings)[0]
    assert sample.keys() == {"scan", "scan_labels", "scan_ignored"}
    assert sample["scan_ignored"].tolist() == [0] * (8 - ignored_count) + [1] * ignored_count


def test_finetuning_adds_an_organ_class_and_preserves_the_others(tmp_path):
    settings = {"initial_weights": SHIPPED_WEIGHTS, "output_dir": tmp_path, "organs": {"lung": 11, "liver": 1}}
    trainer = build_bundle_component(ABDOMEN, "train", "train::trainer", **settings)
    organs, pretrained = trainer.description["settings"]["organs"], trainer.initial_checkpoint
    assert list(organs) == [*pretrained.settings["organs"], "lung"]
    assert len(set(organs.values())) == 9
    assert (organs["liver"], organs["lung"], organs["aorta"]) == (1, 11, 7)

    image = torch.rand(1, 1, 32, 32, 32)
    logits = trainer.network.finder.eval()(image)
    assert torch.allclose(logits[:, :9], pretrained.network.finder.eval()(image), atol=0.2)
    assert logits.softmax(1)[:, 9].max() < 0.02
    patient = trainer.dataset.load_patient(trainer.dataset.sources[0])
    assert patient.radii_mm.nonzero()[0].tolist() == [3, 8]


def test_initial_weights_of_another_architecture_are_rejected_with_the_differences(tmp_path):
    settings = {"initial_weights": SHIPPED_WEIGHTS, "output_dir": tmp_path, "architecture::finder::channels": [8] * 6}
    message = r"cascades is 5 there and 6 in this configuration; finder::channels is \[32, 48, 64, 80, 96, 32\] there"
    with pytest.raises(InputError, match=message):
        build_bundle_component(ABDOMEN, "train", "train::trainer", cascades=6, **settings)
