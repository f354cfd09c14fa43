"""The records in the metrics.json of the commission run."""

from typing import Annotated

from ctreg.results.provenance import Identity, Provenance
from ctreg.results.record import Record, declare_json_key
from ctreg_vxmpp.known_motion import MotionKind


class Measurement(Record):
    """One measure of a commissioning test.

    Attributes:
        measure: The measure's name, with its unit.
        value: The value rounded to two decimals, or the status of the quality check.
        tolerance: The tolerance in words; empty if there is none.
        is_within_tolerance: Whether the unrounded value meets the tolerance; None if there is none.
    """

    measure: str
    value: float | str
    tolerance: str
    is_within_tolerance: Annotated[bool | None, declare_json_key("within")]


class CommissioningTestResult(Record):
    """The result of one commissioning test.

    Attributes:
        name: The test's name.
        kind: The kind of transformation.
        measurements: The measures, of which the last is the verdict.
        is_within_tolerance: Whether no measurement exceeds its tolerance.
    """

    name: str
    kind: MotionKind
    measurements: Annotated[list[Measurement], declare_json_key("rows")]
    is_within_tolerance: Annotated[bool, declare_json_key("within")]


class CommissioningMetrics(Provenance):
    """The metrics.json of a commission run.

    Attributes:
        format_version: The version of the JSON format.
        tests: The result of each test.
        identity: The CT; None for an anonymous run.
    """

    format_version: int
    tests: list[CommissioningTestResult]
    identity: Identity | None
