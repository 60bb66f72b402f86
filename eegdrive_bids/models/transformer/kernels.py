"""Implementations of the encoder layer, selected by `Backend.kernels`. Imports only torch.

The first axis of every tensor is the stack: independent models that are evaluated together.
A new implementation is an `EncoderLayer` function with an entry in `ENCODER_LAYERS`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]
#: (state, weights, token_count, head_count) -> state; see `compute_encoder_layer`.
EncoderLayer = Callable[[Tensor, Weights, int, int], Tensor]

_CHUNK_BYTES = 2_700_000  # attention scores are processed in chunks that fit the cache
# Softmax needs no shift while 1 / _MAX_SOFTMAX_SUM < denominator < _MAX_SOFTMAX_SUM.
_MAX_SOFTMAX_SUM = 2.0**40


def compute_encoder_layer(
    state: Tensor, weights: Weights, token_count: int, head_count: int, kernels: str
) -> Tensor:
    """Apply one post-norm encoder layer to ``state`` (stack, windows * tokens, width).

    ``weights`` are stacked, and named as in ``torch.nn.TransformerEncoderLayer``. The result has
    the shape and dtype of ``state``.
    """
    return ENCODER_LAYERS[kernels](state, weights, token_count, head_count)


def get_weight_and_bias(weights: Weights, prefix: str) -> tuple[Tensor, Tensor]:
    """Return the two parameters whose names start with ``prefix``."""
    return weights[prefix + "weight"], weights[prefix + "bias"]


def apply_linear(inputs: Tensor, weights: Weights, prefix: str) -> Tensor:
    """Map (stack, rows, in) to (stack, rows, out) with the linear layer named ``prefix``."""
    weight, bias = (tensor.to(inputs.dtype) for tensor in get_weight_and_bias(weights, prefix))
    if len(inputs) == 1:
        return F.linear(inputs.squeeze(0), weight.squeeze(0), bias.squeeze(0)).unsqueeze(0)
    return inputs @ weight.mT + bias.unsqueeze(1)


def project_heads(
    state: Tensor, weights: Weights, token_count: int, head_count: int
) -> list[Tensor]:
    """Return queries, keys and values, each (stack * windows, heads, tokens, head width)."""
    projected = apply_linear(state, weights, "self_attn.in_proj_")
    projected = projected.view(-1, token_count, 3, head_count, state.shape[-1] // head_count)
    return [tensor.transpose(1, 2) for tensor in projected.unbind(2)]


def _apply_layer_norm(inputs: Tensor, weights: Weights, prefix: str) -> Tensor:
    weight, bias = (tensor.to(inputs.dtype) for tensor in get_weight_and_bias(weights, prefix))
    shape = inputs.shape[-1:]
    if len(inputs) == 1:
        return F.layer_norm(inputs, shape, weight.squeeze(0), bias.squeeze(0))
    return torch.addcmul(bias.unsqueeze(1), F.layer_norm(inputs, shape), weight.unsqueeze(1))


def _compute_torch_layer(
    state: Tensor, weights: Weights, token_count: int, head_count: int
) -> Tensor:
    queries, keys, values = project_heads(state, weights, token_count, head_count)
    context = F.scaled_dot_product_attention(queries, keys, values)
    context = context.transpose(1, 2).reshape(state.shape)
    state = state + apply_linear(context, weights, "self_attn.out_proj.")
    state = _apply_layer_norm(state, weights, "norm1.")
    hidden = apply_linear(state, weights, "linear1.").relu()
    return _apply_layer_norm(state + apply_linear(hidden, weights, "linear2."), weights, "norm2.")


def _compute_cpu_layer(
    state: Tensor, weights: Weights, token_count: int, head_count: int
) -> Tensor:
    """CPU time is bound by passes over the intermediate arrays, which these kernels minimize."""
    projection = get_weight_and_bias(weights, "self_attn.in_proj_")
    context = _map_over_stack(
        lambda *tensors: _CpuAttention.apply(*tensors, token_count, head_count), state, *projection
    )
    state = state + apply_linear(context, weights, "self_attn.out_proj.")
    state = _apply_layer_norm(state, weights, "norm1.")
    up, down = (get_weight_and_bias(weights, prefix) for prefix in ("linear1.", "linear2."))
    state = _map_over_stack(_CpuFeedForward.apply, state, *up, *down)
    return _apply_layer_norm(state, weights, "norm2.")


ENCODER_LAYERS: dict[str, EncoderLayer] = {"torch": _compute_torch_layer, "cpu": _compute_cpu_layer}


def _map_over_stack(kernel: Callable[..., Tensor], state: Tensor, *weights: Tensor) -> Tensor:
    tensors = [tensor.to(state.dtype) for tensor in (state, *weights)]
    if len(state) == 1:  # squeeze avoids the copies of unbind and stack
        return kernel(*(tensor.squeeze(0) for tensor in tensors)).unsqueeze(0)
    return torch.stack([kernel(*arguments) for arguments in zip(*tensors, strict=True)])


def _split_into_chunks(scores: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    chunk_size = math.ceil(len(scores) / math.ceil(scores.nbytes / _CHUNK_BYTES))
    return zip(*(tensor.split(chunk_size) for tensor in (scores, *tensors)), strict=True)


class _CpuAttention(torch.autograd.Function):
    """Input projection and attention of (windows * tokens, width), without the output projection.

    Tokens are the last axis throughout, so that every pass reads long contiguous rows. Softmax is
    a single ``exp2``. A row of ones appended to the values makes the matrix products yield its
    denominators in the forward pass, and subtract its weighted means in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, state: Tensor, weight: Tensor, bias: Tensor, token_count: int, head_count: int
    ) -> Tensor:
        width = state.shape[1] // head_count
        shape = head_count, width, len(state) // token_count, token_count
        projected = (weight @ state.T).add_(bias.unsqueeze(1))
        projected = projected.view(3, *shape).transpose(2, 3)
        queries, keys = projected[:2].reshape(2, -1, width, token_count)
        values = state.new_empty(*projected.shape[1:3], width + 1, token_count)
        values[:, :, :-1], values[:, :, -1] = projected[2], 1
        values = values.flatten(0, 1)

        # One matrix per head and window, with a row per key and a column per query.
        scores = state.new_empty(len(keys), token_count, token_count)
        totals = torch.empty_like(values)
        chunks = _split_into_chunks(scores, queries, keys, values, totals)
        for score, query, key, value, total in chunks:
            score.baddbmm_(key.mT, query, beta=0, alpha=math.log2(math.e) / math.sqrt(width))
            torch.bmm(value, score.exp2_(), out=total)
        sums = totals[:, -1:]
        min_sum, max_sum = sums.aminmax()
        if not 1 / _MAX_SOFTMAX_SUM < min_sum <= max_sum < _MAX_SOFTMAX_SUM:
            unsafe = ~((sums > 1 / _MAX_SOFTMAX_SUM) & (sums < _MAX_SOFTMAX_SUM)).all(2).squeeze(1)
            scores[unsafe] = (keys[unsafe].mT @ queries[unsafe] / math.sqrt(width)).softmax(1)
            totals[unsafe] = values[unsafe] @ scores[unsafe]

        totals = totals.view(head_count, -1, width + 1, token_count)
        context = state.new_empty(shape)
        torch.div(totals[:, :, :-1], totals[:, :, -1:], out=context.transpose(1, 2))
        ctx.save_for_backward(state, weight, queries, keys, values, scores, totals, context)
        return context.view(head_count * width, -1).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        state, weight, queries, keys, values, scores, totals, context = ctx.saved_tensors
        head_count, width, window_count, token_count = context.shape
        d_totals = torch.empty_like(totals)
        d_context = gradient.T.reshape(context.shape).transpose(1, 2)
        d_context = torch.div(d_context, totals[:, :, -1:], out=d_totals[:, :, :-1])
        d_totals[:, :, -1] = (d_context * context.transpose(1, 2)).sum(2).neg_()
        d_totals = d_totals.flatten(0, 1)

        d_queries, d_keys, d_values = map(torch.empty_like, (queries, keys, values))
        for score, query, key, value, d_total, d_query, d_key, d_value in _split_into_chunks(
            scores, queries, keys, values, d_totals, d_queries, d_keys, d_values
        ):
            d_logits = torch.bmm(value.mT, d_total).mul_(score)
            d_query.baddbmm_(key, d_logits, beta=0, alpha=width**-0.5)
            d_key.baddbmm_(query, d_logits.mT, beta=0, alpha=width**-0.5)
            torch.bmm(d_total, score.mT, out=d_value)

        d_projected = state.new_empty(3, *context.shape)
        for target, source in zip(d_projected, (d_queries, d_keys, d_values[:, :-1]), strict=True):
            target.transpose(1, 2).copy_(source.view(head_count, window_count, width, token_count))
        d_projected = d_projected.view(len(weight), -1)
        return d_projected.T @ weight, d_projected @ state, d_projected.sum(1), None, None


class _CpuFeedForward(torch.autograd.Function):
    """The feed-forward block on (rows, width), with its residual connection."""

    @staticmethod
    def forward(
        ctx: Any, state: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor
    ) -> Tensor:
        hidden = torch.addmm(up_bias, state, up.T).relu_()
        ctx.save_for_backward(state, up, down, hidden)
        return (state + down_bias).addmm_(hidden, down.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        state, up, down, hidden = ctx.saved_tensors
        d_hidden = gradient @ down
        torch.ops.aten.threshold_backward(d_hidden, hidden, 0, grad_input=d_hidden)
        d_up = d_hidden.T @ state
        d_down = gradient.T @ hidden
        d_state = torch.addmm(gradient, d_hidden, up)
        return d_state, d_up, d_hidden.sum(0), d_down, gradient.sum(0)
