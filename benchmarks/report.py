"""Measurements as Markdown tables and as a plot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.plan import CONVOLUTIONS, OTHERS, OURS, SIX_LOOPS, TEN_LOOPS, WORKLOADS, Job, ratios

Results = dict[Job, dict[str, Any]]
NAMES = {
    "python": "Python loop",
    "layer": "nn.LSTM or nn.GRU",
    "stock": "stock scan, by hand",
    "jax": "JAX",
    "eager": "hopcompat, eager",
}
FIELDS = {
    "step": ("µs a step", 1e6),
    "two": ("µs a step, two threads", 1e6),
    "first": ("first call, s", 1.0),
    "memory": ("peak memory, MiB", 2.0**-20),
}
LSTMS = [name for name in WORKLOADS if name.startswith("lstm")]
# The label, the workloads, the field and the rival. Speeds are the rival's time over ours, and costs ours over its.
SPEEDS = [
    ("speed over JAX's, all workloads", WORKLOADS, "step", "jax"),
    ("speed over JAX's, the six recurrent loops", SIX_LOOPS, "step", "jax"),
    ("speed over JAX's, the ten loops from other fields", TEN_LOOPS, "step", "jax"),
    ("speed over nn.LSTM's", LSTMS, "step", "layer"),
    ("speed over the Python loop's", WORKLOADS, "step", "python"),
    ("speed over the Python loop's, two threads", WORKLOADS, "two", "python"),
    ("speed over the Python loop's, the three with convolutions", CONVOLUTIONS, "step", "python"),
    ("speed over the baseline's", OTHERS, "step", "baseline"),
]
COSTS = [
    ("first call of one more loop, time over JAX's", WORKLOADS, "first", "jax"),
    ("peak memory in training over the Python loop's", WORKLOADS, "memory", "python"),
]


def _label(job: Job) -> str:
    return f"{job.workload}, {'training' if job.train else 'inference'}"


def _ours(results: Results, device: str) -> list[Job]:
    return [job for job in results if (job.contender, job.device, job.alone) == (OURS, device, False)]


def _over_ours(results: Results, job: Job, field: str, rival: str) -> float:
    theirs, ours = (results.get(job._replace(contender=name), {}).get(field, np.nan) for name in (rival, OURS))
    return theirs / ours if ours and theirs else np.nan


def _markdown(rows: list[list[str]]) -> str:
    lines = (f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))
    return "\n".join(lines) if len(rows) > 1 else ""


def _number(value: float, digits: int = 1) -> str:
    return "-" if np.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.{digits}f}"


def _summary(results: Results, device: str) -> Iterator[list[str]]:
    yield [f"{device}: {OURS}", "geometric mean", "worst", "which is"]
    for row in SPEEDS + COSTS:
        label, workloads, field, rival = row
        jobs = [job for job in _ours(results, device) if job.workload in workloads and (job.train or field != "memory")]
        gains = {job: gain for job in jobs if not np.isnan(gain := _over_ours(results, job, field, rival))}
        if gains:
            worst, power = min(gains, key=gains.__getitem__), 1 if row in SPEEDS else -1
            yield [
                label,
                f"{geometric_mean(gains.values()) ** power:.2f}",
                f"{gains[worst] ** power:.2f}",
                _label(worst),
            ]
    for ratio in ratios(device):
        values = [results.get(job, {}).get(ratio.field) for job in ratio.jobs]
        if None not in values:
            above, below = values if len(values) == 2 else (values[0] - values[1], values[2] - values[3])
            yield [ratio.label, f"{above / below:.2f}", "", ""]


def _contenders(results: Results, device: str, field: str) -> list[str]:
    jobs = [job for job, result in results.items() if job.device == device and not job.alone and field in result]
    return list(dict.fromkeys(job.contender for job in jobs))


def _speeds(results: Results, device: str) -> Iterator[list[str]]:
    rivals = [name for name in _contenders(results, device, "step") if name != OURS]
    yield [f"{device}: speed of {OURS} over", *(NAMES.get(name, name) for name in rivals)]
    for job in _ours(results, device):
        yield [_label(job), *(_number(_over_ours(results, job, "step", name), 2) for name in rivals)]


def _figures(results: Results, device: str, field: str) -> Iterator[list[str]]:
    (title, scale), names = FIELDS[field], _contenders(results, device, field)
    yield [f"{device}: {title}", *(NAMES.get(name, name) for name in names)]
    for job in _ours(results, device) if names else ():
        row = [results.get(job._replace(contender=name), {}) for name in names]
        yield [_label(job), *("fails" if "error" in r else _number(r.get(field, np.nan) * scale) for r in row)]


def tables(results: Results) -> str:
    parts = [", ".join(sorted({result["version"] for result in results.values() if "version" in result}))]
    for device in dict.fromkeys(job.device for job in results):
        contents = [_summary(results, device), _speeds(results, device)]
        parts += [_markdown(list(rows)) for rows in contents + [_figures(results, device, field) for field in FIELDS]]
    parts += [f"{job}: {result['error']}" for job, result in results.items() if "error" in result]
    return "\n\n".join(filter(None, parts))


def disagreements(results: Results) -> list[str]:
    """Each result against the first of the same workload: a sample of the output, and the gradient's norm."""
    first: dict[Any, dict[str, Any]] = {}
    wrong = []
    for job, result in results.items():
        if "error" in result:
            wrong.append(f"{job} failed.")
            continue
        expected = first.setdefault((job.workload, job.train, job.sizes), result)
        close = np.allclose(result["sample"], expected["sample"], rtol=1e-3, atol=1e-3)
        if not close or not np.isclose(result["gradient"], expected["gradient"], rtol=1e-3):
            wrong.append(f"{job} disagrees: gradient norm {result['gradient']:.6g}, not {expected['gradient']:.6g}.")
    return wrong


def plot(results: Results, path: Path, rivals: Sequence[str] = ("jax", "python", "layer")) -> None:
    import matplotlib.pyplot as plt

    device = next(job.device for job in results)
    figure, panels = plt.subplots(1, 2, sharex=True, sharey=True, figsize=(10, 7), layout="constrained")
    for train, axes in enumerate(panels):
        jobs = [job for job in reversed(_ours(results, device)) if job.train == train]
        for rival, marker in zip(rivals, "osd"):
            speeds = [_over_ours(results, job, "step", rival) for job in jobs]
            axes.plot(speeds, [job.workload for job in jobs], marker, label=f"over {NAMES[rival]}")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel=f"speed of {OURS}", title="training" if train else "inference")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=3, loc="outside upper center")
    figure.savefig(path, dpi=110)
