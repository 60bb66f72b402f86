"""From an unfiltered recording to filtered windows. Loading and `predict` both use this."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.annotations import Annotation, list_annotations
from eegdrive_bids.core.channels import map_scalp_channels, normalize_channel_name
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_json
from eegdrive_bids.core.logging import logger
from eegdrive_bids.preprocessing import artifacts, steps
from eegdrive_bids.preprocessing.cleaning import Clean
from eegdrive_bids.preprocessing.covariance import compute_covariances
from eegdrive_bids.preprocessing.descriptors import compute_descriptors
from eegdrive_bids.preprocessing.duplicates import hash_landmarks
from eegdrive_bids.preprocessing.filters import get_resampling_ratio, resample
from eegdrive_bids.preprocessing.interpolation import (
    BAD_CHANNELS,
    MAX_BAD_FRACTION,
    interpolate_window,
)
from eegdrive_bids.preprocessing.quality import BAD_AMPLITUDE, check_amplitudes, has_large_amplitude
from eegdrive_bids.preprocessing.settings import Band, FeatureSettings
from eegdrive_bids.preprocessing.spectra import Floats, Welch

if TYPE_CHECKING:
    from mne.io import BaseRaw

#: The filter's padding needs this many samples.
_MIN_WINDOW_SAMPLES = 64


@dataclass(frozen=True)
class Pipeline:
    """The preprocessing steps and window length that all recordings of a dataset share.

    Attributes
    ----------
    channels
        The output channels, in order.
    sfreq
        The rate in Hz to which recordings are resampled before they are filtered.
    line_frequency
        In Hz. None removes both 50 and 60 Hz.
    settings
        With the window length resolved.
    """

    channels: tuple[str, ...]
    sfreq: float
    line_frequency: float | None
    settings: FeatureSettings

    def __post_init__(self) -> None:
        if (sample_count := self.get_window_samples()) < _MIN_WINDOW_SAMPLES:
            raise EegdriveError(
                f"window_seconds={self.settings.window_seconds:g} is {sample_count} samples at "
                f"{self.sfreq:g} Hz. Choose a window of {_MIN_WINDOW_SAMPLES} samples or more."
            )
        if self.settings.highpass >= self.sfreq / 2:
            raise EegdriveError(f"highpass must be under half the rate of {self.sfreq:g} Hz.")
        for band in self.settings.bands.values():
            self.welch.check_band(band)
        if self.settings.clean and self.settings.causal:
            raise EegdriveError(
                f"clean={self.settings.clean!r} processes a whole recording at once, so it is not "
                "causal. Omit --clean, or choose --adapt none or session."
            )
        if self.settings.reference and len(self.channels) < 2:
            raise EegdriveError("reference='average' needs at least 2 channels, but 1 is selected.")

    @cached_property
    def recording_steps(self) -> list[steps.RecordingStep]:
        """The steps that are applied to the whole recording, in order, unless it is causal."""
        detect = steps.DetectBadData(self.settings.quality_checks)
        checks: list[steps.RecordingStep] = [detect, steps.RejectBadRecording()]
        if self.settings.clean:
            checks = [*checks, Clean.from_name(self.settings.clean), *checks]
        return checks if self.settings.quality_checks else [*checks, steps.InterpolateBadChannels()]

    @cached_property
    def segment_steps(self) -> list[steps.SegmentStep]:
        """The steps that are then applied to each segment between bad segments, in order."""
        causal = self.settings.causal
        return [
            *([steps.HoldInvalidSamples()] if causal else []),
            steps.Resample(self.sfreq, causal),
            steps.Filter(self.sfreq, self.line_frequency, self.settings),
        ]

    @cached_property
    def welch(self) -> Welch:
        """The spectral estimator."""
        return Welch(self.sfreq, self.get_window_samples(), self.settings)

    @cached_property
    def digest(self) -> str:
        """A digest of the channels, the settings and every step."""
        step_names = list(map(repr, [*self.recording_steps, *self.segment_steps]))
        return hash_json([self.channels, self.settings.model_dump_json(), step_names])

    def get_window_samples(self, sfreq: float | None = None) -> int:
        """Return the number of samples in a window at ``sfreq``, by default the pipeline's."""
        if sfreq is not None and not sfreq > 0:
            raise EegdriveError(f"sfreq must be a rate in Hz above 0, not {sfreq}.")
        assert self.settings.window_seconds
        sample_count = round(self.settings.window_seconds * self.sfreq)
        return round(sample_count * get_resampling_ratio(self.sfreq, sfreq or self.sfreq))

    def run(
        self,
        raw: BaseRaw,
        scalp_channels: Mapping[str, str],
        starts: NDArray[np.int64],
        bad_channels: Collection[str] = (),
        annotations: Sequence[Annotation] = (),
        shared_bad_channels: Collection[str] = (),
    ) -> Windows:
        """Apply the steps to a recording, and cut it into windows.

        Parameters
        ----------
        raw
            Unfiltered EEG in volts. It is not modified.
        scalp_channels
            The name in ``raw`` of every scalp channel, by normalized name. Channels that are not
            output are still used for interpolation.
        starts : ndarray of int, shape (candidates,)
            The first sample of each window, ascending, at the pipeline's rate.
        bad_channels, annotations
            Names in ``raw`` of bad channels, and annotations, in addition to those of ``raw``.
        shared_bad_channels
            Output channels to interpolate although they are good in this recording.
        """
        recording = _read_continuous_data(raw, scalp_channels, bad_channels, annotations)
        spans = self._get_source_spans(starts, recording.sfreq)
        with np.errstate(invalid="ignore", over="ignore"):  # Corrupt samples have any value.
            first_channel = recording.data[recording.channels.index(self.channels[0])]
            landmarks = hash_landmarks(first_channel, recording.sfreq)
            bad_mask, unit_factor = self._process_recording(recording, starts)
            every_channel = (*self.channels, *sorted({*recording.channels} - {*self.channels}))
            uses_all = self.settings.causal or bool(shared_bad_channels)
            channels = every_channel if uses_all else self.channels
            cut = self._cut_checked_windows(recording, channels, starts, bad_mask)
            # Other channels than the output are filtered only to judge or interpolate it.
            if self.settings.quality_checks and channels != every_channel and cut.is_suspect():
                cut = self._cut_checked_windows(recording, every_channel, starts, bad_mask)
        needs_interpolation = self.settings.quality_checks or self.settings.causal
        valid_mask = cut.drop_log == ""
        data = cut.data if valid_mask.all() else cut.data[valid_mask]
        shared_mask = np.array([name in shared_bad_channels for name in cut.channels])
        for window, mask in zip(data, cut.bad_mask[valid_mask] | shared_mask, strict=True):
            if needs_interpolation and mask[: len(self.channels)].any():
                interpolate_window(window, cut.channels, mask)
        data = np.ascontiguousarray(data[:, : len(self.channels)], np.float32)
        if self.settings.reference:
            np.subtract(data, data.mean(axis=1, keepdims=True), out=data)
        bad_names = {*recording.bad_channels, *compress(cut.channels, cut.bad_mask.any(axis=0))}
        return Windows(
            self,
            data,
            starts[valid_mask] / self.sfreq,
            cut.drop_log.astype(str),
            tuple(name for name in scalp_channels if name in bad_names),
            cut.bad_mask[valid_mask, : len(self.channels)].sum(axis=1),
            _compute_acceleration(raw, spans[valid_mask]),
            unit_factor * cut.unit_factor,
            landmarks,
        )

    def _get_source_spans(self, starts: NDArray[np.int64], source_sfreq: float) -> np.ndarray:
        """Return ``[start, stop)`` of each window at the recording's rate, shape (windows, 2)."""
        ratio = get_resampling_ratio(source_sfreq, self.sfreq)
        edges = np.add.outer(starts, [0, self.get_window_samples()]).astype(np.int64)
        return edges * ratio.denominator // ratio.numerator

    def _process_recording(
        self, recording: steps.ContinuousData, starts: NDArray[np.int64]
    ) -> tuple[NDArray[np.bool_], float]:
        """Return the bad channels (candidates, channels), and the factor applied to the unit."""
        spans, unit_factor = self._get_source_spans(starts, recording.sfreq), 1.0
        if self.settings.causal:
            detect = steps.DetectBadData(self.settings.quality_checks)
            return detect.check_windows(recording, spans), unit_factor
        for step in self.recording_steps:
            if isinstance(step, Clean):  # It gets volts, with noisy and corrupt data marked.
                bad_mask = np.tile(recording.bad_mask, (len(starts), 1))
                cut = self._cut_checked_windows(recording, recording.channels, starts, bad_mask)
                recording.data *= (unit_factor := cut.unit_factor)
                recording.bad_channels |= {*compress(cut.channels, cut.bad_mask.any(axis=0))}
                # The margin keeps a rounded span out of the adjacent windows.
                for start, stop in spans[cut.drop_log == BAD_AMPLITUDE].tolist():
                    recording.bad_segments += [steps.BadSegment(start + 2, stop - 2, BAD_AMPLITUDE)]
                if not (cut.drop_log == "").any():
                    continue
            step(recording)
        return np.tile(recording.bad_mask, (len(starts), 1)), unit_factor

    def _cut_checked_windows(
        self,
        recording: steps.ContinuousData,
        channels: tuple[str, ...],
        starts: NDArray[np.int64],
        bad_mask: NDArray[np.bool_],
    ) -> _Candidates:
        """Filter ``channels``, and decide which of them are bad and which windows are dropped."""
        bad_mask = bad_mask[:, [recording.channels.index(name) for name in channels]]
        data, drop_log = self._cut_windows(recording, channels, starts)
        corrupt_mask = np.zeros_like(bad_mask)
        valid_mask, unit_factor = drop_log == "", 1.0
        if self.settings.quality_checks:
            rows = slice(None) if valid_mask.all() else valid_mask
            check = check_amplitudes(data[rows], bad_mask[rows], self.settings.causal)
            unit_factor, bad_mask[rows], corrupt_mask[rows] = check
        if unit_factor != 1:
            data *= unit_factor
        if len(channels) == len(recording.channels):
            is_rejected = valid_mask & (bad_mask.mean(axis=1) > MAX_BAD_FRACTION)
            drop_log[is_rejected] = BAD_CHANNELS
            drop_log[is_rejected & corrupt_mask.all(axis=1)] = BAD_AMPLITUDE
        drop_log[(corrupt_mask & ~bad_mask).any(axis=1)] = BAD_AMPLITUDE
        return _Candidates(channels, data, drop_log, bad_mask, unit_factor)

    def _cut_windows(
        self, recording: steps.ContinuousData, channels: Sequence[str], starts: NDArray[np.int64]
    ) -> tuple[Floats, np.ndarray]:
        """Return filtered µV (candidates, channels, samples), and the drop log of bad segments."""
        length = self.get_window_samples()
        ratio = get_resampling_ratio(recording.sfreq, self.sfreq)
        data = np.zeros((len(starts), len(channels), length), np.float32)
        valid_mask = np.zeros(len(starts), dtype=bool)
        for start, stop in _iterate_good_segments(recording):
            offsets = starts - round(start * ratio)
            inside = (offsets >= 0) & (offsets + length <= math.ceil((stop - start) * ratio))
            if inside.any():
                valid_mask |= inside
                rows = slice(inside.argmax(), inside.argmax() + inside.sum())
                filtered = self._process_segment(recording, channels, start, stop)
                _copy_windows(filtered, offsets[rows], data[rows])
        ends = (starts + length) / float(ratio)
        return data, _build_drop_log(recording, starts / float(ratio), ends, valid_mask)

    def _process_segment(
        self, recording: steps.ContinuousData, channels: Sequence[str], start: int, stop: int
    ) -> Iterator[NDArray[np.floating]]:
        for name in channels:
            samples: NDArray[np.floating] = recording.data[recording.channels.index(name)]
            samples = samples[start:stop]
            for step in self.segment_steps:
                samples = step(samples, recording.sfreq)
            yield samples


