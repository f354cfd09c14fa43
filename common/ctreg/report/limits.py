"""The limits that a result's page shows beside its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ctreg.results.registration import RegistrationRecord

SIGNED_ACTION_LEVELS = ("max_volume_percent", "max_outline_mm", "max_depth_mm")
"""The action levels that apply to the magnitude of a signed change."""


@dataclass(frozen=True)
class Limit:
    """A tolerance or an action level.

    Attributes:
        value: in the unit of the metric.
        sign: the printed prefix: `≤` for a maximum, `≥` for a minimum, and `±` for a maximum of the magnitude.
    """

    value: float
    sign: Literal["≤", "≥", "±"] = "≤"

    def is_exceeded_by(self, metric: float | None) -> bool:
        """Return whether `metric` is known and violates the limit."""
        if metric is None:
            return False
        return {"≤": metric > self.value, "≥": metric < self.value, "±": abs(metric) > self.value}[self.sign]

    def add_offset(self, offset: float) -> Limit:
        """Return the limit with `offset` added to its value."""
        return replace(self, value=self.value + offset)

    def __str__(self) -> str:
        return f"{self.sign}\N{NO-BREAK SPACE}{round(self.value, 2):g}"


DICE_LIMIT = Limit(0.8, "≥")
"""The wider end of the tolerance of AAPM TG-132, which is 0.80 to 0.90."""

DISTANCE_LIMIT_MM = Limit(3.0)
"""The wider end of the tolerance of AAPM TG-132, which is 2 to 3 mm."""


def get_uncertainty_limit(record: RegistrationRecord) -> Limit | None:
    """Return the limit in mm that the quality check of `record` applied to mean surface uncertainties, if any."""
    limit_mm = record.quality_limits.max_surface_uncertainty_mm if record.quality_limits else None
    return None if limit_mm is None else Limit(limit_mm)


def create_limits(record: RegistrationRecord, action_levels: Mapping[str, float | None]) -> dict[str, Limit | None]:
    """Return the limits of a page by name.

    Args:
        record: the result that the page shows.
        action_levels: by option name, which their limits keep; None for a disabled level.
    """
    limits: dict[str, Limit | None] = {
        name: None if level is None else Limit(level, "±" if name in SIGNED_ACTION_LEVELS else "≤")
        for name, level in action_levels.items()
    }
    return limits | {
        "dice": DICE_LIMIT,
        "distance_mm": DISTANCE_LIMIT_MM,
        "folded_voxels": Limit(0),
        "inverse_consistency_mm": Limit(record.max_spacing_mm),
        "uncertainty_mm": get_uncertainty_limit(record),
    }
