"""A loop reads copies of some containers. Each call checks that its body leaves their originals alone."""

from __future__ import annotations

from hopcompat import _compat, _trees
from hopcompat._context import switches
from hopcompat._errors import StateError, fail
from hopcompat._program.program import Arguments, Program
from hopcompat._trace.session import current_session


def check(program: Program, arguments: Arguments) -> None:
    if switches.copied:
        _refuse_changed_lists(program, arguments)
    if arguments.places:
        _refuse_changed_carries(program, arguments)


def _refuse_changed_lists(program: Program, arguments: Arguments) -> None:
    written = [arguments.tensors[i] for given in program.inputs if given.is_written for i in given.sources]
    if not switches.copied.isdisjoint([*map(_compat.storage_of, written), *(id(p.holder) for p in arguments.places)]):
        fail(StateError, "The loop changes the list that it is over, or one of its tensors.\nLoop over a copy.")


def _refuse_changed_carries(program: Program, arguments: Arguments) -> None:
    """A carry is a copy of its container, and so misses what the body assigns to the original under another name."""
    places = zip(arguments.places, program.assigned)
    held = [slot for slot, (kind, results) in places if results is None and kind.form.structure is not None]
    originals = [(slot.name, node) for slot in held for node in _trees.containers(slot.get())]
    session, variables = switches.carried
    for name, node in originals + variables if session is current_session() else originals:
        for slot in arguments.places:
            if slot.holder is node or slot.holder is getattr(node, "__dict__", node):
                fail(
                    StateError,
                    f"The body assigns `{slot.name}`, which is part of `{name}`, and also gives `{name}` another "
                    "container.\nDo one of the two: assign its items, or make a new container each time.",
                )
