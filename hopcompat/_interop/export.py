"""`export`: torch's non-strict export, helped over the kinds of state that it loses or refuses."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from hopcompat import _compat, _context, _trees
from hopcompat._compat import export as export_compat
from hopcompat._errors import GROWS, ArgumentError, StateError, TraceError, describe, fail, user_line, warn
from hopcompat._interop.export_buffers import keep_from_folding, may_be_written, warn_of_inlining
from hopcompat._results import same_type

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from hopcompat._state.snapshot import Change

_PROPERTIES: Any = Tensor


def export(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    while_loops: bool = True,
) -> ExportedProgram:
    """`torch.export.export`, also for the stateful models that it gets wrong.

    The program holds stock operators only, and its own copy of the model's tensors under the model's names. Neither
    exporting nor running it changes the model.

    Args:
        module: The model, in the mode (train or eval) that the program is to have.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        dynamic_shapes: As for `torch.export.export`.
        while_loops: False is for a runtime without `while_loop`, such as ExecuTorch. Each loop then needs a bound, and
            becomes a `scan` that skips the trips after its end. The program's parameters do not require grad.
    """
    if not isinstance(module, nn.Module):
        fail(ArgumentError, f"`module` is a {describe(module)}. Call it from the `forward` of an `nn.Module`.")
    if not isinstance(args, (tuple, list)):
        fail(ArgumentError, f"`args` must be a tuple, but it is a {describe(args)}. Write `(x,)` for one argument.")
    export_once = functools.partial(_export, module, tuple(args), dict(kwargs or {}), dynamic_shapes)
    first = _context.Export("loops", while_loops=while_loops)
    with _context.setting(export=first), contextlib.nullcontext() if while_loops else frozen(module):
        try:
            return export_once()
        except Exception as error:
            if not first.met or isinstance(error, Warning):
                raise
            if (program := _in_other_ways(export_once, (module, args, kwargs or {}), error, first)) is None:
                raise
            return program


@contextlib.contextmanager
def frozen(module: object) -> Iterator[None]:
    """Without a backward to allow for, a scan is exported as torch's `scan`."""
    trained = [p for p in module.parameters() if p.requires_grad] if isinstance(module, nn.Module) else []
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _in_other_ways(
    export_once: Callable[[], ExportedProgram],
    example: tuple[nn.Module, Sequence[object], Mapping[str, object]],
    error: Exception,
    first: _context.Export,
) -> ExportedProgram | None:
    """For a rolled model that has failed with `error`. None if it fails in those too."""
    from hopcompat._interop.export_validation import answers_on

    if isinstance(error, TraceError) and error.__cause__ is not None:  # Code outside the loops has needed a value.
        try:
            with _context.setting(export=replace(first, way="whole")):
                return export_once()
        except Exception as other:
            error.args = (f"{error}\nAs one body, the rolled function cannot be traced either: {other}",)
        with _context.setting(export=replace(first, answers=answers_on(*example))), contextlib.suppress(TraceError):
            return export_once()
    program = None
    if not any(first.met):
        with _context.setting(export=replace(first, way="unrolled")), contextlib.suppress(Exception):
            program = export_once()
    if program is not None:
        warn(f"The loops stay Python loops, and the exported program holds each of their trips.\n{error}")
    return program


