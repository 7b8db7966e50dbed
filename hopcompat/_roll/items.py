"""The stand-in for a local list that a loop grows. It keeps a scan's outputs in one piece, for `stack` and `cat`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat, _trees
from hopcompat._assertions import ensure
from hopcompat._errors import TraceError
from hopcompat._ir import layouts, slices
from hopcompat._program import lists
from hopcompat._roll import outcomes, ragged
from hopcompat._roll.packing import BARE_TENSOR, Differs, Opaque, Packed, Unrollable, pack, unpack
from hopcompat._roll.sites import Growing
from hopcompat._state.local_sizes import same_shape
from hopcompat._trace.numbers import Number
from hopcompat._trace.rules.selections import true_positions
from hopcompat._trace.session import current_session, sizes_may_vary

P = ParamSpec("P")
T = TypeVar("T")
Holder = TypeVar("Holder", "Segment", "Items")

_MOST_LOOKBACK = 4


def _keeping_gradients(method: Callable[Concatenate[Holder, P], T]) -> Callable[Concatenate[Holder, P], T]:
    """For a method that only moves items. A list's items keep their gradients, also if `no_grad` is around a read."""

    @functools.wraps(method)
    def moving(holder: Holder, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if torch.is_grad_enabled() or not holder.requires_grad:
            return method(holder, *args, **kwargs)
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad():
            return method(holder, *args, **kwargs)

    return moving


@dataclass(eq=False)
class Segment:
    """Consecutive items, as the rows of tensors."""

    padded: Packed
    mask: Tensor | None = None  # which of the rows are items, if not all are
    newest: Sequence[Any] = ()  # the list's newest items when the segment was added, which a mask would hide
    idle: tuple[int, int] = 0, 0  # how many rows of zeros, at the start and at the end, are no items
    # The items that the user's code holds, and so may write to, by position: each with its versions
    lent: dict[int, tuple[Packed, list[int]]] = field(default_factory=dict)

    @property
    def requires_grad(self) -> bool:
        return any([tensor.requires_grad for tensor in self.padded.tensors])

    @property
    @_keeping_gradients
    def rows(self) -> Packed:
        if self.mask is not None and (session := current_session()) is not None:
            if sizes_may_vary():  # The segment may outlive this trace.
                positions = true_positions(session, self.mask)
                return self.padded.map(lambda rows: lists.selected(rows, positions))
            session.refuse(
                TraceError,
                "A list whose length depends on a tensor is joined inside a rolled loop or a branch, such as the code "
                "after a `return` in a loop.\nLeave the loop with `break`, and join the list after it.",
            )
        if self.mask is not None:
            mask = self.mask if _compat.is_tracing() or self.mask.device.type != "xla" else self.mask.cpu()
            positions = mask.nonzero()[:, 0]
            self.padded, self.mask = self.padded.map(lambda rows: lists.selected(rows, positions)), None
        if any(self.idle):
            start, length = self.idle[0], self.length
            self.padded, self.idle = self.padded.map(lambda rows: rows.narrow(0, start, length)), (0, 0)
        for position, (item, versions) in self.lent.items():
            if [*map(_compat.version, item.tensors)] != versions:
                pairs = zip(self.padded.tensors, item.tensors)
                self.padded = Packed([rows.select_scatter(row, 0, position) for rows, row in pairs], item.form)
                self.lend(position, item)
        return self.padded

    @property
    def length(self) -> Any:
        if self.mask is not None and current_session() is not None:
            return Number(self.mask.sum(), "the length of a list")
        return self.with_idle.tensors[0].shape[0] - sum(self.idle)

    @property
    def with_idle(self) -> Packed:
        """Export would assume of the length without idle rows that it is neither 0 nor 1."""
        return self.padded if any(self.idle) else self.rows

    def with_zeros(self) -> Packed:
        """For a sum, which needs no length."""
        if (mask := self.mask) is None or self.lent:
            return self.with_idle
        return self.padded.map(lambda rows: rows.masked_fill(~mask.reshape(-1, *[1] * (rows.dim() - 1)), 0))

    def lend(self, position: int, item: Packed) -> None:
        self.lent[self._from_the_end(position)] = item, [*map(_compat.version, item.tensors)]

    def _from_the_end(self, position: int) -> int:
        length = self.padded.tensors[0].shape[0]
        return position - length if position >= 0 and type(length) is int else position

    @_keeping_gradients
    def item(self, position: Any) -> Any:
        """A copy: in Python, a write to one item leaves the others alone."""
        if any(self.idle) and type(position) is int:
            row = position + self.idle[0] if position >= 0 else position - self.idle[1]
            return unpack(self.padded.map(lambda tensor: tensor[row].clone()), "an item")
        if self.mask is not None and current_session() is not None and type(position) is int:
            counts = self.mask.cumsum(0)
            wanted = position if position >= 0 else counts[-1] + position
            ensure((wanted >= 0) & (wanted < counts[-1]), "list index out of range", IndexError)
            at = (counts <= wanted).sum().clamp(max=len(counts) - 1)
            return unpack(self.padded.map(lambda tensor: lists.item(lists.selected(tensor, at[None]), 0)), "an item")
        rows = self.rows
        if type(position) is int and (held := self.lent.get(self._from_the_end(position))):
            return unpack(held[0], "an item")
        item = rows.map(lambda tensor: lists.item(tensor, position))
        if type(position) is int:
            self.lend(position, item)
        return unpack(item, "an item")

    @_keeping_gradients
    def items(self) -> list[Any]:
        rows = zip(*[lists.items(tensor) for tensor in self.rows.tensors])
        items = [unpack(Packed(list(row), self.padded.form), "an item") for row in rows]
        for position, (item, _) in self.lent.items():
            items[position] = unpack(item, "an item")
        return items

    @_keeping_gradients
    def part(self, index: slice) -> Segment:
        return Segment(self.rows.map(lambda rows: lists.part(rows, index)))

    @_keeping_gradients
    def flipped(self) -> Segment:
        segment = Segment(self.padded.map(lambda rows: rows.flip(0)), None if self.mask is None else self.mask.flip(0))
        segment.idle = self.idle[::-1]
        segment.lent = {self._from_the_end(-1 - position): held for position, held in self.lent.items()}
        return segment


def as_segment(part: object, name: str, device: torch.device) -> Segment:
    if type(part) is Segment:
        return Segment(part.rows) if part.lent or any(part.idle) else part
    segment = Segment(pack(part, f"{name}[-1]", device).map(lists.as_row))
    if not segment.padded.tensors:
        raise Opaque(f"An item of `{name}` holds no tensor or number. Add such items outside the loop.")
    return segment


def as_output(part: object, name: str, device: torch.device) -> Segment:
    """The same, with shapes that are the same on every trip."""
    segment = as_segment(part if type(part) is Segment else ragged.with_fixed_shapes(part), name, device)
    if (most := ragged.largest(segment.padded.tensors[0].shape[0])) is None:
        return segment
    is_item = slices.padded(mask_of(segment), 0, most)
    return Segment(segment.padded.map(lambda rows: slices.padded(rows, 0, most)), is_item)


def joined(segments: Sequence[Segment], name: str) -> Segment:
    if len(segments) == 1:
        return segments[0]
    types = [
        (segment.padded.form, [(t.shape[1:], t.dtype, t.device) for t in segment.padded.tensors])
        for segment in segments
    ]
    if any(other != types[0] for other in types):
        raise Differs(f"The items of `{name}` differ in type or shape. Give each kind a list of its own.")
    columns = zip(*[segment.padded.tensors for segment in segments])
    rows = Packed([torch.cat(column) for column in columns], segments[0].padded.form)
    return Segment(
        rows,
        None
        if all(segment.mask is None for segment in segments)
        else torch.cat([mask_of(segment) for segment in segments]),
    )


def mask_of(segment: Segment) -> Tensor:
    rows = segment.padded.tensors[0]
    return torch.ones(rows.shape[0], dtype=torch.bool, device=rows.device) if segment.mask is None else segment.mask


class Items:
    def __init__(self, items: list[Any]) -> None:
        self.parts = items  # items and segments
        self.is_shared = False  # whether the user's code has been given `parts`, which must then hold only items
        self.is_spent = False  # whether nothing reads it after the present call
        self.has_slices = False
        self.is_outer = False

    @property
    def has_segments(self) -> bool:
        return not self.is_shared and Segment in map(type, self.parts)

    @property
    def requires_grad(self) -> bool:
        held = [value for part in self.parts for value in ([part] if type(part) is Segment else _trees.leaves(part))]
        return any(value.requires_grad for value in held if isinstance(value, (Segment, Tensor)))

    def plain(self) -> list[Any]:
        if self.has_segments:
            self.parts = [item for part in self.parts for item in (part.items() if type(part) is Segment else [part])]
        self.is_shared = True
        return self.parts

    def held(self) -> list[Any]:
        """The items that the user's code may hold too. `whole` copies them."""
        lent = [item.tensors for part in self.parts if type(part) is Segment for item, _ in part.lent.values()]
        return [*lent, *(part for part in self.parts if type(part) is not Segment)]

    @_keeping_gradients
    def whole(self) -> Segment | None:
        """All items as one segment, if some are in a segment and all have one type."""
        with contextlib.suppress(Unrollable):
            if self.has_segments:
                device = next(part for part in self.parts if type(part) is Segment).padded.tensors[0].device
                segments = [part for part in self.parts if type(part) is Segment]
                if not any(any(s.idle) for s in segments) or any(s.lent or s.mask is not None for s in segments):
                    return joined([as_segment(part, "", device) for part in self.parts], "")
                if len(self.parts) == 1:
                    return replace(segments[0], lent={})
                parts = [Segment(p.padded) if type(p) is Segment else as_segment(p, "", device) for p in self.parts]
                return Segment(joined(parts, "").padded.map(lambda rows: _without_idle(rows, 0, self)))
        return None

    def add(self, segments: Sequence[Segment], at_front: bool, newest: Sequence[Any], count: Any) -> None:
        """`segments` are in the order in which they were made. `newest` and `count` describe the list with them."""
        segments = [segment.flipped() for segment in segments] if at_front else segments
        for segment in segments[-1:]:
            segment.newest = newest
        self.parts[:] = [*segments[::-1], *self.parts] if at_front else [*self.parts, *segments]

    def newest(self, count: int, at_front: bool) -> list[Any]:
        """Up to `count` items, the newest first."""
        found: list[Any] = []
        for part in self.parts if at_front else reversed(self.parts):
            if not (missing := count - len(found)):
                break
            if type(part) is not Segment:
                found.append(part)
            elif len(part.newest) >= missing:
                found += part.newest[:missing]
            else:
                found += [part.item(i if at_front else -1 - i) for i in range(missing) if i < part.length]
        return found

    def length(self) -> Any:
        return (
            sum(part.length if type(part) is Segment else 1 for part in self.parts)
            if self.has_segments
            else len(self.parts)
        )

    # What the user's code may do with it

    def append(self, item: object) -> None:
        self.parts.append(item)

    def insert(self, position: int, item: object) -> None:
        (self.parts if position == 0 or not self.has_segments else self.plain()).insert(position, item)

    def extend(self, items: Iterable[object]) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Iterable[object]) -> Items:
        self.extend(items)
        return self

    def __imul__(self, times: int) -> list[Any]:
        return self.plain().__imul__(times)

    def reverse(self) -> None:
        self.parts[:] = _reversed(self.parts)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plain())

    def __len__(self) -> int:
        return len(self.plain())

    def __setitem__(self, index: Any, value: Any) -> None:
        self.plain()[index] = value

    def __getitem__(self, index: Any) -> Any:
        if not self.has_segments:
            return Items(self.parts[index]) if type(index) is slice else self.parts[index]
        self.has_slices |= type(index) is slice
        if type(index) is slice and index == slice(None, None, -1):
            return Items(_reversed(self.parts))
        if type(index) is int and (found := self._located(index)) is not None:
            return found[0].item(found[1]) if type(found[0]) is Segment else found[0]
        is_forward = type(index) is not slice or index.step is None or index.step > 0
        if not is_forward or (segment := self.whole()) is None:
            return self.plain()[index]
        if type(index) is not slice:
            return segment.item(index)
        part = Items([segment.part(index)])
        part.has_slices = True
        return part

    def _located(self, index: int) -> tuple[Any, int] | None:
        """The part that has this item, and where, unless that depends on a dynamic length."""
        left = index if index >= 0 else -1 - index
        for part in self.parts if index >= 0 else reversed(self.parts):
            length = part.length if type(part) is Segment else 1
            if type(length) is not Number and statically_known_true(left < length):
                return part, left if index >= 0 else -1 - left
            if type(length) is not int:
                break
            left -= length
        return None


