"""`vmap`, against a Python loop over the lanes."""

import contextlib
import copy

import plain
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, LOWERED, ON_XLA, assert_same, lowerings, to
from torch import func, nn
from transform_cases import agree

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")
both_ways = pytest.mark.parametrize("target", [LOWERED] if ON_XLA else [LOWERED, "eager"])


def mode(target):
    return hc.lowered() if target == "lowered" else contextlib.nullcontext()


def with_gradients(mapped, *args):
    result = mapped(*args)
    return result, torch.autograd.grad(result.sum(), args)


def leaf(values):
    return torch.tensor(values, requires_grad=True)


@both_ways
def test_a_lane_that_has_stopped_makes_no_nan(target):
    """One more trip would take the logarithm of a negative number. The last lane makes none."""

    def program(ops, vmap, w, x):
        def logarithms(w, x):
            return ops.while_loop(lambda x: x > 0, lambda x: w * x.log() + 0 * x.sqrt(), (x,))[0]

        return with_gradients(vmap(logarithms, (None, 0)), w, x), vmap(func.grad(logarithms), (None, 0))(w, x)

    agree(program, (leaf(1.1), leaf([0.5, 1e3, 2.0, -1.0])), target)


@both_ways
@pytest.mark.parametrize("x", [[4.0, -1.0, 0.0], [-1.0, -2.0, 0.0]], ids=["both sides", "one side"])
def test_an_untaken_side_makes_no_nan(x, target):
    def program(ops, vmap, w, x):
        def root(w, x):
            return ops.cond(x > 0, lambda: (w * x).sqrt(), lambda: w * (1 - x).log())

        tangent = func.jvp(vmap(root, (None, 0)), (w, x), (w, x))
        return with_gradients(vmap(root, (None, 0)), w, x), tangent

    agree(program, (leaf(2.0), leaf(x)), target)


