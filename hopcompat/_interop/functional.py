"""Modules with their state passed in and out: `functionalize`, and the decorators for torch's own operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._backends.copies import fresh
from hopcompat._compat import pytree
from hopcompat._errors import ArgumentError, StateError, describe, fail
from hopcompat._operators import values
from hopcompat._results import same_type

T = TypeVar("T")
State = dict[str, Tensor]


class _Modules:
    """The parameters and buffers of some modules. A tensor with two names goes by the first."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        for module in modules.values():
            if not isinstance(module, nn.Module):
                fail(
                    ArgumentError,
                    f"Expected a module, but got a {describe(module)}. Pass the modules that hold the state.",
                )
        self._modules = modules

    def _places(self) -> list[tuple[str, dict[str, Any], str]]:
        places, names = [], {}  # type: ignore[var-annotated]
        for root, module in self._modules.items():
            for prefix, inner in module.named_modules(prefix=root):
                for table in (_compat.parameters_of(inner), _compat.buffers_of(inner)):
                    for key, tensor in table.items():
                        if tensor is not None:
                            places.append((names.setdefault(tensor, f"{prefix}.{key}" if prefix else key), table, key))
        return places

    def state(self) -> State:
        return {name: table[key] for name, table, key in self._places()}

    def run(self, state: State, function: Callable[[], T], inputs: Any) -> tuple[T, State]:
        """`function()` while the modules hold copies of `state`, and what they hold afterwards."""
        compiling = torch.compiler.is_dynamo_compiling()
        places = self._places()
        originals = [table[key] for _, table, key in places]
        self._check(state)
        copies = {name: tensor.clone() for name, tensor in state.items()}
        if not compiling and _compat.in_func_transform():
            copies = _batched_like(copies, (state, inputs))
        if compiling:
            from hopcompat._interop import dynamo_effects

            dynamo_effects.watch()
        try:
            for name, table, key in places:
                table[key] = copies[name]
            with contextlib.nullcontext() if compiling else _right_batch_norm(state):
                result = function()
            new = {name: table[key] for name, table, key in places[::-1]}
        finally:
            for (_, table, key), original in zip(places, originals):
                table[key] = original
        if compiling and (assigned := dynamo_effects.undo()):
            fail(StateError, f"The body assigns `{assigned[0].name}`, which is no parameter or buffer of its modules.")
        return result, {name: new[name] for name in state}

    def write_back(self, state: State) -> None:
        self._check(state)
        for name, tensor in self.state().items():
            # Backward may still need the parameters, whose values are as they were unless the module wrote them.
            quiet = not torch.compiler.is_compiling() and not tensor.is_inference()
            with torch.no_grad(), _compat.preserve_version(tensor) if quiet else contextlib.nullcontext():
                tensor.copy_(state[name])

    def _check(self, state: Any) -> None:
        own = self.state()
        if not isinstance(state, dict):
            fail(ArgumentError, f"The first argument must be what `.state()` returned, but it is a {describe(state)}.")
        names = [name for name in {**own, **state} if not same_type(own.get(name), state.get(name))]
        if names:
            rows = [
                f"  `{n}`: the module has {describe(own.get(n))}, the state {describe(state.get(n))}\n" for n in names
            ]
            fail(ArgumentError, f"The state does not fit the module.\n{''.join(rows)}Start from `.state()`.")


def _batched_like(copies: State, inputs: Any) -> State:
    """Under `vmap`, a buffer can take a batched update only if it is batched itself."""
    tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    zero: Any = sum(tensor.new_zeros((), dtype=torch.int64) for tensor in tensors)
    return {name: tensor + zero.to(tensor.dtype) for name, tensor in copies.items()}


def _right_batch_norm(state: State) -> Any:
    if not any(tensor.device.type == "xla" for tensor in state.values()):
        return contextlib.nullcontext()
    from hopcompat._backends.xla_rewrites import RightBatchNorm

    return RightBatchNorm()


class Functional:
    """What `functionalize` returns."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._modules = _Modules({"": module})

    def __call__(self, state: State, *args: Any, **kwargs: Any) -> tuple[Any, State]:
        return self._modules.run(state, lambda: self._module(*args, **kwargs), (args, kwargs))

    def state(self) -> State:
        """The module's own parameters and buffers, by name."""
        return self._modules.state()

    def write_back(self, state: State) -> None:
        """Copy `state` into the module."""
        self._modules.write_back(state)


