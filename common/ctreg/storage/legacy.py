"""Detect ctreg's outputs in a directory that has no manifest.

Release 0.2.0 wrote no manifest, and a copy of a directory's non-hidden files loses it. Each kind of run has one file
that identifies the run and lists or implies its other files.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctreg.io.datasets import to_directory_name
from ctreg.io.images import read_grid
from ctreg.storage.run_kind import RunKind

HEADER_BYTES = 2048
BATCH_SUMMARY_HEADER = b"case,status,dice,folded_voxels,seconds,verdict"
DETECTION_ERRORS = (OSError, ValueError, LookupError, TypeError)
"""What a detector raises for a directory that its kind of run did not write."""


def _read_versioned_json(path: Path, *required_keys: str) -> dict[str, Any]:
    """Read a JSON file of ctreg. Raise a `KeyError` if it lacks `format_version` or one of `required_keys`."""
    document = json.loads(path.read_bytes())
    if not all(key in document for key in ("format_version", *required_keys)):
        raise KeyError(required_keys)
    return document


def _read_header_bytes(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(HEADER_BYTES)


def _list_registration_files(directory: Path) -> list[str]:
    outputs = _read_versioned_json(directory / "metrics.json", "verdict")["outputs"]
    names = [name for name in outputs if name == to_directory_name(name)]
    if "deformed_ct" in names:
        slice_paths = (directory / "deformed_ct").glob("*.dcm")
        names += [f"deformed_ct/{path.name}" for path in slice_paths if re.fullmatch(r"\d{4}", path.stem)]
    return ["metrics.json", *names]


def _list_batch_files(directory: Path) -> list[str]:
    return ["summary.csv"] if _read_header_bytes(directory / "summary.csv").startswith(BATCH_SUMMARY_HEADER) else []


def _list_accumulation_files(directory: Path) -> list[str]:
    metrics = _read_versioned_json(directory / "metrics.json", "total_weight")
    names = ["metrics.json", "report.html"]
    for number in range(1, len(metrics["fractions"]) + 1):
        names += [f"fractions/{number:02}.html", f"fractions/{number:02}.dcm"]
    if metrics["verdict"] != "fail":
        names += ["accumulated_dose.dcm", "seen.nii.gz"]
    return names


def _list_evaluation_files(directory: Path) -> list[str]:
    _read_versioned_json(directory / "summary.json", "tested_against")
    document = _read_versioned_json(directory / "cases.json")
    names = ["summary.json", "summary.csv", "cases.json", "cases.csv", "boxplots.png", "bars.png"]
    if document["losses"]:
        names.append("losses.png")
    return [*names, *{f"pictures/{to_directory_name(row['case'])}.png" for row in document["cases"]}]


def _list_training_files(directory: Path) -> list[str]:
    """List a checkpoint only beside a training state or logs, because weights alone may be a user's copy."""
    _read_versioned_json(directory / "model.json", "architecture", "validation_score")
    if (directory / "training_state.pt").exists() or (directory / "logs").is_dir():
        return ["model.json", "model.pt", "training_state.pt"]
    return []


DETECTORS: dict[str, Callable[[Path], list[str]]] = {
    RunKind.REGISTRATION: _list_registration_files,
    RunKind.BATCH: _list_batch_files,
    RunKind.ACCUMULATION: _list_accumulation_files,
    RunKind.EVALUATION: _list_evaluation_files,
    RunKind.TRAINING: _list_training_files,
}


def _is_plausible_output(path: Path) -> bool:
    """Return whether `path` is a file and, if DICOM, names ctreg as its manufacturer."""
    return path.is_file() and (path.suffix != ".dcm" or b"ctreg" in _read_header_bytes(path))


def detect_legacy_outputs(directory: Path) -> dict[str, list[str]]:
    """Return the relative paths of the files that ctreg wrote into `directory`, by run kind."""
    names_by_run_kind = {}
    for run_kind, list_files in DETECTORS.items():
        with suppress(*DETECTION_ERRORS):
            if names := [name for name in list_files(directory) if _is_plausible_output(directory / name)]:
                names_by_run_kind[run_kind] = names
    return names_by_run_kind


def detect_legacy_phantom(directory: Path, reference_directory: Path) -> list[str]:
    """Return the names of the files of a demo's phantom in `directory`, if it is the phantom that is being written.

    No file identifies a phantom, and a user's scans of a physical phantom may have the same names. So the directory
    must be `phantom` inside a ctreg result, and its fixed scan must have the shape of the reference's.

    Args:
        directory: the directory without a manifest.
        reference_directory: where the bundle's phantom was just written.
    """
    with suppress(*DETECTION_ERRORS):
        _read_versioned_json(directory.parent / "metrics.json", "outputs")
        shape, expected_shape = (read_grid(path / "fixed.nii.gz").shape for path in (directory, reference_directory))
        if directory.name == "phantom" and shape == expected_shape:
            return [path.name for path in reference_directory.iterdir() if _is_plausible_output(directory / path.name)]
    return []
