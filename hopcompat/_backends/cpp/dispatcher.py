"""Describes a call of an ATen operator in words, from which `kernels/dispatcher.h` makes it without Python."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from hopcompat import _compat

_WORD, _TENSOR, _SOME, _LIST, _STRING = range(5)
_MOST_VALUES = 32
_FUNCTIONS = """
    torch_call_dispatcher aoti_torch_create_tensor_from_blob aoti_torch_copy_ aoti_torch_delete_tensor_object
    torch_new_list_reserve_size torch_list_push_back torch_new_string_handle _Znwm
"""
# From this release on the interface has all those, and does not print the errors that it returns.
_RELEASE, _MARK = (2, 13), "torch_exception_get_what"
_NUMBERS: dict[str, list[type]] = {"IntType": [int], "SymIntType": [int], "BoolType": [bool], "FloatType": [int, float]}


class Memory(NamedTuple):
    """A tensor at one of the addresses that a call is given."""

    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unsupported(Exception):
    pass


@cache
def _torch_library() -> ctypes.CDLL | None:
    path = next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"), None)
    return None if path is None else ctypes.CDLL(str(path))


def function_address(name: str) -> int:
    """Of a C function in torch, or in a library that torch is linked with. Zero if there is none."""
    return ctypes.cast(getattr(_torch_library(), name, 0), ctypes.c_void_p).value or 0


@cache
def _shim() -> ctypes.Array[ctypes.c_int64] | None:
    if not all(map(function_address, [*(names := _FUNCTIONS.split()), _MARK])):
        return None
    words = [*map(function_address, names), _RELEASE[0] << 56 | _RELEASE[1] << 48]
    return (ctypes.c_int64 * len(words))(*words)


@cache
def _text(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())


def description(
    operator: Any, args: Any, kwargs: Any, given: Mapping[Node, Memory], results: Mapping[int, Memory]
) -> ctypes.Array[ctypes.c_int64] | None:
    """None if the interface cannot take this call. It has no type for a `Scalar`, for instance."""
    if (shim := _shim()) is None or getattr(operator, "namespace", None) != "aten":
        return None
    name, overload, kinds, returns = _compat.signature_of(operator)
    if max(len(kinds), len(returns)) > _MOST_VALUES or any(kind != "Tensor" for kind in map(str, returns)):
        return None
    words = [ctypes.addressof(shim), *map(ctypes.addressof, map(_text, (name, overload))), len(kinds), len(returns)]
    try:
        for kind, value in zip(kinds, _compat.bound_arguments(operator, args, kwargs).values()):
            words += _value(kind, value, given)
        for position in range(len(returns)):
            words += _tensor(results[position]) if position in results else [_WORD, 0]
    except _Unsupported:
        return None
    return (ctypes.c_int64 * len(words))(*words)


def _value(kind: Any, value: object, given: Mapping[Node, Memory]) -> Sequence[int]:
    if isinstance(kind, torch.OptionalType):
        return [_WORD, 0] if value is None else [_SOME, *_value(kind.getElementType(), value, given)]
    if isinstance(kind, torch.ListType) and isinstance(value, (list, tuple)):
        return [_LIST, len(value), *(word for item in value for word in _value(kind.getElementType(), item, given))]
    if type(value) in _NUMBERS.get(kind.kind(), ()):
        return [_WORD, struct.unpack("q", struct.pack("d" if kind.kind() == "FloatType" else "q", value))[0]]
    if isinstance(kind, torch.TensorType) and isinstance(value, Node):
        return _tensor(given[value])
    if isinstance(kind, torch.StringType) and isinstance(value, str):
        return [_STRING, ctypes.addressof(_text(value)), len(value.encode())]
    raise _Unsupported


def _tensor(memory: Memory) -> list[int]:
    name = f"aoti_torch_dtype_{str(memory.dtype).removeprefix('torch.')}"
    if (code := getattr(_torch_library(), name, None)) is None:
        raise _Unsupported
    return [_TENSOR, memory.position, code(), len(memory.shape), *memory.shape, *memory.strides]
