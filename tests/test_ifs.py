"""Python's `if` on a tensor in a body. No body here has an `assert` that pytest rewrites, unless it is about that."""

import random
import textwrap

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, LOWERED, ON_XLA, Fn, assert_same, compare, lowerings, reference
from torch import nn

import hopcompat as hc


def sides(m, h, x):
    if x[0, 0] > 0:
        scratch = m.norm(h)
        h = scratch + x
    elif x[0, 1] > 0:
        h = m.linear(h)
    else:
        m.count.add_(1)
    return h


def boolean(m, h, x):
    a, b, c = x[0] > 0
    return h.sin() if (a and not b) or c else h * x


def guarded(m, h, x):
    i = (x[0, 0] * 4).long().abs()
    return h + 1 if i < len(x) and x[i, 0] > 0 else h * x


def infinite_side(m, h, x):
    value = m.linear(x)[0, 0]
    return h + (value.log() if value > 0 else (-value).sqrt())


def numbers(m, h, x):
    scale = 2 if x[0, 0] > 0 else 0.5
    hits = sum(1 for value in x[1] if value > 0)
    return h * scale / 2 + (x if hits >= 2 else -x) + max(x[2, 0], x[2, 1])


def number_or_tensor(m, h, x):
    noise = 0
    if x[0, 0]:
        noise = m.linear(x) if x[0, 0] > 0 else 0
    return h + noise


def number_as_a_size(m, h, x):
    count = 1 if x[0, 0] > 0 else 3
    for _ in range(count):
        h = m.linear(h).tanh()
    return h


def objects(m, h, x):
    function = m.linear if x[0, 0] > 0 else m.norm
    return function(h + x)


def exits(m, h, x):
    for row in x:
        if row[0] > 0.5:
            continue
        h = h + row
        if row[1] > 0.5:
            break
    if h.sum() > 3:
        return h / 2
    return h


def alias_written(m, h, x):
    target = m.total if x[0, 0] > 0 else m.other
    target += x.detach()
    return h + m.total


def alias_read(m, h, x):
    h = h * 1
    seen = h if x[0, 0] > 0 else x
    h += 1
    return h * seen.detach()


def helper_inside(m, h, x):
    def clip(value):
        return value if value.abs().max() < 1 else value / value.abs().max()

    return clip(h) + (lambda: x if torch.equal(x > 0, x > 0.1) else -x)()


def caught(m, h, x):
    def checked(value):
        if value[0, 0] > 0:
            raise KeyError("too large")
        return value

    try:
        return h + checked(x)
    except KeyError:
        return h * x


def assigned(m, h, x):
    if m.norm(x)[0, 0] > 0:
        m.total = m.total + x.detach()
    with torch.no_grad():
        step = x if x[1, 1] > 0 else h
    return h + m.total + step


def inside_torch(m, h, x):
    return h + F.gaussian_nll_loss(h, x, x.exp()) + torch.distributions.Normal(h, x.exp()).log_prob(x).tanh()


def identity(m, h, x):
    is_low = False
    if x[0, 0] < 0:
        is_low = True
    return h + x if is_low is True else h * x


def search(m, h, x):
    found = x >= x.median()
    row, column = found.nonzero()[1]
    return h * x[row, column] + x[found.nonzero(as_tuple=True)[0][-1]] + torch.nonzero(x[0] == x[0].max())[0, 0]


def in_a_nested_loop(m, h, x):
    return m.ops.scan(lambda h, row: (h * row if row[0] > 0 else h + row, None), h, x)[0]


BODIES = [
    *(sides, boolean, guarded, infinite_side, numbers, number_or_tensor, number_as_a_size, objects, exits),
    *(alias_written, alias_read, helper_inside, caught, assigned, inside_torch, in_a_nested_loop, identity, search),
]


def model_of(body):
    def run(m, xs):
        return m.ops.scan(lambda h, x: (h := body(m, h, x), h.sum()), xs[0], xs)

    state = {"count": torch.tensor(0), "total": torch.zeros(4, 3), "other": torch.zeros(4, 3)}
    return Fn(run, linear=nn.Linear(3, 3), norm=nn.BatchNorm1d(3), **state)


