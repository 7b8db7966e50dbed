"""The sweep's modules and operators, in a body under each kind of transform."""

import random

import plain
import pytest
import torch
from sweep.sweep_table import TABLE
from torch import func
from torch.utils import _pytree as pytree
from transform_cases import agree, lane_by_lane


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def second_order(f, vmap, x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(f(x), x, create_graph=True)
    return first, torch.autograd.grad(first.abs().square().sum(), x)


KINDS = {
    "second_order": second_order,
    "jvp": lambda f, vmap, x: func.jvp(f, (x,), (x.flip(-1),)),
    "vmap_of_grad": lambda f, vmap, x: vmap(func.grad_and_value(f))(torch.stack([x, x.flip(-1)])),
}
SAMPLE = random.Random(0).sample([(entry, kind) for entry in TABLE for kind in KINDS], 6)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("entry", "kind"),
    [pytest.param(e, k, marks=[pytest.mark.full] * ((e, k) not in SAMPLE)) for e in TABLE for k in KINDS],
)
def test_operator(entry, kind):
    build, shape, dtype = TABLE[entry]
    module, x = build(), torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else None)

    def program(ops, vmap, x):
        module.to(x.device)

        def f(x):
            shift = torch.zeros_like(x.detach().flatten()[0].real)  # With it, each lane has buffers of its own.
            state = {name: t + shift.to(t.dtype) for name, t in module.named_buffers()}
            ys = ops.map(lambda row: func.functional_call(module, state, (row,)), x.unsqueeze(0))
            parts = [real(y) for y in pytree.tree_leaves(ys) if y is not None]
            return sum((part.flatten().cumsum(0) * 0.1).sin().sum() for part in parts)

        return [real(part) for part in pytree.tree_leaves(KINDS[kind](f, vmap, x))]

    try:
        program(plain, lane_by_lane, x)
    except RuntimeError as error:
        pytest.skip(f"torch has no such derivative for the Python loop: {error}")
    agree(program, (x,))
