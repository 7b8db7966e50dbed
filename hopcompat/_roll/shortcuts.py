"""A warm call of a plain loop. It makes the request that the last call made, without a plan or an attempt.

Only a program's guard says whether that request is right for this call. If it is not, nothing has happened, and the
loop takes the long way.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import CellType
from typing import NamedTuple, cast

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._context import Programs, switches
from hopcompat._roll import branches, iterables, outcomes, scans, slices, whiles
from hopcompat._roll.items import Items, Segment
from hopcompat._roll.packing import BARE_NUMBER, BARE_TENSOR, Opaque, Packed, unpack, zeros_of
from hopcompat._roll.sequences import Counted, Range, rising_index
from hopcompat._roll.sites import Layout, Signature, Site
from hopcompat._roll.trips import Body, State, Trip
from hopcompat._roll.variables import UNBOUND, pack_variable
from hopcompat._state.numbers import as_tensor
from hopcompat._state.types import Form, Type

_LONGEST_KEPT = 4096  # The numbers of a range up to this length are made once.
_EMPTY = CellType()


class _Carried(NamedTuple):
    name: str
    cell: int  # its position in the body's closure
    form: Form
    zeros: Type | None  # what it starts from, if it is blank


# What a call scans, the tensors that its subscripts index, and those of the subscripts that are assigned
_Rows = tuple[Sequence[Tensor], Sequence[object], dict[int, slices.Slice]]


def take(site: Site, iterable: object, body: Body, finders: Sequence[slices.Finder], done: int = 0) -> bool:
    """Returns whether the loop has run. Its first `done` trips have been peeled."""
    programs = switches.programs
    if programs is None or (shortcut := programs.shortcuts.get((site, torch.is_grad_enabled(), done))) is None:
        return False
    if not switches.after_break or switches.hooks_outside is not None or switches.first_draws is not None:
        return False
    state = outcomes.current
    return (
        _compat.is_undisturbed() and not (state.outer or state.kept) and shortcut.run(programs, iterable, body, finders)
    )


def remember_scan(trip: Trip, signature: Signature, carry: State, rows: scans.Values, done: int) -> None:
    if switches.programs is not None and _is_plain(trip, carry):
        switches.programs.shortcuts[trip.site, torch.is_grad_enabled(), done] = _Scan(
            trip, signature, carry, rows, done
        )


def remember_while(trip: Trip, signature: Signature, carry: State, numbers: Counted, done: int) -> None:
    if switches.programs is not None and _is_plain(trip, carry) and type(numbers) is Range and _is_known(numbers):
        shortcut = _While(trip, signature, carry, numbers, done)
        switches.programs.shortcuts[trip.site, torch.is_grad_enabled(), done] = shortcut


def _is_plain(trip: Trip, carry: State) -> bool:
    if trip.site.latches or trip.repeated or trip.private != (*trip.blanks,):
        return False
    # A list or a dict would be carried as a copy, of which the original must be watched.
    has_copies = any(packed.form.structure is not None and not _is_tuple(packed.form) for packed in carry.values())
    return not has_copies and {*trip.blanks} <= carry.keys() <= {*trip.site.carried}


def _is_known(numbers: Range) -> bool:
    return type(numbers.start) is type(numbers.step) is int and (numbers.count is None or type(numbers.count) is int)


def _is_tuple(form: Form) -> bool:
    return form.structure.type is tuple and form.structure.num_nodes == len(form.leaves) + 1


class _Shortcut:
    """It holds no object of the call that it was made from."""

    def __init__(self, trip: Trip, signature: Signature, carry: State, done: int) -> None:
        site, names = trip.site, trip.body.__code__.co_freevars
        self._site, self._signature, self._device, self._blanks = site, signature, trip.device, trip.blanks
        self._done = done
        self._carried = [
            _Carried(name, names.index(name), packed.form, packed.type if name in trip.blanks else None)
            for name, packed in carry.items()
        ]
        self._lists = [(growing, names.index(growing.name)) for growing in trip.lists]
        self._emptied = [
            *map(names.index, {*(growing.name for growing in trip.lists), *site.assigned} - {*trip.shared})
        ]
        self._layout = scans.flat(carry).form
        wanted = site.read_after | {site.going}
        self._wanted = [(i, *pair[:2]) for i, pair in enumerate(self._carried) if pair.name in wanted]

    def _call(
        self, programs: Programs, body: Body, first: Sequence[Tensor], last: Sequence[object]
    ) -> tuple[list[Tensor], Packed] | None:
        """The request has the variables' tensors between `first` and `last`."""
        cells: Sequence[CellType] = body.__closure__ or ()
        before = {}
        for cell in self._emptied:
            if cells[cell] != _EMPTY:
                before[cell] = cells[cell].cell_contents
        for _, cell in self._lists:
            if type(before.get(cell)) is not Items or before[cell].is_shared:
                return None
        if (tensors := self._start(before)) is None:
            return None
        for cell in before:  # The guard must not take their values for constants.
            del cells[cell].cell_contents
        try:
            return programs.warm_call(body, (self._signature, body, *first, *tensors, *last))
        except Exception as error:  # The long way finds out whether Python raises it too.
            if branches.ends_recomputation(error):
                raise
            return None
        finally:
            for cell, value in before.items():
                cells[cell].cell_contents = value

    def _start(self, values: dict[int, object]) -> list[Tensor] | None:
        tensors: list[Tensor] = []
        for name, cell, form, zeros in self._carried:
            value = values.get(cell, UNBOUND)
            if zeros is not None:
                if type(value) is not type(self._blanks[name]) or value != self._blanks[name]:
                    return None
                tensors += zeros_of(zeros).tensors
            elif form is BARE_TENSOR and isinstance(value, Tensor):
                tensors.append(value)
            else:
                try:
                    packed = pack_variable(name, value, self._device)
                except Opaque:
                    return None
                if packed.form != form:
                    return None
                tensors += packed.tensors
        return tensors

    def _assign(self, cells: Sequence[CellType], carries: list[Tensor]) -> scans.Values:
        final = scans.split(carries, self._layout)
        for _, name, cell in self._wanted:
            cells[cell].cell_contents = unpack(final[name], name)
        return final


