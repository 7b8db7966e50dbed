"""One trip of a Python loop, as the body of an operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._capture.variables import Role
from hopcompat._roll import aliases, outcomes
from hopcompat._roll.branches import choose
from hopcompat._roll.items import Run, as_run, joined
from hopcompat._roll.packing import TENSOR, Constant, Differs, Form, Packed, Unrollable, unpack
from hopcompat._roll.sites import FLAG, Growing, Notes, Site, Subscript
from hopcompat._roll.variables import UNBOUND, Variables, shown

State = dict[str, Packed]


class Output(NamedTuple):
    """What a trip adds to one list."""

    rows: Packed
    mask: Tensor | None
    holder: Packed  # the name of a variable that ends the trip with the last of these items, or None


class Shared(Unrollable):
    """The trip changes a variable's value in place, so that it must not get a copy."""

    def __init__(self, name: str) -> None:
        super().__init__(f"It changes `{name}` in place.")
        self.name = name


class SharesSlice(Unrollable):
    """A tensor that was to be cut into rows is also reached another way."""


class HasNoTensors(Unrollable):
    """The loop computes only with Python's own values."""


@dataclass
class Trip:
    site: Site
    body: Callable[[Any, Any], object]
    device: torch.device
    lists: tuple[Growing, ...]
    shared: tuple[str, ...]  # variables that keep their object, and so are no carries
    follows_another: bool  # whether a trip has run in Python
    must_roll: bool
    notes: Notes | None  # for a trip around this one
    bases: dict[int, tuple[Any, Subscript]] = field(default_factory=dict)

    @property
    def __code__(self) -> CodeType:
        """`hopcompat.compile` tells loops apart by this."""
        return self.body.__code__

    def __call__(self, carry: State, rows: dict[Any, Any]) -> tuple[State, dict[str, Output]]:
        variables = Variables(self.site, self.body, self.device)
        with variables.restoring(), outcomes.setting(in_trip=True, ties=[]):
            before = self._start(variables, carry)
            versions = {name: [*map(_compat.version, packed.tensors)] for name, packed in carry.items()}
            self._run(variables, rows)
            after = variables.state(self.site.carried)
            new = {name: self._next(variables, name, carry[name], after) for name in carry}
            written = [name for name in carry if versions[name] != [*map(_compat.version, carry[name].tensors)]]
            self._check_identities(before, after, written)
            added = {growing.name: parts for growing in self.lists if (parts := variables[growing.name].parts)}
            runs = {name: [as_run(part, name, self.device) for part in parts] for name, parts in added.items()}
            items = {(name, i): run.padded for name in runs for i, run in enumerate(runs[name])}
            aliases.check_trip(items, [tensor for name in written for tensor in new[name].tensors])
            if self.notes is not None:
                aliases.note_side(self.notes, {**new, **items})
        if aliases.reaches([base for base, subscript in self.bases.values() if subscript.collector is not None]):
            raise SharesSlice("It reaches a tensor that it assigns by rows.")
        self._require_tensors(carry, rows["item"])
        return new, {name: _output(joined(runs[name], name), added[name][-1], after) for name in runs}

    def first_values(self, carry: State, rows: dict[Any, Any]) -> tuple[State, State]:
        """A step whose output is what the trip gives to variables that had no value."""
        variables = Variables(self.site, self.body, self.device)
        with variables.restoring(), outcomes.setting(in_trip=True, ties=[]):
            before = self._start(variables, carry)
            self.body(unpack(rows["item"], "the loop's index"), None)
            after = variables.state(self.site.carried)
            return carry, {name: variables.pack(name, value) for name, value in after.items() if name not in before}

    def _start(self, variables: Variables, carry: State) -> dict[str, Any]:
        for name, value in variables.every().items():
            if isinstance(value, Iterator):
                raise Unrollable(f"It reads from the iterator `{name}`. Stack the items into a tensor before the loop.")
        variables.record(self.lists, {})
        variables.assign(carry)
        for growing in self.lists:
            variables.extend(growing, [], carry)
        return variables.state(self.site.carried)

    def _run(self, variables: Variables, rows: dict[Any, Any]) -> None:
        def run() -> None:
            slices = {number: (base, subscript, rows.get(number)) for number, (base, subscript) in self.bases.items()}
            self.body(unpack(rows["item"], "the loop's index"), slices)

        flags = [variables[self.site.going]] if "may_end" in rows else []
        flags += [rows["is_real"]] if "is_real" in rows else []
        if flags:
            choose(self.site, variables, flags[0] & flags[-1], run, None, is_padding="may_end" not in rows)
        else:
            run()

    def _next(self, variables: Variables, name: str, old: Packed, after: Mapping[str, Any]) -> Packed:
        if name not in after:
            raise Differs(f"It deletes `{name}`, which is read later.")
        new = variables.pack(name, after[name])
        if new.type != old.type:
            raise Differs(
                f"`{shown(name)}` keeps changing its type.\n  before a trip: {old.type}\n  after it:      {new.type}\n"
                "Start it at its final type and size, and write into it: `out[t] = value`."
            )
        return new

    def _check_identities(self, before: Mapping[str, Any], after: Mapping[str, Any], written: list[str]) -> None:
        for name, value in after.items():
            is_same = value is before.get(name, UNBOUND)
            if name in self.shared and not is_same:
                raise Differs(f"It gives `{name}` another object, which only tensors, numbers and containers may get.")
            if name not in self.shared and is_same and (name in written or isinstance(value, (list, dict))):
                raise Shared(name)
            if name not in before:
                raise Differs(f"`{name}` gets a value on some trips only. Give it one before the loop.")
        if written and not self.follows_another:
            raise Differs(f"It writes to `{written[0]}` in place, and then assigns it. Write to a `.clone()`.")

    def _require_tensors(self, carry: State, item: Packed) -> None:
        """Rolled, a loop without any would only hide its numbers from the code that follows."""
        values = [item, *(packed for name, packed in carry.items() if not name.startswith(FLAG))]
        if self.must_roll or self.bases or any(TENSOR in packed.form.leaves for packed in values):
            return
        if not any(variable.role in (Role.CAPTURED, Role.REBOUND) for variable in aliases.active_session().stand_ins):
            raise HasNoTensors("It reads no tensor.")


def _output(run: Run, last: object, variables: Mapping[str, object]) -> Output:
    names = [name for name, value in variables.items() if value is last]
    return Output(run.padded, run.mask, Packed([], Form(None, (Constant(names[0] if names else None),))))
