"""Holds an exported program against the model, on the example. Neither of them changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind

from hopcompat import _compat
from hopcompat._context import Export, setting, switches
from hopcompat._program.validation import time_for
from hopcompat._program.validation.comparison import Mismatch, first_fault, shown, unique
from hopcompat._program.validation.probe import (
    Probe,
)
from hopcompat._program.validation.sandbox import Sandbox, is_plain, validating
from hopcompat._results import same_type
from hopcompat._state.origins import is_users
from hopcompat._state.snapshot import Snapshot, kept_by_classes
from hopcompat._trace.randomness.generator import default_generators

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# A model that calls one of these may mean its program to do something else.
_ASKS_FOR_EXPORT = ("is_exporting", "is_compiling", "is_in_onnx_export")
_MOST_SECONDS = 60


def validate(
    program: ExportedProgram, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], seconds: float
) -> None:
    """`seconds` is how long the export took."""
    if switches.validates and _compat.runs_for_real():
        with validating():
            _Example(module, (tuple(args), dict(kwargs))).compare(program, Probe(2 * time_for(seconds)))


def answers_on(module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[object, set[bool]]:
    """The sides that each `if` of the rolled code takes on the example. There are none if it cannot run unseen."""
    answers: dict[object, set[bool]] = {}
    with validating(), setting(export=Export("recording", answers)):
        _Example(module, (tuple(args), dict(kwargs))).in_python(Probe(_MOST_SECONDS))
        return answers
    return {}


class _Example:
    def __init__(self, module: nn.Module, arguments: tuple[tuple[object, ...], dict[str, object]]) -> None:
        self._module, self._arguments = module, arguments
        self._buffers = dict(module.named_buffers(remove_duplicate=False))
        self._leaves = _compat.pytree.tree_leaves(arguments)
        self._asks_for_export = False

    def compare(self, program: ExportedProgram, probe: Probe) -> None:
        expected = self.in_python(probe)
        outputs, state = self._in_program(program)
        actual = dict(zip([name for name in expected if name.startswith("`output")], outputs, strict=True)) | state
        expected = {name: value for name, value in expected.items() if name in actual}
        actual = {name: actual[name] for name in expected}
        name = first_fault(expected, actual, self.in_python, probe)
        if name is not None and not self._asks_for_export:
            values = shown(("the model", "the program"), expected[name], actual[name])
            raise Mismatch.of("The exported program differs from the model", f"on the example, in {name}.\n{values}")

    def in_python(self, probe: Probe) -> dict[str, object]:
        module, (args, kwargs) = self._module, self._arguments
        roots = [module, self._arguments, *kept_by_classes(module)]
        box = Sandbox(roots, _may_be_written(Snapshot(roots).tensors), probe)
        with box.undoing():
            probe.save_generators(default_generators())
            with box.running(), torch.no_grad():
                result = module(*args, **kwargs)
            ran = [code for code, names in box.snapshot.followed.values() if is_users(names.get("__name__"))]
            self._asks_for_export |= any(name in code.co_names for code in ran for name in _ASKS_FOR_EXPORT)
            buffers = dict(module.named_buffers(remove_duplicate=False))
            pairs = [(f"`{name}`", leaf) for name, leaf in zip(_names(result), _compat.pytree.tree_leaves(result))]
            # A program may forget scratch, whose type changes.
            kept = [name for name, old in self._buffers.items() if same_type(old, buffers.get(name))]
            pairs += [(f"`self.{name}`", buffers[name]) for name in kept]
            pairs += [(_argument(i), leaf) for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
            return unique((name, box.current(v) if isinstance(v, Tensor) else v) for name, v in pairs)

    def _in_program(self, program: ExportedProgram) -> tuple[list[object], dict[str, object]]:
        """The outputs, and by name what is left in the buffers and the arguments."""
        signature, held = program.graph_signature, {**program.state_dict, **program.constants}
        leaves = iter(enumerate(self._leaves))
        inputs: dict[str, tuple[str, object]] = {}  # by the name that an output has for it
        for given in signature.input_specs:
            if given.kind is InputKind.USER_INPUT:
                position, leaf = next(leaves)
                inputs[given.arg.name] = _argument(position), leaf
            else:
                inputs[str(given.target)] = f"`self.{given.target}`", held[str(given.target)]
        tensors = [value for _, value in inputs.values() if isinstance(value, Tensor)]
        box = Sandbox((), _may_be_written(tensors), probe := Probe(0))
        state = {name: box.twin(value) if isinstance(value, Tensor) else value for name, value in inputs.values()}
        with box.undoing(), torch.no_grad():
            probe.save_generators(default_generators())
            results = [*zip(signature.output_specs, program.graph_module(*state.values()), strict=True)]
        state |= {inputs[str(made.target)][0]: v for made, v in results if made.kind is not OutputKind.USER_OUTPUT}
        return [value for made, value in results if made.kind is OutputKind.USER_OUTPUT], state


def _may_be_written(tensors: list[Tensor]) -> list[Tensor]:
    """A model that writes its parameters is stopped before it does."""
    return [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter) and is_plain(tensor)]


def _names(result: object) -> list[str]:
    paths = _compat.pytree.tree_flatten_with_path(result)[0]
    return [f"output{_compat.pytree.keystr(path)}" for path, _ in paths]


def _argument(position: int) -> str:
    return f"what is left in input {position}"
