"""Prior knowledge about an image pair: masks, displacement priors and the user's constraints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume

if TYPE_CHECKING:
    from ctreg.registration.pair import ImagePair


@dataclass(frozen=True, eq=False)
class DisplacementPrior:
    """A quadratic penalty on the distance from a given field.

    Attributes:
        field: the expected map from fixed to moving points.
        weight: the weight of the penalty in the fixed frame, relative to the image term of one voxel.
    """

    field: Field
    weight: Volume


@dataclass(frozen=True, eq=False)
class UserConstraints:
    """The user's constraints on the field. Masks are partial volumes from 0 to 1, each on a separate grid.

    Attributes:
        points: corresponding fixed and moving landmarks, each (N, 3) in LPS mm.
        contours: pairs of corresponding fixed and moving masks.
        rigid: masks on the fixed scan, each of which must move rigidly.
    """

    points: tuple[np.ndarray, np.ndarray] | None = None
    contours: Sequence[tuple[Volume, Volume]] = ()
    rigid: Sequence[Volume] = ()


@dataclass(frozen=True, eq=False)
class PairContext:
    """What the stages know about a pair besides its channels. Masks are partial volumes in the fixed frame.

    Attributes:
        resolution_mm: the edge of a cube with the voxel volume of the coarser scan.
        has_region: whether the user restricted the registration to a region of interest.
        bone_mask: the fixed scan's bones. Preprocessing segments them, and a step's `bones` replace them.
        bone_prior: the motion of the bones, once a step's `bones` have provided it.
        exclusion_mask: suspected anatomical change, which the similarity ignores; from a step's `exclusion_mask`.
        sliding_lungs: the lungs, if a deep breath made a stage register them apart from the chest wall.
        source_scans: the fixed and the moving scan before preprocessing, for a stage that needs their full resolution.
        anatomy_pair: if the pair holds organ masks, the spine, the body and the CT around them.
        organ_pair: if the pair holds images, the masks of their organs.
        user_constraints: the landmarks, contours and rigid structures that the user gave.
    """

    resolution_mm: float = 0.0
    has_region: bool = False
    bone_mask: Volume | None = None
    bone_prior: DisplacementPrior | None = None
    exclusion_mask: Volume | None = None
    sliding_lungs: Volume | None = None
    source_scans: Sequence[Scan] | None = None
    anatomy_pair: ImagePair | None = None
    organ_pair: ImagePair | None = None
    user_constraints: UserConstraints = UserConstraints()
