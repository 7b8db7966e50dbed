"""One seed gives the same draws with and without grad, and a draw refuses the arguments that torch's own refuses."""

import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, Fn, compiled_runs, lowerings
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import hopcompat as hc

WRAPS = {"lowered": lambda function: hc.lowered()(function), **({} if ON_XLA else {"compiled": hc.compile})}
needs_torchs_generator = pytest.mark.skipif(ON_XLA, reason="`checkpoint` does not restore XLA's generator")


def seed():
    torch.manual_seed(3)
    if ON_XLA:
        pytest.importorskip("torch_xla").manual_seed(3)


class Drop(nn.Module):
    def __init__(self, is_trained=False):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), device=DEVICE), requires_grad=is_trained)

    def forward(self, x):
        return F.dropout(x * self.scale, 0.2)


def python_loop(x):
    for _ in range(3):
        x = F.dropout(x, 0.2)
    return x


def scanned(x, **options):
    return hc.scan(lambda h, _: (F.dropout(h, 0.2), None), x, length=3, **options)[0]


LAYERS = Drop(), Drop(), Drop()


def stacked(x, layers=LAYERS):
    return hc.scan_layers(layers, x)


def attended(x):
    def step(h, _):
        q = torch.zeros(1, 1, 8, 8, device=h.device)
        return F.scaled_dot_product_attention(q, q, h.view(1, 1, 8, -1), dropout_p=0.3).flatten(), None

    return hc.scan(step, x, length=2)[0]


def until(x):
    return hc.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, F.dropout(h, 0.2)), (0, x))[1]


LOOPS = {"roll": hc.roll(python_loop, strict=True), "scan": scanned, "scan_layers": stacked}
LOOPS |= {"attention": attended, "while_loop": until}


def assert_gradient_fits_the_draws(y, x):
    """`y` is linear in `x`, and `x` is all ones."""
    y.sum().backward()
    assert (y == 0).any() and (y != 0).any()
    torch.testing.assert_close(x.grad, y)


def ones():
    return torch.ones(256).to(DEVICE).requires_grad_()


@pytest.mark.parametrize(
    ("loop", "wrap"),
    [
        pytest.param(loop, wrap, marks=[pytest.mark.full] * (wrap == "compiled" and loop != "scan"))
        for loop in LOOPS
        for wrap in WRAPS
    ],
)
def test_grad_does_not_change_the_draws(loop, wrap):
    function, found = WRAPS[wrap](LOOPS[loop]), []
    with lowerings() as seen, compiled_runs() as ran:
        for grad in (False, True):
            seed()
            with torch.set_grad_enabled(grad):
                found.append((function(ones()).detach().cpu(), torch.rand(2)))
    has_test = loop == "while_loop" and DEVICE == "cpu"  # Its first test is C++ too.
    assert len(seen) >= 2 and (wrap == "lowered" or ran.count("cpp") + ran.count("inductor") == 2 + 2 * has_test)
    torch.testing.assert_close(*found)
    assert len(found[0][0].unique()) > 1


@pytest.mark.filterwarnings("ignore:.*hardly rolled")
def test_a_stack_draws_the_same_wherever_grad_cuts_it():
    layers, found, loops = [Drop(is_trained=number >= 2) for number in range(4)], [], []
    for grad in (False, True):
        seed()
        with hc.lowered(), torch.set_grad_enabled(grad), lowerings() as seen:
            found.append((stacked(ones().detach(), layers).detach().cpu(), torch.rand(2)))
        loops.append(len(seen))
    assert loops == [1, 2]
    torch.testing.assert_close(*found)


@needs_torchs_generator
@pytest.mark.parametrize(("loop", "wrap"), [("roll", "compiled"), ("scan", "lowered"), ("scan_layers", "lowered")])
def test_a_reentrant_checkpoint_gets_the_gradient_of_its_draws(loop, wrap):
    x = ones()
    with lowerings() as seen:
        function = WRAPS[wrap](functools.partial(LOOPS[loop]))  # A new object has no kept programs.
        assert_gradient_fits_the_draws(checkpoint(function, x, use_reentrant=True), x)
    assert seen


@needs_torchs_generator
def test_backward_may_come_after_the_block_that_lowers():
    x = ones()
    with hc.lowered(), lowerings() as seen:
        y = checkpoint(scanned, x, use_reentrant=True)
    assert seen
    assert_gradient_fits_the_draws(y, x)


