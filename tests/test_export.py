"""`hopcompat.export` against the plain model, at each stage that a program goes through."""

import contextlib
import copy
import io
import subprocess
import sys

import pytest
import torch
from cases import OPERATORS, STATE, crossed
from harness import STOCK_DEVICE, Fn, Model, assert_same, reference, state, to
from torch import nn

import hopcompat as hc

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable:UserWarning")  # torch.export.load


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def pruned(program):
    module = program.module()
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def assert_follows(module, model, args, calls=3):
    twin = reference(model).cpu()
    with torch.no_grad():
        for call in range(calls):
            assert_same(module(*to(args, STOCK_DEVICE)), twin(*to(args, "cpu")), f"call {call}, output")
            assert_same(state(module), state(twin), f"call {call}, state")


def written_buffers(model, args):
    twin = reference(model).cpu()
    before = copy.deepcopy(state(twin))
    with torch.no_grad():
        twin(*to(args, "cpu"))
    names = dict(twin.named_buffers(remove_duplicate=False))
    return {name for name, value in state(twin).items() if name in names and not torch.equal(value, before[name])}


def check(model, args):
    """The program, its saved form and its decomposed form all follow the model, which stays as it was."""
    model = model.to(STOCK_DEVICE)
    before, attributes = copy.deepcopy(state(model)), [set(vars(module)) for module in model.modules()]
    program = hc.export(model, to(args, STOCK_DEVICE))
    assert type(program) is torch.export.ExportedProgram
    assert program.state_dict.keys() == model.state_dict().keys()
    assert_follows(pruned(reloaded(program)), model, args)
    functional = program.run_decompositions()
    assert written_buffers(model, args) <= set(functional.graph_signature.buffers_to_mutate.values())
    assert_follows(pruned(reloaded(functional)), model, args)
    assert_follows(program.module(), model, args)
    assert_same(state(model), before)
    assert [set(vars(module)) for module in model.modules()] == attributes
    return program


def operators_of(program):
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    targets = [node.target for graph in graphs for node in graph.nodes]
    return {target.name() for target in targets if isinstance(target, torch._ops.HigherOrderOperator)}


@pytest.mark.parametrize("kind", STATE)
def test_state_outside_a_loop(kind):
    program = check(STATE[kind].build(), (torch.randn(4, 3),))
    assert not operators_of(program) & {"cond", "scan", "while_loop"}


@pytest.mark.parametrize("operator", OPERATORS)
def test_batch_norm_inside(operator):
    program = check(*crossed(operator, "batch_norm_1d"))
    assert operators_of(program) & ({"cond"} if operator in ("cond", "switch") else {"scan", "while_loop"})


@pytest.mark.parametrize("kind", ["batch_norm_cumulative", "two_names_for_one_layer", "rebound_buffer", "kv_cache"])
def test_what_stock_export_gets_wrong_inside_a_loop(kind):
    check(*crossed("while_loop", kind))


def test_state_written_before_inside_and_after_a_loop():
    def forward(m, x):
        def body(i, h):
            m.count += 1
            m.ema = 0.5 * m.ema + h.detach().mean(0)
            return m.outer.inner(h)

        first = m.ema
        m.ema = m.ema + 1
        second = m.ema
        h = m.ops.fori_loop(0, 2, body, m.outer.inner(x))
        m.count += 10
        m.outer.inner(h * 2)  # Only its write counts.
        return h + m.ema, first, second

    outer = nn.ModuleDict({"inner": nn.BatchNorm1d(3)})
    check(Fn(forward, outer=outer, count=torch.tensor(0), ema=torch.ones(3)), (torch.randn(4, 3),))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", ["batch_norm_1d", "instance_norm", "counter"])
def test_a_call_for_its_writes_only(kind, grad):
    def forward(m, x):
        with contextlib.nullcontext() if grad else torch.no_grad():
            m.f(x)
        return x + 1

    check(Fn(forward, f=STATE[kind].build()), (torch.randn(4, 3),))


def test_the_old_value_of_a_buffer_that_a_loop_assigns():
    def forward(m, x):
        def body(i, _):
            m.ema = m.ema + x

        old = m.ema
        m.ops.fori_loop(0, 2, body, None)
        return m.ema - old

    check(Fn(forward, ema=torch.ones(3)), (torch.randn(3),))


