import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.signal import welch
from typer.testing import CliRunner

import eegdrive_bids
from eegdrive_bids.cli.app import app
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.report.analysis import create_analysis_guard, write_analysis
from eegdrive_bids.workflows.analyzing import _compute_spectra
from tests.report.conftest import small_study  # noqa: F401
from tests.report.designs import transform_study
from tests.report.test_page import ParsedPage, compile_tables

COLUMNS = "outcome term estimate ci_low ci_high effect_size p p_adjusted n_subjects".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def output_directory(study_bids, tmp_path_factory):
    out = tmp_path_factory.mktemp("analysis")
    options = "--target fatigue --complexity low --complexity high --channel O1 --channel O2"
    result = CliRunner().invoke(
        app, ["analyze", str(study_bids), "--out", str(out), *options.split()]
    )
    assert result.exit_code == 0, result.exception
    assert result.output.startswith("There are too few subjects for any test to pass")
    return out


def test_command_writes_effects_and_page(output_directory):
    effects = pd.read_csv(output_directory / "effects.csv")
    assert list(effects)[:9] == COLUMNS and effects["p_adjusted"].min() == 0.125
    terms = effects.groupby("outcome")["term"].agg(list)
    expected = ["scenario", "complexity", "scenario:complexity", "time", "fatigue"]
    assert terms["occipital_alpha"] == terms["muscle"] == expected and "frontal_theta" not in terms
    page = ParsedPage(output_directory / "analysis.html")
    assert all(url.startswith(("data:image/png", "#")) for url in page.urls)
    for phrase in ("too few subjects", "Synthetic data.", "occipital: O1, O2", "Pustejovsky"):
        assert phrase in page.text


def test_modified_output_is_not_replaced(study_bids, output_directory, tmp_path):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    for path in [path for path in tmp_path.rglob("[!.]*") if path.is_file()]:
        original = path.read_bytes()
        path.write_text("edited")
        with pytest.raises(EegdriveError, match=f"{path.name} was modified"):
            eegdrive_bids.analyze(study_bids, tmp_path)
        path.write_bytes(original)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, booktabs and longtable")
def test_latex_tables_compile(output_directory, tmp_path):
    assert r"\label{tab:effects-eeg}" in compile_tables(output_directory / "analysis", tmp_path)


def test_spectra_match_scipy(study_bids):
    open_windows = partial(open_windowed_dataset, study_bids, subject="P01", complexity="low")
    windowed = open_windows()
    spectra = _compute_spectra(windowed, open_windows)
    frequencies, density = welch(windowed.get_signals()[0], 500, nperseg=1000)
    expected = 10 * np.log10(density[:, np.isin(frequencies, [10, 10.5])].mean(axis=1)).mean()
    assert spectra[10.25][0] == pytest.approx(expected, abs=0.01)


DESIGNS = {
    "one subject": (lambda t: t[t.subject == "P01"], "too few subjects"),
    "between subjects": (
        lambda t: t[(t.subject > "P04") == (t.scenario == "active")],
        "The EEG differs in 5 of",
    ),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_unusual_design_without_positions(design, small_study, tmp_path):  # noqa: F811
    transform, phrase = DESIGNS[design]
    power = (
        small_study.band_power[:, :2]
        * np.where(small_study.windows.scenario == "active", 9, 1)[:, None, None]
    )
    study = transform_study(
        replace(small_study, channels=("E1", "E2"), band_power=power), transform
    )
    artifacts = pd.DataFrame({"muscle": np.log(study.band_power[:, 0, 4])})
    spectra = pd.DataFrame(np.log(study.band_power[:, 0]), columns=[2, 6, 10, 20, 40])
    write_analysis(create_analysis_guard(tmp_path, False), study, artifacts, spectra)
    text = ParsedPage(tmp_path / "analysis.html").text
    assert phrase in text and "nan" not in text.split() and "Oostenveld" not in text
    assert ("Artifact measures also differ (muscle)" in text) == (design == "between subjects")


def test_arithmetic_lowers_alpha_in_eegmat(eegmat_bids, tmp_path):
    effects = eegdrive_bids.analyze(eegmat_bids, tmp_path)
    row = effects.query("outcome == 'parietal_alpha' and term == 'cognitive_load'").squeeze()
    assert row["ci_high"] < 0 and row["n_subjects"] == 18
    assert "The scalp maps show lower alpha" in effects.attrs["findings"][1]
    assert "fixed order" in effects.attrs["notes"][0]


def test_ratings_rise_with_level_in_cl_drive(unpack_test_data, tmp_path):
    eegdrive_bids.convert_study(unpack_test_data("cl-drive"), tmp_path / "bids", recipe="cl-drive")
    effects = eegdrive_bids.analyze(tmp_path / "bids", tmp_path / "out")
    row = effects.query("outcome == 'cognitive_load' and term == 'complexity'").squeeze()
    assert row["ci_low"] > 2 and row["p_adjusted"] < 0.05 and row["n_levels"] == 9


def test_study_without_conditions(small_study, tmp_path):  # noqa: F811
    study = transform_study(small_study, lambda t: t.assign(scenario="", complexity=""))
    study = transform_study(replace(study, scales={}), lambda t: t.drop_duplicates("subject"))
    columns = pd.DataFrame({10.0: np.arange(8.0)})
    effects = write_analysis(create_analysis_guard(tmp_path, False), study, columns[[]], columns)
    assert effects.empty and effects.attrs["findings"][0].startswith("No effect could be tested")
