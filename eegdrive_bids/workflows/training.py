"""Train one model on every subject, and save it as a bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_dataset
from eegdrive_bids.evaluation.config import build_config
from eegdrive_bids.evaluation.executors import apply_backend, describe_backend, is_network
from eegdrive_bids.evaluation.fitting import (
    fit_estimators,
    limit_to_one_thread,
    predict_checked,
    shuffle_training_set,
)
from eegdrive_bids.evaluation.inputs import DatasetInputs
from eegdrive_bids.evaluation.metrics import select_task_type
from eegdrive_bids.evaluation.protocols import NO_INDICES, Fold
from eegdrive_bids.evaluation.results import get_library_versions
from eegdrive_bids.evaluation.tasks import PredictionTask
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.models.base import catch_model_errors
from eegdrive_bids.models.bundle import (
    Bundle,
    BundleRecord,
    compute_power_levels,
    get_bundle_format,
    hash_clean_file,
)
from eegdrive_bids.models.registry import read_checkpoint, resolve_model
from eegdrive_bids.preprocessing.inputs import INPUT_TYPES
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.workflows.datasets import resolve_dataset

_CHECKED_WINDOW_COUNT = 32


def train(
    dataset: PathLike,
    model: object,
    target: str,
    out: PathLike,
    *,
    adapt: str = "none",
    as_rated: bool = False,
    pretrained: PathLike | None = None,
    epochs: int | None = None,
    seed: int = 0,
    subjects: Sequence[str] | None = None,
    scenario: str | None = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    jobs: int | None = None,
) -> Path:
    """Train a model on all labeled windows, exactly as one fold of `benchmark` would.

    Parameters
    ----------
    dataset
        A BIDS directory, a catalog name or a registry's URL.
    model
        One model, as for `benchmark`.
    target
        The rating or condition to classify as low or high, or a continuous scale to predict.
    out
        The bundle to write: preprocessing, normalization and weights, and no code.
    adapt
        The windows that normalization may use: ``none``, ``causal`` or ``session``.
    as_rated
        Predict the rating itself. A continuous scale without ``high_from`` always is.
    pretrained
        A checkpoint from `pretrain`.
    epochs
        By default 50 for the Transformer, and 30 for other networks.
    seed
        The seed of the fit.
    subjects, channels
        Use only these subject labels and channel names.
    scenario
        Train on this scenario only. By default, on all scenarios together.
    settings
        Filters, windows, bands, cleaning and the reference. The bundle stores them.
    device, precision
        ``auto``, ``cpu`` or ``cuda``; and ``auto``, ``float32`` or ``bf16`` for the Transformer.
    overwrite
        Replace ``out`` even if it was modified, or written by another command or for other data.
    jobs
        The number of parallel workers for preprocessing. None means every core.

    Returns
    -------
    Path
        The bundle, for `predict`.

    Examples
    --------
    >>> bundle = train("bids", "recommended", "fatigue", "fatigue.zip")
    """
    if adapt == "baseline":
        raise EegdriveError(
            "Only `benchmark` supports adapt='baseline', because `predict` takes no rest "
            "recording. For a live system, train with adapt='causal'."
        )
    config = build_config(
        None, [model], None, adapt=adapt, epochs=epochs, seeds=[seed], features=settings
    )
    checkpoint = read_checkpoint(pretrained, config.models)
    guard = OutputGuard.for_file(out, "train", overwrite=overwrite)
    (label,) = config.models
    resolved = resolve_model(label, model)
    if resolved.input not in INPUT_TYPES:
        raise EegdriveError(f"{label} is a baseline, which cannot be bundled. Choose another.")
    bids_root = resolve_dataset(dataset, subjects, jobs, scenario)
    guard.check_source(fingerprint_dataset(bids_root))
    study = open_windowed_dataset(
        bids_root,
        targets=[target],
        subject=subjects,
        scenario=scenario,
        channels=channels,
        settings=config.suite.features,
        jobs=jobs,
    )
    dataset_inputs, (target,) = DatasetInputs(study, adapt), study.targets
    scale = study.scales[target]
    task = PredictionTask(target, scale, select_task_type(scale, as_rated), dataset_inputs.windows)
    task.check_class_count(adapt)
    request = task.build_request(Fold(np.arange(len(task.windows)), NO_INDICES, NO_INDICES), seed)
    inputs = task.label_inputs(dataset_inputs.prepare(resolved.input, resolved.sfreq)[0])
    shape, error_prefix = inputs.values.shape[1:], f"The model {label} failed: "
    with catch_model_errors(error_prefix):
        estimator = resolved.build_estimator(
            study.channels, shape, study.sfreq, study.settings, epochs, checkpoint
        )
    if is_network(estimator):
        apply_backend(estimator, describe_backend(device, precision))
    logger.info("Training %s on %d windows.", label, len(request.y))
    with catch_model_errors(error_prefix):
        with limit_to_one_thread():
            ((fitted, normalizer),) = fit_estimators(estimator, inputs, [request])
        checked_indices = shuffle_training_set(request).train_indices[:_CHECKED_WINDOW_COUNT]
        predict_checked(fitted, inputs.transform(checked_indices, normalizer))
        data = fitted.to_bytes()
    levels = compute_power_levels(study.get_band_power()[request.train_indices])
    record = BundleRecord(
        model=label,
        format=get_bundle_format(estimator),
        target=target,
        scale=task.scale,
        input=resolved.input,
        adapt=adapt,
        channels=study.channels,
        sfreq=study.sfreq,
        raw_sfreq=resolved.sfreq,
        line_frequency=study.line_frequency,
        features=study.settings,
        dataset=study.name,
        synthetic=study.synthetic,
        seed=seed,
        epochs=getattr(estimator, "epochs", 0),
        precision=getattr(estimator, "precision", "float32"),
        versions=get_library_versions(),
        task_type=request.task_type,
        target_range=request.target_range,
        power_range=list(zip(levels.min(0), levels.max(0), strict=True)),
        clean_digest=hash_clean_file(study.settings.clean),
    )
    with guard.write_file(Path(out).name) as temporary:
        Bundle(record, normalizer.reference, data).write(temporary)
    return Path(out).expanduser()
