import numpy as np

from eegdrive_bids.analysis.ratings import summarize_ratings_over_time
from eegdrive_bids.report.ratings import plot_ratings_over_time
from tests.report.designs import transform_study


def test_time_plot_matches_table(small_study):
    table = summarize_ratings_over_time(small_study)
    lines = plot_ratings_over_time(small_study).axes[0].lines
    for line, scenario in zip(lines, ("active", "autonomous"), strict=True):
        rows = table[table["scenario"] == scenario]
        np.testing.assert_allclose(line.get_xydata(), rows[["session_minute", "mean"]])


def test_time_axis_label_with_unknown_drive_order(small_study):
    study = transform_study(small_study, lambda table: table.assign(session_minute=np.nan))
    assert "in the drive" in plot_ratings_over_time(study).axes[0].get_xlabel()