def cases():
    for number, body in enumerate(BODIES):
        for shift, target in enumerate([LOWERED, "tuned"] if ON_XLA else [LOWERED, "tuned", "export"]):
            is_sampled = (number % 3 == 0 and not shift) if ON_XLA else not shift or number % 5 == shift
            yield pytest.param(
                body, target, marks=() if is_sampled else pytest.mark.full, id=f"{body.__name__}-{target}"
            )


@pytest.mark.parametrize(("body", "target"), list(cases()))
def test_a_body_with_an_if(body, target):
    code, xs = body.__code__, torch.randn(12, 4, 3, requires_grad=target != "export")
    seen = compare(model_of(body), (xs,), target, grad=target != "export", zeros=True, calls=1 + (target == "tuned"))
    assert seen[-1].call.trips == 12 and body.__code__ is code


def test_ten_ifs_cost_few_traces(capsys):
    def body(x):
        print("ran")
        h = x[0]
        for k in range(10):
            if x[k] > 0:
                doubled = h * 2
                h = doubled + x[k]
            else:
                h = h - 1
        return h + torch.stack([value.sin() if value > 0 else -value for value in x]).prod()

    xs = torch.randn(6, 10)
    with hc.lowered():
        actual = hc.map(body, xs.to(DEVICE))
    assert capsys.readouterr().out.count("ran") <= 4
    assert_same(actual, torch.stack([body(x) for x in xs]))


def test_a_body_without_source_forks_as_a_whole():
    body = eval("lambda x: (x.sin() if x[0] > 0 else x) * (2 if x[1] > 0 else 3)")
    xs = torch.randn(8, 2)
    with hc.lowered():
        assert_same(hc.map(body, xs.to(DEVICE)), torch.stack([body(x) for x in xs]))


def test_a_file_that_was_edited_since_is_not_believed(tmp_path):
    text = "def body(x):\n    if x[0] > 0:\n        x = x * 2\n    return x\n"
    (path := tmp_path / "edited.py").write_text(text.replace("2", "5"))
    namespace, xs = {}, torch.randn(8, 2)
    exec(compile(text, str(path), "exec"), namespace)
    with hc.lowered():
        assert_same(hc.map(namespace["body"], xs.to(DEVICE)), torch.stack([namespace["body"](x) for x in xs]))


def test_past_the_limit_the_error_names_the_line():
    def body(x):
        while x > 1:
            x = x / 2
        return x

    xs = torch.tensor([3.0, 9.0]).to(DEVICE)
    with hc.lowered(), pytest.raises(hc.TraceError, match=rf"(?s)64 paths.*py:{body.__code__.co_firstlineno + 1}$"):
        hc.map(body, xs)
    with hc.lowered():
        halved = hc.map(lambda x: hc.while_loop(lambda x: x > 1, lambda x: x / 2, (x,))[0], xs)
    assert_same(halved, torch.tensor([0.75, 0.5625]))


def test_sides_that_return_different_things():
    with hc.lowered(), pytest.raises(hc.CarryError, match=r"(?s)`if` on a tensor.*float32\[2\].*float32\[1, 2\]"):
        hc.map(lambda x: x if x[0] > 0 else x[None], torch.randn(3, 2).to(DEVICE))


class Refusal(LookupError):
    def __init__(self, code, reason):
        super().__init__(f"{reason} ({code})")


def validating(m, xs):
    def body(x):
        if x.min() < -5:
            raise Refusal(3, f"{x.min().item():.1f} is too low")
        assert not x.isnan().any(), "a hole"
        return m.norm(x)

    return m.ops.map(body, xs)


