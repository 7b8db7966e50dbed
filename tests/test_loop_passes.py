"""What the loop passes move out of a step, and what a scan keeps for backward."""

import pytest
import torch
from cpp_harness import assert_agree, on_cpu, traced
from harness import Fn, assert_same, compare, gradients, loss, lowerings, reference
from test_cpp_generated import interpret
from torch import nn

import hopcompat as hc
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.optimize import optimized
from hopcompat._ir.records import all_nodes
from hopcompat._transforms import build

pytestmark = [on_cpu, pytest.mark.usefixtures("float64")]


def calls_in_loops(function, *args):
    graph = traced(function, *args)
    new = optimized(graph)
    assert_agree(evaluate(new, args, interpret), evaluate(graph, args, interpret))
    nodes = [inner for node in new.nodes if "record" in node.meta for inner in all_nodes(node.meta["record"])]
    return [str(node.target).split(".")[1] for node in nodes if str(node.target).startswith("aten")]


def test_only_the_recurrent_product_stays_in_the_step():
    def function(w, h, xs):
        def step(carry, x):
            h = (x[0].sin() @ w.t() + carry[0] @ w.exp()).tanh()
            return [h, carry[1] + (h.t() @ x[0]).t() + x[0].t() @ carry[0], h @ w]

        return build.scan(step, [h, w], [xs])

    calls = calls_in_loops(function, torch.randn(6, 6), torch.randn(2, 6), torch.randn(5, 2, 6))
    assert calls.count("mm") == 1 and "exp" not in calls


def test_a_product_that_would_store_much_more_than_the_loop_stays():
    def function(w, h, xs):
        return build.scan(lambda c, x: [c[0] + (x[0] @ w).tanh()], [h], [xs])

    assert "mm" in calls_in_loops(function, torch.randn(2, 50), torch.randn(1, 50), torch.randn(5, 1, 2))


def test_a_sum_that_the_step_reads_stays():
    def function(total, xs):
        return build.scan(lambda c, x: [c[0] + x[0].t() @ x[0], c[0].sum()], [total], [xs])

    assert "mm" in calls_in_loops(function, torch.randn(3, 3), torch.randn(5, 2, 3))


CELLS = {
    "rnn": (lambda: nn.RNNCell(5, 7), lambda m, c, x: (m.f(x, c[0]), c[1])),
    "gru": (lambda: nn.GRUCell(5, 7), lambda m, c, x: (m.f(x, c[0]), c[1])),
    "lstm": (lambda: nn.LSTMCell(5, 7), lambda m, c, x: m.f(x, c)),
    "gate": (lambda: nn.Linear(5, 7), lambda m, c, x: (c[1] * 0.5, (m.f(x) * c[0] + c[1].sin()).tanh())),
    "embedding": (lambda: nn.Embedding(5, 7, padding_idx=1), lambda m, c, x: (m.f(x.argmax(1)) * c[0].cos(), c[0])),
}


@pytest.mark.parametrize("name", CELLS)
def test_backward_repeats_no_product_and_keeps_no_more_than_the_python_loop(name):
    def run(m, carry, xs):
        return m.ops.scan(lambda c, x: (new := CELLS[name][1](m, c, x), new[0]), carry, xs)

    # More steps than a block holds, and no multiple of it.
    model, args = Fn(run, f=CELLS[name][0]()), ((torch.randn(9, 7), torch.randn(9, 7)), torch.randn(40, 9, 5))
    plan = compare(model, args, "tuned", grad=True)[-1].plan
    forward = {node.meta.get("origin") for node in plan._step.nodes if "mm" in str(node.target)}
    assert not forward & {node.meta.get("origin", 0) for node in plan._vjp.nodes}

    kept, model.plain = {}, True
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
    ):
        model(*args)
    python = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    assert 0 < plan.saved_bytes(40) <= python


def test_one_program_serves_every_batch_and_length():
    def run(m, xs):
        start = xs.new_zeros(xs.shape[1], 7)
        return m.ops.scan(lambda c, x: (new := m.cell(x, c), m.norm(new[0])), (start, start), xs)[1]

    model = Fn(run, cell=nn.LSTMCell(5, 7), norm=nn.LayerNorm(7))
    twin, function = reference(model), hc.compile(model)
    for number, sizes in enumerate([(9, 4), (70, 3), (11, 30), (200, 2)]):
        xs = torch.randn(*sizes, 5)
        with lowerings() as seen:
            actual, expected = function(xs), twin(xs)
        loss(actual).backward(), loss(expected).backward()
        assert_same((actual, gradients(model, ())), (expected, gradients(twin, ())))
        assert bool(seen) == (number < 2)
