"""Which sizes a kept program leaves open: a scan's length, and whatever has varied between the calls of one loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat import _compat
from hopcompat._compat.shapes import Environment
from hopcompat._ir.records import Count
from hopcompat._ir.sizes import Symbols
from hopcompat._state import footprint
from hopcompat._state.paths import Slot, is_same
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._trace.session import current_session

# For each name, the sizes that it has always had, with None for one that has varied
History = dict[str, tuple[int | None, ...]]
# For each dimension, from the innermost: its number, and whether it is packed against the one before
Layout = tuple[tuple[int, bool | None], ...]

_MOST_REMEMBERED = 1024


def layout(tensor: Tensor) -> Layout:
    """What decides whether a reshape copies, apart from the sizes. None marks an expanded dimension."""
    shape, strides = tensor.shape, tensor.stride()
    found: list[tuple[int, bool | None]] = []
    packed = 1
    for dim in sorted(range(len(shape) - 1, -1, -1), key=strides.__getitem__):
        if shape[dim] > 1:
            found.append((dim, strides[dim] == packed if strides[dim] else None))
            packed = strides[dim] * shape[dim] or packed
    return tuple(found)


class Floats:
    """The Python floats that the programs of one loop have taken for constants, by name."""

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self.inputs: set[str] = set()  # those that have varied, and that a trace has done without the values of
        self.needed: set[str] = set()  # those whose values the body needs

    def note(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._first.setdefault(slot.name, slot.get())

    def varied(self, closure: Snapshot) -> list[Change]:
        """Each as if the body had assigned it another value, so that a trace takes it as a number that may change."""
        slots = [slot for slot in closure.reals if slot.name in self._first and slot.name not in self.needed]
        varied = [s for s in slots if s.name in self.inputs or not is_same(s.get(), self._first[s.name])]
        return [Change(slot.name, slot.get(), float(slot.get() == 0), slot) for slot in varied]


class Sizes:
    """The symbols of one program. Sizes 0 and 1 never get one, as torch treats them apart."""

    def __init__(self, may_open: bool = False, shapes: ShapeEnv | None = None) -> None:
        self._given = shapes
        self.may_open = may_open  # whether a trace may add symbols, for the sizes that it finds to change
        self.symbols: Symbols = {}
        # These four are about the call that is being staged. The first two go by the id of the user's tensor.
        self.shapes: dict[int, list[Count]] = {}
        self._examples: dict[int, Tensor] = {}
        self.numbers: dict[Slot, Count | tuple[Count, ...]] = {}
        self.floats: Sequence[Change] = ()  # that become inputs
        self._by_value: dict[int, torch.SymInt] = {}
        self._assumptions = "True"
        self._admitted: set[tuple[int, ...]] = set()
        self._enclosing = None if (session := current_session()) is None else session.scope.example

    @functools.cached_property
    def _environment(self) -> Environment:
        environment = Environment(self._given)
        self.symbols = environment.symbols
        return environment

    def open_shapes(self, closure: Snapshot, history: History, scanned: Sequence[Tensor], everything: bool) -> None:
        """Give a symbol to each size that differs from `history`, but not to the length of a `scanned` tensor."""
        for tensor in closure.tensors:
            if isinstance(tensor, torch.nn.Parameter) or not _is_plain(tensor):
                continue
            start = int(any(tensor is other for other in scanned))
            known = _remember(history, closure.names[id(tensor)], tensor.shape)[start:]
            shape = [*tensor.shape[:start], *self._opened(tensor.shape[start:], known, everything)]
            if not all(isinstance(size, int) for size in shape):
                self.shapes[id(tensor)] = shape
                self._examples[id(tensor)] = self._environment.empty(shape, _strides(shape, layout(tensor)), tensor)

    def open_size(self, tensor: Tensor, dim: int) -> bool:
        """Give a symbol to one size, if it has none and can have one. Returns whether it did."""
        shape = list(self.shapes.get(id(tensor), tensor.shape))
        if not isinstance(shape[dim], int) or shape[dim] < 2 or not _is_plain(tensor):
            return False
        shape[dim] = self._shared_symbol(tensor.shape[dim])
        self.shapes[id(tensor)] = shape
        with _compat.outer_modes_off():
            self._examples[id(tensor)] = self._environment.empty(shape, _strides(shape, layout(tensor)), tensor)
        return True

    def shape_env(self) -> ShapeEnv:
        return self._environment.shapes

    def open_numbers(self, closure: Snapshot, history: History) -> None:
        """The same for Python ints, such as a batch size that the body closes over."""
        for slot in closure.numbers:
            value = slot.get()
            numbers = value if isinstance(value, tuple) else (value,)
            opened = self._opened(numbers, _remember(history, slot.name, numbers), everything=False)
            if not all(isinstance(number, int) for number in opened):
                self.numbers[slot] = type(value)(opened) if isinstance(value, tuple) else opened[0]

    def _opened(self, sizes: Sequence[int], known: Sequence[int | None], everything: bool) -> list[Count]:
        return [
            self._shared_symbol(size) if size > 1 and (everything or usual is None) else size
            for size, usual in zip(sizes, known)
        ]

    def _shared_symbol(self, value: int) -> torch.SymInt:
        """Equal sizes are most often one batch size."""
        if value not in self._by_value:
            self._by_value[value] = self.symbol(value)
        return self._by_value[value]

    def symbol(self, value: int) -> torch.SymInt:
        return self._environment.symbol(value)

    def position(self, size: torch.SymInt) -> int:
        return next(position for position, other in enumerate(self.symbols.values()) if other is size)

    def example(self, tensor: Tensor) -> Tensor:
        """A tensor with the sizes to trace for. A call inside a body has those of the body, and of its guard."""
        if self._enclosing is None:
            return self._examples.get(id(tensor), tensor)
        for ran in footprint.active():
            ran.touched.add(id(tensor))
        return self._enclosing(tensor)

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        return self._environment.mode if self.symbols else contextlib.nullcontext()

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Put the symbols in the place of the Python numbers that they stand for."""
        with contextlib.ExitStack() as stack:
            for slot, value in self.numbers.items():
                stack.callback(slot.set, slot.get())
                slot.set(value)
            yield

    def forget_the_call(self) -> None:
        self.shapes, self._examples, self.numbers, self.floats = {}, {}, {}, ()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """What is assumed about the symbols in here counts for `admit` from then on."""
        with _compat.outer_modes_off(), self._environment.mode:
            yield
        self._assumptions, self._admitted = self._environment.assumptions(), set()

    def admit(self, values: tuple[int, ...]) -> bool:
        if values not in self._admitted:
            if not self._environment.holds(self._assumptions, values):
                return False
            self._admitted = {values, *self._admitted} if len(self._admitted) < _MOST_REMEMBERED else {values}
        return True


def _is_plain(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _remember(history: History, name: str, sizes: Sequence[int]) -> tuple[int | None, ...]:
    name = f"{name} in {len(sizes)} dimensions"
    history[name] = tuple(new if new == old else None for new, old in zip(sizes, history.get(name, sizes)))
    return history[name]


def _strides(shape: Sequence[Count], order: Layout) -> list[Count]:
    strides: list[Any] = [1] * len(shape)
    packed: Any = 1
    for dim, is_packed in order:
        strides[dim] = 0 if is_packed is None else packed if is_packed else 2 * packed
        packed = packed if is_packed is None else strides[dim] * shape[dim]
    return strides