def test_buffers_swapped_and_assigned_one_value():
    def forward(m, x):
        m.a, m.b = m.b, m.a
        m.c = m.d = y = m.c + m.d + x * m.a
        return y, m.b

    model = Fn(forward, a=torch.ones(3), b=torch.arange(3.0), c=torch.zeros(3), d=torch.ones(3))
    check(model, (torch.randn(3),))


class ListedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3).eval()
        self.bn.running_mean.normal_()
        self.layers = [self.conv, self.bn]

    def forward(self, x):
        for _, buffer in self.named_buffers():
            x = x + buffer.sum()
        for layer in self.layers:
            x = layer(x)
        self.bn.running_mean.zero_()
        return x


def test_layers_also_held_in_a_list():
    check(ListedLayers(), (torch.randn(1, 2, 4, 4),))


def test_buffer_also_held_in_a_list():
    def forward(m, x):
        m.total.add_(x)
        return m.listed[0] * 2

    model = Fn(forward, total=torch.zeros(3)).to(STOCK_DEVICE)
    model.listed = [model.total]
    program, x = hc.export(model, (torch.ones(3, device=STOCK_DEVICE),)), torch.ones(3, device=STOCK_DEVICE)
    module = reloaded(program.run_decompositions()).module()
    assert [module(x)[0].item() for _ in range(2)] == [2, 4]


def test_non_persistent_buffer_and_shared_buffer_that_is_only_read():
    def forward(m, x):
        m.hidden.add_(1)
        return x * m.hidden + m.a + m.b

    table = torch.rand(3, device=STOCK_DEVICE)
    model = Fn(forward, a=table, b=table)
    model.register_buffer("hidden", torch.zeros(()), persistent=False)
    program = check(model, (torch.randn(3),))
    assert program.state_dict["a"] is program.state_dict["b"]
    assert list(program.run_decompositions().graph_signature.buffers_to_mutate.values()) == ["hidden"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(3, momentum=None)

    def forward(self, xs, *, start):
        return hc.scan(lambda h, x: (self.bn(h + x).tanh(), h.sum(0)), self.bn(start), xs)


def test_keywords_and_dynamic_shapes():
    model, batch = Recurrent().to(STOCK_DEVICE), torch.export.Dim("batch", min=2)
    shapes = {"xs": {0: torch.export.Dim("length", min=2), 1: batch}, "start": {0: batch}}
    xs = torch.randn(5, 4, 3, device=STOCK_DEVICE)
    module = reloaded(hc.export(model, (xs,), {"start": xs[0].clone()}, dynamic_shapes=shapes)).module()
    with torch.no_grad():
        for length, size in [(2, 7), (6, 5)]:
            xs, start = torch.randn(length, size, 3, device=STOCK_DEVICE), torch.randn(size, 3, device=STOCK_DEVICE)
            assert_same(module(xs, start=start), model(xs, start=start))
            assert_same(state(module), state(model))


def count_calls(m, x):
    m.calls += 1
    return x * m.calls


def assign_attribute(m, x):
    m.last = x if m.last is None else m.last + x
    return x


def grow(m, x):
    m.cache = torch.cat([m.cache, x])
    return m.cache


def assign_data(m, x):
    m.cache.data = x
    return x


def assign_shared(m, x):
    m.cache = m.cache + x
    return m.child.cache


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (count_calls, r"changes `self.calls`, which is no buffer"),
        (assign_attribute, r"changes `self.last`, which is no buffer"),
        (grow, r"`self.cache` a value of another type.\s+before: float32\[3\]\s+after:  float32\[6\]"),
        (assign_data, r"assigns `.data`"),
        (assign_shared, r"`self.cache`, whose tensor .* also"),
    ],
)
def test_state_that_a_program_cannot_keep_is_refused(forward, message):
    cache = torch.zeros(3)
    model = Fn(forward, calls=0, last=None, cache=cache, child=Fn(None, cache=cache))
    attributes = dict(vars(model))
    with pytest.raises(hc.StateError, match=message):
        hc.export(model, (torch.ones(3),))
    assert vars(model) == attributes and model.cache is cache and not cache.any()


