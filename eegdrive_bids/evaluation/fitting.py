"""Fit estimators and predict test windows. This is all that a worker runs."""

import copy
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.models.adapters import EstimatorAdapter
from eegdrive_bids.models.base import convert_model_errors, redact_paths
from eegdrive_bids.models.fingerprint import Dependencies, record_dependencies
from eegdrive_bids.preprocessing.normalization import Inputs, Normalizer

#: The largest change of a window's prediction with its batch that counts as rounding.
BATCH_TOLERANCE = 0.01
#: The class ratios at which a ``session`` run is also scored.
HIGH_FRACTIONS = (0.2, 0.5, 0.8)
_PROBE_WINDOW_COUNT = 3
_THREAD_LIMIT_LOCK = threading.Lock()


@dataclass(frozen=True)
class FitRequest:
    """One fit. Its indices are positions in `Inputs`.

    Attributes
    ----------
    y, groups
        The target in [0, 1] and the subject number of each of ``train_indices``.
    target_range
        The values of the target that ``y == 0`` and ``y == 1`` represent.
    task_type
        The name of the `TaskType`.
    """

    train_indices: np.ndarray
    y: np.ndarray
    groups: np.ndarray
    predict_indices: np.ndarray
    seed: int
    target_range: tuple[float, float] = (0, 1)
    task_type: str = "binary"


@dataclass(frozen=True)
class FitResult:
    """The output of one fit.

    Attributes
    ----------
    predictions
        The expected ``y`` of each of `FitRequest.predict_indices`.
    attention
        From a Transformer, the attention that each channel receives, shape (windows, channels).
    ratio_predictions
        Under ``session``, those at each of `HIGH_FRACTIONS`, shape (fractions, windows).
    hyperparameters
        The name and value, as text, of each that the fit chose, shape (parameters, 2).
    dependencies
        The files that the model read.
    """

    predictions: np.ndarray
    attention: np.ndarray | None = None
    ratio_predictions: np.ndarray | None = None
    hyperparameters: np.ndarray | None = None
    dependencies: Dependencies = field(default_factory=dict)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Make the imported libraries single-threaded, and restore their settings afterwards."""
    with _THREAD_LIMIT_LOCK, ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1))
        yield


def select_trainable_windows(request: FitRequest, inputs: Inputs) -> FitRequest:
    """Return ``request`` without the windows that `Inputs.get_trainable_mask` excludes."""
    mask = inputs.get_trainable_mask(request.train_indices)
    arrays = {name: getattr(request, name)[mask] for name in ("train_indices", "y", "groups")}
    return copy.replace(request, **arrays)


def shuffle_training_set(request: FitRequest) -> FitRequest:
    """Return ``request`` in random order, with anonymous ``groups`` and the estimator's seed."""
    # Each training set gets its own initialization, so a run's mean does not rest on one draw.
    entropy = request.seed, len(request.y), zlib.crc32(request.y.tobytes())
    generator = np.random.default_rng(entropy)
    order = generator.permutation(len(request.y))
    _, first, inverse = np.unique(request.groups[order], return_index=True, return_inverse=True)
    return copy.replace(
        request,
        train_indices=request.train_indices[order],
        y=request.y[order],
        groups=first.argsort().argsort()[inverse],  # Numbered by first appearance.
        seed=int(generator.integers(2**31)),
    )


def fit_estimators(
    estimator: Any, inputs: Inputs, requests: Sequence[FitRequest]
) -> list[tuple[Any, Normalizer]]:
    """Return a fitted copy of ``estimator`` and a fitted normalizer for each request."""
    normalizers = [inputs.fit_normalizer(request.train_indices) for request in requests]
    shuffled = [
        shuffle_training_set(select_trainable_windows(request, inputs)) for request in requests
    ]
    training_sets = [
        (inputs.transform_training(request.train_indices, normalizer), request.y, request.seed)
        for request, normalizer in zip(shuffled, normalizers, strict=True)
    ]
    if hasattr(estimator, "fit_many") and requests:
        return list(zip(estimator.fit_many(training_sets), normalizers, strict=True))
    fitted = []
    for request, (X, y, seed) in zip(shuffled, training_sets, strict=True):
        instance = copy.copy(estimator)
        instance.random_state = seed
        is_continuous = request.task_type == "continuous"
        if isinstance(instance, EstimatorAdapter):
            fitted.append(instance.fit(X, y, request.groups, request.target_range, is_continuous))
        else:
            fitted.append(instance.fit(X, y, request.groups, not is_continuous))
    return list(zip(fitted, normalizers, strict=True))


