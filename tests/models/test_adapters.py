import os

import numpy as np
import pytest
import skops.io
import torch
from pyriemann.tangentspace import TangentSpace
from sklearn.datasets import fetch_openml
from sklearn.dummy import DummyRegressor
from sklearn.feature_selection import SelectKBest, mutual_info_classif
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from eegdrive_bids import EegdriveError, FeatureSettings, ModelSpec, benchmark, check_model
from eegdrive_bids.models.adapters import EstimatorAdapter
from eegdrive_bids.models.registry import resolve_model

OPTIONS = {"targets": "valence", "channels": ["T7", "T8"], "epochs": 1, "jobs": 1}
X = np.random.default_rng(0).normal(size=(30, 4))
RATINGS = np.tile([1, 2, 5], 10)
GRID = {"alpha": [0.1, 1]}


def test_regressor_is_trained_on_ratings():
    adapter = EstimatorAdapter(Ridge).fit(X, (RATINGS - 1) / 4, target_range=(1, 5))
    expected = Ridge().fit(X, RATINGS).predict(X).clip(1, 5)
    np.testing.assert_allclose(1 + 4 * adapter.predict_proba(X)[:, 1], expected)


def test_benchmark_passes_the_rating_scale_to_a_regressor(study_bids):
    model = DummyRegressor(strategy="constant", constant=2.25)
    predictions = benchmark(study_bids, {"constant": model}, as_rated=True, **OPTIONS).predictions
    assert set(predictions.query("model == 'constant'")["predicted"]) == {2.25}


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(SelectKBest(k=2), LogisticRegression()),
        make_pipeline(SelectKBest(mutual_info_classif, k=2), LogisticRegression()),
        GridSearchCV(LogisticRegression(), GRID, scoring="balanced_accuracy"),
        GridSearchCV(LogisticRegression(), GRID, scoring=["roc_auc", "f1"], refit="roc_auc"),
        GridSearchCV(LogisticRegression(), GRID, cv=2),
    ],
)
def test_scoring_functions_load_without_the_plugin(estimator):
    adapter = EstimatorAdapter(lambda: estimator).fit(X, (RATINGS > 2).astype(float))
    loaded = EstimatorAdapter.from_bytes(adapter.to_bytes())
    np.testing.assert_array_equal(loaded.predict_proba(X), adapter.predict_proba(X))


@pytest.mark.parametrize("function", [os.getenv, fetch_openml])
def test_other_functions_are_refused(function):
    state = {"estimator": FunctionTransformer(function), "levels": np.arange(2), "flatten": True}
    with pytest.raises(EegdriveError, match=f"needs the code of .*{function.__name__}"):
        EstimatorAdapter.from_bytes(skops.io.dumps(state))


def test_factory_with_shape_argument_returning_an_estimator(study_bids):
    def build_model(n_features: UndefinedType) -> UndefinedType:  # noqa: F821
        return make_pipeline(SelectKBest(k=n_features // 2), LogisticRegression())

    results = benchmark(study_bids, build_model, **OPTIONS)
    assert results.provenance.models["build_model"]["epochs"] is None
    assert "device" not in results.provenance.hardware


def test_groups_reach_a_search_inside_a_pipeline():
    search = GridSearchCV(LogisticRegression(), GRID, cv=GroupKFold(3))
    pipeline = make_pipeline(StandardScaler(), make_pipeline(search))
    assert len(check_model(ModelSpec(pipeline, groups=True))) == 5
    with pytest.raises(EegdriveError, match="no step of the pipeline accepts groups"):
        check_model(ModelSpec(make_pipeline(LogisticRegression()), groups=True))


def test_pyriemann_pipeline_without_spec_suggests_input():
    with pytest.raises(EegdriveError, match="input='covariances'"):
        check_model(make_pipeline(TangentSpace(), LogisticRegression()))


@pytest.mark.parametrize(
    "name", ["EEGNet", "ShallowFBCSPNet", "Deep4Net", "EEGConformer", "ATCNet"]
)
def test_braindecode_model_trains(study_bids, name):
    model = f"braindecode:{name}(sfreq=64)"
    results = benchmark(study_bids, model, subjects=["P01", "P02"], **OPTIONS)
    assert not results.failures
    assert results.predictions.query("model == @model")["probability"].nunique() > 20


@pytest.mark.filterwarnings("ignore")  # braindecode's probabilities, as it builds and saves a model
def test_pretrained_braindecode_model_loads_its_weights(study_bids, tmp_path):
    from braindecode.models import EEGNet

    saved = EEGNet(n_chans=2, n_outputs=2, n_times=640, sfreq=64, F1=4)
    saved.save_pretrained(tmp_path)
    name = f"braindecode:EEGNet(pretrained={str(tmp_path)!r})"
    model = resolve_model(name, name)
    built = model.build_estimator(("T7", "T8"), (2, 640), 500, FeatureSettings()).factory()
    assert all(torch.equal(w, saved.state_dict()[key]) for key, w in built.state_dict().items())
    assert not benchmark(study_bids, name, **OPTIONS).failures
