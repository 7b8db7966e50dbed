"""`hopcompat.fx` against the plain model: outputs, state and gradients, through changes of mode."""

import copy
import functools
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from cases import BODIES, OPERATORS, STATE, crossed
from harness import STOCK_DEVICE, Model, assert_same, gradients, loss, reference, state, to
from torch import nn

import hopcompat as hc


class Wrapped(Model):
    """`function(self, x)` as a model. fx cannot look into `*args`, which `harness.Fn` takes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.register_buffer if type(member) is torch.Tensor else self.__setattr__)(name, member)

    def forward(self, x):
        return self.function(self, x)


class Unpacked(Model):
    def forward(self, x, n):
        return self.function(self, x, n)


class UnpackedBody(Model):
    def forward(self, x, xs, n):
        return self.function(self, x, xs, n)


def assert_follows(traced, twin, args, modes=(True, False, True)):
    for number, mode in enumerate(modes):
        ours, theirs = to(args, STOCK_DEVICE), to(args, STOCK_DEVICE)
        torch.manual_seed(number)
        actual = traced.train(mode)(*ours)
        torch.manual_seed(number)
        expected = twin.train(mode)(*theirs)
        assert_same(actual, expected, f"call {number}, output")
        assert_same(state(traced), state(twin), f"call {number}, state")
        if number == 0 and loss_of(expected).requires_grad:
            loss_of(actual).backward()
            loss_of(expected).backward()
            assert_same(gradients(traced, ours), gradients(twin, theirs), "gradient")


def loss_of(outputs):
    return torch.as_tensor(loss(outputs))


def check(model, args):
    model = model.to(STOCK_DEVICE)
    twin, attributes = reference(model), [set(vars(module)) for module in model.modules()]
    traced = hc.fx.symbolic_trace(model)
    assert isinstance(traced, torch.fx.GraphModule)
    traced.graph.lint()
    assert_same(state(model), state(twin), "tracing changed the model")
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert list(traced.state_dict()) == list(model.state_dict())
    assert_follows(traced, twin, args)
    return traced


def called(traced):
    return [node.target for node in traced.graph.nodes if node.op == "call_module"]


class Norm(nn.BatchNorm2d):
    pass


class ActivatedInstanceNorm(nn.InstanceNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def norms():
    return nn.Sequential(nn.Conv2d(2, 3, 1), Norm(3), ActivatedInstanceNorm(3, track_running_stats=True), Norm(3))


def images():
    return (torch.randn(4, 2, 3, 3),)


def test_norm_subclasses():
    with pytest.raises(torch.fx.proxy.TraceError, match="cannot be used as inputs to control flow"):
        torch.fx.symbolic_trace(norms())
    assert called(check(norms(), images())) == ["0", "1", "2", "3"]


def test_a_norm_subclass_as_the_root():
    check(Norm(2, momentum=None), images())


@pytest.mark.parametrize("kind", STATE)
def test_state(kind):
    check(nn.Sequential(STATE[kind].build()), (torch.randn(4, 3),))


@pytest.mark.parametrize("kind", ["batch_norm_1d", "rebound_buffer"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_is_one_node(operator, kind):
    model, args = crossed(operator, kind)
    model.__class__ = Unpacked
    assert called(check(model, args)) == [f"{operator}_{i}" for i in range(2 if operator == "cond" else 1)]


@pytest.mark.filterwarnings("ignore:The whole of `UnpackedBody.forward` is one node:UserWarning")
@pytest.mark.parametrize("name", BODIES)
def test_bodies(name, float64):
    model, args = BODIES[name].build()
    if len(args) == 3:
        model.__class__ = UnpackedBody
    check(model, args)


def looping(m, x):
    def body(scale, i, h):
        m.count += 1
        m.ema = 0.5 * m.ema + h.detach().mean(0)
        return m.bn(F.dropout(h, 0.5, m.training)) * scale + x

    before = m.ema
    h = m.ops.fori_loop(0, 2, functools.partial(body, x.sum()), m.linear(x))
    m.ops.fori_loop(0, 1, functools.partial(body, 1), h)  # Only its writes count.
    return h + m.ema - before


def loop_model():
    return Wrapped(looping, linear=nn.Linear(3, 3), bn=nn.BatchNorm1d(3), count=torch.tensor(0), ema=torch.ones(3))


@pytest.mark.parametrize("nested", [False, True])
def test_a_copy_with_dead_code_removed_has_its_own_state(nested):
    model = (nn.Sequential(loop_model()) if nested else loop_model()).to(STOCK_DEVICE)
    twin, before = reference(model), copy.deepcopy(state(model))
    traced = copy.deepcopy(hc.fx.symbolic_trace(model))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert called(traced) == ["0.linear" if nested else "linear", "fori_loop_0", "fori_loop_1"]
    assert_follows(traced, twin, (torch.randn(4, 3),))
    assert_same(state(model), before)


def test_a_traced_loop_exports():
    model = nn.Sequential(
        Wrapped(lambda m, x: m.ops.fori_loop(0, 2, lambda _, h: m.bn(h) + x, x), bn=nn.BatchNorm1d(3))
    )
    twin, x = reference(model), torch.randn(4, 3)
    program = hc.export(hc.fx.symbolic_trace(model), (x,)).module()
    assert_same(program(x), twin(x))
    assert_same(state(program), state(twin))


def to_a_slice(m, x):
    boxes = m.linear(x)
    centres = boxes[:, :2]
    centres += 10
    return boxes


def to_the_base_of_a_view(m, x):
    h = m.linear(x)
    flat = torch.flatten(h)
    h *= 2
    return flat


def to_a_second_name(m, x):
    h = kept = m.linear(x)
    h -= x
    return h * kept


def through_a_module(m, x):
    h = m.linear(x)
    same = m.identity(h)
    same /= 3
    return h


def to_a_number(m, x):
    size = before = m.linear(x).shape[0]
    size += 1
    return m.linear(x) * size + before


def of_a_wider_dtype(m, x):
    h = m.linear(x)
    h += x.double()
    return h


@pytest.mark.parametrize(
    "forward", [to_a_slice, to_the_base_of_a_view, to_a_second_name, through_a_module, to_a_number, of_a_wider_dtype]
)
def test_augmented_assignment(forward):
    model, args = Wrapped(forward, linear=nn.Linear(3, 3), identity=nn.Identity()), (torch.randn(4, 3),)
    traced = pickle.loads(pickle.dumps(check(model, args)))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    traced.zero_grad()
    assert_follows(traced, reference(model), args)


def test_a_residual_sum_is_a_plain_sum():
    def forward(m, x):
        h = m.drop(m.linear(x))
        h += x
        h += x
        return h

    traced = check(Wrapped(forward, linear=nn.Linear(3, 3), drop=nn.Dropout()), (torch.randn(4, 3),))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [operator.add] * 2


def test_an_autocast_block_of_any_device_stays_one_node():
    def forward(m, x):
        torch.set_autocast_enabled("xpu", True)
        try:
            return x * 2
        finally:
            torch.set_autocast_enabled("xpu", False)

    assert called(check(nn.Sequential(Wrapped(forward)), (torch.randn(4, 3),))) == ["0"]


def writes(m, x):
    m.count += 1
    m.table[0] += x.detach()[0]
    row = m.table[1].data
    row *= 0.5
    for buffer in m.buffers():
        buffer.add_(1)
    m.listed[0].add_(2)
    total = torch.zeros(3, device=STOCK_DEVICE)
    total.add_(x.sum(0))
    return (
        F.dropout(x, 0.5, m.training) * m.count
        + m.table.sum(0)
        + m.listed[0]
        + total
        + torch.rand(3, device=STOCK_DEVICE)
    )


def test_writes_and_draws_that_stock_tracing_loses():
    model = Wrapped(writes, count=torch.tensor(0), table=torch.ones(2, 3), listed=[torch.zeros(3, device=STOCK_DEVICE)])
    assert called(check(model, (torch.randn(4, 3),))) == []


def branch_on_mode(m, x):
    return x * m.scale if m.training else x + 1


def branch_on_shape(m, x):
    return x.sin() * m.scale if x.shape[0] > 2 else x


def assign(m, x):
    m.scale = m.scale * 2
    return x * m.scale


def count_in_python(m, x):
    m.calls += 1
    return x * m.calls


def without_grad(m, x):
    with torch.no_grad():
        mean = x.mean()
    return x * mean


def assign_outer_variable(m, x):
    total = x

    def body(i, _):
        nonlocal total
        total = total.sin()

    m.ops.fori_loop(0, 2, body, None)
    return total


UNTRACEABLE = [branch_on_mode, branch_on_shape, assign, count_in_python, without_grad, assign_outer_variable]


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_what_a_graph_cannot_hold_is_one_node(function):
    def build():
        return Wrapped(function, scale=torch.tensor(2.0), calls=0)

    args = (torch.randn(4, 3, requires_grad=True),)
    assert called(check(nn.Sequential(nn.Sequential(nn.Linear(3, 3), build())), args)) == ["0.0", "0.1"]
    with pytest.warns(UserWarning, match="The whole of `Wrapped.forward` is one node"):
        assert called(check(build(), args)) == ["whole_0"]


def test_hooks_still_run():
    model, seen = nn.Sequential(nn.Sequential(nn.Tanh())), []
    model.register_forward_hook(lambda *_: seen.append("root"))
    model[0].register_forward_hook(lambda *_: seen.append("child"))
    hc.fx.symbolic_trace(model)(torch.ones(1))
    assert seen == ["child", "root"]


def test_pickling_keeps_the_modes():
    model = nn.Sequential(norms(), Wrapped(dropout)).to(STOCK_DEVICE)
    assert_follows(pickle.loads(pickle.dumps(hc.fx.symbolic_trace(model))), model, images())


def dropout(m, x):
    return F.dropout(x, 0.5, m.training)


# feature_extractor


def backbone():
    stage = functools.partial(nn.Conv2d, 2, 2, 1)
    return nn.Sequential(*(nn.Sequential(stage(), Norm(2), nn.ReLU(inplace=True)) for _ in range(3))).to(STOCK_DEVICE)


@pytest.mark.parametrize("example", [False, True])
def test_features(example):
    model = backbone()
    twin = copy.deepcopy(model)
    options = {"example_args": to(images(), STOCK_DEVICE)} if example else {}
    extractor = hc.fx.feature_extractor(model, {"1": "late", "0.1": "early"}, **options)
    assert isinstance(extractor, torch.fx.GraphModule) != example
    assert list(extractor.state_dict()) == list(model.state_dict())

    def forward(self, x):
        early = self[0][1](self[0][0](x))
        return {"late": self[1](early.relu()), "early": early}

    twin.__class__ = type("Truncated", (nn.Sequential,), {"forward": forward})
    assert_follows(copy.deepcopy(extractor), twin, images())
    assert model[0][1].num_batches_tracked == 0
    assert not any(module._forward_hooks for module in model.modules())


def test_features_of_an_untraceable_model():
    def forward(m, x):
        m.calls += 1
        return m.second(m.first(x) if x.sum() > 0 else x)

    model = Wrapped(forward, first=nn.BatchNorm1d(3), second=nn.Dropout(), calls=0)
    twin, x = copy.deepcopy(model), torch.rand(4, 3)
    with pytest.raises(hc.TraceError, match="example_args"):
        hc.fx.feature_extractor(model, ["first"])
    seed = torch.get_rng_state()
    extractor = hc.fx.feature_extractor(model, ["first", "second"], example_args=(x,))
    assert model.calls == 0 and torch.equal(torch.get_rng_state(), seed)
    assert_same(extractor.eval()(x), {"first": twin.eval().first(x), "second": twin(x)})
    with pytest.raises(hc.ArgumentError, match="does not call `first`"):
        extractor(-x)


@pytest.mark.parametrize("options", [{}, {"example_args": (torch.ones(4, 3),)}])
def test_features_around_a_loop(options):
    def forward(m, x):
        return m.head(m.ops.fori_loop(0, 2, lambda _, h: m.bn(h).sin() + x, x))

    model, x = Wrapped(forward, bn=nn.BatchNorm1d(3), head=nn.Linear(3, 2)), torch.randn(4, 3)
    twin = reference(model)
    assert_same(hc.fx.feature_extractor(model, ["head"], **options)(x), {"head": twin(x)})
    with pytest.raises(hc.ArgumentError, match="does not call `bn` outside a loop"):
        hc.fx.feature_extractor(model, ["bn"], **options)
    assert_same(state(model), state(twin))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (["liner"], "no submodule `liner`. The nearest are: `linear`"),
        ("bn", "must be a list or a dict"),
        ([], "at least one name"),
        ({"bn": "a", "linear": "a"}, "the same key"),
    ],
)
def test_bad_names(nodes, message):
    with pytest.raises(hc.ArgumentError, match=message):
        hc.fx.feature_extractor(loop_model(), nodes)
