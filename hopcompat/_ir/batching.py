"""Takes matrix products out of a scan's step, and makes each one product over all steps.

Before the loop goes a product of constant weights with what depends only on `xs`. After it go such a product that is
only an output, and a product that is only added to a carry, which is what a weight's gradient is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from hopcompat._ir.editing import call, call_record, inline, placeholder, with_records
from hopcompat._ir.hoisting import invariants, is_view
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Loop, Spec, has_tag, inputs, outputs, spec
from hopcompat._ir.simplify import is_plain_sum, is_pure, transpose
from hopcompat._ir.sizes import example

aten = torch.ops.aten

_LOOKUPS = (aten.index_select.default, aten.index.Tensor, aten.embedding.default, aten._unsafe_view.default)
# With this many rows, one step's product with constant weights is as fast as a longer one.
_ENOUGH_ROWS = 12


class Batched(NamedTuple):
    graph: Graph  # from the scan's operands to its results; the loops in it have `meta["batched"]`
    stacked: list[Spec]  # what is stored for each step, beyond what the scan stored
    weights: list[Spec]
    rows: Any  # how many one step gives a product


def batched(loop: Loop, length: Any, *, only_sums: bool = False) -> Batched | None:
    """None if the step has no such product."""
    step = with_records(loop.step, lambda graph: graph)
    loop, n, end = Loop(step, loop.carries, loop.xs, loop.unroll), loop.carries, loop.carries + loop.xs
    arguments, results, invariant = inputs(step), outputs(step), invariants(loop)
    early = [] if only_sums else _early_products(loop, invariant)
    late = {i: y for i, y in enumerate(results) if i >= n and len(y.users) == 1 and _has_weights(y, invariant)}
    late = {i: y for i, y in late.items() if y not in early and not only_sums}
    with step.inserting_before(next(iter(reversed(step.nodes)))):
        sums = {i: factors for i in range(n) if (factors := _split_sum(step, arguments[i], results, i))}
    if not early and not late and not sums:
        return None

    graph = Graph()
    operands = [
        placeholder(graph, spec(a).stacked(length) if n <= i < end else spec(a)) for i, a in enumerate(arguments)
    ]

    def times_weights(stack: Node, product: Any) -> Node:
        (weights,) = inline(graph, extract(step, arguments[end:], [product.args[1]]), operands[end:])
        return call(graph, spec(product).stacked(length), aten.matmul.default, stack, weights)

    lefts: list[Node] = list(dict.fromkeys(product.args[0] for product in early))
    gathered = {left: operands[arguments.index(left)] for left in lefts if left in arguments}
    if computed := [left for left in lefts if left not in arguments]:
        gather = Loop(extract(step, arguments[n:], computed), 0, loop.xs)
        specs = [spec(left).stacked(length) for left in computed]
        gathered.update(zip(computed, call_record(graph, gather, operands[n:], specs, batched=True)))
    ahead = [times_weights(gathered[product.args[0]], product) for product in early]

    sides = [factor for pairs in sums.values() for pair in pairs for factor in pair]
    ys = [y for i, y in enumerate(results) if i >= n and i not in late] + [y.args[0] for y in late.values()]
    ys = list(dict.fromkeys(ys + sides))
    rest = Loop(
        extract(step, arguments[:end] + early + arguments[end:], results[:n] + ys), n, loop.xs + len(early), loop.unroll
    )
    specs = [*map(spec, results[:n]), *(spec(y).stacked(length) for y in ys)]
    made = call_record(graph, rest, operands[:end] + ahead + operands[end:], specs, batched=True)
    stacks, final = dict(zip(ys, made[n:])), made[:n]
    for i, pairs in sums.items():
        for left, right in pairs:
            like = spec(left)._replace(shape=spec(left).shape[::-1]).stacked(length)
            columns = call(graph, like, aten.transpose.int, stacks[left], 1, 2)
            final[i] = call(graph, spec(final[i]), aten.addbmm.default, final[i], columns, stacks[right])
    for i, y in enumerate(results[n:], n):
        final.append(times_weights(stacks[y.args[0]], y) if i in late else stacks[y])
    graph.output(final)

    stacked = computed + early + [y for y in ys if y not in results[n:]]
    weights = [product.args[1] for product in (*early, *late.values())] + [results[i] for i in sums]
    rows = spec([*sides, *early, *late.values()][0]).shape[0]
    return Batched(graph, [*map(spec, stacked)], [*map(spec, weights)], rows)


def _is_product(node: Node) -> bool:
    return node.target is aten.mm.default and spec(node).dtype in (torch.float32, torch.float64)


def _has_weights(node: Any, invariant: set[Node]) -> bool:
    """Whether this is a product with constant weights on the right, and too few rows to be worth reading them."""
    if not _is_product(node) or node.args[1] not in invariant or node in invariant:
        return False

    return example(spec(node).shape[0]) < _ENOUGH_ROWS


def _early_products(loop: Loop, invariant: set[Node]) -> list[Any]:
    """Their left factors cost little, for those may be computed twice."""
    known, products = invariant | set(inputs(loop.step)[loop.carries :]), []
    for node in loop.step.nodes:
        if not is_pure(node) or not known.issuperset(node.all_input_nodes):
            continue
        if _has_weights(node, invariant):
            products.append(node)
        elif is_view(node) or has_tag(node, torch.Tag.pointwise) or node.target in _LOOKUPS:
            known.add(node)
    return products


def _split_sum(step: Graph, carry: Node, results: list[Node], position: int) -> list[tuple[Node, Node]]:
    """Takes out of `results[position]` the products that it adds to `carry`. Each is `left.T @ right`."""
    if len(carry.users) != 1 or results.count(results[position]) != 1:
        return []
    terms = _terms(results[position], False)
    products = [(term, flip) for term, flip in terms if _is_product(term) and len(term.users) == 1]
    if not products or (carry, False) not in terms:
        return []
    total = carry
    for term, flip in terms:
        if term is not carry and (term, flip) not in products:
            total = call(step, spec(carry), aten.add.Tensor, total, transpose(step, term) if flip else term)
    results[position] = total
    pairs = [((transpose(step, term.args[0]), term.args[1]), flip) for term, flip in products]
    return [pair[::-1] if flip else pair for pair, flip in pairs]


def _terms(node: Any, is_transposed: bool) -> list[tuple[Any, bool]]:
    if len(node.users) == 1 and node.target is aten.t.default:
        return _terms(node.args[0], not is_transposed)
    if len(node.users) == 1 and is_plain_sum(node) and node.args[0] is not node.args[1]:
        return _terms(node.args[0], is_transposed) + _terms(node.args[1], is_transposed)
    return [(node, is_transposed)]
