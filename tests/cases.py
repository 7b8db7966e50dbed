"""The table of models. Each case returns a model and its arguments."""

import dataclasses

import torch
import torch.nn.functional as F
from harness import Fn
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint


@dataclasses.dataclass
class Case:
    build: object
    breaks: bool = False  # Dynamo cannot read the body, and may break the graph
    float32: bool = False  # it has no double-precision form
    zeros: bool = False  # some parameter goes unused for these inputs only


# State: modules that map [4, 3] to [4, 3]. Each is crossed with the operators below.

STATE = {}


def state(**options):
    return lambda build: STATE.setdefault(build.__name__, Case(build, **options))


def through(layer):
    return nn.Sequential(nn.Linear(3, 3, bias=False), layer, nn.Tanh())


def shaped(layer, *shape):
    return through(Fn(lambda m, x: m.layer(x.reshape(shape)).reshape(4, 3), layer=layer))


class SubclassedNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 0.5


@state()
def batch_norm_1d():
    return through(nn.BatchNorm1d(3))


@state()
def batch_norm_2d():
    return shaped(nn.BatchNorm2d(2), 2, 2, 3, 1)


@state()
def batch_norm_3d():
    return shaped(nn.BatchNorm3d(2), 2, 2, 1, 3, 1)


@state()
def batch_norm_eval_beside_train():
    frozen = nn.BatchNorm1d(3).eval()
    frozen.running_mean.normal_()
    return nn.Sequential(through(frozen), nn.BatchNorm1d(3))


@state()
def batch_norm_without_affine_or_statistics():
    return nn.Sequential(through(nn.BatchNorm1d(3, affine=False)), nn.BatchNorm1d(3, track_running_stats=False))


@state(breaks=True)
def batch_norm_cumulative():
    return through(nn.BatchNorm1d(3, momentum=None))


@state()
def batch_norm_subclass_used_twice():
    return Fn(lambda m, x: m.bn(m.bn(x).tanh() + x), bn=SubclassedNorm(3))


@state()
def batch_norm_by_hand():
    def function(m, x):
        return F.batch_norm(x, m.mean, m.var, m.weight, training=True, momentum=0.3).sin()

    return Fn(function, mean=torch.zeros(3), var=torch.ones(3), weight=nn.Parameter(torch.rand(3)))


@state()
def two_names_for_one_layer():
    layer = through(nn.BatchNorm1d(3))
    return Fn(lambda m, x: m.b(m.a(x) + x), a=layer, b=layer)


@state()
def instance_norm():
    return shaped(nn.InstanceNorm1d(2, affine=True, track_running_stats=True), 2, 2, 3)


@state()
def counter():
    def function(m, x):
        m.count += 1
        return x.cos() / m.count.clone()

    return through(Fn(function, count=torch.zeros((), dtype=torch.int64)))


@state()
def kv_cache():
    def function(m, x):
        m.cache[m.position % 5] = x.detach().mean(0)
        m.position.add_(1)
        return x + m.cache.sum(0)

    return through(Fn(function, cache=torch.zeros(5, 3), position=torch.zeros((), dtype=torch.int64)))


@state()
def rebound_buffer():
    def function(m, x):
        m.ema = 0.9 * m.ema + 0.1 * x.detach().mean(0)
        return x - m.ema

    return through(Fn(function, ema=torch.ones(3)))


@state()
def view_and_data():
    def function(m, x):
        m.table[1, :2].add_(x.detach()[0, :2])
        m.table.t()[2].data.mul_(0.5)
        return x + m.table.sum(0)

    return through(Fn(function, table=torch.ones(2, 3)))


@state()
def parameter_written_under_no_grad():
    def function(m, x):
        with torch.no_grad():
            m.bias.add_(x.mean(0), alpha=0.1)
        return x + m.bias

    return through(Fn(function, bias=nn.Parameter(torch.zeros(3))))


def _observe(module, args, output):
    module.peak.copy_(torch.maximum(module.peak, output.detach().amax()))
    return output * 2


@state()
def forward_hook():
    layer = nn.Linear(3, 3)
    layer.register_buffer("peak", torch.zeros(()))
    layer.register_forward_hook(_observe)
    return through(layer)


@state(breaks=True)
def spectral_norm():
    return through(nn.utils.spectral_norm(nn.Linear(3, 3)))


@state(breaks=True)
def spectral_norm_parametrization():
    return through(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)))


@state(float32=True)  # CUDA's kernel takes its root in single precision
def weight_norm():
    return through(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)))


