"""Benchmark models on a dataset, and write the results and the report."""

import os
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from filelock import FileLock

from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.files import PathLike, hash_file
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_dataset
from eegdrive_bids.evaluation.config import BenchmarkConfig, Suite, build_config
from eegdrive_bids.evaluation.executors import Executors
from eegdrive_bids.evaluation.inputs import DatasetInputs
from eegdrive_bids.evaluation.metrics import BINARY, select_task_type
from eegdrive_bids.evaluation.protocols import TRAIN_ON, get_shot_count
from eegdrive_bids.evaluation.results import (
    PROVENANCE_FILE,
    Provenance,
    Results,
    RunSettings,
    StudySummary,
    create_results_guard,
    describe_machine,
    get_library_versions,
    has_shared_recording,
    summarize_study,
)
from eegdrive_bids.evaluation.runner import Runner
from eegdrive_bids.evaluation.statistics import compare_primary
from eegdrive_bids.evaluation.tasks import (
    PredictionTask,
    select_baselines,
    select_experiments,
    select_tasks,
    should_pool_sessions,
)
from eegdrive_bids.evaluation.transfer import (
    TransferInputs,
    open_transfer_datasets,
    select_shared_targets,
)
from eegdrive_bids.load.dataset import WindowedDataset, open_windowed_dataset, plan_dataset
from eegdrive_bids.models.base import ModelError
from eegdrive_bids.models.fingerprint import RESULTS_LOCK_FILE
from eegdrive_bids.models.registry import BASELINES, Model, read_checkpoint, resolve_model
from eegdrive_bids.preprocessing.normalization import ZScoreNormalizer
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.workflows.datasets import resolve_dataset

if TYPE_CHECKING:
    from eegdrive_bids.models.transformer.checkpoint import Checkpoint

_MAX_COMPARED_SUBJECTS = 2


