"""Traces each function of a call, forward and then backward, and checks the traces against each other."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._assertions import Failure
from hopcompat._call import Call, Function, Tree
from hopcompat._compat.export import module_calls_unrecorded
from hopcompat._compat.layouts import estimates
from hopcompat._context import switches
from hopcompat._errors import GROWS, CarryError, GradientError, Peel, StateError, TraceError, describe, fail
from hopcompat._ir import layouts, tracer
from hopcompat._ir.records import Count, Spec, is_inexact, spec
from hopcompat._results import conform, split
from hopcompat._staging import aliasing, join_aliases, result_layouts
from hopcompat._staging.growth import Growth
from hopcompat._staging.padding import Padded
from hopcompat._staging.starts import check_indexed_starts
from hopcompat._staging.varying_sizes import VaryingSizes
from hopcompat._state import local_sizes
from hopcompat._state.numbers import as_tensor
from hopcompat._trace import constants, xla
from hopcompat._trace.calls import Calls
from hopcompat._trace.data_branches import BranchPath
from hopcompat._trace.dispatch import Operators
from hopcompat._trace.findings import Draft
from hopcompat._trace.gradients import backward, backward_state, custom, marking
from hopcompat._trace.gradients.outer_graph import OuterGraphs
from hopcompat._trace.gradients.tangents import refuse_tangents
from hopcompat._trace.numbers import Numbers
from hopcompat._trace.redirects import redirected
from hopcompat._trace.rules import collectives
from hopcompat._trace.rules.escapes import refuse_unused_token
from hopcompat._trace.rules.indexing import Indexing
from hopcompat._trace.rules.masks import Masks
from hopcompat._trace.rules.selections import Selections
from hopcompat._trace.session import Scope, Session, current_session
from hopcompat._trace.variables import Output, Role, Trace, Variable


@dataclass
class Captured:
    traces: list[Trace]
    carries: list[Variable]
    others: list[Variable] = field(default_factory=list)  # every other variable that some trace touches
    differentiable: bool = False
    backward_state: list[Variable] = field(default_factory=list)  # what the functions' backward writes
    padded: Padded | None = None  # for the loop or the branch, and not for a while loop's first test


class Capture:
    """Traces a call's functions. Its variables remember from one trace to the next which of them require grad."""

    def __init__(
        self, call: Call, scope: Scope, after_each: Callable[[], object], sizes: VaryingSizes | None = None
    ) -> None:
        """`after_each` runs after each function."""
        if torch.jit.is_tracing():
            fail(
                TraceError,
                f"A lowered `{call.label}` cannot run under `torch.jit.trace`.\n"
                "Use `torch.export`, or plain eager mode.",
            )
        self.call, self.scope, self._after_each, self._sizes = call, scope, after_each, sizes
        scope.keyed_random = tracer.current() is not None or switches.transformed
        self._carries, self._rows = _declare(call, scope)
        self._repeats = call.repeats and torch.is_grad_enabled()  # whether a gradient can pass from trip to trip
        for position, carry in enumerate(self._carries):
            if self._repeats and (position, carry.name) in scope.findings.gained:
                carry.requires_grad, carry.is_leaf = True, False
        # Only the graph around it will know if it makes no trip, and so hands on its carries with their gradients.
        is_sure = call.references is not None and call.references.makes_a_trip
        self._may_hand_on = self._repeats and call.kind == "while" and not is_sure and tracer.current() is not None
        # Each carry with the shape that the first function gave it, once that has returned
        self.ends: list[tuple[Tensor, Sequence[Count]]] | None = None
        self._is_in_draft = scope.draft is not None
        inexact = [carry for carry in self._carries if is_inexact(carry.spec)]
        may_draft = self._repeats and not self._is_in_draft and not switches.transformed
        if may_draft and inexact and not any(carry.requires_grad for carry in inexact):
            scope.draft = Draft()

    def trace(self) -> Captured | None:
        """Traces each function once. The result is None if that has revised what is known about grad or draws."""
        scope = self.scope
        scope.findings.start_trace()
        draft = None if self._is_in_draft else scope.draft
        with contextlib.ExitStack() as sessions:
            if _compat.is_exporting() and tracer.current() is None:
                sessions.enter_context(module_calls_unrecorded())
            try:
                runs = self._run(self.call.functions, sessions)
            except Exception:
                if draft is None or not draft.has_gaps:
                    raise
                self._after_each()  # The body may have asked for a derivative that was put off.
                return None
            finally:
                scope.draft = scope.draft if self._is_in_draft else None
            traces = [run.trace for run in runs]
            with _compat.outer_modes_off():  # Export would record the arithmetic on sizes.
                has_grown = self._sizes is not None and self._sizes.revise(self.call, traces, self._carries)
            if self._revise(runs) or has_grown or (draft and draft.has_gaps):
                return None
            self._check(runs, sessions)
            with _compat.outer_modes_off():
                padded = None if self._sizes is None else self._sizes.padded(self.call, traces, self._carries)
            return replace(self._differentiated(runs), padded=padded)

    def _run(self, functions: Sequence[Function], sessions: contextlib.ExitStack) -> list[_FunctionTrace]:
        runs: list[_FunctionTrace] = []
        for function in functions:
            session = sessions.enter_context(contextlib.closing(Session(self.scope, _interceptors)))
            function = _stopping(function, session) if self.call.kind == "while" else function
            growth = Growth() if runs or self._sizes is None else self._sizes.growth
            runs.append(_FunctionTrace(session, function, self._carries, self._rows, runs, growth))
            ends = runs[0].trace.outputs
            self.ends = [(carry.source, spec(ends[carry]).shape) for carry in self._carries if carry in ends]
            self._after_each()
        if self._may_hand_on:
            runs[0].trace.differentiable |= {c for c in self._carries if c.requires_grad and c in runs[0].trace.outputs}
        if not self.call.repeats:  # A side hands on, with its gradient, what only other sides replace.
            replaced = {v for run in runs for v in run.trace.outputs if isinstance(v, Variable) and v.requires_grad}
            for run in runs:
                run.trace.differentiable |= replaced - run.trace.outputs.keys()
        return runs

    def _run_again(self, sessions: contextlib.ExitStack) -> _FunctionTrace:
        """The local sizes stay those of the trace that counts."""
        sizes = [] if self._sizes is None else [(group, group.size) for group in self._sizes.growth.groups]
        (run,) = self._run(self.call.functions[:1], sessions)
        for group, size in sizes:
            group.size = size
        return run

    def _variables(self, runs: list[_FunctionTrace]) -> list[Variable]:
        return list(dict.fromkeys([*self._carries, *self._rows, *(v for run in runs for v in run.trace.inputs)]))

    def _revise(self, runs: list[_FunctionTrace]) -> bool:
        """Returns whether anything has changed. A carry that comes out requiring grad enters the next trip that way."""
        variables = self._variables(runs)
        gained = [
            variable
            for variable in variables
            if self._repeats and variable.role is not Role.LAYER and not variable.requires_grad
            if any(variable in run.trace.differentiable for run in runs)
        ]
        for variable in gained:
            variable.requires_grad, variable.is_leaf = True, False
        self.scope.findings.gained |= {(i, carry.name) for i, carry in enumerate(self._carries) if carry in gained}
        must_repeat = _is_differentiable(runs) or any(variable.spec.device.type == "xla" for variable in variables)
        return self.scope.revise_draws([run.session for run in runs], must_repeat) or bool(gained)

    def _check(self, runs: list[_FunctionTrace], sessions: contextlib.ExitStack) -> None:
        call, variables, traces = self.call, self._variables(runs), [run.trace for run in runs]
        written = {variable for trace in traces for variable in trace.written}
        read = {v for t in traces for v, node in t.inputs.items() if node.users or node in t.outputs.values()}
        aliasing.check_inputs([v for v in variables if v in read or v in written], written)
        if call.repeats:
            aliasing.check_carries(runs[0].shared, written, read)
            aliasing.check_starts([pair for run in runs for pair in run.stale])
            if not call.xs or not statically_known_true(self.scope.example(call.xs[0]).shape[0] <= 1):
                _check_later_trips(runs[0], self._carries, lambda: self._run_again(sessions))
        if (enclosing := current_session()) is not None:
            enclosing.history.inner_may_copy |= any(run.session.history.may_hang_on_layout() for run in runs)
        elif _compat.is_compiling():
            _refuse_negative_views((v.name, tensor) for v in variables if v in read for tensor in _tensors(v))

    def _differentiated(self, runs: list[_FunctionTrace]) -> Captured:
        differentiable, variables = _is_differentiable(runs), self._variables(runs)
        if differentiable and self.scope.draft is not None:
            self.scope.draft.has_gaps, differentiable = True, False
        state = list(dict.fromkeys(v for run in runs if differentiable for v in run.differentiate(self.call.functions)))
        backward_state.check(state)
        for run in runs if state else ():
            run.carry_backward(state)
        others = list(dict.fromkeys([*variables, *self._variables(runs)]))[len(self._carries) :]
        return Captured([run.trace for run in runs], self._carries, others, differentiable, state)


