"""The operators and objects behind `torch.distributed`'s functions. A build of torch may have none of them."""

from __future__ import annotations

import importlib
import sys
import traceback
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from hopcompat._compat.names import missing

if TYPE_CHECKING:
    from torch._ops import _OpNamespace

IN_PLACE_NAMESPACE, FUNCTIONAL_NAMESPACE = "c10d", "_c10d_functional"
COLLECTIVE_NAMESPACES = (IN_PLACE_NAMESPACE, FUNCTIONAL_NAMESPACE, "_c10d_functional_autograd", "c10d_functional")
# What the functional collectives return is passed through these, which talk to nobody.
LOCAL_OPERATORS = ("wait_tensor", "_wrap_tensor_autograd")


def functional() -> _OpNamespace:
    importlib.import_module("torch.distributed._functional_collectives")  # It has their fake kernels.
    return getattr(torch.ops, FUNCTIONAL_NAMESPACE)


def wait(result: Tensor) -> Tensor:
    return functional().wait_tensor.default(result)


def process_group(given: object) -> dist.ProcessGroup:
    """The group that an operator is given, by name or boxed."""
    if isinstance(given, str):
        return torch._C._distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type]
    return given if isinstance(given, dist.ProcessGroup) else dist.ProcessGroup.unbox(given)  # type: ignore[arg-type]


def reduction_name(given: object) -> str:
    """As the functional collectives spell it."""
    if isinstance(given, str):
        return given
    if hasattr(given, "op"):
        return dist.ReduceOp.RedOpType(given.op()).name.lower()
    # In torch 2.9 the box cannot be opened. The function that made it still holds its options.
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(dist.distributed_c10d) and "opts" in frame.f_locals:
            return frame.f_locals["opts"].reduceOp.op.name.lower()
    raise missing("ReduceOp.op")


def finished_work() -> object:
    """A boxed handle, for which `wait` returns at once."""
    return torch._C._distributed_c10d.FakeWork().boxed()


_IS_AVAILABLE = dist.is_available()


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() else None


def world() -> tuple[int, int] | None:
    """This process's rank and the number of processes, once there is a default group."""
    group = dist.distributed_c10d._world.default_pg if _IS_AVAILABLE else None
    return None if group is None else (group.rank(), group.size())


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def returns_its_tensors(operator: torch._ops.OpOverload) -> bool:
    """Whether an operator that works in place returns what it wrote before its handle."""
    return len(operator._schema.returns) == 2
