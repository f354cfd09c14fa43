"""The fractionation, prescriptions and beam directions of a treatment plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class FractionGroup:
    """One item of the Fraction Group Sequence. A value that the item does not state is None.

    Attributes:
        number: the FractionGroupNumber.
        fraction_count: the NumberOfFractionsPlanned.
        beam_numbers: the beams that the group references.
        treatment_beam_numbers: `beam_numbers` without the set-up fields.
        beam_dose_gy: the sum of BeamDose for one fraction. It is the dose at one point, which may be far from the
            target.
        meterset: the sum of BeamMeterset for one fraction, in monitor units.
    """

    number: str
    fraction_count: int | None
    beam_numbers: frozenset[str]
    treatment_beam_numbers: frozenset[str]
    beam_dose_gy: float | None
    meterset: float | None


@dataclass(frozen=True)
class Plan:
    """The content of an RT Plan that ctreg uses. A field that the plan does not state is empty.

    Attributes:
        source_directions_lps: unit vectors of shape (N, 3) from the isocenter toward the source of each beam.
            An arc has several.
        beam_numbers: the treatment beams.
        prescriptions_gy: the distinct target prescriptions, in ascending order.
        groups: the fraction groups that deliver treatment. A second one is a boost.
        imaging_groups: the other fraction groups, such as those of portal images.
    """

    source_directions_lps: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    beam_numbers: frozenset[str] = frozenset()
    prescriptions_gy: Sequence[float] = ()
    groups: Sequence[FractionGroup] = ()
    imaging_groups: Sequence[FractionGroup] = ()

    @property
    def group_fraction_counts(self) -> list[int]:
        """The fraction count of each of `groups` that states one."""
        return [group.fraction_count for group in self.groups if group.fraction_count]

    @property
    def fraction_count(self) -> int | None:
        """The number of fractions, if the plan has a single group and that group states it."""
        return self.groups[0].fraction_count if len(self.groups) == 1 else None
