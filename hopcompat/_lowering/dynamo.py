"""The way in under Dynamo, which reads the user's functions before we do.

`lower` is itself traced by Dynamo. It runs each function once, between the markers `enter` and `leave`, inside a
wrapper that lifts every closed-over tensor to an input and allows writes to them. When the graph runs, below Dynamo,
`_lower_graph` cuts it at the markers and lowers the pieces as it would any other functions.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from hopcompat._call import Call, Function
from hopcompat._capture import rebinding
from hopcompat._capture.trace import capture
from hopcompat._lowering import dynamo_effects as effects
from hopcompat._lowering.pipeline import execute
from hopcompat._results import conform, join, split
from hopcompat._torch import dynamo_bypassing_wrapper, tag_activation_checkpoint

Tensors = list[Tensor]


def lower(call: Call) -> tuple[Tensors, Any]:
    count = len(call.carry)
    mailbox: list[Any] = []

    def inner() -> Tensors:
        places: list[Any] = []
        while True:
            held = rebinding.held(places)
            carry = [*call.carry, *held]
            functions = [rebinding.carrying(function, places, count) for function in call.functions]
            tokens, result, found = _run_all(functions, carry, list(call.xs))
            if not found:
                break
            places = places + found
        ys, layout = split(result)
        effects.post(mailbox, (layout, places))
        names = [*call.carry_names, *[places[0].name] * len(held)] if places else list(call.carry_names)
        layers = [list(column) for column in call.layers]
        options = (call.checkpoints, names, list(call.xs_names), len(held), call.unroll)
        return finish(tokens, ys, call.label, carry, list(call.xs), layers, call.index, *options)

    values = list(dynamo_bypassing_wrapper(_lower_graph, inner))[1:]
    effects.adopt()
    layout, places = mailbox[0]
    end = count + len(rebinding.held(places))
    rebinding.assign(places, values[count:end], torch.compiler.is_exporting())
    return values[:count], join(layout, values[end:])


def _run_all(functions: list[Function], carry: Tensors, xs: Tensors) -> tuple[Tensors, Any, list[Any]]:
    """One token for each function, and the first one's result. It stops at one that assigns, and gives the places."""
    tokens: Tensors = []
    first = None
    for number, function in enumerate(functions):
        token, *given = enter(carry, xs)
        effects.watch()
        new, result = function(given[: len(carry)], given[len(carry) :])
        found = effects.undo()
        if found:
            return tokens, None, found
        first = first if number else result
        result = conform(first, result, ("branch 0", f"branch {number}")) if number else result
        tokens.append(leave(token, list(new), split(result)[0]))
    return tokens, first, []


def _example(like: Tensor, shape: Any) -> Tensor:
    """Any float may come to require grad on a later trip, and Dynamo inlines a custom Function if none does."""
    differentiable = torch.is_grad_enabled() and (like.is_floating_point() or like.is_complex())
    return torch.empty(shape, dtype=like.dtype, device=like.device, requires_grad=differentiable).clone()


@torch.compiler.allow_in_graph
def enter(carry: Tensors, xs: Tensors) -> Tensors:
    return [torch.empty(()), *(_example(c, c.shape) for c in carry), *(_example(x, x.shape[1:]) for x in xs)]


@torch.compiler.allow_in_graph
def leave(token: Tensor, carry: Tensors, results: Tensors) -> Tensor:
    return torch.empty(())


@torch.compiler.allow_in_graph
def finish(tokens: Tensors, ys: Tensors, label: str, carry: Tensors, xs: Tensors, *options: Any) -> Tensors:
    """Its arguments from `label` on are the fields of a `Call`. The wrapper needs at least one result."""
    length = xs[0].shape[:1] if xs else ()
    return [torch.empty(()), *(_example(c, c.shape) for c in carry), *(_example(y, (*length, *y.shape)) for y in ys)]


def _lower_graph(module: GraphModule) -> Callable[..., Any]:
    def lowered(*args: Any) -> Any:
        nodes = list(module.graph.nodes)
        inputs = dict(zip([node for node in nodes if node.op == "placeholder"], args, strict=True))
        last: Any = next(node for node in nodes if node.target is finish)
        tokens, _, label, *fields = last.args
        outside = _Pieces(module, inputs)
        # Dynamo passes a float that may change, such as a momentum, as a symbol. A body takes its present value.
        floats = {node: float(outside.value(node)) for node in nodes if _is_python_float(node)}
        functions = [_piece(module, {**inputs, **floats}, nodes, token) for token in tokens]
        call = Call(label, functions, *map_arg(fields, outside.value))
        names = {id(value): _name(node) for node, value in inputs.items()}
        carry, ys = execute(call, capture(call, names, lambda: None))
        results = [torch.empty(()), *carry, *ys]

        def result(node: Node) -> Any:
            # Newer releases also return intermediate values, which nothing outside reads.
            is_ours = node.target is operator.getitem and node.args[0] is last
            return results[node.args[1]] if is_ours else inputs.get(node)  # type: ignore[index]

        return map_arg(nodes[-1].args[0], result)

    return lowered


def _is_python_float(node: Node) -> bool:
    value = node.meta.get("example_value")
    is_read = node.op == "placeholder" or (node.target == "item" and node.all_input_nodes[0].op == "placeholder")
    return is_read and isinstance(value, torch.SymFloat) and not has_free_unbacked_symbols(value)


def _piece(module: GraphModule, inputs: dict[Node, Any], nodes: list[Node], end: Any) -> Function:
    start = end.args[0].args[0]

    def function(carry: Tensors, x: Tensors) -> tuple[Tensors, Any]:
        piece = _Pieces(module, {**inputs, start: [None, *carry, *x]})
        for node in nodes[nodes.index(start) + 1 : nodes.index(end)]:
            piece.value(node)
        new, results = map_arg(end.args[1:], piece.value)
        return list(new), list(results)

    return function


class _Pieces(Interpreter):
    def __init__(self, module: GraphModule, known: dict[Node, Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.env = dict(known)
        self.extra_traceback = False

    def value(self, node: Node) -> Any:
        """Dynamo reuses sizes and constants that it made in an earlier piece, so they are computed on demand."""
        if node not in self.env:
            for source in node.all_input_nodes:
                self.value(source)
            self.env[node] = self.run_node(node)
        return self.env[node]

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is tag_activation_checkpoint:
            # Backward recomputes the whole step anyway.
            return _Pieces(args[0], {}).run(*args[1:])
        return target(*args, **kwargs)


def _name(node: Node) -> str:
    """`l_self_modules_bn_buffers_running_mean_` reads as `self.bn.running_mean`."""
    name = node.name.removeprefix("l_").strip("_")
    for table in ("_modules_", "_buffers_", "_parameters_"):
        name = name.replace(table, ".")
    return name
