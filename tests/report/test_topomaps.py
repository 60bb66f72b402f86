from dataclasses import replace

import mne
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from eegdrive_bids.analysis.band_power import summarize_band_power
from eegdrive_bids.core.channels import PAPER_CHANNELS, get_standard_montage
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.report.topomaps import (
    draw_maps,
    group_complexities,
    plot_topomaps,
    project_positions,
)
from tests.report.designs import transform_study


def test_figures_share_color_scale(small_study):
    power = summarize_band_power(small_study)
    assert list(power["complexity"].unique()) == ["high", "medium", "low"]
    figures = [plot_topomaps(small_study, power, [level]) for level in ("high", "low")]
    limit = power["z"].abs().max()
    assert {figure.axes[0].images[0].get_clim() for figure in figures} == {(-limit, limit)}
    with pytest.raises(EegdriveError, match="Did you mean 'high'"):
        plot_topomaps(small_study, power, ["hihg"])


def test_no_difference_map_with_disjoint_subjects(small_study):
    disjoint = transform_study(
        small_study, lambda t: t[(t.subject > "P04") == (t.scenario == "active")]
    )
    power = summarize_band_power(disjoint)
    assert set(power["map"]) == {"active", "autonomous"}
    assert len(plot_topomaps(disjoint, power, ["low"]).axes[0].get_yticks()) == 2


def test_positions_match_mne_layout():
    info = mne.create_info(list(PAPER_CHANNELS), 1.0, "eeg").set_montage(get_standard_montage())
    expected, actual = (
        mne.channels.make_eeg_layout(info).pos[:, :2],
        project_positions(PAPER_CHANNELS),
    )
    assert (stats.pearsonr(expected, actual).statistic > 0.99).all()


def test_peak_is_drawn_at_its_electrode():
    values = np.zeros((2, 3, 20))
    values[1, 2, PAPER_CHANNELS.index("F3")] = 1
    axes = Figure().subplots()
    pixels = draw_maps(axes, PAPER_CHANNELS, values, values > 0, 1).get_array()
    peak = np.array(np.unravel_index(pixels.argmax(), pixels.shape))
    row, column = (peak + 0.5) / pixels.shape * (2, 3) - 0.5
    assert pixels.max() == pytest.approx(1, abs=0.1)
    assert 0.5 < row < 1 and 1.5 < column < 2  # Left and anterior; rows increase downward.
    assert axes.lines[-1].get_xydata()[0] == pytest.approx([column, row], abs=0.02)


@pytest.mark.parametrize("channels", [["Cz"], ["Fz", "Cz", "Pz"], ["TP9", "AF7", "AF8", "TP10"]])
def test_sparse_montage_covers_one_region_around_electrodes(channels):
    values, axes = np.ones((1, 1, len(channels))), Figure().subplots()
    image = draw_maps(axes, channels, values, values < 0, 1)
    np.testing.assert_allclose(image.get_array(), 1)
    region = image.get_clip_path().get_fully_transformed_path()
    assert len(region.to_polygons()) == 1
    assert region.contains_points(axes.transData.transform(axes.lines[0].get_xydata())).all()
    assert not region.contains_point(axes.transData.transform((0.15, 0.35)))  # Near O2.


def test_many_complexities_are_columns_of_one_figure(small_study):
    levels = [f"level{number}" for number in range(8, 12)]
    complexities = np.random.default_rng(0).choice(levels, len(small_study.windows))
    study = replace(small_study, windows=small_study.windows.assign(complexity=complexities))
    power = summarize_band_power(study)
    assert group_complexities(power) == [levels]
    axes = plot_topomaps(study, power, levels).axes[0]
    assert [label.get_text().split()[0] for label in axes.get_xticklabels()] == levels
    pixels = axes.images[0].get_array()
    cell = np.hsplit(np.vsplit(pixels, 6)[1], 4)[2]
    single = plot_topomaps(study, power, ["level10"]).axes[0].images[0].get_array()
    np.testing.assert_allclose(cell, np.hsplit(np.vsplit(single, 3)[0], 2)[1])
