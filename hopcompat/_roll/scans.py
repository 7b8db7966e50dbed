"""A `scan` over packed values. It builds the operator's request itself, as pytrees would take most of a warm call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat._call import Call, References, Request
from hopcompat._operators.routing import lower
from hopcompat._program.validation.calls import ListCall
from hopcompat._roll.eager import named_items
from hopcompat._roll.items import Segment
from hopcompat._roll.packing import Packed
from hopcompat._roll.sites import Layout, Signature
from hopcompat._roll.variables import shown

Values = dict[Any, Packed]


def scan(
    step: Callable[[Values, Values], tuple[Values, Values]],
    body: Callable[..., object],
    carry: Values,
    rows: Values,
    references: Callable[[Values], References] | None = None,
    reads_lists: bool = False,
    signature: Signature | None = None,
    bases: Sequence[object] = (),
) -> tuple[Values, Values]:
    """`body` is the user's code, which tells one loop from another.

    With a `signature`, that and `body` and `bases` are all that `step` holds, and a guard need not look into it.
    """
    start, xs = flat(carry), flat(rows)
    carry_layout, row_layout = start.form, xs.form

    def flat_step(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Packed]:
        new, outputs = step(split(state, carry_layout), split(x, row_layout))
        return list(flat(new).tensors), flat(outputs)

    def build() -> Call:
        return ListCall(
            "scan",
            "scan",
            [flat_step],
            start.tensors,
            xs.tensors,
            carry_names=names(carry),
            xs_names=names(rows),
            fills_lists=True,
            reads_lists=reads_lists,
            items_of=lambda outputs: named_items(split(outputs.tensors, outputs.form)),
            references=None if references is None else references(carry),
        )

    tensors = *start.tensors, *xs.tensors
    given = (signature, body, *tensors, *bases) if signature else (step, tensors, carry_layout, row_layout, reads_lists)
    final, outputs = lower(Request(body, given, build))
    return split(final, carry_layout), split(outputs.tensors, outputs.form)


def flat(values: Mapping[Any, Packed]) -> Packed:
    layout = Layout(tuple([(key, packed.form, len(packed.tensors)) for key, packed in values.items()]))
    return Packed([tensor for packed in values.values() for tensor in packed.tensors], layout)  # type: ignore[arg-type]


def split(tensors: Sequence[Tensor], layout: Any) -> Values:
    values, end = {}, 0
    for key, form, count in layout.parts:
        values[key] = Packed(tensors[end : (end := end + count)], form)
    return values


def segment(name: str, outputs: Values, padding: int, final: Values) -> Segment | None:
    """All that the trips have added to a list, from what each has added. None if they add nothing."""
    if (rows := outputs.get((name, "rows"))) is None:
        return None
    mask, holder = outputs.get((name, "mask")), outputs.get((name, "holder"))
    items = Segment(rows.map(of_all_trips), None if mask is None else of_all_trips(mask.tensors[0]))
    if padding and mask is None:
        items.idle = 0, padding * rows.tensors[0].shape[1]
    elif holder is not None and (last := final.get(holder.form.leaves[0].value)) is not None:  # type: ignore[union-attr]
        items.lend(-1, last)
    return items


def of_all_trips(items: Tensor) -> Tensor:
    count = items.shape[1]
    return (
        items.squeeze(1)
        if (count == 1 if type(count) is int else statically_known_true(count == 1))
        else items.flatten(0, 1)
    )


def names(values: Values) -> list[str]:
    def name(key: object, position: int, count: int) -> str:
        return (shown(key) if isinstance(key, str) else "(a row)") + (f"[{position}]" if count > 1 else "")

    return [name(key, i, len(packed.tensors)) for key, packed in values.items() for i in range(len(packed.tensors))]
