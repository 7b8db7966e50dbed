"""A graph gives each variable memory of its own. These checks refuse the bodies for which that would matter."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._errors import WRITES_XS, StateError, fail
from hopcompat._ir.strided import Window
from hopcompat._trace.variables import Role, Variable


class WritesRow(StateError):
    """A body writes to a row of the sequence that it scans."""


def check_inputs(variables: Collection[Variable], written: Collection[Variable]) -> None:
    """No written tensor may overlap another that the body touches."""
    by_storage: dict[int, list[tuple[Variable, Tensor]]] = {}
    for variable in variables:
        if variable.role is Role.ROW and variable in written:
            fail(WritesRow, WRITES_XS.format(variable.name))
        for tensor in sources(variable) if written else ():
            by_storage.setdefault(_compat.storage_of(tensor), []).append((variable, tensor))
    for group in by_storage.values():
        for position, (a, first) in enumerate(group):
            for b, second in group[:position]:
                if (a in written or b in written) and _overlap(first, second):
                    writer, other = (a, b) if a in written else (b, a)
                    if other.role is Role.ROW:
                        fail(WritesRow, WRITES_XS.format(other.name))
                    fail(
                        StateError,
                        f"The body writes `{writer.name}`, which overlaps "
                        f"{'its counterpart in another layer' if a is b else f'`{other.name}`'} in memory.\n"
                        "Close over the one tensor that they are views of, and take the views inside the body.",
                    )


def check_carries(
    shared: Collection[tuple[Variable, Variable]], written: Collection[Variable], read: Collection[Variable]
) -> None:
    """`shared` pairs a carry with a variable whose memory it has on the next trip."""
    for carry, other in shared:
        for writer, reader in ((carry, other), (other, carry)):
            if writer in written and (reader in read or reader.role is Role.CAPTURED):
                fail(
                    StateError,
                    f"The body returns `{carry.name}` in the same memory as `{other.name}`, and writes "
                    f"`{writer.name}` in place. On the next trip that write would change both.\n"
                    f"Return a `.clone()` for `{carry.name}`.",
                )


def check_starts(stale: Collection[tuple[Variable, Variable]]) -> None:
    """`stale` pairs a carry with state that the body writes before it is done with the carry."""
    for carry, state in stale:
        fail(
            StateError,
            f"The body writes `{state.name}`, which is also the initial value of `{carry.name}`. In a Python loop the "
            "first trip would see that write in its carry.\n"
            f"Start the loop from a `.clone()` of `{carry.name}`'s initial value.",
        )


def windows_in(state: Variable, tensor: Tensor) -> Iterator[Window | None]:
    """Where `tensor` lies in the memory of `state`'s stand-in, if they overlap. None if that is not known."""
    for source in sources(state):
        if _compat.storage_of(source) == _compat.storage_of(tensor) and _overlap(source, tensor):
            window = Window(tensor.shape, tensor.stride(), tensor.storage_offset() - source.storage_offset())
            yield window if source.element_size() == tensor.element_size() else None


def sources(variable: Variable) -> Iterator[Tensor]:
    """The user's tensors that a variable is, as opposed to those that it starts as a copy of."""
    if variable.role is Role.LAYER:
        yield from variable.source
    elif variable.role in (Role.CAPTURED, Role.ROW, Role.REBOUND):
        yield variable.source


def _overlap(a: Tensor, b: Tensor) -> bool:
    a, b = _compat.func_unwrapped(a), _compat.func_unwrapped(b)
    (a_start, a_end), (b_start, b_end) = _bytes(a), _bytes(b)
    if statically_known_true(a_end <= b_start) or statically_known_true(b_end <= a_start):
        return False
    if a.dtype != b.dtype or not all(isinstance(n, int) for n in (a_start, a_end, b_start, b_end)):
        return True
    # Columns of one matrix interleave without touching.
    layouts = [(tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in (a, b)]
    size = max(a_end, b_end) // a.element_size()
    with _compat.outer_modes_off():
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        marks.as_strided(*layouts[0]).fill_(True)
        return bool(marks.as_strided(*layouts[1]).any())


def _bytes(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start: Any = tensor.storage_offset()
    return start * tensor.element_size(), (start + last + 1) * tensor.element_size()