def test_bad_arguments():
    with pytest.raises(hc.ArgumentError, match=r"`module` is a function"):
        hc.export(lambda x: x, (torch.ones(1),))
    with pytest.raises(hc.ArgumentError, match=r"Write `\(x,\)`"):
        hc.export(nn.ReLU(), torch.ones(1))


WITHOUT_HOPCOMPAT = """
import sys
sys.modules["hopcompat"] = None  # Importing it now raises.
import torch
module, args = torch.export.load("program.pt2").module(), torch.load("args.pt")
with torch.no_grad():
    torch.save(([module(*args) for _ in range(2)], module.state_dict()), "results.pt")
"""


def test_runs_without_hopcompat(tmp_path):
    model, args = crossed("while_loop", "batch_norm_cumulative")
    twin = reference(model)
    torch.export.save(
        hc.export(model.to(STOCK_DEVICE), to(args, STOCK_DEVICE)).run_decompositions(), tmp_path / "program.pt2"
    )
    torch.save(to(args, STOCK_DEVICE), tmp_path / "args.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_HOPCOMPAT], cwd=tmp_path, check=True)
    outputs, final = torch.load(tmp_path / "results.pt")
    assert_same(outputs, [twin(*args) for _ in range(2)])
    assert_same(dict(sorted(final.items())), state(twin))


def test_aotinductor_package_keeps_state(tmp_path):
    def forward(m, x, n):
        _, h = m.ops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, m.f(h) + x), (0, x))
        ys = h.sum(0)
        if torch.__version__ >= "2.10":  # 2.9's AOTInductor raises on this scan, as the manual says.
            h, ys = m.ops.scan(lambda h, row: (m.f(h + row), h.sum(0)), h, torch.stack([x, x.sin()]))
        h = m.ops.cond(n > 2, m.f, torch.sin, (h,))
        return h, ys, m.f[1].running_mean.clone(), m.f[1].num_batches_tracked.clone()

    model, x = Fn(forward, f=STATE["batch_norm_1d"].build()), torch.randn(4, 3)
    twin = reference(model)
    program = hc.export(model.to(STOCK_DEVICE), to((x, torch.tensor(3)), STOCK_DEVICE))
    package = packaged(program, tmp_path)
    for trips in (3, 0, 2):
        args = x, torch.tensor(trips)
        assert_same(tuple(package(*to(args, STOCK_DEVICE))), twin(*args), f"{trips} trips")


class Counters(Model):
    """Each buffer has one element, or one value, which AOTInductor would like to fold."""

    def __init__(self):
        super().__init__()
        self.norm, self.narrow = nn.BatchNorm1d(3, momentum=None), nn.BatchNorm1d(1)
        self.register_buffer("ready", torch.zeros(1, dtype=torch.bool), persistent=False)
        self.register_buffer("first", torch.zeros(4, 3))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("trips", torch.zeros(1, 1))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        def fill():
            self.first.copy_(x)

        def count(i):
            self.trips += 1
            return (i + 1,)

        self.ops.cond(self.ready, lambda: None, fill)
        self.ready.fill_(True)
        self.calls += 1
        self.ops.while_loop(lambda i: i < self.calls, count, (0,))
        self.scale = self.scale * 2
        y = self.norm(x) + self.narrow(x[:, :1]) + self.first
        return y * self.calls * self.scale, self.trips + self.norm.running_mean + self.narrow.running_var


def packaged(program, folder):
    # Without it, 2.9 turns a small buffer into a literal, and hopcompat.export warns of that.
    configs = {"always_keep_tensor_constants": True} if torch.__version__ < "2.13" else {}
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(folder / "model.pt2"), inductor_configs=configs
    )
    return torch._inductor.aoti_load_package(path)


@pytest.mark.parametrize("stage", [reloaded, pytest.param(lambda p: p.run_decompositions(), marks=pytest.mark.full)])
def test_aotinductor_does_not_fold_written_buffers(stage, tmp_path):
    model = Counters().requires_grad_(False)
    twin = reference(model)
    package = packaged(stage(hc.export(model.to(STOCK_DEVICE), to((torch.randn(4, 3),), STOCK_DEVICE))), tmp_path)
    for call in range(3):
        x = torch.randn(4, 3)
        assert_same(tuple(package(x.to(STOCK_DEVICE))), twin(x), f"call {call}")


