"""The tables of scores and data quality, and the verdicts on the scores."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from eegdrive_bids.analysis.groups import NotApplicableError, sort_labels
from eegdrive_bids.evaluation.metrics import CELL_COLUMNS
from eegdrive_bids.evaluation.protocols import TRAIN_ON
from eegdrive_bids.evaluation.results import Results, StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.models.registry import BASELINES
from eegdrive_bids.report import formatting
from eegdrive_bids.report.formatting import (
    METRIC_NAMES,
    MISSING,
    drop_blank_columns,
    format_protocol,
    format_target,
)
from eegdrive_bids.report.layout import ReportTable

BEATS_BASELINES = "beats baselines"
_TOO_FEW_SUBJECTS = "too few subjects"
_QUESTIONS = {
    "above_chance": "Is a model above chance?",
    "beats_baselines": "Does it beat each baseline?",
    "adds_to_baselines": "Does it add to the baselines?",
}
_PROTOCOL_SUFFIXES = {"loso": "", "cross-scenario": "", "cross-scenario-shared": " (shared)"}
_SETTING_COLUMNS = CELL_COLUMNS[1:]
_SHORT_NAMES = {"balanced_accuracy": "bal.acc", "accuracy": "acc", "f1_macro": "f1"}
_NUMERALS = dict(enumerate(["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X"], 1))
_PAPER_TARGETS = ("cognitive_load", "fatigue", "valence", "arousal")
#: Angkan, Hungler and Etemad, arXiv:2512.09190, Tables I to III, on recordings that are not public.
#: By model, training scenario and test scenario: mean accuracy and F1 in percent, per target.
_PAPER_SCORES = {
    ("transformer", "active", "active"): (
        (70.68, 60.62), (78.35, 60.35), (77.03, 60.45), (70.42, 56.24)),
    ("transformer-frozen", "active", "active"): (
        (66.04, 56.63), (78.61, 62.17), (77.26, 61.32), (71.71, 56.53)),
    ("transformer-finetuned", "active", "active"): (
        (70.99, 62.64), (77.60, 65.45), (77.29, 68.40), (74.65, 58.94)),
    ("transformer", "autonomous", "autonomous"): (
        (69.60, 60.71), (69.88, 58.35), (68.20, 59.92), (69.60, 62.71)),
    ("transformer-frozen", "autonomous", "autonomous"): (
        (70.59, 60.24), (72.24, 60.44), (69.26, 58.42), (70.58, 64.47)),
    ("transformer-finetuned", "autonomous", "autonomous"): (
        (71.91, 62.46), (76.78, 61.00), (70.35, 60.06), (77.78, 66.05)),
    ("transformer", "autonomous", "active"): (
        (63.98, 54.32), (74.52, 55.44), (72.85, 53.83), (69.95, 52.15)),
    ("transformer", "active", "autonomous"): (
        (65.07, 58.95), (65.97, 49.01), (68.76, 52.82), (70.75, 59.31)),
}  # fmt: skip


def assign_verdicts(summary: pd.DataFrame) -> pd.Series:
    """Return the verdict of each row of a summary."""
    min_p_values = 0.5 ** (summary["n_subjects"] - summary["n_one_class"])
    # Holm's first step multiplies the smallest p-value by the number of tests.
    is_underpowered = min_p_values.min() * summary["p_baselines"].count() > ALPHA
    conditions = {
        "baseline": summary["model"].isin(BASELINES),
        BEATS_BASELINES: summary["beats_baselines"],
        _TOO_FEW_SUBJECTS: is_underpowered | (min_p_values > ALPHA),
        "not tested": summary["p_baselines"].isna(),
    }
    verdicts = np.select(list(conditions.values()), list(conditions), "not significant")
    return pd.Series(verdicts, summary.index)


def build_headline(results: Results) -> list[str]:
    """Return the main finding, then the answers to the three questions and the evidence."""
    summary = results.summary
    verdicts = assign_verdicts(summary).loc[lambda verdict: verdict != "baseline"]
    if verdicts.empty:
        return ["No EEG model was scored, so there is no comparison with the baselines."]
    if (verdicts == _TOO_FEW_SUBJECTS).all():
        subjects = formatting.format_count(summary["n_subjects"].max(), "subject")
        return [
            "This run cannot show that a model beats the baselines.",
            f"With {subjects} and {formatting.format_count(len(verdicts), 'score')} to test, no "
            "result could be significant. Add subjects, or test fewer models and targets.",
            *_describe_artifacts(results),
        ]
    models = summary.loc[verdicts.index]
    significant = models.loc[models["beats_baselines"], "target"].unique()
    return [
        f"A model beats every baseline for: {', '.join(map(format_target, significant))}."
        if len(significant)
        else "No model is significantly better than every baseline.",
        *(_answer_question(models, column) for column in _QUESTIONS if column in models),
        *(
            _describe_best_model(rows, part.metrics[0])
            for part in results.split_by_metrics()
            for _, rows in part.summary.groupby("target", sort=False)
            if rows.get("above_chance", rows["beats_baselines"]).any()
        ),
        *_describe_artifacts(results),
        f"Each question has a family-wise error rate of at most {ALPHA:.0%}. A result that is not "
        "significant does not prove that there is no effect: the intervals show what is possible.",
    ]


def build_console_table(results: Results) -> pd.DataFrame:
    """Return the summary as short text cells, a row per cell of the results.

    Scores are percentages, except for regressions. A scenario is marked ``(shared)`` if its test
    subjects were in the training set.
    """
    table = pd.concat(map(_build_console_rows, results.split_by_metrics())).fillna("")
    last = [name for name in ("subjects", ">chance", "adds", "verdict") if name in table]
    return drop_blank_columns(table[[*table.columns.drop(last), *last]])


def build_verdict_tables(results: Results) -> Iterator[ReportTable]:
    """Tabulate the three questions for the best model of each target and setting."""
    metric = results.metrics[0]
    best = _select_best_models(results.summary, metric)
    if best.empty:
        raise NotApplicableError("No EEG model was scored.")
    baselines = best["baseline"] + ": " + _format_scores(best["baseline_score"], metric)
    keys, score_column = _format_key_columns(best), f"{METRIC_NAMES[metric]} [95% CI]"
    cells = keys | {score_column: _format_intervals(best, metric)}
    if "above_chance" in best:
        cells["Above chance"] = _format_answers(best["p_chance"])
    cells |= {
        "Best baseline": baselines.fillna(MISSING),
        "p (Holm)": best["p_baselines"].map(formatting.format_p_value),
        "Verdict": best["verdict"],
    }
    caption = (
        "The best model for each target and setting, beside the best baseline. "
        "The one-sided p-values are corrected for the number of tests, and the intervals are not."
    )
    yield ReportTable("verdict", caption, pd.DataFrame(cells))

    pairs = best[CELL_COLUMNS].merge(
        results.comparisons[results.comparisons["other"].isin(BASELINES)]
    )
    if len(pairs):
        differences = pairs.rename(
            columns={"ci_low": "difference_ci_low", "ci_high": "difference_ci_high"}
        )
        columns = {
            "Baseline": pairs["other"],
            "Difference [95% CI]": _format_intervals(differences, metric, "difference"),
            "p": pairs["p"],
        }
        caption = (
            "Does it beat each baseline? The model's score minus the baseline's, with one-sided, "
            "uncorrected p-values. The verdict corrects the largest of them."
        )
        yield ReportTable("baselines", caption, pd.DataFrame(_format_key_columns(pairs) | columns))
    if "added_value" in best:
        columns = {
            "Gain [95% CI]": _format_intervals(best, metric, "added_value"),
            "Adds to the baselines": _format_answers(best["p_added"]),
        }
        caption = (
            "Does it add to the baselines? The gain in score when the model's prediction is "
            "averaged with theirs, over the best of their mean and each of them."
        )
        yield ReportTable("added-value", caption, pd.DataFrame(keys | columns))


def build_score_tables(results: Results) -> Iterator[ReportTable]:
    """Yield a table per scenario, then one for the other protocols: the paper's Tables I to III."""
    summary = _sort_by_setting(results.summary.assign(verdict=assign_verdicts(results.summary)))
    is_loso, metric = summary["protocol"] == "loso", results.metrics[0]
    is_transfer = (summary["train_scenario"] != summary["test_scenario"]) | is_loso
    is_transfer &= summary["protocol"] != TRAIN_ON
    rows_by_title = {
        f"Scores {f'in the {name} scenario' if name else 'of all models'}, "
        f"{format_protocol('loso')}": summary[is_loso & (summary["test_scenario"] == name)]
        for name in sort_labels(results.study.windows["scenario"])
    }
    rows_by_title["Scores when trained in one scenario and tested in another"] = summary[
        is_transfer & ~is_loso
    ]
    rows_by_title["Scores under the other protocols"] = summary[~is_transfer]
    for number, (title, rows) in enumerate(rows_by_title.items(), 1):
        if len(rows):
            is_best = rows[metric] == rows.groupby(_SETTING_COLUMNS)[metric].transform("max")
            yield ReportTable(
                f"table-{number}",
                f"{title}: mean (SD) over subjects. The best score of each setting is in bold.",
                _format_means(rows, results.metrics),
                f"Table {_NUMERALS.get(number, number)}.",
                {(int(row), METRIC_NAMES[metric]) for row in np.flatnonzero(is_best)},
            )
    if len(results.class_ratios):
        yield _build_class_ratio_table(summary, results.class_ratios, metric)


