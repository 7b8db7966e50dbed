"""A new program is compared with Python: planted faults are caught, rounding is not, and nothing is left changed."""

import contextlib
import copy
import functools
import logging.handlers
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from harness import DEVICE, ON_XLA, STOCK_DEVICE, assert_same, lowerings, state
from torch import nn
from torch.fx.node import map_aggregate

import hopcompat as hc
from hopcompat import _context
from hopcompat._backends.cpp.rules import pointwise, reductions
from hopcompat._interop import export_validation
from hopcompat._ir.records import Size
from hopcompat._program import cache, stage, validation
from hopcompat._program.validation import code, sandbox
from hopcompat._roll import slices
from hopcompat._state.snapshot import Snapshot
from hopcompat._trace.numbers import Number
from hopcompat._trace.variables import Role, Trace

aten = torch.ops.aten

validated = pytest.mark.skipif(ON_XLA, reason="real trips on XLA would each need a compilation")
in_cpp = pytest.mark.skipif(DEVICE != "cpu", reason="C++ is the CPU's back end")


@pytest.fixture(autouse=True)
def _patient():
    """A slow machine must not cut a comparison short."""
    torch._dynamo.reset()
    with mock.patch.object(validation, "_LEAST_SECONDS", 10), torch.no_grad():
        yield


def randn(*shape, dtype=None):
    return torch.randn(shape).to(DEVICE, dtype)


def compiled(function):
    """With programs of its own."""
    return hc.compile(lambda *args: function(*args))


@contextlib.contextmanager
def completed(owner=validation, name="compare_trips"):
    """A list with an item for each comparison that ran to its end."""
    ends, original = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: ends.append(original(*args, **kwargs))):
        yield ends


# Faults in the tracer


def in_graphs(edit):
    """`edit` is given each node of each traced graph."""
    original = Trace.forward

    def forward(*args):
        graph = original(*args)
        for node in graph.nodes:
            edit(node)
        return graph

    return mock.patch.object(Trace, "forward", forward)


def recording(right, wrong):
    return in_graphs(lambda node: setattr(node, "target", wrong if node.target is right else node.target))


def in_captures(edit):
    original = stage._Cutter.program
    return mock.patch.object(stage._Cutter, "program", lambda self: edit(self._captured) or original(self))


def losing_writes(captured):
    for trace in captured.traces:
        for variable in [variable for variable in trace.written if variable.role is Role.CAPTURED]:
            del trace.written[variable], trace.outputs[variable]


def swapping_carries(captured):
    outputs, (a, b) = captured.traces[0].outputs, captured.carries
    outputs[a], outputs[b] = outputs[b], outputs[a]


def wrong_bias(node):
    if node.target is aten.addmm.default:
        node.update_kwarg("beta", 2)


def wrong_momentum(node):
    if "batch_norm" in str(node.target):
        node.args = tuple(0.9 if isinstance(value, float) and value == 0.1 else value for value in node.args)


def missing_assignments():
    restore, original = Snapshot.restore, cache.stage

    def blind(*args, **kwargs):
        with mock.patch.object(Snapshot, "restore", lambda self: restore(self)[:0]):
            return original(*args, **kwargs)

    return mock.patch.object(cache, "stage", blind)


class Loops(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.BatchNorm1d(4), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.register_buffer("total", torch.zeros(3, 4))
        self.steps = 0

    def subtracts(self, xs):
        return hc.scan(lambda h, x: ((h - x).tanh(), None), xs[0] * 2, xs)[0]

    def outputs(self, xs):
        return hc.map(lambda x: {"wave": x.sin()}, xs)["wave"]

    def counts(self, xs):
        return hc.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * 2), (0, xs[0]))[1]

    def settles(self, xs):
        return hc.while_loop(lambda i, h: i < 500, lambda i, h: (i + 1, h.maximum(xs[1]) * 0.99), (0, xs[0]))[1]

    def sums(self, xs):
        return hc.scan(lambda h, x: (h + x.sum(0), None), xs[0, 0], xs)[0]

    def writes(self, xs):
        return hc.map(lambda x: self.total.add_(x) * 2, xs)

    def assigns(self, xs):
        def step(x):
            self.steps += 1
            return x * 2

        return hc.map(step, xs)

    def normalizes(self, xs):
        return hc.map(lambda x: self.norm(x), xs)

    def chooses(self, xs):
        return hc.cond(xs.sum() > 0, torch.sin, torch.cos, (xs,))

    def stacks(self, xs):
        return hc.scan_layers(self.layers, xs[0])

    def both(self, xs):
        return hc.scan(lambda s, x: ((s[0] + x, s[1] * x), None), (xs[0], xs[1]), xs)[0]


