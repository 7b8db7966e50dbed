"""Where torch takes other kernels on a GPU, or keeps some of its tensors on the host."""

import pytest
import torch
import torch.nn.functional as F
from harness import Fn, assert_same, compare, lowerings, prepare, reference
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hopcompat as hc
from hopcompat._ir.records import all_nodes
from hopcompat._trace.rules import recurrent


@pytest.mark.parametrize("target", ["lowered", "aot_eager", "tuned"])
def test_a_default_transformer_layer_trains(target):
    """With one seed its dropout is the same in each call, so backward must give the slope that two calls show."""
    model = Fn(lambda m, xs: hc.map(m.layer, xs), layer=nn.TransformerEncoderLayer(16, 2, 8, activation="gelu")).cuda()
    xs, direction, weights = torch.randn(3, 2, 8, 2, 16, device="cuda")
    function, _ = prepare(model, (), target)

    def value(step, seed=0):
        torch.manual_seed(seed)
        moved = (xs + step * direction).requires_grad_()
        return (function(moved) * weights).sum(), moved

    with lowerings() as seen:
        total, moved = value(0)
    slope = (torch.autograd.grad(total, moved)[0] * direction).sum()
    assert seen and value(0, seed=1)[0] != total
    torch.testing.assert_close(slope, (value(0.01)[0] - value(-0.01)[0]) / 0.02, rtol=0.01, atol=0.02)


KERNELS = {
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
}


def attention_around_a_branch(m, xs):
    """The attention's backward comes after the branch's, and so in another block than its forward."""

    def step(x):
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return m.ops.cond(x[0, 0, 0, 0] > 0, torch.sin, torch.cos, (y,))

    return m.ops.map(step, xs)


def constant_attention(m, xs):
    """Its forward is hoisted out of the loop that holds its backward."""
    first = xs[0]
    return m.ops.map(lambda x: F.scaled_dot_product_attention(first, first, first) * x, xs)


@pytest.mark.parametrize("function", [attention_around_a_branch, constant_attention])
@pytest.mark.parametrize("kernel", KERNELS)
def test_fused_attention_s_seeds_cross_no_block(kernel, function):
    backend, dtype = KERNELS[kernel]
    model, xs = Fn(function), torch.randn(4, 1, 2, 16, 64, device="cuda", dtype=dtype, requires_grad=True)
    compiled, twin = hc.compile(model), reference(model)
    with sdpa_kernel(backend), lowerings() as seen:
        for _ in range(3):
            actual, expected = value_and_gradient(compiled, xs), value_and_gradient(twin, xs)
            tolerance = 1e-4 if dtype == torch.float32 else 0.05
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert any(f"{kernel}_attention" in str(node.target) for node in all_nodes(seen[-1].record))


def value_and_gradient(function, x):
    y = function(x)
    return y, *torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("target", ["lowered", "inductor", "tuned", "export"])
@pytest.mark.parametrize("old_inductor", [False, True])
def test_a_predicate_on_the_host_leaves_results_on_their_devices(target, old_inductor, monkeypatch):
    if old_inductor:
        monkeypatch.setattr("hopcompat._compat.export.cond_needs_one_device", lambda: True)

    def run(m, flag, x, count):
        y, count = m.ops.cond(flag, lambda: (x.sin(), count + 1), lambda: (x.cos(), count - 1))
        return y * 2 + x, count * 2

    model, x, count = Fn(run), torch.randn(3, device="cuda"), torch.ones(2)
    function, _ = prepare(model, (torch.tensor(True), x, count), target)
    for flag in torch.tensor([True, False]):
        torch.testing.assert_close(function(flag.clone(), x, count), reference(model)(flag, x, count))


def cells(m, xs):
    def step(carry, x):
        h, c = m.lstm(x, carry)
        return (h.to(x.dtype), c.to(x.dtype)), m.gru(x, h)

    return m.ops.scan(step, (xs[0], xs[1]), xs)


def test_recurrent_cells_take_any_batch():
    model = Fn(cells, lstm=nn.LSTMCell(8, 8), gru=nn.GRUCell(8, 8, bias=False)).cuda()
    function, twin = hc.compile(model, dynamic=True), reference(model)
    with lowerings() as seen:
        for batch in (3, 4, 6):
            xs = torch.randn(5, batch, 8, device="cuda", requires_grad=True)
            assert_same(*(value_and_gradient(lambda xs, f=f: f(xs)[1], xs) for f in (function, twin)))
    assert len(seen) == 1


