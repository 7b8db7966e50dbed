"""Operators, kinds of step and transforms, to be crossed. The reference is the same transform over the Python loop."""

import contextlib
import types

import plain
import torch
import torch.nn.functional as F
from harness import DEVICE, LOWERED, ON_XLA, assert_same, compiled_runs, lowerings, to
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import hopcompat as hc


def lane_by_lane(function, in_dims=0):
    """The specification of `vmap`."""

    def mapped(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        size = next(pytree.tree_leaves(arg)[0].shape[dim] for arg, dim in zip(args, dims) if dim is not None)

        def lane(i):
            return [a if d is None else pytree.tree_map(lambda t, d=d: t.select(d, i), a) for a, d in zip(args, dims)]

        return pytree.tree_map(lambda *column: torch.stack(column), *[function(*lane(i)) for i in range(size)])

    return mapped


def agree(program, args, target=LOWERED, calls=1):
    """`program(ops, vmap, *args)` on a target, against Python loops. Returns what was traced."""
    expected = program(plain, lane_by_lane, *to(args, "cpu"))

    def ours(*args):
        return program(hc, torch.vmap, *args)

    if target == "tuned":
        torch._dynamo.reset()
        ours = hc.compile(ours)
    with lowerings() as seen, compiled_runs() as ran, hc.lowered() if target == "lowered" else contextlib.nullcontext():
        assert_same(ours(*to(args, DEVICE)), expected)
        traced, runs = len(seen), len(ran)
        for _ in range(calls - 1):
            assert_same(ours(*to(args, DEVICE)), expected)
    assert seen or target == "eager", "nothing was lowered"
    if target == "tuned":
        assert len(seen) == traced and len(ran) == calls * runs, "a program was not kept"
        assert ON_XLA or "cpp" in ran or "inductor" in ran, "nothing compiled ran"
    return seen


class Spike(torch.autograd.Function):
    """Its three functions are unrelated, so a derivative from the wrong one shows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * (x * y).cos()

    @staticmethod
    def jvp(ctx, tangent):
        x, y = ctx.saved_tensors
        return tangent * (x + y).tanh()


# Each takes the weights and the input, and gives a step and a function that reads its state.


def stateless(ops, w, x):
    return lambda h: (h @ w).tanh() + 0.3 * x, tuple


def buffer(ops, w, x):
    average, count = torch.zeros_like(x * w.sum()), torch.zeros_like(x[0, 0], dtype=torch.int64)

    def step(h):
        average.mul_(0.5).add_(h.sin())
        count.add_(1)
        return (h @ w).tanh() + 0.1 * count.clone() * average.clone()

    return step, lambda: (average, count)


def assigned(ops, w, x):
    holder = types.SimpleNamespace(last=x.cos())

    def step(h):
        holder.last = 0.5 * holder.last + (h @ w).tanh()
        return holder.last.sin()

    return step, lambda: holder.last


def batch_norm(ops, w, x):
    mean, variance = torch.zeros_like(x[0].detach()), torch.ones_like(x[0].detach())

    def step(h):
        z = h @ w + x
        normed = F.batch_norm(z, mean, variance, w[0], w[1], training=True, eps=0.5)
        if ops is plain:  # Torch's own tangent of BatchNorm has a wrong gradient.
            normed = (z - z.mean(0)) / (z.var(0, correction=0) + 0.5).sqrt() * w[0] + w[1]
        return normed.tanh()

    return step, lambda: (mean, variance)


def detached(ops, w, x):
    return lambda h: (h @ w).tanh() * h.detach().cos() + (w.detach()[0] * x).sin(), tuple


def no_grad(ops, w, x):
    def step(h):
        with torch.no_grad():
            scale = (h @ w).cos()
        return (h @ w).tanh() * scale + 0.3 * x

    return step, tuple


def custom(ops, w, x):
    return lambda h: Spike.apply(h @ w) + 0.3 * x, tuple


def nested(ops, w, x):
    def step(h):
        return ops.cond(h.sum() > 0, lambda: ops.fori_loop(0, 2, lambda _, g: (g @ w).tanh(), h), lambda: (h * x).cos())

    return step, tuple


STEPS = {f.__name__: f for f in (stateless, buffer, assigned, batch_norm, detached, no_grad, custom, nested)}
# Finite differences do not see what these do to a derivative.
NOT_CALCULUS = ("batch_norm", "detached", "no_grad", "custom")


def _scan(ops, step, x, checkpoints=None):
    xs = torch.stack([x, -x, x * x])
    return ops.scan(lambda h, row: (new := step(h + row), new * h), x, xs, checkpoints=checkpoints)


def _while_loop(ops, step, x, checkpoints=None):
    trips = 2 * x[0, 0].detach().abs()  # The lanes of `examples` make 3, 0 and 1.
    return ops.while_loop(lambda i, h: i + 0.5 < trips, lambda i, h: (i + 1, step(h)), (0, x), checkpoints=checkpoints)


class Layer(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.register_buffer("shift", shift)

    def forward(self, h, step):
        return step(h) + self.shift


OPERATORS = {
    "scan": _scan,
    "scan_checkpoints": lambda ops, step, x: _scan(ops, step, x, 2),
    "while_loop": _while_loop,
    "while_loop_checkpoints": lambda ops, step, x: _while_loop(ops, step, x, 2),
    "fori_loop": lambda ops, step, x: ops.fori_loop(0, 2, lambda i, h: step(h) * (i + 1), x),
    "map": lambda ops, step, x: ops.map(step, torch.stack([x, x.cos()])),
    "cond": lambda ops, step, x: ops.cond(x[0, 0] > 0, step, lambda h: h * h, (x,)),
    "switch": lambda ops, step, x: ops.switch(x[0, 0].long() + 1, [torch.sin, lambda h: step(-h), step], (x,)),
    "scan_layers": lambda ops, step, x: ops.scan_layers([Layer(x.sin()), Layer(x.cos())], x, step),
}


def function(ops, operator, step):
    """From weights and an input to one tensor, which every result and all state go into."""

    def f(w, x):
        body, state = STEPS[step](ops, w, x)
        results = pytree.tree_leaves((OPERATORS[operator](ops, body, x), state()))
        return sum((result.to(x.dtype) + i).sin().sum() for i, result in enumerate(results)) * x[0]

    return f


def examples():
    generator = torch.Generator().manual_seed(0)
    w, xs = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((2, 2), (3, 3, 2)))
    xs[:, 0, 0] = torch.tensor([1.6, -0.1, -0.6])
    return w, xs


def _total(f):
    return lambda *args: f(*args).sum()


def _pushed(f):
    # Dynamo fails on a view of a dual tensor that is itself a view, with or without a loop.
    return lambda w, x: func.jvp(f, (w, x.clone()), (w.cos(), x.sin()))[1]


def _forward_ad(f, vmap, w, xs):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(w, w.cos()), xs[0])))


def _double_backward(f, vmap, w, xs):
    w, x = w.detach().requires_grad_(), xs[0].detach().requires_grad_()
    first = torch.autograd.grad(f(w, x).sum(), (w, x), create_graph=True)
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), (w, x))


def _backward_of_vmap(f, vmap, w, xs):
    w, xs = w.detach().requires_grad_(), xs.detach().requires_grad_()
    return torch.autograd.grad(vmap(f, (None, 0))(w, xs).square().sum(), (w, xs))


TRANSFORMS = {
    "grad": lambda f, vmap, w, xs: func.grad_and_value(_total(f), (0, 1))(w, xs[0]),
    "jacrev": lambda f, vmap, w, xs: func.jacrev(f, (0, 1))(w, xs[0]),
    "jvp": lambda f, vmap, w, xs: func.jvp(f, (w, xs[0].clone()), (w.cos(), xs[1])),
    "jacfwd": lambda f, vmap, w, xs: func.jacfwd(f, (0, 1))(w, xs[0]),
    "forward_ad": _forward_ad,
    "double_backward": _double_backward,
    "hessian": lambda f, vmap, w, xs: func.hessian(_total(f))(w, xs[0]),
    "grad_of_jvp": lambda f, vmap, w, xs: func.grad(_total(_pushed(f)), (0, 1))(w, xs[0]),
    "vmap": lambda f, vmap, w, xs: vmap(f, (None, 0))(w, xs),
    "vmap_of_grad": lambda f, vmap, w, xs: vmap(func.grad(_total(f)), (None, 0))(w, xs),
    "backward_of_vmap": _backward_of_vmap,
    "jvp_of_vmap": lambda f, vmap, w, xs: _pushed(vmap(f, (None, 0)))(w, xs),
}
