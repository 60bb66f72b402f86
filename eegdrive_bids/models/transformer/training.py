"""The Transformer's objectives and training loop. Imports only torch and numpy.

Each fit in a stack has separate weights, batches, noise, batch-norm statistics and Adam state, so
its result equals that of training it individually.
"""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.optim.adam import adam

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.kernels import Weights
from eegdrive_bids.models.transformer.network import (
    BUFFER_NAMES,
    DEFAULT_ARCHITECTURE,
    HEAD_WIDTH,
    Architecture,
    Network,
    apply_encoder,
    apply_head,
    check_integers,
    compute_embeddings,
    initialize_encoder,
    initialize_head,
    stack_weights,
)

BATCH_SIZE = 64
LEARNING_RATE = 1e-4
EPOCHS = 50
MASKED_BAND_COUNT = 2
_ADAM_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM_DEFAULTS |= {"amsgrad": False, "maximize": False, "fused": True}
_NOISE_BLOCK_STEPS = 32  # noise is drawn for this many steps at a time
_MIN_COMPILE_STEPS = 100_000  # summed over a stack; below it, compiling costs more than it saves
_WARMUP_STEPS = 3  # before a CUDA graph is captured
_MAX_STACK_SIZE = 64  # a GPU is saturated well below this, and results are stored per stack
_BYTES_PER_ACTIVATION = 13_000  # per token, layer and unit of width, in float32, with a margin

#: Z-scored inputs (n, ...), targets (n,) in [0, 1], and a seed.
Dataset = tuple[np.ndarray, np.ndarray, int]


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that all fits of a stack have in common."""

    epochs: int
    backend: Backend
    architecture: Architecture = DEFAULT_ARCHITECTURE
    learning_rate: float = LEARNING_RATE

    def __post_init__(self) -> None:
        check_integers(epochs=self.epochs)
        rate = self.learning_rate
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < rate < math.inf:
            raise EegdriveError(f"learning_rate must be a positive number, not {rate!r}.")


class Batch(NamedTuple):
    """The data of one step. Every tensor starts with the axes (stack, windows)."""

    inputs: Tensor
    targets: Tensor
    valid_mask: Tensor  #: 1 for a window, 0 for padding
    noise: Tensor  #: uniform on [0, 1): 128 columns for dropout, after any for band masking


#: Returns the loss per window, shape (stack, windows).
LossFunction = Callable[[Weights, Batch, TrainingConfig], Tensor]


def compute_head_loss(weights: Weights, batch: Batch, config: TrainingConfig) -> Tensor:
    """Return the binary cross-entropy of the head, for a batch of embeddings."""
    logits = apply_head(weights, batch.inputs, batch.valid_mask, batch.noise).squeeze(-1)
    return F.binary_cross_entropy_with_logits(logits, batch.targets, reduction="none")


def compute_classification_loss(weights: Weights, batch: Batch, config: TrainingConfig) -> Tensor:
    """Return the binary cross-entropy of encoder and head, for a batch of band power."""
    embeddings = _encode_inputs(weights, batch.inputs, config)
    return compute_head_loss(weights, batch._replace(inputs=embeddings), config)


def compute_reconstruction_loss(weights: Weights, batch: Batch, config: TrainingConfig) -> Tensor:
    """Return the L1 loss on all tokens, reconstructed from inputs with two bands masked."""
    mask = build_band_mask(batch.noise[..., :-HEAD_WIDTH], batch.inputs.shape[-1])
    embeddings = _encode_inputs(weights, batch.inputs.masked_fill(mask, 0), config)
    outputs = apply_head(weights, embeddings, batch.valid_mask, batch.noise[..., -HEAD_WIDTH:])
    return (outputs - batch.inputs).abs().mean(-1)


def _encode_inputs(weights: Weights, inputs: Tensor, config: TrainingConfig) -> Tensor:
    backend = config.backend
    return apply_encoder(weights, inputs, config.architecture, backend.dtype, backend.kernels)


def build_band_mask(noise: Tensor, token_count: int) -> Tensor:
    """Convert ``noise`` (..., bands) to a mask (..., tokens) of two bands on every channel."""
    ranks = noise.argsort(-1).argsort(-1)
    return (ranks < MASKED_BAND_COUNT).tile(token_count // noise.shape[-1])


def build_batch_schedule(
    window_count: int, epochs: int, seed: int, size: int = BATCH_SIZE
) -> np.ndarray:
    """Return the window indices of every batch, shape (steps, size), with -1 as padding.

    A last batch of one window is dropped, since batch normalization needs two.
    """
    used_count = window_count - (window_count % size == 1)
    schedule = np.full((epochs, math.ceil(used_count / size) * size), -1, np.int32)
    generator = np.random.default_rng(seed)
    for epoch in schedule:
        epoch[:used_count] = generator.permutation(window_count)[:used_count]
    return schedule.reshape(-1, size)


class _CudaGraphStep:
    """Runs a step eagerly during warm-up, and then replays it as one CUDA graph.

    It keeps no reference to the step: a cycle with the trainer would retain the graph's memory
    until the next garbage collection.
    """

    def __init__(self, device: str) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._static_arguments: list[Tensor] = []
        self._call_count = 0

    def __call__(self, step: Callable[..., None], *arguments: Tensor) -> None:
        """Run ``step(*arguments)``. The shapes of the arguments must not change."""
        if not self._call_count:
            self._static_arguments = [argument.contiguous().clone() for argument in arguments]
        for static_argument, argument in zip(self._static_arguments, arguments, strict=True):
            static_argument.copy_(argument)
        self._call_count += 1
        with torch.cuda.device(self._stream.device):
            if self._call_count <= _WARMUP_STEPS:
                self._warm_up(step)
                return
            if self._call_count == _WARMUP_STEPS + 1:
                with torch.cuda.graph(
                    self._graph, stream=self._stream, capture_error_mode="thread_local"
                ):
                    step(*self._static_arguments)
            self._graph.replay()

    def _warm_up(self, step: Callable[..., None]) -> None:
        """Run on the capture stream, so that lazy initialization precedes the capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32")  # the head is float32 by design
            warnings.filterwarnings("ignore", ".*capturable=True")  # the capture follows
            step(*self._static_arguments)
        torch.cuda.current_stream().wait_stream(self._stream)


