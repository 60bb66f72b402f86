"""Masked-band pretraining of the encoder, and its checkpoints in the safetensors format."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike, write_atomically
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.parallel import track_progress
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.kernels import Weights
from eegdrive_bids.models.transformer.network import (
    DEFAULT_ARCHITECTURE,
    HEAD_WIDTH,
    Architecture,
    Network,
    compute_outputs,
    initialize_encoder,
    initialize_head,
)
from eegdrive_bids.models.transformer.training import (
    LEARNING_RATE,
    Trainer,
    TrainingConfig,
    build_band_mask,
    compute_reconstruction_loss,
)
from eegdrive_bids.preprocessing.settings import FeatureSettings

_METADATA_KEY = "eegdrive"
#: The settings in which a run may differ from its checkpoint, as it may in its sampling rate.
_FREE_SETTINGS = {"quality_checks", "causal"}


class PretrainingRecord(BaseModel):
    """The metadata of a checkpoint.

    Attributes
    ----------
    channels, features
        The token order: every band of ``features`` on the first channel, then on the next.
    people
        For each subject in the pretraining data, the digests of all their recordings.
    architecture, learning_rate
        Absent in format version 1, which always used the defaults.
    losses
        Mean absolute error in z-scores on held-out subjects: of the ``masked`` values, of ``all``
        values, and of predicting the ``mean`` for the masked values.
    """

    format_version: Literal[1, 2] = 2
    transform: Literal["z-score"] = "z-score"
    channels: tuple[str, ...]
    features: FeatureSettings
    datasets: list[str]
    people: list[list[str]]
    synthetic: bool
    architecture: Architecture = DEFAULT_ARCHITECTURE
    learning_rate: float = LEARNING_RATE
    epochs: int
    seed: int
    precision: str
    losses: dict[str, float] = {}


@dataclass(frozen=True)
class Checkpoint:
    """The weights of a pretrained encoder and its reconstruction head, with their metadata."""

    path: Path
    weights: Weights
    record: PretrainingRecord

    @property
    def architecture(self) -> dict[str, int]:
        """The encoder's ``layers``, ``width`` and ``heads``."""
        return dict(vars(self.record.architecture))

    def write(self) -> None:
        """Write the file atomically."""
        metadata = {_METADATA_KEY: self.record.model_dump_json()}
        with write_atomically(self.path) as temporary:
            temporary.write_bytes(save(self.weights, metadata))

    @classmethod
    def read(cls, path: PathLike) -> Checkpoint:
        """Read and validate a file that `pretrain` wrote."""
        path = Path(path).expanduser()
        hint = "Create one with `eegdrive pretrain DATASET --out FILE`."
        try:
            with safe_open(path, "pt") as file:
                record = PretrainingRecord.model_validate_json(file.metadata()[_METADATA_KEY])
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, KeyError, TypeError, ValidationError) as error:
            raise EegdriveError(
                f"{path} is missing, corrupt, or not a checkpoint of a supported version. {hint}"
            ) from error
        token_count = len(record.channels) * len(record.features.bands)
        template = initialize_encoder(token_count, torch.Generator(), record.architecture)
        for name, expected in template.weights.items():
            actual = weights.get(name)
            if actual is None or actual.shape != expected.shape or not actual.isfinite().all():
                raise EegdriveError(f"{path} is corrupt: {name} is missing or invalid. {hint}")
        return cls(path, weights, record)

    def get_encoder(self, channels: Sequence[str], settings: FeatureSettings) -> Network:
        """Return the encoder with the positions of these channels and bands, in their order."""
        record = self.record
        if missing := [name for name in channels if name not in record.channels]:
            raise EegdriveError(
                f"{self.path} has no channel {', '.join(missing)}. Pretrain on data with these "
                f"channels, or select its channels with --channel: {' '.join(record.channels)}."
            )
        pretrained = record.features.model_dump(mode="json")
        for name, value in settings.model_dump(mode="json", exclude=_FREE_SETTINGS).items():
            if value != pretrained[name]:
                raise EegdriveError(
                    f"{self.path} was pretrained with {name} = {pretrained[name]}, "
                    f"and this run has {value}. Use the same value in both."
                )
        tokens = [(channel, band) for channel in record.channels for band in record.features.bands]
        indices = [tokens.index((channel, band)) for channel in channels for band in settings.bands]
        weights = {name: w for name, w in self.weights.items() if not name.startswith("head.")}
        return Network(weights | {"positions": weights["positions"][indices]}, record.architecture)

    def check_no_subject_overlap(self, subject_digests: Mapping[str, frozenset[str]]) -> None:
        """Raise if any of these subjects has a recording in the pretraining data."""
        pretrained = {digest for digests in self.record.people for digest in digests}
        if overlap := [name for name, digests in subject_digests.items() if digests & pretrained]:
            raise EegdriveError(
                f"{self.path} was pretrained on the recordings of {', '.join(overlap)}, so it "
                "cannot be tested on them. Pretrain on other subjects."
            )


def pretrain_network(
    inputs: np.ndarray, config: TrainingConfig, seed: int, state_path: Path
) -> Network:
    """Train on z-scored band power (n, channels, bands), resuming from ``state_path``.

    That file is rewritten after every epoch. Its name must identify the data and the settings.
    """
    token_count, generator = inputs[0].size, torch.Generator().manual_seed(seed)
    weights = initialize_encoder(token_count, generator, config.architecture).weights
    weights |= initialize_head(config.architecture.width, token_count, generator)
    dataset, noise_width = (inputs, np.zeros(len(inputs)), seed), inputs.shape[2] + HEAD_WIDTH
    trainer = Trainer([weights], [dataset], compute_reconstruction_loss, config, noise_width)
    # Without a readable state file, training starts from the first epoch.
    with suppress(OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        trainer.load_state(torch.load(state_path, "cpu", weights_only=True))
    steps_per_epoch = trainer.step_counts[0] // config.epochs
    epochs = range(trainer.completed_steps // steps_per_epoch, config.epochs)
    if epochs.start:
        logger.info("Resuming after epoch %d of %d.", epochs.start, config.epochs)
    for epoch in track_progress(epochs, "Pretraining epochs", len(epochs)):
        trainer.train_until((epoch + 1) * steps_per_epoch)
        with write_atomically(state_path) as temporary, temporary.open("wb") as file:
            torch.save(trainer.get_state(), file)
    return Network(trainer.copy_weights(0), config.architecture)


def evaluate_reconstruction(
    network: Network, inputs: np.ndarray, backend: Backend
) -> dict[str, float]:
    """Return `PretrainingRecord.losses` for ``inputs`` (n, channels, bands), with fixed masks."""
    tokens = inputs.reshape(len(inputs), -1)
    noise = torch.rand(len(tokens), inputs.shape[2], generator=torch.Generator().manual_seed(0))
    mask = build_band_mask(noise, tokens.shape[1]).numpy()
    errors = np.abs(compute_outputs(network, np.where(mask, 0, tokens), backend).numpy() - tokens)
    return {
        "masked": float(errors[mask].mean()),
        "all": float(errors.mean()),
        "mean": float(np.abs(tokens[mask]).mean()),
    }
