"""The programs that `hopcompat.compile` keeps: never stale, traced seldom, and freed."""

import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import io
import logging
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plain
import pytest
import torch
from cases import STATE, crossed
from harness import (
    DEVICE,
    ON_XLA,
    STOCK_DEVICE,
    Fn,
    assert_same,
    compiled_runs,
    gradients,
    lowerings,
    reference,
    state,
    to,
    uncompiled,
)
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.checkpoint import checkpoint

import hopcompat as hc
from hopcompat._backends import compilers
from hopcompat._program import cache

GAIN, TABLE = 1.0, torch.ones(3)


@pytest.fixture
def quick(monkeypatch):
    """Guards are the same whatever runs the graphs, so most of these tests need no C++."""
    monkeypatch.setattr(compilers.Fastest, "__call__", lambda self, *args: compilers.interpreted(*args))


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Helper:
    def __init__(self):
        self.rate, self.on, self.mode, self.table = 0.5, True, Mode.ADD, torch.ones(3)
        self.options, self.weights, self.slotted = {"power": 1}, np.ones(3), Slotted()

    def apply(self, h, shift=0.0):
        h = h * self.rate + self.table.to(h) if self.mode is Mode.ADD else h - self.table.to(h)
        h = h * torch.tensor(self.weights).to(h) * self.slotted.rate + shift
        return h ** self.options["power"] if self.on else h


class Net(nn.Module):
    slope, offset = 1.0, torch.zeros(3)

    def __init__(self, momentum):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.norm, self.more = nn.BatchNorm1d(3, momentum=momentum), nn.Sequential(nn.Identity())
        self.scale, self.flag, self.table, self.helper = 1.0, False, torch.zeros(3), Helper()
        self.activation, self.steps_so_far = torch.tanh, 0

    def step(self, h, x):
        h = self.norm(self.first(h + x).sin()).to(x.dtype) * self.scale * self.slope * GAIN + self.table.to(x)
        h = self.more(self.second(self.helper.apply(h.sin() if self.flag else h).to(x.dtype))).to(x.dtype)
        h = self.activation(h + self.offset.to(x) * TABLE.to(x))
        return h, h

    def forward(self, ops, xs):
        return ops.scan(self.step, torch.zeros_like(xs[0]), xs)[1]


def attribute(path, value):
    def change(model, patch):
        *parents, name = path.split(".")
        setattr(
            functools.reduce(getattr, parents, model), name, value() if isinstance(value, types.LambdaType) else value
        )

    return change


def seeded(make):
    return lambda: (torch.manual_seed(1), make())[1]


def doubling(module, args, output):
    return output * 2


CHANGES = {
    "eval": lambda m, patch: m.eval(),
    "one layer's mode": lambda m, patch: m.norm.eval(),
    "changed weight": lambda m, patch: m.first.weight.data.mul_(-2),
    "replaced weight": attribute("first.weight", lambda: nn.Parameter(torch.eye(3))),
    "tied weight": lambda m, patch: setattr(m.second, "weight", m.first.weight),
    "frozen weight": lambda m, patch: m.first.requires_grad_(False),
    "removed bias": attribute("second.bias", None),
    "replaced submodule": attribute("second", seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.ReLU()))),
    "submodule of the same kind": attribute("second", seeded(lambda: nn.Linear(3, 3))),
    "shared submodule": lambda m, patch: setattr(m, "second", m.first),
    "appended submodule": lambda m, patch: m.more.append(nn.Softplus()),
    "float on a module": attribute("scale", 3.0),
    "float on torch's module": attribute("norm.eps", 0.5),
    "flag on a module": attribute("flag", True),
    "tensor on a module": attribute("table", lambda: torch.ones(3)),
    "tensor of another shape": attribute("table", lambda: torch.ones(1, 1)),
    "function on a module": attribute("activation", torch.sin),
    "attribute over the class's": attribute("slope", 2.0),
    "forward of one layer": lambda m, patch: setattr(m.second, "forward", torch.cos),
    "float on a helper": attribute("helper.rate", 2.0),
    "flag on a helper": lambda m, patch: vars(m.helper).update(on=False, options={"power": 2}),
    "enum on a helper": attribute("helper.mode", Mode.SUBTRACT),
    "tensor on a helper": attribute("helper.table", lambda: torch.arange(3.0)),
    "item of a dict": lambda m, patch: m.helper.options.update(power=2),
    "item of an array": lambda m, patch: m.helper.weights.fill(3),
    "slot": attribute("helper.slotted.rate", 4.0),
    "default argument": lambda m, patch: patch.setattr(Helper.apply, "__defaults__", (1.0,)),
    "float on a class": lambda m, patch: patch.setattr(Net, "slope", 2.0),
    "tensor on a class": lambda m, patch: patch.setattr(Net, "offset", torch.ones(3).float()),
    "method of a class": lambda m, patch: patch.setattr(Helper, "apply", lambda self, h: -h),
    "method of torch's class": lambda m, patch: patch.setattr(nn.Identity, "forward", lambda self, h: -h),
    "global float": lambda m, patch: patch.setitem(globals(), "GAIN", 2.0),
    "global tensor": lambda m, patch: [
        patch.setitem(globals(), "TABLE", torch.arange(3.0).float()),
        patch.setattr(Net, "offset", torch.ones(3).float()),
    ],
    "hook": lambda m, patch: m.second.register_forward_hook(doubling),
    "pre-hook": lambda m, patch: m.second.register_forward_pre_hook(lambda module, args: -args[0]),
    "global hook": lambda m, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda module, args, y: y * 2 if type(module) is nn.Linear else y
    ),
    "dtype": lambda m, patch: m.float(),
    "parametrization": lambda m, patch: nn.utils.parametrize.register_parametrization(m.second, "weight", nn.Tanh()),
}
SAME_PROGRAM = ("changed weight", "replaced weight", "submodule of the same kind", "tensor on a module")
SAME_PROGRAM += ("tensor on a helper", "tensor on a class", "global tensor")


