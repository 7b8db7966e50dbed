"""What a rolled loop prints, logs and warns is what the Python loop does: once a trip, in order, with real values."""

import contextlib
import io
import logging
import sys
import warnings

import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, lowerings, to
from roll_harness import LOWERED, prepared, stock_loops
from test_semantics import Holder
from tqdm import tqdm

import hopcompat as hc

pytestmark = pytest.mark.skipif(ON_XLA, reason="XLA has no host calls, so such loops stay Python")
logger = logging.getLogger("test_output")
TARGETS = [LOWERED, "compiled"]


def report(name, value):
    message = f"{name}: " + format(value, ".3f")
    logger.info(message.upper())


def formats(x):
    h = x[0]
    for t, row in enumerate(x):
        h = (h + row).sin()
        print("trip", t, f"{h.sum():.3f} {t:03d} {t!r}", "%d/%s" % (t, len(x)), "{:.2f}".format(h[0].item()))  # noqa: UP031, UP032
        print(round(h[1].item(), 2), (h > 0).tolist(), {"t": t}, h.shape, ", ".join([str(t), "a"]), file=sys.stderr)
        sys.stdout.write(f"{h.argmax()}\n")
    return h


def sometimes(x):
    h = x[0]
    for t in range(len(x)):
        h = (h + x[t]).sin()
        if t % 3 == 0:
            logger.warning("step %s of %d", t, len(x))
        for k in range(2):
            if h[k] > 0:
                report("entry", h[k].item())
        if h.isnan().any():
            warnings.warn(RuntimeWarning(f"NaN in trip {t}"), stacklevel=1)
            break
    return h


def in_a_while(x):
    h, n = x[0].abs(), 0
    while h.sum() < 9:
        h, n = h + 0.5, n + 1
        print(n, (h > 2).long())
    return h


class Events(logging.Handler):
    """All output in one list, with where it came from."""

    def __init__(self):
        super().__init__()
        self.events = []

    def emit(self, record):
        self.events.append((record.levelname, record.getMessage(), record.lineno, record.funcName))

    def write(self, text):
        self.events.append(text)

    def show(self, message, category, filename, lineno, *_):
        self.events.append((str(message), category, filename, lineno))


def heard(function, x):
    handler = Events()
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(handler), contextlib.redirect_stderr(handler):
            warnings.simplefilter("always", RuntimeWarning)
            warnings.showwarning = handler.show
            try:
                result = function(x)
            except KeyError as error:
                return handler.events, str(error)
            if result.requires_grad:
                result.sum().backward()
    finally:
        logger.removeHandler(handler)
    return handler.events, result.nan_to_num()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [formats, sometimes, in_a_while])
def test_the_same_output_in_the_same_order(function, target, float64):
    fast, x = prepared(function, target), torch.randn(7, 3, device=DEVICE, requires_grad=True)
    broken = x.detach().index_fill(0, torch.tensor([4], device=DEVICE), torch.nan).requires_grad_()
    with lowerings() as seen:
        for given in (x, x, broken):
            (actual, result), (expected, wanted) = heard(fast, given), heard(function, given)
            assert actual == expected and expected
            assert_same(result, wanted)
    assert any(lowering.call.repeats for lowering in seen)


@pytest.mark.parametrize("target", TARGETS)
def test_an_error_ends_the_output_and_repeats_none(target):
    def fails(x):
        h = x[0]
        for t in range(len(x)):
            print("before", t)
            if t == 3:
                raise KeyError("at three")
            print("after", t)
            h = h + x[t]
        return h

    x = torch.randn(6, 3, device=DEVICE)
    assert heard(prepared(fails, target), x) == heard(fails, x)


def with_a_bar(x, bar):
    h = x[0]
    for row in bar:
        h = (h + row).sin()
        bar.set_postfix(total=f"{h.sum():.2f}")
        if h[0] > 9:
            break
    return h


def updates(x, bar):
    h = x[0]
    for t in range(len(x)):
        h = (h + x[t]).sin()
        bar.set_description(f"trip {t}")
        bar.update()
    return h


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [with_a_bar, updates])
def test_a_bar_shows_each_trip(function, target):
    def shown(function):
        options = {"mininterval": 0, "miniters": 1, "bar_format": "{desc} {n}{postfix}"}
        with tqdm(x, file=(file := io.StringIO()), **options) as bar:
            result = function(x, bar)
        return result, file.getvalue()

    fast, x = prepared(function, target), torch.randn(6, 3, device=DEVICE)
    assert_same(shown(fast), shown(function))
    with lowerings() as seen:
        assert_same(shown(fast), shown(function))
    assert bool(seen) == (target == LOWERED), "a new bar needs no new program"


def test_a_file_gets_its_lines():
    def writes(x, file):
        for t in range(len(x)):
            x = x.sin()
            print(t, file=file)
            file.write("end\n")
        return x

    fast, x = prepared(writes, "compiled"), torch.randn(3, device=DEVICE)
    for file in (io.StringIO(), io.StringIO()):
        fast(x, file)
        assert file.getvalue() == "0\nend\n1\nend\n2\nend\n"


def a_text_as_a_key(x):
    weights = {f"w{t}": t for t in range(6)}
    for t in range(6):
        x = x + weights[f"w{t}"]
    return x


def reads_its_bar(x):
    with tqdm(file=io.StringIO()) as bar:
        for _ in range(6):
            bar.update()
            x = x + bar.n
    return x


@pytest.mark.parametrize(("function", "cause"), [(a_text_as_a_key, "more with that"), (reads_its_bar, r"reads `\.n`")])
def test_what_is_more_than_output_stays_python(function, cause):
    x = torch.randn(3, device=DEVICE)
    with pytest.warns(UserWarning, match=cause):
        assert_same(prepared(function, LOWERED, strict=False)(x), function(x))


def test_export_drops_output_and_says_so_once(capsys):
    args = to((torch.randn(7, 3),), "cpu")
    with pytest.warns(UserWarning, match="will not print") as caught:
        program = hc.export(hc.roll(Holder(formats), strict=True), args)
    result = program.module()(*args)
    assert len(caught) == 1 and stock_loops(program) == ["scan"] and "trip" not in capsys.readouterr().out
    assert_same(result, formats(*args))
