"""Notes where autograd's view of a body differs from its pure graph, for every derivative but the first backward.

A value belongs to a tensor's memory, and a derivative to the tensor and its views. `detach` gives the same memory
another derivative, and a write that autograd does not see gives it another value with the same derivative.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._compat import TorchDispatchMode
from hopcompat._compat.transforms import dual_level_hidden, forward_mode_is_on, set_forward_mode
from hopcompat._context import switches
from hopcompat._errors import user_line
from hopcompat._ir.marks import STOP, Follows, Refused
from hopcompat._ir.notes import Alias, Inlined, Mark, Notes, Pin
from hopcompat._ir.records import is_inexact
from hopcompat._ir.tracer import map_tensors

aten = torch.ops.aten

_METADATA = frozenset((*_compat.FunctionalTensor.metadata_fns, torch.ops.prim.layout.default))
_THROUGH_DETACHED = (
    "The body writes a differentiable value into part of a detached tensor, and reads that tensor again. Only "
    "`backward()` can follow that.\nWrite into `tensor.detach().clone()`."
)
_UNSEEN_FUNCTION = (
    "The body calls a custom `Function` that tracing cannot see, such as an extension or a stored `Function.apply`.\n"
    "Write `Function.apply(...)` in the body."
)


class _Session(Protocol):
    internal: bool

    def node(self, tensor: Tensor) -> Node: ...


@dataclass(eq=False)
class _Detached:
    """The result of a `detach`. Autograd makes one to save a result, and gives it that result's derivative again."""

    tensor: Tensor
    source: Tensor
    is_settled: bool = False


