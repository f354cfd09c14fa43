"""Scores of a registration: overlap, distances and the regularity of its DVF."""

from typing import Annotated

from ctreg.results.record import Record, declare_json_key


class DiceScores(Record):
    """Dice coefficients of several masks. One is None if both of its masks are empty.

    Attributes:
        union: the Dice of the union of all masks.
        mean: the mean over `per_label`.
        per_label: the Dice of each mask, by its name or label value.
    """

    union: float | None
    mean: float | None
    per_label: Annotated[dict[str, float | None], declare_json_key("each")]


class DistanceStatistics(Record):
    """The mean, 95th percentile and maximum of distances in mm."""

    mean: float
    p95: float
    max: float


class AlignmentScores(Record):
    """The scores of one alignment against the user's annotations.

    Attributes:
        dice: set if both scans have a label map.
        landmark_error_mm: the target registration error; set if both scans have points.
    """

    dice: DiceScores | None = None
    landmark_error_mm: DistanceStatistics | None = None


class StepScore(Record):
    """The Dice of the bundle's automatic masks after the pipeline step `step_name`."""

    step_name: Annotated[str, declare_json_key("step")]
    dice: DiceScores


class FieldStatistics(Record):
    """The regularity of a DVF, from its Jacobian determinants by one-sided differences.

    Attributes:
        folded_voxels: the number of cells whose determinant is not positive.
        min_jacobian: the lowest determinant, which lies at `min_jacobian_lps` in the fixed scan, in mm.
        max_jacobian: the highest determinant, which lies at `max_jacobian_lps`.
        sd_log_jacobian: the standard deviation of the determinant's logarithm.
        learn2reg_sdlogj: Learn2Reg's SDlogJ; set if the fixed scan has a mask.
    """

    folded_voxels: int
    min_jacobian: float
    max_jacobian: float
    min_jacobian_lps: list[float] = []
    max_jacobian_lps: list[float] = []
    sd_log_jacobian: float
    learn2reg_sdlogj: float | None = None


class RigidParameters(Record):
    """The rigid transform from the moving scan onto the fixed scan: a rotation about `center_lps`, then a shift.

    Attributes:
        shift_mm: along L, P and S.
        angles_deg: right-handed, about L, then P, then S.
        center_lps: the centre of the moving scan, in mm.
        moving_to_fixed: the same transform as a 4×4 matrix in LPS mm.
    """

    shift_mm: list[float]
    angles_deg: list[float]
    center_lps: Annotated[list[float], declare_json_key("centre_lps")]
    moving_to_fixed: list[list[float]]
