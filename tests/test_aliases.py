"""Bodies that reach one thing in two ways: a layer, the initial carry, or state that backward reads."""

import contextlib
import weakref

import plain
import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, Fn, assert_same, compare, uncompiled
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")
COMPILER = "openxla" if ON_XLA else "aot_eager"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("offset", torch.randn(3))

    def forward(self, x, extra=None):
        y = self.linear(x).tanh() + self.offset
        return y if extra is None else y + extra(self, x)


def stack(function):
    return Fn(function, layers=nn.ModuleList(Layer() for _ in range(4)), masks=torch.randn(4, 3))


def through_an_object(m, x):
    holder = {"shared": [m.layers[0].linear]}
    return m.ops.scan_layers(m.layers, x, lambda layer, x: holder["shared"][0](x))


def through_its_tensors(m, x):
    weight, offset = m.layers[0].linear.weight, m.layers[2].offset
    return m.ops.scan_layers(m.layers, x, lambda layer, x: x @ weight + offset)


def keyed_by(key, container=dict):
    def function(m, x):
        masks = container({key(layer): mask for layer, mask in zip(m.layers, m.masks)})
        return m.ops.scan_layers(m.layers, x, lambda layer, x: x * masks[key(layer)])

    return function


def a_cache_for_each(m, x):
    cache = {layer: torch.zeros_like(x[0]) for layer in m.layers}
    y = m.ops.scan_layers(m.layers, x, lambda layer, x: cache[layer].add_(x.detach().sum(0)))
    return y, list(cache.values())


def a_hook_s_masks(m, x):
    masks = {layer.linear: mask for layer, mask in zip(m.layers, m.masks)}
    with contextlib.ExitStack() as hooks:
        for linear in masks:
            hooks.enter_context(linear.register_forward_hook(lambda module, _, y: y * masks[module]))
        return m.ops.scan_layers(m.layers, x)


REACHED_TWICE = {
    "object": through_an_object,
    "tensors": through_its_tensors,
    "key": keyed_by(lambda layer: layer),
    "id": keyed_by(id),
    "weak key": keyed_by(lambda layer: layer, weakref.WeakKeyDictionary),
    "cache": a_cache_for_each,
    "hook": a_hook_s_masks,
}


@pytest.mark.parametrize("target", [LOWERED, "tuned"])
@pytest.mark.parametrize("name", REACHED_TWICE)
def test_layers_that_the_body_reaches_a_second_way(name, target):
    seen = compare(stack(REACHED_TWICE[name]), (torch.randn(2, 3),), target, grad=True, calls=1 + (name == "key"))
    assert {lowering.call.label for lowering in seen} == {"scan_layers"}


@pytest.mark.parametrize("name", ["object", "tensors", "key", "id"])
def test_torch_compile_leaves_such_layers_to_us(name):
    with uncompiled():
        compare(stack(REACHED_TWICE[name]), (torch.randn(2, 3),), COMPILER, grad=True, fullgraph=False, calls=1)


def test_a_layer_s_parameter_as_an_argument_needs_no_second_look():
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x) * scale

    model = Fn(
        lambda m, x: m.ops.scan_layers(m.layers, x, m.layers[0].bias),
        layers=nn.ModuleList(Scaled(3, 3) for _ in range(3)),
    )
    for target in (LOWERED, COMPILER):
        compare(model, (torch.randn(2, 3),), target, grad=True)


@pytest.mark.parametrize("target", [LOWERED, COMPILER] + ["eager"] * (not ON_XLA))
def test_a_tuple_is_spread_over_a_layer_that_needs_it(target):
    class Pair(nn.Linear):
        def forward(self, x, total, *, scale):
            return super().forward(x) * scale, total + x

    def run(m, x):
        if not m.plain:
            return hc.scan_layers(m.layers, (x, x), scale=0.5)
        return plain.scan_layers([lambda pair, f=f: f(*pair, scale=0.5) for f in m.layers], (x, x))

    compare(Fn(run, layers=nn.ModuleList(Pair(3, 3) for _ in range(3))), (torch.randn(2, 3),), target, grad=True)


class Applies(nn.Module):
    def forward(self, carry, body):
        return body(carry)


LOOPS = {
    "fori_loop": lambda body, init: hc.fori_loop(0, 3, lambda i, c: body(c), init),
    "while_loop": lambda body, init: hc.while_loop(lambda i, c: i < 3, lambda i, c: (i + 1, body(c)), (0, init))[1],
    "scan_layers": lambda body, init: hc.scan_layers([Applies() for _ in range(3)], init, body),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, hc.lowered])
@pytest.mark.parametrize("name", LOOPS)
def test_an_initial_carry_that_is_also_written_state(name, mode):
    def write_then_read(carry):
        state.add_(10)
        return carry + 1

    def read_then_write(carry):
        new = carry + 1
        state.copy_(new)
        return new

    state = torch.zeros(2, device=DEVICE)
    with mode():
        assert_same((LOOPS[name](read_then_write, state), state), (torch.full((2,), 3.0),) * 2)
        with pytest.raises(hc.StateError, match=r"clone\(\)"):
            LOOPS[name](write_then_read, state)
        assert_same(LOOPS[name](write_then_read, state.zero_().clone()), torch.full((2,), 3.0))


def test_an_eager_write_to_rows_that_require_grad_is_named_and_other_errors_are_not_touched():
    xs = torch.ones(3, 2, requires_grad=True) * 1
    with pytest.raises(hc.StateError, match="writes to `xs`"):
        hc.map(lambda x: x.add_(1), xs)
    with pytest.raises(RuntimeError, match="size of tensor"):
        hc.map(lambda x: x + torch.ones(5), xs)


def counted(m, h):
    m.calls.add_(1)
    return m.linear(h) / m.calls.clone()


def averaged(m, h):
    m.ema = 0.5 * m.ema + h.detach().mean(0)
    return m.linear(h) * m.ema


def written_later(m, x):
    y = m.ops.fori_loop(0, 2, lambda i, h: m.linear(h) * m.ema.clone() * m.table.clone(), x)
    m.ops.fori_loop(0, 2, lambda i, _: [m.ema.add_(1), m.table.mul_(2), None][-1], None)
    return y


SAVED = {
    "cond": lambda m, x: m.ops.cond(x.sum() < 99, lambda h: counted(m, h), lambda h: h * 2, (x,)),
    "assigned": lambda m, x: m.ops.cond(x.sum() < 99, lambda h: averaged(m, h), lambda h: h * 2, (x,)),
    "scan": lambda m, x: m.ops.scan(lambda h, _: (counted(m, averaged(m, h)), None), x, length=2)[0],
    "written by a later loop": written_later,
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[pytest.mark.full] * (target == "inductor" and name != "cond"))
        for name in SAVED
        for target in [COMPILER, "tuned", *([] if ON_XLA else ["inductor"])]
    ],
)
def test_backward_reads_state_from_before_its_write_back(name, target):
    model = Fn(SAVED[name], linear=nn.Linear(3, 3), calls=torch.zeros(()), ema=torch.ones(3), table=torch.rand(4, 3))
    compare(model, (torch.randn(4, 3),), target, grad=True, zeros=True)
