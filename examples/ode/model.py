"""A learned vector field, an adaptive solver for it, and the losses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, func, nn

import hopcompat as hc

Field = Callable[[Tensor], Tensor]
Solver = Callable[[Field, Tensor], tuple[Tensor, Tensor]]

DURATION, TOLERANCE, FIRST_STEP = 1.0, 1e-4, 0.1


def pendulum(y: Tensor) -> Tensor:
    """`y` is an angle and its rate."""
    return torch.stack([y[1], -4 * y[0].sin()])


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))


def attempt(field: Field, t: Tensor, dt: Tensor, y: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One step of Bogacki and Shampine's pair. It is rejected if its error is too large."""
    dt = torch.minimum(dt, DURATION - t)
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + 3 * dt / 4 * k2)
    new = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
    error = (dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(new)) / 72).detach().abs().amax() / TOLERANCE
    is_accepted, growth = error <= 1, (0.9 * error ** (-1 / 3)).clamp(0.2, 5)
    return torch.where(is_accepted, t + dt, t), dt * growth, torch.where(is_accepted, new, y), count + 1


def is_unfinished(t: Tensor, *_: Tensor) -> Tensor:
    return t < DURATION - 1e-6


def solve(field: Field, start: Tensor) -> tuple[Tensor, Tensor]:
    """The state at the end, and how many steps were tried."""
    carry = 0.0, FIRST_STEP, start, 0
    return hc.while_loop(is_unfinished, lambda *carry: attempt(field, *carry), carry, max_steps=1000)[2:]


def solve_in_python(field: Field, start: Tensor) -> tuple[Tensor, Tensor]:
    carry = torch.tensor(0.0), torch.tensor(FIRST_STEP), start, torch.tensor(0)
    while is_unfinished(*carry):
        carry = attempt(field, *carry)
    return carry[2:]


class Errors(NamedTuple):
    state: Tensor  # the squared distance from the observed end
    area: Tensor  # Without friction the flow keeps areas, so its Jacobian's determinant is 1 (Liouville).
    steps: Tensor


def errors(solver: Solver, field: Field, start: Tensor, observed: Tensor) -> Errors:
    """For one initial condition."""

    def flow(start: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        end, steps = solver(field, start)
        return end, (end, steps)

    ((a, b), (c, d)), (end, steps) = func.jacfwd(flow, has_aux=True)(start)
    return Errors((end - observed).square().sum(), (a * d - b * c - 1).square(), steps)


def batch_errors(field: Field, starts: Tensor, observed: Tensor) -> Errors:
    """Each lane takes steps of its own."""
    return torch.vmap(lambda start, end: errors(solve, field, start, end))(starts, observed)


def loss(found: Errors, observations: int, weight: float) -> Tensor:
    """Only the first lanes were observed. Physics holds in all."""
    return found.state[:observations].mean() + weight * found.area.mean()
