"""Transforms around and inside `hopcompat.compile`."""

import types

import plain
import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, lowerings, to
from torch import func
from torch.autograd import forward_ad
from transform_cases import agree, lane_by_lane

import hopcompat as hc
from hopcompat._backends import compilers
from hopcompat._transforms import lane_blocks, vmap

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that have gone to a compiler, and each run of what it made."""
    found, original = types.SimpleNamespace(made=[], ran=[]), compilers.Fastest.__call__

    def noting(self, graph, symbols):
        assert ON_XLA or self.choice(graph) in ("C++", "Inductor")
        found.made.append(code := original(self, graph, symbols))
        return lambda *args: found.ran.append(code) or code(*args)

    monkeypatch.setattr(compilers.Fastest, "__call__", noting)
    return found


def recurrence(ops):
    return lambda w, xs: ops.scan(lambda h, x: ((h @ w + x).tanh(), None), xs[0], xs)[0].sum()


def pushed(f):
    def run(w, xs):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(w, w.cos()), xs[0])).tangent

    return run


def twice(f):
    def run(w, xs):
        w = w.detach().requires_grad_()
        (first,) = torch.autograd.grad(f(w, xs[0]), w, create_graph=True)
        return torch.autograd.grad(first.square().sum(), w)

    return run


AROUND = {
    "vmap": lambda f, vmap: vmap(f, (None, 0)),
    "per_sample": lambda f, vmap: vmap(func.grad(f), (None, 0)),
    "hessian": lambda f, vmap: lambda w, xs: func.hessian(f)(w, xs[0]),
    "forward_ad": lambda f, vmap: pushed(f),
    "double_backward": lambda f, vmap: twice(f),
}
DEFAULT = [("per_sample", "inside"), ("vmap", "outside"), ("double_backward", "inside")]


def sampled():
    cells = [(name, where) for name in AROUND for where in ("inside", "outside")]
    return [pytest.param(*cell, marks=[pytest.mark.full] * (cell not in DEFAULT)) for cell in cells]


@pytest.mark.parametrize(("name", "compile_is"), sampled())
def test_it_is_compiled_once_for_every_length(name, compile_is, compiled):
    torch._dynamo.reset()
    if compile_is == "inside":
        ours = AROUND[name](hc.compile(recurrence(hc)), torch.vmap)
    else:
        ours = hc.compile(AROUND[name](recurrence(hc), torch.vmap))
    for call, length in enumerate((4, 4, 4 if ON_XLA else 7)):
        args = torch.randn(2, 2), torch.randn(3, length, 2)
        with lowerings() as seen:
            assert_same(ours(*to(args, DEVICE)), AROUND[name](recurrence(plain), lane_by_lane)(*args))
        assert bool(seen) == bool(compiled.made) == (call == 0) and compiled.ran
        compiled.made.clear(), compiled.ran.clear()


def halved(ops):
    def run(w, x, limit):
        def trip(h, trips):
            return (h @ w).tanh() * h / 2, trips + 1

        return ops.while_loop(lambda h, trips: h.abs().sum() > limit, trip, (x, 0))

    return run


IN_BLOCKS = {
    "values": lambda f, vmap, w, x, limits: vmap(f, (None, 1, 0))(w, x, limits),
    "one start": lambda f, vmap, w, x, limits: vmap(f, (None, None, 0))(w, x[:, 0], limits),
    "per sample": lambda f, vmap, w, x, limits: vmap(func.grad(lambda *a: f(*a)[0].sum()), (None, 1, 0))(w, x, limits),
    "two levels": lambda f, vmap, w, x, limits: vmap(vmap(f, (None, 1, None)), (None, None, 0))(w, x[:, :2], limits),
    "gradient": lambda f, vmap, w, x, limits: func.grad(lambda w: vmap(f, (None, 1, 0))(w, x, limits)[0].sum())(w),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU runs lanes in blocks")
@pytest.mark.parametrize(("name", "lanes"), [*((name, 12) for name in IN_BLOCKS), ("values", 13)])
def test_lanes_in_blocks(name, lanes, monkeypatch):
    """The last block makes no trip. A prime number of lanes has no blocks."""
    blocks = []
    monkeypatch.setattr(lane_blocks, "_BLOCK_BYTES", 0)
    monkeypatch.setattr(lane_blocks, "_LEAST_LANES", 3)
    monkeypatch.setattr(vmap, "block_of_lanes", lambda *a: blocks.append(lane_blocks.block_of_lanes(*a)) or blocks[-1])
    args = torch.randn(5, 5), torch.randn(5, lanes), torch.logspace(-6, 4, lanes)
    agree(lambda ops, vmap, *args: IN_BLOCKS[name](halved(ops), vmap, *args), args, "tuned", calls=2)
    if name == "gradient":
        assert not blocks, "a derivative is taken of all lanes at once"
    else:
        assert set(blocks) == {3 if lanes == 12 else None}
