"""What a warm call may leave out, and what may change between calls without a new program."""

import copy
import math
import types
import warnings
from unittest import mock

import plain
import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, compiled_runs, loss, lowerings
from torch import nn

import hopcompat as hc
from hopcompat import _requirements
from hopcompat._program.guard import comparisons
from hopcompat._roll import attempts

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about the C++ compiler")
TEMPERATURE = 1.0


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def test_dynamo_runs_only_when_it_is_asked_for():
    def model(x):
        return x.sin(), torch.compiler.is_compiling()

    assert hc.compile(model)(torch.ones(2))[1] is False
    assert hc.compile(model, mode="default")(torch.ones(2))[1] is True
    with pytest.raises(TypeError, match="dinamic"):
        hc.compile(model, dinamic=True)


def test_a_compiled_module_is_wrapped_as_torch_wraps_it():
    compiled, calls = hc.compile(model := nn.Linear(2, 2)), []
    assert list(compiled.state_dict()) == list(torch.compile(model).state_dict())
    assert isinstance(compiled, type(torch.compile(model))) and compiled.in_features == 2
    compiled.register_forward_hook(lambda *_: calls.append("outer"))
    model.register_forward_hook(lambda *_: calls.append("inner"))
    assert_same(compiled(torch.ones(2)), copy.deepcopy(compiled)(torch.ones(2)))
    assert calls[:2] == ["inner", "outer"]


def test_hooks_and_replaced_forwards_around_the_loops_are_honoured():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

        def forward(self, x):
            return self.layers(x)

    model, x = Outer(), torch.ones(2)
    compiled = hc.compile(hc.roll(model))
    changes = [
        lambda: None,
        lambda: model.layers[0].register_forward_pre_hook(lambda _, args: args[0] * 3),
        lambda: model.layers.register_forward_hook(lambda *given: given[2] + 1),
        lambda: setattr(model.layers[1], "forward", torch.sin),
    ]
    for change in changes:
        change()
        assert_same(compiled(x), model(x))
    with nn.modules.module.register_module_forward_hook(lambda *given: given[2] * 2):
        assert_same(compiled(x), model(x))