@pytest.mark.parametrize("target", [LOWERED, "tuned"] if ON_XLA else [LOWERED, "tuned", "export"])
def test_a_side_that_raises_is_a_check(target):
    model, xs = Fn(validating, norm=nn.BatchNorm1d(3)), torch.randn(4, 5, 3)
    twin, model = reference(model), model.to(DEVICE)
    with lowerings() as seen:
        if target == "export":
            function = hc.export(model, (xs.to(DEVICE),)).module()
        else:
            function = hc.compile(model) if target == "tuned" else hc.lowered()(model)
        assert_same(function(xs.to(DEVICE)), twin(xs))
    assert {lowering.call.kind for lowering in seen} == {"scan"}
    for first, second, error, message in (
        (-9, torch.nan, Refusal, r"too low \(3\)"),
        (torch.nan, -9, AssertionError, "a hole"),
    ):
        xs[1, 0, 0], xs[2, 0, 0] = first, second
        with pytest.raises(RuntimeError if target == "export" else error, match=message):
            function(xs.to(DEVICE))
    assert model.norm.num_batches_tracked == (0 if target == "export" else 4)


def test_a_raise_ends_a_while_loop():
    def body(n):
        if n > 20:
            raise TimeoutError("it does not converge")
        return n + 1

    with hc.lowered(), pytest.raises(TimeoutError, match="converge"):
        hc.while_loop(lambda n: n >= 0, body, (torch.tensor(0).to(DEVICE),))


@pytest.mark.parametrize("has_source", [True, False])
def test_a_side_sees_the_draw_that_chose_it(has_source):
    def with_source(x):
        return u if (u := torch.rand((), device=x.device)) < 0.5 and u < 0.25 else u + 10

    without = eval("lambda x: u if (u := torch.rand((), device=x.device)) < 0.5 and u < 0.25 else u + 10")
    with hc.lowered():
        ys = hc.map(with_source if has_source else without, torch.zeros(200).to(DEVICE)).cpu()
    low = ys < 10
    assert 25 < low.sum() < 75 and ys[low].max() < 0.25 and ys[~low].min() >= 10.25 and len(ys.unique()) > 190


def test_explain_shows_the_branch():
    model = model_of(boolean).to(DEVICE)
    loop, branch = hc.explain(model, torch.randn(3, 4, 3).to(DEVICE)).sites
    assert (loop.operator, branch.operator, branch.depth) == ("scan", "if", 1)
    assert branch.line.endswith(f":{boolean.__code__.co_firstlineno + 2}")


def generated(seed):
    choose = random.Random(seed)

    def value():
        return choose.choice(["a + b", "a * 0.5", "b.sin()", "a", "b", "x[0] * n", "a - x[1]"])

    def condition():
        tests = [f"x[{choose.randrange(4)}] > 0", "a > b", "n > 1", "not b > 0"]
        return f" {choose.choice(['and', 'or'])} ".join(choose.sample(tests, choose.choice([1, 1, 2])))

    def block(depth, count):
        for _ in range(count):
            kind = choose.randrange(8 if depth else 5)
            if kind < 2:
                yield f"{choose.choice('ab')} = {value()}"
            elif kind < 5:
                yield ["n += 1", "a += 1", f"b = {value()} if {condition()} else {value()}"][kind - 2]
            else:
                yield f"if {condition()}:"
                yield from (f"    {line}" for line in block(depth - 1, choose.choice([1, 2])))
                yield ["    pass", "    return a - b", "else:\n    n = 0"][kind - 5]

    lines = textwrap.indent(
        "\n".join(line.replace("\n", "\n" + line[: len(line) - len(line.lstrip())]) for line in block(2, 4)), "    "
    )
    return f"def body(x):\n    a, b, n = x[0] * 1, x[1] * 1, 0\n{lines}\n    return a + 2 * b + n\n"


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=pytest.mark.full if s > 3 - 3 * ON_XLA else ()) for s in range(40)]
)
def test_generated_bodies(seed, tmp_path):
    (path := tmp_path / "generated.py").write_text(generated(seed))
    namespace, xs = {}, torch.randn(24, 4)
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    with hc.lowered():
        assert_same(hc.map(namespace["body"], xs.to(DEVICE)), torch.stack([namespace["body"](x) for x in xs]))
