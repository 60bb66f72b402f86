"""The steps that process a continuous recording before it is cut into windows.

A step is a frozen dataclass, and its fields are part of the cache key. A recording step modifies
a `ContinuousData` in place. A segment step maps one channel of one segment without bad samples to
a new array, so that only one filtered channel is in memory at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.annotations import BAD_SIGNAL, Annotation, select_bad_annotations
from eegdrive_bids.core.bad_data import find_bad_data, find_corrupt_samples
from eegdrive_bids.preprocessing.filters import (
    ZeroPhaseFilter,
    design_filter,
    get_resampling_ratio,
    resample,
    resample_causally,
)
from eegdrive_bids.preprocessing.interpolation import (
    BAD_CHANNELS,
    MAX_BAD_FRACTION,
    compute_interpolation_weights,
)
from eegdrive_bids.preprocessing.quality import BAD_AMPLITUDE
from eegdrive_bids.preprocessing.settings import FeatureSettings


class BadSegment(NamedTuple):
    """Samples ``[start, stop)`` that no window may overlap. An empty segment is a boundary."""

    start: int
    stop: int
    reason: str


def list_bad_segments(annotations: Iterable[Annotation], sfreq: float) -> list[BadSegment]:
    """Return the samples of the bad annotations and boundaries."""
    return [
        BadSegment(round(onset * sfreq), round((onset + duration) * sfreq), description)
        for onset, duration, description in select_bad_annotations(annotations)
    ]


@dataclass
class ContinuousData:
    """A recording's unfiltered scalp channels.

    Attributes
    ----------
    data : ndarray of float64, shape (channels, samples)
        In volts.
    channels : tuple of str
        The normalized name of each row.
    sfreq : float
        The sampling rate in Hz.
    bad_channels : set of str
    bad_segments : list of BadSegment
    """

    data: NDArray[np.float64]
    channels: tuple[str, ...]
    sfreq: float
    bad_channels: set[str]
    bad_segments: list[BadSegment]

    @property
    def bad_mask(self) -> NDArray[np.bool_]:
        """Whether each channel is bad, shape (channels,)."""
        return np.array([name in self.bad_channels for name in self.channels])


type RecordingStep = Callable[[ContinuousData], None]
#: Takes one channel's samples and the recording's sampling rate in Hz.
type SegmentStep = Callable[[NDArray[np.floating], float], NDArray[np.floating]]


@dataclass(frozen=True)
class DetectBadData:
    """Marks flat, saturated and non-finite data, and with ``quality_checks`` corrupt samples."""

    quality_checks: bool

    def __call__(self, recording: ContinuousData) -> None:
        """Add to the bad channels and segments of ``recording``."""
        # Zeroed, a channel that is already marked bad contributes no bad segment.
        recording.data[recording.bad_mask] = 0.0
        bad_mask = self._mark_segments(recording, 0, recording.data.shape[1])
        recording.bad_channels |= {*compress(recording.channels, bad_mask)}

    def check_windows(self, recording: ContinuousData, spans: np.ndarray) -> NDArray[np.bool_]:
        """Examine each window alone, and return its bad channels, shape (windows, channels).

        ``spans`` (windows, 2) are their samples. The marks that were made from the whole recording
        are discarded, since they depend on later samples.
        """
        recording.bad_channels = set()
        recording.bad_segments = [s for s in recording.bad_segments if s.reason != BAD_SIGNAL]
        masks = [self._mark_segments(recording, start, stop) for start, stop in spans.tolist()]
        return np.array(masks, dtype=bool).reshape(len(spans), len(recording.channels))

    def _mark_segments(self, recording: ContinuousData, start: int, stop: int) -> NDArray[np.bool_]:
        """Add the bad segments among these samples, and return the bad channels."""
        data = recording.data[:, start:stop]
        bad_mask, spans = find_bad_data(data, recording.sfreq)
        recording.bad_segments += [
            BadSegment(start + a, start + b, BAD_SIGNAL) for a, b in spans.tolist()
        ]
        if self.quality_checks and not bad_mask.all():
            rows = ~bad_mask if bad_mask.any() else slice(None)
            bad_mask[rows], spans = find_corrupt_samples(data[rows], recording.sfreq)
            recording.bad_segments += [
                BadSegment(start + a, start + b, BAD_AMPLITUDE) for a, b in spans.tolist()
            ]
        return bad_mask


@dataclass(frozen=True)
class RejectBadRecording:
    """Marks the whole recording bad if too many of its channels are."""

    def __call__(self, recording: ContinuousData) -> None:
        """Add a bad segment to ``recording``, and zero its bad channels."""
        recording.data[recording.bad_mask] = 0.0
        if recording.bad_mask.mean() > MAX_BAD_FRACTION:
            recording.bad_segments.insert(0, BadSegment(0, recording.data.shape[1], BAD_CHANNELS))


@dataclass(frozen=True)
class InterpolateBadChannels:
    """Interpolates zeroed bad channels with plain splines, in place of `interpolate_window`."""

    def __call__(self, recording: ContinuousData) -> None:
        """Replace the rows of the bad channels of ``recording``."""
        data, bad_mask = recording.data, recording.bad_mask
        if 0 < bad_mask.mean() <= MAX_BAD_FRACTION:
            weights = compute_interpolation_weights(recording.channels, tuple(bad_mask))
            data[bad_mask] = weights @ data


@dataclass(frozen=True)
class HoldInvalidSamples:
    """Replaces each non-finite sample by the last finite one, which keeps a filter finite."""

    def __call__(self, samples: NDArray[np.floating], source_sfreq: float) -> NDArray[np.floating]:
        """Return finite ``samples``."""
        if (finite := np.isfinite(samples)).all():
            return samples
        indices = np.maximum.accumulate(np.arange(len(samples)) * finite)
        return np.where(finite, samples, 0.0)[indices]


@dataclass(frozen=True)
class Resample:
    """Resamples to ``sfreq`` Hz."""

    sfreq: float
    causal: bool

    def __call__(self, samples: NDArray[np.floating], source_sfreq: float) -> NDArray[np.floating]:
        """Return ``samples`` at the new rate."""
        ratio = get_resampling_ratio(source_sfreq, self.sfreq)
        return resample_causally(samples, ratio) if self.causal else resample(samples, ratio)


@dataclass(frozen=True)
class Filter:
    """Applies the band-pass and line-frequency notch to samples at ``sfreq`` Hz."""

    sfreq: float
    line_frequency: float | None
    settings: FeatureSettings

    def __call__(self, samples: NDArray[np.floating], source_sfreq: float) -> NDArray[np.floating]:
        """Return the filtered ``samples``."""
        return self._filter(samples)

    @cached_property
    def _filter(self) -> Callable[[NDArray[np.floating]], NDArray[np.floating]]:
        from scipy.signal import sosfilt

        sos = design_filter(self.sfreq, self.line_frequency, self.settings)
        if self.settings.causal:  # Subtracting the first sample starts in the steady state.
            return lambda samples: sosfilt(sos, samples - samples[0])
        return ZeroPhaseFilter(sos)
