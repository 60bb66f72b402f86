import dataclasses
import logging

import numpy as np

from eegdrive_bids import benchmark
from eegdrive_bids.evaluation import executors, runner
from eegdrive_bids.models.device import select_backend
from eegdrive_bids.models.transformer import estimator

OPTIONS = {"targets": "valence", "channels": ["T7", "T8"], "epochs": 2, "jobs": 1}


def test_stacked_fits_equal_single_fits(study_bids, monkeypatch):
    single = benchmark(study_bids, "transformer", device="cpu", precision="float32", **OPTIONS)
    assert single.provenance.hardware["kernels"] == select_backend("cpu", "float32").kernels
    stack_sizes, fit_many = [], estimator.TransformerClassifier.fit_many

    def record_stack_size(self, datasets):
        stack_sizes.append(len(datasets))
        return fit_many(self, datasets)

    # Only the device "cpu" trains fits singly, so under another name a CPU is scheduled as a GPU.
    backend = dataclasses.replace(select_backend("cpu", "float32"), device="cpu:0")
    monkeypatch.setattr(executors, "describe_backend", lambda *_: vars(backend))
    monkeypatch.setattr(estimator, "select_backend", lambda *_: backend)
    monkeypatch.setattr(estimator.TransformerClassifier, "get_max_stack_size", lambda *_: 3)
    monkeypatch.setattr(estimator.TransformerClassifier, "fit_many", record_stack_size)
    stacked = benchmark(study_bids, "transformer", **OPTIONS)
    assert stack_sizes == [3, 3, 2]
    np.testing.assert_allclose(
        stacked.predictions["probability"], single.predictions["probability"], atol=1e-3
    )


def test_timing_probe_changes_no_prediction(study_bids, monkeypatch, caplog):
    model = "transformer(layers=1, width=16, epochs=3)"
    expected = benchmark(study_bids, model, device="cpu", **OPTIONS)
    assert expected.provenance.models[model]["epochs"] == 3
    probe_durations, estimate_seconds = [], runner._estimate_seconds

    def record_estimate(*arguments):
        probe_durations.append(estimate_seconds(*arguments))
        return 600

    monkeypatch.setattr(runner, "_MIN_PASSES_TO_ESTIMATE", 1)
    monkeypatch.setattr(runner, "_estimate_seconds", record_estimate)
    monkeypatch.setattr(runner.logger, "propagate", True)
    caplog.set_level(logging.INFO, "eegdrive_bids")
    actual = benchmark(study_bids, model, device="cpu", **OPTIONS)
    assert len(probe_durations) == 1
    assert "Training will take about 10 min" in caplog.text
    assert actual.predictions.equals(expected.predictions)
