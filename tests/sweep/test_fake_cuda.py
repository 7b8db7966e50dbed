"""The sweep's tracing on fake CUDA tensors, which need no GPU. Torch chooses CUDA's kernels for them, and runs none.

Autograd's engine needs a real device, so no backward is traced here.
"""

import warnings

import pytest
import torch
from harness import ON_XLA, Fn, compare, lowerings
from sweep_cells import Pack, covering, is_allowed
from sweep_table import TABLE
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

import hopcompat as hc
from hopcompat._ir.records import Spec, all_nodes, is_random
from hopcompat._ir.tracer import trace_pure
from hopcompat._trace.rules import cells

pytestmark = pytest.mark.skipif(ON_XLA, reason="nothing here is on XLA, and torch_xla replaces nn.GRU")

# What torch raises, on some builds, where it wants to select the device
NO_DEVICE = (
    "not linked with support for cuda",
    "CUDA driver version is insufficient",
    "no NVIDIA driver",
    "not compiled with CUDA",
)


def fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def fake(mode, tensor):
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(mode, meta, torch.device("cuda", 0)).requires_grad_(tensor.requires_grad)


def move(mode, model):
    for layer in model.modules():
        for table in (layer._parameters, layer._buffers):
            table.update({name: fake(mode, tensor) for name, tensor in table.items() if tensor is not None})
        if isinstance(layer, nn.RNNBase):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of a build without cuDNN, and of a fake tensor's address
                layer._init_flat_weights()
    return model


def selects_devices():
    """Where torch cannot, a tensor that requires grad ends the process."""
    with FakeTensorMode() as mode:
        try:
            FakeTensor(mode, torch.empty(2, 2, device="meta"), torch.device("cuda", 0)).t().contiguous()
        except RuntimeError:
            return False
    return True


def types(results):
    return [(leaf.shape, leaf.dtype) for leaf in pytree.tree_leaves(results)]


def traces(cell):
    """False if this build of torch cannot get through the cell without a device."""
    mode, twin, pack = fake_mode(), Pack([cell], True), Pack([cell], False)
    inputs = [fake(mode, x) for x in pack.inputs()]
    move(mode, pack)
    with torch.set_grad_enabled(cell.grad):
        expected = twin(twin.inputs())
        try:
            with mode, lowerings() as seen:
                results = pack(inputs)
        except Exception as error:
            if is_allowed(cell, "inductor", error) or any(words in str(error) for words in NO_DEVICE):
                return False
            raise
    assert seen and types(results) == types(expected), cell
    assert all(leaf.is_cuda for leaf in pytree.tree_leaves(results)), cell
    return True


def test_every_entry_traces():
    with_grad = selects_devices()
    chosen = [cell._replace(grad=cell.grad and with_grad) for cell in covering(TABLE, "cuda")]
    assert sum(map(traces, chosen)) >= (len(chosen) - 4 if with_grad else len(chosen) // 5)


@pytest.mark.skipif(not selects_devices(), reason="this build of torch cannot track gradients of fake CUDA tensors")
def test_a_default_transformer_layer_draws_only_from_the_carried_seed():
    mode = fake_mode()
    model = move(mode, Fn(lambda m, xs: hc.map(m.layer, xs), layer=nn.TransformerEncoderLayer(16, 2, 8)))
    xs = fake(mode, torch.ones(2, 8, 2, 16))
    with mode, lowerings() as seen:
        assert model(xs).requires_grad
    nodes = all_nodes(seen[0].record)
    assert not any(map(is_random, nodes)) and any("softmax" in node.name for node in nodes)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_s_backward_reads_the_seeds_on_the_host_only_with_dropout(dropout):
    forward = torch.ops.aten._scaled_dot_product_efficient_attention.default
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default

    def both(arguments):
        (x,) = arguments
        kept = forward(x, x, x, None, True, dropout)
        return list(backward(x, x, x, x, None, *kept, dropout, [True, True, True, False])[:3])

    (graph,), _ = trace_pure([both], [Spec((1, 2, 8, 8), torch.float32, torch.device("cuda", 0))])
    (call,) = graph.find_nodes(op="call_function", target=forward)
    assert sorted(user.args[1] for user in call.users) == ([0, 1, 2, 3] if dropout else [0, 1])


@pytest.mark.parametrize("bias", [False, True])
def test_the_cells_that_stand_in_for_cuda_s_kernels(bias, monkeypatch):
    def run(m, xs):
        return m.ops.scan(lambda c, x: (c := m.lstm(x, c), m.gru(x, c[0])), (xs[0], xs[1]), xs)

    monkeypatch.setattr(cells, "_is_fused", lambda *_: True)
    model = Fn(run, lstm=nn.LSTMCell(3, 3, bias), gru=nn.GRUCell(3, 3, bias)).double()
    lowering, _ = compare(model, (torch.randn(3, 2, 3, dtype=torch.float64),), "lowered", grad=True)
    assert "unsafe_split" not in str(lowering.record.step)
