"""Rolled loops whose tensors grow or shrink, against Python on each target."""

import random

import pytest
import torch
from harness import DEVICE, ON_XLA, STOCK_DEVICE, assert_same, compiled_runs, lowerings, to
from roll_harness import compare, loss, stock_loops
from test_export import packaged
from test_onnx import HAS_LOOP, check
from torch import nn
from varying_loops import LOOPS

import hopcompat as hc

pytestmark = [pytest.mark.skipif(ON_XLA, reason="XLA needs fixed shapes"), pytest.mark.usefixtures("float64")]
ANY_LENGTH = [{0: torch.export.Dim("length", min=9)}, None]


def loops(*default):
    """The others run with `--full`."""
    names = [function.__name__ for function in LOOPS]
    assert set(default) <= set(names)
    marks = [[pytest.mark.full] * bool(default and name not in default) for name in names]
    return pytest.mark.parametrize("function", [pytest.param(f, marks=m, id=n) for f, m, n in zip(LOOPS, marks, names)])


def inputs(length, grad=False):
    return torch.randn(length, 4, requires_grad=grad), (torch.randn(4, 4) / 2).requires_grad_(grad)


def named(name):
    return next(function for function in LOOPS if function.__name__ == name)


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, xs, w):
        return self.function(xs, w)


@loops()
def test_lowered_with_gradients(function):
    assert compare(function, [inputs(9, grad=True)], "lowered")


@loops(*([] if DEVICE == "cpu" else ["cat_onto_a_carry", "greedy_suppression"]))
def test_compiled(function):
    assert compare(function, [inputs(9), inputs(13)], "compiled")


@loops("cat_onto_a_carry", *["sliding_window", "filters_its_rows", "falling_batch"] * (DEVICE == "cpu"))
def test_compiled_with_gradients(function):
    assert compare(function, [inputs(9, grad=True), inputs(13, grad=True)], "compiled")


@loops("from_no_row", "along_two_dimensions")
def test_with_the_options_of_inductor(function):
    compiled = hc.compile(hc.roll(function, strict=True), options={"size_asserts": True})
    with compiled_runs() as ran:
        for args in inputs(9), inputs(12):
            assert_same(compiled(*to(args, DEVICE)), function(*args))
    assert "inductor" in ran


@loops("cat_onto_a_carry", "cat_under_an_if", "grows_and_falls_back", "greedy_suppression", "emits_in_an_inner_while")
def test_exported_for_any_length(function):
    program = hc.export(hc.roll(Holder(function), strict=True), to(inputs(9), STOCK_DEVICE), dynamic_shapes=ANY_LENGTH)
    assert stock_loops(program)
    for args in inputs(9), inputs(14):
        assert_same(program.module()(*to(args, STOCK_DEVICE)), function(*args))


@pytest.mark.skipif(not HAS_LOOP or DEVICE != "cpu", reason="ONNX's Loop needs torch 2.11")
@loops("prefix_of_what_it_fills", "greedy_suppression", "walks_back_through_its_list")
def test_in_onnx_runtime(function, tmp_path):
    torch.set_default_dtype(torch.float32)
    model, calls = Holder(function).eval(), [inputs(9), inputs(14)]
    operators = check(hc.roll(model, strict=True), calls, tmp_path / "model.onnx", model, dynamic_shapes=ANY_LENGTH)
    assert operators & {"Loop", "Scan"}


@pytest.mark.skipif(torch.__version__ < "2.10" or DEVICE != "cpu", reason="AOTInductor needs torch 2.10 for a scan")
@loops("break_before_the_cat")
def test_in_a_package(function, tmp_path):
    program = hc.export(hc.roll(Holder(function), strict=True), inputs(9), dynamic_shapes=ANY_LENGTH)
    package = packaged(program, tmp_path)
    for args in inputs(9), inputs(14):
        assert_same(*[torch.utils._pytree.tree_leaves(f(*args)) for f in (package, function)])


@pytest.mark.parametrize("function", [named("break_before_the_cat"), named("greedy_suppression")])
def test_exported_without_while_loops(function):
    program = hc.export(hc.roll(Holder(function), strict=True), to(inputs(9), STOCK_DEVICE), while_loops=False)
    assert set(stock_loops(program)) == {"scan"}
    for args in inputs(9), inputs(9):
        assert_same(program.module()(*to(args, STOCK_DEVICE)), function(*args))


@pytest.mark.parametrize("name", ["from_no_row", "filters_its_rows", "greedy_suppression", "grows_and_falls_back"])
def test_the_shortest_inputs(name):
    calls = [inputs(length, grad=True) for length in (3, 2, 1)]
    assert compare(named(name), calls, "lowered")


@pytest.mark.skipif(DEVICE != "cpu", reason="The simulated GPU is too slow")
def test_a_long_loop_and_many_lengths_need_one_program():
    def until(xs, limit):
        while len(xs) < limit:
            xs = torch.cat([xs, (xs[-1] + xs[0]).sin()[None]])
        return xs

    calls = [(torch.randn(length, 4, requires_grad=True), torch.tensor(length + 150)) for length in (5, 2, 40, 64)]
    assert len(compare(until, calls, "compiled")) == 1


def test_a_second_derivative_and_forward_mode():
    def second(function, xs, w):
        (gradient,) = torch.autograd.grad(loss(function(xs, w)), w, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (xs, w))

    def tangents(function, *args):
        return torch.func.jvp(function, args, tuple(map(torch.ones_like, args)))

    function, args = named("cat_onto_a_carry"), inputs(5, grad=True)
    for derive in second, tangents:
        with lowerings() as seen:
            ours = derive(hc.lowered()(hc.roll(function, strict=True)), *to(args, DEVICE))
        assert_same(ours, derive(function, *args))
        assert seen


def test_under_vmap_it_stays_python():
    function, xs, w = named("cat_onto_a_carry"), torch.randn(3, 5, 4), torch.randn(4, 4)
    with pytest.warns(UserWarning, match="cannot vary on XLA, under `vmap`"):
        ours = hc.lowered()(torch.vmap(hc.roll(function), (0, None)))(*to((xs, w), DEVICE))
    assert_same(ours, torch.vmap(function, (0, None))(xs, w))


STEPS = (
    lambda rows, x: torch.cat([rows, x[None]]),
    lambda rows, x: torch.cat([x[None], rows, -x[None]]),
    lambda rows, x: rows[1:],
    lambda rows, x: rows[:-1],
    lambda rows, x: rows[-3:],
    lambda rows, x: rows[:4],
    lambda rows, x: rows[::2],
    lambda rows, x: rows.flip(0),
    lambda rows, x: rows[rows @ x > -0.5],
    lambda rows, x: rows.cumsum(0).sin() + x,
    lambda rows, x: rows if x[0] > 0 else rows[2:],
    lambda rows, x: rows * 2 if len(rows) % 2 else rows - x,
    lambda rows, x: (rows @ rows.T).softmax(1) @ rows,
    lambda rows, x: torch.cat([rows, rows.sum(0, keepdim=True).tanh()]),
)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 120))])
def test_generated_steps(seed):
    choices = random.Random(seed)
    first, second, third = choices.choices(STEPS, k=3)
    start = choices.randrange(4)

    def function(xs):
        rows, total = xs[:start], xs[0]
        for x in xs:
            rows = third(second(first(rows, x), x), x)
            total = total + rows.sum(0) + len(rows)
        return rows, total

    torch.manual_seed(seed)
    target = "compiled" if seed % 2 and DEVICE == "cpu" else "lowered"
    assert compare(function, [(torch.randn(n, 4, requires_grad=True),) for n in (9, 7)], target)
