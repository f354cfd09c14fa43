"""Identifying the scans of a result. Patient names and birth dates are removed, also from paths and descriptions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydicom import Dataset

from ctreg.data.attributes import get_text
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.io.dicom.objects import SeriesStamp
from ctreg.io.dicom.redaction import build_date_pattern, redact_text
from ctreg.io.dicom.series_files import find_slice_header
from ctreg.results.provenance import Identity, ScanIdentity


def redact_patient_names(text: str, *scans: Scan) -> str:
    """Return `text` without the patient names and birth dates in the DICOM headers of `scans`."""
    return redact_text(text, [scan.series.first_header for scan in scans if scan.series])


def read_patient_headers(paths: Iterable[Path]) -> list[Dataset]:
    """Return one slice header for each DICOM directory among `paths`, for a case whose scans are not loaded."""
    headers = []
    for path in paths:
        with suppress(InputError, OSError):  # The registration of that case reports it.
            if path.is_dir() and (header := find_slice_header(path)):
                headers.append(header)
    return headers


def is_identifying(text: str, headers: Sequence[Dataset]) -> bool:
    """Return whether `text` contains a patient name, birth date, patient ID or scan date of `headers`."""
    patient_ids = [re.findall(r"[^\W_]+", get_text(header, "PatientID")) for header in headers]
    patterns = [r"[\W_]*".join(parts) for parts in patient_ids if parts]
    patterns += filter(None, (build_date_pattern(SeriesStamp.from_header(header).date) for header in headers))
    return redact_text(text, headers) != text or any(re.search(pattern, text, re.IGNORECASE) for pattern in patterns)


def _create_scan_identity(role: str, scan: Scan, all_scans: Iterable[Scan]) -> ScanIdentity:
    source = "in memory" if scan.name.startswith("--") else redact_patient_names(scan.name, *all_scans)
    if scan.series is None:
        return ScanIdentity(role=role, patient_id=None, date=None, description=None, source=source)
    header = scan.series.first_header
    return ScanIdentity(
        role=role,
        patient_id=get_text(header, "PatientID") or None,
        date=SeriesStamp.from_header(header).iso_date or None,
        description=redact_patient_names(get_text(header, "SeriesDescription"), *all_scans) or None,
        source=source,
    )


def create_identity(scans: Mapping[str, Scan], anonymous: bool) -> Identity | None:
    """Return the identity of `scans`, which are keyed by their role, with the current time; None if `anonymous`."""
    if anonymous:
        return None
    return Identity(
        scans=[_create_scan_identity(role, scan, scans.values()) for role, scan in scans.items()],
        run_time=f"{datetime.now():%Y-%m-%d %H:%M}",
    )
