"""Where source comes from, and that converted code is still the user's."""

import importlib.util
import linecache
import traceback

import pytest
import torch
from harness import DEVICE
from roll_harness import LOWERED, compare, prepared

import hopcompat as hc

DOUBLING = """
def double(x):
    for _ in range(3):
        x = x * 2
    return x
"""


def defined(text, filename):
    exec(compile(text, filename, "exec"), namespace := {"torch": torch})
    return namespace


def inputs():
    return (torch.randn(5, 3, requires_grad=True),)


def test_a_traceback_shows_the_users_line():
    def wrong(x):
        for row in x:
            if row.sum() > -9:
                x = row @ x
        return x

    with pytest.raises(RuntimeError) as caught:
        prepared(wrong, LOWERED)(torch.ones(5, 3, device=DEVICE))
    last = [frame for frame in traceback.extract_tb(caught.value.__traceback__) if frame.filename == __file__][-1]
    assert (last.filename, last.lineno, last.line) == (__file__, wrong.__code__.co_firstlineno + 3, "x = row @ x")


def test_a_function_without_source():
    double = defined(DOUBLING, "<string>")["double"]
    for function, cause in [(double, "no source"), (torch.tanh, "not written in Python")]:
        with pytest.raises(hc.ArgumentError, match=f"(?s)needs the source of.*{cause}.*file or in a notebook"):
            hc.roll(function)
    with pytest.warns(UserWarning, match="`double` cannot be converted"):
        assert not compare(lambda x: double(x), [inputs()], strict=False)


def test_a_notebooks_cell(monkeypatch):
    name = "<ipython-input-3-0123456789ab>"
    text = f"import math\n{DOUBLING}\nlast = lambda x: double(x) * math.exp(1)"
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
    assert [loop.line for loop in compare(defined(text, name)["last"], [inputs()])] == [f"{name}:4"]


def test_a_file_that_changed_after_its_import(tmp_path):
    (path := tmp_path / "changing.py").write_text(DOUBLING)
    spec = importlib.util.spec_from_file_location("changing", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(DOUBLING.replace("* 2", "+ 2"))
    with pytest.raises(hc.ArgumentError, match="changed since it was imported"):
        hc.roll(module.double)


def test_lambdas_on_one_line():
    for function in (lambda x: sum(row * 2 for row in x), lambda x: torch.stack([row * 3 for row in x])):
        assert compare(function, [inputs()])


COUNT = 0


def syntax_of_all_kinds(x, /, *rest, mode="a", **options):
    global COUNT
    import math as maths

    COUNT, h, unused = 0, x[0], 1

    def generate():
        for n in range(2):
            yield n * 1

    class Local:
        def shift(self, y):
            return y + [n for n in generate()][1]  # noqa: C416

    try:
        for t, (first, *others) in enumerate(x):
            del unused
            unused = f"{mode!r}"  # noqa: F841
            match mode:
                case "a" | "b" as letter:
                    h = h * len(letter) + first
                case _:
                    h = -h
            with torch.no_grad():
                scale = {n: others[n].abs() for n in (0, 1)}[1]
            h = Local().shift(h * scale / maths.pi) + t
            assert h.shape == (3,)
    except KeyError as error:
        raise ValueError from error
    finally:
        h = h + len(rest) + len(options)
    return h, [y for n in range(2) if (y := n + 1)]


def test_syntax_of_all_kinds():
    assert compare(syntax_of_all_kinds, [inputs()])


def test_a_function_that_calls_itself():
    def halves(x):
        if len(x) < 4:
            return x.sum(0)
        return sum(row.exp() for row in x) + halves(x[:3])

    assert compare(halves, [inputs()])
