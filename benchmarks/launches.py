"""Counts a loop's launches and waits on the simulated GPU: `PYTHONPATH=tests python -m benchmarks.launches`."""

from __future__ import annotations

import simulated_gpu  # isort: skip

from collections.abc import Callable

import torch
from torch import Tensor, nn

import hopcompat as hc

TRIPS, BATCH, WIDTH = 48, 4, 8


class RolledGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)

    def forward(self, xs: Tensor) -> Tensor:
        h, ys = xs.new_zeros(BATCH, WIDTH), []
        for t in range(len(xs)):
            h = self.cell(xs[t], h)
            ys.append(h)
        return torch.stack(ys)


class NormScan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.step = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())

    def forward(self, xs: Tensor) -> Tensor:
        return hc.scan(lambda h, x: (h := self.step(h + x), h), xs[0], xs)[1]


class NormWhile(NormScan):
    def forward(self, xs: Tensor) -> Tensor:
        return hc.while_loop(lambda i, h: i < TRIPS, lambda i, h: (i + 1, self.step(h)), (0, xs[0]))[1]


LOOPS = {"a rolled GRU cell": RolledGru, "BatchNorm in a `scan`": NormScan, "BatchNorm in a `while_loop`": NormWhile}


def per_trip(function: Callable[[Tensor], Tensor], model: nn.Module, train: bool) -> tuple[float, float, float]:
    """The host's launches, the GPU's kernels and the host's waits."""
    xs = torch.randn(TRIPS, BATCH, WIDTH, device="cuda")
    with simulated_gpu.counting() as counts, torch.set_grad_enabled(train):
        ys = function(xs)
        if train:
            torch.autograd.grad(ys.sum(), list(model.parameters()))
    return (counts.launches + counts.replays) / TRIPS, counts.kernels / TRIPS, counts.syncs / TRIPS


def main() -> None:
    print("| Python loop / `hopcompat.compile` | the host's launches | kernels | waits |\n| --- | --- | --- | --- |")
    for name, kind in LOOPS.items():
        for train in (False, True):
            model = kind().cuda()
            compiled = hc.compile(hc.roll(model, strict=True) if kind is RolledGru else model)
            python, _, warm = (per_trip(function, model, train) for function in (model, compiled, compiled))
            cells = " | ".join(f"{theirs:.1f} / {ours:.2f}" for theirs, ours in zip(python, warm))
            print(f"| {name}, {'training' if train else 'inference'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
