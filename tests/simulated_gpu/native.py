"""Builds and loads the simulator's two libraries, and reads their counters."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
CUDA = TORCH.parent / "nvidia" / "cu13"  # the headers in torch's own wheels, with those of nvidia-cuda-crt
BUILT = Path(sys.prefix, "simulated_gpu")

# Operators whose CUDA kernels only handle memory or metadata, and so stay
KEPT = re.compile(
    r"empty|resize_|set_|as_strided|view|_reshape_alias|unfold$|is_|record_stream|_efficientzero|_fused_sdp_choice"
    r"|_pin|_use_cudnn|sym_"
)


class Counts(ctypes.Structure):
    """`launches` are the host's, and `kernels` are all that ran, those inside a graph too."""

    _fields_ = tuple((name, ctypes.c_long) for name in ("launches", "syncs", "replays", "kernels", "graphs"))


def library(name, *flags):
    sources = b"".join(path.read_bytes() for path in (HERE / f"{name}.cpp", HERE / "runtime.h"))
    key = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    path = BUILT / f"{name}-{key}.so"
    BUILT.mkdir(exist_ok=True)
    with open(BUILT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers start together.
        if not path.exists():
            command = ["g++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{CUDA}/include", HERE / f"{name}.cpp"]
            subprocess.run([*command, "-o", BUILT / "unfinished", *flags], check=True)
            (BUILT / "unfinished").rename(path)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@functools.cache
def load_runtime():
    """Loaded before torch, its functions take the place of the CUDA runtime's and the driver's."""
    return library("runtime", "-Wl,-soname,libcuda.so.1")


def counts():
    return Counts.in_dll(load_runtime(), "simulated_counts")


@contextlib.contextmanager
def counting():
    """Yields counts that afterwards hold what the block added. `graphs` is how many more are alive."""
    before, added = Counts.from_buffer_copy(counts()), Counts()
    yield added
    for name, _ in Counts._fields_:
        setattr(added, name, getattr(counts(), name) - getattr(before, name))


def replace_kernels():
    import torch

    has = torch._C._dispatch_has_kernel_for_dispatch_key
    kernels = library("kernels", f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        is_on_both = has(qualified, "CUDA") and (has(qualified, "CPU") or has(qualified, "CompositeExplicitAutograd"))
        chooses_device = name in ("copy_", "convolution", "convolution_backward")
        if namespace == "aten" and (chooses_device or (is_on_both and not KEPT.match(name))):
            kernels.simulated_replace(name.encode())
