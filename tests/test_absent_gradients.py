"""What the loss does not reach has no gradient: not zeros, nor the NaN that an infinite derivative makes of them."""

import copy
import linecache
import random

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, Fn, compiled_runs, lowerings, reference, to
from torch import nn

import hopcompat as hc
from hopcompat._ir.records import Branch, all_nodes
from hopcompat._program.autograd import Uncompiled

pytestmark = pytest.mark.usefixtures("float64")
BOTH = [LOWERED, "compiled"]


def prepared(function, target):
    if target == "compiled":
        torch._dynamo.reset()
        return hc.compile(function)
    return hc.lowered()(function) if target == "lowered" else function


def assert_same_gradients(actual, expected):
    assert [g is None for g in actual] == [g is None for g in expected]
    for ours, theirs in zip(actual, expected):
        if theirs is not None:
            torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-9, atol=1e-10, equal_nan=True)


def compare(function, calls, target=LOWERED):
    """`function` returns a loss. Gives Python's gradients, for each call."""
    rolled, found = prepared(hc.roll(function, strict=True), target), []
    with lowerings() as seen, compiled_runs() as ran:
        for args in calls:
            gradients = []
            for run, given in ((rolled, to(args, DEVICE)), (function, to(args, "cpu"))):
                leaves = [leaf for leaf in given if leaf.requires_grad]
                gradients.append(torch.autograd.grad(run(*given), leaves, allow_unused=True))
            assert_same_gradients(*gradients)
            found.append(gradients[1])
    assert any(lowering.call.repeats for lowering in seen), "no loop was lowered"
    assert ran or target != "compiled" or ON_XLA, "nothing compiled ran"
    return found


def inputs(first=1.0, steps=5):
    """Rows whose first is zeros, and two parameters. `first` is the sign of the other rows."""
    x = (torch.rand(steps, 3) + 0.5) * first
    x[0] = 0
    return x.requires_grad_(), (torch.rand(3) + 0.5).requires_grad_(), (torch.rand(3) + 0.5).requires_grad_()


def overwritten(x, w, v):
    h = torch.zeros_like(w)
    for row in x:
        h = (h + row * w).tanh()
        size = (h * v).square().sum().sqrt()
    return h.sum() + size


def rejected(x, w, v):
    total = torch.zeros_like(w)
    for row in x:
        value = (row * w).abs().log() * v
        if row.sum() > 0:
            total = total + value
    return total.sum() + w.sum()


def unused_final_carry(x, w, v):
    h, ys = w * 1, []
    for row in x.flip(0):
        ys.append(h * 2)
        h = (h * row * v).abs().sqrt()
    return torch.stack(ys).sum()


def last_item(x, w, v):
    ys = []
    for row in x:
        ys.append((row * w).abs().sqrt())
    return ys[-1].sum() + ys[2].sum()


def later_items(x, w, v):
    ys, h = [], None
    for row in x:
        h = row * w if h is None else h * v + row
        ys.append(h.abs().sqrt())
    return torch.stack(ys[2:]).sum()


def some_items(x, w, v):
    ys = []
    for i in range(len(x)):
        ys.append((x[i - 1] * w).abs().sqrt())
        ys.append(x[i] * v)
    return torch.stack(list(map(torch.sin, ys))[3:]).sum()


def inner_list(x, w, v):
    total = torch.zeros_like(w)
    for _ in range(3):
        ys = []
        for row in x:
            ys.append((row * (w + total)).abs().sqrt())
        total = total + ys[-1]
    return total.sum()


def rounded(x, w, v):
    for row in x:
        steps = (row * w).abs().sqrt().round()
    return steps.sum()


def until(x, w, v):
    h, size = x[0] * 1, x[1].sum()
    while h.sum() < x[1].sum():
        size = (h * v).square().sum().sqrt()
        h = h + w / 4
    return size + h.sum()


def early_exit(x, w, v):
    ys = []
    for row in x:
        ys.append((row * w).abs().sqrt())
        if row.sum() < 0:
            break
        ys.append(ys[-1] * v)
    return ys[-1].sum()


CASES = [overwritten, rejected, unused_final_carry, last_item, later_items, some_items, inner_list, rounded, until]


@pytest.mark.parametrize("target", [LOWERED, pytest.param("compiled", marks=pytest.mark.full)])
@pytest.mark.parametrize("function", [*CASES, early_exit])
def test_what_the_loss_does_not_reach_adds_nothing(function, target):
    found = compare(function, [inputs(), inputs(-1.0)], target)
    assert all(g is None or g.isfinite().all() for gradients in found for g in gradients)


def stacked_whole(x, w, v):
    ys = []
    for row in x:
        ys.append((row * w).abs().sqrt())
    return torch.stack(ys)[1:].sum()


