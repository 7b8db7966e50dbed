"""`x[mask]`, as long as what is computed from it ends with a fixed shape: `a[m] = f(b[m])`, `x[m].sum()`.

The selection is traced at its full length. Its other entries hold harmless values, which no result or gradient sees.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._assertions import ensure
from hopcompat._ir.simplify import are_equal
from hopcompat._ir.tracer import map_tensors
from hopcompat._trace.session import Session

# Beside the functions whose operators torch tags as pointwise
_ELEMENTWISE = """
    and bfloat16 bool celu clip contiguous copy detach double dropout elu fill float floordiv full_like gelu half
    hardsigmoid hardswish hardtanh int invert isfinite leaky_relu log_sigmoid long masked_fill mish mod ones_like or
    rand_like randn_like relu6 selu softplus softsign square to truediv type_as xor zero zeros_like
"""
_WITHOUT_SIZE = """
    _version device dim dtype element_size grad_fn is_complex is_cpu is_cuda is_floating_point is_leaf layout ndim
    requires_grad
"""
_ALONG_A_DIM = ("all", "amax", "amin", "any", "argmax", "argmin", "log_softmax", "logsumexp", "mean", "softmax", "sum")
_BY_ROW = (F.linear, torch.gru_cell, torch.lstm_cell, torch.rnn_relu_cell, torch.rnn_tanh_cell)
_NEUTRAL = {"sum": 0, "mean": 0, "any": False, "all": True}


class _Selection(NamedTuple):
    mask: Tensor  # of one dimension
    trailing: int  # how many dimensions follow the selected one

    @property
    def view(self) -> Tensor:
        return self.mask.reshape(-1, *[1] * self.trailing)


class Masks(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._selections: dict[int, tuple[Tensor, _Selection]] = {}  # by the id of the tensor, which is kept alive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[Tensor] = []
        if self._selections:
            map_tensors(tensors.append, (args, kwargs))
        selected = [tensor for tensor in tensors if id(tensor) in self._selections]
        is_lookup = func is Tensor.__getitem__ and not selected and _mask_at(args[1]) is not None
        if not selected and not is_lookup:
            return func(*args, **kwargs)
        if _compat.in_function_forward() or _compat.in_func_transform():
            self._refuse()
        with self._session.handling_selections():
            return self._select(*args) if is_lookup else self._apply(func, args, kwargs, selected)

    def _refuse(self) -> NoReturn:
        self._session.refuse_selection()

    def _noted(self, tensor: Tensor, selection: _Selection) -> Tensor:
        self._selections[id(tensor)] = tensor, selection
        self._session.selections.add(_compat.storage_of(tensor))
        return tensor

    def _select(self, tensor: Tensor, index: object) -> Tensor:
        part, dim, mask = _located(tensor, index)
        selection = _Selection(mask.flatten().clone(), part.dim() - dim - mask.dim())
        return self._noted(_harmless(part.flatten(dim, dim + mask.dim() - 1), selection), selection)

    def _apply(self, func: Any, args: Any, kwargs: Any, selected: list[Tensor]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _WITHOUT_SIZE.split():
            return func(*args, **kwargs)
        selection = self._common(selected)
        if func is Tensor.__setitem__ and selected[0] is args[2] and _mask_at(args[1]) is not None:
            return self._assign(args[0], args[1], args[2], selection)
        if _is_elementwise(name, len(args)) and "out" not in kwargs:
            return self._noted(self._elementwise(func, args, kwargs, selection), selection)
        is_first = bool(args) and args[0] is selected[0]
        if is_first and name in _NEUTRAL and len(args) == 1 and not kwargs:
            kept = torch.where(selection.view, args[0], args[0].new_full((), _NEUTRAL[name]))
            return kept.sum() / selection.view.expand_as(kept).sum() if name == "mean" else func(kept)
        if is_first and name in _ALONG_A_DIM and type(dim := kwargs.get("dim", (*args, None)[1])) is int:
            if dim % args[0].dim() >= args[0].dim() - selection.trailing:
                result = func(_harmless(args[0], selection), *args[1:], **kwargs)
                dropped = args[0].dim() - result.dim()
                return self._noted(result, selection._replace(trailing=selection.trailing - dropped))
        elif is_first and func in _BY_ROW and selection.trailing:
            return self._by_row(func, args, kwargs, selected, selection)
        self._refuse()

    def _common(self, selected: Sequence[Tensor]) -> _Selection:
        first, *others = (self._selections[id(tensor)][1] for tensor in selected)
        for other in others:
            self._require_same(first, other)
        return first

    def _require_same(self, a: _Selection, b: _Selection) -> None:
        if a.trailing != b.trailing or a.mask.shape != b.mask.shape:
            self._refuse()
        if a.mask is not b.mask and not are_equal(self._session.node(a.mask), self._session.node(b.mask)):
            message = "The body pairs the entries that two different masks select. Use `torch.where`."
            ensure((a.mask == b.mask).all(), message)

    def _assign(self, tensor: Tensor, index: object, value: Tensor, selection: _Selection) -> None:
        part, dim, mask = _located(tensor, index)
        self._require_same(selection, _Selection(mask.flatten(), part.dim() - dim - mask.dim()))
        value = value.unflatten(-1 - selection.trailing, mask.shape).to(part.dtype)
        part.copy_(torch.where(mask.reshape(*mask.shape, *[1] * selection.trailing), value, part))

    def _elementwise(self, func: Any, args: Any, kwargs: Any, selection: _Selection) -> Tensor:
        name = func.__name__
        is_in_place = name.endswith("_") != name.endswith("__") or kwargs.get("inplace") or name in _AUGMENTED
        if is_in_place and id(args[0]) not in self._selections:
            self._refuse()

        def operand(tensor: Tensor) -> Tensor:
            if id(tensor) in self._selections:
                is_target = is_in_place and tensor is args[0]
                return tensor.masked_fill_(~selection.view, 1) if is_target else _harmless(tensor, selection)
            if tensor.dim() > selection.trailing and tensor.shape[-1 - selection.trailing] != 1:
                self._refuse()
            return _harmless(_as_operand(tensor, args), selection) if tensor.requires_grad else tensor

        args, kwargs = map_tensors(operand, (args, kwargs))
        return func(*args, **kwargs)

    def _by_row(self, func: Any, args: Any, kwargs: Any, selected: list[Tensor], selection: _Selection) -> Any:
        rows = _compat.pytree.tree_leaves(args[: 1 if func is F.linear else 2])
        if [*map(id, rows)] != [*map(id, selected)]:
            self._refuse()
        args = map_tensors(lambda t: _harmless(t, selection) if id(t) in self._selections else t, args)
        return map_tensors(lambda result: self._noted(result.clone(), selection), func(*args, **kwargs))


_AUGMENTED = {f"__i{name}__" for name in ("add", "and", "div", "floordiv", "mod", "mul", "or", "pow", "sub", "xor")}
_AUGMENTED |= {"__itruediv__"}


def _harmless(tensor: Tensor, selection: _Selection) -> Tensor:
    """With ones in the entries that are not selected. Their gradient is zero, even where it comes back as NaN."""
    return torch.where(selection.view, tensor, torch.ones((), dtype=tensor.dtype, device=tensor.device))


def _as_operand(tensor: Tensor, args: Sequence[object]) -> Tensor:
    """A 0-d tensor has less say in the dtype of a result than the one that it is about to be broadcast to."""
    others = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() and arg.is_floating_point()]
    return tensor.to(torch.result_type(others[0], tensor)) if others and not tensor.dim() else tensor


def _parts(index: object) -> list[Any]:
    return list(index) if type(index) is tuple else [index]


def _mask_at(index: object) -> int | None:
    """The position of the mask in an index whose other parts only make a view."""
    others = [
        (position, part)
        for position, part in enumerate(_parts(index))
        if type(part) not in (int, slice, type(None), type(...))
    ]
    is_mask = len(others) == 1 and isinstance(mask := others[0][1], Tensor) and mask.dtype == torch.bool and mask.dim()
    return others[0][0] if is_mask else None


def _located(tensor: Tensor, index: object) -> tuple[Tensor, int, Tensor]:
    """The view that the index takes without its mask, the dimension of that at which the mask begins, and the mask."""
    parts, position = _parts(index), _mask_at(index)
    assert position is not None
    before, mask, after = parts[:position], parts[position], parts[position + 1 :]
    part = tensor[(*before, *[slice(None)] * mask.dim(), *after)]
    if any(other is ... for other in before):
        dim = part.dim() - mask.dim() - sum(type(other) is not int for other in after)
    else:
        dim = sum(type(other) is not int for other in before)
    if (covered := part.shape[dim : dim + mask.dim()]) != mask.shape:
        raise IndexError(f"The shape of the mask {list(mask.shape)} does not match that of the tensor {list(covered)}.")
    return part, dim, mask.to(part.device)


@functools.cache
def _is_elementwise(name: str, count: int) -> bool:
    """`count` is the number of arguments. With one, `where` searches. With a dim, `max` and `min` reduce."""
    stem = name.strip("_").removeprefix("special_")
    stems = {stem, stem[1:]} if name.startswith(("__i", "__r")) else {stem}
    if stem in ("max", "min") or (stem == "where" and count == 1):
        return False
    return any(stem in _ELEMENTWISE.split() or _is_tagged(getattr(torch.ops.aten, stem, None)) for stem in stems)


def _is_tagged(packet: Any) -> bool:
    overloads: Callable[[], list[str]] = getattr(packet, "overloads", list)
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads())
