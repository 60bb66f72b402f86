"""The EEG outcomes of an analysis: log band power per region, and ratios between bands."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from eegdrive_bids.core.channels import list_positioned_channels
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.preprocessing.spectra import MIN_POWER

#: The letters of the 10-05 names in each region. The paper's channels get the paper's regions.
_REGION_PATTERNS = {
    "prefrontal": "Fp|AFp?|N",
    "frontal": "F|AFF|FFC",
    "central": "C|FC|CP|FCC|CCP",
    "temporal": "F*TT?P?",
    "parietal": "P|CPP|TPP|PPO",
    "occipital": "O|POO?|OI|I",
}
#: Left and right. The first pair that a study has is used.
_ASYMMETRY_PAIRS = [("F3", "F4"), ("F7", "F8"), ("AF3", "AF4"), ("AF7", "AF8"), ("Fp1", "Fp2")]
#: The bands of the numerator and the denominator, and the regions. No regions means all channels.
_RATIOS: dict[str, tuple[list[str], list[str], list[str]]] = {
    "engagement_index": (["beta"], ["alpha", "theta"], ["central", "parietal"]),
    "fatigue_index": (["theta", "alpha"], ["beta"], []),
    "theta_beta_ratio": (["theta"], ["beta"], []),
}
_MARKERS = (
    ("frontal_theta", "prefrontal_theta", "all_theta"),
    ("parietal_alpha", "occipital_alpha", "temporal_alpha", "all_alpha"),
)


def convert_to_decibels(power: np.ndarray) -> np.ndarray:
    """Convert power in µV² to dB relative to 1 µV²."""
    return 10 * np.log10(np.maximum(power, MIN_POWER), dtype=np.float64)


def group_channels(channels: Sequence[str]) -> dict[str, list[int]]:
    """Return the channel indices of each region. Without standard names, the region is ``all``."""
    positioned = list_positioned_channels(channels)
    letters = [re.sub(r"(\d+h?|z)$", "", name) * (name in positioned) for name in channels]
    regions = {
        region: [index for index, text in enumerate(letters) if re.fullmatch(pattern, text)]
        for region, pattern in _REGION_PATTERNS.items()
    }
    return {k: v for k, v in regions.items() if v} or {"all": list(range(len(channels)))}


def select_markers(outcomes: pd.DataFrame, definitions: dict[str, str]) -> list[str]:
    """Return frontal theta and parietal alpha, or their nearest substitutes, and the indices."""
    nearest = [next((name for name in names if name in outcomes), None) for names in _MARKERS]
    return [*filter(None, nearest), *definitions]


def compute_outcomes(study: StudySummary) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return a row of outcomes in dB per window, and the definition of each index among them.

    The outcomes are ``REGION_BAND``, and the indices whose channels and bands the study has.
    """
    bands, channels = list(study.settings.bands), study.channels
    regions, decibels = group_channels(channels), convert_to_decibels(study.band_power)
    outcomes = {
        f"{region}_{band}": decibels[:, indices, band_index].mean(axis=1)
        for region, indices in regions.items()
        for band_index, band in enumerate(bands)
    }
    definitions = {}
    pairs = [pair for pair in _ASYMMETRY_PAIRS if set(pair) <= set(channels)]
    if pairs and "alpha" in bands:
        left, right = (decibels[:, channels.index(n), bands.index("alpha")] for n in pairs[0])
        outcomes["frontal_asymmetry"] = right - left
        definitions["frontal_asymmetry"] = "alpha at {1} minus {0}".format(*pairs[0])
    for name, (numerator, denominator, region_names) in _RATIOS.items():
        indices = [index for region in region_names for index in regions.get(region, [])]
        if not {*numerator, *denominator} <= set(bands) or (region_names and not indices):
            continue
        power = study.band_power[:, indices or slice(None)]
        upper, lower = (
            convert_to_decibels(power[..., list(map(bands.index, names))].sum(axis=-1))
            for names in (numerator, denominator)
        )
        outcomes[name] = (upper - lower).mean(axis=1)
        location = ", ".join(channels[index] for index in indices) or "all channels"
        sums = (f"({' + '.join(n)})" if len(n) > 1 else n[0] for n in (numerator, denominator))
        definitions[name] = f"{' / '.join(sums)} at {location}"
    return pd.DataFrame(outcomes), definitions
