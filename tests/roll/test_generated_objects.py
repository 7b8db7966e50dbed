"""Seeded programs with objects, second names, writes in place and containers, against plain Python.

Validation is off, so that the tracer alone must be right. Set HOPCOMPAT_SEEDS, as in `1000:3000`, to run other seeds.
"""

import contextlib
import dataclasses
import itertools
import linecache
import os
import random
import warnings
from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_same, lowerings
from roll_harness import reachable

import hopcompat as hc
from hopcompat import _context
from hopcompat._backends import compilers
from hopcompat._staging import fixed_point
from hopcompat._trace import deadline

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the front end is the same on every device")

CUTTING = 10_000  # From this seed on, all programs train, and many of their statements cut a gradient.
HARD = {
    "repeated item": 29,
    "error in a draft": 67,
    "swap in a branch": 81,
    "first item": 300,
    "branch without grad": 3099,
    "write before backward": 3383,
}
VARIABLES = ["a", "b"]
PLACES = [*VARIABLES, *VARIABLES, "o.h", "o.g", 'o.table["t"]', "o.pair[0]", "box.t", "o.box.t"]
CHANGES = [
    "o.rate = 0.25",
    "o.n += 3",
    "o.is_on = not o.is_on",
    "o.g = o.h",
    "o.h = o.h * 2",
    "o.box = Box(o.pair[1])",
    'o.table["scale"] = 0.75',
    "o.pair.reverse()",
    "o.log.clear()",
    "o.x = torch.cat([o.x, o.x[:2].cos()])",
    "World.shift += 0.125",
]


@dataclasses.dataclass
class Box:
    t: torch.Tensor


class World:
    shift = 0.0

    def __init__(self, trains):
        generator = torch.Generator().manual_seed(0)
        self.x, self.h, self.g, t, u, v, w = (torch.randn(shape, generator=generator) for shape in [(6, 3), *[3] * 6])
        self.table, self.pair, self.box, self.log = {"t": t, "scale": 0.5}, [u, v], Box(w), []
        self.n, self.rate, self.is_on = 0, 0.5, True
        self.weight = torch.full((3,), 0.9, requires_grad=trains)

    def bump(self, value):
        self.n += 1
        self.g = (self.g + value).sin()


class Program:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), ["def program(o):"]
        self.cuts = seed >= CUTTING
        self.write(1, f"a, b = {self.start()}, {self.start()}")
        self.write(1, f"box, ys = {self.pick('o.box', 'Box(a)', 'Box(o.x[2] * 1)')}, []")
        if self.cuts:
            self.write(1, f"{self.pick(*PLACES)} = o.weight * 2")
            self.write(1, f"with torch.{self.pick('no_grad', 'enable_grad', 'enable_grad')}():")
        start = len(self.lines)
        if self.random.random() < 0.8:
            self.write(1, "for i, row in enumerate(o.x):")
        else:
            self.write(1, "i, row = 0, o.x[0] * 1")
            self.write(1, "while i < 5 and row.sum() < 9:")
            self.write(2, "i += 1")
        self.block(2, self.random.randint(1, 4))
        if self.cuts:
            self.lines[start:] = [f"    {line}" for line in self.lines[start:]]
            self.write(1, "with torch.no_grad():")
            self.write(2, f"a = {self.pick('a', 'ys[0] if ys else a', 'sum(ys, a)', '[*ys, a][0]')}")
        elif self.random.random() < 0.3:
            self.write(1, f"{self.pick(*PLACES)}.mul_(2)")
        self.write(1, f"return {', '.join(self.random.sample(['a', 'b', 'box', 'ys'], 2))}")

    def write(self, depth, line):
        self.lines.append("    " * depth + line)

    def pick(self, *choices):
        return self.random.choice(choices)

    def start(self):
        return self.pick("o.x[0] * 1", "o.x[1] * 1", "o.h.clone()", "o.h", "o.pair[1]")

    def value(self):
        number = self.pick("0.5", "o.rate", 'o.table["scale"]', "(o.n % 3)", "(i % 2)", "(1 + o.shift)")
        return f"({self.pick(*PLACES)} * {number} + {self.pick('row', 'row * o.weight', 'o.weight', *PLACES)}).sin()"

    def block(self, depth, count):
        for _ in range(count):
            kind = self.pick(*["simple"] * 6, "if", "if", "with", "try", "while") if depth < 4 else "simple"
            if kind == "simple":
                self.write(depth, self.simple())
                continue
            if kind == "while":  # It makes no trip for some rows.
                self.write(depth, f"k{depth} = row[1] * 1")
                self.write(depth, f"while k{depth} < 0.3:")
                self.write(depth + 1, f"k{depth} = k{depth} + 0.7")
                self.block(depth + 1, self.random.randint(1, 2))
                continue
            condition = self.pick(f"{self.pick('row', *PLACES)}.sum() > 0.1234", "i % 2", "i == 0", "o.is_on")
            manager = self.pick("torch.no_grad()", "contextlib.suppress(KeyError)", "contextlib.nullcontext()")
            self.write(depth, {"if": f"if {condition}:", "with": f"with {manager}:", "try": "try:"}[kind])
            self.block(depth + 1, self.random.randint(1, 2))
            if kind == "if" and self.random.random() < 0.15:
                self.write(depth + 1, self.pick("break", "continue"))
            elif kind == "with" and "suppress" in manager:
                self.write(depth + 1, f'{self.pick(*VARIABLES)} = o.table["missing"]')
            elif kind == "try" or (kind == "if" and self.random.random() < 0.3):
                self.write(depth, self.pick(*["finally:"] * 3, "except KeyError:") if kind == "try" else "else:")
                self.block(depth + 1, 1)

    def simple(self):
        place, other, value = self.pick(*PLACES), self.pick(*PLACES), self.value()
        if self.cuts and self.random.random() < 0.4:
            cut = self.pick("torch.ones(3)", f"{place}.detach()", f"{other}.detach() * 0.5", "row * 1")
            return self.pick(f"{place} = {cut}", f"{place} = {cut}", f"ys.append({self.pick(cut, other)})")
        return self.pick(
            *[f"{place} = {value}"] * 5,
            f"{place} = {other}",
            f"{place}, {other} = {other}, {place}",
            f"{place} += {value}",
            f"{place}.copy_({value})",
            f"{place}[1] = {value}.sum()",
            f"{place}[row > 0] = {value}[row > 0]",
            f"{self.pick('box', 'o.box')} = {self.pick(f'Box({value})', 'box', 'o.box')}",
            f"{self.pick('ys', 'o.log')}.append({self.pick(value, value, other)})",
            f"o.pair = [{value}, o.pair[0]]",
            f"o.bump({value})",
            self.pick("o.n += 1", "o.rate = o.rate * 0.5 + 0.25"),
        )


