"""Python's numbers and a loop's index are on the device on which the Python loop would use them."""

import math

import pytest
import torch
from harness import assert_same, compiled_runs, lowerings
from torch import nn

import hopcompat as hc
from hopcompat._ir.records import all_nodes
from hopcompat._state import numbers

WAYS = {"eager": lambda function: function, "lowered": lambda function: hc.lowered()(function), "compiled": hc.compile}
every_way = pytest.mark.parametrize("way", WAYS)
every_lowering = pytest.mark.parametrize("way", ["lowered", "compiled"])


def run(function, way, *args):
    """The result, and the types of all values in the graphs."""
    torch._dynamo.reset()
    with lowerings() as seen, compiled_runs() as ran:
        result = WAYS[way](function)(*args)
    assert bool(seen) == (way != "eager") and bool(ran) == (way == "compiled")
    return result, [node.meta["spec"] for found in seen for node in all_nodes(found.record) if "spec" in node.meta]


@every_way
@pytest.mark.parametrize("upper", [3, torch.tensor(3)], ids=["int", "tensor"])
def test_the_index_follows_the_closure(way, upper):
    x, table = torch.randn(3, 2, device="cuda"), nn.Embedding(3, 2, device="cuda").requires_grad_(False)

    def body(i, total):
        return total + (table(i) * x[i]).sum()

    total, _ = run(lambda: hc.fori_loop(0, upper, body, 0.0), way)
    assert total.is_cuda
    assert_same(total, (table.weight * x).sum())


@every_way
def test_a_counter_follows_the_closure(way):
    table = nn.Embedding(3, 2, device="cuda").requires_grad_(False)
    _, rows = run(lambda: hc.scan(lambda i, _: (i + 1, table(i)), 0, length=3), way)[0]
    assert_same(rows, table.weight)


def test_the_index_stays_on_the_host_beside_a_table_there():
    x, table = torch.randn(3, device="cuda"), nn.Embedding(3, 2)
    total = hc.fori_loop(0, 3, lambda i, total: total + table(i).sum() * x[i], 0.0)
    assert_same(total, table.weight.sum(1).cuda() @ x)


@every_lowering
@pytest.mark.parametrize("number_first", [False, True])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_a_branch_s_number_goes_where_the_other_s_tensor_is(way, number_first, devices):
    x, scale = torch.ones(2, device=devices[1]), torch.ones(2)
    branches = [lambda: {"total": x.sum() * scale[0], "n": 1}, lambda: {"total": 0.5, "n": 2}]
    for index in (0, 1):
        position = torch.tensor(index ^ number_first, device=devices[0])
        result, _ = run(lambda i: hc.switch(i, branches[::-1] if number_first else branches), way, position)
        assert result["total"].device == x.device
        assert (result["total"].item(), result["n"].item()) == [(2.0, 1), (0.5, 2)][index]


@every_lowering
def test_a_tensor_of_the_index_is_made_on_the_default_device(way):
    table = torch.linspace(0, 1, 4)

    def loop(h):
        for i in range(4):
            made = torch.tensor([i]) + torch.full((4,), i / 2) + torch.where(table > 0.5, i, 2) + torch.as_tensor(i)
            h = h + (table * made).sum().to(h.device) + torch.tensor([i, 1], device=h.device) + h.new_full((2,), i)
        return h

    h = torch.ones(2, device="cuda")
    assert_same(run(hc.roll(loop, strict=True), way, h)[0], loop(h))


@every_lowering
def test_integer_arithmetic_stays_on_the_gpu_and_needs_no_float64(way):
    def loop(h):
        count = 1
        for i in range(4):
            count = count * 2 + i
            h = h + (2 * i - count) ** 2 // 3
        return h

    h = torch.ones(2, device="cuda")
    result, specs = run(hc.roll(loop, strict=True), way, h)
    assert_same(result, loop(h))
    assert specs and all(spec.device.type == "cuda" and spec.dtype != torch.float64 for spec in specs)


@every_lowering
@pytest.mark.parametrize("has_float64", [True, False])
def test_a_float_is_on_the_host_only_if_the_gpu_has_no_float64(way, has_float64, monkeypatch):
    monkeypatch.setattr(numbers, "WITHOUT_FLOAT64", () if has_float64 else ("cuda",))

    def loop(h):
        rate = 1.0
        for i in range(4):
            rate = rate * 0.9 + max(i, 0.5) + math.sqrt(i) / 3
            h = h * rate + torch.full_like(h, i / 3) + round(h.sum().item()) % 2
        return h, rate

    h = torch.ones(2, device="cuda")
    (result, rate), specs = run(hc.roll(loop, strict=True), way, h)
    assert_same(result, loop(h)[0])
    assert rate == pytest.approx(loop(h)[1], rel=1e-14)
    assert {spec.device.type for spec in specs if spec.dtype == torch.float64} == {"cuda" if has_float64 else "cpu"}


@every_lowering
def test_a_half_tensor_does_not_round_the_index(way):
    def loop(dt):
        stamps = []
        for step in range(70_000, 70_003):
            stamps.append(dt * step)
        return torch.stack(stamps)

    dt = torch.full((2,), 1e-3, dtype=torch.float16, device="cuda")
    assert torch.equal(run(hc.roll(loop, strict=True), way, dt)[0], loop(dt))
