"""Leaky integrate-and-fire neurons, written as the field's libraries write them: the state lives in the module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from examples.mnist.model import CLASSES

SIDE = 28
# (a step, the steps' inputs) -> their outputs, stacked
Loop = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


class Spike(torch.autograd.Function):
    """A step function, with the slope of an arctangent for its gradient."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / (1 + (torch.pi * ctx.saved_tensors[0]).square())


class Leaky(nn.Module):
    def __init__(self, decay: float = 0.9) -> None:
        super().__init__()
        self.decay = decay
        self.reset()

    def reset(self) -> None:
        self.potential: Tensor | float = 0.0  # The first step makes it a tensor.

    def forward(self, current: Tensor) -> Tensor:
        self.potential = self.decay * self.potential + current
        spikes = Spike.apply(self.potential - 1)
        self.potential = self.potential - spikes.detach()
        return spikes


def python_loop(step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return torch.stack([step(x) for x in inputs])


class SpikingNet(nn.Module):
    """Reads a digit one row at a time, and answers with the spikes of all steps."""

    def __init__(self, loop: Loop, width: int = 64) -> None:
        super().__init__()
        self.loop = loop
        self.layers = nn.Sequential(nn.Linear(SIDE, width), Leaky(), nn.Linear(width, width), Leaky())
        self.head = nn.Linear(SIDE * width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        for layer in self.layers:
            if isinstance(layer, Leaky):
                layer.reset()
        spikes = self.loop(self.layers, images.squeeze(1).transpose(0, 1))
        return self.head(spikes.transpose(0, 1).flatten(1))
