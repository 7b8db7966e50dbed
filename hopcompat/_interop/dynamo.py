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

from hopcompat import _context
from hopcompat._call import Call, Function
from hopcompat._compat import FUNC_WRAPPERS, dynamo_bypassing_wrapper, tag_activation_checkpoint
from hopcompat._interop import dynamo_effects as effects
from hopcompat._operators import rebinding
from hopcompat._program.execute import execute
from hopcompat._program.stage import stage
from hopcompat._results import conform, join, split
from hopcompat._trace.redirects import lifting

Tensors = list[Tensor]


def lower(call: Call) -> tuple[Tensors, Any]:
    count = len(call.carry)
    mailbox: list[Any] = []

    def inner() -> Tensors:
        places: list[Any] = []
        tracked = _tracked(list(call.carry))
        # Dynamo inlines a custom Function if no input requires grad, and state may come to require it on a later trip.
        again = torch.is_grad_enabled() and call.repeats
        while True:
            held = rebinding.held(places)
            carry, tracked = [*call.carry, *held], tracked + _tracked(held)[len(tracked) - count :]
            functions = [rebinding.carrying(function, places, count) for function in call.functions]
            tokens, result, after, found = _run_all(functions, carry, tracked, list(call.xs))
            if found:
                places = places + found
            elif call.repeats and (again or after[: len(carry)] != tracked):
                tracked, again = after[: len(carry)], False
            else:
                break
        ys, layout = split(result)
        effects.post(mailbox, (layout, places))
        names = [*call.carry_names, *[places[0].name] * len(held)] if places else list(call.carry_names)
        layers = [list(column) for column in call.layers]
        options = (call.checkpoints, names, list(call.xs_names), len(held), call.unroll)
        return finish(tokens, ys, after, call.kind, call.label, carry, list(call.xs), layers, call.index, *options)

    values = list(dynamo_bypassing_wrapper(_lower_graph, inner))[1:]
    effects.adopt()
    layout, places = mailbox[0]
    end = count + len(rebinding.held(places))
    rebinding.assign(places, values[count:end], _context.loses_assignments())
    return values[:count], join(layout, values[end:])


def _tracked(tensors: Tensors) -> list[bool]:
    return [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]


def _run_all(
    functions: list[Function], carry: Tensors, tracked: list[bool], xs: Tensors
) -> tuple[Tensors, Any, list[bool], list[Any]]:
    """A token for each function, the first one's result, and which carries and results require grad.

    It stops at a function that assigns something, and gives the places last.
    """
    tokens: Tensors = []
    first, after = None, tracked
    for number, function in enumerate(functions):
        token, *given = enter(carry, xs, tracked + _tracked(xs))
        effects.watch()
        new, result = function(given[: len(carry)], given[len(carry) :])
        found = effects.undo()
        if found:
            return tokens, None, after, found
        first = first if number else result
        ys = split(conform(first, result, ("branch 0", f"branch {number}")) if number else result)[0]
        after = [a or b for a, b in zip(_tracked([*new, *ys]), after + [False] * len(ys))]
        tokens.append(leave(token, list(new), ys))
    return tokens, first, after, []


def _examples(likes: Tensors, shapes: list[Any], tracked: list[bool]) -> Tensors:
    """A token, then tensors for Dynamo to trace with. They are no leaves, so a body may write to them."""
    triples = zip(likes, shapes, tracked)
    fresh = [torch.empty(shape, dtype=t.dtype, device=t.device, requires_grad=flag) for t, shape, flag in triples]
    return [torch.empty(()), *(tensor.clone() for tensor in fresh)]


@torch.compiler.allow_in_graph
def enter(carry: Tensors, xs: Tensors, tracked: list[bool]) -> Tensors:
    return _examples([*carry, *xs], [c.shape for c in carry] + [x.shape[1:] for x in xs], tracked)


@torch.compiler.allow_in_graph
def leave(token: Tensor, carry: Tensors, results: Tensors) -> Tensor:
    return torch.empty(())


@torch.compiler.allow_in_graph
def finish(
    tokens: Tensors, ys: Tensors, tracked: list[bool], kind: str, label: str, carry: Tensors, xs: Tensors, *_: Any
) -> Any:
    """Its arguments from `kind` on are the fields of a `Call`."""
    length = xs[0].shape[:1] if xs else ()
    return _examples([*carry, *ys], [c.shape for c in carry] + [(*length, *y.shape) for y in ys], tracked)


def _lower_graph(module: GraphModule) -> Callable[..., Any]:
    def lowered(*args: Any) -> Any:
        nodes = list(module.graph.nodes)
        inputs = dict(zip([node for node in nodes if node.op == "placeholder"], args, strict=True))
        last: Any = next(node for node in nodes if node.target is finish)
        tokens, _, _, kind, label, *fields = last.args
        outside = _Pieces(module, inputs)
        # Dynamo passes a float that may change, such as a momentum, as a symbol. A body takes its present value.
        floats = {node: float(outside.value(node)) for node in nodes if _is_python_float(node)}
        functions = [_piece(module, {**inputs, **floats}, nodes, token) for token in tokens]
        call = Call(kind, label, functions, *map_arg(fields, outside.value))
        names = {id(value): _name(node) for node, value in inputs.items()}
        staged = stage(call, names)
        carry, ys = execute(staged.program, staged.arguments)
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
        if any(getattr(target, "__name__", None) == name for _, name in FUNC_WRAPPERS):
            # The graph holds torch's own function, not the redirected one.
            target = lifting(target)
        return target(*args, **kwargs)


def _name(node: Node) -> str:
    """`l_self_modules_bn_buffers_running_mean_` reads as `self.bn.running_mean`."""
    name = node.name.removeprefix("l_").strip("_")
    for table in ("_modules_", "_buffers_", "_parameters_"):
        name = name.replace(table, ".")
    return name
