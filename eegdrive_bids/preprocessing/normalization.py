"""Normalization, and which windows of the test subject it may use.

Every window is transformed against a reference: the mean of a statistic over some windows.
``adapt`` selects those windows, in the same way for training and test subjects.

none
    The training subjects' windows.
causal
    The session's preceding windows, starting from the training subjects' reference.
session
    All of the session's windows. The rarer class lies farther from that mean, which would reveal
    the class ratio, so a training window's reference mixes its session's classes in a random ratio.
baseline
    The session's preceding rest recordings, or a first part of the session that is not scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from eegdrive_bids.preprocessing.covariance import (
    apply_oas_shrinkage,
    compute_whitener,
    map_eigenvalues,
)

ADAPTATIONS = ("none", "causal", "session", "baseline")
#: Under ``causal``, the training subjects' reference has the weight of this many windows.
PRIOR_WINDOWS = 3
#: Under ``session``, the fewest windows that give a usable reference.
MIN_SESSION_WINDOWS = 10
#: Under ``baseline``, the fewest windows that give a usable reference.
MIN_BASELINE_WINDOWS = 5
#: The weights of the high class in the references of a training session.
_TRAINING_HIGH_FRACTIONS = np.linspace(0.1, 0.9, 9)


class Normalizer:
    """Transforms windows against a running mean. The base class leaves them unchanged.

    Parameters
    ----------
    reference
        The initial mean of the statistic.
    weight
        The number of windows that ``reference`` represents.
    """

    def __init__(self, reference: np.ndarray | None = None, weight: int = 0) -> None:
        self.reference = np.zeros(1) if reference is None else reference
        self.weight = weight

    def compute_statistics(self, values: np.ndarray) -> np.ndarray:
        """Return the statistic of each of the windows ``values``, shape (windows, ...)."""
        return np.zeros((len(values), 1))

    def fit(self, values: np.ndarray) -> Self:
        """Set the reference from the windows ``values``."""
        self.reference, self.weight = np.zeros(1), 0
        return self.partial_fit(values)

    def partial_fit(self, values: np.ndarray) -> Self:
        """Add the windows ``values`` to the reference."""
        return self.add_statistics(self.compute_statistics(values))

    def add_statistics(self, statistics: np.ndarray) -> Self:
        """Do `partial_fit` with the output of `compute_statistics`, which folds can share."""
        total = self.weight * self.reference + statistics.sum(0)
        self.weight += len(statistics)
        self.reference = total / self.weight
        return self

    def compute_causal_references(self, statistics: np.ndarray) -> np.ndarray:
        """Return the reference before each window, if they were added one at a time."""
        totals = np.concatenate([[self.weight * self.reference], statistics[:-1]]).cumsum(0)
        return (totals.T / (self.weight + np.arange(len(statistics)))).T

    def transform(
        self, values: np.ndarray, references: np.ndarray | None = None, rows: Any = slice(None)
    ) -> np.ndarray:
        """Normalize windows against the reference, or each against one of ``references[rows]``."""
        return self._apply(values, self.reference[None] if references is None else references, rows)

    def _apply(self, values: np.ndarray, references: np.ndarray, rows: Any) -> np.ndarray:
        return values


class ZScoreNormalizer(Normalizer):
    """Z-scores each feature. A constant feature becomes 0."""

    def compute_statistics(self, values: np.ndarray) -> np.ndarray:
        """Return the first two moments, shape (windows, 2, ...)."""
        return np.stack([values, np.square(values, dtype=float)], 1)

    def _apply(self, values: np.ndarray, references: np.ndarray, rows: Any) -> np.ndarray:
        mean, mean_square = references[rows, 0], references[rows, 1]
        variance = mean_square - mean**2
        std = np.sqrt(np.where(variance > 1e-12 * mean_square, variance, np.inf))
        return ((values - mean) / std).astype(np.float32)


class CovarianceNormalizer(Normalizer):
    """Recenters covariance matrices at their log-Euclidean mean."""

    def compute_statistics(self, values: np.ndarray) -> np.ndarray:
        """Return the matrix logarithms."""
        return map_eigenvalues(np.log, values)

    def _apply(self, values: np.ndarray, references: np.ndarray, rows: Any) -> np.ndarray:
        whitener = compute_whitener(references)[rows]
        return whitener @ values @ whitener


class LogCovarianceNormalizer(CovarianceNormalizer):
    """Recenters covariance matrices, and returns their matrix logarithms."""

    def _apply(self, values: np.ndarray, references: np.ndarray, rows: Any) -> np.ndarray:
        return map_eigenvalues(np.log, super()._apply(values, references, rows))


class SignalNormalizer(Normalizer):
    """Whitens signals (windows, channels, samples) by their log-Euclidean mean covariance."""

    def compute_statistics(self, values: np.ndarray) -> np.ndarray:
        """Return the matrix logarithm of each window's OAS-shrunk covariance."""
        covariances = np.stack([np.atleast_2d(np.cov(window, bias=True)) for window in values])
        return map_eigenvalues(np.log, apply_oas_shrinkage(covariances, values.shape[-1]))

    def _apply(self, values: np.ndarray, references: np.ndarray, rows: Any) -> np.ndarray:
        return compute_whitener(references).astype(np.float32)[rows] @ values


