"""The paper's Transformer: architecture, initialization, forward pass and inference.

The forward pass is a function of stacked weights, whose first axis indexes independent models, so
one definition serves a fit on a CPU, dozens on a GPU, and `BandPowerTransformer`. Encoder weights
have the names and shapes of ``torch.nn.TransformerEncoder``. Imports only torch and numpy.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.kernels import (
    Weights,
    apply_linear,
    compute_encoder_layer,
    get_weight_and_bias,
    project_heads,
)

HEAD_WIDTH = 128
DROPOUT = 0.25
#: Batch-norm statistics, which `apply_head` updates instead of the optimizer.
BUFFER_NAMES = ("head.norm.running_mean", "head.norm.running_var")
_NORM_MOMENTUM = 0.1
_NORM_EPSILON = 1e-5


def check_integers(minimum: int = 1, **parameters: object) -> None:
    """Raise unless every parameter is an integer of at least ``minimum``."""
    for name, value in parameters.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise EegdriveError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


@dataclass(frozen=True)
class Architecture:
    """The encoder's size. The feed-forward width is four times ``width``."""

    layers: int = 3
    width: int = 64
    heads: int = 4

    def __post_init__(self) -> None:
        check_integers(**vars(self))
        if self.width % self.heads:
            raise EegdriveError(f"width={self.width} must be a multiple of heads={self.heads}.")


DEFAULT_ARCHITECTURE = Architecture()


@dataclass(frozen=True, eq=False)
class Network:
    """The unstacked weights of an encoder, with or without a head, and its architecture."""

    weights: Weights = field(repr=False)
    architecture: Architecture = DEFAULT_ARCHITECTURE


def initialize_encoder(
    token_count: int,
    generator: torch.Generator | None,
    architecture: Architecture = DEFAULT_ARCHITECTURE,
) -> Network:
    """Draw the weights of an encoder from the distributions that ``torch.nn`` uses."""
    width = architecture.width
    weights = _initialize_linear("embed", 1, width, generator)
    weights["positions"] = torch.randn(token_count, width, generator=generator)
    for index in range(architecture.layers):
        layer = f"encoder.layers.{index}"
        weights[f"{layer}.self_attn.in_proj_weight"] = nn.init.xavier_uniform_(
            torch.empty(3 * width, width), generator=generator
        )
        weights[f"{layer}.self_attn.in_proj_bias"] = torch.zeros(3 * width)
        weights |= _initialize_linear(f"{layer}.self_attn.out_proj", width, width, generator)
        weights[f"{layer}.self_attn.out_proj.bias"].zero_()
        weights |= _initialize_linear(f"{layer}.linear1", width, 4 * width, generator)
        weights |= _initialize_linear(f"{layer}.linear2", 4 * width, width, generator)
        weights |= _initialize_norm(f"{layer}.norm1", width)
        weights |= _initialize_norm(f"{layer}.norm2", width)
    return Network(weights, architecture)


def initialize_head(width: int, output_count: int, generator: torch.Generator | None) -> Weights:
    """Draw the weights of a head on embeddings of size ``width``."""
    return (
        _initialize_linear("head.hidden", width, HEAD_WIDTH, generator)
        | _initialize_norm("head.norm", HEAD_WIDTH)
        | dict(zip(BUFFER_NAMES, (torch.zeros(HEAD_WIDTH), torch.ones(HEAD_WIDTH)), strict=True))
        | _initialize_linear("head.output", HEAD_WIDTH, output_count, generator)
    )


def _initialize_linear(
    name: str, input_count: int, output_count: int, generator: torch.Generator | None
) -> Weights:
    bound = input_count**-0.5
    shapes = {f"{name}.weight": (output_count, input_count), f"{name}.bias": (output_count,)}
    return {
        key: torch.empty(shape).uniform_(-bound, bound, generator=generator)
        for key, shape in shapes.items()
    }


def _initialize_norm(name: str, width: int) -> Weights:
    return {f"{name}.weight": torch.ones(width), f"{name}.bias": torch.zeros(width)}


def stack_weights(models: Sequence[Weights], device: str) -> Weights:
    """Stack the weights of several models along a new first axis."""
    return {name: torch.stack([model[name] for model in models]).to(device) for name in models[0]}


