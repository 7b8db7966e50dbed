"""One trip of a Python loop, as the body of an operator."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._call import References, Use
from hopcompat._errors import FIXED_SIZES, GROWS
from hopcompat._roll import aliases, objects, outcomes, surroundings, wrappers, zeros
from hopcompat._roll.branches import choose
from hopcompat._roll.eager import eager_trip
from hopcompat._roll.items import Collects, Segment, as_output, joined
from hopcompat._roll.packing import BARE_TENSOR, Differs, Packed, Unrollable, unpack, zeros_of
from hopcompat._roll.scans import Values, flat
from hopcompat._roll.sites import FLAG, Growing, Notes, Signature, Site, Subscript
from hopcompat._roll.variables import UNBOUND, Variables, shown
from hopcompat._staging import identity
from hopcompat._state.types import TENSOR, Constant, Form
from hopcompat._trace.session import sizes_may_vary
from hopcompat._trace.variables import Role

# (the item, the rows of subscripts) -> nothing
Body = Callable[[Any, Any], object]
State = dict[str, Packed]


class SharesSlice(Unrollable):
    """A tensor that was to be cut into rows is also reached another way."""


class HasNoTensors(Unrollable):
    """The loop computes only with Python's own values."""


class AddsItems(Unrollable):
    """A trip adds to a list that was taken to stay empty."""


class Repeats(Unrollable):
    """Each trip adds the same tensor to a list."""

    def __init__(self, name: str, holder: str) -> None:
        super().__init__(f"It adds `{holder}` to `{name}`, and writes it in place. Add a `.clone()`.")
        self.pair = name, holder


