"""A benchmark's results and provenance, in memory and as a directory."""

import platform
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from joblib import cpu_count
from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError
from safetensors.numpy import load, save

from eegdrive_bids.core.errors import EegdriveError, build_validation_error
from eegdrive_bids.core.files import PathLike, hash_file, write_json
from eegdrive_bids.core.outputs import OutputGuard, build_output_error
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import read_csv, write_csv
from eegdrive_bids.evaluation.metrics import BINARY, CELL_COLUMNS, ORDINAL, TASK_TYPES, TaskType
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.models.base import StoredSettings

_LIBRARIES = "eegdrive-bids numpy scipy pandas scikit-learn pyriemann mne torch braindecode"
_VISIT_NAME = re.compile(r"(day|week|visit|session|ses|[dstv])\d+|pre|post|followup", re.IGNORECASE)


class RunSettings(BaseModel):
    """The effective settings of a benchmark.

    Attributes
    ----------
    experiments
        The protocols run for each model.
    as_rated
        Whether no target is classified as low or high.
    task_types
        ``binary``, ``ordinal`` or ``continuous``, by target. Version 1 has only ``as_rated``.
    subjects, scenarios
        Those that the user selected, or None if the run has all of the dataset's.
    pool_sessions
        Whether all BIDS sessions were one scenario. Version 1 does not record it.
    baseline_seconds
        Under ``adapt="baseline"``, the first part of each session that was the reference, if any.
    epochs
        None leaves each network at its default: 50 for the Transformer.
    overrides
        The settings of the suite that options replaced, with the values used instead.
    """

    experiments: dict[str, list[str]]
    targets: list[str]
    adapt: str
    as_rated: bool
    epochs: int | None
    features: StoredSettings
    suite: str | None
    overrides: dict[str, JsonValue]
    task_types: dict[str, str] = {}
    subjects: list[str] | None = None
    scenarios: list[str] | None = None
    pool_sessions: bool | None = None
    baseline_seconds: float | None = None

    def get_task_type(self, target: str) -> TaskType:
        """Return the encoding and metrics of ``target``."""
        return TASK_TYPES[self.task_types[target]] if self.task_types else self.task_type

    @property
    def task_type(self) -> TaskType:
        """The metrics of the run, or those of its binary targets if it also has a regression."""
        return ORDINAL if self.as_rated else BINARY


