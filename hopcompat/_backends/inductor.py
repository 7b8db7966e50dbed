"""What `hopcompat.compile` asks of Inductor."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from hopcompat._torch import CustomGraphPass, hash_of_files, inductor_loops_are_repaired, scans_to_while_loops

aten = torch.ops.aten


def options(scans_only: bool) -> dict[str, Any]:
    """Inductor's C++ wrapper gives wrong numbers for some while loops, such as one of no trips (2.13, 2.16)."""
    always = {"cpp.enable_floating_point_contract_flag": "fast"}  # fused multiply-add, as BLAS uses
    if not scans_only:
        return always
    return {**always, "cpp_wrapper": inductor_loops_are_repaired(), "post_grad_custom_post_pass": WriteCarriesInPlace()}


class WriteCarriesInPlace(CustomGraphPass):
    """Inductor copies a whole carry to write one row of it. Where nothing needs the old value, this writes in place.

    It runs after functionalization is over, when a loop may write to its carries.
    """

    def uuid(self) -> Any:
        return hash_of_files((__file__,))

    def __call__(self, graph: Graph) -> None:
        # Inductor cannot follow a write across levels of control flow.
        if not _is_outermost(graph):
            return
        module: Any = graph.owning_module
        scans_to_while_loops(module)
        for loop in graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop):
            test, body = (getattr(module, node.target) for node in loop.args[:2])
            if _has_control_flow(body.graph):
                continue
            carries = list(loop.args[2])
            for i, carry in enumerate(carries):
                if _write_in_place(body.graph, i):
                    # Inductor has dropped the copy that made this carry the loop's own.
                    with graph.inserting_before(loop):
                        carries[i] = graph.call_function(aten.clone.default, (carry,))
                    with carry.meta["val"].fake_mode:
                        carries[i].meta["val"] = carry.meta["val"].clone()
            loop.update_arg(2, tuple(carries))
            _order_by_first_write(loop, test, body)


def _order_by_first_write(loop: Any, test: GraphModule, body: GraphModule) -> None:
    """Inductor hands out the written carries in the order of their writes, whatever their positions (2.13)."""
    carries = body.graph.find_nodes(op="placeholder")[: len(loop.args[2])]
    owners = {alias: i for i, carry in enumerate(carries) for alias in _aliases(carry)}
    writes = [node for node in body.graph.nodes if node.target in (aten.copy_.default, aten.index_put_.default)]
    written = list(dict.fromkeys(owners[node.args[0]] for node in writes if node.args[0] in owners))
    order = written + [i for i in range(len(carries)) if i not in written]

    def ordered(items: Any) -> tuple[Any, ...]:
        return tuple(items[i] for i in order)

    output: Any = body.graph.find_nodes(op="output")[0]
    output.args = (ordered(output.args[0]),)
    if "original_output_strides" in output.meta:
        output.meta["original_output_strides"] = list(ordered(output.meta["original_output_strides"]))
    for module in (test, body):
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        for node in reversed(ordered(inputs)):
            if node is not (first := next(iter(module.graph.nodes))):
                first.prepend(node)
        module.recompile()
    loop.update_arg(2, ordered(loop.args[2]))
    loop.meta["val"] = ordered(loop.meta["val"])
    for user in list(loop.users):
        user.update_arg(1, order.index(user.args[1]))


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
