"""`scan_layers` compares what layers do: they may differ in what they hold, in numbers, and in kind."""

import copy
import dataclasses
import functools
import io
import random
import types

import plain
import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    LOWERED,
    ON_XLA,
    Fn,
    assert_same,
    compare,
    compiled_runs,
    gradients,
    loss,
    lowerings,
    prepare,
    reference,
    to,
    uncompiled,
)
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")
full = pytest.mark.full
full_on_xla = full if ON_XLA else lambda test: test
TARGETS = [LOWERED, pytest.param("tuned", marks=full), *[pytest.param("export", marks=full)] * (not ON_XLA)]
COMPILER = "openxla" if ON_XLA else "aot_eager"


class Block(nn.Module):
    """A linear layer, and then `after(self, y, *args)`."""

    def __init__(self, after=None, width=3, **held):
        super().__init__()
        self.linear, self.after = nn.Linear(3, width), after
        for name, value in held.items():
            setattr(self, name, value)

    def forward(self, x, *args):
        y = self.linear(x).tanh()
        return y if self.after is None else self.after(self, y, *args)


def stack(layers, function=lambda m, x: m.ops.scan_layers(m.layers, x), **members):
    return Fn(function, layers=nn.ModuleList(layers), **members)


def loops(model, target=LOWERED, x=None, **options):
    """Holds the model against the Python loop. Returns the number of trips of each loop of one call."""
    x = torch.randn(4, 3, requires_grad=True) if x is None else x
    seen = compare(model, (x,), target, **{"grad": target != "export", "calls": 1 + (target == "tuned"), **options})
    return [lowering.call.length for lowering in seen if lowering.call.label == "scan_layers"]


def traces(layers):
    """How often the layers' Python runs while a stack is lowered. A file is no state that tracing would undo."""
    log, layers = io.StringIO(), [layer.to(DEVICE) for layer in layers]
    for layer in layers:
        layer.register_forward_hook(functools.partial(lambda log, *_: print(file=log), log))
    with hc.lowered():
        hc.scan_layers(layers, torch.ones(2, 3, device=DEVICE, requires_grad=True))
    return log.tell()


# What layers hold


def reads_only_with_a_cache(layer, y, cache=None):
    return y if cache is None else cache[layer.layer_idx]


def unread(number):
    spare = nn.Linear(1, number + 1) if number % 2 else None
    return Block(reads_only_with_a_cache, layer_idx=number, name=f"block {number}", spare=spare)


@pytest.mark.parametrize("target", TARGETS)
def test_what_no_layer_reads_may_differ(target):
    assert loops(stack(map(unread, range(4))), target) == [4]


def test_layers_that_are_alike_in_what_they_read_are_traced_once():
    assert traces(map(unread, range(24))) == 1
    assert "__getattribute__" not in {*vars(Block), *vars(nn.Linear)} and Block.__setattr__ is nn.Module.__setattr__

    def alternating(depth):
        return [Block(lambda m, y: y.sin() if m.odd else y, odd=bool(i % 2), layer_idx=i) for i in range(depth)]

    assert traces(alternating(24)) == traces(alternating(4))


@pytest.mark.parametrize(
    "read",
    [
        lambda m: vars(m)["scale"],
        lambda m: copy.copy(m).scale,
        lambda m: getattr(m, "sca" + "le"),
        lambda m: m.options.scale,
        lambda m: getattr(m, "only_later", 1.0),
        lambda m: m.scaled(1.0),
    ],
)
@full_on_xla
def test_every_way_to_read_a_number_counts(read):
    def build(n):
        later = {"only_later": n + 1.0} if n else {}
        held = {"scale": n + 2.0, "options": types.SimpleNamespace(scale=n + 2.0), "scaled": lambda x: x * (n + 2)}
        return Block(lambda m, y: y * read(m), **held, **later)

    assert loops(stack(map(build, range(3)))) == [3]


# Numbers that differ