class Provenance(BaseModel):
    """The content of ``provenance.json``.

    Attributes
    ----------
    models
        For each model: its ``input``, ``sfreq``, ``params``, and the ``fingerprint`` of its source.
    precision
        The precision of the Transformer's encoder. Every other model is float32 or float64.
    hardware
        The machine and, if a network ran, its ``device``, ``processor`` and ``kernels``.
    pretrained
        The checkpoint's ``digest``, ``datasets``, ``epochs`` and ``synthetic``, if one was used.
    fits
        The number of fits ``trained`` in this run, and ``reused`` from a previous one.
    failures
        The error of each model that failed. Such a model has no row in any table.
    notes
        Caveats that apply to the scores.
    primary_comparison
        With ``against``, the test of the first ``model`` against that ``other``: its ``metric``,
        ``n_subjects``, ``difference``, ``ci_low``, ``ci_high`` and uncorrected one-sided ``p``.
    training_datasets
        With ``train_on``, the ``name``, ``data_digest``, ``n_subjects`` and ``synthetic`` of each.
    files
        The SHA-256 of each data file in the same directory, once saved.
    """

    format_version: Literal[1, 2] = 2
    dataset: str
    data_digest: str
    synthetic: bool
    settings: RunSettings
    seeds: list[int]
    models: dict[str, dict[str, JsonValue]]
    precision: str
    pretrained: dict[str, JsonValue] | None
    hardware: dict[str, JsonValue]
    versions: dict[str, str]
    fits: dict[str, int]
    failures: dict[str, str]
    notes: list[str]
    primary_comparison: dict[str, JsonValue] | None = None
    training_datasets: list[dict[str, JsonValue]] = []
    files: dict[str, str] = {}


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that affect a score."""
    libraries = {name: version(name) for name in _LIBRARIES.split()}
    return {"python": platform.python_version()} | libraries


def describe_machine() -> dict[str, JsonValue]:
    """Describe this machine, without its name."""
    return {"system": platform.system(), "machine": platform.machine(), "cores": cpu_count()}


@dataclass(frozen=True)
class _StudyMetadata:
    """The content of ``study.json``."""

    name: str
    synthetic: bool
    channels: tuple[str, ...]
    sfreq: float
    line_frequency: float | None
    settings: StoredSettings
    scales: dict[str, Scale]
    fixed_order: tuple[str, ...]
    exclusions: dict[str, str]


@dataclass(frozen=True)
class StudySummary(_StudyMetadata):
    """A study without its signals.

    Attributes
    ----------
    name, synthetic, channels, sfreq, settings, scales, fixed_order, exclusions, ratings, quality
        As in `WindowedDataset`.
    windows
        As in `WindowedDataset`, with the BIDS session in ``session``: see `add_session_column`.
    band_power
        In µV², shape (windows, channels, bands).
    embeddings
        The pretrained encoder's, shape (windows, 64), if the run had a checkpoint.
    """

    windows: pd.DataFrame
    ratings: pd.DataFrame
    quality: pd.DataFrame
    band_power: np.ndarray
    embeddings: np.ndarray | None = None


def are_repeat_visits(sessions: Iterable[str], by_name: bool = True) -> bool:
    """Return whether sessions are numbers or, with ``by_name``, such as ``day1`` or ``pre``."""
    return all(
        not name or name.isdecimal() or (by_name and _VISIT_NAME.fullmatch(name))
        for name in set(sessions)
    )


def add_session_column(table: pd.DataFrame, pool_sessions: bool | None = None) -> pd.DataFrame:
    """Copy ``scenario`` to ``session``, and clear it if pooled: by default, for repeat visits."""
    sessions = table["scenario"]
    is_pooled = are_repeat_visits(sessions.unique()) if pool_sessions is None else pool_sessions
    return table.assign(session=sessions, scenario="" if is_pooled else sessions)


def has_shared_recording(first: StudySummary, second: StudySummary) -> bool:
    """Return whether a recording has the same band power, within 1%, in both studies."""
    channels = [name for name in first.channels if name in second.channels]
    if not channels or first.band_power.shape[2] != second.band_power.shape[2]:
        return False
    left, right = (
        study.windows[["recording", "onset"]].round(3).assign(row=range(len(study.windows)))
        for study in (first, second)
    )
    for _, pairs in left.merge(right, on=["recording", "onset"]).groupby("recording"):
        left_power, right_power = (
            study.band_power[pairs[column]][:, [study.channels.index(name) for name in channels]]
            for study, column in ((first, "row_x"), (second, "row_y"))
        )
        if np.isclose(left_power, right_power, rtol=0.01, atol=0).mean() > 0.75:
            return True
    return False


def summarize_study(
    study: WindowedDataset, embeddings: np.ndarray | None = None, pool_sessions: bool | None = None
) -> StudySummary:
    """Return the summary of an open dataset."""
    return StudySummary(
        **{entry.name: getattr(study, entry.name) for entry in fields(_StudyMetadata)},
        windows=add_session_column(study.windows, pool_sessions),
        ratings=add_session_column(study.ratings, pool_sessions),
        quality=study.quality,
        band_power=study.get_band_power(),
        embeddings=embeddings,
    )


PROVENANCE_FILE = "provenance.json"
_V2_TABLES = ("class_ratios", "hyperparameters")
_TABLES = ("summary", "predictions", "scores", "comparisons", "attention", *_V2_TABLES)
CLASS_RATIO_COLUMNS = [*CELL_COLUMNS, "high_fraction", BINARY.primary_metric]
HYPERPARAMETER_COLUMNS = [*CELL_COLUMNS, "subject", "seed", "parameter", "value"]
_STUDY_TABLES = ("windows", "ratings", "quality")
_DATA_FILES = [f"{name}.csv" for name in _TABLES] + [f"study/{name}.csv" for name in _STUDY_TABLES]
_DATA_FILES += ["study/study.json", "study/arrays.safetensors"]
_TEXT_COLUMNS = frozenset(
    [*CELL_COLUMNS, "other", "metric", "subject", "scenario", "session", "task", "complexity"]
) | {"dataset", "recording", "channel", "bad_channels", "parameter", "value"}


@dataclass(frozen=True)
class Results:
    """The tables and provenance that `benchmark` returns.

    A cell is named by ``model, target, protocol, train_scenario, test_scenario, adapt``; the
    scenarios are empty strings in a study without them. The metrics are ``balanced_accuracy, auc,
    accuracy, f1_macro`` as fractions, or ``spearman, mae`` for a regression. A run with both
    kinds of target has both sets of columns: see `split_by_metrics`. Few-shot learning has a
    protocol ``few-shot-K`` per number of shots, and ``K`` is in the column ``shots`` of
    ``summary``, ``predictions`` and ``scores``. It is 0 under other protocols. Those tables also
    have the name of the ``dataset``.

    Attributes
    ----------
    summary
        A row per cell: ``n_subjects``, each metric's mean over subjects, its ``_sd``, ``_ci_low``
        and ``_ci_high``, ``n_one_class``, ``n_windows`` and ``synthetic``. Three tests of each EEG
        model follow, each with a p-value after Holm's correction and a verdict: ``p_chance`` and
        ``above_chance``; ``p_baselines`` and ``beats_baselines``; ``p_added`` and
        ``adds_to_baselines``. ``added_value``, with its ``_ci_low`` and ``_ci_high``, is the gain
        in the first metric when the model's prediction is averaged with those of the baselines,
        over the best of their mean and each of them. Results of 0.1.0 have only the second test.
    predictions
        A row per cell, seed and test window: ``subject, task, onset, y_true``, ``probability``
        (or the ``predicted`` value), ``run``, ``session``, ``seed`` and ``synthetic``.
    scores
        A row per cell and ``subject``: ``n_windows`` and each metric, averaged over seeds.
    comparisons
        A row per paired test of a cell's model against an ``other``.
    attention
        For the Transformers, a row per cell, ``subject`` and ``channel``: the ``attention`` that
        the channel receives on that subject's held-out windows. It sums to 1 over the channels.
    provenance
        Versions, settings, data digest, seeds, hardware, precision, failures and notes.
    study
        The study without its signals, for the figures.
    class_ratios
        Under ``adapt="session"``, a row per binary cell of a model that uses the recordings and
        per ``high_fraction``: the ``balanced_accuracy`` if that fraction of each test session
        were the high class. It is empty otherwise, and in results of 0.1.0.
    hyperparameters
        A row per cell, test ``subject``, ``seed``, fold and ``parameter`` that the fit chose, with
        its ``value`` as text: the results of searches, and the ``epochs`` of early stopping.
    fingerprints
        Identify the dataset's recordings, for the output rule. Loaded results have none.

    Examples
    --------
    >>> results = Results.load("results")
    >>> results.summary[["model", "target", "balanced_accuracy"]]
    """

    summary: pd.DataFrame
    predictions: pd.DataFrame
    scores: pd.DataFrame
    comparisons: pd.DataFrame
    attention: pd.DataFrame
    provenance: Provenance
    study: StudySummary
    fingerprints: frozenset[str] = field(default=frozenset(), repr=False)
    class_ratios: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=CLASS_RATIO_COLUMNS)
    )
    hyperparameters: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=HYPERPARAMETER_COLUMNS)
    )

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics. The tests use the first."""
        return tuple(self.provenance.settings.task_type.metrics)

    @property
    def failures(self) -> dict[str, str]:
        """The error of each model that failed."""
        return self.provenance.failures

    @property
    def source(self) -> frozenset[str]:
        """The fingerprints that identify the dataset to an `OutputGuard`."""
        return self.fingerprints | {self.provenance.data_digest}

    def split_by_metrics(self) -> list[Results]:
        """Separate the binary targets from the regressions.

        Returns
        -------
        list of Results
            One or two parts, the binary targets first. In each, `metrics` apply to every row.

        Examples
        --------
        >>> tables = [part.summary[list(part.metrics)] for part in results.split_by_metrics()]
        """
        settings = self.provenance.settings
        binary = [name for name in settings.targets if settings.get_task_type(name) is BINARY]
        regressions = [name for name in settings.targets if name not in binary]
        if not binary or not regressions:
            return [self]
        parts = []
        for targets, other_type in (binary, ORDINAL), (regressions, BINARY):
            unused, tables = (*other_type.metrics, other_type.prediction_column), {}
            for name in _TABLES:
                table = getattr(self, name)
                selected = table.loc[
                    table["target"].isin(targets), ~table.columns.str.startswith(unused)
                ]
                tables[name] = selected.reset_index(drop=True)
            changes = {"targets": targets, "as_rated": other_type is BINARY}
            update = {"settings": settings.model_copy(update=changes)}
            parts.append(
                replace(self, **tables, provenance=self.provenance.model_copy(update=update))
            )
        return parts

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write the results. The provenance is written last, and marks them as complete.

        Parameters
        ----------
        folder
            The output directory. It is created if necessary.
        overwrite
            Replace files that were modified, or written by another program or for another dataset.

        Examples
        --------
        >>> benchmark("bids", "logistic").save("results")
        """
        is_same_study = partial(has_shared_recording, self.study)
        self.write_files(create_results_guard(folder, self.source, is_same_study, overwrite))

    def write_files(self, guard: OutputGuard) -> None:
        """Write the results through a guard from `create_results_guard`."""
        (guard.directory / PROVENANCE_FILE).unlink(missing_ok=True)
        tables = {f"study/{name}.csv": getattr(self.study, name) for name in _STUDY_TABLES}
        tables |= {f"{name}.csv": getattr(self, name) for name in reversed(_TABLES)}
        metadata = TypeAdapter(_StudyMetadata).dump_python(self.study, mode="json")
        with guard.write_file("study/study.json") as temporary:
            write_json(temporary, metadata)
        arrays = {"band_power": self.study.band_power, "embeddings": self.study.embeddings}
        with guard.write_file("study/arrays.safetensors") as temporary:
            present = {k: np.ascontiguousarray(v) for k, v in arrays.items() if v is not None}
            temporary.write_bytes(save(present))
        for name, table in tables.items():
            with guard.write_file(name) as temporary:
                write_csv(temporary, table)
        files = {name: hash_file(guard.directory / name) for name in _DATA_FILES}
        provenance = self.provenance.model_copy(update={"files": files, "format_version": 2})
        with guard.write_file(PROVENANCE_FILE) as temporary:
            write_json(temporary, provenance.model_dump(mode="json"))
        guard.remove_stale_files()

    @classmethod
    def load(cls, folder: PathLike) -> Results:
        """Read a results directory.

        Parameters
        ----------
        folder
            A directory that `benchmark` or `save` wrote.

        Returns
        -------
        Results
            The stored results. Tables that were modified or truncated are an error.

        Examples
        --------
        >>> Results.load("results").provenance.seeds
        [0]
        """
        directory = Path(folder).expanduser()
        if not (directory / PROVENANCE_FILE).is_file():
            raise EegdriveError(
                f"{directory} holds no finished benchmark: it has no {PROVENANCE_FILE}. "
                "Run `eegdrive benchmark` with this directory as --out."
            )
        try:
            provenance = Provenance.model_validate_json((directory / PROVENANCE_FILE).read_bytes())
            absent = {f"{k}.csv" for k in _V2_TABLES} if provenance.format_version == 1 else set()
            for name in _DATA_FILES:
                if name not in absent and provenance.files.get(name) != hash_file(directory / name):
                    raise ValueError(f"{name} was modified after it was written")
            paths = {k: directory / f"{k}.csv" for k in _TABLES if f"{k}.csv" not in absent}
            tables: dict[str, Any] = {k: read_csv(path, _TEXT_COLUMNS) for k, path in paths.items()}
            return cls(
                **tables, provenance=provenance, study=_load_study_summary(directory / "study")
            )
        except ValidationError as error:
            raise build_validation_error(f"A JSON file in {directory}", error) from error
        except (ValueError, OSError) as error:
            raise EegdriveError(
                f"The results in {directory} are corrupt ({error}). "
                "Run the same benchmark again with --overwrite: it reuses the finished fits."
            ) from error


def read_provenance(directory: Path) -> Provenance | None:
    """Return the provenance in ``directory``, or None if it has no valid one."""
    try:
        return Provenance.model_validate_json((directory / PROVENANCE_FILE).read_bytes())
    except OSError, ValueError:
        return None


def create_results_guard(
    directory: PathLike,
    source: Collection[str],
    is_same_study: Callable[[StudySummary], bool],
    overwrite: bool,
) -> OutputGuard:
    """Apply the output rule to the result files in ``directory``.

    Parameters
    ----------
    source
        The dataset's fingerprints. If it is empty, the dataset is not checked.
    is_same_study
        Decides from the stored study whether the dataset is the same, where either side has no
        fingerprints: in results of release 0.1.0, and in those that were loaded and saved again.
    """
    directory = Path(directory).expanduser()
    previous, unrecorded = read_provenance(directory), {}
    if previous is not None:
        unrecorded = previous.files | {PROVENANCE_FILE: hash_file(directory / PROVENANCE_FILE)}
    guard = OutputGuard(
        directory,
        [*_DATA_FILES, PROVENANCE_FILE],
        "benchmark",
        overwrite=overwrite,
        unrecorded=unrecorded,
    )
    if previous is not None and source and not overwrite:
        recorded = set(guard.recorded_source)
        is_same = previous.data_digest in source
        if not is_same and (recorded <= {previous.data_digest} or len(source) == 1):
            with suppress(OSError):  # Without the stored study, the dataset is unknown.
                is_same = is_same_study(_load_study_summary(directory / "study"))
            if not is_same:
                path = directory / PROVENANCE_FILE
                raise build_output_error(path, "was written for another dataset")
        source = {*source, *recorded} if is_same else source
    guard.check_source(source)
    return guard


def _load_study_summary(directory: Path) -> StudySummary:
    values = vars(
        TypeAdapter(_StudyMetadata).validate_json((directory / "study.json").read_bytes())
    )
    values |= {name: read_csv(directory / f"{name}.csv", _TEXT_COLUMNS) for name in _STUDY_TABLES}
    values.update(load((directory / "arrays.safetensors").read_bytes()))
    return StudySummary(**values)
