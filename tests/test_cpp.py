"""The C++ back end at run time: errors, signals, threads, memory, compilers and the cache."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import test_cpp_generated
import test_cpp_operators
import torch
import torch.nn.functional as F
from cpp_harness import assert_agree, compiled, on_cpu, traced
from harness import Fn, compare
from torch import nn

import hopcompat as hc
from hopcompat._backends import cpp
from hopcompat._backends.cpp import store, toolchain
from hopcompat._transforms import build

pytestmark = on_cpu
ROOT = os.path.dirname(os.path.dirname(hc.__file__))


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def sources(monkeypatch):
    texts, load = [], toolchain.load
    monkeypatch.setattr(toolchain, "load", lambda text: texts.append(text) or load(text))
    return texts


@pytest.mark.usefixtures("two_threads")
def test_a_bad_index_raises_as_in_eager_mode():
    uses = [
        lambda x, i: x[i] + x[i[:1]],
        lambda x, i: x.index_select(1, i).t(),
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.gather(0, i[:, None].expand(512, 512)),
        lambda x, i: x.index_put((i[:1],), x[0]),
        lambda x, i: x.index_copy(0, i[:1], x[:1]),
        lambda x, i: x.scatter_add(0, i[None], x[:1]),
    ]
    x, i = torch.randn(512, 512), torch.randperm(512)
    code = compiled(lambda n, x, i: build.switch(n, [lambda _, use=use: [use(x, i).sin()] for use in uses]), i[0], x, i)
    assert not code.torch_calls
    for number, use in enumerate(uses):
        for i[0] in (512, 2**40, -513, -1, 3):
            try:
                expected = use(x, i).sin()
            except (IndexError, RuntimeError):
                with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
                    code([torch.tensor(number), x, i], ())
            else:
                assert_agree(code([torch.tensor(number), x, i], ()), [expected])


@pytest.mark.usefixtures("two_threads")
def test_a_division_by_zero_raises_in_its_own_thread_alone():
    def divide(a, b):
        return build.scan(lambda c, x: [c[0] + a // x[0] + a % x[0]], [a], [b])

    a, good = torch.arange(100_000), torch.arange(1, 9)
    code = compiled(divide, a, good)

    def attempt(b):
        try:
            return code([a, b], ())[0].tolist()[-1]
        except RuntimeError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(attempt, [good, good - 5] * 8))
    assert outcomes == [99_999 + sum(sum(divmod(99_999, b)) for b in range(1, 9)), "ZeroDivisionError"] * 8


def test_a_loop_of_no_trips_raises_nothing():
    def function(n, i, x):
        return build.while_loop(lambda c: c[0] < n, lambda c: [c[0] + 1, c[1] + x[i[None]] + i // n], [n * 0, x[:1]])

    args = torch.tensor(0), torch.tensor(9), torch.randn(3)
    assert_agree(compiled(function, *args)(args, ()), [args[0], args[2][:1]])


class Refusal(Exception):
    pass


def test_a_users_operator_keeps_its_arguments_and_raises_its_own_error():
    seen = []

    @torch.library.custom_op("hopcompat_tests::note", mutates_args=())
    def note(x: torch.Tensor, text: str) -> torch.Tensor:
        seen.append(x)
        if x.sum() > 100:
            raise Refusal(text)
        return (x * 2).t().contiguous().t()

    note.register_fake(lambda x, text: torch.empty_like(x))
    x, text = torch.eye(2).flip(0).cumsum(0), '"; #error {0}'
    code = compiled(lambda x: build.scan(lambda c, _: [note(c[0], text)], [x], [torch.arange(3)]), x)
    assert code.torch_calls == ["hopcompat_tests.note.default"]
    assert_agree(code([x], ()) + seen, [x * 8, x, x * 2, x * 4])
    with pytest.raises(Refusal, match="#error"):
        code([x * 20], ())


def test_no_string_of_the_users_reaches_the_source(sources):
    def run(m, x):
        def body(i, h):
            torch._assert_async(h.sum() < 1e9, "secret_message")
            return m.secret_name(h)

        return m.ops.fori_loop(0, 3, body, x)

    compare(Fn(run, secret_name=nn.Linear(3, 3)), (torch.randn(2, 3),), "tuned")
    assert sources and not any("secret" in text for text in sources)


def test_random_calls_are_neither_merged_nor_hoisted():
    def draws(x):
        return build.scan(lambda c, _: [c[0], torch.rand(4), torch.rand(4)], [x], [torch.arange(3)])[1:]

    x = torch.zeros(())
    assert len(torch.cat(compiled(draws, x)([x], ())).unique(dim=0)) == 6


def test_operands_of_any_layout_and_results_that_alias_nothing():
    x = torch.randn(4, 4)
    code = compiled(lambda x: [x, x.t(), (y := x + 1), y], x)
    for given in (x.t(), x[0].expand(4, 4), torch.randn(9, 9)[1:5, 1::2], torch.complex(x, x).conj().imag):
        results = code([given], ())
        assert_agree(results, [given, given.t(), given + 1, given + 1])
        assert len({tensor.untyped_storage().data_ptr() for tensor in (given, *results)}) == 5
    with pytest.raises(RuntimeError, match=r"\[4, 4\] got"):
        code([x[:3]], ())


@pytest.mark.usefixtures("two_threads")
def test_threads_share_the_work(sources):
    def function(x, w, i):
        y = (x @ w).tanh()
        batched = y.view(7, 43, -1) @ w[:280].view(7, 40, -1).mT
        return [y, y.softmax(1), y.sum(0), y.cumsum(1), y.index_add(0, i, y), y.index_add(1, i, y[:, :301]), batched]

    args = torch.randn(301, 301).double() / 9, torch.randn(301, 1777).double(), torch.randint(3, (301,))
    assert_agree(compiled(function, *args)(args, ()), function(*args))
    assert "parallel(threads" in sources[0].partition("void kernel0")[2]


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_a_signal_stops_an_endless_loop(size):
    def endless(table):
        return build.while_loop(lambda c: c[0] >= 0, lambda c: [(table - c[0]).abs().mean()], [table[0]])

    def refuse(*_):
        raise Refusal

    table = torch.rand(size)
    code, before = compiled(endless, table), signal.signal(signal.SIGUSR1, refuse)
    # The timer needs the GIL, so this also shows that the loop lets go of it.
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        with pytest.raises(Refusal):
            timer.start()
            code([table], ())
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


CACHE_WRITES = {
    "row": lambda m, i, x: m.cache.__setitem__(i, x.expand(3, 5)),
    "row of a part": lambda m, i, x: m.cache[:, 1].__setitem__(i, x),
    "part of a part": lambda m, i, x: m.cache[1:][:, 2, 1:].index_copy_(0, i[None], x[None, 1:]),
    "from its last row": lambda m, i, x: m.cache.index_add_(0, i[None], m.cache[i - 1][None] * x),
    "in a branch": lambda m, i, x: m.ops.cond(
        i % 2 == 0, lambda: m.cache.index_fill_(0, i[None], 2)[0, 0, 0] * 1, lambda: x[0] * 1
    ),
}


@pytest.mark.parametrize("write", CACHE_WRITES)
def test_a_cache_is_written_in_place(write, sources):
    def run(m, x):
        def body(i, h):
            old = m.cache[i + 1]
            CACHE_WRITES[write](m, i, h)
            return (h + m.cache[i].sum(0) + old[0]).sin()

        return m.ops.fori_loop(0, 4, body, x)

    compare(Fn(run, cache=torch.randn(1001, 3, 5)), (torch.randn(5),), "tuned")
    # Only the copy into the result walks the whole cache.
    main = sources[0].partition('extern "C" long run')[2]
    sizes = main.partition("bytes[] = {")[2].partition("}")[0].split(",")
    assert all(int(size.strip(" L")) < 1000 for size in sizes if size), sizes
    assert sources[0].count("< 15015L") == 1


def test_other_devices_are_left_to_inductor():
    x = torch.randn(1, 2, 3, 3)
    assert cpp.suits(graph := traced(lambda x: [x.sort()[0].sin()], x))
    assert [node.target for node in cpp.torch_calls(graph)] == [torch.ops.aten.sort.default]
    assert not cpp.suits(traced(lambda x: [x.sin()], x.to("meta")))


def toolchains():
    yield pytest.param("g++", "-march=x86-64", id="sse2")
    yield pytest.param("clang++", "", id="clang", marks=pytest.mark.full)
    yield pytest.param("clang++", "-march=x86-64", id="clang-sse2", marks=pytest.mark.full)
    yield pytest.param("g++", "-mno-avx512f", id="avx2", marks=pytest.mark.full)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(("compiler", "flags"), list(toolchains()))
def test_other_compilers_and_narrower_vectors(compiler, flags, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("HOPCOMPAT_CXXFLAGS", flags)
    test_cpp_operators.test_products_of_any_size_and_layout(torch.float32)
    test_cpp_operators.test_the_functions_written_here_are_accurate()
    test_cpp_operators.test_reductions(torch.float32)
    if compiler != "g++":
        test_cpp_operators.test_elements_with_nan_and_infinity(torch.float32)
        test_cpp_operators.test_integers(torch.uint8)
        test_cpp_operators.test_small_linear_systems()
        test_cpp_generated.run(0)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the flags are for x86")
def test_avx512_compiles_on_any_processor(monkeypatch):
    monkeypatch.setenv("HOPCOMPAT_CXXFLAGS", "-march=skylake-avx512")
    args = torch.randn(20, 30), torch.randn(30, 70)
    code = compiled(function := lambda a, b: [(a @ b).tanh().softmax(1), a[:1] @ b], *args)
    assert not code.torch_calls
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        assert_agree(code(args, ()), function(*args))


def test_a_failing_compiler_is_reported(monkeypatch):
    monkeypatch.setenv("HOPCOMPAT_CXXFLAGS", "-fno-such-flag")
    with pytest.raises(hc.SetupError, match=r"(?s)no-such-flag.*HOPCOMPAT_CXXFLAGS"):
        toolchain.load("")
    monkeypatch.delenv("HOPCOMPAT_CXXFLAGS")
    assert answer(1) == 1


def answer(number):
    return toolchain.load(f'extern "C" int answer() {{ return {number}; }}').answer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPCOMPAT_CACHE_DIR", str(tmp_path))
    return tmp_path / "cpp"


def test_the_cache_is_keyed_by_source_flags_and_processor(folder, monkeypatch):
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1] and len(list(folder.iterdir())) == 2
    monkeypatch.setenv("HOPCOMPAT_CXXFLAGS", "-O0")
    answer(1)
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    answer(1)
    assert len(list(folder.iterdir())) == 4 and folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(subprocess, "run", None)
    assert answer(1) == 1


def test_the_cache_survives_damage_and_stays_bounded(folder, monkeypatch):
    answer(3)
    (whole,) = folder.iterdir()
    content = whole.read_bytes()
    whole.unlink()  # It is mapped, so the same file must not be cut short.
    whole.write_bytes(content[:100])
    abandoned, foreign = folder / f"{'a' * 32}-{'b' * 32}.part", folder / "notes.txt"
    for path in (abandoned, foreign):
        path.touch()
        os.utime(path, (0, 0))
    assert answer(3) == 3 and not abandoned.exists() and foreign.exists()
    monkeypatch.setattr(store, "MOST_BYTES", 2.5 * len(content))
    assert [answer(number) for number in range(4, 8)] == [4, 5, 6, 7]
    assert len(list(folder.glob("*.so"))) == 2


def test_a_cache_that_others_can_write_to_is_not_used(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert answer(8) == 8 and not list(folder.iterdir())


def test_concurrent_builds_of_one_source(folder):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [9, 9, 9, 9])) == [9] * 4
    assert {path.suffix for path in folder.iterdir()} == {".so"}


@pytest.mark.full
def test_a_first_call_does_not_start_inductor(tmp_path):
    code = """
import sys, torch, hopcompat as hc
cell = torch.nn.GRUCell(3, 4)
run = hc.compile(lambda xs: hc.scan(lambda h, x: (cell(x, h),) * 2, torch.zeros(2, 4), xs)[1])
run(torch.randn(5, 2, 3)).sum().backward()
"""
    folders = {"HOPCOMPAT_CACHE_DIR": str(tmp_path / "ours"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **folders}, cwd=ROOT, check=True)
    assert [path.parent.parent.name for path in tmp_path.rglob("*.so")] == ["ours", "ours"]


@pytest.mark.full
def test_a_product_that_is_made_in_parts_between_looks_for_signals():
    a, b = torch.randn(2100, 1500), torch.randn(1500, 1500)
    torch.testing.assert_close(compiled(lambda a, b: [a @ b], a, b)([a, b], ())[0], a @ b, rtol=1e-4, atol=1e-3)