@pytest.mark.parametrize("target", ["lowered", "tuned"])
def test_recurrent_cells_under_autocast(target):
    model = Fn(cells, lstm=nn.LSTMCell(8, 8), gru=nn.GRUCell(8, 8)).cuda()
    xs = torch.randn(5, 3, 8, device="cuda")
    with torch.autocast("cuda", torch.float16), torch.no_grad(), lowerings() as seen:
        torch.testing.assert_close(prepare(model, (), target)[0](xs), reference(model)(xs), rtol=5e-3, atol=5e-3)
    assert seen


def test_a_cell_s_state_of_another_batch_raises_as_in_torch():
    cell, xs = nn.GRUCell(8, 8).cuda(), torch.randn(2, 3, 8, device="cuda")
    with hc.lowered(), pytest.raises(RuntimeError, match="batch size"):
        hc.map(lambda x: cell(x, x[:1]), xs)


@pytest.mark.parametrize("target", ["lowered", "tuned"])
def test_a_replayed_dropout_has_the_same_mask(target):
    def twice(x):
        before = torch.cuda.get_rng_state()
        first = F.dropout(x)
        torch.cuda.set_rng_state(before)
        return first, F.dropout(x)

    first, second = prepare(Fn(lambda m, xs: hc.map(twice, xs)), (), target)[0](torch.ones(4, 64, device="cuda"))
    assert torch.equal(first, second) and len(first.unique(dim=0)) == 4


@pytest.mark.parametrize("target", ["lowered", "tuned"])
def test_masked_attention_whose_bias_torch_pads(target):
    def run(m, xs, mask):
        return m.ops.map(lambda x: F.scaled_dot_product_attention(x, x, x, mask), xs)

    args = torch.randn(4, 2, 2, 5, 8, requires_grad=True), torch.randn(5, 5)
    compare(Fn(run), args, target, grad=True, calls=3)


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4),
    "lstm, projected and both ways": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru without bias": lambda: nn.GRU(3, 4, 2, bias=False),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


def over_sequences(m, xs):
    return m.ops.map(m.rnn, xs)


def operators_of(lowering):
    return [str(node.target) for node in all_nodes(lowering.record)]


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize(("kind", "target"), [*((kind, "lowered") for kind in RECURRENT), ("lstm", "tuned")])
def test_a_recurrent_layer_keeps_cudnn(kind, target):
    args = (torch.randn(4, 5, 2, 3, requires_grad=True),)
    called = operators_of(compare(Fn(over_sequences, rnn=RECURRENT[kind]()), args, target, grad=True)[0])
    assert called.count("hopcompat.rnn.default") == 1 and not any("mm" in name for name in called)


def test_dropout_between_recurrent_layers_is_the_same_in_backward():
    """Without biases and with ReLU the result is linear in the input, given the masks."""
    rnn = nn.RNN(3, 8, 3, nonlinearity="relu", bias=False, dropout=0.5).double().cuda()
    xs = torch.rand(2, 5, 2, 3, device="cuda", dtype=torch.float64, requires_grad=True)
    with hc.lowered(), lowerings() as seen:
        (y, gradient), (other, _) = (value_and_gradient(lambda xs: hc.map(rnn, xs)[0], xs) for _ in range(2))
    assert operators_of(seen[0]).count("hopcompat.rnn.default") == 3 and not torch.equal(y, other)
    assert_same((gradient * xs).sum(), y.sum())


@pytest.mark.usefixtures("float64")
def test_a_recurrent_layer_is_cells_in_an_export_and_without_cudnn():
    model, args = Fn(over_sequences, rnn=nn.GRU(3, 4)), (torch.randn(2, 3, 2, 3),)
    with torch.backends.cudnn.flags(enabled=False):
        seen = compare(model, args, "lowered", grad=True)
    with torch.no_grad(), lowerings() as exported:
        hc.export(model.cuda(), (args[0].cuda(),))
    assert not any("hopcompat" in name for lowering in (seen[0], exported[0]) for name in operators_of(lowering))


@pytest.mark.usefixtures("float64")
def test_a_recurrent_layer_does_without_a_cudnn_that_disagrees(monkeypatch):
    forward = recurrent._forward
    monkeypatch.setattr(recurrent, "_forward", lambda *args: [result + 1 for result in forward(*args)])
    monkeypatch.setattr(recurrent, "_cudnn_agrees", recurrent._cudnn_agrees.__wrapped__)
    seen = compare(Fn(over_sequences, rnn=nn.GRU(3, 4)), (torch.randn(2, 3, 2, 3),), "lowered", grad=True)
    assert "hopcompat.rnn.default" not in operators_of(seen[0])
