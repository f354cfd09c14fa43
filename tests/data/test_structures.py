"""Selecting structures by name, and pairing the structures of two scans."""

import numpy as np
import pytest

from ctreg import InputError
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure, find_structures, pair_structures
from ctreg.io.guidance import parse_guidance


def create_structures(*names):
    return [Structure(number, name, [np.zeros((3, 3))]) for number, name in enumerate(names)]


FIXED = create_structures("GTV", "Heart")
MOVING = create_structures("gtv", "GTV_day", "HEART")
PUNCTUATED = create_structures("PTV 60", "ptv_54", "Lung, left", "Cord [PRV]")


@pytest.mark.parametrize(("names", "expected_numbers"), [("ptv*, cord [prv]", [0, 1, 3]), ("lung, left", [2])])
def test_names_match_case_insensitively_with_wildcards_and_literal_punctuation(names, expected_numbers):
    assert [structure.number for structure in find_structures(PUNCTUATED, names, "--x")] == expected_numbers


def test_unknown_name_is_rejected_with_the_closest_match():
    with pytest.raises(InputError, match="--x: there is no structure 'PTV60'; did you mean 'PTV 60'"):
        find_structures(PUNCTUATED, "PTV60", "--x")


def test_explicit_pair_overrides_equal_names_and_keeps_both_names():
    moving = pair_structures(FIXED, MOVING, "gtv = gtv_day")
    guidance = parse_guidance("GTV, Heart", Scan(None, structures=FIXED), Scan(None, structures=moving))
    paired_names = [(first.name, second.name) for first, second in guidance.structures]
    assert paired_names == [("GTV", "GTV_day"), ("Heart", "HEART")]
    assert [structure.name for structure in moving if structure.key == FIXED[0].key] == ["GTV_day"]


@pytest.mark.parametrize(
    ("pairs", "message"), [("GTV", "pairs of single"), ("GTV=G*", "pairs of single"), ("GTV=Day", "no structure 'Day'")]
)
def test_pair_must_name_one_structure_of_each_scan(pairs, message):
    with pytest.raises(InputError, match=message):
        pair_structures(FIXED, MOVING, pairs)
