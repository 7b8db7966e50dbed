"""What users of torch's and torch_xla's operators rely on, and the differences that docs/migrating.md lists."""

import collections
import functools

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, LOWERED, ON_XLA, STOCK_DEVICE, Fn, Named, assert_same, compare, reference, to
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import hopcompat as hc

pytestmark = pytest.mark.usefixtures("float64")

Pair = collections.namedtuple("Pair", "left right")
HABITS = {}
# In these, some input is read only by a body or a branch that does not run.
UNTAKEN = ("predicate_is_a_python_bool", "keywords_nested_operands_and_number_results")


def habit(function):
    """The model has `linear` and `layers`, and is called with `x`, `xs` and `n`, which is 3."""
    return HABITS.setdefault(function.__name__, function)


def build(function):
    model = Named(function, linear=nn.Linear(3, 3), layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(3)))
    return model, (torch.randn(4, 3, requires_grad=True), torch.randn(5, 4, 3, requires_grad=True), torch.tensor(3))


@habit
def selectors_of_one_element_and_lists_of_operands(m, x, xs, n):
    looped = m.ops.while_loop(lambda t, h: t < 2, lambda t, h: (t + 1, h.sin() + t), [x.new_zeros(1), x])
    chosen = m.ops.cond((n > 0).reshape(1, 1), torch.sin, torch.cos, [x])
    return looped, chosen, m.ops.switch(n.reshape(1).int() - 2, (torch.sin, torch.cos), [x])


@habit
def predicate_is_a_python_bool(m, x, xs, n):
    return m.ops.while_loop(lambda h: h.shape[0] > 9, lambda h: (h + 1,), (x,))


@habit
def keywords_nested_operands_and_number_results(m, x, xs, n):
    return m.ops.cond(
        pred=n < 0,
        true_fn=lambda held, k: [held["a"][0] * k, None, 2],
        false_fn=lambda held, k: [held["b"] - k, None, 5],
        operands=({"a": [x], "b": xs[0]}, 3),
    )


@habit
def sizes_and_constants_as_carries(m, x, xs, n):
    def step(rows, columns, total, first, h):
        return columns, rows, total + 5, 0, h * rows + first

    return m.ops.while_loop(lambda rows, columns, total, *_: total < rows * columns, step, (*x.shape, 0, 7, x))


@habit
def int32_counter_selects(m, x, xs, n):
    def step(i, h):
        h = h * xs[-i - 1]
        h.select(0, i).add_(i)
        return i - 1, h

    return m.ops.while_loop(lambda i, h: i > 0, step, (n.int(), x))


@habit
def window_at_the_counter(m, x, xs, n):
    return m.ops.fori_loop(0, n, lambda i, h: h * xs[i + torch.arange(2, device=x.device)].sum(0), x)


@habit
def branches_return_views_of_different_strides(m, x, xs, n):
    def turned(h):
        return h.t()[1:], h[0].expand(2, 3)

    def reshaped(h):
        return h.reshape(3, 4)[:2], h[2:]

    return [m.ops.cond(pred, turned, reshaped, (xs[1],)) for pred in (n > 0, n < 0)]


@habit
def operands_that_share_memory(m, x, xs, n):
    twice, viewed = x * 1, x * 2
    read = m.ops.cond(n > 0, lambda a, b, row: a * b * x + row, lambda a, b, row: a + b, (x, x, x[0]))
    written = m.ops.cond(n > 0, lambda a, b: a.mul_(2) + b, torch.add, (twice, twice))
    return read, written, twice, m.ops.cond(n > 0, lambda row: row.add_(1) * 2, torch.neg, (viewed[1],)), viewed


@habit
def branches_are_modules_partials_and_methods(m, x, xs, n):
    branches = [m.linear, functools.partial(torch.mul, other=2), m.layers[0].forward]
    return [m.ops.switch(n - k, branches, (x,)) for k in (1, 2, 3)], m.ops.switch(n, [torch.sin], (x,))


@habit
def dict_keys_in_another_order(m, x, xs, n):
    looped = m.ops.fori_loop(0, 3, lambda i, c: {"b": c["a"] * 2, "a": c["b"].sin()}, {"a": x, "b": xs[0]})
    chosen = m.ops.cond(n < 0, lambda: {"a": x, "b": x * 2}, lambda: {"b": x * 3, "a": x * 4})
    return looped["a"], looped["b"], chosen["a"], chosen["b"]


