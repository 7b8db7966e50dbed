"""Learn a pendulum's vector field from a few observations, with and without a loss on the flow's Jacobian."""

import argparse
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import hopcompat as hc
from examples.ode.model import Errors, batch_errors, errors, loss, network, pendulum, solve, solve_in_python

LANES, OBSERVED = 32, 8
compiled_errors = hc.compile(batch_errors)


def trajectories() -> tuple[Tensor, Tensor]:
    starts = 2 * torch.rand(LANES, 2) - 1
    return starts, torch.vmap(lambda start: solve(pendulum, start)[0])(starts)


def train(field: nn.Module, data: tuple[Tensor, Tensor], weight: float, steps: int) -> None:
    optimizer = torch.optim.Adam(field.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(compiled_errors(field, *data), OBSERVED, weight).backward()
        optimizer.step()


def difference_from_python(field: nn.Module, data: tuple[Tensor, Tensor]) -> float:
    """In the gradient, against a Python loop over the lanes around a Python loop over the steps."""
    lanes = [errors(solve_in_python, field, *lane) for lane in zip(*data)]
    both = compiled_errors(field, *data), Errors(*map(torch.stack, zip(*lanes)))
    ours, theirs = (torch.autograd.grad(loss(found, OBSERVED, 1), [*field.parameters()]) for found in both)
    return max(float((a - b).abs().max()) for a, b in zip(ours, theirs))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.ode", description=__doc__)
    parser.add_argument("--steps", type=int, default=300, metavar="N", help="of training. Default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps < 0:
        parser.error("--steps must not be negative.")
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(options.seed)
    data, held_out = trajectories(), trajectories()

    print(f"{OBSERVED} observed trajectories, and areas checked on {LANES}. Errors on {LANES} others:")
    for name, weight in (("observations alone", 0.0), ("with physics", 1.0)):
        torch.manual_seed(options.seed)
        train(field := network(), data, weight, options.steps)
        state, area, steps = (column.detach() for column in compiled_errors(field, *held_out))
        summary = f"state {state.mean().sqrt():.4f}  area {area.mean().sqrt():.4f}"
        print(f"{name:19} {summary}  solver steps {steps.min()} to {steps.max()}", flush=True)
    difference = difference_from_python(field, data)
    print(f"Largest difference from the Python loop's gradient: {difference:.1e}")
    return int(not difference < 1e-8)


if __name__ == "__main__":
    sys.exit(main())
