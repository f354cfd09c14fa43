"""The verdicts on valid and on invalid pairs. The limits were chosen on other seeds, but on the same CTs."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.common import (
    ABDOMEN,
    THORAX,
    build_bundle_component,
    load_training_abdomens,
    load_training_chests,
    print_table,
)
from ctreg import Registrar
from ctreg.data.case import Case, PatientMode
from ctreg.data.scan import Scan
from ctreg.geometry.volume import Volume
from ctreg.io.images import read_image
from ctreg.ops.affine import create_affine
from ctreg.quality.verdict import STATUSES_WORST_FIRST, Verdict
from ctreg_rcn.ground_truth import simulate_random_follow_up
from ctreg_vxmpp.ground_truth import GroundTruthFraction, simulate_random_fraction

FIRST_SEED = 2000
STATUSES = STATUSES_WORST_FIRST[::-1]


@dataclass(frozen=True)
class CaseGroup:
    """One row of the table.

    Attributes:
        name: the row's title.
        bundle: the bundle that registers the cases.
        case_count: the number of cases.
        create_case: returns a case by its index.
        expected_cause: the words that a failure should contain; empty for valid pairs.
        metric: the key of `verdict_figures` whose range is printed.
        same_patient: the value of that option.
    """

    name: str
    bundle: str
    case_count: int
    create_case: Callable[[int], Case]
    expected_cause: str = ""
    metric: str = "doubt"
    same_patient: bool | None = None


@dataclass(frozen=True)
class CaseFactory:
    """Creates cases by index from the CTs in `data_directory`, or from phantoms if that is None."""

    data_directory: Path | None

    def get_chest(self, index: int) -> Scan:
        """Return the chest CT at `index`, cyclically."""
        chests = load_training_chests(self.data_directory)
        return Scan(chests[index % len(chests)])

    def get_abdomen(self, index: int, with_labels: bool = False) -> Scan:
        """Return the abdominal CT at `index`, cyclically, and its label map if `with_labels`."""
        abdomens = load_training_abdomens(self.data_directory)
        image, labels = abdomens[index % len(abdomens)]
        return Scan(image, labels if with_labels else None)

    def _simulate_fraction(self, index: int) -> GroundTruthFraction:
        return simulate_random_fraction(self.get_chest(index), FIRST_SEED + index)

    def create_fraction(self, index: int) -> Case:
        """Return the planning CT and simulated CBCT of `index`."""
        return self._simulate_fraction(index).case

    def create_follow_up(self, index: int) -> Case:
        """Return the abdomen of `index` and its simulated follow-up."""
        return simulate_random_follow_up(self.get_abdomen(index, with_labels=True), FIRST_SEED + index).case

    def create_inter_patient(self, index: int, with_labels: bool = False) -> Case:
        """Return the abdomen of `index` and another, with their label maps if `with_labels`."""
        fixed, moving = self.get_abdomen(index, with_labels), self.get_abdomen(index + 3, with_labels)
        return Case(fixed, moving, patient_mode=PatientMode.INTER)

    def create_misaligned(self, index: int) -> Case:
        """Return the fraction of `index` with an initial transform that is 110 mm off."""
        fraction = self._simulate_fraction(index)
        fixed_lps, moving_lps = fraction.points_by_tissue["soft"]
        shift_mm = (moving_lps - fixed_lps).mean(0) + (0, 0, (-1) ** index * 110)
        return replace(fraction.case, initial_transform=create_affine(shift=shift_mm))

    def create_mislabeled(self, index: int) -> Case:
        """Return the inter-patient case of `index` with a third patient's label map on the moving scan."""
        case, labels = self.create_inter_patient(index, True), self.get_abdomen(index + 5, True).labels
        grid = labels.grid.apply_affine(create_affine(shift=case.moving.grid.center_lps - labels.grid.center_lps))
        return replace(case, moving=Scan(case.moving.image, Volume(labels.data, grid)))

    def find_scored_cases(self, name: str, bundle: str, metric: str, *prefixes: str) -> Iterator[CaseGroup]:
        """Yield a group with `name`, `bundle` and `metric` for the cases that start with `prefixes`, if any exist."""
        if self.data_directory is None:
            return
        directories = sorted(path for prefix in prefixes for path in self.data_directory.glob(f"cases/{prefix}*"))

        def read_case(index: int) -> Case:
            return Case(*(Scan(read_image(directories[index] / f"{side}.nii.gz")) for side in ("fixed", "moving")))

        if directories:
            yield CaseGroup(name, bundle, len(directories), read_case, metric=metric)


def _mirror_moving(case: Case, axis: int) -> Case:
    """Mirror the moving scan along L, P or S, and keep its header."""
    dimension = 2 + case.moving.grid.find_nearest_axes(np.eye(3))[axis]
    volumes = case.moving.image, case.moving.labels
    return replace(case, moving=Scan(*(volume and volume.with_data(volume.data.flip(dimension)) for volume in volumes)))