def benchmark(
    dataset: PathLike,
    models: object = None,
    targets: str | Sequence[str] | None = None,
    *,
    out: PathLike | None = None,
    protocols: str | Sequence[str] | None = None,
    train_on: PathLike | Sequence[PathLike] | None = None,
    shots: int | Sequence[int] | None = None,
    against: str | None = None,
    suite: PathLike | Suite | None = None,
    adapt: str | None = None,
    baseline_seconds: float | None = None,
    as_rated: bool | None = None,
    pool_sessions: bool | None = None,
    pretrained: PathLike | None = None,
    epochs: int | None = None,
    seed: int | Sequence[int] | None = None,
    subjects: Sequence[str] | None = None,
    scenarios: str | Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    device: str = "auto",
    precision: str = "auto",
    scheduler: Any = None,
    overwrite: bool = False,
    jobs: int | None = None,
) -> Results:
    """Score models on held-out subjects, and compare them with baselines without brain signal.

    An option left at None takes the suite's value, or else the default given here. A model that
    fails is logged and listed in ``Results.failures``, and the others finish.

    Parameters
    ----------
    dataset
        A BIDS directory, a catalog name, an OpenNeuro identifier or a registry's URL. For several
        datasets, use `benchmark_datasets`.
    models
        One model, a list, or a dict by label. Each is a name as on the command line, a
        scikit-learn estimator, a ``torch.nn.Module`` class, a function that returns either, or a
        `ModelSpec`. By default ``logistic``, ``riemann`` and ``recommended``.
    targets
        The ratings or conditions to predict. By default, all of the dataset's.
    out
        A directory for the tables, the report and each finished fit, from which a rerun resumes.
    protocols
        ``loso`` (the default), ``cross-scenario``, ``cross-scenario-shared``, ``within-subject``
        or ``few-shot``.
    train_on
        One or more other datasets. Each model is fitted once on all their subjects, with the
        channels, rate and bands that all datasets share, and tested on each subject of ``dataset``.
        The protocol is then ``train-on``.
    shots
        For ``few-shot``, the numbers of the test subject's rated intervals per class to train on.
        By default 1 and 2. The run always includes 0.
    against
        The label of another model or a baseline. The first model is tested against it once, over
        all targets, outside the run's corrections: see ``Provenance.primary_comparison``.
    suite
        ``paper``, ``quick`` or a TOML file.
    adapt
        The test subject's windows that normalization may use:
        ``none`` (the default), ``causal``, ``session``, or ``baseline`` for the unrated rest
        recordings that precede a window in its session.
    baseline_seconds
        Under ``adapt="baseline"``, use the first seconds of each session instead of rest
        recordings. That part is neither trained on nor scored.
    as_rated
        Predict the rating itself, and score rank correlation and mean absolute error. A continuous
        scale without ``high_from`` is always predicted in this way.
    pool_sessions
        Train and test on all BIDS sessions together. By default this applies to repeat visits
        (``1``, ``day1``, ``pre``, ``post``), and when the session is the target.
    pretrained
        A checkpoint from `pretrain`.
    epochs
        By default 50 for the Transformer, and 30 for other networks.
    seed
        One seed (by default 0), or several, over which each subject's scores are averaged.
    subjects, scenarios, channels
        Use only these subject labels, scenarios (BIDS sessions) and channel names. Of a remote
        dataset, only the selection is downloaded.
    settings
        Filters, windows, bands, cleaning and the reference. The fields that are set override
        the suite's.
    device, precision
        ``auto``, ``cpu`` or ``cuda``; and ``auto``, ``float32`` or ``bf16`` for the Transformer.
    scheduler
        A Dask client, or a scheduler's address, on whose workers the fits run.
    overwrite
        Replace files in ``out`` that were modified, or written by another program or for another
        dataset.
    jobs
        The number of parallel workers on this machine. None means every core.

    Returns
    -------
    Results
        The summary, the predictions, the statistical tests and the provenance.

    Examples
    --------
    >>> results = benchmark("bids", ["logistic", "recommended"], "valence", out="results")
    >>> results.summary[["model", "balanced_accuracy", "beats_baselines"]]
    """
    if not isinstance(dataset, str | os.PathLike):
        raise EegdriveError(
            f"dataset is a {type(dataset).__name__}, but must be one directory, name or URL. For "
            "several datasets, call benchmark_datasets, which takes the same options."
        )
    training_sources = [train_on] if isinstance(train_on, str | os.PathLike) else train_on or []
    if training_sources:
        if others := set(as_list(protocols) or ()) - {TRAIN_ON}:
            raise EegdriveError(f"--train-on is a protocol itself. Omit --protocol {min(others)}.")
        protocols = TRAIN_ON
    config = build_config(
        suite,
        models,
        protocols,
        targets=as_list(targets),
        shots=as_list(shots),
        against=against,
        adapt=adapt,
        as_rated=as_rated,
        pool_sessions=pool_sessions,
        epochs=epochs,
        seeds=as_list(seed),
        features=settings,
    )
    if baseline_seconds is not None and config.suite.adapt != "baseline":
        raise EegdriveError("--baseline-seconds applies to --adapt baseline only. Add that option.")
    checkpoint = read_checkpoint(pretrained, config.models)
    directory = None if out is None else Path(out).expanduser()
    if directory:
        check_output_directory(directory, None, overwrite)  # Before a download.
    resolved = {label: _try_resolve_model(label, model) for label, model in config.models.items()}
    with Executors(jobs, scheduler, device, precision) as executors:
        needs_backend = checkpoint is not None or (device, precision) != ("auto", "auto")
        backend = executors.backend if needs_backend else {}  # Validated before a download.
        bids_root = resolve_dataset(dataset, subjects, jobs, scenarios)
        if directory:
            check_output_directory(directory, bids_root, overwrite)
            (directory / RESULTS_LOCK_FILE).parent.mkdir(exist_ok=True)
            (directory / RESULTS_LOCK_FILE).touch()
        roots = list(dict.fromkeys(resolve_dataset(s, None, jobs) for s in training_sources))
        names, notes = config.suite.targets, list[str]()
        names = select_shared_targets(bids_root, roots, names, notes) if roots else names
        plan = plan_dataset(
            bids_root,
            targets=names,
            subject=subjects,
            scenario=scenarios,
            channels=channels,
            settings=config.suite.features,
            jobs=jobs,
        )
        study, *training = open_transfer_datasets(plan, roots, names or (), channels, jobs)
        _check_no_duplicates(study)
        if checkpoint:
            checkpoint.check_no_subject_overlap(study.subject_digests)
        embeddings = _compute_embeddings(study, checkpoint) if checkpoint else None
        if (pool_sessions := config.suite.pool_sessions) is None:
            pool_sessions = should_pool_sessions(study, set().union(*config.experiments.values()))
        inputs, *training_inputs = (
            DatasetInputs(part, config.suite.adapt, pool_sessions, baseline_seconds)
            for part in (study, *training)
        )
        for part in (inputs, *training_inputs):
            notes += _describe_calibration(part, baseline_seconds)
        if training:
            inputs = TransferInputs(inputs, training_inputs, config.suite.as_rated)
            notes += _describe_training(training)
        run_settings, tasks_by_model = _plan_run(config, inputs, bool(protocols), notes)
        run_settings.pool_sessions, run_settings.baseline_seconds = pool_sessions, baseline_seconds
        if subjects is not None:
            _record_subject_selection(study, dataset, run_settings, notes)
        if scenarios is not None:
            run_settings.scenarios = sorted(set(study.quality["scenario"]))
            notes.append(f"Only these scenarios are used: {', '.join(run_settings.scenarios)}.")
        for note in notes:
            logger.warning("%s", note)
        runner = Runner(inputs, run_settings, executors, directory, checkpoint)
        for label, tasks in tasks_by_model.items():
            model = resolved.get(label) or resolve_model(label, label)
            if isinstance(model, ModelError):
                runner.record_failure(label, model)
            else:
                runner.add_model(model, tasks, config.suite.seeds)
        runner.run_fits()
        backend = executors.backend if runner.has_network else backend

    provenance = Provenance(
        dataset=study.name,
        data_digest=study.digest,
        synthetic=any(part.synthetic for part in (study, *training)),
        settings=run_settings,
        seeds=config.suite.seeds,
        models=runner.describe_models(),
        precision=backend.get("precision", "float64"),
        pretrained=_describe_checkpoint(checkpoint) if checkpoint else None,
        hardware=describe_machine() | {k: v for k, v in backend.items() if k != "precision"},
        versions=get_library_versions(),
        fits=runner.fit_counts,
        failures=runner.failures,
        notes=notes,
        training_datasets=[
            {
                "name": part.name,
                "data_digest": part.digest,
                "n_subjects": part.windows["subject"].nunique(),
                "synthetic": part.synthetic,
            }
            for part in training
        ],
    )
    tables = runner.build_tables()
    if against := config.suite.against:
        _record_primary_comparison(provenance, tables["scores"], next(iter(config.models)), against)
    for name in ("summary", "predictions"):
        tables[name]["synthetic"] = provenance.synthetic
    for table in (tables[name] for name in ("summary", "predictions", "scores")):
        shot_counts = {name: get_shot_count(name) or 0 for name in table["protocol"].unique()}
        table["shots"] = table["protocol"].map(shot_counts)
        table["dataset"] = study.name
    summary = summarize_study(study, embeddings, pool_sessions)
    fingerprints = fingerprint_dataset(bids_root)
    results = Results(
        **tables, provenance=provenance, study=summary, fingerprints=frozenset(fingerprints)
    )
    if directory:
        from eegdrive_bids.report.page import write_report

        with FileLock(directory / RESULTS_LOCK_FILE):
            results.write_files(_check_outputs(directory, bids_root, results.source, overwrite))
            write_report(results, directory, overwrite=overwrite)
    return results


