"""The options of every run that registers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ctreg.io.case_options import CaseOptions
from ctreg.options import declare_option


@dataclass(frozen=True, kw_only=True)
class RegistrationOptions(CaseOptions):
    """The options of a case, of the outputs and of the pipeline."""

    pipeline_options: ClassVar[Collection[str]] = (
        "checkpoint", "device", "linear", "network", "refine", "demons", "unfold"
    )  # fmt: skip

    dataset_dir: Path | None = declare_option(
        None, "a batch: a directory, a CSV list, or a Decathlon or Learn2Reg list"
    )
    output_dir: Path = declare_option("output", "the directory of the results")
    learn2reg: bool = declare_option(False, "true also writes the displacement field in Learn2Reg's format")
    anonymous: bool = declare_option(False, "true omits IDs, dates, descriptions and paths from pages and tables")
    checkpoint: Path | None = declare_option(None, "a model.pt from training; by default the shipped weights")
    device: str = declare_option("auto", "cpu, cuda or cuda:N")
    linear: bool = declare_option(True, "false skips the linear stage")
    network: bool = declare_option(True, "false skips the network")
    refine: bool = declare_option(True, "false skips the iterative refinement")
    demons: bool = declare_option(False, "true runs ITK's Demons, as a baseline")
    unfold: bool = declare_option(True, "false skips the fold correction; for experiments only")

    @classmethod
    def list_options_except(cls, *names: str) -> tuple[str, ...]:
        """Return the names of all options but `names`, for the `excluded_options` of a run that takes only those."""
        return tuple(name for name in cls.get_declared_fields() if name not in names)