def build_subject_table(results: Results) -> ReportTable:
    """Tabulate the primary metric with a row per setting and subject, and a column per model."""
    metric = results.metrics[0]
    scores = results.scores.set_index([*_SETTING_COLUMNS, "subject", "model"])[metric]
    wide = scores.unstack()[results.scores["model"].unique()] * formatting.get_unit_factor(metric)
    # The suffix also prevents a collision between a model's name and another column.
    cells = wide.round(2).add_suffix(" (rho)" if metric == "spearman" else " (%)").reset_index()
    caption = f"{METRIC_NAMES[metric]} of each subject; {MISSING} if they have one class."
    return ReportTable("subjects", caption, cells)


def build_paper_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the paper's "accuracy / F1" for those of its experiments that ``summary`` has."""
    experiments = set(summary[["model", "train_scenario", "test_scenario"]].itertuples(False, None))
    rows = [
        [formatting.format_scenarios(train, test), model, *(f"{a:.2f} / {f:.2f}" for a, f in pairs)]
        for (model, train, test), pairs in _PAPER_SCORES.items()
        if (model, train, test) in experiments
    ]
    return pd.DataFrame(rows, columns=["Scenario", "Model", *map(format_target, _PAPER_TARGETS)])


def build_data_tables(study: StudySummary) -> list[ReportTable]:
    """Return the class counts, if any target has classes, and the signal quality."""
    return [t for t in (build_class_table(study), build_quality_table(study)) if len(t.cells)]


