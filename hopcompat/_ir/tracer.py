"""Turns a function into a graph. Each outside tensor that it touches becomes an input, when first touched."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._ir.marks import Rule
from hopcompat._ir.passes import extract
from hopcompat._ir.recorder import Recorder
from hopcompat._ir.records import Record, Spec
from hopcompat._ir.scopes import scoped
from hopcompat._state.local_sizes import Listener, listening

# In seconds. The trace may itself be waiting for the thread that forks.
_FORK_PATIENCE = 5


class _Lock:
    """Dynamo's own, which is reentrant, and imported on first use.

    Torch notes for the whole process whether a mode is active. Threads that trace together, here or in Dynamo, would
    leave that on, and Dynamo would compile nothing from then on.
    """

    def __init__(self) -> None:
        self.when_orphaned: list[Callable[[], None]] = []  # what undoes a trace whose thread a fork has left behind
        self._is_registered = False
        self._is_held_for_fork = threading.local()

    def __enter__(self) -> None:
        if not self._is_registered and hasattr(os, "register_at_fork"):
            self._is_registered = True
            os.register_at_fork(before=self._before_fork, after_in_parent=self._forked, after_in_child=self._in_child)
        _compat.compile_lock.acquire()

    def __exit__(self, *_: object) -> None:
        _compat.compile_lock.release()

    def _before_fork(self) -> None:
        """A fork waits for a trace to end, so that the child's objects hold no stand-ins."""
        self._is_held_for_fork.value = _compat.compile_lock.acquire(timeout=_FORK_PATIENCE)

    def _forked(self) -> None:
        if self._is_held_for_fork.value:
            _compat.compile_lock.release()

    def _in_child(self) -> None:
        self._forked()
        if not self._is_held_for_fork.value:
            _compat.forget_other_threads()
            for undo in self.when_orphaned:
                undo()


class _Thread(threading.local):
    tracer: Tracer | None = None


_thread, lock = _Thread(), _Lock()


def current() -> Tracer | None:
    return _thread.tracer


def anomaly_mode_off() -> contextlib.AbstractContextManager[object]:
    """It looks for NaN in every gradient, which fails on a trace's tensors and would cut validation short."""
    return torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else contextlib.nullcontext()


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Map over the tensors in an operator's arguments."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        return _compat.pytree.tree_map_only(Tensor, function, value)
    return value


class Tracer:
    """Traces functions that write nothing. `Session` extends it to the user's bodies."""

    def __init__(self) -> None:
        outer = _compat.fake_mode()
        self.recorder = Recorder(None if outer is None else outer.shape_env, self.hoist)
        self.lifted: dict[int, tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        previous = current()
        grad_enabled = torch.is_grad_enabled()
        with lock, contextlib.ExitStack() as stack:
            stack.enter_context(_compat.outer_modes_off())
            stack.enter_context(_compat.func_transforms_off())
            stack.enter_context(_compat.saved_tensor_hooks_off())
            stack.enter_context(anomaly_mode_off())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad_enabled))
            stack.enter_context(self.recorder)
            for mode in self.modes():
                stack.enter_context(mode)
            stack.callback(setattr, _thread, "tracer", previous)
            _thread.tracer = self
            stack.callback(setattr, listening, "listener", listening.listener)
            listening.listener = self.listener()
            yield

    def close(self) -> None:
        """Let go of every tensor. The cycles run through C++, where the garbage collector cannot follow."""
        self.recorder.close()
        vars(self).clear()

    def listener(self) -> Listener:
        return self.recorder.requirements

    def modes(self) -> list[Any]:
        return [torch.no_grad(), _compat.disable_autocast(), _Lifting(self)]

    def lift(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for `tensor` in this trace."""
        if self.recorder.owns(tensor):
            return tensor
        if id(tensor) not in self.lifted:
            with _compat.disable_torch_function():
                self.lifted[id(tensor)] = tensor, self.recorder.placeholder(Spec.of(tensor))
        return self.lifted[id(tensor)][1]

    def hoist(self, constant: Tensor) -> Node:
        return self.node(constant)

    def node(self, tensor: Tensor) -> Node:
        return self.recorder.node(self.lift(tensor))

    def call(self, record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
        lifted = [self.lift(operand) for operand in operands]
        with _compat.disable_torch_function():
            return self.recorder.call(record, lifted)


def trace_pure(
    functions: Sequence[Callable[[list[Tensor]], Sequence[Tensor | None]]], specs: Sequence[Spec]
) -> tuple[list[Graph], list[Tensor]]:
    """One graph for each function, from its arguments and then from the returned tensors, which they close over."""
    with contextlib.closing(Tracer()) as tracer:
        with tracer.active():
            arguments = [tracer.recorder.placeholder(like) for like in specs]
            results = [[t if t is None else tracer.node(t) for t in function(arguments)] for function in functions]
        closure = list(tracer.lifted.values())
        nodes = [tracer.node(tensor) for tensor in (*arguments, *(inner for _, inner in closure))]
        graphs = [extract(tracer.recorder.graph, nodes, result) for result in results]
        if guessed := [required for required in tracer.recorder.requirements if required.is_guess]:
            graphs = [scoped(graph, (), guessed) for graph in graphs]
        return graphs, [outer for outer, _ in closure]


def call_in_trace(record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    tracer = current()
    assert tracer is not None
    return tracer.call(record, operands)


def mark_in_trace(rule: Rule, arguments: Sequence[Tensor]) -> list[Tensor]:
    tracer = current()
    assert tracer is not None
    lifted = [tracer.lift(argument) for argument in arguments]
    with _compat.disable_torch_function():
        return tracer.recorder.mark(rule, lifted)


class _Lifting(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._lift, self._recorder = tracer.lift, tracer.recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._recorder.paused:
            return func(*args, **(kwargs or {}))
        return func(*map_tensors(self._lift, args), **map_tensors(self._lift, kwargs or {}))
