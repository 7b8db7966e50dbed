"""Variables, attributes and items that are one object in Python are one object in and after a rolled loop."""

import contextlib
import copy
import dataclasses
import types
import warnings

import plain
import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, lowerings
from roll_harness import LOWERED, TARGETS, Cases, compare, prepared, reachable

import hopcompat as hc
from hopcompat._roll import outcomes

CASES = Cases()
rolls, stays_python = CASES.rolls, CASES.stays_python


@dataclasses.dataclass
class State:
    h: torch.Tensor


def world(steps):
    generator = torch.Generator().manual_seed(0)
    u, v, w, h, g, x = (torch.randn(n, generator=generator).to(DEVICE) for n in (*[(3,)] * 5, (steps, 3)))
    return types.SimpleNamespace(u=u, v=v, w=w, x=x, state=State(h), other=State(g))


# Buffers that change places


@rolls
def double_buffering(o):
    u, scratch = o.u, o.v
    for row in o.x:
        scratch[1:] = u[:-1] / 2 + row[1:]
        u, scratch = scratch, u
    u += 1
    return u, scratch


@rolls
def three_buffers_in_a_tuple(o):
    buffers = o.u, o.v, o.w
    for row in o.x:
        buffers[2].copy_(buffers[0] - buffers[1] * row)
        buffers = (*buffers[1:], buffers[0])
    return buffers


@rolls
def double_buffering_until_a_tensor_says(o):
    u, scratch, left = o.u, o.v, torch.ones_like(o.x).sum()
    while left > 0:
        scratch.copy_(u.cos())
        u, scratch, left = scratch, u, left - 3
    return None


@rolls
def attributes_that_swap(o):
    for row in o.x:
        o.v.copy_(o.u * 0.5 + row)
        o.u, o.v = o.v, o.u


@rolls
def a_write_that_reaches_the_second_start(o):
    a, b = o.u, o.v
    for row in o.x:
        a += row
        a, b = b, a * 0.5
    return a, b


@rolls
def a_first_trip_that_takes_the_caller_s_tensor(o):
    h = None
    for row in o.x:
        if h is None:
            h = o.u
        else:
            h += row
            h = h * 0.5
    return h


@rolls
def an_attribute_that_is_written_and_then_assigned(o):
    for row in o.x:
        o.state.h += row
        o.state.h = o.state.h * 0.5


@stays_python("overlaps")
def a_buffer_with_a_third_name(o):
    u, scratch, total = o.u, o.v, 0
    for row in o.x:
        scratch.copy_(u * 0.5 + row)
        u, scratch, total = scratch, u, total + o.u
    return total


# Second names


@rolls
def a_variable_and_an_attribute(o):
    for row in o.x:
        h = 0.5 * o.state.h + row
        o.state.h = h
    h[0] = 0
    return h


@rolls
def a_variable_and_an_attribute_until_a_break(o):
    h = o.u
    for t in range(len(o.x)):
        o.state.h = h = 0.5 * h + o.x[t]
        if t == 3:
            break
    h[0] = 0
    return h


@rolls
def a_variable_and_an_attribute_on_both_sides(o):
    h = o.u
    for row in o.x:
        if row[0] > 0:
            o.state.h = h = h + row
        else:
            o.state.h = h = h * 0.5
    return h


@rolls
def variables_that_only_change_places(o):
    a, b, kept, total = o.u, o.v, o.w * 1, 0
    for row in o.x:
        a, b, kept, total = b, a, o.w, total + a * row
    a *= 2
    kept *= 3
    return total, b


@stays_python("may end as a view or a second name")
def written_through_a_name_that_the_loop_lacks(o):
    h = o.u * 1
    first = h
    for row in o.x:
        if row.sum() > 99:
            h = h + row
    first.mul_(2)
    return h


@stays_python("may end as a view or a second name")
def kept_by_a_constructor(o):
    h = o.u * 1
    state = State(h)
    for row in o.x:
        if row.sum() > 99:
            h = h + row
    h.mul_(2)
    return state