def _list_valid_groups(factory: CaseFactory) -> Iterator[CaseGroup]:
    yield CaseGroup("Simulated fractions", THORAX, 24, factory.create_fraction)
    yield from factory.find_scored_cases("The scored simulated CBCTs", THORAX, "doubt", "thorax_", "change_")
    yield from factory.find_scored_cases("Real pairs of chest CTs", THORAX, "doubt", "lung_", "breathing_")
    yield from factory.find_scored_cases("The real CBCT", THORAX, "doubt", "pancreas_")
    yield CaseGroup("Simulated follow-ups", ABDOMEN, 4, factory.create_follow_up, same_patient=True)
    yield from factory.find_scored_cases("The scored follow-ups", ABDOMEN, "doubt", "liver_")
    yield CaseGroup("Two patients", ABDOMEN, 4, factory.create_inter_patient, metric="moving_organs_fit")
    yield from factory.find_scored_cases(
        "The scored pairs of patients", ABDOMEN, "moving_organs_fit", "abdomen_", "organs_"
    )
    yield CaseGroup(
        "Two patients with labels",
        ABDOMEN,
        4,
        lambda index: factory.create_inter_patient(index + 4, True),
        metric="moving_labels_fit",
    )


def _list_invalid_groups(factory: CaseFactory) -> Iterator[CaseGroup]:
    create_fraction, create_pair, get_chest = factory.create_fraction, factory.create_inter_patient, factory.get_chest
    for name, bundle, case_count, create_case in (
        ("Another patient's CBCT", THORAX, 8, lambda i: Case(create_fraction(i + 1).fixed, create_fraction(i).moving)),
        ("Another patient's chest CT", THORAX, 3, lambda i: Case(get_chest(i), get_chest(i + 1))),
        ("Another patient's clipped CT", THORAX, 4, lambda i: create_pair(i + 5)),
        ("Two patients, given as one", ABDOMEN, 2, lambda i: create_pair(i + 2)),
    ):
        yield CaseGroup(
            name, bundle, case_count, create_case, "another patient", same_patient=bundle == ABDOMEN or None
        )
    for name, case_count, create_case, cause in (
        ("A CBCT mirrored left for right", 8, lambda i: _mirror_moving(create_fraction(i + 8), 0), "left for right"),
        ("A CBCT mirrored otherwise", 4, lambda i: _mirror_moving(create_fraction(i + 16), 1 + i % 2), "mirrored"),
        ("A start that is 11 cm off", 5, factory.create_misaligned, "--start"),
    ):
        yield CaseGroup(name, THORAX, case_count, create_case, cause)
    for name, case_count, create_case, cause in (
        ("A mirrored abdomen", 4, lambda i: _mirror_moving(create_pair(i + 6, i == 3), 0), "left for right"),
        ("An abdomen upside down", 2, lambda i: _mirror_moving(create_pair(i, i == 1), 2), "mirrored"),
    ):
        yield CaseGroup(name, ABDOMEN, case_count, create_case, cause, metric="")
    yield CaseGroup(
        "Another patient's labels", ABDOMEN, 4, factory.create_mislabeled, "does not fit", "moving_labels_fit"
    )


@cache
def _build_registrar(bundle: str, device: str, same_patient: bool | None) -> Registrar:
    settings = {} if same_patient is None else {"same_patient": same_patient}
    return build_bundle_component(bundle, "inference", "registrar", device=device, **settings)


def _measure_group(group: CaseGroup, device: str) -> list[object]:
    registrar = _build_registrar(group.bundle, device, group.same_patient)
    verdicts: list[Verdict] = [
        registrar.quality_check(registrar.pipeline(group.create_case(index))) for index in range(group.case_count)
    ]
    values = [verdict.metrics[group.metric] for verdict in verdicts if group.metric in verdict.metrics]
    diagnosed_count = sum(group.expected_cause in " ".join(verdict.failures) for verdict in verdicts)
    return [
        group.name,
        *(sum(verdict.status == status for verdict in verdicts) for status in STATUSES),
        diagnosed_count if group.expected_cause else "",
        f"{group.metric.rpartition('_')[2]} {min(values):.2f} to {max(values):.2f}" if values else "",
    ]


def benchmark_verdicts(arguments: Namespace) -> None:
    """Print how often each verdict occurs in each group of valid and invalid pairs, for the CLI `arguments`."""
    factory = CaseFactory(arguments.data)
    groups = [*_list_valid_groups(factory), *_list_invalid_groups(factory)]
    rows = (_measure_group(group, str(arguments.device)) for group in groups)
    print_table("Verdicts", ["pairs", *STATUSES, "cause named", "metric"], rows)
