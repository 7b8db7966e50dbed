"""What is measured, and which measurements make each ratio."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

WORKLOADS = ["cell", "mnist", "stack", "decode"]
SECTIONS = [*WORKLOADS, "first-call", "scaling", "checkpoints"]
TUNED = "hopcompat.compile"
CONTENDERS = {
    "cpu": ["python", "stock", "jax", "eager", "torch.compile", TUNED],
    "cuda": ["python", "stock", "jax", "eager", "torch.compile", TUNED],
    # Here the Python loop is unrolled into the lazy graph, and hopcompat traces the body on each call.
    "xla": ["stock", "eager", TUNED],
}


class Job(NamedTuple):
    workload: str
    contender: str
    device: str = "cpu"
    train: bool = False
    sizes: tuple[tuple[str, Any], ...] = ()


class Ratio(NamedTuple):
    """The first job's `field` over the second's. With four jobs, the first difference over the second."""

    section: str
    label: str
    field: str
    jobs: tuple[Job, ...]


def ratios(device: str) -> Iterator[Ratio]:
    def job(workload: str, contender: str = TUNED, train: bool = False, **sizes: Any) -> Job:
        return Job(workload, contender, device, train, tuple(sizes.items()))

    if device == "xla":
        pair = job("stack", "python", steps=48), job("stack", "eager", steps=48)
        yield Ratio("first-call", "first call on stack, unrolled over rolled", "first", pair)
        return
    pair = job("stack", "unrolled", steps=48), job("stack", steps=48)
    yield Ratio("first-call", "first call on stack, unrolled over rolled", "first", pair)
    yield Ratio("first-call", "the same, without Inductor's setup", "own", pair)
    pair = job("cell", "unrolled", steps=16), job("cell", steps=16)
    yield Ratio("first-call", "first call on cell at 16 steps, unrolled over rolled", "first", pair)
    yield Ratio("first-call", "time on cell at 16 steps, unrolled over rolled", "call", pair)
    pair = job("cell", steps=4096), job("cell", steps=16)
    yield Ratio("first-call", "first call on cell, 4,096 steps over 16", "first", pair)
    yield Ratio("first-call", "the same, without Inductor's setup", "own", pair)
    if device != "cpu":
        return
    four = tuple(job("rows", steps=steps, rows=rows) for rows in (10_000, 1_000) for steps in (60_000, 20_000))
    yield Ratio("scaling", "one more step, with a cache of 10,000 rows over 1,000", "call", four)
    for field, word in (("call", "time"), ("memory", "memory")):
        yield Ratio(
            "scaling", f"{word} of scan, 4,100 steps over 410", field, (job("cell", steps=4100), job("cell", steps=410))
        )
    for loop, contender, slots in (
        ("scan", "eager", None),
        ("scan", "eager", 8),
        ("while", "eager", 8),
        ("while", TUNED, 8),
    ):
        long, short = (job("wide", contender, True, steps=n, checkpoints=slots, loop=loop) for n in (1000, 100))
        label = f"memory in training, 1,000 steps over 100: {loop}, {contender}, checkpoints={slots}"
        yield Ratio("checkpoints", label, "memory", (long, short))


def groups(devices: Sequence[str], sections: Sequence[str]) -> Iterator[tuple[list[Job], bool]]:
    """Jobs whose figures are compared with one another, and whether their calls are timed."""
    for device in devices:
        for section in sections:
            for train in (False, True) if section in WORKLOADS else ():
                yield [Job(section, name, device, train) for name in CONTENDERS[device]], True
            if chosen := [ratio for ratio in ratios(device) if ratio.section == section]:
                jobs = dict.fromkeys(job for ratio in chosen for job in ratio.jobs)
                yield list(jobs), any(ratio.field == "call" for ratio in chosen)
