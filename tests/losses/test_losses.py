import numpy as np
import pytest
import torch
from monai.losses import DiffusionLoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import Warp
from pytest import approx

from ctreg.losses.regularity import (
    compute_determinant_loss,
    compute_negative_jacobian_loss,
    compute_orthogonality_loss,
    compute_variation_loss,
)
from ctreg.losses.similarity import MaskedLocalCorrelationLoss, MonaiLocalCorrelationLoss, compute_correlation_loss
from ctreg.losses.warp import CtregWarp, MonaiWarp
from ctreg.ops.affine import create_affine
from ctreg.ops.sampling import add_affine_displacement


def create_noise(seed, channels=1):
    return torch.rand(1, channels, 20, 22, 24, generator=torch.Generator().manual_seed(seed))


def create_linear_displacement(matrix):
    return add_affine_displacement(torch.zeros(1, 3, 6, 7, 8), create_affine(matrix))


def test_local_correlation_and_gradient_match_monai_in_complete_windows():
    # With zero margins, MONAI's padded windows and the masked loss's truncated windows agree.
    a, b = (torch.nn.functional.pad(image, (9,) * 6) for image in (create_noise(0), create_noise(0) + create_noise(1)))
    actual_input, reference_input = a.clone().requires_grad_(), a.clone().requires_grad_()
    losses = (
        MaskedLocalCorrelationLoss(9)(actual_input, b),
        LocalNormalizedCrossCorrelationLoss(kernel_size=9)(reference_input, b),
    )
    torch.autograd.backward(losses)
    assert losses[0].item() == approx(losses[1].item(), rel=2e-3)
    interior = (..., slice(12, -12), slice(12, -12), slice(12, -12))
    assert torch.allclose(actual_input.grad[interior], reference_input.grad[interior], atol=1e-7)


for_each_local_correlation = pytest.mark.parametrize(
    "loss", [MaskedLocalCorrelationLoss(), MonaiLocalCorrelationLoss()]
)


def test_masked_and_monai_local_correlation_agree():
    a, b = (torch.nn.functional.pad(image, (9,) * 6) for image in (create_noise(0), create_noise(0) + create_noise(1)))
    weight = torch.ones_like(a)
    assert MonaiLocalCorrelationLoss()(a, b, weight) == approx(
        MaskedLocalCorrelationLoss()(a, b, weight).item(), rel=1e-4
    )


@for_each_local_correlation
def test_local_correlation_stays_in_range_on_constant_images(loss):
    interior = torch.nn.functional.pad(
        torch.ones(1, 1, 12, 14, 16), (4,) * 6
    )  # MONAI pads with zeros, which is an edge.
    constant_images = 1 + 1e-4 * create_noise(0), 1 + 1e-4 * create_noise(1)
    assert -1e-2 < loss(*constant_images, interior) <= 0 and -1e-2 < MaskedLocalCorrelationLoss()(*constant_images) <= 0


@for_each_local_correlation
def test_local_correlation_ignores_voxels_of_zero_weight(loss):
    weight = torch.ones_like(create_noise(0))
    weight[..., 12:] = 0
    assert loss(torch.where(weight > 0, create_noise(0), create_noise(1)), create_noise(0), weight) == approx(
        -1, abs=1e-4
    )


def test_variation_loss_matches_monai_on_a_linear_field_and_penalizes_a_checkerboard():
    smooth = create_linear_displacement(np.arange(9).reshape(3, 3) / 10)
    assert compute_variation_loss(smooth) == approx(DiffusionLoss()(smooth).item(), rel=1e-5)
    stripes = (5.0 * (-1) ** torch.arange(8)).expand(1, 3, 6, 7, 8)
    assert (DiffusionLoss()(stripes), compute_variation_loss(stripes)) == (0, 100)


@pytest.mark.filterwarnings("ignore:monai.networks.blocks.Warp")
@pytest.mark.parametrize("padding", ["border", "zeros"])
@pytest.mark.parametrize("warp", [CtregWarp, MonaiWarp])
def test_warp_and_gradient_match_monai_and_a_bfloat16_identity_is_exact(warp, padding):
    actual_input, reference_input = ((4 * create_noise(1, 3) - 2).requires_grad_() for _ in range(2))
    warped = warp(padding)(create_noise(0), actual_input), Warp(padding_mode=padding)(create_noise(0), reference_input)
    assert torch.allclose(*warped, atol=1e-5)
    torch.autograd.backward([image.square().sum() for image in warped])
    assert (
        torch.isclose(actual_input.grad, reference_input.grad, atol=1e-4).float().mean() > 0.9999
    )  # The gradient is discontinuous at voxel centers.
    assert torch.allclose(
        warp(padding)(create_noise(0), torch.zeros_like(actual_input).bfloat16()), create_noise(0), atol=1e-5
    )


def test_correlation_loss_matches_analytic_values():
    # Deviations (-1, 0, 1) and (-1, 1, 0): covariance 1/3, variances 2/3.
    a, b = torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[[1.0, 3, 2]]])
    assert (
        compute_correlation_loss(a, b),
        compute_correlation_loss(a, 5 * a + 1),
        compute_correlation_loss(a, -a),
    ) == approx((0.5, 0, 2), abs=1e-6)


def test_orthogonality_and_determinant_losses_match_analytic_values():
    rotation = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])[None]
    stretched = rotation @ torch.diag(torch.tensor([2.0, 1, 1.5]))
    assert compute_orthogonality_loss(stretched) == approx(-6 + (4 + 1 / 4) + 2 + (9 / 4 + 4 / 9))
    assert compute_determinant_loss(stretched) == approx((3 - 1) ** 2)
    assert compute_orthogonality_loss(rotation) == compute_determinant_loss(rotation) == 0


def test_orthogonality_has_a_gradient_at_the_identity():
    matrix = torch.eye(3)[None].requires_grad_()
    compute_orthogonality_loss(matrix).backward()
    assert torch.equal(matrix.grad, torch.zeros(1, 3, 3))


def test_variation_loss_matches_analytic_value():
    assert compute_variation_loss(create_linear_displacement([[0.5, 0, 0], [0, 0, 2], [0, 0, 0]])) == approx(
        (0.25 + 4) / 3
    )


def test_negative_jacobian_loss_matches_analytic_values():
    assert compute_negative_jacobian_loss(create_linear_displacement(np.diag([-1.5, 1, 0]))) == approx(
        2
    )  # J = -0.5 · 2
    assert compute_negative_jacobian_loss(create_linear_displacement(np.diag([-0.9, 0, 0]))) == 0
    assert compute_negative_jacobian_loss(create_linear_displacement(np.diag([-0.9, 0, 0])), margin=0.25) == approx(
        0.3, rel=1e-4
    )
