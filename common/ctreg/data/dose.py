"""A dose distribution with the attributes of its RT Dose."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydicom import Dataset

from ctreg.geometry.volume import Volume


@dataclass(frozen=True)
class Dose:
    """A dose distribution with the attributes of the RT Dose module (PS3.3 C.8.8.3).

    Attributes:
        volume: the dose values in `units`, of shape (1, 1, D, H, W).
        units: the DoseUnits, GY or RELATIVE.
        dose_type: the DoseType, such as PHYSICAL.
        summation_type: the DoseSummationType, such as PLAN.
        grid_scaling: the DoseGridScaling of the source file; 0 if there is none.
        plan_references: the items of the Referenced RT Plan Sequence.
        source_references: references to the RT Doses that it was read or derived from.
        heterogeneity_corrections: the values of TissueHeterogeneityCorrection.
        is_warped: whether ctreg warped it from another dose, so that it does not reflect the fraction's densities.
    """

    volume: Volume
    units: str = "GY"
    dose_type: str = "PHYSICAL"
    summation_type: str = "PLAN"
    grid_scaling: float = 0.0
    plan_references: Sequence[Dataset] = field(default=(), repr=False)
    source_references: Sequence[Dataset] = field(default=(), repr=False)
    heterogeneity_corrections: Sequence[str] = ()
    is_warped: bool = False

    @property
    def is_single_session(self) -> bool:
        """Whether it is the dose of one fraction. The types FRACTION and BEAM cover all fractions of a group."""
        return self.summation_type.endswith("_SESSION")