def check_output_directory(directory: Path, bids_root: Path | None, overwrite: bool) -> None:
    """Apply the output rule to a benchmark's files. With ``bids_root``, check the dataset too."""
    source = fingerprint_dataset(bids_root) if bids_root else set()
    lock_path = directory / RESULTS_LOCK_FILE
    with FileLock(lock_path) if lock_path.exists() else nullcontext():
        _check_outputs(directory, bids_root, source, overwrite)


def _try_resolve_model(label: str, model: object) -> Model | ModelError:
    try:
        return resolve_model(label, model)
    except ModelError as error:
        return error


def _check_no_duplicates(study: WindowedDataset) -> None:
    if pairs := study.find_duplicates():
        listing = format_names([f"{first} and {second}" for first, second in pairs], 10)
        raise EegdriveError(
            f"Recordings of different subjects hold the same data: {listing}. A model would be "
            "tested on its training data. Remove the copy from the dataset, or use --subject to "
            "select only one subject of each pair."
        )


def _describe_calibration(inputs: DatasetInputs, seconds: float | None) -> list[str]:
    if not inputs.calibration:
        return []
    recordings, name = inputs.calibration.recordings, inputs.dataset.name
    source = "preceding rest recordings" if seconds is None else f"first {seconds:g} s"
    return [
        f"The reference in {name!r} is each session's {source}. {(recordings < 0).sum()} of "
        f"{len(recordings)} windows follow no usable reference, and are not trained on or scored."
    ]


