"""Quantile regression of the registration error on the uncertainty features, cross-validated by patient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor, nn

from ctreg.quality.uncertainty import COVERAGE, QUANTILES, ErrorModel

TISSUE_WEIGHTS = {
    **{"organs": 1.5, "bone": 0.7, "near": 0.7, "edge": 0.6, "unseen": 0.4, "beyond": 0.3, "air": 0.1},
    **{"real lung": 4.0, "real tissue": 2.0, "landmarks": 20.0},
}
"""The loss weight of a class, if not 1: lower where fewer decisions depend on it, higher for the few real points."""
BATCH_SIZE = 1024
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.05
CONTEXT_NOISE = 0.15
"""Noise on the standardised context features. They barely vary within a pair, so the model could memorise pairs."""
FOLD_COUNT = 5
COVERED_PAIR_RATIO = 0.75
"""The error bounds are scaled until they reach `COVERAGE` in this ratio of the held-out pairs."""


@dataclass(frozen=True)
class PairSamples:
    """The N sample points of one registered pair.

    Attributes:
        local_features: shape (N, C).
        context_features: shape (N, D).
        errors_mm: the true registration error, shape (N,).
        tissues: each point's tissue class.
        patient_index: identifies the patient.
        has_all_stages: whether no stage of the pipeline was disabled.
    """

    local_features: Tensor
    context_features: Tensor
    errors_mm: Tensor
    tissues: list[str]
    patient_index: int
    has_all_stages: bool


@dataclass(frozen=True)
class Calibration:
    """A fitted error model.

    Attributes:
        model: the model of all pairs, with `scale` applied.
        held_out_bounds_mm: each pair's scaled error bounds, from a model that was fitted without its patient.
        scale: the factor by which all bounds were widened.
    """

    model: ErrorModel
    held_out_bounds_mm: list[np.ndarray]
    scale: float


@dataclass(frozen=True)
class CoverageStatistics:
    """How the held-out error bounds perform in one tissue class, over the pairs that ran all stages.

    Attributes:
        tissue: the tissue class.
        coverage: the mean ratio of a pair's points that lie within their bound.
        worst_decile_coverage: the 10th percentile of that ratio.
        median_error_mm: the median of the pairs' median errors.
        median_bound_mm: the median of the pairs' median bounds.
        ranking_auc: the median AUC with which the bound detects a pair's largest tenth of errors.
    """

    tissue: str
    coverage: float
    worst_decile_coverage: float
    median_error_mm: float
    median_bound_mm: float
    ranking_auc: float


def _fold_standardization(layer: nn.Module, features: Tensor) -> None:
    """Convert `layer`, whose first inputs were the standardised `features`, to take the raw ones."""
    weight, bias = (parameter.data for parameter in layer.parameters())
    weight[:, : features.shape[1]] /= features.std(0) + 1e-3
    bias -= weight[:, : features.shape[1]] @ features.mean(0)


def fit_error_model(pairs: Sequence[PairSamples], step_count: int) -> ErrorModel:
    """Fit a model to all `pairs` by `step_count` steps on the pinball loss of the log error."""
    local = torch.cat([pair.local_features for pair in pairs])
    context = torch.cat([pair.context_features for pair in pairs])
    local_inputs, context_inputs = ((values - values.mean(0)) / (values.std(0) + 1e-3) for values in (local, context))
    log_errors = torch.cat([pair.errors_mm for pair in pairs]).clamp(min=0.05).log()
    weights = torch.tensor([TISSUE_WEIGHTS.get(tissue, 1.0) for pair in pairs for tissue in pair.tissues])
    quantiles = torch.tensor(QUANTILES)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = ErrorModel(local.shape[1], context.shape[1])
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count)
        for _ in range(step_count):
            rows = torch.randint(len(log_errors), (BATCH_SIZE,))
            noisy_context = context_inputs[rows] + CONTEXT_NOISE * torch.randn(BATCH_SIZE, context.shape[1])
            residuals = log_errors[rows, None] - model(local_inputs[rows], noisy_context)
            pinball = torch.maximum(quantiles * residuals, (quantiles - 1) * residuals)
            optimizer.zero_grad()
            (pinball / (quantiles * (1 - quantiles)).sqrt() * weights[rows, None]).mean().backward()
            optimizer.step()
            schedule.step()
    _fold_standardization(model.head[0], local)
    _fold_standardization(model.context[0], context)
    return model.requires_grad_(False)


def calibrate_error_model(pairs: Sequence[PairSamples], step_count: int) -> Calibration:
    """Fit a model to `pairs` of at least two patients, in `step_count` steps, and scale it by cross-validation."""
    folds = [pair.patient_index % FOLD_COUNT for pair in pairs]
    fold_models = {
        held_out: fit_error_model(
            [pair for pair, fold in zip(pairs, folds, strict=True) if fold != held_out], step_count
        )
        for held_out in set(folds)
    }
    bounds_mm = [
        fold_models[fold](pair.local_features, pair.context_features)[:, -1].exp().numpy()
        for pair, fold in zip(pairs, folds, strict=True)
    ]
    required_scales = [
        np.quantile((pair.errors_mm.numpy() / bounds)[np.array(pair.tissues) != "air"], COVERAGE)
        for pair, bounds in zip(pairs, bounds_mm, strict=True)
    ]
    scale = float(np.quantile(required_scales, COVERED_PAIR_RATIO))
    model = fit_error_model(pairs, step_count)
    *_, output_bias = model.parameters()
    output_bias.add_(np.log(scale))
    return Calibration(model, [bounds * scale for bounds in bounds_mm], scale)


def _score_bounds(errors_mm: np.ndarray, bounds_mm: np.ndarray) -> list[float]:
    """Return the coverage, the median error, the median bound and the ranking AUC."""
    is_large = errors_mm > np.percentile(errors_mm, 90)
    auc = mannwhitneyu(bounds_mm[is_large], bounds_mm[~is_large]).statistic / is_large.sum() / (~is_large).sum()
    return [float(np.mean(errors_mm <= bounds_mm)), float(np.median(errors_mm)), float(np.median(bounds_mm)), auc]


def compute_coverage(pairs: Sequence[PairSamples], calibration: Calibration) -> list[CoverageStatistics]:
    """Score the held-out bounds of `calibration` in each tissue class of its `pairs`, except air."""
    scores_by_tissue: dict[str, list[list[float]]] = {}
    for pair, bounds_mm in zip(pairs, calibration.held_out_bounds_mm, strict=True):
        for tissue in dict.fromkeys(pair.tissues):
            if pair.has_all_stages and tissue != "air":
                selected = np.array(pair.tissues) == tissue
                scores = _score_bounds(pair.errors_mm.numpy()[selected], bounds_mm[selected])
                scores_by_tissue.setdefault(tissue, []).append(scores)
    statistics = []
    for tissue, rows in scores_by_tissue.items():
        coverages = [row[0] for row in rows]
        medians = np.nanmedian(rows, axis=0)[1:].tolist()
        statistics.append(
            CoverageStatistics(tissue, float(np.mean(coverages)), float(np.quantile(coverages, 0.1)), *medians)
        )
    return statistics