def agree(function, model, twin, xs):
    ours, theirs = to(xs, DEVICE), to(xs, "cpu")
    model.zero_grad(), twin.zero_grad()
    actual, expected = function(hc, ours), twin(plain, theirs)
    assert actual.requires_grad == expected.requires_grad and actual.dtype == expected.dtype
    if expected.requires_grad:
        actual.square().sum().backward(), expected.square().sum().backward()
    assert_same((actual, state(model), gradients(model, ours)), (expected, state(twin), gradients(twin, theirs)))


def pair(momentum):
    twin = Net(momentum)
    model = copy.deepcopy(twin).to(DEVICE)
    return hc.compile(model.forward), model, twin


def changes():
    for number, name in enumerate(CHANGES):
        for momentum in (0.1, None):  # Dynamo can read the body, and cannot.
            wanted = (number % 2 == (momentum is None)) and (not ON_XLA or number % 12 == 0)
            yield pytest.param(name, momentum, marks=[pytest.mark.full] * (not wanted))


@pytest.mark.usefixtures("quick", "float64")
@pytest.mark.parametrize(("name", "momentum"), list(changes()))
def test_a_change_between_calls_is_seen(name, momentum, monkeypatch):
    function, model, twin = pair(momentum)
    with lowerings() as seen:
        for _ in range(2):
            agree(function, model, twin, torch.randn(3, 4, 3))
        assert len(seen) == 1
        CHANGES[name](model, monkeypatch), CHANGES[name](twin, monkeypatch)
        model.to(DEVICE)
        for is_traced in (name not in SAME_PROGRAM, False):
            seen.clear()
            agree(function, model, twin, torch.randn(3, 4, 3).to(twin.first.weight.dtype))
            assert bool(seen) == is_traced


@pytest.mark.usefixtures("quick", "float64")
@pytest.mark.parametrize("momentum", [0.1, None])
def test_modes_shapes_and_layouts_between_calls(momentum):
    function, model, twin = pair(momentum)
    modes = [contextlib.nullcontext, torch.no_grad] + [torch.inference_mode] * (not ON_XLA)
    inputs = [torch.randn(3, 4, 3), torch.randn(3, 4, 3, requires_grad=True), torch.randn(3, 3, 4).transpose(1, 2)]
    inputs += [torch.randn(1, 4, 3), torch.randn(5, 2, 3)]
    for mode, xs in [*((mode, inputs[0]) for mode in modes), *((modes[0], xs) for xs in inputs)]:
        with mode():
            agree(function, model, twin, xs)


@pytest.mark.usefixtures("quick")
def test_autocast_and_the_device_between_calls():
    def run(ops, w, xs):
        return ops.map(lambda x: x @ w, xs)

    function, w, xs = hc.compile(run), torch.randn(3, 3), torch.randn(2, 4, 3)
    for device in ("cpu", DEVICE, "cpu"):
        for enabled in (False, True, False):
            with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
                args = w.to(device), xs.to(device)
                actual = function(hc, *args)
                assert_same(actual, run(plain, *args))
                assert actual.device.type == device


