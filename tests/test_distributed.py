"""Two processes over gloo: DistributedDataParallel, collectives in a body, SyncBatchNorm and `fully_shard`.

Starting them takes seconds, so each test runs several checks in one pair.
"""

import copy
import datetime
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from cases import crossed
from harness import ON_XLA, Fn, assert_same, compiled_runs, gradients, loss, lowerings, prepare, reference, state, to
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hopcompat as hc


def worker(rank, store, checks):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", category=FutureWarning)  # Newer releases rename some collectives.
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=patience)
    for check, *args in checks:
        torch.manual_seed(0)
        check(*args)
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def in_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda *checks: torch.multiprocessing.spawn(worker, (str(tmp_path / "store"), checks), nprocs=2)


def ddp_equals_the_python_loop(operator):
    model, (x, n) = crossed(operator, "batch_norm_1d")
    ours, theirs = DistributedDataParallel(model), DistributedDataParallel(reference(model))
    for step in range(2):
        args = x + dist.get_rank() + step * x.sin(), n + dist.get_rank()
        with hc.lowered(), lowerings() as seen:
            for wrapped in (ours, theirs):
                torch.utils._pytree.tree_leaves(wrapped(*args))[-1].pow(3).sum().backward()
        assert len(seen) == 1
        assert_same((gradients(ours, ()), state(ours)), (gradients(theirs, ()), state(theirs)))


def routed(m, x):
    def step(h, row):
        h = m.ops.cond(row.sum() > 50, m.rare, m.usual, (h + row,)).tanh()
        return m.ops.cond(row.sum() > 500, m.never, torch.sin, (h,)), None

    return m.ops.scan(step, x[0], x)[0]


def ddp_leaves_an_unused_parameter_none(target):
    """One expert runs in no process. Another runs in one of them, on the second step."""
    model = Fn(routed, **{name: nn.Linear(3, 3) for name in ("usual", "rare", "never")})
    ours, theirs = (DistributedDataParallel(each, find_unused_parameters=True) for each in (model, reference(model)))
    function, _ = prepare(ours, (), target)
    with lowerings() as seen:
        for step in range(3):
            x = own_data(4, 3).detach()
            x[2] += 30 * (step == 1 and dist.get_rank() == 1)
            for wrapped, call in ((ours, function), (theirs, theirs)):
                wrapped.zero_grad()
                call(x).pow(3).sum().backward()
            assert_same(gradients(ours, ()), gradients(theirs, ()))
            assert model.never.weight.grad is None and (model.rare.weight.grad is None) == (step != 1)
    assert seen


def run(model, args, target, grad=True):
    """The outputs, state and gradients after two calls, each of which took the target's path."""
    args = to(args, "cpu")
    with lowerings() as seen, compiled_runs() as ran, torch.set_grad_enabled(grad):
        function, holder = prepare(model, args, target)
        for _ in range(2):
            outputs = function(*args)
            if grad:
                loss(outputs).backward()
    assert bool(seen) == (target != "eager") and bool(ran) == (target == "tuned")
    return outputs, state(holder), gradients(model, args)


def own_data(*shape):
    return torch.randn(2, *shape)[dist.get_rank()].requires_grad_()


