"""What plain eager mode must lower under `vmap`, although nobody asked for it."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from hopcompat._backends.compilers import interpreted
from hopcompat._call import Request, Tree
from hopcompat._errors import StateError, located
from hopcompat._program import transform_state
from hopcompat._program.cache import Programs
from hopcompat._program.execute import changed_state, execute, results_of
from hopcompat._program.stage import stage


def programs() -> Programs:
    """For the length of one Python loop, whose every trip may meet a branch that differs by lane."""
    return Programs(partial(interpreted), dynamic=False, warns=False)


def after_failure(request: Request, error: RuntimeError) -> tuple[list[Tensor], Tree]:
    """Torch's `vmap` has refused something in the Python loop. That may have moved state, which must not move twice."""
    program, arguments = stage(request.build())[:2]
    if (name := changed_state(program)) is None:
        return execute(program, arguments)
    transform_state.check_state(program, arguments, results_of(program, arguments)[0])
    message = (
        f"`vmap` cannot run this body in Python, and it changes {name}.\nRun it inside `with hopcompat.lowered():`."
    )
    raise located(StateError, message) from error
