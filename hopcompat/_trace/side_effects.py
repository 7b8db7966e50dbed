"""What kind of thing a change to a Python object is, and what to tell the user if it cannot be carried."""

from __future__ import annotations

import dis
import operator
import types
import weakref
from collections.abc import Hashable

from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._errors import FIXED_SIZES, GROWS, describe
from hopcompat._results import same_type, sketch
from hopcompat._state.paths import MISSING, Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._trace.numbers import kind_of
from hopcompat._trace.outlining import codes_in

MOST_MEMOS = 256


def outermost(changes: list[Change]) -> list[Change]:
    """Without those inside a container that is itself replaced. The next trace works on a copy of that."""
    replaced: set[int] = set()
    for change in changes:
        if change.slot is not None and not change.slot.is_contents:
            _trees.flatten(change.before, lambda part: bool(replaced.add(id(part))))  # type: ignore[func-returns-value]
    return [change for change in changes if change.slot is None or id(change.slot.holder) not in replaced]


def is_append(change: Change) -> bool:
    if change.slot is None or not change.slot.is_contents or type(change.slot.holder) is not list:
        return False
    return len(change.after) > len(change.before) and all(map(operator.is_, change.before, change.after))


def is_memo(change: Change) -> bool:
    """Whether a table that is keyed by type has only gained an entry, and no tensor."""
    if change.slot is None or _has_tensors(change.after):
        return False
    if isinstance(change.slot.holder, set):
        return set(change.before) < set(change.after) and all(map(_names_a_type, {*change.after} - {*change.before}))
    return change.before is MISSING and _names_a_type(change.slot.key)


def _names_a_type(key: object) -> bool:
    if isinstance(key, tuple):
        return any(map(_names_a_type, key))
    return isinstance(key() if isinstance(key, weakref.ref) else key, type)


def _has_tensors(value: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _trees.leaves(value))


def is_derived_weight(change: Change) -> bool:
    """The hook-based `spectral_norm` and `weight_norm` make `weight` anew before each use."""
    slot = change.slot
    if slot is None or not isinstance(slot.holder, dict):
        return False
    parameters = slot.holder.get(_compat.MODULE_TABLES[0], ())
    return f"{slot.key}_orig" in parameters or f"{slot.key}_v" in parameters


def convert_stale_weights(changes: list[Change]) -> None:
    """`.to()` skips a derived weight."""
    for change in filter(is_derived_weight, changes):
        before, after = change.before, change.after
        if change.slot and isinstance(before, Tensor) and isinstance(after, Tensor) and not same_type(before, after):
            change.before = before.detach().to(after.device, after.dtype)
            change.slot.set(change.before)


def may_be_created(change: Change) -> bool:
    """Whether the place was empty, as opposed to holding an earlier object or growing."""
    return change.before is MISSING or all(leaf is None for leaf in _trees.leaves(change.before))


def state_of(name: str, value: object) -> Hashable:
    """A place that changes its type twice from the same state will go on changing."""
    kinds = [Tensor if isinstance(leaf, Tensor) else kind_of(leaf) or type(leaf) for leaf in _trees.leaves(value)]
    return name, tuple(map(id, kinds))


def disagreement(change: Change) -> str:
    return (
        f"The branches leave values of different types in `{change.name}`.\n"
        f"  before: {_shown(change.before)}\n  one of them: {_shown(change.after)}\n"
        "Give it a value of its final type before the branch, or assign it in every branch."
    )


def gets_second_name(name: str) -> str:
    return (
        f"The body assigns `{name}` a container that has another name too, and a graph could only give it a copy.\n"
        "Assign a copy, or its tensors."
    )


def changed_and_replaced(name: str) -> str:
    return (
        f"The body changes what `{name}` holds, and also gives `{name}` another container.\n"
        "Do one of the two: assign its items, or make a new container each time."
    )


def problem(change: Change) -> str:
    if change.slot is None:
        return (
            f"The body advances or changes `{change.name}`. A lowered body runs once in Python, not once a trip.\n"
            "Use torch's random functions and tensors, or make the values first and pass them as `xs`."
        )
    if change.slot.is_contents:
        return (
            f"The body changes `{change.name}`, a Python side effect that cannot be carried.\n"
            f"  before: {len(change.before)} items\n  after:  {len(change.after)} items\n"
            "Return the values from `scan`, which stacks them, or write them into a tensor: `out[i] = value`."
        )
    values = f"  before: {_shown(change.before)}\n  after:  {_shown(change.after)}\n"
    if not _has_tensors(change.after):
        return (
            f"The body changes `{change.name}`, a Python side effect that cannot be carried.\n{values}"
            "Only tensors and numbers can go on changing. Keep anything else in a local variable."
        )
    pairs = zip(_trees.leaves(change.before), _trees.leaves(change.after))
    grows = any(isinstance(a, Tensor) and isinstance(b, Tensor) and 0 < a.numel() < b.numel() for a, b in pairs)
    fix = f"{FIXED_SIZES} {GROWS}" if grows else "Give it a value of its final type before the loop."
    return f"The body assigns `{change.name}` a value of another type.\n{values}State must settle on one type. {fix}"


def _shown(value: object) -> str:
    if value is MISSING:
        return "not set"
    if type(value) in (bool, int, float, str):
        return repr(value)
    return sketch(value) if _has_tensors(value) else describe(value)


def is_told_from_stand_in(slot: Slot, closure: Snapshot) -> bool:
    """Whether the user's code says `name is True` or `type(name)`, which would not take a traced number for one."""
    name = slot.key if isinstance(slot.key, str) and slot.key != "cell_contents" else slot.name
    functions = [value for value in closure.objects if isinstance(value, types.FunctionType)]
    codes = [code for function in functions for code in codes_in(function.__code__)]
    for code in (code for code in codes if name in (*code.co_names, *code.co_freevars, *code.co_consts)):
        steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
        for position in (i for i, step in enumerate(steps) if step.argval == name and step.opname.startswith("LOAD")):
            before, after = steps[max(position - 2, 0) : position], steps[position + 1 : position + 3]
            is_identity = [step.opname for step in after] == ["LOAD_CONST", "IS_OP"] and type(after[0].argval) is bool
            if is_identity or ("CALL" in after[0].opname and "type" in [step.argval for step in before]):
                return True
    return False
