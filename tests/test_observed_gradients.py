"""Code that looks at gradients: hooks and `retain_grad` on a loop's results, and a backward that writes state."""

import copy
import gc
import weakref

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, assert_same, compiled_runs, gradients, lowerings, state, sync
from test_absent_gradients import BOTH, prepared
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")


def rolled(function, target=LOWERED):
    return prepared(hc.roll(function, strict=True), target)


def weight(device=DEVICE):
    return torch.tensor([0.5, 1.0, 2.0]).to(device).requires_grad_()


def collect(w):
    h, states = torch.ones_like(w), []
    for _ in range(5):
        h = (h * w).tanh()
        states.append(h)
    return h, torch.stack(states)


def scanned(w):
    return hc.scan(lambda h, _: ((h * w).tanh(),) * 2, torch.ones_like(w), length=5)


def listed(w):
    h, states = torch.ones_like(w), []
    for _ in range(5):
        h = (h * w).tanh()
        states.append(h)
    return states


def relax(w):
    h = torch.ones_like(w)
    for _ in range(4):
        h = (h * w).tanh()
        energy = h.square().sum()
    return h, energy


def same_as_python(function, use, original=None):
    """`use(results, w)` takes gradients and returns what it saw."""
    with lowerings() as seen:
        actual = use(rolled(function)(w := weight()), w)
    assert any(lowering.call.repeats for lowering in seen)
    assert_same(actual, use((original or function)(w := weight("cpu")), w))


@pytest.mark.parametrize("function", [collect, scanned])
@pytest.mark.parametrize("uses_final", [False, True])
def test_the_final_state_gets_the_gradient_of_its_row(function, uses_final):
    def use(results, w):
        (h, states), seen = results, []
        h.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.1, 0.1))
        h.retain_grad()
        states.register_hook(lambda gradient: gradient * 3)
        loss = states.square().sum() + (h.sum() if uses_final else 0)
        loss.backward(retain_graph=True)
        loss.backward()
        return seen, h.grad, w.grad

    same_as_python(function, use, collect)


def test_a_hook_outlives_its_tensor():
    def use(results, w):
        results[0].register_hook(lambda gradient: gradient * 0.25)
        return results[1].sum()

    found = []
    for function, w in ((rolled(collect), weight()), (collect, weight("cpu"))):
        use(function(w), w).backward()
        found.append(w.grad)
    assert_same(*found)


def by_grad(loss, tensors):
    torch.autograd.grad(loss, tensors)


def by_hook(loss, tensors):
    for tensor in tensors:
        tensor.register_hook(lambda gradient: gradient.clamp(-1, 1))
    loss.backward()


def by_retaining(loss, tensors):
    for tensor in tensors:
        tensor.retain_grad()
    loss.backward()


@pytest.mark.parametrize("look", [by_grad, by_hook, by_retaining])
def test_a_gradient_that_would_be_incomplete_raises(look):
    h, energy = rolled(relax)(weight())
    with pytest.raises(hc.GradientError, match=r"gradient at `.*h.*`.*energy"):
        look(energy + h.sum(), [h])
    states = rolled(listed)(weight())
    with pytest.raises(hc.GradientError, match="an item of a list"):
        look(torch.stack(states).sum(), states[:-1])


def test_autograd_grad_at_a_final_state_that_was_also_collected_raises():
    h, states = rolled(collect)(w := weight())
    with pytest.raises(hc.GradientError, match="through the collected outputs"):
        torch.autograd.grad(states.sum() + h.sum(), [h, w])


def test_an_item_that_only_a_stack_leads_to_raises():
    def both(w):
        ys = []
        for i in range(4):
            ys.append(w.sin() * i)
        return torch.stack(ys), ys

    stack, items = rolled(both)(weight())
    with pytest.raises(hc.GradientError, match="an item of a list"):
        by_retaining(stack.sum(), items)


def test_the_advice_gives_python_s_gradients_at_the_states():
    def probed(w, probes):
        h, states = torch.ones_like(w), []
        for t in range(5):
            h = (h * w).tanh()
            h = h + probes[t]
            states.append(h)
        return states

    probes, states = torch.zeros(5, 3).to(DEVICE).requires_grad_(), listed(weight("cpu"))
    (actual,) = torch.autograd.grad(torch.stack(rolled(probed)(weight(), probes)).sum(), probes)
    assert_same(actual, torch.stack(torch.autograd.grad(torch.stack(states).sum(), states)))


def test_gradients_that_are_complete_do_not_raise():
    def heads(w):
        h, logits, total = torch.ones_like(w), [], w.sum()
        for _ in range(4):
            total = total + h.sum()
            logits.append(h.exp() * w)
            h = (h * w).tanh()
        return h, total, logits

    def use(results, w):
        h, total, logits = results
        by_retaining(h.sum() + total + torch.stack(logits).square().sum(), [h, total, *logits])
        return h.grad, total.grad, [item.grad for item in logits], w.grad

    same_as_python(heads, use)
    same_as_python(relax, lambda r, w: (by_hook(r[0].sum() * 5, r), w.grad))  # No gradient comes to `energy`.
    same_as_python(relax, lambda r, w: torch.autograd.grad(r[1] + r[0].sum(), [r[1], w]))
    same_as_python(listed, lambda states, w: torch.autograd.grad(torch.stack(states).sum(), w))


