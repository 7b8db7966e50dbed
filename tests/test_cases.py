"""Every case on every target, against the plain Python loop."""

import pytest
import torch
from cases import BODIES, OPERATORS, STATE, crossed
from harness import COMPILED, TARGETS, compare


pytestmark = pytest.mark.usefixtures("float64")


def run(case, build, target, grad):
    torch.set_default_dtype(torch.float32 if case.float32 else torch.float64)
    model, args = build()
    return compare(model, args, target, grad=grad, fullgraph=not case.breaks, zeros=case.zeros or target in COMPILED)


def modes():
    return [(target, grad) for target in TARGETS for grad in (False, True) if not (grad and target == "export")]


@pytest.mark.parametrize(("target", "grad"), modes())
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("kind", STATE)
def test_state(kind, operator, target, grad):
    run(STATE[kind], lambda: crossed(operator, kind), target, grad)


@pytest.mark.parametrize(("target", "grad"), modes())
@pytest.mark.parametrize("name", BODIES)
def test_body(name, target, grad):
    run(BODIES[name], BODIES[name].build, target, grad)