@stays_python("may end as a view or a second name")
def a_row_that_is_written_later(o):
    x, best = o.x, o.u * 1
    for t in range(len(x)):
        if x[t, 0] > -9:
            best = x[t]
    best += 1


@stays_python("may end as a view or a second name")
def a_list_of_rows_that_are_written_later(o):
    x, rows = o.x, []
    for row in x:
        rows.append(row)
    x.zero_()
    return torch.stack(rows)


@rolls
def a_total_of_its_own_that_is_written_later(o):
    total = torch.zeros_like(o.u)
    for row in o.x:
        if row[0] > 0:
            total = total + row
    total /= 2
    return total


@rolls
def counter_after_a_possible_view(o):
    best, count = o.u * 1, 0
    for row in o.x:
        if row.sum() > count:
            best = row
    count += 2 * count + 1
    return best * count


@stays_python("writes in place")
def counter_that_becomes_a_tensor(o):
    best, count = o.u * 1, 0
    count = o.x if count == 0 else count
    for row in count:
        if row.sum() > 0:
            best = row
    count += 1
    return best * 1


@rolls
def returned_list_of_starts(o):
    h, before = o.u, []
    for row in o.x:
        before.append(h)
        h = h * 0.5 + row
    return before


@rolls
def stored_list_of_two_starts(o):
    old, new, before = o.u, o.v, []
    for row in o.x:
        before.append(old)
        old, new = new, old * 0.5 + row
    o.before = before


@rolls
def list_of_an_attribute_s_values(o):
    o.before = []
    for row in o.x:
        o.before.append(o.u)
        o.u = o.u * 0.5 + row


@rolls
def list_of_starts_in_a_while(o):
    h, o.before = o.u, []
    while len(o.before) < 6 and h.sum() < 99:
        o.before.append(h)
        h = h * 0.5 + 1


# Objects


def step(state, row):
    state.h = 0.5 * state.h + row
    return state.h * 2, state


@rolls
def a_dataclass_that_is_handed_back(o):
    state, ys = o.state, []
    for row in o.x:
        y, state = step(state, row)
        ys.append(y)
    return torch.stack(ys), state


@rolls
def a_dataclass_in_a_tuple(o):
    carry = o.u, o.state
    for row in o.x:
        carry = step(carry[1], row + carry[0])
    return carry


@rolls
def a_dataclass_that_is_changed_and_then_replaced(o):
    state = o.state
    for row in o.x:
        state = State(step(state, row)[0])
    return state


@rolls
def an_attribute_that_gets_a_changed_object(o):
    state = State(o.u)
    for row in o.x:
        o.state = state
        state.h = state.h * 0.5 + row
    return state


@stays_python("also gives `o.state` another container")
def an_object_that_is_sometimes_replaced_and_then_changed(o):
    for row in o.x:
        if row.sum() > 99:
            o.state = State(row * 2)
        o.state.h = o.state.h + row


@stays_python("may be a tensor with another name")
def an_attribute_that_is_sometimes_a_second_name_and_then_written(o):
    for t, row in enumerate(o.x):
        if t % 2:
            o.u = o.v
        o.u += row
        o.u = o.u * 0.5


@rolls
def a_first_value_that_an_if_writes_and_then_reads(o):
    h = o.u
    for row in o.x:
        if row[0] < 99:
            o.u.add_(row)
            h = h * 2
    return h


@rolls
def a_first_value_that_is_written_and_then_read_before_a_break(o):
    h = o.u
    for row in o.x:
        o.u.add_(row)
        h = h * 2
        if h.sum() > 1e9:
            break
    return h


@rolls
def a_first_value_that_an_inner_loop_writes_and_then_reads(o):
    h = o.u
    for row in o.x:
        total = row * 0
        for number in row:
            total = total + h
            o.u.add_(number)
        h = total / 4
    return h


@stays_python("is part of `o.state`")
def an_object_that_is_sometimes_replaced_and_changed_under_another_name(o):
    first = o.state
    for row in o.x:
        first.h = first.h + row
        o.u = o.u + o.state.h
        if row.sum() > 99:
            o.state = State(row * 2)


