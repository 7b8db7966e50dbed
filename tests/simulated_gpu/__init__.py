"""Two GPUs that compute on the CPU. Import this before a CUDA build of torch, or run `pytest -p simulated_gpu`.

`torch.cuda`, the caching allocator, the choice of kernels, autograd's threads and `CUDAGraph` are torch's own. Memory
is the host's, each CUDA kernel is the CPU's, mixed devices raise, and Triton's kernels run in its interpreter.

It shows no timing, races, device-side assertions or CUDA's rounding, and nothing of the real cuDNN, cuBLAS, Triton
launcher or autotuning. The interpreter is slow and has no bfloat16 arithmetic. A child process does not inherit it.
"""

import os
import sys

from simulated_gpu import native
from simulated_gpu.native import counting

__all__ = ["counting"]

assert "torch" not in sys.modules, "import simulated_gpu before torch"
os.environ.update(TRITON_INTERPRET="1", TRITON_DEFAULT_FP_FUSION="1", TORCHINDUCTOR_COMPILE_THREADS="1")
native.load_runtime()

from simulated_gpu import cuda_operators, triton_kernels  # noqa: E402  They import torch.

native.replace_kernels()
cuda_operators.register()
triton_kernels.install()
