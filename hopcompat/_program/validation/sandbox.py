"""Runs the user's code for real, and leaves no mark: not on a tensor, an object, a generator or the screen."""

from __future__ import annotations

import builtins
import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hopcompat import _compat, _context
from hopcompat._ir.tracer import anomaly_mode_off, lock, map_tensors
from hopcompat._program.validation.comparison import Mismatch
from hopcompat._program.validation.probe import ForeignWrite, Inconclusive, Probe
from hopcompat._state import footprint, function_modes, paths
from hopcompat._state.snapshot import Snapshot
from hopcompat._trace.gradients.backward import nodes_behind

_TENSOR: Any = Tensor
_OF_THE_ORIGINAL = (_TENSOR.grad.__get__, _TENSOR.grad_fn.__get__, _TENSOR.is_leaf.__get__, _TENSOR.data_ptr)
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def is_plain(tensor: Tensor) -> bool:
    """Whether a copy of its memory is all that it takes to copy the tensor, and reading it compiles nothing."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and not _compat.is_func_wrapper(tensor)
    return is_ordinary and is_dense and tensor.device.type not in ("xla", "meta")


@contextlib.contextmanager
def validating() -> Iterator[None]:
    """A comparison runs in here, unseen by a counter of operators or a `checkpoint` around the call.

    Only a mismatch gets out. After any other failure, such as a lack of memory, the real call has its own try.
    """
    try:
        with (
            lock,
            _compat.outer_modes_off(),
            _compat.saved_tensor_hooks_off(),
            anomaly_mode_off(),
            _context.setting(is_validating=True),
        ):
            yield
    except Mismatch:
        raise
    except (Exception, Inconclusive, ForeignWrite):
        return


class Sandbox(TorchFunctionMode):
    """Hands torch's functions a twin for each of the user's tensors, and undoes what the code does to other objects.

    A twin has no autograd history. It shares its tensor's memory, unless that is expected to be written.
    """

    def __init__(self, roots: Iterable[object], written: Iterable[Tensor], probe: Probe) -> None:
        super().__init__()
        self.snapshot, self._probe = Snapshot(roots), probe
        self._copies = {_compat.storage_of(tensor): tensor.untyped_storage().clone() for tensor in written}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the original, which is kept alive

    def twin(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._twins:
            if not is_plain(tensor):
                raise Inconclusive(type(tensor).__name__)
            with _compat.outer_modes_off(), torch.inference_mode(False), torch.enable_grad():
                self._twins[id(tensor)] = tensor, self._new_twin(tensor)
        return self._twins[id(tensor)][1]

    def _new_twin(self, tensor: Tensor) -> Tensor:
        twin = tensor.detach()
        if (copy := self._copies.get(_compat.storage_of(tensor))) is not None:
            twin = self._probe.own(
                tensor.new_empty(0).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
            )
            if tensor.is_conj() or tensor.is_neg():
                raise Inconclusive("a conjugate view")
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(twin, tensor.requires_grad)
        if copy is not None and not tensor.is_leaf:  # Autograd lets it be written, as it would not a leaf.
            return twin.copy_(tensor.detach().requires_grad_())
        return twin.requires_grad_() if tensor.requires_grad else twin

    def current(self, tensor: Tensor) -> Tensor:
        """What the code computes with, where it names `tensor`."""
        return self.twin(tensor) if id(tensor) in self._twins or id(tensor) in self.snapshot.names else tensor

    def is_copied(self, storage: int) -> bool:
        return storage in self._copies

    def name_of(self, storage: int) -> str | None:
        """That of a tensor of the user's in this memory."""
        owners = (tensor for tensor in self.snapshot.tensors if is_plain(tensor))
        return next((self.snapshot.names[id(t)] for t in owners if _compat.storage_of(t) == storage), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _OF_THE_ORIGINAL:
            args, kwargs = footprint.unwatched(map_tensors)(self.current, (args, kwargs or {}))
        if func in _DIFFERENTIATING:
            self._require_own_graph(args[0])
        return func(*args, **(kwargs or {}))

    def _require_own_graph(self, outputs: object) -> None:
        """`Function.apply` reaches no mode, and so may have linked the graph to the user's, with its hooks."""
        twins = {id(twin) for _, twin in self._twins.values()}
        nodes = nodes_behind(tensor.grad_fn for tensor in _compat.pytree.tree_leaves(outputs))
        for leaf in (getattr(node, "variable", None) for node in nodes):
            if leaf is not None and id(leaf) not in twins and not self._probe.owns(leaf):
                raise Inconclusive("The code differentiates one of the user's own tensors.")

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        with self._probe.restoring_generators():
            try:
                yield
            finally:
                self.snapshot.restore()
                self._forget_results()

    def _forget_results(self) -> None:
        """A function's cache must not keep a tensor that was computed from twins."""
        twins = {id(twin) for _, twin in self._twins.values()}
        for function in (value for value in self.snapshot.objects if type(value) is paths.MEMOIZED):
            entries = paths.memo_entries(function)
            new = {key: Snapshot([key, result]).tensors for key, result in entries.items()}
            ours = [key for key, held in new.items() if any(id(t) in twins or self._probe.owns(t) for t in held)]
            if ours and len(ours) == len(entries):
                function.cache_clear()  # type: ignore[attr-defined]
            for key in ours:
                paths.memo_table(function).pop(key, None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The user's code runs in here, inside `undoing`. The operators in it are Python loops."""
        eager = _context.setting(programs=None, lowered=False, after_break=False, observers=(), in_sandbox=True)
        modes = function_modes.applied()
        with eager, muted(), self._probe, self, modes, self.snapshot.watching(), footprint.watching():
            yield


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: TextIO, is_muted: Callable[[], bool]) -> None:
        self._stream, self._is_muted = stream, is_muted

    def write(self, text: str) -> int:
        return len(text) if self._is_muted() else self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops what this thread prints, logs and warns. Other threads are heard."""
    threads, make_record = {threading.get_ident()}, logging.getLogRecordFactory()
    shows: tuple[Any, Any] = warnings.showwarning, builtins.print

    def is_muted() -> bool:
        return threading.get_ident() in threads

    def record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        made = make_record(*args, **kwargs)
        if is_muted():
            made.levelno = logging.NOTSET - 1  # below the level of every handler
        return made

    def unless_muted(function: Callable[..., object]) -> Any:
        return lambda *args, **kwargs: None if is_muted() else function(*args, **kwargs)

    streams: list[Any] = [stream and _Muted(stream, is_muted) for stream in (sys.stdout, sys.stderr)]
    logging.setLogRecordFactory(record)
    warnings.showwarning, builtins.print = map(unless_muted, shows)
    try:
        with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
            yield
    finally:
        threads.clear()  # The code may have kept one of the streams.
        logging.setLogRecordFactory(make_record)
        warnings.showwarning, builtins.print = shows
