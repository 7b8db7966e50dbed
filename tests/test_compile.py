"""`hopcompat.compile`: each of its rewrites gives the Python loop's results. Speed is for the benchmarks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import plain
import pytest
import torch
import torch.nn.functional as F
from cases import batch_norm_1d
from harness import (
    DEVICE,
    ON_XLA,
    STOCK_DEVICE,
    Fn,
    assert_same,
    compare,
    compiled_runs,
    gradients,
    lowerings,
    reference,
    to,
)
from torch import nn

import hopcompat as hc
from hopcompat._backends import cpp
from hopcompat._backends.inductor import plan, rewrites

ON_CPU = DEVICE == "cpu"


@pytest.fixture
def ran():
    with compiled_runs() as back_ends:
        yield back_ends


def by(back_end, count):
    return ["compilers" if ON_XLA else back_end if ON_CPU else "inductor"] * count


def cell(m, h, xs):
    def step(h, x):
        h = m.bn(nn.functional.linear(h + x, m.linear.weight * m.gain.exp(), m.linear.bias)).tanh()
        return h, h

    return m.ops.scan(step, h, xs)


@pytest.mark.parametrize("grad", [False, True])
def test_a_small_step_runs_as_cpp(grad, ran):
    bn = nn.BatchNorm1d(8)
    nn.init.constant_(bn.weight, 0.5)
    model = Fn(cell, linear=nn.Linear(8, 8, bias=False), gain=nn.Parameter(torch.zeros(8)), bn=bn)
    compare(model, (torch.randn(16, 8), torch.randn(7, 16, 8)), "tuned", grad=grad, calls=3)
    assert ran == by("cpp", 3 * (1 + grad))


@pytest.mark.parametrize("options", [{}, {"options": {"epilogue_fusion": True}}])
def test_long_loops_and_their_errors(options, ran):
    def count(m, n, table):
        def body(i, total):
            return i + 1, total + table[i]

        return m.ops.while_loop(lambda i, _: i < n, body, (n * 0, 0)), m.ops.scan(lambda c, x: (c + x, c), 0, table)

    model, table = Fn(count), torch.arange(9000)
    function = hc.compile(model, **options)
    for n in (0, 4096, len(table)):
        assert_same(function(torch.tensor(n).to(DEVICE), table.to(DEVICE)), reference(model)(torch.tensor(n), table))
    assert [name for name in ran if name != "compilers"] == (
        [] if ON_XLA else by("inductor" if options else "cpp", 6 if options or not ON_CPU else 9)
    )
    if ON_CPU:
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            function(torch.tensor(len(table) + 1), table)


def test_dynamic_sizes_compile_once(ran):
    def run(m, h, xs):
        return m.ops.scan(lambda h, x: ((h * m.w + x).sin(), h[1:].sum(0)), h, xs)

    model = Fn(run, w=nn.Parameter(torch.rand(3)))
    twin, model = reference(model), model.to(STOCK_DEVICE)  # XLA has no dynamic sizes.
    torch._dynamo.reset()
    function = hc.compile(model, fullgraph=True, dynamic=True)
    for number, (length, batch) in enumerate([(5, 4), (9, 6), (3, 17)]):
        h, xs = torch.randn(batch, 3), torch.randn(length, batch, 3)
        with lowerings() as seen:
            actual, expected = function(h.to(STOCK_DEVICE), xs.to(STOCK_DEVICE)), twin(h, xs)
        actual[1].sum().backward(), expected[1].sum().backward()
        assert_same((actual, gradients(model, ())), (expected, gradients(twin, ())))
        assert bool(seen) == (number == 0)
    assert ran == ["cpp" if STOCK_DEVICE == "cpu" else "inductor"] * 6


@pytest.mark.usefixtures("float64")
def test_convolutions_are_kept_for_backward(ran):
    def layers(m, x):
        return m.ops.fori_loop(0, 3, lambda i, h: F.max_pool2d(m.bn(m.conv(h)), 3, 1, 1).sin(), x)

    x, model = torch.randn(2, 16, 4, 5), Fn(layers, conv=nn.Conv2d(16, 16, 3, padding=1), bn=nn.BatchNorm2d(16))
    seen = compare(model, (x,), "tuned", grad=True)
    assert seen[-1].plan.saved_bytes(3) == 3 * x.nbytes * (1 if ON_XLA else 4) and ("cpp" in ran) == ON_CPU


def test_threads_share_one_compiled_loop(ran):
    def run(x):
        return hc.scan(lambda h, _: ((h * x).cos(), h), x, length=2000)[1]

    function, xs = hc.compile(run), list(torch.rand(8, 64))
    function(xs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(function, xs)), [run(x) for x in xs])
    assert ran == ["cpp"] * 9


def test_rows_and_columns_of_a_square_carry():
    model = Fn(lambda m, x: m.ops.fori_loop(0, 2, lambda i, h: h + h[0] - 2 * h[:, 0] + h[1:, 1].sum(), x))
    compare(model, (torch.randn(3, 3),), "tuned")


def test_random_loops_draw_anew():
    def twice(x):
        return [hc.scan(lambda c, _: (c, torch.rand_like(c)), x, length=3)[1] for _ in range(2)]

    function, x = hc.compile(twice, fullgraph=True), torch.zeros(8, device=DEVICE)
    draws = torch.cat([*function(x), *function(x)]).cpu()
    assert len(draws.unique(dim=0)) == 12


def test_the_inlined_tanh():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.logspace(-30, 0, 1000), torch.tensor([0, torch.inf])])
    torch.testing.assert_close(rewrites._tanh(None, x).double(), x.double().tanh(), rtol=5e-7, atol=0)
    assert rewrites._tanh(None, torch.tensor(torch.nan)).isnan()


def caches(m, x, given):
    def step(i, c):
        late, written, total = c
        m.cache[i] = m.cache[i - 1] + x
        written[i] = written[i - 1] * 2 + x
        return (late.index_put((i.reshape(1),), total), written, total + late.sum(0) + written.sum(0)), x * i

    # The carries, the cache and the outputs have one shape, so that only their values show a mix-up.
    return m.ops.scan(lambda c, i: step(i, c), (given, given, x), torch.arange(5, device=x.device)), given * 1


def test_carries_are_written_in_place_and_their_old_values_are_still_seen(monkeypatch):
    decisions, decide = [], plan._overwrites
    monkeypatch.setattr(plan, "_overwrites", lambda *args: decisions.append(decide(*args)) or decisions[-1])
    model, args = Fn(caches, cache=torch.ones(5, 2000)), (torch.randn(2000), torch.randn(5, 2000))
    compare(model, args, "tuned")
    monkeypatch.setattr(cpp, "suits", lambda graph: False)
    compare(model, args, "tuned")
    assert 4 in map(len, decisions) or ON_XLA


UPDATES = {
    "index_add": lambda x, at, source: x.index_add(0, at, source),
    "index_copy": lambda x, at, source: x.index_copy(0, at, source),
    "index_put": lambda x, at, source: x.index_put((at,), source),
    "accumulate": lambda x, at, source: x.index_put((at,), source, accumulate=True),
    "index_fill": lambda x, at, source: x.index_fill(0, at[:2], source[0, 1]),
    "scatter": lambda x, at, source: x.scatter(0, at[:, None].expand(4, 4), source),
    "scatter_add": lambda x, at, source: x.scatter_add(0, at[:, None].expand(4, 4), source),
    "scatter_reduce": lambda x, at, source: x.scatter_reduce(0, at[:, None].expand(4, 4), source, "amax"),
    "select_scatter": lambda x, at, source: x.select_scatter(source[0], 1, 2),
    "slice_scatter": lambda x, at, source: x.slice_scatter(source[:3], 0, 1),
    "diagonal_scatter": lambda x, at, source: x.diagonal_scatter(source[0].flip(0)),
}
ALIASES = [lambda x: x, lambda x: x.t(), lambda x: x * 2, lambda x: x[1].expand(4, 4)]


@pytest.mark.parametrize("options", [None, {"epilogue_fusion": True}], ids=["default", "inductor"])
@pytest.mark.parametrize("role", ["carry", "row"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name != "index_add")) for name in UPDATES]
)
def test_an_update_never_overwrites_what_it_still_reads(name, role, options, ran):
    def run(ops, xs, at):
        def update(tensors):
            return [UPDATES[name](x, at, alias(x)) for x, alias in zip(tensors, ALIASES)]

        return (
            ops.fori_loop(0, 2, lambda i, c: update(c), [x[0] for x in xs]) if role == "carry" else ops.map(update, xs)
        )

    args = [torch.randn(3, 4, 4) for _ in ALIASES], torch.tensor([1, 3, 0, 2])
    assert_same(hc.compile(run, options=options)(hc, *to(args, DEVICE)), run(plain, *args))
    assert ran == by("inductor" if options else "cpp", 1)


def test_a_second_process_needs_no_compiler(tmp_path):
    code = """
import subprocess, sys, torch, hopcompat as hc
builds = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and "-shared" in args[1] and builds.append(args))
run = hc.compile(lambda x: hc.fori_loop(0, 4, lambda i, c: c * x, x))
x = torch.tensor(2.0, requires_grad=True)
assert torch.autograd.grad(run(x), x)[0] == 80
print(len(builds))
"""
    environment = {**os.environ, "HOPCOMPAT_CACHE_DIR": str(tmp_path / "cache")}
    builds = [int(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(2)]
    assert builds[0] >= 2 and builds[1] == 0


def test_it_is_a_decorator_changes_no_setting_and_compiles_once():
    before = torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy()
    model = Fn(lambda m, x: m.ops.fori_loop(0, 2, lambda i, h: m.f(h), x), f=batch_norm_1d.build().eval())
    twin, model, x = reference(model), model.to(DEVICE), torch.randn(4, 3)

    def function(x):
        return model(x)

    torch._dynamo.reset()
    with torch.no_grad():
        assert_same(hc.compile(fullgraph=True)(function)(x.to(DEVICE)), twin(x))
        with lowerings() as seen:
            assert_same(hc.compile(function)(x.to(DEVICE)), twin(x))
    assert not seen
    assert before == (torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy())
