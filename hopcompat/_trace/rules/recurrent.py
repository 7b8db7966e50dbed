"""Recurrent layers in a body. On CUDA they stay cuDNN's, where tracing would unroll them into cells.

cuDNN's backward reads a workspace whose size no trace can know. So the layers are an operator of ours, whose backward
runs them again. Exported and transformed graphs hold the cells instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hopcompat import _compat
from hopcompat._context import switches
from hopcompat._trace.rules.attention import autocast
from hopcompat._trace.session import Session

aten = torch.ops.aten

Tensors = list[Tensor]
Layers = Callable[..., tuple[Tensor, ...]]
# In the order of cuDNN's numbers for them, each with its number of gates
_MODES: dict[Layers, int] = {torch.rnn_relu: 1, torch.rnn_tanh: 1, torch.lstm: 4, torch.gru: 3}


def handlers(session: Session) -> dict[Layers, Layers]:
    return {layers: functools.partial(_layers, session, layers) for layers in _MODES}


def _layers(session: Session, layers: Layers, input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    is_padded = len(args) == 8 and isinstance(args[2], bool)
    if is_padded and _takes_cudnn(layers, autocast(input)):
        return _through_cudnn([*_MODES].index(layers), input, *args)
    # For an input without grad, torch takes oneDNN's LSTM. Its backward needs a workspace that no graph can hold.
    tracked = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in _compat.pytree.tree_leaves(args))
    if layers is torch.lstm and tracked and torch.is_grad_enabled() and not input.requires_grad:
        input = session.marks.tracked(input)
    return layers(input, *args, **kwargs)


def _takes_cudnn(layers: Layers, input: Tensor) -> bool:
    is_plain = not (_compat.is_exporting() or switches.transformed or _compat.in_func_transform())
    is_suitable = input.is_cuda and torch.cuda.is_available() and torch.backends.cudnn.is_acceptable(input)
    return is_plain and is_suitable and input.numel() > 0 and _cudnn_agrees(layers, input.dtype, input.device)


def _through_cudnn(
    mode: int,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Dropout between layers is ours, so that backward can draw it again."""
    x = autocast(input.transpose(0, 1) if batch_first else input)
    states, weights = [*map(autocast, [hx] if isinstance(hx, Tensor) else hx)], [*map(autocast, params)]
    groups = num_layers if train and dropout else 1
    each, finals = len(weights) // groups, []
    for group, starts in enumerate(zip(*(state.chunk(groups) for state in states))):
        x = F.dropout(x, dropout) if group else x
        x, *final = _operator()(x, [*starts], weights[group * each : (group + 1) * each], mode, bidirectional)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(column) for column in zip(*finals))


class _Ran(NamedTuple):
    results: Tensors
    arguments: tuple[object, ...]  # what cuDNN's forward and backward both begin with
    options: tuple[object, ...]  # and end with
    workspace: Tensor


def _run(x: Tensor, states: Tensors, weights: Tensors, mode: int, bidirectional: bool, train: bool) -> _Ran:
    h, c = states[0].contiguous(), states[1].contiguous() if states[1:] else None
    width, layers = states[-1].shape[2], len(h) // (1 + bidirectional)
    shape = mode, width, h.shape[2] if h.shape[2] != width else 0, layers
    each, weights = len(weights) // len(h), [weight.detach() for weight in weights]  # Flattening moves them.
    flat = aten._cudnn_rnn_flatten_weight(weights, each, x.shape[2], *shape, False, bidirectional)
    arguments = x.contiguous(), weights, each, flat, h, c
    options: tuple[object, ...] = *shape, False, 0.0, train, bidirectional, [], None
    *results, workspace, _ = aten._cudnn_rnn(*arguments, *options)
    return _Ran(results[: 1 + len(states)], arguments, options, workspace)


