"""A call from a running graph back into Python, for output such as `print`.

A carried count orders the calls and keeps them alive. It also lets the channel ignore a call that a back end repeats,
as one does that recomputes a trip.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hopcompat._context import switches

NAME = "hopcompat::host_call"
# The count after a failed check. Python would have stopped there, so no later call is made.
STOPPED = -(2**62)
_PURE_NAMESPACES = ("aten", "prim", "prims", "quantized", "profiler")

# Is given the values of the call's tensors
Action = Callable[[Sequence[Tensor]], object]


@dataclass(eq=False)
class Channel:
    """Takes the host calls of one run of a loop."""

    actions: list[Action]  # A graph names one by its position. The list lives as long as the graphs do.
    count: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.int64, device="cpu"))
    delivered: int = 0

    def record(self, action: Action, values: Sequence[Tensor]) -> None:
        """Adds a call to the graph that is being traced."""
        if action not in self.actions:
            self.actions.append(action)
        self.count.copy_(_operator()(self.count, self.actions.index(action), list(values)))


def deliver(count: int, action: int, values: Sequence[Tensor]) -> None:
    channel = switches.channel
    if channel is not None and count == channel.delivered and not switches.is_validating:
        channel.delivered += 1
        channel.actions[action](values)


def is_host_call(target: object) -> bool:
    return str(target) == f"{NAME.replace('::', '.')}.default"


@functools.cache
def _operator() -> Callable[[Tensor, int, list[Tensor]], Tensor]:
    def run(count: Tensor, action: int, values: list[Tensor]) -> Tensor:
        deliver(int(count), action, values)
        return count + 1

    torch.library.define(NAME, "(Tensor count, int action, Tensor[] values) -> Tensor")
    torch.library.impl(NAME, "default", run)
    torch.library.register_fake(NAME, lambda count, action, values: torch.empty_like(count))
    return torch.ops.hopcompat.host_call.default


def may_repeat(operator: object) -> bool:
    """Whether one more call of it is harmless. A collective or a custom operator may act on the world."""
    is_pure = getattr(operator, "namespace", "aten") in _PURE_NAMESPACES and str(operator) != "aten._print.default"
    return is_pure or is_host_call(operator)
