"""Measurements as Markdown tables and as a plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.plan import CONTENDERS, TUNED, WORKLOADS, Job, ratios

Results = dict[Job, dict[str, Any]]
NAMES = {"python": "Python loop", "stock": "stock scan, by hand", "jax": "JAX", "eager": "hopcompat, eager"}
FIELDS = {"step": ("µs a step", 1e6), "first": ("first call, s", 1.0), "memory": ("peak memory, MiB", 2.0**-20)}


def _rows(results: Results, device: str) -> list[tuple[str, list[dict[str, Any]]]]:
    rows = []
    for workload in WORKLOADS:
        for train in (False, True):
            row = [results.get(Job(workload, name, device, train)) for name in CONTENDERS[device]]
            if all(row):
                rows.append((f"{workload}, {'training' if train else 'inference'}", row))
    return rows  # type: ignore[return-value]


def _markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _number(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _speedups(results: Results, device: str) -> list[list[str]]:
    names = CONTENDERS[device]
    pairs = [(TUNED, "python"), (TUNED, "stock"), (TUNED, "jax"), ("eager", "python")]
    pairs = [pair for pair in pairs if pair[1] in names]
    rows = [[f"{device}: speed", *(f"{NAMES.get(ours, ours)} over {NAMES[other]}" for ours, other in pairs)]]
    for label, row in _rows(results, device):
        steps = {name: result.get("step", np.nan) for name, result in zip(names, row)}
        rows.append([label, *(f"{steps[other] / steps[ours]:.2f}" for ours, other in pairs)])
    return rows


def tables(results: Results) -> str:
    parts = ["torch " + ", ".join(sorted({result["torch"] for result in results.values() if "torch" in result}))]
    for device in dict.fromkeys(job.device for job in results):
        for field, (title, scale) in FIELDS.items() if _rows(results, device) else ():
            rows = [[f"{device}: {title}", *(NAMES.get(name, name) for name in CONTENDERS[device])]]
            for label, row in _rows(results, device):
                rows.append([label, *("fails" if "error" in r else _number(r[field] * scale) for r in row)])
            parts.append(_markdown(rows))
        parts += [_markdown(_speedups(results, device))] * bool(_rows(results, device))
        rows = [[f"{device}: ratio", ""]]
        for ratio in ratios(device):
            values = [results.get(job, {}).get(ratio.field) for job in ratio.jobs]
            if None not in values:
                above, below = values if len(values) == 2 else (values[0] - values[1], values[2] - values[3])
                rows.append([ratio.label, f"{above / below:.2f}"])
        parts += [_markdown(rows)] * (len(rows) > 1)
    return "\n\n".join(parts + [f"{job}: {result['error']}" for job, result in results.items() if "error" in result])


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


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    devices = [device for device in ("cpu", "cuda") if _rows(results, device)]
    figure, panels = plt.subplots(len(devices), squeeze=False, figsize=(11, 3.4 * len(devices)), layout="constrained")
    for device, (axes,) in zip(devices, panels):
        rows, names = _rows(results, device), CONTENDERS[device]
        for column in range(1, len(names)):
            speeds = [row[0]["step"] / row[column].get("step", np.nan) for _, row in rows]
            positions = np.arange(len(rows)) + (column - len(names) / 2) * 0.16
            axes.bar(positions, np.subtract(speeds, 1), 0.15, bottom=1, label=NAMES.get(names[column], names[column]))
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(rows)), [label.replace(", ", "\n") for label, _ in rows])
        axes.set(yscale="log", ylabel=f"{device}: speed over the Python loop's")
        axes.yaxis.set_major_formatter("{x:g}")
    panels[0][0].legend(ncols=5, fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1))
    figure.savefig(path, dpi=110)
