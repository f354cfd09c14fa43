"""The segmentation network and the recursive cascades, without trained weights."""

import numpy as np
import pytest
import torch
from monai.networks.utils import pixelshuffle, pixelunshuffle

from ctreg_rcn.network import RecursiveCascades
from ctreg_rcn.segmentation_network import OrganSegmentationNetwork, select_organ_components
from helpers import ABDOMEN, build_bundle_component


@torch.no_grad()
def test_segmentation_network_equals_monai_unet_and_accepts_any_size(monkeypatch):
    monkeypatch.setattr("ctreg.devices.has_bfloat16", lambda device: False)
    torch.manual_seed(0)
    network = OrganSegmentationNetwork(3, [4] * 6).eval()
    image = torch.rand(1, 1, 64, 32, 32)
    block_logits = network.unet(pixelunshuffle(2 * image - 0.5, 3, 2))
    expected_classes = block_logits[0].unflatten(0, (4, 8)).sum(1).argmax(0)
    assert torch.allclose(network(image), pixelshuffle(block_logits, 3, 2), atol=1e-5)
    assert torch.equal(network._classify_blocks(network._compute_features(image)), expected_classes)
    assert network(image[..., :45, :22, :3]).shape == (1, 4, 45, 22, 3)


def test_distant_and_tiny_components_are_discarded():
    classes = np.zeros((30, 30, 120), int)
    classes[:20, :20, :20] = 1
    classes[22:29, :7, :7] = 2
    classes[20:, :10, 110:] = 2  # Larger than the other component of class 2, but 500 mm away.
    classes[25, 25, 5] = 3
    assert select_organ_components(classes, [25] * 3, 5.0).sum((1, 2, 3)).tolist() == [8000, 343, 0]


@pytest.mark.parametrize("cascade_count", [0, 1, 3])
@pytest.mark.parametrize("configs", ["train", "train paper"])
def test_gradients_reach_every_subnetwork(cascade_count, configs):
    network = RecursiveCascades(**build_bundle_component(ABDOMEN, configs, "architecture", cascades=cascade_count))
    displacement = network(torch.rand(1, 2, 24, 32, 20))
    assert displacement.shape == (1, 3, 24, 32, 20)
    assert displacement.abs().max() < 0.05
    displacement.sum().backward()
    assert all(subnetwork.head.weight.grad.abs().sum() > 0 for subnetwork in (network.affine, *network.cascades))