_NORMALIZERS: dict[str, type[Normalizer]] = {
    "band_power": ZScoreNormalizer,
    "log_band_power": ZScoreNormalizer,
    "artifacts": ZScoreNormalizer,
    "descriptors": ZScoreNormalizer,
    "time": ZScoreNormalizer,
    "covariances": CovarianceNormalizer,
    "log_covariances": LogCovarianceNormalizer,
    "raw": SignalNormalizer,
}


@dataclass(frozen=True)
class Inputs:
    """One type of input for all windows, with everything precomputed that no fold affects.

    Attributes
    ----------
    values
        Shape (windows, ...), in time order within each session.
    sessions
        The session number of each window, from 0.
    statistics
        The normalizer's statistic of each window, or None if ``values`` are already normalized.
    session_references
        Under ``session``, the reference of each session. Under ``baseline``, that of each
        recording, which ``sessions`` then numbers.
    class_references
        From `assign_labels`: that of each session's low and high class, shape (sessions, 2, ...).
    high_fractions
        From `assign_labels`: the weight of the high class in each window's training reference.
        It is NaN for a window without a label, or in a session with one class.
    training_values
        From `assign_labels`: the windows normalized against those references, unless they are raw.
    """

    input_type: str
    adapt: str
    values: np.ndarray
    sessions: np.ndarray
    statistics: np.ndarray | None = None
    session_references: np.ndarray | None = None
    class_references: np.ndarray | None = None
    high_fractions: np.ndarray | None = None
    training_values: np.ndarray | None = None

    def assign_labels(self, indices: np.ndarray, y: np.ndarray) -> Self:
        """Return the inputs for a target that has the values ``y`` at ``indices``.

        Only ``session`` uses them. A session's high class is its windows above its mean ``y``.
        """
        if self.statistics is None or self.session_references is None:
            return self
        references = np.stack([self.session_references] * 2, 1)
        fractions = np.full(len(self.values), np.nan)
        for session in np.unique(self.sessions[indices]):
            members, labels = (array[self.sessions[indices] == session] for array in (indices, y))
            generator = np.random.default_rng(len(members))
            for label in (0, 1) if np.ptp(labels) else ():
                windows = members[(labels > labels.mean()) == label]
                references[session, label] = self.statistics[windows].mean(0)
                # Evenly spaced quantiles give both classes the same distribution of references.
                quantiles = (generator.permutation(len(windows)) + 0.5) / len(windows)
                choices = (quantiles * len(_TRAINING_HIGH_FRACTIONS)).astype(int)
                fractions[windows] = _TRAINING_HIGH_FRACTIONS[choices]
        labeled = replace(self, class_references=references, high_fractions=fractions)
        if self.input_type == "raw":
            return labeled
        values = labeled.transform_training(np.arange(len(fractions)), self.create_normalizer())
        return replace(labeled, training_values=values, statistics=None)

    def get_trainable_mask(self, indices: np.ndarray) -> np.ndarray:
        """Mask out the sessions with one class: they are centered whichever class that is."""
        if self.high_fractions is None:
            return np.ones(len(indices), bool)
        return ~np.isnan(self.high_fractions[indices])

    def create_normalizer(self, reference: np.ndarray | None = None) -> Normalizer:
        """Return the normalizer of these inputs, optionally with a stored ``reference``."""
        is_normalized = self.statistics is None and self.session_references is None
        return (Normalizer if is_normalized else _NORMALIZERS[self.input_type])(reference)

    def fit_normalizer(self, train_indices: np.ndarray) -> Normalizer:
        """Return the normalizer, fitted on the training windows."""
        if self.statistics is None or self.adapt == "session":
            return self.create_normalizer()
        return self.create_normalizer().add_statistics(self.statistics[train_indices])

    def transform(self, indices: np.ndarray, normalizer: Normalizer) -> Any:
        """Return the normalized windows at ``indices``. Raw windows are read when indexed."""
        if self.session_references is not None:
            references, rows = self.session_references, self.sessions[indices]
        elif self.statistics is not None and self.adapt == "causal":
            references, rows = self._compute_causal(indices, normalizer), np.arange(len(indices))
        else:
            references, rows = normalizer.reference[None], np.zeros(len(indices), int)
        return self._normalize(indices, normalizer, references, rows)

    def transform_training(self, indices: np.ndarray, normalizer: Normalizer) -> Any:
        """Do `transform` for training windows."""
        if self.training_values is not None:
            return self.training_values[indices]
        if self.high_fractions is None:
            return self.transform(indices, normalizer)
        fractions = np.nan_to_num(self.high_fractions[indices])
        return self.transform_at_ratio(indices, normalizer, fractions)

    def transform_at_ratio(
        self, indices: np.ndarray, normalizer: Normalizer, high_fraction: float | np.ndarray
    ) -> Any:
        """Do `transform` as if ``high_fraction`` of each window's session were the high class."""
        assert self.class_references is not None
        keys = np.stack(np.broadcast_arrays(self.sessions[indices], high_fraction))
        (sessions, fractions), rows = np.unique(keys, axis=1, return_inverse=True)
        low, high = self.class_references[sessions.astype(int)].swapaxes(0, 1)
        return self._normalize(indices, normalizer, low + ((high - low).T * fractions).T, rows)

    def _normalize(
        self, indices: np.ndarray, normalizer: Normalizer, references: np.ndarray, rows: np.ndarray
    ) -> Any:
        windows = _LazyWindows(self.values, indices, normalizer, references, rows)
        return windows if self.input_type == "raw" else windows[:]

    def _compute_causal(self, indices: np.ndarray, normalizer: Normalizer) -> np.ndarray:
        assert self.statistics is not None
        references = np.empty((len(indices), *self.statistics.shape[1:]))
        prior, sessions = Normalizer(normalizer.reference, PRIOR_WINDOWS), self.sessions[indices]
        for session in np.unique(sessions):
            members, mask = np.flatnonzero(self.sessions == session), sessions == session
            causal = prior.compute_causal_references(self.statistics[members])
            references[mask] = causal[members.searchsorted(indices[mask])]
        return references


