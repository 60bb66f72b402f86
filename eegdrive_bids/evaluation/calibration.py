"""The reference windows of ``adapt="baseline"``: preceding rest, or a session's first part."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.preprocessing.normalization import MIN_BASELINE_WINDOWS


class Calibration(NamedTuple):
    """The reference windows of a dataset's windows.

    Attributes
    ----------
    source
        The dataset that holds the reference windows.
    indices
        For each recording that has a reference, the indices of its windows in ``source``.
    recordings
        For each window, an index into ``indices``, or -1 if no reference precedes the window.
    """

    source: WindowedDataset
    indices: list[np.ndarray]
    recordings: np.ndarray


def select_calibration(dataset: WindowedDataset, baseline_seconds: float | None) -> Calibration:
    """Use the preceding rest recordings, or each session's first ``baseline_seconds`` if given."""
    if baseline_seconds is None:
        source, indices = _select_rest_windows(dataset)
    else:
        source, indices = dataset, _select_first_windows(dataset, baseline_seconds)
    indices = {name: rows for name, rows in indices.items() if len(rows) >= MIN_BASELINE_WINDOWS}
    recordings = pd.Index(list(indices)).get_indexer(pd.Index(dataset.windows["recording"]))
    if baseline_seconds is not None:
        recordings[~(dataset.windows["session_time"] >= baseline_seconds)] = -1
    if (recordings < 0).all():
        raise EegdriveError(
            f"adapt='baseline' needs {MIN_BASELINE_WINDOWS} usable reference windows of "
            f"{dataset.settings.window_seconds:g} s and a later labeled window, in a session whose "
            f"recordings have a known order. {dataset.name!r} has no such session. Change --window "
            "or --baseline-seconds, or use adapt='none'."
        )
    return Calibration(source, list(indices.values()), recordings)


def _select_rest_windows(dataset: WindowedDataset) -> tuple[WindowedDataset, dict[str, np.ndarray]]:
    preceding = dataset.index.find_preceding_baselines()
    baselines = {
        f.recording.name: preceding.get(f.recording, []) for f in dataset.recording_features
    }
    if not (recordings := list(dict.fromkeys(r for group in baselines.values() for r in group))):
        raise EegdriveError(
            f"adapt='baseline' needs unrated rest recordings that precede the labeled ones by the "
            f"order in scans.tsv, and {dataset.name!r} has none. Name them with baselines in "
            "study.toml, or use a first part of each session with --baseline-seconds."
        )
    source = dataset.open_whole_recordings(recordings)
    return source, {
        name: np.flatnonzero(source.windows["recording"].isin([r.name for r in group]))
        for name, group in baselines.items()
    }


def _select_first_windows(dataset: WindowedDataset, seconds: float) -> dict[str, np.ndarray]:
    if dataset.fixed_order:
        raise EegdriveError(
            f"The conditions of {', '.join(dataset.fixed_order)} always come in one order, so the "
            "first part of a session would be a labeled sample of the first condition. Omit "
            "--baseline-seconds."
        )
    windows = dataset.windows
    is_first = (windows["session_time"] + dataset.settings.window_seconds).round(6) <= seconds
    sessions = windows.groupby(["subject", "scenario"]).ngroup()
    return {
        str(name): np.flatnonzero(is_first & (sessions == session))
        for name, session in sessions.groupby(windows["recording"]).first().items()
    }
