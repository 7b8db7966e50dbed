"""Loops that cannot be rolled give what Python gives, with one warning that names their line and the cause."""

import inspect
import random
import re
import warnings

import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, to
from roll_harness import LOWERED, compare, operators, prepared
from test_semantics import Holder
from torch import nn

import hopcompat as hc

CAUSES = {}


def because(cause):
    return lambda function: CAUSES.setdefault(function, cause) and function


@because("list index")
def indexes_a_list(x):
    h, rates = x[0], [0.5, 0.25, 2.0, 1.0, 3.0, 4.0]
    for t in range(len(x)):
        h = h * rates[t]
    return h


@because("slice")
def slice_with_a_growing_step(x):
    ys = []
    for t in range(len(x)):
        ys.append(x[:: t + 1].mean(0))
    return torch.stack(ys)


@because("`h` keeps changing its type")
def carry_of_growing_rank(x):
    h = x[0]
    for row in x:
        h = h[None] + row
    return h


@because("reads the list `ys`|list `ys` is read as a whole")
def reads_its_list(x):
    ys = [x[0]]
    for row in x:
        ys.append(ys[len(ys) // 2] + row)
    return torch.stack(ys)


@because("`ys` holds a tensor that has another name")
def appends_what_the_next_trip_writes(x):
    h, ys = x[0].clone(), []
    for row in x:
        h += row
        h = h * 0.5
        if row.sum() > -9:
            ys.append(h)
    return torch.stack(ys)


@because("holds a tensor that has another name")
def keeps_what_it_writes(x):
    h, best = x[0].clone(), x[1]
    for row in x:
        h += row
        if row.sum() > 0:
            best = h
    return best


@because("overlaps")
def writes_beside_a_view(x):
    out, h = torch.zeros_like(x), x[0]
    view = out.T
    for t in range(len(x)):
        h = h + view.sum(1)
        out[t] = x[t]
    return h, out


@because("holds a function")
def keeps_closures(x):
    h, functions = x[0], []
    for t in range(len(x)):
        h = h + x[t]
        functions.append(lambda: x[t])  # noqa: B023
    return h, [function() for function in functions]


@because("`try`")
def catches(x):
    h = x[0]
    for t in range(len(x)):
        try:
            h = h + x[2 * t]
        except IndexError as error:
            return h, type(error).__name__
    return h, ""


@because("iterator `rows`")
def takes_from_an_iterator(x):
    rows, h = (row * 2 for row in x), x[0]
    for _ in range(4):
        h = h + next(rows)
    return h, next(rows)


@because("advances or changes")
def draws_in_python(x):
    generator, h = random.Random(0), x[0]
    for row in x:
        h = h * generator.random() + row
    return h, generator.random()


@because("a key")
def looks_up_the_index(x):
    h, special = x[0], {2: 3.0}
    for t in range(len(x)):
        h = h * special.get(t, 1.0)
    return h


@because("`best`")
def is_none_for_a_while(x):
    best = None
    for t, row in enumerate(x):
        if t == 5:
            best = row
    return best


def loop_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if line.strip().startswith(("for ", "while ")))


def inputs():
    return (torch.randn(6, 3, requires_grad=True),)


every_cause = pytest.mark.parametrize("function", CAUSES, ids=lambda function: function.__name__)


@every_cause
@pytest.mark.parametrize("target", [LOWERED, pytest.param("compiled", marks=pytest.mark.full)])
def test_one_warning_and_pythons_result(function, target):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(function, [inputs(), inputs()], target, strict=False)
    (warning,) = [w for w in caught if w.filename == __file__]
    assert warning.lineno == loop_line(function)
    assert re.search(
        f"{__file__}:{warning.lineno} stays a Python loop.*({CAUSES[function]})", str(warning.message), re.S
    )


@every_cause
def test_strict_makes_it_an_error(function):
    with pytest.raises(hc.TraceError, match=f"(?s):{loop_line(function)} must be rolled.*strict.*({CAUSES[function]})"):
        prepared(function, LOWERED)(*to(inputs(), DEVICE))


def grows_while(x):
    h = x[0].abs()
    while h.sum() < 1e4:
        h = torch.cat([h, h + 1])
    return h


def grows_until(x):
    h = x[0].abs()
    for _ in range(20):
        h = torch.cat([h, h + 1])
        if h.sum() > 1e4:
            break
    return h


def gains_dimensions_for_a_tensor(x):
    h = x[0]
    for _ in range((x > -9).sum()):
        h = h[None]
    return h


def catches_while(x):
    h = x[0].abs()
    while h.sum() < 9:
        try:
            h = h + 1
        except ValueError:
            break
    return h


@pytest.mark.parametrize("function", [grows_while, grows_until, gains_dimensions_for_a_tensor, catches_while])
def test_a_loop_that_ends_on_a_tensor_stays_python_where_python_can_run(function):
    with pytest.warns(UserWarning, match=f":{loop_line(function)} stays a Python loop"):
        compare(function, [inputs()], strict=False)


@pytest.mark.parametrize("function", [grows_while, grows_until, gains_dimensions_for_a_tensor, catches_while])
def test_in_an_export_it_must_roll(function):
    with pytest.raises(hc.TraceError, match=f":{loop_line(function)} must be rolled, because its end depends on a"):
        hc.export(hc.roll(Holder(function)), to(inputs(), "cpu"))


def test_the_advice_works():
    def advised(x):
        h, ys, rates = x[0].clone(), [], torch.tensor([0.5, 0.25, 2.0, 1.0, 3.0, 4.0], device=x.device)
        out, kept, best = torch.zeros_like(x), {"ys": []}, x[0]
        for t in range(len(x)):
            if h.sum() > 0:
                best = h.clone()
            h += x[t] * rates[t]
            ys.append(h.clone())
            out[t] = (out * (torch.arange(len(x), device=x.device) < t)[:, None].float()).sum(0) + h
        kept["ys"].extend(ys)
        return torch.stack(kept["ys"]), out, best

    assert compare(advised, [inputs()])


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)])

    def forward(self, x):
        sizes, text = [2 * n for n in range(1, 4)], ""
        for number, layer in enumerate(self.layers):
            x = layer(x)
            if number == 5 or x.sum() > 1e3:
                break
        for letter in "ab":
            text += letter
        n = 1
        while n < 100:
            n *= 3
        return x.repeat(sizes[1], n % 5), text


