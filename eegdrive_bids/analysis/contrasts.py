"""Pairs of conditions, each subject's difference between them, and cluster tests on the scalp."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from eegdrive_bids.analysis.groups import MIN_SUBJECTS, list_levels
from eegdrive_bids.analysis.outcomes import convert_to_decibels
from eegdrive_bids.core.channels import get_standard_montage, list_positioned_channels
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA

PERMUTATION_COUNT = 2048
#: Electrodes within this distance are neighbors, as adjacent ones of the 10-20 system are.
NEIGHBOR_METERS = 0.085
_MAP_COLUMNS = ["term", "band", "channel", "n_subjects", "difference_db", "p", "p_adjusted"]


@dataclass(frozen=True)
class Contrast:
    """Two conditions of a ``term``. ``labels`` is 0, 1 or NaN per window, an index of ``names``."""

    term: str
    names: tuple[str, str]
    labels: pd.Series
    windows: pd.DataFrame

    def __str__(self) -> str:
        return f"{self.names[1]} minus {self.names[0]}"

    def average_subjects(self, values: np.ndarray) -> np.ndarray:
        """Reduce (windows, ...) to (2, subjects, ...), for the subjects with both conditions.

        Conditions are paired within a scenario, unless no scenario of any subject has both.
        """
        table = pd.DataFrame(values.reshape(len(values), -1))
        for keys in (["subject", "scenario"], ["subject"]):
            groups = [self.windows[key] for key in keys]
            paired = self.labels.where(self.labels.groupby(groups).transform("nunique") == 2)
            if paired.notna().any():
                break
        means = table.groupby([paired, *groups]).mean().groupby(level=[0, 1]).mean()
        return means.to_numpy().reshape(2, len(means) // 2, *values.shape[1:])


def list_contrasts(study: StudySummary) -> list[Contrast]:
    """Return the outer levels of scenario and complexity, and the classes of each target."""
    windows, contrasts = study.windows, []
    for factor in ("scenario", "complexity"):
        if len(levels := list_levels(windows, factor)) > 1:
            labels = windows[factor].map({levels[0]: 0.0, levels[-1]: 1.0})
            contrasts.append(Contrast(factor, (levels[0], levels[-1]), labels, windows))
    for target, scale in study.scales.items():
        if scale.high_from is not None:
            labels = assign_classes(windows[target], scale)
            contrasts.append(Contrast(target, get_class_names(scale), labels, windows))
    return contrasts


def assign_classes(values: pd.Series, scale: Scale) -> pd.Series:
    """Return 1 for the high class, 0 for the low class, and NaN for a missing value."""
    return scale.is_high(values).astype(float).where(values.notna())


def get_class_names(scale: Scale) -> tuple[str, str]:
    """Return the names of a condition's two levels, or else ``low`` and ``high``."""
    names = [scale.levels.get(rating, "") for rating in scale.ratings]
    return (names[0], names[1]) if len(names) == 2 and all(names) else ("low", "high")


def compute_band_maps(study: StudySummary, contrasts: list[Contrast]) -> pd.DataFrame:
    """Test each contrast's paired differences with MNE's cluster permutation test.

    Returns
    -------
    DataFrame
        A row per ``term``, ``band`` and ``channel``: ``n_subjects``, the mean ``difference_db``,
        and the ``p`` of the channel's cluster, or NaN. ``p`` is corrected over channels and bands,
        and ``p_adjusted`` also over terms. It is empty without standard channel names, or
        without subjects who have both conditions.
    """
    from mne.stats import permutation_cluster_1samp_test
    from scipy.sparse import block_diag, coo_array

    channels = list_positioned_channels(study.channels)
    if not channels:
        return pd.DataFrame(columns=_MAP_COLUMNS)
    power = study.band_power[:, list(map(study.channels.index, channels))]
    decibels = convert_to_decibels(power).swapaxes(1, 2).reshape(len(power), -1)
    template = get_standard_montage().get_positions()["ch_pos"]
    positions = np.array([template[name] for name in channels])
    is_neighbor = np.linalg.norm(positions[:, None] - positions, axis=-1) <= NEIGHBOR_METERS
    adjacency = block_diag([coo_array(is_neighbor)] * len(study.settings.bands))
    index = pd.MultiIndex.from_product([study.settings.bands, channels], names=["band", "channel"])
    tables = {}
    for contrast in contrasts:
        low, high = contrast.average_subjects(decibels)
        if len(low) < MIN_SUBJECTS:
            continue
        _, clusters, cluster_p_values, _ = permutation_cluster_1samp_test(
            high - low,
            n_permutations=PERMUTATION_COUNT,
            stat_fun=_compute_t_values,
            threshold=stats.t.ppf(1 - ALPHA / 2, len(low) - 1),
            adjacency=adjacency,
            rng=0,
            verbose="error",
        )
        p_values = np.full(len(index), np.nan)
        for cluster, p in zip(clusters, cluster_p_values, strict=True):
            p_values[cluster] = p
        columns = {"n_subjects": len(low), "difference_db": (high - low).mean(0), "p": p_values}
        tables[contrast.term] = pd.DataFrame(columns, index)
    if not tables:
        return pd.DataFrame(columns=_MAP_COLUMNS)
    table = pd.concat(tables, names=["term"]).reset_index()
    return table.assign(p_adjusted=(table["p"] * len(tables)).clip(upper=1))


def _compute_t_values(samples: np.ndarray) -> np.ndarray:
    """Return one-sample t per column. A channel without variance, such as a reference, gets 0."""
    errors = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    return samples.mean(axis=0) / np.maximum(errors, 1e-12)
