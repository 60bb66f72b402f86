from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from eegdrive_bids.analysis import ratings
from eegdrive_bids.simulate.effects import COMPLEXITIES, SCENARIOS, TRENDS
from tests.report.designs import build_study, transform_study


@pytest.fixture(scope="module")
def large_study():
    """Enough subjects to estimate each simulated trend precisely."""
    return build_study(300, windows_per_rating=1)


def test_time_trends_match_simulation(large_study):
    table = ratings.summarize_ratings_over_time(large_study)
    assert len(table) == len(TRENDS) * len(SCENARIOS) * 15
    for (scale, scenario), rows in table.groupby(["scale", "scenario"]):
        line = np.polyfit(rows["session_minute"], rows["mean"], 1)
        trend = TRENDS[scale][scenario]
        assert np.polyval(line, [2, 30]) == pytest.approx([trend.first, trend.last], abs=0.15)


def test_complexity_effects_match_simulation(large_study):
    table = ratings.summarize_ratings_by_complexity(large_study).set_index(
        ["scale", "scenario", "complexity"]
    )
    for scale, trends in TRENDS.items():
        for scenario, trend in trends.items():
            means = np.array([table["mean"][scale, scenario, level] for level in COMPLEXITIES])
            assert means - means.mean() == pytest.approx(trend.by_complexity, abs=0.1)


def test_complexity_effect_on_load_is_significant(effect_study):
    tests = ratings.compare_complexities(effect_study).query("scale == 'cognitive_load'")
    assert len(tests) == 6
    assert (tests["difference"] > 0).all() and (tests["p_holm"] < 0.05).all()


def test_affect_is_lower_in_autonomous_scenario(effect_study):
    means = (
        ratings.summarize_affect(effect_study).groupby("scenario")[["valence", "arousal"]].mean()
    )
    assert (means.loc["active"] - means.loc["autonomous"] > 0.2).all()


def test_means_and_p_values_match_scipy(effect_study):
    unbalanced = transform_study(
        effect_study, lambda table: table[(table.subject > "P10") | (table.minute == 2)]
    )
    active = unbalanced.ratings.query("scenario == 'active'")
    means = active.pivot_table("fatigue", "subject", "complexity")
    query = "scale == 'fatigue' and scenario == 'active' and complexity == 'high'"
    row = ratings.summarize_ratings_by_complexity(unbalanced).query(query).squeeze()
    assert [row["mean"], row["se"]] == pytest.approx([means.high.mean(), stats.sem(means.high)])
    test = ratings.compare_complexities(unbalanced).query(f"{query} and against == 'low'").squeeze()
    assert test["p"] == pytest.approx(stats.ttest_rel(means.high, means.low).pvalue)


def test_p_value_with_zero_variance(small_study):
    pair = transform_study(small_study, lambda table: table[table.subject <= "P02"])
    pair = transform_study(
        pair, lambda table: table.assign(fatigue=1.0 + (table.complexity == "high"))
    )
    assert ratings.compare_complexities(pair)["p"].min() == 0.5


def test_unknown_drive_order_uses_drive_time(small_study):
    def remove_order(table):
        return table.assign(session_minute=table.session_minute.where(table.subject != "P01"))

    unordered = transform_study(small_study, remove_order)
    table = ratings.summarize_ratings_over_time(unordered)
    assert set(table["drive_minute"]) == {2, 4} and set(table["n_subjects"]) == {8}


def test_irregular_prompts_are_pooled(effect_study):
    jitter = pd.Series(np.random.default_rng(0).uniform(-1, 0, len(effect_study.ratings)))
    table = effect_study.ratings.assign(
        session_minute=effect_study.ratings["session_minute"] + jitter
    )
    pooled = ratings.summarize_ratings_over_time(replace(effect_study, ratings=table))
    assert pooled["session_minute"].nunique() <= 16


def test_time_points_of_one_subject_are_omitted(effect_study):
    expected = ratings.summarize_ratings_over_time(effect_study)
    last = effect_study.ratings.query("subject == 'P01' and session_minute == 30")
    extra = last.assign(minute=12.0, session_minute=32.0, fatigue=5.0)
    extended = replace(
        effect_study, ratings=pd.concat([effect_study.ratings, extra], ignore_index=True)
    )
    pd.testing.assert_frame_equal(ratings.summarize_ratings_over_time(extended), expected)
