"""`no_grad` and a reset cut the gradients of what they compute. A tensor that is only handed on keeps its own."""

import functools
import types
import warnings

import plain
import pytest
import torch
from harness import DEVICE, assert_same, lowerings
from roll_harness import LOWERED, TARGETS, Cases, prepared

import hopcompat as hc

CASES = Cases()
rolls, stays_python = CASES.rolls, CASES.stays_python


def outcome(function):
    """The rows' sums have both signs, and the last two are negative."""
    generator = torch.Generator().manual_seed(1)
    x, w, h = (torch.randn(shape, generator=generator) for shape in ((12, 3), 3, 3))
    x[1], x[-2:] = 1, -0.5
    o = types.SimpleNamespace(x=x.to(DEVICE), w=w.to(DEVICE).requires_grad_(), h=h.to(DEVICE))
    result = function(o)
    return result, torch.autograd.grad(result.sum() + o.w.sum(), o.w)


# Branches


@rolls
def attribute_reset_by_an_if(o):
    for row in o.x:
        o.h = (o.h + row * o.w).sin()
        if row.sum() > 0:
            o.h = torch.zeros_like(row)
    return o.h


@rolls
def variable_in_an_if(o):
    h = o.h
    for row in o.x:
        h = (h + row * o.w).sin()
        with torch.no_grad():
            if row.sum() > 0:
                h = h / 2
    return h


@rolls
def attribute_in_an_if(o):
    for i, row in enumerate(o.x):
        o.h = (o.h + row * o.w).sin()
        with torch.no_grad():
            if i % 5 == 2:
                o.h = o.h / 2
    return o.h


@rolls
def item_in_an_if(o):
    h, ys = o.h, []
    for row in o.x:
        h = h + row * o.w
        with torch.no_grad():
            if row.sum() > 0:
                ys.append(h)
    return torch.stack(ys)


@rolls
def operand_of_a_cond(o):
    h = o.h
    for row in o.x:
        h = (h + row * o.w).sin()
        with torch.no_grad():
            h = hc.cond(row.sum() > 0, lambda h: h / 2, lambda h: h, (h,))
    return h


# Loops


@rolls
def first_item(o):
    h, ys = o.w * 2, []
    with torch.no_grad():
        for row in o.x:
            ys.append(h)
            h = h + row
    return torch.stack(ys)


@rolls
def first_value_that_is_soon_replaced(o):
    best = o.w
    with torch.no_grad():
        for row in o.x:
            if row.sum() > 2.5:
                best = row * 2
    return best * o.w


@rolls
def rows_that_require_grad(o):
    x, ys = o.x * o.w, []
    with torch.no_grad():
        for row in x:
            ys.append(row)
    return torch.stack(ys)


@stays_python("would lose its gradient")
def first_value_that_stays(o):
    best = o.w * 2
    with torch.no_grad():
        for row in o.x:
            if row.sum() > 99:
                best = row * 2
    return best * 3


@stays_python("would lose its gradient")
def chosen_from_a_list(o):
    candidates, best = list((o.x * o.w).unbind()), o.h
    with torch.no_grad():
        for candidate in candidates:
            if candidate.sum() > best.sum():
                best = candidate
    return best * 3


@stays_python("would lose its gradient")
def inner_loop_without_a_trip(o):
    h = o.h
    for row in o.x:
        h = (h + row * o.w).sin()
        with torch.no_grad():
            left = row.sum()
            while left > 0:
                h, left = h / 2, left - 1
    return h


@stays_python("made with grad")
def grad_enabled_again(o):
    h = o.h
    with torch.no_grad():
        for row in o.x:
            with torch.enable_grad():
                h = (h + row * o.w).sin()
    return h


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_the_gradient_is_python_s(function, target):
    cause = CASES[function]
    rolled = prepared(function, target, strict=cause is None)
    with warnings.catch_warnings(record=True) as caught, lowerings() as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(outcome(rolled), outcome(function))
    messages = [str(warning.message) for warning in caught if warning.filename == __file__]
    assert any(cause in message for message in messages) if cause else any(found.call.repeats for found in seen)


@pytest.mark.parametrize("wrap", [hc.lowered(), hc.compile], ids=["lowered", "compiled"])
@pytest.mark.parametrize("limit", [-99, 99])
def test_a_cond_hands_on_a_tensor_itself(limit, wrap):
    def chosen(o, ops=hc):
        h = o.w * 2
        with torch.no_grad():
            h = ops.cond(o.x.sum() > limit, lambda: h * 2, lambda: h)
        return h * 3

    with lowerings() as seen:
        assert_same(outcome(wrap(chosen)), outcome(functools.partial(chosen, ops=plain)))
    assert seen


# Lists that a loop has filled


@pytest.mark.parametrize("mode", [torch.no_grad, pytest.param(torch.inference_mode, marks=pytest.mark.full)])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("read", ["last", "item", "stack", "spent", "length", "slice", "reverse", "all"])
def test_a_list_is_read_without_grad(read, is_masked, mode):
    def function(o):
        h, ys, spare = o.h, [], []
        for row in o.x:
            h = (h + row * o.w).sin()
            spare.append(h * 2)
            if not is_masked or row.sum() > 0:
                ys.append(h)
        with mode():
            if read == "last":
                h = ys[-1]
            elif read == "item":
                h = ys[1]
            elif read == "stack":
                h = torch.stack(ys)
            elif read == "spent":
                h = torch.stack(spare)
            elif read == "length":
                h = o.h * len(ys)
            elif read == "slice":
                ys = ys[1:]
            elif read == "reverse":
                ys.reverse()
            else:
                h = max(ys, key=torch.sum)
        return torch.stack(ys).cumsum(0) + h.sum()

    assert_same(outcome(prepared(function, LOWERED)), outcome(function))
