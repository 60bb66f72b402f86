"""Figure 13: the channels that a Transformer attends to."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from eegdrive_bids.analysis.groups import NotApplicableError
from eegdrive_bids.core.channels import REGIONS
from eegdrive_bids.core.errors import build_name_error
from eegdrive_bids.evaluation.results import Results
from eegdrive_bids.report import style
from eegdrive_bids.report.formatting import format_scenarios, format_target
from eegdrive_bids.report.style import create_figure, escape_label

_CHANNEL_REGIONS = {channel: region for region, channels in REGIONS.items() for channel in channels}
_ROW_KEYS = ["model", "target", "train_scenario", "test_scenario", "adapt"]


def summarize_attention(results: Results) -> pd.DataFrame:
    """Average the attention over subjects: within scenarios, or else in the first protocol run.

    Returns
    -------
    DataFrame
        A row per model, target, setting and ``channel``: its ``region``, its fraction of the
        ``attention``, and that fraction scaled to 0-1 over the channels as ``importance``.
    """
    attention = results.attention
    if attention.empty:
        raise NotApplicableError("No Transformer was trained.")
    protocols = list(attention["protocol"].unique())
    selected = attention[attention["protocol"] == ("loso" if "loso" in protocols else protocols[0])]
    table = selected.groupby([*_ROW_KEYS, "channel"], sort=False, as_index=False)[
        "attention"
    ].mean()
    fractions = table.groupby(_ROW_KEYS)["attention"]
    minimum, maximum = fractions.transform("min"), fractions.transform("max")
    table.insert(len(_ROW_KEYS) + 1, "region", table["channel"].map(_CHANNEL_REGIONS).fillna(""))
    scaled = (table["attention"] - minimum) / (maximum - minimum).clip(lower=1e-12)
    return table.assign(importance=scaled)


def plot_attention(results: Results, model: str | None = None) -> Figure:
    """Draw Figure 13 for ``model``; by default the first that has attention."""
    table = summarize_attention(results)
    models = list(table["model"].unique())
    model = model or models[0]
    if model not in models:
        raise build_name_error("model with attention", model, models)
    table = table[table["model"] == model]
    channels = [name for name in _CHANNEL_REGIONS if name in results.study.channels]
    channels += [name for name in results.study.channels if name not in _CHANNEL_REGIONS]
    by_channel = table.pivot_table("importance", _ROW_KEYS, "channel", sort=False)[channels]
    by_region = table.pivot_table("importance", _ROW_KEYS, "region", sort=False)
    by_region = by_region[[region for region in REGIONS if region in by_region]]
    blocks = [by_channel] if by_region.empty else [by_channel, by_region.loc[by_channel.index]]

    title = f"Channel attention of {model} (adapt: {results.provenance.settings.adapt})"
    widths = [max(0.27 * block.shape[1], 0.6) for block in blocks]
    size = max(style.DOUBLE_COLUMN, 0.4 * sum(widths) + 2.5), 1.8 + 0.32 * len(by_channel)
    figure = create_figure(title, results.study.synthetic, *size)
    grid = figure.subplots(1, len(blocks), sharey=True, width_ratios=widths, squeeze=False)[0]
    for index, (axes, block) in enumerate(zip(grid, blocks, strict=True)):
        style.set_font_sizes(axes)
        image = _draw_heatmap(axes, block)
        style.set_panel_title(axes, index, ("Channel", "Region (mean)")[index])
    ranges = table.groupby(_ROW_KEYS)["attention"].agg(["min", "max"]).loc[by_channel.index]
    labels = [
        escape_label(
            ", ".join(filter(None, [format_target(target), format_scenarios(train, test)])), 40
        )
        + f"\n(range: {low:.2%} to {high:.2%})"
        for (_, target, train, test, _), low, high in ranges.itertuples()
    ]
    grid[0].set_yticks(range(len(labels)), labels)
    style.add_colorbar(figure, image, "Scaled attention", ax=list(grid), pad=0.02, aspect=15)
    return figure


def _draw_heatmap(axes: Axes, block: pd.DataFrame) -> AxesImage:
    axes.set_xticks(range(block.shape[1]), [escape_label(name, 14) for name in block], rotation=90)
    axes.tick_params(length=0)
    return axes.imshow(block, cmap="viridis", vmin=0, vmax=1, aspect="auto", interpolation="none")
