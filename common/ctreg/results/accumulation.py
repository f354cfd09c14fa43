"""The metrics.json of a dose accumulation."""

from typing import Annotated

from ctreg.results.dose import DoseGridSummary, DoseStatistics
from ctreg.results.provenance import Identity, Provenance
from ctreg.results.record import Record, declare_json_key
from ctreg.results.scores import FieldStatistics, RigidParameters
from ctreg.results.structures import Side


class AccumulatedFraction(Record):
    """One row of the fraction list, with its registration.

    Attributes:
        line_number: its line in the list.
        weight: the ratio of its dose that was delivered.
        report_url: the relative link to its page.
        files: its input paths by option name; empty for an anonymous run.
        verdict: the status of its registration's quality check, which `verdict_reasons` explains.
        rigid: the registration's linear part as rigid parameters; None if it is not rigid.
        field: the regularity of the forward DVF.
        initial_moving_to_fixed: the 4×4 matrix of its couch match in LPS mm; None without one.
    """

    line_number: Annotated[int, declare_json_key("line")]
    weight: float
    report_url: Annotated[str, declare_json_key("report")]
    files: dict[str, str]
    verdict: str
    verdict_reasons: list[str]
    rigid: RigidParameters | None
    field: FieldStatistics
    initial_moving_to_fixed: Annotated[list[list[float]] | None, declare_json_key("start")]


class AccumulatedDoseComparison(Record):
    """A structure's dose in Gy.

    Attributes:
        accumulated: the sum of the fractions.
        planned: the whole plan; set only if the planning CT has a dose.
    """

    accumulated: Annotated[DoseStatistics, declare_json_key("after")]
    planned: Annotated[DoseStatistics | None, declare_json_key("before")] = None


class AccumulatedStructure(Record):
    """A structure of the planning CT.

    Attributes:
        name: the ROI name.
        color: the RGB display color, from 0 to 255.
        imaged_ratio: its mean ratio of the dose that was both calculated and inside a CBCT's field of view.
        doses: its dose, under the key `fixed`, as in the metrics.json of a registration.
    """

    name: str
    color: Annotated[list[int], declare_json_key("colour")]
    imaged_ratio: Annotated[float, declare_json_key("seen")]
    doses: Annotated[dict[Side, AccumulatedDoseComparison], declare_json_key("dose")]


class AccumulationMeasurements(Record):
    """The sum of the doses of a fraction list.

    Attributes:
        format_version: the version of the file format.
        verdict: the worst verdict of the registrations.
        fractions: in the order of the list.
        total_weight: the sum of their weights.
        assumptions: a message for each assumption, with the volume of the patient that it concerns.
        max_dose_gy: the maximum of the sum.
        structures: the planning CT's structures that have a volume.
        doses: under the key `fixed`, the maximum of the sum and the plan, at which the DVHs end.
        identity: None for an anonymous run.
    """

    format_version: int
    verdict: str
    fractions: list[AccumulatedFraction]
    total_weight: float
    assumptions: list[str]
    max_dose_gy: float
    structures: list[AccumulatedStructure]
    doses: dict[Side, DoseGridSummary]
    identity: Identity | None


class AccumulationRecord(Provenance, AccumulationMeasurements):
    """The whole metrics.json of a dose accumulation."""
