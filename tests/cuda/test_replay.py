"""Scans that `hopcompat.compile` replays as CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import plain
import pytest
import torch
import torch.nn.functional as F
from harness import Fn, assert_same, compare
from replay_harness import Pair, compiled_waves, counting, matrices, normalized, recurrence, sequence, simulated, waves
from torch import nn

import hopcompat as hc
from hopcompat._backends.inductor import cuda_graphs, replay

pytestmark = pytest.mark.usefixtures("float64")


def test_training_with_state_new_weights_and_any_length(graphs):
    pair = Pair(normalized(recurrence))
    pair.check(sequence(15))
    captured, replayed, models = graphs.captured, graphs.replayed, (pair.model, pair.twin)
    for model in models:
        torch.optim.SGD(model.parameters(), 0.01).step()
    pair.check(sequence(9), sequence(2), sequence(6))
    for model in models:
        model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
    pair.check(sequence(13))
    for model in models:
        model.step[0].weight = nn.Parameter(model.step[0].weight.detach().flip(0))
    pair.check(sequence(4))
    assert graphs.captured == captured, "a new length needs no new graph, in forward or in backward"
    assert graphs.replayed == replayed + 2 * 8


def test_a_loop_of_many_blocks(graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_TRIPS", 4)
    Pair(normalized(recurrence)).check(sequence(14))
    assert (graphs.captured, graphs.replayed) == (2 * 2, 2 * 4)


def test_sizes_that_vary_and_any_grad_mode(graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_STAGES", 2)
    pair = Pair(normalized(recurrence), dynamic=True)
    for batch in (5, 7, 6, 5):
        for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
            with mode():
                pair.check(sequence(4, batch))
    assert graphs.replayed == 12


def shuffled(m, a, b, given):
    def step(carry, i):
        a, b, cache, same = carry
        old = cache[i % 4].clone()
        m.log[i % 4] = a + m.table[i % 4]
        return (b, a, cache.index_put(((i % 4).reshape(1),), old + a), same), (old, cache, same)

    return m.ops.scan(step, (a, b, given, a * 2), torch.arange(7, device=a.device))


@pytest.mark.parametrize("most_bytes", [2**24, 4000], ids=["copied", "in place"])
def test_carries_that_change_places_or_are_written_in_place(most_bytes, graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", most_bytes)
    pair = Pair(Fn(shuffled, log=torch.zeros(4, 40), table=torch.randn(400, 40)))
    with torch.no_grad():
        for call in range(4):
            if call == 2:  # What stays in place may move.
                pair.twin.table = torch.randn(400, 40)
                pair.model.table = pair.twin.table.cuda()
            pair.check((torch.randn(40), torch.randn(40), torch.randn(4, 40)))
    assert graphs.replayed >= 4 * 3


def test_dropout_is_new_in_each_replay_follows_the_seed_and_is_the_same_in_backward(graphs):
    function, rounds = hc.compile(lambda xs: hc.map(F.dropout, xs)), []
    for _ in range(2):
        torch.manual_seed(1)
        xs = [torch.ones(4, 64, device="cuda", requires_grad=True) for _ in range(2)]
        masks = [*map(function, xs)]
        assert all(torch.equal(torch.autograd.grad(mask.sum(), x)[0], mask) for mask, x in zip(masks, xs))
        rounds.append(torch.cat(masks))
    assert len(rounds[0].unique(dim=0)) == 8 and torch.equal(*rounds) and graphs.replayed == 2 * 4


def test_a_short_scan_in_a_scan_is_part_of_its_graph(graphs):
    def run(m, xs):
        def step(h, x):
            return m.ops.fori_loop(0, 4, lambda i, h: (h * m.w + x).sin(), h), h

        return m.ops.scan(step, xs[0], xs)

    compare(Fn(run, w=nn.Parameter(torch.rand(3))), (torch.randn(4, 3),), "tuned", grad=True)
    assert (graphs.captured, graphs.replayed) == (2, 4)


def test_a_cheap_branch_is_replayed_and_its_other_side_leaves_no_nan(graphs):
    def run(m, xs):
        def step(h, x):
            sides = [lambda: (h * m.w * x[0].abs()).sin(), lambda: h + (x[0] * m.w).sqrt(), lambda: h.flip(0)]
            h = m.ops.switch((x[0] > 0).long() + (x[0] > 1), sides)
            return h, h

        return m.ops.scan(step, xs[0], xs)

    xs = torch.tensor([-1.0, 0.5, 2.0, 0.25]).unsqueeze(1).repeat(1, 3).requires_grad_()
    compare(Fn(run, w=nn.Parameter(torch.rand(3) + 1)), (xs,), "tuned", grad=True)
    assert graphs.replayed == 4


def guarded_lookup(m, at):
    return m.ops.map(lambda i: m.ops.cond(i < 3, lambda: m.table[i], lambda: -m.table[0]), at)


def rare_product(m, at):
    return m.ops.map(lambda i: m.ops.cond(i > 99, lambda: (m.large @ m.large).sum(), lambda: m.table.sum()), at)


@pytest.mark.parametrize("function", [guarded_lookup, rare_product])
def test_an_unsafe_or_costly_side_runs_only_where_it_is_taken(function, graphs):
    model = Fn(function, table=torch.randn(3, 2), large=torch.randn(1024, 1024))
    compare(model, (torch.tensor([0, 7, 2, 99]),), "tuned")
    assert not graphs.captured


def test_threads_share_the_graphs(graphs):
    function, xs = compiled_waves(), list(matrices(8))
    function(xs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(function, xs)), [waves(plain, x) for x in xs])
    assert graphs.captured == 2 and graphs.replayed > len(xs)


def test_other_streams_and_the_user_s_own_graph(graphs):
    function, xs = compiled_waves(), matrices(2)
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream, x in [*zip(streams, xs)] * 2:
        with torch.cuda.stream(stream):
            results.append(function(x))
    torch.cuda.synchronize()
    assert_same(results, [waves(plain, x) for x in xs] * 2)
    assert graphs.captured == 2 * 2, "each stream has buffers of its own"
    x, own, replayed = xs[0], torch.cuda.CUDAGraph(), graphs.replayed
    with torch.cuda.graph(own):
        result = function(x)
    x.copy_(xs[1])
    own.replay()
    assert_same(result, results[1])
    assert graphs.replayed == replayed + 1


def test_the_user_s_own_graph_of_a_rolled_training_step():
    class Rolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.norm = nn.GRUCell(3, 3), nn.BatchNorm1d(3)

        def forward(self, xs):
            h = xs[0]
            for t in range(len(xs)):
                h = self.norm(self.cell(xs[t], h)) * 0.5
            return h

    model, twin, xs = Rolled().cuda(), Rolled(), torch.randn(4, 5, 3, device="cuda")
    twin.load_state_dict(model.state_dict())
    function, own, stream = hc.compile(hc.roll(model, strict=True)), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(function, model, xs):
        return torch.autograd.grad(function(xs).sin().sum(), list(model.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(function, model, xs)
    step(twin, twin, xs.cpu())
    with torch.cuda.graph(own, stream=stream):
        found = step(function, model, xs)
    xs.normal_()
    own.replay()
    assert_same((found, [*model.buffers()]), (step(twin, twin, xs.cpu()), [*twin.buffers()]))


def test_the_user_s_own_graph_draws_anew_although_a_draw_checks_its_arguments():
    function, own = hc.compile(lambda ps: hc.map(torch.bernoulli, ps)), torch.cuda.CUDAGraph()
    chances, draws = torch.full((4, 64), 0.5, device="cuda"), []
    function(chances)
    with torch.cuda.graph(own):
        result = function(chances)
    for _ in range(2):
        own.replay()
        draws.append(result.clone())
    assert len(torch.cat(draws).unique(dim=0)) == 8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_gpu_that_is_not_the_current_one(graphs):
    pair = Pair(normalized(recurrence), device="cuda:1")
    for _ in range(2):
        pair.check(sequence(4))
    assert graphs.replayed == 4 and torch.cuda.current_device() == 0


def test_they_can_be_switched_off(graphs):
    x = matrices()
    assert_same(compiled_waves(options={"triton.cudagraphs": False})(x), waves(plain, x))
    assert not graphs.captured


def test_a_step_with_large_values_is_launched_from_python(graphs, monkeypatch):
    monkeypatch.setattr(replay, "LARGEST_VALUE", 100)
    x = matrices()
    assert_same(compiled_waves()(x), waves(plain, x))
    assert not graphs.captured


def test_a_misaligned_sequence_is_not_copied_on_each_trip():
    options = {"triton.cudagraphs": False}
    function = hc.compile(lambda xs: hc.scan(lambda h, x: (h * 0.5 + x * xs[0], None), xs[0], xs)[0], options=options)

    def allocated(xs):
        assert_same(function(xs), plain.scan(lambda h, x: (h * 0.5 + x * xs[0], None), xs[0], xs)[0])
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        function(xs)
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before

    xs = torch.randn(31, 3, device="cuda")
    assert allocated(xs[1:]) <= allocated(xs[:-1]) + 2 * xs.nbytes


def well_posed(x):
    return x @ x.mT + 4 * torch.eye(x.shape[-1], device=x.device, dtype=x.dtype)


def attended(x):
    heads = x.repeat(1, 4).view(1, 2, 4, 8)
    return F.scaled_dot_product_attention(heads, heads, heads)


CAPTURED = {
    "attention": attended,
    "convolution": lambda x: F.max_pool2d(F.conv2d(x[None, None], x[None, None, :3, :3], padding=1), 2),
    "sorting": lambda x: (x.sort(1)[0].cumsum(0), x.topk(2)[0].cumprod(1)),
    "solve": lambda x: torch.linalg.solve(well_posed(x), x),
}


@pytest.mark.parametrize("name", CAPTURED)
def test_torch_s_own_kernels_are_captured(name, graphs):
    pair = Pair(Fn(lambda m, xs: m.ops.map(CAPTURED[name], xs)))
    for _ in range(2):
        pair.check((torch.randn(4, 4, 4, dtype=torch.float32, requires_grad=True),))
    assert graphs.replayed >= 2


def eigenvalues(m, xs):
    return m.ops.map(lambda x: torch.linalg.eigvalsh(well_posed(x)), xs)


def test_a_step_that_needs_the_host_is_not_captured(graphs):
    calls = []

    @torch.library.custom_op("hopcompat_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * 2

    noted.register_fake(torch.empty_like)
    for function in (eigenvalues, lambda m, xs: m.ops.map(noted, xs)):
        compare(Fn(function), (torch.randn(4, 4, 4),), "tuned")
    assert not graphs.captured and len(calls) >= 2 * 2 * 4


def trusting(monkeypatch, function):
    """A model whose step is taken for one that only launches kernels."""
    monkeypatch.setattr(cuda_graphs, "_only_launches", lambda node: True)
    operator = torch.library.custom_op(
        f"hopcompat_tests::{function.__name__}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    return Pair(Fn(lambda m, xs: m.ops.scan(lambda h, x: (operator(h + x), h), xs[0], xs)))


def test_a_capture_that_fails_warns_once_and_leaves_all_in_order(graphs, monkeypatch):
    def waiting(x):
        return x * x.sum().sigmoid().item()

    pair = trusting(monkeypatch, waiting)
    with torch.no_grad(), pytest.warns(UserWarning, match="without CUDA graphs.*capturing one failed") as warned:
        for _ in range(2):
            pair.check((torch.randn(7, 3),))
    assert len(warned) == 1 and not graphs.replayed
    x = matrices()  # The generator works again.
    assert_same(compiled_waves()(x), waves(plain, x))
    assert graphs.replayed
    torch.cuda.empty_cache()


def test_a_graph_that_computes_something_else_is_not_used(graphs, monkeypatch):
    def forgetful(x):
        return x.clone() if x.is_cuda and torch.cuda.is_current_stream_capturing() else x.sin()

    pair = trusting(monkeypatch, forgetful)
    with torch.no_grad(), pytest.warns(UserWarning, match="first replay gave other results") as warned:
        for _ in range(2):
            pair.check((torch.randn(7, 3),))
    assert len(warned) == 1 and graphs.replayed == 1


def test_graphs_that_do_nothing_cost_one_warning_for_forward_and_backward(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    pair = Pair(normalized(recurrence))
    with pytest.warns(UserWarning, match="without CUDA graphs") as warned:
        pair.check(sequence(6), sequence(4))
    assert len([warning for warning in warned if "CUDA graphs" in str(warning.message)]) == 1


def test_sizes_that_keep_changing_hold_bounded_memory_and_stop_the_captures(graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_STAGES", 2)
    monkeypatch.setattr(replay, "MOST_CREDIT", replay.MOST_TRIPS + 3 * 16)
    pair, held = Pair(Fn(lambda m, xs: m.ops.scan(lambda h, x: (h.cos() + x, h), xs[0], xs)), dynamic=True), []
    with torch.no_grad():
        for width in range(14, 4, -1):
            pair.check((torch.randn(4, width),))
            held.append(torch.cuda.memory_allocated())
    assert graphs.captured == 4 and max(held[2:]) <= held[1]


@simulated
def test_the_graphs_and_their_memory_go_with_the_function():
    def held():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    x = matrices()
    compiled_waves()(x)  # What torch sets up once stays.
    before = held()
    with counting() as counts:
        function = compiled_waves()
        function(x)
        assert held() > before
        del function
        assert held() == before
    assert counts.replays == 2 and not counts.graphs


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 3)

    def forward(self, h, xs):
        ys = []
        for t in range(len(xs)):
            h = self.cell(xs[t], h)
            ys.append(h)
        return h, [torch.stack(ys)]


def normalized_scan(m, h, xs):
    return m.ops.scan(lambda h, x: (h := m.step(h + x), [h]), h, xs)


@simulated
@pytest.mark.parametrize(("kind", "grad"), [("batch norm", False), ("batch norm", True), ("rolled gru", True)])
def test_launches_and_kernels_a_trip(kind, grad):
    model = (Gru() if kind == "rolled gru" else normalized(normalized_scan)).cuda()
    h, xs = (tensor.detach().cuda() for tensor in sequence(48, batch=4))

    def counted(function):
        with counting() as counts, torch.set_grad_enabled(grad):
            total = function(h, xs)[1][0].sum()
            if grad:
                torch.autograd.grad(total, list(model.parameters()))
        return counts

    python, function = counted(model), hc.compile(hc.roll(model) if kind == "rolled gru" else model)
    counted(function)
    ours = counted(function)
    assert ours.launches + ours.replays <= 48 * (1 if grad else 0.5) and not ours.syncs
    assert ours.kernels - ours.launches <= python.kernels
