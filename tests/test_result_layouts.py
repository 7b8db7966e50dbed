"""A result has the strides that the Python loop gives it, so that a `.view` after the loop works."""

import plain
import pytest
import torch
from harness import DEVICE, ON_XLA, Fn, assert_same, lowerings, prepare, reference
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.skipif(ON_XLA, reason="tensors on XLA have no strides")


def images():
    return torch.randn(2, 3, 4, 4, device=DEVICE).to(memory_format=torch.channels_last)


def repeated(m, step, start):
    return m.ops.scan(lambda h, _: (step(h), None), start, length=2)[0]


def assigned(m, x):
    m.h = x

    def step(*_):
        m.h = m.h * 2
        return None, None

    m.ops.scan(step, None, length=2)
    return m.h


def swapped(m, x):
    return repeated(m, lambda pair: (pair[1] * 2, pair[0] * 2), (x.contiguous(), x))[0]


CASES = {
    "scan": lambda m, x: repeated(m, torch.sin, x),
    "while_loop": lambda m, x: m.ops.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * 2), (0, x))[1],
    "cond": lambda m, x: m.ops.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "scan_layers": lambda m, x: m.ops.scan_layers(m.layers, x),
    "transposed": lambda m, x: repeated(m, torch.sin, x.contiguous().mT),
    "made_channels_last": lambda m, x: repeated(m, m.layers[0], x.contiguous()),
    "made_contiguous": lambda m, x: repeated(m, lambda h: h.contiguous() * 2, x),
    "transposed_twice": lambda m, x: repeated(m, lambda h: h.mT * 2, x.contiguous()),
    "swapped": swapped,
    "nested": lambda m, x: repeated(m, lambda h: repeated(m, torch.sin, h), x),
    "assigned": assigned,
    "rows": lambda m, x: m.ops.map(lambda scale: x * scale, torch.ones(2, device=DEVICE)),
    "drawn": lambda m, x: repeated(m, lambda h: torch.rand_like(h) * 0 + h, x),
}


def check(case, target, grad):
    layers = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(2))
    model = Fn(CASES[case], layers=layers.to(DEVICE, memory_format=torch.channels_last))
    twin, x = reference(model), images().requires_grad_(grad)
    with lowerings() as seen, torch.set_grad_enabled(grad):
        actual, expected = prepare(model, (x,), target)[0](x), twin(x)
    assert seen and actual.stride() == expected.stride()
    assert_same(actual, expected)
    if grad:
        assert_same(*[torch.autograd.grad(y.mul_(2).sum(), x) for y in (actual, expected)])


@pytest.mark.parametrize("case", CASES)
def test_lowered(case):
    check(case, "lowered", grad=case in ("scan", "cond", "nested"))


@pytest.mark.parametrize(
    ("target", "grad"), [("tuned", False), ("tuned", True), ("aot_eager", True), ("export", False)]
)
def test_other_targets(target, grad):
    check("scan", target, grad)


def test_under_vmap():
    def run(ops, x):
        return ops.scan(lambda h, _: (h.sin(), None), x, length=2)[0].permute(0, 2, 3, 1).view(-1, 3)

    lanes = torch.randn(2, 2, 4, 4, 3, device=DEVICE).permute(0, 1, 4, 2, 3)
    with hc.lowered():
        assert_same(torch.vmap(lambda x: run(hc, x))(lanes), torch.stack([run(plain, x) for x in lanes]))


def test_a_rolled_loop():
    def steps(x):
        for _ in range(3):
            x = x * 2 if x.sum() > 0 else x + 1
        return x.permute(0, 2, 3, 1).view(-1, 3)

    x = images()
    with hc.lowered():
        assert_same(hc.roll(steps, strict=True)(x), steps(x))


def test_the_items_of_a_rolled_list_and_what_joins_them():
    def steps(x):
        items = []
        for _ in range(3):
            x = x * 2
            items.append(x)
        return *[torch.stack(items, dim) for dim in (0, 1, 2, -1)], torch.cat(items), torch.cat(items, 1), items[1]

    x = images()
    with hc.lowered():
        actual, expected = hc.roll(steps, strict=True)(x), steps(x)
    assert_same(actual, expected)
    assert [tensor.stride() for tensor in actual] == [tensor.stride() for tensor in expected]
