"""Find the results that earlier runs left in a batch's output directory, and remove the identified ones."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ctreg.errors import OutputError
from ctreg.outputs.registration import OUTPUT_NAMES
from ctreg.results.provenance import Provenance
from ctreg.storage.output_directory import recover_directory
from ctreg.storage.removal import stage_removal

OUTDATED = "outdated"
"""The subdirectory that keeps a case's earlier result once its input is invalid, until it is registered again."""


class EarlierResult(Provenance):
    """The part of an earlier metrics.json, of any run, that tells who wrote it.

    Attributes:
        fingerprint: set only by a batch or a course.
    """

    fingerprint: str | None = None

    @property
    def is_anonymous(self) -> bool:
        """Whether the run that wrote it had `--anonymous True`."""
        return bool(self.settings.get("anonymous"))


def find_earlier_results(output_directory: Path) -> Iterator[tuple[Path, EarlierResult]]:
    """Yield each subdirectory that contains a result of ctreg, current or outdated, with that result's record."""
    for directory in sorted(filter(Path.is_dir, output_directory.iterdir())):
        for path in (directory / "metrics.json", directory / OUTDATED / "metrics.json"):
            with suppress(OSError, ValueError):  # Then it is not a result of ctreg.
                result = EarlierResult.from_json(json.loads(path.read_bytes()))
                if "ctreg" in result.versions:
                    yield directory, result


def remove_identified_results(
    output_directory: Path, case_names: Collection[str], identifying_names: Collection[str], inputs: Collection[Path]
) -> list[Path]:
    """Delete the earlier results that identify a patient, and return their directories.

    Only unchanged files that a batch recorded are deleted, and nothing is deleted unless all of them can be.

    Args:
        output_directory: the batch's output directory.
        case_names: the subdirectories that this run replaces anyway.
        identifying_names: subdirectories whose name identifies a patient, whatever they contain.
        inputs: the resolved paths of the run's inputs.

    Raises:
        OutputError: if an identified result was edited, or was not written by a batch into `output_directory`.
    """
    for directory in filter(Path.is_dir, output_directory.iterdir()):
        recover_directory(directory)
    directories = []
    for directory, result in find_earlier_results(output_directory):
        if result.is_anonymous and directory.name not in identifying_names:
            continue
        if directory.name not in case_names and (directory.is_symlink() or result.fingerprint is None):
            raise OutputError(
                f"{directory} holds an identified result that is not of this batch, and --anonymous True was given; "
                "move it, or choose another --output_dir"
            )
        directories.append(directory)
    directories = list(dict.fromkeys(directories))
    with stage_removal(directories, [*OUTPUT_NAMES, OUTDATED], inputs):
        return directories