@pytest.mark.usefixtures("quick")
def test_tensors_that_come_to_share_memory():
    def run(ops, a, b, x):
        return ops.fori_loop(0, 2, lambda i, h: h + a.add_(1) * b, x)

    function, x = hc.compile(run), torch.ones(2)
    for build in (lambda t: (t[:2].clone(), t[2:].clone()), lambda t: (t[:2], t[2:]), lambda t: (t[:2],) * 2):
        ours, theirs = torch.arange(4.0), torch.arange(4.0)
        assert_same((function(hc, *build(ours), x), ours), (run(plain, *build(theirs), x), theirs))
    with pytest.raises(hc.StateError, match="overlaps"):
        function(hc, ours[:2], ours[1:3], x)


@pytest.mark.usefixtures("quick")
def test_a_switch_that_is_kept_in_a_buffer():
    model, args = crossed("scan", "fake_quantize")
    twin, model = reference(model), model.to(DEVICE)
    function = hc.compile(model)
    for switch in ("enable_fake_quant", "disable_fake_quant", "disable_observer", "enable_fake_quant"):
        getattr(model.f[1], switch)(), getattr(twin.f[1], switch)()
        with torch.no_grad():
            assert_same((function(*to(args, DEVICE)), state(model)), (twin(*args), state(twin)))


@pytest.mark.usefixtures("quick")
def test_what_the_body_does_not_read_may_change():
    function, model, twin = pair(0.1)
    with lowerings() as seen:
        for number in range(3):
            model.steps_so_far, model.losses, model.helper.note = number, [1.0] * number, str(number)
            agree(function, model, twin, torch.randn(3, 4, 3))
    assert len(seen) == 1


@pytest.mark.usefixtures("quick")
def test_an_attribute_that_is_read_by_a_computed_name():
    options = Helper()
    function = hc.compile(lambda x, name: hc.fori_loop(0, 2, lambda i, h: h * getattr(options, name + "te"), x))
    for options.rate in (2.0, 3.0):
        assert function(torch.ones(()).to(DEVICE), "ra") == options.rate**2


def force(m, q):
    with torch.enable_grad():
        q = q.detach().requires_grad_()
        return torch.autograd.grad(m.linear(q).square().sum(), q)[0]


def divergence(m, q):
    return kl_divergence(Normal(m.linear(q), 1.0, validate_args=False), Normal(-q, 2.0, validate_args=False)).tanh()


