"""Torch's generator, as a body sees it: seeding it, saving its state and restoring it act on the carried seed.

A state is a base and the number of draws since. The base is the seed that the trip started with, or one that the body
set. A draw's seed is their sum, so a restored state gives the same draws again, also in backward.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, default_generator
from torch.fx import Node

from hopcompat import _compat
from hopcompat._context import switches
from hopcompat._errors import StateError, fail
from hopcompat._ir import tracer
from hopcompat._ir.records import Spec
from hopcompat._trace.variables import Role, Variable

aten = torch.ops.aten

_MODULUS = 2**62
# Spreads the user's seeds, so that the second draw after 0 is not the first after 1. It is odd, and so has an inverse.
_SPREAD = 0x1E3779B97F4A7C15
_BACKWARD_GAP = 2**40  # between the forward draws and those of backward, which must not be the next trip's
_STATE_BYTES = 8
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten._to_copy.default)


class _State(NamedTuple):
    base: int | Tensor | None = None  # None stands for the trip's own seed
    draws: int = 0


class Effect(NamedTuple):
    """What a call does to torch's generators. It is the `source` of a seed's variable."""

    advances: bool = False
    seeds: frozenset[str] = frozenset()  # of "cpu" and "cuda"


class Generator:
    """One for each `Session`. CUDA has a stream of its own, and every other device shares the CPU's."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._states = {"cpu": _State(), "cuda": _State()}
        self._starts: dict[Variable, Tensor] = {}
        self._saved: dict[Node, _State] = {}
        self.is_steered = False  # whether the body seeds or restores it

    def next_seed(self, device: torch.device) -> Tensor:
        stream = _stream(device)
        base, draws = self._states[stream]
        self._states[stream] = _State(base, draws + 1)
        return self._seed(self._variable(device))

    def manual_seed(self, stream: str, seed: int | Tensor) -> None:
        """A tensor is the last seed of a nested loop."""
        self.is_steered = True
        self._states[stream] = _State(seed if isinstance(seed, Tensor) else seed * _SPREAD % _MODULUS)

    def initial_seed(self, stream: str) -> int | None:
        base = self._states[stream].base
        return _unspread(base) if isinstance(base, int) else None

    def get_state(self, stream: str) -> Tensor:
        token = torch.zeros(_STATE_BYTES, dtype=torch.uint8, device="cpu")
        self._saved[self._session.node(token)] = self._states[stream]
        return token

    def set_state(self, stream: str, token: Tensor) -> None:
        state = self._state_in(token) if self._session.owns(token) else None
        if state is None:
            self._session.refuse(
                StateError,
                "The body sets the generator to a state that it did not take itself, in the same trip.\n"
                "Call `torch.manual_seed` in the body, or draw the numbers first and pass them as `xs`.",
            )
        assert state is not None
        self.is_steered = True
        self._states[stream] = state

    def refuse_escape(self, values: Iterable[Tensor]) -> None:
        if self._saved and any(self._state_in(value) is not None for value in values):
            self._session.refuse(
                StateError,
                "The body returns or stores the generator's state, which has no meaning outside the trip.\n"
                "Keep it in a local variable or on an `autograd.Function`'s `ctx`.",
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Refuses calls of torch's own generator under another name. Only a profiler sees them."""
        names = self._session.scope.names
        held = {id(real) for real in default_generators() if id(real) in names}

        def notice(frame: FrameType, event: str, called: object) -> None:
            owner = id(getattr(called, "__self__", None)) if event == "c_call" else None
            if owner in held and not frame.f_globals.get("__name__", "").startswith(("hopcompat.", "torch.")):
                self._session.refuse(StateError, acts_once(f"`{names[owner]}`, torch's own generator"))

        if not held or sys.getprofile() is not None:
            yield
            return
        sys.setprofile(notice)
        try:
            yield
        finally:
            sys.setprofile(None)

    def end_trip(self) -> None:
        """Hand the seeds on to the next trip."""
        streams = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
        seeded = frozenset(stream for stream in streams if self._states[stream].base is not None)
        if seeded and not self._starts:
            self._variable(torch.device("cpu"))
        for variable in self._starts:
            state = self._states[_stream(variable.spec.device)]
            advances = state.base is None and state.draws > 0
            variable.source = Effect(variable.source.advances or advances, variable.source.seeds | seeded)
            if advances or state.base is not None:
                self._session.stand_in(variable).copy_(self._seed(variable))
        self._states = {stream: _State(base, draws + _BACKWARD_GAP) for stream, (base, draws) in self._states.items()}

    def _variable(self, device: torch.device) -> Variable:
        variable = self._session.scope.hidden(Role.SEED, "random seed", Spec((), torch.int64, device), Effect())
        if variable not in self._starts:
            self._starts[variable] = self._session.stand_in(variable).clone()
        return variable

    def _seed(self, variable: Variable) -> Tensor:
        device = variable.spec.device
        base, draws = self._states[_stream(device)]
        if isinstance(base, int):
            return torch.full((), base + draws, dtype=torch.int64, device=device)
        return (self._starts[variable] if base is None else self._session.lift(base).to(device)) + draws

    def _state_in(self, tensor: Tensor) -> _State | None:
        node = self._session.node(tensor)
        while node.target in _COPIES or node.target is aten.copy.default:
            node = node.args[1 if node.target is aten.copy.default else 0]
        return self._saved.get(node)


def default_generators() -> list[torch.Generator]:
    return [default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def acts_once(what: str) -> str:
    return (
        f"The body uses {what}, which would act once, while tracing, and not once a trip.\n"
        "Use `torch.manual_seed`, `torch.random.fork_rng`, `torch.get_rng_state` and `torch.set_rng_state`."
    )


class _Chain(threading.local):
    owner: object = None  # the trace in which the chained loops are called, or None
    seeds: dict[torch.device, Tensor] | None = None  # with which the last of them ended
    taken = 0  # how many seeds this thread has taken from torch's generator, outside traces and validation


_chain = _Chain()


@contextlib.contextmanager
def chained() -> Iterator[None]:
    """Each loop in here goes on from the last one's seed, so that the draws do not depend on where a loop is cut."""
    before = _chain.owner, _chain.seeds
    _chain.owner, _chain.seeds = tracer.current(), {}
    try:
        yield
    finally:
        _chain.owner, _chain.seeds = before


def _chained_seeds() -> dict[torch.device, Tensor]:
    return _chain.seeds if _chain.seeds is not None and _chain.owner is tracer.current() else {}


def first_seed(effect: Effect, device: torch.device) -> Tensor:
    """A seed from torch's generator, which stays as it was if the body leaves it so."""
    if (seed := _chained_seeds().get(device)) is not None:
        return seed
    # Export and the compilers record no state of the generator.
    moves = effect.advances or (_compat.is_tracing() and _enclosing() is None)
    with contextlib.nullcontext() if moves else torch.random.fork_rng([device] if device.type == "cuda" else []):
        halves = torch.randint(2**30, (2,), dtype=torch.int64, device=device)
    _chain.taken += moves and _compat.runs_for_real() and not switches.is_validating
    return halves[0] * 2**32 + halves[1]


def seeds_taken() -> int:
    return _chain.taken


def pass_on(effect: Effect, last_seed: Tensor) -> None:
    """Leave torch's generators seeded, if the body does. What is drawn after the loop then depends on that alone."""
    if effect.advances or effect.seeds:
        _chained_seeds()[last_seed.device] = last_seed
    for stream in effect.seeds:
        if (enclosing := _enclosing()) is not None:
            enclosing.manual_seed(stream, last_seed)
        elif _compat.is_tracing():
            fail(
                StateError,
                "The body leaves the generator seeded, which an exported or compiled graph cannot do.\n"
                "Seed and draw inside `with torch.random.fork_rng():`.",
            )
        elif stream == "cuda":
            torch.cuda.manual_seed_all(_unspread(int(last_seed)))
        else:
            default_generator.manual_seed(_unspread(int(last_seed)))


def _enclosing() -> Generator | None:
    return getattr(tracer.current(), "generator", None)


def _stream(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"


def _unspread(seed: int) -> int:
    return seed * pow(_SPREAD, -1, _MODULUS) % _MODULUS
