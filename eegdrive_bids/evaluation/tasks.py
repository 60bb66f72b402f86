"""Prediction tasks, and the protocols and baselines that a dataset's design permits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_arrays, hash_json
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.evaluation.fitting import FitRequest
from eegdrive_bids.evaluation.metrics import BINARY, TaskType
from eegdrive_bids.evaluation.protocols import (
    CROSS_SESSION_PROTOCOLS,
    IS_TRAINING,
    PROTOCOLS,
    Fold,
    describe_requirement,
    get_shot_count,
    split_few_shot,
)
from eegdrive_bids.evaluation.results import are_repeat_visits
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.load.targets import TASK
from eegdrive_bids.models.registry import BASELINES
from eegdrive_bids.preprocessing.normalization import Inputs


class PredictionTask:
    """The labeled windows of one target, and their cross-validation folds.

    Attributes
    ----------
    windows
        The metadata of the windows that have a rating, indexed by their position in the dataset.
    y_true
        The class, rating or measurement of each of ``windows``.
    """

    def __init__(
        self,
        target: str,
        scale: Scale,
        task_type: TaskType,
        windows: pd.DataFrame,
        max_shots: int = 0,
        has_fixed_order: bool = False,
    ) -> None:
        self.target, self.scale, self.task_type = target, scale, task_type
        self._max_shots, self._has_fixed_order = max_shots, has_fixed_order
        self.windows = windows[windows[target].notna()]
        self.y_true = task_type.encode(scale, self.windows[target].to_numpy())
        self._groups = pd.factorize(self.windows["subject"], sort=True)[0]
        self._positions = self.windows.index.to_numpy()
        self.label_digest = hash_arrays(self._positions, self.y_true)
        self._folds: dict[str, list[tuple[Fold, str]]] = {}

    def check_class_count(self, adapt: str = "none") -> None:
        """Raise an error if the label is constant, or under ``session`` constant per session."""
        if len(np.unique(self.y_true)) < 2:
            ratings = ", ".join(f"{x:g}" for x in sorted(self.windows[self.target].unique()))
            raise EegdriveError(
                f"{self.target} has only one class: the usable windows have the ratings "
                f"[{ratings}], and high_from={self.scale.high_from}. Choose another target or "
                "threshold."
            )
        if IS_TRAINING in self.windows:
            counts = pd.Series(self.y_true).groupby(self.windows[IS_TRAINING].to_numpy()).nunique()
            for is_training, role in (False, "test dataset"), (True, "training datasets"):
                if counts.get(is_training, 0) < 2:
                    raise EegdriveError(
                        f"{self.target} has fewer than two classes in the {role}. Choose another "
                        "target or dataset."
                    )
        if adapt == "session" and self.is_constant_within("subject", "session"):
            raise EegdriveError(
                f"{self.target} has one value in each session, and adapt='session' removes the "
                "differences between sessions. Use adapt='none'."
            )

    def is_constant_within(self, *columns: str) -> bool:
        """Return whether the windows that are equal in ``columns`` always have the same label."""
        labels = pd.Series(self.y_true, self.windows.index)
        return bool(labels.groupby([self.windows[name] for name in columns]).nunique().max() == 1)

    def label_inputs(self, inputs: Inputs) -> Inputs:
        """Return ``inputs`` with this target's references: see `Inputs.assign_labels`."""
        return inputs.assign_labels(self._positions, self.y_true)

    def get_folds(self, protocol: str) -> list[tuple[Fold, str]]:
        """Return each fold with the digest of its fit. Equal training sets have equal digests."""
        if protocol not in self._folds:
            self._folds[protocol] = [(fold, self._hash_fit(fold)) for fold in self._split(protocol)]
        return self._folds[protocol]

    def build_request(self, fold: Fold, seed: int) -> FitRequest:
        """Return the fit of ``fold``. It contains no label of a window that it predicts."""
        indices, (minimum, maximum) = fold.fit_indices, self._get_range(fold)
        return FitRequest(
            train_indices=self._positions[indices],
            y=(self.y_true[indices] - minimum) / (maximum - minimum or 1),
            groups=self._groups[indices],
            predict_indices=self._positions[self.get_predict_indices(fold)],
            seed=seed,
            target_range=(minimum, maximum),
            task_type=self.task_type.name,
        )

    def get_predict_indices(self, fold: Fold) -> np.ndarray:
        """Return the sorted test indices of all folds that have the training set of ``fold``."""
        return self._predict_indices.get(hash_arrays(fold.fit_indices), fold.test_indices)

    def decode(self, fold: Fold, predictions: np.ndarray) -> np.ndarray:
        """Map the predictions of the fit of ``fold`` from [0, 1] to the units of ``y_true``."""
        minimum, maximum = self._get_range(fold)
        return minimum + (maximum - minimum) * predictions

    def _split(self, protocol: str) -> Iterable[Fold]:
        # In a fixed order, a subject's own labels teach a model only the time or the recording.
        if self._has_fixed_order and protocol not in CROSS_SESSION_PROTOCOLS:
            return ()
        if (shots := get_shot_count(protocol)) is None:
            return PROTOCOLS[protocol](self.windows)
        if self.task_type is not BINARY:
            return ()
        return split_few_shot(self.windows, self.y_true, shots, self._max_shots)

    def _get_range(self, fold: Fold) -> tuple[float, float]:
        return self.task_type.get_range(self.scale, self.y_true[fold.fit_indices])

    @cached_property
    def _predict_indices(self) -> dict[str, np.ndarray]:
        # Over every protocol, so that a later run with another protocol can reuse a stored fit.
        test_indices = defaultdict(list)
        for split in CROSS_SESSION_PROTOCOLS.values():
            for fold in split(self.windows):
                test_indices[hash_arrays(fold.fit_indices)].append(fold.test_indices)
        return {key: np.unique(np.concatenate(arrays)) for key, arrays in test_indices.items()}

    def _hash_fit(self, fold: Fold) -> str:
        request = self.build_request(fold, 0)
        arrays = request.train_indices, request.y, request.groups, request.predict_indices
        return hash_json([hash_arrays(*arrays), request.target_range, request.task_type])


