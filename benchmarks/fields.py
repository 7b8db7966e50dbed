"""Loops from ten other fields, in torch. Each is written as its field writes it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.recurrent import Recurrent, weights

Pair = tuple[Tensor, Tensor]


class Iir(Recurrent):
    """A filter with two poles for each of a few channels."""

    def __init__(self, steps: int, channels: int) -> None:
        super().__init__(steps, channels, 1, 1)
        self.data = self.data[..., 0].clone()
        self.b, self.a = nn.Parameter(torch.tensor([0.2, 0.4, 0.2])), nn.Parameter(torch.tensor([-0.6, 0.3]))

    def start(self, xs: Tensor) -> Pair:
        return torch.zeros_like(xs[0]), torch.zeros_like(xs[0])

    def step(self, state: Pair, x: Tensor) -> tuple[Pair, Tensor]:
        y = self.b[0] * x + state[0]
        return (self.b[1] * x - self.a[0] * y + state[1], self.b[2] * x - self.a[1] * y), y


class Wave(Recurrent):
    """The wave equation on a torus, with a source, and a row of receivers."""

    def __init__(self, steps: int, rows: int, columns: int) -> None:
        super().__init__(steps, 1, 1, columns)
        self.speed = nn.Parameter(0.1 + 0.1 * torch.rand(rows, columns))
        self.register_buffer("source", (torch.rand(rows, columns) < 0.01).float())

    def start(self, xs: Tensor) -> Pair:
        return torch.zeros_like(self.source), torch.zeros_like(self.source)

    def step(self, state: Pair, x: Tensor) -> tuple[Pair, Tensor]:
        u, before = state
        curvature = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u
        new = 2 * u - before + self.speed * curvature + 0.1 * x * self.source
        return (new, u), new[0]


class Sinkhorn(Recurrent):
    """Optimal transport between two clouds of points, in the log domain."""

    def __init__(self, steps: int, rows: int, columns: int) -> None:
        super().__init__(steps, 1, 1, 1)
        self.cost = nn.Parameter(torch.cdist(torch.randn(rows, 3), torch.randn(columns, 3)))

    def start(self, xs: Tensor) -> Tensor:
        return xs.new_zeros(self.cost.shape[1])

    def step(self, g: Tensor, _: Tensor) -> Pair:
        f = -0.5 * torch.logsumexp((g[None, :] - self.cost) / 0.5, 1)
        g = -0.5 * torch.logsumexp((f[:, None] - self.cost) / 0.5, 0)
        return g, f


class Crf(Recurrent):
    """The forward algorithm of a linear-chain conditional random field."""

    def __init__(self, steps: int, batch: int, tags: int) -> None:
        super().__init__(steps, batch, tags, tags)
        self.transitions = weights(tags, tags)

    def step(self, alpha: Tensor, emissions: Tensor) -> Pair:
        alpha = torch.logsumexp(alpha[:, :, None] + self.transitions + emissions[:, None, :], 1)
        return alpha, 0.01 * alpha


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)


class Transformer(Recurrent):
    """Two blocks with four heads, which take a token a step and keep its keys and values."""

    def __init__(self, steps: int, width: int) -> None:
        super().__init__(steps, 1, width, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])

    def start(self, xs: Tensor) -> tuple[Tensor, list[Pair]]:
        shape = 4, self.steps, self.width // 4
        return xs.new_zeros(1, dtype=torch.long), [(xs.new_zeros(shape), xs.new_zeros(shape)) for _ in self.blocks]

    def step(self, state: tuple[Tensor, list[Pair]], x: Tensor) -> tuple[tuple[Tensor, list[Pair]], Tensor]:
        (position, caches), new = state, []
        is_future = torch.arange(self.steps, device=x.device) > position
        for block, (keys, values) in zip(self.blocks, caches):
            q, k, v = block.qkv(block.first(x)).view(3, 4, 1, -1)
            keys, values = keys.index_copy(1, position, k), values.index_copy(1, position, v)
            scores = (q @ keys.mT / q.shape[-1] ** 0.5).masked_fill(is_future, -1e30)
            x = x + block.out((scores.softmax(-1) @ values).view(1, -1))
            x = x + block.down(F.gelu(block.up(block.second(x)), approximate="tanh"))
            new.append((keys, values))
        return (position + 1, new), x


class Attention(Recurrent):
    """A GRU decoder with additive attention over an encoder's states."""

    def __init__(self, steps: int, batch: int, positions: int, width: int) -> None:
        super().__init__(steps, batch, width, width)
        self.register_buffer("memory", torch.randn(batch, positions, width))
        self.query, self.score, self.cell = weights(width, width), weights(width, 1), nn.GRUCell(2 * width, width)

    def step(self, h: Tensor, x: Tensor) -> Pair:
        scores = (torch.tanh(self.memory + (h @ self.query)[:, None]) @ self.score).softmax(1)
        h = self.cell(torch.cat([x, (scores * self.memory).sum(1)], 1), h)
        return h, h