def functionalize(module: nn.Module) -> Functional:
    """A form of `module` that changes neither it nor the state that it is given::

        f = functionalize(module)
        output, state = f(f.state(), x)
        f.write_back(state)

    It works under `torch.func.grad` and `torch.func.vmap`.
    """
    return Functional(module)


class _Body:
    def __init__(self, modules: _Modules, function: Callable[..., Any]) -> None:
        values.check_callable(function, "The body")
        self._modules = modules
        self._function = function

    def state(self) -> Any:
        """An opaque pytree, to pass as the first carry."""
        return self._encode(self._modules.state())

    def write_back(self, state: Any) -> None:
        """Copy the state that the loop returned into the modules."""
        self._modules.write_back(self._decode(state))

    def _run(self, state: Any, *args: Any) -> tuple[Any, Any]:
        result, new = self._modules.run(self._decode(state), lambda: self._function(*args), args)
        encoded = self._encode(new)
        if any([old.device.type == "xla" for old in state]):
            # torch_xla's scan wants a derivative for every carry.
            encoded = tuple([torch.where(t.new_ones((), dtype=torch.bool), t, old) for t, old in zip(encoded, state)])
        # The stock operators refuse a result that aliases anything.
        return encoded, pytree.tree_map_only(Tensor, fresh, result)

    def _encode(self, state: State) -> tuple[Tensor, ...]:
        return tuple([fresh(_as_floats(t) if _needs_floats(t) else t) for t in state.values()])

    def _decode(self, state: Any) -> State:
        own = self._modules.state()
        if not isinstance(state, (tuple, list)) or len(state) != len(own):
            fail(ArgumentError, f"The first carry must be what `.state()` returned, but it is a {describe(state)}.")
        pairs = zip(own.items(), state)
        return {name: _from_floats(t, like.dtype) if _needs_floats(like) else t for (name, like), t in pairs}


class WhileBody(_Body):
    def state(self) -> Any:
        if any([tensor.device.type == "xla" for tensor in self._modules.state().values()]):
            fail(
                ArgumentError,
                "torch_xla's `while_loop` matches parameters by position, so it cannot take a module's state.\n"
                "Use `hopcompat.while_loop` with the undecorated body.",
            )
        return super().state()

    def __call__(self, state: Any, *carry: Any) -> tuple[Any, ...]:
        state, result = self._run(state, *carry)
        return (state, *result) if isinstance(result, (tuple, list)) else (state, result)


class ScanBody(_Body):
    def __call__(self, carry: tuple[Any, Any], x: Any) -> tuple[tuple[Any, Any], Any]:
        state, (new, y) = self._run(carry[0], carry[1], x)
        return (state, new), y


def while_body(*modules: nn.Module) -> Callable[[Callable[..., Any]], WhileBody]:
    """Make a body that writes to `modules` fit for `torch.while_loop`. It gains their state as its first carry::

        state, i, x = torch.while_loop(lambda state, i, x: i > 0, body, (body.state(), i, x))
        body.write_back(state)

    Use it as a decorator.
    """
    return partial(WhileBody, _numbered(modules))


def scan_body(*modules: nn.Module) -> Callable[[Callable[..., Any]], ScanBody]:
    """Make a step that writes to `modules` fit for torch's or torch_xla's `scan`. Its carry becomes a pair::

        (state, h), ys = scan(step, (step.state(), h), xs)
        step.write_back(state)

    Use it as a decorator.
    """
    return partial(ScanBody, _numbered(modules))


def _numbered(modules: Sequence[nn.Module]) -> _Modules:
    return _Modules({str(number): module for number, module in enumerate(modules)})


def _needs_floats(tensor: Tensor) -> bool:
    """torch_xla's `scan` takes no integer carry."""
    return tensor.device.type == "xla" and not (tensor.is_floating_point() or tensor.is_complex())


def _as_floats(tensor: Tensor) -> Tensor:
    """Three digits in base 2**22, each of which float32 holds exactly."""
    number = tensor.long()
    return torch.stack([number & (2**22 - 1), (number >> 22) & (2**22 - 1), number >> 44]).float()


def _from_floats(digits: Tensor, dtype: torch.dtype) -> Tensor:
    low, middle, high = digits.long().unbind()
    return (low + middle * 2**22 + high * 2**44).to(dtype)
