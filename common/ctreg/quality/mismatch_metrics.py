"""Four QA metrics of whether two registered scans show the same anatomy.

No single one distinguishes a poor CBCT from another patient's.
"""

from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.registration.block_matching import BoneBlocks
from ctreg.registration.pair import ImagePair, PyramidLevel
from ctreg.registration.stages.skeleton import MIN_MATCHED_BLOCK_COUNT
from ctreg.registration.texture import compute_texture_correlation

FINE_SPACING_MM = 2.0
MAX_SAMPLE_COUNT = 2**16
MIN_BONE_PARTIAL_VOLUME = 0.6


def _estimate_quantile(values: Tensor, probability: float) -> float:
    """Estimate a quantile of the one-dimensional `values` from at most `MAX_SAMPLE_COUNT` of them."""
    return float(values[:: len(values) // MAX_SAMPLE_COUNT + 1].quantile(probability))


def compute_log_volume_change(field: Field, level: PyramidLevel) -> Tensor:
    """Compute |log det J| of `field` on the grid of `level`, so that halving a volume counts like doubling it."""
    return field.resample_to(level.grid).compute_jacobian().data.clamp_(min=0.01).log_().abs_()


def compute_mismatch_metrics(
    pair: ImagePair, field: Field, level: PyramidLevel, tissue_mask: Tensor, uncertainty_mm: Volume | None
) -> dict[str, float]:
    """Compute the metrics of the mismatch score.

    Args:
        pair: the preprocessed scans.
        field: the registration's map from fixed to moving points.
        level: a level of `pair` over the scans' overlap.
        tissue_mask: the body inside the common FOV, as booleans on the level's grid.
        uncertainty_mm: the 95 % error bound in the fixed frame, if there is one.

    Returns:
        Those of these metrics that can be measured:
        `texture_correlation`, as in `compute_texture_correlation`;
        `best_radius_mm`, the 10th percentile of the uncertainty in tissue, since a correct registration is well
        constrained somewhere, however poor the scan;
        `bone_correlation`, the median over the bone blocks;
        `bone_strain`, the 95th percentile of `compute_log_volume_change` in bone.
    """
    fine_level = pair.create_level(level.grid, FINE_SPACING_MM)
    metrics = {"texture_correlation": compute_texture_correlation(fine_level, field)}
    if uncertainty_mm is not None and tissue_mask.any():
        uncertainty_on_level = uncertainty_mm.to(tissue_mask.device).resample_to(level.grid)
        metrics["best_radius_mm"] = _estimate_quantile(uncertainty_on_level.data[tissue_mask], 0.1)
    bone_mask = pair.context.bone_mask
    if bone_mask is None:
        return metrics
    blocks = BoneBlocks.from_level(fine_level, bone_mask)
    if blocks.block_count:
        correlation = blocks.compute_matches(field).correlation
        is_bone = tissue_mask & (bone_mask.resample_to(level.grid).data > MIN_BONE_PARTIAL_VOLUME)
        if correlation.isfinite().sum() >= MIN_MATCHED_BLOCK_COUNT and is_bone.any():
            metrics["bone_correlation"] = float(correlation.nanmedian())
            metrics["bone_strain"] = _estimate_quantile(compute_log_volume_change(field, level)[is_bone], 0.95)
    return metrics
