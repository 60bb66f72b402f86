"""Study summaries from the simulator's latent variables, and results of real fits on them."""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from eegdrive_bids import __version__
from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.scales import get_standard_scales
from eegdrive_bids.evaluation.metrics import BINARY, CELL_COLUMNS, ORDINAL, score_subjects
from eegdrive_bids.evaluation.results import Provenance, Results, StudySummary
from eegdrive_bids.evaluation.statistics import assess_added_value, compare_models, summarize_scores
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.simulate.effects import EFFECTS
from eegdrive_bids.simulate.latent import simulate_drives


def build_study(
    subjects=33, minutes=10, null=False, windows_per_rating=2, targets=tuple(EFFECTS), seed=0
):
    """Band power is the simulator's gains plus noise, in `windows_per_rating` windows a rating."""
    drives = simulate_drives(subjects, minutes, seed, null)
    ratings = pd.DataFrame(
        {
            "subject": drive.subject,
            "scenario": drive.scenario,
            "complexity": drive.complexity,
            "drive_order": drive.order,
            "minute": 2.0 * (prompt + 1),
            "session_minute": (drive.order - 1) * minutes + 2.0 * (prompt + 1),
        }
        | {name: float(values[prompt]) for name, values in drive.ratings.items()}
        for drive in drives
        for prompt in range(minutes // 2)
    )
    windows = ratings.loc[ratings.index.repeat(windows_per_rating)].reset_index(drop=True)
    windows["drive_time"] = 60 * windows["minute"] - 120 + 10 * (windows.index % windows_per_rating)
    windows["session_time"] = windows["drive_time"] + 60 * minutes * (windows["drive_order"] - 1)
    windows["interval"] = windows.index // windows_per_rating
    gains = np.concatenate([drive.log_gains for drive in drives]).repeat(windows_per_rating, axis=0)
    power = np.exp(gains + np.random.default_rng(seed).normal(0, 0.2, gains.shape))
    quality = windows.groupby(["subject", "scenario", "complexity"], as_index=False).size()
    return StudySummary(
        name="Latent study",
        synthetic=True,
        channels=PAPER_CHANNELS,
        sfreq=500.0,
        line_frequency=60.0,
        settings=FeatureSettings(window_seconds=10),
        scales={name: get_standard_scales()[name] for name in targets},
        fixed_order=(),
        exclusions={},
        windows=windows,
        ratings=ratings,
        quality=quality.rename(columns={"size": "windows"}).assign(
            minutes=float(minutes), windows_left_out=0, bad_channels=""
        ),
        band_power=power.astype(np.float32),
    )


def transform_study(study, transform):
    """Apply `transform` to the study's windows and ratings. It may drop rows."""
    windows = transform(study.windows)
    return replace(
        study,
        windows=windows.reset_index(drop=True),
        ratings=transform(study.ratings).reset_index(drop=True),
        band_power=study.band_power[windows.index],
    )


def build_results(study, models=("lda", "majority"), protocols=("loso",), as_rated=False, **fields):
    """Score `majority` as a constant, and every other model as LDA with two folds of subjects."""
    windows, features = study.windows, np.log(study.band_power).reshape(len(study.windows), -1)
    folds = pd.factorize(windows["subject"])[0] % 2
    scenarios = windows["scenario"].unique()
    parts = []
    for target, scale in study.scales.items():
        y_true = windows[target] if as_rated else scale.is_high(windows[target]).astype(int)
        for train, test in [(a, b) for a in scenarios for b in scenarios]:
            for protocol in [name for name in protocols if (name == "loso") == (train == test)]:
                for fold in (0, 1):
                    is_train = (windows["scenario"] == train) & (folds != fold)
                    is_test = (windows["scenario"] == test) & (folds == fold)
                    fitted = _fit_and_predict(
                        features[is_train], y_true[is_train], features[is_test], as_rated
                    )
                    for model in models:
                        cell = zip(
                            CELL_COLUMNS,
                            (model, target, protocol, train, test, "none"),
                            strict=True,
                        )
                        column = "predicted" if as_rated else "probability"
                        predicted = y_true[is_train].mean() if model == "majority" else fitted
                        rows = windows.loc[is_test, ["subject"]].assign(y_true=y_true, seed=0)
                        parts.append(rows.assign(**dict(cell), **{column: predicted}))
    predictions = pd.concat(parts, ignore_index=True)
    task_type = ORDINAL if as_rated else BINARY
    scores = score_subjects(predictions, task_type)
    comparisons = compare_models(scores, task_type)
    attention = pd.DataFrame(columns=[*CELL_COLUMNS, "subject", "channel", "attention"])
    provenance = _build_provenance(
        study, {name: list(protocols) for name in models}, as_rated, **fields
    )
    summary = summarize_scores(scores, comparisons, task_type)
    summary = assess_added_value(summary, predictions, task_type)
    return Results(summary, predictions, scores, comparisons, attention, provenance, study)


def _fit_and_predict(features, y_true, test_features, as_rated):
    if y_true.nunique() < 2 or y_true.value_counts().min() < 2:
        return y_true.mean()
    fit = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(features, y_true)
    return fit.predict_proba(test_features) @ (fit.classes_ if as_rated else [0, 1])


def _build_provenance(study, experiments, as_rated, overrides=None, failures=None, notes=()):
    settings = dict(
        experiments=experiments,
        targets=list(study.scales),
        adapt="none",
        as_rated=as_rated,
        epochs=None,
        features=study.settings,
        suite=None,
        overrides=overrides or {},
    )
    return Provenance(
        dataset=study.name,
        data_digest="0",
        synthetic=study.synthetic,
        settings=settings,
        seeds=[0],
        models={},
        precision="float32",
        pretrained=None,
        hardware={},
        versions={"eegdrive-bids": __version__},
        fits={},
        failures=failures or {},
        notes=list(notes),
    )


def add_attention(results):
    """Give the first model random attention, as a substitute for a Transformer's."""
    scores = results.scores[results.scores["model"] == results.scores["model"].iloc[0]]
    channels = pd.DataFrame({"channel": results.study.channels})
    fractions = np.random.default_rng(0).dirichlet(np.ones(len(channels)), len(scores))
    attention = scores[[*CELL_COLUMNS, "subject"]].merge(channels, how="cross")
    return replace(results, attention=attention.assign(attention=fractions.ravel()))
