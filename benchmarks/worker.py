"""Measures one contender, in a process of its own, on the cores that it is told. Answers requests in JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import hopcompat as hc
from benchmarks.fields import FIELDS
from benchmarks.plan import Job
from benchmarks.recurrent import RECURRENT, Recurrent
from benchmarks.rolled import PYTHON_LOOPS
from benchmarks.transforms import TRANSFORMED
from benchmarks.workloads import WORKLOADS

TURN = 0.05  # seconds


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
    if name == "layer":
        layer = model.layer()
        layer.flatten_parameters()  # cuDNN would otherwise copy them on each call.
        return lambda xs: layer(xs)[0]
    if name == "roll":
        return hc.compile(hc.roll(model.python, strict=True))
    if name == "unrolled":
        return torch.compile(model.python)
    return (torch.compile if name == "torch.compile" else hc.compile)(model.rolled, fullgraph=True)


def prepare(name: str, model: Any, device: str, train: bool) -> Callable[[], tuple[Any, Any]]:
    if name == "jax":
        from benchmarks import fields_jax, recurrent_jax, transforms_jax, with_jax

        if isinstance(model, tuple(TRANSFORMED.values())):
            return transforms_jax.prepare(model, train)
        if isinstance(model, Recurrent):
            return recurrent_jax.prepare(model, train, (recurrent_jax.STEPS | fields_jax.STEPS)[type(model).__name__])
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


def pin(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
    torch.set_num_threads(len(cores))


def build(job: Job) -> Any:
    torch.manual_seed(0)
    if job.workload in RECURRENT | FIELDS:
        kind, sizes = (RECURRENT | FIELDS)[job.workload]
        return kind(*sizes)
    return (WORKLOADS | TRANSFORMED | PYTHON_LOOPS)[job.workload](**dict(job.sizes))


class WarmUp(Recurrent):
    """The first loop of a shared process. It pays for imports and for starting the compiler."""

    def step(self, h: torch.Tensor, x: torch.Tensor) -> Any:
        return (h + x).sin(), h


@cache
def warm_up(name: str, device: str) -> None:
    if name == "jax":
        import jax

        jax.jit(jax.grad(lambda xs: jax.lax.scan(lambda h, x: (jax.numpy.sin(h + x), h), 0.0, xs)[0]))(np.ones(3))
    elif name not in ("layer", "stock") and device != "xla":
        model = WarmUp(3, 2, 2, 2).to(device)
        contender(name, model, device)(model.data.requires_grad_()).sum().backward()


class Measurement:
    """Each method answers the request of its name."""

    def __init__(self, job: Job) -> None:
        self._job, self._best = job, dict[int, float]()

    def first(self) -> dict[str, Any]:
        job = self._job
        if not job.alone:
            warm_up(job.contender, job.device)
        self._model = build(job)
        self._call = prepare(job.contender, self._model, job.device, job.train)
        start = time.perf_counter()
        output, gradients = self._call()
        first = time.perf_counter() - start
        version = f"torch {torch.__version__}"
        if job.contender == "jax":
            import jax

            gradients, version = jax.tree.leaves(gradients), f"JAX {jax.__version__}"
        sample = numbers(output)
        return {
            "first": first,
            "sample": sample[:: max(1, len(sample) // 499)].tolist(),
            "gradient": float(np.sqrt(sum(np.square(numbers(leaf)).sum() for leaf in pytree.tree_leaves(gradients)))),
            "version": version,
        }

    def time(self) -> dict[str, Any]:
        threads, end = torch.get_num_threads(), time.perf_counter() + TURN
        while (start := time.perf_counter()) < end:
            self._call()
            self._best[threads] = best = min(self._best.get(threads, np.inf), time.perf_counter() - start)
        step = best / self._model.steps
        return {"two": step} if threads > 1 and self._job.device == "cpu" else {"call": best, "step": step}

    def memory(self) -> dict[str, Any]:
        on_gpu = self._job.device == "cuda"
        return {"memory": float("nan") if on_gpu and self._job.contender == "jax" else peak_bytes(self._call, on_gpu)}


def serve() -> None:
    torch._dynamo.config.recompile_limit = 64  # The workloads share the code of `rolled`.
    measurements, answers = dict[str, Measurement](), sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for line in sys.stdin:
            request, fields, cores = json.loads(line)
            pin(cores)
            try:
                answer = getattr(measurements.setdefault(str(fields), Measurement(Job(*fields))), request)()
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
