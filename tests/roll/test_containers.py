"""State that a rolled loop keeps in containers and objects, boolean masks, and conditions on constants."""

import contextlib
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, assert_same, lowerings, to
from roll_harness import LOWERED, compare, prepared, stock_loops
from test_semantics import Holder

import hopcompat as hc

CASES = []


def case(function):
    CASES.append(function)
    return function


def note(trace, value):
    trace["residuals"].append(value)


@case
def a_list_in_a_dict(x):
    trace, h = {"residuals": [x[0]], "other": 1}, x[0]
    for row in x:
        h = (h + row).sin()
        note(trace, h * 2)
    return torch.stack(trace["residuals"]), list(trace)


@case
def a_list_in_an_attribute_that_is_read(x):
    state = types.SimpleNamespace(history=[x[0], x[1]])
    for row in x:
        state.history.append((state.history[-1] + state.history[-2] * len(state.history) + row).sin())
    return state.history


@case
def a_list_with_two_names(x):
    ys = []
    same = ys
    for row in x:
        ys.append(row * len(same))
    return torch.stack(same)


@case
def a_list_that_some_trips_add_to(x):
    log, h, n = {"kept": []}, x[0], 0
    while n < 6:
        h, n = (h + 1).sin() * 2, n + 1
        if h.sum() > 4:
            log["kept"].append((n, h))
    return h, log


@case
def a_growing_tuple(x):
    states, others, h = (), (x[0],), x[0]
    for row in x:
        h = (h + row).sin()
        states += (h,)
        if others is not None:
            others = others + (h * 2, row * 3)  # noqa: RUF005
    return states, others


@dataclasses.dataclass
class Saved:
    mean: torch.Tensor


@case
def a_result_that_the_first_trip_allocates(x):
    h = x[0]
    for t, row in enumerate(x):
        h = 0.9 * h + row
        if t == 0:
            saved = Saved(x.new_empty(len(x), 3))
        saved.mean[t] = h
    return saved.mean


@case
def a_second_name_that_nothing_assigns(x, is_on=False):
    p = z = x[0].detach().clone()
    for row in x.detach():
        if is_on:
            z = row
        p.mul_(0.5).add_(row + z)
    return p


@case
def appends_what_it_writes(x):
    h, ys = x[0].clone(), []
    for row in x:
        h += row
        ys.append(h)
    return torch.stack(ys), ys[1] is h


@case
def masked_copies(x):
    best, count, done = x[0].clone(), x.new_zeros(3), x[0] > 9
    for row in x:
        best[row > best] = row[row > best]
        count[~done] += 1
        done |= row > 0.8
    return best, count


@case
def a_masked_function_with_a_singular_derivative(x):
    h, total = x[:2].clone(), x.new_zeros(())
    for row in x:
        h = h + row
        m = h > 0
        h[m] = F.softplus(h[m].log() * x[0, 0] + h[m].sqrt())
        total = total + h[~m].sum() + row[row < 9].mean()
    return h, total


@case
def masked_rows_and_columns(x):
    h = x[:4].clone()
    for row in x:
        h = h.cos()
        active = h.sum(1) > 2
        h[active] = F.linear(h[active], x[:3]).softmax(-1) + row
        h[:, row > 0] *= 0.5
    return h


NODES = torch.linspace(0.25, 1, 8)


@case
def a_condition_on_a_constant(x):
    h, nodes = x[0], NODES.to(x.device)
    for row in x:
        for node, weight in zip(nodes, [0.1] * 8):
            if node == 1.0:  # noqa: SIM108
                mode = "last"
            else:
                mode = "inner"
            h = h * (0.8 if mode == "last" else 1 - weight * node) + row
    return h


@case
def uses_locals(x):
    scale = 2.0
    for row in x:  # noqa: B007
        x = x + eval("row * scale")
    return x, sorted(locals())


@case
def tensors_where_torch_takes_numbers(x):
    h = x[0]
    for row in x:
        rate = row.detach().abs().mean()
        h = torch.add(h, row, alpha=rate).addcmul(row, h.cos(), value=-rate).clamp(-1.0, rate)
        h = h + torch.full((3,), rate, device=x.device) * torch.full_like(h, rate) - h.new_full((1,), rate)
    return h


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_a_condition_of_bytes():
    def function(x):
        h = x[0]
        for row, mask in zip(x, (x > 0).byte()):
            h = torch.where(mask, h + row, h).where(mask.flip(0), row)
        return h

    assert compare(function, [inputs()])


def inputs():
    return (torch.randn(6, 3, requires_grad=True),)


@pytest.mark.parametrize("target", [LOWERED, pytest.param("compiled", marks=pytest.mark.full)])
@pytest.mark.parametrize("function", CASES)
def test_it_rolls(function, target, float64):
    assert compare(function, [inputs(), inputs()], target)


@pytest.mark.skipif(ON_XLA, reason="exported programs hold stock operators")
@pytest.mark.parametrize("function", [a_growing_tuple, masked_copies, a_condition_on_a_constant, a_list_with_two_names])
def test_it_exports(function):
    args = to(inputs(), "cpu")
    program = hc.export(hc.roll(Holder(function), strict=True), args)
    assert stock_loops(program)
    assert_same(program.module()(*args), function(*args))


def test_a_list_that_outlives_the_call_needs_no_new_program():
    def record(x, out):
        for row in x:
            out.append(row.sin())

    fast, ours, theirs, x = prepared(record, "compiled"), [], [], torch.randn(4, 3, device=DEVICE)
    fast(x, ours), record(x, theirs)
    with lowerings() as seen:
        fast(x, ours), record(x, theirs)
    assert_same(ours, theirs)
    assert not seen


def choosing(x, flag):
    for _ in range(4):
        if flag > 0:  # noqa: SIM108
            function = torch.sin
        else:
            function = torch.cos
        x = function(x)
    return x


def test_a_decided_condition_is_guarded_by_its_answer():
    fast, x = prepared(choosing, "compiled"), torch.randn(3, device=DEVICE)
    with lowerings() as seen:
        for value in (1.0, 2.0, -1.0, 3.0, -2.0):
            flag = torch.tensor(value, device=DEVICE)
            assert_same(fast(x, flag), choosing(x, flag))
    assert sum(lowering.call.repeats for lowering in seen) == 2


def test_a_tensor_that_the_loop_writes_is_no_constant():
    def flipping(x):
        flag = x.new_ones(())
        for _ in range(4):
            if flag > 0:  # noqa: SIM108
                function = torch.sin
            else:
                function = torch.cos
            x = function(x)
            flag.neg_()
        return x

    assert compare(flipping, [inputs()])


@pytest.mark.parametrize(
    "use",
    [lambda s: s.cumsum(0).sum(), lambda s: len(s), lambda s: s.shape[0], lambda s: s.flip(0).sum(), lambda s: s[0]],
)
def test_a_selection_has_its_true_length_where_that_shows(use):
    def function(x):
        h = x[0]
        for row in x:
            h = h + use(row[row >= row.mean()])
        return h

    with pytest.raises(hc.TraceError, match=r"shape of `x\[mask\]`") if ON_XLA else contextlib.nullcontext():
        assert compare(function, [inputs()])


def test_two_masks_that_differ_stay_python():
    def moves(x):
        h, first = x[0].clone(), torch.arange(3, device=x.device) < 1
        for row in x:
            h[first] = row[first.flip(0)]
        return h

    with pytest.warns(UserWarning, match="two different masks"):
        compare(moves, [inputs()], strict=False)
