"""What a trace cannot see is not constant: changes between calls and between trips, and what a trace leaves behind."""

import argparse
import collections
import configparser
import contextlib
import contextvars
import cProfile
import datetime
import enum
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import operator
import os
import pathlib
import pdb
import queue
import random
import sys
import threading
import time
import types
import uuid
import warnings
import weakref

import numpy as np
import plain
import pytest
import torch
from harness import DEVICE, ON_XLA, STOCK_DEVICE, assert_same, lowerings
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import hopcompat as hc
from hopcompat._backends import compilers
from hopcompat._compat import settings
from hopcompat._state import snapshot


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    """Guards and snapshots are the same whatever runs the graphs."""
    monkeypatch.setattr(compilers.Fastest, "__call__", lambda self, *args: compilers.interpreted(*args))


def steps(x, read):
    for _ in range(4):
        x = x * 0.5 + read()
    return x


def by_operator(x, read):
    return hc.fori_loop(0, 4, lambda i, h: h * 0.5 + read(), x)


def fresh(function):
    """A compiled function with no programs yet."""
    return hc.compile(functools.partial(function))


def start():
    return torch.ones(2, device=STOCK_DEVICE)


def module_from(text, file="<string>"):
    module = types.ModuleType("settings")
    exec(compile(text, file, "exec"), vars(module))
    module.__file__ = file
    return module


# Changes between calls. Each case gives a function that reads a number, and one that changes it.


def cached_object(maxsize):
    settings = functools.lru_cache(maxsize)(lambda n: types.SimpleNamespace(rate=float(n)))
    settings(1), settings(2), settings(3)
    return lambda: settings(2).rate, lambda: setattr(settings(2), "rate", 7.0)


def cleared_cache(patch):
    rates = [1.0]
    rate = functools.lru_cache(lambda: rates[0])
    return rate, lambda: (rates.insert(0, 7.0), rate.cache_clear(), rate())


def config_parser(patch):
    config = configparser.ConfigParser()
    return lambda: config.getfloat("a", "rate", fallback=1.0), lambda: config.read_dict({"a": {"rate": "7"}})


def in_a_module(read):
    config = module_from("rate_a = 1.0\ndef lookup(name): return globals().get(name, 2.0)")
    return lambda: read(config, "a"), lambda: vars(config).update(rate_a=7.0, rate_b=7.0)


def metaclass(patch):
    class Meta(type):
        _rate = 1.0

        def __call__(cls):
            return type(cls)._rate

    kind = Meta("Config", (), {})
    return lambda: kind(), lambda: setattr(Meta, "_rate", 7.0)


def new_attribute(holder, name=None):
    if name is None:
        return lambda: getattr(holder, "rate", 1.0), lambda: setattr(holder, "rate", 7.0)
    return lambda: getattr(holder, name.lower(), 1.0), lambda: setattr(holder, "rate", 7.0)


def through_a_proxy(patch):
    real = nn.Identity()
    read, _ = new_attribute(weakref.proxy(real))
    return read, lambda: setattr(real, "rate", 7.0)


def entry(table, read, change):
    holder = types.SimpleNamespace(table=table)
    return lambda: read(holder), lambda: change(table)


def by_id(patch):
    holder = types.SimpleNamespace(key=nn.Identity(), other=nn.Identity())
    rates = {id(holder.key): 1.0, id(holder.other): 7.0}
    return lambda: rates[id(holder.key)], lambda: vars(holder).update(key=holder.other, kept=holder.key)


def cached_method(patch):
    rate = functools.lru_cache(lambda layer: layer.p)
    holder = types.SimpleNamespace(layer=nn.Dropout(0.25), other=nn.Dropout(0.5))
    return lambda: rate(holder.layer), lambda: setattr(holder, "layer", holder.other)


def by_attrgetter(patch):
    holder, get = types.SimpleNamespace(rate=1.0), operator.attrgetter("rate")
    return lambda: get(holder), lambda: setattr(holder, "rate", 7.0)


def shown(options):
    return lambda: float(len(repr(options))), lambda: setattr(options, "rate", 7.25)


