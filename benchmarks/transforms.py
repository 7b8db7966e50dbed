"""Loops under `torch.func`: per-sample gradients, a batched solver, and a Hessian-vector product."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor, func, nn

import hopcompat as hc

Weights = dict[str, Tensor]


class Gru(nn.Module):
    """`data` is a batch of sequences."""

    def __init__(self, batch: int = 32, steps: int = 100, inputs: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.steps, self.cell = steps, nn.GRUCell(inputs, hidden).requires_grad_(False)
        self.register_buffer("data", torch.randn(batch, steps, inputs))

    def loss(self, weights: Weights, xs: Tensor) -> Tensor:
        """Of one sequence, or of a batch whose steps come first."""

        def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            h = func.functional_call(self.cell, weights, (x, h))
            return h, h

        return hc.scan(step, xs.new_zeros(*xs.shape[1:-1], self.cell.hidden_size), xs)[1].square().sum() / self.steps


class PerSample(Gru):
    def rolled(self, data: Tensor) -> Tensor:
        gradients = torch.vmap(func.grad(self.loss), (None, 0))(dict(self.cell.named_parameters()), data)
        return torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1)


class Curvature(Gru):
    """The gradient, or the Hessian times a vector: by forward mode over it, or by a second backward."""

    def __init__(self, how: Literal["gradient", "forward", "backward"], **sizes: int) -> None:
        super().__init__(**sizes)
        self.how = how
        self.vector = nn.ParameterDict({name: torch.randn_like(w) for name, w in self.cell.named_parameters()})
        self.vector.requires_grad_(False)

    def rolled(self, data: Tensor) -> Tensor:
        xs, weights = data.transpose(0, 1), dict(self.cell.named_parameters())
        vector = {name: self.vector[name] for name in weights}
        if self.how == "forward":
            found = func.jvp(lambda weights: func.grad(self.loss)(weights, xs), (weights,), (vector,))[1].values()
            return torch.cat([part.flatten() for part in found])
        with torch.enable_grad():
            leaves = [weight.detach().requires_grad_() for weight in weights.values()]
            loss = self.loss(dict(zip(weights, leaves)), xs)
            parts = torch.autograd.grad(loss, leaves, create_graph=self.how == "backward")
            parts = torch.autograd.grad(parts, leaves, list(vector.values())) if self.how == "backward" else parts
        return torch.cat([part.flatten() for part in parts])


class Solver(nn.Module):
    """Conjugate gradients. Each lane shifts one matrix by another amount, in no order, and so stops sooner or later."""

    steps = 1

    def __init__(self, batch: int = 256, size: int = 64) -> None:
        super().__init__()
        root = torch.randn(size, size)
        self.register_buffer("matrix", root @ root.T / size)
        self.register_buffer("shifts", torch.logspace(-1.5, 1, batch)[torch.randperm(batch)])
        self.register_buffer("data", torch.randn(batch, size))

    def solve(self, shift: Tensor, b: Tensor) -> Tensor:
        def trip(x: Tensor, r: Tensor, p: Tensor, error: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            product = self.matrix @ p + shift * p
            length = error / (p @ product)
            r = r - length * product
            return x + length * p, r, r + (r @ r) / error * p, r @ r

        return hc.while_loop(lambda x, r, p, error: error > 1e-9, trip, (torch.zeros_like(b), b, b, b @ b))[0]

    def rolled(self, data: Tensor) -> Tensor:
        return torch.vmap(self.solve)(self.shifts, data)


TRANSFORMED = {"per-sample": PerSample, "solver": Solver, "curvature": Curvature}
