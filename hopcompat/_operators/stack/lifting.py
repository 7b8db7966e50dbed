"""Makes the numbers in which the trips' calls differ inputs of the step.

Where an operator takes a tensor in the number's place, it gets one. Any other call, such as a convolution with a
dilation for each layer, becomes a branch among its variants. A changed node keeps its identity, and so its users.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from hopcompat import _compat
from hopcompat._ir.editing import call, inline, placeholder, results_of, with_records
from hopcompat._ir.marks import STOP
from hopcompat._ir.notes import Inlined, Mark
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Branch, Size, Spec, counter_device, is_inexact, nested, spec, with_graphs
from hopcompat._ir.tracer import trace_pure
from hopcompat._operators.stack.listing import Numbers, is_number, numbers_of
from hopcompat._trace.variables import Role, Trace, Variable

aten = torch.ops.aten

Arguments = dict[str, Any]
# (a number for each trip, their type, a name) -> the node that holds this trip's
Row = Callable[[Sequence[int | float], Spec, str], Node]

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_POSITIONS = ("select", "select_scatter", "select_backward")


def _position(a: Arguments, size: int) -> Tensor:
    return torch.where(a["index"] < 0, a["index"] + size, a["index"]).reshape(1)


def _put(base: Tensor, part: Tensor, a: Arguments) -> Tensor:
    return base.index_copy(a["dim"], _position(a, base.shape[a["dim"]]), part.unsqueeze(a["dim"]).to(base.dtype))


def _scaled(tensor: Tensor, alpha: Tensor | float) -> Tensor:
    return tensor * alpha if isinstance(alpha, Tensor) or alpha != 1 else tensor


def _clamp(a: Arguments, like: Spec) -> Tensor:
    x = a["self"] if a.get("min") is None else a["self"].clamp(min=a["min"])
    return x if a.get("max") is None else x.clamp(max=a["max"])


def _dropout(a: Arguments, like: Spec) -> tuple[Tensor, Tensor]:
    keep = torch.rand_like(a["input"]) >= a["p"]
    return a["input"] * keep * torch.where(a["p"] == 1, 0, 1 / (1 - a["p"])), keep


def _binary(name: str) -> Callable[[Arguments, Spec], Tensor]:
    return lambda a, _: getattr(torch, name)(a["self"], a["other"])


# An operator's name -> which of its numbers may be 0-d tensors, and its results from its arguments and its first type
_RULES: dict[str, tuple[tuple[str, ...], Callable[[Arguments, Spec], Tensor | tuple[Tensor, ...]]]] = {
    **{name: (("other",), _binary(name)) for name in (*_COMPARISONS, "mul", "remainder", "fmod", "floor_divide")},
    "add": (("other", "alpha"), lambda a, _: a["self"] + _scaled(a["other"], a["alpha"])),
    "sub": (("other", "alpha"), lambda a, _: a["self"] - _scaled(a["other"], a["alpha"])),
    "rsub": (("other", "alpha"), lambda a, _: a["other"] - _scaled(a["self"], a["alpha"])),
    "div": (("other",), lambda a, _: torch.div(a["self"], a["other"], rounding_mode=a.get("rounding_mode"))),
    "pow": (("self", "exponent"), lambda a, _: a["self"] ** a["exponent"]),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), (("min", "max"), _clamp)),
    "masked_fill": (("value",), lambda a, _: torch.where(a["mask"], a["value"], a["self"])),
    "full": (("fill_value",), lambda a, like: a["fill_value"].expand(like.shape).clone()),
    "scalar_tensor": (("s",), lambda a, _: a["s"]),
    "bernoulli": (("p",), lambda a, _: torch.rand_like(a["self"], dtype=a["p"].dtype) < a["p"]),
    "native_dropout": (("p",), _dropout),
    "native_dropout_backward": (("scale",), lambda a, _: a["grad_output"] * a["mask"] * a["scale"]),
    "select": (
        ("index",),
        lambda a, _: a["self"].index_select(a["dim"], _position(a, a["self"].shape[a["dim"]])).squeeze(a["dim"]),
    ),
    "select_scatter": (("index",), lambda a, _: _put(a["self"], a["src"], a)),
    "select_backward": (("index",), lambda a, like: _put(like.zeros(), a["grad_output"], a)),
}


class Lifter:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.rows: dict[str, Variable] = {}  # the new inputs

    def lift(self, node: Node, numbers: Sequence[Numbers]) -> None:
        """`numbers` has those of the call for each trip."""
        notes, results, is_norm = self._trace.notes, results_of(node), "_norm" in str(node.target)
        _lift(node, numbers, self._row)
        last = max(results)
        if node.target is nested:
            # What was noted of it has one trip's numbers. Without that, a higher derivative through it raises.
            for events in notes.events.values():
                events[:] = [e for e in events if not isinstance(e, Inlined) or results.keys().isdisjoint(e.results)]
            notes.events[last][:0] = [Mark(STOP, result) for result in results if not is_inexact(spec(result))]
        elif last.target is operator.getitem:
            # Each variant has its operator's derivative. Of a norm's results, only the first has one.
            cuts = {result: STOP if is_norm and at else notes.cuts.get(node) for result, at in results.items()}
            marks = [Mark(cut, result) for result, cut in cuts.items() if cut is not None]
            notes.events[last][:0] = [_as_it_is(last.all_input_nodes[0], [*results]), *marks]

    def _row(self, values: Sequence[int | float], like: Spec, name: str) -> Node:
        if (key := repr((values, like))) not in self.rows:
            self.rows[key] = variable = Variable(Role.ROW, name, like, list(values))
            with self._trace.graph.inserting_before(None):
                self._trace.inputs[variable] = placeholder(self._trace.graph, like)
        return self._trace.inputs[self.rows[key]]


def _as_it_is(branch: Node, results: list[Node]) -> Inlined:
    operands = branch.all_input_nodes
    return Inlined(partial(extract, branch.graph, operands, results), operands, results)


def _lift(node: Node, numbers: Sequence[Numbers], row: Row) -> None:
    varying = [len(set(map(repr, column))) > 1 for column in zip(*numbers)]
    if not any(varying):
        return
    if node.target is nested:
        _in_record(node, numbers, row)
        return
    variants = [_with_numbers(node, own, varying) for own in numbers]
    namespace, name, *_ = f"{node.target}.".split(".")
    if namespace == "aten" and name in _RULES:
        bound = [_compat.bound_arguments(node.target, *variant) for variant in variants]
        differing = [key for key in bound[0] if len({repr(arguments[key]) for arguments in bound}) > 1]
        if set(differing) <= set(_RULES[name][0]) and bound[0].get("train") is not False:
            _by_rule(node, name, bound[0], {key: [a[key] for a in bound] for key in differing}, row)
            return
    _by_branch(node, variants, row)


def _in_record(node: Node, numbers: Sequence[Numbers], row: Row) -> None:
    """The rows become the last operands of a copy of the record."""
    record = node.meta["record"]
    graphs = [with_records(graph, lambda inner: inner) for graph in record.graphs]
    handed_in: dict[Node, dict[Graph, Node]] = {}

    def row_in(graph: Graph, values: Sequence[int | float], like: Spec, name: str) -> Node:
        if (outer := row(values, like, name)) not in handed_in:
            handed_in[outer] = {each: _last_input(each, like) for each in graphs}
        return handed_in[outer][graph]

    start = 0
    for inner in [inner for graph in graphs for inner in graph.nodes]:
        end = start + len(numbers_of(inner))
        _lift(inner, [own[start:end] for own in numbers], partial(row_in, inner.graph))
        start = end
    node.args = (*node.args, *handed_in)
    node.meta["record"] = with_graphs(record, graphs)


def _last_input(graph: Graph, like: Spec) -> Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return placeholder(graph, like)


def _by_rule(node: Node, name: str, arguments: Arguments, columns: dict[str, list[int | float]], row: Row) -> None:
    results = results_of(node)
    first = spec(arguments["input"] if name == "native_dropout" else node)
    dtype = _dtype(name, first, arguments, [value for column in columns.values() for value in column])
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Node)}
    for key, column in columns.items():
        tensors[key] = row(column, Spec((), dtype, first.device), f"the number in `{name}`")

    def compute(values: list[Tensor]) -> list[Tensor]:
        given = {key: value.value if isinstance(value, Size) else value for key, value in arguments.items()}
        given.update({key: _promoted(value, dtype, name) for key, value in zip(tensors, values)})
        made = _RULES[name][1](given, first)
        made = made if isinstance(made, tuple) else (made,)
        return [made[position or 0].to(spec(result).dtype) for result, position in results.items()]

    (graph,), _ = trace_pure([compute], [spec(source) for source in tensors.values()])
    with node.graph.inserting_before(node):
        for result, value in zip(results, inline(node.graph, graph, list(tensors.values()))):
            _become(result, aten.alias.default, value)


def _by_branch(node: Node, variants: list[tuple[Any, Any]], row: Row) -> None:
    distinct = {repr(variant): variant for variant in variants}
    results = results_of(node)
    record = Branch(tuple(_only_call(node, variant) for variant in distinct.values()))
    choices = [[*distinct].index(repr(variant)) for variant in variants]
    name = f"which `{node.name.rstrip('_0123456789')}` of {len(distinct)}"
    index = row(choices, Spec((), torch.int64, counter_device([*map(spec, results)])), name)
    with node.graph.inserting_before(node):
        branch = node.graph.call_function(nested, (index, *node.all_input_nodes))
    branch.meta["record"] = record
    for position, result in enumerate(results):
        _become(result, operator.getitem, branch, position)


def _with_numbers(node: Node, numbers: Numbers, varying: list[bool]) -> Any:
    """The call's arguments with other numbers. A symbol that differs between trips is taken at its present value."""
    rest = iter(zip(numbers, varying))

    def substitute(argument: Any) -> Any:
        if not is_number(argument):
            return argument
        number, varies = next(rest)
        if varies and isinstance(number, Size):
            return float(number.value) if isinstance(number.value, torch.SymFloat) else int(number.value)
        return number

    return map_aggregate((node.args, node.kwargs), substitute)


def _dtype(name: str, result: Spec, arguments: Arguments, numbers: Sequence[int | float]) -> torch.dtype:
    """What the operator computes in."""
    if name in _POSITIONS:
        return torch.int64
    dtype = spec(arguments["self"]).dtype if name in _COMPARISONS else result.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return dtype if name in _COMPARISONS else torch.promote_types(dtype, torch.float32)
    return torch.get_default_dtype() if float in map(type, numbers) else torch.int64


def _promoted(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    return tensor if name in _POSITIONS or tensor.dtype == torch.bool else tensor.to(dtype)


def _only_call(node: Node, variant: tuple[Any, Any]) -> Graph:
    """From the call's tensors to its results."""
    graph = Graph()
    given = {source: placeholder(graph, spec(source)) for source in node.all_input_nodes}
    copy = graph.node_copy(node, given.__getitem__)
    copy.args, copy.kwargs = map_arg(variant, given.__getitem__)
    results = results_of(node).items()
    graph.output([copy if at is None else call(graph, spec(r), operator.getitem, copy, at) for r, at in results])
    return graph


def _become(node: Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}
    for key in ("orders", "origin"):
        node.meta.pop(key, None)
