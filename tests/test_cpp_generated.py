"""Seeded programs, compiled and interpreted. Every tensor is square, so only values show a mix-up of memory."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from cpp_harness import assert_agree, compiled, on_cpu, traced

from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.optimize import optimized
from hopcompat._ir.records import Branch
from hopcompat._transforms import build

pytestmark = on_cpu
aten = torch.ops.aten


def put_in_a_part(i, a, b, w):
    return a.slice_scatter(a[:, 1:].index_put((i[None] % 3,), b[0, 1:] + a[1, :-1]), 1, 1, 2**63 - 1)


def put_in_a_row(i, a, b, w):
    return a.select_scatter(a[1].index_put((i[None] % 3,), b[0, 0]), 0, 1)


STATEMENTS = [
    lambda i, a, b, w: (a + b).sin(),
    lambda i, a, b, w: b,
    lambda i, a, b, w: b.t(),
    lambda i, a, b, w: b.flip(0),
    lambda i, a, b, w: w,
    lambda i, a, b, w: a * 0.5 - b[1].expand_as(b),
    lambda i, a, b, w: (b @ w).tanh(),
    lambda i, a, b, w: b @ w.t() / 4,
    lambda i, a, b, w: b @ w,
    lambda i, a, b, w: a + b.sin().t() @ b.cos(),
    lambda i, a, b, w: a + (w.t() @ b.sin()).t(),
    lambda i, a, b, w: (w.exp() @ b).softmax(0),
    lambda i, a, b, w: a - b.mean(0) + b.amax(1, keepdim=True),
    lambda i, a, b, w: torch.where(a > b + 1e-3, a, b.t()),
    lambda i, a, b, w: a.index_put((i[None] % 3,), b.mean(0)),
    lambda i, a, b, w: a.index_copy(1, i[None] % 3, b[:, 2:3]),
    lambda i, a, b, w: a.index_add(0, (torch.arange(b.shape[0]) * 2 + i) % 3, b) / 4,
    lambda i, a, b, w: a + b.index_select(0, i[None] % 3),
    lambda i, a, b, w: b.index_select(1, (torch.arange(b.shape[0]) + i) % 3),
    lambda i, a, b, w: a.slice_scatter(b[:-1], 0, 1),
    lambda i, a, b, w: a + aten.slice_backward(b[:, :2], b.shape, 1, 1, 3, 1),
    lambda i, a, b, w: torch.cat([b[1:], a[:1]]),
    lambda i, a, b, w: b.sort(0)[0],
    put_in_a_part,
    put_in_a_row,
]


def generate(rng, depth):
    def statement():
        kind = rng.choice(["scan", "while", "branch"]) if depth and rng.random() < 0.25 else rng.choice(STATEMENTS)
        inner = [generate(rng, depth - 1) for _ in range(1 + (kind == "branch"))] if isinstance(kind, str) else None
        return kind, rng.randrange(4), rng.randrange(4), inner

    return [statement() for _ in range(rng.randint(1, 6))]


def execute(program, i, values, w, xs):
    values = list(values)
    for kind, a, b, inner in program:
        if inner is None:
            values[a] = kind(i, values[a], values[b], w)
        else:
            # One of the values stays as it was, and is a constant inside.
            values = [*nest(kind, inner, i, values, w if a else values[3], xs, b), values[3]]
    return values


def nest(kind, inner, i, values, w, xs, count):
    if kind == "branch":
        sides = [lambda _, side=side: execute(side, i, values, w, xs)[:3] for side in inner]
        return build.switch((i + count) % 2, sides)
    if kind == "while":

        def trip(state):
            return [state[0] + 1, *execute(inner[0], state[0], [*state[1:], values[3]], w, xs)[:3]]

        return build.while_loop(lambda state: state[0] < count, trip, [i % 2, *values[:3]])[1:]
    *carry, ys = build.scan(
        lambda c, x: execute(inner[0], x[0], [*c, x[1]], w, xs[:2]), values[:3], [torch.arange(xs.shape[0]), xs]
    )
    return carry[0], carry[1], carry[2] + ys.flip(0).cumsum(0).mean(0)


def interpret(record, operands):
    """The meaning of the two records."""
    if isinstance(record, Branch):
        return evaluate(record.graphs[int(operands[0])], operands[1:], interpret)
    n, end = record.carries, record.carries + record.xs
    carry, rows = list(operands[:n]), []
    while len(rows) < len(operands[n]) if record.xs else carry[0]:
        results = evaluate(record.step, [*carry, *(x[len(rows)] for x in operands[n:end]), *operands[end:]], interpret)
        carry = results[:n]
        rows.append(results[n:])
    return carry + [torch.stack(column) for column in zip(*rows)]


def distance(actual, expected):
    assert [x.shape for x in actual] == [x.shape for x in expected]
    return max(((a - b).abs().max() / b.abs().max().clamp(min=1)).nan_to_num(1.0) for a, b in zip(actual, expected))


def is_chaotic(graph, args):
    """Whether the interpreter itself gives other results when the inputs change in their last bits."""
    nudged = [x * (1 + 1e-15) if x.is_floating_point() else x for x in args]
    return distance(evaluate(graph, nudged, interpret), evaluate(graph, args, interpret)) > 1e-11


def run(seed):
    rng = random.Random(seed)
    program = [("scan", 1, 0, [generate(rng, 2)]), *generate(rng, 1)]

    def function(i, w, xs, *values):
        return execute(program, i, values, w, xs)

    def arguments(size, length):
        w, *values = torch.randn(5, size, size, dtype=torch.float64) / size**0.5
        return torch.tensor(seed), w.t(), torch.randn(length, size, size, dtype=torch.float64) / size, *values

    first, is_symbolic = rng.choice([5, 6, 8, 9, 16, 19]), seed % 3 == 0
    code = compiled(function, *arguments(first, 4), varying=[first, 4] * is_symbolic)
    for size, length in [(first, 4), (first + 9, 21)][: 1 + is_symbolic]:
        while is_chaotic(graph := traced(function, *(args := arguments(size, length))), args):
            if not is_symbolic or length == 3:  # No tolerance would suit it, so another program takes its place.
                return run(seed + 999)
            length = max(length // 2, 3)
        before, expected = [x.clone() for x in args], evaluate(graph, args, interpret)
        for actual in (code(args, [size, length] * is_symbolic), evaluate(optimized(graph), args, interpret)):
            assert distance(actual, expected) < 1e-9
        assert_agree(args, before)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 8)) for seed in range(150)])
def test_generated_program(seed):
    run(seed)


@pytest.mark.full
def test_under_address_sanitizer(tmp_path):
    runtime = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    environment = {
        **os.environ,
        "CXX": shutil.which("g++"),
        "HOPCOMPAT_CXXFLAGS": "-fsanitize=address -O1",
        "HOPCOMPAT_CACHE_DIR": str(tmp_path),
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = [os.path.join(os.path.dirname(__file__), "test_cpp_operators.py"), __file__]
    subprocess.run([sys.executable, "-m", "pytest", "-qx", "--capture=sys", *tests], env=environment, check=True)
    assert all(b"__asan_report" in path.read_bytes() for path in tmp_path.rglob("*.so")) and any(tmp_path.rglob("*.so"))
