"""The spine and body masks, and the field of view that is stored with them."""

import numpy as np
import torch

from ctreg.ops.affine import transform_points
from ctreg_rcn.context_masks import BODY_CHANNEL, SPINE_CHANNEL, compute_context_masks, create_context_volume
from ctreg_rcn.organs import resample_windowed
from helpers import ABDOMEN, build_registrar, replace_scans

WINDOW_HU = (-125, 275)


def test_masks_are_invariant_to_clipping_and_exclude_the_couch(abdomen):
    ct, labels = abdomen.fixed.image, abdomen.fixed.labels
    organs = labels.with_data((labels.data > 0).float())

    def compute_binary_masks(hu):
        image = resample_windowed(ct.with_data(hu), ct.grid, WINDOW_HU)
        return compute_context_masks(image, WINDOW_HU, organs).data > 0.5

    clipped_with_couch = ct.data.clamp(*WINDOW_HU)
    clipped_with_couch[:, :, 10:-10, -2] = 275
    expected, masks = compute_binary_masks(ct.data), compute_binary_masks(clipped_with_couch)
    for channel in (SPINE_CHANNEL, BODY_CHANNEL):
        overlap = (masks & expected)[:, channel].sum()
        assert 2 * overlap / (masks[:, channel].sum() + expected[:, channel].sum()) > 0.995
    assert not masks[..., -2, :].any()
    spine_center_lps = transform_points(ct.grid.index_to_lps, expected[0, 0].nonzero().float().mean(0).numpy())
    assert np.abs(spine_center_lps[:2] - (0, 62)).max() < 12


def test_slices_padded_with_air_lie_outside_the_field_of_view(abdomen):
    ct = abdomen.fixed.image
    padded_hu = ct.data.clone()
    padded_hu[..., :20] = -1000
    case = replace_scans(abdomen, ct.with_data(padded_hu))
    preprocessed = build_registrar(ABDOMEN, same_patient=False).pipeline.preprocess(case)
    context = preprocessed.pair.context.anatomy_pair.fixed
    fov = context.with_data(context.data[:, -1:]).resample_to(ct.grid, padding="zeros").data
    assert fov[..., :20].max() < 0.1
    assert fov[..., 50:60, 40:50, 23:-3].min() > 0.9


def test_isolated_tissue_voxels_give_no_body(abdomen):
    image = abdomen.fixed.image.with_data(torch.zeros(abdomen.fixed.image.data.shape))
    image.data[..., ::12, ::12, ::12] = 0.3
    assert create_context_volume(image, WINDOW_HU, image, image) is None
