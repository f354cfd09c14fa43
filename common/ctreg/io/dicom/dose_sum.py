"""Scale RT Doses to a number of fractions, and add the doses of individual beams."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ctreg.data.dose import Dose
from ctreg.data.series import Series
from ctreg.errors import InputError, wrap_read_errors
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose import read_dose
from ctreg.io.dicom.index import IndexEntry
from ctreg.io.limits import check_shape

SOP_REFERENCE_GROUP = 0x0008
"""The tag group of ReferencedSOPClassUID and ReferencedSOPInstanceUID. Beam references are in another group."""


def read_scaled_dose(
    entry: IndexEntry, stored_fraction_count: int | None, fraction_count: int, series: Series | None = None
) -> Dose:
    """Read a dose and scale it to `fraction_count` fractions.

    Args:
        entry: the RT Dose.
        stored_fraction_count: the number of fractions that the file covers; None for `fraction_count`. A dose whose
            summation type is that of a session always covers one.
        fraction_count: the number of fractions that the result covers.
        series: a series in whose frame of reference the dose must be.
    """
    dose = read_dose(entry.path, series)
    factor = fraction_count / (1 if dose.is_single_session else stored_fraction_count or fraction_count)
    volume = dose.volume.with_data(dose.volume.data * factor)
    return replace(
        dose,
        volume=volume,
        grid_scaling=dose.grid_scaling * factor,
        summation_type=dose.summation_type.removesuffix("_SESSION"),
    )


def read_total_dose(
    entries: Sequence[IndexEntry], stored_fraction_count: int | None, fraction_count: int, series: Series | None = None
) -> Dose:
    """Read the sum of doses, on the finest of their grids extended to contain all of them.

    Args:
        entries: a single RT Dose, or the RT Doses of the beams of one plan.
        stored_fraction_count: the number of fractions that each file covers, as in `read_scaled_dose`.
        fraction_count: the number of fractions that the result covers.
        series: a series in whose frame of reference the doses must be.

    Raises:
        InputError: if a dose cannot be read, the units differ, or the common grid exceeds the size limit.
    """
    doses = [read_scaled_dose(entry, stored_fraction_count, fraction_count, series) for entry in entries]
    if len(doses) == 1:
        return doses[0]
    first_path = entries[0].path
    if len({dose.units for dose in doses}) > 1:
        raise InputError(f"{first_path} and the other beam doses have different DoseUnits; export all in Gy")
    grids = [dose.volume.grid for dose in doses]
    finest_grid = min(grids, key=lambda grid: grid.spacing_mm.prod().round(6))
    common_grid = finest_grid.extend_to_points(np.concatenate([grid.corner_voxels_lps for grid in grids]))
    with wrap_read_errors(first_path, display_name=f"the sum of {first_path} and the other beam doses"):
        check_shape(common_grid.shape)
    total = torch.zeros(1, 1, *common_grid.shape)
    for dose in doses:
        total += dose.volume.resample_to(common_grid, "zeros", antialias=False).data
    return replace(
        doses[0],
        volume=Volume(total, common_grid),
        summation_type="PLAN",
        plan_references=[plan.group_dataset(SOP_REFERENCE_GROUP) for plan in doses[0].plan_references],
        source_references=[source for dose in doses for source in dose.source_references],
    )
