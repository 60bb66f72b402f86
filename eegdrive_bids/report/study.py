"""The sections that describe a study without a model, for the benchmark and the analysis."""

from collections.abc import Iterator
from functools import partial

from eegdrive_bids.analysis import ratings as rating_analysis
from eegdrive_bids.analysis.band_power import summarize_band_power
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.report import ratings, topomaps
from eegdrive_bids.report.layout import ReportFigure, ReportPart, ReportTable, Sections


def list_study_sections(study: StudySummary) -> Sections:
    """Return the sections of Figures 6 to 11."""
    return {
        "Ratings over time": partial(_build_time_section, study),
        "Ratings by complexity": partial(_build_complexity_section, study),
        "Valence and arousal": partial(_build_circumplex_section, study),
        "Scalp maps": partial(_build_topomap_section, study),
    }


def _build_time_section(study: StudySummary) -> Iterator[ReportPart]:
    table = rating_analysis.summarize_ratings_over_time(study)
    caption = "Figure 6. Mean rating and its standard error over subjects, " + (
        "with each subject's drives in the order in which they were made."
        if "session_minute" in table
        else "by time in the drive, because the order of some drives is unknown."
    )
    yield ReportFigure("figure-06", caption, ratings.plot_ratings_over_time(study))
    yield ReportTable("figure-06", "Mean rating and its standard error by time.", table)


def _build_complexity_section(study: StudySummary) -> Iterator[ReportPart]:
    caption = (
        "Figure 7. Each subject's mean rating, and the mean with its standard error. A bar joins "
        "complexities that differ in a paired t-test, after Holm's correction over the figure. "
        "With more than four complexities, only adjacent ones are joined."
    )
    yield ReportFigure("figure-07", caption, ratings.plot_ratings_by_complexity(study))
    means = rating_analysis.summarize_ratings_by_complexity(study)
    yield ReportTable("figure-07", "Mean rating and its standard error by complexity.", means)
    tests = rating_analysis.compare_complexities(study)
    yield ReportTable("figure-07-tests", "Paired t-tests between complexities.", tests)


def _build_circumplex_section(study: StudySummary) -> Iterator[ReportPart]:
    caption = "Figure 8. Each subject's mean ratings on the circumplex of affect."
    yield ReportFigure("figure-08", caption, ratings.plot_circumplex(study))
    means = rating_analysis.summarize_affect(study)
    yield ReportTable("figure-08", "Each subject's mean valence and arousal.", means)


def _build_topomap_section(study: StudySummary) -> Iterator[ReportPart]:
    power = summarize_band_power(study)
    for number, complexities in enumerate(topomaps.group_complexities(power), 9):
        caption = (
            f"Figure {number}. Log band power, z-scored per channel and band over the study, then "
            "averaged over bands and subjects; nose up. Values are interpolated between "
            "electrodes. Differences have a paired t-test per channel, with the false "
            "discovery rate controlled per complexity. All scalp maps have one color scale."
        )
        figure = topomaps.plot_topomaps(study, power, complexities)
        yield ReportFigure(f"figure-{number:02}", caption, figure)
    yield ReportTable("scalp-maps", "The values and tests of the scalp maps.", power)
