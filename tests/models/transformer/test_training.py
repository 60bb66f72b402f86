import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.network import (
    BUFFER_NAMES,
    Architecture,
    compute_outputs,
    initialize_encoder,
)
from eegdrive_bids.models.transformer.training import (
    Trainer,
    TrainingConfig,
    build_band_mask,
    build_batch_schedule,
    compute_classification_loss,
    train_classifiers,
)
from tests.models.transformer.helpers import (
    DEVICES,
    TorchKernelBackend,
    build_network,
    build_reference,
    compute_relative_error,
    generate_dataset,
)


@pytest.mark.parametrize("learning_rate", [1e-4, 3e-4])
def test_training_equals_reference_loop(learning_rate):
    network, dataset = build_network(10), generate_dataset(150, seed=3)
    config = TrainingConfig(2, Backend(), learning_rate=learning_rate)
    trainer = Trainer([network.weights], [dataset], compute_classification_loss, config)
    noise = trainer.draw_noise(0)[0]
    (actual,) = trainer.train_all()

    reference = build_reference(network)
    optimizer = torch.optim.Adam(reference.parameters(), lr=learning_rate)
    inputs, labels = torch.from_numpy(dataset[0]).flatten(1), torch.tensor(dataset[1]).float()
    for step, padded in enumerate(build_batch_schedule(150, 2, 3)):
        indices = padded[padded >= 0].tolist()
        scale = (noise[step, : len(indices)] >= 0.25) / 0.75
        with reference.head.dropout.register_forward_hook(lambda _, __, x, scale=scale: x * scale):
            optimizer.zero_grad()
            nn.BCEWithLogitsLoss()(reference(inputs[indices])[:, 0], labels[indices]).backward()
            optimizer.step()
    for name in ("positions", "encoder.layers.1.linear1.weight", "head.output.weight"):
        initial, expected = network.weights[name], reference.state_dict()[name]
        assert compute_relative_error(actual[name] - initial, expected - initial) < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [False, True])
def test_stacked_fit_equals_individual_fit(frozen, device):
    datasets = [generate_dataset(count, seed=count) for count in (70, 129, 200, 40)]
    encoder = initialize_encoder(10, torch.Generator().manual_seed(0)) if frozen else None
    backend = Backend(device)
    stack_config = TrainingConfig(4, TorchKernelBackend(device))
    networks = train_classifiers(datasets, stack_config, encoder, frozen)
    for dataset, stacked in zip(datasets, networks, strict=True):
        (individual,) = train_classifiers([dataset], TrainingConfig(4, backend), encoder, frozen)
        pair = stacked, individual
        np.testing.assert_allclose(
            *(compute_outputs(n, dataset[0], backend) for n in pair), atol=5e-3
        )
        np.testing.assert_allclose(*(n.weights["head.output.weight"] for n in pair), atol=1e-5)


@pytest.mark.parametrize("frozen", [True, False])
def test_encoder_weights_change_only_when_fine_tuned(frozen):
    encoder = initialize_encoder(10, torch.Generator().manual_seed(0))
    initial = {name: weight.clone() for name, weight in encoder.weights.items()}
    config = TrainingConfig(2, Backend())
    (trained,) = train_classifiers([generate_dataset(100)], config, encoder, frozen)
    assert all(torch.equal(encoder.weights[name], initial[name]) for name in initial)
    assert {torch.equal(trained.weights[name], initial[name]) for name in initial} == {frozen}
    assert not torch.equal(trained.weights["head.norm.weight"], torch.ones(128))


@pytest.mark.parametrize(("window_count", "expected"), [(64, 64), (65, 64), (66, 66), (2, 2)])
def test_schedule_drops_only_last_batch_of_size_one(window_count, expected):
    for epoch in build_batch_schedule(window_count, 3, 0).reshape(3, -1):
        assert len(set(epoch[epoch >= 0])) == (epoch >= 0).sum() == expected


def test_band_mask_covers_two_bands_on_all_channels():
    noise = torch.rand(300, 5, generator=torch.Generator().manual_seed(0))
    mask = build_band_mask(noise, 100).view(300, 20, 5)
    assert (mask == mask[:, :1]).all()
    assert (mask.sum(2) == 2).all()
    assert len(mask[:, 0].unique(dim=0)) == 10


def test_training_preserves_global_random_state():
    expected = torch.get_rng_state()
    train_classifiers([generate_dataset(10)], TrainingConfig(1, Backend()))
    assert torch.equal(torch.get_rng_state(), expected)


def test_gpu_benchmark_imports_only_torch_and_numpy():
    code = (
        "import sys, torch, numpy; initial = set(sys.modules)\n"
        "import gpu\n"
        "packages = {name.split('.')[0] for name in set(sys.modules) - initial}\n"
        "print(*sorted(packages - sys.stdlib_module_names - {'torch', 'numpy'}))"
    )
    directory = Path(__file__).parents[3] / "benchmarks" / "speed"
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=directory)
    assert output.split() == ["eegdrive_bids", "gpu", "plain", "timing"]


def fail_compilation(graph, example_inputs):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing torch's compiler
@pytest.mark.parametrize("compiler", ["aot_eager", fail_compilation])
def test_compiled_training_and_fallback_equal_eager(compiler, monkeypatch, caplog):
    architecture = Architecture(layers=1)
    models = [build_network(10, seed, architecture).weights for seed in range(2)]
    datasets = [generate_dataset(64), generate_dataset(128, seed=1)]
    config = TrainingConfig(1, TorchKernelBackend(), architecture)
    eager, compiled = (
        Trainer(models, datasets, compute_classification_loss, config) for _ in range(2)
    )
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler, fullgraph=True))
    compiled.compile_loss()
    assert ("without torch.compile" in caplog.text) == (compiler is fail_compilation)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual, expected = compiled.train_all()[1], eager.train_all()[1]
    for name in ("positions", *BUFFER_NAMES):
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-5)
