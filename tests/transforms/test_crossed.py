"""Transforms, crossed with operators, kinds of step and targets, in float64."""

import itertools
import random

import pytest
import torch
from harness import DEVICE, LOWERED, ON_XLA, lowerings, to
from transform_cases import NOT_CALCULUS, OPERATORS, STEPS, TRANSFORMS, agree, examples, function

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")


def covering(columns, count, seed):
    """Rows in which each column's values come about equally often."""
    shuffle = random.Random(seed).sample
    cycles = [itertools.chain.from_iterable(shuffle(c, len(c)) for c in itertools.repeat(list(c))) for c in columns]
    return list(itertools.islice(zip(*cycles), count))


def cells():
    """Lowered, `--full` has each transform with each operator and with each step."""
    columns = TRANSFORMS, OPERATORS, STEPS
    default = [(*row, LOWERED) for row in covering(columns, 4 if ON_XLA else 12, 0)]
    default += [(*row, "tuned") for row in covering(columns, 0 if ON_XLA else 1, 1)]
    more = [(t, *row, LOWERED) for seed, t in enumerate(TRANSFORMS) for row in covering(columns[1:], 9, seed)]
    more += [(t, *row, "tuned") for seed, t in enumerate(TRANSFORMS) for row in covering(columns[1:], 2, seed)]
    if not ON_XLA:
        more += [(t, o, "buffer", "eager") for t in TRANSFORMS if "vmap" in t for o in OPERATORS]
    return default + [pytest.param(*cell, marks=pytest.mark.full) for cell in more if cell not in default]


@pytest.mark.parametrize(("transform", "operator", "step", "target"), cells())
def test_transform(transform, operator, step, target):
    def program(ops, vmap, w, xs):
        return TRANSFORMS[transform](function(ops, operator, step), vmap, w, xs)

    agree(program, examples(), target, calls=2 if target == "tuned" else 1)


def checked():
    rows = covering((OPERATORS, [step for step in STEPS if step not in NOT_CALCULUS]), len(OPERATORS), 0)
    return [pytest.param(*row, marks=() if row[0] == "cond" else pytest.mark.full) for row in rows]


@pytest.mark.parametrize(("operator", "step"), checked())
def test_gradcheck(operator, step):
    f = function(hc, operator, step)
    w, xs = examples()
    args = to((w.requires_grad_(), xs[0].requires_grad_()), DEVICE)
    with hc.lowered(), lowerings() as seen:
        assert torch.autograd.gradcheck(f, args, check_forward_ad=True, check_batched_grad=not ON_XLA, fast_mode=True)
        assert torch.autograd.gradgradcheck(f, args, check_fwd_over_rev=True, fast_mode=True)
    assert seen
