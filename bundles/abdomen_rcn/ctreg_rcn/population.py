"""Registration of many scans with one target, shared by the segmentation run and the template run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ctreg.api.registrar import Registrar
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import find_cases, select_cases_with_scan
from ctreg.io.dicom.identity import redact_patient_names
from ctreg.io.images import read_labels
from ctreg.io.scans import ScanSources, read_scan
from ctreg.progress import create_progress_bar
from ctreg.registration.pipeline import Registration
from ctreg.transforms.labels import get_label_values
from ctreg_rcn.fusion import PropagatedLabels, fuse_labels
from ctreg_rcn.numbering import OrganNumbering, compare_numbering
from ctreg_rcn.results import ScanVerdict


def find_scans(dataset: Path, option: str) -> dict[str, ScanSources]:
    """Find the scans of a data set and their label maps, by case name.

    Args:
        dataset: A directory or a list of cases.
        option: The option that gave `dataset`, for messages.

    Raises:
        InputError: If `dataset` does not exist or contains a pair.
    """
    if not dataset.exists():
        raise InputError(f"{option} {dataset} does not exist")
    cases = select_cases_with_scan(find_cases(dataset))
    if pair_names := [name for name, entry in cases.items() if "moving" in entry.files]:
        raise InputError(f"{option} must contain single scans, but the case {pair_names[0]} is a pair")
    return {
        name: ScanSources(option, entry.files["fixed"], labels=entry.files.get("fixed_labels"))
        for name, entry in cases.items()
    }


def list_scan_files(scans: Mapping[str, ScanSources]) -> list[Path]:
    """List the paths of the images and label maps of `scans`."""
    return [path for sources in scans.values() for path in (sources.image, sources.labels) if isinstance(path, Path)]


def reject_empty_label_maps(scans: Mapping[str, ScanSources]) -> None:
    """Raise an `InputError` if a label map of `scans` is empty, so that a run stops before its first registration."""
    for sources in scans.values():
        if isinstance(sources.labels, Path) and not get_label_values(read_labels(sources.labels)):
            raise InputError(
                f"{sources.labels} is an empty label map: all its voxels are 0. Replace it, or remove that scan"
            )


@dataclass(frozen=True)
class GroupRegistration:
    """One registration of each scan with a common target, and the verdicts that accumulate.

    Attributes:
        registrar: The pipeline and the quality check.
        scans: The files of each scan, by name.
        scan_verdicts: The verdict of each scan that `register_scans` has registered.
        numbering_warnings: The conflicts between label values that `check_and_fuse_labels` has detected.
    """

    registrar: Registrar
    scans: Mapping[str, ScanSources]
    scan_verdicts: list[ScanVerdict] = field(default_factory=list)
    numbering_warnings: list[str] = field(default_factory=list)

    def register_scans(self, create_case: Callable[[Scan], Case]) -> Iterator[tuple[str, Scan, Registration]]:
        """Read, register and check each scan.

        Args:
            create_case: Pairs a scan with the target.

        Yields:
            The name in `scan_verdicts`, the scan and the registration, for each scan whose verdict is not `fail`.

        Raises:
            InputError: If a scan is unusable, or two label maps number an organ differently.
        """
        numbering = OrganNumbering()
        for number, (name, sources) in enumerate(create_progress_bar(self.scans.items(), "scan"), start=1):
            try:
                scan = read_scan(sources)
                case = create_case(scan)
                registration = self.registrar.pipeline(case)
            except InputError as error:
                raise InputError(f"with {name}: {error}") from error
            verdict = self.registrar.quality_check(registration)
            redacted_name = redact_patient_names(name, case.fixed, case.moving)
            output_name = name if redacted_name == name else f"{redacted_name} (scan {number})"
            self.scan_verdicts.append(
                ScanVerdict(name=output_name, verdict=verdict.status, verdict_reasons=verdict.reasons)
            )
            # If the labels guided a registration that failed, their numbering may be the cause.
            if scan.labels and (verdict.status != "fail" or registration.preprocessed.guiding_label_count):
                side = 1 if scan is case.moving else 0
                numbering.add_labels(name, scan.labels, registration.preprocessed.segmentations[side])
            if verdict.status != "fail":
                yield output_name, scan, registration

    def check_and_fuse_labels(self, labels: Mapping[str, PropagatedLabels], target: Volume) -> tuple[Volume, Volume]:
        """Compare the numbering of `labels`, given by scan name, and return their `fuse_labels` on `target`."""
        self.numbering_warnings.extend(compare_numbering(labels))
        return fuse_labels(list(labels.values()), target)

    def describe_problems(self) -> list[str]:
        """Return a note for each scan that failed, followed by the `numbering_warnings`."""
        failed = [scan for scan in self.scan_verdicts if scan.verdict == "fail"]
        return [*(f"{scan.name} was left out: {scan.verdict_reasons[0]}" for scan in failed), *self.numbering_warnings]

    @property
    def accepted_count(self) -> int:
        """The number of scans whose verdict is not `fail`."""
        return sum(scan.verdict != "fail" for scan in self.scan_verdicts)

    @property
    def verdict(self) -> str:
        """`fail` if every scan failed; `pass` if most passed, none failed and no labels conflict; otherwise `warn`."""
        statuses = [scan.verdict for scan in self.scan_verdicts]
        if set(statuses) == {"fail"}:
            return "fail"
        is_consistent = "fail" not in statuses and not self.numbering_warnings
        return "pass" if is_consistent and 2 * statuses.count("pass") > len(statuses) else "warn"