def on_an_enum(patch):
    member = enum.Enum("Phase", "TRAIN").TRAIN
    member.rate = 1.0
    return lambda: member.rate, lambda: setattr(member, "rate", 7.0)


def user_dict(patch):
    table = type("Table", (collections.UserDict,), {})(rate=1.0)
    return lambda: table["rate"], lambda: table.update(rate=7.0)


def level_of_a_parent(patch):
    logger = logging.Logger("child")
    logger.parent = logging.Logger("parent", logging.INFO)
    return lambda: float(logger.getEffectiveLevel()), lambda: logger.parent.setLevel(logging.ERROR)


BETWEEN_CALLS = {
    "a logger's level": level_of_a_parent,
    "threads": lambda patch: (lambda: float(torch.get_num_threads()), lambda: torch.set_num_threads(3)),
    "bounded cache": lambda patch: cached_object(8),
    "unbounded cache": lambda patch: cached_object(None),
    "cleared cache": cleared_cache,
    "environ": lambda patch: (lambda: float(os.environ.get("HC_RATE", 1)), lambda: patch.setenv("HC_RATE", "7")),
    "getenv": lambda patch: (lambda: float(os.getenv("HC_RATE", "1")), lambda: patch.setenv("HC_RATE", "7")),
    "argv": lambda patch: (lambda: float(len(sys.argv)), lambda: patch.setattr(sys, "argv", [*sys.argv, "more"])),
    "ConfigParser": config_parser,
    "module by getattr": lambda patch: in_a_module(lambda config, end: getattr(config, f"rate_{end}")),
    "module by vars": lambda patch: in_a_module(lambda config, end: vars(config)["rate_" + end]),
    "new in a module": lambda patch: in_a_module(lambda config, end: getattr(config, "rate_b", 1.0)),
    "globals()": lambda patch: in_a_module(lambda config, end: config.lookup("rate_" + end)),
    "metaclass": metaclass,
    "on a weight": lambda patch: new_attribute(nn.Parameter(torch.ones(1))),
    "on a weight, by a computed name": lambda patch: new_attribute(nn.Parameter(torch.ones(1)), "RATE"),
    "on a function": lambda patch: new_attribute(lambda: None),
    "thread-local": lambda patch: new_attribute(threading.local()),
    "weak proxy": through_a_proxy,
    "absent entry": lambda patch: entry({}, lambda h: h.table.get("a", 1.0), lambda table: table.update(a=7.0)),
    "last item": lambda patch: entry([1.0], lambda h: h.table[-1], lambda table: table.append(7.0)),
    "entry and length": lambda patch: entry({"a": 1.0}, lambda h: h.table["a"] + len(h.table), lambda t: t.update(b=1)),
    "id as a key": by_id,
    "cached method": cached_method,
    "attrgetter": by_attrgetter,
    "on an enum's member": on_an_enum,
    "UserDict": user_dict,
    "repr of a SimpleNamespace": lambda patch: shown(types.SimpleNamespace(rate=1.0)),
    "repr of parsed arguments": lambda patch: shown(argparse.Namespace(rate=1.0)),
    "swapped in NumPy": lambda patch: (lambda: float(np.cbrt(8)), lambda: patch.setattr(np, "cbrt", abs)),
}


@pytest.mark.parametrize("name", BETWEEN_CALLS)
def test_a_change_between_calls_makes_one_new_program(name, monkeypatch):
    (read, change), function, results = BETWEEN_CALLS[name](monkeypatch), hc.compile(hc.roll(steps)), []
    for action in (lambda: None, change):
        action()
        results.append(steps(start(), read))
        for is_traced in (True, False):
            with lowerings() as seen:
                assert_same(function(start(), read), results[-1])
            assert bool(seen) == is_traced
    assert not torch.equal(*results)