class Trainer:
    """Trains a stack of models with Adam, each from its initial weights and on its dataset.

    Attributes
    ----------
    step_counts
        The total number of steps of each fit.
    completed_steps
        The number of steps that the stack has run.
    """

    def __init__(
        self,
        models: Sequence[Weights],
        datasets: Sequence[Dataset],
        compute_loss: LossFunction,
        config: TrainingConfig,
        noise_width: int = HEAD_WIDTH,
    ) -> None:
        device, is_cuda = config.backend.device, config.backend.is_cuda
        self._compute_loss, self._config, self._noise_width = compute_loss, config, noise_width
        inputs, targets, self._seeds = zip(*datasets, strict=True)
        self._inputs = _pad_arrays(inputs, device).flatten(2)
        self._targets = _pad_arrays(targets, device)
        schedules = [build_batch_schedule(len(X), config.epochs, seed) for X, _, seed in datasets]
        self.step_counts = [len(schedule) for schedule in schedules]
        self.completed_steps = 0
        # Shorter fits repeat their batches; `train_all` copies each out at its last step.
        shape = max(self.step_counts), BATCH_SIZE
        indices = np.stack([np.resize(schedule, shape) for schedule in schedules], 1)
        self._batch_sizes = (indices >= 0).sum(2).max(1).tolist()
        self._window_indices = torch.as_tensor(indices, device=device)
        self._model_indices = torch.arange(len(models), device=device).unsqueeze(1)

        self._weights = stack_weights(models, device)
        self._parameters = [
            weight.requires_grad_()
            for name, weight in self._weights.items()
            if name not in BUFFER_NAMES
        ]
        # The state of the functional Adam. The class imports torch's compiler, which takes 1.3 s.
        self._adam_state: dict[str, Any] = {
            "exp_avgs": [torch.zeros_like(weight) for weight in self._parameters],
            "exp_avg_sqs": [torch.zeros_like(weight) for weight in self._parameters],
            "max_exp_avg_sqs": [],
            "state_steps": [weight.new_zeros(()) for weight in self._parameters],
        }
        self._graph = _CudaGraphStep(device) if is_cuda else None
        if is_cuda and sum(self.step_counts) >= _MIN_COMPILE_STEPS:
            self.compile_loss()

    def compile_loss(self) -> None:
        """Use ``torch.compile`` for the loss, unless it fails, as without a C compiler."""
        compiled = torch.compile(self._compute_loss, dynamic=False)
        # Both passes compile on their first call. Copies keep that call from changing the buffers.
        weights = {
            name: weight.detach().clone().requires_grad_(weight.requires_grad)
            for name, weight in self._weights.items()
        }
        noise = self.draw_noise(0)[:, 0]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "TensorFloat32")  # the head is float32 by design
                self._compute_gradients(compiled, weights, self._window_indices[0], noise)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            logging.getLogger(__name__).warning("Training without torch.compile: %s", reason)
        else:
            self._compute_loss = compiled

    def train_until(self, stop_step: int) -> None:
        """Train until ``stop_step`` steps are completed."""
        start_step = self.completed_steps
        for step in range(start_step, stop_step):
            block, offset = divmod(step, _NOISE_BLOCK_STEPS)
            if step == start_step or offset == 0:
                noise = self.draw_noise(block)
            if self._graph:
                self._graph(self._run_step, self._window_indices[step], noise[:, offset])
            else:  # a graph needs a fixed shape, but a CPU is faster without the padding
                size = self._batch_sizes[step]
                self._run_step(self._window_indices[step, :, :size], noise[:, offset, :size])
            self.completed_steps += 1

    def train_all(self) -> list[Weights]:
        """Train every fit to its last step, and return the weights of each on the CPU."""
        trained = {}
        for index in np.argsort(self.step_counts).tolist():
            self.train_until(self.step_counts[index])
            trained[index] = self.copy_weights(index)
        return [trained[index] for index in sorted(trained)]

    def copy_weights(self, index: int) -> Weights:
        """Copy the current weights of one fit to the CPU."""
        return {name: w.detach()[index].to("cpu", copy=True) for name, w in self._weights.items()}

    def get_state(self) -> dict[str, object]:
        """Return all that `load_state` needs to resume training."""
        return {
            "weights": self._weights,
            "optimizer": self._adam_state,
            "completed_steps": self.completed_steps,
        }

    @torch.no_grad()
    def load_state(self, state: dict) -> None:
        """Restore the result of `get_state`, before the first step."""
        for name, weight in state["weights"].items():
            self._weights[name].copy_(weight)
        device = self._inputs.device
        self._adam_state = {k: [t.to(device) for t in v] for k, v in state["optimizer"].items()}
        self.completed_steps = state["completed_steps"]

    def draw_noise(self, block: int) -> Tensor:
        """Return the uniform noise of a block of steps, shape (stack, steps, windows, width)."""
        shape = len(self._seeds), _NOISE_BLOCK_STEPS, BATCH_SIZE, self._noise_width
        noise = torch.empty(shape, device=self._inputs.device)
        generator = torch.Generator(noise.device)
        for model_noise, seed in zip(noise, self._seeds, strict=True):
            generator.manual_seed(int(np.random.SeedSequence([seed, block]).generate_state(1)[0]))
            model_noise.uniform_(generator=generator)
        return noise

    @torch.enable_grad()
    def _compute_gradients(
        self, compute_loss: LossFunction, weights: Weights, window_indices: Tensor, noise: Tensor
    ) -> tuple[Tensor, ...]:
        valid_mask = (window_indices >= 0).float()
        indices = self._model_indices, window_indices.clamp(min=0)
        batch = Batch(self._inputs[indices], self._targets[indices], valid_mask, noise.contiguous())
        losses = compute_loss(weights, batch, self._config)
        loss = (losses * valid_mask / valid_mask.sum(1, keepdim=True)).sum()
        return torch.autograd.grad(loss, [w for w in weights.values() if w.requires_grad])

    def _run_step(self, window_indices: Tensor, noise: Tensor) -> None:
        gradients = self._compute_gradients(
            self._compute_loss, self._weights, window_indices, noise
        )
        with torch.no_grad():
            adam(
                self._parameters,
                [gradient.contiguous() for gradient in gradients],  # fused Adam ignores strides
                **self._adam_state | _ADAM_DEFAULTS,
                lr=self._config.learning_rate,
                capturable=self._config.backend.is_cuda,
            )


