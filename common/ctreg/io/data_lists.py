"""Read the JSON data lists of the Medical Segmentation Decathlon and of Learn2Reg."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ctreg.io.directories import get_stem
from ctreg.io.tables import resolve_table_path


@dataclass(frozen=True)
class ListedCase:
    """One case of a data list.

    Attributes:
        name: the case's name, which for a pair is that of Learn2Reg's evaluation.
        files: its paths by role.
        patient: identifies the patient of its fixed scan.
        is_pair: whether it is a Learn2Reg pair, whose points are voxel indices.
    """

    name: str
    files: dict[str, Path]
    patient: str
    is_pair: bool


def _list_images(path: Path, document: dict, training: bool) -> dict[Path, dict]:
    """Return the entry of each image in a data list. Test images have no labels, and may be bare paths."""
    entries_by_image = {}
    for split in ("training", "validation") if training else ("training", "validation", "test"):
        entries = document.get(split) or []
        if isinstance(entries, dict):  # Grouped by modality.
            entries = chain(*entries.values())
        for entry in entries:
            entry = entry if isinstance(entry, dict) else {"image": entry}
            entries_by_image[resolve_table_path(path, entry["image"])] = entry
    return entries_by_image


def _get_learn2reg_patient(image: Path) -> str:
    """Strip the scan number from a name such as Task_0007_0001."""
    return re.sub(r"_\d{4}$", "", get_stem(image))


def _get_annotation_path(image: Path, kind: str, suffix: str) -> Path:
    """Return the path of an image's annotation in a sibling directory, such as masksTr beside imagesTr."""
    return image.parent.with_name(image.parent.name.replace("images", kind)) / (get_stem(image) + suffix)


def _find_learn2reg_files(fixed: Path, moving: Path) -> tuple[str, dict[str, Path]]:
    """Return a pair's name, and its points and mask by directory, as the challenge's evaluation finds them."""
    identifiers = [get_stem(image).split("_")[-2:] for image in (fixed, moving)]
    scan_numbers = [parts[-1] for parts in identifiers]
    if scan_numbers == ["0000", "0001"]:
        name = "_".join(parts[0] for parts in identifiers)
    else:
        name = "_".join(chain(*identifiers))
    files: dict[str, Path] = {}
    modalities = "".join(sorted(number[-1:] for number in scan_numbers))
    for kind in ("keypoints", f"keypoints{modalities}", "landmarks"):  # The last kind that exists is used.
        fixed_points, moving_points = (_get_annotation_path(image, kind, ".csv") for image in (fixed, moving))
        if fixed_points.is_file() and moving_points.is_file():
            files = {"fixed_points": fixed_points, "moving_points": moving_points}
    mask = _get_annotation_path(fixed, "masks", ".nii.gz")
    if mask != fixed and mask.is_file():
        files["fixed_mask"] = mask
    return name, files


def read_data_list(path: Path, training: bool) -> Iterator[ListedCase]:
    """Yield Learn2Reg's pairs if the list has any, else each image as a case with only a fixed scan.

    Args:
        path: the JSON file. Relative paths in it start from its directory.
        training: select the training pairs rather than the validation pairs, and omit the test images.
    """
    document = json.loads(path.read_bytes())
    entries_by_image = _list_images(path, document, training)
    is_learn2reg = "registration_val" in document or "training_paired_images" in document
    get_patient = _get_learn2reg_patient if is_learn2reg else get_stem

    def find_labels(role: str, image: Path) -> dict[str, Path]:
        label = entries_by_image.get(image, {}).get("label")
        return {role: resolve_table_path(path, label)} if label else {}

    if pairs := document.get("training_paired_images" if training else "registration_val"):
        for pair in pairs:
            fixed, moving = resolve_table_path(path, pair["fixed"]), resolve_table_path(path, pair["moving"])
            name, files = _find_learn2reg_files(fixed, moving)
            files |= {"fixed": fixed, "moving": moving}
            files |= find_labels("fixed_labels", fixed) | find_labels("moving_labels", moving)
            yield ListedCase(name, files, get_patient(fixed), is_pair=True)
    else:
        for image in entries_by_image:
            files = {"fixed": image} | find_labels("fixed_labels", image)
            yield ListedCase(get_stem(image), files, get_patient(image), is_pair=False)
