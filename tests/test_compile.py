"""`hopcompat.compile`: each of its rewrites gives the Python loop's results. Speed is for the benchmarks."""

import pytest
import torch
from cases import batch_norm_1d
from harness import DEVICE, ON_XLA, Fn, assert_same, compare, lowerings, reference
from torch import nn

import hopcompat as hc
from hopcompat._backends import inductor, tuning


def cell(m, h, xs):
    def step(h, x):
        h = m.bn(nn.functional.linear(h + x, m.linear.weight * m.gain.exp(), m.linear.bias)).tanh()
        return h, h

    return m.ops.scan(step, h, xs)


@pytest.mark.parametrize("grad", [False, True])
def test_small_products_hoisting_and_unrolling(grad):
    bn = nn.BatchNorm1d(8)
    nn.init.constant_(bn.weight, 0.5)
    model = Fn(cell, linear=nn.Linear(8, 8, bias=False), gain=nn.Parameter(torch.zeros(8)), bn=bn)
    compare(model, (torch.randn(16, 8), torch.randn(7, 16, 8)), "tuned", grad=grad, calls=3)


def test_the_inlined_tanh():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.logspace(-30, 0, 1000), torch.tensor([0, torch.inf])])
    torch.testing.assert_close(tuning._tanh(x).double(), x.double().tanh(), rtol=5e-7, atol=0)
    assert tuning._tanh(torch.tensor(torch.nan)).isnan()


def caches(m, x, given):
    def step(i, c):
        late, written, total = c
        m.cache[i] = m.cache[i - 1] + x
        written[i] = written[i - 1] * 2 + x
        return (late.index_put((i.reshape(1),), total), written, total + late.sum(0) + written.sum(0)), x * i

    # The carries, the cache and the outputs have one shape, so that only their values show a mix-up.
    return m.ops.scan(lambda c, i: step(i, c), (given, given, x), torch.arange(5, device=x.device)), given * 1


def test_carries_are_written_in_place_only_where_nothing_needs_the_old_value(monkeypatch):
    decisions, decide = [], inductor._write_in_place
    monkeypatch.setattr(inductor, "_write_in_place", lambda *args: decisions.append(decide(*args)) or decisions[-1])
    with torch._inductor.config.patch(fx_graph_cache=False):
        compare(Fn(caches, cache=torch.ones(5, 2000)), (torch.randn(2000), torch.randn(5, 2000)), "tuned")
    assert sum(decisions) == (0 if ON_XLA else 2)


def test_it_is_a_decorator_changes_no_setting_and_compiles_once():
    before = torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy()
    model = Fn(lambda m, x: m.ops.fori_loop(0, 2, lambda i, h: m.f(h), x), f=batch_norm_1d.build().eval())
    twin, model, x = reference(model), model.to(DEVICE), torch.randn(4, 3)

    def function(x):
        return model(x)

    torch._dynamo.reset()
    with torch.no_grad():
        assert_same(hc.compile(fullgraph=True)(function)(x.to(DEVICE)), twin(x))
        with lowerings() as seen:
            assert_same(hc.compile(function)(x.to(DEVICE)), twin(x))
    assert not seen
    assert before == (torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy())
