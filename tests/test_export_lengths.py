"""Export takes a dynamic size to be at least 2. At length 1 a program is right, or raises."""

import pytest
import torch
from harness import ON_XLA, assert_same
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")

DYNAMIC = [{0: torch.export.Dim("steps")}]


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, xs):
        return self.function(xs)


def in_a_loop(xs):
    h = torch.zeros(3)
    for x in xs:
        h = h + (x / 2 if len(xs) > 1 else x)
    return h


def in_a_body(xs):
    return hc.map(lambda x: x if xs.shape[0] == 1 else x / 2, xs)


def outside(xs):
    return xs / 2 if xs.shape[0] - 1 else xs + 0


def as_advised(xs):
    return hc.map(lambda x: hc.cond(xs.shape[0] > 1, lambda: x / 2, lambda: x + 0), xs)


def of_no_account(xs):
    return hc.map(lambda x: x / 2 if xs.shape[0] + 1 > 1 else x, xs)


def exported(function, export=hc.export):
    return export(Of(function), (torch.ones(5, 3),), dynamic_shapes=DYNAMIC)


@pytest.mark.parametrize(
    ("function", "export"),
    [(hc.roll(in_a_loop, strict=True), hc.export), (in_a_body, torch.export.export), (outside, hc.export)],
)
def test_the_other_side_raises(function, export, tmp_path):
    before, program = torch.SymBool.__bool__, exported(function, export)
    assert torch.SymBool.__bool__ is before
    torch.export.save(program, tmp_path / "program.pt2")
    for module in (torch.export.load(tmp_path / "program.pt2").module(), program.run_decompositions().module()):
        assert_same(module(torch.ones(2, 3)), function(torch.ones(2, 3)))
        with pytest.raises(RuntimeError, match=r"test_export_lengths.py:\d+ is \w+ for a size of 1"):
            module(torch.ones(1, 3))


@pytest.mark.parametrize("function", [as_advised, of_no_account])
def test_right_at_every_length(function):
    module = exported(function).module()
    for length in (1, 2, 4):
        assert_same(module(torch.ones(length, 3)), function(torch.ones(length, 3)))


def test_an_onnx_file_raises_too(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    hc.onnx.export(Of(hc.roll(in_a_loop)), (torch.ones(5, 3),), tmp_path / "model.onnx", dynamic_shapes=DYNAMIC)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"xs": torch.ones(2, 3).numpy()})[0].tolist() == [1, 1, 1]
    with pytest.raises(Exception, match="for a size of 1"):
        session.run(None, {"xs": torch.ones(1, 3).numpy()})
