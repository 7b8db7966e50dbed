"""Starts the processes of a group of jobs. Rivals are timed in turns, so a change of the machine's pace hits all."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.plan import OURS, Job

_ROUNDS = 3  # at least
_WITH_TWO_THREADS = ("python", OURS)
_CORES_BESIDE_A_GPU = 4  # JAX and autograd launch from threads of their own.


class Worker:
    """Talks to `benchmarks.worker`."""

    def __init__(self, job: Job, options: Namespace, stack: contextlib.ExitStack) -> None:
        self._timeout = options.timeout
        cache = stack.enter_context(tempfile.TemporaryDirectory())  # a cold one

        environment = {
            **os.environ,
            "HOPCOMPAT_CACHE_DIR": cache,
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "TMPDIR": cache,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TRITON_CACHE_DIR": cache,
            "NVIDIA_TF32_OVERRIDE": "0",
            "JAX_PLATFORMS": "cuda" if job.device == "cuda" else "cpu",
            "JAX_DEFAULT_MATMUL_PRECISION": "highest",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PJRT_DEVICE": os.environ.get("PJRT_DEVICE", "CPU"),
        }
        # Python looks in the working directory first. It gets these benchmarks, and the hopcompat to be measured.
        root = Path(__file__).resolve().parent.parent
        for name in ("benchmarks", "examples", "hopcompat"):
            is_other = name == "hopcompat" and job.contender == "baseline"
            Path(cache, name).symlink_to((options.baseline.resolve() if is_other else root) / name)
        python = os.path.abspath(options.xla_python) if job.device == "xla" else sys.executable
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        process = subprocess.Popen([python, "-m", "benchmarks.worker"], cwd=cache, env=environment, **pipes)
        self._process: Any = stack.enter_context(process)
        stack.callback(process.kill)

    def ask(self, request: str, job: Job, cores: list[int]) -> dict[str, Any]:
        alarm = threading.Timer(self._timeout, self._process.kill)
        alarm.start()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([request, job, cores]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        alarm.cancel()
        return json.loads(answer) if answer else {"error": f"killed, or not done in {self._timeout} s"}


def measure(group: list[Job], timed: bool, options: Namespace) -> dict[Job, dict[str, Any]]:
    cores = sorted(os.sched_getaffinity(0))
    results: dict[Job, dict[str, Any]] = {job: {} for job in group}
    processes = _grouped(group, _process)
    free: queue.Queue[int] = queue.Queue()
    for core in cores[:: max(1, len(cores) // options.jobs)][: options.jobs]:
        free.put(core)

    def ask(request: str, job: Job, cores: list[int]) -> None:
        if "error" not in results[job]:
            results[job].update(workers[job].ask(request, job, cores))

    def start(jobs: list[Job]) -> None:
        core = free.get()
        for job in jobs:
            ask("first", job, [core])
            print(results[job].get("error", "ready"), *job[:4], file=sys.stderr, flush=True)
        free.put(core)

    def time_in_turns(jobs: list[Job], cores: list[int]) -> None:
        rounds, end = 0, time.perf_counter() + options.seconds * len(jobs)
        while rounds < _ROUNDS or time.perf_counter() < end:
            rounds += 1
            for job in jobs:
                ask("time", job, cores)
        print("timed", jobs[0].workload, jobs[0].train, f"on {len(cores)}", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        workers = {job: worker for jobs in processes for worker in [Worker(jobs[0], options, stack)] for job in jobs}
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(start, reversed(processes)))  # The slowest compilers come last.
        contests = _grouped(group, lambda job: job.alone or (job.workload, job.train)) if timed else []
        for rivals in contests:
            time_in_turns(rivals, cores[: _CORES_BESIDE_A_GPU if group[0].device == "cuda" else 1])
        has_two = len(cores) > 1 and not options.one_thread and group[0].device == "cpu" and not group[0].alone
        for rivals in contests if has_two else ():
            time_in_turns([job for job in rivals if job.contender in _WITH_TWO_THREADS], cores[:2])
        for job in group:  # Last, for it changes how a process allocates.
            ask("memory", job, cores[:1])
    return results


def _process(job: Job) -> Hashable:
    """Jobs for which this is equal share a process. Compiling for a GPU is slow, so there it is spread."""
    if job.alone:
        return job
    return (job.contender, job.workload) if job.device == "cuda" and job.contender in (OURS, "jax") else job.contender


def _grouped(jobs: list[Job], key: Callable[[Job], Hashable]) -> list[list[Job]]:
    return [[job for job in jobs if key(job) == wanted] for wanted in dict.fromkeys(map(key, jobs))]