def cpp_rule(name, formula):
    return mock.patch.dict(pointwise._ARITHMETIC, {name: formula})


TRACER_FAULTS = {
    "operator": (recording(aten.sub.Tensor, aten.add.Tensor), Loops.subtracts, "on trip 1, in `h`"),
    "output": (recording(aten.sin.default, aten.cos.default), Loops.outputs, r"in `y\[.wave.\]`"),
    "end": (recording(aten.lt.Scalar, aten.le.Scalar), Loops.counts, "on trip 2, in the end of the loop"),
    "write": (in_captures(losing_writes), Loops.writes, "only Python writes to `self.total`"),
    "hidden_write": (in_captures(losing_writes), Loops.normalizes, "only Python writes to `self.norm"),
    "assignment": (missing_assignments(), Loops.assigns, "only Python changes `self.steps`"),
    "statistics": (in_graphs(wrong_momentum), Loops.normalizes, "in `self.norm.running_"),
    "carries": (in_captures(swapping_carries), Loops.both, r"in `s\[0\]`"),
    "layers": (in_graphs(wrong_bias), Loops.stacks, "`scan_layers`.* in `x`"),
    "branches": (in_captures(lambda captured: captured.traces.reverse()), Loops.chooses, "in branch ., in `result`"),
}
CPP_FAULTS = {
    "function": (cpp_rule("tanh", "sin({0})"), Loops.subtracts, "compiled for `scan`.* in `h`"),
    "operands": (cpp_rule("sub", "{1} - {2} * {0}"), Loops.subtracts, "compiled for `scan`.* in `h`"),
    "long_while": (cpp_rule("maximum", "minimum({0}, {1})"), Loops.settles, "compiled for `while_loop`.* in `h`"),
    "reduction": (mock.patch.object(reductions, "SUM", reductions.MAXIMUM), Loops.sums, "compiled.* in `h`"),
    "branch": (cpp_rule("sin", "cos({0})"), lambda self, xs: self.chooses(xs.abs()), "compiled for `cond`"),
}


def assert_caught(fault, loop, message):
    model, xs = Loops().to(DEVICE), randn(8, 3, 4)
    before = copy.deepcopy(state(model))
    with fault, pytest.raises(hc.TraceError, match=message):
        compiled(loop)(model, xs)
    assert_same(state(model), before)
    assert model.steps == 0


@validated
@pytest.mark.parametrize("name", TRACER_FAULTS)
def test_a_fault_in_the_tracer_is_caught(name):
    assert_caught(*TRACER_FAULTS[name])


@in_cpp
@pytest.mark.parametrize("name", CPP_FAULTS)
def test_a_fault_in_a_cpp_rule_is_caught(name):
    assert_caught(*CPP_FAULTS[name])


@in_cpp
def test_code_for_one_length_is_caught_by_its_first_rows():
    with cpp_rule("sin", "cos({0})"), pytest.raises(hc.TraceError, match=r"compiled for `map`.* in its output"):
        hc.compile(lambda xs: hc.map(torch.sin, xs), dynamic=False)(randn(8, 3))


@validated
def test_the_switch_leaves_the_tracer_alone():
    model, xs = Loops(), randn(8, 3, 4)
    with recording(aten.sin.default, aten.cos.default), _context.setting(validates=False):
        assert_same(compiled(Loops.outputs)(model, xs), xs.cos())


def wraps_around(xs):
    h = xs[0]
    for t in range(len(xs)):
        h = h + (t - 5) % 3
    return h


def collects(xs):
    out = []
    for t in range(len(xs) - 1):
        if xs[t].sum() < 100:
            out.append(xs[t] * 2)
    return torch.stack(out)


def halves(xs):
    h = xs[0].abs() + 8
    while h.max() > 1:
        h = h - 0.5
    return h


