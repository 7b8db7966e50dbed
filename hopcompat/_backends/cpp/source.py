"""Gives each buffer its memory, and puts the file together."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import sympy

from hopcompat._backends.cpp.code import Code, Scope, Statement
from hopcompat._backends.cpp.dims import Dim, Region, text, variables
from hopcompat._backends.cpp.values import Buffer, is_local, memory_type


def source(code: Code, tensors: Sequence[Buffer]) -> str:
    """The entry point takes words: the trip limit, four for `Threads`, the descriptions of calls, the given
    variables and the addresses.
    """
    words = (f"words[{number}]" for number in itertools.count(6))
    lines = ["const long trip_limit = words[0];", "const auto descriptions = (const long* const*)words[5];"]
    lines += [f"const long {symbol} = {next(words)};" for symbol in code.dims.given.values()]
    lines += [_pointer(buffer, next(words)) for buffer in tensors]
    lifetimes = {buffer: span for buffer, span in _lifetimes(code.scopes[0]).items() if buffer not in tensors}
    for buffer in [buffer for buffer in lifetimes if is_local(buffer.count, buffer.dtype)]:
        lines.append(f"{memory_type(buffer.dtype)} {buffer.name}[{buffer.count}];")
        del lifetimes[buffer]
    by_region: dict[Region | None, dict[Buffer, tuple[int, int]]] = collections.defaultdict(dict)
    for buffer, span in lifetimes.items():
        used = variables([sympy.sympify(buffer.count).xreplace(code.bounds)])
        owners = [code.dims.owners[symbol] for symbol in used if symbol in code.dims.owners]
        by_region[max(owners, key=lambda owner: owner[0])[1] if owners else None][buffer] = span
    memory = {region: _memory(spans, code.bounds, number) for number, (region, spans) in enumerate(by_region.items())}
    lines += [f"Arena arenas[{len(memory) + 1}];", *memory.get(None, ())]
    return "\n".join(
        [
            _kernels(),
            *(definition.replace("NAME", name) for definition, name in code.functions.items()),
            'extern "C" long run(const long* words, void* callback) {',
            "Call call(callback);",
            "const Threads& threads = *(const Threads*)(words + 1);",
            *lines,
            *_lines(code.scopes[0], memory),
            "return 0;",
            "}\n",
        ]
    )


@cache
def _kernels() -> str:
    folder = Path(__file__).parent / "kernels"
    return "\n".join(
        (folder / f"{name}.h").read_text()
        for name in ("runtime", "dispatcher", "scalars", "layouts", "products", "rows", "solvers")
    )


def _pointer(buffer: Buffer, value: str) -> str:
    return f"auto* const {buffer.name} = ({memory_type(buffer.dtype)}*){value};"


def _memory(lifetimes: dict[Buffer, tuple[int, int]], bounds: dict[sympy.Symbol, Dim], arena: int) -> list[str]:
    sizes, slots = _slots(lifetimes, bounds)
    return [
        f"const long bytes[] = {{{', '.join(map(text, sizes))}}};",
        f"char* slots[{len(sizes)}];",
        f"if (!arenas[{arena}].divide({len(sizes)}, bytes, slots)) return 1;",
        *(_pointer(buffer, f"slots[{slot}]") for buffer, slot in slots.items()),
    ]


def _lines(scope: Scope, memory: Mapping[Region | None, list[str]]) -> Iterator[str]:
    if scope.region is not None:
        yield from (*scope.region.lines, *memory.get(scope.region, ()))
    for item in scope.items:
        yield from [item.text] if isinstance(item, Statement) else [item.header + " {", *_lines(item, memory), "}"]


def _lifetimes(outermost: Scope) -> dict[Buffer, tuple[int, int]]:
    """The first and last statement of each buffer. One that is used inside a loop and outside spans all of it."""
    spans: dict[Buffer, tuple[int, int]] = {}
    loops, clock = [], itertools.count()

    def visit(scope: Scope) -> None:
        start = next(clock)
        for item in scope.items:
            if isinstance(item, Scope):
                visit(item)
                continue
            now = next(clock)
            spans.update({buffer: (spans.get(buffer, (now, now))[0], now) for buffer in item.buffers})
        if scope.repeats:
            loops.append((start, next(clock)))

    visit(outermost)
    for start, end in loops:
        for buffer, (first, last) in spans.items():
            if (start < first < end) != (start < last < end):
                spans[buffer] = min(first, start), max(last, end)
    return spans


def _slots(
    lifetimes: dict[Buffer, tuple[int, int]], bounds: dict[sympy.Symbol, Dim]
) -> tuple[list[Dim], dict[Buffer, int]]:
    """The slots' sizes in bytes, and the slot of each buffer: the smallest free one that is known to hold it."""
    sizes: list[tuple[int, Dim]] = []  # a number times the variables
    free_after: list[int] = []
    slots = {}
    for buffer, (first, last) in sorted(lifetimes.items(), key=lambda item: item[1]):
        number, factor = sympy.sympify(buffer.count * buffer.dtype.itemsize).xreplace(bounds).as_coeff_Mul()
        fits = [i for i, size in enumerate(sizes) if free_after[i] < first and size[1] == factor and size[0] >= number]
        slots[buffer] = slot = min(fits, key=lambda i: (sizes[i][0], -free_after[i]), default=len(sizes))
        if not fits:
            sizes.append((number, factor))
            free_after.append(last)
        free_after[slot] = last
    return [number * factor for number, factor in sizes], slots
