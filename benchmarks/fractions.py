"""Simulated fractions, scored in the whole patient. The thorax bundle's settings are chosen on these."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from benchmarks.common import THORAX, build_bundle_component, load_training_chests, print_table
from ctreg.geometry.volume import Volume
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.fraction_simulation import AnatomicalChange
from ctreg_vxmpp.ground_truth import (
    COARSE_SPACING_MM,
    SCORED_TISSUES,
    SPACING_MM,
    GroundTruthFraction,
    simulate_ground_truth,
)

RIGID_SKELETON = {"bone_motion_scale": 0, "strain": 0.004, "gas": False, "couch_mm": 12}
SCENARIOS = {
    "breathing": (AnatomicalChange(22), 1.0),
    "supple ribs": (AnatomicalChange(-18, deforms_bones=True, gas=False), 0.8),
    "deep breath": (AnatomicalChange(-35), 1.0),
    "shrinks": (AnatomicalChange(6, lesion="shrinks", weight_loss_mm=7, **RIGID_SKELETON), 1.0),
    "erodes": (AnatomicalChange(-8, lesion="erodes", **RIGID_SKELETON), 0.8),
    "melts": (AnatomicalChange(3, lesion="melts", **RIGID_SKELETON), 1.0),
    "collapses": (AnatomicalChange(10, lesion="collapses", **RIGID_SKELETON), 1.0),
    "fills": (AnatomicalChange(-5, lesion="fills", **RIGID_SKELETON), 0.8),
    "bad scan": (AnatomicalChange(10, **RIGID_SKELETON), 1.6),
    "coarse CTs": (AnatomicalChange(16, gas=False), 0.0),
}
"""Each scenario's change, and the severity of its CBCT's artefacts. At 0 both scans are coarse CTs."""


def simulate_scenario(ct: Volume, name: str, seed: int) -> GroundTruthFraction:
    """Simulate the scenario `name` on `ct`, with the field of view and the noise of `seed`."""
    change, severity = SCENARIOS[name]
    rng = np.random.default_rng(seed)
    is_poor = severity > 1
    is_half_fan = severity == 0 or (not is_poor and rng.uniform() < 0.5)
    center_lps = np.array([0 if is_half_fan else rng.choice([-45, 45]), 0, -20])
    length_mm = 120 if is_poor else 175 if severity else 400
    geometry = ConeBeamGeometry(center_lps, 460 if is_half_fan else 255, length_mm, severity, 2.0 * is_poor)
    return simulate_ground_truth(
        Anatomy.from_ct(ct, SPACING_MM),
        change,
        geometry,
        rng,
        output_spacing_mm=None if severity else COARSE_SPACING_MM,
    )


def benchmark_fractions(arguments: Namespace) -> None:
    """Print the mean error by tissue class, over two patients for each scenario, with the command's `arguments`."""
    cts = load_training_chests(arguments.data)
    pipeline = build_bundle_component(THORAX, "inference", "inferer", device=str(arguments.device))

    def measure_scenarios() -> Iterator[list[object]]:
        for index, name in enumerate(SCENARIOS):
            errors_mm = []
            for repeat in (0, 1):
                ct = cts[(index + 2 * repeat + index // 5) % len(cts)]
                fraction = simulate_scenario(ct, name, 10 * repeat + index)
                errors_mm.append(fraction.compute_errors_mm(pipeline(fraction.case).transform.forward))
            means = [[errors[tissue].mean() for errors in errors_mm if tissue in errors] for tissue in SCORED_TISSUES]
            yield [name, *(f"{np.mean(values):.2f}" if values else "" for values in means)]

    print_table("Thorax: mean TRE in mm on simulated fractions", ["scenario", *SCORED_TISSUES], measure_scenarios())
