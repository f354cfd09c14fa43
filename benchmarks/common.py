"""What the benchmarks share."""

import argparse
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from time import perf_counter, sleep
from typing import Any

import torch

from ctreg.configs import build_component, find_config_files
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.devices import synchronize_device
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.case_options import CaseOptions
from ctreg.io.cases import read_case
from ctreg.io.datasets import find_files_by_role
from ctreg.io.images import read_image, read_labels
from ctreg.io.scans import ScanSources, read_scan
from ctreg.simulation.phantom import ABDOMEN_CENTER_LPS, create_phantom
from ctreg_vxmpp.example import phantom_ct

THORAX, ABDOMEN = "cbct_ct_vxmpp", "abdomen_rcn"
BUNDLES = Path(__file__).parents[1] / "bundles"


def build_bundle_component(bundle: str, configs: str, name: str, **settings: object) -> Any:
    """Build the entry `name` of a bundle's `configs`, a space-separated list of stems, with `settings` applied."""
    return build_component(find_config_files(BUNDLES / bundle, configs.split()), name, settings)


def load_example_case(arguments: argparse.Namespace, bundle: str, name: str) -> Case:
    """Read the case `name` from the data directory in `arguments`; without one, create the phantom of `bundle`."""
    if arguments.data is not None:
        return read_case(CaseOptions().with_values(**find_files_by_role(arguments.data / "cases" / name)))
    return import_module({THORAX: "ctreg_vxmpp", ABDOMEN: "ctreg_rcn"}[bundle] + ".example").phantom_case()


@cache
def load_training_chests(data_directory: Path | None) -> list[Volume]:
    """Read the thorax training CTs in `data_directory`; if that is None, create phantoms."""
    files = sorted((data_directory / "thorax_train").glob("*.nii.gz")) if data_directory else []
    return [read_image(path) for path in files] or [phantom_ct(seed) for seed in (100, 101)]


@cache
def load_training_abdomens(data_directory: Path | None) -> list[tuple[Volume, Volume]]:
    """Read the abdominal training CTs and their label maps in `data_directory`; if that is None, create phantoms."""
    files = sorted((data_directory / "abdomen_train" / "images").glob("*.nii.gz")) if data_directory else []
    return [(read_image(path), read_labels(path.parents[1] / "labels" / path.name)) for path in files] or [
        create_phantom(Grid.from_center((136, 100, 124), 2.5, ABDOMEN_CENTER_LPS), seed) for seed in (100, 101)
    ]


def unpack_lung_archive(data_directory: Path, directory: Path) -> Scan:
    """Unpack the lung archive of `data_directory` into `directory`, and read its CT with the structure set."""
    with tarfile.open(data_directory / "dicom" / "lung.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return read_scan(ScanSources("--fixed", directory / "lung" / "ct", structures=directory / "lung" / "rtstruct.dcm"))


def measure_warm_seconds(function: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """Return the median time of `repeats` calls of `function` on `device`, after one warm-up call."""
    seconds = []
    for _ in range(repeats + 1):
        start = perf_counter()
        function()
        synchronize_device(device)
        seconds.append(perf_counter() - start)
    return median(seconds[1:])


def get_peak_memory_gb(process: int | str = "self") -> float:
    """Return the peak resident memory of a Linux `process`, or 0 if it has ended."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0


def run_process(*command_arguments: object) -> tuple[float, float, str]:
    """Run `command_arguments`, and return the wall-clock seconds, the peak memory in GB and the last word printed."""
    start, peak_gb = perf_counter(), 0.0
    with TemporaryFile("w+") as log:
        process = subprocess.Popen([str(argument) for argument in command_arguments], stdout=log, stderr=log)
        while process.poll() is None:  # The peak that wait() reports would include this process's own.
            peak_gb = max(peak_gb, get_peak_memory_gb(process.pid))
            sleep(0.02)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(output[-2000:])
    return perf_counter() - start, peak_gb, output.split()[-1]


def run_command(bundle: str, *options: object) -> tuple[float, float, str]:
    """Run the inference command of `bundle` with `options`, as `run_process` does."""
    config = BUNDLES / bundle / "configs" / "inference.yaml"
    return run_process(sys.executable, "-m", "monai.bundle", "run", "inference", "--config_file", config, *options)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table with `title` and `header`, each of `rows` as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)
