"""Bodies whose first trips differ, Python numbers and lists as state, scratch, and carries in classes."""

import collections
import contextlib
import copy
import dataclasses
import math

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, Fn, Model, assert_same, compare, lowerings, reference
from torch import nn

import hopcompat as hc

TARGETS = [LOWERED, "tuned"] if ON_XLA else ["eager", LOWERED, "tuned"]
MODES = [hc.lowered] if ON_XLA else [contextlib.nullcontext, hc.lowered]


class Step(nn.Module):
    """`function(self, x)`, on an object with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.start = function, attributes
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("table", torch.randn(64, 3))
        self.register_buffer("empty", torch.zeros(0), persistent=False)
        self.reset()

    def reset(self):
        for name, value in copy.deepcopy(self.start).items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, self.norm(self.linear(x)))


def from_none(m, x):
    m.h = x if m.h is None else m.h.tanh() + x
    return m.h


def from_float(m, x):
    m.h = 0.5 * m.h + x
    return m.h.sin()


def from_empty(m, x):
    if m.empty.shape != x.shape:
        m.empty = torch.zeros_like(x)
    m.fired = (m.empty > 0).float()
    m.empty = 0.9 * m.empty.detach() + x - m.fired
    return m.empty


def scratch(m, x):
    m.last = m.same = x.cos()
    return m.last * m.same


def flag(m, x):
    if m.first is True:
        m.first, x = False, x * 3
    return x


def toggle(m, x):
    m.even = not m.even
    return x if m.even else -x


def counter(m, x):
    m.n += 1
    y = x * 0.9**m.n + m.table[m.n] + m.table[m.n : m.n + 2].sum(0) + m.n / 3
    return y + 1 if m.n % 3 == 0 else y


def decay(m, x):
    m.rate *= 0.7
    m.total += m.rate
    return x * m.rate + math.floor(m.total)


def history(m, x):
    m.past = [*m.past[1:], x]
    return sum(0.5**age * y for age, y in enumerate(m.past) if y is not None)


def shifted(m, x):
    m.past[0], m.past[1] = m.past[1], x
    return x if m.past[0] is None else x - m.past[0]


def window(m, x):
    m.past.append(x)
    return torch.stack(list(m.past)).mean(0)


def size(m, x):
    y = x[:, : m.width].sum(1)
    m.width = 2
    return y


def numbers_in_a_tree(m, x):
    m.books = {"steps": m.books["steps"] + 1, "sum": m.books["sum"] + x.mean(), "name": m.books["name"]}
    return x + m.books["sum"] / m.books["steps"]


STATE = {
    from_none: {"h": None},
    from_float: {"h": 0.0},
    from_empty: {},
    scratch: {},
    flag: {"first": True},
    toggle: {"even": True},
    counter: {"n": 0},
    decay: {"rate": 1.0, "total": 0},
    history: {"past": [None] * 3},
    shifted: {"past": [None, None]},
    window: {"past": collections.deque(maxlen=3)},
    size: {"width": 1},
    numbers_in_a_tree: {"books": {"steps": 0, "sum": torch.zeros(()), "name": "a"}},
}


def attributes(step):
    values = {name: vars(step).get(name) for name in (*step.start, "last", "fired")}
    return {name: list(value) if isinstance(value, collections.deque) else value for name, value in values.items()}


def mapped(m, xs):
    m.step.reset()
    return m.ops.map(m.step, xs)


def counted(m, xs, n):
    m.step.reset()
    total = xs.new_zeros(())
    return m.ops.while_loop(lambda i, _: i < n, lambda i, t: (i + 1, t + m.step(xs[i]).square().mean()), (0, total))


def stateful(function, loop=mapped):
    return Fn(loop, step=Step(function, **STATE[function]))


def name(function):
    return function.__name__


@pytest.mark.parametrize("target", [LOWERED, "tuned"])
@pytest.mark.parametrize("function", STATE, ids=name)
def test_state_in_a_scan(function, target):
    seen = compare(stateful(function), (torch.randn(7, 4, 3),), target, grad=True, zeros=True)
    assert any(lowering.call.kind == "scan" and lowering.call.trips >= 4 for lowering in seen)


@pytest.mark.parametrize("trips", [0, 1, 5])
@pytest.mark.parametrize("loop", [mapped, counted], ids=name)
@pytest.mark.parametrize("function", [from_empty, flag, decay, history], ids=name)
def test_what_is_left_behind_is_what_python_leaves(function, loop, trips):
    model, xs = stateful(function, loop), torch.randn(5, 4, 3)
    twin, model = reference(model), model.to(DEVICE)
    with hc.lowered(), torch.no_grad():
        if loop is counted:
            assert_same(model(xs.to(DEVICE), trips), twin(xs, trips))
        elif trips:
            assert_same(model(xs[:trips].to(DEVICE)), twin(xs[:trips]))
        else:
            assert model(xs[:0].to(DEVICE)).shape == (0, 4, 3)
    assert_same(attributes(model.step), attributes(twin.step))
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("function", [from_none, counter], ids=name)
def test_state_in_a_nested_loop(function):
    def nested(m, xs):
        m.step.reset()
        return m.ops.map(lambda rows: m.ops.map(m.step, rows), xs)

    compare(stateful(function, nested), (torch.randn(3, 3, 4, 3),), LOWERED, grad=True, calls=1)


@pytest.mark.parametrize("function", [from_none, counter, decay], ids=name)
def test_warm_calls_trace_nothing(function):
    model = stateful(function, mapped if function is from_none else lambda m, xs: m.ops.map(m.step, xs))
    twin, compiled = reference(model), hc.compile(model.to(DEVICE))
    for call, length in enumerate([5, 5, 5, 5] if ON_XLA else [5, 5, 7, 9]):
        xs = torch.randn(length, 4, 3)
        with lowerings() as seen, torch.no_grad():
            assert_same(compiled(xs.to(DEVICE)), twin(xs))
        assert not seen or call < 2
        assert_same(attributes(model.step), attributes(twin.step))


def python_scan(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


@dataclasses.dataclass(frozen=True)
class Inner:
    c: torch.Tensor
    mode: str = "sum"


@dataclasses.dataclass
class Outer:
    h: torch.Tensor | None
    inner: Inner

    def __post_init__(self):
        self.doubled = self.inner.c * 2


CARRIES = {
    "none": (None, lambda h, x: (x if h is None else h.tanh() + x, x)),
    "pair": (None, lambda h, x: ((x, x) if h is None else (h[1], h[0] * x), x)),
    "chain": ((None, None), lambda h, x: ((h[1], x), x if h[0] is None else h[0] * x)),
    "float": (0.0, lambda h, x: (h * 0.5 + x, h + x)),
    "int": (0, lambda h, x: (h + x.sum(), x)),
    "double": (0.1, lambda h, x: (h + x.sum(), x)),
    "empty": (torch.zeros(0), lambda h, x: (h + x if h.numel() else x, x)),
    "dtype": (torch.ones(3, dtype=torch.int64), lambda h, x: (h * x, h)),
    "dataclass": (
        Outer(None, Inner(torch.ones(3).double())),
        lambda s, x: (Outer(x if s.h is None else s.h * x, Inner(s.doubled + x, s.inner.mode)), s.inner.c),
    ),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", CARRIES)
def test_a_carry_s_first_trip(kind, mode):
    (init, body), xs = CARRIES[kind], torch.randn(5, 3, dtype=torch.float64)
    ours, theirs = xs.to(DEVICE).requires_grad_(), xs.clone().requires_grad_()
    with mode():
        actual = hc.scan(body, hc._trees.map_tensors(lambda tensor: tensor.to(DEVICE), init), ours)
    expected = python_scan(body, init, theirs)
    assert type(actual[0]) is type(expected[0])
    actual, expected = hc._trees.leaves(actual), hc._trees.leaves(expected)
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(sum(v.sum() for v in out), x) for out, x in ((actual, ours), (expected, theirs))))


@pytest.mark.skipif(ON_XLA, reason="autocast of the CPU and CUDA")
@pytest.mark.parametrize("target", TARGETS)
def test_zeros_under_autocast(target):
    def run(m, xs):
        with torch.autocast(xs.device.type, torch.bfloat16):
            return m.ops.scan(lambda h, x: (m.cell(h + x).tanh(), None), xs.new_zeros(2, 4), xs)[0]

    compare(Fn(run, cell=nn.Linear(4, 4)), (torch.randn(5, 2, 4),), target)


def promoting(m, x, n):
    return m.ops.while_loop(lambda i, *_: i < n, lambda i, s, v: (i + 1, s + x.sum(), v * 0.5 + x), (0, 0, 0.0))


@pytest.mark.parametrize("target", TARGETS)
def test_a_number_in_a_while_loop_is_promoted(target):
    compare(Fn(promoting), (torch.randn(3, requires_grad=True), torch.tensor(3)), target, grad=True)


@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
def test_a_promoted_number_is_right_without_a_trip_in_an_exported_program():
    x = torch.randn(3)
    program = hc.export(Fn(promoting), (x, torch.tensor(3))).module()
    assert_same(program(x, torch.tensor(2))[1:], (2 * x.sum(), 1.5 * x))
    assert_same(program(x, torch.tensor(0))[1:], (torch.zeros(()), torch.zeros(3)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("steps", [2, 3])
def test_max_steps_counts_the_first_trip(mode, steps):
    x = torch.ones(3).to(DEVICE)
    with mode(), pytest.raises(hc.StepLimitError, match="max_steps=2") if steps == 2 else contextlib.nullcontext():
        assert hc.while_loop(lambda v: (v + x).sum() < 12, lambda v: v + x, (0,), max_steps=steps)[0].sum() == 9


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy, self.made = nn.LazyLinear(3), None

    def forward(self, x):
        if self.made is None:
            self.made = nn.Linear(x.shape[-1], 3).to(x.device)
        return self.made(x) + self.lazy(x)


@pytest.mark.skipif(ON_XLA, reason="torch_xla has no lazy parameters")
@pytest.mark.parametrize("compiles", [False, True])
def test_modules_that_the_first_step_creates(compiles):
    xs, results = torch.randn(5, 2, 4).to(DEVICE), []
    for is_plain in (True, False):
        torch.manual_seed(1)
        model = Fn(lambda m, xs: m.ops.map(m.late, xs), late=Late()).to(DEVICE)
        model.plain = is_plain
        with lowerings() as seen:
            ys = (model if is_plain else hc.compile(model) if compiles else hc.lowered()(model))(xs)
        results.append((ys, torch.autograd.grad(ys.sum(), list(model.parameters()))))
    assert_same(*results)
    assert [lowering.call.trips for lowering in seen] == [4]


def test_a_view_that_the_first_trip_keeps_stays_a_view():
    def keep(m, x):
        m.rows = m.table[:4] if m.rows is None else m.rows
        return x + m.rows

    model = Fn(lambda m, xs: m.ops.map(m.step, xs), step=Step(keep, rows=None)).to(DEVICE)
    with hc.lowered():
        model(torch.randn(3, 4, 3).to(DEVICE))
    model.step.table.fill_(7)
    assert model.step.rows.eq(7).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_while_loop_keeps_a_tensor_s_type(mode):
    with mode(), pytest.raises(hc.CarryError, match=r"before: None\s+after:  int64"):
        hc.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, i), (torch.tensor(0).to(DEVICE), None))


def test_a_type_that_changes_back_and_forth_is_refused_however_short_the_loop():
    def flip(m, x):
        m.h = x if m.h is None else None
        return x

    step = Step(flip, h=None).to(DEVICE)
    with hc.lowered(), pytest.raises(hc.StateError, match="h`"):
        hc.map(step, torch.randn(1, 4, 3).to(DEVICE))
    assert step.h is None and step.norm.num_batches_tracked == 0


NUMBERS = {
    "overflow": (lambda n, x: x + (n * 2**40) * 2**40 % 7, hc.HopCompatError, "62 bits"),
    "zero": (lambda n, x: x + 1 / (n - 2), ZeroDivisionError, "division by zero"),
    "negative power": (lambda n, x: x * 2**-n, hc.HopCompatError, "base a float"),
    "slice": (lambda n, x: x[n : n + 2].sum(), hc.HopCompatError, "outside its tensor"),
    "step": (lambda n, x: x[:: n + 1].sum(), hc.TraceError, "mask"),
    "list": (lambda n, x: [x, x, x, -x, x][n], hc.TraceError, "torch.stack"),
    "key": (lambda n, x: x * {2: 3}.get(n, 1), hc.TraceError, "a key"),
    "name": (lambda n, x: x * len(f"{n}"), hc.TraceError, "a string"),
}


def counting(function, xs):
    n = 0

    def body(x):
        nonlocal n
        n += 1
        return function(n, x)

    with hc.lowered():
        return hc.map(body, xs.to(DEVICE))


@pytest.mark.parametrize("kind", NUMBERS)
def test_a_number_is_never_silently_something_else(kind):
    function, error, message = NUMBERS[kind]
    with pytest.raises(error, match=message):
        counting(function, torch.randn(4, 3))


ADVISED = {
    "float": lambda n, x: x * (n * 1.0) + math.trunc(n / 2) + torch.tensor(n).exp() + 2.0**-n,
    "list": lambda n, x: torch.stack([x, x, x, -x, x])[n],
    "mask": lambda n, x: x * (torch.arange(len(x), device=x.device) < n),
    "window": lambda n, x: torch.cat([x, -x]).narrow(0, n, 2),
    "dtypes": lambda n, x: (
        x.long() * n,
        x.long() * (n / 2),
        x.sum() * (n / 2),
        x.bfloat16() * n,
        x.double() / (n / 7),
    ),
    "options": lambda n, x: (
        x.clamp(0, n / 4) + torch.add(x, x, alpha=n) + torch.full_like(x, n) + torch.where(x > 0, n, 0)
    ),
    "python": lambda n, x: x * (min(n, 2) + abs(1 - n) + (-n) // 3 + (-n) % 3 + round(n / 2) + isinstance(n, int)),
}


@pytest.mark.parametrize("kind", ADVISED)
def test_a_number_does_what_python_s_does(kind):
    xs, function = torch.randn(4, 3) * 3, ADVISED[kind]
    rows = [function(n, x) for n, x in enumerate(xs, 1)]
    assert_same(counting(function, xs), tuple(map(torch.stack, zip(*rows))) if kind == "dtypes" else torch.stack(rows))


def test_a_flag_that_goes_on_changing_cannot_be_tested_with_is():
    def flip(m, x):
        m.even = not m.even
        return x if m.even is True else -x

    with hc.lowered(), pytest.raises(hc.StateError, match="Test its truth"):
        hc.map(Step(flip, even=True).to(DEVICE), torch.randn(4, 4, 3).to(DEVICE))


def test_a_memo_by_type_is_no_side_effect_but_a_count_by_type_is():
    memo, seen, counts, x = {}, set(), {}, torch.zeros(()).to(DEVICE)

    def remembering(h):
        seen.add(type(h))
        return h + memo.setdefault(type(h), 1)

    def tallying(h):
        counts[type(h)] = counts.get(type(h), 0) + 1
        return h + counts[type(h)]

    with hc.lowered():
        assert hc.while_loop(lambda h: h < 3, remembering, (x,))[0] == 3
        with pytest.raises(hc.StateError, match="counts"):
            hc.while_loop(lambda h: h < 3, tallying, (x,))
    assert not counts


def test_explain_shows_a_first_trip():
    model = stateful(from_none).to(DEVICE)
    explanation = hc.explain(model, torch.randn(5, 4, 3).to(DEVICE))
    assert [site.operator for site in explanation.sites] == ["map's first trip", "map"]
    assert "It is peeled" in repr(explanation) and ".h`" in repr(explanation)
    assert model.step.h is None


@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
class TestExport:
    @pytest.mark.parametrize("function", [from_float, scratch, flag, counter, history], ids=name)
    def test_state_that_forward_resets(self, function):
        model, xs = stateful(function).to(DEVICE), torch.randn(6, 4, 3).to(DEVICE)
        twin, program = reference(model), hc.export(model, (xs,))
        assert any("scan" in str(node.target) or "while" in str(node.target) for node in program.graph.nodes)
        assert_same(attributes(model.step), attributes(twin.step))
        module = program.module()
        for _ in range(2):
            assert_same(module(xs), twin(xs))

    @pytest.mark.parametrize("function", [from_empty, decay], ids=name)
    def test_torch_s_own_export_warns_of_what_it_forgets(self, function):
        with pytest.warns(UserWarning) as caught:
            torch.export.export(stateful(function).to(DEVICE), (torch.randn(5, 4, 3).to(DEVICE),))
        assert any("The exported program forgets that" in str(warning.message) for warning in caught)

    def test_a_dynamic_length(self):
        class Net(Model):
            def __init__(self):
                super().__init__()
                self.step = Step(from_empty)

            def forward(self, xs):
                self.step.empty = torch.zeros_like(self.step.empty)
                return self.ops.map(self.step, xs)

        model = Net().to(DEVICE)
        twin, shapes = reference(model), [{0: torch.export.Dim("length")}]
        module = hc.export(model, (torch.randn(6, 4, 3).to(DEVICE),), dynamic_shapes=shapes).module()
        for length in (1, 2, 9):
            xs = torch.randn(length, 4, 3).to(DEVICE)
            assert_same(module(xs), twin(xs))

    def test_scratch_in_a_while_loop(self):
        model, xs = stateful(scratch, counted).to(DEVICE), torch.randn(6, 4, 3).to(DEVICE)
        twin, module = reference(model), hc.export(model, (xs, torch.tensor(3))).module()
        for trips in (5, 0):
            assert_same(module(xs, torch.tensor(trips)), twin(xs, torch.tensor(trips)))

    @pytest.mark.parametrize("function", [from_none, from_float, from_empty, flag, toggle, decay], ids=name)
    def test_state_that_lives_on_is_refused(self, function):
        model = stateful(function, lambda m, xs: m.ops.map(m.step, xs)).to(DEVICE)
        with pytest.raises(hc.StateError, match=r"no buffer|another type"):
            hc.export(model, (torch.randn(5, 4, 3).to(DEVICE),))
