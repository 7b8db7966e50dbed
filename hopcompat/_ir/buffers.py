"""A tensor whose size varies enters and leaves a graph as the front part of a buffer of fixed shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._ir.editing import call, inline, placeholder
from hopcompat._ir.passes import zeros_node
from hopcompat._ir.records import Count, Size, Spec, inputs, outputs, spec
from hopcompat._state.local_sizes import same, same_shape

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)


@_compat.outer_modes_off()
def with_buffers(graph: Graph, given: Mapping[int, Spec], made: Mapping[int, Spec], reuses: bool = False) -> Graph:
    """`graph` with these buffers for the inputs and the outputs at some positions.

    With `reuses`, an output is written over the input at its position, and what is appended to that is written in
    place. The rest of a buffer holds nothing of meaning.
    """
    new = Graph()
    arguments = [placeholder(new, given.get(i, spec(node))) for i, node in enumerate(inputs(graph))]
    fronts = [_front(new, buffer, spec(node)) for buffer, node in zip(arguments, inputs(graph))]
    results = inline(new, graph, fronts)
    end = new.output(results)
    for position, like in made.items():
        if (result := outputs(new)[position]) is None:
            continue
        buffer = arguments[position] if reuses else None
        if buffer is not None and (longer := _append(new, buffer, fronts[position], spec(result))) is not None:
            buffer, front = longer
            result = outputs(new)[position]
            result = buffer if _original(result) is front else result
        with new.inserting_before(end):
            result = _padded(new, result, like, buffer)
        end.args = ([result if i == position else node for i, node in enumerate(outputs(new))],)
    return new


def is_front(lookup: Node) -> bool:
    """Whether an `index_select` takes the first few slices, of which there are a varying number."""
    index = lookup.all_input_nodes[-1]
    return index.target is aten.arange.default and isinstance(index.args[0], Size) and bool(spec(lookup).shape)


def count_node(graph: Graph, like: Spec, value: Count | torch.SymBool) -> Node:
    """A tensor that is filled with a size."""
    node = call(graph, like, aten.scalar_tensor.default, _argument(value))
    node.kwargs = {"dtype": like.dtype, "device": like.device}
    return node


def _argument(value: Count | torch.SymBool) -> int | Size:
    return value if isinstance(value, int) else Size(value)


def _positions(graph: Graph, start: Count, length: Count, device: torch.device) -> Node:
    like = Spec((length,), torch.int64, device)
    positions = call(graph, like, aten.arange.default, _argument(length))
    positions.kwargs = {"dtype": like.dtype, "device": device}
    return positions if same(start, 0) else call(graph, like, aten.add.Tensor, positions, _argument(start))


def _varying(a: Spec, b: Spec) -> list[int]:
    return [dim for dim, (x, y) in enumerate(zip(a.shape, b.shape)) if not same(x, y)]


def _resized(like: Spec, dim: int, size: Count) -> Spec:
    return like._replace(shape=(*like.shape[:dim], size, *like.shape[dim + 1 :]))


def _front(graph: Graph, node: Node, like: Spec) -> Node:
    for dim in _varying(spec(node), like):
        positions = _positions(graph, 0, like.shape[dim], like.device)
        node = call(graph, _resized(spec(node), dim, like.shape[dim]), aten.index_select.default, node, dim, positions)
    return node


def _written(graph: Graph, buffer: Node, dim: int, start: Count, part: Node) -> Node:
    positions = _positions(graph, start, spec(part).shape[dim], spec(part).device)
    return call(graph, spec(buffer), aten.index_copy.default, buffer, dim, positions, part)


def _padded(graph: Graph, node: Node, like: Spec, buffer: Node | None) -> Node:
    dims = _varying(spec(node), like)
    for dim in dims:
        is_last = buffer is not None and dim == dims[-1]
        room = (
            buffer if buffer is not None and is_last else zeros_node(graph, _resized(spec(node), dim, like.shape[dim]))
        )
        node = _written(graph, room, dim, 0, node)
    return node


def _original(node: Node) -> Node:
    while node.target in _COPIES:
        node = node.all_input_nodes[0]
    return node


def _append(graph: Graph, buffer: Node, front: Node, final: Spec) -> tuple[Node, Node] | None:
    """Replaces the `cat` that makes `front` as long as it will be. Returns the new buffer, and its new front."""
    dims = _varying(spec(buffer), final)
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default) if len(dims) == 1 else ():
        parts: Sequence[Node] = cat.args[0]
        dim = (cat.args[1] if len(cat.args) > 1 else 0) % len(spec(cat).shape)
        is_plain = all(spec(part).dtype == final.dtype and len(spec(part).shape) == len(final.shape) for part in parts)
        if _original(parts[0]) is front and [dim] == dims and is_plain and same_shape(spec(cat).shape, final.shape):
            with graph.inserting_before(cat):
                start = spec(front).shape[dim]
                for part in parts[1:]:
                    buffer, start = _written(graph, buffer, dim, start, part), start + spec(part).shape[dim]
                longer = _front(graph, buffer, spec(cat))
            cat.replace_all_uses_with(longer)
            graph.erase_node(cat)
            return buffer, longer
    return None
