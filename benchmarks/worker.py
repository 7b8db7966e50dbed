"""Measures one contender on one workload, in a process of its own, on one core. Answers requests in JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import hopcompat as hc
from benchmarks.workloads import WORKLOADS

TURN = 0.1  # seconds


def contender(name: str, model: Any, device: str) -> Callable[[Any], Any]:
    if name == "stock" and device == "xla":
        from torch_xla.experimental.scan import scan

        steps: dict[None, Any] = {}  # It traces once only if it is given the same function on each call.
        return partial(model.stock, lambda step, *args: scan(steps.setdefault(None, step), *args, is_fn_pure=True))
    if name == "stock":
        from torch._higher_order_ops.scan import scan

        return torch.compile(partial(model.stock, scan), fullgraph=True)
    if name in ("python", "eager"):
        return model.python if name == "python" else model.rolled
    if name == "unrolled":
        return torch.compile(model.python)
    return {"torch.compile": torch.compile, "hopcompat.compile": hc.compile}[name](model.rolled, fullgraph=True)


def prepare(name: str, model: Any, device: str, train: bool) -> Callable[[], tuple[Any, Any]]:
    if name == "jax":
        from benchmarks import with_jax

        return with_jax.prepare(model, train)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    if device == "xla":
        import torch_xla

        wait = partial(torch_xla.sync, wait=True)
    function = contender(name, model.to(device), device)
    parameters = list(model.parameters())
    wait()

    def call() -> tuple[Any, Any]:
        with torch.set_grad_enabled(train):
            output = function(model.data)
            gradients = torch.autograd.grad(output.square().mean(), parameters) if train else []
        wait()
        if device == "xla":  # `sync` does not wait for what the openxla back end has started.
            output.cpu(), [gradient.cpu() for gradient in gradients[:1]]
        return output.detach(), gradients

    return call


def peak_bytes(call: Callable[[], Any], on_gpu: bool) -> float:
    """How far one call raises the memory in use: the resident set on the host, torch's allocations on a GPU."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    try:
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(-3, 4096)  # From here on, what is freed goes back to the system at once.
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        call()
        return status("VmHWM") - before
    except (OSError, IndexError):
        return float("nan")


def numbers(value: Any) -> np.ndarray:
    return np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value, dtype=np.float64).ravel()


def pin(core: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})


class Measurement:
    """Each method answers the request of its name."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._best = job, float("inf")

    def first(self) -> dict[str, Any]:
        job = self._job
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._model = WORKLOADS[job["workload"]](**job["sizes"])
        self._call = prepare(job["contender"], self._model, job["device"], job["train"])
        start = time.perf_counter()
        if job["device"] != "xla" and job["contender"] not in ("python", "eager", "jax"):
            # With a cold cache, Inductor first probes the compiler and precompiles its headers, whatever the model.
            compiler = hc.compile if job["contender"] == "hopcompat.compile" else torch.compile
            compiler(lambda x: x.sin() + 1)(torch.ones(64, device=job["device"]))
        setup = time.perf_counter() - start
        output, gradients = self._call()
        first = time.perf_counter() - start
        if job["contender"] == "jax":
            import jax

            gradients = jax.tree.leaves(gradients)
        sample = numbers(output)
        return {
            "first": first,
            "own": first - setup,
            "sample": sample[:: max(1, len(sample) // 499)].tolist(),
            "gradient": float(np.sqrt(sum(np.square(numbers(leaf)).sum() for leaf in pytree.tree_leaves(gradients)))),
            "torch": torch.__version__,
        }

    def time(self) -> dict[str, Any]:
        end = time.perf_counter() + TURN
        while (start := time.perf_counter()) < end:
            self._call()
            self._best = min(self._best, time.perf_counter() - start)
        return {"call": self._best, "step": self._best / self._model.steps}

    def memory(self) -> dict[str, Any]:
        on_gpu = self._job["device"] == "cuda"
        return {
            "memory": float("nan") if on_gpu and self._job["contender"] == "jax" else peak_bytes(self._call, on_gpu)
        }


if __name__ == "__main__":
    measurement, answers = Measurement(json.loads(sys.argv[1])), sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for line in sys.stdin:
            request, core = line.split()
            pin(int(core))
            print(json.dumps(getattr(measurement, request)()), file=answers, flush=True)
