"""What the C++ back end accumulates in 16 bits is no further from float64 than torch's own kernels are."""

import pytest
import torch
from cpp_harness import compiled, on_cpu
from harness import compiled_runs
from test_cpp_operators import table

import hopcompat as hc

pytestmark = on_cpu

# `x` and `y` have 4,096 rows of 8, `i` names one of two rows for each, and `z` is those two.
ACCUMULATIONS = """
z.scatter_add(0, i[:, None].expand(-1, 8), x); z.index_add(0, i, x); z.index_add(0, i, x, alpha=0.3)
z.index_put((i,), x, accumulate=True); z[0].scatter_add(0, i, x[:, 0]); z.t().index_add(1, i, x.t())
aten.embedding_dense_backward(x, i, 2, -1, False)
x.sum(); x.sum(0); x[:1000].sum(0); x.t().sum(1); x.mean(); x.mean(0); x.var(0); x.std(); x.cumsum(0); x.norm()
x.norm(1, dim=0); (x[:300] / 64 + 1).prod(0); (x[:300] / 64 + 1).cumprod(0); x.view(-1)[:16384].view(128, 128).trace()
x.t() @ y; x[:, 0] @ y; x.t() @ y[:, 0]; x[:, 0] @ y[:, 0]; z[:, :2].addmm(x.t()[:2], y[:, :2])
x.view(2, -1, 8).mT @ y.view(2, -1, 8); z[:, :2].addbmm(x.view(64, 64, 8).mT[:, :2], y.view(64, 64, 8)[..., :2])
z[:, :2].baddbmm(x.t()[None, :2], y[None, :, :2]); z[0].addmv(x.t(), y[:, 0])
x.softmax(0); x.log_softmax(0); x.logsumexp(0); F.mse_loss(x, y); F.layer_norm(x.t(), (4096,))
F.batch_norm(x, None, None, z[0], z[1], True); F.group_norm(x.t()[None], 2)
"""
GRADIENTS = """
z.gather(0, i[:, None].expand(-1, 8)); z.index_select(0, i); z[i]; F.embedding(i, z); z[0].expand(4096, 8)
z.repeat(2048, 1); F.layer_norm(x, (8,), z[0], z[1]); F.batch_norm(x, None, None, z[0], z[1], True); x * z[0]
(x * z[0]).softmax(0); (x * z[0]).log_softmax(0); F.linear(x, z.repeat(4, 1), z[0])
"""


def gradient(function):
    def of_z(x, y, z, i):
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            return torch.autograd.grad(function(x, y, z, i), z, y)[0]

    return of_z


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)], ids=str)
def test_no_worse_than_torch(dtype):
    x, y, z = (torch.rand(rows, 8).to(dtype) for rows in (4096, 4096, 2))
    tensors = {"x": x, "y": y, "z": z, "i": torch.arange(4096) % 2}
    functions, *args = table(ACCUMULATIONS, **tensors)
    functions |= {f"gradient of {name}": gradient(f) for name, f in table(GRADIENTS, **tensors)[0].items()}
    results = compiled(lambda *given: [f(*given) for f in functions.values()], *args)(args, ())
    worse = {}
    for (name, function), ours in zip(functions.items(), results):
        exact = function(x.double(), y.double(), z.double(), tensors["i"])
        errors = [float((found - exact).norm() / exact.norm()) for found in (ours, function(*args))]
        # Two orders of summation differ by chance, and one rounding is always allowed.
        if not errors[0] <= 2 * errors[1] + torch.finfo(dtype).eps:
            worse[name] = errors
    assert not worse


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_of_a_lookup_over_many_trips(dtype):
    """Each trip's share is exact. Added one by one to the total of the trips before, they would be lost."""
    weights, rows = torch.zeros(2, 4, dtype=dtype, requires_grad=True), torch.zeros(32, 128, dtype=torch.int64)
    with compiled_runs() as ran:
        hc.compile(lambda: hc.map(lambda index: weights[index], rows))().sum().backward()
    assert ran == ["cpp", "cpp"] and weights.grad.tolist() == [[4096] * 4, [0] * 4]


def test_arithmetic_on_bfloat16_is_torch_s_to_the_bit():
    text = ";".join(
        f"a % {other}; {other} % b; a.fmod({other}); a.div({other}, rounding_mode='trunc'); a // {other};"
        f"a + {other}; {other} - a; a * {other}; {other} * a; a / {other}; {other} / b"
        for other in ("b", "scalar", "counts", "0.3", "257")
    )
    a, b = (torch.randn(2, 1000) * torch.tensor([[30], [1]])).bfloat16()
    functions, *args = table(text, a=a, b=b, scalar=torch.tensor(0.3), counts=torch.randint(1, 1000, (1000,)))
    results = compiled(lambda *given: [f(*given) for f in functions.values()], *args)(args, ())
    assert not [name for (name, f), ours in zip(functions.items(), results) if not torch.equal(ours, f(*args))]
