"""What `hopcompat.compile` asks of Inductor."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from hopcompat._torch import CustomGraphPass, hash_of_files, inductor_loops_are_repaired

aten = torch.ops.aten


def options(has_loop: bool) -> dict[str, Any]:
    if not has_loop:
        return {}
    return {
        "cpp_wrapper": inductor_loops_are_repaired(),  # The loop itself is C++.
        "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add, as BLAS uses
        "post_grad_custom_post_pass": WriteCarriesInPlace(),
    }


class WriteCarriesInPlace(CustomGraphPass):
    """Inductor copies a whole carry to write one row of it. Where nothing needs the old value, this writes in place.

    It runs after functionalization is over, when a loop may write to its carries.
    """

    def uuid(self) -> Any:
        return hash_of_files((__file__,))

    def __call__(self, graph: Graph) -> None:
        higher_order = torch.ops.higher_order
        for loop in list(graph.nodes):
            if loop.target not in (higher_order.while_loop, higher_order.scan):
                continue
            position = 1 if loop.target is higher_order.scan else 2
            body: GraphModule = getattr(graph.owning_module, loop.args[position - 1].target)
            if _has_control_flow(body.graph) or not _is_outermost(graph):
                continue  # Inductor cannot follow a write across the levels.
            carries = list(loop.args[position])
            for i, carry in enumerate(carries):
                if _write_in_place(body.graph, i):
                    # Inductor has dropped the copy that made this carry the loop's own.
                    with graph.inserting_before(loop):
                        carries[i] = graph.call_function(aten.clone.default, (carry,))
                    with carry.meta["val"].fake_mode:
                        carries[i].meta["val"] = carry.meta["val"].clone()
            loop.update_arg(position, type(loop.args[position])(carries))
            body.recompile()


def _has_control_flow(graph: Graph) -> bool:
    return any(getattr(node.target, "namespace", None) == "higher_order" for node in graph.nodes)


def _is_outermost(graph: Graph) -> bool:
    """Inductor has noted, in the outermost graph only, which results the user sees."""
    return "user_visible_output_idxs" in graph.find_nodes(op="output")[0].meta


def _write_in_place(body: Graph, position: int) -> bool:
    order = {node: number for number, node in enumerate(body.nodes)}
    carry = body.find_nodes(op="placeholder")[position]
    output: Any = body.find_nodes(op="output")[0]
    results = list(output.args[0])
    writes, value = [], results[position]
    while value.target in (aten.index_put.default, aten.index_put_.default, aten.clone.default):
        writes.append(value)
        value = value.args[0]
    if value is not carry or all(write.target is aten.clone.default for write in writes):
        return False
    for write in writes:
        old = _aliases(write.args[0])
        reads_itself = any(source in old for source in write.all_input_nodes[1:]) or write.args[2:3] == write.args[:1]
        if reads_itself or any(order[user] > order[write] for node in old for user in node.users):
            return False
    if sum(result in _aliases(writes[0]) for result in results) > 1:
        return False
    for write in writes:
        write.replace_all_uses_with(carry)
        if write.target is aten.clone.default:
            body.erase_node(write)
        else:
            write.target = aten.index_put_.default
    return True


def _aliases(node: Node) -> set[Node]:
    """`node`, and whatever may be a view of it."""
    found = {node}
    for user in node.users:
        if getattr(user.target, "is_view", False) or getattr(user.target, "__name__", "") == "getitem":
            found |= _aliases(user)
    return found
