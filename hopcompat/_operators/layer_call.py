"""A stack as one call for Dynamo, which reads one layer. They must be alike in all that it reads."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from hopcompat import _compat, _context
from hopcompat._call import Call, Tree
from hopcompat._errors import ArgumentError, describe, fail
from hopcompat._interop import export_buffers
from hopcompat._operators import structural_equality
from hopcompat._operators.carry import Carry
from hopcompat._operators.structural_equality import PLAIN, Comparison
from hopcompat._state.paths import Path, assign_at, show, value_at

Layer = Callable[..., Tree]
Apply = Callable[[Layer, Tree], Tree]
Table = list[list[Tensor]]  # for each tensor of a layer, that of each layer

_ONLY_US = "Only `hopcompat.compile` can compile that."


def modules_of(layer: Layer) -> list[nn.Module]:
    return list(layer.modules()) if isinstance(layer, nn.Module) else []


def required_arguments(layers: Sequence[Layer]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(getattr(layers[0], "forward", layers[0])).parameters.values()
    except ValueError:  # It is built in.
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty)


def call_of(layers: list[Layer], apply: Apply, arguments: object, carry: Carry, trips: Tensor) -> Call:
    from hopcompat._interop.dynamo_effects import untraced

    paths = _tensor_paths(layers, arguments)
    table = [[value_at(layer, path) for layer in layers] for path in paths]
    layer = layers[0]

    def step(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], dict[Path, Tensor]]:
        new = carry.unpack((apply(layer, carry.pack(state)[0]),))
        for name in untraced(_used_differences, layers):
            fail(ArgumentError, f"The layers differ in `{name}`, which they use. {_ONLY_US}")
        assigned = {}
        for path, column in zip(paths, table):
            before, after = column[0], value_at(layer, path)
            if after is before or not isinstance(after, Tensor):  # The lowering reports the second.
                continue
            if before.shape != after.shape or len([other for other in column if other is before]) > 1:
                name = f"`layer{show(path)}`, {describe(before)}"
                fail(ArgumentError, f"The layer assigns {name}, which layers share or whose shape changes. {_ONLY_US}")
            assigned[path] = after
            assign_at(layer, path, before)
        return new, assigned

    columns = _columns(table)
    return Call(
        "scan", "scan_layers", [step], carry.tensors, [trips], columns, carry_names=carry.names(), xs_names=["(layer)"]
    )


def assign(layers: list[Layer], assigned: dict[Path, Tensor]) -> None:
    """Give each layer its row of what the step assigned."""
    for path, stacked in assigned.items():
        for layer, value in zip(layers, stacked.unbind()):
            if _context.loses_assignments() and _is_buffer(layer, path):
                # An exported program keeps a write to a buffer, but loses an assignment.
                export_buffers.assign(value_at(layer, path), value, partial(assign_at, layer, path))
            else:
                assign_at(layer, path, value.clone())


def _tensor_paths(layers: list[Layer], arguments: object) -> tuple[Path, ...]:
    from hopcompat._interop.dynamo_effects import untraced

    if not all([isinstance(layer, nn.Module) for layer in layers]):
        fail(ArgumentError, f"A layer is not a module. {_ONLY_US}")
    message, tensors, plain = untraced(_survey, layers, arguments)
    # Reading the plain values makes Dynamo guard them, so that a later `layers[3].eval()` is seen.
    for path in plain if not message else ():
        expected = value_at(layers[0], path)
        if any([value_at(layer, path) != expected for layer in layers[1:]]):
            message = f"The layers differ in `layer{show(path)}`."
    if message:
        fail(ArgumentError, f"{message} {_ONLY_US}")
    return tensors


def _survey(layers: list[Layer], arguments: list[object]) -> tuple[str, tuple[Path, ...], tuple[Path, ...]]:
    """A complaint or "", the paths of a layer's tensors, and those of the plain values that all layers share."""
    from hopcompat._operators.stack.reach import Reach

    differing = _differing(layers)
    leaves = list(_leaves(layers[0], (), ()))
    tensors = {path: value for path, value in leaves if isinstance(value, Tensor)}
    distinct = list({id(layer): layer for layer in layers}.values())
    reach, message = Reach(distinct, arguments), ""
    for layer in distinct[1:]:
        comparison = Comparison(lambda module, name: name not in differing or name not in _plain(module))
        if (difference := comparison.difference(layers[0], layer)) is not None:
            message = f"The layers differ: {difference}."
        elif not reach.separates(comparison.pairs):
            message = "The body reaches a layer a second way."
        elif not _swapped(comparison) <= set(map(id, tensors.values())):
            message = "Each layer has a function with tensors of its own."
    return message, tuple(tensors), tuple(p for p, _ in leaves if p not in tensors and p[-1] not in differing)


def _plain(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if isinstance(value, PLAIN)}


def _differing(layers: list[Layer]) -> set[str]:
    """The names of the attributes in which the layers' modules hold different plain values."""
    pairs = [map(_plain, pair) for layer in layers[1:] for pair in zip(modules_of(layers[0]), modules_of(layer))]
    return {name for a, b in pairs for name in a.keys() & b.keys() if repr(a[name]) != repr(b[name])}


def _used_differences(layers: list[Layer]) -> tuple[str, ...]:
    return tuple(filter(_compat.dynamo_has_used, sorted(_differing(layers))))


def _swapped(comparison: Comparison) -> set[int]:
    return {ours for ours, theirs in comparison.pairs.items() if isinstance(theirs, Tensor) and ours != id(theirs)}


def _leaves(value: Any, path: Path, above: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, (Tensor, *PLAIN)) or (type(value) is tuple and all(isinstance(v, PLAIN) for v in value)):
        yield path, value
    elif id(value) not in above and (isinstance(value, nn.Module) or not callable(value)):
        for step, child in (
            structural_equality.members(value).items() if not isinstance(value, (set, frozenset)) else ()
        ):
            yield from _leaves(child, (*path, step), (*above, id(value))) if step else ()


def _columns(table: Table) -> Table:
    """For each tensor of the first layer that not all layers share, its counterpart in each."""
    columns: Table = []
    for column in table:
        is_new = not any([other[0] is column[0] for other in columns])
        if is_new and any([tensor is not column[0] for tensor in column]):
            columns.append(column)
    return columns


def _is_buffer(layer: Layer, path: Path) -> bool:
    holder = value_at(layer, path[:-1])
    return isinstance(holder, nn.Module) and path[-1] in _compat.buffers_of(holder)
