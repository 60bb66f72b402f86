import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold

from eegdrive_bids import EegdriveError, ModelSpec, check_model
from eegdrive_bids.models.registry import BUILTINS

SEARCH = GridSearchCV(LogisticRegression(), {"alpha": [0.1, 1]}, cv=GroupKFold(3))


@pytest.mark.parametrize(
    "model", [*BUILTINS, "transformer-frozen(layers=1, width=16)", ModelSpec(SEARCH, groups=True)]
)
def test_valid_model(model):
    assert [line[:3] for line in check_model(model)] == ["ok:"] * 5


class BatchStatistics(torch.nn.Module):
    def __init__(self, n_features):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(n_features, track_running_stats=False)
        self.out = torch.nn.Linear(n_features, 2)

    def forward(self, x):
        return self.out(self.norm(x.flatten(1)))


class Unseeded(LogisticRegression):
    def fit(self, X, y):
        return super().fit(X, y, np.random.default_rng().random(len(y)))


class Smoothed(LogisticRegression):
    def predict_proba(self, X):
        probabilities = super().predict_proba(X)
        return probabilities.cumsum(0) / np.arange(1, len(X) + 1)[:, None]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (BatchStatistics, "does not depend on its batch"),
        (Smoothed, "does not depend on its batch"),
        (Unseeded, "same seed"),
        (lambda: torch.nn.Linear(5, 3), r"returned shape \(36, 20, 3\)"),
        (lambda: "logistic", "returned a str"),
    ],
)
def test_contract_violation(model, message):
    with pytest.raises(EegdriveError, match=message):
        check_model(model)