UNREAD = {
    **{name: STATE[name].build for name in ("batch_norm_cumulative", "spectral_norm", "rebound_buffer")},
    "force": lambda: Fn(lambda m, q: force(m, q).tanh() + m.linear(q), linear=nn.Linear(3, 3)),
    "divergence": lambda: Fn(divergence, linear=nn.Linear(3, 3)),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_warm_call_does_not_run_the_body(name):
    def body(m, h):
        return m.f(h)

    model, x = Fn(lambda m, x: m.ops.fori_loop(0, 3, lambda i, h: body(m, h), x), f=UNREAD[name]()), torch.randn(4, 3)
    twin, model, entered = reference(model), model.to(DEVICE), []
    function = hc.compile(model)
    with compiled_runs() as ran:
        for _ in range(3):
            entered.append(0)
            sys.setprofile(lambda frame, *_: frame.f_code is body.__code__ and entered.append(entered.pop() + 1))
            try:
                actual = function(x.to(DEVICE))
            finally:
                sys.setprofile(None)
            expected = twin(x)
            actual.sum().backward(), expected.sum().backward()
            assert_same((actual, state(model), gradients(model, ())), (expected, state(twin), gradients(twin, ())))
    assert entered[0] and entered[1:] == [0, 0]
    assert ran == [{"cpu": "cpp", "cuda": "inductor", "xla": "compilers"}[DEVICE]] * 6


def by_scan(m, xs):
    batch = xs.shape[0]
    return m.ops.scan(lambda h, x: ((h := m.f(h + x).view(batch, -1)), h), xs.new_zeros(batch, 3), xs, dim=1)[1]


def by_index(m, xs):
    return m.ops.fori_loop(0, xs.shape[1], lambda i, h: m.f(h + xs[:, i]), xs[:, 0])


def by_while(m, xs):
    length = xs.shape[1]
    return m.ops.while_loop(lambda i, h: i < length, lambda i, h: (i + 1, m.f(h + xs[:, i] / length)), (0, xs[:, 0]))[1]


def by_looking_at_all_rows(m, xs):
    rows = xs.transpose(0, 1)
    return m.ops.map(lambda x: m.f(x - rows.mean(0)) * rows.shape[0], rows)


def by_arguments(m, xs):
    def step(i, h):
        return i + 1, m.ops.cond(i > 0, lambda h, n: m.f(h) * n, lambda h, n: h, (h, length))

    length = xs.shape[1]
    return m.ops.while_loop(lambda i, h: i < 2, step, (0, xs[:, 0]), max_steps=length)[1]


def by_assignment(m, xs):
    total = xs.new_zeros(xs.shape[0], 3)

    def step(x):
        nonlocal total
        total = total + m.f(x)

    m.ops.map(step, xs.transpose(0, 1))
    return total


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("function", [by_scan, by_index, by_while, by_looking_at_all_rows, by_arguments, by_assignment])
def test_batches_of_any_length_and_size_make_two_programs(function):
    model = Fn(function, f=STATE["batch_norm_1d"].build())
    twin, model = reference(model), model.to(STOCK_DEVICE)  # XLA has no dynamic sizes.
    compiled = hc.compile(model)
    with lowerings() as seen:
        for sizes in [(4, 5), (6, 9), (8, 2), (5, 5), (7, 12), (2, 3), (16, 7)]:
            xs = torch.randn(*sizes, 3)
            actual, expected = compiled(xs.to(STOCK_DEVICE)), twin(xs)
            actual.pow(3).sum().backward(), expected.pow(3).sum().backward()
            assert_same((actual, state(model), gradients(model, ())), (expected, state(twin), gradients(twin, ())))
    assert len([lowering for lowering in seen if lowering.call.label != "cond"]) == 2


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    "step",
    [
        lambda h, n: h * 2 if len(h) > 4 else h + 1,
        lambda h, n: h + sum(range(n)),
        lambda h, n: h * n if isinstance(n, int) else h,
        lambda h, n: h * {size: size**2 for size in range(9)}[n],
        lambda h, n: h.roll(n - 1) + h[n // 2 :].sum() / n,
    ],
)
def test_a_body_that_looks_at_an_open_size(step):
    def run(ops, x, n):
        return ops.fori_loop(0, 2, lambda i, h: step(h, n), x)

    function = hc.compile(run)
    for n in (2, 3, 6, 4, 1, 7):
        assert_same(function(hc, torch.arange(n).float(), n), run(plain, torch.arange(n).float(), n))


@pytest.mark.usefixtures("quick")
def test_a_body_that_only_asks_for_the_length_of_what_it_scans():
    def run(ops, xs):
        return ops.map(lambda x: x / len(xs), xs)

    function = hc.compile(run)
    for n in (2, 3, 6):
        assert_same(function(hc, torch.ones(n)), run(plain, torch.ones(n)))


@pytest.mark.usefixtures("quick")
def test_a_compiled_function_in_a_compiled_body():
    inner, xs = hc.compile(lambda row: hc.map(torch.sin, row)), torch.randn(2, 3)
    assert_same(hc.compile(lambda xs: hc.map(inner, xs))(xs), xs.sin())


@pytest.mark.usefixtures("quick")
def test_one_body_may_serve_many_different_layers():
    def run(ops, x):
        for layer in layers:
            x = ops.map(layer, x)
        return x

    layers, function, x = [nn.Linear(n, n + 1) for n in range(2, 13)], hc.compile(run), torch.randn(2, 2)
    with lowerings() as seen, torch.no_grad():
        for _ in range(2):
            assert_same(function(hc, x), run(plain, x))
    assert len(seen) == len(layers)


@pytest.mark.usefixtures("quick")
def test_a_value_that_keeps_changing_is_named_once_and_the_cache_is_bounded(monkeypatch):
    def run(x, rate):
        return hc.fori_loop(0, 2, lambda i, h: h * (rate if torch.is_tensor(rate) else float(rate)), x)

    monkeypatch.setattr(cache, "MOST_PROGRAMS", 10)
    function, x = hc.compile(run), torch.ones(())
    with uncompiled() as caught, lowerings() as seen:
        for rate in range(12):
            assert function(x, rate + 0.5) == (rate + 0.5) ** 2
    (warning,) = caught
    assert "`rate` keeps changing" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, run.__code__.co_firstlineno + 1)
    programs = [weakref.ref(lowering.record) for lowering in seen]
    del seen
    gc.collect()
    assert [program() is not None for program in programs] == [False] * 2 + [True] * 10
    with lowerings() as seen:  # as the warning advises
        assert [function(x, torch.tensor(float(rate))) for rate in range(3)] == [0, 1, 4]
    assert len(seen) == 1


