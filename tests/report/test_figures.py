"""The public figures and the command, on a converted study and a real benchmark of it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import eegdrive_bids
from eegdrive_bids import figures
from eegdrive_bids.analysis.band_power import summarize_band_power
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.evaluation.results import summarize_study
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.report.attention import summarize_attention
from eegdrive_bids.report.embeddings import score_scenario_separation
from eegdrive_bids.report.methods import describe_methods
from eegdrive_bids.simulate.effects import FRONTAL_CHANNELS


@pytest.fixture(scope="module")
def output_directory(study_bids, tmp_path_factory):
    out = tmp_path_factory.mktemp("benchmark")
    protocols = ["loso", "cross-scenario"]
    eegdrive_bids.benchmark(
        study_bids, models=["logistic"], targets=["valence"], protocols=protocols, out=out, jobs=1
    )
    return out


def test_scenario_effect_survives_conversion_and_loading(study_bids):
    power = summarize_band_power(summarize_study(open_windowed_dataset(study_bids)))
    shift = power.query("map == 'active minus autonomous'").groupby("channel")["z"].mean()
    assert (shift > 0).all()
    assert shift[list(FRONTAL_CHANNELS)].min() > shift.drop(list(FRONTAL_CHANNELS)).median()


@pytest.mark.parametrize("plot", ["ratings_over_time", "ratings_by_complexity", "circumplex"])
def test_rating_figures_accept_dataset(study_bids, plot):
    figure = getattr(figures, f"plot_{plot}")(str(study_bids))
    assert figure.get_suptitle().startswith("SYNTHETIC DATA")
    assert len(figure.axes) == (2 if plot == "circumplex" else 4)


def test_topomaps_match_for_dataset_and_results(study_bids, output_directory):
    plots = (figures.plot_topomaps(source, "low") for source in (study_bids, output_directory))
    np.testing.assert_allclose(*(f.axes[0].images[0].get_array().data for f in plots))
    assert "high complexity" in figures.plot_topomaps(output_directory).get_suptitle()


@pytest.mark.parametrize("plot", ["scores", "confusion", "transfer_gap"])
def test_score_figures_accept_directory_and_protocol(output_directory, plot):
    figure = getattr(figures, f"plot_{plot}")(output_directory, "cross-scenario")
    assert "(cross-scenario, adapt: none)" in figure.get_suptitle().replace("\n", " ")


def test_inapplicable_figure_raises_with_reason(output_directory, study_bids):
    with pytest.raises(EegdriveError, match="no pretrained encoder"):
        figures.plot_embeddings(output_directory)
    with pytest.raises(EegdriveError, match="No Transformer"):
        figures.plot_attention(output_directory)
    with pytest.raises(EegdriveError, match="no finished benchmark"):
        figures.plot_scores(study_bids)


def test_report_command_is_reproducible_without_torch_or_pyplot(output_directory, tmp_path):
    copy = shutil.copytree(
        output_directory, tmp_path / "résultats 1", ignore=lambda *_: ["report.html"]
    )
    command = [sys.executable, "-X", "importtime", "-m", "eegdrive_bids", "report", copy]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "matplotlib.figure" in imported
    assert not imported & {"torch", "matplotlib.pyplot", "umap"}
    assert process.stdout.strip().endswith("report.html")
    for name in ("report.html", "figures/figure-09.svg", "tables/table-3.tex"):
        assert (copy / name).read_bytes() == (output_directory / name).read_bytes()


def test_report_command_without_results(eegdrive, tmp_path):
    process = eegdrive("report", tmp_path)
    assert process.returncode == 1 and "no finished benchmark" in process.stderr
    assert "Traceback" not in process.stderr and not list(tmp_path.iterdir())


def test_embeddings_and_attention_with_pretrained_encoder(study_bids, tmp_path):
    encoder = tmp_path / "encoder.safetensors"
    source = eegdrive_bids.simulate_study(tmp_path / "other", subjects=1, minutes=2, seed=1, jobs=1)
    eegdrive_bids.convert_study(source, tmp_path / "bids", jobs=1)
    eegdrive_bids.pretrain([tmp_path / "bids"], encoder, epochs=2, jobs=1)
    results = eegdrive_bids.benchmark(
        study_bids, "transformer-frozen", "valence", pretrained=encoder, epochs=1, jobs=1
    )
    assert score_scenario_separation(results.study)["auc"].item() > 0.9
    totals = summarize_attention(results).groupby("test_scenario")["attention"].sum()
    assert list(totals) == pytest.approx([1, 1], abs=0.01)
    assert "transformer-frozen" in figures.plot_attention(results).get_suptitle()
    assert "on Synthetic driving study (synthetic; epochs: 2)" in describe_methods(results)[1]
