"""`hopcompat.onnx.export`: ONNX Runtime against the plain model, over several calls with the state fed back."""

import copy
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cases import BODIES, STATE, crossed
from harness import Fn, assert_same, reference, state
from onnxruntime.quantization import quantize_dynamic
from test_export import reading_plain_tensors
from torch import nn
from torch.utils import _pytree as pytree

import hopcompat as hc
from examples.mnist.model import BatchLoop, Net, TiedNet

HAS_LOOP = torch.__version__ >= "2.11"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def operators_of(graph):
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return {node.op_type for node in graph.node}.union(*map(operators_of, inner))


def check(model, calls, path, twin=None, **options):
    """Export on the first of `calls`, and run them all. Returns the file's operators."""
    twin, before = twin or reference(model), copy.deepcopy(state(model))
    exported = hc.onnx.export(model, calls[0], path, **options)
    assert_same(state(model), before)
    onnx.checker.check_model(path, full_check=True)
    proto = onnx.load(path)
    assert {entry.domain: entry.version for entry in proto.opset_import} == {"": exported.opset_version}
    assert exported.opset_version == (options.get("opset_version") or exported.opset_version)

    session, fed = onnxruntime.InferenceSession(path), dict(exported.state)
    assert [value.name for value in session.get_inputs()] == [*exported.inputs, *exported.state]
    names = [value.name for value in session.get_outputs()]
    assert names == [*exported.outputs, *exported.updates.values()]
    for number, args in enumerate(calls):
        arrays = [leaf.detach().numpy() for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        results = dict(zip(names, session.run(None, {**dict(zip(exported.inputs, arrays)), **fed})))
        fed = {name: results[exported.updates[name]] for name in fed}
        with torch.no_grad():
            expected = [leaf for leaf in pytree.tree_leaves(twin(*args)) if leaf is not None]
        assert_same([torch.tensor(results[name]) for name in exported.outputs], expected, f"call {number}, output")
        # What the file does not carry must not have moved.
        carried = {**before, **{name: torch.tensor(value) for name, value in fed.items()}}
        assert_same(carried, state(twin), f"call {number}, state")
    return operators_of(proto.graph)


def check_while_loop(model, calls, path, **options):
    if HAS_LOOP:
        assert "Loop" in check(model, calls, path, **options)
        return
    with pytest.raises(hc.SetupError, match=r"`while_loop`, and torch 2\.\d+.* is too old"):
        hc.onnx.export(model, calls[0], path)
    assert not path.exists()


@pytest.mark.parametrize("training", [False, True])
def test_mnist_while_loop(training, path):
    model, calls = BatchLoop(Net()).train(training), [(torch.randn(3, 4, 1, 28, 28),) for _ in range(3)]
    twin = Fn(lambda m, images: torch.stack([m.net(batch) for batch in images]), net=copy.deepcopy(model.net))
    check_while_loop(model, calls, path, twin=twin, opset_version=18)


@pytest.mark.parametrize("training", [False, True])
def test_mnist_fori_loop(training, path):
    model = TiedNet(repeats=2, channels=4).train(training)
    twin = copy.deepcopy(model)
    twin.rolled = False
    operators = check(model, [(torch.randn(4, 1, 28, 28),) for _ in range(3)], path, twin=twin)
    assert "Scan" in operators and "If" not in operators


def test_scan_with_a_dynamic_length(path):
    def forward(m, h, xs):
        return m.ops.scan(lambda h, x: (m.f(h + x), h.sum(0)), h, xs)

    calls = [(torch.randn(4, 3), torch.randn(length, 4, 3)) for length in (5, 2, 7, 1)]
    shapes = {"args": (None, {0: torch.export.Dim("length")})}
    assert "Scan" in check(Fn(forward, f=STATE["batch_norm_1d"].build()), calls, path, dynamic_shapes=shapes)


@pytest.mark.parametrize("has_outputs", [False, True])
def test_a_loops_body_can_be_quantized(has_outputs, path):
    def forward(m, h, xs):
        return m.ops.scan(lambda h, x: (m.f(h + x).tanh(), h if has_outputs else None), h, xs)

    model, args = Fn(forward, f=nn.Linear(8, 8)), (torch.randn(4, 8), torch.randn(5, 4, 8))
    exported = hc.onnx.export(model, args, path)
    quantize_dynamic(path, small := path.with_name("int8.onnx"), extra_options={"EnableSubgraph": True})
    assert {"MatMulInteger", "MatMul", "Gemm"} & operators_of(onnx.load(small).graph) == {"MatMulInteger"}
    found = onnxruntime.InferenceSession(small).run(None, {n: x.numpy() for n, x in zip(exported.inputs, args)})
    # Eight bits leave about two digits.
    torch.testing.assert_close(torch.tensor(found[0]), reference(model)(*args)[0], rtol=0, atol=0.05)


def test_stacked_outputs_of_no_rows(path):
    calls = [(torch.randn(shape),) for shape in ((3, 4), (0, 5), (2, 2))]
    shapes = {"args": (dict(enumerate(torch.export.dims("rows", "columns"))),)}
    model, twin = Fn(lambda m, xs: hc.map(torch.sin, xs)), Fn(lambda m, xs: xs.sin())
    assert "Scan" in check(model, calls, path, twin=twin, dynamic_shapes=shapes)


def test_a_dynamic_length_of_zero_in_nested_loops(path):
    def forward(m, table):
        def write(i, out):
            out[i] = m.ops.fori_loop(0, table.shape[1], lambda j, total: total + table[i][j], out.new_ones(()))
            return out

        return m.ops.fori_loop(0, table.shape[0], write, table.new_zeros(table.shape[0]))

    calls = [(torch.randn(shape),) for shape in ((3, 4), (0, 4), (2, 0), (1, 1))]
    shapes = {"args": (dict(enumerate(torch.export.dims("rows", "columns"))),)}
    assert "Scan" in check(Fn(forward), calls, path, dynamic_shapes=shapes)


@pytest.mark.parametrize("operator", ["map", "scan"])
def test_a_body_reads_tensors_that_are_no_buffers(operator, path):
    assert "Scan" in check(reading_plain_tensors(operator), [(torch.randn(4, 3),)], path)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)
        self.register_buffer("keys", torch.zeros(12, 4))
        self.register_buffer("values", torch.zeros(12, 4), persistent=False)
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        query, key, value = self.project(x).chunk(3)
        self.keys[self.position], self.values[self.position] = key.detach(), value.detach()
        self.position += 1
        scores = (self.keys @ query).masked_fill(torch.arange(12) >= self.position, -torch.inf)
        return x + scores.softmax(0) @ self.values


