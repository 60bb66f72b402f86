"""Write the group analysis: its findings in words, ``effects.csv``, figures and tables."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from eegdrive_bids.analysis.contrasts import Contrast, compute_band_maps, list_contrasts
from eegdrive_bids.analysis.effects import correlate_with_ratings, estimate_effects
from eegdrive_bids.analysis.groups import NotApplicableError, compute_min_p_value
from eegdrive_bids.analysis.outcomes import compute_outcomes, select_markers
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.core.spreadsheets import write_csv
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.report import effects as effect_figures
from eegdrive_bids.report.formatting import format_count, format_outcome, format_term
from eegdrive_bids.report.layout import ReportFigure, ReportPart, ReportTable, Sections, write_page
from eegdrive_bids.report.methods import describe_analysis_methods
from eegdrive_bids.report.study import list_study_sections
from eegdrive_bids.report.tables import build_data_tables
from eegdrive_bids.report.topomaps import plot_band_maps

_FIGURE_STEMS = ["effect-sizes", "indices", "band-maps", "spectra", "figure-[0-9][0-9]"]
_TABLE_STEMS = ["effects-rating", "effects-eeg", "effects-artifact", "band-maps", "correlations"]
_TABLE_STEMS += ["figure-[0-9][0-9]", "figure-07-tests", "scalp-maps", "classes", "quality"]
#: A benchmark's report has files of the same names, and may be in the same directory.
_SUBDIRECTORY = "analysis/"
_OUTPUT_PATTERNS = [
    "analysis.html",
    "effects.csv",
    *(f"{_SUBDIRECTORY}figures/{s}.{suffix}" for s in _FIGURE_STEMS for suffix in ("png", "svg")),
    *(f"{_SUBDIRECTORY}tables/{s}.{suffix}" for s in _TABLE_STEMS for suffix in ("csv", "tex")),
]


def create_analysis_guard(directory: PathLike, overwrite: bool) -> OutputGuard:
    """Apply the output rule to the files of an analysis in ``directory``."""
    return OutputGuard(directory, _OUTPUT_PATTERNS, "analyze", overwrite=overwrite)


def write_analysis(
    guard: OutputGuard, study: StudySummary, artifacts: pd.DataFrame, spectra: pd.DataFrame
) -> pd.DataFrame:
    """Test the study's effects, write every file, and return the table of effects.

    ``artifacts`` and ``spectra`` (in dB, a column per frequency in Hz) have a row per window.
    The table's ``attrs`` hold the page's ``findings`` and ``notes``.
    """
    outcomes, definitions = compute_outcomes(study)
    effects, notes = estimate_effects(study, outcomes, artifacts)
    effects = effects.assign(synthetic=study.synthetic)
    markers, contrasts = outcomes[select_markers(outcomes, definitions)], list_contrasts(study)
    maps = compute_band_maps(study, contrasts)
    correlations = correlate_with_ratings(study, markers)
    findings = describe_findings(study, effects, maps)
    sections: Sections = {
        "Effect sizes": partial(_build_effect_size_section, study, effects),
        "Ratings and measures": partial(_build_rating_section, effects),
        "Band maps": partial(_build_map_section, study, maps, contrasts),
        "EEG indices": partial(_build_marker_section, study, markers, contrasts, effects),
        "Spectra": partial(_build_spectrum_section, study, spectra, contrasts),
        "Correlations": partial(_build_correlation_section, correlations),
        **list_study_sections(study),
        "Data quality": partial(build_data_tables, study),
    }
    (guard.directory / "analysis.html").unlink(missing_ok=True)
    with guard.write_file("effects.csv") as temporary:
        write_csv(temporary, effects)
    write_page(
        guard,
        "analysis.html",
        "analysis.html",
        sections,
        _SUBDIRECTORY,
        study=study,
        headline=findings,
        notes=notes,
        methods=describe_analysis_methods(
            study,
            effects,
            definitions,
            has_maps=not maps.empty,
            has_correlations=not correlations.empty,
        ),
    )
    effects.attrs |= {"findings": findings, "notes": notes}
    return effects


def describe_findings(study: StudySummary, effects: pd.DataFrame, maps: pd.DataFrame) -> list[str]:
    """Return a headline, then a few sentences on each term that has a significant effect."""
    count = study.windows["subject"].nunique() if effects.empty else effects["n_subjects"].max()
    subjects = format_count(count, "subject")
    if compute_min_p_value(count) > ALPHA:
        return [
            f"There are too few subjects for any test to pass: this study has {count}.",
            f"Even if they all agreed, p would be {compute_min_p_value(count):g}. A test needs at "
            "least 6 subjects. Any estimates below only describe this sample.",
        ]
    tests = effects[effects["family"] != "artifact"]
    if tests.empty:
        return ["No effect could be tested: the study has no conditions, classes or time course."]
    clusters = maps[maps["p_adjusted"] <= ALPHA]
    significant = {*tests.loc[tests["p_adjusted"] <= ALPHA, "term"], *clusters["term"]}
    terms = [term for term in tests["term"].unique() if term in significant]
    if not terms:
        return [
            f"No effect on the ratings or the EEG is significant in these {subjects}.",
            "That does not prove that there is no effect: the intervals show what is possible.",
        ]
    others = [format_term(term) for term in tests["term"].unique() if term not in terms]
    return [
        f"In {subjects}, there are significant effects of: {', '.join(map(format_term, terms))}.",
        *(
            _describe_term(tests[tests["term"] == term], clusters[clusters["term"] == term])
            for term in terms
        ),
        *([f"Not significant: {', '.join(others)}."] if others else []),
        f"Brackets are 95% confidence intervals. Significant means p ≤ {ALPHA} after correction "
        "over all tests of ratings, of regional EEG, or of scalp maps.",
    ]


def _describe_term(tests: pd.DataFrame, clusters: pd.DataFrame) -> str:
    first, significant = tests.iloc[0], tests[tests["p_adjusted"] <= ALPHA]
    ratings, eeg = (significant[significant["family"] == name] for name in ("rating", "eeg"))
    omnibus = "; tested over all levels" if first["n_levels"] > 2 else ""
    sentences = [f"{format_term(first['term'])} ({first['contrast']}{omnibus})."]
    if len(ratings):
        sentences.append(
            f"The ratings differ in {', '.join(map(_describe_effect, ratings.itertuples()))}."
        )
    if len(eeg):
        sentences.append(
            f"The EEG differs in {len(eeg)} of {(tests['family'] == 'eeg').sum()} outcomes, most "
            f"clearly in {_describe_effect(eeg.nsmallest(1, 'p').iloc[0])}."
        )
    if len(clusters):
        directions = (clusters["difference_db"] > 0).map({True: "higher ", False: "lower "})
        changes = ", ".join((directions + clusters["band"]).unique())
        sentences.append(f"The scalp maps show {changes}.")
    if (len(eeg) or len(clusters)) and (artifacts := tests["artifacts"].max()):
        sentences.append(
            f"Artifact measures also differ ({format_outcome(artifacts)}), so the effect on the "
            "EEG may not come from the brain."
        )
    return " ".join(sentences)


def _describe_effect(row: pd.Series) -> str:
    return f"{row.outcome.replace('_', ' ')} by {_format_estimate(row)} {row.unit}".rstrip()


def _format_estimate(row: pd.Series) -> str:
    """Format the estimate and its interval, with two significant digits of the larger bound."""
    magnitude = max(abs(row.ci_low), abs(row.ci_high), 1e-9)
    digits = max(2, 1 - int(f"{magnitude:e}".partition("e")[2] or 0))
    return f"{row.estimate:+z.{digits}f} [{row.ci_low:z.{digits}f}, {row.ci_high:z.{digits}f}]"


def _tabulate_effects(effects: pd.DataFrame, family: str) -> pd.DataFrame:
    rows = effects[effects["family"] == family]
    rows = rows.sort_values("term", key=lambda terms: pd.factorize(terms)[0], kind="stable")
    cells = {
        "Term": rows["term"].map(format_term),
        "Outcome": rows["outcome"].map(format_outcome),
        "Estimate [95% CI]": [
            f"{_format_estimate(r)} {r.unit}".rstrip() for r in rows.itertuples()
        ],
        "Effect size": rows["effect_size"].astype(float).round(2),
        "p": rows["p"],
        "p_adjusted": rows["p_adjusted"],
        "n": rows["n_subjects"],
        "Artifacts that differ": rows["artifacts"],
    }
    return pd.DataFrame(cells).reset_index(drop=True)


def _build_table(name: str, caption: str, cells: pd.DataFrame) -> ReportTable:
    bold_cells = {(row, "p_adjusted") for row in cells.index[cells["p_adjusted"] <= ALPHA]}
    return ReportTable(name, caption, cells, bold_cells=bold_cells)


def _build_effect_size_section(study: StudySummary, effects: pd.DataFrame) -> Iterator[ReportPart]:
    if effects.empty:
        raise NotApplicableError("No effect could be tested.")
    contrasts = effects.drop_duplicates("term")
    caption = (
        "Each estimate in standard deviations of its outcome; for time, over its whole range. "
    )
    caption += " ".join(f"{format_term(r.term)}: {r.contrast}." for r in contrasts.itertuples())
    yield ReportFigure("effect-sizes", caption, effect_figures.plot_effect_sizes(study, effects))
    for family, name in (("eeg", "the EEG"), ("artifact", "the artifact measures")):
        if len(cells := _tabulate_effects(effects, family)):
            yield _build_table(f"effects-{family}", f"All effects on {name}.", cells)


def _build_rating_section(effects: pd.DataFrame) -> Iterator[ReportPart]:
    cells = _tabulate_effects(effects, "rating")
    if cells.empty:
        raise NotApplicableError("No graded rating or measure could be tested.")
    caption = (
        "Effects on ratings and measures. With more than two levels, the estimate compares the "
        "outer levels, and p is that of the omnibus test."
    )
    yield _build_table("effects-rating", caption, cells)


def _build_map_section(
    study: StudySummary, maps: pd.DataFrame, contrasts: list[Contrast]
) -> Iterator[ReportPart]:
    if maps.empty:
        raise NotApplicableError("The study lacks standard channel names, or paired conditions.")
    caption = (
        "The mean difference within subjects; nose up. Values are interpolated between electrodes. "
        "Rings mark clusters of a permutation test, corrected over channels, bands and rows. A "
        "cluster shows that the conditions differ, but not exactly where."
    )
    yield ReportFigure("band-maps", caption, plot_band_maps(study, maps, contrasts))
    yield ReportTable("band-maps", "Differences per channel, and their cluster's p-value.", maps)


def _build_marker_section(
    study: StudySummary, markers: pd.DataFrame, contrasts: list[Contrast], effects: pd.DataFrame
) -> Iterator[ReportPart]:
    caption = (
        "Each subject's difference between two conditions, and the mixed model's estimate with its "
        "uncorrected interval. Methods defines the indices."
    )
    figure = effect_figures.plot_markers(study, markers, contrasts, effects)
    yield ReportFigure("indices", caption, figure)


def _build_spectrum_section(
    study: StudySummary, spectra: pd.DataFrame, contrasts: list[Contrast]
) -> Iterator[ReportPart]:
    caption = "Log power, averaged over channels, windows, and the subjects with both conditions."
    yield ReportFigure("spectra", caption, effect_figures.plot_spectra(study, spectra, contrasts))


def _build_correlation_section(table: pd.DataFrame) -> Iterator[ReportPart]:
    if table.empty:
        raise NotApplicableError("No graded rating varies within more than two subjects.")
    caption = (
        "Repeated-measures correlations between ratings and EEG indices, within subject and "
        "scenario, with 95% confidence intervals. They are not adjusted for complexity or time."
    )
    yield _build_table(
        "correlations", caption, table.round(dict.fromkeys(["r", "ci_low", "ci_high"], 3))
    )
