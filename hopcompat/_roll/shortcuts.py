"""A warm call of a plain `for` loop. It makes the request that the last call made, without a plan or an attempt.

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
from hopcompat._roll import branches, iterables, outcomes, scans, slices
from hopcompat._roll.items import Items, Segment
from hopcompat._roll.packing import BARE_NUMBER, BARE_TENSOR, Opaque, Packed, pack, unpack, zeros_of
from hopcompat._roll.sequences import Range
from hopcompat._roll.sites import Layout, Signature, Site
from hopcompat._roll.trips import Body, State, Trip
from hopcompat._roll.variables import UNBOUND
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


def take(site: Site, iterable: object, body: Body, finders: Sequence[slices.Finder]) -> bool:
    """Returns whether the loop has run."""
    programs = switches.programs
    if programs is None or (shortcut := programs.shortcuts.get((site, torch.is_grad_enabled()))) is None:
        return False
    if not switches.after_break or switches.hooks_outside is not None or switches.first_draws is not None:
        return False
    state = outcomes.current
    return (
        _compat.is_undisturbed() and not (state.outer or state.kept) and shortcut.run(programs, iterable, body, finders)
    )


def remember(trip: Trip, signature: Signature, carry: State, rows: scans.Values) -> None:
    """After a scan that has made all of a loop's trips, and has needed no stand-in and no output."""
    site, programs = trip.site, switches.programs
    is_plain = site.going is None and not (site.latches or trip.repeated) and trip.private == (*trip.blanks,)
    # A list or a dict would be carried as a copy, of which the original must be watched.
    has_copies = any(packed.form.structure is not None and not _is_tuple(packed.form) for packed in carry.values())
    if programs is not None and is_plain and not has_copies and {*trip.blanks} <= carry.keys() <= {*site.carried}:
        programs.shortcuts[site, torch.is_grad_enabled()] = _Shortcut(trip, signature, carry, rows)


def _is_tuple(form: Form) -> bool:
    return form.structure.type is tuple and form.structure.num_nodes == len(form.leaves) + 1


class _Shortcut:
    """It holds no object of the call that it was made from."""

    def __init__(self, trip: Trip, signature: Signature, carry: State, rows: scans.Values) -> None:
        site, names = trip.site, trip.body.__code__.co_freevars
        self._site, self._signature, self._device, self._blanks = site, signature, trip.device, trip.blanks
        self._carried = [
            _Carried(name, names.index(name), packed.form, packed.type if name in trip.blanks else None)
            for name, packed in carry.items()
        ]
        self._forms, self._subscripts = {key: packed.form for key, packed in rows.items()}, [*trip.bases]
        # The types of the zeros follow from these.
        self._row_types = _types(scans.flat(rows).tensors) if trip.blanks else None
        self._lists = [(growing, names.index(growing.name)) for growing in trip.lists]
        self._emptied = [
            *map(names.index, {*(growing.name for growing in trip.lists), *site.assigned} - {*trip.shared})
        ]
        self._layout = scans.flat(carry).form
        self._are_bare = all(packed.form == BARE_TENSOR for packed in carry.values())
        self._wanted = [(i, *pair[:2]) for i, pair in enumerate(self._carried) if pair.name in site.read_after]
        self._over_tensor = self._forms == {"item": BARE_TENSOR} and not site.subscripts
        self._over_range = [*self._forms.values()] == [BARE_NUMBER, *[BARE_TENSOR] * len(site.subscripts)]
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
        cells: Sequence[CellType] = body.__closure__ or ()
        before = {}
        for cell in self._emptied:
            if cells[cell] != _EMPTY:
                before[cell] = cells[cell].cell_contents
        for _, cell in self._lists:
            if type(before.get(cell)) is not Items or before[cell].is_shared:
                return False
        if (tensors := self._start(before)) is None:
            return False
        for cell in before:  # The guard must not take their values for constants.
            del cells[cell].cell_contents
        try:
            results = programs.warm_call(body, (self._signature, body, *tensors, *xs, *bases))
        except Exception as error:  # The long way finds out whether Python raises it too.
            if branches.ends_recomputation(error):
                raise
            results = None
        finally:
            for cell, value in before.items():
                cells[cell].cell_contents = value
        if results is None:
            return False
        if not (self._are_bare and not targets and self._finish_bare(cells, *results)):
            self._finish(cells, targets, *results)
        outcomes.note(self._site, "scan")
        return True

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
                    packed = pack(value, name, self._device)
                except Opaque:
                    return None
                if packed.form != form:
                    return None
                tensors += packed.tensors
        return tensors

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
        if sequence is None or type(sequence.count) is not int or sequence.count < 2 or sequence.ends_on_tensor:
            return None
        found = slices.find(self._site, finders, sequence, trips := Range(0, 1, sequence.count))
        if [*found] != self._subscripts or any(part.rows.are_items for part in found.values()):
            return None
        rows: scans.Values = {"item": sequence.rows(trips, self._device)}
        rows |= {n: part.rows.rows(trips, self._device) for n, part in found.items() if not part.subscript.collector}
        if {key: packed.form for key, packed in rows.items()} != self._forms:
            return None
        targets = {number: part for number, part in found.items() if part.subscript.collector}
        return [x for packed in rows.values() for x in packed.tensors], [part.base for part in found.values()], targets

    def _finish(
        self, cells: Sequence[CellType], targets: dict[int, slices.Slice], carries: list[Tensor], outputs: Packed
    ) -> None:
        final, items = scans.split(carries, self._layout), scans.split(outputs.tensors, outputs.form)
        for _, name, cell in self._wanted:
            cells[cell].cell_contents = unpack(final[name], name)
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
