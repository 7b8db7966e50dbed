"""All that converted code calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hopcompat._roll import iterables, substitutes
from hopcompat._roll.branches import branch, holds, negated, truth
from hopcompat._roll.items import Items, Recording, backwards, plain
from hopcompat._roll.iterables import sliced
from hopcompat._roll.loops import iterate, repeat
from hopcompat._roll.nested import item_for
from hopcompat._roll.objects import distinct, identical
from hopcompat._roll.python_loops import unconverted, unconverted_trips
from hopcompat._roll.reach import reach, reach_untraced, statement
from hopcompat._roll.slices import indexed
from hopcompat._roll.texts import formatted, joined, modulo
from hopcompat._state.paths import MISSING, field

__all__ = [
    "Items",
    "backwards",
    "branch",
    "consume",
    "counts",
    "distinct",
    "formatted",
    "holds",
    "identical",
    "indexed",
    "is_tuple",
    "item_for",
    "iterate",
    "joined",
    "modulo",
    "negated",
    "plain",
    "reach",
    "reach_untraced",
    "repeat",
    "sliced",
    "source",
    "statement",
    "truth",
    "unconverted",
    "unconverted_trips",
    "variables",
    "with_items",
]
counts = next


def source(function: Any) -> Any:
    """`reach`, for a call whose result only a loop sees."""
    if (substitute := iterables.source(function)) is not None:
        return substitute
    return lambda *arguments, **options: reach(function)(*map(plain, arguments), **options)


def consume(is_last_use: bool, function: Any, values: Any, /, *arguments: Any, **options: Any) -> Any:
    """`function(values, ...)`, where `values` may be an `Items`."""
    if not isinstance(values, Items) or (id(function) not in substitutes.JOINING and function is not len):
        return reach(function)(plain(values), *arguments, **options)
    if function is len:
        return values.length()
    if isinstance(values, Recording):
        values = values.everything()
    values.is_spent = is_last_use
    return substitutes.join(function, values, *arguments, **options)


def is_tuple(value: object) -> bool:
    return type(value) is tuple


def with_items(start: object, items: list[object]) -> object:
    """What a variable holds once a loop has added `items` to its tuple."""
    return start + tuple(items) if type(start) is tuple and items else start


def variables(reader: Callable[[], object], names: tuple[str, ...]) -> dict[str, object]:
    """`locals()`, for a function whose variables are `names`. The `reader` closes over them."""
    cells = dict(zip(reader.__code__.co_freevars, reader.__closure__ or ()))
    values = {name: field(cells[name], "cell_contents") for name in names}
    return {name: plain(value) for name, value in values.items() if value is not MISSING}
