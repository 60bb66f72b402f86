import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.report.page import create_report_guard, write_report
from eegdrive_bids.report.tables import build_console_table
from tests.report.designs import add_attention, build_results, build_study, transform_study

MODEL, SCENARIO, TARGET = r"=<b>$\x{$&%#", "_$a$", "[*]~^|"
STUDY = "<script>x</script> 運転"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def read_svg_text(svg):
    return " ".join(ElementTree.parse(svg).getroot().itertext())


def keep_one_scenario(table):
    return table[table.scenario == "active"].assign(scenario="")


@pytest.fixture(scope="module")
def output_directory(small_study, tmp_path_factory):
    """The report of a study whose names are valid HTML, LaTeX, formulas or mathtext."""
    study = transform_study(
        small_study,
        lambda table: table.rename(columns={"fatigue": TARGET}).replace("autonomous", SCENARIO),
    )
    study = replace(
        study,
        name=STUDY,
        scales={TARGET: small_study.scales["fatigue"]},
        exclusions={"P99": "reported nausea 3"},
    )
    results = build_results(
        study,
        (MODEL, "synthetic", "majority"),
        failures={"broken": "<i>no memory"},
        notes=["Rest came first."],
        overrides={"epochs": 3},
    )
    return write_report(add_attention(results), tmp_path_factory.mktemp("répertoire 1")).parent


def test_page_is_self_contained_and_lists_caveats(output_directory):
    page = ParsedPage(output_directory / "report.html")
    assert all(url.startswith(("data:image/png", "#")) for url in page.urls)
    images = [url for url in page.urls if url.startswith("data:")]
    assert len(images) == len(list(output_directory.glob("figures/*.png"))) == 8
    for phrase in (
        "broken failed and has no scores: <i>no memory",
        "Rest came first.",
        "the suite's epochs with 3",
        "Adapt: none",
        "subject P99, who reported nausea 3",
        "no pretrained encoder",
    ):
        assert phrase in page.text


def test_synthetic_label_in_every_file(output_directory):
    assert "Synthetic data." in ParsedPage(output_directory / "report.html").text
    figures, tables = (
        list(output_directory.glob("figures/*.svg")),
        list(output_directory.glob("tables/*.csv")),
    )
    assert figures and all("SYNTHETIC DATA" in read_svg_text(svg) for svg in figures)
    assert tables and all(pd.read_csv(csv)["synthetic"].eq(True).all() for csv in tables)
    assert all("SYNTHETIC DATA" in csv.with_suffix(".tex").read_text("utf-8") for csv in tables)


