"""Bad input gets our error, with the user's names and line, and leaves the model as it was."""

import contextlib
import itertools
import random

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, Fn, assert_same, compare, state
from torch import nn

import hopcompat as hc
from hopcompat import _compat, _requirements

MODES = [hc.lowered] if ON_XLA else [contextlib.nullcontext, hc.lowered]


def ones(*shape, **options):
    return torch.ones(shape, **options).to(DEVICE)


@contextlib.contextmanager
def refused(kind, *fragments):
    with pytest.raises(kind) as caught:
        yield
    assert isinstance(caught.value, ValueError)
    for fragment in (*fragments, f"at {__file__}:"):
        assert fragment in str(caught.value)


def once(body):
    return hc.fori_loop(0, 2, lambda i, h: body(h), ones(4, 3))


@pytest.mark.parametrize("mode", MODES)
def test_all_changed_carries_are_named_at_once(mode):
    def body(i, state):
        return i + 1, {"h": state["h"].bfloat16(), "c": state["c"][:1]}

    fragments = (
        '`state["h"]`',
        "float32[16, 32]",
        "bfloat16[16, 32]",
        ".to(torch.float32)",
        '`state["c"]`',
        "float32[1]",
    )
    with mode(), refused(hc.CarryError, *fragments):
        hc.while_loop(lambda i, _: i < 2, body, (0, {"h": ones(16, 32), "c": ones(2)}))


