"""The options of the evaluation run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ctreg.api.options import RegistrationOptions
from ctreg.options import declare_option


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(RegistrationOptions):
    """Without `dataset_dir`, phantoms are scored. `fixed` is the atlas for a data set of single scans."""

    excluded_options: ClassVar[Collection[str]] = (
        *("moving", "moving_labels", "fixed_points", "moving_points", "fixed_structures", "moving_structures"),
        *("fixed_dose", "moving_dose", "rigid_structures", "learn2reg", "fixed_mask", "steer", "same_structures"),
        "anonymous",
    )

    name: str = declare_option("ctreg", "the name of this method in the tables")
    fields_dir: Path | None = declare_option(None, "another tool's ITK displacement fields, CASE.nii.gz, to score too")
    against: Path | None = declare_option(None, "the output_dir of an earlier evaluation, to compare its methods")
    labels: list[int] | None = declare_option(None, 'the label values to score, such as "[1, 2]"; None: all')
    pictures: int = declare_option(6, "the number of cases whose steps are plotted")
