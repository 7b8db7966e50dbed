"""Seeded programs with loops, branches and early exits, against plain Python."""

import linecache
import random

import pytest
import torch
from harness import ON_XLA, assert_same, to
from roll_harness import LOWERED, compare
from test_semantics import Holder

import hopcompat as hc

TENSORS = ["a", "b", "c"]
# In these, `roll` cannot show that no write reaches a second name of a tensor, so a loop stays Python.
WITH_SECOND_NAMES = (30,)


class Program:
    """`x` has at least four rows of three. Values stay small, and no comparison is near a tie."""

    def __init__(self, seed, is_exported):
        self.random, self.lines, self.loops = random.Random(seed), [], 0
        self.write(0, "def program(x):")
        self.write(1, "a, b, c = x[0], x[1] * 0.5, x.new_ones(3)")
        self.write(1, "n, rate, ys, out = 0, 1.0, [x[2]], torch.zeros_like(x)")
        self.loop(1, [], [])
        if self.random.random() < 0.3:
            self.loop(1, [], [])
        self.write(1, "a = a + ys[-1]")
        # In an exported program the code after a `return` is a branch, in which every shape is fixed.
        may_stack = not is_exported or not any("return" in line for line in self.lines)
        self.write(1, f"return a + b * c, n, rate, out, {'torch.stack(ys).sum(0)' if may_stack else 'sum(ys)'}")

    def write(self, depth, line):
        self.lines.append("    " * depth + line)

    def pick(self, *choices):
        return self.random.choice(choices)

    def tensor(self, indices, rows):
        lookups = [f"x[{index}]" for index in indices] + [f"x[{index} - 1]" for index in indices[:1]]
        return self.pick(*TENSORS, *rows, *lookups)

    def number(self, indices):
        index = self.pick("n", *indices)
        return self.pick("0.5", "rate", f"0.9 ** {index}", f"({index} % 3)", f"1 / ({index} + 2)")

    def expression(self, indices, rows):
        first, second = self.tensor(indices, rows), self.tensor(indices, rows)
        return f"torch.{self.pick('sin', 'cos')}({first} {self.pick('+', '-', '*')} {second} * {self.number(indices)})"

    def condition(self, indices, rows, depth=0):
        if depth < 1 and self.random.random() < 0.25:
            parts = [self.condition(indices, rows, depth + 1) for _ in range(2)]
            return f"{self.pick('', 'not ')}({parts[0]} {self.pick('and', 'or')} {parts[1]})"
        on_tensor = f"{self.tensor(indices, rows)}.sum() {self.pick('<', '>')} {self.random.uniform(-1, 1):.4f}"
        return self.pick(on_tensor, on_tensor, f"{self.pick('n', *indices)} {self.pick('% 2 ==', '>', '==')} 1")

    def loop(self, depth, indices, rows):
        self.loops += 1
        i, row = f"i{self.loops}", f"row{self.loops}"
        is_counted = self.random.random() < 0.8
        if is_counted:
            head, new_indices, new_rows = self.pick(
                (f"{i} in range(len(x))", [i], []),
                (f"{i} in range(len(x) - 1, 0, -2)", [i], []),
                (f"{i} in reversed(range(1, 4))", [i], []),
                (f"{row} in x", [], [row]),
                (f"{i}, {row} in enumerate(x[1:].unbind())", [i], [row]),
            )
            self.write(depth, f"for {head}:")
        else:
            new_indices, new_rows = [], []
            self.write(depth, f"{i} = x[0].abs().sum() * 0")
            self.write(depth, f"while {i} < 3.5 and {self.pick('a', 'b')}.sum() < 2.7:")
            self.write(depth + 1, f"{i} = {i} + 1")
        self.may_append, before = is_counted and (depth == 1 or self.may_append), getattr(self, "may_append", True)
        self.write(depth + 1, f"{self.pick(*TENSORS)} = {self.expression(indices + new_indices, rows + new_rows)}")
        self.block(depth + 1, indices + new_indices, rows + new_rows)
        self.may_append = before
        if self.random.random() < 0.2:
            self.write(depth, "else:")
            self.write(depth + 1, "b = b.cos()")

    def block(self, depth, indices, rows):
        for _ in range(self.random.randint(1, 3 if depth < 3 else 2)):
            self.statement(depth, indices, rows)

    def statement(self, depth, indices, rows):
        value = self.expression(indices, rows)
        simple = [f"{self.pick(*TENSORS)} = {value}"] * 2 + ["n += 1", "rate = rate * 0.75 + 0.125", "a, b = b, a"]
        simple += [f"ys.append({value})", f"ys.append(ys[-1] * 0.5 + {value})"] if self.may_append else []
        simple += [f"out[{index}] = {value}" for index in indices[-1:]]
        kind = self.pick("simple", "simple", "if", "exit", "loop") if depth < 4 else "simple"
        if kind == "loop" and self.loops < 2:
            self.loop(depth, indices, rows)
        elif kind == "if":
            self.write(depth, f"if {self.condition(indices, rows)}:")
            self.block(depth + 1, indices, rows)
            if self.random.random() < 0.5:
                self.write(depth, "else:")
                self.block(depth + 1, indices, rows)
        elif kind == "exit":
            self.write(depth, f"if {self.condition(indices, rows)}:")
            self.write(depth + 1, self.pick("break", "continue", f"return {value}, n + 7, rate, out, c"))
        else:
            self.write(depth, self.pick(*simple))


def generated(seed, is_exported=False):
    text, name = "\n".join(Program(seed, is_exported).lines) + "\n", f"<program {seed}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    print(text)
    exec(compile(text, name, "exec"), namespace := {"torch": torch, "__name__": "generated"})
    return namespace["program"]


def seeds(default, count, start=0):
    return [pytest.param(start + n, marks=[pytest.mark.full] * (n >= default)) for n in range(count)]


def inputs(steps):
    return (torch.randn(steps, 3, requires_grad=True),)


@pytest.mark.parametrize("seed", seeds(2 if ON_XLA else 6, 100))
def test_lowered(seed, float64):
    if seed not in WITH_SECOND_NAMES:
        compare(generated(seed), [inputs(6)], LOWERED)
        return
    with pytest.warns(UserWarning, match=r"(?s)stays a Python loop.*Give it a `.clone\(\)`"):
        compare(generated(seed), [inputs(6)], LOWERED, strict=False)


@pytest.mark.parametrize("seed", seeds(0, 12, start=100))
def test_compiled(seed, float64):
    compare(generated(seed), [inputs(6), inputs(6), inputs(9)], "compiled")


@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
@pytest.mark.parametrize("seed", seeds(0, 20, start=200))
def test_exported(seed, float64):
    function = generated(seed, is_exported=True)
    program = hc.export(hc.roll(Holder(function), strict=True), to(inputs(6), "cpu")).module()
    with torch.no_grad():
        for args in (inputs(6), inputs(6), inputs(6)):
            assert_same(program(*args), function(*args))