def test_an_idle_lane_neither_indexes_out_of_range_nor_loops_for_ever():
    def program(ops, vmap, table, starts):
        def halvings(x):
            return ops.while_loop(lambda x, _: x != 1, lambda x, n: (x // 2, n + 1), (x, 0), max_steps=9)[1]

        def walk(start):
            def trip(i, total):
                return i + 1, total + table[i] + ops.cond(i > 0, lambda: halvings(i), lambda: i)

            return ops.while_loop(lambda i, _: i < 4, trip, (start, 0.0))

        return vmap(walk)(starts)

    agree(program, (torch.arange(4.0), torch.tensor([0, 3, 9])))


@both_ways
def test_lanes_part_after_some_trips_in_common(target):
    def program(ops, vmap, x):
        def count(x):
            tests = torch.zeros_like(x)
            result = ops.while_loop(lambda a, b: tests.add_(1) + a < 9, lambda a, b: (a + b, x), (0.0, 0.0))
            shared = ops.while_loop(lambda a, b, c: a < 5, lambda a, b, c: (a + b + 1, c, x), (0.0, 0.0, 0.0))
            return result, tests, shared, ops.fori_loop(0, x.long(), lambda i, total: total + i, 0)

        return vmap(count)(x)

    agree(program, (torch.tensor([1.0, 4.0, 0.0]),), target)


@both_ways
def test_max_steps_counts_for_each_lane(target):
    def run(max_steps):
        def count(x):
            return hc.while_loop(lambda a, b: a < 4, lambda a, b: (a + b + 1, x), (0.0, 0.0), max_steps=max_steps)[0]

        with mode(target):
            return torch.vmap(count)(torch.tensor([0.0, 9.0], device=DEVICE)).tolist()

    assert run(4) == [4, 11]
    with pytest.raises(hc.StepLimitError, match="max_steps=3"):
        run(3)


@pytest.mark.parametrize("dims", [(0, None, None), (None, 2, None), (None, None, 1), (1, 1, 2)], ids=str)
def test_any_operand_has_its_lanes_anywhere(dims):
    def program(ops, vmap, *args):
        def run(h, xs, w):
            return ops.scan(lambda c, x: ((c[1] @ w + x, c[0].tanh()), (c[0], x[:1])), (h, h), xs, reverse=True)

        return vmap(run, dims)(*args)

    shapes = [[2], [4, 2], [2, 2]]
    agree(program, [torch.randn(s if d is None else [*s[:d], 3, *s[d:]]) for s, d in zip(shapes, dims)])


def test_lanes_within_lanes():
    def program(ops, vmap, a, b):
        def divisor(a, b):
            return ops.while_loop(lambda a, b: b != 0, lambda a, b: (b, a % b), (a, b))[0]

        return vmap(vmap(divisor, (None, 0)), (0, None))(a, b)

    agree(program, (torch.tensor([12, 35, 7]), torch.tensor([0, 18, 14, 5])))


def test_vmap_in_a_body_around_an_inner_loop():
    def program(ops, vmap, w, xs):
        def shrink(x):
            return ops.while_loop(lambda x: x > 1, lambda x: x * w, (x,))[0]

        return with_gradients(lambda w, xs: ops.map(vmap(shrink), xs), w, xs)

    agree(program, (leaf(0.5), leaf([[5.0, 0.3], [1.5, 9.0]])))


@pytest.mark.parametrize(("lanes", "length"), [(0, 2), (1, 1), (2, 0)])
def test_few_lanes_and_few_steps(lanes, length):
    def run(h, xs):
        h, ys = hc.scan(lambda h, x: (hc.cond(h > 0, lambda: h + x, lambda: h), h), h, xs)
        return hc.while_loop(lambda h: h < 5, lambda h: h * 5, (h,))[0], ys

    with hc.lowered():
        found = torch.vmap(run)(*to((torch.ones(lanes), torch.ones(lanes, length)), DEVICE))
    assert_same(found, (torch.full((lanes,), 5.0 + 5 * length), torch.ones(lanes, length)))


def test_an_operator_without_a_batching_rule_stays_rolled():
    def program(ops, vmap, x):
        return vmap(lambda x: ops.fori_loop(0, 2, lambda _, h: h + torch.histc(h, 3, -2, 2), x))(x)

    if not ON_XLA:  # It has no kernel there.
        agree(program, (torch.randn(4, 3),))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.register_buffer("last", torch.zeros(3, 2))

    def forward(self, ops, x):
        def trip(i, h):
            self.last = self.norm(self.linear(h))
            return i + 1, self.last.tanh() + x

        return ops.while_loop(lambda i, _: i < self.linear.bias[0], trip, (0, x))[1], self.last


@both_ways
def test_an_ensemble_moves_each_member_s_state(target):
    models, x = [Counter() for _ in range(3)], torch.randn(3, 2)
    for model, trips in zip(models, (2, 0, 3)):
        model.linear.bias.data[0] = trips
    parameters, buffers = to(func.stack_module_state(models), DEVICE)
    template = copy.deepcopy(models[0]).to("meta")
    with mode(target), lowerings() as seen:
        found = torch.vmap(lambda *s: func.functional_call(template, s, (hc, x.to(DEVICE))))(parameters, buffers)
    found[0].square().sum().backward()
    expected = [model(plain, x) for model in models]
    sum(h.square().sum() for h, _ in expected[::2]).backward()
    assert seen
    assert_same(found, tuple(map(torch.stack, zip(*expected))))
    assert_same(parameters["linear.weight"].grad[::2], torch.stack([m.linear.weight.grad for m in models[::2]]))
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        assert_same(buffers[f"norm.{name}"], torch.stack([getattr(model.norm, name) for model in models]))


@both_ways
@pytest.mark.parametrize("name", ["total", "calls", "last", "number"])
def test_lanes_cannot_write_what_they_share(name, target):
    model = nn.Module()
    model.number = 0
    if name != "number":
        model.register_buffer(name, torch.zeros((), device=DEVICE))
    writes = {
        "total": lambda x: model.total.add_(x),
        "calls": lambda x: model.calls.add_(1),
        "last": lambda x: setattr(model, "last", x * 1),
        "number": lambda x: setattr(model, "number", model.number + 1),
    }

    def run(x):
        return hc.while_loop(lambda x: x < 3, lambda x: (writes[name](x), x + 1)[1], (x,))

    with mode(target), pytest.raises(hc.StateError, match=rf"`model\.{name}` another value in each lane"):
        torch.vmap(run)(torch.arange(2.0, device=DEVICE))
    assert getattr(model, name) == 0


@pytest.mark.skipif(ON_XLA, reason="XLA has no plain eager mode")
class TestPlainEagerMode:
    def test_what_python_can_run_is_not_lowered(self):
        steps = []
        with lowerings() as seen:
            torch.vmap(lambda x: hc.fori_loop(0, 2, lambda i, h: steps.append(int(i)) or h * x, x))(torch.ones(3))
        assert steps == [0, 1] and not seen

    def test_a_branch_in_a_python_loop_is_traced_once(self):
        def program(ops, vmap, xs):
            def step(h, x):
                return ops.cond(x > 0, lambda: h + x.sqrt(), lambda: h * x), h

            return with_gradients(vmap(lambda xs: ops.scan(step, xs[0].sin(), xs)[0]), xs)

        assert len(agree(program, (torch.randn(3, 20, requires_grad=True),), "eager")) == 1

    def test_lanes_are_written_into_a_carry_that_has_none(self):
        def program(ops, vmap, xs):
            def fill(xs):
                def step(i, out):
                    out[i] = xs[i] if xs[i] > 0 else out[i - 1]
                    return out

                return ops.fori_loop(0, 4, step, torch.zeros(4, device=xs.device))

            return vmap(fill)(xs)

        assert agree(program, (torch.randn(3, 4),), "eager")

    def test_shared_state_is_named(self):
        total = torch.zeros(())
        with pytest.raises(hc.StateError, match="`total` another value in each lane"):
            torch.vmap(lambda xs: hc.map(lambda x: total.add_(x).clone(), xs))(torch.ones(2, 3))

    def test_state_never_moves_twice_and_lowered_moves_it_once(self):
        calls = torch.zeros(())

        def run(x):
            return hc.fori_loop(0, 3, lambda _, h: h.add_(calls.add_(1) * x), torch.zeros(()))

        with pytest.raises(hc.StateError, match=r"hopcompat\.lowered"):
            torch.vmap(run)(torch.ones(2))
        calls.zero_()
        with hc.lowered():
            assert torch.vmap(run)(torch.ones(2)).tolist() == [6, 6] and calls == 3


def test_state_that_is_the_same_in_every_lane_moves_once():
    calls = torch.zeros((), device=DEVICE)
    with hc.lowered():
        torch.vmap(lambda x: hc.fori_loop(0, 3, lambda _, h: h * calls.add_(1), x))(torch.ones(4, device=DEVICE))
    assert calls == 3


@pytest.mark.parametrize("randomness", ["same", "different", "error"])
def test_randomness(randomness):
    def run(x):
        return hc.scan(lambda h, _: (h, F.dropout(h, 0.5)), x, length=2)[1]

    x = torch.ones(3, 64, device=DEVICE, requires_grad=True)
    with hc.lowered(), pytest.raises(RuntimeError, match="randomness") if randomness == "error" else mode("eager"):
        masks = torch.vmap(run, randomness=randomness)(x)
        assert len(masks.detach().cpu().flatten(0, 1).unique(dim=0)) == (2 if randomness == "same" else 6)
        assert_same(torch.autograd.grad(masks.sum(), x)[0], masks.sum(1))


@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
def test_backward_for_many_cotangents_at_once(how):
    def program(ops, vmap, w):
        y, rows = ops.fori_loop(0, 2, lambda _, h: (h * w).sin().flip(0), w), torch.eye(2, device=w.device)
        if how == "vmap":
            return vmap(lambda row: torch.autograd.grad(y, w, row, retain_graph=True))(rows)
        return torch.autograd.grad(y, w, rows, is_grads_batched=True)

    agree(program, (leaf([0.3, 0.8]),))
