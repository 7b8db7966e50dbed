"""A graph's reverse mode as two graphs, which run at different times. What the loops save passes between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._ir.editing import results_of
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.records import Spec, inputs, operand_specs, outputs, result_specs, spec
from hopcompat._ir.tracer import trace_pure
from hopcompat._transforms.build import Tensors
from hopcompat._transforms.dependence import Flags, positions
from hopcompat._transforms.vjp.graphs import Optionals, Tracked, Vjp
from hopcompat._transforms.vjp.masking import Masked, masked


def whole_backward(graph: Graph, wanted: Flags, seeded: Flags, saves_residuals: bool) -> Masked:
    """From the inputs, and a cotangent for each `seeded` output, to the gradients. It runs forward again."""
    return _backward(graph, wanted, seeded, [], lambda _: Vjp(saves_residuals))


class Split:
    def __init__(self, graph: Graph, wanted: Flags, saves_residuals: bool) -> None:
        """`forward` maps the inputs to the outputs, and then to what backward needs beside the inputs."""
        self._graph, self._wanted, self._keeps_products = graph, wanted, saves_residuals
        self._counts: dict[Node, int] = {}  # how many tensors each record's plan saves

        def forward(tensors: Tensors) -> Tensors:
            vjp = _Saving(saves_residuals)
            results = vjp(graph, [*map(Tracked, tensors, wanted)])
            self._counts = {node: len(saved) - len(_needed(node)) for node, saved in vjp.saved.items()}
            return [*(result.value for result in results), *chain(*vjp.saved.values())]

        (self.forward,), _ = trace_pure([forward], [*map(spec, inputs(graph))])

    def backward(self, seeded: Flags) -> Masked:
        """From the inputs, what was saved, and a cotangent for each `seeded` output, to the gradients."""
        saved = [*map(spec, outputs(self.forward)[len(seeded) :])]

        def resumed(tensors: Tensors) -> Vjp:
            return _Resumed(self._keeps_products, self._counts, tensors)

        return _backward(self._graph, self._wanted, seeded, saved, resumed)


def _backward(graph: Graph, wanted: Flags, seeded: Flags, saved: list[Spec], make: Callable[[Tensors], Vjp]) -> Masked:
    count, end = len(wanted), len(wanted) + len(saved)

    def backward(tensors: Tensors) -> Optionals:
        vjp, arguments = make(tensors[count:end]), [*map(Tracked, tensors, wanted)]
        results = vjp(graph, arguments)
        return vjp.gradients([results[i] for i in positions(seeded)], tensors[end:], arguments)

    cotangents = [spec(outputs(graph)[i]) for i in positions(seeded)]
    (traced,), _ = trace_pure([backward], [*map(spec, inputs(graph)), *saved, *cotangents])
    return masked(traced, end, flagged=positions(wanted))


class _Saving(Vjp):
    def __init__(self, saves_residuals: bool) -> None:
        super().__init__(saves_residuals)
        self.saved: dict[Node, Tensors] = {}

    def forward(self, node: Node, run: Callable[[], tuple[Tensors, Tensors]]) -> tuple[Tensors, Tensors]:
        results, saved = run()
        self.saved[node] = [results[i] for i in _needed(node)] + saved
        return results, saved


class _Resumed(Vjp):
    """Runs no record forward. The few other calls run again, where backward reads them."""

    def __init__(self, saves_residuals: bool, counts: dict[Node, int], saved: Sequence[Tensor]) -> None:
        super().__init__(saves_residuals)
        self._counts, self._rest = counts, iter(saved)

    def forward(self, node: Node, run: Callable[[], tuple[Tensors, Tensors]]) -> tuple[Tensors, Tensors]:
        kept = {position: next(self._rest) for position in _needed(node)}
        specs = result_specs(node.meta["record"], operand_specs(node))
        results = [kept[i] if i in kept else like.zeros() for i, like in enumerate(specs)]
        return results, [next(self._rest) for _ in range(self._counts[node])]


def _needed(record: Node) -> list[int]:
    """The positions of the results whose values backward may read."""
    return sorted(position or 0 for result, position in results_of(record).items() if not _only_leaves(result))


def _only_leaves(node: Node) -> bool:
    def passes_on(user: Node) -> bool:
        return is_view(user) or (user.target is torch.ops.aten.where.self and user.args[0] is not node)

    return all(user.op == "output" or (passes_on(user) and _only_leaves(user)) for user in node.users)