class _While(_Shortcut):
    def __init__(self, trip: Trip, signature: Signature, carry: State, numbers: Range, done: int) -> None:
        super().__init__(trip, signature, carry, done)
        self._going = None if trip.site.going is None else trip.body.__code__.co_freevars.index(trip.site.going)
        self._kind = numbers.start, numbers.step, numbers.count is None
        with torch.inference_mode(False):
            step, self._item = scans.flat(whiles.counters(numbers.first(None), done, trip.device)).tensors
            self._first = step, torch.zeros((), dtype=torch.bool, device=trip.device)  # and the predicate

    def run(self, programs: Programs, iterable: object, body: Body, finders: Sequence[slices.Finder]) -> bool:
        numbers, cells = iterables.of_tensors(iterable), body.__closure__ or ()
        if type(numbers) is not Range or not _is_known(numbers) or switches.most_trips is not None:
            return False
        left = [] if numbers.count is None else [numbers.count - self._done]
        if (numbers.start, numbers.step, not left) != self._kind or (left and left[0] < 2):
            return False
        if self._going is not None and not cells[self._going].cell_contents:
            return False
        results = self._call(programs, body, self._first, [self._item, *[as_tensor(n, self._device) for n in left]])
        if results is None:
            return False
        self._assign(cells, results[0][1:])
        outcomes.note(self._site, "while_loop")
        return True