def test_kv_cache_a_step_a_call(path):
    check(Attention(), [(torch.randn(4),) for _ in range(4)], path)


def test_kv_cache_in_a_scan(path):
    model = Fn(lambda m, xs: m.ops.map(m.attention, xs), attention=Attention())
    assert "Scan" in check(model, [(torch.randn(3, 4),) for _ in range(3)], path)


def test_kv_cache_in_a_while_loop(path):
    model = Fn(lambda m, x, n: m.ops.fori_loop(0, n, lambda _, h: m.attention(h).tanh(), x), attention=Attention())
    check_while_loop(model, [(torch.randn(4), torch.tensor(trips)) for trips in (3, 0, 5)], path)


@pytest.mark.parametrize("operator", ["cond", "switch"])
def test_branches(operator, path):
    model, _ = crossed(operator, "batch_norm_1d")
    assert "If" in check(model, [(torch.randn(4, 3), torch.tensor(n)) for n in (3, -1, 0, 9)], path)


@pytest.mark.parametrize(
    "kind",
    [
        "batch_norm_cumulative",
        "two_names_for_one_layer",
        "instance_norm",
        "rebound_buffer",
        "parameter_written_under_no_grad",
        "spectral_norm",
        "observers",
    ],
)
def test_state_outside_a_loop(kind, path):
    check(STATE[kind].build(), [(torch.randn(4, 3),) for _ in range(3)], path)


@pytest.mark.parametrize("name", ["cond_in_while_loop", "while_loop_in_cond_in_scan"])
def test_nested(name, path):
    model, args = BODIES[name].build()
    check_while_loop(model, [args, args], path)


def test_max_steps_stays_an_error(path):
    def forward(m, x, n):
        return m.ops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h * 2), (0, x), max_steps=3)

    x = torch.ones(2)
    check_while_loop(Fn(forward), [(x, torch.tensor(3))], path, input_names=["x", "n"])
    if HAS_LOOP:
        with pytest.raises(Exception, match=r"Reshape node.*while_loop reached max_steps=3"):
            onnxruntime.InferenceSession(path).run(None, {"x": x.numpy(), "n": np.array(4)})


def test_assertion_stays_an_error(path):
    def forward(m, x):
        torch._assert_async(x.sum() > 0, "The sum is positive.")
        return x * 2

    check(Fn(forward), [(torch.ones(2),)], path, input_names=["x"], opset_version=13)
    with pytest.raises(Exception, match="The sum is positive"):
        onnxruntime.InferenceSession(path).run(None, {"x": -np.ones(2, np.float32)})


class Accumulate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("file", torch.arange(2.0))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x, seen, *, scale, shift):
        seen.add_(1)
        self.file.add_(x * scale + shift)
        self.last.copy_(x)
        return {"same": x, "nothing": None, "total": self.file}


