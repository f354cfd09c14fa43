"""Find the cases of a data set: in directories, a table, or a Decathlon or Learn2Reg data list."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.data_lists import read_data_list
from ctreg.io.dicom.series_files import find_slice_header
from ctreg.io.directories import get_stem, iterate_files
from ctreg.io.images import IMAGE_SUFFIXES
from ctreg.io.points import POINT_SUFFIXES
from ctreg.io.tables import TABLE_SUFFIXES, read_table, resolve_table_path
from ctreg.progress import logger

SIDES = ("fixed", "moving")
SUFFIXES_BY_ROLE = {
    **{
        side + kind: suffixes
        for side in SIDES
        for kind, suffixes in (
            ("", IMAGE_SUFFIXES),
            ("_labels", IMAGE_SUFFIXES),
            ("_points", POINT_SUFFIXES),
            ("_structures", (".dcm",)),
            ("_dose", (".dcm",)),
        )
    },
    "start": (".dcm", *TABLE_SUFFIXES),
}
"""The roles that a case's files can have, and their suffixes. A scan may also be a DICOM directory."""

ROLE_SYNONYMS = {"ct": "fixed", "cbct": "moving", "image": "fixed", "labels": "fixed_labels", "label": "fixed_labels"}
COLUMNS = {role: role for role in ("case", "patient", *SUFFIXES_BY_ROLE)} | ROLE_SYNONYMS
COLUMNS |= {"name": "case", "id": "case", "case_id": "case", "case_name": "case", "patient_id": "patient"}
MAX_NAME_LENGTH = 120
MAX_LISTED_PATHS = 10
LABEL_DIRECTORIES = ("labels", "labels_only")
ROLE_PREFIX_PATTERN = re.compile(
    r"(?:(?P<side>fixed|moving|ct|cbct)[\W_]*|rt)?(?P<kind>label|point|struct|dose)", re.IGNORECASE
)


@dataclass(frozen=True)
class DatasetEntry:
    """One case of a data set.

    Attributes:
        files: its paths by role, which is the name of the corresponding option.
        patient: identifies the patient. All cases of one patient stay on one side of a training split.
        options: the case options that reading its files requires.
    """

    files: Mapping[str, Path]
    patient: str
    options: Mapping[str, object] = field(default_factory=dict)


