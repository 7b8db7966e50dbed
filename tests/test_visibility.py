"""The log, the line on a terminal, the profiler, anomaly detection and the advice of `explain`."""

import inspect
import io
import logging
import re
import sys
import types
import warnings

import pytest
import torch
from harness import DEVICE
from torch import nn

import hopcompat as hc
from hopcompat import _errors, _reporting

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="nothing here depends on the device")
OPTIONS = types.SimpleNamespace(mode="add")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def total(h, xs):
    for x in xs:
        h = torch.tanh(h + x if OPTIONS.mode == "add" else h * x)
    return h


@pytest.fixture
def log(capsys):
    """The messages since it was last called."""
    logger = logging.getLogger("hopcompat")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    yield lambda: capsys.readouterr().err.splitlines()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


def test_the_log_has_each_step_and_what_has_changed(log, monkeypatch):
    compiled, loop = hc.compile(hc.roll(total)), f"`scan` at {line_of(total, 'for x')}"
    h, xs = torch.zeros(4, requires_grad=True), torch.rand(6, 4)
    compiled(h, xs).sum().backward()
    steps = [re.fullmatch(rf"hopcompat: (.*) {re.escape(loop)} in \d+\.\d\d s\.", line)[1] for line in log()]
    assert steps == ["Traced", "Compiled", "Validated", "Validated the code of", "Compiled the backward of"]
    compiled(h, torch.rand(9, 4))
    assert all("Validated" in line for line in log())

    def cause(*args):
        compiled(*args)
        return log()[0].removeprefix(f"hopcompat: {loop} needs a new program, since ")

    monkeypatch.setattr(OPTIONS, "mode", "multiply")
    assert cause(h, xs) == "`OPTIONS.mode` was 'add' and is now 'multiply'."
    assert cause(h.detach(), xs) == "`h.requires_grad` was True and is now False."
    assert (
        cause(h.detach(), xs[:, :1].clone())
        == "the shape or layout of `item` was float32[6, 4] and is now float32[6, 1]."
    )
    with torch.no_grad():
        assert cause(h, xs) == "grad mode was True and is now False."


def test_a_programs_own_log_and_a_pipe_stay_clean(capsys, monkeypatch):
    monkeypatch.setattr(_reporting, "QUIET_SECONDS", 0)
    root, stream = logging.getLogger(), io.StringIO()
    monkeypatch.setattr(root, "handlers", [logging.StreamHandler(stream)])
    level = root.level
    root.setLevel(logging.INFO)
    try:
        hc.compile(hc.roll(total))(torch.zeros(2), torch.rand(3, 2))
    finally:
        root.setLevel(level)
    assert not stream.getvalue() and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("is_long", [False, True])
def test_a_terminal_shows_a_long_first_call_and_is_wiped(is_long, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(_reporting, "QUIET_SECONDS", 0 if is_long else 10**6)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    hc.compile(hc.roll(total))(torch.zeros(2), torch.rand(3, 2))
    shown = terminal.getvalue()
    if is_long:
        assert re.search(r"\rhopcompat: tracing `scan` at .*test_visibility.py:\d+, \d+ s", shown)
        assert "compiling" in shown and "\n" not in shown and shown.endswith(" \r")
    assert bool(shown) == is_long


def test_the_profiler_shows_forward_and_backward():
    compiled, args = hc.compile(hc.roll(total)), (torch.zeros(4, requires_grad=True), torch.rand(6, 4))
    compiled(*args).sum().backward()
    with warnings.catch_warnings(), torch.profiler.profile() as profile:
        warnings.simplefilter("ignore")
        compiled(*args).sum().backward()
    loop = f"`scan` at {line_of(total, 'for x')}"
    assert {f"hopcompat: {loop}", f"hopcompat: the backward of {loop}"} <= {event.key for event in profile.events()}


def roots(w, xs):
    h = None
    for x in xs:
        y = w * x
        y = y.abs().sqrt()
        h = y if h is None else h + y
    return h


def until(w, xs):
    h, t = w * 0, 0
    while h.sum() < 1e3 and t < len(xs):
        y = (w * xs[t]).abs().sqrt()
        h, t = h + y, t + 1
    return h


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
@pytest.mark.parametrize("run", [hc.compile, hc.lowered()], ids=["compiled", "lowered"])
@pytest.mark.parametrize("function", [roots, until])
def test_a_nan_in_backward_is_traced_to_its_line_and_trip(function, run):
    w, xs = torch.ones(3, requires_grad=True), torch.rand(8, 3) + 1
    rolled = run(hc.roll(function, strict=True))
    with torch.autograd.detect_anomaly():
        rolled(w, xs).sum().backward()
        xs[5, 1] = 0
        with pytest.raises(RuntimeError, match="returned nan"):
            function(w, xs).sum().backward()
        with pytest.raises(hc.AnomalyError, match="returned nan") as caught:
            rolled(w, xs).sum().backward()
    assert f"{line_of(function, 'sqrt')} on trip 5." in str(caught.value) and isinstance(caught.value, RuntimeError)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_nan_in_forward_is_traced_into_an_inner_loop():
    def logs(w, table):
        h = w * 0
        for row in table:
            for x in row:
                h = h + (w * x).log()
        return h

    table = torch.rand(4, 5) + 1
    table[2, 3] = -1
    where = f"`aten.log.default` at {line_of(logs, '.log()')} on trip 2, and in the loop inside it on trip 3"
    with torch.autograd.detect_anomaly(), pytest.warns(UserWarning, match=re.escape(where)):
        hc.compile(hc.roll(logs, strict=True))(torch.ones((), requires_grad=True), table)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_program_that_is_traced_in_anomaly_mode_has_the_gradients_of_the_python_loop():
    def nested(w, table):
        h = w * 0
        for row in table:
            for x in row:
                h = (h + w * x).tanh()
        return h

    w, table = torch.ones((), requires_grad=True), torch.rand(6, 5) - 0.5
    with torch.autograd.detect_anomaly():
        found = torch.autograd.grad(hc.compile(hc.roll(nested, strict=True))(w, table), w)
        assert torch.is_anomaly_enabled()
    torch.testing.assert_close(found, torch.autograd.grad(nested(w, table), w))


def test_explain_names_what_costs_time():
    def slow(h, xs, layer):
        for x in xs:
            h = layer(h + x).sort()[0]
            print(h.sum())
        return h

    explanation = hc.explain(hc.roll(slow), torch.zeros(64, 512), torch.rand(3, 64, 512), nn.Linear(512, 512))
    sorts, products = (
        next(text for text in explanation.sites[0].advice if word in text) for word in ("sort", "million")
    )
    assert line_of(slow, "sort").rpartition("/")[2] in sorts and "17 million" in products and sorts in str(explanation)
    assert not hc.explain(hc.roll(total), torch.zeros(2), torch.rand(3, 2)).sites[0].advice


def test_every_error_is_exported():
    errors = {name for name, kind in vars(_errors).items() if isinstance(kind, type) and issubclass(kind, Exception)}
    assert errors <= set(hc.__all__) and re.fullmatch(r"\d+\.\d+\.\d+.*", hc.__version__)