@stays_python("is part of `state`")
def a_variable_whose_first_object_is_changed_under_another_name(o):
    state = o.state
    for row in o.x:
        o.state.h = o.state.h + row
        o.u = o.u + state.h
        if row.sum() > 99:
            state = State(row * 2)


@stays_python("holds an object that has another name")
def a_variable_that_gets_an_object_which_the_next_trip_changes(o):
    state = State(o.u * 1)
    for row in o.x:
        o.state.h = o.state.h + row
        o.u = o.u + state.h
        state = o.state


@stays_python("holds an object that has another name")
def a_variable_that_sometimes_gets_an_object_which_the_next_trip_changes(o):
    state = State(o.u * 1)
    for row in o.x:
        o.state.h = o.state.h + row
        o.u = o.u + state.h
        if row[0] > 0:
            state = o.state


@stays_python("the code after the loop writes in place")
def a_swap_before_a_break_and_then_a_write(o):
    h, seen = o.u * 1, []
    for t, row in enumerate(o.x):
        h, o.v = o.v, h
        seen.append(row * 2)
        if row.sum() * 0 + t > 3:
            break
    h.mul_(2)
    return h, seen


@stays_python("holds an object that has another name")
def a_variable_that_gets_an_object_which_is_changed_after_the_loop(o):
    state = State(o.u * 1)
    for row in o.x:
        o.u, state = o.u + state.h * row, o.state
    o.state.h = o.u
    return state


@stays_python("KeyError")
def an_error_in_an_if_that_a_with_swallows(o):
    for row in o.x:
        with contextlib.suppress(KeyError):
            if row[0] > 0:
                o.u = o.u + row
                o.u = vars(State)["missing"]
        o.v = o.v + o.u


@stays_python("holds an object that has another name")
def dataclasses_that_swap(o):
    a, b = o.state, o.other
    for row in o.x:
        a, b = b, step(a, row)[1]


@stays_python("holds an object that has another name")
def a_dataclass_that_an_if_chooses(o):
    for row in o.x:
        state = o.state if row[0] > 0 else o.other
        step(state, row)


@stays_python("holds an object that has another name")
def a_list_of_one_dataclass(o):
    states = []
    for row in o.x:
        states.append(step(o.state, row)[1])
    return states


# Questions


@rolls
def a_flag_is_false(o):
    h, done, count = o.u.abs() + 9, False, 0
    while done is False:
        h, count = h / 2, count + 1
        done = h.sum().item() < 1
        if done is not True and count is not True:
            count += 1
    return h, count


@rolls
def the_type_of_a_value(o):
    h = o.u
    for t, row in enumerate(o.x):
        h = h + row if type(t) is int and type(h) is torch.Tensor and type(t / 2) is float else -h
    return h


@rolls
def a_tensor_is_its_start(o):
    h = o.u
    for row in o.x:
        h = row * 2 if h is o.u else 0.5 * h + row
    return h


@rolls
def an_attribute_is_its_start(o):
    start = o.state.h
    for row in o.x:
        o.state.h = row * 2 if o.state.h is start else 0.5 * o.state.h + row


@rolls
def a_tuple_is_its_start(o):
    start = pair = o.u, o.v
    for row in o.x:
        pair = (row * 2, row * 3) if pair is start else (pair[1] + row, pair[0] * 0.5)
    return pair


@stays_python("with `is`")
def a_choice_is_its_start(o):
    h, total = o.u, o.v
    for row in o.x:
        h = o.u if row[0] > 0 else h * 0.5
        total = total + row if h is o.u else total * 0.5
    return total


@rolls
def a_carry_gains_a_gradient(o):
    h, w = o.u, o.w.detach().requires_grad_()
    for _ in o.x:
        h = h + 1 if h.requires_grad else h * w
    return h


@rolls
def a_carry_loses_its_gradient(o):
    h = o.u.detach().requires_grad_()
    for row in o.x:
        h = h.detach() * 3 if (h + row).grad_fn is not None else h + row
    return h


