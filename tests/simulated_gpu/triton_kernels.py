"""Inductor's Triton kernels run in Triton's interpreter, on the simulated device's own memory."""

import ctypes
import math
import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter

from simulated_gpu import native

SAME_IN_NUMPY = """
    ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p log2 nextafter signbit sin sinh
    sqrt tan tanh trunc
"""
LIBDEVICE = {
    **{name: getattr(np, name) for name in SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
    "finitef": np.isfinite,
    "fma": lambda a, b, c: a * b + c,
    "isfinited": np.isfinite,
    "lgamma": lambda x: torch.lgamma(torch.tensor(x, device="cpu")).numpy(),
    "llrint": np.rint,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}

lock = threading.Lock()  # The interpreter has one position in the grid for all threads.
captured = []  # The graphs point to these functions.


class Pointer:
    """A launch holds a tensor's address, and does not keep the tensor alive."""

    def __init__(self, tensor):
        if not tensor.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        assert tensor.device.index == torch.cuda.current_device(), "a kernel runs on another GPU than its tensor's"
        self.dtype, self.address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self):
        return self.address


def launch(function, *args, grid, warmup, **kwargs):
    args = [Pointer(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]

    def kernel():
        with lock, np.errstate(all="ignore"):
            interpreter.GridExecutor(function.rewrite(), function.arg_names, grid)(*args, **kwargs)

    if torch.cuda.is_current_stream_capturing():
        captured.append(ctypes.CFUNCTYPE(None)(kernel))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        native.load_runtime().simulated_launch_callback(stream, captured[-1])
    else:
        native.counts().launches += 1
        native.counts().kernels += 1
        kernel()


def on_interpreted_tensors(function):
    def call(*args, **_):
        tensors = [arg for arg in args if isinstance(arg, tl.tensor)]
        values = [arg.handle.data if isinstance(arg, tl.tensor) else getattr(arg, "value", arg) for arg in args]
        data = np.asarray(function(*values))
        dtype = tl.int1 if data.dtype == bool else tensors[0].dtype
        data = data.astype(bool if dtype == tl.int1 else tensors[0].handle.data.dtype)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        return tl.tensor(interpreter.TensorHandle(data, dtype), kind)

    return call


def install():
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=torch.cuda.current_device,
        get_active_torch_device=lambda: torch.device("cuda"),
    )
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = lambda: None
    interpreter.InterpretedFunction.run = launch
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)  # Nothing is copied.
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, on_interpreted_tensors(function))

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        """Triton would patch and restore its language for every call, which takes longer than most kernels."""
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        """With NumPy 2.4, Triton 3.6 cannot take `range(n)` of an argument."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index
