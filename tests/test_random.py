"""Random draws in a lowered body: new on each trip, and with the right distribution."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, TARGETS, Fn, prepare
from torch import nn

import hopcompat as hc

N = 20_000

# name -> how to draw, the mean and the variance
DRAWS = {
    "rand": (torch.rand_like, 1 / 2, 1 / 12),
    "randn": (lambda x: torch.randn(N, device=x.device), 0, 1),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 / 3),
    "normal": (lambda x: torch.normal(x, 2.0), 1, 4),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.3), 0.3, 0.21),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.25),
    "randint": (lambda x: torch.randint(2, 7, (N,), device=x.device), 4, 2),
    "exponential_": (lambda x: x.clone().exponential_(2), 1 / 2, 1 / 4),
    "geometric_": (lambda x: x.clone().geometric_(0.5), 2, 2),
    "log_normal_": (lambda x: x.clone().log_normal_(1, 0.5).log(), 1, 0.25),
    "cauchy_": (lambda x: x.clone().cauchy_().abs() < 1, 1 / 2, 1 / 4),
    "randperm": (lambda x: torch.randperm(N, device=x.device) / N, 1 / 2, 1 / 12),
    "multinomial": (lambda x: torch.multinomial(x[:, None] * torch.tensor([1.0, 0, 3]).to(x), 1)[:, 0], 1.5, 0.75),
}


@pytest.mark.parametrize("name", DRAWS)
def test_repeatable_draws_have_the_right_moments_and_are_independent(name):
    draw, mean, variance = DRAWS[name]
    x = torch.ones(N).to(DEVICE).requires_grad_()  # Backward needs to repeat the draws.
    with hc.lowered():
        _, pairs = hc.scan(lambda c, _: (c * 1, torch.stack([draw(c.detach()), draw(c.detach())])), x, length=2)
    rows = pairs.cpu().flatten(0, 1).double()
    error = 5 / math.sqrt(N)
    assert (rows.mean(1) - mean).abs().max() < error * math.sqrt(variance)
    assert (rows.var(1) / variance - 1).abs().max() < 3 * error
    assert (torch.corrcoef(torch.cat([rows, rows.roll(1, 1)])) - torch.eye(8)).abs().max() < error


@pytest.mark.parametrize("target", TARGETS)
def test_dropout_is_new_on_each_trip_and_each_call(target):
    model, xs = Fn(lambda m, xs: m.ops.map(m.drop, xs), drop=nn.Dropout()), torch.ones(3, 200).to(DEVICE)
    with torch.no_grad():
        function, _ = prepare(model, (xs,), target)
        masks = torch.cat([function(xs).cpu(), function(xs).cpu()])
    assert len(masks.unique(dim=0)) == 6 and 0.4 < (masks > 0).float().mean() < 0.6


def test_a_seed_repeats_the_draws():
    def draw():
        torch.manual_seed(1)
        if ON_XLA:
            pytest.importorskip("torch_xla").manual_seed(1)
        with hc.lowered():
            return hc.map(F.dropout, torch.ones(2, 50).to(DEVICE).requires_grad_()).cpu()

    assert torch.equal(draw(), draw())


def test_attention_dropout_is_repeated_in_backward():
    q = torch.randn(1, 1, 8, 8).to(DEVICE)
    v = torch.eye(8).expand(2, 1, 1, 8, 8).to(DEVICE).clone().requires_grad_()
    with hc.lowered():
        weights = hc.map(lambda v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5), v)
    weights.sum().backward()
    assert (weights == 0).any()
    torch.testing.assert_close(v.grad[..., 0].cpu(), weights.sum(-2).detach().cpu())


def test_a_draw_that_cannot_be_repeated_is_refused():
    with hc.lowered(), pytest.raises(hc.TraceError, match="poisson"):
        hc.map(lambda x: x * torch.poisson(x.detach()), torch.ones(2, 3).to(DEVICE).requires_grad_())