def run_fits(
    pickled_estimator: bytes,
    get_inputs: Callable[[], Inputs],
    requests: Sequence[FitRequest],
    *,
    limit_threads: bool,
    scopes: Collection[str] = (),
    packages: Collection[str] = (),
    epochs: int | None = None,
) -> list[FitResult]:
    """Fit and predict each request, on a worker.

    ``scopes`` and ``packages`` are the arguments of `record_dependencies`. ``epochs`` replaces
    those of a network.
    """
    inputs = get_inputs()
    with convert_model_errors():
        estimator = pickle.loads(pickled_estimator)  # A network imports torch before the limit.
    if epochs:
        estimator.epochs = epochs
    with (
        limit_to_one_thread() if limit_threads else nullcontext(),
        convert_model_errors(),
        record_dependencies(scopes, packages) as dependencies,
    ):
        is_trainable = [len(np.unique(select_trainable_windows(r, inputs).y)) > 1 for r in requests]
        fits = iter(fit_estimators(estimator, inputs, list(compress(requests, is_trainable))))
        results = [
            _predict_request(*next(fits), inputs, request)
            if is_fitted
            else FitResult(np.full(len(request.predict_indices), request.y.mean()))
            for request, is_fitted in zip(requests, is_trainable, strict=True)
        ]
    return [copy.replace(result, dependencies=dependencies) for result in results]


def predict_checked(estimator: Any, X: np.ndarray) -> np.ndarray:
    """Return the expected ``y``, and refuse a model whose output depends on a window's batch."""
    probe = predict_expected(estimator, X[:_PROBE_WINDOW_COUNT])
    predictions = predict_expected(estimator, X)
    if (difference := np.abs(probe - predictions[:_PROBE_WINDOW_COUNT]).max()) > BATCH_TOLERANCE:
        raise EegdriveError(
            f"A window's prediction changed by {difference:.2f} with the other windows in its "
            "batch, so the model adapts to the test subject or is random. Predict each window "
            "independently, and use --adapt for adaptation."
        )
    return predictions


def predict_expected(estimator: Any, X: np.ndarray) -> np.ndarray:
    """Return the expected ``y`` of each window, after checking that it is in [0, 1]."""
    predictions = np.asarray(estimator.predict_proba(X), float)[:, 1]
    if len(predictions) != len(X):
        raise EegdriveError(f"The model gave {len(predictions)} predictions for {len(X)} windows.")
    if (invalid := predictions[~(np.abs(predictions - 0.5) <= 0.5 + 1e-6)]).size:
        raise EegdriveError(f"The model gave {invalid[0]}, which is not a probability.")
    return predictions.clip(0, 1)


def _predict_request(
    estimator: Any, normalizer: Normalizer, inputs: Inputs, request: FitRequest
) -> FitResult:
    # Not the estimator's seed, with which it could restore the order of the windows.
    generator = np.random.default_rng([request.seed, len(request.train_indices)])
    order = generator.permutation(len(request.predict_indices))
    indices, inverse = request.predict_indices[order], order.argsort()
    X, attention, ratio_predictions = inputs.transform(indices, normalizer), None, None
    if inputs.class_references is not None and request.task_type == "binary":
        variants = (inputs.transform_at_ratio(indices, normalizer, f) for f in HIGH_FRACTIONS)
        ratio_predictions = np.stack([predict_expected(estimator, v)[inverse] for v in variants])
    if hasattr(estimator, "compute_attention"):
        attention = estimator.compute_attention(X)[inverse]
    chosen = getattr(estimator, "chosen_params_", {})
    texts = np.array([(name, redact_paths(str(value))) for name, value in chosen.items()], str)
    predictions = predict_checked(estimator, X)[inverse]
    return FitResult(predictions, attention, ratio_predictions, texts if chosen else None)
