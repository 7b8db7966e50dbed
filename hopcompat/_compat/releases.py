"""What differs between torch's releases, each with the ones that it is for."""

from __future__ import annotations

import functools

import torch

from hopcompat._compat.names import missing, private


@functools.cache
def is_before(release: str) -> bool:
    """A fault is taken to be there until the first release on which it was seen to be gone.

    That some private name exists says nothing of a fix. A nightly build counts as before its release.
    """
    return torch.__version__ < release


def inductor_loops_are_repaired() -> bool:
    """On 2.9 Inductor fails on carries that start equal."""
    return not is_before("2.11")


def eager_scan_repeats_a_trip() -> bool:
    """On 2.9 and 2.11 the operator runs its first trip twice, once to learn the shapes."""
    return is_before("2.13")


def inductor_transposes_lookups() -> bool:
    """On 2.9 and 2.11 the C++ for `xs[i].t()` uses the index before declaring it."""
    return not is_before("2.13")


# Where tracing redirects a call


def function_apply_owner() -> type:
    """The class on which a replacement for `apply` catches the most calls of `autograd.Function`s."""
    # Up to 2.13 `Function.apply` is Python that calls `super().apply`; a hook there also sees `f = Custom.apply`.
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        return private("SingleLevelFunction")
    return torch.autograd.Function


def checkpoint_generator_name() -> str:
    import torch.utils.checkpoint

    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator"):
        if hasattr(torch.utils.checkpoint, name):
            return name
    raise missing(f"torch.utils.checkpoint.{name}")


# The functions through which `torch.func.grad` and `vmap` wrap a tensor, by the name above of their module.
FUNC_WRAPPERS = (("functorch_grad", "_wrap_for_grad"), ("functorch_vmap", "_add_batch_dim"))
