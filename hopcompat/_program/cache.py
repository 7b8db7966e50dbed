"""The programs of one compiled function: found by their guards, and staged and compiled when none fits."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

import torch
from torch import Tensor

from hopcompat import _compat, _reporting
from hopcompat._backends.compilers import Compiler, interpreted
from hopcompat._call import Call, Request, Tree
from hopcompat._context import switches
from hopcompat._errors import warn_uncompiled
from hopcompat._ir.records import Count
from hopcompat._ir.tracer import lock
from hopcompat._program import originals
from hopcompat._program.autograd import Runner
from hopcompat._program.compiled import Bound, CompiledPart
from hopcompat._program.direct import Direct
from hopcompat._program.execute import execute
from hopcompat._program.guard import Difference, Guard, Match, Unguardable, make_guard
from hopcompat._program.program import Program
from hopcompat._program.sizes import Floats, History, Sizes
from hopcompat._program.stage import stage, title_of
from hopcompat._program.validation import Inconclusive, Mismatch, Validation
from hopcompat._state import footprint
from hopcompat._state.snapshot import Change, Snapshot

MOST_LOOPS = 256
MOST_PROGRAMS = 64  # for one loop
# Once earlier calls have left a loop this many programs that ran only once, a new one is compiled when it runs again.
MOST_UNUSED = 8
# One may change no state, and the other compares its layers' numbers itself.
_WITHOUT_FLOATS = ("associative_scan", "scan_layers")
_MOST_TRIED = 3  # If more floats than this begin to vary at once, they are not tried one by one.


@dataclass(eq=False)
class _Entry:
    program: Program
    guard: Guard
    sizes: Sizes
    length: Count
    index: torch.device
    is_lazy: bool  # on XLA
    validation: Validation
    tracked: list[bool]  # for each tensor of a call, whether it requires grad
    born: int = 0  # in which call of the compiled function
    parts: list[CompiledPart] = field(default_factory=list)
    direct: Direct | None = None
    is_compiled: bool = False
    is_reused: bool = False

    def build(self, compiler: Compiler) -> None:
        self.parts = [CompiledPart(part, self.index, self.sizes, self.length, compiler) for part in self.program.parts]
        self.is_compiled = compiler is not interpreted
        self.direct = Direct.of(self.program, self.parts, self.tracked)
        self.validation.start_over(compiler)

    def is_untried(self, match: Match) -> bool:
        return match.sizes != self.validation.sizes and self.validation.is_due(match.sizes)

    def run(self, match: Match, runners: Sequence[Runner] = ()) -> tuple[list[Tensor], Tree]:
        if _compat.is_profiling() and self.program.parts:
            with _compat.profiled(f"hopcompat: {self.program.parts[-1].title}"):
                return self._run(match, runners)
        return self._run(match, runners) if self.direct is None or runners else self.direct.run(*match)

    def _run(self, match: Match, runners: Sequence[Runner]) -> tuple[list[Tensor], Tree]:
        if self.direct is not None and not runners:
            return self.direct.run(*match)
        results = execute(self.program, match.arguments, runners or [Bound(part, match.sizes) for part in self.parts])
        if self.is_lazy:  # State would otherwise hold a graph that grows with every call.
            sys.modules["torch_xla"].sync()
        return results


@dataclass
class _Site:
    """One loop or branch in the user's code."""

    entries: list[_Entry] = field(default_factory=list)  # Replaced and never changed, so reading needs no lock.
    history: History = field(default_factory=dict)
    floats: Floats = field(default_factory=Floats)
    sees_length: bool = False  # If so, a scan's length is a size like any other.
    is_fixed: bool = False  # whether its programs get no symbols, because one that had some was wrong
    has_warned: bool = False
    may_pause: bool = False  # whether any of its programs may

    def find(self, given: tuple[object, ...]) -> tuple[_Entry, Match] | str:
        """Otherwise, the name of what differs from the call before."""
        reasons = []
        for entry in self.entries:
            match = entry.guard(given)
            if not isinstance(match, str) and entry.sizes.admit(match.sizes):
                return entry, match
            reasons.append(match if isinstance(match, str) else "a size")
        return reasons[0] if reasons else ""

    def difference(self, given: tuple[object, ...]) -> str:
        """How a call differs from that of the program that ran last, with both values."""
        found = (entry := self.entries[0]).guard(given)
        if isinstance(found, str):
            return str(found.sentence()) if isinstance(found, Difference) else f"{found} has changed"
        return f"its sizes were {entry.validation.sizes} and are now {found.sizes}, which that program does not take"

    def put_first(self, entry: _Entry) -> None:
        if entry not in self.entries[:1]:
            self.entries = [entry, *(other for other in self.entries if other is not entry)][:MOST_PROGRAMS]

    def drop(self, entry: _Entry) -> None:
        self.entries = [other for other in self.entries if other is not entry]

    def warn(self, label: str, cause: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn_uncompiled(label, cause)


class Programs:
    def __init__(self, compiler: Compiler, dynamic: bool | None, warns: bool = True) -> None:
        """`dynamic` is `torch.compile`'s: whether sizes are open from the start, never, or once they have varied."""
        self._compiler, self._dynamic, self._warns = compiler, dynamic, warns
        self._sites: dict[object, _Site] = {}
        self.calls = 0  # of the compiled function
        self.entry: CodeType | None = None  # with which such a call begins
        # What `roll` remembers of each Python loop
        self.plans: dict[object, object] = {}
        self.shortcuts: dict[object, object] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Programs, (self._compiler, self._dynamic)

    def warm_call(self, body: object, given: tuple[object, ...]) -> tuple[list[Tensor], Tree] | None:
        """Runs a program that fits, is trusted and runs to its end, if there is one. Otherwise it does nothing."""
        site = self._site(body)
        found = "" if site.may_pause else site.find(given)
        if isinstance(found, str) or not (entry := found[0]).is_compiled or entry.is_untried(match := found[1]):
            return None
        entry.is_reused = True
        site.put_first(entry)
        return entry.run(match)

    def call(self, request: Request) -> tuple[list[Tensor], Tree]:
        site = self._site(request.body)
        found = site.find(request.given)
        if isinstance(found, str) or not found[0].is_compiled:
            if switches.in_sandbox:
                raise Inconclusive("The body calls a compiled function.")
            with lock:
                try:
                    found = self._prepare(site, request)
                except Unguardable as error:
                    site.warn(*error.args)
                    return execute(*stage(request.build())[:2])
        else:
            found[0].is_reused = True
        entry, match = found
        site.put_first(entry)
        if entry.is_untried(match):
            return self._validated(site, request, entry, match)
        return entry.run(match)

    def _validated(self, site: _Site, request: Request, entry: _Entry, match: Match) -> tuple[list[Tensor], Tree]:
        """Runs a program that is not trusted yet. If it is wrong, it is dropped before it has changed anything."""
        originals.check(entry.program, match.arguments)  # It names the cause, which a mismatch cannot.
        validation = entry.validation
        try:
            with validation.of(request, match, entry.parts) as runners:
                return entry.run(match, runners)
        except Mismatch:
            site.drop(entry)
            if site.is_fixed or not validation.may_blame_symbols:
                raise
        site.is_fixed = True
        return self.call(request)

    def _site(self, body: object) -> _Site:
        while isinstance(body, functools.partial):
            body = body.func
        key = getattr(body, "__code__", None) or type(body).__qualname__
        if (site := self._sites.get(key)) is None:
            with lock:
                if len(self._sites) >= MOST_LOOPS:
                    del self._sites[next(iter(self._sites))]
                site = self._sites.setdefault(key, _Site(has_warned=not self._warns))
        return site

    def _prepare(self, site: _Site, request: Request) -> tuple[_Entry, Match]:
        """Another thread may have made the program meanwhile."""
        found = site.find(request.given)
        if not isinstance(found, str):
            found[0].is_reused = True
            if not found[0].is_compiled:
                found[0].build(self._compiler)
            return found
        call = request.build()
        if site.entries and _reporting.is_logging():
            _reporting.log(f"{title_of(call)} needs a new program, since {site.difference(request.given)}.")
        # One call may need many, as for layers of different widths that share a body.
        unused = [entry.born for entry in site.entries if not entry.is_reused]
        is_wasted = sum(born < self.calls for born in unused) >= MOST_UNUSED or len(unused) >= MOST_PROGRAMS
        entry = self._stage(site, request, call, interpreted if is_wasted else self._compiler)
        entry.born = self.calls
        site.may_pause |= entry.program.may_pause
        if is_wasted:
            site.warn(call.label, f"{found} keeps changing. Keep a number in a tensor, and clone a view")
        match = entry.guard(request.given)
        if isinstance(match, str):
            raise Unguardable(call.label, f"{match} changes whenever it is looked at")
        site.put_first(entry)
        return entry, match

    def _stage(self, site: _Site, request: Request, call: Call, compiler: Compiler) -> _Entry:
        """A float that has varied becomes an input, unless the body turns out to need its value."""
        staging = _Staging(site, request, call, compiler, Snapshot(request.given), self._dynamic)
        may_vary = not site.is_fixed and self._dynamic is not False and call.label not in _WITHOUT_FLOATS
        varied = site.floats.varied(staging.closure) if may_vary and not _compat.is_transformed() else []
        known = [change for change in varied if change.name in site.floats.inputs]
        new = [change for change in varied if change.name not in site.floats.inputs]
        for tried in [new, *([change] for change in new if 1 < len(new) <= _MOST_TRIED), []] if new else [[]]:
            with contextlib.suppress(Exception) if known or tried else contextlib.nullcontext():
                entry = staging.entry([*known, *tried])
                site.floats.inputs.update(change.name for change in tried)
                site.floats.needed.update(change.name for change in new if not tried)
                return entry
        return staging.entry([])


@dataclass
class _Staging:
    """Makes the program for one call."""

    site: _Site
    request: Request
    call: Call
    compiler: Compiler
    closure: Snapshot
    dynamic: bool | None

    @property
    def _is_fixed(self) -> bool:
        return self.site.is_fixed or self.dynamic is False or any(t.device.type == "xla" for t in self.closure.tensors)

    def entry(self, floats: Sequence[Change]) -> _Entry:
        site = self.site
        for with_numbers in () if self._is_fixed else (True, False):
            sizes = Sizes(may_open=True)
            sizes.open_shapes(self.closure, site.history, () if site.sees_length else self.call.xs, bool(self.dynamic))
            if with_numbers:
                sizes.open_numbers(self.closure, site.history)
            if sizes.symbols and (sizes.numbers or not with_numbers):
                # Not all code can take a symbol for a size. An error that is the body's own comes again below.
                with contextlib.suppress(Exception):
                    return self._entry(sizes, floats)
        try:
            return self._entry(Sizes(may_open=not self._is_fixed), floats)
        except _TellsSymbol:
            return self._entry(Sizes(), floats)

    def _entry(self, sizes: Sizes, floats: Sequence[Change]) -> _Entry:
        site, call, sizes.floats = self.site, self.call, floats
        start = time.perf_counter()
        with footprint.recording() as ran, sizes.standing_in():
            staged = stage(call, sizes=sizes)
        # In `model.dims[0]` the name is `dims`.
        names = [name for slot in sizes.numbers for name in re.findall(r"[^\W\d]\w*", slot.name)[-1:]]
        is_tested = not ran.uses.int_tests.isdisjoint(names)
        if is_tested or (sizes.symbols and (ran.sees_symbol or ran.uses.reads_strides)):
            raise _TellsSymbol("The body can tell a symbol from a number.")
        if sizes.symbols and any(part.failure is not None for part in staged.program.parts):
            raise _TellsSymbol("The body's backward may have failed on a symbol.")
        sees_length = staged.sees_length or not ran.touched.isdisjoint(map(id, call.xs))
        site.sees_length |= sees_length
        length: Count = sizes.shapes.get(id(call.xs[0]), call.xs[0].shape)[0] if call.xs else staged.length
        hidden = None  # the symbol for a length that the body knows nothing of
        is_seen = self._is_fixed or ran.uses.reads_strides or sees_length or not call.xs
        if isinstance(length, int) and length > 1 and not is_seen:
            length = hidden = sizes.symbol(length)
        try:
            guard, floats_read = make_guard(self.request.given, staged, ran, sizes, hidden)
        except Unguardable as error:
            raise Unguardable(call.label, *error.args) from None
        entry = _Entry(
            staged.program,
            guard,
            sizes,
            length,
            call.index_device,
            any(i.spec.device.type == "xla" for i in staged.program.inputs),
            Validation(staged, sizes, hidden, has_floats=bool(floats)),
            [tensor.requires_grad for tensor in staged.arguments.tensors],
        )
        entry.build(self.compiler)
        entry.validation.allow_for(time.perf_counter() - start)
        site.floats.note(slot for slot in self.closure.reals if slot.place in floats_read)
        sizes.forget_the_call()
        return entry


class _TellsSymbol(Exception):
    """The trace is right only for fixed sizes."""
