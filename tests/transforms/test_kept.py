"""Transforms around and inside `hopcompat.compile`."""

import types

import plain
import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, lowerings, to
from torch import func
from torch.autograd import forward_ad
from transform_cases import lane_by_lane

import hopcompat as hc
from hopcompat._backends import compilers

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
