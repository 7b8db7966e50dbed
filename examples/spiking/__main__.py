"""Train a spiking net on MNIST, with a Python loop over time and with a compiled `hopcompat.map`."""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import hopcompat as hc
from examples.mnist import data
from examples.mnist.training import train
from examples.spiking.model import Loop, SpikingNet, python_loop

STEPS = 400
GOAL = 0.9  # held-out accuracy


class Run(NamedTuple):
    first_loss: float
    accuracy: float
    first_step: float  # seconds
    step: float  # the median of the others


def run(loop: Loop, training: data.Digits, held_out: data.Digits, seed: int) -> Run:
    torch.manual_seed(seed)
    net = SpikingNet(loop)
    forward = net if loop is python_loop else hc.compile(net)
    losses, ends = [], [time.perf_counter()]
    for loss in train(net, training, STEPS, seed, forward):
        losses.append(loss)
        ends.append(time.perf_counter())
    first, *others = (end - start for start, end in itertools.pairwise(ends))
    net.eval()
    with torch.no_grad():
        accuracy = data.accuracy(forward(held_out.images), held_out.labels)
    return Run(losses[0], accuracy, first, statistics.median(others))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.spiking", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the full set's four IDX files, gzipped or not")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the order of the batches")
    options = parser.parse_args(argv)
    try:
        training, held_out = data.load(options.data)
    except data.DataError as error:
        parser.error(str(error))

    print(f"MNIST (LeCun, Cortes and Burges): {STEPS} training steps on {len(training.labels):,} digits")
    plain, rolled = (run(loop, training, held_out, options.seed) for loop in (python_loop, hc.map))
    print(f"{'':20}{'accuracy':>10}{'first step':>12}{'later steps':>13}")
    for name, result in (("Python loop", plain), ("hopcompat.compile", rolled)):
        print(f"{name:20}{result.accuracy:>10.1%}{result.first_step:>10.2f} s{result.step * 1000:>10.1f} ms")
    print(f"A training step is {plain.step / rolled.step:.1f} times as fast as with the Python loop.")

    # Rounding moves a spike now and then, so the two runs part ways after a few steps.
    failures = [f"Held-out accuracy is {rolled.accuracy:.1%}, below {GOAL:.0%}"] * (rolled.accuracy < GOAL)
    if abs(plain.first_loss - rolled.first_loss) > 1e-3:
        failures.append(f"The first loss is {rolled.first_loss:.4f}, and {plain.first_loss:.4f} with the Python loop")
    for failure in failures:
        print(f"FAILED. {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