def test_other_loops_stay_python_without_a_word():
    assert not compare(Layers(), [inputs()])
    assert operators(Layers().to(DEVICE), *inputs()) == [None] * 4


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_short_loops(steps):
    def short(x):
        h, t, ys = None, -1, []
        for t, row in enumerate(x):  # noqa: B007
            h = row if h is None else h * row
            ys.append(h)
        while x.sum() > 99:
            x = x / 2
        return h, t, ys, x

    compare(short, [(torch.randn(steps, 3, requires_grad=True),)])


def test_a_variable_that_no_trip_assigns_is_unbound():
    def unbound(x):
        for row in x:
            last = row
        return last

    with pytest.raises(UnboundLocalError, match="last"):
        prepared(unbound, LOWERED)(torch.zeros(0, 3, device=DEVICE))


@pytest.mark.skipif(ON_XLA, reason="XLA clamps an index")
def test_an_error_at_run_time_is_pythons_own():
    def fails(x):
        h = x[0]
        for t in range(len(x)):
            if t == 4:
                raise KeyError("at four")
            h = h + x[t]
        return h

    for strict in (False, True):
        with pytest.raises(KeyError, match="at four"):
            prepared(fails, LOWERED, strict)(*inputs())
    assert_same(prepared(fails, LOWERED)(x := torch.randn(4, 3)), fails(x))
