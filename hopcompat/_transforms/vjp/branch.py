"""A branch's backward is a branch of backwards, so nothing in an untaken branch is ever computed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph

from hopcompat._backends import run
from hopcompat._ir.cotangents import absent
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.passes import reads
from hopcompat._ir.records import Branch, Count, inputs, outputs, spec
from hopcompat._transforms import build
from hopcompat._transforms.vjp.presence import without_cotangents


class Recomputed:
    def __init__(self, branch: Branch, vjps: Sequence[Graph]) -> None:
        self._branch, self._vjps = branch, vjps
        self.operands_read = {0} | {i + 1 for vjp in vjps for i in reads(vjp)}

    def saved_bytes(self, length: int) -> int:
        return 0

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return run(self._branch, operands), []

    def backward(
        self, operands: Sequence[Any], saved: list[Tensor], cotangents: list[Tensor | None], length: Count
    ) -> list[Tensor | None]:
        specs = [spec(node) for node in inputs(self._branch.graphs[0])]
        live = {i for i, cotangent in enumerate(cotangents) if cotangent is not None}
        vjps = [without_cotangents(vjp, len(specs), live) for vjp in self._vjps]
        nonzero = sorted({i for vjp in vjps for i, node in enumerate(outputs(vjp)) if node is not None})

        def pullback(vjp: Graph, _: list[Tensor]) -> list[Tensor]:
            found = evaluate(vjp, [*operands[1:], *cotangents], run)
            return [absent(specs[i].zeros()) if found[i] is None else found[i] for i in nonzero]

        arms = [partial(pullback, vjp) for vjp in vjps]
        results = build.switch(operands[0], arms, self._branch) if nonzero else []
        return [None, *map(dict(zip(nonzero, results)).get, range(len(specs)))]
