from dataclasses import replace

import numpy as np
import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.report.attention import plot_attention, summarize_attention
from tests.report.designs import add_attention, build_results


def test_heatmap_maximum_is_at_most_attended_channel(small_study):
    results = add_attention(build_results(small_study, protocols=("loso", "cross-scenario")))
    attention = results.attention
    max_channel = attention["test_scenario"].map({"active": "O2", "autonomous": "T7"})
    boosted = attention["attention"] + (attention["channel"] == max_channel)
    results = replace(results, attention=attention.assign(attention=boosted))
    assert len(summarize_attention(results)) == 2 * 20

    by_channel, by_region, _ = plot_attention(results).axes
    assert "Fatigue, active" in by_channel.get_yticklabels()[0].get_text()
    for axes, expected in ((by_channel, ["O2", "T7"]), (by_region, ["occipital", "temporal"])):
        names = np.array([label.get_text() for label in axes.get_xticklabels()])
        assert list(names[axes.images[0].get_array().argmax(axis=1)]) == expected
    assert np.ptp(by_channel.images[0].get_array(), axis=1).tolist() == [1, 1]
    with pytest.raises(EegdriveError, match="Choose from: lda"):
        plot_attention(results, "majority")
