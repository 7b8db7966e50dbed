"""Calls the compiled code."""

from __future__ import annotations

import ctypes
import math
import mmap
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import starmap

import sympy
import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._backends.cpp.calls import BoundCall, bound
from hopcompat._backends.cpp.code import Code
from hopcompat._backends.cpp.dispatcher import function_address
from hopcompat._backends.cpp.values import View
from hopcompat._ir.layouts import dense_strides

# The code lets go of the GIL itself. With this kind of function, an exception that it leaves in Python is raised.
_ENTRY = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.py_object)
_CPU = torch.device("cpu")
# From this many bytes on, a result asks for huge pages.
_HUGE = 2**22


_Type = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # with the shape and the strides
_address = Tensor.data_ptr


@dataclass(slots=True)
class _Sized:
    """What follows from the values of the symbols."""

    words: list[int]
    operands: list[_Type]
    results: list[_Type]
    calls: list[Callable[[int, dict[BoundCall, object]], None]]
    descriptions: ctypes.Array[ctypes.c_size_t]  # of the calls that need no Python
    empty: Callable[..., Tensor]
    are_plain: Callable[..., bool] | None = None  # whether operands are like the latest that needed no copy


class Compiled:
    """A graph as machine code. It keeps nothing from call to call, so threads may share it."""

    def __init__(
        self,
        library: ctypes.CDLL,
        code: Code,
        symbols: Sequence[sympy.Symbol],
        operands: list[View],
        results: list[View],
    ) -> None:
        self._entry, self._errors = _ENTRY(("run", library)), code.errors
        self._pack = struct.Struct(f"{6 + len(code.dims.given) + len(operands) + len(results)}q").pack
        self.torch_calls = list(dict.fromkeys(str(call.node.target) for call in code.calls))
        dims, calls = code.dims, code.calls

        @lru_cache(maxsize=256)
        def sized(*sizes: int) -> _Sized:
            known = dims.values(symbols, sizes)

            def type_of(view: View) -> _Type:
                shape = tuple(n if isinstance(n, int) else int(n.xreplace(known)) for n in view.shape)
                return shape, dense_strides(shape, tuple(range(len(shape)))), view.dtype

            given, types = dict(zip(symbols, sizes)), [*map(type_of, results)]
            bound_calls = [bound(call, given) for call in calls]
            described = [getattr(call, "description", None) for call in bound_calls]
            table = (ctypes.c_size_t * len(calls))(*(ctypes.addressof(words) if words else 0 for words in described))
            words = [*_openmp(), ctypes.addressof(table), *(int(known[symbol]) for symbol in dims.given.values())]
            is_huge = any(math.prod(shape) * dtype.itemsize >= _HUGE for shape, _, dtype in types)
            empty = _on_huge_pages if is_huge and sys.platform == "linux" else _compat.empty_on_cpu
            return _Sized(words, [*map(type_of, operands)], types, bound_calls, table, empty)

        self._sized = sized

    def __call__(self, operands: Sequence[Tensor], sizes: Sequence[int], trip_limit: int = -1) -> list[Tensor]:
        """A while loop that ends the graph stops after `trip_limit` trips, unless that is negative."""
        sized = self._sized(*sizes)
        if sized.are_plain is None or not sized.are_plain(*operands):
            given, operands = operands, [_plain(x, *like) for x, like in zip(operands, sized.operands, strict=True)]
            if given and all(map(operator.is_, given, operands)) and all(map(_compat.is_ordinary, given)):
                sized.are_plain = _compat.check_like(given)
        results = [*starmap(sized.empty, sized.results)]
        words = trip_limit, torch.get_num_threads(), *sized.words
        addresses = [*map(_address, operands)]
        if 0 in addresses:  # Its memory has been freed, as that of a sharded parameter is.
            operands = [_plain(x, *like) for x, like in zip(operands, sized.operands)]
            addresses = [*map(_address, operands)]
        packed = self._pack(*words, *addresses, *map(_address, results))
        if calls := sized.calls:
            kept: dict[BoundCall, object] = {}
            with _compat.disable_autocast():
                status = self._entry(packed, lambda number, where: calls[number](where, kept))
        else:
            status = self._entry(packed, None)
        if status:
            error, message = self._errors[status - 1]
            raise error(message)
        return results


def _plain(tensor: Tensor, shape: tuple[int, ...], _: object, dtype: torch.dtype) -> Tensor:
    """The code reads raw memory, so a wrong tensor must not get there."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise RuntimeError(f"Code for {dtype}{list(shape)} got {tensor.dtype}{list(tensor.shape)} on {tensor.device}.")
    if tensor.layout != torch.strided:
        return tensor.to_dense().contiguous()
    if tensor.is_neg() or tensor.is_conj() or not tensor.is_contiguous() or not tensor.data_ptr():
        return torch.empty(shape, dtype=dtype, device=_CPU).copy_(tensor.detach())
    return tensor


def _on_huge_pages(*like: object) -> Tensor:
    """As NumPy does. Filling a long scan's outputs is otherwise mostly page faults."""
    tensor: Tensor = _compat.empty_on_cpu(*like)
    if tensor.nbytes >= _HUGE:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(start, tensor.data_ptr() + tensor.nbytes - start, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


@cache
def _openmp() -> list[int]:
    """The functions of `Threads`, from the runtime that torch is linked with. Zeros if it has none."""
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    return [*map(function_address, names)]
