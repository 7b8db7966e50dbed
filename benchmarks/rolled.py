"""Python loops as people write them, for `hopcompat.roll`, each beside the same loop as a hand-written `scan`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import hopcompat as hc
from benchmarks.recurrent import Gru


class Tagger(nn.Module):
    """Batch first, with a state that starts as None and BatchNorm in the step."""

    def __init__(self, steps: int = 200, batch: int = 16, width: int = 64) -> None:
        super().__init__()
        self.steps, self.width = steps, width
        self.register_buffer("data", torch.randn(batch, steps, 32))
        self.norm, self.cell, self.head = nn.BatchNorm1d(32), nn.GRUCell(32, width), nn.Linear(width, 10)

    def python(self, x: Tensor) -> Tensor:
        h, outputs = None, []
        for t in range(x.size(1)):
            h = self.cell(self.norm(x[:, t]), h)
            outputs.append(self.head(h))
        return torch.stack(outputs, dim=1)

    def rolled(self, x: Tensor) -> Tensor:
        def step(h: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            h = self.cell(self.norm(row), h)
            return h, self.head(h)

        return hc.scan(step, x.new_zeros(x.size(0), self.width), x, dim=1)[1]


class Filler(nn.Module):
    """An LSTM that writes its outputs into a tensor."""

    def __init__(self, steps: int = 200, batch: int = 16, width: int = 64) -> None:
        super().__init__()
        self.steps, self.width = steps, width
        self.register_buffer("data", torch.randn(steps, batch, 32))
        self.cell = nn.LSTMCell(32, width)

    def python(self, x: Tensor) -> Tensor:
        h = c = x.new_zeros(x.size(1), self.width)
        out = x.new_empty(len(x), x.size(1), self.width)
        for t in range(len(x)):
            h, c = self.cell(x[t], (h, c))
            out[t] = h
        return out

    def rolled(self, x: Tensor) -> Tensor:
        def step(state: tuple[Tensor, Tensor], row: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
            state = self.cell(row, state)
            return state, state[0]

        zeros = x.new_zeros(x.size(1), self.width)
        return hc.scan(step, (zeros, zeros), x)[1]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(16), nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(self.norm(x)) if x.dim() > 1 else x


class NoLoop(nn.Module):
    """A few small calls, so that all that `roll` adds to each of them shows."""

    steps = 1

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("data", torch.randn(4, 16))
        self.first, self.second, self.head = Block(), Block(), nn.Linear(16, 4)

    def python(self, x: Tensor) -> Tensor:
        return self.head(self.second(self.first(x))).softmax(-1)


class Newton(nn.Module):
    """Square roots, in a `while` of seven small trips."""

    steps = 7

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("data", torch.linspace(1, 100, 16))

    def python(self, x: Tensor) -> Tensor:
        root = x.clone()
        while (root * root - x).abs().max() > 1e-4:
            root = (root + x / root) / 2
        return root


PYTHON_LOOPS: dict[str, Callable[..., nn.Module]] = {
    "tagger": Tagger,
    "filler": Filler,
    "three-steps": partial(Gru, 3, 2, 8, 8),
    "no-loop": NoLoop,
    "newton": Newton,
}
