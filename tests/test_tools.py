"""`check` and `explain`."""

import copy
import inspect

import pytest
import torch
from cases import crossed
from harness import DEVICE, Fn, assert_same, lowerings, state
from torch import nn

import hopcompat as hc
from hopcompat import _compat
from hopcompat._backends import cpp
from hopcompat._tools import targets

TARGET = "lowered" if DEVICE == "cpu" else DEVICE


def test_check_matches_and_leaves_everything_alone():
    model, args = crossed("while_loop", "batch_norm_1d")
    before, rng = copy.deepcopy(state(model)), torch.get_rng_state()
    chosen = ["lowered", "compile", "export"] if DEVICE == "cpu" else [DEVICE]
    with lowerings() as seen:
        report = hc.check(model, args, targets=chosen, grad=True)
    report.assert_ok()
    assert report and len(seen) >= len(chosen)
    assert [row.target for row in report.rows] == chosen and report.rows[0].gradients < 1e-3
    assert "match" in str(report) and "<table>" in report._repr_html_()
    assert_same(state(model), before)
    assert torch.equal(rng, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())


def test_check_runs_hopcompat_compile_by_default(monkeypatch):
    """A fault that only its back end has."""
    compile_graph = cpp.compile_graph

    def off_by_one(*args):
        code = compile_graph(*args)
        return lambda *args: [result + 1 for result in code(*args)]

    model, args = Fn(lambda m, x: hc.map(torch.sin, x)), (torch.ones(2, 2, requires_grad=True),)
    monkeypatch.setattr(targets, "absence", lambda target: "absent" * (target not in ("lowered", "hopcompat.compile")))
    assert hc.check(model, args, grad=True)
    monkeypatch.setattr(cpp, "compile_graph", off_by_one)
    report = hc.check(model, args)
    assert [(row.target, row.status) for row in report.rows] == [
        ("lowered", "match"),
        ("hopcompat.compile", "mismatch"),
    ]


def test_an_absent_device_is_no_pass(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    report = hc.check(*crossed("scan", "batch_norm_1d"), targets=["lowered", "cuda"])
    assert not report and [row.status for row in report.rows] == ["match", "absent"]


def faulty(m, x, loop):
    """Wrong in `m.b` from the sixth trip on, when traced."""

    def step(i, h):
        m.a.add_(1)
        m.b.add_((i >= 5) * float(_compat.is_tracing()))
        return h + m.b

    return hc.fori_loop(0, 9 if loop == "scan" else torch.tensor(9, device=x.device), step, x)


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_check_says_where_a_mismatch_begins(loop):
    report = hc.check(Fn(faulty, a=torch.zeros(()), b=torch.zeros(())), (torch.ones(2), loop), targets=[TARGET])
    (row,) = report.rows
    assert (row.status, row.first_trip, row.first_tensor, row.buffers) == ("mismatch", 6, "b", 4)
    with pytest.raises(AssertionError, match="begins on trip 6, in `b`"):
        report.assert_ok()


def test_tolerances_follow_the_dtype():
    model = Fn(lambda m, x: hc.map(lambda row: row * (1 + 1e-5 * _compat.is_tracing()), x))
    assert hc.check(model, (torch.ones(2, 2),), targets=[TARGET])
    assert not hc.check(model, (torch.ones(2, 2).double(),), targets=[TARGET])
    assert not hc.check(model, (torch.ones(2, 2),), targets=[TARGET], rtol=0, atol=0)


def test_check_says_when_randomness_is_the_cause():
    model = Fn(lambda m, x: hc.map(m.drop, x), drop=nn.Dropout())
    report = hc.check(model, (torch.ones(3, 50, requires_grad=True),), targets=[TARGET], grad=True)
    assert not report and report.rows[0].status == "random" and "random numbers" in str(report)


def test_a_target_that_fails_is_reported():
    report = hc.check(
        Fn(lambda m, x: hc.map(lambda row: row * row.sum().item(), x)), (torch.ones(2, 2),), targets=[TARGET]
    )
    assert not report and isinstance(report.rows[0].error, hc.TraceError)


def test_check_refuses_what_it_cannot_copy():
    model = nn.BatchNorm1d(3)
    with pytest.raises(hc.ArgumentError, match="closes over the module"):
        hc.check(Fn(lambda m, x: model(x), bn=model), (torch.ones(4, 3),))
    with pytest.raises(hc.ArgumentError, match="Choose one or more"):
        hc.check(model, (torch.ones(4, 3),), targets=["tpu"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.linear = nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def count(self):
        self.calls.add_(1)

    def forward(self, h, xs):
        def step(h, x):
            hc.cond(x.sum() > 0, self.count, lambda: None)
            return self.bn(self.linear(h + x)), None

        return hc.scan(step, h, xs)[0]


def test_explain_lists_state_and_runs_nothing():
    model = Net().to(DEVICE)
    before = {name: tensor.cpu().clone() for name, tensor in state(model).items()}
    explanation = hc.explain(model, torch.ones(4, 3).to(DEVICE), torch.ones(7, 4, 3).to(DEVICE))
    assert_same(state(model), before)
    loop, branch = explanation.sites
    assert (loop.operator, loop.depth, branch.operator, branch.depth) == ("scan", 0, "cond", 1)
    assert loop.names("carry") == ["h"]
    statistics = {f"self.bn.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    assert set(loop.names("written")) == {"self.calls", *statistics}
    assert set(loop.names("read")) == {f"self.{name}" for name, _ in model.named_parameters()}
    assert (loop.carried_bytes, loop.saved_bytes) == (48 + 4 + 12 + 12 + 8, 7 * 48)
    line = f"{__file__}:{inspect.getsourcelines(Net.count)[1] + 1}"
    assert [item.writes for item in branch.items] == [(("add_", line),)]
    assert [item.writes for item in loop.items if item.name == "self.calls"] == [(("add_", line),)]
    assert "self.bn.running_var" in str(explanation) and "self.bn.running_var" in explanation._repr_html_()
    assert "_native_batch_norm_legit_functional" in explanation.graph()


def test_explain_says_how_each_loop_runs():
    conv, x = nn.Conv1d(2, 2, 1), torch.ones(3, 2, 2, requires_grad=True)
    explanation = hc.explain(lambda: [hc.map(f, x) for f in (torch.tanh, torch.special.i0e, conv)])
    assert [site.runs_as for site in explanation.sites] == ["C++"] * 3
    assert [any("i0e" in name for name in site.torch_calls) for site in explanation.sites] == [False, True, False]
    assert not explanation.sites[0].torch_calls and "runs as C++, and calls torch for" in str(explanation)


def test_explain_gives_our_error_and_tolerates_code_outside_loops():
    with pytest.raises(hc.TraceError, match="reads the value"):
        hc.explain(lambda xs: hc.map(lambda x: x * x.item(), xs), torch.ones(3))
    log = []
    explanation = hc.explain(lambda xs: log.append(hc.map(torch.sin, xs).sum().item()), torch.ones(3))
    assert [site.operator for site in explanation.sites] == ["map"] and "outside any loop" in str(explanation)
    assert not log
