"""An `if` in a rolled loop. On a traced condition it becomes a `cond` over the variables that its sides change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import checkpoint

from hopcompat import _compat, _context
from hopcompat._assertions import ensure
from hopcompat._call import Revised
from hopcompat._compat.export import constant_value
from hopcompat._compat.transforms import in_vmap
from hopcompat._errors import CarryError, HopCompatError
from hopcompat._operators.branches import cond, switch
from hopcompat._operators.routing import differs_by_lane
from hopcompat._roll import aliases, objects, outcomes
from hopcompat._roll.items import Segment, as_output, mask_of
from hopcompat._roll.packing import BARE_TENSOR, Differs, Opaque, Packed, Unrollable, widened, zeros_of
from hopcompat._roll.sites import Notes, Site, sites
from hopcompat._roll.variables import UNBOUND, Variables, shown
from hopcompat._staging import identity
from hopcompat._staging.assignments import Appends
from hopcompat._state.numbers import as_tensor
from hopcompat._state.types import Type, Widening
from hopcompat._trace import constants
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import current_session, is_under_no_grad, sizes_may_vary
from hopcompat._trace.variables import Role

Flag = bool | Tensor
Side = Callable[[], object]

# The flags for `break` that a tensor has decided
set_by_tensors: set[str] = set()


def truth(value: Any) -> Flag:
    if value is True or value is False:
        return value
    if type(value) is Number:
        value = True if (value.least or 0) > 0 else value.tensor
    elif isinstance(value, (torch.SymBool, torch.SymInt)) and free_unbacked_symbols(value):
        value = value != 0 if isinstance(value, torch.SymInt) else value
        is_known = statically_known_true(value) or statically_known_true(torch.sym_not(value))
        value = value if is_known else as_tensor(value, torch.device("cpu"))
    if not isinstance(value, Tensor) or value.numel() != 1:
        return bool(value)
    value = value.reshape(()) if value.ndim or _compat.is_tracing() else value
    return value if value.dtype == torch.bool else value != 0


def negated(flag: Flag) -> Flag:
    return ~flag if isinstance(flag, Tensor) else not flag


def is_traced(flag: Flag) -> bool:
    """Whether Python cannot branch on it."""
    return isinstance(flag, Tensor) and (_compat.is_tracing() or differs_by_lane(flag))


def holds(message: str, value: object) -> object:
    """What an `assert` tests in the place of `value`. A traced one becomes a check."""
    if not _compat.is_tracing() and not _compat.in_func_transform():
        return value
    if isinstance(flag := truth(value), Tensor) and is_traced(flag):
        ensure(flag, message, AssertionError)
        return True
    return flag


def branch(number: int, flag: Flag, first: Side, second: Side) -> None:
    if type(flag) is bool and _context.switches.export is None:
        first() if flag else second()
        return
    site = sites[number]
    if isinstance(flag, Tensor):
        set_by_tensors.update(site.breaks)
    if (export := _context.switches.export) is not None:
        flag = _in_export(export, site, flag)
    if not isinstance(flag, Tensor) or not is_traced(flag):
        first() if flag else second()
    elif site.raises[0] is not None:
        ensure(~flag, f"The code at {site.line} ran `{site.raises[0]}`.")
        second()
    elif site.raises[1] is not None:
        ensure(flag, f"The code at {site.line} ran `{site.raises[1]}`.")
        first()
    else:
        with uncatchable():
            is_merged = _merged(site, flag, first, second)
        if not is_merged:
            first() if _answer(site, flag) else second()


@contextlib.contextmanager
def uncatchable() -> Iterator[None]:
    """An error in a traced block happens on some trips only, so it ends the trace even if the user catches it."""
    try:
        yield
    except Exception as error:
        session = current_session() if outcomes.current.in_trip else None
        if session is not None and not ends_recomputation(error):
            session.refusal = session.refusal or error
        raise


def ends_recomputation(error: BaseException) -> bool:
    return type(error).__module__ == checkpoint.__name__


def _merged(site: Site, flag: Tensor, first: Side, second: Side) -> bool:
    """Returns False if no `cond` can merge the sides, and one of them may be taken instead."""
    try:
        choose(site, Variables(site, first, flag.device), flag, first, second)
    except (Differs, Opaque, CarryError):
        if current_session() is None and len(_answers_of_example(site)) != 1:
            raise
        return False
    return True


def _answers_of_example(site: Site) -> set[bool]:
    export = _context.switches.export
    return set() if export is None else (export.answers or {}).get(site, set())


def _answer(site: Site, flag: Tensor) -> Flag:
    """For a tensor, the capture traces the rest of the body once for each of its values."""
    if (session := current_session()) is None:
        (taken,) = _answers_of_example(site)
        message = f"The condition at {site.line} is {not taken}, and export kept only the example's side."
        ensure(flag if taken else ~flag, message)
        return taken
    answer = constants.decided(session, flag) if outcomes.current.decides and outcomes.current.in_trip else None
    return flag if answer is None else answer


def _in_export(export: _context.Export, site: Site, flag: Flag) -> Flag:
    """Outside the loops, a condition that is computed from constants is decided."""
    if export.way == "recording" and export.answers is not None:
        export.answers.setdefault(site, set()).add(bool(flag))
    elif isinstance(flag, Tensor) and _compat.is_exporting() and current_session() is None:
        with _compat.outer_modes_off():
            return flag if (value := constant_value(flag)) is None else bool(value)
    return flag


def choose(
    site: Site, variables: Variables, flag: Tensor, first: Side, second: Side | None, is_padding: bool = False
) -> None:
    """Without a `second` side, `first` is a whole trip, which a loop that has ended skips.

    With `is_padding` the caller drops what a skipped trip adds to lists, so that needs no mask.
    """
    notes = Notes()
    variables.release()
    # Under `no_grad`, a tensor that a side leaves alone or adds to a list keeps its gradient.
    if hands_on := is_under_no_grad():
        first, second = torch.no_grad()(first), second and torch.no_grad()(second)
    sides = [functools.partial(_traced_side, site, variables, flag.device, notes, side) for side in (first, second)]
    identity.note_skipping(second is None)
    try:
        with torch.enable_grad() if hands_on else contextlib.nullcontext():
            results = cond(flag, sides[0], sides[1])
    finally:
        identity.note_skipping(False)
    _take(variables, notes, results, is_padding)


def run_captured(site: Site, variables: Variables, device: torch.device, trip: Side) -> bool:
    """Run a trip as a branch with one side, if it asks for the truth of tensors, which export alone cannot trace.

    Under `vmap` every trip is: torch's own has no `if` on lanes, and cannot start a recurrent cell from None.
    """
    is_needed = in_vmap()

    def asking() -> None:
        with outcomes.setting(in_trip=True, outside=aliases.active_session().scope.names):
            trip()
        session = aliases.active_session()
        if not (is_needed or session.inner or any(variable.role is Role.CHECK for variable in session.stand_ins)):
            raise Unrollable

    variables.release()
    side = functools.partial(_traced_side, site, variables, device, notes := Notes(), asking)
    try:
        with _context.setting(programs=None, after_break=False, lowered=True):  # Like any trip apart, it is not kept.
            results = switch(torch.zeros((), dtype=torch.int64, device=device), [side])
    except Appends:
        raise
    except (Unrollable, HopCompatError):
        return False
    _take(variables, notes, results, is_padding=False)
    return True


def _take(variables: Variables, notes: Notes, results: dict[Any, Packed], is_padding: bool) -> None:
    aliases.tie(notes, results)
    variables.assign(results)
    objects.part(notes, variables.every())
    for growing in variables.lists:
        segments: list[Segment] = []
        while (rows := (growing.name, len(segments), "rows")) in results:
            mask = (growing.name, len(segments), "mask")
            is_masked = mask in notes.partial or (rows in notes.partial and not is_padding)
            segments.append(Segment(results[rows], results[mask].tensors[0] if is_masked else None))
        variables.extend(growing, segments, results)


def _traced_side(
    site: Site, variables: Variables, device: torch.device, notes: Notes, side: Side | None
) -> dict[Any, Packed]:
    """Each variable that some side changes, and what this one adds to lists, with zeros for what it lacks."""
    before, lists = variables.state(site.carried), variables.lists
    around = outcomes.current.copies
    if not outcomes.current.in_trip:
        outcomes.current.reached = aliases.active_session().scope.names
    with variables.restoring(), outcomes.setting(in_block=True, ties=[], copies=objects.Copies()):
        variables.record(lists, before, {})
        if side is not None:
            side()
        after = variables.state(site.carried)
        changed = [
            name for name, value in after.items() if name in notes.types or value is not before.get(name, UNBOUND)
        ]
        results: dict[Any, Packed] = {name: variables.pack(name, after[name]) for name in changed}
        for growing in lists:
            for position, part in enumerate(variables[growing.name].parts):
                objects.note_items(growing.name, [] if type(part) is Segment else [part])
                segment = as_output(part, growing.name, device)
                results[growing.name, position, "rows"] = segment.padded
                results[growing.name, position, "mask"] = Packed([mask_of(segment)], BARE_TENSOR)
                notes.partial.update([] if segment.mask is None else [(growing.name, position, "mask")])
        objects.note_side(notes, {name: after[name] for name in changed}, around, is_real=side is not None)
        if side is not None and not any(variables[name] is True for name in site.breaks):
            aliases.note_side(notes, results)
    _agree(notes, results)
    notes.partial.update(key for key in notes.types.keys() - results.keys() if key[-1] == "rows")
    return {key: widened(results[key], to) if key in results else zeros_of(to) for key, to in notes.types.items()}


def _agree(notes: Notes, results: dict[Any, Packed]) -> None:
    known: dict[Any, Type] = dict(notes.types)
    for key, packed in results.items():
        name = shown(key) if isinstance(key, str) else f"{key[0]}[-1]"
        first = known.get(key, packed.type)
        notes.types[key] = first.join(packed.type, Widening.ANY, sizes_may_vary() and isinstance(key, str))
        if notes.types[key] is None:
            raise Differs(
                f"`{name}` is {first} on one side of an `if` and {packed.type} on the other. Give both one type."
            )
    if notes.is_settled and str(notes.types) != str(known):
        notes.is_settled = False
        raise Revised  # This side returns more than one that was traced before it.
    notes.is_settled = True
