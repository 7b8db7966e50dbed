"""What the table of cases cannot show about backward: repeats, randomness, schedules and refusals."""

import copy
import math

import harness
import pytest
import torch
from cases import batch_norm_1d, crossed
from harness import DEVICE, LOWERED, ON_XLA, Fn, assert_same, compare, gradients, lowerings, prepare, reference, state
from torch import nn
from torch.utils.checkpoint import checkpoint

import hopcompat as hc
from hopcompat._transforms.vjp import schedule

pytestmark = pytest.mark.usefixtures("float64")
COMPILER = "openxla" if ON_XLA else "aot_eager"
TRAINING = [LOWERED, COMPILER]


def leaf(*shape):
    return torch.randn(shape).to(DEVICE).requires_grad_()


def counted(m, x, n, kind, slots):
    if kind == "scan":
        return m.ops.scan(
            lambda h, t: ((h * m.w + t).sin(), h), x, x * torch.arange(n).to(x)[:, None], checkpoints=slots
        )
    return m.ops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, (h * m.w + i).sin()), (0, x), checkpoints=slots)


@pytest.mark.parametrize("kind", ["scan", "while"])
@pytest.mark.parametrize(("trips", "slots"), [(1, 1), (5, 1), (2, 3), (23, 2), (40, 4), (40, None)])
def test_checkpoints_give_the_same_gradients(kind, trips, slots):
    model = Fn(counted, w=nn.Parameter(torch.rand(3) + 0.5))
    compare(model, (torch.randn(3, requires_grad=True), trips, kind, slots), LOWERED, grad=True, calls=1)


@pytest.mark.parametrize("kind", ["scan", "while"])
def test_gradcheck(kind):
    def function(x, w):
        model = Fn(counted)
        model.w = w
        return model(x, 4, kind, None)[1]

    with hc.lowered(), lowerings() as seen:
        assert torch.autograd.gradcheck(function, (leaf(2), leaf(2)), fast_mode=ON_XLA)
    assert seen


def recomputed(length, slots, at):
    """How many steps the backward pass repeats, from the checkpoints `at`."""
    at, total = [a for a in at if a >= 0], 0
    for goal in reversed(range(length)):
        at = [a for a in at if a <= goal]
        here = max(at)
        while here < goal:
            advance = int(schedule.binomial_advance(torch.tensor(goal - here + 1), torch.tensor(slots - len(at) + 1)))
            here, total = here + advance, total + advance
            at += [here] * (here < goal)
            assert len(at) <= slots
    return total


def optimum(length, slots):
    repeats = next(t for t in range(length) if math.comb(slots + t, t) >= length)
    return repeats * length - math.comb(slots + repeats, repeats - 1)


@pytest.mark.parametrize(("length", "slots"), [(10, 1), (10, 3), (57, 2), (100, 4), (300, 16)])
def test_schedules_against_the_known_optimum(length, slots):
    assert recomputed(length, slots, [0]) == optimum(length, slots)
    known, online, levels = torch.full((slots,), -1), torch.full((slots,), -1), torch.zeros(slots, dtype=torch.int64)
    due = level = torch.tensor(0)
    for trip in torch.arange(length):
        save, slot, due = schedule.binomial_forward(trip, torch.tensor(length), known, due)
        known = schedule.put(known, save, slot, trip)
        save, slot, levels, level = schedule.online_forward(trip, online, levels, level)
        online = schedule.put(online, save, slot, trip)
    # The forward pass has done the first sweep, up to its last checkpoint.
    assert recomputed(length, slots, known.tolist()) == optimum(length, slots) - int(known.max())
    assert recomputed(length, slots, online.tolist()) <= optimum(length, slots)


def saved_bytes(function):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel() * t.element_size()) or t, lambda t: t
    ):
        function()
    return sum(sizes)


def test_checkpoints_bound_what_is_saved_in_plain_eager_mode():
    model, x = Fn(counted, w=nn.Parameter(torch.rand(100))).to(DEVICE), leaf(100)
    short, long = (saved_bytes(lambda n=n: model(x, n, "while", 4)) for n in (10, 100))
    assert 4 * 800 <= short == long


