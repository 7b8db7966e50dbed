"""The models in `stored/`. Run this file with a release on the path to write that release's pickles."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import hopcompat as hc


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.detach().sum(0)
        h = self.linear(self.norm(x))
        h += x
        return F.dropout(h, 0.0, self.training)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        h = x
        for _ in range(5):
            h = self.block(h).tanh()
        return h


def built(kind):
    torch.manual_seed(0)
    return kind()


if __name__ == "__main__":
    import stored_models  # A pickle must not name `__main__`.

    saved = {"fx": hc.fx.symbolic_trace(built(stored_models.Block))}
    if hasattr(hc, "roll"):
        saved["rolled"] = hc.roll(built(stored_models.Recurrent), strict=True)
    torch.save(saved, sys.argv[1])
