"""Convolutions, pooling, padding and the schedules of loop nests in the C++ back end, against torch's kernels."""

import random

import pytest
import torch
import torch.nn.functional as F
from cpp_harness import assert_agree, check, compiled, on_cpu

aten = torch.ops.aten
pytestmark = [on_cpu, pytest.mark.usefixtures("float64")]


def seeds(quick, every):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(quick, every))]


def convolution(rng):
    """A function that gives a convolution and its three gradients, and its arguments."""
    rank, groups, is_transposed = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 5]), rng.random() < 0.4
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    padding = [rng.randint(0, size) for size in kernel]
    extra = [rng.randrange(max(pair)) * is_transposed for pair in zip(stride, dilation)]
    inputs, outputs = (rng.choice([1, 2, 3, 5, 16, 20, 70][: 7 if groups * rank < 3 else 5]) for _ in range(2))
    x = torch.randn(rng.randint(1, 3), groups * inputs, *(rng.randint(9, 12) for _ in range(rank)))
    weight = torch.randn(*((groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)), *kernel)
    options = stride, padding, dilation, is_transposed, extra, groups

    def function(x, weight, bias):
        y = aten.convolution(x, weight, bias, *options)
        return y, *aten.convolution_backward(y.sin(), x, weight, [groups * outputs], *options, [True] * 3)

    return function, (x, weight / weight[0].numel() ** 0.5, torch.randn(groups * outputs))


def check_all(cases, varying=()):
    """One compilation for all."""

    def together(*tensors):
        rest = iter(tensors)
        return [result for function, args in cases for result in function(*(next(rest) for _ in args))]

    tensors = [x for _, args in cases for x in args]
    code = compiled(together, *tensors, varying=varying)
    assert not code.torch_calls
    assert_agree(code(tensors, varying), together(*tensors))
    return code, together


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_convolutions(seed):
    check_all([convolution(random.Random(10 * seed + number)) for number in range(4)])


@pytest.mark.parametrize("channels", [(3, 40), (24, 24), (16, 130)])
def test_convolutions_in_float32_that_threads_share(channels):
    torch.set_num_threads(2)
    x, weight = torch.randn(4, channels[0], 20, 20), torch.randn(*channels[::-1], 3, 3) / 20

    def function(x, weight):
        y = F.conv2d(x, weight, padding=1)
        options = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
        return y, *aten.convolution_backward(y / 40, x, weight, None, *options)[:2]

    code = compiled(function, x.float(), weight.float())
    assert not code.torch_calls
    assert_agree(code([x.float(), weight.float()], ()), [result.float() for result in function(x, weight)])


def test_convolutions_and_pooling_at_other_sizes():
    def function(x, weight):
        y = F.conv2d(x, weight, stride=2, padding=1)
        options = [2, 2], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
        pooled = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return y, *aten.convolution_backward(y, x, weight, None, *options)[:2], *pooled, x.roll(-1, 3)

    weight = torch.randn(8, 4, 3, 3)
    code = compiled(function, torch.randn(5, 4, 11, 14), weight, varying=(5, 11, 14))
    assert not code.torch_calls
    for batch, rows, columns in (5, 11, 14), (2, 12, 7), (3, 6, 21):
        x = torch.randn(batch, 4, rows, columns)
        assert_agree(code([x, weight], (batch, rows, columns)), function(x, weight))


def pool(rng):
    rank = rng.choice([2, 2, 3])
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    padding, rounds_up = [rng.randint(0, size // 2) for size in kernel], rng.random() < 0.5
    # Ties, infinities and NaN decide which index is given.
    x = torch.randn(*[2][: rng.randint(0, 1)], rng.choice([1, 5, 16]), *(rng.randint(8, 11) for _ in range(rank)))
    special = x.round().masked_fill(x < -0.5, -torch.inf).masked_fill(x > 1.5, torch.nan)
    most = kernel, stride, padding, dilation, rounds_up
    mean = kernel, stride, padding, rounds_up, rng.random() < 0.5, rng.choice([None, None, 3])

    def function(x, special):
        y, indices = getattr(aten, f"max_pool{rank}d_with_indices")(special, *most)
        average = getattr(aten, f"avg_pool{rank}d")(x, *mean)
        yield from (y, indices, average)
        yield getattr(aten, f"max_pool{rank}d_with_indices_backward")(indices.sin(), special, *most, indices)
        yield getattr(aten, f"avg_pool{rank}d_backward")(average, x, *mean)

    return function, (x, special)


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_pooling(seed):
    check_all([pool(random.Random(10 * seed + number)) for number in range(4)])


def test_borders():
    functions = {
        "stencil": lambda x: x.roll(1, 2) + x.roll(-2, 2) * x.roll(1, 3) - x.roll((-1, 3), (2, 3)),
        "far": lambda x: (x.sin().roll(-13, 3), x.cos().roll((4, 1, 1), (2, 0, 2)), x.tan().roll(5)),
        "written": lambda x: (x.exp().roll(1, 2).select_scatter(x[0], 0, 1), x.exp().roll(-1, 2)),
        "adaptive": lambda x: (y := aten._adaptive_avg_pool2d(x, [3, 2]), aten._adaptive_avg_pool2d_backward(y, x)),
    }
    for mode in ("reflection", "replication"):
        for rank, widths in enumerate(([7, 2], [1, 0, 5, 3], [0, 2, 1, 1, 2, 2]), 1):

            def padded(x, name=f"{mode}_pad{rank}d", widths=widths, rank=rank):
                x = x[0] if rank == 1 else x
                y = getattr(aten, name)(x, widths)
                return y, getattr(aten, f"{name}_backward")(y.sin(), x, widths)

            functions[f"{mode} {rank}"] = padded
    check(functions, torch.randn(2, 5, 6, 8))


def nest(rng, dtype):
    """Operands in other orders and with broadcasts, as a formula and as folds of it."""
    shape = [rng.choice([1, 2, 3, 4, 7, 10, 16, 33, 70]) for _ in range(rng.randint(2, 4))]
    shape[rng.randrange(len(shape))] = rng.choice([5, 9, 20, 300 if len(shape) < 4 else 12])
    orders = [rng.sample(range(len(shape)), len(shape)) for _ in range(3)]
    sizes = [[size if rng.random() < share else 1 for size in shape] for share in (1, 0.8, 0.4)]
    args = [torch.randn([size[dim] for dim in order], dtype=dtype) for size, order in zip(sizes, orders)]
    dims = rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1))

    def function(*tensors):
        a, b, c = (x.permute([*map(order.index, range(x.dim()))]) for x, order in zip(tensors, orders))
        shared = a * b + c
        yield from (a.clone(), shared, (a - c).mean(dims), shared.logsumexp(dims), (b * c).amin(dims[0]))
        yield from (shared.argmax(dims[0]), (a > 0).sum(dims), (a > -2).all(dims[0]), (1 + a / 999).prod(dims[0]))

    return function, args


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_nests(seed):
    dtype = (torch.float32, torch.float64)[seed % 2]
    check_all([nest(random.Random(10 * seed + number), dtype) for number in range(3)])