def test_user_text_is_escaped(output_directory):
    page = ParsedPage(output_directory / "report.html")
    assert not page.tags & {"script", "b", "i"}
    assert all(name in page.text for name in (MODEL, SCENARIO, TARGET, STUDY))
    assert pd.read_csv(output_directory / "tables/table-1.csv")["Model"][0] == f"'{MODEL}"
    for figure in ("scores-loso", "confusion-loso", "figure-13"):
        svg_text = read_svg_text(output_directory / f"figures/{figure}.svg")
        assert all(name in svg_text for name in (MODEL, SCENARIO, TARGET))
    assert f"{SCENARIO} (n = 8)" in read_svg_text(
        output_directory / "figures/figure-06.svg"
    )  # The legend.
    row = r"{[}{*}]\textasciitilde{}\textasciicircum{}\textbar{} & =\textless{}b\textgreater{}"
    row += r"\$\textbackslash{}x\{\$\&\%\# & none"
    latex = (output_directory / "tables/table-1.tex").read_text("utf-8")
    assert row in latex and r"\label{tab:table-1}" in latex and r"\textbf{" in latex
    for path in output_directory.glob("tables/*.tex"):
        assert not re.search(r"(Table|Figure) [IVX\d]", path.read_text("utf-8"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, booktabs and longtable")
def test_latex_tables_compile(output_directory, tmp_path):
    tables = compile_tables(output_directory, tmp_path)
    assert r"\begin{longtable}" in tables and r"\begin{tabular}" in tables


def compile_tables(output_directory, tmp_path):
    tables = "".join(
        path.read_text("utf-8") + r"\clearpage" for path in output_directory.glob("tables/*.tex")
    )
    preamble = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    (tmp_path / "all.tex").write_text(preamble + tables + r"\end{document}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "all.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout[-2000:]
    return tables


def test_write_report_removes_only_stale_report_files(output_directory, small_study, tmp_path):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "figures/figure-06-edited.png").write_text("user file")
    condition = {"fatigue": Scale(min=0, max=1, high_from=1)}
    study = transform_study(
        small_study, lambda t: keep_one_scenario(t).assign(complexity="", fatigue=t.fatigue // 3)
    )
    page = write_report(build_results(replace(study, synthetic=False, scales=condition)), tmp_path)
    figures = {path.stem for path in tmp_path.glob("figures/*")}
    assert figures == {"scores-loso", "confusion-loso", "figure-06-edited"}
    assert not list(tmp_path.glob("tables/figure-*"))
    assert "SYNTHETIC" not in ParsedPage(page).text and "Synthetic" not in ParsedPage(page).text


def test_guard_detects_each_modified_file(output_directory, tmp_path):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    paths = [tmp_path / "report.html", *tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")]
    assert len(paths) > 30
    for path in paths:
        original = path.read_bytes()
        path.write_text("edited")
        with pytest.raises(EegdriveError, match=f"{path.name} was modified"):
            create_report_guard(tmp_path, (), False, False)
        path.write_bytes(original)


def test_v1_report_is_replaceable_unless_modified(output_directory, tmp_path):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / ".eegdrive-report.jsonl").unlink()
    names = [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*s/*")]
    (tmp_path / ".report-v1.txt").write_text("\n".join(names))
    create_report_guard(tmp_path, {"dataset"}, False, False)
    os.utime(tmp_path / "tables/verdict.tex", (time.time() + 600,) * 2)
    with pytest.raises(EegdriveError, match=r"verdict\.tex"):
        create_report_guard(tmp_path, {"dataset"}, False, False)


def test_results_in_memory_require_directory(small_study):
    with pytest.raises(EegdriveError, match="need an output directory"):
        write_report(build_results(small_study))


def add_third_scenario(table):
    is_third = (table.scenario == "active") & (table.complexity == "low")
    return table.assign(scenario=table.scenario.mask(is_third, "night"))


def remove_positions(study):
    names = ("E1", "E2", "E3", "E4")
    return replace(study, channels=names, band_power=study.band_power[:, :4])


EDGE_CASE_DESIGNS = {
    "three scenarios": (
        lambda s: build_results(
            transform_study(s, add_third_scenario), protocols=["cross-scenario"]
        ),
        {"Transfer gap", "Channel attention"},
    ),
    "no complexities or order": (
        lambda s: build_results(
            transform_study(s, lambda t: t.assign(complexity="", session_minute=np.nan))
        ),
        {"Ratings by complexity"},
    ),
    "no ratings or positions": (
        lambda s: add_attention(build_results(replace(remove_positions(s), ratings=s.ratings[:0]))),
        {"Ratings over time", "Ratings by complexity", "Scalp maps"},
    ),
    "two subjects with one class each": (
        lambda s: build_results(
            transform_study(
                s,
                lambda t: t[t.subject <= "P02"].assign(fatigue=1.0 + 3 * (t.subject == "P01")),
            ),
            protocols=["loso", "cross-scenario"],
        ),
        {"Transfer gap"},
    ),
    "only baselines": (
        lambda s: build_results(transform_study(s, keep_one_scenario), ["majority"]),
        {"Best models"},
    ),
    "unknown protocol": (
        lambda s: build_results(s, protocols=["loso", "other"]),
        {"Scenario shift"},
    ),
    "as rated": (
        lambda s: build_results(s, protocols=["loso", "cross-scenario"], as_rated=True),
        {"Confusion matrices"},
    ),
}


@pytest.mark.parametrize("design", EDGE_CASE_DESIGNS)
def test_omitted_sections_by_design(design, tmp_path):
    build, expected = EDGE_CASE_DESIGNS[design]
    text = ParsedPage(write_report(build(build_study(6, 2, targets=("fatigue",))), tmp_path)).text
    shown, _, omitted = text.partition("Sections that do not apply")
    always_omitted = {"Transfer gap", "Valence and arousal", "Scenario shift", "Channel attention"}
    titles = {line.partition(".")[0] for line in omitted.strip().splitlines() if line}
    assert titles - always_omitted <= expected <= titles
    assert "nan" not in shown.split() and "(nan)" not in shown


def test_binary_and_continuous_targets_get_separate_files(tmp_path):
    study = transform_study(build_study(6, 2), keep_one_scenario)
    scales = {"fatigue": study.scales["fatigue"], "arousal": Scale(continuous=True, unit="s")}
    binary, regression = (
        build_results(replace(study, scales={name: scale}), as_rated=scale.continuous)
        for name, scale in scales.items()
    )
    binary.provenance.settings.targets = list(scales)
    binary.provenance.settings.task_types = {"fatigue": "binary", "arousal": "continuous"}
    tables = {
        name: pd.concat([getattr(binary, name), getattr(regression, name)], ignore_index=True)
        for name in ("summary", "predictions", "scores", "comparisons")
    }
    results = replace(binary, **tables, study=replace(study, scales=scales))
    assert "nan" not in ParsedPage(write_report(results, tmp_path)).text.split()
    assert "AUC (%)" in pd.read_csv(tmp_path / "tables/table-1.csv")
    assert "Mean absolute error" in pd.read_csv(tmp_path / "tables/regression-table-1.csv")
    assert "Value (s)" in read_svg_text(tmp_path / "figures/figure-06.svg")
    assert list(build_console_table(results)["mae"] == "") == [True, True, False, False]