@habit
def scan_of_the_last_dimension_with_named_tuples(m, x, xs, n):
    def step(pair, column):
        return Pair(pair.right * column, pair.left.sin()), Pair(pair.left[None], pair.right.sum())

    return m.ops.scan(step, Pair(xs[..., 0], xs[..., 1]), xs, dim=2, reverse=True)


@habit
def scan_of_one_step_and_empty_containers(m, x, xs, n):
    no_output = m.ops.scan(lambda h, row: (m.linear(h) * row, ()), x, xs[:1], length=1)
    return no_output, m.ops.scan(lambda nothing, row: ([], row * x), [], xs)


@habit
def scan_returns_its_inputs(m, x, xs, n):
    return m.ops.scan(lambda h, row: (row, (row, h, x, 1.5)), x[0].expand(4, 3), xs)


@habit
def scan_of_integers_and_booleans(m, x, xs, n):
    def step(carry, row):
        (product, parity, h), (factor, flag) = carry, row
        return (product * factor % 7, parity ^ flag, h + factor * x), product

    return m.ops.scan(step, (n.int(), n > 0, x), (torch.arange(1, 5, device=x.device).int(), xs[0, :, 0] > 0))


@habit
def nested_maps_with_pytrees_and_arguments(m, x, xs, n):
    def inner(row, scale, power):
        return {"value": [m.ops.cond(row["a"].sum() > 0, torch.sin, torch.cos, (row["a"] * scale,)), row["b"] ** power]}

    return m.ops.map(lambda block, scale: m.ops.map(inner, {"a": block, "b": x}, scale, 2), xs[:2], x[0])


@habit
def vmap_in_the_body(m, x, xs, n):
    def step(h, row):
        return torch.vmap(lambda a, b, c: a * (b * c).sum().tanh())(h, row, x), None

    return m.ops.scan(step, x, xs)[0]


@habit
def gradient_of_a_closed_over_weight_in_chunks(m, x, xs, n):
    def chunk_loss(weight, row, target):
        return F.mse_loss(row @ weight, target)

    def step(total, row):
        (of_weight, of_row), value = torch.func.grad_and_value(chunk_loss, argnums=(0, 1))(m.linear.weight, row, x)
        return total + of_weight, (of_row, value)

    return m.ops.scan(step, torch.zeros_like(m.linear.weight), xs)


@habit
def stacked_weights_through_functional_call(m, x, xs, n):
    def step(h, weights):
        return torch.func.functional_call(m.linear, weights, h).tanh(), None

    return m.ops.scan(step, x, {"weight": xs[:, :3], "bias": xs[:, 3]})[0]


@habit
def layers_from_an_iterator_none_or_repeated(m, x, xs, n):
    stacks = iter(m.layers), [], [m.linear] * 3, [m.layers[0], m.layers[1], m.layers[0]]
    return [m.ops.scan_layers(layers, x) for layers in stacks]


@habit
def results_and_operands_written_afterwards(m, x, xs, n):
    start, operand = x * 2, x * 3
    (looped,) = m.ops.while_loop(lambda h: h.abs().sum() < 0, lambda h: (h + 1,), (start,))
    chosen = m.ops.cond(n < 0, torch.sin, lambda h: h.mul_(2), (operand,))
    return looped.mul_(5), start.add_(1), chosen, operand


@habit
def carry_and_output_made_under_no_grad(m, x, xs, n):
    def step(pair, row):
        with torch.no_grad():
            total, logged = pair[0] + row, m.linear(pair[1])
        return (total, pair[1] * row), (pair[0] * pair[1], logged)

    return m.ops.scan(step, (x, x.cos()), xs)


@habit
def map_accumulates_into_an_argument(m, x, xs, n):
    total = x * 1
    return m.ops.map(lambda row, into: into.add_(row) * 2, xs, total), total


@habit
def constant_selector_runs_one_branch_of_any_shape(m, x, xs, n):
    def step(row):
        return m.ops.cond(row.dim() == 1, torch.sin, torch.sum, (row,)), m.ops.switch(9, [torch.sum, m.linear], (row,))

    return m.ops.map(step, xs)


@pytest.mark.parametrize("target", [LOWERED] if ON_XLA else ["eager", LOWERED])
@pytest.mark.parametrize("name", HABITS)
def test_habit(name, target):
    compare(*build(HABITS[name]), target, grad=True, calls=1, zeros=name in UNTAKEN)


