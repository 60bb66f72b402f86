"""The ground truth of a simulated study, against which an analysis can be checked.

The rating trends follow those that Angkan et al. (arXiv:2512.09190) describe. Which channels and
bands a rating affects is invented, and does not describe real drivers.

Power gains and their standard deviations are natural logarithms: 0.69 doubles the power.
"""

from typing import NamedTuple

from eegdrive_bids.core.channels import REGIONS

SCENARIOS = ("active", "autonomous")
COMPLEXITIES = ("low", "medium", "high")
#: The lower edge of each band in Hz. A band ends where the next begins.
BAND_STARTS = {"delta": 0.0, "theta": 4.0, "alpha": 8.0, "beta": 12.0, "gamma": 31.0}


class Trend(NamedTuple):
    """The mean rating at a session's first and last prompt, and each complexity's offset."""

    first: float
    last: float
    by_complexity: tuple[float, float, float]


class Effect(NamedTuple):
    """A rating's effect on the power of one band: ``gain`` per step of the scale.

    It acts on the ``shared`` channels in both scenarios, and on the ``own`` channels of the
    scenario being driven. Only part of it therefore transfers to the other scenario.
    """

    band: str
    gain: float
    shared: tuple[str, ...]
    own: dict[str, tuple[str, ...]]

    def channels(self, scenario: str) -> tuple[str, ...]:
        """Return every channel that is affected in ``scenario``."""
        return self.shared + self.own[scenario]


TRENDS = {
    "cognitive_load": {
        "active": Trend(2.7, 2.1, (-0.6, 0.0, 0.6)),
        "autonomous": Trend(2.1, 2.1, (-0.4, 0.0, 0.4)),
    },
    "fatigue": {
        "active": Trend(1.3, 2.7, (0.25, -0.1, -0.15)),
        "autonomous": Trend(1.3, 3.0, (0.25, -0.1, -0.15)),
    },
    "valence": {
        "active": Trend(3.0, 3.0, (0.2, 0.15, -0.35)),
        "autonomous": Trend(2.6, 2.6, (0.2, 0.15, -0.35)),
    },
    "arousal": {
        "active": Trend(3.1, 2.4, (-0.35, -0.05, 0.4)),
        "autonomous": Trend(2.3, 2.3, (-0.3, -0.05, 0.35)),
    },
}

EFFECTS = {
    "cognitive_load": Effect(
        "theta", 0.4, ("Fz", "F3", "F4", "Cz"), {"active": ("F7", "F8"), "autonomous": ("P3", "P4")}
    ),
    "fatigue": Effect(
        "alpha", 0.4, ("O1", "O2", "Pz", "P4"), {"active": ("P3", "P7"), "autonomous": ("C3", "C4")}
    ),
    "valence": Effect(
        "gamma",
        0.4,
        ("T7", "T8", "F7", "P8"),
        {"active": ("Fp1", "Fp2"), "autonomous": ("O1", "O2")},
    ),
    "arousal": Effect(
        "beta", 0.4, ("C3", "C4", "Cz", "P7"), {"active": ("Pz", "P8"), "autonomous": ("Fpz", "F8")}
    ),
}
#: The rating at which an effect is zero.
NEUTRAL_RATING = 2.5

#: Added to every channel and band in autonomous driving.
AUTONOMOUS_GAIN = -0.25
#: An additional gain at `FRONTAL_CHANNELS`.
AUTONOMOUS_FRONTAL_GAIN = -0.3
FRONTAL_CHANNELS = REGIONS["prefrontal"] + REGIONS["frontal"]

#: The fraction of a rating's variance around its trend that is due to the subject's bias.
RATING_HABIT_SHARE = 0.1
#: The standard deviation of the latent state around its rating, in steps of the scale.
MISREPORT_SPREAD = 0.35

# Standard deviations of the gains that are independent of the ratings: global, per band, and per
# channel and band.
PERSON_SPREAD = (0.2, 0.15, 0.12)
SESSION_SPREAD = (0.05, 0.05, 0.06)
INTERVAL_SPREAD = (0.04, 0.04, 0.05)
