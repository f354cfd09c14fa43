from functools import cache

import torch

from ctreg.networks.patches import PatchInference
from helpers import THORAX, build_bundle_component


@cache
def create_paper_inference():
    return PatchInference(**build_bundle_component(THORAX, "train paper", "settings")["patching"])


def test_paper_volume_is_split_into_five_by_four_patches():
    windows = list(create_paper_inference().iterate_windows((416, 320, 160)))
    assert len(windows) == 20 and windows[-1] == (slice(256, 416), slice(192, 320), slice(0, 160))


def test_patches_blend_continuously_in_the_center_of_their_overlap():
    values = iter([0.0, 1.0])
    profile = create_paper_inference()(
        lambda patch: torch.full((1, 3, *patch.shape[2:]), next(values)), torch.zeros(1, 2, 224, 128, 2)
    )[0, 0, :, 0, 0]
    assert (profile[:80] == 0).all() and (profile[144:] == 1).all()
    assert profile.diff().abs().max() < 1.01 / 64


def test_patches_reassemble_a_volume_of_any_size():
    volume = torch.rand(1, 3, 231, 150, 170, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(create_paper_inference()(lambda patch: patch, volume), volume, atol=1e-6)