# Dynamo's graph holds the calls inside `torch.func`, which see a closed-over tensor before any mode does.
@pytest.mark.parametrize("name", ["vmap_in_the_body", "gradient_of_a_closed_over_weight_in_chunks"])
def test_transform_in_a_compiled_body(name):
    compare(*build(HABITS[name]), "openxla" if ON_XLA else "aot_eager", grad=True, calls=1, zeros=True)


def test_nested_maps_leave_python():
    """Stock `scan` cannot differentiate this nest, and tries to whenever an exported program runs with grad enabled."""
    compare(*build(nested_maps_with_pytrees_and_arguments), "openxla" if ON_XLA else "export", calls=1)


def sizes_choose_and_count(m, x, xs, n):
    rows, steps = x.shape[0], xs.shape[0]
    h = m.ops.cond(rows > steps, lambda: x + steps, lambda: x.new_ones(rows, 3))
    h = m.ops.switch(rows - 5, [torch.sin, torch.cos, m.linear], (h,))
    h, ys = m.ops.scan(lambda h, _: (h.sin(), h), h, None, length=steps)
    return ys, m.ops.while_loop(lambda i, k, h: i < k, lambda i, k, h: (i + 2, k + 1, h.cos()), (0, rows, h))


def data_chooses_and_counts(m, x, xs, n):
    positive, k = x[x > 0], n.item()
    h = m.ops.cond(positive.shape[0] > 8, lambda h: h + k, torch.cos, (positive,))
    h = m.ops.switch(k - 2, [torch.sin, torch.cos], (h,))
    i, h = m.ops.while_loop(lambda i, h: i > 1, lambda i, h: (i - 1, h.sin()), (k, h))
    return h, x.new_ones(i.item() + 1)


def inner_sizes_are_differences(m, x, xs, n):
    h = m.ops.cond(n > 2, torch.sin, torch.cos, (x[1:].t().contiguous(),))
    return m.ops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h.sin()), (0, h))


def data_gives_the_lengths(m, x, xs, n):
    positive, k = x[x > 0], n.item()
    total = k + positive.shape[0]
    counted = m.ops.while_loop(lambda i, h: i < total, lambda i, h: (i + 1, h.sin()), (0, x))
    scanned = m.ops.scan(lambda h, value: (h.sin() + value, h.cos()), x, positive)
    return counted, scanned, m.ops.fori_loop(0, k, lambda i, h: h.sin() + i, x)


@pytest.mark.parametrize("target", ["aot_eager", "export", "tuned"])
@pytest.mark.parametrize(
    "function", [sizes_choose_and_count, data_chooses_and_counts, inner_sizes_are_differences, data_gives_the_lengths]
)
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
@torch.no_grad()
def test_one_graph_serves_all_sizes(function, target):
    model, small = build(function)
    twin, model = reference(model), model.to(STOCK_DEVICE)
    large = torch.randn(7, 3, requires_grad=True), torch.randn(6, 7, 3, requires_grad=True), torch.tensor(2)
    if target == "export":
        dynamic = torch.export.Dim.AUTO
        shapes = {0: dynamic}, {0: dynamic, 1: dynamic}, None
        program = torch.export.export(model, to(small, STOCK_DEVICE), dynamic_shapes=shapes).module()
    else:
        torch._dynamo.reset()
        compiler = hc.compile if target == "tuned" else functools.partial(torch.compile, backend=target)
        program = compiler(model, dynamic=True, fullgraph=True)
    assert_same(program(*to(small, STOCK_DEVICE)), twin(*small))
    if target == "tuned" and function is inner_sizes_are_differences:
        # Its loop first meets a square tensor, and sizes that are equal share a symbol until they differ.
        assert_same(program(*to(large, STOCK_DEVICE)), twin(*large))
        large = torch.randn(9, 3, requires_grad=True), torch.randn(2, 9, 3, requires_grad=True), torch.tensor(4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(program(*to(large, STOCK_DEVICE)), twin(*large))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_backward_through_a_size_that_depends_on_the_data():
    def run(x):
        return hc.cond(x.sum() > 0, torch.sin, torch.cos, (hc.map(torch.exp, x[x > 0]),)).sum()

    x = torch.randn(9, device=STOCK_DEVICE, requires_grad=True)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad(run(x), x))


