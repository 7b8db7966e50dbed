"""Inductor compiles the straight runs of a graph, and the control flow is ours: in Python, or in CUDA graphs.

Inductor's own loops allocate every tensor on every trip, copy a whole carry to write one row, and in its C++ wrapper
give wrong numbers for a loop of no trips (2.13, 2.16).

    loop passes  ->  tuning  ->  plan  ->  blocks  ->  interpreter  ->  replay, on CUDA
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Graph

from hopcompat import _compat
from hopcompat._backends.inductor.blocks import Variants, compile_block
from hopcompat._backends.inductor.interpreter import Interpreter
from hopcompat._backends.inductor.plan import Planner
from hopcompat._backends.inductor.replay import ALIGNMENT, Failures
from hopcompat._backends.inductor.tuning import tuned
from hopcompat._backends.inductor.work import Block
from hopcompat._compat.inductor import autograd_cache_off, known_options
from hopcompat._ir.optimize import optimized
from hopcompat._ir.records import inputs, spec
from hopcompat._ir.sizes import Symbols

_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add, as BLAS uses
    "cpp.use_two_step_variance_threshold": 2**15,  # two passes over what fits the cache beat Welford's one
}
# Kernels of one size become one even if they share no memory, as those of a loop's counters and flags do not.
_FEWER_LAUNCHES = {"aggressive_fusion": True, "score_fusion_memory_threshold": 0}
_FOR_LOCAL_SIZES = {"online_softmax": False}  # It warns when it splits a reduction of unknown length.


def compile_graph(
    graph: Graph, symbols: Symbols, options: Mapping[str, object], failures: Failures
) -> Callable[[Sequence[Tensor], Sequence[int]], list[Tensor]]:
    """The fake mode that knows `symbols` is active."""
    # Tracing may have found a symbol equal to a number, or to another.
    free = {symbol: size for symbol, size in symbols.items() if size.node.expr == symbol}
    is_on_gpu = any(spec(node).device.type == "cuda" for node in inputs(graph))
    defaults = known_options(_OPTIONS | _FEWER_LAUNCHES if is_on_gpu else _OPTIONS)
    mode, options = _compat.fake_mode(), {**defaults, **options}

    def compiler(block: Graph, overwrites: dict[int, int], local: Sequence[Hashable]) -> Block:
        if local:
            return Block(
                Variants([*free, *local], len(free), options | known_options(_FOR_LOCAL_SIZES), block, overwrites),
                overwrites,
                False,
            )
        return compile_block(mode, free, options, block, overwrites)

    with autograd_cache_off():
        planner = Planner(compiler, failures if options.get("triton.cudagraphs", True) else None)
        work = planner.graph(tuned(optimized(graph)), owned=())

    def code(operands: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        values = {symbol: size for symbol, size in zip(symbols, sizes) if symbol in free}
        with _compat.disable_autocast(), torch.no_grad():
            return Interpreter(values).run(work, [*map(_plain, operands)])

    return code


def _plain(tensor: Tensor) -> Tensor:
    """A tensor as compiled blocks expect it. Each block would copy a misaligned one again, on every trip."""
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % ALIGNMENT else tensor
