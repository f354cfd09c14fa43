"""Reading the metrics.json of any release since 0.2.0 into today's record."""

import re

import numpy as np

from ctreg.errors import InputError
from ctreg.results.provenance import FORMAT_VERSION
from ctreg.results.record import JsonObject
from ctreg.results.registration import RegistrationRecord

FIRST_RELEASE_WITH_FRACTION_DOSE = (0, 5)


def _get_release(metrics: JsonObject) -> tuple[int, ...]:
    """Return the major and minor version that wrote `metrics`; empty for a derived result, which records none."""
    return tuple(map(int, re.findall(r"\d+", metrics.get("versions", {}).get("ctreg", ""))[:2]))


def _add_linear_matrix(metrics: JsonObject) -> JsonObject:
    """Add `linear_fixed_to_moving`. Release 0.2.0 stored the linear part only if it was rigid."""
    if "linear_fixed_to_moving" in metrics:
        return metrics
    matrix = np.linalg.inv(metrics["rigid"]["moving_to_fixed"]) if metrics["rigid"] else np.eye(4)
    return metrics | {"linear_fixed_to_moving": matrix.tolist()}


def _remove_old_dose_statistics(metrics: JsonObject) -> JsonObject:
    """Remove the structures' `dose` of releases before 0.5.0, in which `before` and `after` had another meaning."""
    if "structures" not in metrics or _get_release(metrics) >= FIRST_RELEASE_WITH_FRACTION_DOSE:
        return metrics
    structures = [{key: value for key, value in row.items() if key != "dose"} for row in metrics["structures"]]
    return metrics | {"structures": structures}


def read_registration_record(metrics: JsonObject) -> RegistrationRecord:
    """Return the record of the parsed metrics.json `metrics`, which is not modified.

    Raises:
        InputError: if its format is newer than this release, or if it is not that of a registration.
    """
    if metrics["format_version"] != FORMAT_VERSION:
        raise InputError(f"has format version {metrics['format_version']}; upgrade ctreg to read it")
    if "field" not in metrics:
        raise InputError("is not that of a registration")
    return RegistrationRecord.from_json(_remove_old_dose_statistics(_add_linear_matrix(metrics)))
