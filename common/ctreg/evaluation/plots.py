"""Plot the papers' figures as PNG files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctreg.evaluation.rows import CaseRow, LossCurves
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.metrics.statistics import METRICS, group_by_method

BAR_METRICS = ("dice", "rmse_hu", "psnr_db", "mean_distance_mm", "landmark_error_mm", "own_masks_dice")
BOX_METRICS = [metric for metric in METRICS if not metric.endswith("dice_per_label")]
MAX_PLOTTED_CASES = 40
BOX_PLOT_COLUMNS = 4
LOSS_PLOT_COLUMNS = 3
SLICE_PIXELS = 256
PLANE_DIRECTIONS = {"axial": ((0, 1, 0), (1, 0, 0)), "coronal": ((0, 0, -1), (1, 0, 0))}
"""The LPS directions that point down and to the right on the page."""


@contextmanager
def _create_figure(
    target: Path | BinaryIO, row_count: int, column_count: int, panel_inches: tuple[float, float]
) -> Iterator[np.ndarray]:
    """Yield a 2D array of axes, and then save their figure to `target`."""
    with rc_context({"text.parse_math": False, "font.size": 9}):  # A name with two $ signs is not a formula.
        figure = Figure((column_count * panel_inches[0], row_count * panel_inches[1]), layout="constrained")
        yield figure.subplots(row_count, column_count, squeeze=False)
        figure.savefig(target, format="png", dpi=100)


def _group_scores(rows: Sequence[CaseRow], metrics: Sequence[str]) -> dict[str, dict[str, dict[str, float]]]:
    """Return the scores by metric, method and case, for those `metrics` that have any."""
    return {metric: scores for metric in metrics if (scores := group_by_method(rows, metric))}


def plot_boxes(path: Path, rows: Sequence[CaseRow]) -> None:
    """Plot each metric in `rows` with one box per method, to the file `path`."""
    scores = _group_scores(rows, BOX_METRICS)
    with _create_figure(path, math.ceil(len(scores) / BOX_PLOT_COLUMNS), BOX_PLOT_COLUMNS, (3.6, 3)) as panels:
        for panel, (metric, by_method) in zip(panels.flat, scores.items(), strict=False):
            panel.boxplot([list(by_case.values()) for by_case in by_method.values()])
            panel.set_xticks(range(1, len(by_method) + 1), list(by_method), rotation=30, ha="right")
            panel.set_title(metric)
        for panel in panels.flat[len(scores) :]:
            panel.set_axis_off()


def plot_case_bars(path: Path, rows: Sequence[CaseRow]) -> None:
    """Plot one bar per method for the first `MAX_PLOTTED_CASES` cases in `rows`, to the file `path`."""
    case_names = list(dict.fromkeys(row["case"] for row in rows))[:MAX_PLOTTED_CASES]
    scores = _group_scores(rows, BAR_METRICS)
    with _create_figure(path, max(len(scores), 1), 1, (6 + 0.3 * len(case_names), 2.4)) as panels:
        for panel, (metric, by_method) in zip(panels.flat, scores.items(), strict=False):
            bar_width = 0.8 / len(by_method)
            bars = []
            for index, by_case in enumerate(by_method.values()):
                positions = np.arange(len(case_names)) + (index + 0.5) * bar_width - 0.4
                bars.append(panel.bar(positions, [by_case.get(name, np.nan) for name in case_names], bar_width))
            panel.set_xticks(range(len(case_names)), case_names, rotation=30, ha="right")
            panel.set_ylabel(metric)
            panel.legend(bars, list(by_method), loc="center left", bbox_to_anchor=(1, 0.5))


def plot_loss_curves(path: Path, curves_by_run: Mapping[str, LossCurves]) -> None:
    """Plot each loss term against the epoch, with one line per run in `curves_by_run`, to the file `path`."""
    terms = list(dict.fromkeys(term for curves in curves_by_run.values() for term in curves))
    with _create_figure(path, math.ceil(len(terms) / LOSS_PLOT_COLUMNS), LOSS_PLOT_COLUMNS, (4.4, 3)) as panels:
        for panel, term in zip(panels.flat, terms, strict=False):
            for run_name, curves in curves_by_run.items():
                values = curves.get(term, [])
                panel.plot(range(1, len(values) + 1), values, marker=".", label=run_name)
            panel.set(title=term, xlabel="epoch")
        panels[0, 0].legend()
        for panel in panels.flat[len(terms) :]:
            panel.set_axis_off()


def _to_cpu_float(volume: Volume) -> Volume:
    return volume.with_data(volume.data.float()).to("cpu")


def _to_slice_array(volume: Volume) -> np.ndarray:
    return volume.data[0, 0, ..., 0].numpy()


def _draw_contour(panel: Axes, mask: np.ndarray, color: str) -> None:
    if mask.min() < 0.5 < mask.max():
        panel.contour(mask, [0.5], colors=color, linewidths=0.7)


def _draw_plane(
    panels: np.ndarray, plane: Grid, fixed: Sequence[Volume], moving: Sequence[Volume], steps: Mapping[str, Field]
) -> None:
    """Draw one slice into `panels` of shape (2, 1 + steps). `fixed` and `moving` are each (image, mask)."""
    fixed_image, fixed_mask = (_to_slice_array(volume.resample_to(plane, "zeros", antialias=False)) for volume in fixed)
    low, high = np.percentile(fixed_image, (0, 99.5))
    panels[0, 0].imshow(fixed_image, cmap="gray", vmin=low, vmax=high)
    panels[0, 0].set_title("fixed")
    _draw_contour(panels[0, 0], fixed_mask, "red")
    for (image_panel, difference_panel), (name, field) in zip(panels.T[1:], steps.items(), strict=True):
        plane_field = field.to("cpu").resample_to(plane)
        image, mask = (_to_slice_array(plane_field.warp_volume(volume, padding="zeros")) for volume in moving)
        image_panel.imshow(image, cmap="gray", vmin=low, vmax=high)
        image_panel.set_title(name)
        _draw_contour(image_panel, fixed_mask, "red")
        _draw_contour(image_panel, mask, "cyan")
        difference_panel.imshow(np.abs(image - fixed_image), cmap="turbo", vmin=0, vmax=max(high - low, 1e-6))


def plot_steps(
    target: Path | BinaryIO, images: tuple[Volume, Volume], masks: tuple[Volume, Volume], steps: Mapping[str, Field]
) -> None:
    """Plot the warped image with both contours, and its difference from the fixed image, after each step.

    Args:
        target: the PNG file or stream.
        images: the (fixed, moving) images, with values in [0, 1].
        masks: the (fixed, moving) masks to contour. The axial and the coronal slice are centered on the fixed mask.
        steps: the map from fixed to moving points after each step, by the step's name.
    """
    region = masks[0].compute_bounding_box() if masks[0].data.any() else masks[0].grid
    pixel_mm = 1.3 * region.extent_mm.max() / SLICE_PIXELS
    fixed = _to_cpu_float(images[0]), _to_cpu_float(masks[0])
    moving = _to_cpu_float(images[1]), _to_cpu_float(masks[1])
    with _create_figure(target, 2 * len(PLANE_DIRECTIONS), len(steps) + 1, (2.2, 2.2)) as panels:
        for index, (down, right) in enumerate(PLANE_DIRECTIONS.values()):
            directions = np.transpose([down, right, np.cross(down, right)])
            plane = Grid.from_center((SLICE_PIXELS, SLICE_PIXELS, 1), pixel_mm, region.center_lps, directions)
            _draw_plane(panels[2 * index : 2 * index + 2], plane, fixed, moving, steps)
        for panel in panels.flat:
            panel.set_axis_off()
