"""Print the tables of docs/performance.md. Run it on an idle Linux machine."""

import argparse
from pathlib import Path

import torch

from benchmarks.ablation import benchmark_ablation
from benchmarks.course import benchmark_course
from benchmarks.follow_ups import benchmark_follow_ups
from benchmarks.fractions import benchmark_fractions
from benchmarks.inference import benchmark_commands, benchmark_sizes, benchmark_warm_calls
from benchmarks.necks import benchmark_necks
from benchmarks.peers import benchmark_peers
from benchmarks.training import benchmark_training
from benchmarks.verdicts import benchmark_verdicts
from ctreg.cli.process import keep_freed_memory
from ctreg.devices import has_bfloat16, select_device

SECTIONS = {
    "sizes": benchmark_sizes,
    "peers": benchmark_peers,
    "warm": benchmark_warm_calls,
    "commands": benchmark_commands,
    "ablation": benchmark_ablation,
    "days": benchmark_fractions,
    "necks": benchmark_necks,
    "visits": benchmark_follow_ups,
    "verdicts": benchmark_verdicts,
    "course": benchmark_course,
    "training": benchmark_training,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"all by default: {', '.join(SECTIONS)}")
parser.add_argument("--device", type=select_device, default="auto")
parser.add_argument("--data", type=Path, help="a directory with cases/thorax_a and so on; without it, phantoms")
parser.add_argument("--peers", help="a command that takes PEER CASE_DIR OUT_FILE rigid|affine and prints its seconds")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()}")

keep_freed_memory()
hardware = torch.cuda.get_device_name() if arguments.device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
print(
    f"{hardware}, torch {torch.__version__}, bfloat16: {has_bfloat16(arguments.device)}, "
    f"data: {arguments.data or 'phantoms'}"
)
for name in arguments.sections or SECTIONS:
    SECTIONS[name](arguments)
