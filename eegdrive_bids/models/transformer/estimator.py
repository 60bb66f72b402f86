"""The paper's Transformer as a scikit-learn estimator."""

import gc
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load, save
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_array, check_is_fitted

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.models.device import select_backend
from eegdrive_bids.models.transformer.network import (
    Architecture,
    Network,
    check_integers,
    compute_outputs,
    compute_token_attention,
)
from eegdrive_bids.models.transformer.training import (
    EPOCHS,
    LEARNING_RATE,
    Dataset,
    TrainingConfig,
    get_max_stack_size,
    train_classifiers,
)

_ARCHITECTURE_KEY = "architecture"


class TransformerClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier of z-scored band power, shape (n, channels, bands).

    Parameters
    ----------
    layers, width, heads : int
        The number of encoder layers, the embedding size and the number of attention heads. With
        an ``encoder``, they must equal its values: pass ``**checkpoint.architecture``.
    learning_rate : float
        Adam's learning rate.
    epochs : int
        The number of passes over the training set.
    encoder : Network, optional
        A pretrained encoder, from `Checkpoint.get_encoder`.
    frozen : bool
        Whether to train only the head, on a fixed ``encoder``.
    device, precision : str
        As in `benchmark`.
    random_state : int
        The seed of the initial weights, the batches and dropout.

    Attributes
    ----------
    network_ : Network
        The trained weights, on the CPU, and their architecture.
    """

    def __init__(
        self,
        layers: int = 3,
        width: int = 64,
        heads: int = 4,
        learning_rate: float = LEARNING_RATE,
        epochs: int = EPOCHS,
        encoder: Network | None = None,
        frozen: bool = False,
        device: str = "cpu",
        precision: str = "float32",
        random_state: int = 0,
    ) -> None:
        self.layers, self.width, self.heads = layers, width, heads
        self.learning_rate, self.epochs = learning_rate, epochs
        self.encoder, self.frozen = encoder, frozen
        self.device, self.precision, self.random_state = device, precision, random_state

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, 0 and 1."""
        return np.arange(2)

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Train on ``X`` (n, channels, bands) and targets ``y`` (n,) in [0, 1], hard or soft."""
        self.network_: Network = self.fit_many([(X, y, self.random_state)])[0].network_
        return self

    def fit_many(self, datasets: Sequence[Dataset]) -> list[Self]:
        """Return a fitted clone for each ``(X, y, seed)``, all trained as one stack.

        A stack that runs out of GPU memory is split in half, and each half is trained again.
        """
        config = self.build_config()
        datasets = [self._validate_dataset(*dataset) for dataset in datasets]
        networks = self._train_stack(datasets, config)
        estimators = []
        for network, (_, _, seed) in zip(networks, datasets, strict=True):
            if not all(weight.isfinite().all() for weight in network.weights.values()):
                raise EegdriveError(
                    f"Training diverged. Reduce learning_rate={self.learning_rate}."
                )
            estimators.append(clone(self).set_params(random_state=seed))
            estimators[-1].network_ = network
        return estimators

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the probabilities of the classes 0 and 1, shape (n, 2)."""
        check_is_fitted(self)
        backend = select_backend(self.device, self.precision)
        logits = compute_outputs(self.network_, _validate_inputs(X, self.network_), backend)
        probabilities = logits[:, 0].double().sigmoid().numpy()
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the more probable class of each window, shape (n,)."""
        return self.predict_proba(X).argmax(1)

    def compute_attention(self, X: np.ndarray) -> np.ndarray:
        """Return the fraction of attention that each channel receives, shape (n, channels)."""
        check_is_fitted(self)
        X, backend = _validate_inputs(X, self.network_), select_backend(self.device, self.precision)
        return compute_token_attention(self.network_, X, backend).reshape(X.shape).sum(2)

    def get_max_stack_size(self, window_count: int, token_count: int) -> int:
        """Return how many datasets of this size to pass to `fit_many` on this device."""
        return get_max_stack_size(window_count, token_count, self.build_config())

    def to_bytes(self) -> bytes:
        """Serialize the trained weights and their architecture as safetensors."""
        check_is_fitted(self)
        architecture = torch.tensor(astuple(self.network_.architecture))
        return save(self.network_.weights | {_ARCHITECTURE_KEY: architecture})

    @classmethod
    def from_bytes(cls, data: bytes, **params: Any) -> Self:
        """Deserialize the result of `to_bytes`. The stored architecture overrides ``params``."""
        weights = load(data)
        # Version 0.1.0 stored no architecture, and had only the default one.
        architecture = Architecture(*weights.pop(_ARCHITECTURE_KEY, torch.empty(0)).tolist())
        estimator = cls(**params | vars(architecture))
        estimator.network_ = Network(weights, architecture)
        return estimator

    def build_config(self) -> TrainingConfig:
        """Validate the parameters, and resolve the architecture and the backend."""
        if self.encoder is None and self.frozen:
            raise EegdriveError("frozen=True requires a pretrained encoder.")
        for name, expected in vars(self.encoder.architecture).items() if self.encoder else ():
            if getattr(self, name) != expected:
                raise EegdriveError(
                    f"{name}={getattr(self, name)!r} contradicts the pretrained encoder. "
                    f"Use its {name}={expected}, or pretrain with the other value."
                )
        architecture = Architecture(self.layers, self.width, self.heads)
        backend = select_backend(self.device, self.precision)
        return TrainingConfig(self.epochs, backend, architecture, self.learning_rate)

    def _train_stack(self, datasets: Sequence[Dataset], config: TrainingConfig) -> list[Network]:
        try:
            return train_classifiers(datasets, config, self.encoder, self.frozen)
        except torch.OutOfMemoryError as error:
            if len(datasets) == 1:
                raise EegdriveError(
                    f"A single fit exceeds the free memory of {config.backend.device}. "
                    "Free memory on it, reduce width or layers, or use the device 'cpu'."
                ) from error
        # Retry outside the except block, whose traceback references the failed stack's tensors.
        logger.warning("Out of memory with a stack of %d fits; halving it.", len(datasets))
        gc.collect()
        middle = len(datasets) // 2
        halves = datasets[:middle], datasets[middle:]
        return [network for half in halves for network in self._train_stack(half, config)]

    def _validate_dataset(self, X: np.ndarray, y: np.ndarray, seed: int) -> Dataset:
        check_integers(minimum=0, random_state=seed)
        X, y = _validate_inputs(X, self.encoder), np.asarray(y, np.float32)
        if len(X) < 2 or y.shape != (len(X),) or not ((y >= 0) & (y <= 1)).all():
            raise EegdriveError(
                "Training needs at least 2 windows, each with one target in [0, 1], but X has "
                f"shape {X.shape}, and y has shape {y.shape} and values {np.unique(y)}."
            )
        return X, y, int(seed)


def _validate_inputs(X: np.ndarray, network: Network | None) -> np.ndarray:
    X = check_array(X, dtype=np.float32, allow_nd=True, input_name="X")
    if network and X[0].size != (token_count := len(network.weights["positions"])):
        raise EegdriveError(
            f"X has shape {X.shape}, but the network expects channels * bands = {token_count}."
        )
    return X
