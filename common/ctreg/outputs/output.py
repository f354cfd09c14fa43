"""The declaration of an output file, and the parallel writing of several."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctreg.io.dicom.objects import disable_dicom_validation
from ctreg.threads import map_parallel


@dataclass(frozen=True)
class Output[Source]:
    """One file or subdirectory that a run writes.

    Attributes:
        name: its name in the output directory.
        compute: returns its content from a `Source`, or None if the output does not apply.
        write: writes that content to a path.
    """

    name: str
    compute: Callable[[Source], Any]
    write: Callable[[Path, Any], None]


@disable_dicom_validation()
def write_outputs(directory: Path, outputs: Iterable[tuple[Output, Any]]) -> None:
    """Compute each of the (output, source) pairs in `outputs` and write it to `directory`, on the worker threads."""

    def write_output(output_with_source: tuple[Output, Any]) -> None:
        output, source = output_with_source
        content = output.compute(source)
        if content is not None:
            output.write(directory / output.name, content)

    map_parallel(write_output, outputs)
