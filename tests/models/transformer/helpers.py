"""Networks, data and the torch.nn reference for the Transformer's tests."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.speed.plain import PlainTransformer
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.network import (
    DEFAULT_ARCHITECTURE,
    Network,
    initialize_encoder,
    initialize_head,
)

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]


class TorchKernelBackend(Backend):
    """Selects the GPU's kernels on any device."""

    kernels = "torch"


def build_network(token_count, seed=0, architecture=DEFAULT_ARCHITECTURE):
    """Perturb the initial weights, whose zeros and ones would hide a swapped bias."""
    generator = torch.Generator().manual_seed(seed)
    weights = initialize_encoder(token_count, generator, architecture).weights
    weights |= initialize_head(architecture.width, 1, generator)
    weights = {k: w + 0.05 * torch.rand(w.shape, generator=generator) for k, w in weights.items()}
    return Network(weights, architecture)


def build_reference(network):
    model = PlainTransformer(len(network.weights["positions"]), **vars(network.architecture))
    model.load_state_dict(network.weights)
    model.head.dropout = nn.Identity()
    return model


def generate_dataset(window_count, seed=0):
    """Return (X, y, seed) with 2 channels and 5 bands; the label shifts the first channel."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=window_count)
    inputs = generator.normal(size=(window_count, 2, 5)).astype(np.float32)
    inputs[:, 0] += 2 * labels[:, None]
    return inputs, labels, seed


def compute_relative_error(actual, expected):
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())
