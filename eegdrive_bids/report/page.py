"""Write a benchmark's report: one page, and its figures and tables as files."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike, hash_file
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.evaluation.protocols import FEW_SHOT, PROTOCOLS
from eegdrive_bids.evaluation.results import Results, read_provenance
from eegdrive_bids.report import attention, embeddings, formatting, scores, tables
from eegdrive_bids.report.formatting import format_protocol
from eegdrive_bids.report.layout import (
    ReportFigure,
    ReportPart,
    ReportTable,
    Sections,
    format_table,
    write_page,
)
from eegdrive_bids.report.methods import describe_methods
from eegdrive_bids.report.study import list_study_sections

#: Release 0.1.0 listed its figures and tables in this file, without digests.
_V1_LISTING = ".report-v1.txt"
#: It wrote the listing just before the last of its files, so a file this much newer was modified.
_V1_MAX_DELAY_SECONDS = 120
_PROTOCOL_PATTERNS = [*PROTOCOLS, f"{FEW_SHOT}-[0-9]", f"{FEW_SHOT}-[0-9][0-9]"]
_FIGURE_STEMS = [f"{k}-{p}" for k in ("scores", "confusion", "gap") for p in _PROTOCOL_PATTERNS]
# Only release 0.1.0 wrote figure-11-* and the table "people". A new report removes them.
_FIGURE_STEMS += ["figure-[0-9][0-9]", "figure-11-[0-9]", "figure-11-[0-9][0-9]"]
_TABLE_STEMS = ["figure-[0-9][0-9]", "figure-07-tests", "comparisons", "confusion", "transfer-gap"]
_TABLE_STEMS += ["scalp-maps", "verdict", "subjects", "people", "quality", "classes"]
_TABLE_STEMS += ["table-[0-9]", "table-[0-9][0-9]"]
_TABLE_STEMS += ["baselines", "added-value", "class-ratios"]
_REGRESSION_PREFIX = "regression-"
_FIGURE_STEMS += [_REGRESSION_PREFIX + stem for stem in _FIGURE_STEMS]
_TABLE_STEMS += [_REGRESSION_PREFIX + stem for stem in _TABLE_STEMS]
_OUTPUT_PATTERNS = [
    "report.html",
    *(f"figures/{stem}.{suffix}" for stem in _FIGURE_STEMS for suffix in ("png", "svg")),
    *(f"tables/{stem}.{suffix}" for stem in _TABLE_STEMS for suffix in ("csv", "tex")),
]


def write_report(
    results: Results | PathLike, folder: PathLike | None = None, *, overwrite: bool = False
) -> Path:
    """Write ``report.html``, ``figures/`` (PNG, SVG) and ``tables/`` (CSV, LaTeX).

    Parameters
    ----------
    results
        What `benchmark` returned, or its output directory.
    folder
        The output directory; by default the one given as ``results``. A previous report in it is
        replaced, and other files are kept.
    overwrite
        Replace files that were modified, or written by another program or for another dataset.

    Returns
    -------
    Path
        The page, which needs no other file.

    Examples
    --------
    >>> write_report("results")
    PosixPath('results/report.html')
    """
    if not isinstance(results, Results):
        source = Path(results).expanduser()
        results, folder = Results.load(source), folder or source
    if folder is None:
        raise EegdriveError(
            'Results in memory need an output directory: write_report(results, "report").'
        )
    directory = Path(folder).expanduser()
    stored = read_provenance(directory)
    has_results = stored is not None and stored.data_digest == results.provenance.data_digest
    guard = create_report_guard(directory, results.source, has_results, overwrite)
    provenance = results.provenance
    page_path = write_page(
        guard,
        "report.html",
        "page.html",
        _list_sections(results),
        study=results.study,
        provenance=provenance,
        headline=tables.build_headline(results),
        adapt=formatting.format_adapt(provenance.settings.adapt),
        methods=describe_methods(results),
        paper=format_table(tables.build_paper_table(results.summary)),
        provenance_json=json.dumps(
            provenance.model_dump(mode="json", exclude={"files"}), indent=2, ensure_ascii=False
        ),
    )
    (directory / _V1_LISTING).unlink(missing_ok=True)
    return page_path


def create_report_guard(
    directory: Path, source: Collection[str], has_results: bool, overwrite: bool
) -> OutputGuard:
    """Apply the output rule to the report files in ``directory``.

    ``source`` holds the dataset's fingerprints. ``has_results`` states that ``directory`` holds
    results of that dataset, to which an existing report then belongs.
    """
    unrecorded, listing = {}, directory / _V1_LISTING
    if listing.is_file():
        max_mtime = listing.stat().st_mtime + _V1_MAX_DELAY_SECONDS
        names = {"report.html", *listing.read_text("utf-8", "replace").splitlines()}
        for pattern in ("report.html", "figures/*", "tables/*"):
            for path in directory.glob(pattern):
                name = path.relative_to(directory).as_posix()
                if name in names and path.is_file() and path.stat().st_mtime <= max_mtime:
                    unrecorded[name] = hash_file(path)
    guard = OutputGuard(
        directory, _OUTPUT_PATTERNS, "report", overwrite=overwrite, unrecorded=unrecorded
    )
    inherits_source = has_results and not overwrite
    guard.check_source({*source, *guard.recorded_source} if inherits_source else source)
    return guard


def _build_subject_section(results: Results) -> Iterator[ReportPart]:
    for protocol in results.summary["protocol"].unique():
        caption = (
            f"Each subject's score ({format_protocol(protocol)}), and the mean with its 95% "
            "confidence interval. The dashed line is chance. Subjects with one class have no dot."
        )
        yield ReportFigure(f"scores-{protocol}", caption, scores.plot_scores(results, protocol))
    yield tables.build_subject_table(results)
    if len(results.comparisons):
        caption = "Paired tests: one-sided against a baseline, two-sided between models."
        yield ReportTable("comparisons", caption, results.comparisons)


def _build_confusion_section(results: Results) -> Iterator[ReportPart]:
    counts = scores.count_confusions(results)
    for protocol in counts["protocol"].unique():
        caption = (
            f"Pooled windows of all subjects ({format_protocol(protocol)}), as percentages of each "
            "true class. The tables average over subjects instead, so their scores differ."
        )
        figure = scores.plot_confusion(results, counts, protocol)
        yield ReportFigure(f"confusion-{protocol}", caption, figure)
    yield ReportTable("confusion", "Windows by true and predicted class, over all seeds.", counts)


def _build_transfer_section(results: Results) -> Iterator[ReportPart]:
    gaps = scores.summarize_transfer_gaps(results)
    for protocol in gaps["protocol"].unique():
        caption = (
            "Each subject's score when the model was trained in the test scenario, minus their "
            f"score on the same windows {format_protocol(protocol)}. Right of the line is a loss."
        )
        yield ReportFigure(f"gap-{protocol}", caption, scores.plot_transfer_gap(results, protocol))
    yield ReportTable("transfer-gap", "The gap in the primary metric, as a fraction.", gaps)


def _build_embedding_section(results: Results) -> Iterator[ReportPart]:
    separation = embeddings.score_scenario_separation(results.study)
    caption = (
        f"Figure 12. UMAP of the pretrained encoder's embeddings of up to "
        f"{embeddings.MAX_POINTS:,} random windows. Distances in it are not meaningful, so use the "
        "AUC with its 95% confidence interval: how well logistic regression on the embeddings "
        "classifies the scenarios of held-out subjects. Chance is 50."
    )
    yield ReportFigure("figure-12", caption, embeddings.plot_embeddings(results.study, separation))
    yield ReportTable("figure-12", "Scenario classification from the embeddings.", separation)


def _build_attention_section(results: Results) -> Iterator[ReportPart]:
    caption = (
        "Figure 13. The attention that each channel receives on held-out windows, averaged over "
        "heads, layers, bands and subjects, and scaled to 0-1 in each row. The scaling magnifies "
        "even tiny differences, so each row gives its true range. Attention does not "
        "prove that a channel carries the state."
    )
    yield ReportFigure("figure-13", caption, attention.plot_attention(results))
    table = attention.summarize_attention(results)
    yield ReportTable("figure-13", "Attention of every model.", table)


def _list_sections(results: Results) -> Sections:
    score_sections = {
        "Best models": tables.build_verdict_tables,
        "Scores": tables.build_score_tables,
        "Each subject": _build_subject_section,
        "Confusion matrices": _build_confusion_section,
        "Transfer gap": _build_transfer_section,
    }
    first, *regressions = results.split_by_metrics()
    return {
        **{title: partial(build, first) for title, build in score_sections.items()},
        **{
            f"{title} (regression)": partial(_rename_regression_parts, build, part)
            for part in regressions
            for title, build in score_sections.items()
        },
        **list_study_sections(results.study),
        "Scenario shift": partial(_build_embedding_section, results),
        "Channel attention": partial(_build_attention_section, results),
        "Data quality": partial(tables.build_data_tables, results.study),
    }


def _rename_regression_parts(
    build: Callable[[Results], Iterator[ReportPart]], results: Results
) -> Iterator[ReportPart]:
    """Keep the regressions' files apart from those of the binary targets of the same run."""
    return (replace(part, name=f"{_REGRESSION_PREFIX}{part.name}") for part in build(results))
