"""Train a net whose weight-tied conv and BatchNorm block repeats inside a loop, beside the same net's Python loop."""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from examples.mnist import data
from examples.mnist.model import TiedNet
from examples.mnist.training import GOAL, train, with_progress

STEPS = 400
# For each step's loss and the final weights and buffers. Float32 rounding accounts for about a hundredth of it.
TOLERANCE = 1e-3


class Run(NamedTuple):
    losses: Tensor
    state: Tensor  # every parameter and buffer after training, in one vector
    accuracy: float


def absence(target: str) -> str | None:
    if target == "cuda" and not torch.cuda.is_available():
        return "torch sees no CUDA device."
    if target == "xla" and importlib.util.find_spec("torch_xla") is None:
        return "torch_xla is not installed. Install `.[xla]`."
    return None


def device_for(target: str) -> torch.device:
    """Accelerators round products to fewer bits unless told not to, and the reference does not."""
    if target == "xla":
        import torch_xla
        import torch_xla.backends

        torch_xla.backends.set_mat_mul_precision("highest")
        return torch_xla.device()
    if target == "cuda":
        torch.backends.cudnn.allow_tf32 = False
        return torch.device("cuda")
    return torch.device("cpu")


def run(target: str, device: torch.device, training: data.Digits, held_out: data.Digits, seed: int) -> Run:
    """Trains on `target`, or with the Python loop if that is "python"."""
    torch.manual_seed(seed)
    net = TiedNet(rolled=target != "python").to(device)
    # On XLA tensors the loop is lowered as it is.
    compiled = target in ("compile", "cuda")
    forward: Callable[[Tensor], Tensor] = torch.compile(net, fullgraph=True, dynamic=False) if compiled else net
    losses = with_progress(train(net, training, STEPS, seed, forward), STEPS, target)

    net.eval()
    images, labels = held_out.batched()
    with torch.no_grad():
        logits = torch.stack([forward(batch.to(device)).cpu() for batch in images])
    state = torch.cat([tensor.cpu().flatten().double() for tensor in net.state_dict().values()])
    return Run(torch.tensor(losses), state, data.accuracy(logits, labels))


def judge(target: str, ours: Run, reference: Run) -> int:
    """Prints the two runs side by side, and returns the exit status."""
    steps = len(ours.losses)
    print(f"\n{'step':>8}  {'Python loop':>11}  {target:>11}")
    for step in sorted({1, *(max(1, steps * eighth // 8) for eighth in range(1, 9))}):
        print(f"{step:8}  {reference.losses[step - 1]:11.6f}  {ours.losses[step - 1]:11.6f}")
    print(f"{'held out':>8}  {reference.accuracy:11.1%}  {ours.accuracy:11.1%}\n")

    failures = [] if ours.accuracy >= GOAL else [f"Held-out accuracy is {ours.accuracy:.1%}, below {GOAL:.0%}"]
    for what, a, b in [
        ("any step's loss", ours.losses, reference.losses),
        ("the final weights and buffers", ours.state, reference.state),
    ]:
        difference = (a - b).abs().max().item()
        print(f"Largest difference in {what}: {difference:.1e}")
        if not difference <= TOLERANCE:  # so that NaN fails too
            failures.append(f"The difference in {what} is not within {TOLERANCE:.0e}")
    print("\n".join(f"FAILED. {failure}" for failure in failures) or "The rolled loop trains as the Python loop does.")
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.mnist.tied", description=__doc__)
    parser.add_argument("--target", choices=("compile", "xla", "cuda"), default="compile", help="cuda is compiled too")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the full set's four IDX files, gzipped or not")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the order of the batches")
    options = parser.parse_args(argv)
    if reason := absence(options.target):
        print(f"FAILED. The target {options.target} is absent: {reason}")
        return 1
    try:
        training, held_out = data.load(options.data)
    except data.DataError as error:
        parser.error(str(error))

    print(f"MNIST (LeCun, Cortes and Burges): {len(training.labels):,} digits to train on")
    # Autograd counts the devices at its first backward, so torch_xla must be loaded before the reference trains.
    device = device_for(options.target)
    reference = run("python", torch.device("cpu"), training, held_out, options.seed)
    ours = run(options.target, device, training, held_out, options.seed)
    return judge(options.target, ours, reference)


if __name__ == "__main__":
    sys.exit(main())
