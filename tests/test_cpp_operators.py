"""Each primitive and each decomposition of the C++ back end against torch's own kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from cpp_harness import assert_agree, check, compiled, on_cpu

from hopcompat._backends.cpp.decompose import DECOMPOSED

aten = torch.ops.aten
pytestmark = on_cpu

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, 20.0, -95.0, 200.0, -1e30, math.inf, -math.inf, math.nan]
FLOATS = [torch.float32, *(pytest.param(dtype, marks=pytest.mark.full) for dtype in (torch.float64, torch.bfloat16))]
INTEGERS = [torch.int64, torch.uint8, *(pytest.param(t, marks=pytest.mark.full) for t in (torch.int8, torch.int32))]


def table(text, **names):
    """A function of the named tensors for each expression."""
    scope = {"torch": torch, "F": F, "aten": aten}
    expressions = [part.strip() for line in text.strip().splitlines() for part in line.split(";")]
    return {e: eval(f"lambda {', '.join(names)}: {e}", scope) for e in expressions}, *names.values()


def pairs(values, dtype):
    grid = torch.meshgrid(*[torch.tensor(values).to(dtype)] * 2, indexing="ij")
    return {"a": grid[0].contiguous(), "b": grid[1].contiguous()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_elements_with_nan_and_infinity(dtype):
    unary = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isinf isnan log
    log10 log1p log2 logical_not neg reciprocal relu round rsqrt sgn sigmoid sign sin sinh sqrt tan
    tanh trunc bool"""
    binary = """add atan2 copysign div eq ge gt hypot le logical_and logical_or logical_xor lt maximum minimum mul ne
    pow sub clamp_min clamp_max"""
    others = """
    a.add(b, alpha=2); 3 - a; a * 0.1; a > 0.5; 2 ** a; a.clamp(-1, 2); a.clamp(b, b + 1); a.clamp(max=0)
    a ** 2; a ** 3; a ** 0.5; a ** -0.5; a ** -1; a ** -2; a ** 0; a ** 1.5; a % 3; a.clamp(-9, 9).fmod(b); F.silu(a)
    torch.where(a > b, a, 1.0); a.masked_fill(b < 0, -torch.inf); a.double(); a.float(); a.bfloat16()
    a.clamp(-9, 9).nan_to_num().long(); a.div(b, rounding_mode="trunc"); torch.full_like(a, torch.nan)
    aten.sigmoid_backward(a, b); aten.tanh_backward(a, b); aten.threshold_backward(a, b, 0)
    """
    text = ";".join([f"a.{name}()" for name in unary.split()] + [f"a.{name}(b)" for name in binary.split()]) + others
    check(*table(text, **pairs(SPECIAL, dtype)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_decomposed_activations_with_nan_and_infinity(dtype):
    text = """
    F.celu(a); F.elu(a); F.gelu(a.clamp(max=1e30)); F.gelu(a, approximate="tanh"); F.hardsigmoid(a); F.hardswish(a)
    F.hardtanh(a); F.leaky_relu(a); F.mish(a); F.softplus(a); F.threshold(a, 0.5, 2); a.nan_to_num(); F.glu(a[:, 1:])
    a.softmax(0); b.softmax(0); a[:12].log_softmax(0); b.log_softmax(0); a[:14].logsumexp(0); b.logsumexp(0)
    a.tril(); a.triu(1); aten.leaky_relu_backward(a, b, 0.1, False); aten.silu_backward(a, b)
    aten.hardtanh_backward(a, b.nan_to_num(), -1, 1); aten.softplus_backward(a, b, 1, 20)
    """
    check(*table(text, **pairs(SPECIAL, dtype)))


def test_the_functions_written_here_are_accurate():
    x = torch.cat([torch.linspace(-104, 89, 400_001), torch.logspace(-30, 1, 4000), -torch.logspace(-30, 1, 4000)])
    results = compiled(lambda x: [x.exp(), x.tanh(), x.sigmoid()], x)([x], ())
    for result, exact in zip(results, [x.double().exp(), x.double().tanh(), x.double().sigmoid()]):
        torch.testing.assert_close(result, exact.float(), rtol=5e-7, atol=1e-38)
    assert (results[1][x > 9.1] == 1).all() and results[1].abs().max() == results[2].max() == 1


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    limits = torch.iinfo(dtype)
    text = """
    a + b; a - b; a * b; -a; a.abs(); a.sign(); ~a; a & b; a | 5; a ^ b; a << b; a >> b; a >> 3; a ** 2; a.floor()
    a // (b | 1); a % (b | 1); a.fmod(b | 1); a // 7; a % 7; a.div(b | 1, rounding_mode="trunc"); a / b; a.relu()
    a < b; a >= 0.5; a.maximum(b); a.sum(0); a.amax(1); a.amin(); a.argmax(0); a.cumsum(0); a.prod(0); a.any(0)
    a.to(torch.int16); a.float(); a @ b; a * 0.5
    """
    check(*table(text, **pairs([0, 1, -1, 2, -7, 31, 63, 64, 100, limits.max, limits.min + 1], dtype)))


def test_booleans():
    text = """
    a + b; a * b; ~a; a & b; a | b; a ^ b; a == b; a > b; a.maximum(b); a.sum(); a.all(1); b.any(); a.amax(0)
    a.cumsum(1); a * 2.5; torch.where(a, b, ~b); a.sum(0, dtype=torch.bool); a.long() - 1
    """
    check(*table(text, a=torch.rand(3, 37) > 0.1, b=torch.rand(3, 37) > 0.5))


def test_the_least_integer_over_minus_one():
    a, b = torch.tensor([-(2**63), 7]), torch.tensor([-1, -1])
    assert_agree(compiled(lambda a, b: [a // b, a % b], a, b)([a, b], ()), [-a, a * 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reductions(dtype):
    text = """
    x.sum(); x.sum(0); x.sum((0, 2), keepdim=True); x.sum(-1); x.mean(1); x.mean(); x.prod(0); x.var(1); x.std((0, 2))
    torch.var_mean(x, 2, correction=0); x.amax((1, 2)); x.min(); x.max(1); x.min(2, keepdim=True)
    x.argmax(); x.cumsum(1)
    x.cumprod(0); x.norm(dim=1); x.norm(1); x[:0].sum(0); x[:0].mean(); x[0, 0, 0].sum()
    x[0, 0, 0].argmax(); x[:1].sum(0)
    n.amax(1); n.amin(0); n.max(1); n.argmin(0); n.sum(0); n.round().argmax(1); long.sum(); long.mean(0); long.var(1)
    x[:, :1].expand(3, 5, 37).sum(1); x.transpose(0, 2).sum(1)
    """
    n = torch.randn(5, 37)
    n[1, 20], n[1, 30], n[2, 3], n[3] = math.nan, math.nan, math.inf, -math.inf
    check(*table(text, x=torch.randn(3, 5, 37).to(dtype), n=n.to(dtype), long=(torch.rand(2000, 300) + 9).to(dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, pytest.param(torch.half, marks=pytest.mark.full)])
def test_views_and_indices_move_any_dtype(dtype):
    text = """
    x.permute(2, 0, 1).reshape(7, 20); x[1:, ::2, -3:]; x[-1]; x.flip(0, 2)[1:]
    x.diagonal(1, 1, 2); x.diagonal(-2, 2, 0)
    x.chunk(3, 2); x.split([1, 4], 1); x.unbind(0); x[:, None].expand(4, 2, 5, 7); x[:, :0]
    x[..., -99:99]; x[0, 0, 0].t()
    x[i]; x[:, i - 4]; x[i[:, None], :, i]; x[:, i, i]; x[i[1:2]]; x.index_select(2, i); x.index_select(1, i[0])
    x.gather(2, i.expand(2, 5, 3)); F.embedding(i.expand(2, 3), x[0])
    x.index_put((i[:2],), x[2:]); x.index_put((i[:1],), x[3, 0])
    x.index_copy(1, i[:2], x[:, 3:]); x.slice_scatter(x[:3], 0, 1); x.select_scatter(x[:, 0], 1, -1)
    x.diagonal_scatter(x[:, 0, :5], 0, 1, 2)
    """
    check(*table(text, x=torch.randn(4, 5, 7).to(dtype), i=torch.tensor([3, 0, 3])))


def test_updates_and_factories():
    text = """
    x.index_put((i,), x[:3], accumulate=True); x.index_add(1, i, x[:, :3], alpha=2); x.index_fill(0, i - 4, 2.0)
    x.scatter_add(1, i.expand(4, 3), x[:, 2:]); x.scatter(0, i[:2, None], 1.5); x.scatter(1, i[None, :2], x[:1, :2])
    x[0].index_put((i[:1].expand(5),), x[1], accumulate=True); (x * 2).index_add(0, i.repeat(2)[:4], x * 2)
    torch.cat([x, x[:0], i[None, :1].expand(2, 5)]); torch.stack([x, -x], -1); F.pad(x, (1, -2, 0, 3), value=7.0)
    x.roll(2, 1); x.repeat(2, 1, 2); torch.diag(x[0]); x.trace(); torch.eye(3, 4)
    torch.arange(9, -3, -2); torch.arange(0.5, 3, 0.3)
    torch.zeros(2, dtype=torch.bool); torch.ones(3); torch.arange(6).view(2, 3).t(); aten.copy(x, i[0])
    aten.slice_backward(x, [9, 5], 0, 1, 9, 2); aten.select_backward(x, [4, 2, 5], 1, 1)
    aten.embedding_dense_backward(x[:3], i, 6, 0, False); aten.diagonal_backward(x[0], [5, 6], 1, 0, 1)
    """
    check(*table(text, x=torch.randn(4, 5), i=torch.tensor([3, 0, 3])))


def test_gradients_of_layers():
    def both(function):
        def value_and_gradients(x, w):
            with torch.enable_grad():
                x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
                y = function(x, w)
                return [y.detach(), *torch.autograd.grad(y, (x, w), y.detach().cos(), materialize_grads=True)]

        return value_and_gradients

    text = """
    F.layer_norm(x, (6,), w, w); F.batch_norm(x, None, None, w, w, True); F.gelu(x * w); F.gelu(x, approximate="tanh")
    F.batch_norm(x, w.detach(), w.detach().exp(), w, w); F.batch_norm(x, w.detach(), w.detach().exp())
    F.elu(x); F.hardswish(x * 3); F.hardsigmoid(x * 3); x.softmax(0); x.log_softmax(1)
    F.glu(x); F.mse_loss(x[0], w); x @ w; w @ w; x.lerp(x * w, 0.3); x.addcmul(x, w)
    x.addr(x[:, 0], w); x.addmm(x, w.outer(w), beta=0.5); torch.linalg.cross(x[:, :3], x[:, 3:])
    """
    functions, *args = table(text, x=torch.randn(5, 6).double(), w=torch.randn(6).double())
    check({name: both(function) for name, function in functions.items()}, *args)
    assert all(hasattr(aten, name) for name in DECOMPOSED)


PRODUCTS = [(1, 1, 1), (1, 70, 131), (2, 9, 37), (5, 3, 16), (7, 300, 21), (33, 17, 1), (150, 20, 48), (4, 0, 3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, pytest.param(torch.bfloat16, marks=pytest.mark.full)])
def test_products_of_any_size_and_layout(dtype):
    text = ";".join(
        f"a[:{m}, :{k}] @ b[:{k}, :{n}]; a[:{k}, :{m}].t() @ b[:{n}, :{k}].t(); a[:{m}, :{k}] @ b[:{n}, :{k}].t()"
        for m, k, n in PRODUCTS
    )
    text += """
    a[:15, :7].reshape(3, 5, 7) @ b[:21, :6].reshape(3, 7, 6); a[:3, None, :40] @ b[:27, :40].reshape(3, 9, 40).mT
    a[:12, :4].reshape(3, 4, 4).bmm(b[:4, :4].expand(3, 4, 4)); a[:0, :4] @ b[:4, :5]
    (a[:9, :16] * 2).addbmm(a[:18, :5].reshape(2, 9, 5), b[:10, :16].reshape(2, 5, 16)) if a.dtype.itemsize > 2 else a
    """
    check(*table(text, a=(torch.randn(300, 300) / 8).to(dtype), b=torch.randn(300, 300).to(dtype)))


def test_small_linear_systems():
    text = """
    torch.linalg.solve_ex(a, b); torch.linalg.solve_ex(a, b[..., 0]); torch.linalg.solve_ex(a[0], b.mT, left=False)
    torch.linalg.inv_ex(a); torch.linalg.lu_factor_ex(a); torch.linalg.lu_factor_ex(a * 0)[2]
    torch.linalg.lu_solve(*torch.linalg.lu_factor_ex(a)[:2], b[0], adjoint=True); torch.linalg.cholesky_ex(a)[1]
    torch.linalg.cholesky_ex(a @ a.mT); torch.linalg.cholesky_ex(a @ a.mT, upper=True); b.cholesky_solve(a.tril() + 3)
    b.cholesky_solve(a + 3, upper=True); torch.linalg.solve_triangular(a, b, upper=True, unitriangular=True)
    torch.linalg.solve_triangular(a + 3, b.mT, upper=False, left=False)
    """
    check(*table(text, a=torch.randn(2, 5, 5).double(), b=torch.randn(2, 5, 3).double()))


def test_other_operators_and_dtypes_are_calls_into_torch():
    text = """
    (x * 2).sort(0); x.lgamma() + 1; torch.fft.rfft(x).conj().imag * 2; (x.half() * 3).float(); x // 0.3
    """
    calls = [
        "sort",
        "lgamma",
        "_fft_r2c",
        "_conj",
        "_conj_physical",
        "view_as_real",
        "_neg_view",
        "_to_copy",
        "mul",
        "floor_divide",
    ]
    functions, x = table(text, x=torch.randn(6, 4))
    code = compiled(lambda x: [y for f in functions.values() for y in torch.utils._pytree.tree_leaves(f(x))], x)
    assert_agree(code([x], ()), [y for f in functions.values() for y in torch.utils._pytree.tree_leaves(f(x))])
    assert {"sort", "lgamma", "_fft_r2c", "mul"} <= {name.split(".")[1] for name in code.torch_calls} <= set(calls)


def test_symbolic_sizes():
    def function(x, w):
        n = x.shape[0]
        results = [
            x @ w,
            x.t() @ x,
            x @ x.t(),
            x[1:].mean(0),
            x[-2:],
            x.select(0, n // 2),
            x.flip(0).reshape(-1),
            x * n,
            x * n**-0.5,
        ]
        return [*results, torch.arange(n), torch.cat([x, x[:1], x]), x.softmax(0), F.layer_norm(x, (5,)), x.sort(0)[0]]

    code, w = compiled(function, torch.randn(11, 5), torch.randn(5, 19), varying=[11]), torch.randn(5, 19)
    for n in (3, 4, 11, 70):
        x = torch.randn(n, 5)
        assert_agree(code([x, w], [n]), function(x, w))
