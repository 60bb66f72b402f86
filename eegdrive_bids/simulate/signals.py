"""Synthesize EEG with given band gains, and format it as the files of an Enobio 20.

The signal has a 1/f background, an alpha peak, blinks, line noise and electrode offsets.
"""

import io
from datetime import datetime

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import fft

from eegdrive_bids.core.channels import PAPER_CHANNELS, REGIONS
from eegdrive_bids.simulate.effects import BAND_STARTS
from eegdrive_bids.simulate.latent import RATING_MINUTES

SAMPLING_RATE = 500
LINE_FREQUENCY = 60

_HOP_SECONDS = 2
_HOP_SAMPLES = _HOP_SECONDS * SAMPLING_RATE
_BANDWIDTH_HZ = 125  # The amplifier's.
_FREQUENCIES = np.arange(2 * _HOP_SECONDS * _BANDWIDTH_HZ) / (2 * _HOP_SECONDS)
_ALPHA_DENSITY = {"occipital": 10.0, "parietal": 7.0}  # µV²/Hz at the peak; 3 elsewhere.
_BLINK_GAINS = {"prefrontal": 1.0, "frontal": 0.3}
_BLINKS_PER_SECOND = 0.2
_CHANNEL_REGIONS = [
    region for name in PAPER_CHANNELS for region, names in REGIONS.items() if name in names
]
#: The position of the device's free electrode, EXT.
EXT_POSITION = "Fpz"
#: The maximum size of a row of a .easy file.
MAX_ROW_BYTES = 216

_DEVICE_ORDER = "P7 P4 Cz Pz P3 P8 O1 O2 T8 F8 C4 F4 Fp2 Fz C3 F3 Fp1 T7 F7 EXT".split()  # noqa: SIM905
_INFO = """\
Step Details
Info Version: 1.2
Step name: synthetic drive
StartDate (firstEEGtimestamp): {start}
Device class: ENOBIO
Communication type: WiFi
Device ID: SYNTHETIC
Software's version: NIC v2.0.11.6
SDCard Filename: NONE
Additional channel: NONE

EEG Settings
Total number of channels: {channels}
Number of EEG channels: {channels}
Number of records of EEG: {samples}
EEG sampling rate: {rate} Samples/second
EEG recording configured duration (s): {seconds}
Number of packets lost: 0
Line filter status: OFF
FIR filter status: OFF
EOG correction filter status: OFF
Reference filter status: OFF
EEG units: nV
EEG montage:
{montage}
Accelerometer data: OFF

Trigger information:
\tCode\tDescription
"""


def synthesize_signal(
    log_gains: NDArray[np.float64], minutes: int, rng: np.random.Generator
) -> NDArray[np.int32]:
    """Synthesize one drive's signal.

    Parameters
    ----------
    log_gains
        As in `SimulatedDrive`; shape (intervals, channels, bands).
        The last interval extends to the end of the drive.

    Returns
    -------
    ndarray
        Shape (channels, samples), in nV, in the order of `PAPER_CHANNELS`.
    """
    microvolts = _generate_background(log_gains, minutes, rng)
    add_blinks(microvolts, _BLINKS_PER_SECOND, rng)
    _add_line_noise(microvolts, rng)
    microvolts *= 1000
    nanovolts = microvolts.astype(np.int32)
    # Dry electrodes have offsets of tens of millivolts.
    nanovolts += rng.integers(-60_000_000, 60_000_000, (len(nanovolts), 1), dtype=np.int32)
    return nanovolts


