"""Starts a process for each job of a group. They are timed in turns, so a change of the machine's pace hits all."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.plan import Job

_ROUNDS = 3  # at least


class Worker:
    """Talks to `benchmarks.worker`. After an error it answers nothing more."""

    def __init__(self, job: Job, options: Namespace, stack: contextlib.ExitStack) -> None:
        self.job, self.result, self._timeout = job, dict[str, Any](), options.timeout
        cache = stack.enter_context(tempfile.TemporaryDirectory())  # a cold one
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        environment = {
            **os.environ,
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
        python = options.xla_python if job.device == "xla" else sys.executable
        command = [python, "-m", "benchmarks.worker", json.dumps({**job._asdict(), "sizes": dict(job.sizes)})]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process: Any = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        stack.callback(self._process.kill)

    def ask(self, request: str, core: int) -> None:
        if "error" in self.result:
            return
        alarm = threading.Timer(self._timeout, self._process.kill)
        alarm.start()
        print(request, core, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        alarm.cancel()
        if answer:
            self.result.update(json.loads(answer))
            return
        self._errors.seek(0)
        reasons = [line.strip()[:200] for line in self._errors if "Error" in line]
        self.result = {"error": reasons[-1] if reasons else f"killed, or not done in {self._timeout} s"}


def measure(group: list[Job], timed: bool, options: Namespace) -> dict[Job, dict[str, Any]]:
    cores = sorted(os.sched_getaffinity(0))
    cores = cores[:: max(1, len(cores) // options.jobs)][: options.jobs]
    with contextlib.ExitStack() as stack:
        workers = [Worker(job, options, stack) for job in group]
        free = list(cores)

        def start(worker: Worker) -> None:
            core = free.pop()
            worker.ask("first", core)
            free.append(core)

        with ThreadPoolExecutor(len(cores)) as pool:
            list(pool.map(start, workers))
        rounds, end = 0, time.perf_counter() + options.seconds * len(workers)
        while timed and (rounds < _ROUNDS or time.perf_counter() < end):
            rounds += 1
            for worker in workers:
                worker.ask("time", cores[0])
        for worker in workers:
            worker.ask("memory", cores[0])
            print(worker.result.get("error", "done"), worker.job, file=sys.stderr, flush=True)
        return {worker.job: worker.result for worker in workers}
