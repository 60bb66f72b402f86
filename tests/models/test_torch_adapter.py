import numpy as np
import pytest
import torch

from eegdrive_bids import EegdriveError, ModelSpec
from eegdrive_bids.models.adapters import PluginFactory
from eegdrive_bids.models.torch_adapter import ModuleAdapter

X = np.random.default_rng(0).normal(size=(40, 3)).astype("f4")
Y = (X[:, 0] > np.median(X[:, 0])).astype(float)


def build_module():
    module = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.constant_(module.weight, 0.1)
    return module


def fit_module(y=Y, groups=None, **params):
    factory = PluginFactory(ModelSpec(build_module), ("Cz",), (3,), 100)
    return ModuleAdapter(factory, lr=0.1, **params).fit(X, y, groups)


def test_weight_decay_and_schedule_match_torch():
    module = build_module()
    optimizer = torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for _ in range(6):
        optimizer.zero_grad()
        torch.nn.BCEWithLogitsLoss()(module(torch.tensor(X))[:, 0], torch.tensor(Y)).backward()
        optimizer.step()
        scheduler.step()
    actual = fit_module(epochs=6, weight_decay=0.5, lr_schedule="cosine").module_.weight
    torch.testing.assert_close(actual, module.weight)


def test_early_stopping_restores_the_best_epoch_of_held_out_subjects():
    groups = np.arange(40) % 2
    assert fit_module(Y, groups, epochs=5, early_stopping=2).chosen_params_ == {"epochs": 5}
    opposite = np.abs(Y - groups)  # What one subject teaches is wrong for the other.
    stopped, first = (fit_module(opposite, groups, epochs=n, early_stopping=2) for n in (9, 1))
    assert stopped.chosen_params_ == {"epochs": 1}
    torch.testing.assert_close(stopped.module_.weight, first.module_.weight)


@pytest.mark.parametrize(
    ("params", "message"),
    [({"lr_schedule": "cosin"}, "Did you mean 'cosine'"), ({"early_stopping": 1}, "2 training")],
)
def test_invalid_training_parameters(params, message):
    with pytest.raises(EegdriveError, match=message):
        fit_module(**params)
