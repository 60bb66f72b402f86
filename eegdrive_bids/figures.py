"""The report's figures, one function each.

Figures 6 to 11 need no trained model, so they also accept a dataset. A figure that does not apply
to the study raises `EegdriveError` with the reason.
"""

from pathlib import Path

from matplotlib.figure import Figure

from eegdrive_bids.analysis.band_power import summarize_band_power
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.evaluation.results import PROVENANCE_FILE, Results, StudySummary, summarize_study
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.report import attention, embeddings, ratings, scores, topomaps
from eegdrive_bids.report.scores import plot_timeline
from eegdrive_bids.report.style import save_figure
from eegdrive_bids.workflows.datasets import resolve_dataset

__all__ = [
    "plot_attention",
    "plot_circumplex",
    "plot_confusion",
    "plot_embeddings",
    "plot_ratings_by_complexity",
    "plot_ratings_over_time",
    "plot_scores",
    "plot_timeline",
    "plot_topomaps",
    "plot_transfer_gap",
    "save_figure",
]


def plot_ratings_over_time(source: Results | PathLike) -> Figure:
    """Plot Figure 6: each rating over the session, with its standard error.

    Parameters
    ----------
    source
        What `benchmark` returned, its output directory, a BIDS directory or a dataset's name.

    Returns
    -------
    Figure
        An axes per scale, with a line per scenario.

    Examples
    --------
    >>> figure = figures.plot_ratings_over_time("bids")
    """
    return ratings.plot_ratings_over_time(_load_study(source))


def plot_ratings_by_complexity(source: Results | PathLike) -> Figure:
    """Plot Figure 7: each rating by complexity, with paired tests.

    Parameters
    ----------
    source
        What `benchmark` returned, its output directory, a BIDS directory or a dataset's name.

    Returns
    -------
    Figure
        An axes per scale, with a line per scenario and a thin line per subject.

    Examples
    --------
    >>> figure = figures.plot_ratings_by_complexity("bids")
    """
    return ratings.plot_ratings_by_complexity(_load_study(source))


def plot_circumplex(source: Results | PathLike) -> Figure:
    """Plot Figure 8: each subject's mean valence and arousal.

    Parameters
    ----------
    source
        What `benchmark` returned, its output directory, a BIDS directory or a dataset's name.

    Returns
    -------
    Figure
        An axes per scenario.

    Examples
    --------
    >>> figure = figures.plot_circumplex("bids")
    """
    return ratings.plot_circumplex(_load_study(source))


def plot_topomaps(source: Results | PathLike, complexity: str | None = None) -> Figure:
    """Plot Figures 9 to 11: z-scored log band power over the scalp.

    Parameters
    ----------
    source
        What `benchmark` returned, its output directory, a BIDS directory or a dataset's name.
    complexity
        The complexity to draw. The default is the highest, or all if there are more than three.

    Returns
    -------
    Figure
        A map per scenario and time segment, and the differences between scenarios.

    Examples
    --------
    >>> figure = figures.plot_topomaps("bids", complexity="low")
    """
    study = _load_study(source)
    power = summarize_band_power(study)
    complexities = [complexity] if complexity else topomaps.group_complexities(power)[0]
    return topomaps.plot_topomaps(study, power, complexities)


def plot_embeddings(results: Results | PathLike) -> Figure:
    """Plot Figure 12: a UMAP of the pretrained embeddings.

    Parameters
    ----------
    results
        What `benchmark` returned, or its output directory.

    Returns
    -------
    Figure
        A point per window, with the held-out AUC of scenario classification in the title.

    Examples
    --------
    >>> figure = figures.plot_embeddings("results")
    """
    study = _load_results(results).study
    return embeddings.plot_embeddings(study, embeddings.score_scenario_separation(study))


def plot_attention(results: Results | PathLike, model: str | None = None) -> Figure:
    """Plot Figure 13: a Transformer's attention per channel and region.

    Parameters
    ----------
    results
        What `benchmark` returned, or its output directory.
    model
        The name of a Transformer in the results; by default the first.

    Returns
    -------
    Figure
        Heatmaps with a row per target and scenario, each row scaled to 0-1.

    Examples
    --------
    >>> figure = figures.plot_attention("results", "transformer")
    """
    return attention.plot_attention(_load_results(results), model)


def plot_scores(results: Results | PathLike, protocol: str | None = None) -> Figure:
    """Plot each subject's score, and the mean with its 95% confidence interval.

    Parameters
    ----------
    results
        What `benchmark` returned, or its output directory.
    protocol
        A protocol of the results; by default the first.

    Returns
    -------
    Figure
        An axes per target and scenario, with a row per model.

    Examples
    --------
    >>> figure = figures.plot_scores("results", "loso")
    """
    return scores.plot_scores(_load_results(results), protocol)


def plot_confusion(results: Results | PathLike, protocol: str | None = None) -> Figure:
    """Plot the confusion matrices, as percentages of the true class.

    Parameters
    ----------
    results
        What `benchmark` returned, or its output directory.
    protocol
        A protocol of the results; by default the first.

    Returns
    -------
    Figure
        A row of matrices per model, with a column per target and scenario.

    Examples
    --------
    >>> figure = figures.plot_confusion("results", "loso")
    """
    results = _load_results(results)
    return scores.plot_confusion(results, scores.count_confusions(results), protocol)


def plot_transfer_gap(results: Results | PathLike, protocol: str | None = None) -> Figure:
    """Plot each subject's ``loso`` score minus their cross-scenario score.

    Parameters
    ----------
    results
        What `benchmark` returned, or its output directory.
    protocol
        A cross-scenario protocol of the results; by default the first.

    Returns
    -------
    Figure
        An axes per target and pair of scenarios, with a row per model.

    Examples
    --------
    >>> figure = figures.plot_transfer_gap("results", "cross-scenario")
    """
    return scores.plot_transfer_gap(_load_results(results), protocol)


def _load_results(results: Results | PathLike) -> Results:
    return results if isinstance(results, Results) else Results.load(Path(results).expanduser())


def _load_study(source: Results | PathLike) -> StudySummary:
    if isinstance(source, Results) or (Path(source).expanduser() / PROVENANCE_FILE).is_file():
        return _load_results(source).study
    return summarize_study(open_windowed_dataset(resolve_dataset(source), require_targets=False))
