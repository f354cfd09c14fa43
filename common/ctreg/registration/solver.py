"""One regularized Gauss-Newton step, solved by preconditioned conjugate gradients on DCT coefficients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctreg.cuda_graphs import cache_device_constants
from ctreg.geometry.jacobian import compute_jacobian_determinant
from ctreg.ops.filters import (
    SPATIAL_AXES,
    compute_box_max,
    compute_box_mean,
    compute_central_difference,
    compute_laplacian,
    multiply_axes,
)
from ctreg.registration.similarity import NormalEquations


@cache_device_constants
def _create_dct_basis(length: int, frequency_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Create the first rows of the orthonormal DCT-II, and the eigenvalues of `compute_laplacian` on them."""
    frequencies = torch.arange(frequency_count, device=device) * (math.pi / length)
    basis = torch.cos(frequencies[:, None] * (torch.arange(length, device=device) + 0.5))
    return basis / basis.norm(dim=1, keepdim=True), 2 - 2 * torch.cos(frequencies)


def _compute_divergence(vectors: Tensor) -> Tensor:
    differences = [compute_central_difference(vectors[:, [index]], axis) for index, axis in enumerate(SPATIAL_AXES)]
    return torch.cat(differences, dim=1).sum(1, keepdim=True) / 2


def _compute_gradient(values: Tensor) -> Tensor:
    """Apply the negative adjoint of `_compute_divergence`."""
    components = []
    for axis in SPATIAL_AXES:
        length = values.shape[axis] - 2
        interior = values.narrow(axis, 1, length)
        component = torch.zeros_like(values)
        component.narrow(axis, 0, length).add_(interior)
        component.narrow(axis, 2, length).sub_(interior)
        components.append(component)
    return torch.cat(components, dim=1) / 2


def _solve_conjugate_gradients(
    apply_matrix: Callable[[Tensor], Tensor], residual: Tensor, preconditioner: Tensor, iterations: int
) -> Tensor:
    """Solve for the right-hand side `residual`, which is overwritten, from 0 and with a diagonal preconditioner."""
    solution = torch.zeros_like(residual)
    direction = preconditioner * residual
    residual_norm = (residual * direction).sum()
    for _ in range(iterations):
        product = apply_matrix(direction)
        step_length = residual_norm / (direction * product).sum().clamp(min=1e-20)
        solution.addcmul_(step_length, direction)
        residual.addcmul_(-step_length, product)
        preconditioned = preconditioner * residual
        previous_norm, residual_norm = residual_norm, (residual * preconditioned).sum()
        direction = preconditioned.addcmul_(residual_norm / previous_norm.clamp(min=1e-20), direction)
    return solution


@dataclass(frozen=True)
class Solver:
    """Minimizes the mean squared image difference plus regularizers of the deformation u, with lengths in mm.

    Attributes:
        bending: the weight of the bending energy |∇²u|².
        charbonnier_scale_per_mm: above this curvature the bending energy grows linearly, not quadratically, so the
            field can shear where a lung slides along the chest wall and remain stiff elsewhere.
        diffusion: the weight of |∇u|².
        damping: the weight of |∇step|², which keeps each step smooth.
        bandwidth: the ratio of the DCT frequencies along each axis that a step may contain.
        iterations: the number of conjugate-gradient iterations.
        volume: the weight of the squared logarithm of the factor by which a volume change exceeds `volume_range`.
        volume_range: the Jacobian determinants that are not penalized.
    """

    bending: float
    charbonnier_scale_per_mm: float
    diffusion: float
    damping: float
    bandwidth: float
    iterations: int
    volume: float = 0.0
    volume_range: Sequence[float] = (0.3, 4.0)

    def _compute_log_volume_excess(self, deformation: Tensor) -> Tensor:
        """Compute the logarithm of the factor by which the Jacobian determinant lies outside `volume_range`."""
        determinant = compute_jacobian_determinant(deformation).clamp_(min=0.05)
        return (determinant / determinant.clamp(*self.volume_range)).log_()

    def solve_step(
        self, equations: NormalEquations, deformation: Tensor, spacing_mm: float, bending_factor: Tensor | float = 1
    ) -> Tensor:
        """Solve for the Gauss-Newton step, without synchronizing with the device.

        The regularizers are nearly diagonal in the DCT basis, which gives the preconditioner.

        Args:
            equations: the image term, with one block per voxel of `deformation`.
            deformation: (1, 3, X, Y, Z), the deformation to regularize, in voxels of its grid.
            spacing_mm: the isotropic spacing of that grid.
            bending_factor: multiplies `bending`; a scalar or (1, 1, X, Y, Z).

        Returns:
            The step, with the shape and unit of `deformation`.
        """
        spectra = [
            _create_dct_basis(length, math.ceil(length * self.bandwidth), deformation.device)
            for length in deformation.shape[2:]
        ]
        bases = [basis for basis, _ in spectra]
        inverse_bases = [basis.T for basis in bases]
        eigenvalues_x, eigenvalues_y, eigenvalues_z = (axis_eigenvalues for _, axis_eigenvalues in spectra)
        eigenvalues = eigenvalues_x[:, None, None] + eigenvalues_y[:, None] + eigenvalues_z

        curvature = compute_laplacian(deformation)
        squared_curvature = compute_box_mean(curvature.square().sum(1, keepdim=True))
        relative_squared_curvature = squared_curvature / (spacing_mm * self.charbonnier_scale_per_mm) ** 2
        bending_weight = (1 + relative_squared_curvature).rsqrt() * (self.bending / spacing_mm**2) * bending_factor
        # A voxel of the deformation is two voxels of the images.
        hessian_columns = [4 * column for column in equations.get_hessian_columns()]
        diagonal = (self.diffusion + self.damping) * eigenvalues + 1e-4
        mean_hessian_diagonal = torch.stack([column[:, axis].mean() for axis, column in enumerate(hessian_columns)])
        preconditioner = 1 / (
            diagonal + bending_weight.mean() * eigenvalues**2 + mean_hessian_diagonal.view(3, 1, 1, 1)
        )

        negative_gradient = (
            2 * equations.negative_gradient - self.diffusion * curvature - compute_laplacian(bending_weight * curvature)
        )
        volume_weight = None
        if self.volume:
            log_volume_excess = self._compute_log_volume_excess(deformation)
            volume_weight = self.volume * compute_box_max(log_volume_excess != 0, 3)
            negative_gradient = negative_gradient + _compute_gradient(self.volume * log_volume_excess)

        def apply_hessian(coefficients: Tensor) -> Tensor:
            step = multiply_axes(coefficients, inverse_bases)
            product = compute_laplacian(compute_laplacian(step).mul_(bending_weight))
            if volume_weight is not None:  # A step adds its divergence to the logarithm of the determinant.
                product -= _compute_gradient(volume_weight * _compute_divergence(step))
            for column, component in zip(hessian_columns, step.split(1, dim=1), strict=True):
                product.addcmul_(column, component)
            return multiply_axes(product, bases).addcmul_(diagonal, coefficients)

        right_hand_side = multiply_axes(negative_gradient, bases)
        solution = _solve_conjugate_gradients(apply_hessian, right_hand_side, preconditioner, self.iterations)
        return multiply_axes(solution, inverse_bases)