def test_state_that_backward_does_not_read_is_not_stacked():
    model, args = crossed("scan", "batch_norm_1d")
    (lowering,) = compare(model, args, LOWERED, grad=True, calls=1)
    assert [lowering.inputs[i].name for i in lowering.plan.kept] == ["h"]


@pytest.mark.parametrize("target", TRAINING)
def test_trip_counts_differ_between_calls_that_share_one_backward(target):
    model, (x, _) = crossed("while_loop", "batch_norm_1d")
    twin, model = reference(model), model.to(DEVICE)
    with lowerings() as seen:
        function, _ = prepare(model, (), target)
        losses = [
            sum(run(x.to(device), torch.tensor(n).to(device))[1].pow(3).sum() for n in (2, 5, 3))
            for run, device in ((function, DEVICE), (twin, "cpu"))
        ]
    for loss in losses:
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same(gradients(model, ()), gradients(twin, ()))
    assert_same(state(model), state(twin))
    assert len(seen) == 3 if target == LOWERED else 0 < len(seen) <= 2  # AOTAutograd traces twice


def test_the_same_batch_norm_before_inside_and_after():
    model = Fn(lambda m, x: m.f(m.ops.fori_loop(0, 2, lambda i, h: m.f(h) + x, m.f(x))), f=batch_norm_1d.build())
    if ON_XLA:
        model.f[1].momentum = 0.0  # outside a loop, torch_xla writes the biased variance
    compare(model, (torch.randn(4, 3),), LOWERED, grad=True)


def dropped(m, x, kind):
    def layer(h):
        return m.drop(m.bn(h).detach() * 0 + h)

    def step(h):
        return (
            checkpoint(layer, h, use_reentrant=kind == "reentrant") if kind in ("checkpoint", "reentrant") else layer(h)
        )

    if kind == "while":
        return m.ops.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, step(h)), (0, x), checkpoints=2)[1]
    if kind == "nested":
        return m.ops.fori_loop(0, 3, lambda i, h: m.ops.cond(i >= 0, step, torch.sin, (h,)), x)
    return m.ops.fori_loop(0, 3, lambda i, h: step(h), x)


@pytest.mark.parametrize("target", TRAINING)
@pytest.mark.parametrize("kind", ["scan", "while", "nested", "checkpoint", "reentrant"])
def test_backward_draws_the_same_masks_and_moves_no_state(kind, target):
    model = Fn(dropped, drop=nn.Dropout(0.5), bn=nn.BatchNorm1d(40)).to(DEVICE)
    function, _ = prepare(model, (), target, fullgraph=kind != "reentrant")
    x = torch.ones(50, 40).to(DEVICE).requires_grad_()
    with lowerings() as seen:
        y, again = function(x, kind), function(x, kind)
    y.sum().backward()
    assert_same(x.grad, y)  # The loop is linear in x.
    assert seen and model.bn.num_batches_tracked == 6 and not torch.equal(y.cpu(), again.cpu())
    assert 0.09 < (y > 0).double().mean() < 0.16  # Three independent masks keep an eighth.


@pytest.mark.parametrize("target", TRAINING)
def test_autocast(target):
    torch.set_default_dtype(torch.float32)

    def function(m, x):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            return m.ops.scan(lambda h, row: (m.linear(h + row).tanh().float(), m.linear(h)), x[0], x)

    model, x = Fn(function, linear=nn.Linear(8, 8)), torch.randn(3, 4, 8)
    twin, model = reference(model), model.to(DEVICE)
    with lowerings() as seen:
        actual, expected = prepare(model, (), target)[0](x.to(DEVICE)), twin(x)
    for final, ys in (actual, expected):
        (final.sum() + ys.float().sum()).backward()
    assert seen and actual[1].dtype == torch.bfloat16 and model.linear.weight.grad.dtype == torch.float32
    ours, theirs = (m.linear.weight.grad.cpu() for m in (model, twin))
    assert (ours - theirs).norm() < 2**-6 * theirs.norm()  # four units in bfloat16's last place


