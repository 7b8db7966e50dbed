"""What `roll` returns, and how far it reaches."""

import copy
import dataclasses
import functools
import io
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, compiled_runs, lowerings, state, to
from roll_harness import LOWERED, compare, prepared, stock_loops
from torch import nn
from torch.utils.checkpoint import checkpoint

import hopcompat as hc

off_xla = pytest.mark.skipif(ON_XLA, reason="it is about the CPU's paths")
SCALE = 0.5


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell, self.head = nn.BatchNorm1d(3), nn.GRUCell(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        h, outputs = None, []
        for t in range(x.size(1)):
            h = self.cell(self.norm(x[:, t]), h)
            outputs.append(self.head(h))
        return torch.stack(outputs, dim=1)

    def total(self, x):
        return sum(self.head.bias * x[0, t] for t in range(x.size(1)))


def inputs(steps=5):
    return (torch.randn(4, steps, 3, requires_grad=True),)


def smooth(x, *, rate=0.5):
    h = x[:, 0]
    for row in x.unbind(1):
        h = rate * h + row * SCALE
    return x + h[:, None]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Child(Tagger):
    __gain = 2.0

    @torch.enable_grad()
    @logged
    def forward(self, x):
        for _ in range(3):
            x = super().forward(x) * self.__gain
        return functools.partial(smooth, rate=0.25)(x)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(nn.Linear(3, 3), nn.Sequential(Child()))
        self.stack[1][0].register_forward_pre_hook(lambda module, args: (args[0] * type(module).__name__.count("h"),))
        self.stack[1].register_forward_hook(lambda module, args, output: smooth(output))

    def forward(self, x):
        return self.stack(x)


def test_it_reaches_submodules_hooks_bases_and_helpers():
    lines = {lowering.line for lowering in compare(Deep(), [inputs()])}
    assert len(lines) == 3


def test_torchs_own_loops_are_left_alone():
    assert not compare(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), [inputs()])


def test_it_shares_everything_and_changes_nothing():
    model = Tagger()
    members, attributes = dict(vars(Tagger)), dict(vars(model))
    rolled = hc.roll(model)
    with hc.lowered():
        rolled(*inputs())
    assert dict(vars(Tagger)) == members and vars(model) == attributes and type(model) is Tagger
    assert isinstance(rolled, Tagger) and list(rolled.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(rolled.parameters(), model.parameters(), strict=True))
    assert model.norm.num_batches_tracked == 5
    assert not model.eval().training and not rolled.training
    assert rolled.double() is rolled and model.head.weight.dtype == torch.float64
    with hc.lowered(), lowerings() as seen:
        model(inputs()[0].double())
    assert not seen


def test_a_registry_of_subclasses_is_not_told():
    class Registered(Tagger):
        def __init_subclass__(cls):
            raise AssertionError

    assert compare(Registered(), [inputs()])


def test_other_methods_and_a_replaced_forward_roll():
    model = Tagger()
    with hc.lowered(), lowerings() as seen:
        hc.roll(model).total(*inputs())
        hc.roll(model.total)(*inputs())
        model.forward = smooth
        hc.roll(model)(*inputs())
    assert len(seen) == 3


@off_xla
def test_plain_eager_mode_runs_the_original_code():
    @hc.roll(strict=True)
    def where(x):
        for _ in x:
            code = sys._getframe().f_code
        return code

    assert where(torch.ones(3)) is where.__wrapped__.__code__


def saved(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved])
def test_a_copy_is_rolled_and_apart(clone):
    model = Tagger()
    twin, args = clone(hc.roll(model, strict=True)), inputs()
    with hc.lowered(), lowerings() as seen:
        actual = twin(*args)
    assert seen and model.norm.num_batches_tracked == 0
    assert_same(actual, model(*args))
    assert_same(state(twin), state(model))


@dataclasses.dataclass
class Belief:
    mean: torch.Tensor
    count: int


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.memory, self.calls = nn.LazyLinear(3), None, 0

    def forward(self, x):
        belief = Belief(x[:, 0], 0)
        for row in x.unbind(1):
            self.memory = row.detach() if self.memory is None else self.memory * 0.5 + row.detach()
            self.calls += 1
            belief = Belief(belief.mean.tanh() + self.memory * self.calls, belief.count + 1)
        return belief.mean, belief.count, self.calls


def test_attributes_and_dataclasses():
    model = Stateful()
    del model.layer
    assert compare(model, [inputs(), inputs()])


class Saving(Tagger):
    def forward(self, x):
        return checkpoint(smooth, x, use_reentrant=False) + hc.map(smooth, x[None])[0]


@off_xla
@pytest.mark.parametrize("target", [LOWERED, "compiled"])
def test_it_reaches_through_checkpoint_and_operators(target):
    labels = [lowering.call.label for lowering in compare(Saving(), [inputs()], target)]
    assert labels.count("scan") >= 2


@off_xla
def test_warm_calls_of_any_length_trace_nothing():
    model = Tagger()
    twin, fast = copy.deepcopy(model), prepared(model, "compiled")
    with compiled_runs() as ran:
        assert_same(fast(*(args := inputs(5))), twin(*args))
        with lowerings() as seen:
            for steps in (5, 9, 3, 70):
                assert_same(fast(*(args := inputs(steps))), twin(*args))
    assert not seen and len(ran) == 5
    with lowerings() as seen:
        model.eval(), twin.eval()
        assert_same(fast(*args), twin(*args))
    assert seen


