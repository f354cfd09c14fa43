"""Simulated follow-up scans of one abdomen. The abdomen bundle's intra-patient settings are chosen on these."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from benchmarks.common import ABDOMEN, build_bundle_component, load_training_abdomens, print_table
from ctreg_rcn.ground_truth import SCORED_TISSUES, SPACING_MM, FollowUp, simulate_follow_up

SCENARIOS = {
    "follow-up": FollowUp(14, 1, 0.004),
    "thin slices": FollowUp(-16, 0.8, 0.004, SPACING_MM),
    "deep breath": FollowUp(-32, 0.8, 0.01),
    "other posture": FollowUp(10, 1, 0.03),
    "late phase": FollowUp(-14, 0.4, 0.004),
    "no contrast": FollowUp(14, 0, 0.01),
}


def benchmark_follow_ups(arguments: Namespace) -> None:
    """Print the mean error by tissue class, over two patients for each scenario, with the command's `arguments`."""
    patients = load_training_abdomens(arguments.data)
    pipeline = build_bundle_component(ABDOMEN, "inference", "inferer", device=str(arguments.device))

    def measure_scenarios() -> Iterator[list[object]]:
        for index, (name, follow_up) in enumerate(SCENARIOS.items()):
            errors_mm = []
            for seed in (2 * index, 2 * index + 1):
                simulated = simulate_follow_up(*patients[seed % len(patients)], follow_up, seed)
                errors_mm.append(simulated.compute_errors_mm(pipeline(simulated.case).transform.forward))
            yield [name, *(f"{np.mean([errors[tissue] for errors in errors_mm]):.2f}" for tissue in SCORED_TISSUES)]

    print_table("Abdomen: mean TRE in mm on simulated follow-ups", ["scenario", *SCORED_TISSUES], measure_scenarios())
