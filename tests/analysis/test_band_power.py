from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from eegdrive_bids.analysis.band_power import summarize_band_power
from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.simulate.effects import FRONTAL_CHANNELS

DIFFERENCE = "map == 'active minus autonomous'"


def test_scenario_effect_is_largest_at_frontal_channels(effect_study):
    differences = summarize_band_power(effect_study).query(DIFFERENCE)
    assert len(differences) == 3 * 5 * 20 and set(differences["n_subjects"]) == {29}
    assert (differences["z"] > 0).all() and (differences["p_fdr"] < 0.05).all()
    largest = differences.groupby("channel")["z"].mean().nlargest(len(FRONTAL_CHANNELS))
    assert set(largest.index) == set(FRONTAL_CHANNELS)


def test_no_significant_difference_in_null_study(null_study):
    differences = summarize_band_power(null_study).query(DIFFERENCE)
    assert differences["p_fdr"].count() == 300 and differences["p_fdr"].min() > 0.05


def test_values_and_p_values_match_scipy(small_study):
    z = stats.zscore(np.log(small_study.band_power.astype(float))).mean(axis=-1)
    windows = small_study.windows.assign(z=z[:, PAPER_CHANNELS.index("O1")])
    late = windows.query("complexity == 'low' and drive_time >= 120")
    by_subject = late.pivot_table("z", "subject", "scenario")
    low = summarize_band_power(small_study).query("complexity == 'low'")
    actual = low.query("from_minute == 2 and channel == 'O1'")
    means = by_subject.mean()
    assert list(actual["z"]) == pytest.approx([*means, means.active - means.autonomous])
    assert actual["p"].iloc[2] == pytest.approx(stats.ttest_rel(*by_subject.to_numpy().T).pvalue)
    tested = low.query(DIFFERENCE)
    np.testing.assert_allclose(tested["p_fdr"], stats.false_discovery_control(tested["p"]))


def test_long_drives_get_longer_segments(small_study):
    long = replace(
        small_study,
        windows=small_study.windows.assign(drive_time=small_study.windows.drive_time * 50),
    )
    power = summarize_band_power(long)
    assert power["to_minute"].max() / power["to_minute"].min() <= 6
