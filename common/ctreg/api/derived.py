"""Results that are derived from others without their scans: compositions, and inverses of loaded results."""

from collections.abc import Sequence

import numpy as np
import torch

from ctreg.analysis.measurement import measure_transform
from ctreg.errors import InputError
from ctreg.geometry.fold_correction import MINIMAL_FOLD_CORRECTION
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import UNCERTAINTY_SPACING_MM, FieldsOfView, Transform
from ctreg.geometry.volume import Volume
from ctreg.quality.verdict import select_worst_status
from ctreg.results.migrations import read_registration_record
from ctreg.results.record import JsonObject
from ctreg.results.registration import RegistrationRecord


def _has_same_extent(first: Grid, second: Grid) -> bool:
    """Return whether two grids cover the same box to within a voxel, whatever the order and sign of their axes."""
    corner_distances_mm = np.linalg.norm(first.corners_lps[:, None] - second.corners_lps, axis=2).min(1)
    return bool(corner_distances_mm.max() <= np.linalg.norm(np.maximum(first.spacing_mm.max(), second.spacing_mm)))


def _intersect_fovs(transform: Transform, intermediate_fov: Volume) -> Volume:
    """Return the common field of view of `transform`, restricted to `intermediate_fov` on its moving scan."""
    fixed_fov = transform.fields_of_view.fixed
    field = transform.coarse_forward.resample_to(fixed_fov.grid)
    weights = torch.minimum(
        transform.fields_of_view.compute_common_fov(field),
        FieldsOfView(fixed_fov, intermediate_fov).compute_common_fov(field),
    )
    return Volume(weights, fixed_fov.grid)


def _combine_uncertainties(first: Transform, first_mm: Volume, second_mm: Volume) -> Volume:
    """Add two error bounds in quadrature on the fixed scan of `first`, since the registrations are independent."""
    first_mm = first_mm.resample_to(first_mm.grid.to_canonical_isotropic(UNCERTAINTY_SPACING_MM))
    second_mm = first.coarse_forward.to("cpu").resample_to(first_mm.grid).warp_volume(second_mm)
    return first_mm.with_data(first_mm.data.hypot(second_mm.data))


def compose_transforms(first: Transform, second: Transform) -> tuple[Transform, list[str], list[str]]:
    """Compose `first` with `second`, whose fixed scan is the moving scan of `first`, and correct any folds.

    Returns:
        The composed transform, and the warnings and the failures of the fold correction.

    Raises:
        InputError: if the grids of the intermediate scan differ.
    """
    if not _has_same_extent(first.inverse.grid, second.forward.grid):
        raise InputError(
            "these results do not compose: the moving scan of the first must be the fixed scan of the second. "
            "Exchange them, or take the inverse() of one"
        )
    second_forward = second.coarse_forward.to(first.forward.device)
    first_inverse = first.coarse_inverse.to(second.inverse.device)
    forward = MINIMAL_FOLD_CORRECTION(first.forward.compose(second_forward), first.forward.grid)
    inverse = MINIMAL_FOLD_CORRECTION(second.inverse.compose(first_inverse), second.inverse.grid)
    fields_of_view = FieldsOfView(
        _intersect_fovs(first, second.fields_of_view.fixed),
        _intersect_fovs(second.swap_sides(), first.fields_of_view.moving),
    )
    transform = Transform(
        forward.output_field,
        inverse.output_field,
        first.coarse_forward.compose(second_forward),
        second.coarse_inverse.compose(first_inverse),
        fields_of_view,
    )
    if first.uncertainty_mm and second.uncertainty_mm:
        uncertainty_mm = _combine_uncertainties(first, first.uncertainty_mm[0], second.uncertainty_mm[0])
        transform = transform.with_uncertainty(uncertainty_mm)
    forward_warnings, forward_failures = forward.describe_problems("composed field")
    inverse_warnings, inverse_failures = inverse.describe_problems("composed inverse field")
    return transform, forward_warnings + inverse_warnings, forward_failures + inverse_failures


def create_derived_record(
    transform: Transform,
    operation: str,
    source_metrics: Sequence[JsonObject],
    warnings: Sequence[str] = (),
    failures: Sequence[str] = (),
) -> RegistrationRecord:
    """Create the record of a derived result. Its verdict is the worst of its sources' and of the derivation.

    Args:
        transform: the derived transform.
        operation: `inverse` or `composition`, for the note.
        source_metrics: the metrics.json of each source, which the record keeps unchanged.
        warnings: those of the derivation itself.
        failures: those of the derivation itself.
    """
    sources = [read_registration_record(metrics) for metrics in source_metrics]
    derivation_status = "fail" if failures else "warn" if warnings else "pass"
    verdict = select_worst_status([derivation_status, *(source.verdict for source in sources)])
    reasons = [reason for source in sources if source.verdict == verdict for reason in source.verdict_reasons]
    return RegistrationRecord(
        **measure_transform(transform).get_fields(),
        verdict=verdict,
        verdict_reasons=list(dict.fromkeys([*failures, *warnings, *reasons])),
        notes=[f"The quality check did not run on this {operation}: it has the verdict of its sources."],
        derived_from=list(source_metrics),
    )
