"""`associative_scan`, against the Python loop."""

import contextlib

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, STOCK_DEVICE, assert_same, compiled_runs, loss, lowerings, to
from torch import func, nn
from torch.utils import _pytree as pytree

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")
TARGETS = [LOWERED, "tuned"] if ON_XLA else ["eager", LOWERED, "tuned", "aot_eager"]


def in_python(combine_fn, xs, dim, reverse=False, combine_mode=None):
    length = pytree.tree_leaves(xs)[0].shape[dim]
    ys = []
    for i in reversed(range(length)) if reverse else range(length):
        x = pytree.tree_map(lambda leaf, i=i: leaf.select(dim, i), xs)
        ys.append(combine_fn(ys[-1], x) if ys else x)
    return pytree.tree_map(lambda *column: torch.stack(column, dim), *(ys[::-1] if reverse else ys))


def recurrence(scan, decay, xs, gain, dim=0, reverse=False):
    """Its leaves have different ranks, its function does not commute, and it closes over a tensor."""

    def combine(a, b):
        return {
            "matrix": b["matrix"] @ a["matrix"],
            "state": b["matrix"] @ a["state"] + b["state"],
            "n": a["n"] + b["n"] + gain,
        }

    return scan(combine, {"matrix": decay, "state": xs, "n": xs.sum(-1 if dim == 0 else 0)}, dim, reverse)


def arguments(length):
    return [torch.randn(shape, requires_grad=True) for shape in ((length, 2, 2), (length, 2), ())]


def on(target, function):
    torch._dynamo.reset()
    if target in ("tuned", "aot_eager"):
        return hc.compile(function) if target == "tuned" else torch.compile(function, backend=target, fullgraph=True)
    return hc.lowered()(function) if target == "lowered" else function


def check(function, reference, args):
    ours = to(args, DEVICE)
    found, expected = function(*ours), reference(*args)
    assert_same(found, expected)
    assert_same(
        *(torch.autograd.grad(loss(y), x, materialize_grads=True) for y, x in ((found, ours), (expected, args)))
    )


@pytest.mark.parametrize(("target", "reverse"), [(target, i % 2 == 1) for i, target in enumerate(TARGETS)])
def test_values_and_gradients(target, reverse):
    with lowerings() as seen, compiled_runs() as ran:
        ours = on(target, lambda *args: recurrence(hc.associative_scan, *args, reverse=reverse))
        check(ours, lambda *args: recurrence(in_python, *args, reverse=reverse), arguments(5))
    assert bool(seen) == (target != "eager") and bool(ran) == (target == "tuned")


@pytest.mark.parametrize("length", [1, 2, 3, 6] if ON_XLA else [1, 2, 3, 4, 6, 7, 8, 13, 100])
@pytest.mark.parametrize("dim", [-1] if ON_XLA else [0, 1, -1])
def test_any_length_and_dimension(length, dim):
    xs = torch.randn(length, 3, 2).movedim(0, dim)
    assert_same(hc.associative_scan(torch.add, xs.to(DEVICE), dim), xs.cumsum(dim))


def test_no_rows_and_integers():
    assert hc.associative_scan(torch.add, torch.ones(0, 2, device=DEVICE), 0).shape == (0, 2)
    xs = torch.tensor([3, 1, 4, 1, 5], device=DEVICE)
    assert hc.associative_scan(torch.minimum, xs, 0, True, "generic").tolist() == [1, 1, 1, 1, 5]


def test_the_depth_is_logarithmic():
    with lowerings() as seen, hc.lowered():
        hc.associative_scan(torch.add, torch.ones(1024, device=DEVICE), 0)
    assert [node.target for node in seen[-1].record.graphs[0].nodes].count(torch.ops.aten.add.Tensor) == 19


@pytest.mark.skipif(DEVICE != "cpu", reason="elsewhere it runs in rounds, whose number depends on the length")
def test_one_compiled_loop_serves_every_length():
    compiled = hc.compile(lambda *args: recurrence(hc.associative_scan, *args))
    with lowerings() as seen:
        for length in (3, 8, 2, 1):
            check(compiled, lambda *args: recurrence(in_python, *args), arguments(length))
    assert len(seen) == 1


class Running(nn.Module):
    def forward(self, a, b):
        return hc.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), 0)[1]


@pytest.mark.parametrize(
    "is_dynamic", [pytest.param(flag, marks=[pytest.mark.full] * ON_XLA) for flag in (False, True)]
)
def test_export(is_dynamic):
    def arguments(length):
        return tuple(torch.randn(length, 2, device=STOCK_DEVICE, requires_grad=True) for _ in range(2))

    shapes = [{0: torch.export.Dim("length")}] * 2 if is_dynamic else None
    program = torch.export.export(Running(), arguments(5), dynamic_shapes=shapes)
    targets = {str(node.target) for module in program.graph_module.modules() for node in module.graph.nodes}
    assert ("scan" in targets) == is_dynamic and not [name for name in targets if "batch_dim" in name or "hopc" in name]
    for length in (5, 2, 9) if is_dynamic else (5,):
        args = arguments(length)
        found, expected = program.module()(*args), in_python(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), args, 0)[1]
        assert_same(found, expected)
        assert_same(torch.autograd.grad(loss(found), args), torch.autograd.grad(loss(expected), args))


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS[:1] if ON_XLA else TARGETS[:3])
def test_under_transforms(target):
    def curvature(scan, xs):
        return torch.vmap(func.hessian(lambda x: scan(torch.mul, x, 0).sin().sum()))(xs)

    xs = torch.randn(2, 3)
    assert_same(on(target, lambda xs: curvature(hc.associative_scan, xs))(xs.to(DEVICE)), curvature(in_python, xs))


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize("effect", ["count", "total", "last", "random"])
def test_an_effect_is_refused_and_scan_takes_it(effect, target):
    model = nn.Module()
    model.register_buffer(effect, torch.zeros((), device=DEVICE))
    effects = {
        "count": lambda x: model.count.add_(1),
        "total": lambda x: model.total.add_(x),
        "last": lambda x: setattr(model, "last", x * 1),
        "random": lambda x: x * torch.rand_like(x),
    }

    def combine(a, b):
        result = effects[effect](b)
        return a + (result if effect == "random" else b)

    xs = torch.ones(4, device=DEVICE)
    with pytest.raises(hc.StateError, match="random numbers" if effect == "random" else rf"`model\.{effect}`"):
        on(target, lambda: hc.associative_scan(combine, xs, 0))()
    assert getattr(model, effect) == 0
    with hc.lowered() if target != "eager" else contextlib.nullcontext():
        hc.scan(lambda total, x: (combine(total, x), None), xs[0], xs[1:])
    assert effect == "random" or getattr(model, effect) > 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: hc.associative_scan(torch.add, x, 0, combine_mode="fast"), hc.ArgumentError, "combine_mode"),
        (lambda x: hc.associative_scan(torch.add, x, 2), hc.ArgumentError, "no dimension 2"),
        (lambda x: hc.associative_scan(torch.add, (), 0), hc.ArgumentError, "no tensor"),
        (lambda x: hc.associative_scan(torch.add, (x, x[1:]), 0), hc.ArgumentError, "lengths"),
        (lambda x: hc.associative_scan(lambda a, b: (a + b).sum(), x, 0), hc.CarryError, "combine_fn"),
        (lambda x: hc.associative_scan(lambda a, b: a.add_(b), x, 0), hc.StateError, "writes to `xs`"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(4, 2, device=DEVICE))
