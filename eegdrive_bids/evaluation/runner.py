"""Run the fits of each model, and build the result tables."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_json
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.parallel import format_duration, track_progress
from eegdrive_bids.evaluation.executors import Executor, Executors, apply_backend, is_network
from eegdrive_bids.evaluation.fitting import HIGH_FRACTIONS, FitRequest, FitResult, run_fits
from eegdrive_bids.evaluation.inputs import DatasetInputs
from eegdrive_bids.evaluation.metrics import BINARY, CELL_COLUMNS, score_subjects
from eegdrive_bids.evaluation.protocols import Fold
from eegdrive_bids.evaluation.results import (
    CLASS_RATIO_COLUMNS,
    HYPERPARAMETER_COLUMNS,
    RunSettings,
)
from eegdrive_bids.evaluation.statistics import assess_added_value, compare_models, summarize_scores
from eegdrive_bids.evaluation.store import FitStore, hash_package_source
from eegdrive_bids.evaluation.tasks import PredictionTask
from eegdrive_bids.models.base import ModelError, catch_model_errors, describe_failure, redact_paths
from eegdrive_bids.models.fingerprint import ModelFingerprint, hash_named_paths
from eegdrive_bids.models.registry import BASELINES, Model
from eegdrive_bids.preprocessing.inputs import INPUT_TYPES
from eegdrive_bids.preprocessing.normalization import Inputs

if TYPE_CHECKING:
    from eegdrive_bids.models.transformer.checkpoint import Checkpoint

_LONG_RUNNING_SECONDS = 30.0
_PROBE_WINDOW_COUNT = 256
#: Windows times epochs over all fits, from which a timing probe costs under 1% of the run.
_MIN_PASSES_TO_ESTIMATE = 200_000


@dataclass(frozen=True)
class _ModelRun:
    """A model and its fits. ``digest`` covers all that determines a fit but its fold and seed."""

    model: Model
    estimator: Any
    fingerprint: ModelFingerprint
    pickled_estimator: bytes
    scopes: list[str]
    inputs: Inputs
    digest: str
    tasks: Sequence[PredictionTask]
    protocols: Sequence[str]
    seeds: Sequence[int]

    def iterate_fits(self) -> Iterator[tuple[str, PredictionTask, str, Fold, int]]:
        """Yield the key, task, protocol, fold and seed of each test. Keys may repeat."""
        for task in self.tasks:
            digests = self.digest, task.label_digest if self.inputs.adapt == "session" else ""
            for protocol in self.protocols:
                for (fold, fold_digest), seed in product(task.get_folds(protocol), self.seeds):
                    yield hash_json([digests, fold_digest, seed]), task, protocol, fold, seed

    def bind_worker_function(
        self, executor: Executor, task: PredictionTask
    ) -> Callable[..., list[FitResult]]:
        """Share the inputs of ``task``, and return `run_fits` as a function of the requests."""
        return partial(
            run_fits,
            self.pickled_estimator,
            executor.share_inputs(task.label_inputs(self.inputs)),
            limit_threads=not executor.is_single_threaded,
            scopes=self.scopes,
            packages=self.fingerprint.packages,
        )


#: The task, fold and seed of each fit that is not stored yet, by key.
type _PendingFits = dict[str, tuple[PredictionTask, Fold, int]]


class Runner:
    """One benchmark run.

    Attributes
    ----------
    failures
        The error of each model that failed, by name.
    fit_counts
        The number of fits that were ``trained`` and ``reused``.
    """

    def __init__(
        self,
        inputs: DatasetInputs,
        settings: RunSettings,
        executors: Executors,
        results_directory: Path | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._inputs, self._settings, self._executors = inputs, settings, executors
        self._store = FitStore(results_directory, executors.default.broadcast)
        self._checkpoint = checkpoint
        self._runs: dict[str, _ModelRun] = {}
        self.failures: dict[str, str] = {}
        self.fit_counts = {"trained": 0, "reused": 0}
        self.has_network = False

    def add_model(
        self, model: Model, tasks: Sequence[PredictionTask], seeds: Sequence[int]
    ) -> None:
        """Build a model's estimator, and schedule its fits for ``tasks`` and ``seeds``."""
        inputs, inputs_digest = self._inputs.prepare(model.input, model.sfreq)
        dataset, epochs = self._inputs.dataset, self._settings.epochs
        arguments = dataset.channels, inputs.values.shape[1:], dataset.sfreq, dataset.settings
        with self._handle_failure(model.name):
            with catch_model_errors() if model.is_plugin else nullcontext():
                estimator = model.build_estimator(*arguments, epochs, self._checkpoint)
            if is_network(estimator):
                self.has_network = True
                apply_backend(estimator, self._executors.backend)
            with catch_model_errors():
                fingerprint = ModelFingerprint(estimator)
                pickled_estimator = fingerprint.pickle_with_source()
            digests = [hash_package_source(), inputs_digest, fingerprint.digest]
            if model.is_plugin:
                digests += [model.import_digest, *self._hash_named_paths(fingerprint)]
            self._runs[model.name] = _ModelRun(
                model=model,
                estimator=estimator,
                fingerprint=fingerprint,
                pickled_estimator=pickled_estimator,
                scopes=fingerprint.list_scopes(),
                inputs=inputs,
                digest=hash_json(digests),
                tasks=tasks,
                protocols=self._settings.experiments[model.name],
                seeds=seeds,
            )

    def record_failure(self, name: str, error: Exception) -> None:
        """Exclude a model from the results. A baseline's failure ends the run."""
        if name in BASELINES:
            raise EegdriveError(
                f"The baseline {name} failed, so no model can be tested against it. This is a "
                f"failure of eegdrive, not of your model: {describe_failure(error)}"
            ) from error
        self._runs.pop(name, None)
        self.failures[name] = describe_failure(error)
        logger.error("The model %s failed: %s", name, self.failures[name])

    def run_fits(self) -> None:
        """Run every fit that is not stored yet, the fast models first."""
        pending = {name: self._list_pending_fits(run) for name, run in self._runs.items()}
        keys = {key for run in self._runs.values() for key, *_ in run.iterate_fits()}
        pending_count = len(set().union(*pending.values()))
        self.fit_counts["reused"] = len(keys) - pending_count
        logger.info("%d fits to run, %d already done.", pending_count, self.fit_counts["reused"])
        passes = {name: _count_passes(self._runs[name], fits) for name, fits in pending.items()}
        # On a GPU only a whole stack is representative, and the progress bar shows its time.
        seconds = 0.0
        for name, run in list(self._runs.items()):
            if passes[name] >= _MIN_PASSES_TO_ESTIMATE and run.estimator.device == "cpu":
                with self._handle_failure(name), self._open_executor(run) as executor:
                    seconds += _estimate_seconds(run, pending[name], executor)
        if seconds:
            logger.warning("Training will take about %s.", format_duration(seconds))
        for name in sorted(self._runs, key=passes.__getitem__):
            run = self._runs[name]
            if fits := self._list_pending_fits(run):
                with self._handle_failure(name), self._open_executor(run) as executor:
                    finished = _execute_fits(run, fits, executor)
                    for key, result in track_progress(finished, f"{name} fits", len(fits)):
                        self._store[key] = result
                    self.fit_counts["trained"] += len(fits)

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables of `Results`, for the models that finished every fit."""
        task_types = {task.target: task.task_type for r in self._runs.values() for task in r.tasks}
        cells = [cell for run in self._runs.values() for cell in self._build_cell_tables(run)]
        predictions = pd.concat([table for table, *_ in cells], ignore_index=True)
        scores = score_subjects(predictions, task_types)
        comparisons = compare_models(scores, task_types)
        summary = summarize_scores(scores, comparisons, task_types)
        return {
            "summary": assess_added_value(summary, predictions, task_types),
            "predictions": predictions,
            "scores": scores,
            "comparisons": comparisons,
            "attention": pd.DataFrame(
                [row for _, rows, _ in cells for row in rows],
                columns=[*CELL_COLUMNS, "subject", "channel", "attention"],
            ),
            "class_ratios": pd.DataFrame(
                [row for *_, rows in cells for row in rows], columns=CLASS_RATIO_COLUMNS
            ),
            "hyperparameters": pd.DataFrame(
                [row for run in self._runs.values() for row in self._list_hyperparameters(run)],
                columns=HYPERPARAMETER_COLUMNS,
            ),
        }

    def describe_models(self) -> dict[str, dict[str, Any]]:
        """Return `Provenance.models`."""
        return {
            name: {
                "input": run.model.input,
                "sfreq": run.model.sfreq,
                "params": {k: redact_paths(repr(v), v) for k, v in run.model.params.items()},
                "epochs": getattr(run.estimator, "epochs", None),
                "fingerprint": run.fingerprint.digest,
            }
            for name, run in self._runs.items()
        }

    def _build_cell_tables(
        self, run: _ModelRun
    ) -> Iterator[tuple[pd.DataFrame, list[Any], list[Any]]]:
        """Yield each cell's predictions, and its rows of ``attention`` and ``class_ratios``."""
        tests_by_cell = defaultdict(list)
        for key, task, protocol, fold, seed in run.iterate_fits():
            offsets = task.get_predict_indices(fold).searchsorted(fold.test_indices)
            result = self._store[key]
            result = replace(result, predictions=task.decode(fold, result.predictions))
            test = fold.test_indices, seed, result, offsets
            tests_by_cell[task, self._get_cell(run, task, protocol, fold)].append(test)
        for (task, cell), tests in tests_by_cell.items():
            indices = np.concatenate([indices for indices, *_ in tests])
            windows = task.windows.iloc[indices].reset_index(drop=True)
            predictions = np.concatenate([result.predictions[rows] for *_, result, rows in tests])
            table = pd.DataFrame(
                dict(zip(CELL_COLUMNS, cell, strict=True))
                | {name: windows[name] for name in ("subject", "task", "onset")}
                | {"y_true": task.y_true[indices]}
                | {task.task_type.prediction_column: predictions}
                | {name: windows[name] for name in ("run", "session")}
                | {"seed": np.concatenate([np.full(len(rows), seed) for rows, seed, *_ in tests])}
            )
            attention = defaultdict(list)
            for indices, _, result, offsets in tests:
                if result.attention is not None:
                    subject = task.windows["subject"].iloc[indices[0]]
                    attention[subject].append(result.attention[offsets])
            channels = self._inputs.dataset.channels
            attention_rows = [
                (*cell, subject, channel, float(fraction))
                for subject, arrays in attention.items()
                for channel, fraction in zip(channels, np.concatenate(arrays).mean(0), strict=True)
            ]
            ratio_rows = []
            for index, fraction in enumerate(HIGH_FRACTIONS):
                if task.task_type is BINARY and run.inputs.adapt == "session":
                    outputs = [_get_ratio_predictions(r, index)[rows] for *_, r, rows in tests]
                    scores = score_subjects(
                        table.assign(probability=np.concatenate(outputs)), BINARY
                    )
                    ratio_rows.append((*cell, fraction, scores[BINARY.primary_metric].mean()))
            yield table, attention_rows, ratio_rows

    def _list_hyperparameters(self, run: _ModelRun) -> Iterator[tuple[Any, ...]]:
        for key, task, protocol, fold, seed in run.iterate_fits():
            if (pairs := self._store[key].hyperparameters) is not None:
                cell = self._get_cell(run, task, protocol, fold)
                subject = task.windows["subject"].iloc[fold.test_indices[0]]
                yield from ((*cell, subject, seed, *pair) for pair in pairs.tolist())

    def _get_cell(
        self, run: _ModelRun, task: PredictionTask, protocol: str, fold: Fold
    ) -> tuple[str, ...]:
        """Return the values of `CELL_COLUMNS`."""
        scenarios = task.windows["scenario"].array[[fold.train_indices[0], fold.test_indices[0]]]
        return run.model.name, task.target, protocol, *scenarios, self._settings.adapt

    def _hash_named_paths(self, fingerprint: ModelFingerprint) -> list[str]:
        directories = sorted({str(Path(file).parent) for file in fingerprint.module_files})
        arguments = fingerprint.strings - set(INPUT_TYPES), directories
        digests = self._executors.default.broadcast(hash_named_paths, *arguments)
        return sorted({hash_named_paths(*arguments), *digests})

    def _list_pending_fits(self, run: _ModelRun) -> _PendingFits:
        fits = {key: (task, fold, seed) for key, task, _, fold, seed in run.iterate_fits()}
        return {key: fit for key, fit in fits.items() if key not in self._store}

    def _open_executor(self, run: _ModelRun) -> AbstractContextManager[Executor]:
        return self._executors.open_executor(run.model, run.estimator)

    @contextmanager
    def _handle_failure(self, name: str) -> Iterator[None]:
        """Record a model's error or crash. Other exceptions are failures of the run."""
        try:
            with _log_while_running(name):
                yield
        except Exception as error:
            is_killed = type(error).__name__ == "KilledWorker"  # Dask is optional.
            if not is_killed and not isinstance(error, ModelError | BrokenExecutor):
                raise
            self.record_failure(name, error)


