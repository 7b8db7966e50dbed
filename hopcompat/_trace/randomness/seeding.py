"""Redirects torch's functions for the generator's state to the `Generator` of the body that is being traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from hopcompat._compat.capture import unseen_seeders
from hopcompat._errors import StateError
from hopcompat._trace.randomness.generator import acts_once
from hopcompat._trace.session import current_session

HIDDEN = object()  # as a replacement, it takes an attribute away


def _refuse(what: str, *_: object, **__: object) -> NoReturn:
    session = current_session()
    assert session is not None
    session.refuse(StateError, acts_once(what))


class _DefaultGenerator:
    """What the functions of `torch.random` call, under whichever name the body knows them."""

    def __init__(self, real: torch.Generator) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        if current_session() is not None and not name.startswith("__"):
            _refuse(f"the generator's `{name}`")
        return getattr(self._real, name)

    def manual_seed(self, seed: int) -> torch.Generator:
        if (session := current_session()) is None:
            return self._real.manual_seed(seed)
        session.generator.manual_seed("cpu", seed)
        return self._real

    def initial_seed(self) -> int:
        session = current_session()
        seed = None if session is None else session.generator.initial_seed("cpu")
        return self._real.initial_seed() if seed is None else seed

    def get_state(self) -> Tensor:
        return self._real.get_state() if (session := current_session()) is None else session.generator.get_state("cpu")

    def set_state(self, state: Tensor) -> None:
        if (session := current_session()) is None:
            self._real.set_state(state)
        else:
            session.generator.set_state("cpu", state)


def _in_body(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """`replacement` gets the body's `Generator` first."""

    def call(*args: Any, **kwargs: Any) -> Any:
        session = current_session()
        return original(*args, **kwargs) if session is None else replacement(session.generator, *args, **kwargs)

    return call


def _attribute_of_torch(real: torch.Generator) -> Callable[[str], Any]:
    """Other threads must get the real generator, which they may pass to an operator. So it is hidden, not replaced."""
    original = vars(torch)["__getattr__"]

    def attribute(name: str) -> Any:
        if name != "default_generator":
            return original(name)
        return real if current_session() is None else _refuse("`torch.default_generator`")

    return attribute


_ON_CUDA: dict[str, Any] = {
    "manual_seed": lambda generator, seed: generator.manual_seed("cuda", int(seed)),
    "manual_seed_all": lambda generator, seed: generator.manual_seed("cuda", int(seed)),
    "get_rng_state": lambda generator, device=None: generator.get_state("cuda"),
    "set_rng_state": lambda generator, new_state, device=None: generator.set_state("cuda", new_state),
}


def replacements() -> list[tuple[Any, str, Any]]:
    real = torch.default_generator
    found: list[tuple[Any, str, Any]] = [
        (torch.random, "default_generator", _DefaultGenerator(real)),
        (torch, "__getattr__", _attribute_of_torch(real)),
        (torch, "default_generator", HIDDEN),
    ]
    for module in (torch.cuda, torch.cuda.random):
        found += [(module, name, _in_body(getattr(module, name), call)) for name, call in _ON_CUDA.items()]
    for owner, name, what in unseen_seeders():
        found.append((owner, name, _in_body(getattr(owner, name), partial(_refuse, what))))
    return found