@state(breaks=True)
def observers():
    return through(nn.Sequential(quantization.MinMaxObserver(), quantization.MovingAverageMinMaxObserver()))


@state(breaks=True, float32=True)
def fake_quantize():
    return through(quantization.FakeQuantize())


@state(breaks=True, float32=True)
def per_channel_fake_quantize():
    layer = through(quantization.default_per_channel_weight_fake_quant())
    layer(torch.randn(4, 3))
    return layer


@state(breaks=True, float32=True)
def fused_fake_quantize():
    return through(quantization.FusedMovingAvgObsFakeQuantize())


@state(breaks=True)
def lstm_and_gru():
    gru = getattr(nn.GRU, "_orig", nn.GRU)  # torch_xla's replacement cannot run on the CPU
    return Fn(lambda m, x: m.gru(m.lstm(x[:, None])[0])[0][:, 0], lstm=nn.LSTM(3, 3), gru=gru(3, 3))


@state()
def recurrent_cells():
    return Fn(lambda m, x: m.gru(*m.lstm(x, (x.sin(), x.cos()))), lstm=nn.LSTMCell(3, 3), gru=nn.GRUCell(3, 3))


# Operators: each calls `m.f`, or all of `m.layers`, a few times.


def while_loop(m, x, n):
    return m.ops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, m.f(h) + x), (0, x))


def scan(m, x, n):
    return m.ops.scan(lambda h, row: (m.f(h + row), h.sum(0)), x, torch.stack([x, x.flip(0), x * x]))


def fori_loop(m, x, n):
    return m.ops.fori_loop(1, 4, lambda i, h: m.f(h) + x * i, x)


def map(m, x, n):
    return m.ops.map(lambda row, scale: m.f(row) * scale, torch.stack([x, x.sin()]), x)


def cond(m, x, n):
    return m.ops.cond(n > 0, m.f, torch.sin, (x,)), m.ops.cond(n < 0, m.f, torch.sin, (x,))


def switch(m, x, n):
    return m.ops.switch(n - 2, [torch.sin, lambda h: m.f(h), lambda h: h], (x,))


def scan_layers(m, x, n):
    return m.ops.scan_layers(m.layers, x)


OPERATORS = {op.__name__: op for op in (while_loop, scan, fori_loop, map, cond, switch, scan_layers)}


def crossed(operator, kind):
    build = STATE[kind].build
    members = {"layers": nn.ModuleList(build() for _ in range(3))} if operator == "scan_layers" else {"f": build()}
    return Fn(OPERATORS[operator], **members), (torch.randn(4, 3), torch.tensor(3))


# Bodies: whole models, each for one way of writing a loop.

BODIES = {}


def body(*args, breaks=False, zeros=False, **members):
    """The model has `f`, a layer with BatchNorm, and is called with `x`, `xs`, `n` and `args`."""

    def register(function):
        def build():
            model = Fn(function, f=batch_norm_1d.build(), **{name: make() for name, make in members.items()})
            x, xs = torch.randn(4, 3, requires_grad=True), torch.randn(5, 4, 3, requires_grad=True)
            return model, (x, xs, torch.tensor(3), *args)

        BODIES[function.__name__] = Case(build, breaks, zeros=zeros)

    return register


def weight():
    return nn.Parameter(torch.rand(3) + 0.5)


def count():
    return torch.zeros((), dtype=torch.int64)


@body()
def carries_unchanged_ignored_twice_and_viewed(m, x, xs, n):
    def step(i, kept, ignored, a, b, view):
        new = m.f(a + b + kept + view.t())
        return i + 1, kept, x * 2, new, new, a.t()

    return m.ops.while_loop(lambda i, *_: i < n, step, (0, x, x, x, x, x.t()))


@body()
def pytree_carries_with_numbers(m, x, xs, n):
    def step(c, flag):
        return {"h": [m.f(c["h"][0]), None], "total": c["total"] + c["h"][0][0, 0], "i": c["i"] + 1}, c["i"] + 1 < n

    return m.ops.while_loop(lambda c, flag: flag, step, ({"h": [x, None], "total": 0.0, "i": 0}, True))


@body(conv=lambda: nn.Conv2d(4, 4, 1))
def channels_last_and_strided_carries(m, x, xs, n):
    image = xs.reshape(1, 4, 5, 3).contiguous(memory_format=torch.channels_last)
    return m.ops.fori_loop(0, 2, lambda i, c: (m.conv(c[0]).tanh(), c[1].sin()), (image, xs[::2, :, 1]))


