"""Loops that `hopcompat.compile` replays as CUDA graphs. Without a GPU, closures stand in for graphs and kernels."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, Fn, assert_same, compare, gradients, loss, reference, state, to
from torch import nn

import hopcompat as hc
from hopcompat._backends import cpp, inductor
from hopcompat._backends.inductor import cuda_graphs, plan, replay
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import inputs
from hopcompat._ir.sizes import resolve

pytestmark = [pytest.mark.skipif(ON_XLA, reason="XLA has its own loops"), pytest.mark.usefixtures("float64")]
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def uncompiled_block(mode, sizes, options, graph, overwrites):
    count = len(inputs(graph))

    def call(args):
        constant = functools.partial(resolve, dict(zip(sizes, args[count:])))
        results = evaluate(graph, args[:count], None, constant=constant)
        results = [result.clone(memory_format=torch.contiguous_format) for result in results]
        for position, operand in overwrites.items():
            args[operand].copy_(results[position])
        return [result for position, result in enumerate(results) if position not in overwrites]

    return plan.Block(call, overwrites, True)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """How many graphs were recorded, and how often they were replayed."""
    if DEVICE == "cpu":
        monkeypatch.setattr(cpp, "suits", lambda graph: False)
        monkeypatch.setattr(inductor, "compile_block", uncompiled_block)
        monkeypatch.setattr(cuda_graphs, "is_supported", lambda device: True)
        monkeypatch.setattr(cuda_graphs, "stream_to_replay_on", lambda device: 0)
        monkeypatch.setattr(cuda_graphs, "recorded", lambda launch, device: launch)
    counts, record = SimpleNamespace(recorded=0, replayed=0), cuda_graphs.recorded

    def counting(*args):
        def replayed():
            counts.replayed += 1
            graph()

        graph = record(*args)
        counts.recorded += graph is not None
        return graph and replayed

    monkeypatch.setattr(cuda_graphs, "recorded", counting)
    return counts


def recurrent():
    def run(m, h, xs):
        def step(h, x):
            h = m.bn(m.linear(h + x)).tanh()
            return h, (h, h.sum() > 0)

        return m.ops.scan(step, h, xs)

    bn = nn.BatchNorm1d(3)
    nn.init.constant_(bn.weight, 0.3)
    return Fn(run, linear=nn.Linear(3, 3), bn=bn)


def sequence(length, batch=5):
    """No row is a multiple of 16 bytes."""
    return torch.randn(batch, 3, requires_grad=True), torch.randn(length, batch, 3, requires_grad=True)


class Pair:
    """A model under `hopcompat.compile`, and the plain loop on a copy."""

    def __init__(self, model, **options):
        self.twin, self.model = reference(model), copy.deepcopy(model).to(DEVICE)
        self.function = hc.compile(self.model, **options)

    def check(self, *calls):
        """All calls come before the one backward, and before their results are looked at."""
        ours, theirs = to(calls, DEVICE), to(calls, "cpu")
        actual, expected = [self.function(*args) for args in ours], [self.twin(*args) for args in theirs]
        if torch.is_grad_enabled():
            loss(actual).backward()
            loss(expected).backward()
        assert_same((actual, ours, state(self.model)), (expected, theirs, state(self.twin)))
        assert_same(gradients(self.model, ours), gradients(self.twin, theirs))


def test_training_with_state_changed_parameters_and_any_length(graphs):
    pair = Pair(recurrent())
    for length in (7, 7, 255, 255):
        pair.check(sequence(length))
    recorded, replayed = graphs.recorded, graphs.replayed
    for lengths in ((9, 70), (2, 131, 16), (33,)):
        for model in (pair.model, pair.twin):
            model.linear.weight.data.mul_(0.9)
            model.linear.bias = nn.Parameter(model.linear.bias.detach() + 0.1)
        pair.check(*map(sequence, lengths))
    assert graphs.recorded == recorded, "a new length needs no new graph, in forward or in backward"
    assert graphs.replayed >= replayed + 2 * 9


def test_sizes_that_vary_and_any_grad_mode(graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_STAGES", 2)
    pair = Pair(recurrent(), dynamic=True)
    for batch in (5, 7, 5, 6, 7):
        for mode in (torch.inference_mode, torch.inference_mode, torch.no_grad, torch.inference_mode):
            with mode():
                pair.check(sequence(8, batch))
    assert graphs.replayed


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_a_while_loop_ends_when_its_test_says(checkpoints, graphs):
    def run(m, x, n):
        def body(i, h):
            m.trips += 1
            return i + 1, (h * m.w + i).sin()

        return m.ops.while_loop(lambda i, h: i < n, body, (0, x), checkpoints=checkpoints)

    pair = Pair(Fn(run, w=nn.Parameter(torch.rand(3)), trips=torch.tensor(0)))
    with torch.set_grad_enabled(checkpoints is not None):
        for n in (20, 0, 5, 4, 31):
            pair.check((torch.randn(3, requires_grad=True), torch.tensor(n)))
    assert graphs.replayed >= 40


def shuffled(m, a, b, given):
    def step(carry, i):
        a, b, cache, same = carry
        old = cache[i % 4].clone()
        m.log[i % 4] = a + m.table[i % 4]
        return (b, a, cache.index_put(((i % 4).reshape(1),), old + a), same), (old, cache, same)

    return m.ops.scan(step, (a, b, given, a * 2), torch.arange(13, device=a.device))


@pytest.mark.parametrize("most_bytes", [2**24, 4000], ids=["copied", "in place"])
def test_carries_that_change_places_or_are_written_in_place(most_bytes, graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", most_bytes)
    pair = Pair(Fn(shuffled, log=torch.zeros(4, 40), table=torch.randn(400, 40)))
    with torch.no_grad():
        for call in range(6):
            if call == 4:  # What stays in place may move.
                pair.twin.table = torch.randn(400, 40)
                pair.model.table = pair.twin.table.clone().to(DEVICE)
            pair.check((torch.randn(40), torch.randn(40), torch.randn(4, 40)))
    assert graphs.replayed


def test_each_replay_draws_anew_and_follows_the_seed(graphs):
    function = hc.compile(lambda x: hc.scan(lambda c, _: (c, torch.rand_like(c)), x, length=8)[1])
    x, rounds = torch.zeros(8, device=DEVICE), []
    for _ in range(2):
        torch.manual_seed(1)
        rounds.append(torch.cat([function(x) for _ in range(4)]))
    assert len(rounds[0].unique(dim=0)) == 32 and torch.equal(*rounds) and graphs.replayed == 6


def test_backward_sees_the_dropout_that_forward_drew(graphs):
    function, masks = hc.compile(lambda xs: hc.map(F.dropout, xs)), []
    for _ in range(4):
        xs = torch.ones(8, 64, device=DEVICE, requires_grad=True)
        masks.append(function(xs))
        assert torch.equal(torch.autograd.grad(masks[-1].sum(), xs)[0], masks[-1])
    assert len(torch.cat(masks).unique(dim=0)) == 32 and graphs.replayed >= 4


def test_loops_inside_a_loop_with_a_branch(graphs):
    def run(m, xs):
        def step(h, x):
            h = m.ops.fori_loop(0, 5, lambda i, h: (h * m.w + x).sin(), h)
            return m.ops.cond(x.sum() > 0, torch.cos, torch.neg, (h,)), h

        return m.ops.scan(step, xs[0], xs)

    compare(Fn(run, w=nn.Parameter(torch.rand(3))), (torch.randn(6, 3),), "tuned", grad=True)
    assert graphs.replayed


def waves(ops, x):
    return ops.scan(lambda h, _: ((h @ x).cos(), h), x, length=200)[1]


def test_threads_share_the_graphs(graphs):
    function, xs = hc.compile(functools.partial(waves, hc)), list(torch.rand(16, 4, 4, device=DEVICE) / 4)
    function(xs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(function, xs)), [waves(hc, x) for x in xs])
    assert graphs.replayed >= 3 * len(xs)


@pytest.mark.parametrize(
    "options",
    [
        {"options": {"triton.cudagraphs": False}},
        pytest.param({"mode": "max-autotune-no-cudagraphs"}, marks=pytest.mark.skipif(DEVICE != "cpu", reason="slow")),
    ],
)
def test_they_can_be_switched_off(options, graphs):
    x = torch.rand(4, 4, device=DEVICE) / 4
    assert_same(hc.compile(waves, **options)(hc, x), waves(hc, x))
    assert not graphs.recorded


def test_a_step_with_large_values_is_launched_from_python(graphs, monkeypatch):
    monkeypatch.setattr(replay, "LARGEST_VALUE", 100)
    x = torch.rand(4, 4, device=DEVICE) / 4
    assert_same(hc.compile(functools.partial(waves, hc))(x), waves(hc, x))
    assert not graphs.recorded


@on_gpu
def test_other_streams_and_the_user_s_own_graph(graphs):
    function, xs = hc.compile(functools.partial(waves, hc)), torch.rand(2, 4, 4, device=DEVICE) / 4
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream, x in [*zip(streams, xs)] * 3:
        with torch.cuda.stream(stream):
            results.append(function(x))
    torch.cuda.synchronize()
    assert_same(results, [waves(hc, x) for x in xs] * 3)
    x, own, replayed = xs[0], torch.cuda.CUDAGraph(), graphs.replayed
    with torch.cuda.graph(own):
        result = function(x)
    x.copy_(xs[1])
    own.replay()
    assert_same(result, results[1])
    assert graphs.replayed == replayed > 0


@on_gpu
def test_reduce_overhead_has_its_own_graphs_around_ours(graphs):
    def run(x):
        return waves(hc, (x @ x).sin()).sum(0) @ x

    function = hc.compile(run, mode="reduce-overhead")
    for x in torch.rand(5, 4, 4, device=DEVICE) / 4:
        x = x.clone()
        assert_same(function(x), run(x))
        torch.cuda.empty_cache()
    assert graphs.replayed


def well_posed(x):
    return x @ x.mT + 4 * torch.eye(x.shape[-1], device=x.device)


def attended(x):
    heads = x.repeat(1, 4).view(1, 2, 4, 8).float()
    return F.scaled_dot_product_attention(heads, heads, heads)


RECORDED = {
    "attention": attended,
    "convolution": lambda x: F.max_pool2d(F.conv2d(x[None, None], x[None, None, :3, :3], padding=1), 2),
    "sorting": lambda x: (x.sort(1)[0].cumsum(0), x.topk(2)[0].cumprod(1)),
    "solve": lambda x: torch.linalg.solve(well_posed(x), x),
    "factors": lambda x: (torch.linalg.cholesky(well_posed(x)), torch.linalg.inv(well_posed(x))),
}


@on_gpu
@pytest.mark.parametrize("name", RECORDED)
def test_torch_s_own_kernels_are_recorded(name, graphs):
    pair = Pair(Fn(lambda m, xs: m.ops.map(RECORDED[name], xs)))
    for _ in range(4):
        pair.check((torch.randn(4, 4, 4, dtype=torch.float32, requires_grad=True),))
    assert graphs.replayed >= 4


def eigenvalues(m, xs):
    return m.ops.map(lambda x: torch.linalg.eigvalsh(well_posed(x)), xs)


@on_gpu
def test_a_step_that_needs_the_host_is_not_recorded(graphs):
    calls = []

    @torch.library.custom_op("hopcompat_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * 2

    def on_both(m, xs):
        return m.ops.scan(lambda count, x: (count + 1, x.sin()), torch.zeros(2), xs)

    noted.register_fake(torch.empty_like)
    with torch.no_grad():
        for function in (eigenvalues, on_both, lambda m, xs: m.ops.map(noted, xs)):
            compare(Fn(function), (torch.randn(4, 4, 4),), "tuned", calls=4)
    assert not graphs.recorded and len(calls) == 2 * 4 * 4


@on_gpu
def test_a_recording_that_fails_leaves_all_in_order(graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_only_launches", lambda node: True)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        compare(Fn(eigenvalues), (torch.randn(4, 4, 4),), "tuned", calls=4)
    x = torch.rand(4, 4, device=DEVICE) / 4
    assert_same(hc.compile(functools.partial(waves, hc))(x), waves(hc, x))
    assert graphs.replayed
    torch.cuda.empty_cache()
