"""Remove artifacts from a continuous recording, with ICA or with the user's function."""

import runpy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from eegdrive_bids.core.annotations import list_annotations
from eegdrive_bids.core.channels import get_standard_montage, has_positions
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_file
from eegdrive_bids.core.logging import silence_mne
from eegdrive_bids.preprocessing.artifacts import select_eye_channels
from eegdrive_bids.preprocessing.steps import ContinuousData, list_bad_segments

if TYPE_CHECKING:
    from mne.io import BaseRaw

#: With fewer channels, a component that holds an artifact also holds much of the EEG.
_MIN_ICA_CHANNELS, _MAX_ICA_COMPONENTS = 8, 20
#: ICA is fitted on at most about this many samples, band-passed to this range in Hz.
_MAX_ICA_SAMPLES, _ICA_BAND = 30_000, (1.0, 45.0)
#: An eye component has at least this correlation with a channel next to the eyes.
_MIN_EYE_CORRELATION = 0.8


@dataclass(frozen=True)
class Clean:
    """The step for `FeatureSettings.clean`. ``digest`` is that of the function's source file."""

    name: str
    digest: str

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Return the step for ``ica`` or ``FILE.py:FUNCTION``, without running the file."""
        if name == "ica":
            return cls(name, "")
        path = Path(name.rpartition(":")[0]).expanduser()
        if not path.is_file():
            raise EegdriveError(f"clean={name!r} names the file {path}, which does not exist.")
        return cls(name, hash_file(path))

    def __call__(self, recording: ContinuousData) -> None:
        """Replace the samples of ``recording``, and add the bad data that the function marks."""
        from mne.io import BaseRaw

        # The lock of `silence_mne` also runs one function at a time, so it need not be thread-safe.
        with silence_mne():
            raw = _build_unlabeled_raw(recording)
            try:
                cleaned = self._apply(raw)
            except EegdriveError:
                raise
            except (Exception, SystemExit) as error:
                message = f"clean={self.name!r} failed with {type(error).__name__}: {error}"
                raise EegdriveError(message) from error
        expected = (list(recording.channels), recording.sfreq, recording.data.shape[1])
        if not isinstance(cleaned, BaseRaw) or expected != (
            cleaned.ch_names,
            cleaned.info["sfreq"],
            cleaned.n_times,
        ):
            raise EegdriveError(
                f"clean={self.name!r} must return None, or a Raw with the channels, rate and "
                f"length of its argument, not {cleaned!r}. Mark bad data instead of removing it."
            )
        recording.data = cleaned.get_data()
        recording.bad_channels |= set(cleaned.info["bads"])
        recording.bad_segments += list_bad_segments(list_annotations(cleaned), recording.sfreq)

    def _apply(self, raw: BaseRaw) -> BaseRaw:
        if self.name == "ica":
            return _apply_ica(raw)
        file, _, function = self.name.rpartition(":")
        namespace = runpy.run_path(str(Path(file).expanduser()))
        if function not in namespace:
            raise EegdriveError(f"{file} defines no function {function!r}.")
        result = namespace[function](raw)
        return raw if result is None else result


def _build_unlabeled_raw(recording: ContinuousData) -> BaseRaw:
    """Return the samples with their bad channels and segments, and no other metadata."""
    import mne

    for channel in recording.data:  # A filter would spread the invalid samples.
        if not (finite := np.isfinite(channel)).all():
            channel[~finite] = np.median(channel[finite]) if finite.any() else 0.0
    info = mne.create_info(list(recording.channels), recording.sfreq, "eeg")
    info["bads"] = sorted(recording.bad_channels)
    raw = mne.io.RawArray(recording.data, info)
    if has_positions(recording.channels):
        raw.set_montage(get_standard_montage())
    spans = np.array([segment[:2] for segment in recording.bad_segments]).reshape(-1, 2)
    starts, stops = spans.T / recording.sfreq
    return raw.set_annotations(mne.Annotations(starts, stops - starts, "BAD_segment"))


def _apply_ica(raw: BaseRaw) -> BaseRaw:
    """Subtract the eye and muscle components that MNE's detectors find."""
    from mne.preprocessing import ICA

    if len(raw.ch_names) < _MIN_ICA_CHANNELS:
        raise EegdriveError(
            f"clean='ica' needs {_MIN_ICA_CHANNELS} scalp channels, but a recording has "
            f"{len(raw.ch_names)}. Omit it, or give your own FILE.py:FUNCTION."
        )
    filtered = raw.copy().drop_channels(raw.info["bads"])
    low, high = _ICA_BAND[0], min(_ICA_BAND[1], 0.4 * raw.info["sfreq"])
    filtered.filter(low, high, skip_by_annotation="bad")
    # One component less than channels, since an average reference removes one dimension.
    ica = ICA(min(len(filtered.ch_names) - 1, _MAX_ICA_COMPONENTS), rng=0, max_iter=200)
    with warnings.catch_warnings(action="ignore"):  # Gaussian components never converge.
        ica.fit(filtered, decim=max(1, raw.n_times // _MAX_ICA_SAMPLES))
        exclude = ica.find_bads_muscle(filtered, h_freq=high)[0]
        if eyes := [filtered.ch_names[row] for row in select_eye_channels(filtered.ch_names)]:
            threshold = _MIN_EYE_CORRELATION
            exclude += ica.find_bads_eog(filtered, eyes, threshold, measure="correlation")[0]
    return ica.apply(raw, exclude=exclude)
