import pytest
import torch

from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.network import (
    BUFFER_NAMES,
    Architecture,
    apply_encoder,
    apply_head,
    stack_weights,
)
from tests.models.transformer.helpers import (
    DEVICES,
    build_network,
    build_reference,
    compute_relative_error,
    requires_cuda,
)


@pytest.mark.parametrize(
    ("device", "kernels"),
    [("cpu", "cpu"), ("cpu", "torch"), pytest.param("cuda", "torch", marks=requires_cuda)],
)
@pytest.mark.parametrize("stack_size", [1, 2])
@pytest.mark.parametrize(
    ("window_count", "token_count", "outlier", "architecture"),
    [
        (24, 100, 0, Architecture()),  # the attention scores span two chunks
        (7, 95, 0, Architecture(layers=2, width=18, heads=3)),
        (5, 20, 60.0, Architecture()),  # overflows a softmax without a shift
        (2, 1, 0, Architecture()),
    ],
)
def test_outputs_and_gradients_equal_torch_nn(
    window_count, token_count, outlier, architecture, stack_size, device, kernels
):
    networks = [build_network(token_count, seed, architecture) for seed in range(stack_size)]
    inputs = torch.randn(window_count, token_count, generator=torch.Generator().manual_seed(1))
    inputs[0, 0] += outlier
    loss_weights = torch.linspace(-1, 2, window_count)
    reference = build_reference(networks[0])
    expected = reference(inputs)[:, 0]
    (expected * loss_weights).square().sum().backward()

    weights = stack_weights([network.weights for network in networks], device)
    parameters = {k: w.requires_grad_() for k, w in weights.items() if k not in BUFFER_NAMES}
    inputs = inputs.expand(stack_size, -1, -1).to(device)
    embeddings = apply_encoder(weights, inputs, architecture, torch.float32, kernels)
    actual = apply_head(weights, embeddings, torch.ones_like(inputs[..., 0]))[0, :, 0]
    (actual * loss_weights.to(device)).square().sum().backward()

    assert compute_relative_error(actual, expected) < 1e-4
    max_norm = max(parameter.grad.norm() for parameter in reference.parameters())
    for name, parameter in reference.named_parameters():
        error = (parameters[name].grad[0].cpu() - parameter.grad).norm()
        assert error < 2e-3 * parameter.grad.norm() + 1e-5 * max_norm, name
    for name in BUFFER_NAMES:
        assert compute_relative_error(weights[name][0], reference.state_dict()[name]) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outlier", [0, 60.0])
def test_bf16_approximates_float32(device, outlier):
    inputs = torch.randn(1, 16, 100, generator=torch.Generator().manual_seed(1)).to(device)
    inputs[0, 0, 0] += outlier
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        weights = stack_weights([build_network(100).weights], device)
        projection = weights["encoder.layers.0.self_attn.in_proj_weight"].requires_grad_()
        embeddings = apply_encoder(weights, inputs, Architecture(), dtype, Backend(device).kernels)
        (embeddings * inputs[..., :64]).sum().backward()
        results[dtype] = embeddings.detach().cpu(), projection.grad.cpu()
    for actual, expected in zip(results[torch.bfloat16], results[torch.float32], strict=True):
        assert compute_relative_error(actual, expected) < 0.05
