"""exposure.pt: what a later run of a course needs of a fraction, besides its metrics.json."""

import json
from pathlib import Path
from typing import Any

import torch

from ctreg.data.attributes import create_dataset
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import save_tensors
from ctreg.outputs.output import Output
from ctreg.outputs.registration import OutputSource
from ctreg.radiotherapy.course.fraction_result import FractionDose, RegistrationInfo
from ctreg.radiotherapy.mapped_dose import MappedDose

CACHE_FORMAT_VERSION = 2
"""Part of each fraction's fingerprint, so that a file of another format is never read, but computed again."""

VOLUME_NAMES = ("dose", "bounds", "jacobian", "extended_dose", "imaged")
"""The stored attributes of a `MappedDose`."""


def _create_cache(source: OutputSource) -> dict[str, Any]:
    cache: dict[str, Any] = {"viewer_content": json.dumps(source.viewer_content)}
    if (analysis := source.case_result.fraction_analysis) is None:
        return cache
    for name in VOLUME_NAMES:
        volume = getattr(analysis.mapped_dose, name)
        cache[name] = [volume.data, torch.from_numpy(volume.grid.index_to_lps)]
    registration_object = source.dicom.transform_object
    cache["registration_uids"] = [str(registration_object.SOPClassUID), str(registration_object.SOPInstanceUID)]
    cache["is_deformable"] = analysis.registration.is_deformable
    return cache


FRACTION_CACHE = Output[OutputSource]("exposure.pt", _create_cache, save_tensors)


def _read_cache(directory: Path) -> dict[str, Any]:
    return torch.load(directory / FRACTION_CACHE.name, weights_only=True)


def read_viewer_content(directory: Path) -> dict[str, Any]:
    """Read what the page of the fraction in `directory` needs besides its record."""
    return json.loads(_read_cache(directory)["viewer_content"])


def read_fraction_dose(directory: Path) -> FractionDose:
    """Read the mapped dose of the fraction in `directory`, whose registration must not have failed."""
    cache, volumes = _read_cache(directory), {}
    for name in VOLUME_NAMES:
        data, index_to_lps = cache[name]
        volumes[name] = Volume(data, Grid(tuple(data.shape[2:]), index_to_lps.numpy()))
    class_uid, instance_uid = cache["registration_uids"]
    reference = create_dataset(ReferencedSOPClassUID=class_uid, ReferencedSOPInstanceUID=instance_uid)
    registration = RegistrationInfo(reference, cache["is_deformable"])
    return FractionDose(MappedDose(**volumes), registration)
