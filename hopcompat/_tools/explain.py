"""`explain`: what each loop and branch carries, writes and reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, Node

from hopcompat import _context
from hopcompat._call import Call
from hopcompat._errors import HopCompatError, describe
from hopcompat._operators.values import check_callable
from hopcompat._roll import outcomes
from hopcompat._tools import table

if TYPE_CHECKING:
    from hopcompat._program.stage import Lowering
    from hopcompat._state.snapshot import Snapshot


@dataclass(frozen=True)
class Item:
    """A tensor that a loop or branch touches."""

    role: str  # "carry", "xs", "written", "rebound" or "read"
    name: str
    type: str
    nbytes: int
    writes: tuple[tuple[str, str], ...] = ()  # the operator and the `file:line` of each write in place


@dataclass(frozen=True)
class Site:
    """One loop or branch.

    Attributes:
        items: The tensors that it carries, writes and reads.
        runs_as: Under `hopcompat.compile`: "C++", "Inductor" or "XLA". A nested site is part of its outermost.
        torch_calls: The operators that the C++ hands to torch, forward and backward.
        advice: What costs its time or its memory, and what to change.
    """

    operator: str
    line: str
    depth: int
    items: list[Item]
    carried_bytes: int
    saved_bytes: int
    graphs: tuple[Graph, ...] = field(repr=False)
    runs_as: str = ""
    torch_calls: tuple[str, ...] = ()
    note: str = ""
    advice: tuple[str, ...] = ()

    def names(self, role: str) -> list[str]:
        """Those of its tensors with this role: "carry", "xs", "written", "rebound" or "read"."""
        return [item.name for item in self.items if item.role == role]

    @property
    def title(self) -> str:
        return (
            f"{self.operator} at {table.short(self.line)}{f', nested {self.depth} deep' if self.depth else ''}: "
            f"{self.carried_bytes:,} bytes carried, {self.saved_bytes:,} saved for backward"
            f"{f'. Compiled, it runs as {self.runs_as}' if self.runs_as else ''}"
            f"{', and calls torch for ' if self.torch_calls else ''}{', '.join(self.torch_calls)}"
            f"{f'. {self.note}' if self.note else ''}"
        )

    def rows(self) -> list[list[str]]:
        rows = [["role", "name", "type", "bytes", "written by"]]
        for item in self.items:
            writes = ", ".join(f"{operator} at {table.short(line)}" for operator, line in item.writes)
            rows.append([item.role, item.name, item.type, f"{item.nbytes:,}", writes])
        return rows


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. Print it, or read its `sites`, and the Python `loops` of a rolled function."""

    sites: list[Site]
    note: str = ""
    loops: list[outcomes.Outcome] = field(default_factory=list)  # each Python loop that `roll` met

    def graph(self) -> str:
        """The pure graph of each site, as text."""
        return "\n\n".join(f"{site.title}\n{graph}" for site in self.sites for graph in site.graphs)

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        rows = [
            [o.kind, table.short(o.line), o.operator or "stays Python", o.detail.partition("\n")[0]] for o in self.loops
        ]
        loops = [("Python loops", [["loop", "at", "becomes", "note"], *rows])] if rows else []
        for site in self.sites:
            loops.append((site.title, site.rows()))
            loops += [("What costs time or memory there:", [[text] for text in site.advice])] * bool(site.advice)
        return loops

    def __repr__(self) -> str:
        parts = [f"{title}\n{table.as_text(rows)}" for title, rows in self._tables()] or ["No loop or branch."]
        return "\n\n".join(parts + [self.note] * bool(self.note))

    def _repr_html_(self) -> str:
        parts = [table.as_html(title, rows) for title, rows in self._tables()]
        return "".join(
            parts + [table.as_html("", [[self.note or "No loop or branch."]])] * (bool(self.note) or not parts)
        )


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Trace `fn(*args, **kwargs)` and describe its loops and branches. No tensor or object changes.

    For each it lists what is carried, written and read, what `hopcompat.compile` would make of it, and what would cost
    time there. For a function from `roll` it also lists every Python loop, with the cause if that stays Python.

    A body that cannot be lowered raises the `HopCompatError` that says why, also where `torch.compile` would hide it.
    If a rolled function needs values to get further, it runs for real, and what it changes is put back.
    """
    from hopcompat._state.snapshot import Snapshot

    check_callable(fn, "fn")
    closure, call = Snapshot([fn, args, kwargs], "self"), functools.partial(fn, *args, **kwargs)
    with outcomes.collecting() as loops, outcomes.setting(is_tracing_all=True, has_rolled=False):
        try:
            lowerings, note = _traced(call, closure)
        except Exception:
            if not outcomes.current.has_rolled:
                raise
            lowerings, note = [], "failed"
        needs_values = outcomes.current.has_rolled and bool(note)
    if needs_values:
        with outcomes.collecting() as loops:
            lowerings, note = _run(call, closure), ""
    # Seen from `fn`, a tensor has its whole module path. A body may know it only as `f.weight`.
    names = {key: name for key, name in closure.names.items() if not name.startswith("self[")}
    sites = [site for lowering in lowerings for site in _sites(lowering, 0, names)]
    return Explanation(sites, note, list(loops.values()))


def _traced(call: Callable[[], object], closure: Snapshot) -> tuple[list[Lowering], str]:
    """What the operators became, and a note if the trace has stopped early."""
    from hopcompat._ir import tracer
    from hopcompat._program.sizes import Sizes
    from hopcompat._staging.capture import Capture
    from hopcompat._trace.session import Scope
    from hopcompat._trace.varying import Varying

    last: dict[str, Any] = {}

    def whole(*_: Any) -> tuple[list[torch.Tensor], None]:
        session: Any = tracer.current()
        try:
            call()
        finally:
            last.update(lowerings=session.inner, refusal=session.refusal)
        return [], None

    # Outside a loop anything goes, so only the loops' own errors count.
    try:
        is_fixed = any(tensor.device.type == "xla" for tensor in closure.tensors)
        scope = Scope(closure.names, varying=Varying(Sizes().shape_env, is_allowed=not is_fixed, may_pause=True))
        Capture(Call("inline", "explain", [whole], index=torch.zeros(())), scope, closure.restore).trace()
    except HopCompatError as error:
        if error is not last.get("refusal"):
            raise
        place = str(error).splitlines()[-1].strip()
        return last["lowerings"], f"Tracing stopped outside any loop, {place}. Later loops are not shown."
    finally:
        closure.restore()
    return last["lowerings"], ""


def _run(call: Callable[[], object], closure: Snapshot) -> list[Lowering]:
    """What the outermost operators became, in a real run that makes no output."""
    from hopcompat._ir import tracer
    from hopcompat._program.validation.sandbox import is_plain, muted

    found: dict[str, Lowering] = {}
    tensors = [tensor for tensor in closure.tensors if is_plain(tensor) or tensor.device.type == "xla"]
    saved = [(t, t.detach().clone(), t.grad if t.is_leaf else None) for t in tensors]

    def note(lowering: Lowering) -> None:
        if tracer.current() is None:
            found[lowering.line] = lowering

    try:
        with torch.random.fork_rng(), muted(), _context.lowered(), _context.observing(note):
            call()
    finally:
        closure.restore()
        for tensor, value, gradient in saved:
            if tensor.shape == value.shape and not torch.equal(tensor, value) and not tensor.is_inference():
                tensor.detach().copy_(value) if tensor.device.type == "xla" else tensor.data.copy_(value)
            if tensor.is_leaf:
                tensor.grad = gradient
    return list(found.values())


def _sites(lowering: Lowering, depth: int, names: dict[int, str]) -> Iterator[Site]:
    from hopcompat._tools.advice import advice
    from hopcompat._trace.variables import Role

    call, traces = lowering.call, lowering.captured.traces
    traces = traces[:1] if call.repeats else traces
    items, carried = [], 0
    for variable in dict.fromkeys([*lowering.captured.carries, *lowering.inputs]):
        changes = any(variable in trace.outputs for trace in traces)
        carried += variable.spec.nbytes if changes else 0
        if variable.name.startswith("(") or variable.role in (Role.CONSTANT, Role.CHECK):
            continue
        role = variable.role.value
        if variable.role not in (Role.CARRY, Role.ROW, Role.REBOUND):
            role = "written" if changes else "read"
        writes = dict.fromkeys(write for trace in traces for write in trace.written.get(variable, ()))
        like = torch.empty(traces[0].given.get(variable, variable.spec).shape, dtype=variable.spec.dtype, device="meta")
        name = names.get(id(variable.source), variable.name) if variable.role is Role.CAPTURED else variable.name
        items.append(Item(role, name, describe(like).removesuffix(" on meta"), like.nbytes, tuple(writes)))
    items.sort(key=lambda item: ["carry", "xs", "written", "rebound", "read"].index(item.role))
    saved = 0 if lowering.plan is None else lowering.plan.saved_bytes(call.trips)
    label = f"{call.label}'s first trip" if call.kind == "trip" else call.label
    note = call.note if call.cause is None else f"It is peeled: {call.cause.splitlines()[0].removesuffix('.')}"
    runs_as, calls = ("", []) if depth else _how(lowering)
    how = (
        runs_as,
        tuple(sorted({str(node.target) for node in calls})),
        note,
        () if depth else advice(lowering, calls, saved),
    )
    yield Site(label, lowering.line, depth, items, carried, saved, lowering.record.graphs, *how)
    for trace in traces:
        for inner in trace.inner:
            yield from _sites(inner, depth + 1, names)


def _how(lowering: Lowering) -> tuple[str, list[Node]]:
    """What would run the site, and the calls that it would leave to torch. Nothing is compiled."""
    from hopcompat._backends import cpp
    from hopcompat._backends.compilers import Fastest, interpreted
    from hopcompat._ir.sizes import scopes_in
    from hopcompat._program.compiled import CompiledPart
    from hopcompat._program.sizes import Sizes

    local = [size for scope in scopes_in(lowering.record) for size in scope.sizes]
    call, sizes = lowering.call, Sizes(shapes=local[0].node.shape_env if local else None)
    part = CompiledPart(lowering.part, call.index_device, sizes, call.trips, interpreted)
    if (choice := Fastest({}).choice(part.forward_graph)) != "C++":
        return choice, []
    has_backward = lowering.plan is not None and lowering.part.failure is None
    graphs = [part.forward_graph, *([part.whole_backward()] if has_backward else [])]
    with sizes.compiling():
        return choice, [node for graph in graphs for node in cpp.torch_calls(graph)]
