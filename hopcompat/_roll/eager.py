"""One trip of a rolled loop on real values, which validation holds against the traced trip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hopcompat._roll import outcomes
from hopcompat._roll.items import as_segment
from hopcompat._roll.packing import Packed, pack, unpack, widened
from hopcompat._roll.sites import Growing, Site, Subscript
from hopcompat._roll.variables import Variables, shown


def eager_trip(
    site: Site,
    body: Callable[[Any, Any], object],
    device: torch.device,
    lists: Sequence[Growing],
    bases: Mapping[int, tuple[object, Subscript]],
    carry: Mapping[str, Packed],
    item: Packed,
    begin: Callable[[], None],
    earlier: Mapping[str, Packed],
) -> tuple[dict[str, Packed], dict[Any, Packed]]:
    """The next carry, and the items that the trip adds to lists. Numbers are Python's, and subscripts are lookups."""
    variables = Variables(site, body, device)
    with variables.restoring(), outcomes.setting(outcomes=None):
        variables.record(lists, {}, earlier)
        variables.assign(carry)
        for growing in lists:
            variables.extend(growing, [], carry)
        if site.going is None or variables[site.going]:
            begin()
            body(unpack(item, "the loop's index"), {number: (*base, None) for number, base in bases.items()})
        after = variables.state(site.carried)
        new = {name: widened(variables.pack(name, after[name]), old.type) for name, old in carry.items()}
        added = [(growing.name, part) for growing in lists for part in variables[growing.name].parts]
        return new, {(name, i): as_segment(part, name, device).padded for i, (name, part) in enumerate(added)}


def _tensors_of(item: Packed) -> Sequence[Tensor]:
    """Without the padding of those that are ragged."""
    return pack(unpack(item, "an item"), "an item", item.tensors[0].device).tensors


def named_items(outputs: Mapping[tuple[str, object], Packed]) -> dict[str, Tensor]:
    """The tensors of each item that an eager or a traced trip adds to a list. A traced one pads them, with a mask."""
    items: dict[str, list[Sequence[Tensor]]] = {}
    for (name, part), packed in outputs.items():
        if part not in ("mask", "holder"):
            mask = outputs.get((name, "mask"))
            rows = [_tensors_of(Packed(row, packed.form)) for row in zip(*packed.tensors)]
            flags = [True] * len(rows) if mask is None else mask.tensors[0].tolist()
            items.setdefault(name, []).extend(row for row, flag in zip(rows, flags) if flag)
    return {
        f"{shown(name)}[{number - len(added)}]" + f"[{position}]" * (len(item) > 1): tensor
        for name, added in items.items()
        for number, item in enumerate(added)
        for position, tensor in enumerate(item)
    }
