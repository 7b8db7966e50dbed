"""ONNX files in which the model's state is explicit: what it writes is an input and an output."""

from __future__ import annotations

import copy
import importlib
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from hopcompat import _compat
from hopcompat._compat import export as export_compat
from hopcompat._errors import ArgumentError, SetupError, describe, fail
from hopcompat._interop import export as exporting

__all__ = ["Exported", "export", "load_state"]

_NEXT = ".next"


@dataclass(frozen=True)
class Exported:
    """The names in a file that `export` wrote.

    Attributes:
        inputs: The inputs that stand for the model's arguments.
        outputs: The outputs that stand for its results. They come first.
        state: The initial value of each further input, by the model's name for that tensor.
        updates: For each input that the model writes, the output that holds its next value.
        opset_version: The file's opset.
    """

    inputs: list[str]
    outputs: list[str]
    state: dict[str, np.ndarray]
    updates: dict[str, str]
    opset_version: int


def export(
    module: nn.Module,
    args: Sequence[Any],
    f: str | os.PathLike[str],
    *,
    opset_version: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Exported:
    """Write the model to the ONNX file `f`, with its loops as `Loop` or `Scan` and its branches as `If`.

    A tensor `name` that the model writes becomes the input `name` and the output `name.next`. The initial values are
    in the result, and beside the file: `model.state.npz` for `model.onnx`, which `load_state` reads. The model is left
    unchanged.

    Args:
        module: The model, in the mode (train or eval) that the file is to have.
        args: Example positional arguments.
        f: The path to write.
        opset_version: The file's opset, by default torch's. It is an error if that cannot hold the model.
        kwargs: Example keyword arguments.
        dynamic_shapes: As for `torch.export.export`.
        input_names: Names for the tensors among the arguments, by default those in `forward`.
        output_names: Names for the tensors in the result, by default `output`, or `output_0` and so on.
    """
    from hopcompat._backends.stock.export import for_onnx

    ir = _onnx_ir()
    if not isinstance(f, (str, os.PathLike)):
        fail(ArgumentError, f"`f` must be a path, but it is a {describe(f)}.")
    if opset_version is not None and (type(opset_version) is not int or opset_version < 1):
        fail(ArgumentError, f"`opset_version` must be a positive int, but it is {opset_version!r}.")
    args, kwargs = _compat.pytree.tree_map_only(Tensor, lambda t: t.detach() if t.requires_grad else t, (args, kwargs))
    with exporting.frozen(module), for_onnx():
        program = exporting.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    program = exporting.functional(program, _decompositions(opset_version))
    _check_operators(program.graph_module)
    _name_reduced_dims(program.graph_module)
    pure = _Pure(program, _compat.pytree.tree_leaves((args, dict(kwargs or {}))), input_names, output_names)

    converted = torch.onnx.export(
        torch.export.export(pure.module, pure.examples, dynamic_shapes=pure.dynamic_shapes()),
        opset_version=opset_version and max(opset_version, export_compat.ONNX_BASE_OPSET),
        custom_translation_table=export_compat.onnx_repairs(),
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    model = converted.model
    _enforce(ir, model.graph, pure.assertions, len(pure.outputs) + len(pure.updates))
    _rename(ir, model.graph, [*pure.inputs, *pure.state], [*pure.outputs, *pure.updates.values()])
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        # A scan without outputs has empty lists, which say nothing, and on which ONNX Runtime's quantizer raises.
        for name in ("scan_output_directions", "scan_output_axes"):
            if name in node.attributes and not node.attributes[name].value:
                del node.attributes[name]
    if opset_version is not None and opset_version != model.opset_imports[""]:
        converted.model = model = _with_opset(ir, model, opset_version)

    converted.save(f)
    state = {name: ir.tensor(tensor.detach().cpu()).numpy() for name, tensor in pure.state.items()}
    if state:
        _save_arrays(Path(f).with_suffix(".state.npz"), state)
    return Exported(pure.inputs, pure.outputs, state, pure.updates, model.opset_imports[""])


def load_state(f: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The initial state that `export` wrote beside the ONNX file `f`, in the dtypes of that file's inputs.

    `np.load` reads the state too, but gives float32 for the dtypes that NumPy lacks, such as bfloat16.
    """
    ir = _onnx_ir()
    if not isinstance(f, (str, os.PathLike)):
        fail(ArgumentError, f"`f` must be a path, but it is a {describe(f)}.")
    if Path(f).suffix == ".npz":
        fail(ArgumentError, f"`f` is `{f}`. Pass the path of the ONNX file, which has the dtypes.")
    dtypes = {value.name: value.dtype for value in ir.load(f).graph.inputs}
    with np.load(path := Path(f).with_suffix(".state.npz")) as saved:
        arrays = dict(saved)
    if unknown := [name for name in arrays if name not in dtypes]:
        fail(ArgumentError, f"`{path}` holds `{unknown[0]}`, which is no input of `{f}`. Export the model again.")
    # Earlier releases stored the dtypes that NumPy lacks as raw bytes.
    return {
        name: array.view(dtypes[name].numpy()) if array.dtype.kind == "V" else array.astype(dtypes[name].numpy())
        for name, array in arrays.items()
    }


def _onnx_ir() -> Any:
    try:
        importlib.import_module("onnx")
        return importlib.import_module("onnxscript").ir
    except ImportError as error:
        fail(
            SetupError,
            f"ONNX export needs `{error.name}`, which is not installed.\n"
            "Run `pip install 'hopcompat[onnx]'`, or `pip install '.[onnx]'` in hopcompat's checkout.",
        )


def _decompositions(opset_version: int | None) -> dict[Any, Any]:
    """The operators that torch's exporter must not see as they are."""
    aten = torch.ops.aten
    # onnxscript 0.7 translates BatchNorm's train mode as eval mode, without a word.
    operators = [aten._native_batch_norm_legit_functional.default, aten.native_batch_norm.default]
    if opset_version is not None and opset_version < 15:
        # onnx 1.24 cannot convert `BatchNormalization` to an opset below 15.
        operators += [aten._native_batch_norm_legit.no_stats, aten._native_batch_norm_legit_no_training.default]
    operators.append(aten.aminmax.default)  # into the calls that `_name_reduced_dims` mends
    return {operator: _compat.decomposition_table[operator] for operator in operators}


def _name_reduced_dims(module: GraphModule) -> None:
    """onnxscript 0.7 raises on an `amax` or `amin` that leaves out `dim`, as observers do."""
    for part in [part for part in module.modules() if isinstance(part, GraphModule)]:
        for node in part.graph.nodes:
            if node.target in (torch.ops.aten.amax.default, torch.ops.aten.amin.default) and len(node.args) == 1:
                node.args = (*node.args, list(range(node.args[0].meta["val"].dim())))
        part.recompile()


def _check_operators(module: GraphModule) -> None:
    used = {node.target for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes}
    for operator in (_compat.while_loop_op, _compat.scan_op, _compat.cond_op):
        if operator in used and export_compat.onnx_translation(operator.name()) is None:
            fail(
                SetupError,
                f"The model has a `{operator.name()}`, and torch {torch.__version__} is too old to translate that to "
                "ONNX.\nRun `pip install 'torch>=2.11'`. For a fixed number of trips, `scan` or `fori_loop` will do.",
            )


class _Pure:
    """A functional program as a module that writes nothing: torch's exporter drops writes, and assertions too.

    It maps `(*inputs, *state)` to `(*outputs, *updates, *assertions)`.
    """

    def __init__(
        self, program: Any, leaves: list[Any], input_names: Sequence[str] | None, output_names: Sequence[str] | None
    ) -> None:
        signature, source = program.graph_signature, program.graph
        tensors = {**program.state_dict, **program.constants}
        placeholders = source.find_nodes(op="placeholder")
        # Only the model's tensors have a target, which is their name.
        held = {node: spec.target for node, spec in zip(placeholders, signature.input_specs) if spec.target}
        given = dict(zip([node for node in placeholders if node not in held], leaves, strict=True))
        arguments = [node for node, leaf in given.items() if isinstance(leaf, Tensor)]
        self.inputs = _names(input_names, [node.name for node in arguments], "input_names")
        name_of = {**{name: name for name in held.values()}, **{n.name: i for n, i in zip(arguments, self.inputs)}}

        results = list(zip(source.output_node().args[0], signature.output_specs))
        # None and Python numbers among the results have no place in the file.
        returned = [node for node, spec in results if not spec.target and isinstance(node, Node)]
        defaults = ["output"] if len(returned) == 1 else [f"output_{i}" for i in range(len(returned))]
        self.outputs = _names(output_names, defaults, "output_names")
        written = {name_of[spec.target]: node for node, spec in results if spec.target}
        self.updates = {name: name + _NEXT for name in written}
        stateful = [node for node in held if held[node] in written]
        self.state: dict[str, Tensor] = {held[node]: tensors[held[node]] for node in stateful}
        names = [*self.inputs, *self.outputs, *self.state, *self.updates.values()]
        if repeated := [name for name in names if names.count(name) > 1]:
            fail(ArgumentError, f"Two values would be named `{repeated[0]}`. Choose `input_names` or `output_names`.")

        self._fakes = [node.meta["val"] for node in (*arguments, *stateful)]
        # Distinct tensors, or export would take two inputs for one.
        self.examples = tuple(t.detach().clone() for t in (*(given[n] for n in arguments), *self.state.values()))
        self.assertions: list[str] = []
        graph, members = Graph(), {}
        new: dict[Node, Any] = {node: graph.placeholder(node.name) for node in (*arguments, *stateful)}
        conditions = []
        for node in source.nodes:
            if node in new or node.op == "output":
                continue
            if node in given:
                new[node] = given[node]
            elif node in held or node.op == "get_attr":
                name = held.get(node, node.target)
                members[name] = tensors[name] if node in held else getattr(program.graph_module, name)
                new[node] = graph.get_attr(name)
            elif export_compat.is_assertion(node.target):
                conditions.append(graph.call_function(torch.ops.aten.all.default, (new[node.args[0]],)))
                self.assertions.append(node.args[1] if len(node.args) > 1 else "An assertion failed.")
            else:
                new[node] = graph.node_copy(node, new.__getitem__)
        graph.output((*(new[node] for node in (*returned, *written.values())), *conditions))
        self.module = GraphModule(members, graph)

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        auto = torch.export.Dim.AUTO
        return tuple({i: auto for i, size in enumerate(t.shape) if not isinstance(size, int)} for t in self._fakes)


def _names(chosen: Sequence[str] | None, defaults: list[str], argument: str) -> list[str]:
    if chosen is not None and (isinstance(chosen, str) or len(chosen) != len(defaults)):
        fail(ArgumentError, f"`{argument}` is {chosen!r}. It must be a list with one name for each of {defaults}.")
    return defaults if chosen is None else list(chosen)


def _enforce(ir: Any, graph: Any, messages: list[str], count: int) -> None:
    """Turn the outputs after the first `count` into assertions, which ONNX does not have.

    Each output depends on a `Reshape` of one element, to two if the condition is false. Shapes are checked on the host,
    whatever the device. The runtime's error quotes the node's name, so the message is the name.
    """

    def add(operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> Any:
        node = ir.node(operator, inputs, attributes, name=name)
        node.outputs[0].name = f"assertion.{len(graph)}"  # A default name may be taken in a subgraph.
        graph.append(node)
        return node.outputs[0]

    for number, message in enumerate(messages):
        failed = add("Cast", add("Not", graph.outputs.pop(count)), to=int(ir.DataType.INT64))
        shape = add("Add", failed, add("Constant", value_ints=[1]))
        zeros = add("Reshape", add("Constant", value_ints=[0]), shape, name=f"assertion {number}: {message}")
        zero = add("Gather", zeros, add("Constant", value_int=0))
        for position, output in enumerate(graph.outputs[:count]):
            checked = add("Gather", add("Unsqueeze", output, add("Constant", value_ints=[0])), zero)
            checked.type, checked.shape = output.type, output.shape
            graph.outputs[position] = checked


def _rename(ir: Any, graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """Name the graph's ends. A result that is also an input, or is returned twice, needs a value of its own."""
    for position, output in enumerate(graph.outputs):
        if output.producer() is None or output in graph.outputs[:position]:
            graph.append(node := ir.node("Identity", [output]))
            node.outputs[0].type, node.outputs[0].shape = output.type, output.shape
            graph.outputs[position] = node.outputs[0]
    wanted = {*inputs, *outputs}
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*inner, *graph.initializers.values()):
        if value.name in wanted:
            value.name = f"{value.name}.inner"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def _with_opset(ir: Any, model: Any, wanted: int) -> Any:
    """torch's exporter, asked for an opset that it cannot reach, logs that and writes another."""
    import onnx

    for node in model.graph.all_nodes():
        # onnx 1.23, the last for Python 3.10, keeps these defaults in opsets that do not have them.
        for name in ("noop_with_empty_axes", "allowzero"):
            if node.attributes.get_int(name) == 0:
                del node.attributes[name]
    proto, present = ir.to_proto(model), model.opset_imports[""]
    if wanted > present:
        fail(ArgumentError, f"torch's exporter cannot reach opset {wanted}. Pass `opset_version={present}`.")
    lowest, reason = present, None
    for version in range(present - 1, wanted - 1, -1):
        try:
            lower = _converted(onnx, proto, version)
            onnx.checker.check_model(lower, full_check=True)
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
        ) as error:
            reason = error
            break
        proto, lowest = lower, version
    if lowest != wanted:
        fail(
            ArgumentError,
            f"Opset {wanted} cannot hold this model. The lowest that can is {lowest}: pass `opset_version={lowest}`.\n"
            f"Converting it further fails with: {str(reason).strip()}",
        )
    return ir.from_proto(proto)


def _converted(onnx: Any, proto: Any, version: int) -> Any:
    try:
        return onnx.version_converter.convert_version(proto, version)
    except RuntimeError:
        if version != 13:
            raise
    # onnx 1.23 has no way down for arithmetic. Opset 14 only added types, attributes and operators, which the checker
    # will find.
    relabelled = copy.deepcopy(proto)
    next(entry for entry in relabelled.opset_import if not entry.domain).version = version
    return relabelled


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """`np.savez` takes names as keywords, and would mistake a buffer called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The format has no name for a dtype from outside NumPy. float32 holds each of their values exactly.
                np.save(member, array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32))
