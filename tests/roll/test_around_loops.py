"""The code around a rolled loop: how `roll` reaches the loop, and what export makes of the rest."""

import itertools

import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, lowerings, to
from roll_harness import LOWERED, compare, operators, prepared, stock_loops
from test_semantics import Holder

import hopcompat as hc
from hopcompat._roll import loops

exports = pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")


def inputs(steps=6):
    return (torch.randn(steps, 3, requires_grad=True),)


def iterated(x):
    for _ in range(5):
        x = x.cos()
    return x


class Shift(torch.distributions.Transform):
    def _inverse(self, y):
        return iterated(y)


class Solver:
    def __init__(self, x):
        self.root = iterated(x)


class Iterated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return iterated(x)

    @staticmethod
    def backward(ctx, gradient):
        return iterated(gradient)


without_grad = torch.no_grad()(iterated)
WAYS = {
    "a decorator": lambda x: without_grad(x),
    "a callback of torch's": lambda x: Shift().inv(x),
    "a constructor": lambda x: Solver(x).root,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_is_reached_through(way):
    assert compare(WAYS[way], [inputs()])


def test_forward_and_backward_of_a_custom_function_are_reached():
    assert len(compare(lambda x: Iterated.apply(x), [inputs()])) == 2


def test_a_rejection_loop_of_torch_distributions_rolls():
    def draw(concentration):
        return torch.distributions.VonMises(concentration * 0, concentration).sample((4000,))

    concentration = torch.tensor([0.5, 4.0])
    assert operators(draw, concentration) == ["while_loop"]
    means = prepared(draw, LOWERED)(concentration.to(DEVICE)).cos().mean(0).cpu()
    assert (means - torch.special.i1(concentration) / torch.special.i0(concentration)).abs().max() < 0.05


def asserts(x):
    assert (x < 9).all() and not x.isnan().any(), "too large"
    return iterated(x)


def asserts_either(x):
    assert (x > 999).all() or (x < 9).all(), "too large"
    return iterated(x)


def compares(x):
    if not torch.equal(x.clamp(max=9), x):
        raise RuntimeError("too large")
    return iterated(x)


@exports
@pytest.mark.parametrize("function", [asserts, asserts_either, compares])
def test_a_check_before_the_loop_is_exported(function):
    (x,) = to(inputs(), "cpu")
    program = hc.export(hc.roll(Holder(function), strict=True), (x,))
    assert stock_loops(program) == ["scan"]
    assert_same(program.module()(x), function(x))
    with pytest.raises(RuntimeError, match="too large"):
        program.module()(x + 99)


def returns_early(x):
    if (x > 9).all():
        return x * 2
    return iterated(x)


@exports
def test_an_early_return_is_exported():
    (x,) = to(inputs(), "cpu")
    program = hc.export(hc.roll(Holder(returns_early), strict=True), (x,))
    assert stock_loops(program)
    for given in (x, x + 99):
        assert_same(program.module()(given), returns_early(given))


class Pairs(torch.nn.Module):
    def forward(self, x):
        h = x[0]
        for now, later in zip(x[:-1], x[1:]):  # noqa: RUF007
            h = (h + later - now).sin()
        return h


@exports
def test_neighbouring_rows_export_at_any_length():
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    module = hc.export(hc.roll(Pairs(), strict=True), (torch.randn(6, 3),), dynamic_shapes=shapes).module()
    for x in (torch.randn(steps, 3) for steps in (1, 2, 3, 9)):
        assert_same(module(x), Pairs()(x))


class Resets(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("v", torch.zeros(0))

    def forward(self, x):
        if self.v.numel():
            self.v.zero_()
        else:
            self.register_buffer("v", torch.zeros_like(x[0]))
        v = self.v
        for row in x:
            v = 0.9 * v + row
        self.v, self.recordings = v, {}
        return 2 * v


@exports
def test_state_that_each_call_sets_up_is_no_obstacle():
    x = torch.randn(6, 3)
    module = hc.export(hc.roll(Resets(), strict=True), (x,)).module()
    assert_same([module(x), module(x)], [Resets()(x)] * 2)


class KeepsItsDistribution(torch.nn.Module):
    def forward(self, x):
        h = x[0]
        for row in x:
            h = 0.9 * h + row
        assert bool(h.isfinite().all())
        self.distribution = torch.distributions.Categorical(logits=h, validate_args=True)
        return self.distribution.entropy()


@exports
def test_an_object_that_each_call_makes_and_checks_is_no_obstacle():
    x = torch.randn(6, 3)
    program = hc.export(hc.roll(KeepsItsDistribution(), strict=True), (x,))
    assert_same(program.module()(x), KeepsItsDistribution()(x))
    assert stock_loops(program)


def counts_by_a_constant(x):
    for i in range(torch.tensor(3)):
        x = torch.cat([x, x[i : i + 1]])
    return x


@exports
def test_what_exports_without_roll_exports_with_it():
    (x,) = to(inputs(), "cpu")
    with pytest.warns(UserWarning, match="stay"):
        program = hc.export(hc.roll(Holder(counts_by_a_constant)), (x,))
    assert_same(program.module()(x), counts_by_a_constant(x))


def needs_a_value(x):
    h = None
    for row in x:
        h = row * {0: 1.0, 1: 2.0, 2: 3.0}[int(row.argmax())]
    return h


@exports
@pytest.mark.filterwarnings("ignore:The loop at")
def test_an_error_from_a_trip_in_python_is_ours_and_has_the_users_line():
    with pytest.raises(hc.TraceError, match=f"{__file__}:{needs_a_value.__code__.co_firstlineno + 3}"):
        hc.export(hc.roll(Holder(needs_a_value)), to(inputs(), "cpu"))


def test_item_under_vmap():
    def root(p):
        x = p * 0 + 2
        for _ in range(50):
            if abs((error := x * x - p).item()) < 1e-6:
                return x
            x = x - error / (2 * x)
        return x * 0

    ps = torch.tensor([2.0, 4.0, 9.0], device=DEVICE)
    with hc.lowered():
        assert_same(torch.vmap(hc.roll(root, strict=True))(ps), torch.stack([root(p) for p in ps]))


def test_tracing_has_a_time_limit_and_is_not_tried_again(monkeypatch):
    traces = []

    def endless_when_traced(x):
        for _ in range(3):
            for _ in itertools.repeat(0) if hc._compat.is_tracing() else ():
                x = x + 1
        return x * 2

    monkeypatch.setattr(loops, "MOST_SECONDS", 1)
    fast, x = prepared(endless_when_traced, "compiled", strict=False), torch.ones(3, device=DEVICE)
    with pytest.warns(UserWarning, match="stays a Python loop") as caught:
        assert_same(fast(x), x * 2)
    assert any("takes too long" in str(warning.message) for warning in caught)
    monkeypatch.setattr(loops.Attempt, "run", traces.append)
    assert_same(fast(x), x * 2)
    assert not traces


def test_explain_runs_a_rolled_function_that_needs_values_and_changes_nothing(capsys):
    def function(x, count):
        count += 1
        print("for real")
        return iterated(x[: int(count)])

    x, count = torch.randn(6, 3, device=DEVICE), torch.tensor(2, device=DEVICE)
    with lowerings():
        explanation = hc.explain(hc.roll(function), x, count)
    assert [loop.operator for loop in explanation.loops] == [site.operator for site in explanation.sites] == ["scan"]
    assert count == 2 and capsys.readouterr().out.count("for real") <= 1