NUMBERS = {
    "arithmetic": lambda n, y: ((y * (1 - n / 7) + n) / (n + 1.5) - n).add(y, alpha=n + 2) * (n - y) % (n + 3),
    "powers": lambda n, y: (y.abs() + 1) ** (n + 3.5) * 0.01 + (n + 1.5) ** y,
    "limits": lambda n, y: y.clamp(-0.1 * n - 0.1, 0.3).masked_fill(y > 0.1 * n, n * 0.5).clamp(max=0.2 + n),
    "a window": lambda n, y: y * (torch.arange(3, device=y.device) < n + 1) + torch.full_like(y, n * 0.25),
    "constants": lambda n, y: y * torch.tensor([1.0, n, 2.0], device=y.device) + torch.tensor(n * 0.3, device=y.device),
    "a row": lambda n, y: y + y[n - 2] * y[:, n, None],
    "options": lambda n, y: F.leaky_relu(F.layer_norm(y, (3,), eps=0.1 + n), 0.1 * n + 0.1).roll(n + 1, 0),
    "half": lambda n, y: (y.detach().mul(8).round().bfloat16() * (0.3 + n)).to(y.dtype) + y,
    "integers": lambda n, y: ((y * 9).long() // (n + 2) + n) * (n + 0.5) + y,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[full] * (ON_XLA and i % 3 > 0)) for i, n in enumerate(NUMBERS)]
)
def test_a_number_that_differs_is_an_input_of_one_loop(name, target):
    assert loops(stack(Block(lambda m, y: NUMBERS[name](m.n, y), n=n) for n in range(3)), target) == [3]


def test_the_step_does_not_grow_with_the_numbers():
    def step(depth):
        layers = [Block(lambda m, y: NUMBERS["arithmetic"](m.n, y) + y[m.n], n=n).to(DEVICE) for n in range(depth)]
        (site,) = hc.explain(hc.scan_layers, layers, torch.ones(6, 3, device=DEVICE)).sites
        assert "the number in `mul`" in site.names("xs")
        return [node.target for node in site.graphs[0].nodes]

    assert step(3) == step(6)


@pytest.mark.parametrize("target", [LOWERED, *[pytest.param("export", marks=full)] * (not ON_XLA)])
def test_options_of_torch_s_layers_may_differ(target):
    def build(n):
        convolution = nn.Conv1d(2, 2, 3, padding=2**n, dilation=2**n)
        return nn.Sequential(convolution, nn.BatchNorm1d(2, eps=0.1 + n % 2, momentum=0.1 * (n + 1)), nn.Tanh())

    assert loops(stack(map(build, range(3))), target, torch.randn(2, 2, 9)) == [3]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sin() if ctx.factor is None else gradient * -ctx.factor, None


@full_on_xla
def test_layers_may_differ_only_in_backward():
    layers = [Block(lambda m, y: Reversed.apply(y, m.factor), factor=f) for f in (0.5, 2.0, 3.0, None, None)]
    assert loops(stack(layers)) == [3, 2]


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if self.rate == 0.0 or not self.training:
            return x
        keep = 1 - self.rate
        mask = x.new_empty(len(x), 1).bernoulli_(keep)
        return x * (mask.div_(keep) if keep > 0.0 else mask)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("drop", [DropPath, pytest.param(nn.Dropout, marks=[full] * ON_XLA)])
def test_each_layer_drops_at_its_own_rate(drop, grad, target):
    """Each layer adds its mask to a column of its own."""
    rates, size = [0, 0.2, 0.5, 0.9], 5000

    def add_mask(m, x):
        return x + m.drop(m.gain.expand(size, 1)) * m.column

    parts = [(drop(rate) if rate else nn.Identity(), column) for rate, column in zip(rates, torch.eye(4))]
    model = stack(Fn(add_mask, drop=d, column=c, gain=nn.Parameter(torch.ones(()))) for d, c in parts).to(DEVICE)
    with lowerings() as seen, torch.set_grad_enabled(grad):
        masks = prepare(model, (), target)[0](torch.zeros(size, 4, device=DEVICE))
    assert [lowering.call.length for lowering in seen] == [1, 3]
    for rate, mask in zip(rates, masks.detach().cpu().t()):
        assert abs((mask == 0).double().mean() - rate) < 0.03
        assert_same(mask.max(), torch.tensor(1 / (1 - rate)))
    if grad:
        masks.sum().backward()
        assert_same(torch.stack([layer.gain.grad for layer in model.layers]), masks.sum(0))


def test_drop_path_in_eval_mode_is_one_loop():
    layers = [nn.Sequential(Block(), DropPath(rate) if rate else nn.Identity()) for rate in (0, 0.1, 0.2)]
    assert loops(stack(layers).eval()) == [3]


def joins_at_once(layer, y):
    if y.mean() > layer.threshold:
        y = y.sin()
    return y * layer.threshold


def returns_early(layer, y):
    layer.last = y.detach()
    if y.mean() > layer.threshold:
        return y.sin()
    return y * 2


@pytest.mark.parametrize("after", [joins_at_once, returns_early, lambda m, y: y.sin() if y.mean() > m.threshold else y])
@full_on_xla
def test_an_if_on_a_tensor_may_compare_with_each_layer_s_number(after):
    assert loops(stack(Block(after, threshold=t) for t in (-0.9, 0.9, -0.8))) == [3]


def with_an_inner_loop(layer, y):
    step = lambda h, x: (F.leaky_relu(h * layer.decay + x, layer.decay),) * 2  # noqa: E731
    return (plain if layer.plain else hc).scan(step, y[0], y)[1]


@full_on_xla
def test_numbers_may_differ_inside_a_layer_s_own_loop():
    def run(m, x):
        for layer in m.layers:
            layer.plain = m.plain
        return m.ops.scan_layers(m.layers, x)

    assert loops(stack([Block(with_an_inner_loop, decay=0.2 * n + 0.1) for n in range(3)], run)) == [3]


@pytest.mark.skipif(ON_XLA, reason="the marks are the same on every device")
def test_higher_derivatives_and_transforms_see_each_layer_s_numbers():
    def second(model, x):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sin().sum(), x)

    def by_sample(model, x):
        return torch.func.vmap(torch.func.grad(lambda row: model(row).square().sum()))(x)

    x = torch.randn(4, 3, device=DEVICE, requires_grad=True)
    model = stack(Block(lambda m, y: NUMBERS["options"](m.n, y[None])[0] * (m.n + 1), n=n) for n in range(3)).to(DEVICE)
    for derivative in (second, by_sample):
        with hc.lowered(), lowerings() as seen:
            assert_same(derivative(model, x), derivative(reference(model), x))
        assert [lowering.call.length for lowering in seen] == [3]
    model = stack(Block(lambda m, y: y * m.n if y.sum() > -99 else y, n=n + 0.5) for n in range(3)).to(DEVICE)
    with hc.lowered(), pytest.raises(hc.GradientError, match="plain eager mode"):
        second(model, x)
    assert_same(second(model, x), second(reference(model), x))


