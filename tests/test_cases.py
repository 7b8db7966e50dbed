"""Every case against the plain Python loop.

Without a compiler the whole table runs. With one, a sample that covers each kind of state and each operator runs, and
`--full` adds the rest.
"""

import warnings

import pytest
import torch
from cases import BODIES, OPERATORS, STATE, crossed
from harness import COMPILED, ON_XLA, TARGETS, compare

from hopcompat import _compat

pytestmark = pytest.mark.usefixtures("float64")

ALL_TARGETS = [*TARGETS, "tuned"]
MODES = [(target, grad) for target in ALL_TARGETS for grad in (False, True) if not (grad and target == "export")]
SLOW = ("inductor", "tuned", "openxla")
SLOW_BODIES = (
    "carry_written_in_place",
    "cond_in_while_loop",
    "scan_with_checkpoints",
    "one_carry_and_nothing_else",
    "zero_trips",
    "carries_change_places",
    "carries_unchanged_ignored_twice_and_viewed",
)


def sampled(*values, wanted):
    return pytest.param(*values, marks=() if wanted else pytest.mark.full)


def state_cases():
    for row, kind in enumerate(STATE):
        for column, operator in enumerate(OPERATORS):
            for shift, (target, grad) in enumerate(MODES):
                wanted = target in ("eager", "lowered") or (row + shift) % len(OPERATORS) == column
                wanted |= (kind, operator, target) == ("fused_fake_quantize", "scan", "export")
                if target in SLOW:
                    chosen = ("while_loop", "scan", "cond", "scan_layers") if grad else ("while_loop", "scan")
                    wanted = kind == "batch_norm_1d" and operator in (chosen[:2] if target == "tuned" else chosen)
                if target == "tuned" and STATE[kind].breaks and not ON_XLA:
                    wanted = grad and row % len(OPERATORS) == column
                yield sampled(kind, operator, target, grad, wanted=wanted or (row == 0 and target not in SLOW))


def body_cases():
    for row, name in enumerate(BODIES):
        for shift, (target, grad) in enumerate(MODES):
            wanted = target in ("eager", "lowered") or (grad and target == "xla")
            if target in ("aot_eager", "export"):
                wanted = (grad or target == "export") and (row + shift) % 2 == 0
            if grad and target in SLOW and name in SLOW_BODIES:
                wanted = target == "tuned" or name in ("carry_written_in_place", "zero_trips")
            yield sampled(name, target, grad, wanted=wanted)


def run(case, build, target, grad):
    torch.set_default_dtype(torch.float32 if case.float32 else torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".* runs uncompiled")
        seen = compare(*build(), target, grad=grad, fullgraph=not case.breaks, zeros=case.zeros or target in COMPILED)
    # Which bodies Dynamo can read depends on the release. One that it has read is lowered on fake tensors.
    sources = [variable.source for lowering in seen for variable in lowering.inputs]
    was_read = any(_compat.is_fake(source) for source in sources if isinstance(source, torch.Tensor))
    assert bool(caught) == (target in COMPILED and target != "tuned" and not was_read)


@pytest.mark.parametrize(("kind", "operator", "target", "grad"), list(state_cases()))
def test_state(kind, operator, target, grad, request):
    if kind == "spectral_norm" and operator in ("cond", "switch") and grad and target in set(COMPILED) - {"tuned"}:
        reason = "the second call's backward reaches the first call's graph, as docs/compile.md says"
        request.applymarker(pytest.mark.xfail(raises=RuntimeError, strict=True, reason=reason))
    run(STATE[kind], lambda: crossed(operator, kind), target, grad)


@pytest.mark.parametrize(("name", "target", "grad"), list(body_cases()))
def test_body(name, target, grad):
    if target == "xla" and ON_XLA and name == "views_that_do_not_overlap":  # XLA does not say where a view lies
        with pytest.raises(ValueError, match="`right`, which overlaps `left`"):
            run(BODIES[name], BODIES[name].build, target, grad)
    else:
        run(BODIES[name], BODIES[name].build, target, grad)
