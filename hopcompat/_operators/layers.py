"""`scan_layers`: a stack of layers as a loop over their tensors, or as a few loops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from hopcompat import _context
from hopcompat._call import Call, Function, Request, Tree
from hopcompat._compat import distributed, pytree
from hopcompat._errors import ArgumentError, HopCompatError, describe, fail, warn
from hopcompat._operators import layer_call
from hopcompat._operators.carry import Carry
from hopcompat._operators.layer_call import Apply, Layer
from hopcompat._operators.matching import matcher
from hopcompat._operators.mutation_check import Start
from hopcompat._operators.peeling import Peeling
from hopcompat._operators.routing import device_of, lower, lowers, operator

if TYPE_CHECKING:
    from hopcompat._operators.stack.group import Applied
    from hopcompat._staging.fixed_point import Setting, Settled

C = TypeVar("C")

# A program with more layers than this, or with more than three in four of the stack's, is hardly rolled.
_MOST_IN_PROGRAM = 12


@operator
def scan_layers(layers: Iterable[Callable[..., Any]], x: C, *args: object, **kwargs: object) -> C:
    """Apply layers in turn, as one loop where they do the same::

        for layer in layers:
            x = layer(x, *args, **kwargs)
        return x

    Each layer's own parameters get their gradients, and its own buffers are updated. Layers may differ in their
    tensors' values, in numbers, and in whatever they do not use. A stack of several kinds of layer becomes several
    loops, or one over the group that repeats. `x` may be a pytree. A tuple is spread over the layer's arguments if
    `forward` needs that many.
    """
    stack = list(layers)[: _context.switches.most_trips]
    for number, layer in enumerate(stack):
        if not callable(layer):
            fail(ArgumentError, f"`layers[{number}]` is a {describe(layer)}, not a module or a function.")
    leaves = pytree.tree_leaves((x, args, kwargs))
    device = device_of(leaves, stack)
    spreads = len(stack) > 0 and type(x) is tuple and _needs_more(stack[0], 1 + len(args), list(kwargs))
    is_lowered = len(stack) > 0 and lowers(device)
    if is_lowered and any([isinstance(leaf, nn.Parameter) for leaf in leaves]):
        # It may be a layer's, which each trip swaps for another. An argument must stay what it is.
        args, kwargs = pytree.tree_map_only(nn.Parameter, lambda tensor: tensor.view_as(tensor), (args, kwargs))

    def apply(layer: Layer, x: Tree) -> Tree:
        return layer(*x, *args, **kwargs) if spreads and type(x) is tuple else layer(x, *args, **kwargs)

    if not is_lowered:
        return _in_python(stack, apply, x, device)
    if not torch.compiler.is_dynamo_compiling():
        from hopcompat._trace.randomness.generator import chained

        with chained():  # Grad may cut a stack into other loops, as where some layers are frozen.
            return _in_loops(stack, apply, x, device)
    carry, trips = _carry(x, device), torch.arange(len(stack), device=device)
    final, assigned = lower(Request(apply, (), lambda: layer_call.call_of(stack, apply, (args, kwargs), carry, trips)))
    layer_call.assign(stack, assigned)
    return carry.pack(final)[0]


def _carry(x: Tree, device: torch.device) -> Carry:
    return Carry([x], device, "The layer", lambda: ["x"])


def _in_python(layers: list[Layer], apply: Apply, x: Tree, device: torch.device) -> Tree:
    try:
        carry = _carry(x, device)
    except ArgumentError:  # It holds what no graph could.
        for layer in layers:
            x = apply(layer, x)
        return x
    start = Start(carry.tensors, lambda: _request(layers[:1], 0, apply, carry, device))
    (x,) = carry.pack(start.copies)
    matches = matcher(x)
    for number, layer in enumerate(layers):
        x = apply(layer, x)
        if number == 0:
            start.check()
        if not matches(x, []):
            with contextlib.suppress(ArgumentError):
                (x,) = carry.returned((x,))
            matches = matcher(x)
    return x


def _in_loops(layers: list[Layer], apply: Apply, x: Tree, device: torch.device) -> Tree:
    loops: list[Applied] = []
    start = 0
    while start < len(layers):
        try:
            x, applied = _loop(layers, start, apply, x, device)
        except HopCompatError as error:
            if not Peeling().may_run(error):
                raise
            # A lazy module makes its parameters when it first runs.
            x, start = _in_python(layers[start : start + 1], apply, x, device), start + 1
            continue
        loops.append(applied)
        start += applied.layers
    in_program = sum(loop.period for loop in loops)
    if in_program > max(2, min(_MOST_IN_PROGRAM, 0.75 * len(layers))):
        warn(
            f"`scan_layers` is hardly rolled: its program holds {in_program} of the {len(layers)} layers. "
            f"{loops[0].cause or 'They repeat only in large groups'}. Make more of them do the same, or write a "
            "Python loop."
        )
    return x


def _loop(layers: list[Layer], start: int, apply: Apply, x: Tree, device: torch.device) -> tuple[Tree, Applied]:
    carry = _carry(x, device)
    final, applied = lower(_request(layers, start, apply, carry, device))
    return (applied.result or carry.pack(final))[0], applied


def first_loop_of(layers: Sequence[Layer], apply: Apply, x: C, device: torch.device) -> tuple[C, int]:
    """`x` after the first layer and those that do the same, and the number of those layers."""
    x, applied = _loop(list(layers), 0, apply, x, device)
    return x, applied.layers


def _request(layers: list[Layer], start: int, apply: Apply, carry: Carry, device: torch.device) -> Request:
    """For the loop that begins at `layers[start]`. Its trace decides where it ends."""

    def capture(setting: Setting) -> Settled:
        from hopcompat._operators.stack.group import first_loop
        from hopcompat._operators.stack.trips import Stack

        _refuse_sharded(layers)
        return first_loop(Stack(tuple(layers[start:]), apply, carry, device, setting), start)

    def trip(group: list[Layer], state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], None]:
        (x,) = carry.pack(state)
        for layer in group:
            x = apply(layer, x)
        return carry.unpack((x,)), None

    def trips_of(finish: Any) -> list[Function]:
        end, period = start + finish.applied.layers, finish.applied.period
        return [functools.partial(trip, layers[first : first + period]) for first in range(start, end, period)]

    def build() -> Call:
        from hopcompat._program.validation.calls import StackCall

        return StackCall("scan", "scan_layers", [], carry.tensors, capture=capture, trips_of=trips_of)

    body = type(layers[start]).forward if isinstance(layers[start], nn.Module) else layers[start]  # type: ignore[attr-defined]
    return Request(body, (start, tuple(layers), apply, carry.given), build)


def _refuse_sharded(layers: list[Layer]) -> None:
    for number, layer in enumerate(layers):
        if any(map(distributed.is_fully_sharded, layer_call.modules_of(layer))):
            fail(
                ArgumentError,
                f"`layers[{number}]` is under `fully_shard`, whose hooks must run in Python around each layer.\n"
                "Call `fully_shard` only on a module that holds the whole stack, or run in plain eager mode.",
            )


def _needs_more(layer: Layer, count: int, keywords: list[str]) -> bool:
    """Whether `forward` cannot do with `count` positional arguments."""
    if torch.compiler.is_dynamo_compiling():
        from hopcompat._interop.dynamo_effects import untraced

        required = untraced(layer_call.required_arguments, [layer])
    else:
        required = layer_call.required_arguments([layer])
    return len([name for name in required if name not in keywords]) > count