def _export(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    from hopcompat._backends.stock.export import is_for_onnx
    from hopcompat._interop.export_validation import validate
    from hopcompat._state.snapshot import Snapshot, kept_by_classes

    start = time.perf_counter()
    snapshot = Snapshot([module, *kept_by_classes(module)])
    lost: list[tuple[Change, str]] = []
    try:
        for layer in filter(_reads_values, module.modules()):
            vars(layer)["forward"] = functools.partial(_inline, layer.forward)
        identities = {name: id(tensor) for name, tensor in _tensors(module).items()}
        export_compat.intercept_calls(module, functools.partial(_traced_call, module, identities, lost))
        with export_compat.keeping_nested_graphs(), export_compat.allowing_repeated_operands():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    finally:
        snapshot.restore()
        _compat.remove_assignment_hooks()
    if lost and not _may_forget(module, (args, kwargs), lost, dynamic_shapes is None):
        fail(StateError, "\n".join(problem for _, problem in lost))
    _own_tensors(program)
    _separate_names(program)
    if not is_for_onnx():
        keep_from_folding(program)
        warn_of_inlining(program)
    if _has_write_in_dead_code(program):
        _detach_into_no_grad(program)
        program = functional(program)
    validate(program, module, args, kwargs, time.perf_counter() - start)
    return program


# Layers that read a tensor's value in Python


def _reads_values(layer: nn.Module) -> bool:
    if isinstance(layer, _compat.BatchNorm):
        return layer.momentum is None and layer.training and layer.track_running_stats
    return isinstance(layer, (torch.ao.quantization.ObserverBase, torch.ao.quantization.FakeQuantize))


def _inline(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from hopcompat._ir import tracer
    from hopcompat._program.execute import execute
    from hopcompat._program.stage import stage_inline

    if tracer.current() is not None or not _compat.is_exporting():
        return forward(*args, **kwargs)
    return execute(*stage_inline("export", lambda: forward(*args, **kwargs)))[1]


# Writes that export does not see


class _Writes(TorchFunctionMode):
    """Keeps every write to the model's tensors on the tensors that export traces."""

    def __init__(self, traced: dict[int, Tensor]) -> None:
        super().__init__()
        self._traced = traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from hopcompat._ir.tracer import map_tensors

        # A buffer that is also held in a list would become a second, constant tensor.
        args, kwargs = map_tensors(lambda tensor: self._traced.get(id(tensor), tensor), (args, kwargs or {}))
        if func == _PROPERTIES.data.__get__:
            # Export loses track of `.data`: 2.9 then drops a write to it, and 2.16 raises.
            return args[0].detach()
        if func == _PROPERTIES.data.__set__:
            fail(StateError, "The model assigns `.data`, which an exported program loses. Write `.data.copy_(...)`.")
        if export_compat.is_grad_switch(func) and export_compat.autograd_state() == "custom":
            # Export would not see `Function.apply` switch grad on again, and run the rest of the model without it.
            with _compat.disable_torch_function():
                return func(*args, **kwargs)
        if func is Tensor.register_hook:
            warnings.warn(
                f"The model registers a gradient hook at {user_line()}. Backward through the exported program will not "
                "run it.",
                stacklevel=2,
            )
        return func(*args, **kwargs)


def _without_backward(function: type, args: Sequence[Any], call: Callable[[], Any]) -> Any:
    """A program holds only the forward of an `autograd.Function`, whose own derivative need not be its backward."""
    from hopcompat._backends.stock.export import has_backward
    from hopcompat._backends.stock.gradients import refusing_backward
    from hopcompat._ir import tracer

    if tracer.current() is not None or not has_backward():
        return call()
    if export_compat.is_checkpoint(function):
        return args[0](*args[2:])
    sources = [arg for arg in args if isinstance(arg, Tensor)]

    def guarded(tensor: Tensor) -> Tensor:
        if not any(tensor is source for source in sources):
            return refusing_backward(tensor, sources)
        return tensor.copy_(refusing_backward(tensor, sources)) if tensor.grad_fn is not None else tensor

    return _compat.pytree.tree_map_only(Tensor, guarded, call())


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _traced_call(
    module: nn.Module, identities: dict[str, int], lost: list[tuple[Change, str]], call: Callable[[], Any]
) -> Any:
    """The call that export traces. By now it has swapped the model's tensors, which had `identities`, for its own.

    `lost` gains the changes that the program cannot keep, each with the reason.
    """
    from hopcompat._state.snapshot import Snapshot
    from hopcompat._trace import side_effects, small_sizes
    from hopcompat._trace.rules.indexing import Indexing

    traced = {identities[name]: tensor for name, tensor in _tensors(module).items()}
    snapshot = Snapshot([module])
    try:
        # torch's own hook copies the root's assigned buffers one after the other, so that a swap goes wrong.
        with (
            _compat.assignment_hook_off(),
            _context.following_assignments(),
            export_compat.intercept_functions(_without_backward),
            small_sizes.checked(),
            Indexing(),
            _Writes(traced),
        ):
            output = call()
    finally:
        changes = [change for change in snapshot.restore() if not side_effects.is_derived_weight(change)]
    changes = [change for change in changes if not side_effects.is_memo(change)]
    lost[:] = [(change, problem) for change in changes if (problem := _problem(change))]
    changes = [change for change in changes if _problem(change) is None]

    # An exported program keeps a write to a buffer, but loses an assignment. What still refers to the memory that is
    # about to be overwritten, as in `self.a, self.b = self.b, self.a`, gets a copy first.
    overwritten = {_compat.storage_of(change.before) for change in changes}

    def apart(tensor: Tensor) -> Tensor:
        return tensor.clone() if _compat.storage_of(tensor) in overwritten else tensor

    # Each value is a copy of its own, as `run_decompositions` (2.9 to 2.16) confuses two writes of one value.
    values = [change.after.detach().clone() for change in changes]
    output = _compat.pytree.tree_map_only(Tensor, apart, output) if changes else output
    for change, value in zip(changes, values):
        if sum(tensor is change.before for layer in module.modules() for tensor in layer.buffers(recurse=False)) > 1:
            fail(
                StateError,
                f"The model assigns `{_name(change)}`, whose tensor another module also holds as a buffer.\n"
                "Give each module its own tensor, or write the shared one with `copy_`.",
            )
        change.before.copy_(value)
    return output


def _may_forget(
    module: nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]], lost: list[tuple[Change, str]], is_fixed: bool
) -> bool:
    from hopcompat._interop import export_scratch

    def forward(model: nn.Module) -> Any:
        args, kwargs = _trees.map_tensors(torch.clone, arguments)
        return model(*args, **kwargs)

    slots = [change.slot for change, _ in lost if change.slot is not None]
    if len(slots) < len(lost):
        return False
    return export_scratch.starts_afresh(module, forward, slots) or (
        is_fixed and export_scratch.runs_once_only(module, forward)
    )