# Errors that are caught


@rolls
def a_with_that_is_left_early(o):
    last = h = o.u
    for row in o.x:
        h = h + row
        last = h * 2
    with contextlib.suppress(AttributeError):
        last = o.missing
    return last


@rolls
def a_loop_in_a_with_that_is_left_early(o):
    last = h = o.u
    with contextlib.suppress(AttributeError):
        for row in o.x:
            h = h + row
            last = h * 2
        last = o.missing
    return last


@rolls
def a_loop_in_a_try_that_is_left_early(o):
    last = h = o.u
    try:
        for row in o.x:
            h = h + row
            last = h * 2
        last = o.missing
    except AttributeError:
        return last


def assert_same_objects(actual, expected):
    (values, names), (expected_values, expected_names) = reachable(actual), reachable(expected)
    assert_same(values, expected_values)
    assert names == expected_names


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_all_that_the_caller_can_reach_is_python_s(function, target):
    rolled, cause = prepared(function, target, strict=CASES[function] is None), CASES[function]
    with warnings.catch_warnings(record=True) as caught, lowerings() as seen:
        warnings.simplefilter("always")
        for steps in (7, 8, 7) if target == "compiled" else (7,):
            ours, theirs = world(steps), world(steps)
            starts = [reachable(o, objects=True) for o in (ours, theirs)]
            assert_same_objects((starts[0], ours, rolled(ours)), (starts[1], theirs, function(theirs)))
    messages = [str(warning.message) for warning in caught if warning.filename == __file__]
    assert [cause in message for message in messages] == ([] if cause is None else [True])
    assert cause is not None or any(lowering.call.repeats for lowering in seen)


def test_a_list_that_is_only_stacked_costs_no_first_trip():
    def stacked(o):
        h, before = o.u, []
        for row in o.x:
            before.append(h)
            h = h * 0.5 + row
        return torch.stack(before)

    with lowerings() as seen:
        assert_same(prepared(stacked, LOWERED)(world(7)), stacked(world(7)))
    assert [lowering.call.trips for lowering in seen] == [7]


def test_a_program_knows_the_fields_of_an_object_that_the_body_only_hands_on():
    def last(state, o):
        return hc.scan(lambda _, row: (o.state, row), state, o.x)[0]

    o, function = world(3), hc.compile(last)
    with lowerings() as seen:
        for state in (o.state, o.other, o.state):
            assert_same(function(state, o).h, o.state.h)
    assert seen


def test_an_operator_may_write_its_first_carry_in_a_branch_that_has_read_it():
    def run(ops, o):
        def step(h, row):
            return ops.cond(row[0] < 99, lambda: o.u.copy_(h + row) * 2, lambda: h * 1), row

        return ops.scan(step, o.u, o.x)[0], o.u

    with hc.lowered(), lowerings() as seen:
        assert_same(run(hc, world(4)), run(plain, world(4)))
    assert seen


def swapping(o, row):
    o.v.copy_(o.u * 0.5 + row)
    o.u, o.v = o.v, o.u


def writing_and_assigning(o, row):
    o.u += row
    o.u = o.u * 0.5


def naming_twice(o, row):
    o.u = o.v = o.u * 0.5 + row


def asking_for_a_gradient(o, row):
    o.u = o.u + row if o.u.requires_grad else o.u * o.weight


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("operator", ["map", "while_loop", "cond"])
@pytest.mark.parametrize("body", [swapping, writing_and_assigning, naming_twice, asking_for_a_gradient])
def test_an_operator_s_attributes_are_python_s(body, operator, target):
    def run(o):
        if operator == "map":
            hc.map(lambda row: body(o, row), o.x)
        elif operator == "cond":
            hc.cond(o.x.sum() < 99, lambda: body(o, o.x[0]), lambda: None)
        else:
            hc.while_loop(lambda i: i < 5, lambda i: body(o, o.x[i]) or i + 1, (o.x.new_zeros((), dtype=int),))

    ours, theirs = world(5), world(5)
    ours.weight, theirs.weight = (torch.full((3,), 2.0, device=DEVICE, requires_grad=True) for _ in range(2))
    starts = [reachable(o, objects=True) for o in (ours, theirs)]
    with lowerings() as seen:
        (hc.compile(run) if target == "compiled" else hc.lowered()(run))(ours)
    for row in theirs.x[:1] if operator == "cond" else theirs.x:
        body(theirs, row)
    assert seen
    if ON_XLA and operator != "map":  # Python does not wait there to learn how the call went.
        assert_same(reachable((starts[0], ours))[0], reachable((starts[1], theirs))[0])
    else:
        assert_same_objects((starts[0], ours), (starts[1], theirs))