def apply_encoder(
    weights: Weights,
    inputs: Tensor,
    architecture: Architecture,
    dtype: torch.dtype,
    kernels: str,
    attention: list[Tensor] | None = None,
) -> Tensor:
    """Map z-scored band power (stack, windows, tokens) to embeddings (stack, windows, width).

    The layers compute in ``dtype``, and the result has the dtype of the stacked ``weights``. If
    ``attention`` is given, each layer appends the attention that every token receives, averaged
    over heads and queries, shape (stack * windows, tokens).
    """
    stack_size, _, token_count = inputs.shape
    offsets = weights["positions"] + weights["embed.bias"].unsqueeze(1)
    slopes = weights["embed.weight"].view(stack_size, 1, 1, -1)
    state = torch.addcmul(offsets.unsqueeze(1), inputs.unsqueeze(-1), slopes)
    state = state.to(dtype).flatten(1, 2)
    for index in range(architecture.layers):
        prefix = f"encoder.layers.{index}."
        layer = {name[len(prefix) :]: weights[name] for name in weights if name.startswith(prefix)}
        if attention is not None:
            queries, keys, _ = project_heads(state.float(), layer, token_count, architecture.heads)
            attention.append((queries @ keys.mT / keys.shape[-1] ** 0.5).softmax(-1).mean((1, 2)))
        state = compute_encoder_layer(state, layer, token_count, architecture.heads, kernels)
    return state.view(*inputs.shape, -1).mean(2, dtype=offsets.dtype)


