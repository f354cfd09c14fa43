"""Deleting earlier results: all of them, or none if one of them cannot be deleted."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctreg.errors import OutputError
from ctreg.storage.output_directory import lock_output_directory
from ctreg.storage.run_kind import RunKind


@contextmanager
def stage_removal(
    directories: Collection[Path],
    reserved_names: Collection[str] | None = None,
    inputs: Collection[Path] = (),
    error_prefix: str = "",
) -> Iterator[None]:
    """Check on entry that registration results can be deleted, and delete them if the block ends without an error.

    Only the unchanged files that ctreg wrote are deleted, and then each directory that is empty.

    Args:
        directories: the output directories of the registrations.
        reserved_names: the names under which a file that ctreg did not write is an error. None reserves all names, so
            that nothing can remain.
        inputs: the resolved paths of the run's inputs, which must not be deleted.
        error_prefix: the start of the error message of a failed check.

    Raises:
        OutputError: on entry, if a file was edited, is an input, or has a reserved name but was not written by ctreg.
    """
    for path in directories:
        with lock_output_directory(path, RunKind.REGISTRATION, reserved_names or (), inputs) as directory:
            names = [entry.name for entry in path.iterdir()] if reserved_names is None else reserved_names
            try:
                directory.check_replaceable(names)
            except OutputError as error:
                raise OutputError(f"{error_prefix}{error}") from None
    yield
    for path in directories:
        with lock_output_directory(path, RunKind.REGISTRATION, reserved_names or (), inputs) as directory:
            directory.remove()
        with suppress(OSError):  # It contains files of the user's.
            path.rmdir()