def test_an_older_aotinductor_is_warned_of(monkeypatch):
    monkeypatch.setattr(hc._compat.export, "aotinductor_inlines", lambda buffer: buffer.dim() == 1)
    model = Fn(lambda m, x: m.total.add_(x) * m.scale, scale=torch.ones(3), total=torch.zeros(3))
    with pytest.warns(UserWarning, match=r"such as `total`\. .*always_keep_tensor_constants"):
        hc.export(model, (torch.ones(3),))


TABLE = torch.arange(3.0)


class Helper:
    def __init__(self):
        self.table = torch.rand(5, 3)


def reading_plain_tensors(operator):
    def forward(m, xs):
        def f(x):
            return x * m.scale + m.helper.table[1] + TABLE.to(x.device) * m.w

        if operator == "map":
            return m.ops.map(f, xs)
        if operator == "fori_loop":
            return m.ops.fori_loop(0, 3, lambda i, h: f(h) + m.helper.table[i], xs[0])
        return m.ops.scan(lambda h, x: (f(h) + x, h), m.scale, m.helper.table)

    model = Fn(forward, helper=Helper(), w=nn.Parameter(torch.rand(3)))
    model.scale = torch.rand(3)
    return model


@pytest.mark.parametrize("export", [hc.export, torch.export.export])
@pytest.mark.parametrize("operator", ["map", "fori_loop", "scan"])
def test_a_body_reads_tensors_that_are_no_buffers(operator, export):
    model, xs = reading_plain_tensors(operator).requires_grad_(operator == "map"), torch.randn(4, 3)
    program = export(model, (xs,))
    assert operators_of(program) & {"scan", "while_loop"}
    assert_same(reloaded(program).module()(xs), reference(model)(xs))
    assert_same(program.run_decompositions().module()(xs), reference(model)(xs))


class Average(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("ema", torch.ones(3))

    def forward(self, x):
        def body(i, _):
            self.ema = 0.5 * self.ema + x

        old, part = self.ema, self.ema[1:]
        self.ema.add_(1)
        self.ops.fori_loop(0, 2, body, None)
        between = self.ema
        self.ops.cond(x.sum() > -100, lambda: body(0, None), lambda: None)
        return self.ema - old, part * 2, between + 1


@pytest.mark.parametrize("nested", [False, True])
def test_plain_export_reads_the_old_value_of_an_assigned_buffer(nested):
    model, args = (nn.Sequential(Average()) if nested else Average()).to(STOCK_DEVICE), (torch.randn(3),)
    program = torch.export.export(model, to(args, STOCK_DEVICE))
    assert_follows(reloaded(program).module(), model, args)
    assert_follows(reloaded(program.run_decompositions()).module(), model, args)


def test_plain_export_of_layers_that_assign_a_buffer():
    def step(m, x):
        m.ema = m.ema + x
        return x * m.ema

    def forward(m, x):
        old = m.layers[1].ema
        return m.ops.scan_layers(m.layers, x), m.layers[1].ema - old

    model = Fn(forward, layers=nn.ModuleList(Fn(step, ema=torch.rand(3)) for _ in range(2))).to(STOCK_DEVICE)
    args = (torch.randn(3),)
    assert_follows(reloaded(torch.export.export(model, to(args, STOCK_DEVICE))).module(), model, args)


def test_strict_export_warns_of_an_assigned_buffer():
    def forward(m, x):
        def body(i, _):
            m.ema = m.ema + x

        old = m.ema.clone()
        m.ops.fori_loop(0, 2, body, None)
        return m.ema - old

    model, args = Fn(forward, ema=torch.ones(3)).to(STOCK_DEVICE), (torch.randn(3),)
    if torch.__version__ < "2.10":
        with pytest.raises(AssertionError, match="Mutating module attribute ema"):
            torch.export.export(model, to(args, STOCK_DEVICE), strict=True)
        return
    with pytest.warns(UserWarning, match="will read the new value"):
        program = torch.export.export(model, to(args, STOCK_DEVICE), strict=True)
    assert_follows(reloaded(program).module(), model, args)
