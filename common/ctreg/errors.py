"""Exceptions with messages for users, and their formatting."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OUT_OF_MEMORY = "out of memory: close other programs, crop the scans, or use a device with more memory"
OUT_OF_MEMORY_PATTERN = re.compile(
    "can't allocate memory|cannot allocate memory|failed to allocate|out of memory|bad_alloc|"
    "could not create a primitive$|can't start new thread|failed to map segment",
    re.IGNORECASE,
)
"""The out-of-memory messages of torch, oneDNN, ITK and the operating system. Only NumPy raises a MemoryError."""


class InputError(ValueError):
    """A file or an option is invalid. The message is one line that names it."""


class OutputError(InputError):
    """The output directory is unusable, or writing to it failed. Its previous contents are intact."""


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def find_input_error(error: BaseException | None) -> InputError | None:
    """Find the first InputError in the cause chain of `error`. MONAI's config parser wraps it several times."""
    return next((cause for cause in _iterate_causes(error) if isinstance(cause, InputError)), None)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` or one of its causes reports a failed allocation."""
    return any(
        isinstance(cause, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(cause)) for cause in _iterate_causes(error)
    )


def format_single_line(error: BaseException) -> str:
    """Format the message of `error` on one line; an empty message gives the type's name."""
    return " ".join(str(error).split()) or type(error).__name__


def format_user_error(error: BaseException) -> str | None:
    """Format `error` on one line if the user can fix its cause. Return None for an internal error."""
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    cause = find_input_error(error)
    return None if cause is None else format_single_line(cause)


@contextmanager
def wrap_read_errors(path: Path, display_name: str = "") -> Iterator[None]:
    """Convert any exception in the block, except out-of-memory, to an InputError that names the file.

    Args:
        path: the file or directory that is read. It must exist.
        display_name: the name that starts the message, where `path` is not informative.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist")
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except Exception as error:  # The libraries raise a dozen unrelated types for a damaged file.
        if is_out_of_memory(error):
            raise
        if isinstance(error, InputError):
            raise InputError(f"{display_name or path} {error}") from None
        raise InputError(f"{display_name or path} cannot be read: {format_single_line(error)}") from error


@contextmanager
def wrap_write_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError in the block to an OutputError that names `directory`."""
    try:
        yield
    except OSError as error:
        # pydicom re-raises the error with a traceback in its message, and without errno.
        error_number = next(filter(None, (getattr(cause, "errno", None) for cause in _iterate_causes(error))), None)
        reason = os.strerror(error_number) if error_number else error
        raise OutputError(f"cannot write to {directory}: {reason}") from error