def test_an_entry_that_is_not_read_may_change(monkeypatch):
    options = type("Options", (), {})()
    vars(options).update(table={"rate": 2.0, "step": 0.0}, history=[3.0], step=0.0)
    square = functools.lru_cache(lambda n: float(n * n))

    def read():
        return options.table["rate"] + options.table.get("shift", 1.0) + options.history[0] + square(2)

    function = fresh(by_operator)
    with lowerings() as seen:
        for step in (0.5, 1.5, 2.5):
            options.step = options.table["step"] = square(step)
            options.history.append(step), monkeypatch.setenv("HC_UNREAD", str(step))
            assert_same(function(start(), read), steps(start(), read))
    assert len(seen) == 1


class Rounding(torch.overrides.TorchFunctionMode):
    def __init__(self, digits):
        super().__init__()
        self.digits = digits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.round(decimals=self.digits) + 1 if "tanh" in str(func) else result


@pytest.mark.parametrize("wrap", [hc.lowered(), fresh], ids=["lowered", "compiled"])
def test_a_function_mode_acts_once_on_each_call_of_the_body(wrap):
    def run(ops, x):
        return ops.fori_loop(0, 2, lambda i, h: ops.map(torch.tanh, h) - (h / 3).tanh(), x)

    function = wrap(run)
    for mode in (contextlib.nullcontext(), Rounding(1), Rounding(0), contextlib.nullcontext()):
        with mode, lowerings() as seen:
            assert_same(function(hc, start()), run(plain, start()))
        assert seen or not isinstance(mode, Rounding)


def test_autocast_on_any_device_and_tf32_are_settings():
    before = settings()
    for device in ("cpu", "cuda", "xla", "mps", "xpu", "hpu", "privateuseone"):
        torch.set_autocast_enabled(device, True)
        try:
            assert settings() != before
        finally:
            torch.set_autocast_enabled(device, False)
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert settings() != before
    finally:
        matmul.fp32_precision = precision


def test_a_first_call_at_a_debugger_s_prompt_is_guarded():
    (read, change), function = new_attribute(types.SimpleNamespace()), fresh(by_operator)
    commands, tracer = io.StringIO("p function(start(), read)\nc\n"), sys.gettrace()
    with lowerings() as seen:
        pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
        function(start(), read)
        sys.settrace(tracer)
    assert len(seen) == 1
    change()
    assert_same(function(start(), read), steps(start(), read))


def test_under_a_profiler_reads_are_still_seen():
    (read, change), function = new_attribute(types.SimpleNamespace()), fresh(by_operator)
    function(start(), lambda: 0.0)  # Imports are slow under a profiler.
    with cProfile.Profile():
        function(start(), read)
        with pytest.raises(hc.StateError, match=r"time\.time"):
            function(start(), lambda: time.time())
    change()
    assert_same(function(start(), read), steps(start(), read))


def test_a_failed_check_does_not_run_the_loop_again():
    def body(i, h):
        if (h < 0).any():
            raise ValueError("negative")
        return h + 1

    function = hc.compile(lambda x: hc.fori_loop(0, 2, body, x))
    function(start())
    with lowerings() as seen, pytest.raises(ValueError, match="negative"):
        function(-start())
    function = hc.compile(lambda x: hc.fori_loop(0, 2, lambda i, h: torch._assert_async(h[0] > 0, "low") or h, x))
    function(start())
    with lowerings() as more, pytest.raises(RuntimeError, match="low"):
        function(-start())
    assert not seen and not more


# Sizes


def in_an_if(ops, h, table, n):
    if h.sum() > 0:
        h = h + torch.arange(table.shape[0], device=h.device).sum()
    return h


def in_an_inner_loop(ops, h, table, n):
    return ops.fori_loop(0, 2, lambda i, g: g + table.shape[0], h)


def in_a_pattern(ops, h, table, n):
    match n:
        case int():
            return h + n
    return h


def asked_if_int(ops, h, table, n):
    size = table.shape[0]
    return h + size if isinstance(size, int) else h