@dataclass(frozen=True)
class _LazyWindows:
    values: np.ndarray
    indices: np.ndarray
    normalizer: Normalizer
    references: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: slice | np.ndarray) -> np.ndarray:
        used, rows = np.unique(self.rows[key], return_inverse=True)
        values = np.asarray(self.values[self.indices[key]])
        # A single reference is broadcast, not copied.
        return self.normalizer.transform(
            values, self.references[used], rows if len(used) > 1 else [0]
        )


def prepare_inputs(input_type: str, values: np.ndarray, adapt: str, sessions: np.ndarray) -> Inputs:
    """Prepare ``values`` (windows, ...), which are in time order within each of ``sessions``."""
    normalizer = _NORMALIZERS.get(input_type, Normalizer)()
    sessions = np.unique(sessions, return_inverse=True)[1]
    # Without adaptation only z-scoring applies. Signals and covariances keep their units.
    if input_type not in _NORMALIZERS or (
        adapt == "none" and not isinstance(normalizer, ZScoreNormalizer)
    ):
        values = map_eigenvalues(np.log, values) if input_type == "log_covariances" else values
        return Inputs(input_type, adapt, values, sessions)
    statistics, references = normalizer.compute_statistics(values), None
    if adapt == "session":
        references = np.stack([statistics[sessions == k].mean(0) for k in np.unique(sessions)])
    return Inputs(input_type, adapt, values, sessions, statistics, references)


def prepare_baseline_inputs(
    input_type: str,
    values: np.ndarray,
    recordings: np.ndarray,
    baseline_values: np.ndarray,
    baseline_indices: Sequence[np.ndarray],
) -> Inputs:
    """Prepare ``values`` (windows, ...), whose recordings are numbered by ``recordings``.

    The reference of recording ``k`` is the mean over ``baseline_values[baseline_indices[k]]``.
    """
    statistics = _NORMALIZERS[input_type]().compute_statistics(baseline_values)
    references = np.stack([statistics[indices].mean(0) for indices in baseline_indices])
    if input_type == "artifacts":  # A count that is constant at rest can still predict the label.
        references[:, 1] += np.isclose(references[:, 1], references[:, 0] ** 2, rtol=1e-9)
    return Inputs(input_type, "baseline", values, recordings, session_references=references)
