"""Where strides change what Python does: copies against aliases, `as_strided`, and conjugate and negative views."""

import plain
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, LOWERED, ON_XLA, Fn, assert_same, compare, loss, prepare
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

import hopcompat as hc

# Tensors on XLA have no strides, so the tests of strides stay on the CPU there.
STRIDED = "cpu" if ON_XLA else DEVICE

VIEWS = {
    "contiguous": lambda t: t[..., :4].contiguous(),
    "transposed": lambda t: t[..., :4].contiguous().mT,
    "sliced": lambda t: t[..., 1:5],
    "stepped": lambda t: t[..., ::2],
    "expanded": lambda t: t[..., :1, :4].expand(*t.shape[:-1], 4),
}
ROLES = {
    "xs": lambda ops, f, t: ops.map(f, t),
    "carry": lambda ops, f, t: ops.scan(lambda c, _: (c, f(c)), t[1], length=3),
    "operand": lambda ops, f, t: ops.cond(torch.tensor(True), f, f, (t[1],)),
    "closure": lambda ops, f, t: (lambda x: ops.scan(lambda c, _: (c, f(x)), None, length=3)[1])(t[1]),
}


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def agree(run, view=lambda t: t, grad=False, dtype=torch.float32):
    """`run(ops, tensor)`, lowered and in Python: the same results, writes and gradient."""
    start, found = torch.randn(3, 4, 8, dtype=dtype).to(STRIDED), []
    for ops in (plain, hc):
        leaf = start.clone().requires_grad_(grad)
        memory = leaf.clone()
        with hc.lowered():
            result = run(ops, view(memory))
        if grad:
            loss(tree_map_only(torch.Tensor, real, result)).backward()
        found.append((result, memory, leaf.grad))
    assert_same(*reversed(tree_map_only(torch.Tensor, real, found)))


def writes_contiguous(x):
    return x.contiguous().add_(1) + x


def writes_reshaped(x):
    return x.reshape(-1).mul_(2).view(4, 4) + x


def writes_twice(x):
    x.masked_fill_(x > 0, 0.5)
    return writes_contiguous(x) + writes_reshaped(x.t())


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("body", [writes_contiguous, writes_reshaped, writes_twice])
def test_a_write_reaches_the_original_exactly_where_python_aliases(body, view, role, grad):
    if role == "xs" and (view in ("contiguous", "stepped") or body is writes_twice):
        body = lambda x, inner=body: inner(x.clone())  # noqa: E731
    elif view == "expanded" and body is writes_twice:
        body = lambda x: writes_twice(x.contiguous())  # noqa: E731
    agree(lambda ops, t: ROLES[role](ops, body, t), VIEWS[view], grad)


def test_a_kernel_gets_its_layout_after_a_write():
    def body(x):
        x.masked_fill_(x > 1, 0.0)
        return F.group_norm(x, 2)

    images = lambda t: t.view(2, 2, 6, 4).permute(0, 3, 1, 2)  # noqa: E731
    agree(lambda ops, t: ops.cond(torch.tensor(True), body, body, (t,)), images, grad=True)


def transposing(body):
    return lambda ops, t: ops.scan(lambda c, _: (body(c).t().contiguous().t(), None), t[0, :, :4], length=3)


def test_a_carry_whose_new_layout_changes_a_write_is_refused_and_the_advice_works():
    with pytest.raises(hc.CarryError, match=r"returns `c` with other strides"):
        agree(transposing(writes_contiguous))
    agree(transposing(lambda c: c.clone().contiguous().add_(1) + c))
    agree(lambda ops, t: ops.scan(lambda c, _: (writes_contiguous(c).t().contiguous(), None), t[0, :, :4], length=3))


@pytest.mark.parametrize(
    "body",
    [lambda c: c.contiguous().add_(1), lambda c: c.add_(1).reshape(16).view(4, 4) + c, lambda c: c.reshape(4, 4) * 2],
)
def test_a_carry_whose_new_layout_changes_nothing_is_taken(body):
    agree(transposing(body), grad=True)


