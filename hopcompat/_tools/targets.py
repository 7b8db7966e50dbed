"""Runs a copy of a module on one target, and collects all that can be compared."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hopcompat import _compat, _context, _requirements, _trees
from hopcompat._compile import compile
from hopcompat._errors import ArgumentError, fail
from hopcompat._interop.export import export
from hopcompat._state.snapshot import Snapshot
from hopcompat._trees import leaf_names

TARGETS = ("lowered", "compile", "export", "cuda", "xla", "hopcompat.compile")
REFERENCE = "eager"


@dataclass
class Outcome:
    buffers: dict[str, Any]
    outputs: dict[str, Any]
    gradients: dict[str, Any] | None
    draws: bool


def absence(target: str) -> str:
    """Why the target is not here, or ""."""
    if target == "cuda" and not torch.cuda.is_available():
        return "torch sees no CUDA device."
    if target == "xla" and importlib.util.find_spec("torch_xla") is None:
        return "torch_xla is not installed. Run `pip install '.[xla]'` in hopcompat's checkout."
    return ""


def run(module: nn.Module, args: Any, kwargs: Any, target: str, grad: bool) -> Outcome:
    if target == "xla":
        _requirements.torch_xla()
    device = target if target in ("cuda", "xla") else "cpu"
    model = _copy(module).to(device)
    args, kwargs = _trees.map_tensors(
        lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad), (tuple(args), kwargs)
    )
    grad = grad and target != "export"  # That backward is torch's own.
    with _private_randomness(device), _compat.full_precision(device), torch.set_grad_enabled(grad):
        before = torch.get_rng_state()
        function: Any = model
        if target == "export":
            function = model = export(model, args, kwargs).module()
        elif target in ("compile", "hopcompat.compile"):
            _requirements.cpp_compiler()
            function = _compiled(model, torch.compile if target == "compile" else compile)
        with _context.setting(lowered=target != REFERENCE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* runs uncompiled")  # That is about speed.
            result = function(*args, **kwargs)
        outputs = dict(zip(leaf_names(result, "output"), _trees.leaves(result)))
        given = dict(zip(leaf_names(args, "args") + leaf_names(kwargs, "kwargs"), _trees.leaves((args, kwargs))))
        draws = not torch.equal(before, torch.get_rng_state())
        gradients = _gradients(outputs, {**dict(model.named_parameters()), **given}) if grad else None
    state = dict((*model.named_buffers(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)))
    if device == "xla":
        _requirements.torch_xla().sync()
    on_cpu = _trees.map_tensors(lambda t: t.detach().cpu(), (state, {**outputs, **given}, gradients))
    return Outcome(on_cpu[0], on_cpu[1], on_cpu[2], draws)


def _copy(module: nn.Module) -> nn.Module:
    # `deepcopy` refuses a tensor that is no leaf, such as the weight that `weight_norm` leaves behind.
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in Snapshot([module]).tensors if not t.is_leaf}
    twin = copy.deepcopy(module, memo)
    own = {id(inner) for inner in module.modules()}
    for name, inner in twin.named_modules():
        for key, value in vars(inner).items():
            cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
            if any(id(held) in own for held in cells):
                fail(
                    ArgumentError,
                    f"`{name}.{key}` is a function that closes over the module, so a copy would run the original.\n"
                    "Make it a method, or define it inside `forward`.",
                )
    return twin


def _compiled(model: nn.Module, compiler: Callable[[Any], Callable[..., object]]) -> Callable[..., object]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # Dynamo keeps what it compiles on the code object. One of our own stays out of the user's cache and its limit.
    return compiler(types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__))


def _gradients(outputs: dict[str, Any], candidates: dict[str, Any]) -> dict[str, Tensor]:
    """The gradients under a random cotangent, which is the same on every target."""
    leaves = {name: leaf for name, leaf in candidates.items() if isinstance(leaf, Tensor) and leaf.requires_grad}
    terms = []
    for seed, output in enumerate(outputs.values()):
        if isinstance(output, Tensor) and output.requires_grad:
            weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
            terms.append((output * weights.to(output.device)).sum().real)
    found = torch.autograd.grad(terms, list(leaves.values()), allow_unused=True) if terms and leaves else ()
    given = dict(zip(leaves, found))
    return {
        f"{name}.grad": torch.zeros_like(t) if given.get(name) is None else given[name] for name, t in leaves.items()
    }


@contextlib.contextmanager
def _private_randomness(device: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[torch.cuda.current_device()] if device == "cuda" else []))
        if device == "xla":
            from torch_xla.core import xla_model

            stack.callback(xla_model.set_rng_state, xla_model.get_rng_state())
        yield
