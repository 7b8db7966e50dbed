"""Transforms with whole modules, random numbers, state, other compilers and the passing of time."""

import copy
import types

import plain
import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    LOWERED,
    ON_XLA,
    STOCK_DEVICE,
    Fn,
    Model,
    assert_same,
    compare,
    lowerings,
    reference,
    state,
    uncompiled,
)
from torch import func, nn
from torch.utils.checkpoint import checkpoint
from transform_cases import TRANSFORMS, agree, examples, lane_by_lane

import hopcompat as hc
from hopcompat._ir.records import spec
from hopcompat._program import transformed

pytestmark = pytest.mark.usefixtures("float64")
stock_device = pytest.mark.skipif(ON_XLA, reason="torch_xla does not run this of torch's")


class Recurrent(Model):
    def __init__(self, norm=nn.LayerNorm, checkpoints=None):
        super().__init__()
        self.table, self.cell, self.norm = nn.Embedding(5, 2), nn.GRUCell(2, 3), norm(3)
        self.checkpoints = checkpoints

    def forward(self, tokens):
        def step(h, token):
            h = self.norm(self.cell(self.table(token), h))
            return h, h

        return self.ops.scan(step, None, tokens, checkpoints=self.checkpoints)[1]


@pytest.mark.parametrize("target", [LOWERED, pytest.param("tuned", marks=pytest.mark.full)])
def test_per_sample_gradients_of_a_module(target):
    twin, tokens = Recurrent(), torch.randint(5, (3, 4))
    model = copy.deepcopy(twin).to(DEVICE)
    module = hc.compile(model) if target == "tuned" else model

    def per_sample(vmap, module, tokens):
        gradient = func.grad(lambda weights, x: func.functional_call(module, weights, (x,)).sin().sum())
        return list(vmap(gradient, (None, 0))(dict(module.named_parameters()), tokens).values())

    with hc.lowered(), lowerings() as seen:
        found = per_sample(torch.vmap, module, tokens.to(DEVICE))
    assert seen
    assert_same(found, per_sample(lane_by_lane, reference(twin), tokens))


@pytest.mark.parametrize("checkpoints", [None, pytest.param(2, marks=pytest.mark.full)])
def test_a_gradient_penalty_moves_state_once(checkpoints):
    model, tokens = Recurrent(nn.BatchNorm1d, checkpoints), torch.randint(5, (3, 4))
    twin, model = reference(model), model.to(DEVICE)
    with hc.lowered():
        for module, device in ((model, DEVICE), (twin, "cpu")):
            loss = module(tokens.to(device)).sin().sum()
            torch.autograd.grad(loss, module.table.weight, create_graph=True)[0].square().sum().backward()
    assert_same(state(model), state(twin))
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize("loop", ["scan", pytest.param("while_loop", marks=pytest.mark.full)])
def test_random_draws_repeat_at_every_order(loop):
    def run(x):
        if loop == "scan":
            return hc.fori_loop(0, 2, lambda _, h: F.dropout(h, 0.3), x)
        return hc.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, F.dropout(h, 0.3)), (0, x))[1]

    x = torch.ones(64, device=DEVICE, requires_grad=True)
    with hc.lowered():
        mask = run(x)
        (first,) = torch.autograd.grad(mask.pow(3).sum(), x, create_graph=True)
        assert_same((first, torch.autograd.grad(first.sum(), x)[0]), (3 * mask**3, 6 * mask**3))
        assert_same(*func.jvp(run, (x,), (x,)))
    assert len(mask.cpu().unique()) == 2


def test_func_grad_refuses_outside_state_and_takes_it_as_an_argument():
    calls, x = torch.zeros((), device=DEVICE), torch.ones(2, device=DEVICE)

    def loss(x, calls):
        return hc.fori_loop(0, 2, lambda _, h: h * calls.add_(1).clone(), x).sum()

    with hc.lowered():
        with pytest.raises(hc.StateError, match="writes `calls`"):
            func.grad(lambda x: loss(x, calls))(x)
        assert_same(func.grad(loss)(x, calls), 2 * x)
    assert calls == 2


@pytest.mark.full
def test_python_numbers_and_a_first_trip_of_its_own():
    def program(ops, vmap, xs):
        def loss(xs):
            holder = types.SimpleNamespace(count=0, last=None)

            def step(x):
                holder.count += 1
                holder.last = x if holder.last is None else (holder.last * x).sin()
                return holder.last * holder.count

            return ops.map(step, xs).sum() * holder.count

        return vmap(func.hessian(loss))(xs)

    agree(program, (torch.randn(2, 3),))


def test_a_start_may_be_overwritten_before_the_second_backward():
    def program(ops, _, w):
        start = torch.ones_like(w)
        result = ops.fori_loop(0, 2, lambda _, h: (h * w).sin(), start)
        start.copy_(result.detach())
        return torch.autograd.grad(torch.autograd.grad(result.sum(), w, create_graph=True)[0].sum(), w)

    agree(program, (torch.randn(2, 2, requires_grad=True),))


@pytest.mark.parametrize("clones", [False, True])
def test_one_that_requires_grad_needs_a_clone(clones):
    def program(ops, _, w):
        start = w + 1
        result = ops.fori_loop(0, 2, lambda _, h: (h * w).sin(), start.clone() if clones else start)
        start.zero_()
        return torch.autograd.grad(result.sum(), w, create_graph=True)

    if clones:
        agree(program, (torch.randn(2, requires_grad=True),))
    else:
        with pytest.raises(hc.GradientError, match="written in place since"):
            agree(program, (torch.randn(2, requires_grad=True),))