@full_on_xla
def test_the_sides_of_an_if_must_change_the_same_in_python_and_the_advice_works():
    def notes(layer, y, log):
        if y.mean() > 0:
            log.append("positive")
        return y

    def counts(layer, y, log):
        if y.mean() > 0:
            layer.positive.add_(1)
        return y

    def build(after):
        layers = [Block(after) for _ in range(2)]
        for layer in layers:
            layer.register_buffer("positive", torch.zeros(()))
        return stack(layers, lambda m, x: m.ops.scan_layers(m.layers, x, []))

    with pytest.raises(hc.StateError, match="in a buffer"):
        loops(build(notes))
    assert loops(build(counts)) == [2]


# Kinds of layer

KINDS = {
    "a": Block,
    "b": lambda: Block(lambda m, y: y.sin()),
    "n": lambda: nn.Sequential(Block(), nn.BatchNorm1d(3)),
    "e": lambda: nn.Sequential(Block(), nn.BatchNorm1d(3).eval()),
    "f": lambda: Block().requires_grad_(False),
    "<": lambda: nn.Linear(3, 5),
    ">": lambda: nn.Linear(5, 3),
}
PATTERNS = {"baaa": [1, 3], "abababa": [3, 1], "nnee": [2, 2], "<><><>": [3], "aabaabaab": [3], "aaa<": [3, 1]}
MORE_PATTERNS = {"aaabaaa": [3, 1, 3], "bnanana": [1, 3], "a": [1], "<>": [1, 1]}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "pattern", [*[*PATTERNS][:4], *(pytest.param(p, marks=full) for p in [*PATTERNS, *MORE_PATTERNS][4:])]
)
def test_a_few_kinds_of_layer_become_a_few_loops(pattern, target):
    assert loops(stack(KINDS[kind]() for kind in pattern), target) == {**PATTERNS, **MORE_PATTERNS}[pattern]


