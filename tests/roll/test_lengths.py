"""Exported programs and ONNX files that take any length."""

import copy

import pytest
import torch
from field_loops import Advantages, AttentionDecoder, Crf, Kalman, NormLstm, SpikingNet
from harness import ON_XLA, assert_same, state, to
from roll_harness import stock_loops

import hopcompat as hc

pytestmark = pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")

STEPS = torch.export.Dim("steps", max=1000)
LONGER = torch.export.Dim("steps", min=3, max=1000)  # for a result that is one shorter
LENGTHS = {
    NormLstm: [{1: STEPS}],
    AttentionDecoder: [None, {1: LONGER}, {0: LONGER}],
    Advantages: [{0: STEPS}] * 3,
    SpikingNet: [{0: STEPS}],
    Kalman: [{1: STEPS}, {0: STEPS}],
    Crf: [{0: STEPS}] * 2,
}


def sampled(kinds, default):
    params = [pytest.param(kind, marks=[pytest.mark.full] * (kind is not default), id=kind.__name__) for kind in kinds]
    return pytest.mark.parametrize("kind", params)


@sampled(LENGTHS, Crf)
def test_export(kind):
    model = kind()
    program = hc.export(hc.roll(model, strict=True), to(model.inputs(6), "cpu"), dynamic_shapes=LENGTHS[kind])
    assert len(stock_loops(program)) == 1
    exported, twin = program.module(), copy.deepcopy(model)
    for steps in (9, 3) if kind is AttentionDecoder else (9, 1, 2, 3):
        args = model.inputs(steps)
        with torch.no_grad():
            assert_same(exported(*args), twin(*args))
        assert_same(state(exported), state(twin))


@sampled([NormLstm, Crf], NormLstm)
def test_onnx(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path = kind().eval(), str(tmp_path / "model.onnx")
    hc.onnx.export(hc.roll(model, strict=True), to(model.inputs(6), "cpu"), path, dynamic_shapes=LENGTHS[kind])
    session = onnxruntime.InferenceSession(path)
    for steps in (1, 2, 11):
        args = model.inputs(steps)
        feed = {given.name: arg.detach().numpy() for given, arg in zip(session.get_inputs(), args)}
        expected = torch.utils._pytree.tree_leaves(model(*args))
        assert_same([torch.from_numpy(result) for result in session.run(None, feed)], expected)
