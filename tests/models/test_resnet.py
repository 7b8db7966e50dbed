"""The identical residual blocks of a ResNet stage through `scan_layers`, in train mode."""

import pytest
import timm
import torch
import torchvision
from harness import TARGETS, Fn, compare
from torch import nn

# In float32, rounding flips a few ReLUs, and each flip changes a gradient by far more than rounding.
pytestmark = pytest.mark.usefixtures("float64")

# Backward through an exported program is torch's own.
MODES = [(target, target != "export") for target in TARGETS]


def check_stage(stage, channels, target, grad):
    """A stage's first block changes the shape, and the others are alike."""
    model = Fn(lambda self, x: self.ops.scan_layers(self.blocks, x), blocks=stage[1:]).train()
    x = torch.randn(2, channels, 6, 6).relu().requires_grad_(grad)
    lowerings = compare(model, (x,), target, grad=grad)

    norms = sum(isinstance(module, nn.BatchNorm2d) for module in stage[1].modules())
    for lowering in lowerings:
        assert lowering.call.label == "scan_layers"
        assert lowering.call.trips == len(stage) - 1
        # One block's worth of BatchNorm, however many blocks there are.
        assert str(lowering.record.step).count("aten._native_batch_norm_legit_functional") == norms


@pytest.mark.parametrize(("target", "grad"), MODES)
def test_torchvision_stage(target, grad):
    check_stage(torchvision.models.resnet34().layer2, 128, target, grad)


@pytest.mark.parametrize(("target", "grad"), MODES)
def test_pretrained_timm_stage(target, grad):
    check_stage(timm.create_model("resnet50.a1_in1k", pretrained=True).layer2, 512, target, grad)
