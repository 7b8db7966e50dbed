"""The derivative of a gradient under `vmap`, against the Python loop over the lanes and against finite differences."""

import plain
import pytest
import torch
from harness import LOWERED, ON_XLA, assert_same, lowerings
from sweep.sweep_table import TABLE
from torch import func, nn
from torch.utils import _pytree as pytree
from transform_cases import agree, lane_by_lane

import hopcompat as hc
from hopcompat._backends import compilers

pytestmark = pytest.mark.usefixtures("float64")

NORMS = {
    "batch_norm": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "layer_norm": lambda: nn.LayerNorm(3),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True),
}


def descent(net):
    def loss(weights, x):
        return func.functional_call(net, weights, (x,)).sin().sum()

    def step(weights, x):
        slopes = func.grad(loss)(weights, x)
        return {name: weights[name] - 0.1 * slope for name, slope in slopes.items()}

    return loss, step


@pytest.mark.parametrize(
    ("norm", "target"),
    [(norm, target) for norm in NORMS for target in [LOWERED, *["eager"] * (not ON_XLA)]]
    + [pytest.param(norm, "tuned", marks=pytest.mark.full) for norm in NORMS],
)
def test_maml(norm, target):
    net = nn.Sequential(nn.Linear(3, 3), NORMS[norm]())
    loss, step = descent(net)

    def program(ops, vmap, weights, tasks):
        def adapted(x):
            return loss(ops.fori_loop(0, 2, lambda _, weights: step(weights, x), weights), x.flip(0))

        return torch.autograd.grad(vmap(adapted)(tasks).sum(), [*weights.values()])

    agree(program, (dict(net.named_parameters()), torch.randn(2, 2, 4, 3)), target)


@pytest.mark.skipif(ON_XLA, reason="torch's own `vmap` runs this")
def test_a_gradient_step_outside_the_loops_of_a_rolled_function():
    net = nn.Sequential(nn.Linear(3, 3), NORMS["layer_norm"]())
    (loss, step), weights, tasks = descent(net), dict(net.named_parameters()), torch.randn(2, 4, 3)

    def adapted(x):
        return loss(step(weights, x), x)

    with hc.lowered():
        found = torch.vmap(hc.roll(adapted))(tasks), lane_by_lane(adapted)(tasks)
    assert_same(*[torch.autograd.grad(losses.sum(), [*weights.values()]) for losses in found])


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def entry_as_loss(entry):
    """A number from an input and the weights, and examples of both. The input has two lanes."""
    build, shape, dtype = TABLE[entry]
    module = build()

    def loss(x, weights):
        shift = torch.zeros_like(x.detach().flatten()[0].real)  # With it, each lane has buffers of its own.
        state = {name: t.to(x.device) + shift.to(t.dtype) for name, t in module.named_buffers()}
        ys = pytree.tree_leaves(func.functional_call(module, (state, weights), (x,)))
        return sum((real(y).flatten().cumsum(0) * 0.1).sin().sum() for y in ys if y is not None)

    x = torch.randn(2, *shape, dtype=torch.complex128 if dtype.is_complex else None, requires_grad=True)
    return (
        loss,
        x,
        {name: (p.detach() + torch.randn_like(p) / 10).requires_grad_() for name, p in module.named_parameters()},
    )


def swept(default=None):
    return pytest.mark.parametrize("entry", [pytest.param(e, marks=[pytest.mark.full] * (e != default)) for e in TABLE])


@swept("mse_loss")
def test_a_gradient_in_the_body(entry):
    loss, x, weights = entry_as_loss(entry)

    def program(ops, vmap, x, weights):
        slopes = vmap(lambda x: ops.map(lambda row: func.grad(loss, (0, 1))(row, weights), x.unsqueeze(0)))(x)
        total = sum(real(slope).sin().sum() for slope in pytree.tree_leaves(slopes))
        return [*map(real, torch.autograd.grad(total, [x, *weights.values()], materialize_grads=True))]

    try:
        program(plain, lane_by_lane, x, weights)
    except RuntimeError as error:
        pytest.skip(f"torch has no such derivative for the Python loop: {error}")
    agree(program, (x, weights))


@pytest.mark.skipif(ON_XLA, reason="finite differences would compile for each call")
@swept()
def test_gradgradcheck(entry, monkeypatch):
    loss, x, weights = entry_as_loss(entry)

    def is_right(ops, vmap, prepare=lambda function: function):
        def losses(x, *values):
            return vmap(lambda x: ops.map(lambda row: loss(row, dict(zip(weights, values))), x.unsqueeze(0)))(x)

        arguments = x, *weights.values()
        return torch.autograd.gradgradcheck(prepare(losses), arguments, fast_mode=True, check_undefined_grad=False)

    try:
        is_right(plain, lane_by_lane)
    except RuntimeError as error:
        pytest.skip(f"the Python loop does not pass: {error}")
    # Finite differences make many calls, so the program is kept. It needs no compiler.
    monkeypatch.setattr(compilers.Fastest, "__call__", lambda self, *args: compilers.interpreted(*args))
    torch._dynamo.reset()
    with lowerings() as seen:
        assert is_right(hc, torch.vmap, hc.compile)
    assert seen