def _reversed(parts: Sequence[object]) -> list[object]:
    return [part.flipped() if type(part) is Segment else part for part in reversed(parts)]


class Reads(BaseException):
    """A trip reads more of an outer list than its plan allows for."""

    def __init__(self, growing: Growing) -> None:
        self.growing = growing


class Collects(Unrollable):
    """The loop's lists must be carries. `name` is one that a trip reads whole."""

    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.name = name


class Recording(Items):
    """What one traced trip, or one side of an `if`, adds to a list. Of the earlier items it knows only the newest."""

    def __init__(self, growing: Growing, newest: list[Any], count: Any, earlier: Items | None) -> None:
        """`earlier` has the items from before, if they are at hand."""
        super().__init__([])
        self._earlier = earlier
        self._growing, self.is_outer = growing, growing.name in outcomes.current.outer
        self._newest, self._count = newest, count

    def plain(self) -> NoReturn:
        name = self._growing.name
        raise Unrollable(
            f"It reads the list `{name}` while that grows. Read only `len({name})` and its newest items, or write the "
            f"items into a tensor of the full size. Where sizes can vary, `torch.stack({name})` will do too."
        )

    def add(self, segments: Sequence[Any], at_front: bool, newest: Sequence[Any], count: Any) -> None:
        if at_front != self._growing.at_front:
            raise Unrollable(f"It adds to both ends of `{self._growing.name}`. Use two lists.")
        self.parts += segments
        self._newest, self._count = list(newest[: self._growing.lookback]), count

    def newest(self, count: int, at_front: bool) -> list[Any]:
        return self._newest[:count]

    def length(self) -> Any:
        return self._count if self._growing.is_counted else self._reads(self._growing._replace(is_counted=True))

    def _reads(self, wanted: Growing) -> NoReturn:
        """Conversion has seen what is read of a local list. For an outer one, only a trace shows it."""
        if wanted.name in outcomes.current.outer and wanted.lookback <= _MOST_LOOKBACK:
            raise Reads(wanted)
        self.plain()

    def append(self, item: object) -> None:
        self._note(item, at_front=False)

    def insert(self, position: int, item: object) -> None:
        self._note(item, at_front=True) if type(position) is int and position == 0 else self.plain()

    def _note(self, item: object, at_front: bool) -> None:
        self.add([item], at_front, [item, *self._newest], self._count + 1 if self._growing.is_counted else None)

    def reverse(self) -> None:
        self.plain()

    def whole(self) -> Segment | None:
        return self.everything().whole()

    def everything(self) -> Items:
        """A list of all items so far, to be read."""
        name = self._growing.name
        if self._growing.at_front or self.is_outer or not (sizes_may_vary() or self._earlier is not None):
            self.plain()
        if self._earlier is None:
            raise Collects(f"It reads the whole list `{name}` while that grows.", name)
        earlier = self._earlier.everything() if isinstance(self._earlier, Recording) else self._earlier
        return Items([*earlier.parts, *self.parts])

    def __bool__(self) -> bool:
        return bool(self._newest) if self._growing.lookback else self._reads(self._growing._replace(lookback=1))

    def __getitem__(self, index: Any) -> Any:
        age = -1 if type(index) is not int else index if self._growing.at_front else -1 - index
        if age >= self._growing.lookback:
            self._reads(self._growing._replace(lookback=age + 1))
        return self._newest[age] if age >= 0 else self.plain()