def _describe_training(training: Sequence[WindowedDataset]) -> list[str]:
    names, first = "; ".join(dataset.name for dataset in training), training[0]
    return [
        f"The models were trained on other datasets ({names}), at {first.sfreq:g} Hz on the shared "
        f"channels {', '.join(first.channels)}. Intervals and tests hold for that training set.",
        *(
            f"In the training dataset {dataset.name!r}, the conditions of {target} always come in "
            "one order, so a model may have learned a drift with time."
            for dataset in training
            for target in dataset.fixed_order
        ),
    ]


def _plan_run(
    config: BenchmarkConfig, inputs: DatasetInputs, has_explicit_protocols: bool, notes: list[str]
) -> tuple[RunSettings, dict[str, list[PredictionTask]]]:
    """Return the settings that the dataset permits and each model's tasks, and note omissions."""
    study, suite = inputs.dataset, config.suite
    settings = RunSettings(
        **suite.model_dump(include={"adapt", "as_rated", "epochs"}),
        experiments={},
        targets=[],
        features=study.settings,
        suite=suite.name or None,
        overrides=config.overrides,
    )
    tasks = [
        PredictionTask(
            target,
            scale,
            select_task_type(scale, suite.as_rated),
            inputs.windows,
            max(suite.shots, default=0),
            target in study.fixed_order,
        )
        for target, scale in study.scales.items()
    ]
    tasks = select_tasks(tasks, suite.adapt, bool(suite.targets), notes)
    experiments = select_experiments(config.experiments, tasks, has_explicit_protocols, notes)
    all_protocols = list(dict.fromkeys(name for names in experiments.values() for name in names))
    tasks = [task for task in tasks if any(map(task.get_folds, all_protocols))]
    baselines = select_baselines(study, tasks, notes)
    for name in experiments.keys() & BASELINES - baselines.keys():
        raise EegdriveError(f"The baseline {name} does not apply to this dataset's design.")
    settings.targets = [task.target for task in tasks]
    settings.task_types = {task.target: task.task_type.name for task in tasks}
    settings.as_rated = BINARY.name not in settings.task_types.values()
    settings.experiments = {k: v for k, v in experiments.items() if k not in baselines}
    settings.experiments |= dict.fromkeys(baselines, all_protocols)
    if suite.against is not None:
        first = next(iter(config.models))
        protocols = [set(settings.experiments.get(name, ())) for name in (first, suite.against)]
        if not set.intersection(*protocols) or len({t.task_type.primary_metric for t in tasks}) > 1:
            raise EegdriveError(
                f"--against needs {first} and {suite.against} to run under one protocol on this "
                "dataset, with only binary targets or only regressions. Choose another model, "
                "--protocol or --target."
            )
    tasks_by_model = {
        label: [task for task in tasks if task.target in baselines.get(label, settings.targets)]
        for label in settings.experiments
    }
    return settings, tasks_by_model


