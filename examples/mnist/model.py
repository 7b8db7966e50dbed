"""The nets and the loops around them. This file needs only torch and hopcompat."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopcompat as hc

CLASSES = 10


class Net(nn.Module):
    """An ordinary MNIST net, which knows nothing about loops: `[batch, 1, 28, 28]` to `[batch, 10]` logits."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 10, kernel_size=5)
        self.bn1 = nn.BatchNorm2d(10)
        self.conv2 = nn.Conv2d(10, 20, kernel_size=5)
        self.bn2 = nn.BatchNorm2d(20)
        self.fc1 = nn.Linear(320, 50)
        self.fc2 = nn.Linear(50, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(F.max_pool2d(self.bn1(self.conv1(x)), 2))
        x = F.relu(F.max_pool2d(self.bn2(self.conv2(x)), 2))
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


class BatchLoop(nn.Module):
    """Runs a net on each batch in one `while_loop`: `[batches, batch, 1, 28, 28]` to `[batches, batch, 10]`.

    In eval mode it classifies. In train mode each trip also moves BatchNorm's statistics, so it recalibrates.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.training = net.training

    def start(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counter = torch.zeros((), dtype=torch.int64, device=images.device)
        return counter, images, images.new_zeros(images.shape[0], images.shape[1], CLASSES)

    def unfinished(self, i: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        return i < images.shape[0]

    def body(self, i: Tensor, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # hopcompat also takes `logits[i] = self.net(images[i])`. This spelling suits the stock operator too.
        batch = images.index_select(0, i[None])[0]
        return i + 1, images, logits.index_copy(0, i[None], self.net(batch)[None])

    def forward(self, images: Tensor) -> Tensor:
        _, _, logits = hc.while_loop(self.unfinished, self.body, self.start(images))
        return logits


class TiedNet(nn.Module):
    """A net that gets its depth from one conv and BatchNorm block, applied `repeats` times.

    With `rolled=False` the loop is a Python `for`, which is the reference for the rolled one.
    """

    def __init__(self, repeats: int = 4, channels: int = 16, *, rolled: bool = True) -> None:
        super().__init__()
        self.repeats = repeats
        self.rolled = rolled
        self.stem = nn.Conv2d(1, channels, kernel_size=8, stride=4, padding=2)
        self.conv = nn.Conv2d(channels, channels, kernel_size=3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(channels)
        self.head = nn.Linear(channels * 7 * 7, CLASSES)

    def block(self, h: Tensor, features: Tensor) -> Tensor:
        # Unlike ReLU, SiLU has no kink for rounding to fall on either side of, so two back ends' runs stay together.
        return F.silu(features + self.bn(self.conv(h)))

    def forward(self, x: Tensor) -> Tensor:
        features = self.stem(x)
        h = F.silu(features)
        if self.rolled:
            h = hc.fori_loop(0, self.repeats, lambda _, h: self.block(h, features), h)
        else:
            for _ in range(self.repeats):
                h = self.block(h, features)
        return self.head(h.flatten(1))
