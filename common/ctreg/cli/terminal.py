"""Running a job on a terminal: its progress, its summary and its exit status."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tqdm import tqdm

from ctreg.errors import InputError
from ctreg.progress import RunOutcome, logger

FAILED_VERDICT_EXIT_STATUS = 3


class Job(Protocol):
    """The work of one run."""

    def run(self) -> RunOutcome:
        """Do the work, and return its summary."""


class _ProgressBarHandler(logging.Handler):
    """Prints each record above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage())


@contextmanager
def _print_progress() -> Iterator[None]:
    handler, previous_level, previous_propagate = _ProgressBarHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def run_job(job: Job) -> None:
    """Run `job` and print its summary.

    Raises:
        InputError: if some of its cases failed.
        SystemExit: with `FAILED_VERDICT_EXIT_STATUS`, if a verdict is *fail*.
    """
    with _print_progress():
        outcome = job.run()
    for line in outcome.lines:
        print(line)
    if outcome.error is not None:
        raise InputError(outcome.error)
    if outcome.failed_verdict:
        raise SystemExit(FAILED_VERDICT_EXIT_STATUS)