def test_a_nested_write_that_hangs_on_a_carrys_layout_is_refused():
    def run(ops, t):
        return transposing(lambda c: ops.cond(c.sum() > 0, writes_contiguous, writes_contiguous, (c,)))(ops, t)

    with pytest.raises(hc.CarryError, match="other strides"):
        agree(run)


def diagonal(x):
    return x.as_strided((3,), (sum(x.stride()),)) * 1


def shifted(x):
    return x[2:].as_strided((2, 2), x.stride(), x.storage_offset() + x.stride(1)) * 1


def written(x):
    x.as_strided((3,), (sum(x.stride()),)).mul_(2)
    return x * 1


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("body", "view", "role"),
    [
        (body, view, role)
        for body in (diagonal, shifted, written)
        for view in VIEWS
        for role in ROLES
        if body is not written or (role != "xs" and view != "expanded")
    ],
)
def test_as_strided_reads_and_writes_the_same_elements(body, view, role, grad):
    agree(lambda ops, t: ROLES[role](ops, body, t), VIEWS[view], grad)


def test_as_strided_outside_the_tensor_is_refused_and_the_advice_works():
    with pytest.raises(hc.TraceError, match="reaches memory outside"):
        agree(lambda ops, t: ops.map(lambda x: x.as_strided((8,), (1,)), t), VIEWS["sliced"])
    with pytest.raises(hc.TraceError, match="counts its `storage_offset`"):
        agree(lambda ops, t: ops.map(lambda x: x.as_strided((8,), (1,), 2), t))
    agree(lambda ops, t: ops.map(lambda x: x.as_strided((8,), (1,), x.storage_offset() + 2), t))
    agree(lambda ops, t: ops.scan(lambda c, _: (c, t.as_strided((8,), (1,), 2)), None, length=2))


def test_as_strided_on_a_carry_that_changes_its_layout_is_refused():
    with pytest.raises(hc.CarryError, match="other strides"):
        agree(transposing(lambda c: c.as_strided((4, 4), (4, 1)) + 1))
    agree(transposing(lambda c: c + diagonal(c).sum()))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("role", ["carry", "operand", "closure"])
@pytest.mark.parametrize("view", [torch.conj, lambda t: t.conj().imag], ids=["conjugate", "negative"])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.mul_(2).add_(1j if x.is_complex() else 1).real * 1,
        lambda x: x.resolve_conj().resolve_neg().add_(1) + x,
        lambda x: x[1].conj().add_(2j if x.is_complex() else 2) + x,
    ],
    ids=["itself", "resolved", "part"],
)
def test_a_conjugate_or_negative_view_is_written_through(body, view, role, grad):
    agree(lambda ops, t: ROLES[role](ops, body, t), view, grad, torch.complex64)


def test_an_init_that_is_written_state_is_refused_if_the_carry_would_see_the_write():
    def run(start, before):
        def loop(ops, t):
            def body(_, c):
                new = c + 1 if before else None
                t.add_(10)
                return new if before else c + 1

            return ops.fori_loop(0, 3, body, start(t))

        return loop

    with pytest.raises(hc.StateError, match="which is also the initial value of `c`"):
        agree(run(lambda t: t[0], before=False))
    agree(run(torch.clone, before=False))
    agree(run(lambda t: t, before=True))


@pytest.mark.parametrize("row", [lambda i: i, lambda i: 2], ids=["tensor", "int"])
def test_an_init_may_be_a_row_of_state_whose_other_rows_are_written(row):
    def loop(ops, t):
        def body(i, c):
            t[row(i)] = c * 2
            return c + 1

        return ops.fori_loop(1, 3, body, t[0])

    agree(loop)


