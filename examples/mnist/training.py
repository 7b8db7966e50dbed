"""An ordinary training loop, for both nets."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.mnist.data import Digits

GOAL = 0.95  # held-out accuracy


def train(
    net: nn.Module, digits: Digits, steps: int, seed: int, forward: Callable[[Tensor], Tensor] | None = None
) -> Iterator[float]:
    """Trains `net` on its own device, and yields each step's loss. `forward` may be its compiled form."""
    forward = net if forward is None else forward
    weight = next(net.parameters())
    optimizer = torch.optim.SGD(net.train().parameters(), lr=0.05, momentum=0.9, weight_decay=1e-3)
    for step, (images, labels) in enumerate(digits.shuffled(steps, 64, seed)):
        if step == steps * 3 // 4:
            # One drop, because XLA compiles the step again for each new rate.
            optimizer.param_groups[0]["lr"] /= 10
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(images.to(weight)), labels.to(weight.device))
        loss.backward()
        optimizer.step()
        if weight.device.type == "xla":
            import torch_xla

            torch_xla.sync()
        yield loss.item()


def with_progress(losses: Iterator[float], steps: int, title: str) -> list[float]:
    """Runs the training to its end, under a progress bar if tqdm is installed."""
    try:
        from tqdm import tqdm
    except ImportError:
        return list(losses)
    history = []
    with tqdm(losses, desc=title, total=steps, unit="step", mininterval=0.5) as bar:
        for loss in bar:
            history.append(loss)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return history
