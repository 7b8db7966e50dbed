import copy

import pytest
import torch
from field_loops import LOOPS
from harness import ON_XLA, assert_same, state, to
from roll_harness import LOWERED, compare, stock_loops

import hopcompat as hc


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
