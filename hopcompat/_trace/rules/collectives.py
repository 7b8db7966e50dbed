"""Collectives in a body, as torch's functional ones.

They hang on one carried flag: each reads it, and the next flag depends on its result. So none is dead code, equal to
another or the same on every trip, and their order is a matter of data. Each gradient depends on the last flag.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._assertions import Failure
from hopcompat._compat import distributed
from hopcompat._errors import TraceError
from hopcompat._ir.collectives import communicates, tied
from hopcompat._ir.editing import results_of
from hopcompat._ir.records import Spec, nested, spec
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Trace

_FLAG = "(the order of collectives)"


def tie_gradients(session: Session, trace: Trace) -> None:
    """Make all the collectives that backward calls, or repeats, a cause of each gradient."""
    flags = [variable for variable in session.stand_ins if variable.name == _FLAG]
    causes = [session.node(session.stand_in(flag)) for flag in flags]
    forward = [trace.outputs[flag] for flag in flags if flag in trace.outputs]
    for node in trace.graph.find_nodes(op="call_function", target=nested):
        if all(node > end for end in forward) and communicates(node.meta["record"]):
            causes += results_of(node)
    if causes:
        start = session.recorder.full(Spec((), torch.bool, spec(causes[0]).device), True)
        last = functools.reduce(functools.partial(tied, trace.graph), causes, start)
        trace.gradients = {variable: tied(trace.graph, node, last) for variable, node in trace.gradients.items()}


@dataclass(frozen=True)
class _Group:
    """The functional collectives of one process group. Each returns its finished result."""

    session: Session
    group: torch.distributed.ProcessGroup

    def all_reduce(self, tensor: Tensor, reduction: object) -> Tensor:
        return self._call("all_reduce", tensor, self._reduction(reduction))

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        return self._call("broadcast", tensor, root)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._call("all_gather_into_tensor", torch.atleast_1d(tensor), self.group.size())

    def reduce_scatter(self, tensor: Tensor, reduction: object) -> Tensor:
        return self._call("reduce_scatter_tensor", tensor, self._reduction(reduction), self.group.size())

    def all_to_all(self, tensor: Tensor, received: Sequence[int], sent: Sequence[int]) -> Tensor:
        equal = [tensor.shape[0] // self.group.size()] * self.group.size()
        return self._call("all_to_all_single", tensor, list(received) or equal, list(sent) or equal)

    def exchange(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Send each process one of `sources`, and write what each sends to one of `targets`."""
        received, sent = ([tensor.numel() for tensor in tensors] for tensors in (targets, sources))
        _fill(targets, self.all_to_all(_flat(sources), received, sent))

    def _reduction(self, given: object) -> str:
        if (name := distributed.reduction_name(given)) == "premul_sum":
            self.session.refuse(TraceError, "A lowered body cannot reduce by `PREMUL_SUM`.\nMultiply, and use `SUM`.")
        return name

    def _call(self, name: str, tensor: Tensor, *options: object) -> Tensor:
        if tensor.device.type == "xla":
            self.session.refuse(
                TraceError, "The body calls a collective on an XLA tensor.\nCommunicate before or after the loop."
            )
        like = Spec((), torch.bool, tensor.device)
        flag = self.session.stand_in(self.session.scope.hidden(Role.CHECK, _FLAG, like, Failure(_FLAG)))
        operator = getattr(distributed.functional(), name).default
        sent = torch.where(flag, tensor, tensor).contiguous()
        with self.session.bookkeeping():
            result = distributed.wait(operator(sent, *options, self.group.group_name))
        flag.copy_(torch.where(result.any().bool(), flag, flag))
        return result


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _fill(targets: Sequence[Tensor], values: Tensor) -> None:
    for target, part in zip(targets, values.reshape(-1).split([target.numel() for target in targets])):
        target.copy_(part.reshape(target.shape))


Arguments = dict[str, Any]


def _reduce(group: _Group, a: Arguments) -> None:
    total = group.all_reduce(_flat(a["tensors"]), a["reduce_op"])
    if group.group.rank() == a["root_rank"]:
        _fill(a["tensors"], total)


def _all_gather(group: _Group, a: Arguments) -> None:
    (targets,), (source,) = a["output_tensors"], a["input_tensors"]
    if all(target.numel() == source.numel() for target in targets):
        _fill(targets, group.all_gather(source))
    else:
        group.exchange(targets, [source] * len(targets))