def test_names_initial_values_and_a_written_argument(path):
    x, seen = torch.ones(2), torch.tensor(5)
    exported = hc.onnx.export(Accumulate(), (x, seen), path, kwargs={"shift": torch.ones(2), "scale": 3})
    assert (exported.inputs, exported.outputs) == (["x", "seen", "shift"], ["output_0", "output_1"])
    assert exported.updates == {"file": "file.next", "last": "last.next", "seen": "seen.next"}
    assert seen == 5
    onnx.checker.check_model(path, full_check=True)
    with np.load(path.with_name("model.state.npz")) as saved:
        initial = dict(saved)
    np.testing.assert_equal(initial, {"file": [0, 1], "last": [0, 0]})
    np.testing.assert_equal(initial, exported.state)
    results = onnxruntime.InferenceSession(path).run(
        ["output_0", "output_1", "file.next", "last.next", "seen.next"],
        {"x": x.numpy(), "seen": seen.numpy(), "shift": x.numpy() * 2, **initial},
    )
    assert [result.tolist() for result in results] == [[1, 1], [5, 6], [5, 6], [1, 1], 6]


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.5, -3e30], dtype=torch.bfloat16))
        self.register_buffer("calls", torch.tensor(2**40 + 1))

    def forward(self, x):
        self.total.add_(x)
        self.calls.add_(1)
        return x * 2


def test_state_in_a_dtype_that_numpy_lacks(path):
    model, beside = Narrow(), path.with_name("model.state.npz")
    exported = hc.onnx.export(model, (torch.ones(2, dtype=torch.bfloat16),), path)

    def assert_loads():
        loaded = hc.onnx.load_state(path)
        assert {name: array.dtype.name for name, array in loaded.items()} == {"total": "bfloat16", "calls": "int64"}
        assert loaded["total"].astype(np.float32).tolist() == model.total.tolist() and loaded["calls"] == 2**40 + 1

    with np.load(beside) as saved:
        assert saved["total"].tolist() == model.total.tolist()
    assert_loads()

    np.savez(beside, **exported.state)  # as earlier releases wrote it
    with np.load(beside) as saved:
        assert saved["total"].dtype == "V2"
    assert_loads()

    with pytest.raises(hc.ArgumentError, match="path of the ONNX file"):
        hc.onnx.load_state(beside)
    np.savez(beside, other=np.ones(2))
    with pytest.raises(hc.ArgumentError, match="`other`, which is no input"):
        hc.onnx.load_state(path)


def without_statistics():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32, track_running_stats=False), nn.ReLU()).eval()


@pytest.mark.parametrize("opset", [12, None])
def test_batch_norm_without_statistics(opset, path):
    if opset and torch.torch_version.TorchVersion(onnx.__version__) < "1.24":  # Its converter stops at 13.
        with pytest.raises(hc.ArgumentError, match="pass `opset_version=13`"):
            hc.onnx.export(without_statistics(), (torch.randn(1, 3, 64, 64),), path, opset_version=opset)
        opset = 13
    check(without_statistics(), [(torch.randn(1, 3, 64, 64),) for _ in range(2)], path, opset_version=opset)
    assert not path.with_name("model.state.npz").exists()


def test_batch_norm_without_statistics_in_a_loop(path):
    model = Fn(lambda m, xs: m.ops.map(m.net, xs), net=without_statistics())
    assert "Scan" in check(model, [(torch.randn(2, 1, 3, 64, 64),)], path)


def test_an_opset_too_low_names_the_lowest(path):
    model, calls = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), [(torch.randn(4, 3),)]
    with pytest.raises(hc.ArgumentError, match="Opset 9 cannot hold this model") as caught:
        hc.onnx.export(model, calls[0], path, opset_version=9)
    assert not path.exists()
    lowest = int(re.search(r"opset_version=(\d+)", str(caught.value))[1])
    check(model, calls, path, opset_version=lowest)
    with pytest.raises(hc.ArgumentError, match=f"The lowest that can is {lowest}"):
        hc.onnx.export(model, calls[0], path, opset_version=lowest - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": "18"}, "must be a positive int"),
        ({"opset_version": 999}, "opset"),
        ({"input_names": ["a", "b"]}, r"one name for each of \['input'\]"),
        ({"output_names": ["running_mean"]}, "Two values would be named `running_mean`"),
    ],
)
def test_bad_arguments(options, message, path):
    with pytest.raises(hc.ArgumentError, match=message):
        hc.onnx.export(nn.BatchNorm1d(3), (torch.randn(4, 3),), path, **options)
    assert not path.exists()


def test_missing_extra_names_the_command(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(hc.SetupError, match=r"`onnxscript`(?s:.*)pip install 'hopcompat\[onnx\]'"):
        hc.onnx.export(nn.ReLU(), (torch.ones(1),), path)