def test_a_float_from_item_passes_into_an_exported_branch():
    def run(m, x):
        scale = x.sum().item()
        return m.ops.cond(x[0] > 0, lambda: x + scale, lambda: x * scale)

    model = Fn(run)
    program = hc.export(model, (torch.ones(3),)).module()
    for x in (torch.rand(3), -torch.rand(3)):
        assert_same(program(x), reference(model)(x))


def test_one_in_a_container_is_refused_by_name():
    def run(m, x):
        scales = [x.sum().item()]
        return hc.cond(x[0] > 0, lambda: x + scales[0], lambda: x * scales[0])

    with pytest.raises(hc.TraceError, match="Close over the 0-d tensor"):
        hc.export(Fn(run), (torch.ones(3),))
    assert not torch.nn.modules.module._global_buffer_registration_hooks  # 2.9's export leaves one when it fails.


def test_a_mismatch_of_dynamic_sizes_is_named():
    def run(x):
        return hc.cond(x.sum() > 0, lambda: x[2:].sin(), lambda: x.sin())

    with pytest.raises(Exception, match="branch 0 and branch 1 return different things"):
        torch.compile(run, backend="aot_eager", dynamic=True, fullgraph=True)(torch.ones(5))


def test_a_write_to_xs_that_autograd_refuses_first():
    with pytest.raises(hc.StateError, match="writes to `xs`"):
        hc.map(lambda row: row.add_(1), torch.ones(3, 2, requires_grad=True) * 2)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_keeps_both_branches_and_their_backward(mode):
    def slope(pred, x):
        return torch.autograd.grad(hc.cond(pred, torch.sin, torch.exp, (x,)).sum(), x)[0]

    x, pred = torch.randn(3, device=STOCK_DEVICE, requires_grad=True), torch.tensor(True, device=STOCK_DEVICE)
    graph = make_fx(slope, tracing_mode=mode)(pred, x)
    assert_same([graph(pred, x), graph(~pred, x)], [x.cos(), x.exp()])


def test_scan_of_no_steps_hands_on_the_gradient():
    x = torch.randn(4, 3, device=DEVICE, requires_grad=True)
    with hc.lowered():
        final, ys = hc.scan(lambda h, _: (h.sin(), h), x, (), length=0)
    final.sum().backward()
    assert ys.shape == (0, 4, 3) and x.grad.eq(1).all()


def repeat(step, x):
    return hc.fori_loop(0, 2, step, x)


REFUSED = {
    "integer predicate": (lambda x: hc.cond(x.long().sum(), torch.sin, torch.cos, (x,)), "one boolean"),
    "cond_fn returns 0": (lambda x: hc.while_loop(lambda h: 0, torch.sin, (x,)), "one boolean"),
    "list for a tuple": (lambda x: hc.while_loop(lambda p: p[0].sum() > 99, lambda p: ([*p],), ((x, x),)), "structure"),
    "item": (lambda x: repeat(lambda i, h: h + x[i.item()], x), "reads the value"),
    "unique": (lambda x: repeat(lambda i, h: h + h.unique().sum(), x), "depends on the data"),
    "ranks of branches": (lambda x: hc.cond(x.sum() > 0, lambda: x[0], lambda: x), "different things"),
    "map writes its slice": (lambda x: hc.map(lambda row: row.add_(1), x), "writes to `xs`"),
    "functionalize": (lambda x: torch.func.functionalize(hc.map)(torch.sin, x.cpu()), "`torch.func` transform"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_difference_is_refused_by_name(name):
    function, message = REFUSED[name]
    with pytest.raises(hc.HopCompatError, match=message), hc.lowered():
        function(torch.ones(4, 3, device=DEVICE))


def test_tuple_goes_to_a_layer_whole():
    """It is spread, as torch_xla does, only over a layer that needs more arguments."""
    layers = [Fn(lambda m, pair: (pair[1], m.linear(pair[0])), linear=nn.Linear(3, 3)) for _ in range(3)]
    pair = torch.randn(3), torch.randn(3)
    expected = nn.Sequential(*layers)(pair)
    with hc.lowered():
        actual = hc.scan_layers([layer.to(DEVICE) for layer in layers], tuple(x.to(DEVICE) for x in pair))
    assert_same(actual, expected)
