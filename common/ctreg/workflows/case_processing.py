"""Processing many cases on the worker threads, two at a time."""

from collections.abc import Callable, Sequence
from warnings import catch_warnings

from ctreg.io.dicom.objects import disable_dicom_validation
from ctreg.progress import create_progress_bar
from ctreg.threads import map_parallel


def process_cases[Key, Outcome](
    keys: Sequence[Key],
    unit: str,
    process: Callable[[Key], Outcome],
    handle_error: Callable[[Key, Exception], Outcome],
) -> list[Outcome]:
    """Return the outcome of each case, in order. An exception in one case does not stop the others.

    Args:
        keys: one for each case.
        unit: the progress bar's word for a case.
        process: returns the outcome of a case.
        handle_error: returns the outcome of a case for which `process` raised. It may raise to end the run.
    """

    def process_case(key: Key) -> Outcome:
        try:
            return process(key)
        except Exception as error:
            return handle_error(key, error)
        finally:
            progress_bar.update()

    # Both settings are process-wide, so a case that ends must not restore them while another case relies on them.
    with disable_dicom_validation(), catch_warnings(), create_progress_bar(None, unit, len(keys)) as progress_bar:
        return map_parallel(process_case, keys, force_workers=True)