def _name(change: Change) -> str:
    """A snapshot calls its root `body`."""
    return "self" + change.name[len("body") :] if change.name.startswith("body.") else change.name


def _problem(change: Change) -> str | None:
    if change.slot is None or not change.slot.is_buffer:
        return (
            f"The model changes `{_name(change)}`, which is no buffer. An exported program would lose that.\n"
            "Keep state in a tensor, with `register_buffer`, or reset it at the start of `forward`. "
            "Only if later calls leave it alone does it help to run the model once first."
        )
    if not isinstance(change.before, Tensor) or not same_type(change.before, change.after):
        return (
            f"The model assigns `{_name(change)}` a value of another type.\n"
            f"  before: {describe(change.before)}\n  after:  {describe(change.after)}\n"
            f"State keeps its shape, dtype and device. Give the buffer its final type before exporting. {GROWS}"
        )
    return None


# The finished program


def functional(program: ExportedProgram, decompositions: dict[Any, Any] | None = None) -> ExportedProgram:
    """The program with its writes in its signature, and with nothing decomposed that need not be."""
    operator = torch.ops.aten.instance_norm.default
    decompose = torch.export.default_decompositions()[operator]

    def instance_norm(*args: Any, **kwargs: Any) -> Any:
        # Its schema hides its writes. Left whole, it keeps them out of the signature (2.9 to 2.16).
        has_statistics = _compat.bound_arguments(operator, args, kwargs)["running_mean"] is not None
        return decompose(*args, **kwargs) if has_statistics else NotImplemented

    return program.run_decompositions({operator: instance_norm, **(decompositions or {})})


def _has_write_in_dead_code(program: ExportedProgram) -> bool:
    """Whether dead-code elimination would drop a call whose result is unused, but which may write state."""
    live: set[Node] = set()
    for node in reversed(program.graph.nodes):
        if node in live or node.is_impure():
            live.update(node.all_input_nodes)
        elif export_compat.hides_writes(node):
            return True
    return False


def _detach_into_no_grad(program: ExportedProgram) -> None:
    """The functional form of a program has no `no_grad` blocks, but it keeps `detach`."""
    for node in program.graph.nodes:
        for source, inner in export_compat.no_grad_inputs(node):
            if isinstance(value := source.meta.get("val"), Tensor) and not may_be_written(inner):
                with program.graph.inserting_before(node):
                    detached = program.graph.call_function(torch.ops.aten.detach.default, (source,))
                detached.meta = export_compat.meta_of_new_node(detached, value)
                node.replace_input_with(source, detached)
    program.graph_module.recompile()


def _own_tensors(program: ExportedProgram) -> None:
    """torch hands the program the model's own tensors, so running one would change the other."""
    # One memo keeps tied tensors tied, and views on one memory. `deepcopy` refuses a tensor that is not a leaf.
    memo: dict[int, Any] = {}
    for table in (program.state_dict, program.constants):
        for name, tensor in list(table.items()):
            if isinstance(tensor, Tensor):
                table[name] = copy.deepcopy(tensor if tensor.is_leaf else tensor.detach(), memo)


def _separate_names(program: ExportedProgram) -> None:
    """Give each further name of a written buffer its own tensor, which follows the first.

    On 2.9 to 2.16 `run_decompositions` refuses two inputs that share memory if one of them is written.
    """
    names = program.graph_signature.inputs_to_buffers

    def table(node: Node) -> dict[str, Any]:
        return program.state_dict if names[node.name] in program.state_dict else program.constants

    first: dict[int, Node] = {}
    twins: dict[Node, Node] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in names and first.setdefault(id(tensor := table(node)[names[node.name]]), node) is not node:
            twins[node] = first[id(tensor)]
    if not twins:
        return
    for twin, node in twins.items():
        twin.replace_all_uses_with(node)
        table(twin)[names[twin.name]] = table(node)[names[node.name]].clone()
        with node.meta["val"].fake_mode:
            twin.meta["val"] = node.meta["val"].clone()
    program.graph_module.recompile()
    # BatchNorm's schema hides its writes. Only the functional graph shows them.
    written = set(functional(program).graph_signature.buffers_to_mutate.values())
    with program.graph.inserting_before(program.graph.output_node()):
        for twin, node in twins.items():
            if names[node.name] in written:
                value = program.graph.call_function(torch.ops.aten.clone.default, (node,))
                for new in (value, program.graph.call_function(torch.ops.aten.copy_.default, (twin, value))):
                    new.meta = export_compat.meta_of_new_node(new, twin.meta["val"])
            else:
                table(twin)[names[twin.name]] = table(node)[names[node.name]]
    program.graph_module.recompile()
