"""Score any DVF of one case with the papers' metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctreg.data.case import Case
from ctreg.data.point_pairs import check_points_on_scans
from ctreg.errors import InputError
from ctreg.evaluation.rows import prefix_automatic_mask_metrics
from ctreg.geometry.field import Field
from ctreg.geometry.transform import FieldsOfView, create_full_fov
from ctreg.geometry.volume import Volume
from ctreg.metrics.label_comparison import MIN_SCORED_FOV_WEIGHT, LabelComparison
from ctreg.metrics.landmarks import compute_landmark_error
from ctreg.metrics.papers import SSIM_RADIUS_VOXELS, Scores, compute_image_scores, compute_overlap_scores
from ctreg.metrics.scores import compute_field_statistics, compute_learn2reg_sdlogj
from ctreg.metrics.statistics import LABEL_DICE_PREFIX
from ctreg.ops.slabs import compute_by_slabs
from ctreg.registration.pair import split_fov
from ctreg.registration.preprocessing.case import PreprocessedCase
from ctreg.transforms.intensity import apply_window, calibrate_hu
from ctreg.transforms.labels import get_label_values
from ctreg.transforms.masks import detect_fov
from ctreg.transforms.warping import warp_image


def _convert_masks_to_labels(masks: Volume, channels: list[int], scan: Volume) -> Volume:
    """Convert `channels` of partial-volume `masks` to the label values 1, 2, ... on the grid of `scan`."""
    selected_masks = masks.with_data(split_fov(masks.data)[0][:, channels])

    def compute_slab(rows: slice) -> Tensor:
        weight, index = selected_masks.resample_to(scan.grid.get_slab(rows), "zeros").data.max(1, keepdim=True)
        return index.add_(1).mul_(weight > 0.5).short()

    return scan.with_data(compute_by_slabs(compute_slab, scan.grid.shape, selected_masks.data))


def _compute_label_union(labels: Volume, values: Sequence[int]) -> Volume:
    return labels.with_data(torch.isin(labels.data, labels.data.new_tensor(values)))


def _normalize_image(image: Volume, window_hu: Sequence[float]) -> Volume:
    return image.with_data(apply_window(calibrate_hu(image.data, detect_fov(image)), *window_hu))


@dataclass(frozen=True)
class Scorer:
    """Scores DVFs of one case on the fixed scan's native grid.

    Attributes:
        case: the scans, with their landmarks.
        images: the (fixed, moving) images, calibrated and windowed to [0, 1].
        labels: the (fixed, moving) label maps.
        has_user_labels: whether `labels` are the user's rather than the bundle's automatic masks.
        label_values: the labels that are scored.
        label_fovs: where labels are scored: the scans' fields of view for the user's labels, else `image_fovs`.
        image_fovs: where images are scored: the part that the registration stages used.
        window_width_hu: the range in HU that [0, 1] represents.
    """

    case: Case
    images: tuple[Volume, Volume]
    labels: tuple[Volume, Volume]
    has_user_labels: bool
    label_values: list[int]
    label_fovs: FieldsOfView
    image_fovs: FieldsOfView
    window_width_hu: float

    @classmethod
    def from_case(
        cls,
        case: Case,
        preprocessed: PreprocessedCase,
        window_hu: Sequence[float],
        label_values: Sequence[int] | None,
        mask_names: Sequence[str] | None,
    ) -> Scorer:
        """Create a scorer of the user's labels or, unless both scans have labels, of the bundle's automatic masks.

        Args:
            case: the scans, on the device to compute on.
            preprocessed: the case as the pipeline preprocessed it.
            window_hu: the (low, high) window of the image metrics.
            label_values: the user's labels to score; None for all.
            mask_names: the automatic masks to score; None for all.

        Raises:
            InputError: if the landmarks are outside their scans, or the label maps have no selected label in common.
        """
        if case.fixed.points and case.moving.points:
            check_points_on_scans((case.fixed.points, case.moving.points), (case.fixed.grid, case.moving.grid))
        fixed, moving = (_normalize_image(scan.image, window_hu) for scan in (case.fixed, case.moving))
        has_user_labels = bool(case.fixed.labels and case.moving.labels)
        if case.fixed.labels and case.moving.labels:
            labels = case.fixed.labels, case.moving.labels
            fixed_values, moving_values = map(get_label_values, labels)
            label_values = sorted(fixed_values | moving_values) if label_values is None else label_values
            if not fixed_values & moving_values & set(label_values):
                raise InputError(f"{case.fixed.labels_name} and {case.moving.labels_name} share no label to score")
        else:
            channels = [
                channel
                for channel, name in enumerate(preprocessed.mask_names)
                if mask_names is None or name in mask_names
            ]
            labels = (
                _convert_masks_to_labels(preprocessed.masks.fixed, channels, fixed),
                _convert_masks_to_labels(preprocessed.masks.moving, channels, moving),
            )
            label_values = range(1, len(channels) + 1)
        pair = preprocessed.pair.unmasked or preprocessed.pair
        moving_fov = pair.moving.with_data(pair.moving.data[:, -1:]).resample_to(moving.grid, pair.padding)
        image_fovs = FieldsOfView(create_full_fov(fixed.grid), moving_fov)
        return cls(
            case=case,
            images=(fixed, moving),
            labels=labels,
            has_user_labels=has_user_labels,
            label_values=list(label_values),
            label_fovs=preprocessed.fields_of_view if has_user_labels else image_fovs,
            image_fovs=image_fovs,
            window_width_hu=window_hu[1] - window_hu[0],
        )

    @property
    def masks(self) -> tuple[Volume, Volume]:
        """The union of the scored labels in the fixed and in the moving scan."""
        fixed, moving = (_compute_label_union(labels, self.label_values) for labels in self.labels)
        return fixed, moving

    def _score_images(self, field: Field, common_fov: Tensor) -> Scores:
        """Compare the images within the bounding box of `common_fov`, plus the margin that SSIM reads."""
        grid = self.case.fixed.grid
        fov_mask = Volume(common_fov, grid)
        margin_mm = SSIM_RADIUS_VOXELS * grid.spacing_mm.max()
        box = grid.crop_to_points(fov_mask.compute_bounding_box().corners_lps, margin_mm)
        fixed, warped = self.images[0].crop(box), warp_image(field.resample_lazily(box), self.images[1])
        return compute_image_scores(fixed.data, warped.data, fov_mask.crop(box).data, self.window_width_hu)

    def _score_labels(self, field: Field, common_fov: Tensor) -> Scores:
        comparison = LabelComparison.from_labels(*self.labels, field, self.label_fovs, self.label_values)
        dice = comparison.dice
        fixed_mask = _compute_label_union(comparison.fixed, comparison.values)
        warped_mask = _compute_label_union(comparison.warped, comparison.values)
        scores: Scores = {"dice": dice.mean, "dice_union": dice.union, "dice_per_label": dice.mean}
        scores |= compute_overlap_scores(fixed_mask, warped_mask.data, common_fov)
        if not self.has_user_labels:
            return prefix_automatic_mask_metrics(scores)
        return scores | {LABEL_DICE_PREFIX + label: label_dice for label, label_dice in dice.per_label.items()}

    def score_field(self, fixed_to_moving: Field) -> Scores:
        """Return the metrics of `fixed_to_moving` by column. Image and label metrics need a common field of view."""
        fixed, moving = self.case.fixed, self.case.moving
        field = fixed_to_moving.to(fixed.image.data.device).resample_lazily(fixed.grid)
        statistics = compute_field_statistics(field)
        scores: Scores = {
            "folded_voxels": statistics.folded_voxels,
            "sd_log_jacobian": statistics.sd_log_jacobian,
            "learn2reg_sdlogj": compute_learn2reg_sdlogj(field, moving.grid, fixed.mask),
        }
        if fixed.points and moving.points:
            scores["landmark_error_mm"] = compute_landmark_error(fixed.points, moving.points, field).mean
        common_fov = self.image_fovs.compute_common_fov(field) > MIN_SCORED_FOV_WEIGHT
        if not common_fov.any():
            return scores
        scores |= self._score_images(field, common_fov)
        if self.has_user_labels:
            common_fov = self.label_fovs.compute_common_fov(field) > MIN_SCORED_FOV_WEIGHT
        return scores | self._score_labels(field, common_fov)
