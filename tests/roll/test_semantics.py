"""Each function here must roll, and give what Python gives."""

import itertools
import math

import pytest
import torch
from harness import ON_XLA, assert_same, to
from roll_harness import LOWERED, compare, stock_loops
from torch import nn

import hopcompat as hc

ROLLED = []


def case(function=None, *, exports=True):
    if function is None:
        return lambda function: case(function, exports=exports)
    function.exports = exports
    ROLLED.append(function)
    return function


# What a loop is over


@case
def steps_and_negative_indices(x):
    total = x.new_zeros(3)
    for t in range(len(x) - 1, -3, -2):
        total = total * 0.5 + x[t] * x[t - 1]
    return total


@case
def nested_sources(x):
    h, ys = x[0], []
    for i, (a, (j, b)) in reversed(list(enumerate(zip(x, enumerate(x[1:].T.unbind(dim=1), 5)), start=2))):
        h = torch.tanh(h + a * i - b / j)
        ys.append(h)
    return torch.stack(ys, -1)


@case
def pieces_and_selected_rows(x):
    h, ys = x[0], []
    for row, other in zip(x.split(1), x.T.chunk(x.size(0), dim=-1)):
        h = (h + row).sin()[0] + other[:, 0]
    for i, pair in enumerate(torch.split(torch.cat([x, x]).T, 2, dim=1)):
        ys.append(pair * x.select(0, i)[:, None] + torch.select(x, 0, -1 - i).sum())
    return h, torch.cat(ys, 1)


@case
def return_of_the_list_as_after_the_loop(x):
    h, ys = x[0], []
    for t in range(len(x)):
        h = (h + x[t]).sin()
        ys.append(h)
        if t > 1 and h.sum() > -0.5:
            return torch.stack(ys)
    return torch.stack(ys)


@case(exports=False)
def return_of_the_list_from_an_inner_loop(x):
    h, ys = x[0], []
    for row in x:
        for k in range(3):
            h = (h + row * k).sin()
            ys.append(h)
            if len(ys) > 4 and h.sum() > 0:
                return torch.stack(ys), k
    return -torch.cat(ys), -1


@case
def sources_in_variables(x):
    steps, rows = range(1, len(x)), torch.unbind(x)
    h = x[0]
    for t, row in zip(steps, rows):
        h = h * row + t
    for row in reversed(x):
        h = h.sin() + row
    return h