class _Scan(_Shortcut):
    def __init__(self, trip: Trip, signature: Signature, carry: State, rows: scans.Values, done: int) -> None:
        super().__init__(trip, signature, carry, done)
        site, self._least_index = trip.site, trip.least_index
        self._forms, self._subscripts = {key: packed.form for key, packed in rows.items()}, [*trip.bases]
        # The types of the zeros follow from these.
        self._row_types = _types(scans.flat(rows).tensors) if trip.blanks else None
        self._are_bare = all(packed.form == BARE_TENSOR for packed in carry.values())
        self._over_tensor = not done and self._forms == {"item": BARE_TENSOR} and not site.subscripts
        self._over_range = not done and [*self._forms.values()] == [BARE_NUMBER, *[BARE_TENSOR] * len(site.subscripts)]
        self._numbers: tuple[range, Tensor | None] = range(0), None
        self._outputs: tuple[Layout | None, list[tuple[int, int | None]] | None] = None, None

    def run(self, programs: Programs, iterable: object, body: Body, finders: Sequence[slices.Finder]) -> bool:
        rows: _Rows | None
        if self._over_tensor and type(iterable) is Tensor:
            rows = ((iterable,), (), {}) if iterable.ndim and iterable.shape[0] > 1 else None
        else:
            rows = (self._over_range and self._whole_rows(iterable, finders)) or self._rows(iterable, finders)
        if rows is None or (self._row_types is not None and self._row_types != _types(rows[0])):
            return False
        xs, bases, targets = rows
        if (results := self._call(programs, body, (), (*xs, *bases))) is None:
            return False
        cells = body.__closure__ or ()
        if not (self._are_bare and not targets and self._finish_bare(cells, *results)):
            self._finish(cells, targets, *results)
        outcomes.note(self._site, "scan")
        return True

    def _whole_rows(self, numbers: object, finders: Sequence[slices.Finder]) -> _Rows | None:
        """`_rows`, for a range whose subscripts take every row of their tensors in order."""
        if type(numbers) is not range or not 1 < (count := len(numbers)) <= _LONGEST_KEPT:
            return None
        known, index = self._numbers
        if index is None or numbers != known:
            with torch.inference_mode(False):
                index = torch.arange(numbers.start, numbers.stop, numbers.step, device=self._device)
            self._numbers = numbers, index
        xs, bases = [index], []
        for (dim, _, path, _), finder in zip(self._site.subscripts, finders):
            try:
                (base, first), (_, second) = finder(numbers[0]), finder(numbers[1])
            except slices.UNREACHED:
                return None
            is_whole = type(base) is Tensor and type(first) is type(second) is int and (first, second) == (0, 1)
            if path or not is_whole or not -base.ndim <= dim < base.ndim or base.shape[dim] != count:  # type: ignore[attr-defined]
                return None
            xs.append(base.movedim(dim, 0) if dim else base)  # type: ignore[attr-defined, arg-type]
            bases.append(base)
        return xs, bases, {}

    def _rows(self, iterable: object, finders: Sequence[slices.Finder]) -> _Rows | None:
        sequence = iterables.of_tensors(iterable)
        if sequence is None or type(sequence.count) is not int or sequence.ends_on_tensor:
            return None
        trips, positions = Range(self._done, 1, length := sequence.count - self._done), Range(0, 1, length)
        if length < 2 or (self._done and rising_index(sequence, self._done) != self._least_index):
            return None
        found = slices.find(self._site, finders, sequence, trips)
        if [*found] != self._subscripts or any(part.rows.are_items for part in found.values()):
            return None
        rows: scans.Values = {"item": sequence.rows(trips, self._device)}
        rows |= {n: p.rows.rows(positions, self._device) for n, p in found.items() if not p.subscript.collector}
        if {key: packed.form for key, packed in rows.items()} != self._forms:
            return None
        targets = {number: part for number, part in found.items() if part.subscript.collector}
        return [x for packed in rows.values() for x in packed.tensors], [part.base for part in found.values()], targets

    def _finish(
        self, cells: Sequence[CellType], targets: dict[int, slices.Slice], carries: list[Tensor], outputs: Packed
    ) -> None:
        final, items = self._assign(cells, carries), scans.split(outputs.tensors, outputs.form)
        for growing, cell in self._lists:
            if (segment := scans.segment(growing.name, items, 0, final)) is None:
                continue
            if (target := slices.target_of(growing.name, targets)) is not None:
                slices.write(target, segment)
            else:
                cells[cell].cell_contents.add([segment], growing.at_front, (), None)

    def _finish_bare(self, cells: Sequence[CellType], carries: list[Tensor], outputs: Packed) -> bool:
        """`_finish`, where each variable and each item is one tensor. Returns whether they are."""
        layout, lists = self._outputs
        if layout is not outputs.form:
            self._outputs = layout, lists = outputs.form, self._bare_lists(outputs.form)  # type: ignore[assignment, arg-type]
        if lists is None:
            return False
        for position, _, cell in self._wanted:
            cells[cell].cell_contents = carries[position]
        for (cell, holder), items in zip(lists, outputs.tensors):
            segment = Segment(Packed([scans.of_all_trips(items)], BARE_TENSOR))
            if holder is not None:
                segment.lent[-1] = Packed([carries[holder]], BARE_TENSOR), [_compat.version(carries[holder])]
            cells[cell].cell_contents.parts.append(segment)
        return True

    def _bare_lists(self, layout: Layout) -> list[tuple[int, int | None]] | None:
        """For each output, the cell of its list, and the position of a carry that is its last item."""
        forms = {cast("tuple[str, str]", key): form for key, form, _ in layout.parts}
        names = [carried.name for carried in self._carried]
        cells = {growing.name: cell for growing, cell in self._lists if not growing.at_front}
        lists = []
        for name, part in forms:
            if part == "mask" or name not in cells or (part == "rows" and forms[name, part] != BARE_TENSOR):
                return None
            if part == "rows":
                holder = forms[name, "holder"].leaves[0].value if (name, "holder") in forms else None
                lists.append((cells[name], names.index(holder) if holder in names else None))
        return lists


def _types(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape[1:], tensor.dtype) for tensor in tensors]
