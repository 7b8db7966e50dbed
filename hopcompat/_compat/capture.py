"""The private names behind the generator's state."""

from __future__ import annotations

import sys
from typing import Any

import torch


def unseen_seeders() -> list[tuple[Any, str, str]]:
    """The functions through which a device's generator is set, each with its owner and its name in an error."""
    found = [(torch.cuda.random, "_lazy_call", "a function of `torch.cuda.random` under another name")]
    if (xla := sys.modules.get("torch_xla")) is not None:
        found.append((xla._XLAC, "_xla_set_rng_seed", "torch_xla's `manual_seed` or `set_rng_state`"))
    return [(owner, name, what) for owner, name, what in found if hasattr(owner, name)]
