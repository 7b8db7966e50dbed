"""`hopcompat.compile(hopcompat.roll(model))` against the plain code of the packages in `tests/models/packages.py`."""

from __future__ import annotations

import argparse
import copy
import importlib
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

import torch
from torch.utils import _pytree as pytree

import hopcompat as hc
from benchmarks.worker import pin

_TURNS = 5  # at least


def seconds(function: Callable[..., object], args: Sequence[object], trains: bool) -> float:
    args = copy.deepcopy(args)
    with torch.set_grad_enabled(trains):
        start = time.perf_counter()
        results = function(*args)
        if trains:
            sum(leaf.sum() for leaf in pytree.tree_leaves(results) if getattr(leaf, "requires_grad", False)).backward()
        return time.perf_counter() - start


def speed(rivals: Sequence[Callable[..., object]], args: Sequence[object], trains: bool, duration: float) -> float:
    """The first rival's best time over the second's. They take turns."""
    times: list[list[float]] = []
    while len(times) < _TURNS or sum(map(sum, times[2:])) < duration:
        times.append([min(seconds(rival, args, trains) for _ in range(3)) for rival in rivals])
    plain, compiled = map(min, zip(*times))
    return plain / compiled


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packages", description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that are installed")
    parser.add_argument("--seconds", type=float, default=0.1, help="how long to time each")
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).parent.parent / "tests" / "models"))
    warnings.simplefilter("ignore")
    packages, speeds = importlib.import_module("packages").PACKAGES, {}
    print("| speed over the plain code | inference | two threads | training | two threads |\n" + "| --- " * 5 + "|")
    for name in options.names or packages:
        torch.manual_seed(0)
        try:
            model, args = packages[name].build()
        except ModuleNotFoundError:
            continue
        rivals, row = (model, hc.compile(hc.roll(model))), []
        for trains, cores in itertools.product([False, True][: 1 + packages[name].trains], ([0], [0, 1])):
            pin(cores)
            row.append(speeds.setdefault((name, trains, len(cores)), speed(rivals, args, trains, options.seconds)))
        print(f"| {name} | {' | '.join([*(f'{value:.2f}' for value in row), '-', '-'][:4])} |", flush=True)
    print(f"\ngeometric mean {geometric_mean(speeds.values()):.2f}, worst {min(speeds.values()):.2f}")


if __name__ == "__main__":
    main()