def _pad_arrays(arrays: Sequence[np.ndarray], device: str) -> Tensor:
    tensors = [torch.from_numpy(np.array(array, np.float32)) for array in arrays]
    return pad_sequence(tensors, batch_first=True).to(device)


def train_classifiers(
    datasets: Sequence[Dataset],
    config: TrainingConfig,
    encoder: Network | None = None,
    frozen: bool = False,
) -> list[Network]:
    """Train one classifier per dataset as one stack, each starting from ``encoder`` if given.

    If the encoder is ``frozen``, each window is embedded once, and only the head is trained.
    """
    architecture, models = config.architecture, []
    for inputs, _, seed in datasets:
        generator = torch.Generator().manual_seed(seed)
        weights = initialize_head(architecture.width, 1, generator)
        if not frozen:
            initial = encoder or initialize_encoder(inputs[0].size, generator, architecture)
            weights |= initial.weights
        models.append(weights)
    if encoder and frozen:
        datasets = [(compute_embeddings(encoder, X, config.backend), y, s) for X, y, s in datasets]
    compute_loss = compute_head_loss if frozen else compute_classification_loss
    trained = Trainer(models, datasets, compute_loss, config).train_all()
    pretrained = encoder.weights if encoder else {}
    return [Network(pretrained | weights, architecture) for weights in trained]


def get_max_stack_size(window_count: int, token_count: int, config: TrainingConfig) -> int:
    """Return the number of fits per stack: 1 on a CPU, or what half of a GPU's memory holds."""
    if not config.backend.is_cuda:
        return 1
    free_bytes, _ = torch.cuda.mem_get_info(torch.device(config.backend.device).index)
    activation_count = token_count * config.architecture.layers * config.architecture.width
    fit_bytes = activation_count * _BYTES_PER_ACTIVATION + window_count * (4 * token_count + 1000)
    return max(1, min(_MAX_STACK_SIZE, free_bytes // 2 // fit_bytes))
