"""A Python number whose value only the running loop knows, such as a step counter.

It is a 0-d tensor with Python's arithmetic: 64 bits, true division, and no say in the dtype of a tensor that it meets.
Where Python would raise, or go past 64 bits, the graph checks for that.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._assertions import ensure
from hopcompat._errors import HopCompatError, TraceError, located
from hopcompat._ir.records import Spec, counter_device, is_inexact
from hopcompat._state.numbers import DTYPES, LARGEST, Kind, Traced, as_tensor, home, kind_of, moved
from hopcompat._trace.frames import is_about_to_raise
from hopcompat._trace.rules.indexing import dim_at, refuse_slice
from hopcompat._trace.session import Session, current_session, sizes_may_vary

_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_BITWISE = (operator.and_, operator.or_, operator.xor)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_GROWING = (operator.add, operator.sub, operator.mul, operator.pow)


def named(name: str) -> Callable[[Tensor], object]:
    """What makes a number of its tensor: a `Number` of this name in a trace, and otherwise Python's own."""
    return lambda tensor: Number(tensor, name) if _compat.is_tracing() else tensor.item()


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Number, object], Any]:
    def method(self: Number, other: Any) -> Number | bool:
        if kind_of(other) is None:
            return NotImplemented
        is_bounded = self.least is not None and function in _COMPARISONS and type(other) is int
        if is_bounded and other - (function in (operator.lt, operator.ge)) < self.least:
            return function(self.least, other)
        return self._combine(function, *((other, self) if reflected else (self, other)))

    return method


class Number(Traced):
    """`Number(tensor, name)`, for a 0-d tensor of one of the `DTYPES`. To `isinstance` it is a bool, int or float."""

    __slots__ = ("base", "least", "most", "name", "offset", "refusal")
    __array_ufunc__ = None  # A NumPy scalar on the left leaves the operation to us.

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.tensor, self.name = tensor, name
        self.kind = bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int
        self.base, self.offset = tensor, 0  # It is their sum, so that `x[n : n + 2]` has a known length.
        # Bounds, which are known for the index of some loops and for sums of it and an int
        self.least: int | None = None
        self.most: int | None = None
        self.refusal: HopCompatError | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args, kwargs = with_tensors(func, args, kwargs or {})
        return func(*args, **kwargs)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, reflected=True)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __xor__ = __rxor__ = _binary(operator.xor)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_binary, _COMPARISONS)  # type: ignore[assignment]

    def _combine(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Number:
        kinds = {kind_of(left), kind_of(right)}
        is_float = float in kinds or function is operator.truediv
        is_float |= function is operator.pow and type(right) is int and right < 0
        kind = float if is_float else bool if kinds == {bool} and function in _BITWISE else int
        device = counter_device([value.tensor for value in (left, right) if type(value) is Number])
        a, b = (as_tensor(value, device, kind) for value in (left, right))
        if function in _DIVISIONS and (type(right) is Number or right == 0):
            ensure(b != 0, "division by zero", ZeroDivisionError)
            b = torch.where(b == 0, 1, b)
        if function is operator.pow and kind is int and type(right) is Number:
            ensure(b >= 0, f"An int to the power of a negative `{right.name}` is a float. Make the base a float.")
            b = b.clamp(min=0)
        result = Number(function(a, b), self.name)
        if function in (operator.add, operator.sub) and kind is int and int in (type(left), type(right)):
            shift = (lambda end: function(end, right)) if left is self else functools.partial(function, left)
            ends = [None if end is None else shift(end) for end in (self.least, self.most)]
            result.least, result.most = ends[::-1] if function is operator.sub and right is self else ends
        step = right if left is self else left if function is operator.add else None
        if kind is int and function in (operator.add, operator.sub) and type(step) is int and abs(step) < 2**31:
            result.base, result.offset = self.base, function(self.offset, step)
        elif kind is int and function in _GROWING:
            message = f"An int that is computed from `{self.name}` needs more than 62 bits. Make it a float."
            # An estimate will do, since an int64 has a bit to spare.
            ensure(function(a.float(), b.float()).abs() < float(LARGEST), message)
        elif function is operator.pow:
            message = f"A power that is computed from `{self.name}` is complex, or too large for a float."
            ensure(result.tensor.isfinite() | ~(a + b).isfinite(), message)
        return result

    def __neg__(self) -> Number:
        return Number(-(+self).tensor, self.name)

    def __pos__(self) -> Number:
        return Number(self.tensor.long(), self.name) if self.kind is bool else self

    def __abs__(self) -> Number:
        return Number((+self).tensor.abs(), self.name)

    def __divmod__(self, other: object) -> tuple[Number, Number]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Number, Number]:
        return other // self, other % self

    def __floor__(self) -> Number:
        return self._whole(torch.floor)

    def __ceil__(self) -> Number:
        return self._whole(torch.ceil)

    def __trunc__(self) -> Number:
        return self._whole(torch.trunc)

    def __round__(self, digits: int | None = None) -> Number:
        return self._whole(torch.round) if digits is None else self.refuse("`round` with digits")

    def _whole(self, function: Callable[[Tensor], Tensor]) -> Number:
        if self.kind is not float:
            return +self
        ensure(self.tensor.abs() < LARGEST, f"A float that is computed from `{self.name}` does not fit an int.")
        return Number(function(self.tensor).long(), self.name)

    def __bool__(self) -> bool:
        return (self.least or 0) > 0 or bool(self.tensor)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def __format__(self, _: str) -> str:
        return repr(self) if is_about_to_raise() else self.refuse("a string")

    def __str__(self) -> str:
        return format(self)

    def __index__(self) -> int:
        self.refuse("a size, a `range`, a list index or an option of a torch function")

    def __int__(self) -> int:
        self.refuse("`int()`")

    def __float__(self) -> float:
        return math.nan if is_about_to_raise() else self.refuse("`float()` or a function from outside torch")

    def __hash__(self) -> int:
        self.refuse("a key")

    def refuse(self, purpose: str) -> NoReturn:
        self.refusal = located(
            TraceError,
            f"`{self.name}` is a Python number that is known only when the loop runs, but its value is needed for "
            f"{purpose}.\nIt can do arithmetic, decide an `if` and index a tensor. Write `n * 1.0` for `float(n)`, "
            "`math.trunc(n)` for `int(n)`, `torch.tensor(n).exp()` for `math.exp(n)`, and `torch.stack(items)[n]` for "
            "`items[n]`.",
        )
        if (session := current_session()) is not None:
            session.refusal = session.refusal or self.refusal
        raise self.refusal