@case
def range_of_a_tensor(x):
    h = x[0]
    for t in range((x[0] > -9).sum(), (x > -9).sum() // 3, 2):
        h = h.cos() + x[t]
    return h


@case
def endless_count(x):
    h = x[0].abs() + 1
    for n in itertools.count(1):
        h = h * 1.5
        if h.sum() > 100 or n > 50:
            break
    return h, n


@case
def comprehensions(x):
    pairs = torch.stack([a * b for a in x for b in x[:2]])
    later = [row.exp() for t, row in enumerate(x) if t % 2 == 0]
    return pairs, torch.cat(later), sum(x[t] * 0.5**t for t in range(len(x))), torch.stack([y + 1 for y in later])


@case
def nested_loops(x):
    h, ys, table = x.new_zeros(()), [], torch.zeros_like(x)
    for i in range(x.size(0)):
        for j in range(x.size(1)):
            h = torch.tanh(h + x[i, j] * (i - j))
            ys.append(h)
            table[i, j] = h
    return torch.stack(ys), table


@case
def triangle(x):
    h = x[0]
    with torch.no_grad():
        for i in range(len(x)):
            for j in range(i):
                h = h * 0.9 + x[j] / (i + 1)
    return h


@case
def small_solvers(x):
    h, flip = x[:2].clone(), torch.eye(3, device=x.device).flip(0)
    for row in x:
        matrices = torch.stack([5 * flip + row.outer(row).tanh(), 4 * flip.roll(1, 0) - row.sin()])
        h = torch.linalg.solve(matrices, h) + torch.linalg.inv(matrices)[:, 0]
        h = h + torch.linalg.solve(matrices[0], h, left=False)
    return h


# The index and other numbers


@case
def index_arithmetic(x):
    total, half = 0, x.to(torch.bfloat16)
    for t in range(len(x)):
        weight = 0.9**t / (t + 1) + (-t) // 2 + (-t) % 3 + math.sqrt(t) + float(t) + int(t / 2) + min(t, 2)
        total = total + x[t] * weight + (half[t] * t).dtype.itemsize
    return total


@case
def numbers_come_back_as_numbers(x):
    count, rate, seen, h = 0, 1.0, False, x[0]
    for t, row in enumerate(x):
        rate *= 0.1
        if row[0] > 0 and not t == 1:  # noqa: SIM201
            count += 1
            seen = True
        h = h + row * rate
    return h, count, rate, seen, t


@case
def numbers_in_a_list(x):
    h, times = x[0], []
    for t in range(4):
        h = h.sin()
        times.append(t / 2)
    return h, times


@case
def ifs_on_the_index(x):
    ys = []
    for t in range(len(x)):
        if t == 0:
            h = x[0] * 2
        elif t % 2:
            h = h + before  # noqa: F821
        else:
            h = h * x[t]
        before = h.cos()  # noqa: F841
        ys.append(h)
    return torch.stack(ys)


@case
def short_circuits(x):
    h = x[0]
    for t in range(len(x)):
        if t + 1 < len(x) and x[t + 1].sum() > 0:
            h = h + x[t + 1]
    return h


def gated(h, row):
    gain = 2.0 if row[0] > 0 else 0.5
    if h.sum() > 0:
        h = h * gain
    return h.sin() + row


@case
def ten_ifs_in_helpers(x):
    h = x[0]
    for row in x:
        h = gated(gated(gated(gated(gated(h, row), -row), row), -row), row)
    return h


@case
def sides_that_differ_in_type(x):
    h = x[0]
    for row in x:
        extra = row if row[0] > 0 else None
        h = h.sin() if extra is None else h + extra
    return h


@case
def a_first_trip_that_validates(x):
    h = None
    for row in x:
        h = torch.distributions.Normal(row if h is None else h, row.abs() + 1).log_prob(row.sin())
    return h


# Variables


@case
def first_assigned_in_the_body(x):
    for row in x:
        last: torch.Tensor = row.exp()
        both = {"a": row, "b": (last, None)}
    return last, both


@case
def two_trips_differ(x):
    older = old = None
    for row in x:
        new = row if older is None else row + old - older
        older, old = old, new
    return old


@case
def a_carry_that_broadcasts_and_promotes(x):
    h = torch.zeros(1, dtype=torch.int64, device=x.device)
    for row in x:
        h = h + row
    return h


@case
def a_helper_sees_the_variables(x):
    h, calls = x[0], x.new_zeros(())

    def step(row):
        nonlocal calls
        calls = calls + 1
        return h * row + t

    peek = lambda: scratch  # noqa: E731
    for t, row in enumerate(x):  # noqa: B007
        scratch = step(row)
        h = scratch.tanh()
    return h, calls, peek()


@case
def in_place_on_an_alias(x):
    total = x[0].clone()
    alias, view = total, total[:2]
    for row in x:
        total += row + alias
    return total, alias, view


@case
def in_place_and_then_assigned(x):
    start = x[0].clone()
    h = start
    for row in x:
        h += row
        h = h * 0.5
    return h, start


@case
def a_dict_that_is_handed_back(x):
    def update(state, row):
        state["h"] = state["h"] * 0.5 + row
        return state

    first = state = {"h": x[0]}
    for row in x:
        state = update(state, row)
    return first["h"]


# Lists


@case
def newest_items_and_length(x):
    ys = [x[0], x[1]]
    for row in x:
        ys.append((ys[-1] - ys[-2] * row).tanh() / len(ys))
    return torch.stack(ys[1:]), ys[-1], ys[2], len(ys)


@case
def an_empty_list_is_tested(x):
    ys = []
    for row in x:
        ys += [ys[-1] * 0.5 + row if ys else row]
    return torch.stack(ys[::-1]), torch.cat(list(reversed(ys)), -1)


@case
def items_at_the_front(x):
    returns = [x[0]]
    for row in x:
        returns.insert(0, row + 0.9 * returns[0])
    return torch.stack(returns)


@case
def a_list_that_is_returned(x):
    ys, h = [], x[0]
    for row in x:
        h = h + row
        ys.append((h, row.sum()))
        ys.append((-h, row.mean()))
    ys[2][0].mul_(2)
    return ys, [torch.stack(column) for column in zip(*ys)]


@case
def additions_on_both_sides(x):
    ys, rare = [], [x[0]]
    for row in x:
        if row[0] > 0:
            ys.append(row * 2)
        else:
            ys.append(row.cos())
            rare.append(row + 1)
    return torch.stack(ys), torch.stack(rare)


@case
def a_second_loop_over_the_list(x):
    ys, h = [], x[0]
    for row in x:
        h = h.tanh() + row
        ys.append(h)
    for t in range(len(ys)):
        h = h * 0.5 + ys[t]
    for y in reversed(ys):
        h = h.sin() * y
    return h


@case
def the_last_item_is_written_after_the_loop(x):
    ys, h = [], x[0]
    for row in x:
        h = h + row
        ys.append(h)
    h *= 2
    ys[1].add_(1)
    return torch.stack(ys)


@case
def the_stack_is_written(x):
    ys, zs, h = [], [], x[0]
    for row in x:
        h = (h + row).tanh()
        ys.append(h)
        zs.append(h)
    first = torch.stack(ys).mul_(2)
    return first, torch.stack(ys), torch.stack(zs).mul_(3), h


# Rows


@case
def rows_of_all_kinds(x):
    cube, h, n = x[None].expand(2, -1, -1).transpose(1, 2), 0.0, len(x)
    out, flags = x.new_ones(2, n + 2, 3), torch.zeros(n, dtype=torch.int32, device=x.device)
    for t in range(n):
        h = h * 0.5 + cube[..., t] + cube[1, :, n - 1 - t] + cube[:, None, :2, t].sum() + x[t, 1]
        out[:, n - t, :] = h[0]
        flags[t] = t * 2
    return out, flags


@case
def a_table_that_reads_itself(x):
    table = x.clone()
    for t in range(1, len(x)):
        table[t] = table[t - 1] * 0.5 + x[t]
    return table


@case
def a_target_with_other_names(x):
    out = torch.zeros_like(x)
    same, h = out, x[0]
    for t in range(len(x)):
        h = h + same.sum(0)
        out[t] = x[t] * 2
    return h, out


@case
def rows_that_are_written_on_some_trips(x):
    out, value = torch.zeros_like(x), x[1] * 2
    for t in range(len(x)):
        if t < 2:
            out[t] = value.sin()
    return out


@case
def a_row_that_is_written(x):
    y = x.clone()
    for t in range(len(y)):
        y[t].add_(t)
    return y


# Ways out


@case
def break_continue_and_else(x):
    h = x[0]
    for limit in (-9.0, 0.5):
        for row in x:
            if row[0] > 1:
                continue
            h = h + row
            if row[1] < limit:
                break
            h = h * 0.5
        else:
            h = -h
    return h


@case
def return_from_two_loops(x):
    h = x.new_zeros(())
    with torch.enable_grad():
        for row in x:
            for value in row:
                h = h + value.abs()
                if h > 9:
                    return h * 2, row
    h = h.cos()
    return h, x[0]


@case
def raise_after_the_loop(x):
    h = x[0].abs() + 1
    for _ in range(100):
        h = h.sqrt()
        if not h.isfinite().all():
            raise ValueError("diverged")
        if h.max() < 1.01:
            return h
    raise RuntimeError("did not converge")


@case
def while_with_else_and_a_walrus(x):
    h, n = x[0].abs() + 1, 0
    while (size := h.sum()) < 50:
        h, n = h * 2, n + 1
        if n > 9:
            break
    else:
        h = h / size
    return h, n


@case
def while_true(x):
    h = x[0].abs() + 2
    while True:
        following = h.sqrt()
        if (following - h).abs().max().item() < 0.01:
            break
        h = following
    return h, following


@case
def while_that_starts_from_none(x):
    h, left = None, x[0].abs().sum() + 3
    while left > 0:
        h = x[1] if h is None else h.sin()
        left = left - 1
    return h


@case(exports=False)
def while_that_fills_a_list(x):
    ys, h = [], x[0].abs() + 1
    while h.min() < 200:
        h = h + 1
        ys.append(h)
    return torch.stack(ys), len(ys)


@case
def a_list_until_a_break(x):
    ys, h = [], x[0].abs()
    for t in range(300):
        h = h + 1
        ys.append(h * t)
        if h.min() > 70:
            break
    return torch.stack(ys)


def inputs(steps):
    return (torch.randn(steps, 3, requires_grad=True),)


every_case = pytest.mark.parametrize("function", ROLLED, ids=lambda function: function.__name__)


@(pytest.mark.full if ON_XLA else lambda test: test)
@every_case
def test_lowered(function):
    assert compare(function, [inputs(6)], LOWERED)


@pytest.mark.full
@every_case
def test_compiled(function):
    assert compare(function, [inputs(steps) for steps in (6, 9, 7)], "compiled")


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.full
@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
@pytest.mark.parametrize("function", [f for f in ROLLED if f.exports], ids=lambda function: function.__name__)
def test_exported(function):
    program = hc.export(hc.roll(Holder(function), strict=True), to(inputs(6), "cpu"))
    assert stock_loops(program)
    with torch.no_grad():
        for args in (inputs(6), inputs(6)):
            assert_same(program.module()(*args), function(*args))
