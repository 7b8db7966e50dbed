"""A small U-Net sampler with BatchNorm and fresh noise at each step, in `fori_loop`.

Back ends draw different numbers, so the sampler returns the noise that it drew and the Python loop replays it.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, TARGETS, assert_same, gradients, loss, lowerings, prepare, state, sync, to
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")

STEPS = 5


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU(True))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(STEPS, 4)
        self.enter, self.down, self.leave = block(1, 4), block(4, 8, stride=2), block(8, 4)
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.out = nn.Conv2d(4, 1, 1)

    def forward(self, x, t):
        skip = self.enter(x) + self.time(t)[:, None, None]
        coarse = self.down(skip)
        coarse = coarse + F.interpolate(F.avg_pool2d(coarse, 2), scale_factor=2)
        return self.out(self.leave(torch.cat([self.up(coarse), skip], 1)))


class Sampler(nn.Module):
    """Ancestral sampling. The noise's scale is learned, so its gradient is wrong if backward draws again."""

    def __init__(self):
        super().__init__()
        self.unet = UNet()
        self.register_buffer("betas", torch.linspace(0.05, 0.3, STEPS))
        self.register_buffer("signal", (1 - self.betas).cumprod(0))
        self.sigmas = nn.Parameter(self.betas.sqrt())

    def step(self, x, t, noise):
        mean = x - self.betas[t] / (1 - self.signal[t]).sqrt() * self.unet(x, t)
        return mean / (1 - self.betas[t]).sqrt() + self.sigmas[t] * noise

    def forward(self, x):
        def body(i, carry):
            x, drawn = carry
            noise = torch.randn_like(x)
            drawn[i] = noise
            return self.step(x, STEPS - 1 - i, noise), drawn

        return hc.fori_loop(0, STEPS, body, (x, x.new_zeros(STEPS, *x.shape)))

    def replay(self, x, drawn):
        for i, noise in enumerate(drawn):
            x = self.step(x, torch.tensor(STEPS - 1 - i), noise)
        return x


def assert_fresh(drawn):
    """Standard normal and uncorrelated between steps, each to five standard errors."""
    drawn = drawn.flatten(1)
    error = drawn.shape[1] ** -0.5
    assert drawn.mean(1).abs().max() < 5 * error
    assert (drawn.std(1) - 1).abs().max() < 5 * error / 2**0.5
    assert (torch.corrcoef(drawn) - torch.eye(len(drawn))).abs().max() < 5 * error


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_sampler_matches_the_python_loop(training, target):
    # Backward through an exported program is torch's own.
    grad = training and target != "export"
    twin = Sampler().train(training)
    model = copy.deepcopy(twin).to(DEVICE)
    x = torch.randn(4, 1, 16, 16, requires_grad=grad)
    noises = []
    with lowerings() as seen, torch.set_grad_enabled(grad):
        function, holder = prepare(model, to((x,), DEVICE), target)
        for _ in range(2):
            ours, theirs = to(x, DEVICE), to(x, "cpu")
            actual, drawn = function(ours)
            if grad:
                loss(actual).backward()
            sync()
            noises.append(drawn.detach().cpu())
            expected = twin.replay(theirs, noises[-1])
            assert_same(actual, expected, "sample")
            assert_same(state(holder), state(twin), "state")
            if grad:
                loss(expected).backward()
                assert_same(gradients(model, (ours,)), gradients(twin, (theirs,)), "gradient")

    assert_fresh(torch.cat(noises))
    assert state(holder)["unet.down.1.num_batches_tracked"].item() == (2 * STEPS if training else 0)
    assert {lowering.call.label for lowering in seen} == (set() if target == "eager" else {"fori_loop"})
