"""The decode loop of `examples/decode` against transformers' `generate`: `python -m benchmarks.decode`."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import hopcompat as hc
from benchmarks.worker import peak_bytes, pin
from examples.decode.model import CHECKPOINT, Decoder
from hopcompat._context import observing

Function = Callable[[Tensor, Tensor], Tensor]
PROMPT, TOKENS, LONG, TURNS = 16, 64, 2048, 4


def decoder(is_pretrained: bool, tokens: int = TOKENS) -> Decoder:
    """The other model is a random Llama of a million parameters. No token ends a text."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=1024, num_key_value_heads=2, max_position_embeddings=LONG, **sizes)
    model = (
        AutoModelForCausalLM.from_pretrained(CHECKPOINT) if is_pretrained else AutoModelForCausalLM.from_config(config)
    )
    return Decoder(model, model.config.vocab_size, tokens).eval()


def prompt(length: int = PROMPT) -> tuple[Tensor, Tensor]:
    return torch.arange(length)[None] * 7 % 1000, torch.ones(1, length, dtype=torch.long)


def compiled(model: Decoder) -> Function:
    return hc.compile(hc.roll(model, strict=True))


def seconds(function: Function) -> float:
    start = time.perf_counter()
    function(*prompt())
    return time.perf_counter() - start


def in_turns(ours: Function, theirs: Function) -> tuple[float, float]:
    """The fastest call of each."""
    if not torch.equal(ours(*prompt()), theirs(*prompt())):
        raise SystemExit("The tokens differ.")
    times = [(seconds(ours), seconds(theirs)) for _ in range(TURNS)]
    return min(first for first, _ in times), min(second for _, second in times)


def tokens_a_second(is_pretrained: bool) -> tuple[float, float]:
    model = decoder(is_pretrained)
    ours, theirs = in_turns(compiled(model), model.reference)
    return TOKENS / ours, TOKENS / theirs


def milliseconds_a_token() -> tuple[float, float]:
    model = decoder(False, LONG - PROMPT)
    ours, theirs = in_turns(compiled(model), model)
    return 1000 * ours / model.limit, 1000 * theirs / model.limit


def programs() -> int:
    function, seen = compiled(decoder(False)), list[bool]()
    with observing(lambda lowering: seen.append(lowering.call.repeats)):
        for length in (16, *range(1, 115, 6)):
            function(*prompt(length))
    return sum(seen)


def peak_mebibytes(is_ours: bool) -> float:
    """Of the whole process, in a warm call."""
    model = decoder(True)
    function = compiled(model) if is_ours else model.reference
    function(*prompt())
    peak_bytes(lambda: function(*prompt()), on_gpu=False)
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def first_call(is_ours: bool) -> float:
    model = decoder(True)
    if is_ours:
        return seconds(compiled(model))
    model.model = torch.compile(model.model)
    return seconds(model)


def _in_this_process(cores: int, function: Callable[..., object], *arguments: object) -> object:
    warnings.simplefilter("ignore", FutureWarning)
    pin(sorted(os.sched_getaffinity(0))[:cores])
    with torch.no_grad():
        return function(*arguments)


def apart(cores: int, function: Callable[..., object], *arguments: object) -> object:
    """In a new process, with empty caches."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HOPCOMPAT_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_in_this_process, cores, function, *arguments).result()


ROWS: dict[str, tuple[str, Callable[[int], object]]] = {
    "speed": ("tokens a second, distilgpt2, against `generate`", lambda n: apart(n, tokens_a_second, True)),
    "small": ("tokens a second, a million parameters, against `generate`", lambda n: apart(n, tokens_a_second, False)),
    "memory": (
        "peak MiB, distilgpt2, against `generate`",
        lambda n: (apart(n, peak_mebibytes, True), apart(n, peak_mebibytes, False)),
    ),
    "long": (
        "ms a token for 2,048 tokens, a million parameters, against the Python loop",
        lambda n: apart(n, milliseconds_a_token),
    ),
    "first": (
        "seconds for the first call, distilgpt2, against the Python loop over `torch.compile(model)`",
        lambda n: (apart(n, first_call, True), apart(n, first_call, False)),
    ),
    "programs": ("programs for twenty prompt lengths, from 1 to 109", lambda n: apart(n, programs)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--cores", type=int, default=1)
    options = parser.parse_args()
    print("| | `hopcompat.compile` | the rival | ratio |\n| --- | --- | --- | --- |")
    for title, measure in (ROWS[name] for name in options.only):
        found = measure(options.cores)
        cells = (*found, found[0] / found[1]) if isinstance(found, tuple) else (found, "", "")
        print("|", title, *(f"| {cell:.4g}" if cell else "|" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
