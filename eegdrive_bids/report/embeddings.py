"""Figure 12: the separation of scenarios in the pretrained encoder's embeddings."""

from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from eegdrive_bids.analysis.groups import NotApplicableError, sort_labels
from eegdrive_bids.evaluation.metrics import compute_binary_metrics
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import compute_mean_interval
from eegdrive_bids.report import style
from eegdrive_bids.report.formatting import format_interval
from eegdrive_bids.report.projection import NEIGHBOR_COUNT, compute_umap
from eegdrive_bids.report.style import escape_label

MAX_POINTS = 2000
_MAX_FOLDS = 10
_MAX_TRAINING_WINDOWS = 10_000


def score_scenario_separation(study: StudySummary) -> pd.DataFrame:
    """Score logistic regression on the embeddings for each pair of scenarios.

    Returns
    -------
    DataFrame
        A row per ``scenario`` and ``against``: the ``n_subjects`` with both, and their mean
        held-out ``auc``, with ``ci_low`` and ``ci_high``.
    """
    embeddings, windows = _get_embeddings(study), study.windows
    rows = []
    for first, second in combinations(sort_labels(windows["scenario"]), 2):
        in_pair = windows["scenario"].isin([first, second]).to_numpy()
        labels = (windows["scenario"] == second).to_numpy(int)[in_pair]
        aucs = _compute_aucs(embeddings[in_pair], labels, windows["subject"][in_pair])
        rows.append((first, second, len(aucs), *np.clip(compute_mean_interval(aucs), 0, 1)))
    columns = ["scenario", "against", "n_subjects", "auc", "ci_low", "ci_high"]
    return pd.DataFrame(rows, columns=columns)


def plot_embeddings(study: StudySummary, separation: pd.DataFrame) -> Figure:
    """Draw Figure 12, with the numbers of `score_scenario_separation`."""
    embeddings, scenarios = _get_embeddings(study), sort_labels(study.windows["scenario"])
    # In random order, so that no scenario is drawn over another.
    indices = np.random.default_rng(0).permutation(len(embeddings))[:MAX_POINTS]
    points = compute_umap(embeddings[indices])
    codes = pd.Index(scenarios).get_indexer(study.windows["scenario"].iloc[indices])
    colors = to_rgba_array(np.resize(style.COLORS, len(scenarios)), 0.7)

    title = f"Pretrained embeddings of {len(indices):,} windows"
    figure = style.create_figure(
        title, study.synthetic, style.MEDIUM_COLUMN, 4.6 + 0.2 * len(separation)
    )
    axes = style.add_panels(figure, 1, 1).item()
    axes.scatter(*points.T, s=6, c=colors[codes], linewidths=0)
    axes.set(xlabel="UMAP 1 (no unit)", ylabel="UMAP 2 (no unit)", xticks=[], yticks=[])
    lines = [
        f"Held-out AUC (%), {row.scenario} against {row.against}: "
        f"{format_interval(row.auc, row.ci_low, row.ci_high, 'auc')}, n = {row.n_subjects}"
        for row in separation.itertuples()
    ]
    axes.set_title("\n".join(escape_label(line, 85) for line in lines), fontsize=style.FONT_SIZE)
    dots = [Line2D([], [], ls="", marker="o", color=color) for color in colors]
    style.add_legend(figure, list(zip(dots, scenarios, strict=True)))
    return figure


def _get_embeddings(study: StudySummary) -> np.ndarray:
    if study.windows["scenario"].nunique() < 2:
        raise NotApplicableError("The study has fewer than two scenarios.")
    if study.embeddings is None:
        raise NotApplicableError("The benchmark had no pretrained encoder (--pretrained).")
    if len(study.embeddings) <= NEIGHBOR_COUNT:
        raise NotApplicableError(f"UMAP needs more than {NEIGHBOR_COUNT} windows.")
    return study.embeddings


def _compute_aucs(embeddings: np.ndarray, labels: np.ndarray, subjects: pd.Series) -> np.ndarray:
    """Return the cross-validated AUC of each subject that has both labels."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    groups = pd.factorize(subjects)[0]
    folds = groups % _MAX_FOLDS
    shuffled = np.random.default_rng(0).permutation(len(labels))
    aucs = []
    for fold in np.unique(folds):
        train = shuffled[folds[shuffled] != fold][:_MAX_TRAINING_WINDOWS]
        if len(np.unique(labels[train])) < 2:
            continue
        model = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky"))
        with threadpool_limits(1):
            model.fit(embeddings[train].astype(float), labels[train])
        test = folds == fold
        margins = model.decision_function(embeddings[test].astype(float))
        for group in np.unique(groups[test]):
            in_group = groups[test] == group
            aucs.append(compute_binary_metrics(labels[test][in_group], margins[in_group])[1])
    return np.array([auc for auc in aucs if not np.isnan(auc)])
