"""Read and write the tables and figures that compare methods on the same cases."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from ctreg.errors import InputError, wrap_read_errors
from ctreg.evaluation import plots
from ctreg.evaluation.rows import CaseRow, LossCurves, migrate_version_1_row, replace_non_finite_scores
from ctreg.io.tables import write_json, write_table
from ctreg.metrics.statistics import Row, group_by_method, list_metric_names, summarize_methods
from ctreg.storage.output_directory import recover_directory

FORMAT_VERSION = 2
OUTPUT_NAMES = ("cases.csv", "cases.json", "summary.csv", "summary.json", "boxplots.png", "bars.png", "losses.png")
UNREGISTERED_TOLERANCES = {"dice": 0.02, "landmark_error_mm": 0.1}
"""Two evaluations of the same files and labels agree this closely before registration."""


def read_loss_curves(directory: Path) -> LossCurves:
    """Read the TensorBoard logs of the training run in `directory`. Return no curves if it has no logs."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not (directory / "logs").is_dir():
        return {}
    log = EventAccumulator(str(directory / "logs"), size_guidance={"scalars": 0}).Reload()
    curves = {}
    for tag in log.Tags()["scalars"]:
        values_by_epoch = {event.step: event.value for event in log.Scalars(tag)}  # A repeated epoch counts once.
        curves[tag] = list(values_by_epoch.values())
    return curves


def read_evaluation(directory: Path) -> tuple[list[CaseRow], dict[str, LossCurves]]:
    """Read the evaluation in `directory`, of any released format version.

    Returns:
        The rows in the current format, and the loss curves by method.
    """
    recover_directory(directory)
    path = directory / "cases.json"
    with wrap_read_errors(path):
        document = json.loads(path.read_bytes())
        if document["format_version"] == 1:
            return [migrate_version_1_row(row) for row in document["cases"]], document["losses"]
        if document["format_version"] != FORMAT_VERSION:
            raise InputError(f"has format version {document['format_version']}; upgrade ctreg to read it")
        return document["cases"], document["losses"]


def find_incomparable_cases(earlier_rows: Sequence[CaseRow], rows: Sequence[CaseRow], method: str) -> list[str]:
    """Return the cases whose scores before registration differ, which means that their files or labels differ.

    Args:
        earlier_rows: the rows of an earlier evaluation.
        rows: the rows of the current evaluation.
        method: the name of the method that does not register.
    """
    names = []
    for metric, tolerance in UNREGISTERED_TOLERANCES.items():
        earlier_scores = group_by_method(earlier_rows, metric).get(method, {})
        for name, score in group_by_method(rows, metric).get(method, {}).items():
            if name in earlier_scores and abs(score - earlier_scores[name]) > tolerance:
                names.append(name)
    return list(dict.fromkeys(names))


def write_comparison(
    directory: Path, rows: Sequence[CaseRow], losses: Mapping[str, LossCurves], reference: str
) -> list[Row]:
    """Write the files in `OUTPUT_NAMES`, except a figure that would be empty.

    Args:
        directory: an existing directory.
        rows: one row per case and method.
        losses: the training curves by method.
        reference: the method that every other method is tested against.

    Returns:
        The summary, with one row per metric and method.
    """
    rows = [replace_non_finite_scores(row) for row in rows]
    losses = {method: curves for method, curves in losses.items() if curves}
    summary = summarize_methods(rows, reference)
    columns = ["case", "method", "status", "structures", *list_metric_names(rows)]
    summary_columns = list(summary[0]) if summary else []
    write_table(directory / "cases.csv", columns, ([row.get(column) for column in columns] for row in rows))
    write_table(directory / "summary.csv", summary_columns, (list(row.values()) for row in summary))
    version = {"format_version": FORMAT_VERSION}
    write_json(directory / "cases.json", {**version, "cases": rows, "losses": losses})
    write_json(directory / "summary.json", {**version, "tested_against": reference, "summary": summary})
    if summary:
        plots.plot_boxes(directory / "boxplots.png", rows)
        plots.plot_case_bars(directory / "bars.png", rows)
    if losses:
        plots.plot_loss_curves(directory / "losses.png", losses)
    return summary
