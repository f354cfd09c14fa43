"""The contribution of each stage, on patients that the networks were not trained on."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.common import ABDOMEN, THORAX, build_bundle_component, load_example_case, print_table
from ctreg.data.case import Case
from ctreg_vxmpp.example import simulate_case

ARMS = {
    "linear only": {"network": False, "refine": False},
    "network only": {"refine": False},
    "refinement only": {"network": False},
    "both": {},
}
DIAPHRAGM_MOTIONS_MM = {"ordinary (12-20 mm)": (12, -20), "large (30-40 mm)": (30, -40)}
FOV_DIAMETERS_MM = (260, 460)


def _register_arms(arguments: Namespace, bundle: str, cases: list[Case]) -> Iterator[list[dict]]:
    """Yield the metrics of all `cases` for each of `ARMS`."""
    for settings in ARMS.values():
        registrar = build_bundle_component(bundle, "inference", "registrar", device=str(arguments.device), **settings)
        yield [registrar.register(case).metrics for case in cases]


def _measure_thorax(arguments: Namespace) -> Iterator[list[object]]:
    cts = [load_example_case(arguments, THORAX, name).fixed.image for name in ("thorax_a", "thorax_b")]
    for name, motions_mm in DIAPHRAGM_MOTIONS_MM.items():
        combinations = enumerate(product(cts, motions_mm, FOV_DIAMETERS_MM))
        cases = [simulate_case(ct, seed, motion_mm, diameter_mm) for seed, (ct, motion_mm, diameter_mm) in combinations]
        row: list[object] = [name]
        for results in _register_arms(arguments, THORAX, cases):
            errors_mm = [metrics["after"]["landmark_error_mm"] for metrics in results]
            row.append(" / ".join(f"{np.mean([error[key] for error in errors_mm]):.2f}" for key in ("mean", "p95")))
        yield row


def _measure_abdomen(arguments: Namespace) -> list[list[object]]:
    cases = [load_example_case(arguments, ABDOMEN, f"organs_{number}") for number in ("05", "21", "27")]
    dice_row: list[object] = ["mean Dice"]
    jacobian_row: list[object] = ["SD of log Jacobian"]
    for results in _register_arms(arguments, ABDOMEN, cases):
        dice_row.append(f"{np.mean([metrics['after']['dice']['mean'] for metrics in results]):.4f}")
        jacobian_row.append(f"{np.mean([metrics['field']['sd_log_jacobian'] for metrics in results]):.2f}")
    return [dice_row, jacobian_row]


def benchmark_ablation(arguments: Namespace) -> None:
    """Print the TRE under simulated breathing and the organs' Dice with stages disabled, for the CLI `arguments`."""
    title = "Thorax: TRE in mm, mean / 95th percentile, over 8 pairs"
    print_table(title, ["diaphragm motion", *ARMS], _measure_thorax(arguments))
    print_table("Abdomen, labels given", ["", *ARMS], _measure_abdomen(arguments))