def shifted_rows():
    original = slices.Rows
    return mock.patch.object(slices, "Rows", lambda packed, *rest: original(packed.map(lambda t: t.roll(1, 0)), *rest))


def c_remainder():
    return mock.patch.object(Number, "__mod__", lambda self, other: Number(self.tensor.fmod(other), self.name))


@validated
@pytest.mark.parametrize(
    ("fault", "loop", "name"),
    [
        (c_remainder, wraps_around, "`h`"),
        (shifted_rows, collects, r"`out\[-1\]`"),
        (lambda: recording(aten.sub.Tensor, aten.add.Tensor), halves, "h"),
    ],
    ids=["number", "rows", "while"],
)
def test_a_rolled_loop_that_differs_stays_python_with_one_warning(fault, loop, name):
    xs, function = randn(8, 3), compiled(hc.roll(loop))
    with fault(), pytest.warns(UserWarning, match=f"(?s)stays a Python loop.*differs from Python.*{name}") as seen:
        results = [function(xs), function(xs)]
    assert len(seen) == 1
    assert_same(results, [loop(xs)] * 2)


@validated
def test_a_size_that_was_taken_for_a_constant_is_caught_at_the_next_size():
    def baked(node):
        if node.target is aten.div.Tensor:
            node.args = map_aggregate(node.args, lambda a: a.value.node.hint if isinstance(a, Size) else a)

    def loop(xs):
        return hc.map(lambda x: x / x.shape[0], xs)

    function = compiled(loop)
    with in_graphs(baked), lowerings() as seen:
        for width, traces in ((2, 1), (3, 2), (5, 3)):
            xs = randn(4, width)
            assert_same(function(xs), xs / width)
            assert len(seen) == traces


@validated
def test_it_runs_once_and_once_more_at_another_size():
    function = compiled(functools.partial(Loops.subtracts, None))
    with completed() as ends:
        for length, count in ((8, 1), (8, 1), (9, 2), (10, 2), (8, 2)):
            function(randn(length, 3))
            assert len(ends) == count


# No false alarm


def spikes(v, x):
    """Half of the neurons stand within a rounding error of the threshold."""
    v = (v.exp() * 3).log() - torch.full_like(v, 3).log()
    fired = (v.tanh() > x.tanh()).to(v.dtype)
    return x + 0 * fired, fired


def chaos(h, x):
    h = (1e6 * h.sin() + x).sin()
    return h, h


def dropout(h, x):
    return nn.functional.dropout(h, 0.5) + x, x.cos()


def cancels(h, x):
    return (h @ x.mT @ x * 1e3).tanh(), (h.exp() * 1e4).sum() - (h.exp() * 1e4).flip(0).sum()


def leaves_gaps(h, x):
    y = torch.empty_like(x)
    y[0] = x[0]
    return h + x, y


@pytest.mark.parametrize(
    ("step", "dtype"),
    [*((step, None) for step in (spikes, chaos, dropout, cancels, leaves_gaps)), (cancels, torch.bfloat16)],
)
def test_rounding_and_draws_raise_no_alarm(step, dtype):
    xs = randn(1, 16, 64, dtype=dtype).repeat(12, 1, 1)
    with completed() as trips, completed(code.Checked, "_compare") as runs:
        compiled(lambda xs: hc.scan(step, xs[0].clone(), xs))(xs)
    assert len(trips) == len(runs) == (not ON_XLA)


@in_cpp
def test_a_short_run_leaves_a_hoisted_loop_whole():
    def loop(x):
        def step(i, h):
            return i + 1, h + hc.while_loop(lambda v: v.sum() < 100, lambda v: v * 2, (x,))[0]

        return hc.while_loop(lambda i, h: i < 5, step, (0, x * 0))[1]

    with completed(code.Checked, "_compare") as runs:
        assert_same(compiled(loop)(torch.ones(2)), torch.full((2,), 320.0))
    assert runs


@validated
def test_a_fault_beside_a_draw_is_caught():
    with recording(aten.cos.default, aten.sin.default), pytest.raises(hc.TraceError, match="in `y`"):
        compiled(lambda xs: hc.scan(dropout, xs[0].clone(), xs))(randn(8, 3))


