"""Test a model against the estimator contract, on a small amount of synthetic EEG."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mne
import numpy as np
import pandas as pd

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.evaluation.config import label_models
from eegdrive_bids.evaluation.executors import is_network
from eegdrive_bids.evaluation.fitting import (
    BATCH_TOLERANCE,
    FitRequest,
    fit_estimators,
    predict_checked,
    predict_expected,
)
from eegdrive_bids.evaluation.inputs import RECORDED_INPUT_TYPES, compute_baseline_input
from eegdrive_bids.models.base import ModelError, catch_model_errors
from eegdrive_bids.models.bundle import restore_estimator
from eegdrive_bids.models.fingerprint import ModelFingerprint
from eegdrive_bids.models.registry import Model, needs_checkpoint, resolve_model
from eegdrive_bids.preprocessing.inputs import compute_input
from eegdrive_bids.preprocessing.normalization import Inputs, prepare_inputs
from eegdrive_bids.preprocessing.pipeline import preprocess_raw
from eegdrive_bids.preprocessing.settings import FeatureSettings

_SETTINGS = FeatureSettings().with_default_window()
_SFREQ = 250.0
_SUBJECT_COUNT, _TRAIN_COUNT, _TEST_COUNT = 6, 36, 8


def check_model(model: object) -> list[str]:
    """Check that a model can be benchmarked, with 20 channels, 5 bands and 10 s windows at 250 Hz.

    Parameters
    ----------
    model
        One model, as for `benchmark`. A network trains for one epoch.

    Returns
    -------
    list of str
        A line per check. The last states whether `train` can save the model.

    Raises
    ------
    EegdriveError
        At the first check that fails.

    Examples
    --------
    >>> check_model("logistic")[-1]
    'ok: it can be saved as a bundle'
    """
    (label,) = label_models([model])
    resolved = resolve_model(label, model)
    train, test = np.split(np.arange(_TRAIN_COUNT + _TEST_COUNT), [_TRAIN_COUNT])
    labels = np.concatenate([train // _SUBJECT_COUNT % 2, test % 2])
    request = FitRequest(train, labels[train].astype(float), train % _SUBJECT_COUNT, test, seed=0)
    inputs = _simulate_inputs(resolved, labels)
    shape, lines = inputs.values.shape[1:], []

    @contextmanager
    def check_claim(claim: str) -> Iterator[None]:
        with catch_model_errors(f"{label} fails the check that {claim}.\n"):
            yield
        lines.append(f"ok: {claim}")

    with check_claim("it can be sent to a worker"):
        estimator = resolved.build_estimator(PAPER_CHANNELS, shape, _SFREQ, _SETTINGS)
        if is_network(estimator):
            estimator.epochs = 1
        if needs_checkpoint(model):
            estimator.encoder = _initialize_random_encoder(estimator)
        worker_estimator = pickle.loads(ModelFingerprint(estimator).pickle_with_source())
    with check_claim(f"it trains on {resolved.input} of shape {shape}"):
        ((fitted, normalizer),) = fit_estimators(worker_estimator, inputs, [request])
    X = inputs.transform(test, normalizer)[:]
    with check_claim("it gives each window a probability that does not depend on its batch"):
        expected = predict_checked(fitted, X)
        # The odd windows are all of one class, so that batch has other statistics.
        for batch in (slice(1, None, 2), slice(1), slice(None, None, -1)):
            _check_predictions(fitted, X[batch].copy(), expected[batch], BATCH_TOLERANCE / 10)
    with check_claim("the same seed gives the same predictions"):
        ((refitted, _),) = fit_estimators(estimator, inputs, [request])
        _check_predictions(refitted, X, expected)
    try:
        with catch_model_errors():
            _check_predictions(restore_estimator(estimator, refitted.to_bytes()), X, expected)
    except ModelError as error:
        return [*lines, f"note: it can be benchmarked, but not bundled ({error})"]
    return [*lines, "ok: it can be saved as a bundle"]


def _check_predictions(
    estimator: object, X: np.ndarray, expected: np.ndarray, tolerance: float = 1e-6
) -> None:
    if (difference := np.abs(predict_expected(estimator, X) - expected).max()) > tolerance:
        raise EegdriveError(f"Predictions for the same windows differ by up to {difference:.2g}.")


def _simulate_inputs(model: Model, labels: np.ndarray) -> Inputs:
    """Return noise whose amplitude is 15% larger in the high class on half of the channels."""
    if model.input in RECORDED_INPUT_TYPES:
        generator = np.random.default_rng(0)
        gains = np.exp(generator.normal(0, 0.2, (len(PAPER_CHANNELS), len(labels))))
        gains[::2] *= 1 + 0.15 * labels
        volts = 1e-5 * np.repeat(gains, round(10 * _SFREQ), 1)
        info = mne.create_info(list(PAPER_CHANNELS), _SFREQ, "eeg")
        raw = mne.io.RawArray(volts * generator.normal(size=volts.shape), info, verbose="error")
        windows = preprocess_raw(
            raw, channels=PAPER_CHANNELS, sfreq=_SFREQ, line_frequency=60, settings=_SETTINGS
        )
        values = compute_input(model.input, windows, _SETTINGS, _SFREQ, model.sfreq)
    else:
        metadata = pd.DataFrame({"session_time": np.arange(len(labels)), "complexity": labels})
        values = compute_baseline_input(model.input, metadata)
    return prepare_inputs(model.input, values, "none", np.zeros(len(labels)))


def _initialize_random_encoder(estimator: Any) -> Any:
    import torch

    from eegdrive_bids.models.transformer.network import Architecture, initialize_encoder

    architecture = Architecture(estimator.layers, estimator.width, estimator.heads)
    token_count = len(PAPER_CHANNELS) * len(_SETTINGS.bands)
    return initialize_encoder(token_count, torch.Generator(), architecture)
