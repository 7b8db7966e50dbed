"""Random draws in a lowered body: new on each trip, and with the right distribution."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, TARGETS, Fn, prepare
from torch import manual_seed, nn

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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("low", "high"), [(1, 2), (-3, -1), (-1, 0), (0.1, 0.7), (1e3, 1e3 + 8)])
def test_uniform_stays_below_its_upper_bound(dtype, low, high):
    x = torch.ones(2, N).to(DEVICE).requires_grad_()
    with hc.lowered():
        _, drawn = hc.map(lambda x: (x * 1, torch.empty_like(x, dtype=dtype).uniform_(low, high)), x)
    drawn = drawn.cpu()
    assert drawn.min() >= low and drawn.max() < high and drawn.max() > drawn.min()


def test_attention_with_dropout_follows_autocast():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.zeros(4, 4), dropout_p=1e-9)

    xs = torch.randn(3, 2, 2, 4, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), hc.lowered():
        torch.testing.assert_close(hc.map(attend, xs), torch.stack([attend(x) for x in xs]))


def test_a_default_transformer_layer_gets_the_gradient_of_the_masks_that_it_drew():
    layer = nn.TransformerEncoderLayer(8, 2, 16).double()

    def run(xs):
        torch.manual_seed(0)
        with torch.enable_grad(), hc.lowered():
            return hc.map(layer, xs)

    assert torch.autograd.gradcheck(run, torch.randn(2, 3, 1, 8, dtype=torch.float64).requires_grad_(), fast_mode=True)


def noise(x):
    return torch.rand_like(x) + x * 0


def seeded(x):
    before = noise(x)
    manual_seed(3)
    return before, noise(x), noise(x)


def forked(x):
    with torch.random.fork_rng():
        inside = noise(x)
    return inside, noise(x), noise(x)


def forked_and_seeded(x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        first, second = noise(x), noise(x)
        torch.manual_seed(4)
        return first, second, noise(x)


def only_forked(x):
    with torch.random.fork_rng():
        return (noise(x),)


def restored(x):
    state = torch.get_rng_state().clone()
    first, second = noise(x), noise(x)
    torch.set_rng_state(state)
    return first, second, noise(x)


def nested(body):
    return lambda x: (*(y.flatten() for y in hc.map(body, x.view(2, -1))), noise(x))


def seeds_a_nested_loop(x):
    torch.manual_seed(3)
    return (hc.map(noise, x.view(2, -1)).flatten(),)


STEERING = [seeded, forked, forked_and_seeded, only_forked, restored]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "body", [*STEERING, nested(lambda x: seeded(x)[1:]), nested(forked_and_seeded), seeds_a_nested_loop]
)
def test_the_same_draws_are_equal_as_in_python(body, grad):
    """Within a trip, between trips, and between runs that start from other seeds, also in a later call."""

    def equalities(device):
        calls = [], []
        for start in (0, 1):
            torch.manual_seed(start)
            for draws in calls:
                torch.rand(1, device=device)  # In Python, a call would go on with what the next trip would draw.
                xs = torch.ones(3, 16, device=device, requires_grad=grad)
                draws += [half for ys in hc.map(body, xs) for half in ys.detach().cpu().view(-1, 8)]
        stacked = torch.stack([torch.stack(draws) for draws in calls])
        return (stacked[:, :, None] == stacked[:, None]).all(-1)

    device = "cpu" if ON_XLA else DEVICE  # XLA has a generator of its own.
    expected = equalities(device)
    with hc.lowered():
        assert torch.equal(equalities(device), expected)


@pytest.mark.parametrize("body", [forked_and_seeded, only_forked, lambda x: x + torch.manual_seed(5).initial_seed()])
def test_the_generator_ends_as_in_python(body):
    def after():
        torch.manual_seed(0)
        hc.map(body, torch.ones(3, 4))
        return torch.get_rng_state()

    expected = after()
    with hc.lowered():
        assert torch.equal(after(), expected)


class Replayed(torch.autograd.Function):
    """Keeps no mask, as a reversible block does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, torch.get_rng_state())
        return F.dropout(x)

    @staticmethod
    def backward(ctx, gradient):
        x, state = ctx.saved_tensors
        x = x.detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(state)
            return torch.autograd.grad(F.dropout(x), x, gradient)


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_a_replayed_dropout_has_the_same_mask(checkpoints):
    xs = torch.ones(4, 64).to("cpu" if DEVICE == "cuda" else DEVICE).requires_grad_()
    with hc.lowered():
        _, ys = hc.scan(lambda c, x: (c, Replayed.apply(Replayed.apply(x))), None, xs, checkpoints=checkpoints)
    ys.sum().backward()
    assert torch.equal(xs.grad.cpu(), ys.cpu()) and len(ys.cpu().unique(dim=0)) == 4


STATE = torch.get_rng_state()


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: torch.set_rng_state(STATE), "did not take itself"),
        (lambda: torch.default_generator.manual_seed(1), "torch.default_generator"),
        (torch.seed, "generator's `seed`"),
        (torch.get_rng_state, "returns or stores the generator's state"),
    ],
)
def test_what_cannot_act_on_each_trip_is_refused_and_leaves_the_generator_alone(action, words):
    before = torch.get_rng_state()
    with hc.lowered(), pytest.raises(hc.StateError, match=words):
        hc.map(lambda x: (action(), noise(x)), torch.ones(2, 3).to(DEVICE))
    assert torch.equal(torch.default_generator.get_state(), before)
    assert torch.random.default_generator is torch.default_generator


@pytest.mark.parametrize("wrap", [hc.lowered(), hc.compile], ids=["lowered", "compiled"])
def test_the_generator_under_another_name_is_refused_only_if_the_body_calls_it(wrap):
    generator = torch.default_generator

    def twice(x):
        before = generator.get_state()
        first = noise(x)
        generator.set_state(before)
        return first, noise(x)

    xs = torch.ones(2, 3).to(DEVICE)
    with pytest.raises(hc.StateError, match="`generator`, torch's own generator"):
        wrap(lambda: hc.map(twice, xs))()
    nested = wrap(lambda: hc.map(lambda x: hc.map(lambda y: generator and noise(y), x), xs))()
    assert len(nested.cpu().unique()) == 6 and sys.getprofile() is None


def test_export_refuses_a_body_that_leaves_the_generator_seeded_and_takes_one_that_forks():
    xs = torch.ones(3, 8)
    with pytest.raises(hc.StateError, match="fork_rng"):
        torch.export.export(Fn(lambda m, xs: hc.map(seeded, xs)), (xs,))
    first, second, _ = torch.export.export(Fn(lambda m, xs: hc.map(forked_and_seeded, xs)), (xs,)).module()(xs)
    assert torch.equal(first[0], first[2]) and not torch.equal(first, second)