def weighed_by_zero(x, w, v):
    ys = []
    for row in x:
        ys.append((row * w).abs().sqrt())
    return (ys[0] * -0.0 + ys[-1]).sum()


@pytest.mark.parametrize("function", [stacked_whole, weighed_by_zero])
def test_a_cotangent_of_zeros_still_gives_python_s_nan(function):
    assert compare(function, [inputs()])[0][1].isnan().all()


@pytest.mark.parametrize("function", [overwritten, rejected, pytest.param(until, marks=pytest.mark.full)])
def test_a_gradient_penalty(function):
    def penalized(x, w, v):
        loss = function(x, w, v)
        (gradient,) = torch.autograd.grad(loss, w, create_graph=True, materialize_grads=True)
        return loss + gradient.square().sum()

    found = compare(penalized, [inputs(), inputs(-1.0)])
    assert all(g is None or g.isfinite().all() for gradients in found for g in gradients)


def test_under_torch_compile_nothing_is_nan_either():
    def run(m, x):
        def step(carry, row):
            h = (carry[0] + row * m.w).tanh()
            return (h, m.ops.cond(row.sum() > 0, lambda a, b: a + b, lambda a, b: a * 1, (carry[1], h.log()))), None

        return m.ops.scan(step, (x[0] * 0, x[0] * 0), x)[0][1].sum()

    model, x = Fn(run, w=nn.Parameter(torch.rand(3))), inputs()[0].detach()
    twin, model = reference(model), model.to(DEVICE)
    with lowerings() as seen:
        torch.compile(model, backend="openxla" if ON_XLA else "aot_eager", fullgraph=True)(x.to(DEVICE)).backward()
    twin(x).backward()
    assert seen and twin.w.grad.isfinite().all()
    assert_same_gradients([model.w.grad], [twin.w.grad])


def backward_graph(function, *args):
    """The graph and the flags of the outermost loop's backward, as the loss asks for it."""
    found, original = [], Uncompiled.backward_graph
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Uncompiled, "backward_graph", lambda *a, **k: found.append(original(*a, **k)) or found[-1])
        prepared(hc.roll(function, strict=True), LOWERED)(*to(args, DEVICE)).backward()
    return found[0]


def test_a_loop_whose_cotangents_are_all_live_has_no_mask_and_no_flag():
    def cell(x, w, v):
        h, c, ys = torch.zeros_like(w), torch.zeros_like(w), []
        for row in x:
            c = c * (h * w).sigmoid() + row * v
            h = c.tanh() * (h * v).sigmoid()
            ys.append(h)
        return torch.stack(ys).sum()

    def masks(graph):
        return [
            node for node in all_nodes(Branch((graph,))) if "spec" in node.meta and node.meta["spec"][1] == torch.bool
        ]

    graph, flags = backward_graph(cell, *inputs())
    assert not flags and not masks(graph)
    graph, flags = backward_graph(overwritten, *inputs())
    assert not flags and masks(graph)
    assert not any(isinstance(node.meta.get("record"), Branch) for node in all_nodes(Branch((graph,))))


def test_a_loop_of_no_trips_gives_its_parameters_none():
    def run(x, w, v):
        h = v * 1
        while h.sum() < x[1].sum():
            h = h + w
        return h.sum()

    found = compare(run, [inputs(9.0), inputs(-1.0)], "compiled")
    assert [gradients[1] is None for gradients in found] == [False, True]


