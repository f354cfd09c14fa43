"""The number of fractions that each CBCT represents."""

import numpy as np
import pytest

from ctreg.radiotherapy.schedule import count_represented_fractions, project_fraction_counts

MONDAYS = ["2020-01-06", "2020-01-13", "2020-01-20"]


@pytest.mark.parametrize(
    ("dates", "delivered_count", "expected"),
    [(MONDAYS, 3, [1, 1, 1]), (MONDAYS, 15, [3, 5, 7]), (MONDAYS[:1] * 2, 2, [1, 1])],
)
def test_each_cbct_represents_the_nearest_working_days(dates, delivered_count, expected):
    assert count_represented_fractions(dates, delivered_count).tolist() == expected


def test_counts_of_a_sparse_schedule_sum_to_the_delivered_count():
    assert count_represented_fractions(MONDAYS, 7).sum() == 7


def test_remaining_fractions_are_divided_among_the_last_three():
    assert project_fraction_counts(np.array([1, 1, 1, 3]), 30).tolist() == [1, 9, 9, 11]