def _list_children(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, except hidden ones."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def _find_scans(directory: Path, include_subdirectories: bool) -> dict[str, Path]:
    """Return the image files in `directory` by stem, and optionally its subdirectories as DICOM series."""
    scans: dict[str, Path] = {}
    for path in _list_children(directory) if directory.is_dir() else []:
        name, is_scan = (path.name, include_subdirectories) if path.is_dir() else (get_stem(path), _is_image(path))
        if is_scan and scans.setdefault(name, path) != path:
            raise InputError(f"{scans[name]} and {path.name} have the same name; keep one")
    return scans


def _get_role(path: Path) -> str | None:
    """Return the role that the name of `path` gives it. A DICOM file needs no suffix."""
    name = (path.name if path.is_dir() else get_stem(path)).lower()
    role = ROLE_SYNONYMS.get(name, name)
    if path.is_dir() or not (path.exists() or path.suffix):  # A broken link fails when its case is read.
        return role if role in SIDES else None
    suffixes = SUFFIXES_BY_ROLE.get(role, ())
    return role if path.name.lower().endswith(suffixes) or (".dcm" in suffixes and not path.suffix) else None


def find_files_by_role(directory: Path) -> dict[str, Path]:
    """Return the files in a case's `directory` by role: `fixed` (or `ct`), `moving` (or `cbct`), `fixed_labels` etc."""
    files: dict[str, Path] = {}
    for path in _list_children(directory):
        role = _get_role(path)
        if role and files.setdefault(role, path) != path:
            raise InputError(f"{files[role]} and {path.name} are both the {role} file; keep one")
    return files


def _warn_about_ignored(paths: Iterable[Path], reason: str) -> None:
    """Log one warning for the `paths` of a data set that are not used, if there are any."""
    if names := [str(path) for path in paths]:
        text = ", ".join(names[:MAX_LISTED_PATHS])
        if len(names) > MAX_LISTED_PATHS:
            text += f" and {len(names) - MAX_LISTED_PATHS} more"
        logger.warning(f"Ignored {text}: {reason}.")


def _has_series(directory: Path) -> bool:
    """Return whether `directory` holds DICOM slices at any depth. Damaged ones count, so that their case fails."""
    try:
        return find_slice_header(directory) is not None
    except InputError:
        return True


def _is_output_directory(directory: Path) -> bool:
    return any(directory.glob(".ctreg*"))


def _find_case_files(directory: Path) -> dict[str, Path]:
    """Return the files by role of a case directory or a DICOM directory; nothing for any other directory."""
    files = find_files_by_role(directory)
    if files.keys().isdisjoint(SIDES) and not _is_output_directory(directory) and _has_series(directory):
        return {"fixed": directory} | files
    return files


def _is_misnamed(path: Path, files: Mapping[str, Path]) -> bool:
    """Return whether `path` is named like labels, points, structures or a dose that `files` do not include."""
    match = ROLE_PREFIX_PATTERN.match(path.name)
    if not match or path in files.values():
        return False
    side = (match["side"] or "fixed").lower()
    role_prefix = f"{ROLE_SYNONYMS.get(side, side)}_{match['kind'].lower()}"
    return not any(role.startswith(role_prefix) for role in files)


def _scan_images_layout(directory: Path) -> dict[str, dict[str, Path]]:
    """Return the files of each case of a data set with `images/`, and optionally `labels/` and `labels_only/`."""
    scans = _find_scans(directory / "images", include_subdirectories=True)
    cases = {name: {"fixed": path} for name, path in scans.items()}
    for subdirectory in LABEL_DIRECTORIES:
        for name, path in _find_scans(directory / subdirectory, include_subdirectories=False).items():
            cases.setdefault(name, {})["fixed_labels"] = path
    other_paths = [path for path in _list_children(directory) if path.name not in ("images", *LABEL_DIRECTORIES)]
    _warn_about_ignored(
        [path for path in other_paths if (_find_case_files(path) if path.is_dir() else _is_image(path))],
        "a data set with images/ has all its scans there",
    )
    return cases


def _scan_case_layout(directory: Path) -> dict[str, dict[str, Path]]:
    """Return the files of each case of a data set with one image file or one subdirectory per case."""
    cases = {name: {"fixed": path} for name, path in _find_scans(directory, include_subdirectories=False).items()}
    unrecognized_directories, misnamed_files = [], []
    for path in filter(Path.is_dir, _list_children(directory)):
        if files := _find_case_files(path):
            if path.name in cases:
                raise InputError(f"{cases[path.name]['fixed']} and {path.name} have the same name; keep one")
            cases[path.name] = files
            misnamed_files += [file for file in _list_children(path) if _is_misnamed(file, files)]
        elif not _is_output_directory(path) and any(
            _is_image(file) or file.suffix.lower() == ".dcm" for file in iterate_files(path)
        ):
            unrecognized_directories.append(path)
    _warn_about_ignored(unrecognized_directories, "a case directory needs a scan named fixed or ct, or DICOM slices")
    _warn_about_ignored(misnamed_files, "a case's files are named like fixed_labels.nii.gz or moving_points.csv")
    return cases


def _find_directory_cases(directory: Path) -> dict[str, DatasetEntry]:
    for parent in filter(Path.is_dir, (directory, directory / "images")):
        for path in _list_children(parent):
            if not (path.exists() or _is_image(path)):
                raise InputError(f"{path} is a broken symbolic link; restore or remove it")
    cases = _scan_images_layout(directory) if (directory / "images").is_dir() else _scan_case_layout(directory)
    if not cases:
        raise InputError(f"--dataset_dir {directory} holds no scan, and no subdirectory with a scan named fixed or ct")
    return {name: DatasetEntry(files, patient=name) for name, files in cases.items()}


def _read_table_cases(path: Path) -> Iterator[tuple[str, DatasetEntry]]:
    """Yield the name and entry of each row. Without a patient column, rows with one fixed scan are one patient."""
    for row_number, (line_number, row) in enumerate(read_table(path, COLUMNS).items(), start=1):
        files = {role: resolve_table_path(path, cell) for role, cell in row.items() if role in SUFFIXES_BY_ROLE}
        if not files:
            raise InputError(f"line {line_number} names no file")
        identifying_file = files.get("fixed") or next(iter(files.values()))
        patient = row.get("patient") or str(identifying_file.resolve())
        yield row.get("case") or f"case_{row_number}", DatasetEntry(files, patient.casefold())


def _read_json_cases(path: Path, training: bool) -> Iterator[tuple[str, DatasetEntry]]:
    for case in read_data_list(path, training):
        yield case.name, DatasetEntry(case.files, case.patient, {"points_in_voxels": True} if case.is_pair else {})


def _read_listed_cases(path: Path, training: bool) -> dict[str, DatasetEntry]:
    suffix = path.suffix.lower()
    if suffix not in (*TABLE_SUFFIXES, ".json"):
        raise InputError(f"is neither a directory nor a list of cases ({', '.join(TABLE_SUFFIXES)}, .json)")
    cases: dict[str, DatasetEntry] = {}
    names_by_directory: dict[str, str] = {}
    for name, entry in _read_json_cases(path, training) if suffix == ".json" else _read_table_cases(path):
        directory_name = to_directory_name(name).casefold()
        if directory_name in names_by_directory:
            other_name = names_by_directory[directory_name]
            raise InputError(f"has the cases {other_name!r} and {name!r}, which would share a directory")
        cases[name] = entry
        names_by_directory[directory_name] = name
    if not cases:
        raise InputError("lists no cases")
    return cases


def to_directory_name(case_name: str) -> str:
    """Convert `case_name` to a single path component that is valid on Linux, macOS and Windows, and not hidden."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", case_name[:MAX_NAME_LENGTH])


def find_cases(dataset: Path, training: bool = False) -> dict[str, DatasetEntry]:
    """Return the cases of a data set by name.

    Args:
        dataset: a directory, a table or a JSON data list. A directory with exactly one `dataset.json` or
            `Name_dataset.json` is read through that list.
        training: select a data list's training pairs rather than its validation pairs, and omit its test images.
    """
    if not dataset.exists():
        raise InputError(f"--dataset_dir {dataset} does not exist")
    if dataset.is_dir():
        data_lists = [path for path in _list_children(dataset) if path.name.endswith("dataset.json")]
        if len(data_lists) != 1:
            return _find_directory_cases(dataset)
        dataset = data_lists[0]
    with wrap_read_errors(dataset):
        return _read_listed_cases(dataset, training)


def select_cases_with_scan(cases: Mapping[str, DatasetEntry]) -> dict[str, DatasetEntry]:
    """Return those `cases` that have a scan, and warn about the files of the others."""
    selected = {name: entry for name, entry in cases.items() if not entry.files.keys().isdisjoint(SIDES)}
    orphans = [path for name, entry in cases.items() if name not in selected for path in entry.files.values()]
    _warn_about_ignored(orphans, "the data set has no scan for that case name")
    return selected


def pair_with_atlas(atlas: Mapping[str, Path], cases: Mapping[str, DatasetEntry]) -> dict[str, DatasetEntry]:
    """Pair the scan of each case, as the moving scan, with an atlas. The atlas is not paired with itself.

    Args:
        atlas: the atlas's files by role: `fixed`, `fixed_labels` etc.
        cases: cases of a single scan, by name.
    """
    paired = {}
    for name, entry in select_cases_with_scan(cases).items():
        if all(side in entry.files for side in SIDES):
            raise InputError(f"give either --fixed or a data set of pairs, not both: the case {name} is a pair")
        moving_files = {role.replace("fixed", "moving"): path for role, path in entry.files.items()}
        if moving_files["moving"].resolve() != atlas["fixed"].resolve():
            paired[name] = replace(entry, files={**atlas, **moving_files})
    if not paired:
        raise InputError("--dataset_dir holds no scan besides the atlas")
    return paired
