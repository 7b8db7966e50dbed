"""One attempt to run the rest of a loop as a `scan` or a `while_loop`. If its trace fails, all is as it was."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat, _context, _trees
from hopcompat._compat.transforms import in_vmap
from hopcompat._ir.slices import Part
from hopcompat._roll import (
    aliases,
    collecting,
    listed,
    objects,
    outcomes,
    output,
    scans,
    sequences,
    shortcuts,
    slices,
    surroundings,
    whiles,
    zeros,
)
from hopcompat._roll.branches import is_traced
from hopcompat._roll.collecting import Collecting
from hopcompat._roll.items import Collects, Items, Recording, Segment, as_segment, joined
from hopcompat._roll.packing import BARE_TENSOR, Differs, Opaque, Packed, Unrollable, zeros_of
from hopcompat._roll.plans import MOST_PEELED, Plan
from hopcompat._roll.scans import Values, scan
from hopcompat._roll.sequences import Count, Counted, Range
from hopcompat._roll.sites import Notes, Site
from hopcompat._roll.surroundings import NOTHING
from hopcompat._roll.trips import Body, State, Trip
from hopcompat._roll.variables import UNBOUND, Variables
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import current_session, sizes_may_vary

# A loop that may end early and fills a list runs in scans of this length, then twice that, and so on.
FIRST_STRETCH = 64


@dataclass
class Attempt:
    _site: Site
    _body: Body
    _sequence: Counted
    _finders: Sequence[slices.Finder]
    _variables: Variables
    _device: torch.device
    _plan: Plan
    _ends_on_tensor: bool
    done: int  # how many trips have run
    _listens: bool  # whether it is the outermost, and can make host calls
    said: int = 0  # how much output the operator that failed has made
    is_finishing: bool = False  # An operator has run, so that a failure must not lead to another attempt.
    _lengths: dict[str, Count] = field(default_factory=dict)  # with which the lists that are carries start

    def run(self) -> str:
        """Returns the operator's name."""
        count = self._sequence.count
        has_rows = bool(self._sequence.sources or self._site.subscripts)
        is_open = count is None or type(count) is Number
        if outcomes.current.outer:
            self._variables = Variables(self._site, self._body, self._device)  # It now has those lists too.
        self._variables.release()
        with self._keeping(), outcomes.setting(decides=self._plan.decides and outcomes.current.decides):
            may_be_while = is_open or (self._site.going is not None and not has_rows)
            if may_be_while and (self._plan.collects or not self._may_add_items()):
                while self._as_while_loop():
                    self.is_finishing = False
                return "while_loop"
            self._as_scans()
        return "scan"

    def _may_add_items(self) -> bool:
        """A list that the peeled trips have left empty most often stays so, as one for optional outputs does."""
        is_unknown = self._plan.adds_items or not self._plan.peeled
        return any(is_unknown or self._variables[growing.name].parts for growing in self._variables.lists)

    def _keeping(self) -> contextlib.AbstractContextManager[None]:
        """The objects inside variables that a trip hands back stay themselves, and the capture sees what changes."""
        if not self._plan.kept:
            return contextlib.nullcontext()
        found = [_trees.containers(self._variables[name])[at : at + 1] for name, at in self._plan.kept]
        return outcomes.setting(kept=(*outcomes.current.kept, *(node for nodes in found for node in nodes)))

    @contextlib.contextmanager
    def _emptied(self) -> Iterator[tuple[Trip, State]]:
        """While an operator runs, the variables are unbound: a guard must not take their values for constants."""
        site, variables = self._site, self._variables
        lists = tuple(variables.lists)
        grown = [growing.name for growing in lists]
        for name, value in variables.every().items():
            if type(value) is Items and name not in grown and not value.has_segments and not value.is_outer:
                variables[name] = value.plain()
        carry, shared = {}, {*self._plan.shared, *(name for name, value in site.latches if variables[name] is value)}
        for name, value in variables.state([name for name in site.carried if name not in shared]).items():
            try:
                carry[name] = variables.pack(name, value)
            except Opaque:
                shared.add(name)
        must_roll = self._ends_on_tensor or isinstance(self._sequence.count, torch.SymInt)
        notes = Notes() if outcomes.current.in_trip else None
        count, going = self._sequence.count, site.going is not None and variables[site.going]
        makes_a_trip = (count is None or type(count) is int) and not is_traced(going)
        facts = tuple(sorted(shared)), outcomes.current.kept, self._plan.settled, makes_a_trip
        trip = Trip(site, self._body, self._device, lists, *facts, must_roll, notes)
        if self._plan.peeled or self._plan.bounds_index:
            trip.least_index = sequences.rising_index(self._sequence, self._plan.peeled)
        if self._plan.bounds_index and type(count) is int:
            trip.most_index = sequences.rising_index(self._sequence, count - 1)
        trip.advances, trip.repeated = self._listens and bool(self._sequence.wrappers), self._plan.repeated
        if trip.advances and self._plan.surroundings.actions is None:
            raise output.Wanted
        for wrapper in self._sequence.wrappers:
            wrapper.started = self.done
        copying = objects.copying({name: variables[name] for name in site.carried if name in carry})
        with variables.restoring(), surroundings.channel_for(self._plan.surroundings) as channel, copying:
            trip.count = None if channel is None else channel.count
            for name in (*grown, *[name for name in site.assigned if name not in shared]):
                variables[name] = UNBOUND
            try:
                yield trip, carry
            except BaseException:
                self.said = outcomes.current.said if channel else 0
                raise

    def _add_first_values(self, trip: Trip, carry: State) -> None:
        """Zeros for the variables that have no value yet. A scan without steps gives their types."""
        if all([name in carry or name in trip.shared or name in self._site.deleted for name in self._site.carried]):
            return
        empty = self._types_of(trip.first_values, carry)
        trip.private += tuple(empty)
        carry.update({name: packed.map(lambda rows: rows.new_zeros(rows.shape[1:])) for name, packed in empty.items()})

    def _earlier_items(self) -> State:
        """What the lists that are carries start from, where their items tell. One that is not read starts empty."""
        found = {}
        for growing in self._variables.lists if self._plan.collects else ():
            items = self._variables[growing.name]
            if growing.name in self._plan.read_whole:
                parts = (items.everything() if isinstance(items, Recording) else items).parts
                if not parts:
                    raise Differs(f"`{growing.name}` has no item yet.")
                rows = joined([as_segment(part, growing.name, self._device) for part in parts], growing.name).rows
                found[collecting.key(growing)] = rows.map(torch.clone)
        return found

    def _collecting(self, trip: Trip, carry: State, earlier: State) -> Trip | Collecting:
        """Completes `carry`, and returns the step for it."""
        held = {growing.name: earlier[key] for growing in trip.lists if (key := collecting.key(growing)) in earlier}
        trip.read_whole, trip.earlier = tuple(held), held
        self._add_first_values(trip, carry)
        if not self._plan.collects:
            return trip
        step, self._lengths = Collecting(trip), {key: rows.tensors[0].shape[0] for key, rows in earlier.items()}
        if len(earlier) < len(trip.lists):
            earlier = self._types_of(step.first_items, carry) | earlier
        carry.update(earlier)
        trip.earlier = {}
        return step

    def _types_of(self, step: Callable[[Values, Values], tuple[Values, Values]], carry: State) -> Values:
        """The outputs of a scan without steps."""
        rows = {"item": self._sequence.rows(Range(self.done, 1, 0), self._device)}
        empty = scan(step, self._body, carry, rows)[1]
        if (session := current_session()) is not None:
            del session.inner[-1:]  # `explain` would show it as a loop.
        return empty

    def _start_from_zeros(self, trip: Trip, carry: State, rows: Values, blanks: dict[str, object]) -> State:
        """Returns those zeros that are no carries, since the trips write to them."""
        known = self._plan.zeros
        assert known is not None
        key = *blanks, *[(tensor.shape[1:], tensor.dtype) for packed in rows.values() for tensor in packed.tensors]
        if _compat.is_tracing() or (types := known.get(key)) is None:
            first = {name: packed.map(lambda tensor: tensor[0]) for name, packed in rows.items()}
            found = zeros.types_of(lambda: trip.results(carry, first, blanks))
            types = {name: found[name] for name in blanks if name in found}
            known.update({} if _compat.is_tracing() else {key: types})
        start = {name: zeros_of(like) for name, like in types.items()}
        trip.blanks, trip.private = {name: blanks[name] for name in types}, tuple(types)
        carry.update({name: packed for name, packed in start.items() if name not in trip.shared})
        self._variables.assign(written := {name: packed for name, packed in start.items() if name in trip.shared})
        return written

    def _finish(self, trip: Trip, final: State, is_last: bool = True) -> None:
        """A number that nothing reads is not fetched from the device."""
        site, self.is_finishing = self._site, True
        if trip.notes is not None:
            aliases.tie(trip.notes, final)
        wanted, is_last = site.read_after | {site.going}, is_last and not self._sequence.wrappers
        self._variables.assign({name: value for name, value in final.items() if name in wanted or not is_last})
        for growing in trip.lists:
            if (rows := final.get(key := collecting.key(growing))) is not None:
                start = self._lengths.get(key, 0)
                self._variables.extend(growing, [Segment(rows.map(functools.partial(_after, start)))], final)

    def _as_while_loop(self) -> bool:
        """Returns whether it has only paused."""
        sequence, device, count = self._sequence, self._device, self._sequence.count
        if sequence.sources:
            raise Unrollable("It zips a tensor with a range that ends on a tensor. Index the tensor in its body.")
        earlier = self._earlier_items()
        with self._emptied() as (trip, carry):
            step = self._collecting(trip, carry, earlier)
            counters = whiles.counters(sequence, self.done, device)
            signature = trip.signature(carry, counters) if step is trip and self._listens else None
            most_trips = count - self.done if type(count) in (int, torch.SymInt) else None
            with _context.setting(trips_before=self.done):
                final, paused = whiles.stretch(step, trip, carry, counters, most_trips, signature)
        self._finish(trip, final, is_last=paused is None)
        if paused is not None:
            self.done += paused
        elif signature and self._is_repeatable:
            shortcuts.remember_while(trip, signature, carry, sequence, self.done)
        return paused is not None

    @property
    def _is_repeatable(self) -> bool:
        """Whether one operator has made all the trips that were not peeled, with no stand-in and no output."""
        return self.done == self._plan.peeled and not self._plan.bounds_index and self._plan.surroundings == NOTHING

    def _as_scans(self) -> None:
        count = self._sequence.count
        if self._site.going is None or _compat.is_tracing() or in_vmap():
            if type(count) is Number and count.most is not None:
                self._as_scan(max(count.most - self.done, 0), is_last=True, wanted=count.tensor - self.done)
                return
            if (count is None or type(count) is Number) and outcomes.is_only_listing():
                count = self.done + FIRST_STRETCH
            elif count is None or type(count) is Number:
                is_fixed = (current_session() is not None and not sizes_may_vary()) or not _compat.is_tracing()
                raise (Unrollable if is_fixed else Collects)(
                    "It fills a list, and nothing bounds that list's length, as one graph needs. Write it as "
                    "`for _ in range(limit)` with a `break`."
                )
            self._as_scan(sequences.at_least_zero(count - self.done), is_last=True)
            return
        length = FIRST_STRETCH
        while self._variables[self._site.going] and self.done != count:
            is_last = count is not None and count - self.done < 2 * length
            length = count - self.done if is_last else length
            self._as_scan(length, is_last)
            self.done, length = self.done + length, 2 * length
            self.is_finishing = False

    def _as_scan(self, length: Count, is_last: bool, wanted: Tensor | None = None) -> None:
        """If only a number of the trips is `wanted`, the others are skipped."""
        site, device = self._site, self._device
        trips = Range(self.done, 1, length)
        found = (
            slices.find(site, self._finders, self._sequence, trips) if self._plan.has_slices and wanted is None else {}
        )
        rows: Values = {}
        positions: Range | Tensor = Range(0, 1, length)
        if padding := _padding(length):
            numbers = torch.arange(length + padding, device=device)
            positions, rows["is_real"] = numbers.clamp(max=length - 1), Packed([numbers < length], BARE_TENSOR)
        if wanted is not None:
            rows["is_real"] = Packed([torch.arange(length, device=device) < wanted], BARE_TENSOR)
        rows["item"] = self._sequence.rows(trips.of(positions), device)
        rows.update({n: part.rows.rows(positions, device) for n, part in found.items() if not part.subscript.collector})
        starts = {
            name: self._variables[name] for name in site.carried if self._plan.zeros is not None and not self.done
        }
        earlier = self._earlier_items()
        with self._emptied() as (trip, carry):
            trip.may_collect = (
                bool(trip.lists) and site.going is not None and not (self._sequence.sources or site.subscripts)
            )
            trip.bases = {number: (part.base, part.subscript) for number, part in found.items()}
            trip.may_be_skipped, written = site.going is not None or wanted is not None, {}
            if blanks := {name: value for name, value in starts.items() if zeros.is_blank(value)}:
                written = self._start_from_zeros(trip, carry, rows, blanks)
            step = self._collecting(trip, carry, earlier)
            read = [part for part in (self._sequence, *(part.rows for part in found.values())) if part.are_items]
            is_plain = step is trip and not read and self._listens
            signature, bases = trip.signature(carry, rows) if is_plain else None, [p.base for p in found.values()]
            copied = listed.copied(sources := [source for part in read for source in part.sources])
            trip.has_tracked_items = not torch.is_grad_enabled() and listed.require_grad(sources)
            with _context.setting(copied=copied, trips_before=self.done):
                final, outputs = scan(step, self._body, carry, rows, step.references, bool(read), signature, bases)
        self._finish(trip, {**final, **written}, is_last)
        if signature and self._is_repeatable and self._plan.has_slices and site.going is None:
            shortcuts.remember_scan(trip, signature, carry, rows, self.done)
        for name, holder in trip.repeated:
            self._variables[name].extend([self._variables[holder]] * length)
        for growing in trip.lists:
            if (segment := scans.segment(growing.name, outputs, padding, final)) is None:
                continue
            if (target := slices.target_of(growing.name, found)) is not None:
                slices.write(target, segment)
            else:
                self._variables.extend(growing, [segment], final)


def _padding(length: Count) -> int:
    """How many idle trips make a dynamic length at least 2. Export assumes that of a size, and cannot scan none."""
    if not isinstance(length, torch.SymInt) or not _compat.is_exporting():
        return 0
    return next((extra for extra in range(MOST_PEELED + 2) if statically_known_true(length + extra >= 2)), 2)


def _after(start: Count, rows: Tensor) -> Tensor:
    if type(start) is int and start == 0:
        return rows
    return Part(0, start, rows.shape[0] - start).of(rows) if _compat.is_tracing() else rows[start:]
