"""Gradients that the user looks at between a loop's results: by a hook, `retain_grad` or `autograd.grad`.

The results are siblings of one autograd node, so the gradient at one lacks what would come back to it through the
others. That does no harm until someone looks. Then a final carry gets the last row of the stack that collected it, as
in Python, and any other gradient that would be incomplete raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from torch import Tensor
from torch.autograd.graph import Node

from hopcompat._compat import autograd
from hopcompat._errors import GradientError, fail
from hopcompat._ir import cotangents
from hopcompat._ir.records import Loop
from hopcompat._program.program import Part
from hopcompat._transforms.vjp import siblings

Optionals = Sequence[Tensor | None]

_OWN = -1  # the key of our hook in a table. Torch's keys count up from 0.
_TAKES_ITEMS = "hopcompat takes a list's items here"
# The nodes between a scan's stack and the rows of its list
_ROW_NODES = (
    "Squeeze",
    "View",
    "UnsafeView",
    "Reshape",
    "Clone",
    "Flip",
    "Cat",
    "IndexSelect",
    "Slice",
    "SelectScatter",
)


class _Handed(NamedTuple):
    """A tensor that the user was given. Its hooks may outlive it."""

    tensor: weakref.ref[Tensor]
    hooks: weakref.ref[autograd.Hooks]

    @classmethod
    def of(cls, tensor: Tensor, hooks: autograd.Hooks) -> _Handed:
        return cls(weakref.ref(tensor), weakref.ref(hooks))

    def is_observed(self, wanted: set[autograd.Edge]) -> bool:
        hooks, tensor = self.hooks(), self.tensor()
        if hooks and any([key != _OWN and not autograd.is_torchs_hook(hook) for key, hook in hooks.items()]):
            return True
        if tensor is None or not (wanted or tensor.retains_grad) or autograd.hooks_of(tensor) is not hooks:
            return False  # A write in place has made it another node's result.
        return tensor.retains_grad or (tensor.grad_fn, tensor.output_nr) in wanted


def watch(part: Part, results: Sequence[Tensor], line: str) -> None:
    """`results` have just come from `part`'s autograd node."""
    tracked = [position for position, result in enumerate(results) if result.requires_grad]
    if tracked:
        node = results[tracked[0]].grad_fn
        assert node is not None
        node.watch = found = Watch(part, node, line)  # type: ignore[attr-defined]
        if len(tracked) > 1:
            autograd.new_hooks(results[tracked[0]])[_OWN] = found
            # A stack's hooks must run before those of the carry that gets its last row.
            found.results = {i: _Handed.of(results[i], autograd.new_hooks(results[i])) for i in reversed(tracked)}


def watch_items(rows: Tensor, taker: Node, items: Sequence[Tensor]) -> None:
    """`items` are copies of some of a list's `rows`, and `taker` is the node that took them out."""
    stacks: list[tuple[Watch, int]] = []
    pending = [(rows.grad_fn, rows.output_nr)]
    while pending:
        node, position = pending.pop()
        if isinstance(found := getattr(node, "watch", None), Watch):
            stacks.append((found, position))
        elif node is not None and node.name().startswith(_ROW_NODES):
            pending.extend(node.next_functions)
    if stacks:
        autograd.notes_on(taker)[_TAKES_ITEMS] = True
        check, handed = _Checks([found for found, _ in stacks]), []
        for item in items:
            hooks = autograd.new_hooks(item)
            hooks[_OWN] = check
            handed.append(_Handed.of(item, hooks))
        for found, position in stacks:
            found.items.setdefault(position, []).extend(handed)


def watched_front(buffer: Tensor, front: Tensor) -> Tensor:
    """`front` is what the user gets of a result whose size varies."""
    if isinstance(found := getattr(buffer.grad_fn, "watch", None), Watch):
        front = front.clone() if front is buffer else front
        hooks = autograd.new_hooks(front)
        hooks[_OWN] = _Checks([found])
        found.fronts[buffer.output_nr] = _Handed.of(front, hooks)
    return front


class _Checks(autograd.OwnHook):
    """A hook for an item. If that is all that backward is asked for, it never comes to the loop's node."""

    def __init__(self, watches: list[Watch]) -> None:
        self._watches = watches

    def run(self) -> None:
        for found in self._watches:
            found.run()