def build_quality_table(study: StudySummary) -> ReportTable:
    """Count each subject's recordings, windows and bad channels."""
    subjects = study.quality.groupby("subject")
    cells = {
        "Recordings": subjects.size(),
        "Minutes": subjects["minutes"].sum().round(1),
        "Windows used": subjects["windows"].sum(),
        "Windows left out": subjects["windows_left_out"].sum(),
        "Recordings with bad channels": subjects["bad_channels"].agg(lambda bad: (bad != "").sum()),
        "Bad channels": subjects["bad_channels"].agg(
            lambda bad: ", ".join(sorted(set(", ".join(bad).split(", ")) - {""}))
        ),
    }
    table = pd.DataFrame(cells).rename_axis("Subject").reset_index()
    return ReportTable("quality", "Signal quality of each subject.", drop_blank_columns(table))


def build_class_table(study: StudySummary) -> ReportTable:
    """Count the windows of each class, per target and scenario."""
    rows = []
    for target, scale in study.scales.items():
        if scale.high_from is None:
            continue
        for scenario, windows in study.windows.dropna(subset=target).groupby("scenario"):
            is_high = scale.is_high(windows[target])
            class_counts = is_high.groupby(windows["subject"]).nunique()
            row = {
                "Target": format_target(target),
                "Scenario": scenario,
                "Low against high": formatting.format_classes(scale),
                "Low windows": (~is_high).sum(),
                "High windows": is_high.sum(),
                "Subjects": len(class_counts),
                "Subjects with one class": (class_counts == 1).sum(),
            }
            rows.append(row)
    return ReportTable("classes", "Windows of each class.", drop_blank_columns(pd.DataFrame(rows)))


