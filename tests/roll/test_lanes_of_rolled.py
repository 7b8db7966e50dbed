"""`vmap` around a rolled function, against the original function on each lane."""

import pytest
import torch
from harness import DEVICE, assert_same, lowerings, to
from roll_harness import LOWERED, prepared
from torch import func, nn
from torch.utils import _pytree as pytree

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")


def shrinks(x, n):
    trips = 0
    while x.norm() > 1:
        x, trips = x * 0.6, trips + 1
    return x, trips


def breaks(x, n):
    total = None
    for t, row in enumerate(x):
        total = row if total is None else total.sin() + row
        if t == n or total.sum() > 6:
            break
    return total, t


def counts(x, n):
    h = x[0]
    for i in range(n):
        h = (h * i + x[i]).cos()
    return (h,)


def returns(x, n):
    for row in x:
        if row.sum() > n:
            return (row.exp(),)
    return (-x[0],)


def each_lane(function, *args):
    results = [function(*lane) for lane in zip(*args)]
    return pytree.tree_map(lambda *leaves: torch.stack([*map(torch.as_tensor, leaves)]), *results)


@pytest.mark.parametrize("target", [LOWERED, pytest.param("compiled", marks=pytest.mark.full)])
@pytest.mark.parametrize("function", [shrinks, breaks, counts, returns])
def test_lanes_stop_at_their_own_trips(function, target):
    x = torch.randn(4, 5, 3) * torch.tensor([0.1, 1, 2, 5])[:, None, None]
    args = x.requires_grad_(), torch.tensor([3, 0, 4, 2])
    ours, theirs = to(args, DEVICE), to(args, "cpu")
    with lowerings() as seen:
        actual = torch.vmap(prepared(function, target))(*ours)
    expected = each_lane(function, *theirs)
    assert any(lowering.call.repeats for lowering in seen)
    assert_same(actual, expected)
    assert_same(torch.autograd.grad(actual[0].sum(), ours[0]), torch.autograd.grad(expected[0].sum(), theirs[0]))


def test_per_sample_gradients_of_a_cell_that_starts_from_none():
    cell = nn.GRUCell(3, 2)

    def loss(weights, xs):
        h = None
        for x in xs:
            h = func.functional_call(cell, weights, (x, h))
        return h.square().sum()

    weights, xs = dict(cell.named_parameters()), torch.randn(3, 5, 3)
    with hc.lowered():
        actual = torch.vmap(func.grad(hc.roll(loss, strict=True)), (None, 0))(*to((weights, xs), DEVICE))
    assert_same(actual, each_lane(lambda x: func.grad(loss)(weights, x), xs))
