"""Tensors and operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hopcompat._compat.names import private


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor has none.
        return 0


def note_versions(tensors: list[Tensor], versions: list[int]) -> None:
    """Extend `versions` to the length of `tensors`. This runs on every eager step."""
    versions.extend(map(version, tensors[len(versions) :]))


def storage_of(tensor: Tensor) -> int:
    """A number that two live tensors share exactly when they are views of the same memory."""
    try:
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
    except NotImplementedError:
        if not is_func_wrapper(tensor):
            raise
    return storage_of(func_unwrapped(tensor))


def tracked_layer(tensor: Tensor) -> Tensor:
    """`tensor`, or what `torch.func` wrapped in it if only that requires grad."""
    layer = tensor
    while not layer.requires_grad and is_func_wrapper(layer):
        layer = torch._C._functorch.get_unwrapped(layer)
    return layer if layer.requires_grad else tensor


def base_of(tensor: Tensor) -> Tensor:
    """What autograd takes it to be a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def requires_grad(tensor: Tensor) -> bool:
    """For autograd, or for any `torch.func` transform around."""
    return tracked_layer(tensor).requires_grad


def check_like(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in C++, for tensors with the types, shapes, strides and flags of these. It holds none of them."""
    return private("TensorGuards")(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is neither a subclass nor a wrapper, and lies in the memory of the host or of a GPU."""
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and (tensor.is_cpu or tensor.is_cuda) and not is_func_wrapper(tensor)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, (private("FakeTensor"), private("FunctionalTensor")))


def inner_fake(functional: Any) -> Tensor:
    return torch._from_functional_tensor(functional.elem)


def is_func_wrapper(tensor: Tensor) -> bool:
    """Whether `torch.func.grad` or `vmap` made this tensor."""
    functorch = torch._C._functorch
    return functorch.is_gradtrackingtensor(tensor) or functorch.is_batchedtensor(tensor)


def func_unwrapped(tensor: Tensor) -> Tensor:
    while is_func_wrapper(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator's schema says it writes."""
    values = bound_arguments(operator, args, kwargs)
    written = [values[a.name] for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in private("pytree").tree_leaves(written) if isinstance(leaf, Tensor)]


def bound_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with defaults."""
    arguments = operator._schema.arguments
    return {a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value) for i, a in enumerate(arguments)}


def signature_of(operator: Any) -> tuple[str, str, list[Any], list[Any]]:
    """Its name and overload, and the types of its arguments and of its results."""
    schema = operator._schema
    return schema.name, schema.overload_name, [a.real_type for a in schema.arguments], [r.type for r in schema.returns]


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def assert_async(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def attention_math(*args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def inside_xla_wrapper(tensor: Tensor) -> Tensor:
    """Autograd hands out a saved XLA result as a new wrapper, around what the modes make of the tensor inside."""
    is_wrapper = type(tensor) is Tensor and torch._is_functional_tensor(tensor)
    return torch._from_functional_tensor(tensor) if is_wrapper else tensor