@stock_device
def test_second_order_through_torch_s_checkpoint():
    def program(ops, _, w):
        y = checkpoint(lambda x: ops.fori_loop(0, 2, lambda _, h: (h * w).sin(), x), w.cos(), use_reentrant=False)
        return torch.autograd.grad(torch.autograd.grad(y.sum(), w, create_graph=True)[0].sum(), w)

    agree(program, (torch.randn(2, requires_grad=True),))


def test_forward_mode_keeps_nothing_for_each_trip(monkeypatch):
    ran, original = [], transformed.Operation.run
    monkeypatch.setattr(
        transformed.Operation, "run", lambda self, operands: ran.append(self.graph) or original(self, operands)
    )
    w = torch.randn(3, device=DEVICE, requires_grad=True)
    with hc.lowered():
        func.jvp(lambda x: hc.fori_loop(0, 50, lambda _, h: (h * w).sin(), x), (w,), (w,))
    (graph,) = ran
    assert [spec(node).shape for node in graph.nodes if node.op == "call_function" and "spec" in node.meta] == [
        (3,)
    ] * 2


@pytest.mark.parametrize("start", ["tracked", "untracked", "zeros", "assigns"])
def test_deeper_nesting_costs_no_more_than_its_square(start, monkeypatch):
    """In graphs that are made."""
    made, original = [], torch.fx.Graph.__init__
    monkeypatch.setattr(
        torch.fx.Graph, "__init__", lambda self, *args, **kwargs: made.append(original(self, *args, **kwargs))
    )
    w = torch.randn(2, device=DEVICE, requires_grad=True)

    counter = types.SimpleNamespace(calls=0)

    def nest(depth, x):
        if not depth:
            counter.calls += start == "assigns"
            return (x * w).sin()
        if start == "zeros":
            return hc.fori_loop(0, 1, lambda i, total: total + nest(depth - 1, x), torch.zeros_like(x))
        return hc.while_loop(lambda i, h: i < 1, lambda i, h: (i + 1, nest(depth - 1, h)), (0, x))[1]

    def cost(depth):
        made.clear()
        x = w if start == "tracked" else w.detach()
        with hc.lowered():
            assert_same(torch.autograd.grad(nest(depth, x).sum(), w), torch.autograd.grad(nest(0, x).sum(), w))
        return len(made)

    assert cost(4) < 4.5 * cost(2)
    assert counter.calls == 4 * (start == "assigns")


def test_a_gradient_through_an_inner_loop_in_a_body_whose_carry_starts_without_grad():
    def run(m, x):
        def step(i, h):
            z = h.detach().requires_grad_()
            energy = m.ops.fori_loop(0, 2, lambda j, y: (y * m.w).sin(), z).sum()
            return h - torch.autograd.grad(energy, z)[0] * m.w

        return m.ops.fori_loop(0, 2, step, x)

    compare(Fn(run, w=torch.nn.Parameter(torch.rand(3))), (torch.randn(3),), LOWERED, grad=True)


@stock_device
@pytest.mark.parametrize(
    "transform", ["jvp", *(pytest.param(t, marks=pytest.mark.full) for t in ("forward_ad", "vmap_of_grad"))]
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by the first `make_dual`
def test_inside_torch_compile(transform):
    def program(ops, vmap, w, xs):
        def f(w, x):
            return ops.fori_loop(0, 2, lambda _, h: (h @ w).tanh() * h.detach(), x)

        def transformed(w, xs):
            return TRANSFORMS[transform](f, vmap, w, xs)

        return (torch.compile(transformed, backend="aot_eager") if ops is hc else transformed)(w, xs)

    torch._dynamo.reset()
    with uncompiled(transform != "vmap_of_grad"):
        assert agree(program, examples(), "eager")


@pytest.mark.full
@stock_device
@pytest.mark.parametrize("in_a_body", [False, True])
def test_export_takes_a_transform_only_inside_a_body(in_a_body):
    def run(model, xs):
        def shrink(x):
            return model.ops.while_loop(lambda x: x > 1, lambda x: x / 2, (x,))[0]

        mapped = (lane_by_lane if model.plain else torch.vmap)(shrink)
        return model.ops.map(mapped, xs) if in_a_body else mapped(xs[0])

    model, xs = Fn(run), torch.tensor([[3.0, 0.5], [9.0, 1.5]], device=STOCK_DEVICE)
    if in_a_body:
        assert_same(torch.export.export(model, (xs,)).module()(xs), reference(model)(xs))
    else:
        with pytest.raises(hc.TraceError, match="inside a body"):
            torch.export.export(model, (xs,))


@pytest.mark.full
def test_an_if_on_a_tensor_in_the_body():
    def program(ops, vmap, xs):
        def step(_, h):
            if h.sum() > 0:
                return h.sqrt().sin() - 1
            return h * h * h.detach().cos()

        return vmap(func.hessian(lambda x: ops.fori_loop(0, 2, step, x).sum()))(xs)

    agree(program, (torch.tensor([[1.0, 2.0], [-1.0, -0.5]]),))


@stock_device
def test_linearize_is_refused_and_jvp_works():
    def f(x, ops=hc):
        return ops.fori_loop(0, 3, lambda i, h: h.sin() * x, x)

    x = torch.randn(3)
    with pytest.raises(hc.TraceError, match=r"Use `torch\.func\.jvp`"):
        func.linearize(f, x)
    with hc.lowered():
        assert_same(func.jvp(f, (x,), (x,)), func.jvp(lambda x: f(x, plain), (x,), (x,)))
