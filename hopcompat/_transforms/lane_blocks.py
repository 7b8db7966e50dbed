"""How many lanes of a `while_loop` run together on the CPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from hopcompat._ir.records import Count, Spec
from hopcompat._ir.sizes import example_bytes

# A block's operands should fit the first cache, but a product needs some rows to run well.
_BLOCK_BYTES, _LEAST_LANES = 2**13, 16
# Each block reads what the lanes share, so that must fit the second cache.
_MOST_SHARED_BYTES = 2**18
# Larger operands are worth several threads, and a block is not.
_MOST_BYTES_WITH_THREADS = 2**20


def block_of_lanes(lanes: Count, operands: Sequence[Spec], is_shared: Sequence[bool]) -> int | None:
    """A divisor of `lanes`, or None to run them all at once. `operands` are one lane's."""
    shared = sum(example_bytes(like) for like, flag in zip(operands, is_shared) if flag)
    own = sum(map(example_bytes, operands)) - shared
    if not isinstance(lanes, int) or shared > _MOST_SHARED_BYTES:
        return None
    if lanes * own > _MOST_BYTES_WITH_THREADS and torch.get_num_threads() > 1:
        return None
    least = max(_LEAST_LANES, _BLOCK_BYTES // own)
    return next((block for block in range(least, min(4 * least, lanes // 2) + 1) if lanes % block == 0), None)