# No mark


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.calls = nn.Linear(4, 4), nn.BatchNorm1d(4), 0
        self.register_buffer("trace", torch.zeros(3, 4))

    def forward(self, xs):
        def step(h, x):
            print("printed", file=sys.__stderr__)
            sys.stdout.write("written")
            logging.getLogger("body").warning("logged")
            warnings.warn("warned", stacklevel=1)
            self.calls += 1
            h = nn.functional.dropout(self.norm(self.linear(h + x)))
            self.trace.add_(h.detach())
            return h, h

        return hc.scan(step, xs[0], xs)[1]


@validated
def test_a_call_does_the_same_with_and_without_validation(capfd):
    model, xs, outcomes = Noisy().to(DEVICE), randn(8, 3, 4), []
    for validates in (False, True):
        twin = copy.deepcopy(model)
        torch.manual_seed(1)
        logging.getLogger("body").handlers = [log := logging.handlers.BufferingHandler(100)]
        with _context.setting(validates=validates), completed() as ends, torch.enable_grad():
            with pytest.warns(UserWarning, match="warned") as seen:
                ys = hc.compile(twin)(xs)
            ys.square().sum().backward()
        assert len(ends) == validates
        versions = [tensor._version for tensor in (*twin.buffers(), *twin.parameters())]
        heard = tuple(capfd.readouterr()), len(log.buffer), len(seen)
        outcomes.append((ys, state(twin), twin.linear.weight.grad, twin.calls, versions, randn(3), heard))
    assert_same(*outcomes)


@validated
def test_a_function_s_cache_keeps_nothing_of_a_real_trip():
    @functools.cache
    def doubled():
        return weight * 2

    weight = randn(3).requires_grad_()
    with torch.enable_grad(), completed() as ends:
        compiled(lambda x: hc.cond(x.sum() > 0, lambda: x * doubled(), lambda: x * 1))(torch.ones(3, device=DEVICE))
        doubled().sum().backward()
    assert ends
    assert_same(weight.grad, torch.full((3,), 2.0))


def test_another_thread_is_heard(capsys):
    with sandbox.muted():
        print("own")
        (thread := threading.Thread(target=print, args=("other",))).start()
        thread.join()
    assert capsys.readouterr().out == "other\n"


@in_cpp
def test_a_custom_operator_runs_once_a_trip():
    calls = []

    @torch.library.custom_op("validation::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + 1

    counted.register_fake(torch.empty_like)
    xs = randn(8, 3)
    assert_same(compiled(lambda xs: hc.map(lambda x: torch.ops.validation.counted(x), xs))(xs), xs + 1)
    assert len(calls) == 8


@validated
def test_a_slow_trip_is_cut_short():
    def loop(xs):
        return hc.map(lambda x: hc.fori_loop(0, 20_000, lambda _, h: h + 1, x), xs)

    with mock.patch.object(validation, "time_for", lambda _: 0.05), completed() as ends:
        assert_same(compiled(loop)(torch.zeros(4, 2, device=DEVICE)), torch.full((4, 2), 20_000.0))
    assert not ends


# Export


class Exported(Loops):
    def __init__(self, loop):
        super().__init__()
        self.loop = loop

    def forward(self, xs):
        return self.loop(self, xs)


@pytest.mark.parametrize(("name", "message"), [("operator", "in `output`"), ("statistics", "in `self.norm.running_")])
def test_export_catches_a_fault(name, message):
    fault, loop, _ = TRACER_FAULTS[name]
    with fault, pytest.raises(hc.TraceError, match=f"exported program differs.*{message}"):
        hc.export(Exported(loop).to(STOCK_DEVICE), (torch.randn(8, 3, 4, device=STOCK_DEVICE),))


def test_export_changes_neither_the_model_nor_the_program():
    def loop(self, xs):
        return nn.functional.dropout(self.normalizes(xs)), hc.scan(chaos, xs[0], xs.add_(1))[1]

    model, xs = Exported(loop).to(STOCK_DEVICE), torch.randn(8, 3, 4, device=STOCK_DEVICE)
    before = copy.deepcopy((state(model), xs, torch.get_rng_state()))
    with completed(export_validation._Example, "compare") as ends:
        program = hc.export(model, (xs,))
    assert ends
    assert_same((state(model), xs, torch.get_rng_state()), before)
    assert_same(state(program.module()), before[0])