# Numbers among the arguments of torch's functions

# The positions at which an int selects one overload, and a tensor another that means something else
OPTIONS = {
    **dict.fromkeys(("max", "min", "histogram", "repeat_interleave", "tensor_split", "randint_like"), (1,)),
    **dict.fromkeys(("to", "new", "set_"), (1,)),
    "sparse_coo_tensor": (0,),
}
# The positions of the arguments that are sizes
_SIZED = {
    **dict.fromkeys(("empty", "eye", "ones", "rand", "randn", "zeros"), range(8)),
    **dict.fromkeys(("expand", "new_empty", "new_ones", "new_zeros", "repeat", "reshape", "view"), range(1, 9)),
    "full": range(1),
    **dict.fromkeys(("new_full", "pad"), range(1, 2)),
}
_PRODUCTS = ("mul", "multiply", "div", "divide", "true_divide", "truediv", "floor_divide", "floordiv", "lerp")
_SUMS = ("add", "sub", "subtract")
# Each with the position of its first argument that can only be a number, unless that has to be named
_TAKE_SCALARS = {
    **dict.fromkeys((*_SUMS, "addcmul", "addcdiv")),
    **dict.fromkeys(("clamp", "clip", "full", "full_like"), 1),
    "new_full": 2,
}
_OF_FRACTIONS = ("div", "divide", "true_divide", "truediv", "rdiv", "rtruediv", "xlogy", "copysign")


