import numpy as np
import pytest
import torch
from safetensors.torch import save
from sklearn.model_selection import cross_val_score

from eegdrive_bids import EegdriveError
from eegdrive_bids.models.transformer.estimator import TransformerClassifier
from eegdrive_bids.models.transformer.network import Architecture, initialize_encoder
from eegdrive_bids.models.transformer.training import Trainer
from tests.models.transformer.helpers import (
    DEVICES,
    build_network,
    build_reference,
    generate_dataset,
)

SMALL = {"layers": 1, "width": 16, "heads": 2, "epochs": 2}
X, Y, _ = generate_dataset(40)
ENCODER = initialize_encoder(10, torch.Generator().manual_seed(0), Architecture(1, 16, 2))


@pytest.mark.parametrize("device", DEVICES)
def test_accuracy_on_separable_data_in_default_precision(device):
    model = TransformerClassifier(epochs=12, device=device, precision="auto")
    model.fit(*generate_dataset(256)[:2])
    assert model.score(*generate_dataset(200, seed=1)[:2]) > 0.9


def test_scikit_learn_cross_validation():
    model = TransformerClassifier(**SMALL | {"epochs": 10}, learning_rate=3e-3)
    assert cross_val_score(model, *generate_dataset(200)[:2], cv=2, scoring="roc_auc").min() > 0.9


def test_fit_many_equals_fit_with_soft_targets():
    datasets = [(X, Y / 2, 3), generate_dataset(70, seed=4)]
    models = TransformerClassifier(**SMALL).fit_many(datasets)
    for model, (inputs, targets, seed) in zip(models, datasets, strict=True):
        expected = TransformerClassifier(**SMALL, random_state=seed).fit(inputs, targets)
        assert model.get_params() == expected.get_params()
        np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-3)


def limit_stack_size(monkeypatch, max_size):
    train_all = Trainer.train_all

    def train_with_memory_limit(trainer):
        if len(trainer.step_counts) > max_size:
            raise torch.OutOfMemoryError
        return train_all(trainer)

    monkeypatch.setattr(Trainer, "train_all", train_with_memory_limit)


def test_fit_many_halves_stack_when_out_of_memory(monkeypatch, caplog):
    datasets = [generate_dataset(20, seed) for seed in range(5)]
    expected = [
        model.predict_proba(X) for model in TransformerClassifier(**SMALL).fit_many(datasets)
    ]
    limit_stack_size(monkeypatch, 2)
    actual = [model.predict_proba(X) for model in TransformerClassifier(**SMALL).fit_many(datasets)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert [record.args for record in caplog.records] == [(5,), (3,)]


def test_single_fit_out_of_memory(monkeypatch):
    limit_stack_size(monkeypatch, 0)
    with pytest.raises(EegdriveError, match="single fit exceeds the free memory"):
        TransformerClassifier(**SMALL).fit(X, Y)


def test_serialization_preserves_architecture():
    model = TransformerClassifier(**SMALL).fit(X, Y)
    restored = TransformerClassifier.from_bytes(model.to_bytes(), device="cpu")
    assert (restored.layers, restored.width, restored.heads) == (1, 16, 2)
    np.testing.assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
    attention = restored.compute_attention(X)
    assert attention.shape == (40, 2)
    np.testing.assert_allclose(attention.sum(1), 1, rtol=1e-5)


def test_bytes_without_architecture_use_default():
    network = build_network(10)
    expected = build_reference(network).eval()(torch.from_numpy(X).flatten(1)).sigmoid().detach()
    actual = TransformerClassifier.from_bytes(save(network.weights)).predict_proba(X)
    np.testing.assert_allclose(actual[:, 1:], expected, atol=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_fit_starts_from_pretrained_encoder(frozen):
    model = TransformerClassifier(**SMALL, encoder=ENCODER, frozen=frozen).fit(X, Y)
    distance = (model.network_.weights["positions"] - ENCODER.weights["positions"]).abs().max()
    assert distance == 0 if frozen else 0 < distance < 1e-3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (SMALL | {"encoder": ENCODER, "heads": 4}, "heads=4 contradicts .* heads=2"),
        ({"frozen": True}, "requires a pretrained encoder"),
        ({"epochs": 0}, "epochs must be an integer of at least 1"),
        ({"random_state": -1}, "random_state must be an integer of at least 0"),
        ({"learning_rate": 0}, "learning_rate must be a positive number"),
        ({"learning_rate": "fast"}, "learning_rate must be a positive number"),
        (SMALL | {"learning_rate": 1e30}, "Training diverged"),
        ({"precision": "float16"}, "Unknown precision"),
    ],
)
def test_invalid_parameters(parameters, message):
    with pytest.raises(EegdriveError, match=message):
        TransformerClassifier(**parameters).fit(X, Y)


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (X, Y + 1, r"target in \[0, 1\]"),
        (X, Y[1:], r"y has shape \(39,\)"),
        (X[:1], Y[:1], "at least 2 windows"),
        (X * np.nan, Y, "NaN"),
        (X[:, :1], Y, r"expects channels \* bands = 10"),
    ],
)
def test_invalid_training_data(inputs, targets, message):
    with pytest.raises(ValueError, match=message):
        TransformerClassifier(**SMALL, encoder=ENCODER).fit(inputs, targets)
