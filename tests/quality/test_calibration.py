"""Calibration of the uncertainty model."""

import csv

import numpy as np
import pytest
import torch

from ctreg.errors import InputError
from ctreg.quality.uncertainty_fit import PairSamples, calibrate_error_model
from ctreg.workflows import calibration
from ctreg.workflows.calibration import MODEL_NAME, POINT_COUNT, TABLE_NAME, sample_pair
from ctreg_vxmpp.ground_truth import create_phantom_scan, simulate_random_fraction
from helpers import ABDOMEN, THORAX, build_bundle_component, build_registrar, run_job

NORMAL_VECTOR_LENGTH_P95 = 2.795


def test_calibration_recovers_a_known_error_distribution():
    torch.manual_seed(0)
    pairs = []
    for pair_index in range(4):
        local, context = 3 + torch.randn(2000, 2), 10 * torch.rand(2000, 2)
        errors_mm = torch.randn(2000, 3).norm(dim=1) * (local[:, 0] - 3 + 0.1 * context[:, 1]).exp()
        pairs.append(PairSamples(local, context, errors_mm, ["lung"] * 2000, pair_index % 2, has_all_stages=True))
    fitted = calibrate_error_model(pairs, step_count=300)
    is_covered = [
        pair.errors_mm.numpy() <= bounds_mm for pair, bounds_mm in zip(pairs, fitted.held_out_bounds_mm, strict=True)
    ]
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.015)
    bound_mm = fitted.model(torch.tensor([[3.0, 3]]), torch.tensor([[5.0, 5]]))[0, -1].exp()
    assert float(bound_mm) == pytest.approx(NORMAL_VECTOR_LENGTH_P95 * np.exp(0.5), rel=0.12)


@torch.no_grad()
@pytest.mark.slow
def test_calibration_samples_the_features_that_the_shipped_model_reads():
    pipeline = build_registrar(THORAX).pipeline
    simulated = simulate_random_fraction(create_phantom_scan(0), 0, POINT_COUNT)
    samples = sample_pair(pipeline, simulated, patient_index=0, has_all_stages=True)
    bounds_mm = pipeline.uncertainty.model(samples.local_features, samples.context_features)[:, -1].exp()
    assert (samples.errors_mm <= bounds_mm)[np.array(samples.tissues) != "air"].float().mean() > 0.85


@pytest.mark.slow
def test_calibration_run_writes_a_loadable_model_and_resumes_from_its_cache(tmp_path, monkeypatch):
    settings = {"output_dir": str(tmp_path), "pairs": 2, "steps": 20}
    run_job(ABDOMEN, "calibrate", **settings)
    with (tmp_path / TABLE_NAME).open(encoding="utf-8-sig") as table:
        assert {"organs", "soft", "bone"} <= {row["tissue"] for row in csv.DictReader(table)}
    shipped_model = build_registrar(ABDOMEN).pipeline.uncertainty.model
    fitted_weights = torch.load(tmp_path / MODEL_NAME, weights_only=True)
    assert {name: tensor.shape for name, tensor in fitted_weights.items()} == {
        name: tensor.shape for name, tensor in shipped_model.state_dict().items()
    }

    monkeypatch.setattr(calibration, "sample_pair", lambda *_: pytest.fail("a cached pair was registered again"))
    run_job(ABDOMEN, "calibrate", **settings)


def test_calibration_run_rejects_a_single_pair(tmp_path):
    with pytest.raises(InputError, match="--pairs must be at least 2"):
        build_bundle_component(ABDOMEN, "calibrate", "job", output_dir=str(tmp_path), pairs=1).run()
