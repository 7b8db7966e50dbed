"""While loops that do not wait for the host on each trip: as a node of a CUDA graph, or as blocks of trips."""

import pytest
import torch
from harness import Fn
from replay_harness import Pair, counting, normalized, simulated, with_blocks
from torch import nn

import hopcompat as hc
from hopcompat._backends.inductor import costs
from hopcompat._compat.cuda_graphs import has_while_nodes

pytestmark = pytest.mark.usefixtures("float64")


def counted_steps(m, h, n):
    return m.ops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, m.step(h + 0.5)), (0, h))


def test_batch_norm_moves_once_for_each_real_trip(graphs):
    pair = Pair(normalized(counted_steps))
    with torch.no_grad():
        for trips in (0, 1, 9, 0, 2, 3, 6, 7, 15):
            pair.check((torch.randn(5, 3), torch.tensor(trips)))
    assert graphs.captured == 1 and graphs.replayed >= 5


def test_no_trip_after_the_end_reads_or_writes_out_of_range(graphs):
    def run(m, table):
        def body(i, total):
            m.log[i] += total
            return i + 1, total + table[i] + 12 // (len(table) - i)

        return m.ops.while_loop(lambda i, _: i < len(table), body, (0, table[0]))

    pair = Pair(Fn(run, log=torch.zeros(7)))
    with torch.no_grad():
        for _ in range(2):
            pair.check((torch.randn(7),))
    assert graphs.replayed >= 2


def test_no_trip_after_the_end_draws(graphs):
    """The loop ends on a draw, and what is drawn afterwards is compared too."""

    def draws(**options):
        def until_small(x):
            return hc.while_loop(lambda i, x: x > 0.1, lambda i, x: (i + 1, torch.rand_like(x)), (0, x))

        torch.manual_seed(3)
        function, x = hc.compile(until_small, **options), torch.ones((), device="cuda")
        return [[*map(float, function(x)), float(torch.rand_like(x))] for _ in range(6)]

    replayed = draws()
    assert graphs.replayed and replayed == draws(options={"triton.cudagraphs": False})


@pytest.mark.parametrize(
    ("checkpoints", "segments"), [(None, (64,)), (2, (3,)), (2, ())], ids=["segments", "short segments", "trips"]
)
def test_training(checkpoints, segments, graphs, monkeypatch):
    monkeypatch.setattr("hopcompat._transforms.vjp.loop._SEGMENTS", segments)

    def run(m, x, n):
        def body(i, h):
            m.trips += 1
            return i + 1, (h * m.w + i).sin()

        return m.ops.while_loop(lambda i, h: i < n, body, (0, x), checkpoints=checkpoints)

    pair = Pair(Fn(run, w=nn.Parameter(torch.rand(3)), trips=torch.tensor(0)))
    for trips in (13, 1, 6) if segments else (7, 4):
        pair.check((torch.randn(3, requires_grad=True), torch.tensor(trips)))
    assert graphs.replayed


def test_a_failed_assertion_ends_the_loop(graphs):
    def run(x):
        def body(x):
            assert x < 8, "too large"
            return (x + 1,)

        return hc.while_loop(lambda x: x > 0, body, (x,))

    with pytest.raises(AssertionError, match="too large"):
        hc.compile(run)(torch.ones((), device="cuda"))
    assert graphs.replayed


def test_a_graph_that_does_nothing_does_not_hang_the_loop(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    pair = Pair(normalized(counted_steps))
    with torch.no_grad(), pytest.warns(UserWarning, match="first replay gave other results"):
        for trips in (1, 9, 9):
            pair.check((torch.randn(5, 3), torch.tensor(trips)))


@pytest.mark.skipif(not has_while_nodes(), reason="this torch has no while nodes")
def test_it_goes_into_the_user_s_own_graph():
    function = hc.compile(lambda x: hc.while_loop(lambda x: x < 100, lambda x: (x * 2,), (x,))[0])
    x, own = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(own):
        result = function(x)
    x.fill_(3)
    own.replay()
    assert result == 192


def warm_counts(trips, grad=False):
    """Of the Python loop, and of the compiled one."""
    model = normalized(counted_steps).cuda()
    args, function, found = (torch.randn(4, 3, device="cuda"), torch.tensor(trips).cuda()), hc.compile(model), []
    for run in (model, function, function):
        with counting() as counts, torch.set_grad_enabled(grad):
            total = run(*args)[1].sum()
            if grad:
                total.backward()
        found.append(counts)
    return found[::2]


@simulated
def test_waits_and_kernels_a_trip():
    python, ours = warm_counts(48)
    assert python.syncs > 48 and ours.syncs <= (0 if has_while_nodes() else 48 * 0.2)
    made = 48 if has_while_nodes() else 2 + 4 * ours.replays  # Some after the end
    assert ours.launches + ours.replays <= 48 <= made <= 48 + 16
    assert (ours.kernels - ours.launches) / made <= python.kernels / 48


@simulated
@pytest.mark.full
def test_training_waits_and_launches_less_than_the_python_loop():
    python, ours = warm_counts(48, grad=True)
    assert ours.syncs <= python.syncs * (0.1 if has_while_nodes() else 0.6)
    assert ours.launches + ours.replays <= python.launches / 3


@simulated
@with_blocks
def test_a_heavy_step_makes_no_trip_for_nothing(monkeypatch):
    monkeypatch.setattr(costs, "_KERNEL_SECONDS", 1e-3)
    _, ours = warm_counts(9)
    assert (ours.replays, ours.syncs) == (9 - 2, 9 + 1)