@body(zeros=True)
def zero_trips(m, x, xs, n):
    looped = m.ops.while_loop(lambda i, h: i > n, lambda i, h: (i + 1, m.f(h)), (0, x))
    return looped, m.ops.fori_loop(2, 1, lambda i, h: m.f(h), x)


@body()
def one_bare_carry(m, x, xs, n):
    return m.ops.while_loop(lambda h: h.abs().sum() < 100, lambda h: h * 2 + m.f(h) * 0.1, (x,), max_steps=20)


@body(calls=count)
def predicate_writes_state(m, x, xs, n):
    def test(i, h):
        m.calls.add_(1)
        return (i < n) & (m.f(h).sum() < 100) & (xs[i].sum() < 100)

    return m.ops.while_loop(test, lambda i, h: (i + 1, h.sin() * m.calls.clone()), (0, x))


@body()
def carry_written_in_place(m, x, xs, n):
    def step(i, out):
        out[i] = m.f(xs[i])
        out[i, 0].mul_(2)
        out[..., i % 3] += 1
        out.narrow(0, i, 2).add_(xs.narrow(0, i, 2))
        i += 1
        return i, out

    out = torch.zeros_like(xs)
    return m.ops.while_loop(lambda i, out: i < n, step, (0, out)), out


@body()
def scan_along_dim_1_in_reverse(m, x, xs, n):
    def step(h, row):
        return m.f(h + row["a"]), {"h": h, "sum": row["b"].sum(), "none": None}

    return m.ops.scan(step, x, {"a": xs.transpose(0, 1), "b": xs[..., 0].t()}, dim=1, reverse=True)


@body()
def scan_of_a_length(m, x, xs, n):
    return m.ops.scan(lambda h, _: (m.f(h) + x, h), x, None, length=3)


@body()
def carries_change_places(m, x, xs, n):
    def step(c, row):
        a, b, view = c
        return (b, m.f(a + row + view.t()), a.t()), b

    return m.ops.scan(step, (x, x.sin(), x.t()), xs), m.ops.fori_loop(0, 3, lambda i, c: c[::-1], (x, x.cos()))


@body()
def one_carry_and_nothing_else(m, x, xs, n):
    return m.ops.fori_loop(0, 4, lambda i, h: h.sin(), x.detach()) * x


@body(calls=count)
def buffer_of_the_root_assigned(m, x, xs, n):
    def step(i, h):
        m.calls += 1
        m.calls = m.calls + 1
        return h + m.calls

    return m.ops.fori_loop(0, 2, step, x)


@body()
def scan_unrolled(m, x, xs, n):
    return m.ops.scan(lambda h, row: (m.f(h + row), h), x, xs, unroll=2)


@body(total=lambda: torch.zeros(3))
def loops_for_their_writes_only(m, x, xs, n):
    def add(row):
        m.total.add_(row.detach().sum(0))

    m.ops.map(add, xs)
    m.ops.fori_loop(0, n, lambda i, _: add(xs[i]), None)
    m.ops.while_loop(lambda: m.total.abs().sum() < 1000, lambda: add(m.total[None]), ())
    return x * m.total.clone()


@body()
def tensor_bounds_and_counter_indexing(m, x, xs, n):
    return m.ops.fori_loop(n - 2, n + 2, lambda i, h: m.f(h + xs[i] + xs[-i, 1] + xs[:, i % 4, None][0]), x)


@body(zeros=True, a=count, b=count)
def branches_write_their_own_state(m, x, xs, n):
    def bump(counter):
        counter.add_(1)

    operand = x * 1
    m.ops.cond(n > 0, lambda: bump(m.a), lambda: bump(m.b))
    m.ops.cond(n > 0, bump, lambda t: None, (operand,))
    return operand, m.ops.cond(n < 0, m.f, lambda h: h, (x,))


@body()
def switch_clamps(m, x, xs, n):
    branches = [m.f, torch.sin, torch.cos, lambda h: h * 2]
    return m.ops.map(lambda index: m.ops.switch(index, branches, (x,)), torch.arange(-2, 7, device=x.device))


@body(w=weight)
def nan_in_the_untaken_branch(m, x, xs, n):
    return m.ops.cond(n > 0, lambda h: h * m.w, lambda h: torch.sqrt(-h.abs() * m.w), (x,))


@body(g=lambda: batch_norm_1d.build(), calls=count)
def cond_in_while_loop(m, x, xs, n):
    def step(i, h):
        m.calls.add_(1)
        return i + 1, m.ops.cond(i % 2 == 0, m.f, m.g, (h,)) + x

    return m.ops.while_loop(lambda i, h: i < n, step, (0, x))