def test_an_init_that_is_the_row_which_the_first_trip_writes():
    def run(start):
        def loop(ops, t):
            def body(i, c):
                t[i] = c * 2
                return c + 1

            return ops.fori_loop(0, 2, body, start(t[0]))

        return loop

    with pytest.raises(hc.HopCompatError, match="also the initial value of `c`"):
        agree(run(lambda row: row))
    agree(run(torch.clone))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("role", [*ROLES, "result"])
def test_a_tangent_is_carried_unless_the_body_makes_it(role, grad):
    def tangent(ops):
        x = torch.ones(3, 2, device=STRIDED, requires_grad=grad)
        with torch.set_grad_enabled(grad), forward_ad.dual_level():
            if role == "result":
                result = ops.map(lambda x: forward_ad.make_dual(x * 1, x * 2), x)
            else:
                result = ROLES[role](ops, torch.sin, forward_ad.make_dual(x, torch.ones_like(x)))
            return forward_ad.unpack_dual(result[1] if role == "carry" else result).tangent

    assert_same(tangent(hc), tangent(plain))
    with hc.lowered():
        if role in ROLES:
            assert_same(tangent(hc), tangent(plain))
        else:
            with pytest.raises(hc.GradientError, match="a tangent that `make_dual` gave it"):
                tangent(hc)


LOOKUPS = {
    "map": lambda ops, table, xs: ops.map(table, xs),
    "nested": lambda ops, table, xs: ops.map(lambda x: ops.map(table, x[None])[0], xs),
    "branch": lambda ops, table, xs: ops.cond(xs.sum() > 0, table, lambda x: -table(x), (xs,)),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("kind", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_a_sparse_gradient_stays_sparse_and_names_the_same_rows(kind, lookup):
    table, found = kind(8, 4, sparse=True, padding_idx=3).to(STRIDED), []
    xs = torch.tensor([[[0, 1]], [[1, 3]], [[5, 6]]], device=STRIDED)
    for ops in (plain, hc):
        table.weight.grad = None
        with hc.lowered():
            # The last rows are looked up, and get a gradient of zero.
            loss(LOOKUPS[lookup](ops, table, xs[:, 0] if lookup == "branch" else xs)[:2]).backward()
        gradient = table.weight.grad.coalesce()
        found.append((gradient.indices(), gradient.values()))
    assert_same(found[1], found[0])


def test_a_table_that_is_also_used_densely_gets_a_dense_gradient():
    def tied(m, xs):
        return m.ops.map(lambda x: m.table(x) @ m.table.weight.t(), xs)

    model = Fn(tied, table=torch.nn.Embedding(8, 4, sparse=True))
    compare(model, (torch.tensor([[0, 1], [1, 2]]),), LOWERED, grad=True)


@pytest.mark.skipif(ON_XLA, reason="XLA has no negative views")
def test_torch_compile_refuses_a_negative_view_and_the_advice_works():
    xs = torch.randn(3, 4, dtype=torch.complex64).to(DEVICE).conj().imag
    model = Fn(lambda m, xs: m.ops.map(torch.sin, xs))
    with pytest.raises(Exception, match="is a negative view"):
        prepare(model, (xs,), "aot_eager")[0](xs)
    assert_same(prepare(model, (xs,), "aot_eager")[0](xs.resolve_neg()), xs.sin())
    assert_same(hc.compile(model)(xs), xs.sin())


@pytest.mark.skipif(ON_XLA, reason="XLA has no negative views")
@pytest.mark.parametrize("target", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_torch_compile_keeps_the_sign_of_a_negative_view_as_the_incoming_gradient(target):
    function, _ = prepare(Fn(lambda m, xs: hc.map(torch.sin, xs)), (), target)
    xs, gradient = torch.randn(2, 3, device=DEVICE, requires_grad=True), torch.randn(2, 3, device=DEVICE)
    assert_same(torch.autograd.grad(function(xs), xs, torch._neg_view(gradient))[0], -gradient * xs.cos())
