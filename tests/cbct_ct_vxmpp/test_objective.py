import pytest
import torch

from helpers import THORAX, build_bundle_component


@pytest.mark.parametrize(("known_weight", "expected_sign"), [(0, 0), (1, 1)])
def test_early_pass_learns_only_from_a_ground_truth(known_weight, expected_sign):
    """The passes share their weights, so a pull toward the last pass's field makes training on real pairs diverge."""
    objective = build_bundle_component(THORAX, "train", "train::objective", device="cpu")
    scan = torch.cat([torch.full((1, 1, 12, 12, 12), 0.3), torch.ones(1, 1, 12, 12, 12)], dim=1)
    early, last, truth = (torch.full((1, 3, 12, 12, 12), value, requires_grad=True) for value in (0.0, 0.5, -0.5))
    batch = {"fixed": scan, "moving": scan, "truth": truth, "known": known_weight * scan[:, 1:]}
    objective([early, last], batch)["loss"].backward()
    assert early.grad.sum().sign() == expected_sign
