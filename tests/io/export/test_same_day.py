"""Reducing several series of one date to its fractions."""

import pytest

from ctreg import InputError


def add_phases(builder, description="4DCBCT, Gated, {}.0%A", interval_seconds=0):
    """Add the ten phases of a 4D CBCT on 2020-01-10, and return their directories."""
    directories = []
    for index in range(10):
        minutes, seconds = divmod(index * interval_seconds, 60)
        attributes = {"SeriesDescription": description.format(10 * index), "SeriesTime": f"10{minutes:02}{seconds:02}"}
        directories.append(builder.add_series(f"phase{index}", "20200110", **attributes))
    return directories


def read_added_scans(builder, **options):
    """Return the directories of the selected scans after the builder's first two."""
    return [fraction.cbct.path.parent for fraction in builder.read_export(**options).imaged_fractions[2:]]


@pytest.mark.parametrize("same_day", ["first", "each"])
@pytest.mark.parametrize("description", ["4DCBCT, Gated, {}.0%A", "CBCT Phase {}"])
def test_phases_of_a_4d_cbct_are_one_fraction(builder, description, same_day):
    phases = add_phases(builder, description, interval_seconds=90)
    with pytest.raises(InputError, match=r"--phase \(0, 10, "):
        builder.read_export(same_day=same_day)
    assert read_added_scans(builder, same_day=same_day, phase=50) == [phases[5]]
    builder.add_couch_match("m3", phases[3], 3)
    assert read_added_scans(builder, same_day=same_day) == [phases[3]]


@pytest.mark.parametrize("interval_seconds", [0, 5, 90])
def test_phases_without_a_description_are_never_ten_fractions(builder, interval_seconds):
    add_phases(builder, "", interval_seconds)
    with pytest.raises(InputError, match="--leave_out"):
        builder.read_export(same_day="each")


def test_average_represents_a_4d_cbct_unless_there_is_a_3d_reconstruction(builder):
    add_phases(builder)
    for name, description in (("average", "CBCT AVG"), ("3d", "CBCT")):
        series = builder.add_series(name, "20200110", SeriesDescription=description)
        assert read_added_scans(builder, same_day="each") == [series]


def test_two_sessions_on_one_date_are_two_fractions(builder):
    scans = [
        builder.add_series(time, "20200110", SeriesTime=time, SeriesDescription="CBCT") for time in ("0800", "1500")
    ]
    assert read_added_scans(builder, same_day="each") == scans