def _build_console_rows(results: Results) -> pd.DataFrame:
    summary = _sort_by_setting(results.summary)
    primary, *others = results.metrics
    suffixes = summary["protocol"].map(lambda name: _PROTOCOL_SUFFIXES.get(name, f" ({name})"))
    table = {
        "target": summary["target"],
        "scenario": (_format_scenarios(summary).str.replace(" to ", ">") + suffixes).str.strip(),
        "model": summary["model"],
        "adapt": summary["adapt"],
        f"{_SHORT_NAMES.get(primary, primary)} [95% CI]": _format_intervals(summary, primary),
        **{_SHORT_NAMES.get(name, name): _format_scores(summary[name], name) for name in others},
        "subjects": _format_subject_counts(summary),
        "verdict": assign_verdicts(summary),
    }
    for name, column in ((">chance", "above_chance"), ("adds", "adds_to_baselines")):
        if column in summary:
            answers = summary[column].map({True: "yes", False: "no"})
            table[name] = answers.mask(summary["model"].isin(BASELINES), "")
    if len(results.class_ratios):
        ranges = results.class_ratios.groupby(CELL_COLUMNS)[primary].agg(["min", "max"])
        low, high = (_format_scores(ranges[end], primary) for end in ranges)
        texts = (low + "-" + high).rename("range")
        table["at other ratios"] = summary.join(texts, on=CELL_COLUMNS)["range"]
    return pd.DataFrame(table)


def _build_class_ratio_table(
    summary: pd.DataFrame, ratios: pd.DataFrame, metric: str
) -> ReportTable:
    wide = ratios.pivot(index=CELL_COLUMNS, columns="high_fraction", values=metric)
    rows = summary.join(wide, on=CELL_COLUMNS, how="inner")
    cells = _format_key_columns(rows) | {"As recorded": _format_scores(rows[metric], metric)}
    cells |= {f"{fraction:.0%} high": _format_scores(rows[fraction], metric) for fraction in wide}
    caption = (
        f"{METRIC_NAMES[metric]} if each test session had another fraction of the high class. "
        "Normalizing by the session makes the score depend on that fraction."
    )
    return ReportTable("class-ratios", caption, pd.DataFrame(cells))


def _answer_question(models: pd.DataFrame, column: str) -> str:
    passed = models.groupby("target", sort=False)[column].any()
    names = (
        ", ".join(map(format_target, passed.index[passed == value])) for value in (True, False)
    )
    answers = zip(("Yes for", "Not significantly for"), names, strict=True)
    return " ".join(
        [_QUESTIONS[column], *(f"{answer} {text}." for answer, text in answers if text)]
    )


def _describe_artifacts(results: Results) -> Iterator[str]:
    """State for which targets artifacts are above chance, and no model is better than they are."""
    comparisons = results.comparisons[results.comparisons["other"] == "artifacts"]
    for part in results.split_by_metrics():
        summary, metric = part.summary, part.metrics[0]
        chance = part.provenance.settings.task_type.chance
        rows = summary[(summary["model"] == "artifacts") & (summary[f"{metric}_ci_low"] > chance)]
        explained = set(rows["target"]) & set(comparisons["target"])
        explained -= set(comparisons.loc[comparisons["p_holm"] <= ALPHA, "target"])
        explained -= set(summary.loc[summary["beats_baselines"], "target"])
        best = (
            rows[rows["target"].isin(explained)]
            .sort_values(metric)
            .drop_duplicates("target", keep="last")
        )
        for target, score in zip(best["target"], _format_intervals(best, metric), strict=True):
            yield (
                f"Artifacts can explain the scores for {format_target(target)}: blinks, muscle, "
                f"motion and bad channels alone reach {score}, and no model is significantly "
                "better. The scores may not come from the brain."
            )


def _format_answers(p_values: pd.Series) -> pd.Series:
    answers = (p_values <= ALPHA).map({True: "yes", False: "not significant"})
    texts = answers + " (p " + p_values.map(formatting.format_p_value) + ")"
    return texts.mask(p_values.isna(), "not tested")


