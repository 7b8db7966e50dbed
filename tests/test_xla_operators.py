"""What works in the Python loop on XLA is right in a lowered one, or is refused by name. Only XLA's job runs this."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_XLA, Fn, compare, loss
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.skipif(not ON_XLA, reason="needs torch_xla")


def index(x):
    return torch.arange(2, device=x.device) * 2


def volume(x):
    return x.reshape(1, 1, 4, 2, 2).repeat(1, 2, 1, 2, 2) * torch.arange(1, 5, device=x.device)


def image(x):
    return x[None, None]


def definite(x):
    return x @ x.T + torch.eye(4, device=x.device)


# Each takes a matrix of 4 by 4.
OPERATORS = {
    "max_pool1d": lambda x: F.max_pool1d(x[None], 2),
    "max_pool2d_dilated": lambda x: F.max_pool2d(image(x), 2, 1, dilation=2),
    "max_pool3d": lambda x: F.max_pool3d(volume(x), 2),
    "avg_pool3d": lambda x: F.avg_pool3d(volume(x), 2),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(image(x), 2),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(volume(x), 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(image(x), 3),
    "max_unpool2d": lambda x: F.max_unpool2d(*F.max_pool2d(image(x), 2, return_indices=True), 2),
    "bilinear": lambda x: F.interpolate(image(x), scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(image(x), scale_factor=2, mode="bicubic"),
    "trilinear": lambda x: F.interpolate(volume(x), scale_factor=2, mode="trilinear"),
    "grid_sample": lambda x: F.grid_sample(image(x), x.reshape(1, 2, 4, 2).tanh(), align_corners=False),
    "unfold": lambda x: F.unfold(image(x), 2),
    "reflection_pad": lambda x: F.pad(image(x), (1, 1, 1, 1), mode="reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x.reshape(1, 4, 2, 2), 2),
    "group_norm": lambda x: F.group_norm(x[None], 2),
    "quantile": lambda x: x.quantile(0.3, -1),
    "nanquantile": lambda x: x.nanquantile(0.3),
    "median": lambda x: x.median(1)[0] + x.median(),
    "kthvalue": lambda x: x.kthvalue(2)[0],
    "sort": lambda x: x.sort(0, descending=True),
    "topk": lambda x: x.topk(2),
    "cummax": lambda x: x.cummax(0),
    "cumprod": lambda x: x.cumprod(0),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "prod": lambda x: x.prod(1),
    "var_mean": lambda x: torch.var_mean(x, 0),
    "searchsorted": lambda x: torch.searchsorted(x.sort()[0], x) * x,
    "index_copy": lambda x: x.index_copy(0, index(x), x[:2] * 2),
    "index_copy_one": lambda x: x.index_copy(1, index(x)[1:], x[:, :1] * 2),
    "index_copy_scalar": lambda x: x.index_copy(0, index(x)[1], x[:1] * 2),
    "index_add": lambda x: x.index_add(1, index(x), x[:, :2], alpha=2),
    "index_fill": lambda x: x.index_fill(0, index(x), 2.0),
    "index_put": lambda x: x.index_put((index(x),), x[:2], accumulate=True),
    "scatter_reduce": lambda x: x.scatter_reduce(0, index(x)[:, None].expand(2, 4), x[:2] * 2, "amax"),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "take": lambda x: x.take(index(x)),
    "embedding_bag": lambda x: F.embedding_bag(index(x)[None], x),
    "cross_entropy": lambda x: F.cross_entropy(x[:2], index(x), label_smoothing=0.1),
    "windows": lambda x: x.unfold(1, 2, 1),
    "views_in_place": lambda x: (x * 2).t_().unsqueeze_(0),
    "rows_by_rank": lambda x: x.index_select(0, x[0].topk(2)[1]),
    "lp_pool3d": lambda x: F.lp_pool3d(volume(x), 2, 2),
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x),
    "diagonal": lambda x: x.diagonal(1).diag_embed(),
    "roll": lambda x: x.roll(1, 0).rot90(),
    "cdist": lambda x: torch.cdist(x, x + 1),
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "stft": lambda x: torch.stft(x, 4, window=x.new_ones(4), return_complex=True).real,
    "slogdet": lambda x: torch.linalg.slogdet(definite(x))[1],
    "cholesky": lambda x: torch.linalg.cholesky(definite(x)),
    "solve": lambda x: torch.linalg.solve(definite(x), x),
    "inverse": lambda x: torch.linalg.inv(definite(x)),
    "svdvals": lambda x: torch.linalg.svdvals(x),
    "eigvalsh": lambda x: torch.linalg.eigvalsh(definite(x)),
    "matrix_exp": lambda x: torch.linalg.matrix_exp(x),
    "lgamma": lambda x: (x.abs() + 1).lgamma(),
}
# torch_xla computes these, or their backward, on the CPU.
REFUSED = {
    *("adaptive_max_pool3d", "adaptive_avg_pool2d", "grid_sample", "median", "logcumsumexp", "searchsorted", "windows"),
    *("masked_scatter", "embedding_bag", "cdist", "fft", "stft", "slogdet", "cholesky"),
    *("matrix_exp", "max_pool2d_dilated"),
}
QUICK = {"max_pool3d", "quantile", "cummax", "views_in_place", "rows_by_rank", "slogdet", "max_pool2d_dilated"}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in OPERATORS])
def test_right_or_refused(name):
    model, xs = Fn(lambda m, xs: m.ops.map(OPERATORS[name], xs)), torch.randn(2, 4, 4, requires_grad=True)
    if name in REFUSED:
        with pytest.raises(hc.TraceError, match="torch_xla cannot put `aten"):
            loss(model(xs.to(DEVICE))).backward()
    else:
        compare(model, (xs,), "xla", grad=True, calls=1)


def test_a_trained_while_loop_fills_a_cache():
    def forward(m, x, n):
        def body(i, h):
            m.rows.index_copy_(0, m.at, h.detach()[None])
            m.at.add_(1)
            return i - 1, m.linear(h + m.rows.mean(0)).tanh()

        return m.ops.while_loop(lambda i, h: i > 0, body, (n, x))[1]

    model = Fn(forward, linear=nn.Linear(4, 4), rows=torch.zeros(16, 3, 4), at=torch.zeros(1, dtype=torch.int64))
    compare(model, (torch.randn(3, 4), torch.tensor(4)), "xla", grad=True)


def test_a_loop_s_result_is_an_index():
    def forward(m, x):
        at, h = m.ops.fori_loop(0, 2, lambda _, c: (c[0] + 1, c[1] * 2), (index(x)[:1], x))
        return h.index_add(0, at, x[:1]).index_fill(1, at, 0.0)

    compare(Fn(forward), (torch.randn(4, 4),), "xla")


def test_torch_xla_s_checkpoint_in_a_body():
    from torch_xla.utils.checkpoint import checkpoint

    def forward(m, h, xs):
        call = (lambda f, h: f(h)) if m.plain else checkpoint
        return m.ops.scan(lambda h, x: (call(m.f, h + x), h), h, xs)

    model = Fn(forward, f=nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False), nn.Tanh()))
    compare(model, (torch.randn(4, 3, requires_grad=True), torch.randn(2, 4, 3)), "xla", grad=True)


FIRST_BACKWARD_ON_THE_CPU = """
import torch, torch_xla
import hopcompat as hc
torch.ones(1, requires_grad=True).sum().backward()
w = torch.tensor([2.0]).to(torch_xla.device()).requires_grad_()
hc.fori_loop(0, 3, lambda _, h: h * w, torch.ones_like(w)).sum().backward()
assert w.grad.item() == 12
"""


def test_the_device_is_first_used_after_a_backward():
    subprocess.run([sys.executable, "-c", FIRST_BACKWARD_ON_THE_CPU], check=True)
