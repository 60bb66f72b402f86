"""Band power per channel, by complexity, scenario and time in the drive."""

import math

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from eegdrive_bids.analysis.groups import NotApplicableError, compute_paired_tests, sort_labels
from eegdrive_bids.evaluation.results import StudySummary

_SEGMENT_MINUTES = 2
#: Longer drives get longer segments.
_MAX_SEGMENTS = 6
SEGMENT_COLUMNS = ["from_minute", "to_minute"]


def summarize_band_power(study: StudySummary) -> pd.DataFrame:
    """Average z-scored log power over bands, over each subject's windows, and over subjects.

    Returns
    -------
    DataFrame
        A row per ``complexity`` (descending), ``map``, ``from_minute``, ``to_minute`` and
        ``channel``: ``n_subjects`` and ``z``. A map is a scenario, or the first scenario minus
        another within subjects. Differences have ``p``, and ``p_fdr`` adjusted per complexity.
    """
    windows = study.windows
    if not (windows["scenario"] + windows["complexity"]).ne("").any():
        raise NotApplicableError("The study has neither scenarios nor complexities.")
    keys = windows[["complexity", "scenario", "subject"]].join(_assign_segments(windows))
    z_scores = pd.DataFrame(
        _compute_mean_z_scores(study.band_power),
        index=pd.MultiIndex.from_frame(keys),
        columns=pd.Index(study.channels, name="channel"),
    )
    means = z_scores.groupby(list(keys)).mean()
    complexities = [name for name in reversed(sort_labels(windows["complexity"])) if name] or [""]
    tables = {name: _compare_scenarios(means.loc[name]) for name in complexities}
    return pd.concat(tables, names=["complexity"]).query("n_subjects > 0").reset_index()


def _assign_segments(windows: pd.DataFrame) -> pd.DataFrame:
    minutes = windows["drive_time"].clip(lower=0) / 60
    length = _SEGMENT_MINUTES * (1 + math.floor(minutes.max() / _SEGMENT_MINUTES / _MAX_SEGMENTS))
    starts = (minutes // length * length).astype(int)
    ends = (starts + length).clip(upper=math.floor(minutes.max()) + 1)
    return pd.DataFrame({"from_minute": starts, "to_minute": ends})


def _compute_mean_z_scores(band_power: np.ndarray) -> np.ndarray:
    """Reduce (windows, channels, bands) to (windows, channels), band by band to save memory."""
    total = np.zeros(band_power.shape[:2])
    for band in np.moveaxis(band_power, -1, 0):
        log_power = np.log(np.maximum(band, np.finfo(np.float32).tiny), dtype=np.float64)
        total += (log_power - log_power.mean(axis=0)) / np.maximum(log_power.std(axis=0), 1e-9)
    return total / band_power.shape[-1]


def _compare_scenarios(subject_means: pd.DataFrame) -> pd.DataFrame:
    wide = subject_means.unstack(SEGMENT_COLUMNS)
    wide = wide.reorder_levels([*SEGMENT_COLUMNS, "channel"], axis=1)
    by_scenario = {name: wide.loc[name] for name in sort_labels(wide.index.unique("scenario"))}
    maps = {
        name: pd.DataFrame({"n_subjects": means.count(), "z": means.mean(), "p": np.nan})
        for name, means in by_scenario.items()
    }
    first, *others = by_scenario
    for other in others:
        tests = compute_paired_tests(by_scenario[first], by_scenario[other])
        maps[f"{first} minus {other}"] = tests.rename(columns={"difference": "z"})
    table = pd.concat(maps, names=["map"]).assign(p_fdr=np.nan)
    is_tested = table["p"].notna()
    table.loc[is_tested, "p_fdr"] = false_discovery_control(table.loc[is_tested, "p"])
    return table