def _select_best_models(summary: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return each setting's best EEG model, with ``verdict``, ``baseline``, ``baseline_score``.

    A model that beats the baselines ranks above one with a higher mean that does not.
    """
    ranked = summary.assign(verdict=assign_verdicts(summary)).sort_values(
        ["beats_baselines", metric], ascending=False, kind="stable"
    )
    is_baseline = ranked["model"].isin(BASELINES)
    models = ranked[~is_baseline].drop_duplicates(_SETTING_COLUMNS)
    baselines = ranked[is_baseline].drop_duplicates(_SETTING_COLUMNS)[[*CELL_COLUMNS, metric]]
    baselines = baselines.rename(columns={"model": "baseline", metric: "baseline_score"})
    best = summary[_SETTING_COLUMNS].drop_duplicates().merge(models)
    return best.merge(baselines, how="left", on=_SETTING_COLUMNS)


def _describe_best_model(summary: pd.DataFrame, metric: str) -> str:
    ranked = _select_best_models(summary, metric).sort_values(
        ["beats_baselines", metric], ascending=False
    )
    best = ranked.iloc[0]
    setting = ", ".join(filter(None, [best["protocol"], _format_scenarios(ranked).iloc[0]]))
    return (
        f"{format_target(best['target'])}: {summary['beats_baselines'].sum()} of "
        f"{(~summary['model'].isin(BASELINES)).sum()} scores beat the baselines. "
        f"{METRIC_NAMES[metric]} is "
        f"{_format_intervals(ranked, metric).iloc[0]} for the best, {best['model']} ({setting}), "
        f"against {formatting.format_score(best['baseline_score'], metric)} for {best['baseline']}."
    )


def _sort_by_setting(summary: pd.DataFrame) -> pd.DataFrame:
    """Group the models of each setting, with the settings in order of first appearance."""
    codes = pd.DataFrame({key: pd.factorize(summary[key])[0] for key in _SETTING_COLUMNS})
    return summary.iloc[codes.sort_values(_SETTING_COLUMNS, kind="stable").index]


def _format_means(rows: pd.DataFrame, metrics: tuple[str, ...]) -> pd.DataFrame:
    cells = _format_key_columns(rows)
    if "Protocol" not in cells:
        del cells["Scenario"]
    for metric in metrics:
        means, stds = (_format_scores(rows[column], metric) for column in (metric, f"{metric}_sd"))
        cells[METRIC_NAMES[metric]] = means + " (" + stds + ")"
        if metric == metrics[0]:
            low, high = (
                _format_scores(rows[f"{metric}_ci_{end}"], metric) for end in ("low", "high")
            )
            cells["95% CI"] = "[" + low + ", " + high + "]"
    cells |= {"Subjects": _format_subject_counts(rows), "Verdict": rows["verdict"]}
    return drop_blank_columns(pd.DataFrame(cells))


def _format_key_columns(rows: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        "Target": rows["target"].map(format_target),
        **({} if (rows["protocol"] == "loso").all() else {"Protocol": rows["protocol"]}),
        "Scenario": _format_scenarios(rows),
        "Model": rows["model"],
        "Adapt": rows["adapt"],
    }


def _format_scenarios(rows: pd.DataFrame) -> pd.Series:
    return rows["train_scenario"].combine(rows["test_scenario"], formatting.format_scenarios)


def _format_scores(values: pd.Series, metric: str) -> pd.Series:
    return values.apply(formatting.format_score, metric=metric)


def _format_intervals(rows: pd.DataFrame, metric: str, column: str = "") -> pd.Series:
    """Format ``column``, by default ``metric``, with its interval, in the unit of ``metric``."""
    column = column or metric
    intervals = rows[[column, f"{column}_ci_low", f"{column}_ci_high"]].itertuples(index=False)
    texts = [formatting.format_interval(mean, low, high, metric) for mean, low, high in intervals]
    return pd.Series(texts, rows.index)


def _format_subject_counts(rows: pd.DataFrame) -> pd.Series:
    suffixes = rows["n_one_class"].map(lambda count: f" ({count} one-class)" if count else "")
    return rows["n_subjects"].astype(str) + suffixes