def every_collective(m, x):
    """As users call them. Some results are of use to only one of the processes, or to none."""
    rank = dist.get_rank()
    total, largest, sent, at_root, part, swapped = (x.clone() for _ in range(6))
    dist.all_reduce(total)
    dist.all_reduce(x * 2)
    dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
    dist.all_reduce(m.count)
    dist.broadcast(sent, src=1)
    dist.barrier()
    dist.reduce(at_root, dst=0)
    parts, joined, half = [torch.empty_like(x), torch.empty_like(x)], x.new_empty(8, 3), x.new_empty(2, 3)
    dist.all_gather(parts, x)
    dist.all_gather_into_tensor(joined, x)
    dist.reduce_scatter_tensor(half, x)
    dist.reduce_scatter(part, [x, x * 3])
    dist.all_to_all_single(swapped, x)
    uneven = x.new_empty([2, 6][rank], 3)
    dist.all_to_all_single(uneven, x, [len(uneven) // 2] * 2, [1, 3])
    gathered, scattered = [x * 0, x * 0], torch.empty_like(x)
    dist.gather(x, gathered if rank == 1 else None, dst=1)
    dist.scatter(scattered, [x, -x] if rank == 0 else None, src=0)
    summed = functional.all_reduce(x, "sum", dist.group.WORLD) + 0
    results = [total, largest, at_root * (rank == 0), *parts, joined, half, part, swapped, uneven, scattered, summed]
    return results + gathered + [sent] * (rank == 0)


def collectives_equal_the_python_loop(target):
    model = Fn(lambda m, xs: m.ops.map(lambda x: every_collective(m, x), xs), count=torch.tensor(1 + dist.get_rank()))
    args = (own_data(3, 4, 3).detach(),)
    assert_same(run(copy.deepcopy(model), args, target, False), run(reference(model), args, "eager", False))


class SumsItsGradient(torch.autograd.Function):
    """It communicates only in backward, as the start of a tensor-parallel block does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(total := gradient.clone())
        return total


def talkative(m, h):
    h = differentiable.all_reduce(m.linear(h)).tanh() + h
    h = h * differentiable.broadcast(h.sin(), src=0)  # Its gradient is zeros on the other process.
    ours, theirs = differentiable.all_gather(h)
    dist.all_reduce(scale := h.detach().abs().mean())
    h = SumsItsGradient.apply(h + ours * theirs.cos())
    return h * scale if dist.get_rank() else h  # Only one process needs `scale` again in backward.


def by_scan(m, step, h, **options):
    return m.ops.scan(lambda h, _: (step(h),) * 2, h, length=3, **options)[1]


LOOPS = {
    "scan": by_scan,
    "checkpoints": lambda m, step, h: by_scan(m, step, h, checkpoints=2),
    "while_loop": lambda m, step, h: m.ops.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, step(h)), (0, h))[1],
    "cond": lambda m, step, h: m.ops.cond(h.abs().sum() > 0, step, torch.sin, (h,)),
    "nested": lambda m, step, h: by_scan(m, lambda h: by_scan(m, step, h)[-1].tanh(), h),
}


def gradients_equal_the_python_loop(loop, target):
    model = Fn(lambda m, h: LOOPS[loop](m, lambda h: talkative(m, h).tanh(), h), linear=nn.Linear(3, 3))
    args = (own_data(2, 3),)
    assert_same(run(copy.deepcopy(model), args, target), run(reference(model), args, "eager"), f"{loop}, {target}")


def an_unused_output_gives_no_gradient():
    used, unused = nn.Linear(3, 3), nn.Linear(3, 3)
    with hc.lowered():
        results = hc.map(lambda x: [differentiable.all_reduce(f(x)) for f in (unused, used)], own_data(2, 3))
    results[1].sum().backward()
    assert unused.bias.grad is None and used.bias.grad.tolist() == [4, 4, 4]


def a_collective_of_a_constant_runs_on_every_trip():
    """One process is lowered and one is not, so each call must meet its partner."""
    weight = torch.ones(2)

    def body(x):
        dist.all_reduce(first := (weight if dist.get_rank() else x).clone())
        dist.all_reduce(second := (weight if dist.get_rank() else -x).clone())
        return first * second

    xs = torch.arange(6.0).reshape(3, 2)
    function = hc.compile(lambda: hc.map(body, xs)) if dist.get_rank() else lambda: hc.map(body, xs)
    assert_same(function(), 1 - xs * xs)


def sync_batch_norm_equals_the_joined_batch(loop, target, sizes=(2, 5), shape=(3,), options=()):
    def block():
        return nn.Sequential(nn.Linear(3, 3), nn.modules.batchnorm.BatchNorm1d(3, **dict(options)), nn.Tanh())

    def forward(m, h, weights):
        h = m.ops.scan_layers(m.blocks, h) if loop == "scan_layers" else LOOPS[loop](m, m.blocks[0], h)
        return (h * weights).sum()

    model = Fn(forward, blocks=nn.ModuleList(block() for _ in range(3 if loop == "scan_layers" else 1)))
    joined = torch.randn(sum(sizes), *shape).requires_grad_(), torch.randn(sum(sizes), *shape)
    total, expected_state, expected = run(reference(model), joined, "eager")
    own = [tensor.split(sizes)[dist.get_rank()] for tensor in joined]
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    part, actual_state, actual = run(synced, own, target)
    assert_same(actual.pop("args[0]"), expected.pop("args[0]").split(sizes)[dist.get_rank()])
    for tensor in (part.detach(), *actual.values()):
        dist.all_reduce(tensor)
    assert_same((part, actual_state, actual), (total, expected_state, expected), f"{loop}, {target}")
    with torch.no_grad():
        assert_same(prepare(synced.eval(), own, target)[0](*own), reference(synced)(*own))


def what_a_graph_cannot_hold_is_refused_and_the_advice_works():
    other, xs = 1 - dist.get_rank(), torch.full((3, 2), float(dist.get_rank()))

    def swap(x):
        sizes = [2 * (rank == other) for rank in range(2)]
        dist.all_to_all_single(received := torch.empty_like(x), x, sizes, sizes)
        return received

    with hc.lowered():
        with pytest.raises(hc.TraceError, match=r"c10d.send(.|\n)*`all_to_all_single` for `send`"):
            hc.map(lambda x: dist.send(x, other), xs)
        assert (hc.map(swap, xs) == other).all()
        total = hc.map(differentiable.all_reduce, xs.requires_grad_()).square().sum()
        with pytest.raises(hc.GradientError, match="calls a collective has a first backward"):
            torch.autograd.grad(total, xs, create_graph=True)
        if ON_XLA:
            with pytest.raises(hc.TraceError, match="XLA"):
                hc.map(lambda x: dist.all_reduce(x * 2), xs.detach().to("xla"))
    (slope,) = torch.autograd.grad(hc.map(differentiable.all_reduce, xs).square().sum(), xs, create_graph=True)
    assert (torch.autograd.grad(slope.sum(), xs)[0] == 8).all()


def a_stack_is_sharded_as_a_whole(target):
    model = Fn(lambda m, x: m.ops.scan_layers(m.layers, x), layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    mesh, args = init_device_mesh("cpu", (2,)), (own_data(2, 4),)

    def sharded(model, each_layer):
        for module in [*model.layers] * each_layer + [model]:
            fully_shard(module, mesh=mesh)
        return model

    def outcome(model, target):
        outputs, _, found = run(model, args, target)
        return outputs, {name: g if name == "args[0]" else g.full_tensor() for name, g in found.items()}

    expected = outcome(sharded(reference(model), True), "eager")
    assert_same(outcome(sharded(copy.deepcopy(model), True), "eager"), expected)
    with pytest.raises(hc.ArgumentError, match=r"`layers\[0\]` is under `fully_shard`(.|\n)*holds the whole stack"):
        run(sharded(copy.deepcopy(model), True), args, target)
    assert_same(outcome(sharded(copy.deepcopy(model), False), target), expected)


def the_manual_s_example_runs():
    page = (Path(__file__).parent.parent / "docs" / "distributed.md").read_text()
    exec(page.split("```py\n")[1].partition("```")[0], names := {})
    dist.all_gather(both := [torch.empty(20), torch.empty(20)], names["activities"])
    assert torch.equal(*both) and names["cell"][1].num_batches_tracked == 20


def test_a_sample_of_everything(in_two_processes):
    in_two_processes(
        (ddp_equals_the_python_loop, "while_loop"),
        (ddp_leaves_an_unused_parameter_none, "lowered"),
        (collectives_equal_the_python_loop, "lowered"),
        (gradients_equal_the_python_loop, "while_loop", "lowered"),
        (an_unused_output_gives_no_gradient,),
        (sync_batch_norm_equals_the_joined_batch, "scan", "lowered" if ON_XLA else "tuned"),
        (what_a_graph_cannot_hold_is_refused_and_the_advice_works,),
    )


@pytest.mark.full
def test_ddp_and_fully_shard(in_two_processes):
    in_two_processes(
        *[(ddp_equals_the_python_loop, operator) for operator in ("scan", "scan_layers")],
        *[(a_stack_is_sharded_as_a_whole, target) for target in ("lowered", "tuned")],
        (ddp_leaves_an_unused_parameter_none, "tuned"),
        (the_manual_s_example_runs,),
    )


@pytest.mark.full
def test_collectives(in_two_processes):
    in_two_processes(
        *[(collectives_equal_the_python_loop, target) for target in ("tuned", "export")],
        *[(gradients_equal_the_python_loop, loop, target) for loop in LOOPS for target in ("lowered", "tuned")],
        (a_collective_of_a_constant_runs_on_every_trip,),
    )


@pytest.mark.full
def test_sync_batch_norm(in_two_processes):
    check = sync_batch_norm_equals_the_joined_batch
    in_two_processes(
        *[(check, loop, "lowered") for loop in ("scan_layers", "while_loop", "nested", "checkpoints")],
        (check, "scan_layers", "tuned", (1, 3), (3, 3), {"momentum": None}),
        (check, "scan", "lowered", (0, 4), (3,), {"affine": False}),
        (check, "scan", "lowered", (2, 2), (3, 3), {"track_running_stats": False}),
    )