def _generate_background(
    log_gains: NDArray[np.float64], minutes: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Overlap independent frames of shaped noise, so that power changes continuously; in µV."""
    channels, frames = len(PAPER_CHANNELS), minutes * 60 // _HOP_SECONDS + 1
    noise = rng.standard_normal((channels, frames * len(_FREQUENCIES) * 2), dtype=np.float32)
    spectra = np.einsum("ij,jk->ik", _build_mixing_matrix(), noise).view(np.complex64)
    spectra = spectra.reshape(channels, frames, -1)

    interval = np.minimum(
        np.arange(frames) * _HOP_SECONDS // (RATING_MINUTES * 60), len(log_gains) - 1
    )
    band = np.searchsorted(list(BAND_STARTS.values()), _FREQUENCIES, side="right") - 1
    density = _compute_baseline_density() * np.exp(log_gains[:, :, band])
    amplitude = np.sqrt(density * SAMPLING_RATE * _HOP_SAMPLES / 2).astype(np.float32)
    spectra *= amplitude[interval].transpose(1, 0, 2)

    segments = fft.irfft(spectra, 2 * _HOP_SAMPLES)
    # The squares of overlapping sine windows add up to one, which keeps the variance constant.
    segments *= np.sin(np.pi * (np.arange(2 * _HOP_SAMPLES) + 0.5) / (2 * _HOP_SAMPLES)).astype(
        np.float32
    )
    return (segments[:, :-1, _HOP_SAMPLES:] + segments[:, 1:, :_HOP_SAMPLES]).reshape(channels, -1)


def _compute_baseline_density() -> NDArray[np.float64]:
    """Return the spectrum before any gain; shape (channels, frequencies), µV²/Hz."""
    peaks = np.array([_ALPHA_DENSITY.get(region, 3.0) for region in _CHANNEL_REGIONS])
    alpha = peaks[:, None] * np.exp(-0.5 * (_FREQUENCIES - 10) ** 2)
    return 30 / np.maximum(_FREQUENCIES, 0.5) ** 1.3 + alpha


def _build_mixing_matrix() -> NDArray[np.float32]:
    """Return a matrix that correlates channels, most within a region, and keeps their power."""
    same_region = np.equal.outer(_CHANNEL_REGIONS, _CHANNEL_REGIONS)
    correlation = 0.2 + 0.3 * same_region + 0.5 * np.eye(len(_CHANNEL_REGIONS))
    return np.linalg.cholesky(correlation).astype(np.float32)


def add_blinks(microvolts: NDArray[np.float32], rate: float, rng: np.random.Generator) -> None:
    """Add on average ``rate`` blinks per second to a signal, shape (channels, samples)."""
    gains = [_BLINK_GAINS.get(region, 0.02) for region in _CHANNEL_REGIONS]
    blink = np.outer(gains, np.hanning(int(0.35 * SAMPLING_RATE)))
    samples, length = microvolts.shape[1], blink.shape[1]
    count = rng.poisson(rate * samples / SAMPLING_RATE)
    for start in rng.integers(0, samples - length, count):
        microvolts[:, start : start + length] += rng.uniform(80, 160) * blink


def _add_line_noise(microvolts: NDArray[np.float32], rng: np.random.Generator) -> None:
    one_second = np.sin(2 * np.pi * LINE_FREQUENCY * np.arange(SAMPLING_RATE) / SAMPLING_RATE)
    line_noise = rng.uniform(5, 25, (len(microvolts), 1, 1)) * one_second
    by_second = microvolts.reshape(len(microvolts), -1, SAMPLING_RATE)
    by_second += line_noise.astype(np.float32)


def format_enobio_files(nanovolts: NDArray[np.int32], start_time: datetime) -> dict[str, bytes]:
    """Return the .easy and .info files that NIC 2 would save for a signal, by suffix."""
    sample_count, start_ms = nanovolts.shape[1], int(start_time.timestamp()) * 1000
    channels = dict(zip(PAPER_CHANNELS, nanovolts, strict=True))
    channels["EXT"] = channels.pop(EXT_POSITION)
    table = pl.DataFrame({name: channels[name] for name in _DEVICE_ORDER}).with_columns(
        marker=0, time=start_ms + pl.int_range(sample_count) * (1000 // SAMPLING_RATE)
    )
    table.write_csv(easy := io.BytesIO(), separator="\t", include_header=False)
    info = _INFO.format(
        start=start_ms,
        channels=len(_DEVICE_ORDER),
        samples=sample_count,
        rate=SAMPLING_RATE,
        seconds=sample_count // SAMPLING_RATE,
        montage="\n".join(f"\tChannel {n}: {name}" for n, name in enumerate(_DEVICE_ORDER, 1)),
    )
    return {".easy": easy.getvalue(), ".info": info.encode()}
