"""The records in the metrics.json of the segmentation run and of the template run."""

from typing import Annotated

from ctreg.results.provenance import Provenance
from ctreg.results.record import Record, declare_json_key
from ctreg.results.scores import DiceScores


class ScanVerdict(Record):
    """The quality check of one scan's registration.

    Attributes:
        name: The scan's name in the data set, without any patient's name.
        verdict: `pass`, `warn` or `fail`. A scan that fails does not contribute to the result.
        verdict_reasons: The failures, followed by the warnings.
    """

    name: str
    verdict: str
    verdict_reasons: list[str]


class FusedLabel(Record):
    """One label value of the atlases.

    Attributes:
        value: The label value.
        volume_ml: Its volume in the fused label map.
        is_propagated_only: Whether no atlas's mask of this label guided a registration.
    """

    value: int
    volume_ml: float
    is_propagated_only: Annotated[bool, declare_json_key("carried_only")]


class SegmentationMetrics(Provenance):
    """The metrics.json of a multi-atlas segmentation.

    Attributes:
        format_version: The version of the JSON format.
        verdict: The verdict of the whole run.
        atlases: The verdict of each atlas.
        notes: Messages for the user.
        labels: The fused labels; unset if every atlas failed.
        dice: The Dice against `--moving_labels`; unset without them.
    """

    format_version: int
    verdict: str
    atlases: list[ScanVerdict]
    notes: list[str]
    labels: list[FusedLabel] = []
    dice: DiceScores | None = None


class TemplateMetrics(Provenance):
    """The metrics.json of a template run.

    Attributes:
        format_version: The version of the JSON format.
        verdict: The verdict of the last round.
        scans: The verdict of each scan in the last round.
        notes: Messages for the user.
    """

    format_version: int
    verdict: str
    scans: list[ScanVerdict]
    notes: list[str]
