"""Task types: the target encoding, metrics and trivial baseline of each type of prediction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from eegdrive_bids.core.scales import Scale

#: The columns that identify a cell of the results.
CELL_COLUMNS = ["model", "target", "protocol", "train_scenario", "test_scenario", "adapt"]
#: A window is classified as high if its probability exceeds this.
THRESHOLD = 0.5


@dataclass(frozen=True)
class TaskType:
    """How a target is encoded and scored.

    Attributes
    ----------
    name
        Its key in `TASK_TYPES`, which results and bundles store.
    encode
        Maps a scale and its ratings to ``y_true``.
    get_range
        Maps a scale and the training set's ``y_true`` to the range that models get as [0, 1].
    prediction_column
        The column of ``predictions.csv`` that holds a prediction, in the units of ``y_true``.
    metrics
        The range of each metric by name. The statistical tests use the first metric.
    compute_metrics
        Maps ``y_true`` and the predictions, both of shape (windows,), to those metrics.
    chance
        The expected value of the first metric for predictions that are independent of ``y_true``.
    trivial_baselines
        The built-in models that use no input.
    """

    name: str
    encode: Callable[[Scale, np.ndarray], np.ndarray]
    get_range: Callable[[Scale, np.ndarray], tuple[float, float]]
    prediction_column: str
    metrics: dict[str, tuple[float, float]]
    compute_metrics: Callable[[np.ndarray, np.ndarray], tuple[float, ...]]
    chance: float
    trivial_baselines: tuple[str, ...]

    @property
    def primary_metric(self) -> str:
        """The metric that the statistical tests use."""
        return next(iter(self.metrics))


#: The task type of every target, or that of each target by name.
type TaskTypes = TaskType | Mapping[str, TaskType]


def compute_binary_metrics(y_true: np.ndarray, probability: np.ndarray) -> tuple[float, ...]:
    """Return the metrics of `BINARY`. The first two are NaN if ``y_true`` has one class."""
    counts = np.bincount(2 * y_true.astype(int) + (probability > THRESHOLD), minlength=4)
    confusion = counts.reshape(2, 2)
    correct, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    is_present = actual + predicted > 0
    accuracy = correct.sum() / len(y_true)
    f1_macro = np.mean(2 * correct[is_present] / (actual + predicted)[is_present])
    if not actual.all():
        return np.nan, np.nan, accuracy, f1_macro
    u_statistic = rankdata(probability)[y_true == 1].sum() - actual[1] * (actual[1] + 1) / 2
    return np.mean(correct / actual), u_statistic / actual.prod(), accuracy, f1_macro


def compute_ordinal_metrics(y_true: np.ndarray, predicted: np.ndarray) -> tuple[float, ...]:
    """Return the metrics of `ORDINAL` and `CONTINUOUS`.

    The correlation is NaN if ``y_true`` is constant, and otherwise 0 if ``predicted`` is.
    """
    error = np.abs(y_true - predicted).mean()
    if np.ptp(y_true) == 0:
        return np.nan, error
    if np.ptp(predicted) == 0:
        return 0.0, error
    return np.corrcoef(rankdata(y_true), rankdata(predicted))[0, 1], error


BINARY = TaskType(
    name="binary",
    encode=lambda scale, ratings: scale.is_high(ratings).astype(int),
    get_range=lambda scale, y_train: (0, 1),
    prediction_column="probability",
    metrics=dict.fromkeys(["balanced_accuracy", "auc", "accuracy", "f1_macro"], (0, 1)),
    compute_metrics=compute_binary_metrics,
    chance=0.5,
    trivial_baselines=("majority",),
)
ORDINAL = TaskType(
    name="ordinal",
    encode=lambda scale, ratings: ratings.astype(int),
    get_range=lambda scale, y_train: (int(scale.min), int(scale.max)),
    prediction_column="predicted",
    metrics={"spearman": (-1, 1), "mae": (0, np.inf)},
    compute_metrics=compute_ordinal_metrics,
    chance=0.0,
    trivial_baselines=("majority", "median"),
)
CONTINUOUS = replace(
    ORDINAL,
    name="continuous",
    encode=lambda scale, values: values.astype(float),
    get_range=lambda scale, y_train: (float(y_train.min()), float(y_train.max())),
    trivial_baselines=("median",),
)
TASK_TYPES = {task_type.name: task_type for task_type in (BINARY, ORDINAL, CONTINUOUS)}


def select_task_type(scale: Scale, as_rated: bool) -> TaskType:
    """Return `BINARY` if ``scale`` has classes and ``as_rated`` is false, or else a regression."""
    if scale.high_from is not None and not as_rated:
        return BINARY
    return CONTINUOUS if scale.continuous else ORDINAL


def get_task_type(task_types: TaskTypes, target: object) -> TaskType:
    """Return the task type of ``target``."""
    return task_types if isinstance(task_types, TaskType) else task_types[str(target)]


def score_subjects(
    predictions: pd.DataFrame, task_types: TaskTypes, cell_columns: Sequence[str] = CELL_COLUMNS
) -> pd.DataFrame:
    """Return a row per cell and subject: ``n_windows`` and each metric, averaged over seeds."""
    key_columns, rows = [*cell_columns, "subject"], []
    numbers = {
        name: column.to_numpy() for name, column in predictions.select_dtypes("number").items()
    }
    groups = predictions.groupby([*key_columns, "seed"], sort=False).indices
    for keys, indices in sorted(groups.items(), key=lambda group: group[1][0]):
        row = dict(zip(key_columns, keys[:-1], strict=True)) | {"n_windows": len(indices)}
        task_type = get_task_type(task_types, row["target"])
        arguments = (numbers[name][indices] for name in ("y_true", task_type.prediction_column))
        values = task_type.compute_metrics(*arguments)
        rows.append(row | dict(zip(task_type.metrics, values, strict=True)))
    scores = pd.DataFrame(rows).groupby(key_columns, sort=False, as_index=False).mean()
    return scores.astype({"n_windows": int})
