"""Loops over lists, arrays, wrappers and layers, and the warning for a long one that stays Python."""

import io
import warnings

import numpy as np
import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, lowerings, to
from roll_harness import LOWERED, compare, operators, prepared, stock_loops
from test_semantics import Holder
from torch import nn
from tqdm import tqdm

import hopcompat as hc

RATES = [0.9**i for i in range(12)]


class Bar:
    def __init__(self, items):
        self.items, self.count = items, 0

    def __iter__(self):
        for item in self.items:
            yield item
            self.count += 1


def passing(items):
    yield from items


def floats(x):
    for i, rate in enumerate(RATES):
        x = (x * rate + i).sin()
    return x, rate


def pairs_of_an_array(x):
    times = np.linspace(1, 0, 13)
    for now, later in list(zip(times[:-1], times[1:])):  # noqa: RUF007
        x = x + (later - now) * x.cos()
    return x


def ints_backwards(x):
    h = x[0]
    for t in reversed([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]):
        h = (h + x[t]).sin()
    return h


def tuples_of_tensors(x):
    h, steps = None, [(x[t] * 2, 0.5 * t) for t in (0, 1, 2)] * 4
    for row, rate in steps:
        h = row if h is None else (h * rate + row).sin()
    return h


def through_wrappers(x):
    h, bar = x[0], Bar(x)
    for t, row in enumerate(tqdm(bar, file=io.StringIO())):
        h = (h * t + row).sin()
    for rate in passing(RATES):
        h = h * rate + 1
    return h, bar.count


ROLLING = [floats, pairs_of_an_array, ints_backwards, tuples_of_tensors, through_wrappers]


def inputs():
    return (torch.randn(12, 3, requires_grad=True),)


@pytest.mark.parametrize("target", [LOWERED, pytest.param("compiled", marks=pytest.mark.full)])
@pytest.mark.parametrize("function", ROLLING)
def test_it_rolls(function, target, float64):
    assert compare(function, [inputs(), inputs()], target)


@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
@pytest.mark.parametrize("function", [pairs_of_an_array, lambda x: through_wrappers(x)[0]])
def test_it_exports(function):
    args = to(inputs(), "cpu")
    program = hc.export(hc.roll(Holder(function), strict=True), args)
    assert stock_loops(program)
    assert_same(program.module()(*args), function(*args))


@pytest.mark.skipif(ON_XLA, reason="XLA has no host calls")
@pytest.mark.parametrize("target", [LOWERED, "compiled"])
def test_a_wrapper_sees_the_trips_that_python_makes(target):
    def stops(x, bar):
        for t in bar:
            x = x + t
            if x.sum() > 30:
                break
        return x

    fast, x = prepared(stops, target), torch.zeros(3, device=DEVICE)
    for length in (20, 3, 30):
        ours, theirs = Bar(range(length)), Bar(range(length))
        assert_same((fast(x, ours), ours.count), (stops(x, theirs), theirs.count))


class Changing(Bar):
    def __iter__(self):
        for item in self.items:
            yield 99 if item == 7 else item


class Longer(Bar):
    def __iter__(self):
        yield from self.items
        yield 99


class Shorter(Bar):
    def __iter__(self):
        yield from self.items[:-2]


@pytest.mark.filterwarnings("ignore:The loop at")
@pytest.mark.parametrize("kind", [Changing, Longer, Shorter])
def test_a_wrapper_that_yields_other_items(kind):
    def total(x):
        for t in kind(range(12)):
            x = x * 0.5 + t
        return x

    compare(total, [inputs(), inputs()], strict=False)


def a_wrapper_that_changes_the_body(x):
    def cooling(steps, settings):
        for step in steps:
            yield step
            settings["rate"] *= 0.5

    settings = {"rate": 1.0}
    for _ in cooling(range(12), settings):
        x = x + settings["rate"]
    return x


def writes_an_item(x):
    rows = [row.detach().clone() for row in x.unbind()[:1] * 12]
    h, last = x[0], rows[-1]
    for row in rows:
        last += 1
        h = h + row
    return h


def unlike_items(x):
    for item in [1, "two", None] * 4:
        x = x.sin() if item else x.cos()
    return x


def a_dict(x):
    for rate in dict(enumerate(RATES)).values():
        x = x.sin() * rate
    return x


def a_generator(x):
    def powers(x):
        for _ in range(12):
            x = x.sin()
            yield x

    return sum(powers(x))


def a_try_in_a_while(x):
    n = 0
    while n < 12:
        try:
            x, n = x.sin(), n + 1
        except KeyError:
            break
    return x


SILENT_ONCE = [a_wrapper_that_changes_the_body, writes_an_item, unlike_items, a_dict, a_generator, a_try_in_a_while]


@pytest.mark.parametrize("function", SILENT_ONCE)
def test_a_long_loop_that_stays_python_says_so(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(function, [inputs(), inputs()], strict=False)
    assert ["stays a Python loop" in str(w.message) for w in caught if w.filename == __file__] == [True]
    with pytest.raises(hc.TraceError, match="must be rolled"):
        prepared(function, LOWERED)(*to(inputs(), DEVICE))


def test_a_long_loop_without_tensors_is_not_worth_a_word():
    def names(x):
        count = 0
        for word in ["a", "b"] * 10:
            count += len(word)
        return x * count

    assert not compare(names, [inputs()])


@pytest.mark.parametrize("target", [LOWERED, "compiled"])
def test_an_item_that_no_trip_uses_gets_no_gradient(target):
    def some(items):
        total = torch.zeros((), device=DEVICE)
        for item in items:
            if item > 0:
                total = total + item.log()
        return total

    def gradients(function):
        leaves = [torch.tensor(float(value), device=DEVICE, requires_grad=True) for value in [4, 0, 1] * 4]
        function([leaf.sqrt() for leaf in leaves]).backward()
        return [leaf.grad for leaf in leaves]

    assert_same(gradients(prepared(some, target)), gradients(some))


def test_an_item_of_a_rolled_list_that_a_second_loop_rejects_sends_no_nan():
    def twice(x):
        roots, total = [], x.new_zeros(())
        for row in x:
            roots.append(row.sqrt())
        for root in roots:
            if root.sum() > 0:
                total = total + root.sum()
        return total

    x = torch.tensor([[4.0], [0.0], [1.0], [0.0]], requires_grad=True)
    assert len(compare(twice, [(x,)])) == 2


class Stack(nn.Module):
    def __init__(self, count=6, width=3):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(count))
        self.layers = nn.ModuleList(blocks)

    def forward(self, x):
        states, gain = (), x.abs().mean()
        for number, layer in enumerate(self.layers[:6]):
            states += (x,)
            x = layer(x).tanh() * gain + number
        return x, states


@pytest.mark.parametrize("target", [LOWERED, "compiled"])
def test_alike_layers_become_one_loop(target, float64):
    assert {loop.call.label for loop in compare(Stack(), [inputs(), inputs()], target)} == {"scan_layers"}


@pytest.mark.skipif(ON_XLA, reason="a smaller program always gains there")
def test_few_or_large_layers_stay_python_without_a_word():
    assert operators(Stack(count=2).to(DEVICE), *inputs()) == [None]
    with lowerings() as seen:
        prepared(Stack(width=512).to(DEVICE), LOWERED)(torch.randn(2, 512, device=DEVICE))
    assert not seen
