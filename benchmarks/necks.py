"""Simulated fractions of head-and-neck CTs that were held out from training."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from benchmarks.common import THORAX, build_bundle_component, print_table
from ctreg.io.images import read_image
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.fraction_simulation import AnatomicalChange
from ctreg_vxmpp.ground_truth import SPACING_MM, simulate_ground_truth

SCENARIOS = {
    "weight loss of 8 mm": AnatomicalChange(0, weight_loss_mm=8, gas=False),
    "and a neck flexed by 10°": AnatomicalChange(0, weight_loss_mm=8, gas=False, neck_flexion_degrees=10),
}
GEOMETRY = ConeBeamGeometry(np.zeros(3), diameter_mm=260, length_mm=180)
TISSUES = ("soft", "bone", "unseen")


def benchmark_necks(arguments: Namespace) -> None:
    """Print the errors on the CTs in `head_and_neck` of the data directory in `arguments`; nothing without any."""
    paths = sorted((arguments.data / "head_and_neck").glob("*.nii*")) if arguments.data else []
    if not paths:
        return
    anatomies = [Anatomy.from_ct(read_image(path), SPACING_MM) for path in paths]
    registrar = build_bundle_component(THORAX, "inference", "registrar", device=str(arguments.device))

    def measure_scenarios() -> Iterator[list[object]]:
        for name, change in SCENARIOS.items():
            rigid_mm, final_mm, statuses = [], [], []
            for seed, anatomy in enumerate(anatomies):
                fraction = simulate_ground_truth(anatomy, change, GEOMETRY, np.random.default_rng(seed))
                registration = registrar.pipeline(fraction.case)
                rigid_mm.append(fraction.compute_errors_mm(registration.linear_field))
                final_mm.append(fraction.compute_errors_mm(registration.transform.forward))
                statuses.append(registrar.quality_check(registration).status)
            cells = [
                " → ".join(f"{np.mean([errors[tissue] for errors in stage]):.2f}" for stage in (rigid_mm, final_mm))
                for tissue in TISSUES
            ]
            yield [name, *cells, " ".join(statuses)]

    print_table("Head and neck: mean TRE in mm, rigid → final", ["scenario", *TISSUES, "verdicts"], measure_scenarios())
