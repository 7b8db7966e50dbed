"""Twelve loops, as their fields write them. None knows of hopcompat."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence


class NormCell(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.width = width
        self.from_x, self.from_h = nn.Linear(inputs, 4 * width), nn.Linear(width, 4 * width, bias=False)
        self.gates, self.cell = nn.LayerNorm(4 * width), nn.LayerNorm(width)

    def forward(self, x, state=None):
        if state is None:
            state = x.new_zeros(x.size(0), self.width), x.new_zeros(x.size(0), self.width)
        h, c = state
        i, f, g, o = self.gates(self.from_x(x) + self.from_h(h)).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.cell(c).tanh(), c


class NormLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell = nn.BatchNorm1d(3), NormCell(3, 5)

    def forward(self, x):
        state, outputs = None, []
        for t in range(x.size(1)):
            state = self.cell(self.norm(x[:, t]), state)
            outputs.append(state[0])
        return torch.stack(outputs, dim=1), state

    def inputs(self, steps):
        return (torch.randn(4, steps, 3, requires_grad=True),)


class AttentionDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.query = nn.Embedding(7, 3), nn.Linear(5, 5)
        self.cell, self.head = nn.GRUCell(8, 5), nn.Linear(5, 7)

    def forward(self, memory, target, coins):
        batch, steps = target.shape
        logits = memory.new_zeros(batch, steps, 7)
        token, hidden, attentions = target[:, 0], memory.mean(1), []
        for t in range(1, steps):
            weights = torch.bmm(memory, self.query(hidden).unsqueeze(2)).softmax(dim=1)
            context = (weights * memory).sum(1)
            hidden = self.cell(torch.cat([self.embed(token), context], dim=1), hidden)
            output = self.head(hidden)
            logits[:, t] = output
            attentions.append(weights)
            if coins[t] < 0.5:  # noqa: SIM108
                token = target[:, t]
            else:
                token = output.argmax(1)
        return logits, torch.cat(attentions, dim=2)

    def inputs(self, steps):
        return torch.randn(4, 6, 5, requires_grad=True), torch.randint(7, (4, steps)), torch.rand(steps)


class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(7, 3), nn.GRUCell(3, 5), nn.Linear(5, 7)

    def forward(self, hidden, urge):
        tokens, score = [torch.ones(1, dtype=torch.long, device=hidden.device)], 0.0
        for step in range(20):
            hidden = self.cell(self.embed(tokens[-1]), hidden)
            logits = self.head(hidden)
            logits[:, 0] += urge * step - 5
            best, token = logits.log_softmax(-1).max(-1)
            score = score + best
            if token.item() == 0:
                break
            tokens.append(token)
        return torch.cat(tokens), score

    def inputs(self, steps):
        return torch.randn(1, 5, requires_grad=True), torch.tensor(5 / steps)


class Advantages(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(3, 1)

    def forward(self, observations, rewards, dones):
        values = self.critic(observations).squeeze(-1)
        advantages, returns, last = torch.zeros_like(rewards), [], 0
        for t in reversed(range(len(rewards))):
            if t == len(rewards) - 1:  # noqa: SIM108
                following = 0.0
            else:
                following = values[t + 1]
            alive = 1.0 - dones[t]
            delta = rewards[t] + 0.99 * following * alive - values[t]
            advantages[t] = last = delta + 0.99 * 0.95 * alive * last
            returns.insert(0, last + values[t])
        return advantages, torch.stack(returns)

    def inputs(self, steps):
        return (
            torch.randn(steps, 4, 3),
            torch.randn(steps, 4),
            (torch.rand(steps, 4) < 0.2).to(torch.get_default_dtype()),
        )


class FixedPoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(5, 5), nn.BatchNorm1d(5)

    def forward(self, x, tolerance):
        z = torch.zeros_like(x)
        for iteration in range(50):  # noqa: B007
            following = 0.2 * torch.tanh(self.norm(self.layer(z) + x))
            error = (following - z).abs().max()
            z = following
            if error < tolerance:
                break
        return z, error, iteration

    def inputs(self, steps):
        return torch.randn(8, 5, requires_grad=True), torch.tensor(0.5**steps)


class Sinkhorn(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 3)

    def forward(self, x, y):
        cost = (self.project(x)[:, None] - y[None]).square().sum(-1)
        u, v = x.new_zeros(x.size(0)), y.new_zeros(y.size(0))
        error, iteration = math.inf, 0
        while error > 1e-2 and iteration < 100:
            before = u
            u = -torch.logsumexp(v[None] - cost, dim=1)
            v = -torch.logsumexp(u[:, None] - cost, dim=0) + torch.tensor(1.0 * 4 / 5).log()
            error = (u - before).abs().sum()
            iteration += 1
        return (torch.exp(u[:, None] + v[None] - cost) * cost).sum()

    def inputs(self, steps):
        return torch.randn(4, 3, requires_grad=True), torch.randn(5, 3) * steps / 5


class AdaptiveOde(nn.Module):
    """Heun's method, with Euler's for the error."""

    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, y, end):
        t, dt, rejected = torch.zeros_like(end), torch.full_like(end, 2.0), 0
        while t < end:
            dt = torch.minimum(dt, end - t)
            k1 = self.field(y)
            k2 = self.field(y + dt * k1)
            error = (dt * (k2 - k1)).abs().max().detach() / 0.02
            if error > 1:
                dt, rejected = dt / 2, rejected + 1
                continue
            y, t = y + dt / 2 * (k1 + k2), t + dt
            dt = dt * 1.5
        return y, rejected

    def inputs(self, steps):
        return torch.randn(2, 3, requires_grad=True), torch.tensor(steps / 2)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class Leaky(nn.Module):
    def reset(self):
        self.v = 0.0

    def forward(self, current):
        self.v = 0.8 * self.v + current
        spikes = Spike.apply(self.v - 0.5)
        self.v = self.v * (1 - spikes.detach())
        return spikes


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 6), nn.Linear(6, 2)])
        self.norm = nn.BatchNorm1d(3)

    def forward(self, spikes):
        potentials, counts = [0.0, 0.0], 0
        for x in spikes:
            x, following = self.norm(x), []
            for layer, v in zip(self.layers, potentials):
                v = 0.8 * v + layer(x)
                x = Spike.apply(v - 0.2)
                following.append(v * (1 - x.detach()))
            potentials = following
            counts += x
        return counts / len(spikes)

    def inputs(self, steps):
        return (torch.randn(steps, 4, 3, requires_grad=True),)


class Ddim(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.net = nn.Embedding(100, 3), nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 3))
        self.register_buffer("alphas", torch.cumprod(1 - torch.linspace(1e-3, 2e-2, 100), 0))

    def forward(self, x):
        trajectory = [x]
        for t in range(99, 9, -10):
            noise = self.net(x + self.time(torch.full((x.size(0),), t, device=x.device)))
            alpha, earlier = self.alphas[t], self.alphas[t - 10]
            clean = (x - (1 - alpha).sqrt() * noise) / alpha.sqrt()
            x = earlier.sqrt() * clean + (1 - earlier).sqrt() * noise
            trajectory.append(x)
        return x, torch.stack(trajectory)

    def inputs(self, steps):
        return (torch.randn(steps, 3, requires_grad=True),)


class Kalman(nn.Module):
    def __init__(self):
        super().__init__()
        self.motion, self.sensor = nn.Parameter(0.9 * torch.eye(3)), nn.Parameter(torch.randn(2, 3))

    def forward(self, measurements, controls):
        mean, spread = measurements.new_zeros(3), torch.eye(3, device=controls.device)
        means, likelihood = [], 0.0
        for t, (z, u) in enumerate(zip(measurements.unbind(1), controls)):
            mean = self.motion @ mean + u
            spread = self.motion @ spread @ self.motion.T + 0.1 * torch.eye(3, device=z.device)
            innovation = z - self.sensor @ mean
            variance = self.sensor @ spread @ self.sensor.T + torch.eye(2, device=z.device)
            gain = torch.linalg.solve(variance, self.sensor @ spread).T
            mean, spread = mean + gain @ innovation, spread - gain @ self.sensor @ spread
            likelihood -= 0.9**t * innovation.square().sum()
            means.append(mean)
        return torch.stack(means), spread, likelihood

    def inputs(self, steps):
        return torch.randn(2, steps, requires_grad=True), torch.randn(steps, 3)


class Crf(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.transitions = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3, 3))

    def forward(self, emissions, mask):
        score = self.start + emissions[0]
        for i in range(1, emissions.size(0)):
            following = torch.logsumexp(score.unsqueeze(2) + self.transitions + emissions[i].unsqueeze(1), dim=1)
            score = torch.where(mask[i].unsqueeze(1), following, score)
        return torch.logsumexp(score, dim=1)

    def inputs(self, steps):
        return torch.randn(steps, 4, 3, requires_grad=True), torch.rand(steps, 4) < 0.8


class Rssm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.prior, self.posterior = nn.GRUCell(2 + 3, 5), nn.Linear(5, 4), nn.Linear(5 + 3, 4)

    @staticmethod
    def distribution(parameters):
        mean, scale = parameters.chunk(2, dim=-1)
        return Normal(mean, F.softplus(scale) + 0.1)

    def forward(self, observations, actions, noise):
        belief, state = actions.new_zeros(actions.size(0), 5), actions.new_zeros(actions.size(0), 2)
        features, divergences = [], []
        for t in range(actions.size(1)):
            belief = self.cell(torch.cat([state, actions[:, t]], dim=-1), belief)
            prior = self.distribution(self.prior(belief))
            posterior = self.distribution(self.posterior(torch.cat([belief, observations[:, t]], dim=-1)))
            state = posterior.mean + posterior.stddev * noise[:, t]
            features.append(torch.cat([belief, state], dim=-1))
            divergences.append(kl_divergence(posterior, prior).mean())
        return torch.stack(features, dim=1), sum(divergences) / len(divergences)

    def inputs(self, steps):
        return torch.randn(4, steps, 3, requires_grad=True), torch.randn(4, steps, 3), torch.randn(4, steps, 2)


LOOPS = [
    NormLstm,
    AttentionDecoder,
    Greedy,
    Advantages,
    FixedPoint,
    Sinkhorn,
    AdaptiveOde,
    SpikingNet,
    Ddim,
    Kalman,
    Crf,
    Rssm,
]