class Numbers(TorchFunctionMode):
    """It lies above the other modes, so that they see only tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "").rstrip("_")) in _TAKE_SCALARS:
            args, kwargs = _with_numbers(name, args, kwargs or {})
        return Number.__torch_function__(func, types, args, kwargs)


def item_of(tensor: Tensor) -> Number:
    """What `tensor.item()` gives, for a real tensor of one element."""
    dtype = DTYPES[bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int]
    copy = moved(tensor.detach().reshape(()), home(tensor.device, dtype), dtype).clone()
    return Number(copy, "the result of `.item()`")


def _with_numbers(name: str, args: Sequence[object], kwargs: dict[str, object]) -> tuple[object, object]:
    """Where a function takes only a Python number, torch reads a 0-d tensor with `.item()`."""

    def read(value: object) -> object:
        return item_of(value) if isinstance(value, Tensor) and not value.dim() and not value.is_complex() else value

    is_bounded = name in ("clamp", "clip")  # Its bounds are both tensors or both numbers.
    if is_bounded and not any(type(bound) in (int, float) for bound in (*args[1:], *kwargs.values())):
        return args, kwargs
    first, keys = _TAKE_SCALARS[name] or len(args), ("alpha", "value", "fill_value", "min", "max")
    return (*args[:first], *map(read, args[first:])), {k: read(v) if k in keys else v for k, v in kwargs.items()}


def _leaves(value: Any) -> list[Any]:
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    return [leaf for item in value for leaf in _leaves(item)] if type(value) in (tuple, list) else [value]


def with_tensors(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
    """An equal call without a `Number`."""
    leaves = _leaves([*args, *kwargs.values()])
    numbers = [leaf for leaf in leaves if type(leaf) is Number]
    if not numbers:
        return func, args, kwargs
    session = current_session()
    if session is not None and any(session.refusal is number.refusal for number in numbers):
        session.refusal = None  # torch's argument parser only tried whether it is an int.
    name = getattr(func, "__name__", "")
    if name in ("__getitem__", "__setitem__"):
        return func, (*_indexed(args[0], args[1]), *(_beside(args[:1], value) for value in args[2:])), kwargs
    if name in _SIZED and session is not None and sizes_may_vary():
        args = [_as_sizes(session, arg) if i in _SIZED[name] else arg for i, arg in enumerate(args)]
        if not any(type(leaf) is Number for leaf in _leaves([*args, *kwargs.values()])):
            return func, args, kwargs
    if name == "arange" and session is not None and sizes_may_vary() and len(args) < 3:
        return functools.partial(_arange, session), args, kwargs
    if name in _FACTORIES:
        return _FACTORIES[name], args, kwargs
    for position in OPTIONS.get(name, ()):
        if position < len(args) and type(args[position]) is Number:
            args[position].refuse(f"an option of `{name}`")
    stem = name.strip("_")
    factor = next((key for key in ("alpha", "value") if type(kwargs.get(key)) is Number), None)
    if factor is not None and stem in (*_SUMS, "addcmul", "addcdiv") and len(args) > 1:
        rest = {key: value for key, value in kwargs.items() if key != factor}
        return with_tensors(func, (args[0], args[1] * kwargs[factor], *args[2:]), rest)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if name in ("select", "narrow"):
        return func, _beside([], tuple(args)), {key: _beside([], value) for key, value in kwargs.items()}
    device = counter_device(tensors) if tensors else torch.get_default_device()
    tensors = tensors[1:] if func is torch.where else tensors[:1] + tensors[2:] if name == "where" else tensors
    if stem in ("clamp", "clip"):  # Its bounds are both tensors or both numbers.
        leaves = [Number(as_tensor(v, device), "") if kind_of(v) else v for v in (*args, *kwargs.values())]
        args, kwargs = leaves[: len(args)], dict(zip(kwargs, leaves[len(args) :]))
    if stem in ("pow", "ipow") and tensors and args[-1] is numbers[0] and _are_whole(tensors[0], numbers[0]):
        ensure(numbers[0].tensor >= 0, "Integers to negative integer powers are not allowed.", RuntimeError)
    dtype = _operand_dtype(stem, tensors, kwargs)
    if tensors and args and tensors[0] is args[0] and _keeps_all_digits(name, args[0]) and "out" not in kwargs:
        func, dtype = functools.partial(_in_float32, func), torch.float32
    elif stem in ("rdiv", "rtruediv"):
        return with_tensors(Tensor.mul, (args[0].reciprocal(), *args[1:]), kwargs)

    def operand(value: Any) -> Any:
        return _beside(tensors, value, device, dtype)

    return func, operand(tuple(args)), {key: operand(value) for key, value in kwargs.items()}


def _as_sizes(session: Session, value: object) -> object:
    if type(value) in (tuple, list):
        return [_as_sizes(session, item) for item in value]  # type: ignore[attr-defined]
    if type(value) is not Number or value.kind is not int:
        return value
    ensure(value.tensor >= 0, f"`{value.name}` is negative, and is used as a size.")
    return session.size_of(value.tensor.clamp(min=0), value.most)


def _arange(session: Session, *bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    start, stop = bounds if len(bounds) == 2 else (0, bounds[0])
    for bound in bounds:
        if kind_of(bound) is not int:
            next(number for number in bounds if type(number) is Number).refuse("`torch.arange` with fractions")
    part: Any = slice(start, stop)
    length: Any = max(part.stop.offset - part.start.offset, 0) if _has_one_length(part) else stop - start
    length = _as_sizes(session, length)
    return (torch.arange(length, **options) + start).to(dtype or torch.int64)


def _are_whole(tensor: Tensor, number: Number) -> bool:
    return number.kind is int and not is_inexact(Spec.of(tensor))


def _operand_dtype(stem: str, tensors: Sequence[Tensor], options: dict[str, Any]) -> torch.dtype | None:
    """The dtype that a function computes in, where that is not the one that its arguments promote to."""
    if stem == "float_power":
        return torch.float64
    gives_fractions = stem.startswith("special") or (stem in _OF_FRACTIONS and not options.get("rounding_mode"))
    are_whole = not any(is_inexact(Spec.of(tensor)) for tensor in tensors)
    return torch.get_default_dtype() if gives_fractions and are_whole else None


def _keeps_all_digits(name: str, tensor: Tensor) -> bool:
    """Whether the kernel takes a Python number in float32, where it would round a tensor to 16 bits first."""
    if tensor.dtype not in (torch.float16, torch.bfloat16):
        return False
    stem = name.strip("_").removeprefix("i")
    return stem in (*_PRODUCTS, "rmul") or (stem in (*_SUMS, "radd", "rsub") and not tensor.is_cpu)


def _in_float32(func: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    wide = tensor.float()
    result = func(wide, *[arg.float() if isinstance(arg, Tensor) else arg for arg in args], **kwargs)
    return tensor.copy_(result) if result is wide else result.to(tensor.dtype)


def _beside(
    tensors: Sequence[Tensor], value: Any, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Any:
    """A 0-d tensor of the dtype that torch gives a Python number which meets `tensors`."""
    if type(value) in (tuple, list):
        return type(value)(_beside(tensors, item, device, dtype) for item in value)
    if type(value) is not Number:
        return value
    if dtype is None:
        dtype = torch.result_type(tensors[0], value.kind(1)) if tensors else _default_dtype(value.kind)
        if tensors and dtype == tensors[0].dtype and tensors[0].dim() and dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.float32)  # The kernel computes in that.
    return moved(value.tensor, device or (tensors[0] if tensors else value.tensor).device, dtype)


def _default_dtype(kind: Kind | None) -> torch.dtype:
    return torch.get_default_dtype() if kind is float or kind is None else DTYPES[kind]


def _indexed(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    parts = list(index) if type(index) is tuple else [index]
    for position, part in enumerate(parts):
        if type(part) is Number:
            parts[position] = part.tensor
        elif type(part) is list and Number in map(type, part):
            parts[position] = _from_data(part, device=tensor.device)
        elif (
            type(part) is slice
            and Number in map(type, _leaves(part))
            and not _has_one_length(part)
            and sizes_may_vary()
        ):
            parts[position] = slice(*[(+bound).tensor if type(bound) is Number else bound for bound in _leaves(part)])
        elif type(part) is slice and Number in map(type, _leaves(part)):
            tensor, parts[position] = _narrowed(tensor, dim_at(tensor, parts, position), part), slice(None)
    return tensor, tuple(parts)


def _has_one_length(part: slice) -> bool:
    return type(part.start) is type(part.stop) is Number and part.start.base is part.stop.base and part.step is None


def _narrowed(tensor: Tensor, dim: int, part: slice) -> Tensor:
    start, stop = part.start, part.stop
    if not _has_one_length(part):
        refuse_slice()
    message = f"A slice that starts at `{start.name}` reaches outside its tensor, which would change its length."
    ensure((start.tensor >= 0) & (stop.tensor <= tensor.shape[dim]), message)
    length = max(stop.offset - start.offset, 0)
    return tensor.narrow(dim, start.tensor.clamp(0, tensor.shape[dim] - length), length)


def _from_data(data: Any, dtype: torch.dtype | None = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    leaves = _leaves(data)
    kinds = set(map(kind_of, leaves))
    dtype = dtype or _default_dtype(float if float in kinds else int if int in kinds else bool)
    device = torch.get_default_device() if device is None else torch.device(device)

    def build(item: Any) -> Tensor:
        if type(item) in (tuple, list):
            return torch.stack([build(inner) for inner in item])
        return moved(item if isinstance(item, Tensor) else as_tensor(item, device), device, dtype).clone()

    return build(data).requires_grad_(requires_grad)


def _full(size: Sequence[int], fill_value: Number, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _filled(torch.empty(size, dtype=dtype or _default_dtype(fill_value.kind), **options), fill_value)


def _filled(tensor: Tensor, number: Number) -> Tensor:
    return tensor.fill_(moved(number.tensor, tensor.device, tensor.dtype))


def _like(tensor: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device, **options}


_FACTORIES: dict[str, Callable[..., Tensor]] = {
    "tensor": _from_data,
    "as_tensor": _from_data,
    "asarray": _from_data,
    "scalar_tensor": lambda s, dtype=None, **options: _from_data(s, dtype or torch.get_default_dtype(), **options),
    "new_tensor": lambda tensor, data, **options: _from_data(data, **_like(tensor, options)),
    "full": _full,
    "new_full": lambda tensor, size, fill_value, **options: _full(size, fill_value, **_like(tensor, options)),
    "full_like": lambda input, fill_value, **options: _filled(torch.empty_like(input, **options), fill_value),
}