def _is_differentiable(runs: list[_FunctionTrace]) -> bool:
    return any(run.trace.differentiable for run in runs) and torch.is_grad_enabled() and not _compat.is_exporting()


def _stopping(function: Function, session: Session) -> Function:
    def stopping(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
        (predicate, *rest), result = function(carry, x)
        return [session.unless_failed(predicate), *rest], result

    return stopping


def _assert_requirements(session: Session) -> None:
    """Export would check a condition on sizes outside the branch that needs it, and ONNX would drop it."""
    for required in list(session.recorder.requirements) if _compat.is_exporting() else ():
        session.check(as_tensor(required.condition.value, torch.device("cpu")), Failure(required.message))


def _check_later_trips(first: _FunctionTrace, carries: list[Variable], run_again: Callable[[], _FunctionTrace]) -> None:
    """One graph serves all trips, but from the second on a carry has the layout that the body returned."""
    if not first.session.history.may_hang_on_layout():
        return
    before = [carry.strides for carry in carries]
    seen, run = [first.layouts_in], first
    while run.layouts_out not in seen and len(seen) <= len(carries) + 1:
        seen.append(run.layouts_out)
        for carry, strides in zip(carries, run.strides_out):
            carry.strides = strides
        run = run_again()
        if run.effects() != first.effects():
            name = next(carry.name for carry, a, b in zip(carries, seen[0], seen[-1]) if a != b)
            fail(
                CarryError,
                f"The body returns `{name}` with other strides than it starts with. That changes what a write in place "
                "or `as_strided` reaches, since `.contiguous()` and `.reshape()` copy for some strides only.\n"
                f"Start with a contiguous `{name}` and return it `.contiguous()`, or `.clone()` what you write to.",
            )
    for carry, original in zip(carries, before):
        carry.strides = original


def _refuse_negative_views(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Inductor reads such a tensor's memory and forgets the sign, with or without a loop."""
    for name, tensor in tensors:
        if tensor.is_neg() and _compat.is_fake(tensor) and tensor.device.type != "xla":
            fail(
                TraceError,
                f"`{name}` is a negative view, such as `z.conj().imag`, whose sign `torch.compile` would lose.\n"
                "Call `.resolve_neg()` on it before the compiled function, or use `hopcompat.compile`.",
            )


def _tensors(variable: Variable) -> Iterable[Tensor]:
    return [variable.source] if variable.role is Role.CARRY else aliasing.sources(variable)


def _layout(tensor: Tensor) -> list[int]:
    if local_sizes.used_by(*tensor.shape):
        return list(layouts.order_of(tensor))
    return [stride for size, stride in zip(estimates(tensor.shape), estimates(tensor.stride())) if size > 1]


def _declare(call: Call, scope: Scope) -> tuple[list[Variable], list[Variable]]:
    grad = torch.is_grad_enabled()
    carries, rows = [], []
    for position, (tensor, name) in enumerate(zip(call.carry, call.carry_names, strict=True)):
        role = Role.CARRY if position < len(call.carry) - call.rebound else Role.REBOUND
        like = scope.example(tensor)
        strides = _strides_of_clone(like) if role is Role.CARRY else like.stride()
        carry = Variable(role, name, Spec.of(like), tensor, strides, grad and _compat.requires_grad(tensor))
        carries.append(carry if role is Role.CARRY else carry.viewed_as(like))
    for tensor, name in zip(call.xs, call.xs_names, strict=True):
        like = scope.example(tensor)
        row = Spec(tuple(like.shape[1:]), tensor.dtype, tensor.device)
        rows.append(
            Variable(Role.ROW, name, row, tensor, like.stride()[1:], grad and _compat.requires_grad(tensor)).viewed_as(
                like
            )
        )
    for column in call.layers:
        variable = scope.captured(column[0])
        variable.role, variable.source = Role.LAYER, list(column)
        variable.requires_grad = any(map(_compat.requires_grad, column))
        variable.is_offset = any(estimates([scope.example(tensor).storage_offset()]) != [0] for tensor in column)
    return carries, rows


def _strides_of_clone(tensor: Tensor) -> tuple[Any, ...] | None:
    """None stands for contiguous ones."""
    layout = estimates(tensor.shape), estimates(tensor.stride())
    with _compat.outer_modes_off():
        clone = torch.empty_like(torch.empty_strided(*layout, device="meta"))
        if clone.is_contiguous():
            return None
        order = layouts.order_of(clone)
    return layouts.dense_strides(tensor.shape, order)


def _interceptors(session: Session) -> list[Any]:
    return [
        *xla.interceptors(session),
        *marking.interceptors(session),
        Operators(session),
        Indexing(),
        Calls(session),
        Numbers(),
        Selections(session) if session.scope.varying.selects else Masks(session),
        OuterGraphs(session),
    ]


class _FunctionTrace:
    """One function, traced forward. `differentiate` continues the same trace into its backward.

    The derivative comes from the user's own code and not from the pure graph, which has lost `detach`, `no_grad` and
    custom backward functions.
    """

    def __init__(
        self,
        session: Session,
        function: Function,
        carries: list[Variable],
        rows: list[Variable],
        earlier: list[_FunctionTrace],
        growth: Growth,
    ) -> None:
        self.session = session
        session.path = BranchPath(id(sys._getframe()))
        with session.active(), redirected():
            try:
                with growth.standing_in(session, carries):
                    given = [*map(session.stand_in, carries)]
                new, result = function(given, [*map(session.stand_in, rows)])
                refuse_unused_token(session)
                _assert_requirements(session)
                session.generator.end_trip()
                check_indexed_starts(session, carries, [*new, *split(result)[0]])
            finally:
                if session.refusal is not None:
                    raise session.refusal from None
            if earlier:
                with _compat.disable_torch_function():
                    result = conform(
                        earlier[0].trace.result,
                        result,
                        ("branch 0", f"branch {len(earlier)}"),
                        any_sizes=session.scope.varying.is_allowed,
                    )
            with session.bookkeeping():
                self._collect(dict(zip(carries, map(session.lift, new), strict=True)), result)

    def _collect(self, carried: dict[Variable, Tensor], result: Any) -> None:
        session = self.session
        results = [session.lift(tensor) for tensor in split(result)[0]]
        self._values: dict[Output, Tensor] = {}
        written, quiet = {}, set()
        for variable, held in list(session.stand_ins.items()):
            value = carried.get(variable, held.tensor)
            if session.unwrap(held.tensor) is not held.start:
                written[variable] = session.writes.get(_compat.storage_of(held.tensor), [])
                if _compat.version(held.tensor) == held.version:
                    quiet.add(variable)
            if variable in written or value is not held.tensor or value.requires_grad < variable.requires_grad:
                self._values[variable] = value
                if variable not in carried and Spec.of(value) != Spec.of(held.start):
                    fail(
                        StateError,
                        f"The body resizes `{variable.name}`.\n  before: {describe(held.start)}\n"
                        f"  after:  {describe(value)}\n"
                        f"State must settle on one shape. {GROWS}",
                        peel=Peel.RUN,
                    )
        if not session.assumed.isdisjoint(written):
            raise constants.NotConstant
        self._values.update(enumerate(results))
        final = {variable: carried.get(variable, held.tensor) for variable, held in session.stand_ins.items()}
        session.generator.refuse_escape(self._values.values())
        refuse_tangents((getattr(output, "name", "result"), value) for output, value in self._values.items())
        self._note_memory(carried, results, written)
        join_aliases.check(session)
        self.shared = [
            (carry, other)
            for carry in carried
            for other in final
            if other is not carry and join_aliases.may_share(session, final[carry], final[other])
        ]
        session.marks.note_outputs(self._values.values())
        self.trace: Trace = Trace(
            graph=session.recorder.graph,
            notes=session.marks.notes,
            outputs={output: session.node(value) for output, value in self._values.items()},
            inputs={variable: held.node for variable, held in session.stand_ins.items()},
            differentiable={output for output, value in self._values.items() if value.requires_grad},
            result=result,
            written=written,
            quiet=quiet,
            draws=session.draws,
            inner=session.inner,
            orders=result_layouts.noted(session, self._values),
            late=self._late,
            sizes=session.sizes,
            requires=session.recorder.requirements,
        )
        session.selections.clear()

    def _note_memory(self, carried: dict[Variable, Tensor], results: list[Tensor], written: Iterable[Variable]) -> None:
        history, given = self.session.history, {v: held.tensor for v, held in self.session.stand_ins.items()}
        returned = [*carried.values(), *results]
        history.note_operator(returned)
        starts = [carry for carry in carried if carry.role is Role.CARRY]
        self.stale = [
            (carry, state)
            for carry, state in itertools.product(starts, written)
            for window in aliasing.windows_in(state, carry.source)
            if history.used_after_write(given[carry], given[state], window)
        ]
        late = history.used_since_write_to(given[variable] for variable in written)
        self._late = {variable for variable, tensor in given.items() if _compat.storage_of(tensor) in late}
        self.strides_out = [value.stride() for value in carried.values()]
        self.layouts_in = [_layout(given[carry]) for carry in carried]
        self.layouts_out = [_layout(value) for value in carried.values()]
        self._final = returned + [tensor for v, tensor in given.items() if v.role in (Role.CAPTURED, Role.LAYER)]

    def effects(self) -> list[Any]:
        return self.session.history.effects(self._final)

    def differentiate(self, functions: Sequence[Function]) -> list[Variable]:
        """Returns the user's tensors that backward writes."""
        session, state = self.session, []
        self._roots = {output: value for output, value in self._values.items() if value.requires_grad}
        self._leaves = {variable: held.leaf for variable, held in session.stand_ins.items() if variable.requires_grad}
        with _compat.disable_torch_function():  # A body around this one must not see these tensors.
            self._nodes = backward.nodes_behind(value.grad_fn for value in self._roots.values())
        if not self._roots or not self._leaves:
            return []
        with backward_state.refusing_python_effects(functions, self._nodes), self._in_backward():
            self._refuse_leaks(self._nodes)
            if not switches.transformed:  # A transform takes every derivative from the marks.
                writes = backward_state.Writes(session)
                with session.marks.paused():
                    self._backward(self._roots, self._leaves, self._nodes)
                state = writes.take()
            custom.trace_backwards(session, state)
        return state

    def carry_backward(self, state: list[Variable]) -> None:
        """Traces backward again, now that it is known to write `state`."""
        with self._in_backward(), self.session.marks.paused():
            self.trace.cotangents, self.trace.gradients = {}, {}
            with backward_state.carrying(self.session, self.trace, state, self._nodes):
                if self._roots and self._leaves:
                    self._backward(self._roots, self._leaves, self._nodes)

    @contextlib.contextmanager
    def _in_backward(self) -> Iterator[None]:
        session = self.session
        session.path, session.is_in_backward = BranchPath(id(sys._getframe(2)), can_be_root=False), True
        with session.active(), redirected(), _compat.disable_autocast():
            yield
        self.trace.inputs.update({variable: held.node for variable, held in session.stand_ins.items()})

    def _backward(self, values: dict[Output, Tensor], leaves: dict[Variable, Tensor], nodes: list[Node]) -> None:
        session, trace = self.session, self.trace
        seeds = [Variable(Role.CARRY, "cotangent", Spec.of(value)) for value in values.values()]
        cotangents = [session.stand_in(seed) for seed in seeds]
        trace.cotangents |= {output: session.stand_ins.pop(seed).node for output, seed in zip(values, seeds)}
        try:
            with backward.noting_causes(session, nodes, trace.cotangents.values()):
                found = torch.autograd.grad(
                    [*values.values()], [*leaves.values()], cotangents, retain_graph=True, allow_unused=True
                )
        except (RuntimeError, ValueError) as error:
            if getattr(error, "peel", None) is Peel.TRACED:
                raise
            trace.failure = error.with_traceback(None)
            return
        trace.gradients = {v: session.node(g) for v, g in zip(leaves, found) if g is not None}
        collectives.tie_gradients(session, trace)

    def _refuse_leaks(self, nodes: list[Node]) -> None:
        """A gradient that runs to one of the user's tensors, and not to its stand-in, would be lost."""
        for node in nodes:
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, Tensor) and not self.session.owns(leaf):
                fail(
                    GradientError,
                    f"`{self.session.scope.names.get(id(leaf), 'A tensor')}` reaches the body's result through a call "
                    "that tracing cannot see, such as an extension or a stored `Function.apply`.\n"
                    "Write `Function.apply(...)` in the body, or pass the call `tensor.view_as(tensor)`.",
                )
