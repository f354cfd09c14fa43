"""Wrappers that run a stage, or keep its result, only if it lowers a cost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.ops.filters import downsample
from ctreg.registration.pair import ImagePair
from ctreg.registration.similarity import MIN_TISSUE_INTENSITY, standardize_locally
from ctreg.registration.steps import Stage, Step, StepKind
from ctreg.registration.texture import compute_texture_correlation

SPACING_MM = 6.0
FALLBACK_COST_RATIO = 0.8
"""A stage's result is discarded if its initial field had less than this ratio of its cost."""

TEXTURE_SPACING_MM = 2.0
MIN_TEXTURE_CORRELATION = 0.1
"""Unrelated scans reach almost this, so a loss from below it means nothing."""

CostFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (fixed, warped, weight) to a scalar that is 0 for equal images."""


def compute_squared_difference(fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
    """Compute the weighted sum of squared differences.

    Args:
        fixed: (B, C, X, Y, Z).
        warped: the moving image on the same grid.
        weight: (B, 1, X, Y, Z), the weight of each voxel.
    """
    return ((fixed - warped).square() * weight).sum()


def compute_decorrelation(fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
    """Sum 1 minus the local correlation over the tissue, which is insensitive to gas and fluid.

    Args:
        fixed: a windowed CT (B, 1, X, Y, Z).
        warped: the moving image on the same grid.
        weight: (B, 1, X, Y, Z), the weight of each voxel.
    """
    _, _, correlation = standardize_locally(fixed, warped, weight)
    return ((1 - correlation) * downsample(weight * (fixed > MIN_TISSUE_INTENSITY))).sum()


def _compute_costs(cost: CostFunction, pair: ImagePair, old_field: Field, new_field: Field) -> tuple[Tensor, Tensor]:
    """Compute the cost of both fields on the voxels that are in the common FOV under both."""
    level = pair.create_level(new_field.grid, SPACING_MM)
    old_warped, old_weight = level.warp_moving(old_field)
    new_warped, new_weight = level.warp_moving(new_field)
    weight = old_weight * new_weight
    return cost(level.fixed, old_warped, weight), cost(level.fixed, new_warped, weight)


def _loses_texture(pair: ImagePair, old_field: Field, new_field: Field) -> bool:
    """Return whether the faint texture correlates worse under `new_field`.

    Gas and shading can pull a field away from the anatomy while they lower the cost that the stage minimizes.
    """
    level = pair.create_level(new_field.grid, TEXTURE_SPACING_MM)
    old_correlation = compute_texture_correlation(level, old_field)
    return old_correlation > MIN_TEXTURE_CORRELATION and compute_texture_correlation(level, new_field) < old_correlation


@dataclass(frozen=True)
class FallbackStage:
    """Reverts to the initial field if that has a clearly lower squared difference than a stage's result.

    A network expects motion, and predicts some even between scans that are already aligned.

    Attributes:
        stage: the wrapped stage, which must yield at least one step.
        texture_check_ratio: a result that keeps more than this ratio of the decorrelation is also reverted if it
            loses texture correlation. That needs windowed CTs; None skips the check.
    """

    stage: Stage
    texture_check_ratio: float | None = None

    def _is_worse(self, pair: ImagePair, old_field: Field, new_field: Field) -> bool:
        old_cost, new_cost = _compute_costs(compute_squared_difference, pair, old_field, new_field)
        if old_cost < FALLBACK_COST_RATIO * new_cost:
            return True
        if self.texture_check_ratio is None:
            return False
        old_cost, new_cost = _compute_costs(compute_decorrelation, pair, old_field, new_field)
        return bool(new_cost > self.texture_check_ratio * old_cost) and _loses_texture(pair, old_field, new_field)

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the steps of `stage` on `pair`, and then `field` again if that was better."""
        steps = list(self.stage(pair, field))
        yield from steps
        if self._is_worse(pair, field, steps[-1].field):
            note = "The network's field was dropped: the scans matched better without it."
            yield Step(field, StepKind.DEFORMABLE, [note])


@dataclass(frozen=True)
class ConditionalStage:
    """Runs a stage only if a fast trial lowers the cost enough.

    A well-trained network makes the refinement's coarse levels redundant, and a briefly trained one does not.

    Attributes:
        trial: the fast stage, whose steps are not yielded.
        stage: continues from the trial's field.
        cost: compares the images.
        max_cost_ratio: `stage` runs if the trial's cost is below this ratio of the initial field's.
        checks_texture: whether the result is discarded if it loses texture correlation. That needs windowed CTs.
    """

    trial: Stage
    stage: Stage
    cost: CostFunction
    max_cost_ratio: float
    checks_texture: bool = False

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the steps of `stage` on `pair`; nothing if the trial does not improve enough on `field`."""
        *_, trial = self.trial(pair, field)
        old_cost, new_cost = _compute_costs(self.cost, pair, field, trial.field)
        if new_cost < self.max_cost_ratio * old_cost:
            steps = list(self.stage(pair, trial.field))
            if not (self.checks_texture and steps and _loses_texture(pair, field, steps[-1].field)):
                yield from steps