@pytest.mark.parametrize(("pattern", "trips"), [("ffaa", [2, 2]), ("afaf", [4])])
@full_on_xla
def test_frozen_layers_get_no_gradient(pattern, trips):
    assert loops(stack(KINDS[kind]() for kind in pattern)) == trips


def test_each_kind_may_pick_its_own_argument():
    def attend(layer, y, masks):
        return y if masks[layer.kind] is None else y * masks[layer.kind]

    def run(m, x):
        return m.ops.scan_layers(m.layers, x, {"local": m.mask, "global": x.cos() if m.masks_all else None})

    for masks_all, trips in ((True, [4]), (False, [2])):
        layers = [Block(attend, kind=kind) for kind in ("local", "global") * 2]
        assert loops(stack(layers, run, mask=nn.Parameter(torch.randn(4, 3)), masks_all=masks_all)) == trips


def test_a_number_may_be_looked_up_by_layer():
    def run(m, x):
        rates = {layer: 1.0 + (number == 1) for number, layer in enumerate(m.layers)}
        return m.ops.scan_layers(m.layers, x, rates)

    assert loops(stack([Block(lambda layer, y, rates: y * rates[layer]) for _ in range(3)], run)) == [3]


@full_on_xla
def test_a_repeated_layer_moves_its_state_each_time():
    def run(m, x):
        return m.ops.scan_layers([*m.layers, m.layers[0]], x)

    assert loops(stack([KINDS["n"](), KINDS["n"]()], run)) == [2, 1]


@full_on_xla
def test_two_modules_that_layers_share_in_turn_are_one_loop():
    assert loops(stack(nn.Sequential(Block(), norm) for norm in [nn.BatchNorm1d(3), nn.BatchNorm1d(3)] * 2)) == [2]


def test_lazy_layers_run_in_python_once_and_are_then_one_loop():
    model, x = stack(nn.LazyLinear(3, device=DEVICE) for _ in range(3)), torch.randn(2, 3, device=DEVICE)
    with hc.lowered(), lowerings() as seen:
        first, second = model(x), model(x)
    assert [lowering.call.length for lowering in seen] == [3]
    assert_same((first, second), (reference(model)(x),) * 2)


def test_a_stack_that_is_hardly_rolled_says_so_and_explain_shows_the_groups():
    layers = [nn.Linear(3 + n, 4 + n) for n in range(3)]
    with pytest.warns(UserWarning, match=r"holds 3 of the 3 layers.*`layer.in_features` is 3 in one and 4") as caught:
        assert loops(stack(layers)) == [1, 1, 1]
    assert caught[0].filename == __file__
    model = stack(KINDS[kind]() for kind in "nabab").to(DEVICE)
    shown = repr(hc.explain(model, torch.ones(2, 3, device=DEVICE)))
    assert "`layers[0:1]` run as 1 trip. `layers[1]` does not continue" in shown
    assert "`layers[1:5]` run as 2 trips of 2 layers." in shown


@pytest.mark.skipif(ON_XLA, reason="XLA always lowers")
def test_eager_mode_takes_whatever_the_python_loop_takes():
    layers = [nn.Linear(3, 5), torch.tanh, lambda x: (x, "a word"), lambda pair: pair[0].sum(0)]
    x = torch.randn(2, 3)
    assert_same(hc.scan_layers(layers, x), layers[0](x).tanh().sum(0))
    assert hc.scan_layers([str.upper, list], "ab") == ["A", "B"]


@full_on_xla
def test_functions_are_layers_too():
    def run(m, x):
        return m.ops.scan_layers([functools.partial(F.linear, weight=layer.weight) for layer in m.layers], x)

    assert loops(stack([nn.Linear(3, 3, bias=False) for _ in range(3)], run)) == [3]


