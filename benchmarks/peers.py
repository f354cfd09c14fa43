"""Our command beside greedy's."""

import json
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import ABDOMEN, THORAX, print_table, run_command, run_process, unpack_lung_archive
from ctreg.io.images import write_image

PEERS_BY_PREFIX = {
    "thorax": (THORAX, "greedy", "rigid"),
    "organs": (ABDOMEN, "greedy-ssd", "affine"),
    "abdomen": (ABDOMEN, "greedy-quick", "affine"),
}


def _measure_case(arguments: Namespace, prefix: str, case: Path) -> list[object]:
    bundle, peer, linear_model = PEERS_BY_PREFIX[prefix]
    inputs = ["fixed", "moving"] + ["fixed_labels", "moving_labels"] * (prefix == "organs")
    with TemporaryDirectory() as directory:
        options = [f"--{name}={case / name}.nii.gz" for name in inputs]
        command_seconds, peak_gb, _ = run_command(
            bundle, *options, "--output_dir", directory, "--device", arguments.device
        )
        registration_seconds = json.loads(Path(directory, "metrics.json").read_text())["seconds"]["registration"]
        peer_command_seconds, _, peer_registration_seconds = run_process(
            *shlex.split(arguments.peers), peer, case, f"{directory}/peer.nii.gz", linear_model
        )
    import_seconds = run_process(sys.executable, "-c", "import monai.bundle; print('done')")[0]
    speedups = (
        float(peer_registration_seconds) / registration_seconds,
        peer_command_seconds / (command_seconds - import_seconds),
        peer_command_seconds / command_seconds,
    )
    return [case.name, registration_seconds, command_seconds, peak_gb, *speedups]


def _measure_cases(arguments: Namespace) -> Iterator[list[object]]:
    cases = arguments.data / "cases"
    for prefix in PEERS_BY_PREFIX:
        yield from (_measure_case(arguments, prefix, case) for case in sorted(cases.glob(f"{prefix}_*")))
    with TemporaryDirectory() as directory:  # The fixed scan of thorax_a is a coarser copy of that CT.
        case = shutil.copytree(cases / "thorax_a", Path(directory, "full size"), copy_function=shutil.copyfile)
        case.chmod(0o700)
        write_image(case / "fixed.nii.gz", unpack_lung_archive(arguments.data, Path(directory)).image)
        yield _measure_case(arguments, "thorax", case)


def benchmark_peers(arguments: Namespace) -> None:
    """Print the speed-up over greedy on every case that has a speed target, for the CLI `arguments`."""
    if arguments.peers is None or arguments.data is None:
        print("\nNo comparison with a peer: it needs --data and --peers.")
        return
    header = ["case", "registration s", "command s", "GB", "speed-up: registration", "after the import", "command"]
    print_table("Beside greedy", header, _measure_cases(arguments))
