"""Progress and outcome of a run. Only the command line prints them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from ctreg import distributed
from ctreg.errors import format_single_line, format_user_error

logger = logging.getLogger("ctreg")


@dataclass(frozen=True)
class RunOutcome:
    """The outcome of a run.

    Attributes:
        lines: the summary.
        failed_verdict: whether any verdict was *fail*.
        error: the message about cases that raised an error, if any did.
    """

    lines: Sequence[str] = ()
    failed_verdict: bool = False
    error: str | None = None


def create_progress_bar(items: Iterable | None, unit: str, total: int | None = None, initial_count: int = 0) -> tqdm:
    """Create a progress bar, which rank 0 displays on a terminal if the logger `ctreg` is enabled for INFO.

    Args:
        items: the iterable to wrap, or None for manual updates.
        unit: the name of one item.
        total: the number of items, if `items` has no length.
        initial_count: the number of items that are already complete.
    """
    is_enabled = distributed.get_rank() == 0 and logger.isEnabledFor(logging.INFO)
    return tqdm(items, unit=unit, total=total, initial=initial_count, disable=None if is_enabled else True)


def describe_error(error: Exception) -> str:
    """Describe on one line the `error` of one case in a batch."""
    return format_user_error(error) or f"{type(error).__name__}: {format_single_line(error)}"


def describe_failed_cases(problems: Mapping[str, str], case_count: int) -> str | None:
    """Summarize `problems`, the error messages by case name, of `case_count` cases. Return None if there are none."""
    if not problems:
        return None
    name, problem = next(iter(problems.items()))
    return f"{len(problems)} of {case_count} cases failed; the first is {name}: {problem}"