def test_a_kept_program_follows_changes_to_the_layers():
    model = stack(Block(lambda m, y: y * m.scale if m.training else y, scale=n + 1.0) for n in range(4)).to(DEVICE)
    function, x = hc.compile(model), torch.randn(2, 3, device=DEVICE)

    def staged():
        with lowerings() as seen, compiled_runs() as ran, torch.no_grad():
            assert_same(function(x), reference(model)(x))
        assert len(ran) == len(seen)  # What was compiled earlier is not watched.
        return [lowering.call.length for lowering in seen]

    assert [staged(), staged()] == [[4], []]
    model.layers[3].scale = 7.0
    assert staged() == [4]
    model.layers[3].eval()
    assert [staged(), staged()] == [[3, 1], []]


def test_torch_compile_takes_layers_that_differ_in_a_number_that_they_do_not_read():
    layers = [Block(reads_only_with_a_cache, layer_idx=n, rate=n / 10) for n in range(3)]
    assert loops(stack(layers), COMPILER, fullgraph=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda m: m.rate,
        pytest.param(lambda m: 2.0 if m.layer_idx else 1.0, marks=full),
        pytest.param(lambda m: vars(m)["rate"], marks=full),
        pytest.param(lambda m: setattr(m, "layer_idx", 0) or 1.0, marks=full),
        pytest.param(lambda m: sum([v for v in vars(m).values() if type(v) is float]), marks=full),
    ],
)
@full_on_xla
def test_torch_compile_leaves_layers_that_read_different_numbers_to_us(read):
    layers = [Block(lambda m, y: y * read(m), layer_idx=n, rate=n + 1.5) for n in range(3)]
    with uncompiled():
        loops(stack(layers), COMPILER, fullgraph=False, grad=False)


@full_on_xla
def test_torch_compile_sees_that_a_layer_comes_to_differ():
    model = stack(KINDS["n"]() for _ in range(3)).to(DEVICE)
    function, x = prepare(model, (), COMPILER, fullgraph=False)[0], torch.randn(4, 3, device=DEVICE)
    function(x)
    model.layers[2].eval()
    expected = reference(model).cpu()(x.cpu())
    with uncompiled():
        assert_same(function(x), expected)


# What layers change in Python


class Growing:
    keys, seen = None, 0

    def update(self, y):
        self.keys = y if self.keys is None else torch.cat([self.keys, y])
        self.seen += len(y)
        return self.keys.sum(0) / self.seen


class Static:
    def __init__(self):
        self.keys, self.position = None, torch.zeros((), dtype=torch.int64)

    def update(self, y):
        if self.keys is None:
            self.keys, self.position = y.new_zeros(12, 3), self.position.to(y.device)
        self.keys.index_copy_(0, torch.arange(len(y), device=y.device) + self.position, y.detach())
        self.position.add_(len(y))
        return self.keys.sum(0)


def cached(layer, y, entries, kind):
    while len(entries) <= layer.layer_idx:
        entries.append(kind())
    return y + entries[layer.layer_idx].update(y)


def decoder(kind, is_made_first):
    def run(m, x):
        entries, outputs = [kind() for _ in m.layers] * is_made_first, []
        for part in x.split([2, 1, 1]):
            outputs.append(m.ops.scan_layers(m.layers, part, entries, kind))
        return outputs, [entry.keys for entry in entries], torch.tensor([getattr(e, "seen", 0) for e in entries])

    return stack([Block(cached, layer_idx=n) for n in range(3)], run)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "is_made_first"), [(Static, True), (Growing, False)])
def test_each_layer_has_its_entry_in_a_cache(kind, is_made_first, target):
    trips = loops(decoder(kind, is_made_first), target)
    assert set(trips) == {3} and len(trips) <= 3


@pytest.mark.skipif(ON_XLA, reason="XLA compiles for each size")
@full
def test_a_growing_cache_needs_a_few_programs_for_any_length():
    layers, entries, twins = [Block(cached, layer_idx=n) for n in range(2)], [], []
    step = hc.compile(lambda x: hc.scan_layers(layers, x, entries, Growing))
    with lowerings() as seen, torch.no_grad():
        for x in torch.randn(12, 2, 3):
            assert_same(step(x), layers[1](layers[0](x, twins, Growing), twins, Growing))
    assert len(seen) <= 3 and [entry.seen for entry in entries] == [24, 24]