def smoothed(u, scratch, x):
    for row in x:
        scratch.copy_(u.flip(0) * 0.5 + row)
        u, scratch = scratch, u
    return u * 2


@pytest.mark.parametrize("target", TARGETS)
def test_gradients_pass_through_buffers_that_swap(target):
    x = torch.randn(5, 3, device=DEVICE, requires_grad=True)

    def gradient(function):
        u, scratch = x[0] * 2, x[1] * 3
        return torch.autograd.grad((function(u, scratch, x) + u * 5 + scratch * 7).square().sum(), x)

    assert_same(gradient(prepared(smoothed, target)), gradient(smoothed))


@pytest.mark.skipif(ON_XLA, reason="XLA's views share no memory")
def test_a_kept_program_sees_that_its_buffers_now_overlap():
    compiled, x = prepared(smoothed, "compiled", strict=False), torch.randn(5, 3, device=DEVICE)
    compiled(*torch.randn(2, 3, device=DEVICE), x)
    ours = torch.randn(4, device=DEVICE)
    theirs = copy.deepcopy(ours)
    with pytest.warns(UserWarning, match="overlaps"):
        assert_same((compiled(ours[:3], ours[1:], x), ours), (smoothed(theirs[:3], theirs[1:], x), theirs))


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory")], ids=repr)
def test_a_loop_is_tried_again_after_a_failure_that_passes(error, monkeypatch):
    def total(x):
        h = x[0]
        for row in x:
            h = h * 0.5 + row
        return h

    def failing(*_):
        attempts.append(call)
        raise error

    compiled, x, attempts = prepared(total, "compiled", strict=False), torch.randn(6, 3, device=DEVICE), []
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="stays a Python loop"):
        patch.setattr("hopcompat._program.cache.Programs.call", failing)
        for call in range(7):  # noqa: B007
            assert_same(compiled(x), total(x))
    assert sorted(set(attempts)) == [0, 1, 3]
    with outcomes.collecting() as found:
        assert_same(compiled(x), total(x))
    assert [outcome.operator for outcome in found.values()] == ["scan"]


def reads_the_whole_list(x):
    h, ys, z = x[0] * 1, [], x[0] * 0
    for row in x:
        h += row
        ys.append(h)
        z = z + torch.stack(ys).sum(0)
    return z, ys


def inserts_at_the_front(x):
    h, ys = x[0] * 0, [x[1]]
    for row in x:
        h += row
        ys.insert(0, h)
    return ys


def ends_on_a_tensor(x):
    h, ys, zs = x[0] * 0, [], [x[1]]
    while h.sum() < 20:
        h += 1
        ys.append(h)
        zs.append(torch.stack(zs).sum(0).sin())
    return zs, ys


def adds_in_an_inner_while(x):
    b, ys = x[0] * 1, []
    for row in x:
        k = row[1] * 0
        while k < 1:
            k = k + 0.7
            with contextlib.suppress(KeyError):
                ys.append(b)
                b = {}["missing"]
    return ys


@pytest.mark.filterwarnings("ignore:The loop at .* stays a Python loop")
@pytest.mark.parametrize(
    "function", [reads_the_whole_list, inserts_at_the_front, ends_on_a_tensor, adds_in_an_inner_while]
)
def test_a_list_that_gets_one_tensor_on_every_trip_loses_no_item(function):
    compare(function, [(torch.randn(9, 3),)], strict=False)