def generated(seed):
    text, name = "\n".join(Program(seed).lines) + "\n", f"<objects {seed}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    print(text)
    namespace = {"torch": torch, "contextlib": contextlib, "Box": Box, "__name__": "generated"}
    exec(compile(text, name, "exec"), namespace)
    return namespace["program"]


def gradient(values, weight):
    tensors = [value for value in values.values() if torch.is_tensor(value)]
    total = sum((tensor * (1 + position % 3)).sum() for position, tensor in enumerate(tensors))
    return torch.autograd.grad(total, weight, retain_graph=True)[0] if weight.requires_grad else None


def is_rolled(seed):
    """Compares all that the caller can reach, over three calls with a change between them. Odd seeds train."""
    function, trains = generated(seed), seed % 2 == 1 or seed >= CUTTING
    ours, theirs = World(trains), World(trains)
    fast = hc.compile(hc.roll(function))
    with lowerings() as seen, warnings.catch_warnings(), _context.setting(validates=False):
        warnings.filterwarnings("ignore", "The loop at .* stays a Python loop")
        for change in (*random.Random(seed).sample(CHANGES, 2), "pass"):
            starts = [reachable(o, objects=True) for o in (ours, theirs)]
            try:
                expected = reachable((starts[1], theirs, function(theirs)))[0]
                wanted = gradient(expected, theirs.weight)
            except RuntimeError:  # Autograd refuses many writes in place.
                break
            assert_same(actual := reachable((starts[0], ours, fast(ours)))[0], expected)
            assert_same(gradient(actual, ours.weight), wanted)
            print(change)
            for o in (ours, theirs):
                exec(change, globals(), {"o": o})
    return any(lowering.call.repeats for lowering in seen)


@pytest.fixture
def _without_a_compiler(monkeypatch, float64):
    monkeypatch.setattr(compilers.Fastest, "__call__", lambda self, *args: compilers.interpreted(*args))
    monkeypatch.setattr(World, "shift", 0.0)


@pytest.mark.usefixtures("_without_a_compiler")
def test_a_sample():
    assert sum(map(is_rolled, range(20))) >= 10


@pytest.mark.usefixtures("_without_a_compiler")
@pytest.mark.parametrize("seed", HARD.values(), ids=HARD)
def test_hard_programs(seed):
    with mock.patch.object(fixed_point._Facts, "trace", autospec=True, side_effect=fixed_point._Facts.trace) as trace:
        is_rolled(seed)
    assert 0 < trace.call_count < 1000, "the traces did not settle"


@pytest.mark.usefixtures("_without_a_compiler")
@pytest.mark.parametrize(("seed", "calls"), [(67, 5), (67, 60), (213, 20), (213, 400), (428, 150)])
def test_a_trace_that_runs_out_of_time_leaves_nothing_behind(seed, calls, monkeypatch):
    left = itertools.count(calls, -1)

    def check():
        if next(left) < 0:
            raise deadline.Passed

    monkeypatch.setattr(deadline, "check", check)
    is_rolled(seed)
    assert next(left) < 0


@pytest.mark.usefixtures("_without_a_compiler")
@pytest.mark.parametrize("seed", [pytest.param(CUTTING + n, marks=[pytest.mark.full] * (n >= 8)) for n in range(60)])
def test_cut_gradients(seed, record_property):
    record_property("rolled", is_rolled(seed))


@pytest.mark.full
@pytest.mark.usefixtures("_without_a_compiler")
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("HOPCOMPAT_SEEDS", "20:200").split(":"))))
def test_more(seed, record_property):
    record_property("rolled", is_rolled(seed))