def test_a_stack_with_a_static_cache_inside_a_decode_loop():
    def run(m, x):
        entries = [Static() for _ in m.layers]
        h = m.ops.scan_layers(m.layers, x, entries, Static)[-1:]
        h = m.ops.fori_loop(0, 3, lambda _, h: m.ops.scan_layers(m.layers, h, entries, Static), h)
        return h, [entry.keys for entry in entries]

    assert set(loops(stack([Block(cached, layer_idx=n) for n in range(3)], run), grad=False)) == {3}


def test_one_tensor_holds_all_layers_caches():
    def remember(layer, y, cache):
        cache[layer.layer_idx] = cache[layer.layer_idx] * 0.5 + y.detach()
        return y + cache[layer.layer_idx - 1]

    layers = [Block(remember, layer_idx=n) for n in range(3)]
    model = stack(layers, lambda m, x: m.ops.scan_layers(m.layers, x, m.cache), cache=torch.randn(3, 4, 3))
    assert loops(model, calls=2) == [3, 3]


@dataclasses.dataclass
class Shared:
    total: object = None
    skips: list = dataclasses.field(default_factory=list)
    count: int = 0


def adds_a_loss(layer, y, shared):
    shared.total = y.square().sum() + (0 if shared.total is None else shared.total)
    return y


def pushes_or_pops(layer, y, shared):
    if layer.n >= 2:
        return y * shared.skips.pop()
    shared.skips.append(y)
    return y


def reads_the_first(layer, y, shared):
    if layer.n == 0:
        shared.total = y
    return y * shared.total.cos()


def counts(layer, y, shared):
    shared.count += 1
    shared.skips.append({"at": shared.count, "y": y})
    return y * shared.count


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(
    ("after", "trips"), [(adds_a_loss, [1, 3]), (pushes_or_pops, [2, 2]), (reads_the_first, [1, 3]), (counts, [4])]
)
@full_on_xla
def test_layers_talk_through_a_shared_object(after, trips, target):
    def run(m, x):
        y = m.ops.scan_layers(m.layers, x, shared := Shared())
        return y, shared.total, [entry["y"] * entry["at"] for entry in shared.skips], torch.tensor(shared.count)

    assert loops(stack([Block(after, n=n) for n in range(4)], run), target) == trips


def test_hooks_collect_each_layer_s_output():
    def run(m, x):
        found = {}
        hooks = [layer.register_forward_hook(lambda layer, _, y: found.update({layer: y})) for layer in m.layers]
        m.ops.scan_layers(m.layers, x)
        for hook in hooks:
            hook.remove()
        return [found[layer] for layer in m.layers]

    assert loops(stack([Block() for _ in range(3)], run)) == [3]


@full_on_xla
def test_each_layer_keeps_what_it_assigns_to_itself():
    def keep(layer, y):
        layer.last, layer.calls, layer.is_stale = y.detach(), layer.calls + 1, False
        return y

    model = stack(Block(keep, calls=0, is_stale=n == 2) for n in range(3)).to(DEVICE)
    twin, x = reference(model).cpu(), torch.randn(2, 3)
    for _ in range(2):
        with hc.lowered():
            loss(model(x.to(DEVICE))).backward()
        loss(twin(x)).backward()
    held = [[(layer.last, layer.calls, layer.is_stale) for layer in m.layers] for m in (model, twin)]
    assert_same((held[0], gradients(model, ())), (held[1], gradients(twin, ())))


def test_what_cannot_be_repeated_after_the_loop_is_refused_and_the_advice_works():
    def creates(layer, y):
        if not hasattr(layer, "gain"):
            layer.gain = nn.Parameter(torch.full_like(y[0], 2))
        return y * layer.gain

    model, x = stack(Block(creates) for _ in range(2)), torch.randn(4, 3)
    with pytest.raises(hc.StateError, match=r"new Parameter into `layer.gain`(.|\n)*running the layers once"):
        loops(model)
    assert not hasattr(model.layers[0], "gain")
    nn.Sequential(*model.layers)(x)
    assert loops(model) == [2]
    with pytest.raises(hc.StateError, match="torch's random functions"), hc.lowered():
        hc.scan_layers([Block(lambda m, y: y * random.random()).to(DEVICE) for _ in range(2)], to(x, DEVICE))