def starting_from(first):
    def function(x):
        h, total, ys = None, 0, []
        for row in x.unbind(1):
            h = (first(row) if h is None else h).sin() + row
            total += h
            ys.append(h)
        return torch.stack(ys), total

    return function


@off_xla
@pytest.mark.parametrize(
    ("first", "length"), [(torch.zeros_like, 5), pytest.param(torch.clone, 4, marks=pytest.mark.full)]
)
def test_no_trip_runs_apart_where_none_means_zeros(first, length):
    calls = [inputs(), inputs(), (torch.randn(2, 5, 3, requires_grad=True),)]
    loops = compare(starting_from(first), calls, "compiled")
    assert {loop.call.trips for loop in loops} == {length}


@off_xla
def test_a_kept_program_sees_that_none_no_longer_means_zeros():
    makers = [torch.zeros_like]
    function = starting_from(lambda row: makers[0](row))
    fast, args = prepared(function, "compiled"), inputs()
    for maker in (torch.zeros_like, torch.ones_like):
        makers[0] = maker
        assert_same(fast(*args), function(*args))


@off_xla
def test_a_kept_program_sees_what_a_helper_reads(monkeypatch):
    def scaled(gain):
        def helper(row, offset=0.0):
            return row * gain[0] * SCALE + offset

        return helper

    def function(x):
        return torch.stack([helper(row) for row in x])

    helper, x = scaled(gain := [2.0]), torch.randn(4, 3)
    fast = prepared(function, "compiled")
    changes = [
        lambda: None,
        lambda: gain.__setitem__(0, 3.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 4.0),
        lambda: setattr(helper, "__defaults__", (1.0,)),
    ]
    for change in changes:
        change()
        assert_same(fast(x), function(x))


@off_xla
def test_a_kept_program_sees_a_new_hook_and_a_new_forward(monkeypatch):
    class Inner(nn.Module):
        def forward(self, x):
            return x * 2

    model = Tagger().eval()
    model.head = Inner()
    fast, args = prepared(model, "compiled"), inputs()
    changes = [
        lambda: None,
        lambda: model.head.register_forward_hook(lambda module, args, output: output + 1),
        lambda: monkeypatch.setattr(Inner, "forward", lambda self, x: x * 3),
    ]
    for change in changes:
        change()
        assert_same(fast(*args), model(*args))


@off_xla
def test_torch_compile_says_that_it_compiles_no_rolled_loop():
    model, args = Tagger().eval(), inputs()
    torch._dynamo.reset()
    with pytest.warns(UserWarning, match="runs uncompiled.*hopcompat.compile"):
        assert_same(torch.compile(hc.roll(model), backend="aot_eager")(*args), model(*args))


@off_xla
def test_a_submodule_outside_the_loops_can_be_compiled():
    class Encoder(nn.Module):
        def forward(self, x):
            return x.sin() * 2

    model, graphs, args = nn.Sequential(Encoder(), Tagger()).eval(), [], inputs()
    expected = model(*args)
    model[0].compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert_same(prepared(model, "compiled")(*args), expected)
    assert graphs


@off_xla
def test_threads():
    rolled, results, x = hc.lowered()(hc.roll(smooth)), {}, inputs()[0]

    def work(rate):
        with hc.lowered():
            results[rate] = hc.roll(smooth)(x, rate=rate)

    threads = [threading.Thread(target=work, args=(rate,)) for rate in (0.1, 0.2, 0.3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_same(dict(sorted(results.items())), {rate: rolled(x, rate=rate) for rate in (0.1, 0.2, 0.3)})


@off_xla
def test_export_under_no_grad_keeps_nested_graphs():
    class Frozen(nn.Module):
        @torch.no_grad()
        def forward(self, x):
            for _ in range(9):
                x = x * 2
                if x.abs().sum() > 400:
                    break
            return x

    args = to(inputs(), "cpu")
    program = hc.export(hc.roll(Frozen()), args)
    assert stock_loops(program) == ["while_loop"]
    assert_same(program.module()(*args), Frozen()(*args))


def test_explain_lists_every_loop():
    def function(x):
        for layer in [torch.tanh]:
            x = layer(x)
        for t in range(5):
            x = x + x[:, :: t + 1].sum()
        ys = []
        while x.sum() < 9:
            x = x + 1
        for row in x:
            last = row.exp()
            ys.append(last)
        return last, torch.stack(ys)

    explanation, first = hc.explain(hc.roll(function), *to(inputs(), DEVICE)), function.__code__.co_firstlineno
    assert [(loop.kind, loop.line, loop.operator) for loop in explanation.loops] == [
        ("for", f"{__file__}:{first + 1}", None),
        ("for", f"{__file__}:{first + 3}", None),
        ("while", f"{__file__}:{first + 6}", "while_loop"),
        ("for", f"{__file__}:{first + 8}", "scan"),
    ]
    assert "over a list" in str(explanation) and "slice" in explanation.loops[1].detail
    assert [site.operator for site in explanation.sites] == ["while_loop", "scan"]


def test_bad_arguments():
    for bad, message in [(3, "must be a function"), (Tagger, "is a class"), (hc.compile(Tagger()), "Roll it first")]:
        with pytest.raises(hc.ArgumentError, match=message):
            hc.roll(bad)


@off_xla
def test_the_converter_is_imported_on_first_use():
    code = "import sys, hopcompat; assert not [name for name in sys.modules if name.startswith('malt')]"
    subprocess.run([sys.executable, "-c", code], check=True)
