"""Backward through a saved and loaded program is the Python loop's, or it raises: the table in docs/export.md."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import STOCK_DEVICE, Fn, assert_same, gradients, loss, reference, to
from test_export import reloaded
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable:UserWarning")  # torch.export.load

OLD = torch.__version__ < "2.10"
NO_DERIVATIVE = "derivative for aten::floor_divide is not implemented"


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def scaled_without_grad(m, h):
    with torch.no_grad():
        scale = h.abs().mean()
    return m.linear(h) / scale


def averaged_without_grad(m, h):
    with torch.no_grad():
        m.average.lerp_(h.mean(0), 0.1)
    return m.linear(h).tanh()


BODIES = {
    "arithmetic": lambda m, h: m.linear(h).tanh() * h.detach(),
    "batch_norm": lambda m, h: m.norm(m.linear(h)).tanh(),
    "state_without_grad": averaged_without_grad,
    "result_without_grad": scaled_without_grad,
    "spike": lambda m, h: Spike.apply(m.linear(h)) + h,
    "flip": lambda m, h: Flip.apply(m.linear(h)),
}
OPERATORS = {
    "no_loop": lambda m, f, h: f(h),
    "cond": lambda m, f, h: m.ops.cond(h.abs().sum() > 0, f, torch.sin, (h,)),
    "fori_loop": lambda m, f, h: m.ops.fori_loop(0, 3, lambda _, h: f(h), h),
    "map": lambda m, f, h: m.ops.map(f, torch.stack([h, h.sin()])),
    "while_loop": lambda m, f, h: m.ops.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, f(h)), (0, h))[1],
}


def build(operator, body):
    def forward(m, h):
        return OPERATORS[operator](m, lambda h: body(m, h), h)

    return Fn(forward, linear=nn.Linear(3, 3), norm=nn.BatchNorm1d(3), average=torch.zeros(3))


def loaded(model, h, export=hc.export):
    return reloaded(export(copy.deepcopy(model).to(STOCK_DEVICE), to((h,), STOCK_DEVICE))).module()


def raises(operator, body, start_requires_grad):
    """What backward raises, if anything. None of it is ours but `NO_DERIVATIVE`."""
    reads_a_tracked_value = operator != "no_loop" and (start_requires_grad or operator.endswith("_loop"))
    if body in ("spike", "flip") or (body == "result_without_grad" and reads_a_tracked_value):
        return NO_DERIVATIVE
    if operator == "while_loop" or (body == "batch_norm" and (operator == "cond" or (OLD and operator != "no_loop"))):
        return ".*"
    return "modified by an inplace operation" if (body, operator) == ("state_without_grad", "cond") else None


def cells():
    quick = {"arithmetic": "fori_loop", "batch_norm": "fori_loop", "result_without_grad": "fori_loop", "spike": "cond"}
    for body in BODIES:
        for operator in OPERATORS:
            for start in (False, True):
                wanted = not start and (operator in (quick.get(body), "no_loop") or (body, operator) == ("flip", "map"))
                yield pytest.param(operator, body, start, marks=() if wanted else pytest.mark.full)
    yield pytest.param("fori_loop", "state_without_grad", True, id="state")


@pytest.mark.parametrize(("operator", "body", "start_requires_grad"), list(cells()))
def test_right_or_raises(operator, body, start_requires_grad):
    model, h = build(operator, BODIES[body]), torch.randn(4, 3, requires_grad=start_requires_grad)
    module, twin, ours, theirs = loaded(model, h), reference(model), to(h, STOCK_DEVICE), to(h, "cpu")
    actual, expected = module(ours), twin(theirs)
    assert_same(actual, expected)
    if message := raises(operator, body, start_requires_grad):
        with pytest.raises((RuntimeError, AssertionError), match=message):
            loss(actual).backward()
        return
    loss(actual).backward()
    loss(expected).backward()
    found, wanted = gradients(module, [ours], zeros=True), gradients(twin, [theirs], zeros=True)
    assert_same(dict(sorted(found.items())), dict(sorted(wanted.items())))


@pytest.mark.parametrize("export", [hc.export, pytest.param(torch.export.export, marks=pytest.mark.full)])
@pytest.mark.parametrize("operator", ["cond", "fori_loop"])
def test_dropout(operator, export):
    """The result is linear in `h`, so the gradient times `h` is the result, whichever masks were drawn."""
    h = torch.rand(16, 3, device=STOCK_DEVICE).add(1).requires_grad_()
    result = loaded(build(operator, lambda m, h: F.dropout(h, 0.3)), h, export)(h)
    if operator == "cond" or OLD:
        with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
            result.sum().backward()
    else:
        result.sum().backward()
        assert_same(h.grad * h, result)


def test_added_noise_keeps_its_gradient():
    h = torch.randn(4, 3, device=STOCK_DEVICE, requires_grad=True)
    loaded(build("cond", lambda m, h: h.sin() + torch.randn_like(h)), h)(h).sum().backward()
    assert_same(h.grad, h.cos())


@pytest.mark.parametrize("operator", ["cond", "fori_loop"])
def test_an_argument_that_requires_grad_only_after_the_export(operator):
    model = Fn(lambda m, h: h + OPERATORS[operator](m, lambda c: c.sin() * h, h.detach()))
    h = torch.randn(4, 3)
    module, ours, theirs = loaded(model, h), to(h.requires_grad_(), STOCK_DEVICE), to(h, "cpu")
    loss(module(ours)).backward()
    loss(reference(model)(theirs)).backward()
    assert_same(ours.grad, theirs.grad)


@pytest.mark.parametrize("body", ["arithmetic", "result_without_grad"])
def test_a_result_that_was_cut_off_from_such_an_argument_refuses(body):
    def forward(m, h):
        tracked, plain = m.ops.map(lambda row: (BODIES[body](m, row), row.sin()), h)
        return tracked if body == "result_without_grad" else plain + h

    model, h = Fn(forward, linear=nn.Linear(3, 3)), torch.randn(2, 4, 3)
    module = loaded(model, h)
    actual, expected = module(to(h, STOCK_DEVICE)), reference(model)(h)
    assert_same((actual, actual.requires_grad), (expected, expected.requires_grad))
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        module(to(h.requires_grad_(), STOCK_DEVICE)).sum().backward()


def rotated(h):
    return (h * 1j).exp() * h.conj()


@pytest.mark.parametrize(
    ("operator", "body", "dtype"),
    [
        ("cond", lambda m, h: torch.linalg.inv(h + 5 * torch.eye(3, device=h.device)), torch.float32),
        ("fori_loop", lambda m, h: rotated(h / 4), torch.complex64),
    ],
    ids=["a checked result", "complex"],
)
def test_dtypes_that_torch_s_backward_does_not_count(operator, body, dtype):
    model, h = build(operator, body), torch.randn(3, 3, dtype=dtype, requires_grad=True)
    ours, theirs = to(h, STOCK_DEVICE), to(h, "cpu")
    loss(loaded(model, h)(ours).abs()).backward()
    loss(reference(model)(theirs).abs()).backward()
    assert_same(*(torch.stack([g.real, (g * 1j).real]) for g in (ours.grad, theirs.grad)))


def test_a_checkpoint_keeps_its_gradient():
    model = Fn(lambda m, h: torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=True))
    h = torch.randn(3, device=STOCK_DEVICE, requires_grad=True)
    loaded(model, h)(h).sum().backward()
    assert_same(h.grad, h.cos())


def test_no_grad_in_a_program_that_is_made_functional():
    def body(m, h):
        averaged_without_grad(m, h)  # Only its write counts, which dead-code elimination would drop.
        return scaled_without_grad(m, h) * m.average

    model, h = build("no_loop", body), torch.randn(4, 3, requires_grad=True)
    ours, theirs = to(h, STOCK_DEVICE), to(h, "cpu")
    loss(loaded(model, h)(ours)).backward()
    loss(reference(model)(theirs)).backward()
    assert_same(ours.grad, theirs.grad)


def test_a_gradient_hook_is_warned_of():
    def forward(m, h):
        y = h.sin()
        y.register_hook(torch.neg)
        return y

    with pytest.warns(UserWarning, match=r"gradient hook at .*test_export_gradients\.py"):
        hc.export(Fn(forward), (torch.ones(3, requires_grad=True),))
