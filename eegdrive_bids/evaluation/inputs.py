"""The model inputs of a dataset, with EEG and without."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_arrays
from eegdrive_bids.evaluation.calibration import select_calibration
from eegdrive_bids.evaluation.results import add_session_column
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.preprocessing.inputs import INPUT_TYPES, compute_input
from eegdrive_bids.preprocessing.normalization import (
    Inputs,
    prepare_baseline_inputs,
    prepare_inputs,
)

#: The inputs that come from the recordings. ``adapt`` applies to them, and only to them.
RECORDED_INPUT_TYPES = (*INPUT_TYPES, "artifacts")


class DatasetInputs:
    """A dataset's inputs under one ``adapt``. Each type is prepared once, on first use.

    Under ``baseline``, a window without a reference has no label in ``windows``.
    """

    def __init__(
        self,
        dataset: WindowedDataset,
        adapt: str,
        pool_sessions: bool | None = None,
        baseline_seconds: float | None = None,
    ) -> None:
        if adapt == "causal" and dataset.fixed_order:
            raise EegdriveError(
                f"The conditions of {', '.join(dataset.fixed_order)} always come in one order, so "
                "under adapt='causal' the length of the history would reveal the label. Use "
                "adapt='none' or adapt='session'."
            )
        self.dataset, self._adapt = dataset, adapt
        self.windows = add_session_column(dataset.windows, pool_sessions)
        self.calibration = None
        if adapt == "baseline":
            self.calibration = select_calibration(dataset, baseline_seconds)
            self.windows.loc[self.calibration.recordings < 0, list(dataset.targets)] = np.nan
        self._cache: dict[tuple[str, float | None], tuple[Inputs, str]] = {}

    def prepare(self, input_type: str, raw_sfreq: float | None) -> tuple[Inputs, str]:
        """Return the inputs of one type, and a digest of their values and adaptation."""
        if (key := (input_type, raw_sfreq)) not in self._cache:
            self._cache[key] = self._compute_inputs(*key)
        return self._cache[key]

    def _compute_inputs(self, input_type: str, raw_sfreq: float | None) -> tuple[Inputs, str]:
        dataset = self.dataset
        if input_type in RECORDED_INPUT_TYPES:
            adapt = self._adapt
            values = compute_input(input_type, dataset, dataset.settings, dataset.sfreq, raw_sfreq)
            if self.calibration:
                source, indices, recordings = self.calibration
                arguments = source, source.settings, source.sfreq, raw_sfreq
                baseline = values if source is dataset else compute_input(input_type, *arguments)
                inputs = prepare_baseline_inputs(
                    input_type, values, recordings.clip(0), baseline, indices
                )
                assert inputs.session_references is not None
                digest = hash_arrays(values, recordings, inputs.session_references)
                return inputs, f"{input_type} {adapt} {digest}"
        else:
            adapt, values = "none", compute_baseline_input(input_type, self.windows)
        sessions = number_sessions(self.windows, adapt)
        inputs, arrays = prepare_inputs(input_type, values, adapt, sessions), [values, sessions]
        if inputs.session_references is not None and (whole := self._whole_recordings):
            references = self._compute_session_references(whole, inputs, raw_sfreq)
            inputs = replace(inputs, session_references=references)
            arrays.append(references)
        return inputs, f"{input_type} {adapt} {hash_arrays(*arrays)}"

    @cached_property
    def _whole_recordings(self) -> WindowedDataset | None:
        """The windows that `predict` cuts from the labeled recordings, if the labels omit some."""
        dataset = self.dataset
        quality = dataset.quality[dataset.quality["windows"] > 0]
        whole_counts = (quality["minutes"] * 60).round(6) // dataset.settings.window_seconds
        if (whole_counts <= quality["windows"] + quality["windows_left_out"]).all():
            return None
        names = set(dataset.windows["recording"])
        recordings = [
            recording for recording in dataset.index.recordings if recording.name in names
        ]
        return dataset.open_whole_recordings(recordings)

    def _compute_session_references(
        self, whole: WindowedDataset, inputs: Inputs, raw_sfreq: float | None
    ) -> np.ndarray:
        assert inputs.session_references is not None
        values = compute_input(inputs.input_type, whole, whole.settings, whole.sfreq, raw_sfreq)
        numbers = dict(zip(self.windows["recording"], inputs.sessions, strict=True))
        sessions = whole.windows["recording"].map(numbers).to_numpy()
        whole_inputs = prepare_inputs(inputs.input_type, values, "session", sessions)
        references = inputs.session_references.copy()
        references[np.unique(sessions)] = whole_inputs.session_references
        return references


def compute_baseline_input(input_type: str, windows: pd.DataFrame) -> np.ndarray:
    """Return the input of a model without EEG, shape (windows, columns)."""
    if input_type == "time":
        # If the order of drives is unknown, only the time since the drive's start is available.
        column = "drive_time" if windows["session_time"].isna().any() else "session_time"
        return windows[[column]].to_numpy(float)
    if input_type == "complexity":
        return pd.get_dummies(windows["complexity"]).to_numpy(float)
    return np.zeros((len(windows), 1))


def number_sessions(windows: pd.DataFrame, adapt: str) -> np.ndarray:
    """Number the groups of windows that ``adapt`` may pool, shape (windows,).

    Under ``causal``, each drive of unknown order is its own group, because any other may be later.
    """
    keys = windows[["subject", "session"]].assign(task="")
    if adapt == "causal":
        is_unordered = windows["session_time"].isna().groupby([keys["subject"], keys["session"]])
        keys["task"] = windows["task"].where(is_unordered.transform("any"), "")
    return keys.groupby(list(keys)).ngroup().to_numpy()