class Skipping(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("threshold", torch.tensor(threshold))

    def forward(self, x):
        return hc.cond(x.sum() > self.threshold, self.linear, torch.sin, (x,))


@pytest.mark.parametrize("target", BOTH)
def test_each_layer_of_a_stack_has_its_own_none(target):
    layers, x = nn.ModuleList(map(Skipping, (99.0, -99.0, -99.0, 99.0, 99.0))), torch.randn(3)
    twin, layers = copy.deepcopy(layers), layers.to(DEVICE)
    layers[0].linear.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with lowerings() as seen:
        prepared(lambda x: hc.scan_layers(layers, x), target)(x.to(DEVICE)).sum().backward()
    nn.Sequential(*twin)(x).sum().backward()
    assert any(lowering.call.repeats for lowering in seen) and twin[0].linear.weight.grad is None
    assert_same_gradients(*[[p.grad for p in model.parameters()] for model in (layers, twin)])


class Shifted(torch.autograd.Function):
    """Its gradient does not vanish with its cotangent."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1


def test_nothing_behind_an_absent_gradient_is_called():
    def run(x, w, v):
        w.register_hook(lambda gradient: gradient.clamp(-1, 1))
        h, rare = v * 1, Shifted.apply(w)
        rare.register_hook(lambda gradient: gradient.clamp(-1, 1))
        for row in x:
            if row.sum() < 0:
                h = h * rare
            h = h + row
        return h.sum()

    found = compare(run, [inputs(), inputs(-1.0)])
    assert [gradients[1] is None for gradients in found] == [True, False]


class Program:
    """A seeded loop over `x`, whose first row is zeros, with singular derivatives, unused results and untaken sides."""

    NAMES = "a", "b", "c"

    def __init__(self, seed):
        self.random, self.lines, self.loops = random.Random(seed), [], 0
        self.write(0, "def program(x, w, v, u):")
        self.write(1, "a, b, c, ys = x[0] * w, x[1] * 0.5, x.new_ones(3), [x[2] * 1]")
        self.write(1, "trips = x.new_zeros(())")  # A loop without any result would stay Python.
        self.loop(1, [])
        results = [*self.NAMES, "ys[-1]", "ys[len(ys) // 2]", "sum(ys[-2:])", "torch.stack(ys).sum(0)"]
        self.write(1, f"return (x[1] + trips + {' + '.join(self.random.sample(results, self.pick(1, 1, 2)))}).sum()")

    def write(self, depth, line):
        self.lines.append("    " * depth + line)

    def pick(self, *choices):
        return self.random.choice(choices)

    def expression(self, rows):
        """Its value is finite. Where its operand is zero, a root's derivative is not."""
        product = f"{self.pick(*self.NAMES, *rows, *rows)} * {self.pick('w', 'v', 'u', *self.NAMES)}"
        smooth = f"torch.sin({product} + {self.pick(*self.NAMES)})"
        roots = f"({product}).abs().sqrt().tanh()", f"(({product}).square().sum().sqrt() * u).tanh()"
        return self.pick(smooth, smooth, f"torch.cos({product})", *roots, f"({roots[0]} * 0.4).round()")

    def condition(self, rows):
        return (
            f"{self.pick(*self.NAMES, *rows, *rows)}.sum() {self.pick('<', '>')} {self.pick(-9, -0.317, 0.283, 1.71)}"
        )

    def loop(self, depth, rows):
        self.loops += 1
        row, self.may_append = f"row{self.loops}", getattr(self, "may_append", True)
        before = self.may_append
        if self.random.random() < 0.8:
            self.write(depth, f"for {row} in {self.pick('x', 'x', 'x.flip(0)', 'x[:3]')}:")
        else:
            self.write(depth, f"{row} = x[0].detach()")
            self.write(depth, f"while {row}.sum() < x[1].abs().sum() + 1:")
            self.write(depth + 1, f"{row} = {row} + 0.4")
            self.may_append = False
        self.write(depth + 1, "trips = trips + 1")
        self.write(depth + 1, f"{self.pick(*self.NAMES)} = {self.expression([*rows, row])}")
        self.block(depth + 1, [*rows, row])
        self.may_append = before

    def block(self, depth, rows):
        for _ in range(self.random.randint(1, 3 if depth < 3 else 2)):
            kind = self.pick("assign", "assign", "append", "if", "if", "exit", "loop") if depth < 4 else "assign"
            if kind == "loop" and self.loops < 2:
                self.loop(depth, rows)
            elif kind == "if":
                for head in (f"if {self.condition(rows)}:", "else:")[: self.pick(1, 2)]:
                    self.write(depth, head)
                    self.block(depth + 1, rows)
            elif kind == "exit":
                self.write(depth, f"if {self.condition(rows)}:")
                self.write(depth + 1, self.pick("break", "continue"))
            elif kind == "append" and self.may_append:
                self.write(depth, f"ys.append({self.pick(*self.NAMES, self.expression(rows), self.expression(rows))})")
            else:
                self.write(
                    depth, self.pick("a, b = b, a", *[f"{self.pick(*self.NAMES)} = {self.expression(rows)}"] * 4)
                )


def generated(seed):
    text, name = "\n".join(Program(seed).lines) + "\n", f"<gradient program {seed}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    print(text)
    exec(compile(text, name, "exec"), namespace := {"torch": torch, "__name__": "generated"})
    return namespace["program"]


def seeds(default, count, start=0):
    return [pytest.param(start + n, marks=[pytest.mark.full] * (n >= default)) for n in range(count)]


def four_inputs(first, steps=5):
    return *inputs(first, steps), torch.randn(3, requires_grad=True)


@pytest.mark.parametrize("seed", seeds(2 if ON_XLA else 8, 100))
def test_generated_programs_lowered(seed):
    compare(generated(seed), [four_inputs(1.0 if seed % 3 else -1.0)])


@pytest.mark.parametrize("seed", seeds(0 if ON_XLA else 1, 20, start=100))
def test_generated_programs_compiled(seed):
    compare(generated(seed), [four_inputs(1.0), four_inputs(-1.0), four_inputs(0.1, steps=7)], "compiled")