def _record_subject_selection(
    study: WindowedDataset, dataset: PathLike, settings: RunSettings, notes: list[str]
) -> None:
    """Record the selected subjects, unless they are known to be all of the dataset's."""
    selected = sorted({*study.quality["subject"], *study.exclusions})
    subject_count = len({recording.subject for recording in study.index.recordings})
    # A dataset that is fetched by name or URL may hold only the subjects that were requested.
    is_local = Path(dataset).expanduser().resolve() == Path(study.index.bids_root).resolve()
    if len(selected) < subject_count or not is_local:
        settings.subjects = selected
        notes.append(
            f"The scores are for a selection of {len(selected)}"
            + f" of the {subject_count}" * is_local
            + f" subjects ({', '.join(selected)}), and may not hold for the whole dataset."
        )


def _record_primary_comparison(
    provenance: Provenance, scores: pd.DataFrame, model: str, other: str
) -> None:
    if provenance.failures.keys() & {model, other}:
        return
    test = compare_primary(scores, model, other, provenance.settings.task_type.primary_metric)
    provenance.primary_comparison = {k: None if pd.isna(v) else v for k, v in test.items()}
    template = (
        "Primary comparison: {model} minus {other} is {difference:+.3f} in {metric} (95% CI "
        "{ci_low:+.3f} to {ci_high:+.3f}, {n_subjects} subjects, one-sided p = {p:.2g})."
    )
    provenance.notes.append(template.format_map(test))


def _check_outputs(
    directory: Path, bids_root: Path | None, source: Collection[str], overwrite: bool
) -> OutputGuard:
    """Check the result files and the report files, and return the guard of the former."""
    from eegdrive_bids.report.page import create_report_guard

    guard = create_results_guard(directory, source, partial(_contains_study, bids_root), overwrite)
    create_report_guard(directory, source, (directory / PROVENANCE_FILE).is_file(), overwrite)
    return guard


def _contains_study(bids_root: Path | None, stored: StudySummary) -> bool:
    """Return whether the dataset reproduces the band power of a stored study's first subjects."""
    assert bids_root is not None
    if stored.settings.clean not in (None, "ica"):  # Stored results never choose code to run.
        return False
    subjects = [s for s in stored.windows["subject"].unique() if (bids_root / f"sub-{s}").is_dir()]
    for subject in subjects[:_MAX_COMPARED_SUBJECTS]:
        with suppress(EegdriveError):
            study = open_windowed_dataset(
                bids_root,
                subject=subject,
                channels=stored.channels,
                settings=stored.settings,
                require_targets=False,
            )
            if has_shared_recording(stored, summarize_study(study)):
                return True
    return False


def _compute_embeddings(study: WindowedDataset, checkpoint: Checkpoint) -> np.ndarray:
    from eegdrive_bids.models.device import select_backend
    from eegdrive_bids.models.transformer.network import compute_embeddings

    encoder, power = checkpoint.get_encoder(study.channels, study.settings), study.get_band_power()
    values = ZScoreNormalizer().fit(power).transform(power)
    return compute_embeddings(encoder, values, select_backend("cpu"))


def _describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    record = checkpoint.record.model_dump(include={"datasets", "epochs", "synthetic"})
    return {"digest": hash_file(checkpoint.path), **record}