def should_pool_sessions(dataset: WindowedDataset, protocols: Collection[str]) -> bool:
    """Return whether the sessions are repeat visits, or are the classes of a target."""
    sessions = dataset.windows["scenario"]
    labels = dataset.windows[list(dataset.targets)]
    is_session = (labels.groupby(sessions).nunique().max() == 1) & (labels.nunique() > 1)
    by_name = not any(name.startswith("cross-scenario") for name in protocols)
    return are_repeat_visits(sessions.unique(), by_name) or bool(is_session.any())


def select_tasks(
    tasks: Sequence[PredictionTask], adapt: str, is_explicit: bool, notes: list[str]
) -> list[PredictionTask]:
    """Omit the tasks with one class, with a note. If ``is_explicit``, that is an error."""
    selected, errors = [], []
    for task in tasks:
        try:
            task.check_class_count(adapt)
            selected.append(task)
        except EegdriveError as error:
            errors.append(error)
    if errors and (is_explicit or not selected):
        raise errors[0]
    notes += [f"Left out: {error}" for error in errors]
    return selected


def select_experiments(
    experiments: Mapping[str, Sequence[str]],
    tasks: Sequence[PredictionTask],
    is_explicit: bool,
    notes: list[str],
) -> dict[str, list[str]]:
    """Omit the protocols that have no fold, with a note. If ``is_explicit``, that is an error."""
    requested = dict.fromkeys(name for protocols in experiments.values() for name in protocols)
    omitted = [name for name in requested if not any(task.get_folds(name) for task in tasks)]
    for name in omitted:
        message = (
            f"The protocol {name} needs {describe_requirement(name)}, which the dataset lacks."
        )
        if is_explicit or len(omitted) == len(requested):
            raise EegdriveError(message)
        notes.append(f"Left out: {message}")
    notes += [
        f"Left out: {task.target} under {name}, which needs {describe_requirement(name)}."
        for name in requested
        for task in tasks
        if name not in omitted and not task.get_folds(name)
    ]
    return {
        model: remaining
        for model, protocols in experiments.items()
        if (remaining := [name for name in protocols if name not in omitted])
    }


def select_baselines(
    dataset: WindowedDataset, tasks: Sequence[PredictionTask], notes: list[str]
) -> dict[str, list[str]]:
    """Return the baselines that the design permits, each with the targets that it applies to."""
    notes += [
        f"The conditions of {target} always come in one order, so anything that drifts with time "
        "or differs between recordings is confounded with them. Elapsed time would be a perfect "
        "baseline, and is left out."
        for target in dataset.fixed_order
    ]
    has_time, has_levels = dataset.windows[["drive_time", "complexity"]].nunique() > 1
    if has_levels and any(IS_TRAINING in task.windows for task in tasks):
        has_levels = False
        notes.append("Left out: the baseline complexity, whose levels differ between datasets.")
    baselines = defaultdict(list)
    for task in tasks:
        conditions = dict.fromkeys(task.task_type.trivial_baselines, True) | {
            "time-on-task": has_time and task.target not in dataset.fixed_order,
            # A drive's complexity is its task, so it would be the label of a target of tasks.
            "complexity": has_levels and not task.target.startswith(f"{TASK}="),
            "artifacts": True,
        }
        for name in compress(conditions, conditions.values()):
            baselines[name].append(task.target)
    return {name: baselines[name] for name in BASELINES if name in baselines}
