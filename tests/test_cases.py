"""Every case on every target, against the plain Python loop."""

import pytest
from cases import BODIES, OPERATORS, STATE, crossed
from harness import COMPILED, TARGETS, compare


def run(case, model, args, target, grad):
    return compare(model, args, target, grad=grad, fullgraph=not case.breaks, zeros=case.zeros or target in COMPILED)


def modes():
    return [(target, grad) for target in TARGETS for grad in (False, True) if not (grad and target == "export")]


@pytest.mark.parametrize(("target", "grad"), modes())
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("kind", STATE)
def test_state(kind, operator, target, grad):
    run(STATE[kind], *crossed(operator, kind), target, grad)


@pytest.mark.parametrize(("target", "grad"), modes())
@pytest.mark.parametrize("name", BODIES)
def test_body(name, target, grad):
    run(BODIES[name], *BODIES[name].build(), target, grad)