def _get_ratio_predictions(result: FitResult, index: int) -> np.ndarray:
    """Return the predictions at ``HIGH_FRACTIONS[index]``. A constant result has no others."""
    ratios = result.ratio_predictions
    return result.predictions if ratios is None else ratios[index]


def _execute_fits(
    run: _ModelRun, fits: _PendingFits, executor: Executor
) -> Iterator[tuple[str, FitResult]]:
    """Yield each key and result as it finishes. Under ``session`` each task has its own inputs."""
    for _, keys in groupby(fits, lambda key: run.inputs.adapt == "session" and fits[key][0]):
        yield from _execute_on_same_inputs(run, {key: fits[key] for key in keys}, executor)


def _execute_on_same_inputs(
    run: _ModelRun, fits: _PendingFits, executor: Executor
) -> Iterator[tuple[str, FitResult]]:
    """Do `_execute_fits`. The first error cancels the rest."""
    worker_function = run.bind_worker_function(executor, next(iter(fits.values()))[0])
    waiting = _group_into_stacks(run, fits, executor)[::-1]
    running: dict[Future[Any], list[str]] = {}
    try:
        while waiting or running:
            # Requests hold their labels, so they are built only shortly before they run.
            while waiting and len(running) < 2 * max(1, executor.count_workers()):
                keys = waiting.pop()
                stack = map(fits.__getitem__, keys)
                requests = [task.build_request(fold, seed) for task, fold, seed in stack]
                running[future := executor.submit(worker_function, requests)] = keys
                if future.done():
                    break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield from zip(running.pop(future), future.result(), strict=True)
    finally:
        for future in running:
            future.cancel()