def _forward(x: Tensor, states: Tensors, weights: Tensors, mode: int, bidirectional: bool) -> Tensors:
    """The output, with time first, and then the final states."""
    return [result.contiguous() for result in _run(x, states, weights, mode, bidirectional, train=False).results]


def _backward(
    x: Tensor, states: Tensors, weights: Tensors, mode: int, bidirectional: bool, cotangents: Tensors
) -> Tensors:
    """The gradients for `x`, the states and the weights."""
    ran, has_cell = _run(x, states, weights, mode, bidirectional, train=True), len(states) == 2
    given = [cotangent.contiguous() for cotangent in cotangents] + [None] * (not has_cell)
    *of_inputs, of_weights = aten._cudnn_rnn_backward(
        *ran.arguments, ran.results[0], *given, *ran.options, ran.workspace, [True, True, has_cell, True]
    )
    # The weights' gradients are views of one buffer.
    return [g.clone(memory_format=torch.contiguous_format) for g in (*of_inputs[: 1 + len(states)], *of_weights)]


@functools.cache
def _operator() -> Callable[[Tensor, Tensors, Tensors, int, bool], Tensors]:
    schema = "(Tensor x, Tensor[] states, Tensor[] weights, int mode, bool bidirectional{}) -> Tensor[]"
    forward = torch.library.custom_op("hopcompat::rnn", _forward, mutates_args=(), schema=schema.format(""))
    backward = torch.library.custom_op(
        "hopcompat::rnn_backward", _backward, mutates_args=(), schema=schema.format(", Tensor[] cotangents")
    )

    def results(x: Tensor, states: Tensors, weights: Tensors, mode: int, bidirectional: bool) -> Tensors:
        y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
        return [y, *(state.new_empty(state.shape) for state in states)]

    def save(ctx: Any, inputs: tuple[Tensor, Tensors, Tensors, int, bool], output: Tensors) -> None:
        x, states, weights, *ctx.options = inputs
        ctx.end_of_states = 1 + len(states)
        ctx.save_for_backward(x, *states, *weights)

    def pull_back(ctx: Any, cotangents: Tensors) -> tuple[Tensor, Tensors, Tensors, None, None]:
        saved, end = list(ctx.saved_tensors), ctx.end_of_states
        found = backward(saved[0], saved[1:end], saved[end:], *ctx.options, cotangents)
        return found[0], found[1:end], found[end:], None, None

    forward.register_fake(results)
    backward.register_fake(lambda x, states, weights, *_: [t.new_empty(t.shape) for t in (x, *states, *weights)])
    forward.register_autograd(pull_back, setup_context=save)
    return forward


@functools.cache
def _cudnn_agrees(layers: Layers, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a small layer, run as here, gives the CPU's results and gradients. Otherwise the cells are traced."""

    def compare() -> bool:
        rows, count = 4 * _MODES[layers], 2 if layers is torch.lstm else 1
        shapes = [(3, 2, 4), *[(1, 2, 4)] * count, (rows, 4), (rows, 4), (rows,), (rows,)]
        generator = torch.Generator().manual_seed(0)
        leaves = [(torch.rand(shape, generator=generator) - 0.5).requires_grad_() for shape in shapes]
        start = leaves[1:3] if count == 2 else leaves[1]
        results = layers(leaves[0], start, leaves[-4:], True, 1, 0.0, True, False, False)
        expected = [*results, *torch.autograd.grad(results, leaves, results)]
        x, *rest = (tensor.detach().to(device, dtype) for tensor in leaves)
        arguments = x, rest[:count], rest[count:], [*_MODES].index(layers), False
        try:
            actual = _forward(*arguments)
            actual += _backward(*arguments, actual)
        except RuntimeError:
            return False
        return all(torch.allclose(a.to(b), b, rtol=0.05, atol=0.05) for a, b in zip(actual, expected, strict=True))

    with ThreadPoolExecutor(1) as thread:  # It has none of this trace's modes.
        return thread.submit(compare).result()