def test_a_hook_on_a_parameter_runs_once_with_the_whole_gradient():
    w, calls = leaf(3), []
    w.register_hook(lambda grad: calls.append(grad) or grad * 2)
    with hc.lowered():
        hc.fori_loop(0, 3, lambda i, h: h * w, torch.ones(3).to(DEVICE)).sum().backward()
    assert_same((calls, w.grad), ([3 * w**2], 6 * w**2))


@pytest.mark.parametrize("operator", ["scan", "while_loop", "cond"])
def test_saved_tensor_hooks_around_an_operator_see_only_real_tensors(operator):
    def pack(tensor):
        packed.append(tensor.detach().cpu().numpy())
        return tensor.detach()

    def run(m, *args):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return m.inner(*args)

    inner, args = crossed(operator, "batch_norm_1d")
    packed = []
    compare(Fn(run, inner=inner), args, LOWERED, grad=True, zeros=True)
    assert packed


@pytest.mark.parametrize("target", ["eager", "aot_eager", "tuned"])
def test_torch_s_checkpoint_around_a_loop(target, monkeypatch):
    def run(m, x):
        def loop(x):
            return m.ops.scan(lambda h, _: (m.f(h).sin(), None), x, length=5, checkpoints=2)[0]

        return checkpoint(loop, x, use_reentrant=False, preserve_rng_state=False)

    model, x = Fn(run, f=nn.Linear(3, 3)), torch.randn(4, 3, requires_grad=True)
    monkeypatch.setattr(harness, "DEVICE", harness.STOCK_DEVICE)  # torch's `checkpoint` does not take XLA tensors.
    compare(model, (x,), target, grad=True)


def test_what_breaks_the_python_loop_s_backward_breaks_ours_and_no_sooner():
    w = leaf(3)

    def step(i, h):
        h = (h * w).exp()
        return h.add_(1)

    with hc.lowered():
        result = hc.fori_loop(0, 2, step, torch.zeros(3).to(DEVICE))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_hook_based_weight_norm_trains_for_several_steps():
    torch.set_default_dtype(torch.float32)

    def build():
        torch.manual_seed(0)
        return Fn(
            lambda m, x: m.ops.fori_loop(0, torch.tensor(2), lambda i, h: m.f(h), x),
            f=nn.utils.weight_norm(nn.Linear(3, 3)),
        )

    model, twin, x = build().to(DEVICE), build(), torch.randn(2, 3)
    twin.plain = True
    for _ in range(3):
        with hc.lowered():
            model(x.to(DEVICE)).pow(2).sum().backward()
        twin(x).pow(2).sum().backward()
    assert_same(gradients(model, ()), gradients(twin, ()))


@pytest.mark.parametrize("target", TRAINING)
def test_gradient_accumulation_and_an_optimizer_step_inside_the_body(target):
    def train(m, xs):
        def objective(parameters, buffers, x):
            output, new = hc.functionalize(m.net)({**parameters, **buffers}, x)
            return (output - x).pow(2).mean(), {name: new[name] for name in buffers}

        def step(carry, x):
            found, buffers = torch.func.grad(objective, has_aux=True)(*carry, x)
            return ({name: p - 0.1 * found[name] for name, p in carry[0].items()}, buffers), None

        start = {name: p.detach() for name, p in m.net.named_parameters()}, dict(m.net.named_buffers())
        return hc.scan(step, start, xs)[0]

    model, xs = Fn(train, net=batch_norm_1d.build()), torch.randn(3, 4, 3)
    net = copy.deepcopy(model.net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for x in xs:
        optimizer.zero_grad()
        (net(x) - x).pow(2).mean().backward()
        optimizer.step()
    with lowerings() as seen:
        actual = prepare(model.to(DEVICE), (), target, fullgraph=False)[0](xs.to(DEVICE))
    assert seen
    assert_same(actual, (dict(net.named_parameters()), dict(net.named_buffers())))


def test_two_compiled_operators_that_keep_the_same_weights():
    def run(m, xs):
        return m.ops.map(m.linear, xs), m.ops.cond(xs.sum() > -99, m.linear, m.linear, (xs[0],))

    compare(Fn(run, linear=nn.Linear(4, 3)), (torch.randn(2, 3, 4, requires_grad=True),), COMPILER, grad=True)
