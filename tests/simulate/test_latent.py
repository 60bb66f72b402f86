from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.simulate import effects
from eegdrive_bids.simulate.latent import simulate_drives


def tabulate_prompts(drives):
    """A row per rating, and the gains of the same rows."""
    table = pd.DataFrame(
        {"subject": drive.subject, "scenario": drive.scenario, "complexity": drive.complexity}
        | {"prompt": (drive.order - 1) * len(drive.log_gains) + index}
        | {scale: ratings[index] for scale, ratings in drive.ratings.items()}
        for drive in drives
        for index in range(len(drive.log_gains))
    )
    return table, np.concatenate([drive.log_gains for drive in drives])


@pytest.fixture(scope="module")
def large_study():
    return tabulate_prompts(simulate_drives(200, 10))


def test_design_of_33_subjects_matches_paper():
    drives = simulate_drives(33, 10)
    subjects = {s: {d.subject for d in drives if d.scenario == s} for s in effects.SCENARIOS}
    assert len(drives) == 186
    assert [len(group) for group in subjects.values()] == [31, 31]
    assert len(subjects["active"] & subjects["autonomous"]) == 29
    assert {drive.log_gains.shape for drive in drives} == {(5, 20, 5)}
    first_counts = Counter(drive.complexity for drive in drives if drive.order == 1)
    assert min(first_counts[complexity] for complexity in effects.COMPLEXITIES) > 10


def test_small_study_has_both_scenarios_and_classes():
    table, _ = tabulate_prompts(simulate_drives(16, 4))
    high = (table[list(effects.EFFECTS)] >= 3).groupby([table.subject, table.scenario])
    assert high.ngroups == 32
    assert ((high.nunique() == 2).mean() > 0.7).all()
    assert table.nausea.max() == 1


def test_ratings_follow_the_papers_trends(large_study):
    table, _ = large_study
    by_time = table.groupby(["scenario", "prompt"]).mean(numeric_only=True)
    by_level = table.groupby(["scenario", "complexity"]).mean(numeric_only=True)
    for scenario, fatigue, load in [("active", 2.7, (1.8, 3)), ("autonomous", 3, (1.7, 2.5))]:
        time, level = by_time.loc[scenario], by_level.loc[scenario]
        assert time.fatigue[[0, 14]].tolist() == pytest.approx([1.3, fatigue], abs=0.2)
        assert level.cognitive_load[["low", "high"]].tolist() == pytest.approx(load, abs=0.12)
        assert level.fatigue.idxmax() == "low"
        assert level.valence.idxmin() == level.arousal.idxmax() == "high"
        for scale in ("cognitive_load", "arousal"):
            decrease = time[scale][:5].mean() - time[scale][10:].mean()
            assert (decrease > 0.25) if scenario == "active" else (abs(decrease) < 0.15)
    affect = table.groupby("scenario")[["valence", "arousal"]].mean()
    assert (affect.loc["active"] > affect.loc["autonomous"] + 0.2).all()


@pytest.mark.parametrize("scenario", effects.SCENARIOS)
def test_effect_is_limited_to_its_channels_and_band(large_study, scenario):
    table, gains = large_study
    rows = table.scenario == scenario
    design = table.loc[rows, list(effects.EFFECTS)].assign(constant=1)
    slopes = np.linalg.lstsq(design, gains[rows].reshape(rows.sum(), -1))[0].reshape(-1, 20, 5)
    for slope, effect in zip(slopes, effects.EFFECTS.values(), strict=False):
        expected = pd.DataFrame(0.0, PAPER_CHANNELS, list(effects.BAND_STARTS))
        expected.loc[list(effect.channels(scenario)), effect.band] = effect.gain
        np.testing.assert_allclose(slope, expected, atol=0.06)


def test_autonomous_power_reduction_is_largest_frontally(large_study):
    table, gains = large_study
    active = (table.scenario == "active").to_numpy()
    drop = pd.Series((gains[active].mean(0) - gains[~active].mean(0)).mean(1), PAPER_CHANNELS)
    frontal_channels = list(effects.FRONTAL_CHANNELS)
    assert (
        0.1
        < drop.drop(frontal_channels).min()
        < drop.drop(frontal_channels).max()
        < drop[frontal_channels].min()
    )


def test_null_keeps_ratings_and_removes_effects(large_study):
    table, gains = tabulate_prompts(simulate_drives(200, 10, null=True))
    pd.testing.assert_frame_equal(table, large_study[0])
    predictors = table[[*effects.EFFECTS, "prompt"]].assign(
        scenario=table.scenario == "active", complexity=table.complexity == "high"
    )
    centered = (predictors - predictors.groupby(table.subject).transform("mean")).astype(float)

    def compute_min_p_values(values):
        subjects = table.groupby("subject").indices.values()
        slopes = [centered.iloc[rows].T @ values[rows].reshape(len(rows), -1) for rows in subjects]
        return stats.ttest_1samp(slopes, 0).pvalue.min(axis=1)

    assert (compute_min_p_values(gains) > 0.01 / 700).all()
    assert (compute_min_p_values(large_study[1]) < 0.01 / 700).all()


@pytest.mark.parametrize(
    "arguments",
    [{"subjects": 0}, {"subjects": 10**9}, {"minutes": 1}, {"minutes": 2.5}, {"seed": -1}],
)
def test_out_of_range_arguments_are_rejected(arguments):
    with pytest.raises(EegdriveError, match=f"{next(iter(arguments))} must be an integer from"):
        simulate_drives(**arguments)
