"""The stacked Transformer on a CUDA GPU, against plain PyTorch on the same GPU.

Needs only torch, numpy and a checkout. The data is random, of the paper's size. By default it
trains one stack per model and extrapolates; ``--full`` trains all 744 fits.
"""

# ruff: noqa: E402
import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from plain import fit_plain
from timing import print_ratio

# Import the package from the checkout without its `__init__`, which requires lazy_loader.
sys.modules["eegdrive_bids"] = ModuleType("eegdrive_bids")
sys.modules["eegdrive_bids"].__path__ = [str(Path(__file__).parents[2] / "eegdrive_bids")]
from eegdrive_bids.models.device import Backend, select_backend
from eegdrive_bids.models.transformer.network import compute_outputs, initialize_encoder
from eegdrive_bids.models.transformer.training import (
    EPOCHS,
    Dataset,
    TrainingConfig,
    get_max_stack_size,
    train_classifiers,
)

WINDOW_COUNT, TOKEN_COUNT = 5400, 100
FITS_PER_MODEL = 31 * 4 * 2  # subjects, targets and scenarios


def measure_cuda_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Time a call, including the work that it queued on the GPU."""
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    function(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start_time


def generate_dataset(seed: int, window_count: int = WINDOW_COUNT) -> Dataset:
    """Generate a training set in which the label shifts ten tokens."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=window_count)
    inputs = generator.standard_normal((window_count, TOKEN_COUNT), np.float32)
    inputs[:, :10] += 2 * labels[:, None] - 1
    return inputs, labels, seed


def print_numerical_errors(device: str) -> None:
    """Compare a stacked fit with the same fit trained individually, in float32."""
    backend, dataset = Backend(device, "float32"), generate_dataset(0, 300)
    config, inputs = TrainingConfig(3, backend), dataset[0]
    datasets = [dataset, generate_dataset(1, 500), generate_dataset(2, 500)]
    stacked, individual = (train_classifiers(stack, config)[0] for stack in (datasets, [dataset]))
    expected = compute_outputs(individual, inputs, backend)
    error = (compute_outputs(stacked, inputs, backend) - expected).abs().max()
    print(f"Maximum logit difference, stacked and individual: {error:.1e}")
    error = (compute_outputs(individual, inputs, Backend()) - expected).abs().max()
    print(f"Maximum logit difference, GPU and CPU: {error:.1e}")


def main() -> None:
    """Run the comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    full = parser.parse_args().full
    backend = select_backend("cuda")
    config = TrainingConfig(EPOCHS, backend)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {backend.precision}")
    print_numerical_errors(backend.device)

    stack_count = math.ceil(FITS_PER_MODEL / get_max_stack_size(WINDOW_COUNT, TOKEN_COUNT, config))
    stack_size = math.ceil(FITS_PER_MODEL / stack_count)
    datasets = [generate_dataset(seed) for seed in range(stack_size)]
    tensors = [torch.tensor(array, dtype=torch.float32).cuda() for array in datasets[0][:2]]
    fit_plain(*tensors, 1)
    plain_seconds, plain_frozen_seconds = (
        measure_cuda_seconds(fit_plain, *tensors, 10, frozen) * EPOCHS / 10
        for frozen in (False, True)
    )

    encoder = initialize_encoder(TOKEN_COUNT, torch.Generator())
    test_inputs, test_labels, _ = generate_dataset(stack_size, 360)

    def train_stack(mode: str) -> None:
        initial = None if mode == "scratch" else encoder
        networks = train_classifiers(datasets, config, initial, mode == "frozen")
        logits = [compute_outputs(network, test_inputs, backend) for network in networks]
        accuracy = np.mean((torch.stack(logits)[..., 0].numpy() > 0) == test_labels)
        print(f"  {mode}: {stack_size} fits, held-out accuracy {accuracy:.2f}", flush=True)

    first_seconds = measure_cuda_seconds(train_stack, "scratch")
    repeats = stack_count if full else 1
    later_seconds, frozen_seconds = (
        np.mean([measure_cuda_seconds(train_stack, mode) for mode in modes])
        for modes in (["scratch"] * (repeats - 1) + ["finetuned"] * repeats, ["frozen"] * repeats)
    )
    print_ratio("Per fit, first stack (with compiling)", plain_seconds, first_seconds / stack_size)
    print_ratio("Per fit, later stacks", plain_seconds, later_seconds / stack_size)
    print_ratio(
        "Paper suite's fits" + ("" if full else ", extrapolated from three stacks"),
        FITS_PER_MODEL * (3 * plain_seconds + plain_frozen_seconds),
        first_seconds + (2 * stack_count - 1) * later_seconds + stack_count * frozen_seconds,
    )
    print(f"Peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
