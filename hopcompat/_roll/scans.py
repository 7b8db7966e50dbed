"""A `scan` over packed values. It builds the operator's request itself, as pytrees would take most of a warm call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from hopcompat._call import Call, References, Request
from hopcompat._operators.routing import lower
from hopcompat._program.validation.calls import ListCall
from hopcompat._roll.eager import named_items
from hopcompat._roll.packing import Packed
from hopcompat._roll.sites import Layout
from hopcompat._roll.variables import shown

Values = dict[Any, Packed]


def scan(
    step: Callable[[Values, Values], tuple[Values, Values]],
    body: Callable[..., object],
    carry: Values,
    rows: Values,
    references: Callable[[Values], References] | None = None,
    reads_lists: bool = False,
) -> tuple[Values, Values]:
    """`body` is the user's code, which tells one loop from another."""
    start, xs = flat(carry), flat(rows)
    carry_layout, row_layout = start.form, xs.form

    def flat_step(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Packed]:
        new, outputs = step(_split(state, carry_layout), _split(x, row_layout))
        return list(flat(new).tensors), flat(outputs)

    def build() -> Call:
        return ListCall(
            "scan",
            "scan",
            [flat_step],
            start.tensors,
            xs.tensors,
            carry_names=_names(carry),
            xs_names=_names(rows),
            fills_lists=True,
            reads_lists=reads_lists,
            items_of=lambda outputs: named_items(_split(outputs.tensors, outputs.form)),
            references=None if references is None else references(carry),
        )

    given = step, (*start.tensors, *xs.tensors), carry_layout, row_layout, reads_lists
    final, outputs = lower(Request(body, given, build))
    return _split(final, carry_layout), _split(outputs.tensors, outputs.form)


def flat(values: Mapping[Any, Packed]) -> Packed:
    layout = Layout(tuple([(key, packed.form, len(packed.tensors)) for key, packed in values.items()]))
    return Packed([tensor for packed in values.values() for tensor in packed.tensors], layout)  # type: ignore[arg-type]


def _split(tensors: Sequence[Tensor], layout: Any) -> Values:
    values, end = {}, 0
    for key, form, count in layout.parts:
        values[key] = Packed(tensors[end : (end := end + count)], form)
    return values


def _names(values: Values) -> list[str]:
    def name(key: object, position: int, count: int) -> str:
        return (shown(key) if isinstance(key, str) else "(a row)") + (f"[{position}]" if count > 1 else "")

    return [name(key, i, len(packed.tensors)) for key, packed in values.items() for i in range(len(packed.tensors))]
