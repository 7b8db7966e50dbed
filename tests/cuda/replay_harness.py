"""Holds a compiled model on the GPU against the plain loop on the CPU, over calls that differ."""

import copy
import functools
import sys

import pytest
import torch
from harness import Fn, assert_same, gradients, loss, reference, state, to
from torch import nn

import hopcompat as hc
from hopcompat._compat.cuda_graphs import has_while_nodes

simulated = pytest.mark.skipif("simulated_gpu" not in sys.modules, reason="only the simulator counts launches")
with_blocks = pytest.mark.skipif(has_while_nodes(), reason="this torch runs a while loop as one node")


def counting():
    return sys.modules["simulated_gpu"].counting()


class Pair:
    """A model under `hopcompat.compile`, and the plain loop on a copy."""

    def __init__(self, model, device="cuda", **options):
        self.device, self.twin, self.model = device, reference(model), copy.deepcopy(model).to(device)
        self.function = hc.compile(self.model, **options)

    def check(self, *calls):
        """All calls come before the one backward, and before their results are looked at."""
        ours, theirs = to(calls, self.device), to(calls, "cpu")
        actual, expected = [self.function(*args) for args in ours], [self.twin(*args) for args in theirs]
        if torch.is_grad_enabled():
            loss(actual).backward()
            loss(expected).backward()
        assert_same((actual, ours, state(self.model)), (expected, theirs, state(self.twin)))
        assert_same(gradients(self.model, ours), gradients(self.twin, theirs))


def normalized(run):
    """`run(m, ...)` with a step `m.step(h)` that forgets its rounding errors."""
    norm = nn.BatchNorm1d(3)
    nn.init.constant_(norm.weight, 0.3)
    return Fn(run, step=nn.Sequential(nn.Linear(3, 3), norm, nn.Tanh()))


def recurrence(m, h, xs):
    def step(h, x):
        h = m.step(h + x)
        return h, (h, h.sum() > 0)

    return m.ops.scan(step, h, xs)


def sequence(length, batch=5):
    """No row is a multiple of 16 bytes."""
    return torch.randn(batch, 3, requires_grad=True), torch.randn(length, batch, 3, requires_grad=True)


def waves(ops, x):
    return ops.scan(lambda h, _: ((h @ x).cos(), h), x, length=12)[1]


def compiled_waves(**options):
    """A new function each time, with programs of its own."""
    return hc.compile(functools.partial(waves, hc), **options)


def matrices(*count):
    return torch.rand(*count, 4, 4, device="cuda") / 4
