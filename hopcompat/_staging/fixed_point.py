"""The driver: it traces a call again and again, until a trace agrees with all that is known about the call.

| A trace finds | The next trace has |
| --- | --- |
| an `if` on a tensor | the statement as an outlined region, or the whole body as one |
| an assignment | the place as a carry or a result |
| a write to what a place held at first | that tensor itself, and no copy |
| a carry that comes to require grad | a carry that requires it from the start |
| a draw that backward must repeat | draws from a carried seed |
| a side of a branch with a wider type, or another device | all sides with that one |
| a size that changes | a local size in its place. If that fails, fixed sizes again. |
| the true length of `x[mask]` | a local size for it |
| a type that only the first trip changes | that trip alone, peeled |

Facts only grow, and there are finitely many, so the iteration ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat import _compat, _trees
from hopcompat._call import Call, Function, Revised, Tree
from hopcompat._errors import HopCompatError, Peel, TraceError, located, user_line
from hopcompat._ir import tracer
from hopcompat._ir.records import Count
from hopcompat._staging.assignments import Assigned, Changed, Places
from hopcompat._staging.capture import Capture, Captured
from hopcompat._staging.flow import Aliases
from hopcompat._staging.growth import Settles
from hopcompat._staging.identity import Identities
from hopcompat._staging.varying_sizes import Open, Opened, VaryingSizes
from hopcompat._state import collector, footprint, local_sizes
from hopcompat._state.paths import Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._state.types import Example
from hopcompat._trace import data_branches, deadline
from hopcompat._trace.data_branches import Answer, BranchPath, Join, NeedsRoot, Outlines, Restart, Unanswered
from hopcompat._trace.findings import Findings
from hopcompat._trace.session import Scope, current_session
from hopcompat._trace.varying import Selects, Varying

# A context in which symbolic sizes have a meaning
Tracing = Callable[[], contextlib.AbstractContextManager[object]]
_MOST_SCOUTED = 64  # questions on one path
_TELLS_SYMBOL = (
    "The body tests the type of a size that varies, or makes a string or a key of it.\n"
    "Leave that out. Under `hopcompat.roll`, `isinstance` and `type` take such a size for an int."
)
_NO_BRANCH = "The body has an `if` on a tensor where no branch can be made of it. Use `hopcompat.cond`."


class Setting(NamedTuple):
    """What stays the same in all traces of a call."""

    join: Join
    # Names for tensors, by id. With them the functions assign nothing: they are Dynamo's, or clear up after themselves.
    names: dict[int, str] | None
    example: Example
    tracing: Tracing
    environment: Callable[[], ShapeEnv]  # for local sizes, if none is active
    open_size: Open | None  # if the program is to be kept
    varied: Sequence[Change] = ()  # the floats that differed in an earlier call, and so become inputs


class Settled(NamedTuple):
    """The last trace of a call."""

    call: Call  # with what the places hold as its last carries
    captured: Captured
    places: list[Slot]
    touched: list[Tensor]  # the closed-over tensors that a function looked at, if only for their shape
    assigned: Sequence[Assigned] = ()  # for each place
    aliases: Callable[[list[Tensor]], Aliases | None] = lambda _: None  # for the program with these arguments


def settle(call: Call, setting: Setting) -> Settled:
    """The calls inside a body share the outlined regions of the outermost one."""
    if data_branches.current() is not None:
        return _iterate(call, setting, None)
    outlines = Outlines(setting.join, id(sys._getframe()))
    with tracer.lock, collector.paused(), deadline.spending(), data_branches.watching(outlines):
        return footprint.with_hooks(lambda: _iterate(call, setting, outlines))


def _iterate(call: Call, setting: Setting, outlines: Outlines | None) -> Settled:
    varying, failure = _varying(call, setting), None
    facts, earlier = _Facts(call, setting, varying, outlines), len(varying.postponed or ())
    while True:
        del (varying.postponed or [])[earlier:]
        try:
            with contextlib.nullcontext() if outlines is None else data_branches.doubting():
                if (settled := facts.trace()) is not None:
                    _guard(call, varying.postponed or [], earlier)
                    return settled
        except Restart:
            if outlines is None:
                raise
            facts = _Facts(call, setting, varying, outlines)
        except Selects:
            if outlines is None:
                raise
            varying.selects = varying.is_used = True
            facts = _Facts(call, setting, varying, outlines)
        except NeedsRoot:
            if facts.root is not None:
                raise located(TraceError, _NO_BRANCH) from None
            facts = _Facts(call, setting, varying, None, _Root(setting.join, scouts=call.repeats))
        except _Lost:
            facts = _Facts(call, setting, varying, None, _Root(setting.join, scouts=False))
        except Revised:
            if call.kind == "probe":  # It runs a function of the call around it.
                raise
            facts = _Facts(call, setting, varying, None, facts.root)
        except Exception as error:
            if varying.is_allowed and varying.is_used and _may_come_from_sizes(error):
                failure = None if isinstance(error, Settles) else (isinstance(error, TraceError), str(error))
                varying.is_allowed = varying.selects = False
                facts = _Facts(call, setting, varying, outlines and outlines.afresh())
                continue
            if failure is not None and error.args and _is_ours(error):
                is_explained, cause = failure
                message = cause if is_explained else f"{error.args[0]}\nWith sizes that vary, its trace fails: {cause}"
                error.args = (message, *error.args[1:])
            if call.first_trip is None or not isinstance(error, HopCompatError) or error.peel is not Peel.TRACED:
                raise
            trip = [call.first_trip]
            call = dataclasses.replace(call, kind="trip", functions=trip, first_trip=None, cause=str(error))
            varying, failure = _varying(call, setting), None
            facts = _Facts(call, setting, varying, outlines and outlines.afresh())


def _guard(call: Call, postponed: list[SymNode], earlier: int) -> None:
    """A scan without steps gives only types, and needs none of its guards. The outermost call adds the others."""
    if call.kind == "scan" and type(call.trips) is int and not call.trips:
        del postponed[earlier:]
    for question in postponed if current_session() is None else ():
        question.guard_bool("", 0)


def _varying(call: Call, setting: Setting) -> Varying:
    """XLA needs fixed shapes, Dynamo has fixed them already, and the layers of a stack are compared by theirs."""
    is_stack = call.label == "scan_layers"
    if (session := current_session()) is not None:
        outer = session.scope.varying
        return Varying(outer.environment, outer.is_allowed and not is_stack, outer.selects, postponed=outer.postponed)
    mode = _compat.fake_mode()
    devices = {call.index_device.type, *(tensor.device.type for tensor in (*call.carry, *call.xs))}
    is_fixed = ("xla" in devices and not _compat.is_exporting()) or setting.names is not None or _compat.is_compiling()
    is_allowed = not is_fixed and not is_stack and (mode is None or mode.shape_env is not None)
    if mode is None or not is_allowed or not _compat.is_exporting():
        return Varying(setting.environment if mode is None else lambda: mode.shape_env, is_allowed)
    local_sizes.listen_to(mode.shape_env)
    return Varying(lambda: mode.shape_env, is_allowed, postponed=[])


def _may_come_from_sizes(error: Exception) -> bool:
    """Our other errors are about the body itself, and whoever has asked for the call may know a cure."""
    return isinstance(error, (Settles, TraceError)) or not (_is_ours(error) or isinstance(error, Warning))


def _is_ours(error: Exception) -> bool:
    return type(error).__module__.startswith("hopcompat.")


@dataclasses.dataclass
class _Root:
    """Makes a whole body a region. That traces each of its paths twice, so the first traces follow only one."""

    join: Join
    scouts: bool

    def around(self, function: Function) -> Function:
        def rooted(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
            if not self.scouts or (session := current_session()) is None:
                return self.join(lambda: function(carry, x), None)
            session.path = BranchPath(id(sys._getframe()), itertools.repeat(Answer(False), _MOST_SCOUTED))
            return function(carry, x)

        return rooted


class _Lost(BaseException):
    """The one path that was followed has led to an error, which a join may get round."""


class _Facts:
    """What the traces of one call have found out so far."""

    def __init__(
        self, call: Call, setting: Setting, varying: Varying, outlines: Outlines | None, root: _Root | None = None
    ) -> None:
        """With a `root`, each function as a whole is a region. `outlines` are put into the user's code."""
        if outlines is not None:
            outlines.rewrite()
        if root is not None:
            call = dataclasses.replace(call, functions=[root.around(function) for function in call.functions])
        session = current_session()
        self._call, self._setting, self.root = call, setting, root
        self._findings = Findings() if session is None else session.scope.findings.of_inner((call.kind, user_line()))
        self._expected, self._findings.carried = self._findings.carried, []
        self._places = Places(call, setting.example, varying)
        self._varying, self._sizes = varying, VaryingSizes(varying, setting.example, setting.open_size)
        self._identities = Identities(call, restores=setting.names is None)
        self._follows = call.kind not in ("probe", "inline") and (setting.names is None or session is not None)
        self._capture: Capture | None = None  # It lasts for as long as the places stay the same.

    def trace(self) -> Settled | None:
        """The result is None if the trace has revised a fact."""
        if self.root is None or not self.root.scouts:
            return self._revised(is_final=True)
        try:
            self._revised(is_final=False)
        except (Exception, Unanswered):
            raise _Lost from None
        has_new_places = self._capture is None and not self._sizes.growth.groups
        self.root.scouts, self._capture = has_new_places, None
        return None

    def _revised(self, is_final: bool) -> Settled | None:
        call, places, setting = self._call, self._places, self._setting
        if call.capture is not None:
            return call.capture(setting)
        try:
            captured = self._traced()
        except Changed as found:
            changes = found.changes
        except Opened:
            self._capture = None
            return None
        except HopCompatError as error:
            places.offer_first_trip(error)
            raise
        except IndexError:
            if self._capture is None or not self._sizes.guess_empty_ones_grow(self._capture.call):
                raise
            self._capture = None
            return None
        else:
            return None if captured is None or not is_final else self._settled(captured)
        ends, self._capture = None if self._capture is None else self._capture.ends, None
        places.add(changes)
        # A new number may raise questions that start the traces over. It would then tie the sizes to its first value.
        has_numbers = any(held_type.kinds for held_type in places.carried.values())
        seen = [] if ends is None or has_numbers or not call.repeats else [*ends, *_ends_of(changes)]
        is_resized = any(str(list(setting.example(tensor).shape)) != str(list(shape)) for tensor, shape in seen)
        extended = places.extended() if is_resized else call
        with _compat.outer_modes_off():
            self._sizes.start_over(extended, seen if is_resized else [])
        return None

    def _traced(self) -> Captured | None:
        """Whatever happens, what the functions change in Python is undone."""
        call, places, (_, names, example, tracing, *_) = self._call, self._places, self._setting
        if self._capture is None:
            places.closure = Snapshot(call.functions if names is None else (), earlier=places.closure)
            # Torch's operators take no symbolic float, so it travels as a number that might change.
            floats = [Change(slot.name, slot.get(), slot.get(), slot) for slot in places.closure.floats]
            places.expect([*self._expected, *floats, *self._setting.varied])
            self._expected, extended = [], places.extended()
            call = self._identities.following(extended, places.uses()) if self._follows else extended
        closure = places.closure
        try:
            with tracing(), closure.watching(may_peel=call.repeats and not _compat.is_tracing()) as ran:
                if self._capture is None:
                    scope = Scope(closure.names if names is None else names, example, self._findings, self._varying)
                    self._capture = Capture(call, scope, functools.partial(_review, closure), self._sizes)
                captured = self._capture.trace()
            if ran.sees_symbol and captured is not None and any(trace.sizes for trace in captured.traces):
                raise located(TraceError, _TELLS_SYMBOL)
            return captured
        except BaseException:
            closure.restore()
            raise

    def _settled(self, captured: Captured) -> Settled | None:
        capture, places, identities = self._capture, self._places, self._identities
        assert capture is not None
        if self._follows and identities.must_retrace():
            self._capture = None
            return None
        if self._follows:
            identities.check(captured)
        self._findings.carried = [change for change in places.changes if change.slot in places.carried]
        touched = [v.source for v in capture.scope.by_key.values() if isinstance(v.source, Tensor)]
        assigned = [*map(Assigned, places.carried.values()), *places.results]
        settled = Settled(capture.call, captured, [*places.carried, *places.produced], touched, assigned)
        return settled._replace(aliases=identities.aliases) if self._follows else settled


def _ends_of(changes: list[Change]) -> list[tuple[Tensor, Sequence[Count]]]:
    pairs = [pair for change in changes for pair in zip(_trees.leaves(change.before), _trees.leaves(change.after))]
    return [(old, new.shape) for old, new in pairs if isinstance(old, Tensor) and isinstance(new, Tensor)]


def _review(closure: Snapshot) -> None:
    if changes := closure.restore():
        raise Changed(changes)
