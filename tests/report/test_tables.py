from dataclasses import replace

import pandas as pd
import pytest

from eegdrive_bids.evaluation.metrics import CELL_COLUMNS
from eegdrive_bids.report.tables import (
    build_console_table,
    build_headline,
    build_paper_table,
    build_score_tables,
    build_verdict_tables,
)
from tests.report.designs import build_results, transform_study


@pytest.fixture(scope="module")
def results(effect_study):
    study = replace(effect_study, scales={"cognitive_load": effect_study.scales["cognitive_load"]})
    protocols = ("loso", "cross-scenario", "cross-scenario-shared")
    return build_results(study, ("transformer-finetuned", "majority"), protocols)


def test_console_table_is_narrow_ascii_and_matches_summary(results):
    table, first = build_console_table(results), results.summary.iloc[0]
    text = table.to_string(index=False)
    assert text.isascii() and max(map(len, text.splitlines())) <= 152
    assert len(table.drop_duplicates(["scenario", "model"])) == len(results.summary)
    bounds = (100 * first[f"balanced_accuracy{end}"] for end in ("", "_ci_low", "_ci_high"))
    assert table["bal.acc [95% CI]"].iloc[0] == "{:.1f} [{:.1f}, {:.1f}]".format(*bounds)
    assert list(table["verdict"][:2]) == ["beats baselines", "baseline"]
    assert table["subjects"].str.fullmatch(r"\d+( \(\d+ one-class\))?").all()
    assert set(table["adapt"]) == {"none"}


def test_score_tables_give_mean_and_sd_over_subjects(results):
    first, second, third = build_score_tables(results)
    assert first.number == "Table I." and first.caption.startswith("Scores in the active scenario")
    assert first.bold_cells == {(0, "Balanced accuracy (%)")}
    assert third.number == "Table III." and len(third.cells) == 8
    cell = "protocol == 'loso' and test_scenario == 'autonomous' and model != 'majority'"
    f1 = 100 * results.scores.query(cell)["f1_macro"]
    assert second.cells["Macro F1 (%)"].iloc[0] == f"{f1.mean():.1f} ({f1.std():.1f})"


def test_headline_names_significant_targets(effect_study, null_study):
    scales = {name: effect_study.scales[name] for name in ("fatigue", "arousal")}
    shuffled = effect_study.windows["arousal"].sample(frac=1, random_state=0).to_numpy()
    study = replace(
        effect_study, scales=scales, windows=effect_study.windows.assign(arousal=shuffled)
    )
    answer, chance, baselines, added, evidence, _ = build_headline(build_results(study))
    assert answer == "A model beats every baseline for: Fatigue."
    assert evidence.startswith("Fatigue: 2 of 2 scores beat") and "50.0 for majority" in evidence
    assert chance.startswith("Is a model above chance?") and "add to the baselines?" in added
    for sentence in (chance, baselines, added):
        assert sentence.endswith("? Yes for Fatigue. Not significantly for Arousal.")
    null_results = build_results(replace(null_study, scales=scales))
    assert set(build_console_table(null_results)["verdict"]) == {"not significant", "baseline"}
    assert build_headline(null_results)[0].startswith("No model is significantly")


def test_verdict_with_too_few_subjects(small_study):
    results = build_results(
        transform_study(small_study, lambda table: table[table.subject <= "P04"])
    )
    assert "With 4 subjects" in build_headline(results)[1]
    assert set(next(build_verdict_tables(results)).cells["Verdict"]) == {"too few subjects"}


def test_paper_scores_only_for_matching_experiments(results, small_study):
    assert list(build_paper_table(results.summary)["Fatigue"]) == ["77.60 / 65.45", "76.78 / 61.00"]
    assert build_paper_table(build_results(small_study).summary).empty


def test_headline_says_when_artifacts_explain_a_score(effect_study):
    study = replace(effect_study, scales={"fatigue": effect_study.scales["fatigue"]})
    # `build_results` gives both models the same predictions.
    results = build_results(study, ("lda", "artifacts"))
    headline = " ".join(build_headline(results))
    assert "above chance? Yes for Fatigue." in headline
    assert "beat each baseline? Not significantly for Fatigue." in headline
    assert "Artifacts can explain the scores for Fatigue" in headline
    row = build_console_table(results).iloc[0]
    assert list(row[[">chance", "adds", "verdict"]]) == ["yes", "no", "not significant"]
    verdict, baselines, added = build_verdict_tables(results)
    assert verdict.cells["Above chance"][0] == "yes (p <0.001)"
    assert baselines.cells["Difference [95% CI]"][0] == added.cells["Gain [95% CI]"][0]
    assert "Artifacts" not in " ".join(build_headline(build_results(study)))


def test_session_score_is_shown_at_other_class_ratios(small_study):
    results = build_results(small_study)
    ratios = pd.DataFrame({"high_fraction": [0.1, 0.9], "balanced_accuracy": [0.55, 0.7]})
    ratios = results.summary[CELL_COLUMNS][:1].merge(ratios, how="cross")
    results = replace(results, class_ratios=ratios)
    *_, table = build_score_tables(results)
    assert list(table.cells.iloc[0][["10% high", "90% high"]]) == ["55.0", "70.0"]
    assert list(build_console_table(results)["at other ratios"][:2]) == ["55.0-70.0", ""]
