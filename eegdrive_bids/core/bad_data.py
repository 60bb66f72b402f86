"""Detect bad channels and bad segments in unfiltered EEG, fast enough for every load.

Valid EEG is never constant, whereas a disconnected electrode, a saturated amplifier and a filled
gap all repeat one value. So detection is a search for constant runs and non-finite samples.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: A channel with at least this fraction of invalid samples is marked bad, and interpolated.
_BAD_CHANNEL_FRACTION = 0.2
#: The shortest invalid constant run in one channel, and in all channels at once.
_MIN_FLAT_SECONDS, _MIN_GAP_SECONDS = 0.2, 0.02
#: Lower bounds for those runs, because coarsely quantized EEG repeats values by chance.
_MIN_FLAT_SAMPLES, _MIN_GAP_SAMPLES = 20, 5
#: Scalp EEG has an RMS of 2 to 200 µV, so a unit that is wrong by a factor of 1000 is outside.
_MIN_RMS_VOLTS, _MAX_RMS_VOLTS = 0.2e-6, 1500e-6
#: A step between adjacent samples is corrupt above this multiple of the median difference between
#: about this many evenly spaced samples of the channel.
_MAX_STEP_RATIO, _PROBE_COUNT = 1000, 200

type Spans = NDArray[np.int64]


class BadData(NamedTuple):
    """The result of `find_bad_data` or `find_corrupt_samples`.

    Attributes
    ----------
    bad_channels : ndarray of bool, shape (channels,)
        The channels that are flat, saturated or not finite for much of the recording.
    bad_segments : ndarray of int, shape (spans, 2)
        Sorted, disjoint ``[start, stop)`` samples in which any other channel is invalid. Outside
        them, the other channels are finite.
    """

    bad_channels: NDArray[np.bool_]
    bad_segments: Spans


def is_plausible_amplitude(rms_volts: float) -> bool:
    """Return whether band-passed scalp EEG can have this RMS."""
    return _MIN_RMS_VOLTS <= rms_volts <= _MAX_RMS_VOLTS


def find_true_spans(mask: NDArray[np.bool_]) -> Spans:
    """Return the ``[start, stop)`` of each run of True in a 1-D mask, shape (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def find_bad_data(data: NDArray[np.floating], sfreq: float) -> BadData:
    """Find flat and saturated channels, and segments with NaN, filled gaps or saturation.

    Parameters
    ----------
    data : ndarray, shape (channels, samples)
        Unfiltered EEG in any unit. Omit other channel types, which may validly be constant.
    sfreq
        The sampling rate in Hz.
    """
    gap_mask = _find_gaps(data, max(round(_MIN_GAP_SECONDS * sfreq), _MIN_GAP_SAMPLES))
    min_length = max(round(_MIN_FLAT_SECONDS * sfreq), _MIN_FLAT_SAMPLES)
    recorded_count = len(gap_mask) - np.count_nonzero(gap_mask)
    bad_channels = np.full(len(data), recorded_count == 0)
    bad_samples = gap_mask.copy()
    for index, channel in enumerate(data):
        if (invalid_mask := _find_invalid_samples(channel, min_length)) is not None:
            invalid_count = np.count_nonzero(invalid_mask & ~gap_mask)
            bad_channels[index] = invalid_count >= _BAD_CHANNEL_FRACTION * recorded_count
            if not bad_channels[index]:
                bad_samples |= invalid_mask
    return BadData(bad_channels, find_true_spans(bad_samples))


def find_corrupt_samples(data: NDArray[np.floating], sfreq: float) -> BadData:
    """Find steps that are far too large for their channel, which a filter would spread.

    The parameters are those of `find_bad_data`. A channel is bad if many of its seconds have one.
    """
    probes = np.nan_to_num(data[:, :: max(1, data.shape[1] // _PROBE_COUNT)])
    limits = _MAX_STEP_RATIO * np.median(np.abs(np.diff(probes)), axis=1)
    bad_channels, bad_samples = np.zeros(len(data), bool), np.zeros(data.shape[1], bool)
    for index in np.flatnonzero((limits > 0) & ~(np.ptp(data, axis=1) <= limits)):
        steps = np.flatnonzero(np.abs(np.diff(data[index])) > limits[index])
        corrupt_seconds = len(np.unique(steps // sfreq))
        bad_channels[index] = corrupt_seconds > _BAD_CHANNEL_FRACTION * data.shape[1] / sfreq
        if not bad_channels[index]:
            bad_samples[steps] = bad_samples[steps + 1] = True
    return BadData(bad_channels, find_true_spans(bad_samples))


def _find_gaps(data: NDArray[np.floating], min_length: int) -> NDArray[np.bool_]:
    """Mask the samples at which every channel is missing, zero or constant."""
    gap_mask = np.zeros(data.shape[1], dtype=bool)
    if not data.size:
        return gap_mask
    # Each channel filters the candidate indices, so only the first is read in full.
    repeated = np.flatnonzero(data[0, 1:] == data[0, :-1])
    missing = np.flatnonzero(~np.isfinite(data[0]) | (data[0] == 0))
    for channel in data[1:]:
        repeated = repeated[channel[repeated] == channel[repeated + 1]]
        missing = missing[~np.isfinite(channel[missing]) | (channel[missing] == 0)]
    if len(repeated):
        equals_next = np.zeros(len(gap_mask) - 1, dtype=bool)
        equals_next[repeated] = True
        gap_mask = _mask_constant_runs(equals_next, min_length)
    # Fewer channels can all cross zero at the same sample by chance.
    if len(data) >= 4:
        gap_mask[missing] = True
    return gap_mask


def _find_invalid_samples(
    channel: NDArray[np.floating], min_length: int
) -> NDArray[np.bool_] | None:
    """Mask one channel's constant runs and non-finite samples, or return None if it has none."""
    finite = np.isfinite(channel)
    # A constant run covers four consecutive probes, so valid channels need no full comparison.
    probes = channel[:: min_length // 4]
    equal = probes[1:] == probes[:-1]
    if (equal[2:] & equal[1:-1] & equal[:-2]).any():
        return _mask_constant_runs(channel[1:] == channel[:-1], min_length) | ~finite
    return None if finite.all() else ~finite


def _mask_constant_runs(equals_next: NDArray[np.bool_], min_length: int) -> NDArray[np.bool_]:
    """Mask the runs of at least ``min_length`` equal samples."""
    mask = np.zeros(len(equals_next) + 1, dtype=bool)
    runs = find_true_spans(equals_next)
    for start, stop in runs[runs[:, 1] - runs[:, 0] + 1 >= min_length]:
        mask[start : stop + 1] = True
    return mask