class _Candidates(NamedTuple):
    """All candidate windows before interpolation. Those in bad segments hold zeros."""

    channels: tuple[str, ...]
    data: Floats
    drop_log: np.ndarray
    bad_mask: NDArray[np.bool_]
    unit_factor: float

    def is_suspect(self) -> bool:
        """Return whether the result could be different with more channels."""
        return self.unit_factor != 1 or has_large_amplitude(self.data) or bool(self.bad_mask.any())


@dataclass(frozen=True)
class Windows:
    """The usable windows of one recording.

    Attributes
    ----------
    data : ndarray of float32, shape (windows, channels, samples)
        Filtered EEG in µV.
    onsets : ndarray, shape (windows,)
        Seconds from the recording's first sample.
    drop_log : ndarray of str, shape (candidates,)
        The reason for which each candidate window was dropped, or "" if it is in ``data``.
    bad_channels : tuple of str
        The channels that are bad in any window. They are interpolated in ``data``.
    bad_counts, acceleration : ndarray, shape (windows,)
        The number of bad output channels, and the accelerometer's variance or 0.
    unit_factor : float
        The factor by which the recording's unit was corrected, or 1.
    landmarks : ndarray of int
        The hashes by which duplicate recordings are found.
    """

    pipeline: Pipeline
    data: Floats
    onsets: NDArray[np.float64]
    drop_log: NDArray[np.str_]
    bad_channels: tuple[str, ...]
    bad_counts: NDArray[np.int64]
    acceleration: NDArray[np.float64]
    unit_factor: float
    landmarks: NDArray[np.int64]

    @property
    def valid_mask(self) -> NDArray[np.bool_]:
        """Whether each candidate window is in ``data``, shape (candidates,)."""
        return self.drop_log == ""

    def get_band_power(self) -> Floats:
        """Return absolute Welch power in µV², shape (windows, channels, bands)."""
        welch, bands = self.pipeline.welch, self.pipeline.settings.bands.values()
        return np.stack([welch.sum_band(self._spectra, band) for band in bands], axis=-1)

    def get_artifacts(self) -> Floats:
        """Return `artifacts.ARTIFACT_MEASURES`, shape (windows, measures)."""
        welch, channels = self.pipeline.welch, self.pipeline.channels
        return artifacts.compute_artifacts(
            self.data, self._spectra, welch, channels, self.acceleration, self.bad_counts
        )

    def get_descriptors(self) -> Floats:
        """Return `compute_descriptors`, shape (windows, channels, descriptors)."""
        return compute_descriptors(self.data, self.pipeline.sfreq, self.pipeline.settings)

    @cached_property
    def _spectra(self) -> Floats:
        bands = [
            *self.pipeline.settings.bands.values(),
            artifacts.BLINK_BAND,
            artifacts.MUSCLE_BAND,
        ]
        return self.pipeline.welch.get_spectra(self.data, bands)

    def get_covariances(self, bands: Sequence[Band] | None = None) -> NDArray[np.float64]:
        """Return covariances in µV², shape (windows, bands or 1, channels, channels)."""
        if bands:
            return self.pipeline.welch.get_covariances(self.data, bands)
        return compute_covariances(self.data)

    def get_signals(self, sfreq: float | None = None) -> Floats:
        """Return filtered EEG in µV at ``sfreq``, shape (windows, channels, samples)."""
        length = self.pipeline.get_window_samples(sfreq)
        ratio = get_resampling_ratio(self.pipeline.sfreq, sfreq or self.pipeline.sfreq)
        if ratio == 1:
            return self.data
        signals = np.empty((*self.data.shape[:2], length), np.float32)
        for window, resampled in zip(self.data, signals, strict=True):
            resampled[:] = resample(window, ratio)[:, :length] + window.mean(axis=1, keepdims=True)
        return signals


