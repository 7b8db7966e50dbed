"""What is measured, and which measurements make each ratio."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.fields import FIELDS
from benchmarks.recurrent import RECURRENT

LARGE = "lstm-1024"
SIX_LOOPS = [name for name in RECURRENT if name != LARGE]
CONVOLUTIONS = ["conv-gru", "mnist", "stack"]
OTHERS = ["cell", "mnist", "stack", "decode"]
TEN_LOOPS = list(FIELDS)
WORKLOADS = [*SIX_LOOPS, LARGE, *TEN_LOOPS, *OTHERS]
SECTIONS = [*WORKLOADS, "short", "cold", "overheads", "first-call", "scaling", "checkpoints", "transforms", "roll"]
DEFAULT_SECTIONS = [*WORKLOADS, "short", "cold"]

MODES = ("inference", "training")
OURS = "hopcompat.compile"
USUAL = ["python", "layer", "jax", OURS]
OPTIONAL = ["eager", "torch.compile", "stock"]
# Here the Python loop is unrolled into the lazy graph, and eager hopcompat traces the body on each call.
ON_XLA = ["stock", "eager", OURS]


class Job(NamedTuple):
    workload: str
    contender: str
    device: str = "cpu"
    train: bool = False
    sizes: tuple[tuple[str, Any], ...] = ()
    alone: bool = False  # in a fresh process; the other jobs of a contender share one, which has compiled a loop


class Ratio(NamedTuple):
    """The first job's `field` over the second's. With four jobs, the first difference over the second."""

    section: str
    label: str
    field: str
    jobs: tuple[Job, ...]


def ratios(device: str) -> Iterator[Ratio]:
    def job(workload: str, contender: str = OURS, train: bool = False, **sizes: Any) -> Job:
        return Job(workload, contender, device, train, tuple(sizes.items()), alone=True)

    if device == "xla":
        pair = job("stack", "python", steps=48), job("stack", "eager", steps=48)
        yield Ratio("first-call", "first call on stack, unrolled over rolled", "first", pair)
        return
    for name, contender in ("scan", OURS), ("roll", "roll"):
        pair = job("three-steps", contender), job("three-steps", "python")
        yield Ratio("short", f"three steps of a GRU cell of width 8 by `{name}`, time over Python's", "call", pair)
    pair = job("newton", "roll"), job("newton", "python")
    yield Ratio("short", "seven trips of Newton's method as a rolled `while`, time over Python's", "call", pair)
    pair = job("no-loop", "roll"), job("no-loop", "python")
    yield Ratio("short", "a rolled model with no loop, time over its own", "call", pair)
    pair = job("lstm-64", "torch.compile", True), job("lstm-64", OURS, True)
    yield Ratio(
        "cold", "first training call in a fresh process with empty caches, torch.compile's over ours", "first", pair
    )
    for train, word in enumerate(MODES):
        pair = job("cell", train=bool(train), momentum=None), job("cell", train=bool(train))
        yield Ratio("overheads", f"time on cell, momentum=None over the default, {word}", "call", pair)
    pair = job("cell", steps=2), job("cell", "baseline", steps=2)
    yield Ratio("overheads", "time on cell at 2 steps, over the baseline's", "call", pair)
    pair = job("stack", "unrolled", steps=48), job("stack", steps=48)
    yield Ratio("first-call", "first call on stack, unrolled over rolled", "first", pair)
    pair = job("cell", "unrolled", steps=16), job("cell", steps=16)
    yield Ratio("first-call", "first call on cell at 16 steps, unrolled over rolled", "first", pair)
    yield Ratio("first-call", "time on cell at 16 steps, unrolled over rolled", "call", pair)
    pair = job("cell", steps=4096), job("cell", steps=16)
    yield Ratio("first-call", "first call on cell, 4,096 steps over 16", "first", pair)
    for name, what in (("per-sample", "per-sample gradients of a GRU"), ("solver", "a batched while_loop solver")):
        yield Ratio("transforms", f"{what}, speed over JAX's", "call", (job(name, "jax"), job(name)))
    for how, what in (("forward", "jvp of grad"), ("backward", "two backwards")):
        pair = job("curvature", how=how), job("curvature", how="gradient")
        yield Ratio("transforms", f"Hessian-vector product by {what}, time over one gradient's", "call", pair)
    pair = job("curvature", "jax", how="forward"), job("curvature", "jax", how="gradient")
    yield Ratio("transforms", "the same in JAX, by jvp of grad", "call", pair)
    for name, (train, word) in itertools.product(("tagger", "filler", "lstm-64", "lstm-192"), enumerate(MODES)):
        pair = job(name, "roll", bool(train)), job(name, OURS, bool(train))
        yield Ratio("roll", f"time of a rolled Python loop over the hand-written scan's, {name}, {word}", "call", pair)
    pair = job("tagger", "roll", True, steps=4096), job("tagger", "roll", True, steps=16)
    yield Ratio("roll", "first training call of the rolled tagger, 4,096 steps over 16", "first", pair)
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
        ("while", OURS, 8),
    ):
        long, short = (job("wide", contender, True, steps=n, checkpoints=slots, loop=loop) for n in (1000, 100))
        label = f"memory in training, 1,000 steps over 100: {loop}, {contender}, checkpoints={slots}"
        yield Ratio("checkpoints", label, "memory", (long, short))


def takes_part(contender: str, workload: str) -> bool:
    if contender == "layer":
        return workload.startswith(("lstm", "gru"))
    return workload in OTHERS or contender not in ("stock", "baseline")


def groups(devices: Sequence[str], sections: Sequence[str], more: Sequence[str]) -> Iterator[tuple[list[Job], bool]]:
    """Jobs whose processes live at the same time, and whether their calls are timed."""
    for device in devices:
        contenders = ON_XLA if device == "xla" else [*USUAL, *more]
        names = [name for name in WORKLOADS if name in sections]
        jobs = [Job(name, who, device, train) for name in names for train in (False, True) for who in contenders]
        if jobs:
            yield [job for job in jobs if takes_part(job.contender, job.workload)], True
        possible = [r for r in ratios(device) if "baseline" in more or r.jobs[-1].contender != "baseline"]
        for section in sections:
            if chosen := [ratio for ratio in possible if ratio.section == section]:
                jobs = list(dict.fromkeys(job for ratio in chosen for job in ratio.jobs))
                yield jobs, any(ratio.field == "call" for ratio in chosen)
