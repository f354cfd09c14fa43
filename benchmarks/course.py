"""A long course beside a short one, and beside the same registrations as a batch. It needs about 25 GB of disk."""

import shutil
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import THORAX, print_table, run_process, unpack_lung_archive
from ctreg.io.export.course import ExportOptions, read_export
from ctreg.io.tables import write_table
from ctreg_vxmpp.simulated_course import PHANTOM_FRACTIONS, write_fraction, write_phantom_plan

FRACTION_COUNT, SHORT_FRACTION_COUNT = 35, 3
CBCT_SPACING_MM = (2, 0.9, 0.9)
DATES = [str(date) for date in np.busday_offset("2020-01-13", range(FRACTION_COUNT))]


def write_export(directory: Path, data_directory: Path | None) -> None:
    """Write the lung archive of `data_directory`, or else the phantom, with full-size CBCTs into `directory`."""
    ct = (
        write_phantom_plan(directory, fractions=FRACTION_COUNT)
        if data_directory is None
        else unpack_lung_archive(data_directory, directory)
    )
    for index, date in enumerate(DATES):
        write_fraction(
            directory / date,
            ct,
            replace(PHANTOM_FRACTIONS[index % len(PHANTOM_FRACTIONS)], date=date.replace("-", "")),
            CBCT_SPACING_MM,
        )


def measure_run(directory: Path, device: str, run_id: str, fraction_count: int) -> list[object]:
    """Time `run_id` on `device` for the first `fraction_count` fractions of the export in `directory`."""
    export_dir, output_directory = directory / "export", directory / "out"
    options: list[object] = ["--export_dir", export_dir, "--until", DATES[fraction_count - 1]]
    if run_id == "inference":
        export = read_export(ExportOptions(export_dir=export_dir), output_directory)
        planning_paths = export.ct.path.parent, export.structures.path, export.doses[0].path
        rows = (
            [*planning_paths, fraction.cbct.path.parent, fraction.registration.path]
            for fraction in export.imaged_fractions[:fraction_count]
        )
        write_table(directory / "cases.csv", ["fixed", "fixed_structures", "fixed_dose", "moving", "start"], rows)
        options = ["--dataset_dir", directory / "cases.csv"]
    seconds, peak_gb, _ = run_process(
        sys.executable, "-m", "ctreg", run_id, THORAX, *options, "--device", device, "--output_dir", output_directory
    )
    shutil.rmtree(output_directory)
    return [run_id.replace("inference", "batch"), fraction_count, seconds, seconds / fraction_count, peak_gb]


def benchmark_course(arguments: Namespace) -> None:
    """Print the time and the peak memory of courses and batches, for the CLI `arguments`."""
    with TemporaryDirectory() as directory_name:
        write_export(Path(directory_name) / "export", arguments.data)
        runs = (
            ("inference", 1),
            ("course", SHORT_FRACTION_COUNT),
            ("course", FRACTION_COUNT),
            ("inference", FRACTION_COUNT),
        )
        rows = (measure_run(Path(directory_name), str(arguments.device), *run) for run in runs)
        print_table("A course", ["run", "fractions", "seconds", "each", "peak memory (GB)"], rows)
