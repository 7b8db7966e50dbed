"""Generated programs that move, share and overwrite tensors of one shape, so that only values show a mix-up.

`hopcompat.compile` decides for itself which memory a step may write. `--full` runs many more programs.
"""

import random

import pytest
import torch
from harness import ON_XLA, Fn, compare

STATEMENTS = {
    "mix": lambda m, i, a, b: a.sin() + b * 0.5,
    "share": lambda m, i, a, b: b,
    "view": lambda m, i, a, b: b.t(),
    "same_value": lambda m, i, a, b: b * 1,
    "constant": lambda m, i, a, b: m.constant,
    "put_own": lambda m, i, a, b: a.index_put((i[None] % 4,), b.mean(0)),
    "put_other": lambda m, i, a, b: b.index_put((i[None] % 4,), a[0] - b[:, 1] / 2),
    "put_shifted": lambda m, i, a, b: a.slice_scatter(a[:3], 0, 1),
    "write_buffer": lambda m, i, a, b: a + m.cache.index_put_((i[None] % 4,), b.detach().mean(1)).mean(),
    "read_buffer": lambda m, i, a, b: m.cache.t() + a.cos(),
}


def generate(rng, depth):
    def statement():
        if depth and rng.random() < 0.3:
            return rng.choice(["while_loop", "scan", "cond"]), generate(rng, depth - 1), rng.randrange(4)
        return rng.choice([*STATEMENTS, "swap", "swap"]), rng.randrange(3), rng.randrange(3)

    return [statement() for _ in range(rng.randint(1, 4))]


def execute(m, program, i, values):
    values = list(values)
    for name, a, b in program:
        if name == "swap":
            values[a], values[b] = values[b], values[a]
        elif name in STATEMENTS:
            values[a] = STATEMENTS[name](m, i, values[a], values[b])
        else:
            # What was there before a nested operator is sometimes read after it.
            before, values = values[0], list(nest(m, name, a, b, i, tuple(values)))
            values[1] = values[1] + before if b % 2 else values[1]
    return tuple(values)


def nest(m, operator, program, count, i, values):
    def step(j, values):
        return execute(m, program, j, values)

    if operator == "cond":
        return m.ops.cond((i + count) % 2 == 0, lambda *v: step(i, v), lambda *v: (v[1], v[0], v[2]), values)
    if operator == "while_loop":
        return m.ops.while_loop(lambda j, v: j < i % 2 + count, lambda j, v: (j + 1, step(j, v)), (i * 0, values))[1]
    values, ys = m.ops.scan(lambda v, j: (step(j, v), v[2]), values, torch.arange(count + 1, device=i.device))
    return values[0], values[1], values[2] + ys.mean(0)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 6)) for seed in range(120)])
def test_generated_program(seed):
    rng, grad = random.Random(seed), seed % 6 == 5
    program = [(rng.choice(["while_loop", "scan"]), generate(rng, 1 if grad else 2), 3)]
    model = Fn(
        lambda m, i, *values: execute(m, program, i, values), cache=torch.randn(4, 4), constant=torch.randn(4, 4)
    )
    values = [torch.randn(4, 4, requires_grad=grad) for _ in range(3)]
    compare(model, (torch.tensor(1), *values), "tuned", grad=grad, zeros=True)


@pytest.mark.skipif(ON_XLA, reason="this is Inductor's")
def test_a_compiled_backward_keeps_what_later_trips_read():
    def run(m, xs, weights):
        return [m.ops.map(lambda x, scale: (scale * 2).sin() * x, xs, weight.exp().sin()) for weight in weights]

    args = torch.randn(3, 4, requires_grad=True), [torch.randn(4, requires_grad=True) for _ in range(2)]
    compare(Fn(run), args, "inductor", grad=True, calls=1)
    assert torch._functorch.config.donated_buffer, "a setting was left changed"
