"""What autograd knows about a body, and its pure graph does not, holds in forward mode and at higher orders."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA
from torch import func
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from transform_cases import Spike, agree, examples

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent.view_as(tangent)


class Product(torch.autograd.Function):
    """Its methods apply it again."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return 2 * Product.apply(gradient, b), Product.apply(gradient, a)

    @staticmethod
    def jvp(ctx, da, db):
        a, b = ctx.saved_tensors
        return 3 * da * b + a * db


class Several(torch.autograd.Function):
    """It has a result without a derivative, keeps an intermediate, and its value ignores an input."""

    @staticmethod
    def forward(ctx, x, unread):
        ctx.cosine, sign = x.cos(), x.sign()
        ctx.mark_non_differentiable(sign)
        ctx.save_for_backward(x, unread)
        return x.sin(), sign, x.argmax(), x.exp()

    @staticmethod
    def backward(ctx, first, _, __, last):
        x, unread = ctx.saved_tensors
        return first * ctx.cosine + last * x.detach() * unread, first * x

    @staticmethod
    def jvp(ctx, tangent, of_unread):
        return tangent * ctx.cosine + of_unread, None, None, tangent * 2


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.sin_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent.mul_(3)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def clamped_without_grad(h, w):
    z = h @ w
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
    return z.sin()


def row_written_without_grad(h, w):
    z = h @ w
    view = z[:, 0]
    with torch.no_grad():
        z[1].mul_(w[0])
    return z.sin() * view[:, None]


def written_through_data(h, w):
    z = h @ w
    z.data.mul_(h)
    z.detach()[0].add_(w[0])
    return z.sin()


def detached_and_then_added_to(h, w):
    z = (h @ w).detach()
    z += h.sin()
    z += w[0].cos()
    return z.sin()


def detached_before_a_write(h, w):
    z = h @ w
    constant = z.detach()
    z.add_(h.sin())
    return z.sin() + constant * h


def detached_in_place(h, w):
    z = h @ w
    before = z.sin().sum() * 0.1
    return z.clone().detach_().cos() * h + before


def written_in_part(h, w):
    out = torch.zeros_like(h)
    out[0] = h[1] * w[0]
    out[1:].copy_((h @ w).tanh()[1:])
    return out.t().contiguous().t()


def inner_gradient(h, w):
    energy = (h @ w).tanh().exp().sum()
    return h - 0.1 * torch.autograd.grad(energy, h, create_graph=True)[0]


def inner_gradient_without_a_graph(h, w):
    energy = (h @ w).tanh().exp().sum()
    return h.sin() * torch.autograd.grad(energy, h)[0]


def inner_gradient_of_a_new_leaf(h, w):
    leaf = h.detach().requires_grad_()
    return h.sin() * torch.autograd.grad(Spike.apply(leaf @ w).sigmoid().sum(), leaf, create_graph=True)[0]


def several(h, w):
    a, sign, index, b = Several.apply(h, w[0].expand_as(h))
    return (a * sign + 0.1 * b * index).sin()


def inference_mode(h, w):
    with torch.inference_mode():
        constant = (h @ w).cos()
    return h.sin() * constant.clone() + w[0]


BODIES = {
    "straight_through": lambda h, w: ((z := h @ w) + (z.round() - z).detach()).sin(),
    "data": lambda h, w: (h @ w).sin() * h.data,
    "reversed": lambda h, w: Reversed.apply(h @ w, 0.7).sin(),
    "product": lambda h, w: Product.apply(h.sin(), (h @ w).cos()),
    "custom_in_place": lambda h, w: InPlace.apply(h @ w) * h,
    "custom_of_a_weight": lambda h, w: (h @ Spike.apply(w)).sin(),
    "layer_norm": lambda h, w: F.layer_norm(torch.cat([h, h @ w], 1), (4,), eps=0.5)[:, 1:3],
    "inner_func_grad": lambda h, w: func.grad(lambda g: (Spike.apply(g @ w) * g.detach()).tanh().sum())(h),
    **{
        body.__name__: body
        for body in (
            *(clamped_without_grad, row_written_without_grad, written_through_data, detached_and_then_added_to),
            *(detached_before_a_write, detached_in_place, written_in_part, several, inference_mode),
            *(inner_gradient, inner_gradient_without_a_graph, inner_gradient_of_a_new_leaf),
        )
    },
}


