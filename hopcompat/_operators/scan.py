"""Loops whose trip count is a shape: `scan`, and `map` and `fori_loop` on top of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hopcompat._call import Tree
from hopcompat._errors import ArgumentError, fail
from hopcompat._operators import values
from hopcompat._operators.carry import Carry
from hopcompat._operators.peeling import Peeling
from hopcompat._operators.routing import device_of, operator
from hopcompat._operators.rows import Rows
from hopcompat._operators.steps import Steps
from hopcompat._operators.while_loop import While
from hopcompat._results import join, split

C = TypeVar("C")
X = TypeVar("X")
Y = TypeVar("Y")


@operator
def scan(
    combine_fn: Callable[[C, X], tuple[C, Y]],
    init: C | complex,
    xs: X | None = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
    unroll: int = 1,
    checkpoints: int | None = None,
) -> tuple[C, Y]:
    """Run `combine_fn` over the slices of `xs`::

        carry, ys = init, []
        for x in xs:
            carry, y = combine_fn(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    `combine_fn` may close over modules and tensors, and write to them.

    Args:
        combine_fn: Returns the next carry and this step's output, which may be None.
        init: A pytree of tensors and numbers, or None.
        xs: A pytree of tensors of one length, or None if there is a `length`.
        dim: The dimension of `xs` to scan. Outputs are stacked there too, if they have that many dimensions.
        reverse: Go from the last slice to the first. Each output stays at its slice's position.
        length: The number of steps.
        unroll: How many steps make one trip of the lowered loop. Left-over steps run in a second loop. A dynamic
            length is not unrolled.
        checkpoints: Keep at most this many states for backward, the initial one included, and recompute the others.
    """
    values.check_callable(combine_fn, "combine_fn")
    if length is not None or checkpoints is not None or type(unroll) is not int or unroll < 1:
        values.check_count(length, "length", 0)
        values.check_count(unroll, "unroll", 1)
        values.check_count(checkpoints, "checkpoints", 1)
    device = device_of((init, xs), [combine_fn])
    carry = Carry([init], device, "combine_fn", lambda: values.parameter_names(combine_fn, ["init"]), xs)
    sequence = Rows(xs, dim, length, device)
    if not sequence.tensors:
        return carry.initial[0], cast("Y", [])
    rows = [tensor.flip(0) for tensor in sequence.tensors] if reverse else sequence.tensors
    final, ys = Steps("scan", combine_fn, combine_fn, carry, sequence, device, Peeling(), unroll, checkpoints).over(
        rows
    )
    if not reverse and not sequence.dim:
        return final, ys

    def lay_out(y: Tensor) -> Tensor:
        y = y.flip(0) if reverse else y
        return y.movedim(0, sequence.dim) if 0 < sequence.dim < y.dim() else y

    tensors, layout = split(ys)
    return final, join(layout, [lay_out(y) for y in tensors])


@operator
def map(f: Callable[..., Y], xs: Tree, *args: object) -> Y:
    """Apply `f` to each slice of `xs`, in order::

        return torch.stack([f(x, *args) for x in xs])

    `xs` and the results may be pytrees.
    """
    values.check_callable(f, "f")
    device = device_of((xs, args), [f])
    sequence = Rows(xs, 0, None, device)
    if not sequence.tensors:
        fail(ArgumentError, "`xs` holds no tensor to map over. Use `fori_loop` for a plain count.")
    carry = Carry([None], device, "f", lambda: ["carry"])
    arguments = list(args)  # In a list, an int that varies can give way to a symbol.
    return Steps("map", f, lambda _, x: (None, f(x, *arguments)), carry, sequence, device, Peeling()).over(
        sequence.tensors
    )[1]


@operator
def fori_loop(lower: int | Tensor, upper: int | Tensor, body_fn: Callable[[Tensor, C], C], init: C | complex) -> C:
    """Run `body_fn` once for each index::

        carry = init
        for i in range(lower, upper):
            carry = body_fn(i, carry)
        return carry

    The bounds are ints or tensors. `i` is a 0-d int64 tensor, and can index: `out[i] = xs[i]`.
    """
    values.check_callable(body_fn, "body_fn")
    device = device_of((lower, upper, init), [body_fn])

    def roots() -> list[str]:
        return values.parameter_names(body_fn, ["i", "init"])

    if all([isinstance(bound, (int, torch.SymInt)) for bound in (lower, upper)]):
        larger: Any = max if torch.compiler.is_dynamo_compiling() else torch.sym_max  # Neither asks for the values.
        indices = torch.arange(cast("int", lower), larger(lower, upper), device=device)
        carry = Carry([init], device, "body_fn", lambda: roots()[1:])
        sequence = Rows(indices, 0, None, device)
        steps = Steps(
            "fori_loop", body_fn, lambda c, i: (body_fn(i.clone(), c), None), carry, sequence, device, Peeling()
        )
        return steps.over([indices])[0]
    end = values.integer(upper, device, "`upper`").clone()
    carry = Carry([values.integer(lower, device, "`lower`"), init], device, "body_fn", roots, keeps_types=True)
    loop = While(
        "fori_loop", lambda i, _: i < end, lambda i, c: (i + 1, body_fn(i, c)), body_fn, carry, device, Peeling()
    )
    return loop.run()[1]