def plain(value: Any) -> Any:
    """An outer list's stand-in goes wherever the list would."""
    return value.plain() if isinstance(value, Items) and not value.is_outer else value


def backwards(value: Any) -> Any:
    return value[::-1] if isinstance(value, Items) else list(reversed(value))


def stacked(items: Items, dim: int = 0) -> Tensor | None:
    """`torch.stack(items, dim)` in one copy at most. Like the next two, None where torch must decide."""
    if items.is_spent and not items.has_slices and dim == 0 and len(items.parts) == 1 and _compat.runs_for_real():
        (only,) = items.parts
        is_bare = type(only) is Segment and only.idle == (0, 0) and only.padded.form == BARE_TENSOR
        if is_bare and (rows := only.rows.tensors[0]).shape[0] and rows.is_contiguous():
            return rows
    pieces = _pieces(items)
    if not pieces or not -pieces[0].dim() <= dim < pieces[0].dim() or not _are_alike(pieces):
        return None
    order = layouts.stacked_order([*map(layouts.order_of_rows, pieces)], dim % pieces[0].dim())
    pieces = [piece.movedim(0, dim) for piece in pieces] if dim else pieces
    is_free = items.is_spent and not items.has_slices and len(pieces) == 1
    result = _without_idle(pieces[0] if is_free else torch.cat(pieces, dim), dim, items)
    if order is None:
        return result.contiguous()
    return result if layouts.order_of(result) == order and layouts.is_dense(result) else layouts.in_order(result, order)


