"""A number that changes in a loop means to each of torch's functions what a Python number means."""

import warnings

import pytest
import torch
from harness import DEVICE, LOWERED, assert_same, lowerings
from torch.overrides import get_testing_overrides, resolve_name
from torch.utils._python_dispatch import TorchDispatchMode

import hopcompat as hc
from hopcompat._ir.records import all_nodes
from hopcompat._trace import numbers
from hopcompat._trace.numbers import Number

on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it asks torch's parser and its CPU kernels")
TARGETS = [LOWERED, pytest.param("compiled", marks=pytest.mark.full)]

N, X, MASK, INDEX = "n", "x", torch.tensor([True, False]), torch.tensor([0, 1])
CALLS = [(X, N), (N, X), (X, X, N), (X, N, X), (X, N, N), (X, N, 1), (MASK, X, N), (MASK, N, N), (X, MASK, N)]
CALLS += [(MASK, N, X), (X, 0, INDEX, N), (X, 0, N)]
OPERANDS = [
    *[(torch.float32, 2, n) for n in (1, 0.3, True)],
    *[(torch.float16, 0, 70_001), (torch.float16, 2, 2051), (torch.bfloat16, 2, 0.301), (torch.float64, 2, 0.3)],
    *[(torch.uint8, 2, 300), (torch.uint8, 0, 300), (torch.int64, 2, -1), (torch.int64, 2, 1.5)],
]
# These read memory that nothing has written, do not check their arguments, or draw differently for a tensor.
UNSAFE = ("empty", "resize", "as_strided", "quant", "fbgemm", "batch_norm", "unpool", "lu_", "ldl", "embedding")
UNSAFE += ("segment", "unsafe", "_loss", "storage", "reduce_ex", "bernoulli", "hook", "dlpack", "sym_")
UNTRACED = (bool, torch.dtype, type(NotImplemented))


class WithoutValues(TorchDispatchMode):
    """Like a trace, it gives no tensor's value to Python."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.bool:
            raise hc.TraceError
        return func(*args, **(kwargs or {}))


def outcome(function, call, x, n):
    torch.default_generator.manual_seed(0)
    try:
        return function(*[x.clone() if part is X else n if part is N else part for part in call])
    except Exception:
        return None


def traced(n):
    return Number(numbers.as_tensor(n, torch.device("cpu")), "n")


def calls_that_roll(function):
    for call in CALLS:
        for x in (torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int64)):
            if outcome(function, call, x, 1) is not None:
                with WithoutValues():
                    result = outcome(function, call, x, traced(1))
                if result is not None and not (call[0] is N and "Tensor." in resolve_name(function)):
                    yield call
                    break


@on_the_cpu
@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.full)])
def test_every_function_that_takes_it_gives_python_s_result(step):
    functions = [f for f in get_testing_overrides() if f.__name__ != "__get__" and resolve_name(f)]
    functions = sorted((f for f in functions if not any(part in f.__name__ for part in UNSAFE)), key=resolve_name)
    known = [f for f in functions if f.__name__.strip("_") in ("max", "mul", "div", "truediv", "lerp", "float_power")]
    compared, wrong = 0, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for function in {*functions[::step], *known}:
            for call in list(calls_that_roll(function)):
                for dtype, dims, n in OPERANDS:
                    x = torch.tensor([[0.011, 2.3], [44, 3]] if dims else 1.011 / 90).to(dtype)
                    expected, actual = outcome(function, call, x, n), outcome(function, call, x, traced(n))
                    if expected is None or actual is None or (isinstance(actual, UNTRACED) and actual == expected):
                        continue
                    compared += 1
                    try:
                        torch.testing.assert_close(actual, expected, equal_nan=True)
                    except (AssertionError, TypeError):
                        wrong.append((resolve_name(function), str(call), dtype, dims, n))
    assert compared > 500 and not wrong


@on_the_cpu
def test_every_overload_that_takes_an_int_for_a_tensor_is_known():
    kinds = {}
    for schema in torch._C._jit_get_all_schemas():
        name = schema.name.removeprefix("aten::")
        is_kernel = torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
        if is_kernel and not name.startswith("_") and (hasattr(torch, name) or hasattr(torch.Tensor, name)):
            for position, argument in enumerate(schema.arguments):
                if not argument.kwarg_only:
                    kinds.setdefault((name, position), set()).add(str(argument.type))
    both = {key for key, types in kinds.items() if {"int", "Tensor"} <= types}
    alike = {("narrow", 2), ("fake_quantize_per_tensor_affine", 2), ("quantize_per_tensor", 2)}
    assert ("max", 1) in both
    assert not {(name, position) for name, position in both - alike if position not in numbers.OPTIONS.get(name, ())}


def rolled(function, target, strict=True):
    function = hc.roll(function, strict=strict)
    return hc.compile(function) if target == "compiled" else hc.lowered()(function)


def peaks(x):
    total = x[0]
    for i in range(4):
        total = total + x.max(i % 2)[0] - torch.min(x, i % 2)[0]
    return total


@pytest.mark.parametrize("target", TARGETS)
def test_a_dim_from_the_index_keeps_the_loop_in_python(target):
    x = torch.randn(3, 3, device=DEVICE)
    with pytest.warns(UserWarning, match="an option of `max`") as caught:
        assert_same(rolled(peaks, target, strict=False)(x), peaks(x))
    assert len(caught) == 1


def test_an_operator_names_the_number_that_is_a_dim():
    x, state = torch.randn(3, 3, device=DEVICE), {"n": 0}

    def body(row):
        state["n"] += 1
        return row + x.max(state["n"] % 2)[0]

    with hc.lowered(), pytest.raises(hc.TraceError, match=r'(?s)`state\["n"\]`.*an option of `max`'):
        hc.map(body, torch.ones(12, 3, device=DEVICE))


def narrow_types(dt, pixels):
    ys, total = [], dt.expand(2).clone()
    for step in range(70_000, 70_003):
        total *= step - 69_999
        ys.append((dt * step, step * dt.expand(2), (dt + 9) / step, pixels / step))
    return ys, total


@pytest.mark.parametrize("target", TARGETS)
def test_a_narrow_tensor_does_not_round_the_index(target):
    args = torch.tensor(1e-3, dtype=torch.float16), torch.tensor([255, 7], dtype=torch.uint8)
    assert_same(rolled(narrow_types, target)(*[arg.to(DEVICE) for arg in args]), narrow_types(*args))


def powers(h, base):
    n = 1
    for i in range(5):
        n = n * base + 2 * i
        h = h + n % 7
    return h


def test_integer_arithmetic_makes_no_float64_and_still_sees_an_overflow():
    h = torch.ones(2, device=DEVICE)
    with lowerings() as seen:
        assert_same(rolled(powers, LOWERED)(h, 5000), powers(h, 5000))
    dtypes = {node.meta["spec"].dtype for node in all_nodes(seen[-1].record) if "spec" in node.meta}
    assert torch.int64 in dtypes and torch.float64 not in dtypes
    with pytest.raises(hc.HopCompatError, match="more than 62 bits"):
        rolled(powers, LOWERED)(h, 7000)
