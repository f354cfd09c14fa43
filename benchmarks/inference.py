"""Inference through each interface, on inputs of several sizes."""

import ctypes
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.common import (
    ABDOMEN,
    THORAX,
    build_bundle_component,
    get_peak_memory_gb,
    load_example_case,
    print_table,
    run_command,
    run_process,
)
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.devices import Stopwatch
from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.io.cases import write_case
from ctreg.transforms.warping import warp_image

STAGES = ("prepare", "network", "refine", "unfold", "registration", "inverse", "uncertainty", "judge", "measure")
"""The first four are the largest parts of the registration."""
CASES = ((THORAX, "thorax_a", False), (ABDOMEN, "organs_05", True), (ABDOMEN, "abdomen_05", False))
BATCH_SIZE = 4


def _load_case(arguments: Namespace, bundle: str, name: str, with_labels: bool) -> Case:
    case = load_example_case(arguments, bundle, name)
    return Case(*(Scan(scan.image, scan.labels if with_labels else None) for scan in (case.fixed, case.moving)))


def _copy_without_cache(case: Case) -> Case:
    """Copy `case` without its cached fields of view, as if it had just been read."""
    return replace(case, fixed=replace(case.fixed), moving=replace(case.moving))


def _resize_volume(scan: Volume, shape: np.ndarray) -> Volume:
    return warp_image(Field.from_linear(np.eye(4), scan.grid.resize(shape.round()), scan.data), scan)


def _generate_resized_cases(arguments: Namespace) -> Iterator[tuple[str, str, Case]]:
    for bundle, name, with_labels in (CASES[0], CASES[2]):
        case = _load_case(arguments, bundle, name, with_labels)
        for factor in (1 / 8, 1, 10):
            fixed, moving = (
                _resize_volume(scan, np.array(scan.grid.shape) * factor ** (1 / 3))
                for scan in (case.fixed.image, case.moving.image)
            )
            yield bundle, f"{name} × {factor:g}", Case(Scan(fixed), Scan(moving))
        if bundle == THORAX:
            yield (
                bundle,
                "CT of 512×512×111",
                replace(case, fixed=Scan(_resize_volume(case.fixed.image, np.array([111, 512, 512])))),
            )


class _MemoryStopwatch(Stopwatch):
    """Also records each stage's peak memory in GB: the GPU's, or the whole process's on Linux."""

    peaks: dict[str, float]

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        is_cuda = self.device.type == "cuda"
        torch.cuda.reset_peak_memory_stats() if is_cuda else Path("/proc/self/clear_refs").write_text("5")
        with super().__call__(name):
            yield
        self.peaks[name] = torch.cuda.max_memory_allocated() / 1e9 if is_cuda else get_peak_memory_gb()


def benchmark_warm_calls(arguments: Namespace) -> None:
    """Print the time of each stage in a running process, for the CLI `arguments`."""

    def measure_cases() -> Iterator[list[object]]:
        for bundle, name, with_labels in CASES:
            case, registrar = (
                _load_case(arguments, bundle, name, with_labels),
                build_bundle_component(bundle, "inference", "registrar", device=str(arguments.device)),
            )
            runs = [registrar.register(_copy_without_cache(case)).metrics["seconds"] for _ in range(7)][2:]
            yield [name, *(median(run[stage] for run in runs) if stage in runs[0] else "" for stage in STAGES)]

    print_table("Seconds by stage, warm", ["case", *STAGES], measure_cases())


def benchmark_commands(arguments: Namespace) -> None:
    """Print the median time of three inference commands for each case, for the CLI `arguments`."""

    def measure_cases() -> Iterator[list[object]]:
        for bundle, name, with_labels in CASES:
            with TemporaryDirectory() as directory:
                files = write_case(Path(directory, "case"), _load_case(arguments, bundle, name, with_labels))
                options = [f"--{role}={path}" for role, path in files.items()] + [f"--device={arguments.device}"]
                runs = [run_command(bundle, *options, f"--output_dir={directory}/{index}")[0] for index in range(3)]
            yield [name, median(runs)]
        yield ["import monai.bundle", run_process(sys.executable, "-c", "import monai.bundle; print('done')")[0]]

    print_table("Seconds for the whole command", ["case", "command"], measure_cases())


def benchmark_sizes(arguments: Namespace) -> None:
    """Time the command, a batch, an evaluation and each stage on inputs of several sizes, for the CLI `arguments`."""
    command_rows: list[list[object]] = []
    stage_rows: list[list[object]] = []
    names = [*(stage for stage in STAGES if stage != "registration"), "write"]
    for bundle, name, case in _generate_resized_cases(arguments):
        with TemporaryDirectory() as directory:
            dataset_directory, output_options = Path(directory, "data"), ("--device", arguments.device, "--output_dir")
            files = write_case(dataset_directory / "0", case)
            for index in range(1, BATCH_SIZE):
                shutil.copytree(dataset_directory / "0", dataset_directory / str(index))
            seconds, peak_gb, _ = run_command(
                bundle, "--fixed", files["fixed"], "--moving", files["moving"], *output_options, Path(directory, "one")
            )
            batch_seconds, batch_peak_gb, _ = run_command(
                bundle, "--dataset_dir", dataset_directory, *output_options, Path(directory, "many")
            )
            evaluation_seconds, evaluation_peak_gb, _ = run_process(
                sys.executable,
                "-m",
                "ctreg",
                "evaluation",
                bundle,
                "--dataset_dir",
                dataset_directory,
                *output_options,
                Path(directory, "scores"),
            )
            stopwatch = _MemoryStopwatch(arguments.device)
            stopwatch.peaks = {}
            ctypes.CDLL(None).malloc_trim(0)  # Otherwise the memory that earlier cases freed would count.
            result = build_bundle_component(bundle, "inference", "registrar", device=str(arguments.device)).register(
                case, stopwatch=stopwatch
            )
            with stopwatch("write"):
                result.save(Path(directory, "saved"))
            del result
        million_voxels = (case.fixed.image.data.numel() + case.moving.image.data.numel()) / 1e6
        command_rows.append(
            [
                name,
                million_voxels,
                seconds,
                peak_gb,
                batch_seconds / BATCH_SIZE,
                batch_peak_gb,
                evaluation_seconds / BATCH_SIZE,
                evaluation_peak_gb,
            ]
        )
        stage_rows.append(
            [
                name,
                *(
                    f"{stopwatch.seconds[stage]:.2f} / {stopwatch.peaks[stage]:.1f}" if stage in stopwatch.peaks else ""
                    for stage in names
                ),
            ]
        )
    header = ["case", "million voxels", "command s", "GB", f"batch of {BATCH_SIZE}, s a case", "GB", "evaluation", "GB"]
    print_table("Whole commands", header, command_rows)
    print_table("The Python call by stage, s / peak GB", ["case", *names], stage_rows)
