"""Confounds that follow the ``cognitive_load`` rating, for testing that no model is credited."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.simulate import signals
from eegdrive_bids.simulate.effects import BAND_STARTS
from eegdrive_bids.simulate.latent import RATING_MINUTES, SimulatedDrive

CONFOUNDS = ("muscle", "blink", "motion", "bad_channel", "duplicate", "class_ratio")
_SCALE, _HIGH_FROM = "cognitive_load", 3
#: For each type of noise: its channels, its band in Hz, and its RMS in µV per step of the rating.
_NOISE = {
    "muscle": (("F7", "F8", "T7", "T8", "P7", "P8", "O1", "O2"), (30, 125), 3.0),
    "motion": (PAPER_CHANNELS, (0.5, 2.5), 6.0),
}
_BLINKS_PER_SECOND_AND_STEP = 0.2
_BAD_CHANNEL = "C3"
_STATE_GAIN = 0.6


def check_confounds(confounds: Collection[str], subject_count: int) -> None:
    """Raise for an unknown confound, or one that needs more subjects."""
    for name in confounds:
        if name not in CONFOUNDS:
            raise build_name_error("confound", name, CONFOUNDS)
    if "duplicate" in confounds and subject_count < 2:
        raise EegdriveError(f"The confound duplicate needs 2 subjects, not {subject_count}.")


def plant_class_ratio(drives: Sequence[SimulatedDrive]) -> list[SimulatedDrive]:
    """Make the high class a third of each session, in an alpha state that alternates by subject.

    The state itself then says nothing about the class. Only its rarity in the session does.
    """
    planted = []
    for _, group in groupby(drives, attrgetter("subject", "scenario")):
        session = list(group)
        ratings = np.stack([drive.ratings[_SCALE] for drive in session])
        ranks = (-ratings).argsort(axis=None, stable=True).argsort().reshape(ratings.shape)
        is_high = ranks < ratings.size // 3
        ratings = np.where(is_high, ratings.clip(_HIGH_FROM), ratings.clip(max=_HIGH_FROM - 1))
        states = np.where(is_high, 1, -1) * (-1) ** int(session[0].subject.removeprefix("P"))
        for drive, values, state in zip(session, ratings, states, strict=True):
            gains = drive.log_gains.copy()
            gains[..., list(BAND_STARTS).index("alpha")] += _STATE_GAIN * state[:, None]
            ratings_by_scale = drive.ratings | {_SCALE: values}
            planted.append(replace(drive, ratings=ratings_by_scale, log_gains=gains))
    return planted


def add_artifacts(
    nanovolts: NDArray[np.int32],
    drive: SimulatedDrive,
    confounds: Collection[str],
    rng: np.random.Generator,
) -> None:
    """Add the artifacts among ``confounds`` to a drive's signal, shape (channels, samples)."""
    ratings, length = drive.ratings[_SCALE], RATING_MINUTES * 60 * signals.SAMPLING_RATE
    for index, steps in enumerate(ratings - 1 if confounds else ()):
        microvolts = np.zeros((len(PAPER_CHANNELS), length), np.float32)
        for name, (channels, band, rms) in _NOISE.items():
            if name in confounds:
                rows = list(map(PAPER_CHANNELS.index, channels))
                microvolts[rows] += steps * rms * _generate_noise((len(rows), length), band, rng)
        if "blink" in confounds:
            signals.add_blinks(microvolts, steps * _BLINKS_PER_SECOND_AND_STEP, rng)
        nanovolts[:, index * length : (index + 1) * length] += (1000 * microvolts).astype(np.int32)
    if "bad_channel" in confounds and np.mean(ratings >= _HIGH_FROM) >= 0.5:
        row = PAPER_CHANNELS.index(_BAD_CHANNEL)
        nanovolts[row] = nanovolts[row, 0]


def _generate_noise(
    shape: tuple[int, int], band: tuple[float, float], rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return noise with an RMS of 1 and a flat spectrum in ``band``."""
    frequencies = fft.rfftfreq(shape[1], 1 / signals.SAMPLING_RATE)
    in_band = (frequencies >= band[0]) & (frequencies < band[1])
    noise = fft.irfft(fft.rfft(rng.standard_normal(shape, np.float32)) * in_band)
    return noise / noise.std()