def _group_into_stacks(run: _ModelRun, fits: _PendingFits, executor: Executor) -> list[list[str]]:
    """Group fits of similar length into stacks of similar size. On a CPU a stack has one fit."""
    if not hasattr(run.estimator, "fit_many") or run.estimator.device == "cpu":
        return [[key] for key in fits]
    window_count, *shape = run.inputs.values.shape
    future = executor.submit(run.estimator.get_max_stack_size, window_count, math.prod(shape))
    stack_count = max(math.ceil(len(fits) / future.result()), executor.count_workers())
    keys = sorted(fits, key=lambda key: len(fits[key][1].fit_indices))
    return [stack.tolist() for stack in np.array_split(keys, min(len(keys), stack_count))]


def _count_passes(run: _ModelRun, fits: _PendingFits) -> int:
    """Return training windows times epochs for a network, and 0 for other models."""
    epochs = getattr(run.estimator, "epochs", 0)
    return epochs * sum(len(fold.fit_indices) for _, fold, _ in fits.values())


def _estimate_seconds(run: _ModelRun, fits: _PendingFits, executor: Executor) -> float:
    """Time a subsample of the first fit on a worker, and extrapolate to all ``fits``."""
    task, fold, seed = next(iter(fits.values()))
    stride = max(1, len(fold.train_indices) // _PROBE_WINDOW_COUNT)
    subsample = Fold(fold.train_indices[::stride], fold.calibration_indices, fold.test_indices)
    probe = task.build_request(subsample, seed)
    probe = replace(probe, predict_indices=probe.predict_indices[:2])
    future = executor.submit(_measure_pass_seconds, run.bind_worker_function(executor, task), probe)
    return future.result() * _count_passes(run, fits) / min(executor.count_workers(), len(fits))


def _measure_pass_seconds(worker_function: Callable[..., Any], probe: FitRequest) -> float:
    durations = []
    for epochs in (1, 1, 3):  # The first is a warm-up, and the second measures the overhead.
        start_time = time.perf_counter()
        worker_function([probe], epochs=epochs)
        durations.append(time.perf_counter() - start_time)
    return max(0.0, durations[2] - durations[1]) / (2 * len(probe.y))


@contextmanager
def _log_while_running(name: str) -> Iterator[None]:
    """Log the model's name at doubling intervals, even while a fit blocks the calling thread."""
    finished, start_time = threading.Event(), time.monotonic()

    def log_periodically() -> None:
        while not finished.wait(max(_LONG_RUNNING_SECONDS, time.monotonic() - start_time)):
            seconds = time.monotonic() - start_time
            logger.info("The model %s is still running after %d s.", name, seconds)

    threading.Thread(target=log_periodically, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
