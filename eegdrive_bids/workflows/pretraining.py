"""Pretrain the Transformer's encoder on one or more datasets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike, hash_arrays, hash_json
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_dataset
from eegdrive_bids.evaluation.store import hash_package_source
from eegdrive_bids.load.dataset import WindowedDataset, open_windowed_dataset
from eegdrive_bids.models.device import select_backend
from eegdrive_bids.models.transformer.checkpoint import (
    Checkpoint,
    PretrainingRecord,
    evaluate_reconstruction,
    pretrain_network,
)
from eegdrive_bids.models.transformer.network import Architecture, check_integers
from eegdrive_bids.models.transformer.training import (
    LEARNING_RATE,
    MASKED_BAND_COUNT,
    TrainingConfig,
)
from eegdrive_bids.preprocessing.normalization import ZScoreNormalizer
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.workflows.datasets import resolve_dataset

_VALIDATION_FRACTION = 0.1


def pretrain(
    datasets: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    epochs: int = 200,
    seed: int = 0,
    layers: int = 3,
    width: int = 64,
    heads: int = 4,
    learning_rate: float = LEARNING_RATE,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    jobs: int | None = None,
) -> PretrainingRecord:
    """Train an encoder to reconstruct masked bands, and write it as a safetensors checkpoint.

    A tenth of each dataset's subjects is held out to measure the loss. After an interruption, the
    same call resumes from the last completed epoch.

    Parameters
    ----------
    datasets : path-like or sequence of path-like
        BIDS directories, catalog names or URLs. They need no labels.
    out : path-like
        The checkpoint file to write.
    epochs : int
        The number of passes over the training windows.
    seed : int
        The seed of the initial weights, the batches, the masks and dropout.
    layers : int
        The number of encoder layers.
    width : int
        The embedding size, a multiple of ``heads``.
    heads : int
        The number of attention heads.
    learning_rate : float
        Adam's learning rate.
    channels : sequence of str, optional
        By default, the paper's 20 if every dataset has them, or else all common channels.
    settings : FeatureSettings, optional
        The filter, the window length and the bands.
    device : str
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    precision : str
        Of the encoder's arithmetic: ``auto``, ``float32`` or ``bf16``.
    overwrite : bool
        Replace ``out`` even if it was modified, or written by another command or for other data.
    jobs : int, optional
        The number of workers that extract features. By default, one per core.

    Returns
    -------
    PretrainingRecord
        The checkpoint's metadata. Its ``losses`` are the held-out mean absolute errors, in
        z-scores, of the ``masked`` values, of ``all`` values, and of predicting the ``mean``.

    Examples
    --------
    >>> record = pretrain("eegmat", "encoder.safetensors", epochs=40, layers=2)
    >>> sorted(record.losses)
    ['all', 'masked', 'mean']
    """
    if not datasets:
        raise EegdriveError("datasets is empty. Pretraining needs at least one dataset.")
    check_integers(minimum=0, seed=seed)
    backend, out = select_backend(device, precision), Path(out).expanduser()
    config = TrainingConfig(epochs, backend, Architecture(layers, width, heads), learning_rate)
    guard = OutputGuard.for_file(out, "pretrain", overwrite=overwrite)
    roots = dict.fromkeys(resolve_dataset(name, jobs=jobs).resolve() for name in as_list(datasets))
    guard.check_source(set().union(*map(fingerprint_dataset, roots)))
    studies = [
        open_windowed_dataset(
            root, require_targets=False, channels=channels, settings=settings, jobs=jobs
        )
        for root in roots
    ]
    _check_feature_settings(studies)
    channels = _find_common_channels(studies) if channels is None else studies[0].channels
    splits = [_split_band_power(study, channels) for study in studies]
    training, validation = map(np.concatenate, zip(*splits, strict=True))
    logger.info("Pretraining on %d windows of %d channels.", len(training), len(channels))

    key = hash_json([hash_arrays(training), seed, repr(config), hash_package_source()])
    state_path = out.with_name(f"{out.name}.{key[:12]}.partial")
    network = pretrain_network(training, config, seed, state_path)
    losses = evaluate_reconstruction(network, validation, backend)
    if not np.isfinite(losses["all"]):
        state_path.unlink(missing_ok=True)
        raise EegdriveError(f"Pretraining diverged. Reduce learning_rate={learning_rate}.")
    record = PretrainingRecord(
        channels=tuple(channels),
        features=studies[0].settings,
        datasets=[study.name for study in studies],
        people=[sorted(digests) for study in studies for digests in study.subject_digests.values()],
        synthetic=any(study.synthetic for study in studies),
        architecture=config.architecture,
        learning_rate=learning_rate,
        epochs=epochs,
        seed=seed,
        precision=backend.precision,
        losses=losses,
    )
    with guard.write_file(out.name) as temporary:
        Checkpoint(temporary, network.weights, record).write()
    state_path.unlink(missing_ok=True)
    return record


def _check_feature_settings(studies: Sequence[WindowedDataset]) -> None:
    if len({study.settings.window_seconds for study in studies}) > 1:
        lengths = ", ".join(f"{s.name}: {s.settings.window_seconds:g} s" for s in studies)
        raise EegdriveError(f"The window lengths differ ({lengths}). Set one with --window.")
    if (band_count := len(studies[0].settings.bands)) <= MASKED_BAND_COUNT:
        raise EegdriveError(
            f"Pretraining masks {MASKED_BAND_COUNT} bands, but settings.bands has only "
            f"{band_count}. Use at least {MASKED_BAND_COUNT + 1}."
        )


def _find_common_channels(studies: Sequence[WindowedDataset]) -> tuple[str, ...]:
    common = tuple(name for name in studies[0].channels if all(name in s.channels for s in studies))
    if not common:
        listing = "; ".join(f"{study.name}: {' '.join(study.channels)}" for study in studies)
        raise EegdriveError(f"The datasets have no common channel ({listing}). Omit a dataset.")
    return PAPER_CHANNELS if set(PAPER_CHANNELS) <= set(common) else common


def _split_band_power(
    study: WindowedDataset, channels: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation band power, both z-scored with the training statistics."""
    subjects = study.windows["subject"]
    # With a single subject, the last windows are held out instead.
    groups = subjects if subjects.nunique() > 1 else subjects.index.to_series()
    validation_count = max(1, round(_VALIDATION_FRACTION * groups.nunique()))
    is_validation = groups.isin(groups.unique()[-validation_count:]).to_numpy()
    if (train_count := (~is_validation).sum()) < 2:
        raise EegdriveError(
            f"{study.name} has {train_count} usable training windows, and pretraining "
            "needs at least 2. Reduce --window, or omit this dataset."
        )
    power = study.get_band_power()[:, [study.channels.index(name) for name in channels]]
    z_scores = ZScoreNormalizer().fit(power[~is_validation]).transform(power)
    return z_scores[~is_validation], z_scores[is_validation]
