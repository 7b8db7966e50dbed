"""Runs every contender on every workload, checks that they agree, and prints the tables. Needs Linux."""

from __future__ import annotations

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.plan import SECTIONS, Job, jobs


def measure(job: Job, cores: queue.Queue[int], options: argparse.Namespace) -> dict[str, Any]:
    core = cores.get()
    request = {**job._asdict(), "sizes": dict(job.sizes), "core": core, "seconds": options.seconds}
    python = options.xla_python if job.device == "xla" else sys.executable
    try:
        with tempfile.TemporaryDirectory() as cache:  # a cold one
            environment = {
                **os.environ,
                "TORCHINDUCTOR_CACHE_DIR": cache,
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                "TRITON_CACHE_DIR": cache,
                "NVIDIA_TF32_OVERRIDE": "0",
                "JAX_PLATFORMS": "cuda" if job.device == "cuda" else "cpu",
                "JAX_DEFAULT_MATMUL_PRECISION": "highest",
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
                "PJRT_DEVICE": os.environ.get("PJRT_DEVICE", "CPU"),
            }
            command = [python, "-m", "benchmarks.worker", json.dumps(request)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"not done in {options.timeout} s"}
    finally:
        cores.put(core)
    print("done" if done.returncode == 0 else "failed", job, file=sys.stderr, flush=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        return {"error": next((line for line in reversed(lines) if "Error" in line), lines[-1] if lines else "")[:200]}
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--devices", nargs="+", choices=["cpu", "cuda", "xla"], default=["cpu"])
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--xla-python", default=sys.executable, help="an interpreter that has torch_xla")
    parser.add_argument("--jobs", type=int, default=1, help="contenders to run at once, each on its own core")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each")
    parser.add_argument("--timeout", type=int, default=600)
    parser.add_argument("--plot", type=Path, help="draw the plot into this file")
    parser.add_argument("--json", type=Path, help="write the measurements into this file")
    options = parser.parse_args()

    available = sorted(os.sched_getaffinity(0))
    cores: queue.Queue[int] = queue.Queue()
    for core in available[:: max(1, len(available) // options.jobs)][: options.jobs]:
        cores.put(core)
    planned = jobs(options.devices, options.only)
    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(planned, pool.map(lambda job: measure(job, cores, options), planned)))
    if options.json:
        options.json.write_text(json.dumps([[job, result] for job, result in results.items()]))
    print(report.tables(results))
    if options.plot:
        report.plot(results, options.plot)
    wrong = report.disagreements(results)
    print("\n".join(wrong) or "All results agree.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