SIZES = {
    "in an if": in_an_if,
    "in an inner loop": in_an_inner_loop,
    "in a pattern": in_a_pattern,
    "tested for int": asked_if_int,
    "int in a string": lambda ops, h, table, n: h + float(f"{n}" == "5"),
    "shape in a string": lambda ops, h, table, n: h + float("5" in str(table.shape)),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_size_that_varies_is_never_the_one_of_the_trace(name):
    def run(ops, x, table, n):
        return ops.fori_loop(0, 2, lambda i, h: step(ops, h, table, n), x)

    step, function = SIZES[name], hc.compile(run)
    with lowerings() as seen:
        for n in (3, 4, 5, 6):
            arguments = start(), torch.ones(n, device=STOCK_DEVICE), n
            assert_same(function(hc, *arguments), run(plain, *arguments))
    assert seen


# Reads that differ on each trip

EVENT = threading.Event()
CLOCK = functools.partial(time.perf_counter)
VOLATILE = {
    "time.perf_counter": lambda: CLOCK(),
    "time.monotonic": lambda: time.monotonic(),
    "datetime.now": lambda: datetime.datetime.now().second,
    "urandom": lambda: uuid.uuid4().int % 2,
    "random.seed": lambda: random.Random().random(),
    "Event.is_set": lambda: float(EVENT.is_set()),
    "breakpoint": lambda: breakpoint(),
    "open": lambda: len(pathlib.Path(__file__).read_text()),
    "start_": lambda: threading.Thread(target=int).start(),
}


@pytest.mark.parametrize("name", VOLATILE)
def test_an_operator_names_a_volatile_call(name):
    def read():
        with contextlib.suppress(Exception):
            return VOLATILE[name]()
        return 0.0

    with hc.lowered(), pytest.raises(hc.StateError, match=f"The body calls `.*{name}"):
        by_operator(start(), read)
    assert sys.getprofile() is None and gc.isenabled()


def test_a_time_budget_ends_nested_rolled_loops():
    def refine(x, clock):
        for _ in range(3):
            deadline = time.monotonic() + 0.01
            while time.monotonic() < deadline:
                x = x * 1
            x = x + 1
        return x

    with pytest.warns(UserWarning, match=r"time\.monotonic"):
        assert_same(hc.compile(hc.roll(refine))(start(), None), start() + 3)


def test_a_trace_takes_no_line_from_a_file(tmp_path):
    (tmp_path / "numbers").write_text("1\n2\n3\n4\n5\n")
    with open(tmp_path / "numbers") as ours, open(tmp_path / "numbers") as theirs:
        with pytest.warns(UserWarning, match="readline"):
            actual = hc.compile(hc.roll(steps))(start(), lambda: float(ours.readline()))
        assert_same((actual, ours.read()), (steps(start(), lambda: float(theirs.readline())), theirs.read()))


@pytest.mark.filterwarnings("ignore:from a body")
def test_messages_imports_and_pure_builtins_still_lower(monkeypatch):
    stream = module_from("import time\nstamps = []\ndef write(text): stamps.append(time.time())")  # as in a notebook
    monkeypatch.setattr(sys, "stdout", stream)
    logger = logging.Logger("of a body")
    logger.addHandler(logging.StreamHandler(io.StringIO()))

    def read():
        import colorsys

        logger.warning("a trip"), warnings.warn("from a body", stacklevel=1), print("a trip")
        return colorsys.rgb_to_yiq(1, 1, 1)[0] + float(np.linspace(0, 1, 3).sum()) + len(os.path.join("a", "b"))

    with lowerings() as seen:
        assert_same(fresh(by_operator)(start(), read), steps(start(), read))
    assert len(seen) == 1


# State that moves on each trip. Each case gives a function that moves it, and returns a number.


def counting(holder, name="count"):
    def tick():
        setattr(holder, name, getattr(holder, name) + 1)
        return getattr(holder, name)

    setattr(holder, name, 0)
    return tick


def counting_item(holder, key):
    def tick():
        holder[key] += 1
        return holder[key] * 1.0

    return tick


def installed(text):
    return module_from(text, os.path.join(snapshot._INSTALLED[0], "settings.py")).tick


def from_a_queue():
    items = queue.Queue()
    [items.put(number) for number in range(20)]
    return items.get


def in_a_context_variable():
    count = contextvars.ContextVar("count", default=0)
    return lambda: (count.set(count.get() + 1), count.get())[1]


def in_a_module_s_list():
    module, name = module_from("counts = [0]"), "COUNTS"

    def tick():
        getattr(module, name.lower())[0] += 1
        return getattr(module, name.lower())[0]

    return tick


def rotating(table):
    def tick():
        first = [*table][0]  # noqa: RUF015
        table[first] = table.pop(first)
        return table[first]

    return tick


CARRIED = {
    "private class attribute": lambda: counting(type("Clock", (), {}), "_now"),
    "thread-local": lambda: counting(threading.local()),
    "attribute of a function": lambda: counting(lambda: None),
    "attribute of a tensor": lambda: counting(torch.ones(1)),
    "UserDict": lambda: counting_item(collections.UserDict(count=0), "count"),
    "ChainMap": lambda: counting_item(collections.ChainMap({"count": 0}), "count"),
    "in a module, by getattr": in_a_module_s_list,
    "installed global": lambda: installed("n = 0\ndef tick():\n global n\n n += 1\n return n"),
    "installed class": lambda: installed("class A:\n _n = [0]\ndef tick():\n A._n[0] += 1\n return A._n[0]"),
}
UNCARRIED = {
    "Queue": from_a_queue,
    "large array": lambda: counting_item(np.zeros(20_000), 7),
    "bytearray": lambda: counting_item(bytearray(1), 0),
    "StringIO": lambda: (lambda text: lambda: text.write("a") + text.tell())(io.StringIO()),
    "memoryview": lambda: counting_item(memoryview(bytearray(1)), 0),
    "ContextVar": in_a_context_variable,
    "order of a dict": lambda: rotating({"a": 1.0, "b": 2.0, "c": 5.0}),
    "order of an OrderedDict": lambda: rotating(collections.OrderedDict(a=1.0, b=2.0, c=5.0)),
    "generator": lambda: (lambda numbers: lambda: numbers.send(None))(number for number in range(20)),
    "installed generator": lambda: installed("import numpy\nr = numpy.random.RandomState(0)\ntick = lambda: r.rand()"),
}


@pytest.mark.parametrize("name", [*CARRIED, *UNCARRIED])
def test_state_moves_once_a_trip(name):
    make, function = {**CARRIED, **UNCARRIED}[name], hc.compile(hc.roll(steps))
    ours, theirs = make(), make()
    with lowerings() as seen, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(function(start(), ours), steps(start(), theirs))
    assert ours() == theirs()
    assert (bool(seen), len(caught)) == (name in CARRIED, name in UNCARRIED)


@pytest.mark.parametrize("make", [lambda: map(float, range(9)), lambda: itertools.cycle([1.0, 2.0])])
def test_an_operator_refuses_to_advance_an_iterator(make):
    numbers = make()
    next(numbers), next(numbers), next(numbers)
    with hc.lowered(), pytest.raises(hc.StateError, match="`numbers`"):
        by_operator(start(), lambda: next(numbers))


# What a trace leaves behind


@pytest.mark.parametrize(
    "look",
    [lambda model: None, lambda model: len(model.inbox), lambda model: dir(model)],
    ids=["unnamed", "read", "reflective"],
)
def test_another_thread_s_writes_stay(look):
    model, asked, done = nn.Identity(), threading.Semaphore(0), threading.Semaphore(0)
    model.inbox, model.senders, model.trips, sent = [], {}, 0, []

    def serve():
        while asked.acquire() and not hasattr(model, "is_closed"):
            model.inbox.append(1), sent.append(1)
            model.senders[len(sent)] = None
            done.release()

    def read():
        asked.release(), done.acquire()
        model.trips += 1
        look(model)
        return model(1.0)

    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        with hc.lowered():
            actual = by_operator(start(), read)
    finally:
        model.is_closed = True
        asked.release(), thread.join()
    assert len(model.inbox) == len(model.senders) == len(sent) > 0 and model.trips == 4
    assert_same(actual, steps(start(), lambda: 1.0))


def test_a_layer_s_own_writes_are_kept_beside_another_thread():
    layers, found, over = [nn.Linear(2, 2).to(STOCK_DEVICE) for _ in range(3)], {}, threading.Event()
    for layer in layers:
        layer.register_forward_hook(lambda layer, _, y: found.update({layer: y}))
    (thread := threading.Thread(target=over.wait, daemon=True)).start()
    try:
        with hc.lowered(), lowerings() as seen:
            hc.scan_layers(layers, start())
    finally:
        over.set(), thread.join()
    actual = [found.pop(layer) for layer in layers]
    nn.Sequential(*layers)(start())
    assert_same(actual, [found[layer] for layer in layers])
    assert seen


@pytest.mark.parametrize("maxsize", [None, 4])
@pytest.mark.parametrize("run", [by_operator, hc.roll(steps)], ids=["operator", "rolled"])
def test_a_cache_gets_the_tensor_of_the_first_trip(run, maxsize):
    device = torch.ones(1, device=DEVICE).device
    noise = functools.lru_cache(maxsize)(lambda n: torch.rand(n, device=device))
    kept = noise(1)
    with hc.lowered(), lowerings() as seen:
        actual = run(torch.ones(2, device=DEVICE), lambda: noise(2))
    assert seen and noise(1) is kept and type(noise(2)) is torch.Tensor
    assert_same(actual, steps(torch.ones(2, device=DEVICE), lambda: noise(2)))


def test_a_branch_leaves_no_traced_tensor_in_a_cache():
    ramp = functools.lru_cache(lambda: torch.arange(2.0, device=STOCK_DEVICE))
    with hc.lowered():
        actual = hc.cond(start()[0] > 0, lambda x: x + ramp(), lambda x: x - ramp(), (start(),))
    assert_same(actual, start() + ramp())


def test_parametrizations_are_computed_once_where_they_are_cached():
    def run(x, layer):
        for _ in range(4):
            x = layer(x).tanh()
        return x

    def results(function):
        torch.manual_seed(0)
        layers, found = [parametrizations.spectral_norm(nn.Linear(2, 2)).to(STOCK_DEVICE) for _ in range(2)], []
        for layer, context in [*itertools.product(layers, [parametrize.cached]), (layers[0], contextlib.nullcontext)]:
            layer.parametrizations.weight.original.data.normal_()
            with context():
                y = function(start(), layer) + layer(start())
            found.append(
                (y, torch.autograd.grad(y.sum(), list(layer.parameters())), [*map(torch.clone, layer.buffers())])
            )
        return found

    with lowerings() as seen:
        assert_same(results(hc.compile(hc.roll(run))), results(run))
    assert seen


@pytest.mark.skipif(DEVICE != "cpu" or ON_XLA, reason="an accelerator's runtime does not survive a fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_child_that_is_forked_during_a_trace_can_trace(is_waiting, monkeypatch):
    monkeypatch.setattr("hopcompat._ir.tracer._FORK_PATIENCE", 0.1 if is_waiting else 60)
    tracing, forked, attention = threading.Event(), threading.Event(), nn.functional.scaled_dot_product_attention

    def read():
        tracing.set()
        forked.wait(60 if is_waiting else 0.2)
        return 1.0

    def child():
        assert nn.functional.scaled_dot_product_attention is attention
        assert_same(hc.lowered()(by_operator)(start(), lambda: 1.0), steps(start(), lambda: 1.0))

    thread = threading.Thread(target=hc.lowered()(by_operator), args=(start(), read))
    worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    thread.start(), tracing.wait(), worker.start(), forked.set(), thread.join(), worker.join(60)
    assert worker.exitcode == 0


def clipped(h):
    for _ in range(8):  # Traced as one region, these make too many paths.
        if h.sum() > 1:
            h = h / 2
    return h


def test_an_if_in_a_function_that_the_collector_has_frozen():
    gc.freeze()
    try:
        with hc.lowered():
            actual = hc.map(lambda h: clipped(h), 9 * start())
    finally:
        gc.unfreeze()
    assert_same(actual, plain.map(clipped, 9 * start()))