@dataclass
class Trip:
    site: Site
    body: Body
    device: torch.device
    lists: tuple[Growing, ...]
    shared: tuple[str, ...]  # variables that keep their object, and so are no carries
    kept: tuple[object, ...]  # likewise, the objects inside carried variables
    settled: int  # how many trips have run in Python since a trace asked for that
    makes_a_trip: bool
    must_roll: bool
    notes: Notes | None  # for a trip around this one
    bases: dict[int, tuple[Any, Subscript]] = field(default_factory=dict)
    may_be_skipped: bool = False  # because the loop has ended
    private: tuple[str, ...] = ()  # the variables that start as zeros of ours
    blanks: dict[str, object] = field(default_factory=dict)  # the true first values of variables that start as zeros
    least_index: int | None = None  # once trips have been peeled
    most_index: int | None = None  # if a loop inside needs a bound for the list that it fills
    count: Tensor | None = None  # of the host calls, if this is the outermost loop and makes any
    advances: bool = False  # whether each trip takes an item from wrappers
    repeated: tuple[tuple[str, str], ...] = ()  # each list that gets a shared variable's very tensor on every trip
    read_whole: tuple[str, ...] = ()  # the lists whose carries have all their items, and not only the loop's
    earlier: Mapping[str, Packed] = field(default_factory=dict)  # the rows of the lists that are carries
    may_collect: bool = False  # whether its lists could be carries, and are not
    has_tracked_items: bool = False  # under `no_grad`, whether it is over a list whose items require grad

    def __call__(self, carry: State, rows: Values) -> tuple[State, Values]:
        """For each list, the outputs are its new `rows`, their `mask`, and a `holder`: a variable with the last."""
        if _compat.runs_for_real():  # for validation
            begin = wrappers.begin_trip if self.advances else lambda: None
            loop = self.site, self.body, self.device, self.lists, self.bases
            new, real = eager_trip(*loop, carry, rows["item"], begin, self._readable)
            return new, {key: value for key, value in real.items() if key[0] not in dict(self.repeated)}
        names = aliases.active_session().scope.names
        outcomes.current.reached = names
        if self.blanks:
            self._check_blanks(carry, rows)
        variables = Variables(self.site, self.body, self.device)
        with variables.restoring(), _in_trip():
            before = self._start(variables, carry)
            start = objects.Start({name: before[name] for name in carry if name in self.site.carried})
            versions = {name: [*map(_compat.version, packed.tensors)] for name, packed in carry.items()}
            self._run(variables, rows)
            _refuse_iterators(variables, may_write=False)  # A file that it writes has a stand-in.
            after = variables.state(self.site.carried)
            new = {name: self._next(variables, name, carry[name], after) for name in carry}
            written = [name for name in carry if versions[name] != [*map(_compat.version, carry[name].tensors)]]
            self._check_identities(before, after)
            added = {growing.name: parts for growing in self.lists if (parts := variables[growing.name].parts)}
            added = {name: parts for name, parts in added.items() if not self._repeats(name, parts, before)}
            segments = {name: [as_output(part, name, self.device) for part in parts] for name, parts in added.items()}
            items: Values = {(name, i): segment.padded for name in segments for i, segment in enumerate(segments[name])}
            for name, parts in added.items():
                objects.note_items(name, [part for part in parts if type(part) is not Segment])
            start.check(self.site, after, self.settled)
            for (name, _), packed in items.items():
                escapes = name in self.site.escaping or name in outcomes.current.outer
                for tensor in packed.tensors:
                    identity.note_item(name, tensor, name in self.site.written_later, escapes)
            aliases.check_trip(items, [tensor for name in written for tensor in new[name].tensors])
            if self.notes is not None:
                aliases.note_side(self.notes, {**new, **items})
        if aliases.reaches([base for base, subscript in self.bases.values() if subscript.collector is not None]):
            raise SharesSlice("It reaches a tensor that it assigns by rows.")
        self._require_tensors(carry, rows["item"])
        if self.notes is None:
            surroundings.check_trip(names)
        outputs = [_outputs(name, joined(segments[name], name), added[name][-1], after) for name in segments]
        return new, {key: packed for values in outputs for key, packed in values.items()}

    def signature(self, carry: State, rows: Values) -> Signature | None:
        """None unless its `body` and its `bases` are the only objects that it holds."""
        if self.kept or self.earlier or self.notes or self.count is not None:
            return None
        subscripts = [(number, subscript) for number, (_, subscript) in self.bases.items()]
        fields = vars(self) | {"body": None, "bases": subscripts, "blanks": repr(self.blanks), "earlier": None}
        return Signature((*fields.values(), flat(carry).form, flat(rows).form))

    @property
    def _readable(self) -> dict[str, Packed]:
        return {name: self.earlier[name] for name in self.read_whole}

    def _repeats(self, name: str, parts: list[object], variables: Mapping[str, object]) -> bool:
        """Whether a list gets a tensor that the trips write in place, so that all its new items are that tensor."""
        holder = next((other for other in self.shared if variables.get(other) is parts[0]), None)
        is_repeated = holder is not None and len(parts) == 1 and isinstance(parts[0], Tensor)
        # Such items are appended when the loop has ended, so no trip may look for them.
        growing = next(growing for growing in self.lists if growing.name == name)
        is_repeated &= not (growing.at_front or growing.lookback or growing.is_counted or name in self.read_whole)
        if is_repeated and holder is not None and (name, holder) not in self.repeated:
            raise Repeats(name, holder)
        if not is_repeated and name in dict(self.repeated):
            raise Unrollable(f"It adds to `{name}` in another way on each call.")
        return is_repeated

    def results(self, carry: State, rows: Values, start: Mapping[str, object]) -> Values:
        """All that a trip gives, of whatever types, if some variables `start` with other values."""
        variables = Variables(self.site, self.body, self.device)
        with variables.restoring(), _in_trip():
            self._start(variables, carry)
            for name, value in start.items():
                variables[name] = value
            self._run(variables, rows)
            results: Values = {
                n: variables.pack(n, value)
                for n, value in variables.state(self.site.carried).items()
                if n not in self.shared or n in start
            }
            for name in (growing.name for growing in self.lists):
                results |= {
                    (name, i): as_output(part, name, self.device).padded for i, part in enumerate(variables[name].parts)
                }
        return results

    def first_values(self, carry: State, rows: Values) -> tuple[State, Values]:
        """A step whose output is what the trip gives to variables that had no value."""
        results = self.results(carry, rows, {})
        return carry, {name: results[name] for name in self.site.carried if name in results and name not in carry}

    def references(self, carry: State) -> References:
        """What the user's function does with the tensors of `carry`."""
        site, uses = self.site, list[Use | None]()
        for name, packed in carry.items():
            is_in_object = packed.form.structure is not None and packed.form.structure.type is not tuple
            can_change = is_in_object and not isinstance(packed.form.around([None] * len(packed.form.leaves)), tuple)
            use = Use(
                name in site.read_after,
                name in site.written_later or (is_in_object and name in site.changed_later),
                name in site.with_other_names,
                name in self.private,
                can_change,
            )
            is_variable = name in site.carried and not name.startswith(FLAG)
            uses += [use if is_variable and kind == TENSOR else None for kind in packed.form.kinds]
        writes_others = site.writes_others_later or not site.written_later.isdisjoint(self.shared)
        return References(tuple(uses), writes_others, self.settled, self.makes_a_trip, self.has_tracked_items)

    def _check_blanks(self, carry: State, rows: Values) -> None:
        variables = Variables(self.site, self.body, self.device)
        types = {name: (carry.get(name) or variables.pack(name, variables[name])).type for name in self.blanks}

        def from_zeros() -> Values:
            return self.results(carry, rows, {name: unpack(zeros_of(like), name) for name, like in types.items()})

        if not zeros.are_same(lambda: self.results(carry, rows, self.blanks), from_zeros):
            raise Differs("Its first trip is not that from zeros.")

    def _start(self, variables: Variables, carry: State) -> dict[str, Any]:
        _refuse_iterators(variables, may_write=True)
        variables.record(self.lists, {}, self._readable)
        variables.assign(carry)
        for growing in self.lists:
            variables.extend(growing, [], carry)
        return variables.state(self.site.carried)

    def _run(self, variables: Variables, rows: Values) -> None:
        def run() -> None:
            slices = {number: (base, subscript, rows.get(number)) for number, (base, subscript) in self.bases.items()}
            if self.advances:
                wrappers.begin_trip()
            item = unpack(rows["item"], "the loop's index")
            if self.least_index is not None:
                index = item[0] if type(item) is tuple else item
                index.least, index.most = self.least_index, self.most_index
            self.body(item, slices)

        flags = [variables[self.site.going]] if self.may_be_skipped and self.site.going else []
        flags += [rows["is_real"].tensors[0]] if "is_real" in rows else []
        if flags:
            choose(self.site, variables, flags[0] & flags[-1], run, None, is_padding=not self.may_be_skipped)
        else:
            run()

    def _next(self, variables: Variables, name: str, old: Packed, after: Mapping[str, Any]) -> Packed:
        if name not in after:
            raise Differs(f"It deletes `{name}`, which is read later.")
        new = variables.pack(name, after[name])
        if new.form != old.form or old.type.join(new.type, any_sizes=sizes_may_vary()) is None:
            only_grows = new.form == old.form and old.type.join(new.type, any_sizes=True) is not None
            raise Differs(
                f"`{shown(name)}` keeps changing its type.\n  before a trip: {old.type}\n  after it:      {new.type}\n"
                + (f"{FIXED_SIZES} {GROWS}" if only_grows else "Start it at the type and rank that it is to have.")
            )
        if self.may_collect and old.type.join(new.type) is None:
            raise Collects(f"`{shown(name)}` would be copied on every trip, since a trip may be skipped.")
        return new

    def _check_identities(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        same = [name for name, value in after.items() if value is before.get(name, UNBOUND)]
        kept = [n for n in same if n not in self.shared and isinstance(after[n], Tensor) and not self._is_ours(n)]
        for name in after:
            if name in self.shared and name not in same:
                raise Differs(f"It gives `{name}` another object, which only tensors, numbers and containers may get.")
            if name in kept:
                raise objects.Shared(name, others=kept)
            if name not in before:
                raise Differs(f"`{name}` gets a value on some trips only. Give it one before the loop.")

    def _is_ours(self, name: str) -> bool:
        return name.startswith(FLAG) or name in self.private

    def _require_tensors(self, carry: State, item: Packed) -> None:
        """Rolled, a loop without any would only hide its numbers from the code that follows."""
        values = [item, *(packed for name, packed in carry.items() if not name.startswith(FLAG))]
        if self.must_roll or self.bases or any(TENSOR in packed.form.leaves for packed in values):
            return
        if not any(variable.role in (Role.CAPTURED, Role.REBOUND) for variable in aliases.active_session().stand_ins):
            raise HasNoTensors("It reads no tensor.")


def _refuse_iterators(variables: Variables, may_write: bool) -> None:
    """Before a trip, a file may be there to be written. After it, only files are of interest."""
    for name, value in variables.every().items():
        if isinstance(value, io.IOBase):
            is_read = not value.closed and (not value.writable() if may_write else value.readable())
        else:
            is_read = may_write and isinstance(value, Iterator)
        if is_read:
            raise Unrollable(f"It reads from the iterator `{name}`. Stack the items into a tensor before the loop.")


def _in_trip() -> contextlib.AbstractContextManager[None]:
    outside = aliases.active_session().scope.names
    oldest = outcomes.current.oldest if outcomes.current.in_trip else outside
    return outcomes.setting(in_trip=True, outside=outside, oldest=oldest, ties=[], copies=objects.Copies())


def _outputs(name: str, segment: Segment, last: object, variables: Mapping[str, object]) -> Values:
    outputs: Values = {(name, "rows"): segment.padded}
    if segment.mask is not None:
        outputs[name, "mask"] = Packed([segment.mask], BARE_TENSOR)
    elif holders := [holder for holder, value in variables.items() if value is last]:
        outputs[name, "holder"] = Packed([], Form(None, (Constant(holders[0]),)))
    return outputs