@pytest.mark.usefixtures("quick")
def test_a_tensor_that_no_guard_can_find_is_never_stale():
    logger = logging.Logger("holds a tensor")  # A guard does not look into one.
    function, x = hc.compile(lambda x: hc.fori_loop(0, 1, lambda i, h: h + logger.table, x)), torch.zeros(3)
    with uncompiled():
        for _ in range(2):
            logger.table = expected = torch.rand(3)
            assert_same(function(x), expected)


def test_a_program_holds_no_tensor_and_goes_with_its_function():
    def run(model, x):
        return hc.fori_loop(0, 2, lambda i, h: model(h), x)

    function = hc.compile(run)
    with lowerings() as seen:
        model, x = STATE["rebound_buffer"].build().to(DEVICE), torch.randn(4, 3).to(DEVICE)
        function(model, x).sum().backward()
    program = weakref.ref(seen[0].plan)
    users = [weakref.ref(thing) for thing in (model, x, model[0].weight, model[1].ema)]
    del seen, model, x
    gc.collect()
    assert program() is not None and not any(user() is not None for user in users)
    del function, run
    gc.collect()
    assert program() is None


def test_threads_may_make_the_first_call_together():
    def work(model):
        twin, x = reference(model), torch.randn(4, 3)
        for _ in range(3):
            actual, expected = function(model.to(STOCK_DEVICE), x.to(STOCK_DEVICE)), twin(x, 0)
            actual[1].sum().backward(), expected[1].sum().backward()
        assert_same((actual, state(model), gradients(model, ())), (expected, state(twin), gradients(twin, ())))

    function = hc.compile(lambda model, x: model(x, 0))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [crossed("scan", "rebound_buffer")[0] for _ in range(4)]))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()  # Dynamo would compile nothing any more.


@pytest.mark.usefixtures("quick")
def test_a_compiled_module_keeps_its_keys_and_its_copies_are_compiled():
    model, args = crossed("scan", "batch_norm_cumulative")
    twin, compiled = reference(model), hc.compile(model.to(DEVICE), fullgraph=True, mode="default", dynamic=False)
    assert list(compiled.state_dict()) == [f"_orig_mod.{key}" for key in model.state_dict()]
    file = io.BytesIO()
    torch.save(compiled.state_dict(), file)
    other = copy.deepcopy(compiled)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    with compiled_runs() as ran, torch.no_grad():
        assert_same((other(*to(args, DEVICE)), state(other._orig_mod)), (twin(*args), state(twin)))
    assert ran and model.f[1].num_batches_tracked == 0


def test_backward_inside_the_compiled_function():
    def train(m, x, n):
        m.inner(x, n)[1].square().sum().backward()
        return m.inner.f[0].weight.grad * 1

    inner, args = crossed("while_loop", "batch_norm_1d")
    model = Fn(train, inner=inner)
    twin, function = reference(model), hc.compile(model.to(DEVICE))
    with lowerings() as seen:
        for _ in range(2):
            assert_same(function(*to(args, DEVICE)), twin(*args))
    assert len(seen) == 1


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_s_checkpoint_around_a_loop_is_compiled_or_says_so(reentrant):
    def run(ops, x):
        def block(x):
            return ops.fori_loop(0, 3, lambda i, h: (h * x).sin(), x.cos()).exp()

        return checkpoint(block, x, use_reentrant=reentrant)

    x = torch.randn(3, requires_grad=True)
    with compiled_runs() as ran, uncompiled(reentrant):
        actual, expected = hc.compile(run)(hc, x), run(plain, x)
        gradients = [(y.sum().backward(), x.grad, setattr(x, "grad", None))[1] for y in (actual, expected)]
    assert_same((actual, gradients[0]), (expected, gradients[1]))
    assert len(ran) == (0 if reentrant else 3)  # forward, again, and backward


def test_an_int_in_a_list_stays_an_int_for_a_body_that_asks():
    model = Fn(lambda m, xs: hc.map(lambda x: x * (m.dims[0] if isinstance(m.dims[0], int) else -1), xs), dims=[2])
    compiled, xs = hc.compile(model), torch.randn(4, 3).to(DEVICE)
    with hc._context.setting(validates=False):
        for model.dims[0] in (2, 3, 5):
            assert_same(compiled(xs), xs * model.dims[0])