class Marks:
    def __init__(self, session: _Session, graph: Graph) -> None:
        self._session, self.notes = session, Notes(graph)
        self.is_transformed = switches.transformed
        # Where a mode is off around the whole call, nothing will ask for its derivative.
        self._modes = torch.is_grad_enabled(), forward_mode_is_on()
        self.is_wanted = self.is_transformed or (torch.is_grad_enabled() and not _compat.is_exporting())
        self.is_paused = not self.is_wanted
        self.functions = 0  # how many custom `Function`s are running forward
        self.order = 0  # how many of their methods are being traced, one for another
        self.pending: list[Callable[[], None]] = []  # each traces the backward of one
        self.is_disturbed = False  # whether something that the body made was written during a pause
        self._aliases: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by storage and id
        self._families: dict[int, _Detached] = {}  # for a detached tensor and its views

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    @contextlib.contextmanager
    def every_mode(self) -> Iterator[None]:
        """Whatever is switched off around the call, any derivative of what runs inside may be asked for."""
        before, self._modes = self._modes, (True, True)
        try:
            with set_forward_mode(True):
                yield
        finally:
            self._modes = before

    def node(self, tensor: Tensor) -> Node:
        """Of a tensor that is about to be used."""
        detached = self._families.get(id(tensor))
        node = self._session.node(tensor)
        if detached and detached.tensor is tensor and not detached.is_settled and tensor.grad_fn is not None:
            detached.is_settled = True
            self.notes.add(Alias(node, self._session.node(self._saved_by(detached))))
        return node

    def pin(self, tensor: Tensor) -> Pin:
        return self.notes.pin(self.node(tensor))

    def note_outputs(self, values: Iterable[Tensor]) -> None:
        if self.is_wanted:
            self.notes.final = {pin.node: pin for pin in map(self.pin, values)}

    def settle(self, tensor: Tensor) -> None:
        """If `tensor` is detached and has a `grad_fn`, that is its own."""
        if detached := self._families.get(id(tensor)):
            detached.is_settled = True

    def tracked(self, tensor: Tensor) -> Tensor:
        """The same tensor as a new leaf that requires grad, which only the first backward takes for a constant."""
        leaf = tensor.detach().requires_grad_()
        if not self.is_paused and not _compat.is_func_wrapper(tensor):
            self.notes.add(Alias(self.node(leaf), self.node(tensor)))
        return leaf

    def stop(self, tensor: Tensor) -> None:
        if not self.is_paused and is_inexact(tensor):
            self.notes.add(Mark(STOP, self._session.node(tensor)))

    def nested(
        self, graph: Callable[[], Graph], operands: Sequence[Tensor], run: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        """`run` gives the results of a loop or branch, whose derivatives are those of `graph`."""
        if self.is_paused:
            return run()
        nodes, cut = [self.node(operand) for operand in operands], self._cut()
        with self.paused():
            results = run()
        if cut is not None and not self.is_transformed:
            cut = STOP  # No tangent will come, and the nested body has noted nothing.
        if cut != STOP:
            self.notes.add(Inlined(graph, nodes, [self.node(result) for result in results]))
        for result in results:
            if cut is not None and is_inexact(result):
                self.notes.add(Mark(cut, self.node(result)))
        return results

    def operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        written = _compat.written_arguments(func, args, kwargs) if _compat.is_mutable(func) else []
        if self.is_paused:
            self.is_disturbed |= any(_compat.storage_of(tensor) in self._aliases for tensor in written)
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        map_tensors(tensors.append, (args, kwargs))
        sources = [self.node(self._note(t)) for t in tensors if isinstance(t, _compat.FunctionalTensor)]
        cut, targets = self._cut(), [] if torch.Tag.inplace_view in func.tags else written
        before = [(target, self._before_write(target, cut)) for target in targets if is_inexact(target)]
        last = next(iter(reversed(self.notes.graph.nodes)), None)
        with dual_level_hidden() if written else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if cut is not None and last is not None:
            self._note_cut(last, cut, sources)
        for target, pins in before:
            self._after_write(target, pins, cut)
        if func is aten.detach.default:
            self._families[id(self._note(result))] = _Detached(result, args[0])
            self.stop(result)
        elif func.is_view:
            map_tensors(lambda view: self._note_view(view, args[0]), result)
        return result

    def _cut(self) -> Follows | None:
        """What the modes that are switched off now leave of a derivative."""
        reverse, forward = torch.is_grad_enabled() >= self._modes[0], forward_mode_is_on() >= self._modes[1]
        return None if reverse and forward else Follows(0 if reverse else None, 0 if forward else None)

    def _note_cut(self, last: Node, cut: Follows, sources: list[Node]) -> None:
        is_unseen = cut.forward is None and not self.functions and not torch.is_inference_mode_enabled()
        node = last
        while (node := node.next).op != "root":
            self.notes.cuts[node] = cut
            if is_unseen and "spec" in node.meta and is_inexact(node.meta["spec"]):
                self.notes.add(Mark(Refused(_UNSEEN_FUNCTION, user_line()), node, sources))

    def _note(self, tensor: Tensor) -> Tensor:
        self._aliases[_compat.storage_of(tensor)][id(tensor)] = tensor
        return tensor

    def _note_view(self, view: Tensor, base: Tensor) -> None:
        self._note(view)
        if id(base) in self._families:
            self._families[id(view)] = self._families[id(base)]

    def _saved_by(self, detached: _Detached) -> Tensor:
        while (outer := self._families.get(id(detached.source))) and outer.tensor is detached.source:
            if outer.is_settled:
                break
            detached = outer
        return detached.source

    def _before_write(self, target: Tensor, cut: Follows | None) -> list[tuple[Tensor, Pin]]:
        """The tensors in `target`'s memory that do not simply take over the derivative of what is written."""
        family, aliases = self._families.get(id(target)), self._aliases[_compat.storage_of(target)].values()
        is_plain = cut is None and family is None
        kept = [alias for alias in aliases if not is_plain or id(alias) in self._families]
        return [(alias, self.pin(alias)) for alias in kept if is_inexact(alias)]

    def _after_write(self, target: Tensor, before: list[tuple[Tensor, Pin]], cut: Follows | None) -> None:
        family = self._families.get(id(target))
        self.settle(target)
        nodes = [self._session.node(alias) for alias, _ in before]
        written = self.notes.pin(self._session.node(target)) if before else None
        for (alias, old), node in zip(before, nodes):
            if self._families.get(id(alias)) is not family or cut == STOP:
                self.notes.add(Mark(Follows(1, 1), node, [old]))
            elif family is not None and alias is not target and written is not None:
                self.notes.add(Mark(Refused(_THROUGH_DETACHED, user_line()), node, [old, written]))
            elif cut is not None:
                self.notes.add(
                    Mark(Follows(1 if cut.reverse is None else 0, 1 if cut.forward is None else 0), node, [old])
                )


class _HasMarks(_Session, Protocol):
    marks: Marks


class _Operators(TorchDispatchMode):
    def __init__(self, session: _HasMarks) -> None:
        super().__init__()
        self._session = session

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._session.internal or func in _METADATA:
            return func(*args, **(kwargs or {}))
        return self._session.marks.operate(func, args, kwargs or {})


class _DetachInPlace(TorchFunctionMode):
    """It reaches no operator."""

    def __init__(self, session: _HasMarks) -> None:
        super().__init__()
        self._session = session

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.detach_, torch.detach_):
            self._session.marks.stop(_compat.func_unwrapped(result))
        return result


def interceptors(session: _HasMarks) -> list[Any]:
    """The modes to enter before those that swap in stand-ins."""
    return [_Operators(session), _DetachInPlace(session)] if session.marks.is_wanted else []