def preprocess_raw(
    raw: BaseRaw,
    *,
    channels: Sequence[str],
    sfreq: float,
    line_frequency: float | None,
    settings: FeatureSettings,
) -> Windows:
    """Cut unfiltered EEG into consecutive windows from its first sample, dropping bad ones.

    The keyword arguments are the attributes of `Pipeline`. A file that ``settings.clean`` names is
    executed, so that value must come from the user, never from a stored file.
    """
    pipeline = Pipeline(tuple(channels), sfreq, line_frequency, settings.with_default_window())
    scalp_channels = map_scalp_channels(
        tuple(
            name
            for name, channel_type in zip(raw.ch_names, raw.get_channel_types(), strict=True)
            if channel_type == "eeg" or normalize_channel_name(name) in channels
        )
    )
    if missing := [name for name in channels if name not in scalp_channels]:
        raise EegdriveError(
            f"The recording lacks the channels {', '.join(missing)}. It has "
            f"{', '.join(raw.ch_names)}. If they only have other names, rename them."
        )
    sample_count = int(raw.n_times * get_resampling_ratio(raw.info["sfreq"], sfreq))
    length = pipeline.get_window_samples()
    windows = pipeline.run(raw, scalp_channels, np.arange(sample_count // length) * length)
    candidate_count = len(windows.drop_log)
    if not len(windows.data):
        reason = explain_no_windows(windows.drop_log, windows.bad_channels, pipeline)
        raise EegdriveError(f"The recording has no usable window: {reason}")
    if drop_count := candidate_count - len(windows.data):
        logger.warning("Dropped %d of %d windows with bad data.", drop_count, candidate_count)
    if windows.bad_channels:
        logger.warning("Interpolated bad channels: %s.", ", ".join(windows.bad_channels))
    if windows.unit_factor != 1:
        logger.warning(
            "Corrected the unit of the recording by a factor of %g.", windows.unit_factor
        )
    return windows


def explain_no_windows(
    drop_log: NDArray[np.str_], bad_channels: Collection[str], pipeline: Pipeline
) -> str:
    """Return the reason why no window of ``drop_log`` is usable."""
    if not len(drop_log):
        return f"no interval reaches window_seconds={pipeline.settings.window_seconds:g}."
    if (drop_log == BAD_AMPLITUDE).all():
        return f"all {len(drop_log)} have an amplitude that EEG cannot have. Check the file's unit."
    detail = f", or too many channels are bad ({', '.join(bad_channels)})" if bad_channels else ""
    return f"all {len(drop_log)} overlap a bad segment{detail}."


def _read_continuous_data(
    raw: BaseRaw,
    scalp_channels: Mapping[str, str],
    bad_channels: Collection[str],
    annotations: Sequence[Annotation],
) -> steps.ContinuousData:
    # Channels are read fastest in the order of the file.
    picks = dict(sorted((raw.ch_names.index(old), new) for new, old in scalp_channels.items()))
    sfreq, bad_names = raw.info["sfreq"], {*bad_channels, *raw.info["bads"]}
    return steps.ContinuousData(
        raw.get_data(picks=np.array(list(picks))),
        tuple(picks.values()),
        sfreq,
        {new for new, old in scalp_channels.items() if old in bad_names},
        steps.list_bad_segments([*annotations, *list_annotations(raw)], sfreq),
    )


def _compute_acceleration(raw: BaseRaw, spans: np.ndarray) -> NDArray[np.float64]:
    """Return the accelerometer's variance in each span of samples, or 0 if there is none."""
    if not (picks := list(filter(artifacts.is_accelerometer, raw.ch_names))):
        return np.zeros(len(spans))
    axes = raw.get_data(picks)
    variances = [
        (axes[:, start:stop] - axes[:, [start]]).var(axis=1).sum() for start, stop in spans
    ]
    return np.nan_to_num(variances, posinf=0.0)


def _iterate_good_segments(recording: steps.ContinuousData) -> Iterator[tuple[int, int]]:
    """Yield ``[start, stop)`` of each segment between the bad ones, which may overlap."""
    sample_count, start = recording.data.shape[1], 0
    for bad_start, bad_stop, _ in sorted(recording.bad_segments):
        if min(bad_start, sample_count) > start:
            yield start, min(bad_start, sample_count)
        start = max(start, bad_stop)
    if sample_count > start:
        yield start, sample_count


def _copy_windows(
    channels: Iterable[NDArray[np.floating]], starts: NDArray[np.int64], out: Floats
) -> None:
    """Fill ``out`` with µV from ``channels`` in volts, adjacent windows in one operation."""
    length = out.shape[2]
    edges = [0, *np.flatnonzero(np.diff(starts) != length) + 1, len(starts)]
    for index, channel in enumerate(channels):
        for first, last in pairwise(edges):
            volts = channel[starts[first] : starts[last - 1] + length].reshape(-1, length)
            np.multiply(volts, 1e6, out=out[first:last, index], casting="same_kind")


def _build_drop_log(
    recording: steps.ContinuousData,
    starts: NDArray[np.floating],
    stops: NDArray[np.floating],
    valid_mask: NDArray[np.bool_],
) -> np.ndarray:
    """Give each dropped window the reason of the first listed bad segment that it overlaps."""
    reasons = np.full(len(starts), "TOO_SHORT", dtype=object)  # MNE's term: past the data's end.
    for start, stop, reason in reversed(recording.bad_segments):
        reasons[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = reason
    reasons[valid_mask] = ""
    return reasons
