"""Welch band power and covariances of windows, as pure array functions."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.preprocessing.settings import Band, FeatureSettings

Floats = NDArray[np.float32]
#: In µV². A band above the Nyquist frequency has a power of 0, which has no logarithm.
MIN_POWER = 1e-12
#: This many samples and their spectra fit in the CPU cache.
_CHUNK_SAMPLES = 200_000


class Welch:
    """Welch's method for windows of ``length`` samples: Hann segments, each without its mean."""

    def __init__(self, sfreq: float, length: int, settings: FeatureSettings) -> None:
        self.sfreq = sfreq
        self._segment_samples = max(2, min(round(settings.segment_seconds * sfreq), length))
        self.frequencies = np.arange(self._segment_samples // 2 + 1) * sfreq / self._segment_samples
        self._step = self._segment_samples - int(self._segment_samples * settings.segment_overlap)
        self._taper = np.hanning(self._segment_samples + 1)[:-1].astype(np.float32)
        segments = (length - self._segment_samples) // self._step + 1
        # One-sided density, times the width of a bin, averaged over the segments.
        self._scale = 2 / (
            self._segment_samples * float(self._taper @ self._taper) * max(1, segments)
        )

    def check_band(self, band: Band) -> None:
        """Raise if ``band`` holds no bin."""
        if (bins := self.get_bins(band)).start >= bins.stop:
            raise EegdriveError(
                f"The band {band[0]:g}-{band[1]:g} Hz holds no frequency: the spectrum has steps "
                f"of {self.frequencies[1]:g} Hz and ends at {self.sfreq / 2:g} Hz. Change the "
                "bands, or use longer windows."
            )

    def get_spectra(self, windows: Floats, bands: Sequence[Band]) -> Floats:
        """Map (windows, channels, samples) to the spectra that `sum_band` needs for ``bands``."""
        columns = list(map(self.get_columns, bands))
        power = np.empty((*windows.shape[:2], max(band.stop for band in columns)), np.float32)
        for rows, spectra in self.iterate_spectra(windows, bands):
            np.einsum("wcsf,wcsf->wcf", spectra, spectra, out=power[rows])
        return power

    def sum_band(self, spectra: Floats, band: Band) -> Floats:
        """Return the power of ``band`` in µV², shape (windows, channels). It is 0 without bins."""
        return spectra[..., self.get_columns(band)].sum(axis=-1) * np.float32(self._scale)

    def get_band_power(self, windows: Floats, bands: Sequence[Band]) -> Floats:
        """Map (windows, channels, samples) in µV to (windows, channels, bands) in µV²."""
        spectra = self.get_spectra(windows, bands)
        return np.stack([self.sum_band(spectra, band) for band in bands], axis=-1)

    def get_covariances(self, windows: Floats, bands: Sequence[Band]) -> NDArray[np.float64]:
        """Sum the real cross-spectrum over each band: (windows, bands, channels, channels), µV²."""
        count, channels, _ = windows.shape
        for edges in bands:
            self.check_band(edges)
        columns = list(map(self.get_columns, bands))
        matrices = np.empty((count, len(bands), channels, channels))
        for rows, spectra in self.iterate_spectra(windows, bands):
            for index, band in enumerate(columns):
                flat = spectra[..., band].astype(np.float64).reshape(len(spectra), channels, -1)
                matrices[rows, index] = flat @ flat.swapaxes(1, 2)
        return matrices * self._scale

    def get_bins(self, band: Band) -> slice:
        """Return the bins in the half-open ``band``, which ends at Nyquist at the latest."""
        return slice(*self.frequencies.searchsorted(np.minimum(band, self.sfreq / 2) - 1e-9))

    def get_columns(self, band: Band) -> slice:
        """Locate ``band`` in a spectrum whose real and imaginary parts alternate."""
        bins = self.get_bins(band)
        return slice(2 * bins.start, 2 * bins.stop)

    def iterate_spectra(
        self, windows: Floats, bands: Sequence[Band]
    ) -> Iterator[tuple[slice, Floats]]:
        """Yield chunks of rows with their spectra: (rows, channels, segments, columns)."""
        from scipy.fft import rfft

        columns = list(map(self.get_columns, bands))
        # Under a Hann taper, a segment's mean reaches only the first two bins.
        needs_detrending = any(band.start < 4 for band in columns)
        column_count = max(band.stop for band in columns)
        segmented = np.lib.stride_tricks.sliding_window_view(
            windows, self._segment_samples, axis=-1
        )
        chunk_windows = max(1, _CHUNK_SAMPLES // (windows.shape[1] * windows.shape[2]))
        for start in range(0, len(windows), chunk_windows):
            rows = slice(start, start + chunk_windows)
            segments = segmented[rows, :, :: self._step]
            if needs_detrending:
                segments = segments - segments.mean(axis=-1, keepdims=True)
            spectrum = rfft(segments * self._taper)
            spectrum[..., 0] *= np.sqrt(0.5)  # 0 Hz has no negative-frequency counterpart
            yield rows, spectrum.view(np.float32)[..., :column_count]
