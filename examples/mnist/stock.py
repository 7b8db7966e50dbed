"""The same body under torch's own `while_loop`, to show what hopcompat is needed for."""

import copy
import warnings

import torch
from torch import Tensor, nn

from examples.mnist.model import BatchLoop


class StockLoop(BatchLoop):
    def forward(self, images: Tensor) -> Tensor:
        def body(*carry: Tensor) -> tuple[Tensor, ...]:
            # The stock operator also refuses a carry that comes back unchanged. Clones leave only BatchNorm at issue.
            return tuple(tensor.clone() for tensor in self.body(*carry))

        return torch.while_loop(self.unfinished, body, self.start(images))[2]


def attempt(net: nn.Module, images: Tensor, *, training: bool, exported: bool = False) -> str | None:
    """The gist of the stock operator's error, or None if it runs. `net` is left alone."""
    loop = StockLoop(copy.deepcopy(net)).train(training)
    # Newer releases accept a body that writes to buffers if grad is off, which it is for the export.
    with torch.set_grad_enabled(training and not exported), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
        try:
            if exported:
                torch.export.export(loop, (images,)).run_decompositions().module()(images)
            else:
                loop(images)
        except Exception as error:
            return _gist(error)
    return None


def _gist(error: Exception) -> str:
    """Dynamo puts the reason some way into a long message, or into that of the error's cause."""
    lines = [line.strip() for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line.strip()] or [""]
    reason = next((line for line in lines if "mutation" in line), lines[0])
    return f"{type(error).__name__}: {reason[:160]}"
