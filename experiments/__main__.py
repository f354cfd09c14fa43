"""Train and score every arm of an experiment with the bundles' own commands, then compare them.

The same command resumes. Arms that two experiments share are trained once.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctreg.bundles import get_bundle_root
from ctreg.evaluation import comparison
from ctreg.options import to_absolute_path
from ctreg.storage.output_directory import lock_output_directory
from ctreg.storage.run_kind import RunKind
from experiments.arms import EXPERIMENTS, SEEDS, Arm

PRINTED_METRICS = ("dice_union", "own_masks_dice", "landmark_error_mm", "mean_distance_mm", "folded_voxels")

parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
parser.add_argument("experiments", nargs="+", choices=list(EXPERIMENTS))
parser.add_argument("--train_dir", help="the training set; without it, phantoms")
parser.add_argument("--test_dir", help="pairs to score; without it, phantoms")
parser.add_argument("--output_dir", type=Path, default=Path("output/experiments"))
parser.add_argument("--atlas", help="the name of the abdominal training patient who is always fixed; else the first")
parser.add_argument("--labels", help='the label values to score, such as "[1, 2]"; else all')
parser.add_argument("--full_size", action="store_true", help="the papers' own sizes and schedules, without small.yaml")
parser.add_argument("--max_epochs", type=int)
parser.add_argument("--pairs_per_epoch", type=int)
parser.add_argument("--seeds", type=int, choices=range(1, len(SEEDS) + 1), default=len(SEEDS), help="in nested")
parser.add_argument("--device", default="auto")
parser.add_argument("--jobs", type=int, default=1, help="the number of arms at a time")
arguments = parser.parse_args()


def run_bundle(bundle: str, run_id: str, configs: list[str | None], options: dict[str, object]) -> None:
    """Run `run_id` of `bundle` in a subprocess, with the config stems in `configs` and with `options`."""
    root = get_bundle_root(bundle) / "configs"
    files = [str(root / f"{config}.yaml") for config in configs if config]
    flags = [
        f"--{name}={value}" for name, value in (options | {"device": arguments.device}).items() if value is not None
    ]
    command_line = [sys.executable, "-m", "monai.bundle", "run", run_id, "--config_file", repr(files), *flags]
    if (process := subprocess.run(command_line, capture_output=True, text=True)).returncode:
        raise SystemExit(f"{run_id} into {options['output_dir']} failed:\n{process.stderr[-1500:]}")


def get_arm_directory(bundle: str, arm: Arm) -> Path:
    """Return the output directory of an `arm` of `bundle`."""
    return arguments.output_dir / bundle / arm.name.replace(" ", "_")


def train_and_score(bundle: str, arm: Arm) -> None:
    """Train an `arm` of `bundle`, and evaluate it without refinement and fold correction."""
    directory, baseline = get_arm_directory(bundle, arm), arm.baseline
    evaluation_options = {
        "dataset_dir": arguments.test_dir,
        "labels": arguments.labels,
        "name": arm.name,
        "pictures": 1,
    }
    if arm.settings is not None:
        schedule_options = {name: getattr(arguments, name) for name in ("max_epochs", "pairs_per_epoch", "atlas")}
        data_options = {
            "dataset_dir": arguments.train_dir,
            "cache_dir": arguments.output_dir / "cache",
            "output_dir": directory,
        }
        configs = ["train", "paper", None if arguments.full_size else "small", baseline]
        run_bundle(bundle, "training", configs, data_options | schedule_options | arm.settings | {"seed": arm.seed})
        evaluation_options |= {"checkpoint": directory / "model.pt", "refine": False, "unfold": False}
    overlay = baseline if arm.settings is None else None
    run_bundle(
        bundle, "evaluation", ["evaluate", overlay], evaluation_options | {"output_dir": directory / "evaluation"}
    )
    print(f"{arm.name}: done", flush=True)


def compare_arms(name: str) -> None:
    """Write and print the comparison of the arms of the experiment `name`."""
    experiment, rows, losses = selected_experiments[name], {}, {}
    for arm in experiment.arms:
        arm_rows, curves = comparison.read_evaluation(get_arm_directory(experiment.bundle, arm) / "evaluation")
        rows |= {(row["method"], row["case"]): row for row in arm_rows}
        losses |= curves
    lock = lock_output_directory(
        to_absolute_path(arguments.output_dir / name), RunKind.EVALUATION, comparison.OUTPUT_NAMES
    )
    with lock as output_directory, output_directory.stage_replacement() as staging_directory:
        summary = comparison.write_comparison(staging_directory, list(rows.values()), losses, experiment.arms[-1].name)
    cells = {(row["method"], row["metric"]): f"{row['mean']:.4g} ± {row['sd'] or 0:.2g}" for row in summary}
    print(f"\n### {name}\n\n| | {' | '.join(PRINTED_METRICS)} |\n|---|{'---|' * len(PRINTED_METRICS)}")
    for method in dict.fromkeys(method for method, _ in rows):
        print(f"| {method} | {' | '.join(cells.get((method, metric), '') for metric in PRINTED_METRICS)} |")


selected_experiments = {name: EXPERIMENTS[name].with_seeds(arguments.seeds) for name in arguments.experiments}
if len({experiment.bundle for experiment in selected_experiments.values()}) > 1 and (
    arguments.train_dir or arguments.test_dir
):
    parser.error("nested needs thorax data and the others abdominal data, so run them apart")
arms = {(experiment.bundle, arm.name): arm for experiment in selected_experiments.values() for arm in experiment.arms}
with ThreadPoolExecutor(arguments.jobs) as pool:
    for job in [pool.submit(train_and_score, bundle, arm) for (bundle, _), arm in arms.items()]:
        job.result()
for name in selected_experiments:
    compare_arms(name)