def concatenated(items: Items, dim: int = 0) -> Tensor | None:
    if any(type(part) is Segment and ragged.dim_of(part.padded.form.structure) is not None for part in items.parts):
        return _ragged_concatenated(items, dim)
    pieces = _pieces(items)
    if not pieces or any(not 1 - piece.dim() <= dim < piece.dim() - 1 for piece in pieces):
        return None
    dim %= pieces[0].dim() - 1
    if _are_alike(pieces):
        return stacked(items, dim).flatten(dim, dim + 1)  # type: ignore[union-attr]
    pieces = [part.rows.tensors[0] if type(part) is Segment else part[None] for part in items.parts]
    return torch.cat([piece.movedim(0, dim).flatten(dim, dim + 1) for piece in pieces], dim)


def _ragged_concatenated(items: Items, dim: int) -> Tensor | None:
    pieces = []
    for part in items.parts:
        if type(part) is not Segment:
            pieces.append(part)
        elif (rows := part.rows).form == BARE_TENSOR:
            pieces.append(concatenated(Items([part]), dim))
        elif ragged.dim_of(rows.form.structure) in (dim, dim + rows.tensors[0].dim() - 1):
            (padded, sizes), own = rows.tensors, dim % (rows.tensors[0].dim() - 1)
            is_real = torch.arange(padded.shape[own + 1], device=padded.device) < sizes.to(padded.device)[:, None]
            session, is_real = current_session(), is_real.flatten()
            positions = is_real.nonzero()[:, 0] if session is None else true_positions(session, is_real)
            pieces.append(padded.movedim(0, own).flatten(own, own + 1).index_select(own, positions))
        else:
            return None
    return torch.cat(pieces, dim) if all(isinstance(piece, Tensor) for piece in pieces) else None  # type: ignore[arg-type]


