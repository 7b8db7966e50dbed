import copy

import pytest
import torch
from field_loops import LOOPS
from harness import DEVICE, ON_XLA, assert_same, state, to
from roll_harness import LOWERED, compare, stock_loops

import hopcompat as hc
from hopcompat._roll import outcomes


def loops(*default):
    """The others run with `--full`."""
    params = [
        pytest.param(kind, marks=[pytest.mark.full] * (kind.__name__ not in default), id=kind.__name__)
        for kind in LOOPS
    ]
    return pytest.mark.parametrize("kind", params)


@loops(*(["NormLstm", "Greedy"] if ON_XLA else [kind.__name__ for kind in LOOPS]))
def test_lowered(kind):
    model = kind()
    assert compare(model, [model.inputs(6)], LOWERED)


@loops(*(["Crf"] if ON_XLA else ["NormLstm", "FixedPoint"]))
def test_compiled(kind):
    model = kind()
    assert compare(model, [model.inputs(steps) for steps in (6, 9, 6)], "compiled")


def counts_until_done(xs):
    count, done = xs.new_zeros(3), xs.new_zeros(3, dtype=torch.bool)
    for x in xs:
        count[~done] += 1
        done |= x > 0.8
    return count


def stops_at_the_longest(xs):
    h = xs[0]
    for t in range(max((xs[0] * 0 + 7).long().tolist())):
        h = (h + xs[t]).tanh()
    return h


def reads_a_dict(xs):
    h, table = xs[0], {t: t % 3 for t in range(len(xs))}
    for t in range(len(xs)):
        h = h * table[t] + xs[t]
    return h


def assert_explain_foresees(model, args):
    model(*args)  # Torch fills its caches, in loops of its own.
    foreseen = {loop.line: loop.operator for loop in hc.explain(hc.roll(model), *args).loops}
    with outcomes.collecting() as found:
        hc.compile(hc.roll(model))(*args)
    assert foreseen and foreseen == {loop.line: loop.operator for loop in found.values()}


@pytest.mark.skipif(DEVICE != "cpu", reason="nothing here depends on the device")
@pytest.mark.parametrize("function", [counts_until_done, stops_at_the_longest, reads_a_dict])
def test_explain_agrees_with_compile(function):
    assert_explain_foresees(function, [torch.rand(12, 3)])


@pytest.mark.skipif(DEVICE != "cpu", reason="nothing here depends on the device")
@loops("Greedy")
def test_explain_agrees_with_compile_in_each_field(kind):
    assert_explain_foresees(model := kind(), model.inputs(6))


@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
@loops("Greedy", "Rssm")
def test_exported(kind):
    model = kind()
    args = to(model.inputs(6), "cpu")
    program = hc.export(hc.roll(model, strict=True), args)
    assert stock_loops(program)
    exported, twin = program.module(), copy.deepcopy(model)
    for _ in range(2):
        with torch.no_grad():
            assert_same(exported(*args), twin(*args))
        assert_same(state(exported), state(twin))
        args = model.inputs(6)
