"""`functionalize`, and the decorators for the stock operators."""

import copy

import plain
import pytest
import torch
from cases import STATE
from harness import DEVICE, ON_XLA, assert_same, state, sync
from torch import nn

import hopcompat as hc

if ON_XLA:
    from torch_xla.experimental.scan import scan
else:
    from torch._higher_order_ops.scan import scan

KINDS = ["batch_norm_eval_beside_train", "two_names_for_one_layer", "rebound_buffer", "parameter_written_under_no_grad"]


def pair(kind="batch_norm_1d"):
    model = STATE[kind].build()
    return copy.deepcopy(model).to(DEVICE), model


@pytest.mark.parametrize("kind", [*KINDS, "batch_norm_cumulative"])
def test_functionalize_changes_nothing_until_write_back(kind):
    model, twin = pair(kind)
    f, x = hc.functionalize(model), torch.randn(4, 3)
    output, new = f(f.state(), x.to(DEVICE))
    assert_same(state(model), state(twin))
    assert_same(output, twin(x))
    kept = {name: tensor.detach().clone() for name, tensor in new.items()}
    output, newer = f(new, x.to(DEVICE))
    assert_same(new, kept)
    assert_same(output, twin(x))
    f.write_back(newer)
    assert_same(state(model), state(twin))


def test_functionalize_under_grad():
    model, twin = pair()
    f, x = hc.functionalize(model), torch.randn(4, 3)
    parameters = dict(model.named_parameters())

    def objective(parameters):
        output, new = f({**f.state(), **parameters}, x.to(DEVICE))
        return output.pow(3).sum(), new

    gradients, new = torch.func.grad(objective, has_aux=True)(parameters)
    twin(x).pow(3).sum().backward()
    assert_same(gradients, {name: parameter.grad for name, parameter in twin.named_parameters()})
    assert_same(new["1.running_var"], twin[1].running_var)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("batched", ["state", "input"])
def test_functionalize_under_vmap(batched):
    model, twin = pair()
    f, xs = hc.functionalize(model), torch.randn(2, 4, 3)
    if batched == "state":
        states = {name: torch.stack([tensor.detach()] * 2) for name, tensor in f.state().items()}
        outputs, new = torch.func.vmap(f)(states, xs.to(DEVICE))
    else:
        outputs, new = torch.func.vmap(f, in_dims=(None, 0))(f.state(), xs.to(DEVICE))
    for i, x in enumerate(xs):
        one = copy.deepcopy(twin)
        assert_same(outputs[i], one(x))
        assert_same({name: new[name][i] for name in one.state_dict()}, dict(one.state_dict()))
    assert_same(state(model), state(twin))


def test_state_that_does_not_fit_is_named():
    f = hc.functionalize(nn.BatchNorm1d(3))
    with pytest.raises(hc.ArgumentError, match=r"`weight`: the module has float32\[3\], the state float32\[2\]"):
        f({**f.state(), "weight": torch.ones(2)}, torch.ones(4, 3))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [None] if ON_XLA else [None, "aot_eager"])
def test_while_body(kind, backend):
    model, twin = pair(kind)
    x, steps = torch.randn(4, 3), torch.tensor(3)

    @hc.while_body(model)
    def body(i, x):
        return i - 1, model(x)

    def run(i, x):
        state, i, x = torch.while_loop(lambda state, i, x: i > 0, body, (body.state(), i, x))
        body.write_back(state)
        return i, x

    if ON_XLA:
        with pytest.raises(hc.HopCompatError, match=r"Use `hopcompat\.while_loop`"):
            run(steps.to(DEVICE), x.to(DEVICE))
        return
    torch._dynamo.reset()
    function = torch.compile(run, backend=backend, fullgraph=True) if backend else run
    with torch.no_grad():
        for training in (True, False):
            model.train(training), twin.train(training)
            actual = function(steps.to(DEVICE), x.to(DEVICE))
            assert_same(actual, plain.while_loop(lambda i, x: i > 0, lambda i, x: (i - 1, twin(x)), (steps, x)))
            assert_same(state(model), state(twin))


@pytest.mark.parametrize("kind", KINDS)
def test_scan_body(kind):
    model, twin = pair(kind)
    h, xs = torch.randn(4, 3), torch.randn(3, 4, 3)

    @hc.scan_body(model)
    def step(h, x):
        return model(h + x), h.sum()

    torch._dynamo.reset()
    with torch.set_grad_enabled(ON_XLA):  # torch_xla's scan always differentiates
        (new, final), ys = scan(step, (step.state(), h.to(DEVICE)), xs.to(DEVICE))
    step.write_back(new)
    sync()
    assert_same((final, ys), plain.scan(lambda h, x: (twin(h + x), h.sum()), h, xs))
    assert_same(state(model), state(twin))
