"""Calls from the C++ back end into torch, and the complex arithmetic between them."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cpp_harness import assert_agree, check, compiled, on_cpu

from hopcompat._backends.cpp import calls

aten = torch.ops.aten
pytestmark = on_cpu
HAS_INTERFACE = torch.__version__ >= (2, 13)


def in_python():
    return mock.patch.object(calls.BoundCall, "__call__", autospec=True, side_effect=calls.BoundCall.__call__)


def test_kernels_are_called_without_python():
    def function(x, image):
        yield torch.fft.irfft(torch.fft.rfft(x.t()))  # lists
        yield from (x.sort(0, True)[1], x.topk(2)[0], *torch.linalg.qr(x))  # unused results, and a string
        yield F.interpolate(image.contiguous(memory_format=torch.channels_last), scale_factor=1.5, mode="bicubic")
        yield F.grid_sample(image, image.permute(0, 2, 3, 1)[..., :2], align_corners=False)

    args = torch.randn(6, 4), torch.randn(2, 3, 4, 4)
    code = compiled(function, *args)
    with in_python() as python:
        assert_agree(code(args, ()), [*function(*args)])
    assert len(code.torch_calls) >= 6 and python.called != HAS_INTERFACE


def test_a_kernel_that_fails_raises_torchs_own_error(capfd):
    code = compiled(lambda x: [torch.multinomial(x, 1)], torch.ones(3))
    assert code([torch.tensor([0.0, 1.0, 0.0])], ())[0].tolist() == [1]
    with pytest.raises(RuntimeError, match="probability tensor"):
        code([-torch.ones(3)], ())
    assert not capfd.readouterr().err


def test_a_scalar_argument_goes_through_python():
    code = compiled(lambda x: [torch.histc(x, 4, -1, 1)], x := torch.randn(9))
    with in_python() as python:
        assert_agree(code([x], ()), [torch.histc(x, 4, -1, 1)])
    assert python.called


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_arithmetic(dtype):
    functions = {
        "sums": lambda z, w, x: (z + w, z - x, x + z, z + 2, z - 1j, -z),
        "products": lambda z, w, x: (z * w, z * x, 0.5 * z, z * (1 - 2j), z / 3, z * z.conj()),
        "parts": lambda z, w, x: (z.real * z.imag, torch.complex(x, 2 * x), torch.view_as_complex(z.real[:, :2] * 1)),
        "moves": lambda z, w, x: (torch.cat([z, w[None]]).t() * 2, torch.stack([w, w]), z.roll(1, 1)),
    }
    z, w, x = torch.randn(3, 20, dtype=dtype), torch.randn(20, dtype=dtype), torch.randn(3, 1)

    def as_real(function):
        return lambda *args: [torch.view_as_real(y) if y.is_complex() else y for y in function(*args)]

    check({name: as_real(function) for name, function in functions.items()}, z, w, x.to(z.real.dtype))


@pytest.mark.parametrize("options", [{}, {"bias": False, "bidirectional": True, "num_layers": 2, "batch_first": True}])
def test_a_short_lstm_needs_no_call(options):
    layer = torch.nn.LSTM(3, 5, **options).requires_grad_(False)
    weights = dict(layer.named_parameters())

    def run(x, *values):
        y, state = torch.func.functional_call(layer, dict(zip(weights, values)), (x,))
        return y, *state

    with torch.no_grad():
        check({"lstm": run}, torch.randn(2, 3, 3), *weights.values())