class Loops(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.gain = nn.GRUCell(3, 3), nn.BatchNorm1d(3), 1

    def over_rows(self, xs):
        h, ys = torch.zeros_like(xs[0]), []
        for x in xs:
            h = self.cell(self.norm(x), h) * self.gain
            ys.append(h)
        h += 1  # It is the last item too.
        return h, torch.stack(ys)

    def from_none(self, xs):
        h, xs = None, xs.transpose(0, 1)
        for t in range(xs.size(1)):
            h = self.cell(xs[:, t], h) * self.gain + t
        return h

    def into_a_tensor(self, xs):
        state, out = (xs[0] * 0, xs[0] * 1), torch.zeros_like(xs)
        for t in range(1, len(xs)):
            state = state[1], self.cell(xs[t - 1], state[0]) * self.gain
            out[t] = state[1]
        return state, out

    def zipped(self, xs):
        h, count, ys = xs[0] * 0, 0, []
        for t, (a, b) in enumerate(zip(xs, xs.flip(0))):
            h, count = self.cell(a, h + b) * self.gain, count + t
            ys.insert(0, (h + 1, h * 2))
        return count, ys

    def until_it_settles(self, xs):
        h, count, limit = xs[0] * 1, 0, 0.2 * xs.abs().min()
        while h.abs().max() > limit:
            h, count = self.cell(self.norm(h)).tanh() * h * self.gain, count + 1
        return h, count

    def with_a_break(self, xs):
        h, last = xs.sum(0), -1
        for t in range(2, 2 * len(xs), 2):
            h, last = self.cell(h) * self.gain + t, t
            if h.sum() > 60:
                break
        return h, last

    def after_a_first_trip(self, xs):
        h, change = xs[0] * 1, None
        while change is None or change > 1e-2:
            new = self.cell(h * self.gain)
            h, change = new, (new - h).abs().max()
        return h, change

    def with_its_starts(self, xs):
        h, before = xs[0], []
        for t, x in enumerate(xs, 1):
            before.append(h)
            h = self.cell(x + xs[t - 1], h) * self.gain / t
        return h, before


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", [name for name in vars(Loops) if not name.startswith("_")])
def test_a_warm_loop_needs_no_attempt_and_follows_every_change(name, grad):
    model = copy.deepcopy(twin := Loops()).to(DEVICE)
    compiled = hc.compile(getattr(hc.roll(model, strict=True), name))

    def attempts_for(*shape):
        xs = randn(*shape)
        with mock.patch.object(attempts.Attempt, "run", autospec=True, side_effect=attempts.Attempt.run) as run:
            with torch.set_grad_enabled(grad):
                results = compiled(xs), getattr(twin, name)(xs.cpu())
            count = run.call_count
        assert_same(*results)
        assert_same(model.state_dict(), twin.state_dict())
        if grad:
            tensors = [[leaf for leaf in torch.utils._pytree.tree_leaves(r) if torch.is_tensor(leaf)] for r in results]
            assert_same(*(torch.autograd.grad(loss(t), m.cell.weight_hh) for t, m in zip(tensors, (model, twin))))
        return count

    assert attempts_for(5, 2, 3) and (ON_XLA or not attempts_for(5, 2, 3))
    attempts_for(7, 2, 3)
    assert ON_XLA or not attempts_for(4, 2, 3) + attempts_for(9, 2, 3)
    attempts_for(1 + grad, 2, 3), attempts_for(5, 4, 3)
    model.gain = twin.gain = -1
    assert attempts_for(5, 4, 3)


def test_a_warm_while_follows_its_range():
    def halved(x, numbers):
        total = 0
        for i in numbers:
            x, total = x / 2, total + i
            if x.sum() < 1:
                break
        return x, total

    compiled = hc.compile(hc.roll(halved, strict=True))
    ranges = [range(5), range(9), range(40), range(1), range(0), range(3, 9), range(3, 30, 4), range(9, 0, -1)]
    with compiled_runs() as ran:
        for numbers in ranges:
            for start in (100.0, 100.0, 1e4, 0.0):
                x = torch.full((2,), start, device=DEVICE)
                assert_same(compiled(x, numbers), halved(x, numbers))
    assert ran or ON_XLA


@pytest.mark.parametrize("trips", [0, 3])
def test_a_warm_loop_without_gradients_notices_a_tensor_that_requires_them(trips):
    def run(o, x, trips):
        while trips > 0:
            o.last, x, trips = x * 2, x.sin(), trips - 1
        return x + o.last

    compiled, one = hc.compile(hc.roll(run, strict=True)), torch.ones(2, device=DEVICE)
    for _ in range(2):
        compiled(types.SimpleNamespace(last=one * 3), one, torch.tensor(3))
    for flags in (True, False), (False, True):
        last, x = (one.clone().requires_grad_(flag) for flag in flags)
        results = [f(types.SimpleNamespace(last=last), x, torch.tensor(trips)) for f in (compiled, run)]
        assert_same(*results)
        if results[1].requires_grad:
            assert_same(*(torch.autograd.grad(result.sum(), last if flags[0] else x) for result in results))


def test_an_error_in_a_warm_loop_is_pythons():
    def total(table, indices):
        result = table[0] * 0
        for index in indices:
            result = result + table[index]
        return result

    compiled, table = hc.compile(hc.roll(total)), torch.arange(4.0)
    for _ in range(2):
        assert compiled(table, torch.tensor([1, 2, 3])) == 6
    with pytest.raises(IndexError, match="index 9"):
        compiled(table, torch.tensor([1, 9, 3]))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("where", ["argument", "attribute", "item", "global"])
@pytest.mark.parametrize("rolled", [False, True])
def test_a_float_that_has_varied_is_an_input(where, rolled, grad, monkeypatch):
    options, table = types.SimpleNamespace(rate=0.0, unread=0.0), {"rate": 0.0, "name": "x"}

    def run(h, xs, rate, ops=hc):
        def step(h, x):
            value = {"argument": rate, "attribute": options.rate, "item": table["rate"], "global": TEMPERATURE}[where]
            return torch.tanh((h + x) * (1 - value) / (2 + value**2)), None

        if not rolled:
            return ops.scan(step, h, xs)[0]
        for x in xs:
            h, _ = step(h, x)
        return h

    compiled, h, xs = hc.compile(hc.roll(run, strict=True) if rolled else run), randn(4), randn(6, 4)
    with lowerings() as seen, compiled_runs() as ran:
        for value in (0.5, 0.25, 1e-3, -0.0, 0.75, 0.5):
            options.unread, rate = value, value if where == "argument" else 0.0
            options.rate, table["rate"] = (value if where == name else 0.0 for name in ("attribute", "item"))
            monkeypatch.setitem(globals(), "TEMPERATURE", value if where == "global" else 0.0)
            results = [compiled(h.requires_grad_(grad), xs, rate), run(h, xs, rate, plain)]
            assert_same(*results)
            if grad:
                assert_same(*(torch.autograd.grad(result.sum(), h) for result in results))
            assert where != "attribute" or options.rate is value
    assert len(seen) == 2 and len(ran) >= 6


def test_a_float_whose_value_is_needed_stays_a_constant_beside_one_that_does_not():
    def run(xs, decay, gain, ops=hc):
        return ops.scan(lambda h, x: (h * math.exp(-decay) + x * gain, None), xs[0], xs)[0]

    compiled, xs = hc.compile(run), randn(5, 2)
    with lowerings() as seen:
        for decay, gain in (0.1, 1.0), (0.2, 2.0), (0.2, 3.0), (0.2, 4.0), (0.3, 4.0), (0.3, 5.0):
            assert_same(compiled(xs, decay, gain), run(xs, decay, gain, plain))
    assert len(seen) == 3


def test_a_table_that_two_loops_fill_is_traced_twice_for_all_sizes():
    def paths(cost):
        rows, columns = cost.shape
        table = cost.new_zeros(rows + 1, columns + 1)
        for i in range(1, rows + 1):
            for j in range(1, columns + 1):
                table[i, j] = cost[i - 1, j - 1] + torch.minimum(table[i - 1, j], table[i, j - 1])
        return table

    compiled, traces = hc.compile(hc.roll(paths, strict=True)), []
    for shape in (3, 5), (6, 4), (9, 7), (5, 11):
        with lowerings() as seen:
            assert_same(compiled(cost := torch.rand(shape)), paths(cost))
        traces.append(bool(seen))
    assert traces == [True, True, False, False]


def test_a_large_dict_is_compared_only_when_it_has_changed():
    options = types.SimpleNamespace(end="7", vocabulary={str(i): i for i in range(20_000)})

    def ended(ids):
        return hc.scan(lambda n, row: (n + (row == options.vocabulary[options.end]), None), ids[0] * 0, ids)[0]

    with mock.patch.object(comparisons, "items", wraps=comparisons.items) as items:
        compiled, ids = hc.compile(ended), torch.arange(12).view(6, 2).to(DEVICE)
        assert_same(compiled(ids), ended(ids))
        items.reset_mock()
        assert_same(compiled(ids), ended(ids))
        assert not items.called
        options.vocabulary["7"] = 4
        assert_same(compiled(ids), ended(ids))
        assert items.called


@on_cpu
@pytest.mark.parametrize("rolled", [False, True])
def test_without_a_compiler(rolled, tmp_path, monkeypatch):
    def make():
        def scanned(h, xs):
            return hc.scan(lambda h, x: ((h * x).sin(), None), h, xs)[0]

        def looped(h, xs):
            for x in xs:
                h = (h * x).sin()
            return h

        return hc.compile(hc.roll(looped, strict=True) if rolled else scanned), looped

    monkeypatch.setenv("HOPCOMPAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_requirements, "_warned", [])
    h, xs = torch.rand(3, requires_grad=True), torch.rand(5, 3)
    make()[0](h, xs)
    monkeypatch.setenv("CXX", "no-such-compiler")
    compiled, plain = make()
    with compiled_runs() as ran:
        assert_same(result := compiled(h, xs), plain(h, xs))
    assert ran == ["cpp"]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_same(*(torch.autograd.grad(y.sum(), h) for y in (result, plain(h, xs))))
        for _ in range(2):
            assert_same(compiled(h.double(), xs.double()), plain(h.double(), xs.double()))
    assert len(said) == 1 and "apt install g++" in str(said[0].message)