BAD_CALLS = {
    "structure": (lambda: hc.scan(lambda h, x: ((h, h), x), ones(2), ones(3)), hc.CarryError, "structure", "`h`"),
    "count": (lambda: hc.while_loop(lambda a, b: a > 0, lambda a, b: a, (ones(), ones())), hc.CarryError, "`a, b`"),
    "device": (lambda: once(lambda h: h.to("meta")), hc.CarryError, "on meta"),
    "predicate": (
        lambda: hc.while_loop(lambda x: x > 0, lambda x: x, (ones(2),)),
        hc.ArgumentError,
        "bool[2]",
        ".all()",
    ),
    "float predicate": (lambda: hc.cond(ones(), torch.sin, torch.cos, (ones(),)), hc.ArgumentError, "one boolean"),
    "lengths": (
        lambda: hc.map(lambda x: x, {"a": ones(3), "b": ones(4)}),
        hc.ArgumentError,
        'xs["a"]: 3',
        'xs["b"]: 4',
    ),
    "length": (lambda: hc.scan(lambda c, x: (c, x), 0, ones(3), length=2), hc.ArgumentError, "xs: 3", "length: 2"),
    "dim": (lambda: hc.scan(lambda c, x: (c, x), 0, ones(3), dim=1), hc.ArgumentError, "no dimension 1"),
    "no pair": (lambda: hc.scan(lambda c, x: c, ones(), ones(3)), hc.ArgumentError, "(carry, y)"),
    "bare input": (lambda: hc.while_loop(torch.any, torch.sin, ones(2)), hc.ArgumentError, "`(x,)`"),
    "string": (lambda: hc.fori_loop(0, 1, lambda i, word: word, (ones(), "a")), hc.ArgumentError, "`word[1]` is a str"),
    "bound": (lambda: hc.fori_loop(0, 1.5, lambda i, c: c, ones()), hc.ArgumentError, "`upper`"),
    "option": (lambda: hc.scan(lambda c, x: (c, x), 0, ones(3), checkpoints=0), hc.ArgumentError, "`checkpoints`"),
    "xs written": (lambda: hc.map(lambda x: x.add_(1), ones(3, 2)), hc.StateError, "writes to `xs`"),
    "max_steps": (
        lambda: hc.while_loop(lambda x: x < 5, lambda x: x + 1, (ones(),), max_steps=3),
        hc.StepLimitError,
        "max_steps=3",
    ),
    "nested max_steps": (
        lambda: once(lambda h: hc.while_loop(lambda x: x.sum() > 0, lambda x: x, (h,), max_steps=3)[0]),
        hc.StepLimitError,
        "max_steps=3",
    ),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_call(name, mode):
    call, *expected = BAD_CALLS[name]
    with mode(), refused(*expected):
        call()


@pytest.mark.parametrize("mode", MODES)
def test_max_steps_may_be_reached_exactly(mode):
    with mode():
        assert hc.while_loop(lambda x: x < 4, lambda x: x + 1, (ones(),), max_steps=3)[0] == 4


@pytest.mark.parametrize("target", ["openxla"] if ON_XLA else ["aot_eager", "inductor", "export"])
def test_max_steps_is_an_error_after_compiling_too(target):
    model = Fn(lambda m, x: m.ops.while_loop(lambda x: x < 5, lambda x: x + 1, (x,), max_steps=3))
    torch._dynamo.reset()
    if target == "export":
        function = torch.export.export(model, (ones() * 2,)).module()
    else:
        function = torch.compile(model, backend=target, fullgraph=True)
    assert function(ones() * 2)[0] == 5
    with pytest.raises(RuntimeError, match="max_steps=3"):
        function(ones())


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(3)
        self.register_buffer("table", torch.zeros(4, 3))
        self.calls, self.seen, self.word = 0, [], ""
        self.numbers = itertools.count()


def swallowed(m, h):
    try:
        return h * h.sum().item()
    except ValueError:
        return h


def overlapping(m):
    first, second = m.table[:3], m.table[1:]
    return lambda m, h: h + first.add_(1).sum() + second.add_(1).sum()


BAD_BODIES = {
    "item": (lambda m, h: h * h.sum().item(), hc.TraceError, ".item()", "hopcompat.cond"),
    "index": (lambda m, h: [h, -h][m.bn.num_batches_tracked], hc.TraceError, "`model.bn.num_batches_tracked`"),
    "swallowed": (swallowed, hc.TraceError, ".item()"),
    "slice": (lambda m, h: h + h[:: m.bn.num_batches_tracked].sum(), hc.TraceError, "slice bound"),
    "unique": (lambda m, h: h + h.unique()[0], hc.TraceError, "depends on the data"),
    "numpy": (lambda m, h: h + h.detach().numpy().sum(), hc.TraceError, "NumPy"),
    "append": (lambda m, h: m.seen.append(h) or h, hc.StateError, "`model.seen`", "0 items", "1 items", "scan"),
    "string": (lambda m, h: setattr(m, "word", m.word + "a") or h, hc.StateError, "`model.word`", "before: ''"),
    "rank": (lambda m, h: setattr(m, "table", m.table[None]) or h, hc.StateError, "`model.table`"),
    "counter": (lambda m, h: setattr(m, "calls", m.calls + 1) or h * float(m.calls), hc.TraceError, "`model.calls`"),
    "random": (lambda m, h: h * random.random(), hc.StateError, "`random`"),
    "iterator": (lambda m, h: h * next(m.numbers), hc.StateError, "`model.numbers`"),
    "generator": (lambda m, h: h + torch.rand(3, generator=torch.Generator()).sum(), hc.StateError, "`generator`"),
    "shared": (lambda m, h: m.table.add_(h.detach()), hc.StateError, "`model.table`", ".clone()"),
    "backward": (lambda m, h: h.sum().backward() or h, hc.GradientError, "torch.func.grad"),
    "hook": (lambda m, h: m.bn.weight.register_hook(print) and h, hc.GradientError, "`model.bn.weight`"),
    "overlap": (None, hc.StateError, "`first`", "`second`"),
}


def untouched(model):
    assert (model.calls, model.seen, model.word) == (0, [], "")
    assert type(model.table) is torch.Tensor and not model.table.any()
    assert_same(state(model.bn), state(nn.BatchNorm1d(3)))
    assert not _compat.is_tracing() and not torch._C._len_torch_function_stack() and torch.is_grad_enabled()


def holder():
    model = Holder()
    model.bn.to(DEVICE)
    model.table = model.table.to(DEVICE)
    return model


@pytest.mark.parametrize("name", BAD_BODIES)
def test_bad_body(name):
    model = holder()
    body, *expected = BAD_BODIES[name]
    body = body or overlapping(model)
    with hc.lowered(), refused(*expected):
        once(lambda h: body(model, model.bn(h)))
    untouched(model)


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_the_body_s_own_exception_arrives_and_the_next_call_works(error):
    model = holder()
    apply = vars(_compat.function_apply_owner()).get("apply")

    def body(h):
        model.table = model.bn(h)
        model.calls += 1
        torch.set_grad_enabled(False)
        raise error

    with hc.lowered(), pytest.raises(type(error)) as caught:
        once(body)
    assert caught.value is error and vars(_compat.function_apply_owner()).get("apply") is apply
    untouched(model)
    compare(Fn(lambda m, x: m.ops.map(m.bn, x), bn=model.bn.cpu()), (torch.randn(2, 4, 3),), LOWERED)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", ["item", "append"])
def test_bad_body_under_compile(name, fullgraph):
    model = holder()
    body, kind, *_ = BAD_BODIES[name]
    torch._dynamo.reset()
    backend = "openxla" if ON_XLA else "aot_eager"
    function = torch.compile(lambda: once(lambda h: body(model, model.bn(h))), backend=backend, fullgraph=fullgraph)
    with pytest.raises(Exception if fullgraph or name == "item" else kind, match=r"side effect|\.item\(\)"):
        function()
    untouched(model)


def test_branches_must_agree():
    with hc.lowered(), refused(hc.CarryError, "`result[1]`", "branch 0: float32[2]", "branch 1: int64[2]"):
        hc.cond(ones() > 0, lambda x: (x, x), lambda x: (x, x.long()), (ones(2),))


def test_what_is_missing_is_named_with_the_command(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with refused(hc.SetupError, "no-such-compiler", "apt install g++"):
        _requirements.cpp_compiler()
    monkeypatch.setattr(_requirements.metadata, "version", lambda _: "2.1.0")
    with refused(hc.SetupError, "torch_xla 2.1.0 does not match", "pip install"):
        _requirements.torch_xla()
