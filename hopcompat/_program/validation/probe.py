"""Watches each operator of a run that validation makes, and stops the run before it leaves a mark."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._ir.host_calls import may_repeat
from hopcompat._state.footprint import unwatched
from hopcompat._trace.randomness.generator import default_generators

aten = torch.ops.aten

_SECONDS_OF_A_CALL = 5e-5  # what Python adds to a kernel
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# How far noise moves a number: some tens of rounding errors, or a few where these are large
_NOISE = {torch.float64: 2.0**-44, torch.float32: 2.0**-18, torch.float16: 2.0**-8, torch.bfloat16: 2.0**-6}
_NOISE |= {torch.complex128: _NOISE[torch.float64], torch.complex64: _NOISE[torch.float32]}


class Inconclusive(BaseException):
    """The run cannot go on, which says nothing about the program. No handler in a body catches it."""


class ForeignWrite(BaseException):
    """The run was about to write to memory that it does not own."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = _compat.storage_of(tensor)


@dataclass
class _Budget:
    """The time that is left. Only calls use it up, so that a busy machine or a garbage collection does not."""

    seconds: float


class Probe(_compat.TorchDispatchMode):  # type: ignore[misc, name-defined]
    """It lets a run write only to its own memory, follows random draws to what depends on them, and can add noise."""

    def __init__(self, seconds: float, noise: tuple[torch.Generator, int] | None = None) -> None:
        super().__init__()
        self._seconds, self._noise = seconds, noise
        self._budget = _Budget(seconds)
        self._own: set[int] = set()
        self._drawn: set[int] = set()
        self._generators: dict[torch.Generator, Tensor] = {}  # with the state of each before the first draw
        self._has_drawn = self._branched_on_draw = False

    def with_noise(self, seed: int, sign: int) -> Probe:
        return Probe(self._seconds, (torch.Generator().manual_seed(seed), sign))

    def own(self, tensor: Tensor) -> Tensor:
        self._own.add(_compat.storage_of(tensor))
        return tensor

    def owns(self, tensor: Tensor) -> bool:
        return _compat.storage_of(tensor) in self._own

    def mark_drawn(self, tensor: Tensor) -> None:
        self._drawn.add(_compat.storage_of(tensor))

    def is_drawn(self, value: object) -> bool:
        """Whether it may depend on a random draw. A value that is missing may be so because of one."""
        if not isinstance(value, Tensor):
            return self._has_drawn
        return self._branched_on_draw or _compat.storage_of(value) in self._drawn

    def another(self) -> Probe:
        """A probe for a second run, within the same time."""
        other = Probe(self._seconds)
        other._budget = self._budget
        return other

    def save_generators(self, generators: Iterable[torch.Generator]) -> None:
        self._generators = {**{generator: generator.get_state() for generator in generators}, **self._generators}

    @contextlib.contextmanager
    def restoring_generators(self) -> Iterator[None]:
        """Only those that the run has used, since another thread may be drawing from the others."""
        try:
            yield
        finally:
            for generator, state in reversed(self._generators.items()):
                generator.set_state(state)
            self._generators = {}

    @unwatched
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._budget.seconds < 0 or not may_repeat(func):
            raise Inconclusive(str(func))
        with _compat.disable_torch_function():
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Sequence[object], kwargs: dict[str, Any]) -> object:
        written = _written(func, args, kwargs)
        for tensor in written:
            if not self.owns(tensor):
                raise ForeignWrite(tensor)
        given = {_compat.storage_of(tensor) for tensor in _tensors([*args, *kwargs.values()])}
        is_drawn = self._note_draw(func, args, kwargs) or not given.isdisjoint(self._drawn)
        if self._noise is not None and not func.is_view and torch.Tag.inplace_view not in func.tags:
            perturb = functools.partial(self._perturbed, written)
            args, kwargs = _compat.pytree.tree_map_only(Tensor, perturb, (args, kwargs))
        start = time.thread_time()
        result = func(*args, **kwargs)
        self._budget.seconds -= time.thread_time() - start + _SECONDS_OF_A_CALL
        if func.overloadpacket.__name__ in _UNINITIALIZED:
            result.fill_(0 if self._noise is None else torch.nan if result.is_floating_point() else 1)
        made = {_compat.storage_of(tensor) for tensor in _tensors([result])}
        made -= set() if func is aten.lift_fresh.default else given
        self._own |= made
        self._drawn -= made
        if is_drawn:
            self._drawn |= made | set(map(_compat.storage_of, written))
            self._has_drawn = True
            self._branched_on_draw |= isinstance(result, (int, float, complex))
        return result

    def _note_draw(self, func: Any, args: Sequence[object], kwargs: dict[str, Any]) -> bool:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return False
        arguments = _compat.bound_arguments(func, tuple(args), kwargs)
        if arguments.get("dropout_p") == 0 or arguments.get("train") is False:
            return False
        generator = arguments.get("generator")
        self.save_generators(default_generators() if generator is None else [generator])
        return True

    def _perturbed(self, written: list[Tensor], tensor: Tensor) -> Tensor:
        assert self._noise is not None
        if tensor.dtype not in _NOISE or tensor.layout != torch.strided or any(tensor is t for t in written):
            return tensor
        generator, sign = self._noise
        level = _NOISE[torch.bfloat16 if tensor.dtype == torch.float32 and _rounds_products(tensor) else tensor.dtype]
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
        factors = (1 + sign * level * noise).to(tensor.dtype).to(tensor.device)
        return torch.mul(tensor, factors, out=torch.empty_like(tensor))


def _rounds_products(tensor: Tensor) -> bool:
    """Whether products of float32 may be taken in fewer bits on this tensor's device."""
    backends: Any = torch.backends
    return (backends.cuda if tensor.is_cuda else backends.mkldnn).matmul.fp32_precision in ("tf32", "bf16")


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


def _written(func: Any, args: Sequence[object], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose memory a call writes. The schemas of the norms hide that they write their statistics."""
    if _compat.is_mutable(func):
        is_about_shape = torch.Tag.inplace_view in func.tags and "resize" not in str(func)
        return [] if is_about_shape else _compat.written_arguments(func, tuple(args), kwargs)
    if "_norm" not in func.__name__ or "functional" in func.__name__ or "backward" in func.__name__:
        return []
    arguments = _compat.bound_arguments(func, tuple(args), kwargs)
    updates = arguments.get("training") or arguments.get("use_input_stats") or "update_stats" in func.__name__
    return [*_tensors(map(arguments.get, ("running_mean", "running_var")))] if updates else []