def test_watching_keeps_no_result_alive():
    results = [*rolled(listed)(weight()), *rolled(collect)(weight())]
    references = [*map(weakref.ref, results), weakref.ref(results[-2].grad_fn)]
    del results
    gc.collect()
    assert all(reference() is None for reference in references)


class Observe(torch.autograd.Function):
    """Keeps the gradient's running maximum, and scales the gradient by it."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.module.amax.copy_(torch.maximum(ctx.module.amax * 0.9, gradient.abs().max()))
        ctx.module.count.add_(1)
        return gradient / (1 + ctx.module.amax), None


class Observed(nn.Module):
    def __init__(self, forward=None):
        super().__init__()
        self.w, self.run = nn.Parameter(torch.rand(3) + 0.5), forward
        self.register_buffer("amax", torch.zeros(()))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        return Observe.apply(x * self.w, self).sin() if self.run is None else self.run(self, x)


def each_trip(m, x):
    h = x[0]
    for row in x:
        h = Observe.apply(Scaled.apply(h, m), m) * m.w + row
    return h


def some_trips(m, x):
    h = x[0] * m.w
    for row in x:
        last = Observe.apply(h.sin(), m)
        if row.sum() > 0:
            h = Observe.apply(h * m.w, m)
        h = h + row
    return h + last


class Scaled(torch.autograd.Function):
    """Reads what `Observe` writes."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.module.amax.cos(), None


def nested_trips(m, x):
    h = x[0] * m.w
    for row in x:
        n = row.sum() * 0
        while n < 2:
            h, n = Observe.apply(h * m.w + m.amax, m).tanh(), n + 1
    return h


def train_both(model, function, twin):
    with lowerings() as seen:
        for _ in range(2):
            x = torch.randn(4, 3) * 0.1 + torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
            for run, given in ((function, x.to(DEVICE)), (twin, x)):
                (run(given).square().sum() + run(given * 2).sum()).backward()
            sync()
            assert_same((state(model), gradients(model, ())), (state(twin), gradients(twin, ())))
    assert any(lowering.call.repeats for lowering in seen)


@pytest.mark.parametrize(
    ("forward", "target"),
    [(each_trip, LOWERED), (some_trips, LOWERED), (nested_trips, LOWERED), (some_trips, "compiled")],
)
def test_what_a_backward_writes_is_kept(forward, target):
    twin = Observed(forward)
    model = copy.deepcopy(twin).to(DEVICE)
    train_both(model, rolled(model, target), twin)
    assert twin.count > 0


def test_each_layer_s_backward_writes_its_own_state():
    twin = nn.Sequential(*[Observed() for _ in range(4)])
    model = copy.deepcopy(twin).to(DEVICE)
    train_both(model, prepared(lambda x: hc.scan_layers(list(model), x), LOWERED), twin)


def test_a_backward_that_writes_has_no_higher_order():
    model = Observed(some_trips).to(DEVICE)
    loss = rolled(model)(torch.randn(4, 3).to(DEVICE)).sum()
    with pytest.raises(hc.GradientError, match=r"writes to `.*(amax|count)` in its backward"):
        torch.autograd.grad(loss, model.w, create_graph=True)


@pytest.mark.skipif(ON_XLA, reason="the same front end")
def test_a_backward_that_changes_python_objects_keeps_the_loop_in_python():
    norms = []

    class Log(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            norms.append(gradient.norm())
            return gradient

    def steps(x):
        for _ in range(7):
            x = Log.apply(x) * 2
        return x

    with pytest.raises(hc.GradientError, match="backward changes `norms`"), hc.lowered():
        hc.fori_loop(0, 3, lambda i, x: Log.apply(x), weight())
    assert not norms
    with pytest.warns(UserWarning, match="backward changes `norms`"), hc.lowered():
        hc.roll(steps)(weight()).sum().backward()
    steps(weight()).sum().backward()
    assert_same(norms[:7], norms[7:])


class Router(nn.Module):
    """A recurrent model with BatchNorm, and an expert that only a spike in the input calls."""

    def __init__(self):
        super().__init__()
        self.cell, self.expert, self.norm = nn.Linear(4, 4, bias=False), nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, xs):
        h, states = torch.zeros_like(xs[0]), []
        for x in xs:
            h = self.norm(self.cell(h) + x).tanh()
            if x.max() > 5:
                h = h + self.expert(h).tanh()
            states.append(h)
        h.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
        return torch.stack(states)


@pytest.mark.parametrize("target", [pytest.param(BOTH[0], marks=pytest.mark.full), BOTH[1]])
def test_200_steps_of_adamw_end_with_the_python_loop_s_weights(target):
    twin = Router()
    model = copy.deepcopy(twin).to(DEVICE)
    data = torch.randn(200, 2, 5, 6, 4).clamp(-3, 3)
    data[7::40, 0, 2, 0, 0] = 6
    with lowerings() as seen, compiled_runs() as ran:
        for holder, function, device in ((model, rolled(model, target), DEVICE), (twin, twin, "cpu")):
            for parameter in holder.parameters():
                parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
            optimizer = torch.optim.AdamW(holder.parameters(), lr=0.01, weight_decay=0.1)
            for xs, wanted in data:
                optimizer.zero_grad()
                (function(xs.to(device)) - wanted.to(device)).square().mean().backward()
                optimizer.step()
                sync()
    assert seen and (ran or target != "compiled" or ON_XLA)
    assert optimizer.state[twin.expert.weight]["step"] == 5
    assert_same(state(model), state(twin))
