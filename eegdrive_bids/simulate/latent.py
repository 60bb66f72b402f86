"""Simulate a study's design, ratings and band power gains, without generating signals."""

from dataclasses import dataclass
from math import comb
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.simulate import effects

RATING_MINUTES = 2
MAX_SUBJECTS = 5000
MAX_MINUTES = 120

_BANDS = tuple(effects.BAND_STARTS)
_SCALE_STEPS = 4  # From 1 to 5.
_MILD_NAUSEA_RATE = 0.15


@dataclass(frozen=True)
class SimulatedDrive:
    """One simulated drive.

    Attributes
    ----------
    subject, scenario, complexity
        The labels of the drive.
    day
        The index of the session among the subject's sessions, from 0.
    order
        Its position in the session, from 1.
    ratings
        For each scale, the rating given at minute 2, 4, ...; shape (intervals,).
    log_gains
        The natural logarithm of the factor on power in each rated interval; shape (intervals,
        channels, bands), in the order of `PAPER_CHANNELS` and `effects.BAND_STARTS`.
    """

    subject: str
    scenario: str
    complexity: str
    day: int
    order: int
    ratings: dict[str, NDArray[np.int64]]
    log_gains: NDArray[np.float64]


def simulate_drives(
    subjects: int = 6, minutes: int = 4, seed: int = 0, null: bool = False
) -> list[SimulatedDrive]:
    """Draw the ratings and band gains of the study that `simulate_study` would write.

    Parameters
    ----------
    subjects, minutes
        The number of subjects, and the duration of a drive in minutes.
    seed
        The random seed.
    null
        Keep the ratings, but make the gains independent of ratings, time, complexity and scenario.

    Returns
    -------
    list of SimulatedDrive
        The drives, ordered by subject and then by time.

    Examples
    --------
    >>> simulate_drives(subjects=1, minutes=10)[0].log_gains.shape
    (5, 20, 5)
    """
    _check_range("subjects", subjects, 1, MAX_SUBJECTS)
    _check_range("minutes", minutes, RATING_MINUTES, MAX_MINUTES)
    _check_range("seed", seed, 0, 2**63)
    width = max(2, len(str(subjects)))
    return [
        drive
        for subject_index in range(subjects)
        for drive in _simulate_subject(
            f"P{subject_index + 1:0{width}}",
            _select_scenarios(subject_index, subjects),
            minutes // RATING_MINUTES,
            null,
            np.random.default_rng([seed, subject_index]),
        )
    ]


def _check_range(name: str, value: int, minimum: int, maximum: int) -> None:
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        raise EegdriveError(
            f"{name} must be an integer from {minimum} to {maximum}, not {value!r}."
        )


def _select_scenarios(subject_index: int, subjects: int) -> tuple[str, ...]:
    """Omit one scenario for the last subjects. As in the paper, each scenario lacks 2 in 33."""
    reverse_index = subjects - 1 - subject_index
    if reverse_index < 2 * (2 * subjects // 33):
        return (effects.SCENARIOS[reverse_index % 2],)
    return effects.SCENARIOS


def _simulate_subject(
    subject: str,
    scenarios: tuple[str, ...],
    interval_count: int,
    null: bool,
    rng: np.random.Generator,
) -> list[SimulatedDrive]:
    biases = dict(zip(effects.TRENDS, rng.normal(size=len(effects.TRENDS)), strict=True))
    subject_gains = _draw_nuisance_gains(effects.PERSON_SPREAD, 1, rng)
    progress = np.linspace(0, 1, len(effects.COMPLEXITIES) * interval_count).reshape(
        -1, interval_count
    )
    drives = []
    for day, scenario in enumerate(rng.permutation(scenarios).tolist()):
        session_gains = subject_gains + _draw_nuisance_gains(effects.SESSION_SPREAD, 1, rng)
        for index, complexity in enumerate(rng.permutation(effects.COMPLEXITIES).tolist()):
            ratings = {
                scale: _draw_ratings(
                    trends[scenario], complexity, progress[index], biases[scale], rng
                )
                for scale, trends in effects.TRENDS.items()
            }
            # Nausea stays below the exclusion threshold.
            ratings["nausea"] = rng.binomial(1, _MILD_NAUSEA_RATE, interval_count)
            gains = session_gains + _draw_nuisance_gains(
                effects.INTERVAL_SPREAD, interval_count, rng
            )
            # Drawn under `null` too, so that the random stream stays the same.
            effect_gains = _draw_effect_gains(scenario, ratings, rng)
            gains = gains if null else gains + effect_gains
            drives.append(
                SimulatedDrive(subject, scenario, complexity, day, index + 1, ratings, gains)
            )
    return drives


def _draw_ratings(
    trend: effects.Trend,
    complexity: str,
    progress: NDArray[np.float64],
    bias: float,
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    """Draw ratings as 1 plus a binomial count, whose mean is the trend even near 1 and 5."""
    mean = trend.first + (trend.last - trend.first) * progress
    mean += trend.by_complexity[effects.COMPLEXITIES.index(complexity)]
    probability = (mean - 1) / _SCALE_STEPS
    probability_masses = [
        comb(_SCALE_STEPS, count) * probability**count * (1 - probability) ** (_SCALE_STEPS - count)
        for count in range(_SCALE_STEPS)
    ]
    fraction = effects.RATING_HABIT_SHARE
    latent_scores = rng.normal(fraction**0.5 * bias, (1 - fraction) ** 0.5, len(progress))
    quantiles = np.array([NormalDist().cdf(value) for value in latent_scores])
    return 1 + (np.cumsum(probability_masses, axis=0) < quantiles).sum(axis=0)


def _draw_nuisance_gains(
    stds: tuple[float, float, float], count: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    global_std, band_std, channel_std = stds
    return (
        rng.normal(0, global_std, (count, 1, 1))
        + rng.normal(0, band_std, (count, 1, len(_BANDS)))
        + rng.normal(0, channel_std, (count, len(PAPER_CHANNELS), len(_BANDS)))
    )


def _draw_effect_gains(
    scenario: str, ratings: dict[str, NDArray[np.int64]], rng: np.random.Generator
) -> NDArray[np.float64]:
    gains = np.zeros((len(ratings["nausea"]), len(PAPER_CHANNELS), len(_BANDS)))
    for scale, effect in effects.EFFECTS.items():
        state = rng.normal(ratings[scale] - effects.NEUTRAL_RATING, effects.MISREPORT_SPREAD)
        channel_indices = _get_channel_indices(effect.channels(scenario))
        gains[:, channel_indices, _BANDS.index(effect.band)] += effect.gain * state[:, None]
    if scenario == "autonomous":
        gains += effects.AUTONOMOUS_GAIN
        gains[:, _get_channel_indices(effects.FRONTAL_CHANNELS)] += effects.AUTONOMOUS_FRONTAL_GAIN
    return gains


def _get_channel_indices(channels: tuple[str, ...]) -> list[int]:
    return [PAPER_CHANNELS.index(name) for name in channels]
