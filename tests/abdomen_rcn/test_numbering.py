"""Detection of label maps that number the same structure differently."""

import pytest
import torch

from ctreg import InputError
from ctreg.simulation.phantom import LEFT_KIDNEY, LIVER, SPLEEN
from ctreg_rcn.fusion import PropagatedLabels
from ctreg_rcn.numbering import OrganNumbering, compare_numbering
from ctreg_rcn.organ_selection import ScanOrgans, check_common_values


def compare_rows(first_row, second_row):
    """Compare the label maps `a` and `b`, which have a block of 30 voxels for each entry of their row."""
    atlases = {}
    for name, row in (("a", first_row), ("b", second_row)):
        labels = torch.tensor(row).repeat_interleave(30).view(1, 1, -1, 1, 1)
        atlases[name] = PropagatedLabels(labels, labels >= 0, set(row) - {0})
    return list(compare_numbering(atlases))


def remove_label(labels, value):
    return labels.with_data(labels.data.masked_fill(labels.data == value, 0))


def renumber_liver(labels, value):
    """Give the liver `value`, and remove the organ that had it."""
    return labels.with_data(remove_label(labels, value).data.masked_fill(labels.data == LIVER, value))


@pytest.fixture
def segmentation(abdomen_result):
    """The organs that the network segments in the fixed scan of `abdomen`."""
    return abdomen_result.case_result.registration.preprocessed.segmentations[0]


@pytest.mark.parametrize("row", [[1, 1, 2, 3], [1, 1, 0, 3], [1, 7, 2, 3]])
def test_missing_label_or_additional_substructure_is_no_conflict(row):
    assert compare_rows([1, 1, 2, 3], row) == []


@pytest.mark.parametrize("row", [[1, 3, 2], [1, 9, 3]])
def test_swapped_or_replaced_values_are_rejected(row):
    with pytest.raises(InputError, match=f"label 2 of a coincides with label {row[1]} of b"):
        compare_rows([1, 2, 3], row)


def test_values_shifted_by_one_give_a_warning():
    (warning,) = compare_rows([1, 2, 3, 0], [0, 1, 2, 3])
    assert "label 2 of a coincides with label 1 of b" in warning


@pytest.mark.parametrize("liver_value", [SPLEEN, 77])
def test_organ_with_different_values_in_two_maps_is_rejected(abdomen, segmentation, liver_value):
    labels = abdomen.fixed.labels
    without_spleen = remove_label(labels, SPLEEN)
    numbering = OrganNumbering()
    numbering.add_labels("a", labels, segmentation)
    numbering.add_labels("without spleen", without_spleen, segmentation)
    with pytest.raises(InputError, match=f"b labels the liver as {liver_value}, but a labels the"):
        numbering.add_labels("b", renumber_liver(without_spleen, liver_value), segmentation)


def test_common_value_of_two_different_organs_is_rejected_unless_they_are_mirror_images(abdomen, segmentation):
    labels = abdomen.fixed.labels

    def check_liver_value(value):
        moving = ScanOrgans(renumber_liver(labels, value), segmentation)
        return list(check_common_values(ScanOrgans(labels, segmentation), moving, "the maps"))

    assert check_liver_value(77) == []
    assert "numbered differently, or one scan is mirrored" in check_liver_value(SPLEEN)[0]
    with pytest.raises(InputError, match="the left kidney in the fixed scan, but the liver in the moving scan"):
        check_liver_value(LEFT_KIDNEY)