def apply_head(
    weights: Weights,
    embeddings: Tensor,
    valid_mask: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """Map embeddings (stack, windows, width) to logits (stack, windows, outputs).

    Training passes ``valid_mask`` (stack, windows), which is 0 for padding and 1 otherwise, and
    uniform ``noise`` (stack, windows, 128) for dropout. It updates the buffers in ``weights``.
    """
    hidden = apply_linear(embeddings, weights, "head.hidden.")
    mean, variance = (weights[name] for name in BUFFER_NAMES)
    if valid_mask is not None:
        running_mean, running_variance = mean, variance
        count = valid_mask.sum(1, keepdim=True)
        fraction = (valid_mask / count).unsqueeze(-1)
        mean = (hidden * fraction).sum(1)
        variance = ((hidden - mean.unsqueeze(1)).square() * fraction).sum(1)
        running_mean.lerp_(mean.detach(), _NORM_MOMENTUM)
        running_variance.lerp_(variance.detach() * count / (count - 1), _NORM_MOMENTUM)
    scale, shift = get_weight_and_bias(weights, "head.norm.")
    scale = scale * (variance + _NORM_EPSILON).rsqrt()
    centered = hidden - mean.unsqueeze(1)
    hidden = torch.addcmul(shift.unsqueeze(1), centered, scale.unsqueeze(1)).relu()
    if noise is not None:
        hidden = hidden * ((noise >= DROPOUT) / (1 - DROPOUT))
    return apply_linear(hidden, weights, "head.output.")


def compute_embeddings(network: Network, inputs: np.ndarray, backend: Backend) -> np.ndarray:
    """Map z-scored band power (n, ...) to embeddings (n, width)."""
    return _encode_batches(network, inputs, backend)


def compute_outputs(network: Network, inputs: np.ndarray, backend: Backend) -> Tensor:
    """Map z-scored band power (n, ...) to logits (n, outputs) on the CPU."""
    embeddings = torch.from_numpy(compute_embeddings(network, inputs, backend))
    return apply_head(stack_weights([network.weights], "cpu"), embeddings.unsqueeze(0))[0]


def compute_token_attention(network: Network, inputs: np.ndarray, backend: Backend) -> np.ndarray:
    """Return the fraction of attention per token, mean over heads and layers; (n, tokens)."""
    return _encode_batches(network, inputs, backend, return_attention=True)


@torch.no_grad()
def _encode_batches(
    network: Network, inputs: np.ndarray, backend: Backend, return_attention: bool = False
) -> np.ndarray:
    weights, results = stack_weights([network.weights], backend.device), []
    tokens = torch.from_numpy(np.array(inputs, np.float32, order="C")).view(1, len(inputs), -1)
    for batch in tokens.to(backend.device).split(2048 if backend.is_cuda else 64, 1):
        attention: list[Tensor] | None = [] if return_attention else None
        embeddings = apply_encoder(
            weights, batch, network.architecture, backend.dtype, backend.kernels, attention
        )
        results.append(torch.stack(attention).mean(0) if attention else embeddings[0])
    return torch.cat(results).cpu().numpy()


class BandPowerTransformer(nn.Module):
    """The paper's Transformer as a torch module, with one token per channel and band.

    It maps z-scored band power (batch, n_chans, n_bands) to logits (batch, n_outputs).

    Parameters
    ----------
    n_chans : int
        The number of EEG channels.
    n_outputs : int
        The number of logits.
    n_bands : int
        The number of frequency bands.
    layers : int
        The number of encoder layers.
    width : int
        The embedding size, a multiple of ``heads``.
    heads : int
        The number of attention heads.

    Examples
    --------
    >>> model = BandPowerTransformer(n_chans=4, layers=2)
    >>> model(torch.randn(8, 4, 5)).shape
    torch.Size([8, 2])
    """

    def __init__(
        self,
        n_chans: int = 20,
        n_outputs: int = 2,
        n_bands: int = 5,
        layers: int = 3,
        width: int = 64,
        heads: int = 4,
    ) -> None:
        super().__init__()
        check_integers(n_chans=n_chans, n_outputs=n_outputs, n_bands=n_bands)
        self.n_chans, self.n_outputs, self.n_bands = n_chans, n_outputs, n_bands
        self.architecture = Architecture(layers, width, heads)
        encoder = initialize_encoder(n_chans * n_bands, None, self.architecture)
        for name, weight in (encoder.weights | initialize_head(width, n_outputs, None)).items():
            *path, attribute = name.split(".")
            module: nn.Module = self
            for child in path:
                if not hasattr(module, child):
                    module.add_module(child, nn.Module())
                module = module.get_submodule(child)
            setattr(
                module, attribute, (nn.Buffer if name in BUFFER_NAMES else nn.Parameter)(weight)
            )

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        channels: Sequence[str] | None = None,
        n_outputs: int = 2,
    ) -> Self:
        """Build a module with a pretrained encoder and a newly initialized head.

        Parameters
        ----------
        path : path-like
            A checkpoint that `pretrain` wrote. It determines the architecture and the bands.
        channels : sequence of str, optional
            The input's channel names, in order. By default, those of the checkpoint.
        n_outputs : int
            The number of logits.

        Returns
        -------
        BandPowerTransformer
            In training mode, with all parameters trainable.

        Examples
        --------
        >>> model = BandPowerTransformer.from_checkpoint("encoder.safetensors", ["C3", "C4"])
        """
        from eegdrive_bids.models.transformer.checkpoint import Checkpoint  # needs pydantic

        checkpoint = Checkpoint.read(path)
        settings = checkpoint.record.features
        channels = checkpoint.record.channels if channels is None else channels
        model = cls(len(channels), n_outputs, len(settings.bands), **checkpoint.architecture)
        model.load_state_dict(
            model.state_dict() | checkpoint.get_encoder(channels, settings).weights
        )
        return model

    def forward(self, inputs: Tensor) -> Tensor:
        """Map z-scored band power (batch, n_chans, n_bands) to logits (batch, n_outputs)."""
        if inputs.shape[1:] != (self.n_chans, self.n_bands):
            raise EegdriveError(
                f"Expected band power of shape (batch, n_chans={self.n_chans}, "
                f"n_bands={self.n_bands}), but the input has shape {tuple(inputs.shape)}."
            )
        if self.training and len(inputs) < 2:
            raise EegdriveError(
                "Batch normalization needs at least 2 windows per training batch. "
                "Pass drop_last=True to the data loader, or call eval() to predict."
            )
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        weights = {name: tensor.unsqueeze(0) for name, tensor in tensors.items()}
        dtype, device = weights["positions"].dtype, inputs.device.type
        # The CPU kernels require a single dtype, which autocast does not preserve.
        kernels = "torch" if torch.is_autocast_enabled(device) else Backend(device).kernels
        tokens = inputs.flatten(1).unsqueeze(0)
        embeddings = apply_encoder(weights, tokens, self.architecture, dtype, kernels)
        if not self.training:
            return apply_head(weights, embeddings)[0]
        noise = torch.rand(1, len(inputs), HEAD_WIDTH, device=inputs.device)
        return apply_head(weights, embeddings, embeddings.new_ones(1, len(inputs)), noise)[0]
