"""A `WindowedDataset` as braindecode datasets. Importing this module imports torch."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import mne
import numpy as np
import pandas as pd

from eegdrive_bids.core import cache
from eegdrive_bids.core.channels import get_standard_montage, has_positions
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import silence_mne
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.load.targets import RECORDING_COLUMNS
from eegdrive_bids.preprocessing.spectra import Floats

try:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*standard_10", FutureWarning)
        from braindecode.datasets import BaseConcatDataset, EEGWindowsDataset
except (ImportError, OSError, RuntimeError) as error:
    raise EegdriveError(
        f"braindecode cannot be imported ({error}). The usual cause is torch and torchaudio "
        "builds that do not match: run `pip install --force-reinstall torch torchaudio`, with "
        "both from the same source or build."
    ) from error


class _WindowFile:
    """Windows on disk. A memory map would count as memory, and be copied whole to each worker."""

    def __init__(self, path: Path, shape: tuple[int, int, int]) -> None:
        self.path, self.shape = path, shape
        cache.pin_entry(path, self)

    def __getitem__(self, row: int) -> Floats:
        if row == 0:  # Once per epoch, which tells other processes that the entry is in use.
            cache.mark_used(self.path)
        window = np.empty(self.shape[1:], np.float32)
        with suppress(FileNotFoundError), self.path.open("rb") as stream:
            stream.seek(row * window.nbytes)
            if stream.readinto(window.data) == window.nbytes:
                return window
        raise EegdriveError(f"{self.path} was changed or deleted. Load the dataset again.")


class _ConcatenatedRaw(mne.io.BaseRaw):
    """Concatenated windows as a lazy Raw, which is how braindecode stores them.

    ``_read_segment_file`` with ``_raw_extras`` is MNE's documented, and only, way to be lazy.
    """

    def __init__(self, windows: Floats | _WindowFile, info: mne.Info) -> None:
        count, _, length = windows.shape
        super().__init__(info, last_samps=[count * length - 1], raw_extras=[{"windows": windows}])

    def _read_segment_file(
        self, data: Any, idx: Any, fi: int, start: int, stop: int, cals: Any, mult: Any
    ) -> None:
        windows = self._raw_extras[fi]["windows"]
        first, offset = divmod(start, windows.shape[2])
        samples = np.hstack([windows[row] for row in range(first, -(-stop // windows.shape[2]))])
        segment = samples[idx, offset : offset + stop - start]
        data[:] = segment * cals.reshape(-1, 1) if mult is None else mult @ segment


class RecordingWindows(EEGWindowsDataset):
    """One recording's windows, which are served without MNE until ``raw`` is accessed.

    Until then, braindecode takes the channels and rate from a ``placeholder`` that all share.
    """

    def __init__(
        self,
        windows: Floats | _WindowFile,
        placeholder: mne.io.BaseRaw,
        metadata: pd.DataFrame,
        description: pd.Series,
    ) -> None:
        super().__init__(placeholder, metadata, description)
        self.window_kwargs: list[Any] = []  # braindecode needs it to load a saved dataset.
        self._source: Floats | _WindowFile | None = windows

    @property
    def raw(self) -> mne.io.BaseRaw:
        """The concatenated windows."""
        if self._source is not None:
            with silence_mne():
                self.raw = _ConcatenatedRaw(self._source, super().raw.info.copy())
        return super().raw

    @raw.setter
    def raw(self, raw: mne.io.BaseRaw) -> None:
        EEGWindowsDataset.raw.fset(self, raw)
        self._source = None  # From now on, preprocessing may change the Raw.

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if self._source is None or self.return_ch_pos:
            return super().__getitem__(index)
        crop = self.crop_inds[index].tolist()
        window = np.require(self._source[crop[1] // self._source.shape[2]], requirements="O")
        return self.transform(window) if self.transform else window, self.y[index], crop


def build_feature_dataset(
    dataset: WindowedDataset, y: np.ndarray, labeled_mask: np.ndarray
) -> BaseConcatDataset:
    """Serve band power in µV², shape (channels, bands). The arrays come from ``get_y``."""
    power, rows = dataset.get_band_power(), dataset.windows.groupby("recording").indices
    sources = {name: power[indices] for name, indices in rows.items()}
    assert dataset.settings.window_seconds
    sfreq = power.shape[2] / dataset.settings.window_seconds
    return _concatenate_recordings(dataset, sources, sfreq, y, labeled_mask)


def build_window_dataset(
    dataset: WindowedDataset, y: np.ndarray, labeled_mask: np.ndarray, sfreq: float | None
) -> BaseConcatDataset:
    """Serve filtered EEG in µV from the cache, shape (channels, samples)."""
    counts = dataset.windows["recording"].value_counts().to_dict()
    sources = {
        name: _WindowFile(path, (counts[name], len(dataset.channels), length))
        for name, (path, length) in dataset.get_signal_files(sfreq).items()
    }
    return _concatenate_recordings(dataset, sources, sfreq or dataset.sfreq, y, labeled_mask)


def _concatenate_recordings(
    dataset: WindowedDataset,
    sources: Mapping[str, Floats | _WindowFile],
    sfreq: float,
    y: np.ndarray,
    labeled_mask: np.ndarray,
) -> BaseConcatDataset:
    with silence_mne():
        info = mne.create_info(list(dataset.channels), sfreq, "eeg")
        if has_positions(dataset.channels):
            info.set_montage(get_standard_montage())
        placeholder = _ConcatenatedRaw(np.zeros((1, len(dataset.channels), 1), np.float32), info)
    table, length = dataset.windows, next(iter(sources.values())).shape[2]
    starts = table.groupby("recording").cumcount() * length
    targets = y.tolist() if y.ndim == 1 and y.dtype == np.int64 else list(y)
    metadata = table.drop(columns=RECORDING_COLUMNS).assign(
        i_window_in_trial=table.groupby("interval").cumcount(),
        i_start_in_trial=starts,
        i_stop_in_trial=starts + length,
        target=targets,
    )
    descriptions = table[RECORDING_COLUMNS].to_numpy()
    datasets = []
    for name, rows in table.groupby("recording", sort=False).indices.items():
        if labeled_rows := rows[labeled_mask[rows]].tolist():
            description = pd.Series(descriptions[rows[0]], RECORDING_COLUMNS)
            window_metadata = metadata.take(labeled_rows).reset_index(drop=True)
            windows = RecordingWindows(sources[name], placeholder, window_metadata, description)
            windows.y = [targets[row] for row in labeled_rows]  # pandas would widen float32.
            datasets.append(windows)
    return BaseConcatDataset(datasets)
