"""The dose accumulator and its rule for gaps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ctreg.data.dose import Dose
from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import FieldsOfView, Transform, create_full_fov
from ctreg.geometry.volume import Volume
from ctreg.outputs.accumulation import describe_assumptions
from ctreg.radiotherapy.accumulation import DoseAccumulator, map_recalculated_dose, merge_dose_references
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import create_roi_mask
from dicom_files import (
    compute_beam_dose,
    create_dataset,
    create_slice_grid,
    create_sphere_contours,
    get_voxel_positions,
)

CENTER_LPS = (30, 0, 60)
CT_GRID = create_slice_grid(Grid.from_center((120, 120, 130), 1, CENTER_LPS))
DOSE_GRID = create_slice_grid(Grid.from_center((90, 80, 100), 1, CENTER_LPS), spacing_mm=(5, 4, 3))
LOWER_GRID = DOSE_GRID.get_subgrid((0, 0, 0), (12, *DOSE_GRID.shape[1:]))
PLAN = Volume(torch.from_numpy(compute_beam_dose(get_voxel_positions(DOSE_GRID))).float()[None, None], DOSE_GRID)
LOWER_PLAN = PLAN.crop(LOWER_GRID)
IDENTITY = Field.from_linear(np.eye(4), CT_GRID.to_canonical_isotropic(16), torch.empty(1))


def map_fraction(dose=PLAN, fov_grid=CT_GRID):
    """Map `dose` through the identity, from a CBCT whose field of view is `fov_grid`."""
    fields_of_view = FieldsOfView(create_full_fov(CT_GRID), Volume(torch.ones(1, 1, *fov_grid.shape), fov_grid))
    field = IDENTITY.resample_to(CT_GRID)
    return map_recalculated_dose(dose, Transform(field, field, IDENTITY, IDENTITY, fields_of_view))


def accumulate_fractions(*weighted_fractions, planned_dose=None):
    accumulator = DoseAccumulator(planned_dose)
    for weight, (dose, coverage) in weighted_fractions:
        accumulator.add_fraction(dose, weight, coverage)
    return accumulator.compute_sum()


def scale_dose(dose, factor):
    return dose.with_data(factor * dose.data)


def compute_max_error(accumulated, expected=PLAN):
    return float((accumulated.total.dose.resample_to(expected.grid, antialias=False).data - expected.data).abs().max())


def test_fractions_mapped_through_the_identity_sum_to_the_plan():
    accumulated = accumulate_fractions(*[(1 / 3, map_fraction())] * 3)
    assert compute_max_error(accumulated) < 2e-3
    assert not any(mask.any() for mask in vars(accumulated.assumptions).values())


@pytest.mark.parametrize("order", [1, -1], ids=["gap last", "gap first"])
@pytest.mark.parametrize(
    "partial_dose", [LOWER_PLAN, LOWER_PLAN.resample_to(DOSE_GRID, "zeros", antialias=False)], ids=["cropped", "zeros"]
)
def test_gap_without_a_plan_is_imputed_from_the_other_fractions(partial_dose, order):
    fractions = [(0.25, map_fraction()), (0.75, map_fraction(partial_dose, LOWER_GRID))]
    accumulated = accumulate_fractions(*fractions[::order])
    assert compute_max_error(accumulated) < 0.05
    assert accumulated.assumptions.imputed_from_fractions.any()
    assert not accumulated.assumptions.imputed_from_plan.any()


def test_gap_of_all_fractions_is_imputed_from_the_scaled_plan():
    accumulated = accumulate_fractions((0.5, map_fraction(LOWER_PLAN, LOWER_GRID)), planned_dose=PLAN)
    assert accumulated.assumptions.imputed_from_plan.any()
    assert compute_max_error(accumulated, scale_dose(PLAN, 0.5)) < 0.05


def test_plan_takes_priority_over_the_other_fractions():
    is_upper = torch.arange(DOSE_GRID.shape[0]).view(-1, 1, 1) >= LOWER_GRID.shape[0] + 2
    hot_dose = PLAN.with_data(PLAN.data * (1 + is_upper))
    accumulated = accumulate_fractions(
        (0.25, map_fraction(hot_dose)), (0.5, map_fraction(LOWER_PLAN, LOWER_GRID)), planned_dose=PLAN
    )
    assert compute_max_error(accumulated, PLAN.with_data(0.25 * hot_dose.data + 0.5 * PLAN.data)) < 0.05
    assert not accumulated.assumptions.imputed_from_fractions.any()


def test_gap_beyond_the_planned_dose_is_imputed_from_the_other_fractions():
    accumulated = accumulate_fractions(
        (0.25, map_fraction()), (0.75, map_fraction(LOWER_PLAN, LOWER_GRID)), planned_dose=LOWER_PLAN
    )
    upper_grid = DOSE_GRID.get_subgrid((LOWER_GRID.shape[0], 0, 0), DOSE_GRID.shape)
    assert accumulated.assumptions.imputed_from_fractions.any()
    assert compute_max_error(accumulated, PLAN.crop(upper_grid)) < 0.02 * float(PLAN.data.max())


def test_gap_that_nothing_fills_is_unknown_and_has_no_dose_statistic():
    truncated = LOWER_PLAN.resample_to(DOSE_GRID, "zeros", antialias=False)
    accumulated = accumulate_fractions((1, map_fraction(truncated, LOWER_GRID)))
    assert accumulated.assumptions.unknown.any()
    mask = create_roi_mask(create_sphere_contours(CT_GRID, np.add(CENTER_LPS, (0, 0, 30)), 10), CT_GRID)
    statistics = accumulated.total.sample_structure(mask).summarize(60)
    assert statistics.mean is statistics.d2 is None


def test_dose_outside_the_field_of_view_is_reported_as_not_imaged():
    accumulated = accumulate_fractions((0.25, map_fraction()), (0.75, map_fraction(fov_grid=LOWER_GRID)))
    outside_fov = accumulated.assumptions.outside_fov
    assert outside_fov.any()
    assert torch.allclose(accumulated.total.imaged.data[outside_fov], torch.tensor(0.25), atol=1e-3)


def test_zero_dose_adds_nothing():
    accumulated = accumulate_fractions((0.5, map_fraction(scale_dose(PLAN, 0))), (0.5, map_fraction()))
    assert compute_max_error(accumulated, scale_dose(PLAN, 0.5)) < 2e-3


def test_accumulator_size_is_independent_of_the_fraction_count():
    accumulator, (dose, coverage), voxel_counts = DoseAccumulator(PLAN), map_fraction(), []
    for _ in range(3):
        accumulator.add_fraction(dose, 0.1, coverage)
        state = vars(accumulator).values()
        assert all(isinstance(value, Volume | float | int | None) for value in state)
        voxel_counts.append(sum(value.data.numel() for value in state if isinstance(value, Volume)))
    assert len(set(voxel_counts)) == 1


def test_dose_bounds_add_linearly_unless_a_fraction_has_none():
    bounds = PLAN.with_data(torch.cat([-PLAN.data, 2 * PLAN.data], dim=1))
    accumulator = DoseAccumulator()
    for weight in (0.25, 0.5):
        accumulator.add_fraction(MappedDose(PLAN, bounds), weight)
    assert torch.allclose(accumulator.compute_sum().total.bounds.data, 0.75 * bounds.data)
    accumulator.add_fraction(MappedDose(PLAN), 0.25)
    assert accumulator.compute_sum().total.bounds is None


def test_eqd2_is_summed_fraction_by_fraction():
    accumulator = DoseAccumulator(planned_fraction_count=10)
    for dose_gy in (20, 60):
        accumulator.add_fraction(MappedDose(PLAN.with_data(torch.full_like(PLAN.data, dose_gy))), 5 / 10)
    mask = create_roi_mask(create_sphere_contours(CT_GRID, CENTER_LPS, 15), CT_GRID)
    physical = accumulator.compute_sum().total.sample_structure(mask)
    assert physical.dvh.mean == pytest.approx(40)
    assert replace(physical, alpha_beta=3).dvh.mean == pytest.approx(10 + 30 * (6 + 3) / 5)


def test_sum_of_several_plans_refers_to_each_once():
    doses = [
        Dose(PLAN, plan_references=[create_dataset(ReferencedSOPInstanceUID=uid)]) for uid in ("1.1", "1.2", "1.1")
    ]
    merged = merge_dose_references(doses, PLAN)
    assert (merged.summation_type, [plan.ReferencedSOPInstanceUID for plan in merged.plan_references]) == (
        "MULTI_PLAN",
        ["1.1", "1.2"],
    )


def test_volume_of_an_assumption_includes_the_patient_but_not_the_couch():
    x, y, _ = torch.from_numpy(get_voxel_positions(CT_GRID) - CENTER_LPS).unbind(-1)
    body, couch = torch.hypot(x, y + 12) < 26, (y > 29) & (y < 35)
    accumulated = accumulate_fractions((1, map_fraction(fov_grid=LOWER_GRID)), planned_dose=PLAN)

    def describe_with_tissue(mask):
        ct = Scan(Volume(torch.where(mask, 0.0, -1000)[None, None], CT_GRID), dose=Dose(PLAN))
        return list(describe_assumptions(accumulated.assumptions, accumulated.total.dose.grid, ct))

    messages = describe_with_tissue(body)
    assert messages == describe_with_tissue(body | couch)
    assert "ml of the patient" in messages[0]
    assert "--fixed_dose" not in " ".join(messages)