class Mamba(Recurrent):
    """A selective state-space scan."""

    def __init__(self, steps: int, batch: int, width: int, states: int) -> None:
        super().__init__(steps, batch, width + 2 * states, width)
        self.decay, self.rate = nn.Parameter(-torch.rand(width, states) - 0.5), nn.Parameter(torch.randn(width))

    def start(self, xs: Tensor) -> Tensor:
        return xs.new_zeros(self.batch, *self.decay.shape)

    def step(self, h: Tensor, row: Tensor) -> Pair:
        x, b, c = row.split([self.width, self.decay.shape[1], self.decay.shape[1]], 1)
        delta = F.softplus(x * self.rate)
        h = torch.exp(delta[..., None] * self.decay) * h + (delta * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)


class Bodies(Recurrent):
    """Point masses under gravity, by leapfrog."""

    def __init__(self, steps: int, count: int) -> None:
        super().__init__(steps, count, 3, 3)
        self.mass = nn.Parameter(torch.rand(count) / count)

    def start(self, xs: Tensor) -> Pair:
        return xs[0].clone(), 0.1 * xs[1]

    def step(self, state: Pair, _: Tensor) -> tuple[Pair, Tensor]:
        position, velocity = state
        apart = position[None] - position[:, None]
        pull = self.mass * (apart.square().sum(-1) + 0.1).rsqrt() ** 3
        velocity = velocity + 0.01 * (pull[..., None] * apart).sum(1)
        position = position + 0.01 * velocity
        return (position, velocity), position


class Sde(Recurrent):
    """Euler-Maruyama with a learned drift and diffusion. The noise is the input, so that JAX gets the same."""

    def __init__(self, steps: int, batch: int, inputs: int, width: int) -> None:
        super().__init__(steps, batch, inputs, width)
        self.field = nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, inputs))
        self.noise = nn.Parameter(torch.randn(inputs))

    def start(self, xs: Tensor) -> Tensor:
        return torch.ones_like(xs[0])

    def step(self, y: Tensor, noise: Tensor) -> Pair:
        y = y + 0.01 * self.field(y) + 0.1 * torch.sigmoid(self.noise * y) * noise
        return y, y


class ConvGru(Recurrent):
    """A GRU over a video, whose products are convolutions."""

    def __init__(self, steps: int, batch: int, channels: int, side: int) -> None:
        super().__init__(steps, batch, channels * side * side // 2, channels)
        self.data = self.data.view(steps, batch, channels // 2, side, side)
        self.gates = nn.Conv2d(channels * 3 // 2, 2 * channels, 3, padding=1)
        self.new = nn.Conv2d(channels * 3 // 2, channels, 3, padding=1)

    def start(self, xs: Tensor) -> Tensor:
        return xs.new_zeros(self.batch, self.width, *xs.shape[3:])

    def step(self, h: Tensor, x: Tensor) -> Pair:
        reset, keep = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        h = keep * h + (1 - keep) * self.new(torch.cat([x, reset * h], 1)).tanh()
        return h, h


# name -> the model and its sizes, of which the first is the number of steps
FIELDS: dict[str, tuple[type[Recurrent], tuple[int, ...]]] = {
    "iir": (Iir, (16000, 2)),
    "wave": (Wave, (200, 48, 64)),
    "sinkhorn": (Sinkhorn, (50, 96, 120)),
    "crf": (Crf, (100, 16, 20)),
    "transformer": (Transformer, (64, 96)),
    "attention": (Attention, (40, 8, 30, 64)),
    "mamba": (Mamba, (200, 4, 96, 16)),
    "n-body": (Bodies, (100, 48)),
    "sde": (Sde, (200, 64, 4, 32)),
    "conv-gru": (ConvGru, (20, 2, 16, 16)),
}