@body(g=lambda: rebound_buffer.build())
def scan_in_scan(m, x, xs, n):
    def outer(h, row):
        h, ys = m.ops.scan(lambda c, r: (m.g(c + r), c.mean()), h, row)
        return m.f(h), ys

    return m.ops.scan(outer, x, xs[:2])


@body()
def while_loop_in_cond_in_scan(m, x, xs, n):
    def inner(h):
        return m.ops.while_loop(lambda i, h: i < n - 1, lambda i, h: (i + 1, m.f(h) + x), (0, h))[1]

    return m.ops.fori_loop(0, 3, lambda i, h: m.ops.cond(i != 1, inner, torch.cos, (h,)), x)


@body()
def tensors_in_lists_dicts_and_variables(m, x, xs, n):
    held, named, total = [x * 1, x * 2], {"a": x * 3, "pair": (x * 4, x * 5)}, x.sum()

    def step(i, _):
        nonlocal total
        held[0] = held[0].sin() + xs[i]
        held[1].add_(m.f(xs[i]))
        named["a"].mul_(0.5)
        named["pair"] = named["pair"][1], named["pair"][0].cos()
        total = total + held[1].mean()

    before = held[0]
    m.ops.fori_loop(0, 3, step, None)
    return held, named, total, before


@body()
def constants_made_in_the_body(m, x, xs, n):
    def step(i, h):
        return m.f(h) * torch.tensor([1.0, 2.0, 3.0], device=h.device) + torch.tensor(0.5) + h[:, [2, 0, 1]]

    return m.ops.fori_loop(0, 2, step, x)


@body(table=lambda: torch.zeros(3, 2))
def views_that_do_not_overlap(m, x, xs, n):
    left, right = m.table[:, 0], m.table[:, 1]

    def step(h, row):
        left.add_(row.detach()[0])
        right.sub_(left)
        return h + right, None

    return m.ops.scan(step, x, xs)[0]


@body(w=weight)
def initial_carry_without_grad(m, x, xs, n):
    return m.ops.while_loop(lambda i, h, g: i < n, lambda i, h, g: (i + 1, h * m.w, g + h), (0, x.detach(), x.detach()))


@body(w=weight, unused=weight, logged=weight, frozen=lambda: weight().requires_grad_(False))
def unused_frozen_and_non_leaf(m, x, xs, n):
    scale = m.w.exp()
    h, _ = m.ops.scan(lambda h, row: ((h * scale + row * m.frozen).tanh(), (h * 0 * m.logged).sqrt()), x, xs)
    return h.sum()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return -grad * w, 3 * (grad * x).sum(0)


@body(w=weight)
def detach_no_grad_and_custom_function(m, x, xs, n):
    def step(h, row):
        with torch.no_grad():
            shift = (h * m.w).mean(0)
        return Reversed.apply(h, m.w).tanh() + h.detach() * row + shift, None

    return m.ops.scan(step, x.detach(), xs)[0]


@body()
def cache_filled_with_gradients(m, x, xs, n):
    cache = torch.zeros_like(xs)

    def step(i, h):
        cache[i] = m.f(h)
        return h.sin() + cache.mean(0)

    return m.ops.fori_loop(0, n, step, x), cache


@body(linear=lambda: nn.Linear(3, 3))
def torch_checkpoint_in_the_body(m, x, xs, n):
    def step(h, row):
        return checkpoint(lambda t: m.linear(t).tanh(), h + row, use_reentrant=False), None

    return m.ops.scan(step, x, xs)[0]


@body()
def scan_with_checkpoints(m, x, xs, n):
    return m.ops.scan(lambda h, row: (m.f(h + row), h.sum(0)), x, xs, checkpoints=2)


@body(w=weight)
def inner_optimizer_step(m, x, xs, n):
    def step(w, row):
        gradient = torch.func.grad(lambda w: ((row * w * m.w).tanh() - x).pow(2).mean())(w)
        return w - 0.1 * gradient, None

    return m.ops.scan(step, torch.ones_like(m.w), xs)[0]


class Masked(nn.Module):
    def forward(self, pair, mask, *, scale):
        return pair[1], (pair[0] * mask * scale).sin()


@body(layers=lambda: nn.ModuleList(Masked() for _ in range(3)))
def layers_without_parameters_take_arguments(m, x, xs, n):
    return m.ops.scan_layers(m.layers, (x, xs[0]), xs[1] > 0, scale=2.0)
