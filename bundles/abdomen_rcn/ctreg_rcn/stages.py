"""The linear stage and the network stage of the abdomen bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from ctreg.geometry.field import Field
from ctreg.io.checkpoint import Checkpoint
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import Step, StepKind
from ctreg_rcn.context_masks import BODY_CHANNEL, append_context_masks
from ctreg_rcn.extent import Extent
from ctreg_rcn.network import RecursiveCascades


def _compute_extents(organs: ImagePair, anatomy: ImagePair | None) -> tuple[Extent, Extent]:
    """Compute the fixed and the moving extent; with `anatomy`, their in-plane part is the body's."""
    fixed, moving = (Extent.from_masks(masks.with_data(masks.data[:, :-1])) for masks in (organs.fixed, organs.moving))
    if anatomy is None:
        return fixed, moving
    return (
        fixed.with_body_cross_section(anatomy.fixed.with_data(anatomy.fixed.data[:, BODY_CHANNEL])),
        moving.with_body_cross_section(anatomy.moving.with_data(anatomy.moving.data[:, BODY_CHANNEL])),
    )


@dataclass(frozen=True)
class MomentAlignmentStage:
    """Aligns the centroid and the spread of the organs. The affine subnetwork corrects the residual."""

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield `field` with the alignment of the organ masks in `pair` as its linear part."""
        fixed, moving = _compute_extents(pair, pair.context.anatomy_pair)
        yield Step(Field(field.deformation, field.grid, fixed.compute_alignment(moving)), StepKind.LINEAR)


@dataclass(frozen=True)
class CascadeStage:
    """Runs the recursive cascaded network on a grid of the size that it was trained with.

    Attributes:
        weights: The checkpoint of a `RecursiveCascades`.
    """

    weights: Checkpoint

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the field after the affine subnetwork and after each cascade.

        Args:
            pair: The organ masks, or an intra-patient pair that has them in its context.
            field: The initial field, of which only the linear part is used.
        """
        settings = self.weights.settings
        organs = pair.context.organ_pair or pair
        anatomy = pair.context.anatomy_pair if settings["match"] == "anatomy" else None
        fixed_extent, moving_extent = _compute_extents(organs, anatomy)
        fixed_grid = fixed_extent.create_common_grid(moving_extent, field.linear, settings["box"])
        moving_grid = fixed_grid.apply_affine(field.linear)
        fixed = organs.fixed.resample_to(fixed_grid).data
        moving = organs.moving.resample_to(moving_grid).data
        if anatomy:
            fixed = append_context_masks(fixed, anatomy.fixed.resample_to(fixed_grid, padding="zeros").data)
            moving = append_context_masks(moving, anatomy.moving.resample_to(moving_grid, padding="zeros").data)
        _, outputs = cast(RecursiveCascades, self.weights.network).run_subnetworks(fixed, moving)
        for output in outputs:
            grid = fixed_grid.resize(output.displacement.shape[2:])
            yield Step(Field(output.displacement, grid, field.linear), StepKind.DEFORMABLE)