@needs_torchs_generator
def test_a_checkpoint_may_hold_a_python_loop_beside_a_lowered_one():
    x = ones()
    assert_gradient_fits_the_draws(checkpoint(lambda x: scanned(hc.lowered()(scanned)(x)), x, use_reentrant=True), x)


@needs_torchs_generator
def test_a_checkpoint_that_roll_does_not_see():
    def model(x):
        return checkpoint_sequential([scanned, torch.clone], 2, x, use_reentrant=True)

    x = ones()
    with compiled_runs() as ran:
        assert_gradient_fits_the_draws(hc.compile(hc.roll(model))(x), x)
    assert len(ran) == 3  # forward, again, and backward


@needs_torchs_generator
def test_a_loop_that_is_lowered_only_for_its_checkpoints():
    x = ones()
    assert_gradient_fits_the_draws(checkpoint(lambda x: scanned(x, checkpoints=2), x, use_reentrant=True), x)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("draw", [torch._standard_gamma, torch._sample_dirichlet])
def test_tracing_a_draw_that_torch_runs_to_type_it_leaves_the_generator_alone(draw, wrap):
    function = WRAPS[wrap](lambda x: hc.scan(lambda h, _: (h * draw(torch.ones_like(h)), None), x, length=3)[0])
    results = []
    for requires_grad in (False, False, True):
        seed()
        results.append(function(torch.ones(3, device=DEVICE, requires_grad=requires_grad)))
    torch.testing.assert_close(results[1:], results[:2])


def with_binomial(x):
    for _ in range(3):
        x = F.dropout(x, 0.2) * torch.binomial(torch.full_like(x, 3), torch.full_like(x, 0.8))
    return x


@needs_torchs_generator
@pytest.mark.filterwarnings("ignore:The loop at .* stays a Python loop")
def test_a_loop_with_a_draw_that_rolls_only_without_grad():
    x = ones()
    with lowerings() as seen:
        y = checkpoint(hc.lowered()(hc.roll(with_binomial)), x, use_reentrant=True)
    assert seen
    assert_gradient_fits_the_draws(y, x)


def hooked(x, trips_that_draw):
    """With grad it stays Python."""
    for i in range(3):
        x = x * 2
        if i >= 3 - trips_that_draw:
            x = x * (torch.rand(2, device=x.device) + 1).prod()
        if x.requires_grad:
            x.register_hook(torch.clone)
    return x


# A single small draw moves the generator as far as taking a seed does.
@needs_torchs_generator
@pytest.mark.filterwarnings("ignore:The loop at .* stays a Python loop")
@pytest.mark.parametrize("trips_that_draw", [1, 3])
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_recomputation_that_would_draw_otherwise_raises_and_the_advice_works(wrap, is_inside, trips_that_draw):
    def model(use_reentrant):
        around = functools.partial(checkpoint, use_reentrant=use_reentrant)
        if is_inside:
            return functools.partial(around, WRAPS[wrap](hc.roll(hooked)))
        return WRAPS[wrap](hc.roll(lambda *args: checkpoint(hooked, *args, use_reentrant=use_reentrant)))

    with lowerings() as seen:
        y = model(use_reentrant=True)(ones(), trips_that_draw)
    assert seen
    with pytest.raises(hc.GradientError, match="use_reentrant=False"):
        y.sum().backward()
    y = model(use_reentrant=False)(x := ones(), trips_that_draw)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@needs_torchs_generator
@pytest.mark.filterwarnings("ignore:The loop at .* stays a Python loop")
def test_a_loop_without_draws_may_roll_only_without_grad():
    def doubled(x):
        for _ in range(3):
            x = x * 2
            if x.requires_grad:
                x.register_hook(torch.clone)
        return F.dropout(x, 0.2)

    x = ones()
    with lowerings() as seen:
        y = checkpoint(hc.lowered()(hc.roll(doubled)), x, use_reentrant=True)
    assert seen
    assert_gradient_fits_the_draws(y, x)


@needs_torchs_generator
@pytest.mark.parametrize("loop", LOOPS)
def test_a_checkpoint_without_reentry_recomputes_each_loop_as_it_ran(loop):
    def mixed(x):
        with hc.lowered():
            y = LOOPS[loop](x)
        return y + scanned(x)

    def twice(x):
        return LOOPS[loop](x) + checkpoint(LOOPS[loop], x, use_reentrant=False)

    for function, around in ((LOOPS[loop], hc.lowered()), (twice, hc.lowered()), (mixed, contextlib.nullcontext())):
        x = ones()
        with lowerings() as seen, around:
            y = checkpoint(function, x, use_reentrant=False)
        assert seen and len(y.unique()) > 1
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].sum(), y.sum())


