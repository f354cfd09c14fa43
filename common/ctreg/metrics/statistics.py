"""Summary statistics of a table with one row for each case and method."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

Row = dict[str, Any]
OVERLAPS = ("dice", "dice_union", "dice_per_label", "iou", "sensitivity", "specificity")
DISTANCES = ("hausdorff_mm", "hd95_mm", "mean_distance_mm")
AUTOMATIC_MASKS_PREFIX = "own_masks_"
"""The prefix of an overlap or distance metric that is measured on the bundle's automatic masks."""

METRICS = (
    *OVERLAPS,
    "psnr_db",
    "ssim",
    "rmse_hu",
    *DISTANCES,
    "landmark_error_mm",
    "folded_voxels",
    "sd_log_jacobian",
    "learn2reg_sdlogj",
    "seconds",
    *(AUTOMATIC_MASKS_PREFIX + name for name in (*OVERLAPS, *DISTANCES)),
)
LABEL_DICE_PREFIX = "dice_label_"


def list_metric_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """List `METRICS`, followed by the per-label Dice columns that occur in `rows`."""
    labels = {name for row in rows for name in row if name.startswith(LABEL_DICE_PREFIX)}
    return [*METRICS, *sorted(labels, key=lambda name: int(name.removeprefix(LABEL_DICE_PREFIX)))]


def _is_higher_better(metric: str) -> bool:
    return metric.removeprefix(AUTOMATIC_MASKS_PREFIX) in (*OVERLAPS, "psnr_db", "ssim") or metric.startswith(
        LABEL_DICE_PREFIX
    )


def group_by_method(rows: Sequence[Mapping[str, Any]], metric: str) -> dict[str, dict[str, float]]:
    """Group the non-missing values of the column `metric` in `rows` by method and case."""
    values: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.get(metric) is not None:
            values.setdefault(row["method"], {})[row["case"]] = row[metric]
    return values


def _run_paired_tests(values: Mapping[str, float], reference: Mapping[str, float]) -> Row:
    """Compute two-sided p-values over the cases that both methods have; None where a test is undefined."""
    differences = np.array([values[case] - reference[case] for case in values if case in reference])
    is_testable = len(differences) > 1 and differences.any()
    return {
        "p_t_test": float(stats.ttest_1samp(differences, 0).pvalue)
        if is_testable and np.ptp(differences) > 1e-12
        else None,
        "p_wilcoxon": float(stats.wilcoxon(differences).pvalue) if is_testable else None,
    }


def summarize_methods(rows: Sequence[Mapping[str, Any]], reference: str) -> list[Row]:
    """Summarize `rows` in one row per metric and method, with paired tests against the method `reference`."""
    summary = []
    for metric in list_metric_names(rows):
        values_by_method = group_by_method(rows, metric)
        for method, values_by_case in values_by_method.items():
            values = list(values_by_case.values())
            worst_case = (min if _is_higher_better(metric) else max)(values_by_case, key=values_by_case.__getitem__)
            summary.append(
                {
                    "metric": metric,
                    "method": method,
                    "cases": len(values),
                    "mean": float(np.mean(values)),
                    "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
                    "worst": values_by_case[worst_case],
                    "worst_case": worst_case,
                    **_run_paired_tests(values_by_case, values_by_method.get(reference, {})),
                }
            )
    return summary
