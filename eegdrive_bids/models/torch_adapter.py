"""Adapt any ``torch.nn.Module`` to the estimator contract. Imported only for networks."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from sklearn.base import BaseEstimator

from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.models.adapters import (
    BraindecodeFactory,
    PluginFactory,
    is_module,
    seed_global_generators,
)
from eegdrive_bids.models.transformer.training import BATCH_SIZE, build_batch_schedule

#: The factor of the learning rate, as a function of the fraction of epochs that are finished.
_LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda fraction: 1.0,
    "cosine": lambda fraction: (1 + math.cos(math.pi * fraction)) / 2,
}


class ModuleAdapter(BaseEstimator):
    """Trains the module that ``factory`` builds, with AdamW and cross-entropy.

    Parameters
    ----------
    weight_decay
        AdamW's decoupled weight decay. With 0 the optimizer is Adam.
    lr_schedule
        ``constant``, or ``cosine`` to anneal ``lr`` to 0 over ``epochs``.
    early_stopping
        If positive, a fifth of the training subjects are held out. Training ends once their loss
        has not improved for this many epochs, and the best epoch's weights are restored.
    """

    def __init__(
        self,
        factory: PluginFactory,
        epochs: int = 30,
        lr: float = 1e-3,
        batch_size: int = BATCH_SIZE,
        weight_decay: float = 0.0,
        lr_schedule: str = "constant",
        early_stopping: int = 0,
        device: str = "cpu",
        random_state: int = 0,
    ) -> None:
        self.factory = factory
        self.epochs = epochs
        self.lr = lr
        self.batch_size = batch_size
        self.weight_decay = weight_decay
        self.lr_schedule = lr_schedule
        self.early_stopping = early_stopping
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        groups: np.ndarray | None = None,
        balance_classes: bool = True,
    ) -> Self:
        """Train a new module. ``X`` is indexed one batch at a time, so it may be lazy."""
        if self.lr_schedule not in _LR_SCHEDULES:
            raise build_name_error("lr_schedule", str(self.lr_schedule), _LR_SCHEDULES)
        train, validation = self._split_subjects(np.zeros(len(y)) if groups is None else groups)
        _, classes, counts = np.unique(y * balance_classes, return_inverse=True, return_counts=True)
        targets, weights = (
            torch.tensor(values, dtype=torch.float32, device=self.device)
            for values in (y, counts.mean() / counts[classes])
        )

        def compute_loss(logits: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
            return F.binary_cross_entropy_with_logits(logits, targets[indices], weights[indices])

        schedule = build_batch_schedule(len(train), self.epochs, self.random_state, self.batch_size)
        best_loss, best_epoch, best_state = np.inf, 0, None
        with self._initialize_module():
            optimizer = torch.optim.AdamW(
                self.module_.parameters(), self.lr, weight_decay=self.weight_decay, fused=True
            )
            for epoch, batches in enumerate(np.split(schedule, self.epochs), 1):
                factor = _LR_SCHEDULES[self.lr_schedule]((epoch - 1) / self.epochs)
                optimizer.param_groups[0]["lr"] = self.lr * factor
                self.module_.train()
                for batch in batches:
                    indices = train[batch[batch >= 0]]
                    optimizer.zero_grad()
                    compute_loss(self._compute_logits(X[indices]), indices).backward()
                    optimizer.step()
                if len(validation):
                    loss = compute_loss(self._predict_logits(X, validation), validation).item()
                    if loss < best_loss:
                        best_loss, best_epoch = loss, epoch
                        best_state = copy.deepcopy(self.module_.state_dict())
                    elif epoch - best_epoch >= self.early_stopping:
                        break
        if best_state is not None:
            self.module_.load_state_dict(best_state)
            self.chosen_params_ = {"epochs": best_epoch}
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return shape (windows, 2), with the probability of the high class in column 1."""
        probabilities = self._predict_logits(X, np.arange(len(X))).double().sigmoid().cpu().numpy()
        return np.column_stack([1 - probabilities, probabilities])

    def to_bytes(self) -> bytes:
        """Return the weights in the safetensors format."""
        weights = self.module_.state_dict()
        return save({name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()})

    def load_weights(self, data: bytes) -> Self:
        """Build the module with the weights that `to_bytes` returned."""
        with self._initialize_module():
            self.module_.load_state_dict(load(data))
        return self

    @contextmanager
    def _initialize_module(self) -> Iterator[None]:
        """Build ``module_``, and keep the global generators seeded during the block."""
        with seed_global_generators(self.random_state, self.device):
            if isinstance(self.factory.spec.estimator, BraindecodeFactory):
                warnings.simplefilter("ignore")
            module = self.factory()
            if not is_module(module):
                raise EegdriveError("The plug-in's function failed on its first call only.")
            if self.factory.spec.groups:
                raise EegdriveError("groups=True needs a scikit-learn estimator, not a module.")
            self.module_ = module.to(self.device).train()
            yield

    def _split_subjects(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training and the validation windows."""
        subjects, is_held_out = np.unique(groups), np.zeros(len(groups), bool)
        if self.early_stopping > 0:
            if len(subjects) < 2:
                raise EegdriveError("early_stopping needs at least 2 training subjects. Omit it.")
            generator = np.random.default_rng(self.random_state)
            is_held_out = np.isin(groups, generator.permutation(subjects)[::5])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    @torch.no_grad()
    def _predict_logits(self, X: np.ndarray, indices: np.ndarray) -> torch.Tensor:
        self.module_.eval()
        batches = np.split(indices, range(BATCH_SIZE, len(indices), BATCH_SIZE))
        return torch.cat([self._compute_logits(X[batch]) for batch in batches])

    def _compute_logits(self, batch: np.ndarray) -> torch.Tensor:
        """Return the log odds of the high class, from a module with one or two outputs."""
        outputs = self.module_(torch.tensor(batch, dtype=torch.float32, device=self.device))
        if outputs.numel() == len(batch):
            return outputs.reshape(-1)
        if outputs.shape != (len(batch), 2):
            raise EegdriveError(
                f"The module returned shape {tuple(outputs.shape)} for {len(batch)} windows. "
                "It must return logits of shape (windows, 2) or (windows, 1)."
            )
        return outputs[:, 1] - outputs[:, 0]