def summed(items: Items, start: Any = 0) -> Any:
    if not (pieces := _pieces(items, Segment.with_zeros)) or any(piece.dtype == torch.bool for piece in pieces):
        return None
    return sum((piece.sum(0, dtype=piece.dtype) for piece in pieces), start)


def _pieces(items: Items, rows_of: Callable[[Segment], Packed] = lambda segment: segment.with_idle) -> list[Tensor]:
    """Tensors whose rows are the items. There are none unless those are tensors, and there is one."""
    if not all(
        part.padded.form == BARE_TENSOR if type(part) is Segment else isinstance(part, Tensor) for part in items.parts
    ):
        return []
    pieces = [rows_of(part).tensors[0] if type(part) is Segment else part[None] for part in items.parts]
    return [] if all(statically_known_true(piece.shape[0] == 0) for piece in pieces) else pieces


def _are_alike(pieces: Sequence[Tensor]) -> bool:
    return all(same_shape(piece.shape[1:], pieces[0].shape[1:]) for piece in pieces)


def _without_idle(rows: Tensor, dim: int, items: Items) -> Tensor:
    if not any(type(part) is Segment and any(part.idle) for part in items.parts):
        return rows
    positions = numbers = torch.arange(items.length(), device=rows.device)
    start = 0
    for part in items.parts:
        end = start + (part.length if type(part) is Segment else 1)
        if type(part) is Segment:
            positions = positions + part.idle[0] * (numbers >= start) + part.idle[1] * (numbers >= end)
        start = end
    return rows.index_select(dim, positions)
