"""A loop that makes no trip, or a branch that is not taken, hands on what it was given with its gradient."""

import types

import plain
import pytest
import torch
from harness import DEVICE, lowerings
from test_absent_gradients import BOTH, assert_same_gradients, compare, prepared

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")


def inputs():
    """Only the first and the last end make an inner loop run."""
    return torch.tensor(0.1, requires_grad=True), torch.tensor([0.3, 0.4, 0.5, 2.0])


def an_attribute_that_no_trip_reads(x, ends):
    solver, total = types.SimpleNamespace(last=x * 0, now=x * 1), x * 0
    for end in ends:
        while solver.now < end:
            solver.last, solver.now = solver.now, solver.now + 0.5
        total = total + solver.last * solver.now
    return total


def a_body_without_a_gradient(x, ends):
    now, total = torch.zeros_like(x), x * 0
    for end in ends:
        last = x * end
        while now < end:
            last, now = end * 1, now + 0.5
        total = total + last * x
    return total


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("function", [an_attribute_that_no_trip_reads, a_body_without_a_gradient])
def test_an_inner_loop_without_a_trip(function, target):
    compare(function, [inputs()], target)


def by_while_loop(ops, body, start, count):
    return ops.while_loop(lambda n, last: n < count, lambda n, last: (n + 1, body(n)), (start.detach() * 0, start))[1]


def by_fori_loop(ops, body, start, count):
    return ops.fori_loop(0, count, lambda n, last: body(n.to(last)), start)


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("loop", [by_while_loop, by_fori_loop])
@pytest.mark.parametrize("is_differentiable", [False, True])
def test_an_operator_without_a_trip(loop, is_differentiable, target):
    def function(ops, x, count):
        def body(n):
            holder.last = n * x if is_differentiable else n * 1
            return n * 2

        holder = types.SimpleNamespace(last=x * 3)
        return (loop(ops, body, x * 2, count) + holder.last) * x

    fast = prepared(lambda *args: function(hc, *args), target)
    with lowerings() as seen:
        for count in (0, 2):
            x = torch.tensor(0.1, device=DEVICE, requires_grad=True)
            expected = torch.autograd.grad(function(plain, x, count), x)[0].cpu()
            assert_same_gradients(torch.autograd.grad(fast(x, count), x), [expected])
    assert seen


def sometimes_assigns(holder, x, w):
    h = x[0]
    for row in x:
        h = (h * w + row).sin()
        if row > 0:
            holder.last = h * h
    return h


def assigns_in_an_inner_loop(holder, x, w):
    h = x[0]
    for row in x:
        while h < row:
            h = h + w
            holder.last = h * h
    return h


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("function", [sometimes_assigns, assigns_in_an_inner_loop])
def test_a_value_from_before_the_last_backward(function, target):
    def step(run, holder, sign):
        x = sign * (torch.arange(4.0, device=DEVICE) * w).exp()
        return torch.autograd.grad(run(holder, x, w) + holder.last, w)

    w, fast = torch.tensor(0.5, device=DEVICE, requires_grad=True), prepared(hc.roll(function, strict=True), target)
    ours, theirs = (types.SimpleNamespace(last=w.detach() * 0) for _ in range(2))
    for _ in range(3):
        assert_same_gradients(step(fast, ours, 1), [step(function, theirs, 1)[0].cpu()])
    for run, holder in ((fast, ours), (function, theirs)):  # No trip assigns, so the loss reaches the old graph.
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            step(run, holder, -1)
