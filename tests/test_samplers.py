"""Gamma, Beta, Dirichlet and Poisson draws in a lowered body: their distributions, and the gradients of `rsample`."""

import math

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, Fn, compiled_runs, lowerings, prepare
from torch.distributions import Beta, Dirichlet, Gamma, Poisson, kl_divergence

import hopcompat as hc

N = 20_000
# The largest distance between a distribution function and that of N draws exceeds this once in 10,000 tries.
DISTANCE = 2.23 / math.sqrt(N)
DTYPES = [torch.float32, pytest.param(torch.float64, marks=pytest.mark.full)]


def gamma(a):
    return Gamma(a, 1.0, validate_args=False).rsample()


def beta(a):
    return Beta(a, a.flip(-1), validate_args=False).rsample()


def dirichlet(a):
    return Dirichlet(a, validate_args=False).rsample()


def poisson(rate):
    return Poisson(rate, validate_args=False).sample()


def repeatable(draw, parameters, dtype, count=N):
    """`count` draws for each parameter over two trips, in a loop whose backward would need them again."""
    rows = torch.tensor(parameters, dtype=dtype).expand(2, count // 2, -1).to(DEVICE).requires_grad_()
    with hc.lowered(), lowerings() as seen:
        drawn, _ = hc.map(lambda row: (draw(row), row * 1), rows)
    assert "random seed" in [variable.name for variable in seen[0].inputs] and drawn.dtype == dtype
    return drawn.detach().cpu().flatten(0, 1).double()


def distance(ours, theirs):
    """The largest, for any column, between the distribution functions of two samples."""
    ours, theirs = (sample.t().sort().values.contiguous() for sample in (ours, theirs))
    points = torch.cat([ours, theirs], 1)
    below = [torch.searchsorted(sample, points, right=True) / sample.shape[1] for sample in (ours, theirs)]
    return (below[0] - below[1]).abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
def test_gamma_has_its_distribution(dtype):
    concentrations = [0.1, 0.5, 0.999, 1.0, 1.5, 7.0, 300.0, 1e6]
    quantiles = torch.special.gammainc(torch.tensor(concentrations).double(), repeatable(gamma, concentrations, dtype))
    assert (quantiles.sort(0).values - torch.linspace(0, 1, N)[:, None]).abs().max() < DISTANCE
    assert (torch.corrcoef(torch.cat([*quantiles.chunk(2)], 1).t()) - torch.eye(16)).abs().max() < 0.05


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("draw", [pytest.param(beta, marks=pytest.mark.full), dirichlet])
def test_beta_and_dirichlet_have_torch_s_distribution(draw, dtype):
    concentrations = [0.3, 1.0, 2.5, 40.0, 0.7, 3.0]
    expected = draw(torch.tensor(concentrations, dtype=dtype).expand(4 * N, -1)).double()
    assert distance(repeatable(draw, concentrations, dtype), expected) < 1.12 * DISTANCE


def test_tiny_concentrations_stay_inside_the_support():
    shares = repeatable(dirichlet, [1e-4, 3e-4], torch.float32)
    assert (shares > 0).all() and (shares < 1).all() and (shares.sum(1) - 1).abs().max() < 1e-6
    assert abs(shares[:, 0].mean() - 0.25) < 0.015
    assert (repeatable(gamma, [1e-4], torch.float32) > 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_poisson_has_its_distribution(dtype):
    rates = [0.0, 1e-3, 0.7, 4.0, 9.99, 10.0, 13.5, 200.0, 1e6]
    counts = repeatable(poisson, rates, dtype)
    assert (counts == counts.round()).all() and (counts[:, 0] == 0).all()
    for rate, column in zip(rates[1:], counts.t()[1:]):
        values, frequencies = column.unique(return_counts=True)
        at_most = torch.special.gammaincc(values + 1, torch.tensor(rate).double())
        assert (frequencies.cumsum(0) / N - at_most).abs().max() < DISTANCE
        assert abs(column.mean() - rate) < 5 * math.sqrt(rate / N)
        assert abs(column.var() / rate - 1) < 5 * math.sqrt((2 + 1 / rate) / N)


class Drawn(torch.autograd.Function):
    """What torch's `rsample` is, once the numbers have been drawn."""

    @staticmethod
    def forward(ctx, a, x, is_gamma):
        ctx.a, ctx.x, ctx.is_gamma = a, x, is_gamma
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.is_gamma:
            return gradient * torch._standard_gamma_grad(ctx.a, ctx.x), None, None
        return torch.distributions.dirichlet._Dirichlet_backward(ctx.x, ctx.a, gradient), None, None


def by_scan(checkpoints):
    return lambda step, z: hc.scan(lambda z, _: (step(z),) * 2, z, length=4, checkpoints=checkpoints)[1]


def by_while_loop(step, z):
    def body(i, z, drawn):
        z = step(z)
        return i + 1, z, drawn.index_copy(0, i.reshape(1), z[None])

    return hc.while_loop(lambda i, *_: i < 4, body, (0, z, z.new_zeros(4, *z.shape)))[2]


def by_nesting(step, z):
    return hc.scan(lambda z, _: hc.scan(lambda z, _: (step(z),) * 2, z, length=2), z, length=2)[1].flatten(0, 1)


LOOPS = {"scan": by_scan(None), "checkpoints": by_scan(2), "while_loop": by_while_loop, "nested": by_nesting}
QUICK = {("scan", LOWERED, dirichlet), ("scan" if ON_XLA else "while_loop", "tuned", gamma)}
CROSSED = [(loop, target, draw) for loop in LOOPS for target in (LOWERED, "tuned") for draw in (gamma, dirichlet)]


@pytest.mark.parametrize(
    ("loop", "target", "draw"), [pytest.param(*c, marks=() if c in QUICK else pytest.mark.full) for c in CROSSED]
)
def test_the_gradient_is_torch_s_for_the_numbers_that_were_drawn(loop, target, draw):
    """Each draw's concentration depends on the draw before."""
    start, weights = torch.rand(2, 3) * 3 + 0.3, torch.randn(4, 2, 3)
    model = Fn(lambda m, z: LOOPS[loop](lambda z: draw(m.w + z), z), w=torch.nn.Parameter(start.clone())).to(DEVICE)
    with compiled_runs() as ran:
        drawn = prepare(model, (), target)[0](torch.zeros(2, 3).to(DEVICE))
        (drawn * weights.to(DEVICE)).sum().backward()
    assert target != "tuned" or ran
    z, total, w = 0, 0, start.requires_grad_()
    for x, weight in zip(drawn.detach().cpu(), weights):
        z = Drawn.apply(w + z, x, draw is gamma)
        total = total + (z * weight).sum()
    total.backward()
    assert len(drawn.detach().cpu().unique()) == drawn.numel()
    # On XLA it is an integral, and torch's own is a fit to that.
    tolerance = 5e-3 if ON_XLA else 1e-4
    torch.testing.assert_close(model.w.grad.cpu(), w.grad, rtol=tolerance, atol=tolerance)


@pytest.mark.full
def test_the_mean_of_a_beta_s_gradient_is_the_gradient_of_its_mean():
    a = torch.tensor([0.4, 2.0, 30.0, 5.0], requires_grad=True)
    rows = a.detach().expand(2, N // 2, -1).to(DEVICE).requires_grad_()
    with hc.lowered():
        hc.map(beta, rows)[..., :2].sum().backward()
    Beta(a, a.flip(-1)).mean[:2].sum().backward()
    gradients = rows.grad.cpu().flatten(0, 1)
    assert ((gradients.mean(0) - a.grad).abs() < 5 * gradients.std(0) / math.sqrt(N)).all()


def test_backward_sees_the_poisson_numbers_of_forward():
    x = torch.tensor([0.5, 3.0, 20.0, 500.0]).repeat(3, 1).to(DEVICE).requires_grad_()
    with hc.lowered():
        y = hc.map(lambda x: x * poisson(x), x)
    y.sum().backward()
    torch.testing.assert_close((x.grad * x).cpu(), y.cpu())


def test_a_kl_term_and_its_gradient():
    def divergence(a):
        return kl_divergence(Beta(a, a * 2, validate_args=False), Beta(a + 1, a.sqrt(), validate_args=False))

    theirs = torch.tensor([[0.05, 0.9, 3.0], [1.0, 2.0, 20.0]], requires_grad=True)
    ours = theirs.detach().to(DEVICE).requires_grad_()
    with hc.lowered():
        actual, expected = hc.map(divergence, ours), divergence(theirs)
    for result in (actual, expected):
        result.sum().backward()
    torch.testing.assert_close((actual.cpu(), ours.grad.cpu()), (expected, theirs.grad), rtol=2e-4, atol=2e-4)


@pytest.mark.skipif(ON_XLA, reason="XLA compiles for each size, and runs no exported loop")
def test_one_program_serves_every_batch_size_and_the_draws_export():
    def forward(_, rows):
        return hc.map(lambda a: gamma(a) + dirichlet(a) + poisson(a), rows)

    function = hc.compile(Fn(forward), dynamic=True)
    with lowerings() as seen, torch.no_grad():
        for size in (4, 5, 6):
            assert function(torch.ones(2, size, 3, device=DEVICE)).shape == (2, size, 3)
        assert abs(function(torch.ones(2, N // 2, 3, device=DEVICE)).mean() - 7 / 3) < 0.04
    assert len(seen) == 1
    rows = torch.ones(2, N // 2, 2, device=DEVICE)
    assert abs(torch.export.export(Fn(forward), (rows,)).module()(rows).mean() - 2.5) < 0.04


def test_a_draw_that_cannot_be_repeated_is_refused_and_the_advice_works():
    chance = torch.full((2, N), 0.3).to(DEVICE).requires_grad_()
    with hc.lowered():
        with pytest.raises(hc.TraceError, match=r"binomial(.|\n)*`torch.rand`"):
            hc.map(lambda p: p * torch.binomial(torch.full_like(p, 5), p.detach()), chance)
        scaled = hc.map(lambda p: p * (torch.rand(5, N, device=p.device) < p).sum(0), chance)
    assert abs(scaled.mean().item() - 0.3 * 1.5) < 0.01
