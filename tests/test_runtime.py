"""Life around the calls: changes between them, threads, memory, imports and the stock operators' conventions."""

import collections
import copy
import gc
import io
import mmap
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plain
import pytest
import torch
from cases import batch_norm_1d, crossed
from harness import DEVICE, LOWERED, ON_XLA, TARGETS, assert_same, lowerings, prepare, reference, state, sync
from torch import nn

import hopcompat as hc


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def sgd(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    "target", [target for target in TARGETS if target in ("lowered", "aot_eager", "xla", "openxla")]
)
def test_changes_between_calls_are_seen(target):
    model, (x, n) = crossed("while_loop", "batch_norm_1d")
    twin, other = reference(model), crossed("while_loop", "batch_norm_1d")[0].state_dict()
    function, _ = prepare(model.to(DEVICE), (), target)
    changes = [nn.Module.eval, sgd, nn.Module.train, lambda m: m.load_state_dict(other), nn.Module.double]
    for change in [*changes, lambda m: setattr(m.f[1], "momentum", 0.5)]:
        change(model), change(twin)
        x = x.to(twin.f[0].weight.dtype)
        with torch.no_grad():
            assert_same(function(x.to(DEVICE), n.to(DEVICE))[1].float(), twin(x, n)[1].float())
        assert_same(model.f[1].running_var.float(), twin.f[1].running_var.float())


def test_closure_values_are_never_stale():
    for scale in (2, 3, 3.5):
        with hc.lowered():
            assert hc.fori_loop(0, 2, lambda i, h: h * scale, torch.ones(()).to(DEVICE)) == scale**2  # noqa: B023


@pytest.mark.parametrize("calls", [30, pytest.param(10_000, marks=pytest.mark.full)])
def test_nothing_keeps_a_model_alive_and_fresh_closures_do_not_grow_memory(calls):
    def call(scale):
        model = batch_norm_1d.build().to(DEVICE)
        with hc.lowered():
            hc.fori_loop(0, 2, lambda i, h: model(h) * scale, torch.randn(4, 3).to(DEVICE)).sum().backward()
        sync()
        return weakref.ref(model), weakref.ref(model[1].running_mean)

    def in_use(calls):
        """Python's objects, and the bytes that the process holds."""
        for start in range(0, calls, 200):
            alive = [ref for _ in range(min(200, calls - start)) for ref in call(2.0)]
            gc.collect()
            assert not any(ref() is not None for ref in alive)
        del alive
        resident = (
            int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if sys.platform == "linux" else 0
        )
        return len(gc.get_objects()), resident

    before, after = in_use(max(10, calls // 50)), in_use(calls)
    assert after[0] - before[0] < 30
    assert after[1] - before[1] < 2**24


def test_inference_mode_deepcopy_and_pickling():
    model, args = crossed("scan", "rebound_buffer")
    twin, model = reference(model), model.to(DEVICE)
    with hc.lowered(), torch.no_grad() if ON_XLA else torch.inference_mode():  # torch_xla has no inference mode
        assert_same(model(*(arg.to(DEVICE) for arg in args)), twin(*args))
        assert_same(state(model), state(twin))
    model, args = crossed("scan", "batch_norm_1d")
    with hc.lowered():
        model.to(DEVICE)(*(arg.to(DEVICE) for arg in args))
    file = io.BytesIO()
    torch.save(copy.deepcopy(model).cpu(), file)
    assert_same(state(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), state(model))


def test_outputs_and_carries_in_containers_are_checked_on_every_eager_step():
    pair, x = collections.namedtuple("Pair", "h c"), torch.ones(2)
    for wrap in (lambda t: (x, t), lambda t: [x, None, t], lambda t: {"a": x, "b": t}, lambda t: pair(x, t)):

        def late(i, wrap=wrap):
            return wrap(x[:1].double() if i == 5 else x * i)

        assert_same(hc.map(late, torch.arange(5)), plain.map(late, torch.arange(5)))
        with pytest.raises(hc.CarryError, match="step 0 and step 5"):
            hc.map(late, torch.arange(7))
        with pytest.raises(hc.CarryError, match="float64"):
            hc.fori_loop(0, 7, lambda i, _: late(i), wrap(x))


def test_an_eager_output_keeps_the_value_of_its_step():
    total, kept = torch.zeros(2), []
    assert hc.map(lambda x: {"total": total.add_(x)}, torch.ones(6))["total"][:, 0].tolist() == [1, 2, 3, 4, 5, 6]

    def overwrites_late(i):
        kept.append(i * 1)
        return (kept[4].zero_() if i == 6 else kept[-1],)

    with pytest.raises(hc.StateError, match="earlier step"):
        hc.map(overwrites_late, torch.arange(8))


def test_threads_do_not_disturb_each_other():
    cases = [crossed("scan", "batch_norm_1d") for _ in range(4)]
    barrier = threading.Barrier(len(cases))

    def work(number):
        model, args = cases[number]
        twin, lowers = reference(model), number % 2 == 0 or ON_XLA
        function, _ = prepare(model.to(DEVICE), (), LOWERED if lowers else "eager")
        barrier.wait()
        with lowerings() as seen:
            for _ in range(4):
                actual, expected = function(*(arg.to(DEVICE) for arg in args)), twin(*args)
                actual[0].sum().backward(), expected[0].sum().backward()
        assert len(seen) == 4 * lowers
        assert_same((actual, model.f[0].weight.grad, state(model)), (expected, twin.f[0].weight.grad, state(twin)))

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(work, range(len(cases))))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()  # Dynamo would compile nothing any more.


@pytest.mark.parametrize("mode", [torch.no_grad, hc.lowered])
def test_the_newest_stock_conventions(mode):
    x, empty = torch.ones(2).to(DEVICE), torch.ones(0, 2).to(DEVICE)
    with mode():
        final, ys = hc.scan(lambda c, row: (c + row, c.sum()), x, empty)
        assert final.tolist() == [1, 1] and ys.shape == (0,)
        assert hc.scan(lambda c, _: (c + 1, c), x, None)[1] == []
        assert hc.scan(lambda c, row: (c, row[None]), x, torch.ones(2, 5).to(DEVICE), dim=-1)[1].shape == (1, 5, 2)
        assert hc.cond(True, lambda: 1, lambda: 2) == 1 and hc.switch(7, [lambda: 1, lambda: 2]) == 2
        assert hc.while_loop(lambda x: False, lambda x: x + 1, [x])[0].tolist() == [1, 1]
        assert hc.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1]), ((0, x),))[0][0] == 2
        assert hc.scan(lambda c, _: ({"b": c["a"], "a": c["b"]}, None), {"a": x, "b": -x}, length=1)[0]["a"][0] == -1


