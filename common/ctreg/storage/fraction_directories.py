"""The subdirectories of a course: `fractions` has the current fractions only, and `withdrawn` those of earlier runs."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ctreg.errors import wrap_write_errors
from ctreg.storage.output_directory import MANIFEST_NAME
from ctreg.storage.removal import stage_removal

CURRENT_DIRECTORY_NAME = "fractions"
WITHDRAWN_DIRECTORY_NAME = "withdrawn"

_IDENTIFIED_NAME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d_")
"""The name of a fraction's directory starts with its date unless the run was anonymous."""


def _list_result_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that have a manifest."""
    return [path.parent for path in sorted(directory.glob(f"*/{MANIFEST_NAME}")) if not path.parent.is_symlink()]


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _find_unused_path(directory: Path, name: str) -> Path:
    """Return the first of `name`, `name.1`, `name.2` and so on that does not exist in `directory`."""
    candidates = (directory / (f"{name}.{index}" if index else name) for index in count())
    return next(path for path in candidates if not path.exists())


def restore_fractions(output_directory: Path, names: Collection[str]) -> None:
    """Move the withdrawn fractions among `names` back within `output_directory`, which saves their registration."""
    with wrap_write_errors(output_directory):
        for path in _list_result_directories(output_directory / WITHDRAWN_DIRECTORY_NAME):
            target = output_directory / CURRENT_DIRECTORY_NAME / path.name
            if path.name in names and not target.exists():
                target.parent.mkdir(exist_ok=True)
                path.rename(target)
    _remove_if_empty(output_directory / WITHDRAWN_DIRECTORY_NAME)


def withdraw_fractions(output_directory: Path, current_names: Collection[str]) -> list[str]:
    """Withdraw each fraction of `output_directory` that is not in `current_names`, and return a message for each.

    The result is moved rather than deleted, since its CBCT may no longer exist.
    """
    withdrawn_directory, messages = output_directory / WITHDRAWN_DIRECTORY_NAME, []
    with wrap_write_errors(output_directory):
        for path in _list_result_directories(output_directory / CURRENT_DIRECTORY_NAME):
            if path.name not in current_names:
                withdrawn_directory.mkdir(exist_ok=True)
                target = path.rename(_find_unused_path(withdrawn_directory, path.name))
                messages.append(
                    f"{path.name} is no longer part of the course; its earlier result was moved to {target}."
                )
    return messages


def find_identified_fractions(output_directory: Path) -> list[Path]:
    """Return the current and withdrawn fractions of `output_directory` that a run without `--anonymous` wrote."""
    return [
        path
        for name in (CURRENT_DIRECTORY_NAME, WITHDRAWN_DIRECTORY_NAME)
        for path in sorted((output_directory / name).glob("*/"))
        if _IDENTIFIED_NAME_PATTERN.match(path.name)
    ]


@contextmanager
def stage_identified_removal(directories: Collection[Path]) -> Iterator[None]:
    """Delete the identified fractions `directories` if the block ends without an error.

    Raises:
        OutputError: on entry, if one of them contains a file that ctreg did not write.
    """
    with stage_removal(directories, error_prefix="--anonymous would leave an identified day behind: "):
        yield
    for path in directories:
        _remove_if_empty(path.parent)
