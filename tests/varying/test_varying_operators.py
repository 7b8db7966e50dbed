"""Sizes that vary in the operators and in state, and the changes of size that are mistakes or cannot be had."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, STOCK_DEVICE, Fn, assert_same, compare, to
from roll_harness import compare as compare_rolled
from roll_harness import stock_loops
from test_onnx import HAS_LOOP, check
from torch import nn

import hopcompat as hc

varying = pytest.mark.skipif(ON_XLA, reason="XLA needs fixed shapes")
MODES = [contextlib.nullcontext] if ON_XLA else [contextlib.nullcontext, hc.lowered]


def longer(rows, x):
    return torch.cat([rows, (rows.sum(0) + x).tanh()[None]])


def in_a_scan(m, xs):
    return m.ops.scan(lambda rows, x: (longer(rows, m.f(x)), rows.sum(0)), xs[:0], xs)


def in_a_fori_loop(m, xs):
    return m.ops.fori_loop(0, len(xs), lambda i, rows: longer(rows, m.f(xs[i] + xs[:i].sum(0))), xs[:1])


def in_a_while_loop(m, xs):
    return m.ops.while_loop(lambda rows: rows.shape[0] < 9, lambda rows: longer(rows, m.f(xs[0])), (xs[:1],))


def shrinking(m, xs):
    def body(rest, h):
        return rest[1:][rest[1:] @ rest[0] < 1], m.f(h + rest[0])

    return m.ops.while_loop(lambda rest, _: rest.shape[0] > 0, body, (xs, xs[0]))


def in_a_branch(m, xs):
    return [m.ops.cond(x.sum() > 0, lambda x=x: longer(xs, m.f(x)), lambda: m.f(xs[2:])) for x in (xs[0], -xs[0])]


@varying
@pytest.mark.parametrize("target", ["eager", "lowered", "tuned", "export"])
@pytest.mark.parametrize("function", [in_a_scan, in_a_fori_loop, in_a_while_loop, shrinking, in_a_branch])
def test_carries_and_results(function, target):
    grad = target != "export"
    compare(Fn(function, f=nn.Linear(3, 3)), (torch.randn(6, 3, requires_grad=grad),), target, grad=grad)


class Remembering(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.norm, self.window = nn.BatchNorm1d(3), window
        self.register_buffer("seen", torch.randn(2, 3))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[None].detach()])[-self.window :]
        return self.norm(self.seen * x).amax(0)


@varying
@pytest.mark.parametrize("target", ["lowered", "tuned"])
@pytest.mark.parametrize("window", [5, 1000])
def test_state_that_grows_from_call_to_call(window, target):
    model = Fn(lambda m, xs: m.ops.map(m.f, xs), f=Remembering(window))
    compare(model, (torch.randn(6, 3, requires_grad=True),), target, grad=True, calls=3)


@varying
@pytest.mark.parametrize("target", ["lowered", "tuned"])
def test_a_list_of_caches_that_grows_in_step_with_a_carry(target):
    def forward(m, xs):
        def step(weights, x):
            m.caches = [torch.cat([cache, m.f(x)[None]]) for cache in m.caches]
            weights = torch.cat([weights, x[:1]])
            return weights, weights @ (m.caches[0] * m.caches[1])

        m.caches = [xs[:2], xs[1:3]]
        return m.ops.scan(step, xs[0, :2], xs), m.caches

    compare(Fn(forward, f=nn.Linear(3, 3)), (torch.randn(6, 3, requires_grad=True),), target, grad=True)


@varying
def test_draws_of_a_size_that_varies():
    def step(rows, _):
        rows = torch.cat([rows, torch.ones_like(rows[:1])])
        return rows, F.dropout(rows, 0.25).mean()

    with hc.lowered():
        means = hc.scan(step, torch.ones(50, 40, device=DEVICE), torch.zeros(20, device=DEVICE))[1]
    assert (means - 1).abs().max() < 0.08 and len(means.unique()) > 15


@pytest.mark.parametrize("mode", MODES)
def test_a_broadcast_and_a_new_rank_are_named(mode):
    x = torch.randn(4, 3).to(DEVICE)
    with mode(), pytest.raises(hc.CarryError, match=r"(?s)`h`.*Broadcasting widens it.*`h.expand\(4, 3\)`"):
        hc.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h + x), (0, x[:1]))
    with mode():
        assert_same(
            hc.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h + x), (0, x[:1].expand(4, 3)))[1], x[:1] + 3 * x
        )
    with mode(), pytest.raises(hc.CarryError, match=r"(?s)`h`.*number of dimensions"):
        hc.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h[None]), (0, x))


@varying
@pytest.mark.parametrize("keep", [lambda rows: rows, lambda rows: rows[-3:] * 2], ids=["appended", "rewritten"])
def test_the_gradient_at_a_result_is_whole_or_refused(keep):
    def function(xs):
        def step(carry, x):
            rows = keep(longer(carry[0], x))
            return (rows, rows.sum(0)), None

        return hc.scan(step, (xs[:2], xs[0]), xs)[0]

    xs = torch.randn(4, 3).to(DEVICE).requires_grad_()
    with hc.lowered():
        (rows, total), (alone, _) = function(xs), function(xs)
    rows.retain_grad(), alone.retain_grad()
    with pytest.raises(hc.GradientError, match="asks for the gradient at"):
        (rows.sum() + total.sum()).backward()
    alone.square().sum().backward()
    assert_same(alone.grad, 2 * alone)


EMPTY = {
    "index": lambda rest: rest[0],
    "max": lambda rest: rest.max(),
    "amax": lambda rest: rest.amax(0),
    "argmin": lambda rest: rest.argmin(0),
    "max along": lambda rest: rest.max(0).values,
    "topk": lambda rest: rest.topk(1, 0).values[0],
}


@varying
@pytest.mark.parametrize("wrap", [hc.lowered(), hc.compile], ids=["lowered", "compiled"])
@pytest.mark.parametrize("use", EMPTY)
def test_what_an_empty_tensor_lacks_is_an_error(use, wrap):
    def function(xs, steps):
        return hc.scan(lambda rest, _: (rest[1:], EMPTY[use](rest)), xs, steps)[1]

    xs, wrapped = torch.randn(6, 3).to(DEVICE), wrap(function)
    assert_same(wrapped(xs, xs), function(xs, xs))
    with pytest.raises((IndexError, RuntimeError, hc.HopCompatError)):
        wrapped(xs, torch.zeros(7, 3, device=DEVICE))


@varying
@pytest.mark.parametrize("target", ["lowered", "compiled"])
@pytest.mark.parametrize("use", [lambda rest, xs: (rest + xs[:3]).sum(0), lambda rest, xs: rest.squeeze(0).sum(0)])
def test_where_a_size_of_one_acts_otherwise_a_rolled_loop_gives_pythons_result(use, target):
    def function(xs):
        rest, total = xs[:3], xs[0]
        for x in xs:
            total = total + use(rest, xs)
            rest = rest[:1] if x[0] > 1 else rest
        return total

    xs = torch.randn(12, 3).index_fill(0, torch.tensor(5), 2)
    with pytest.warns(UserWarning, match="neither broadcast nor squeezed"):
        compare_rolled(function, [(xs,)], target, strict=False)


@varying
@pytest.mark.parametrize("use", [lambda n: isinstance(n, int), lambda n: len(str(n)), lambda n: len(range(n))])
def test_a_size_is_never_silently_something_else(use):
    def step(rows, x):
        n = rows.shape[0]
        return longer(rows, x * use(n)), None

    xs = torch.randn(12, 3).to(DEVICE)
    with hc.lowered(), pytest.raises(hc.HopCompatError, match="a size that varies"):
        hc.scan(step, xs, xs)


@varying
def test_outputs_of_different_sizes_are_refused():
    xs = torch.randn(5, 3).to(DEVICE)
    with hc.lowered(), pytest.raises(hc.HopCompatError, match="cannot be stacked"):
        hc.scan(lambda rows, x: (longer(rows, x), rows), xs, xs)


def until_large(m, xs, **options):
    return m.ops.while_loop(lambda rows: rows.abs().sum() < 20, lambda rows: longer(rows, xs[0]), (xs,), **options)[0]


@varying
def test_an_export_says_how_to_give_a_bound():
    xs = torch.randn(2, 3)
    with pytest.raises(hc.HopCompatError, match=r"(?s)`rows` grows.*`for _ in range\(limit\)`.*`max_steps`"):
        hc.export(Fn(until_large), to((xs,), STOCK_DEVICE))
    compare(Fn(lambda m, xs: until_large(m, xs, max_steps=40)), (xs,), "export")


def test_without_while_loops_an_export_needs_a_bound_too():
    def halve(m, x, **options):
        return hc.while_loop(lambda h: h.abs().max() > 0.1, lambda h: m.f(h) / 2, (x,), **options)[0]

    x = torch.randn(2, 3).to(STOCK_DEVICE)
    with pytest.raises(hc.TraceError, match=r"(?s)needs a bound.*`max_steps`"):
        hc.export(Fn(halve, f=nn.Tanh()), (x,), while_loops=False)
    program = hc.export(Fn(lambda m, x: halve(m, x, max_steps=4), f=nn.Tanh()), (x,), while_loops=False)
    assert stock_loops(program) == ["scan"]
    for given in x, x / 5, x * 0:
        assert_same(program.module()(given), halve(Fn(None, f=nn.Tanh()), given.cpu()))
    short = hc.export(Fn(lambda m, x: halve(m, x, max_steps=1), f=nn.Tanh()), (x,), while_loops=False)
    with pytest.raises(RuntimeError, match="max_steps=1"):
        short.module()(x * 9)


@pytest.mark.skipif(not HAS_LOOP or DEVICE != "cpu", reason="ONNX's Loop needs torch 2.11")
def test_onnx_holds_paths_of_any_length_for_a_batch(tmp_path):
    class Viterbi(nn.Module):
        def forward(self, scores):
            best, pointers, paths = scores[0], [], []
            for t in range(1, len(scores)):
                best, came_from = (best[:, :, None] * scores[t][:, None]).max(1)
                pointers.append(came_from)
            for row in range(scores.shape[1]):
                path = [best[row].argmax().item()]
                for came_from in reversed(pointers):
                    path.append(came_from[row, path[-1]].item())
                path.reverse()
                paths.append(path)
            return torch.as_tensor(paths)

    model, calls = Viterbi().eval(), [(torch.randn(length, 3, 4),) for length in (6, 11, 2)]
    length = [{0: torch.export.Dim("length")}]
    assert "Scan" in check(hc.roll(model, strict=True), calls, tmp_path / "model.onnx", model, dynamic_shapes=length)


def test_where_sizes_are_fixed_the_refusal_says_so_and_its_advice_works():
    def growing(xs):
        return hc.scan(lambda cache, x: (torch.cat([cache, x[None]]), None), xs[:2], xs)[0]

    def advised(xs):
        def body(position, cache):
            cache[position] = xs[position]
            return cache

        return hc.fori_loop(0, len(xs), body, torch.zeros_like(xs))

    def fixed(function):
        return function if ON_XLA else torch.compile(function, backend="eager", fullgraph=True)

    xs = torch.randn(20, 3).to(DEVICE)
    with pytest.raises(Exception, match=r"(?s)cannot vary on XLA.*plain `torch.compile`.*static cache"):
        fixed(growing)(xs)
    assert_same(fixed(advised)(xs), xs)


@varying
def test_explain_shows_the_loop():
    xs = torch.randn(2, 3).to(DEVICE)
    (site,) = hc.explain(Fn(until_large), xs).sites
    assert site.operator == "while_loop" and "rows" in [item.name for item in site.items]