class Watch(autograd.OwnHook):
    """Belongs to one call's autograd node, and is the first of its hooks. It holds no tensor between backwards."""

    def __init__(self, part: Part, node: Node, line: str) -> None:
        self._part, self._node, self._line = part, weakref.ref(node), line
        self.results: dict[int, _Handed] = {}
        self.items: dict[int, list[_Handed]] = {}  # by the position of their stack
        self.fronts: dict[int, _Handed] = {}  # by the position of their buffer
        self._checked = -1  # in which backward
        self._stacks: dict[int, Tensor | None] = {}  # the cotangents of those that may give up their last row
        self._changed: dict[int, Tensor] = {}  # what the node must take in the place of its cotangents

    def run(self) -> None:
        """Once in each backward, before any of the user's hooks on the results."""
        if self._checked == (current := autograd.current_backward()):
            return
        self._checked, self._stacks, self._changed = current, {}, {}
        wanted = set(autograd.wanted())
        results = [position for position, handed in self.results.items() if handed.is_observed(wanted)]
        stacks = [i for i, items in self.items.items() if any([item.is_observed(wanted) for item in items])]
        for position, front in self.fronts.items():
            # The graph does not show whether the others are computed from a buffer's contents.
            if front.is_observed(wanted) and (others := self._reached()[0] - {position}):
                self._refuse(self._name(position), ", ".join(map(self._name, sorted(others))))
        if results or stacks:
            self._observe(results, stacks, wanted)

    def cotangents(self, given: Optionals) -> Optionals:
        """What the node's backward must start from."""
        self.run()
        changed, self._stacks, self._changed = self._changed, {}, {}
        return [changed.get(position, cotangent) for position, cotangent in enumerate(given)] if changed else given

    def _observe(self, results: list[int], stacks: list[int], wanted: set[autograd.Edge]) -> None:
        record, node = self._part.record, self._node()
        reached, joined = self._reached()
        for stack in stacks:
            if stack in joined or siblings.relations(record, True)[stack].feeds & reached:
                self._refuse("an item of a list that this loop filled", "later trips, other results or a `stack`")
        moves: dict[int, list[int]] = {}
        for position in results:
            feeds = siblings.relations(record, False)[position].feeds & reached
            moves[position] = sorted(feeds.intersection(siblings.last_rows(record, position)))
            is_shared = any(set(moves[position]) & set(moves[other]) for other in moves if other != position)
            is_lost = moves[position] and (node, position) in wanted  # `autograd.grad` may take it before any hook.
            if feeds - set(moves[position]) or is_shared or is_lost:
                self._refuse(self._name(position), ", ".join(map(self._name, sorted(feeds))))
        for position in {*results, *(stack for moved in moves.values() for stack in moved)}:
            if (table := self.results[position].hooks()) is not None:
                hooks = dict(table)
                table.clear()
                table[_OWN] = autograd.outside_dynamo(partial(self._deliver, position, hooks, moves.get(position, [])))

    def _deliver(self, position: int, hooks: autograd.Hooks, stacks: list[int], given: Tensor | None) -> Tensor | None:
        """Stands in for a result's `hooks`, once. They get the whole gradient, and are not called without one."""
        handed, gradient = self.results[position], given
        if (table := handed.hooks()) is not None:
            table.clear()
            table.update(hooks)
        for stack in stacks:
            if (rows := self._stacks.get(stack)) is not None and len(rows) and cotangents.has_cotangent(rows[-1]):
                last = rows[-1].reshape(autograd.shape_of_result(self._node(), position))
                gradient = last if gradient is None else gradient + last
                self._changed[stack] = rows.select_scatter(rows.new_full(rows.shape[1:], cotangents.ABSENT_ROW), 0, -1)
        for hook in hooks.values():
            if (gradient is not None or autograd.is_torchs_hook(hook)) and (changed := hook(gradient)) is not None:
                gradient = changed
        self._stacks[position] = gradient
        if given is not None or gradient is None:
            return gradient
        self._changed[position] = gradient
        if (tensor := handed.tensor()) is not None and tensor.retains_grad:
            tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad + gradient
        return None

    def _reached(self) -> tuple[set[int], set[int]]:
        """The results that the loss reaches, and those of them that it reaches other than through a list's items."""
        node, roots = self._node(), autograd.roots()
        if not roots:
            return (every := set(range(len(self._part.outputs)))), every
        reached, joined = set[int](), set[int]()
        pending: list[tuple[Node | None, int, bool]] = [(*root, False) for root in roots]
        seen: set[tuple[Node, bool]] = set()
        while pending:
            here, position, is_item = pending.pop()
            if here is node:
                reached.add(position)
                joined.update(() if is_item else [position])
            elif here is not None and (here, is_item) not in seen:
                seen.add((here, is_item))
                is_item = _TAKES_ITEMS in autograd.notes_on(here) or (is_item and here.name().startswith(_ROW_NODES))
                pending.extend((*edge, is_item) for edge in here.next_functions)
        return reached, joined

    def _name(self, position: int) -> str:
        if (target := self._part.outputs[position]) is not None:
            return f"`{target.name}`"
        return "the collected outputs" if isinstance(self._part.record, Loop) else f"result {position}"

    def _refuse(self, what: str, others: str) -> NoReturn:
        fail(
            GradientError,
            f"A hook, `retain_grad` or `autograd.grad` asks for the gradient at {what}. Part of that gradient comes "
            f"back through {others}, and a lowered loop or branch does not keep that part apart.\n"
            "Compute those from it after the loop. Or add a tensor of zeros that requires grad to it in the body, as "
            "in `h = h + probes[t]`, and take the gradient of that. Plain eager mode gives every gradient.",
            self._line,
        )