def loop(ops, body, w, x):
    return ops.fori_loop(0, 2, lambda _, h: body(h, w), x).sin().sum()


def leaves():
    w, xs = examples()
    return w.requires_grad_(), xs[0].requires_grad_()


def orders(value, inputs, count):
    found = []
    for _ in range(count):
        found.append(torch.autograd.grad(value, inputs, create_graph=True, materialize_grads=True))
        value = sum(gradient.sin().sum() for gradient in found[-1])
    return found


@pytest.mark.parametrize("name", BODIES)
def test_second_order(name):
    agree(lambda ops, _, w, x: orders(loop(ops, BODIES[name], w, x), (w, x), 2), leaves())


@pytest.mark.parametrize("name", BODIES)
def test_forward_mode(name):
    def program(ops, _, w, x):
        with forward_ad.dual_level():
            duals = forward_ad.make_dual(w, w.detach().cos()), forward_ad.make_dual(x, x.detach().sin())
            return tuple(forward_ad.unpack_dual(loop(ops, BODIES[name], *duals)))

    agree(program, leaves())


@pytest.mark.parametrize("name", ["product", pytest.param("custom_of_a_weight", marks=pytest.mark.full)])
def test_third_order(name):
    agree(lambda ops, _, w, x: orders(loop(ops, BODIES[name], w, x), (w, x), 3), leaves())


def test_a_nested_loop_keeps_its_marks():
    def program(ops, _, w, x):
        def body(h, w):
            with torch.no_grad():
                constant = loop(ops, BODIES["data"], w, h)
            inner = loop(ops, BODIES["straight_through"], w, h)
            return h.sin() * constant + torch.autograd.grad(inner, h, create_graph=True)[0].tanh()

        return orders(loop(ops, body, w, x), (w, x), 2)

    agree(program, leaves())


def test_once_differentiable_gives_one_order_and_refuses_the_second():
    def value(ops, w, x):
        return loop(ops, lambda h, w: Once.apply(h @ w), w, x)

    agree(lambda ops, _, w, x: func.grad(lambda w: value(ops, w, x))(w), leaves())
    agree(lambda ops, _, w, x: orders(value(ops, w, x), (w, x), 1), leaves())
    w, x = (leaf.to(DEVICE) for leaf in leaves())
    with hc.lowered(), pytest.raises(hc.GradientError, match="`Once` is `once_differentiable`"):
        orders(value(hc, w, x), (w, x), 2)
    with hc.lowered(), pytest.raises(hc.GradientError, match="`Once` has no `jvp`"):
        func.jvp(lambda w: value(hc, w, x), (w,), (w,))


@pytest.mark.skipif(ON_XLA, reason="torch_xla does not lower its first derivative")
def test_create_graph_takes_an_operator_without_a_second_derivative():
    def program(ops, _, w, x):
        return orders(loop(ops, lambda h, w: h * torch.cdist(w, w * h.sum() + 1, p=3).mean().cos(), w, x), (w, x), 1)

    agree(program, leaves())


@pytest.mark.parametrize("clones", [False, True])
def test_a_write_into_part_of_a_detached_tensor_is_refused_and_a_clone_mends_it(clones):
    def body(h, w):
        z = (h @ w).detach().clone() if clones else (h @ w).detach()
        z[0] = h[0] * w[0]
        return z.sin()

    def program(ops, _, w, x):
        return orders(loop(ops, body, w, x), (w, x), 2)

    if clones:
        agree(program, leaves())
    else:
        with pytest.raises(hc.GradientError, match="part of a detached tensor"):
            agree(program, leaves())
