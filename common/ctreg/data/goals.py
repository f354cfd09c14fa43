"""Clinical goals: limits on the DVH metrics of structures."""

from dataclasses import dataclass

from ctreg.data.structures import Structure


@dataclass(frozen=True)
class Constraint:
    """A limit on one DVH metric. Doses are in Gy, and are EQD2 if `alpha_beta` is set.

    Attributes:
        metric: mean, max or min; D or DC, the dose that bounds the hottest or the coldest `amount` of volume;
            V or CV, the volume that receives more or less than the dose `amount`.
        amount: the x of Dx, DCx, Vx or CVx.
        volume_unit: ml or %: the unit of `amount` for D and DC, and of `limit` for V and CV.
        at_most: whether `limit` is an upper limit.
        limit: the limit, in `unit`.
        alpha_beta: the α/β ratio in Gy; None for physical dose.
        text: the constraint as the goals file spells it.
    """

    metric: str
    amount: float = 0.0
    volume_unit: str = "%"
    at_most: bool = True
    limit: float = 0.0
    alpha_beta: float | None = None
    text: str = ""

    @property
    def is_volume_limit(self) -> bool:
        """Whether `limit` is a volume rather than a dose."""
        return self.metric in ("V", "CV")

    @property
    def unit(self) -> str:
        """The unit of `limit` and of the metric."""
        if self.is_volume_limit:
            return self.volume_unit
        return "Gy EQD2" if self.alpha_beta else "Gy"

    def is_met_by(self, value: float) -> bool:
        """Return whether the metric's `value`, in `unit`, satisfies the limit."""
        return value <= self.limit if self.at_most else value >= self.limit


@dataclass(frozen=True)
class Goal:
    """A constraint on one structure.

    Attributes:
        structure: the structure whose DVH is evaluated.
        constraint: the limit on that DVH.
    """

    structure: Structure
    constraint: Constraint