def _reduce_scatter(group: _Group, a: Arguments) -> None:
    (target,), (sources,) = a["output_tensors"], a["input_tensors"]
    if all(source.numel() == target.numel() for source in sources):
        _fill([target], group.reduce_scatter(_flat(sources), a["reduce_op"]))
    else:
        parts = group.all_reduce(_flat(sources), a["reduce_op"]).split([source.numel() for source in sources])
        _fill([target], parts[group.group.rank()])


def _only_at(root: int, tensor: Tensor, group: _Group) -> list[Tensor]:
    return [tensor if rank == root else tensor.new_zeros(0) for rank in range(group.group.size())]


def _gather(group: _Group, a: Arguments) -> None:
    (source,) = a["input_tensors"]
    targets = a["output_tensors"][0] if group.group.rank() == a["root_rank"] else _only_at(-1, source, group)
    group.exchange(targets, _only_at(a["root_rank"], source, group))


def _scatter(group: _Group, a: Arguments) -> None:
    (target,) = a["output_tensors"]
    sources = a["input_tensors"][0] if group.group.rank() == a["root_rank"] else _only_at(-1, target, group)
    group.exchange(_only_at(a["root_rank"], target, group), sources)


# What `torch.distributed`'s functions call. They write their results.
_IN_PLACE: dict[str, Callable[[_Group, Arguments], object]] = {
    "allreduce_": lambda g, a: _fill(a["tensors"], g.all_reduce(_flat(a["tensors"]), a["reduce_op"])),
    "allreduce_coalesced_": lambda g, a: _fill(a["tensors"], g.all_reduce(_flat(a["tensors"]), a["reduce_op"])),
    "broadcast_": lambda g, a: _fill(a["tensors"], g.broadcast(_flat(a["tensors"]), a["root_rank"])),
    "reduce_": _reduce,
    "allgather_": _all_gather,
    "_allgather_base_": lambda g, a: _fill([a["output_tensor"]], g.all_gather(a["input_tensor"])),
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": lambda g, a: _fill(
        [a["output_tensor"]], g.reduce_scatter(a["input_tensor"].reshape(-1), a["reduce_op"])
    ),
    "alltoall_": lambda g, a: g.exchange(a["output_tensors"], a["input_tensors"]),
    "alltoall_base_": lambda g, a: _fill(
        [a["output"]], g.all_to_all(a["input"], a["output_split_sizes"], a["input_split_sizes"])
    ),
    "gather_": _gather,
    "scatter_": _scatter,
    "barrier": lambda g, a: g.all_reduce(a["tensor"].new_zeros(1, dtype=torch.float32), "sum"),
}
_FUNCTIONAL: dict[str, Callable[[_Group, Tensor, Arguments], Tensor]] = {
    "all_reduce": lambda g, x, a: g.all_reduce(x, a["reduce_op"]),
    "broadcast": lambda g, x, a: g.broadcast(x, a["src"]),
    "all_gather_into_tensor": lambda g, x, a: g.all_gather(x),
    "reduce_scatter_tensor": lambda g, x, a: g.reduce_scatter(x, a["reduce_op"]),
    "all_to_all_single": lambda g, x, a: g.all_to_all(x, a["output_split_sizes"], a["input_split_sizes"]),
}


def call(session: Session, operator: Any, args: Sequence[Any], kwargs: Arguments) -> object:
    """What `operator`, of one of the collectives' namespaces, returns."""
    name, arguments = operator.overloadpacket.__name__, _compat.bound_arguments(operator, tuple(args), kwargs)
    if name in distributed.LOCAL_OPERATORS:
        return args[0].clone()
    if operator.namespace == distributed.IN_PLACE_NAMESPACE and name in _IN_PLACE:
        _IN_PLACE[name](_Group(session, distributed.process_group(arguments["process_group"])), arguments)
        work = distributed.finished_work()
        return (args[0], work) if distributed.returns_its_tensors(operator) else work
    if (rule := _FUNCTIONAL.get(name.removesuffix("_coalesced"))) and "group_name" in arguments:
        group = _Group(session, distributed.process_group(arguments["group_name"]))
        return _compat.pytree.tree_map(lambda tensor: rule(group, tensor, arguments), args[0])
    session.refuse(
        TraceError,
        f"The body calls `{operator}`, which has no form that a graph can hold.\n"
        "Use `all_reduce`, `all_gather` or another collective, and `all_to_all_single` for `send` and `recv`.",
    )