def test_an_exported_program_keeps_torch_s_random_operators():
    program = torch.export.export(Fn(lambda m, xs: hc.map(torch.rand_like, xs)), (torch.ones(3, 4),))
    graphs = [module.graph for module in program.graph_module.modules()]
    targets = {str(node.target) for graph in graphs for node in graph.nodes}
    assert "aten.rand_like.default" in targets and not [target for target in targets if "shift" in target]


@pytest.mark.parametrize("wrap", WRAPS)
def test_many_samples_with_replacement(wrap):
    weights = torch.tensor([[0.0, 1, 0, 3, 0], [2, 0, 0, 0, 2]]).expand(2, 2, 5).to(DEVICE)
    samples = WRAPS[wrap](lambda w: hc.map(lambda w: torch.multinomial(w, 10_000, replacement=True), w))(weights)
    shares, expected = F.one_hot(samples.cpu(), 5).double().mean(2), weights.cpu().double() / 4
    assert torch.equal(shares == 0, expected == 0) and (shares - expected).abs().max() < 0.025


@pytest.mark.skipif(ON_XLA, reason="XLA has no search")
def test_resampling_needs_no_number_for_each_pair_of_particles():
    with hc.lowered():
        samples = hc.map(lambda w: torch.multinomial(w, len(w), replacement=True), torch.ones(2, 500_000).to(DEVICE))
    assert abs(len(samples[0].unique()) / 500_000 - (1 - 1 / math.e)) < 0.01


# name -> a draw, and rows that torch refuses for it
REFUSED = {
    "multinomial": (lambda p: torch.multinomial(p, 1), [[math.nan, 1], [math.inf, 1], [-1, 2], [0, 0]]),
    "with_replacement": (lambda p: p[torch.multinomial(p, 3, replacement=True)], [[math.nan, 1], [-1, 2], [0, 0]]),
    "without_replacement": (lambda p: torch.multinomial(p, 2), [[math.nan, 1]]),
    "bernoulli": (torch.bernoulli, [[255, 0], [-0.1, 0], [math.nan, 0]]),
    "bernoulli_": (lambda p: torch.empty_like(p).bernoulli_(p), [[2, 0]]),
    "normal": (lambda p: torch.normal(0.0, p), [[-1, 1], [math.nan, 1]]),
    "poisson": (torch.poisson, [[-1, 1], [math.nan, 1]]),
}


@pytest.mark.parametrize(
    ("name", "wrap"), [(name, wrap) for name in REFUSED for wrap in WRAPS if wrap == "lowered" or name == "multinomial"]
)
def test_invalid_parameters_raise_as_in_python(name, wrap):
    draw, rows = REFUSED[name]
    function = WRAPS[wrap](lambda xs: hc.map(lambda p: (p * 2, draw(p.detach())), xs))
    function(torch.tensor([[0.0, 1.0], [1.0, 0.5]]).to(DEVICE).requires_grad_())
    for row in rows:
        xs = torch.tensor([row, [1.0, 0.5]])
        with pytest.raises(RuntimeError):
            draw(xs[0])
        with pytest.raises(RuntimeError, match=r"multinomial|bernoulli|normal|Poisson"):
            function(xs.to(DEVICE).requires_grad_())


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.bernoulli_(255),
        lambda x: x.normal_(0, -1),
        lambda x: x.uniform_(2, 1),
        lambda x: x.exponential_(0),
        lambda x: x.geometric_(1.5),
        lambda x: x.cauchy_(0, -1),
        lambda x: x.log_normal_(0, 0),
        lambda x: torch.randint_like(x, 3, 1),
        lambda x: torch.multinomial(x.long(), 1),
    ],
)
def test_invalid_numbers_raise_as_in_python(draw):
    with pytest.raises(RuntimeError):
        draw(torch.ones(3))
    with hc.lowered(), pytest.raises(RuntimeError):
        hc.map(lambda x: draw(x.clone()), torch.ones(2, 3).to(DEVICE))


def test_an_untaken_branch_may_hold_invalid_probabilities():
    def step(p):
        return hc.cond(p.isfinite().all(), lambda: torch.multinomial(p, 1), lambda: p.new_full((1,), -1).long())

    with hc.lowered():
        assert hc.map(step, torch.tensor([[math.nan, 1], [0, 1]]).to(DEVICE)).flatten().tolist() == [-1, 1]
