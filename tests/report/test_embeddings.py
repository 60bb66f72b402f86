import sys
from dataclasses import replace

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from eegdrive_bids.report.embeddings import plot_embeddings, score_scenario_separation


def add_embeddings(study):
    """A random projection of log band power substitutes for an encoder."""
    features = np.log(study.band_power).reshape(len(study.windows), -1)
    weights = np.random.default_rng(0).normal(size=(features.shape[1], 64))
    return replace(study, embeddings=(features @ weights).astype(np.float32))


def test_separation_with_and_without_effect(effect_study, null_study):
    effect, chance = (
        score_scenario_separation(add_embeddings(study)).squeeze()
        for study in (effect_study, null_study)
    )
    assert effect["n_subjects"] == 29 and effect["ci_low"] > 0.9
    assert chance["ci_low"] < 0.5 < chance["ci_high"]


def test_separation_ignores_session_identity(null_study):
    sessions = null_study.windows.groupby(["subject", "scenario"]).ngroup().to_numpy()
    embeddings = np.random.default_rng(0).normal(size=(sessions.max() + 1, 64))[sessions]
    assert (
        score_scenario_separation(replace(null_study, embeddings=embeddings))["ci_low"].item() < 0.5
    )


def test_plot_embeddings_separates_scenarios(effect_study):
    study = add_embeddings(effect_study)
    figure = plot_embeddings(study, score_scenario_separation(study))
    (dots,) = figure.axes[0].collections
    points, is_orange = np.asarray(dots.get_offsets()), dots.get_facecolors()[:, 0] > 0.5
    classifier = KNeighborsClassifier().fit(points[::2], is_orange[::2])
    assert classifier.score(points[1::2], is_orange[1::2]) > 0.8
    assert "n = 29" in figure.axes[0].get_title()
    assert "umap" not in sys.modules
