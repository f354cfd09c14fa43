"""Dose statistics of structures. Doses have the units of their RT Dose object: Gy, or relative."""

from typing import Annotated

from ctreg.results.record import Record, declare_json_key


class DoseRanges(Record):
    """The [lowest, highest] value of each statistic within the registration's uncertainty; None if it is unknown."""

    mean: list[float] | None
    d95: list[float] | None
    d2: list[float] | None


class DoseStatistics(Record):
    """The dose in one structure. A value is None if the structure was not imaged or extends beyond the dose grid.

    Attributes:
        mean: the mean dose.
        d95: the minimum dose of the hottest 95 % of the volume.
        d2: the minimum dose of the hottest 2 % of the volume.
        dvh: the cumulative DVH, as volume ratios at evenly spaced doses from 0 to the dose grid's maximum.
        ratio_outside_dose_grid: the ratio of the volume that lies beyond the dose grid.
        ranges: set only if the dose depends on a registration that has an uncertainty.
    """

    mean: float | None
    d95: float | None
    d2: float | None
    dvh: Annotated[list[float] | None, declare_json_key("curve")] = None
    ratio_outside_dose_grid: Annotated[float, declare_json_key("outside_dose_grid")] = 0.0
    ranges: Annotated[DoseRanges | None, declare_json_key("range")] = None


class DoseComparison(Record):
    """One dose distribution in one structure.

    Attributes:
        before: on the anatomy of the scan that the dose belongs to.
        after: on the fraction's anatomy; set only for a planned dose.
    """

    before: DoseStatistics
    after: DoseStatistics | None = None


class DoseGridSummary(Record):
    """A scan's dose distribution.

    Attributes:
        units: the DICOM Dose Units, `GY` or `RELATIVE`.
        max_dose: the maximum of the dose grid.
    """

    units: str
    max_dose: Annotated[float, declare_json_key("max")]
