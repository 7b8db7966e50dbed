"""`torch.autograd.grad` in a body, through a graph from before the loop."""

import copy

import plain
import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, assert_same, compiled_runs, lowerings, to
from torch import func, nn
from transform_cases import Spike, agree

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")


def arguments():
    return (0.4 * torch.randn(3, 3)).requires_grad_(), torch.randn(2, 3), torch.randn(2, 3)


def solve(ops, product, g):
    return ops.fori_loop(0, 3, lambda _, y: product(y) + g, g)


def of_the_result(ops, w, z, g, scale=0.5):
    z = z.detach().requires_grad_()
    f = scale * (z @ w).tanh()
    return solve(ops, lambda y: torch.autograd.grad(f, z, y, retain_graph=True)[0], g)


def of_something_new(ops, w, z, g):
    """The gradient also reaches `z` directly, and `inner` lies on the way to it."""
    z = z.detach().requires_grad_()
    inner = (z @ w).sin()
    f = (inner * z).exp()

    def product(y):
        with torch.enable_grad():
            return sum(torch.autograd.grad((f * y + z.cos() * inner).sum(), (z, inner), retain_graph=True))

    return solve(ops, product, g)


def by_func_vjp(ops, w, z, g):
    pullback = func.vjp(lambda z: (z @ w).tanh(), z)[1]
    with torch.no_grad():
        return solve(ops, lambda y: pullback(y)[0], g)


def through_a_custom_function(ops, w, z, g):
    z = z.detach().requires_grad_()
    f = Spike.apply(z @ w)
    return solve(ops, lambda y: torch.autograd.grad(f, z, y, retain_graph=True)[0], g)


def through_a_loop(ops, w, z, g):
    z = z.detach().requires_grad_()
    f = ops.fori_loop(0, 2, lambda _, h: (h @ w).tanh(), z)
    return solve(ops, lambda y: torch.autograd.grad(f, z, y, retain_graph=True)[0], g)


def in_a_nested_body(ops, w, z, g):
    z = z.detach().requires_grad_()
    f = (z @ w).tanh()

    def product(y):
        return ops.cond(y.sum() != 0, lambda: torch.autograd.grad(f, z, y, retain_graph=True)[0], lambda: y * 2)

    return solve(ops, product, g)


@pytest.mark.parametrize(
    "program",
    [of_the_result, of_something_new, by_func_vjp, through_a_custom_function, through_a_loop, in_a_nested_body],
)
def test_gradient_through_an_earlier_graph(program):
    agree(lambda ops, _, *args: program(ops, *args), arguments())


class Equilibrium(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, ops, x):
        def f(z):
            return (0.5 * self.linear(z) + x).tanh()

        def fixed_point(step, start):
            return ops.while_loop(lambda a, b: (a - b).norm() > 1e-12, lambda a, _: (step(a), a), (start, start + 1))[0]

        with torch.no_grad():
            z = fixed_point(f, x)
        z, leaf = f(z), z.requires_grad_()
        again = f(leaf)
        z.register_hook(
            lambda g: fixed_point(lambda y: torch.autograd.grad(again, leaf, y, retain_graph=True)[0] + g, g)
        )
        return z


def test_a_deep_equilibrium_model_solves_its_backward_in_a_hook():
    twin, x = Equilibrium(), torch.randn(2, 3)
    model = copy.deepcopy(twin).to(DEVICE)
    with hc.lowered(), lowerings() as seen, torch.autograd.set_multithreading_enabled(False):
        model(hc, x.to(DEVICE)).square().sum().backward()
    twin(plain, x).square().sum().backward()
    assert len(seen) == 2
    assert_same(model.linear.weight.grad, twin.linear.weight.grad)


def test_a_kept_program_follows_each_call_s_graph():
    compiled = hc.compile(lambda *args: of_the_result(hc, *args))
    with compiled_runs() as ran:
        for scale, is_new in ((0.5, True), (0.5, False), (0.25, True), (0.25, False)):
            args = arguments()
            with lowerings() as seen:
                assert_same(compiled(*to(args, DEVICE), scale), of_the_result(plain, *args, scale))
            assert bool(seen) == is_new
    assert len(ran) >= 4 and (ON_XLA or "cpp" in ran or "inductor" in ran)


@pytest.mark.full
def test_a_graph_that_no_guard_can_read_is_traced_in_each_call():
    args = arguments()
    with pytest.warns(UserWarning, match="custom `Function` from before the loop"):
        found = hc.compile(lambda *args: through_a_loop(hc, *args))(*to(args, DEVICE))
    assert_same(found, through_a_loop(plain, *args))


@pytest.mark.parametrize("in_the_body", [False, True])
def test_its_own_derivative_is_refused_and_vjp_in_the_body_has_one(in_the_body):
    def program(ops, _, w, z, g):
        def pullback():
            return func.vjp(lambda z: (z @ w).tanh(), z)[1]

        before = pullback()
        return torch.autograd.grad(solve(ops, lambda y: (pullback() if in_the_body else before)(y)[0], g).sum(), w)

    if in_the_body:
        agree(program, arguments(), LOWERED)
    else:
        with pytest.raises(hc.GradientError, match="has no derivative of its own"):
            agree(program, arguments(), LOWERED)