def test_importing_patches_nothing_and_loads_nothing_optional():
    python("""
import sys, torch
watched = [torch, torch.Tensor, torch.nn.Module, torch.autograd.Function, torch.nn.functional]
before = [dict(vars(thing)) for thing in watched]
import hopcompat
assert all(vars(thing)[key] is value for thing, held in zip(watched, before) for key, value in held.items())
assert not {"torch._dynamo", "torch._inductor", "onnx", "torchvision"} & set(sys.modules)
assert all(hasattr(hopcompat, name) for name in hopcompat.__all__)
""")


def test_without_a_private_hook_eager_mode_works_and_lowering_names_it():
    python("""
import torch, torch._dynamo
del torch._higher_order_ops.scan.__globals__["scan_op"]
import hopcompat as hc
run = lambda: hc.fori_loop(0, 3, lambda i, c: c + i, 0)
assert run() == 3
try:
    hc.lowered()(run)()
except hc.SetupError as error:
    assert "torch._higher_order_ops.scan.scan_op" in str(error)
else:
    raise AssertionError
""")


def _checked_and_branching(h, row):
    assert row.isfinite().all()
    return (h + row if row.sum() > 0 else h), h


def _python_loop(xs):
    h = None
    for row in xs:
        h = row if h is None else (h + row).sin()
    return h


_NORM, _LAYERS = nn.BatchNorm1d(3), nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
CALLS = {
    "while_loop": lambda xs: hc.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, _NORM(h)), (0, xs[0]))[1],
    "if": lambda xs: hc.scan(_checked_and_branching, xs[0], xs)[1],
    "first trip": lambda xs: hc.scan(lambda h, row: (row if h is None else h + row, row), None, xs)[0],
    "scan_layers": lambda xs: hc.scan_layers(_LAYERS, xs),
    "roll": hc.roll(_python_loop),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_s_tensors_are_freed_without_the_collector(name):
    """On XLA, a tensor that waits for the collector is also one more result of the next graph."""
    _NORM.to(DEVICE), _LAYERS.to(DEVICE)
    for is_first in (True, False):  # Torch's imports on the first call keep their frames.
        xs = torch.randn(9, 4, 3, device=DEVICE, requires_grad=True)
        alive = weakref.ref(xs)
        gc.disable()
        try:
            with hc.lowered():
                CALLS[name](xs).sum().backward()
            del xs
            assert is_first or alive() is None
        finally:
            gc.enable()
