"""Process-wide settings of a command: the allocator, thread switching, warnings and the exception hook."""

import ctypes
import gc
import logging
import os
import platform
import sys
import warnings
from types import TracebackType

from ctreg.errors import format_user_error

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8

SWITCH_INTERVAL_SECONDS = 2e-4
"""Each tensor operation releases the GIL, and by default waits 5 ms to get it back from a thread that runs Python."""

SILENCED_LIBRARIES = ("pydicom", "nibabel")
"""They warn about every irregularity of a file. Our readers reject those that affect a result."""


def keep_freed_memory(long_run: bool = False) -> None:
    """Make glibc reuse large blocks, in all threads. By default each tensor gets new pages, which doubles run times.

    Args:
        long_run: whether many large scans follow, whose blocks would fragment the heap. Only blocks of a slab's size
            are then reused, and torch requests huge pages, which are faster to map, if it has allocated no tensor yet.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mmap_threshold = 2**23 if long_run else 2**27
    for parameter, value in {M_TRIM_THRESHOLD: 2**30, M_MMAP_THRESHOLD: mmap_threshold, M_ARENA_MAX: 1}.items():
        ctypes.CDLL(None).mallopt(parameter, value)
    if long_run:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _print_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Print one line for an error that the user can fix, however deeply MONAI's runner has wrapped it."""
    if (message := format_user_error(error)) is None:
        sys.__excepthook__(error_type, error, traceback)
    else:
        print(f"error: {message}", file=sys.stderr)


def configure_process(long_run: bool) -> None:
    """Apply all process-wide settings. `long_run` is passed to `keep_freed_memory`."""
    sys.excepthook = _print_error
    keep_freed_memory(long_run)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # Otherwise each full collection, and the one at exit, traverses everything that torch imported.
    for library in SILENCED_LIBRARIES:
        warnings.filterwarnings("ignore", module=library)
        logging.getLogger(library).setLevel(logging.CRITICAL)
