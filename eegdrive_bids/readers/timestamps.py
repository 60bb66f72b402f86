"""The sampling rate and the lost samples of a recording that was timestamped on arrival.

A sample can arrive late, but not early. So the lower envelope of the delays is the acquisition
clock, and a gap is a delay from which no later sample recovers.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers.base import Signal, insert_gaps

type Floats = NDArray[np.float64]

_COMMON_SFREQS = (100, 125, 128, 200, 220, 250, 256, 300, 500, 512, 600, 1000, 1024, 2000, 2048)
#: The relative error of a device's clock up to which its nominal rate is used.
_SFREQ_TOLERANCE = 0.005
#: The relative drift that the envelope follows.
_MAX_DRIFT = 0.002
#: A timestamp that decreases by more than this is a clock reset, not jitter.
_RESET_SECONDS = 1.0
#: The delays of this many seconds on each side of a gap give its length.
_CONTEXT_SECONDS = 3
#: A sample counter finds all shorter gaps itself.
_MIN_COUNTED_PAUSE_SECONDS = 0.4


def align_samples(
    path: Path, signal: Signal, times: Floats | None, counter: Floats | None = None
) -> tuple[NDArray[np.int64], Floats]:
    """Set the rate of ``signal``, and fill its gaps as `fill_gaps` does.

    Parameters
    ----------
    signal
        Its ``sfreq`` is the nominal rate, or 0 if unknown. It has no annotations yet.
    times : ndarray, shape (samples,)
        The arrival times in seconds. Without them, ``signal.sfreq`` is required.
    counter : ndarray, shape (samples,)
        The device's sample counter, which may wrap around.

    Returns
    -------
    indices, acquisition_times : ndarray, shape (samples,)
        The new index of each recorded sample, and its time in ``times`` without the lateness.
    """
    count = signal.data.shape[1]
    counted = None if counter is None else _count_missing(counter)
    missing = np.zeros(count) if counted is None else np.maximum(counted, 0)
    if times is None:
        is_reset = np.zeros(count, bool) if counted is None else counted < 0
        indices = insert_gaps(path, signal, missing, is_reset)
        return indices, indices / signal.sfreq

    if np.diff(times).min() < -_RESET_SECONDS:
        from scipy.ndimage import median_filter

        times = median_filter(times, size=5, mode="nearest")  # Removes single corrupt timestamps.
    steps = np.diff(times, prepend=times[0])
    if counted is not None:  # A corrupt counter claims a loss for which no time has passed.
        missing[missing > (steps + _MIN_COUNTED_PAUSE_SECONDS) * (signal.sfreq or 250)] = 0
    positions = np.arange(count) + np.cumsum(missing)
    period, is_reset = (
        _estimate_period(path, times, positions, signal.sfreq),
        steps < -_RESET_SECONDS,
    )
    min_gap = 0.75 if counted is None else _MIN_COUNTED_PAUSE_SECONDS / period
    delays = (times - times[0]) / period - positions
    envelope, sample_count, seconds = np.empty(count), 0.0, 0.0
    for start, stop in pairwise([0, *np.flatnonzero(is_reset), count]):
        segment = slice(start, stop)
        envelope[segment] = _get_lower_envelope(delays[segment])
        gaps = _find_gaps(delays[segment], envelope[segment], 1 / period, min_gap)
        missing[segment] += gaps
        span = positions[stop - 1] - positions[start]
        sample_count += span + gaps.sum()
        seconds += (span + envelope[stop - 1] - envelope[start]) * period
    jitter = np.ptp((delays - envelope)[:: 1 + count // 10_000]) / count
    signal.sfreq = _choose_sfreq(path, signal.sfreq, sample_count / seconds, jitter)
    return insert_gaps(path, signal, missing, is_reset), times[0] + (positions + envelope) * period


def _count_missing(counter: Floats) -> Floats | None:
    """Return the samples lost before each, negative at a restart, or None if it counts packets."""
    steps = np.diff(counter)
    step = np.median(steps[:1000])
    if not step > 0 or np.mean(steps == step) < 0.8 or np.isnan(steps).any():
        return None
    modulus = np.ptp(counter) + step
    if (steps == step - modulus).any() and modulus <= 2**16:
        steps = np.where(steps < 0, steps + modulus, steps)
    return np.r_[0, np.where(steps == 0, 0, np.rint(steps / step) - 1)]


def _estimate_period(path: Path, times: Floats, positions: Floats, nominal: float) -> float:
    """Return the seconds per sample, regardless of gaps and lateness."""
    steps = np.diff(times[:100_000]) / np.diff(positions[:100_000])
    median = np.median(steps)
    is_regular = np.abs(steps - median) < 0.6 * median
    if is_regular.mean() > 0.9:
        period = steps[is_regular].mean()
        is_nominal = abs(period * (nominal or _round_sfreq(1 / period)) - 1) < 0.0005
        if is_nominal or steps[is_regular].std() < 0.01 * period:
            return float(period)
    # The steps within a chunk need not be the period, so connect the earliest sample of each block.
    period = np.clip(steps, -_RESET_SECONDS, 2 * _RESET_SECONDS).mean()
    for _ in range(2):
        if not period > 0:
            break
        length = max(min(round(2 / period), len(times) // 4), 1)
        blocks = (times - positions * period)[: len(times) // length * length].reshape(-1, length)
        anchors = blocks.argmin(axis=1) + length * np.arange(len(blocks))
        period = np.median(np.diff(times[anchors]) / np.diff(positions[anchors]))
    if not period > 0:
        raise EegdriveError(f"{path}: its timestamps do not increase. Export it again.")
    return float(period)


def _get_lower_envelope(delays: Floats) -> Floats:
    """Return the running minimum from the end, which may decrease at `_MAX_DRIFT`."""
    drift = _MAX_DRIFT * np.arange(len(delays))
    return np.minimum.accumulate((delays + drift)[::-1])[::-1] - drift


def _find_gaps(delays: Floats, envelope: Floats, sfreq: float, min_gap: float) -> Floats:
    """Return the number of samples lost before each sample. Delays are in samples."""
    count, block = len(delays), max(round(sfreq), 1)
    lateness, gaps = delays - envelope, np.zeros(count)
    # The lateness that remains after a second is the uncertainty of the envelope.
    uncertainty = np.quantile(np.minimum.reduceat(lateness, np.arange(0, count, block)), 0.9)
    tolerance = max(min_gap, 4 * uncertainty)
    candidates = (np.flatnonzero(np.diff(envelope) > tolerance) + 1).tolist()
    previous, context, max_lateness = 0, _CONTEXT_SECONDS * block, lateness.max()
    for index, following in pairwise([*candidates, count]):
        recovery = round(2 * (delays[index] - delays[index - 1]))
        before = delays[max(previous, index - context) : index]
        after = delays[index : min(following, index + max(context, recovery))]
        length = after[:context].min() - before.min()
        # A stall leaves the minimum unchanged, and an early timestamp the median.
        is_lasting = min(after.min() - before.min(), np.median(after) - np.median(before))
        # The last samples have had no time to recover.
        if is_lasting > tolerance + (2 * max_lateness if count - index < block else 0):
            gaps[index], previous = round(length), index
    return gaps


def _round_sfreq(measured: float) -> int:
    return min(_COMMON_SFREQS, key=lambda sfreq: abs(sfreq - measured))


def _choose_sfreq(path: Path, nominal: float, measured: float, jitter: float) -> float:
    expected = nominal or _round_sfreq(measured)
    # Jitter at the two ends explains part of the difference in a short recording.
    if abs(measured / expected - 1) <= max(_SFREQ_TOLERANCE, jitter):
        return float(expected)
    if nominal:
        message = "%s states %g Hz, but its timestamps give %.2f Hz. Using the timestamps."
        logger.warning(message, path, nominal, measured)
    return round(float(measured), 3)
