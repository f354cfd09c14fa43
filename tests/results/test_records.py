"""The JSON form of records, and the migration of earlier releases' metrics.json."""

import copy
import math

import numpy as np
import pytest
from pydantic import ValidationError

from ctreg import InputError
from ctreg.radiotherapy.structure_dose import is_sufficiently_imaged
from ctreg.results.migrations import read_registration_record
from ctreg.results.regions import Region
from ctreg.results.structures import StructureRecord

MINIMAL_METRICS = {
    "format_version": 1,
    "rigid": None,
    "field": {"folded_voxels": 0, "min_jacobian": 0.5, "max_jacobian": 2.0, "sd_log_jacobian": 0.1},
    "verdict": "pass",
    "verdict_reasons": [],
}


def test_json_distinguishes_an_unset_field_from_null():
    record = StructureRecord(name="CTV", ratio_outside_fov=0.6, shift_mm=None)
    assert record.to_json() == {"name": "CTV", "outside_view": 0.6, "shift_mm": None}
    parsed = StructureRecord.from_json(record.to_json()).replace(is_guiding=True)
    assert parsed.has_field("shift_mm") and not parsed.has_field("volume_change")
    assert parsed.to_json() == record.to_json() | {"steered": True}


def test_a_record_rejects_mutation_unknown_fields_and_wrong_types():
    region = Region(volume_ml=9, center_lps=[0, 0, 0])
    with pytest.raises(ValidationError, match="frozen"):
        region.volume_ml = 1
    with pytest.raises(ValidationError, match="volume_mm"):
        region.replace(volume_mm=1)
    with pytest.raises(ValidationError, match="center_lps"):
        region.replace(center_lps=None)
    with pytest.raises(AttributeError, match="volume_mm"):
        region.has_field("volume_mm")


def test_from_json_ignores_unknown_keys_at_any_depth():
    record = StructureRecord.from_json({"name": "CTV", "future": 1, "linear": {"dice": 0.5, "future": 2}})
    assert record.to_json() == {"name": "CTV", "linear": {"dice": 0.5}}


def test_an_infinite_value_does_not_become_null():
    assert StructureRecord(name="CTV", hd95_mm=math.inf).to_json()["hd95_mm"] == math.inf


def test_a_missing_linear_matrix_is_restored_from_the_rigid_parameters():
    moving_to_fixed = np.eye(4)
    moving_to_fixed[:3, 3] = (1, 2, 3)
    rigid = {"shift_mm": [1, 2, 3], "angles_deg": [0, 0, 0], "centre_lps": [0, 0, 0]}
    metrics = MINIMAL_METRICS | {"rigid": rigid | {"moving_to_fixed": moving_to_fixed.tolist()}}
    assert np.allclose(read_registration_record(metrics).linear_fixed_to_moving, np.linalg.inv(moving_to_fixed))
    assert np.array_equal(read_registration_record(MINIMAL_METRICS).linear_fixed_to_moving, np.eye(4))


@pytest.mark.parametrize(("version", "has_doses"), [("0.4.0", False), ("0.5.0", True), ("0.10.0", True)])
def test_dose_statistics_before_0_5_0_are_dropped_from_the_record_only(version, has_doses):
    doses = {"fixed": {"before": {"mean": 2.0, "d95": 1.0, "d2": 3.0}}}
    metrics = MINIMAL_METRICS | {"versions": {"ctreg": version}, "structures": [{"name": "CTV", "dose": doses}]}
    original = copy.deepcopy(metrics)
    assert bool(read_registration_record(metrics).structures[0].doses) == has_doses
    assert metrics == original


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"format_version": 2}, "format version 2; upgrade"), ({"format_version": 1}, "not that of a registration")],
)
def test_a_later_format_or_another_run_is_rejected(metrics, message):
    with pytest.raises(InputError, match=message):
        read_registration_record(metrics)


@pytest.mark.parametrize(("is_target", "limit"), [(True, 0.05), (False, 0.5)])
def test_the_limit_on_the_ratio_outside_the_fov_is_inclusive(is_target, limit):
    assert is_sufficiently_imaged(limit, is_target) and not is_sufficiently_imaged(limit + 0.001, is_target)
