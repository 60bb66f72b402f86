import numpy as np
import pytest
import torch

import eegdrive_bids
from eegdrive_bids import BandPowerTransformer, EegdriveError
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.network import (
    Architecture,
    compute_outputs,
    compute_token_attention,
)
from tests.models.transformer.helpers import build_network, build_reference, generate_dataset

SIZE = {"layers": 2, "width": 16, "heads": 2}


def test_inference_and_attention_equal_torch_nn():
    network, inputs = build_network(10), generate_dataset(70)[0]
    reference, tokens = build_reference(network).eval(), torch.from_numpy(inputs).flatten(1)
    state, attention = reference.embed(tokens[..., None]) + reference.positions, []
    for layer in reference.encoder.layers:
        attention.append(layer.self_attn(state, state, state)[1].mean(1).detach())
        state = layer(state)
    actual = compute_token_attention(network, inputs, Backend())
    np.testing.assert_allclose(actual, torch.stack(attention).mean(0), atol=1e-6)
    actual = compute_outputs(network, inputs, Backend())
    np.testing.assert_allclose(actual, reference(tokens).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "layers", "atol"), [(torch.float32, 2, 1e-3), (torch.float64, 11, 1e-8)]
)
@pytest.mark.parametrize("training", [False, True])
def test_module_equals_torch_nn(training, dtype, layers, atol):
    size = SIZE | {"layers": layers}
    network = build_network(10, architecture=Architecture(**size))
    reference = build_reference(network).to(dtype).train(training)
    model = BandPowerTransformer(2, 1, **size).to(dtype).train(training)
    model.load_state_dict(network.weights)
    inputs = torch.from_numpy(generate_dataset(9)[0]).to(dtype)
    if training:
        torch.manual_seed(0)
        dropout_scale = (torch.rand(9, 128) >= 0.25).to(dtype) / 0.75
        reference.head.dropout.register_forward_hook(lambda _, __, output: output * dropout_scale)
    torch.manual_seed(0)
    actual, expected = model(inputs), reference(inputs.flatten(1))
    (actual.square().sum() + expected.square().sum()).backward()
    tolerance = {"atol": atol, "rtol": 1e-5}
    torch.testing.assert_close(actual, expected, **tolerance)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad, **tolerance)
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(buffer, reference.get_buffer(name), **tolerance)


def test_module_under_autocast():
    model, inputs = BandPowerTransformer(2, **SIZE), torch.from_numpy(generate_dataset(9)[0])
    with torch.autocast("cpu"):
        model(inputs).sum().backward()
        actual = model.eval()(inputs)
    assert model.positions.grad.abs().sum() > 0
    torch.testing.assert_close(actual.float(), model(inputs), atol=0.05, rtol=0)


@pytest.mark.filterwarnings("ignore:Montage name")  # from importing braindecode
@pytest.mark.parametrize("as_instance", [False, True])
def test_eeg_classifier_trains_module(study_bids, as_instance):
    from braindecode import EEGClassifier

    torch.manual_seed(0)
    dataset = eegdrive_bids.load_features(study_bids, "cognitive_load", channels=["Fz", "Pz"])
    parameters = {} if as_instance else {f"module__{name}": size for name, size in SIZE.items()}
    classifier = EEGClassifier(
        BandPowerTransformer(n_chans=2, **SIZE) if as_instance else BandPowerTransformer,
        optimizer=torch.optim.Adam,
        lr=1e-3,
        train_split=None,
        classes=[0, 1],
        max_epochs=8,
        **parameters,
    )
    losses = classifier.fit(dataset, y=None).history[:, "train_loss"]
    assert losses[-1] < 0.9 * losses[0]
    assert classifier.module_.positions.shape == (10, 16)
    assert classifier.predict_proba(dataset).shape == (len(dataset), 2)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"layers": 0}, "layers must be an integer of at least 1, not 0"),
        ({"width": 32.0}, "width must be an integer"),
        ({"heads": True}, "heads must be an integer"),
        ({"n_chans": None}, "n_chans must be an integer"),
        ({"heads": 5}, "width=64 must be a multiple of heads=5"),
    ],
)
def test_module_with_invalid_parameters(parameters, message):
    with pytest.raises(EegdriveError, match=message):
        BandPowerTransformer(**parameters)


@pytest.mark.parametrize(
    ("shape", "message"), [((4, 5, 20), r"has shape \(4, 5, 20\)"), ((1, 20, 5), "drop_last")]
)
def test_module_with_invalid_input_shape(shape, message):
    with pytest.raises(EegdriveError, match=message):
        BandPowerTransformer()(torch.zeros(shape))
