"""Measure the signal quality of each channel as recorded, before filtering and interpolation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from eegdrive_bids.core.parallel import map_in_threads
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.load.recordings import RecordingFeatures
from eegdrive_bids.preprocessing.artifacts import ARTIFACT_MEASURES, MUSCLE_BAND

#: The spectrum is the mean of at most this many segments, without the most powerful quarter.
SEGMENT_COUNT, SEGMENT_SECONDS = 30, 2.0
#: In Hz.
AMPLITUDE_BAND, _LINE_FREQUENCIES, _LINE_RADIUS, _MAX_FREQUENCY = (1.0, 45.0), (50, 60), 1.0, 100.0
_FREQUENCIES = np.arange(1, _MAX_FREQUENCY, 1 / SEGMENT_SECONDS)


@dataclass(frozen=True)
class SignalQuality:
    """The result of `measure_quality`.

    Attributes
    ----------
    channels : DataFrame
        A row per recording and channel, worst first. `assess_quality` lists its columns.
    spectra : DataFrame
        The density in µV²/Hz for each row of ``channels``, with a column per frequency in Hz.
    windows : DataFrame
        The `ARTIFACT_MEASURES` of each row of `WindowedDataset.candidates`, NaN if it is dropped.
    """

    channels: pd.DataFrame
    spectra: pd.DataFrame
    windows: pd.DataFrame


def measure_quality(dataset: WindowedDataset, jobs: int | None) -> SignalQuality:
    """Measure every recording of ``dataset`` that has labels, even if no window is usable."""
    features = dataset.recording_features
    densities = map_in_threads(_estimate_density, features, "Measuring quality", jobs)
    spectra = pd.DataFrame(np.concatenate(densities), columns=_FREQUENCIES)
    spectra = spectra.loc[:, dataset.sfreq / 2 > _FREQUENCIES]
    table = pd.concat([_tabulate_recording(f, dataset) for f in features], ignore_index=True)
    frequencies = spectra.columns.to_numpy(float)
    is_line = [np.abs(frequencies - line) <= _LINE_RADIUS for line in _LINE_FREQUENCIES]

    def sum_power(mask: np.ndarray) -> pd.Series:
        return spectra.loc[:, mask].sum(axis=1, min_count=1) / SEGMENT_SECONDS

    def select_band(low: float, high: float) -> np.ndarray:
        return (frequencies >= low) & (frequencies < high) & ~np.any(is_line, axis=0)

    table["amplitude_uv"] = np.sqrt(sum_power(select_band(*AMPLITUDE_BAND)))
    table["line_noise_uv"] = np.sqrt(np.fmax(*map(sum_power, is_line)))
    table["muscle_uv2"] = sum_power(select_band(*MUSCLE_BAND))
    is_bad = table["status"] == "bad"
    usable_fraction = table["windows"] / (table["windows"] + table["windows_left_out"])
    ranks = pd.DataFrame(
        {
            "lost": 1 - usable_fraction * (~is_bad).groupby(table["recording"]).transform("mean"),
            "max_amplitude": table.groupby("recording")["amplitude_uv"].transform("max"),
            "recording": table["recording"],
            "is_bad": is_bad,
            "amplitude": table["amplitude_uv"],
        }
    )
    order = ranks.sort_values(list(ranks), ascending=False).index
    candidates = dataset.candidates
    artifacts = pd.DataFrame(
        np.concatenate([f.arrays["artifacts"] for f in features], dtype=float),
        candidates.index[candidates["reason"] == ""],
        ARTIFACT_MEASURES,
    )
    table, spectra = (rows.loc[order].reset_index(drop=True) for rows in (table, spectra))
    return SignalQuality(table, spectra, artifacts.reindex(candidates.index))


def _tabulate_recording(features: RecordingFeatures, dataset: WindowedDataset) -> pd.DataFrame:
    recording, arrays = features.recording, features.arrays
    statuses = dict.fromkeys(features.shared_bad_channels, "interpolated")
    statuses |= dict.fromkeys(arrays["bad_channels"].tolist(), "bad")
    means = pd.DataFrame(arrays["artifacts"].astype(float), columns=ARTIFACT_MEASURES).mean()
    reasons = pd.Series(arrays["drop_log"][~features.valid_mask]).value_counts()
    return pd.DataFrame(
        {
            "subject": recording.subject,
            "scenario": recording.scenario,
            "recording": recording.name,
            "channel": dataset.channels,
            "status": [statuses.get(name, "good") for name in dataset.channels],
            "windows": features.window_count,
            "windows_left_out": reasons.sum(),
            "reasons": ", ".join(f"{reason}: {count}" for reason, count in reasons.items()),
            "unit_factor": float(arrays["unit_factor"]),
            "blinks_per_minute": means["blink_rate"],
            "motion": np.exp(means["motion"] / 2),
        }
    )


def _estimate_density(features: RecordingFeatures) -> np.ndarray:
    """Return the typical density in µV²/Hz at `_FREQUENCIES`, shape (channels, frequencies)."""
    from scipy.signal import periodogram

    header = features.header
    length = min(round(SEGMENT_SECONDS * header.sfreq), header.sample_count)
    count = min(SEGMENT_COUNT, header.sample_count // length)
    starts = np.linspace(0, header.sample_count - length, count, dtype=int)
    segments = features.read_segments(starts, length) * (1e6 * features.arrays["unit_factor"])
    segments[~np.isfinite(segments).all(axis=-1)] = 0.0
    frequencies, density = periodogram(segments, header.sfreq, "hann")
    power = density.sum(axis=-1, keepdims=True)
    typical = density.mean(axis=0, where=power <= np.quantile(power, 0.75, axis=0))
    return np.array([np.interp(_FREQUENCIES, frequencies, row) for row in typical])
