"""What a guard asks of tensors, and how it hands over the program's arguments."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._ir.records import Count
from hopcompat._program.guard.comparisons import sharing
from hopcompat._program.guard.differences import kept
from hopcompat._program.guard.source import Source, Unguardable, listed
from hopcompat._program.sizes import Sizes, layout
from hopcompat._program.stage import Staged
from hopcompat._state.footprint import Footprint
from hopcompat._state.types import Type
from hopcompat._trace.calls import Calls
from hopcompat._trace.gradients.subgraphs import Between, place_of, summary
from hopcompat._trace.variables import Role


class Tensors:
    def __init__(
        self, source: Source, staged: Staged, footprint: Footprint, sizes: Sizes, length: torch.SymInt | None
    ) -> None:
        self._source, self._staged, self._footprint, self._sizes, self._length = (
            source,
            staged,
            footprint,
            sizes,
            length,
        )
        program, tensors = staged.program, staged.arguments.tensors
        self._touched = set(map(id, [*staged.touched, *tensors, *staged.scanned])) | footprint.touched
        self.places = {slot.place for slot in staged.arguments.places}
        self.reads_grad = footprint.ran(Calls._get_grad)
        self._fixed: list[tuple[str, Tensor, str]] = []  # each with its variable and its name
        self._scanned = set(map(id, staged.scanned))
        used = {given for part in program.parts for given, flag in zip(part.inputs, part.used) if flag}
        assigned = {id(tensors[given.sources[0]]) for given in program.inputs if given.role is Role.REBOUND}
        self._overwritten = assigned - {id(tensors[position]) for given in used for position in given.sources}

    @functools.cached_property
    def counted(self) -> dict[tuple[int, object], tuple[Type, list[Tensor]]]:
        """By holder and key, the places whose numbers are carried, each with the operands that were made of it."""
        program, (tensors, places, _) = self._staged.program, self._staged.arguments
        operands = (tensors[carry.sources[0]] for carry in program.carries if carry.role is Role.REBOUND)
        carried = [(slot, form) for slot, (form, results) in zip(places, program.assigned) if results is None]
        held = [(slot, form, list(itertools.islice(operands, len(form.specs)))) for slot, form in carried]
        return {slot.place: (form, operands) for slot, form, operands in held if form.kinds}

    def name_of(self, tensor: Tensor) -> str | None:
        """What the operator calls it, if it is one of its own."""
        tensors = self._staged.arguments.tensors
        return next((i.name for i in self._staged.program.inputs if any(tensors[s] is tensor for s in i.sources)), None)

    def require_alike(self, variable: str, tensor: Tensor, name: str) -> None:
        source = self._source
        source.keep_distinct(variable)
        if id(tensor) not in self._touched:
            return
        is_fixed = id(tensor) not in self._sizes.shapes and (self._length is None or id(tensor) not in self._scanned)
        if is_fixed and _compat.is_ordinary(tensor) and not _compat.is_transformed():
            self._fixed.append((variable, tensor, name))
        else:
            self._require_type(variable, tensor, name)
        if self._footprint.uses.reads_strides:
            source.require(f"{variable}.storage_offset() == {tensor.storage_offset()}", f"the layout of `{name}`")
        if id(tensor) in self._footprint.fetched:
            is_small = f"{variable}.numel() == {tensor.numel()}"
            values = source.constant(tensor.tolist())
            source.require(f"{is_small} and {variable}.tolist() == {values}", f"the value of `{name}`")

    def _require_fixed(self) -> None:
        """Torch checks all tensors of fixed shape in one call. It asks for more than is needed, and names nothing."""
        if self._fixed:
            variables, tensors, _ = zip(*self._fixed)
            with self._source.unless(
                self._source.constant(_compat.check_like(tensors)) + listed(variables), "a tensor"
            ):
                for fixed in self._fixed:
                    self._require_type(*fixed)

    def _require_type(self, variable: str, tensor: Tensor, name: str) -> None:
        source, values = self._source, (kept(tensor), variable)
        device = f"{variable}.is_cpu" if tensor.is_cpu else f"{variable}.device == {source.constant(tensor.device)}"
        source.require(
            f"{variable}.dtype is {source.constant(tensor.dtype)} and {device}", f"the type of `{name}`", values
        )
        self._require_shape(variable, tensor, f"the shape or layout of `{name}`", values)
        if id(tensor) not in self._overwritten:
            asked = f"{source.constant(_compat.tracked_layer)}({variable})" if _compat.is_transformed() else variable
            flag = _compat.requires_grad(tensor)
            source.require_equal(f"{asked}.requires_grad", flag, f"`{name}.requires_grad`")

    def _require_shape(self, variable: str, tensor: Tensor, name: str, values: tuple[object, str]) -> None:
        source, require = self._source, functools.partial(self._source.require, name=name, values=values)
        shape: list[Count] = list(self._sizes.shapes.get(id(tensor), tensor.shape))
        if self._length is not None and id(tensor) in self._scanned:
            shape[0] = self._length
        if all(isinstance(size, int) for size in shape):
            require(f"{variable}.shape == {tuple(shape)} and {variable}.stride() == {tensor.stride()}")
        else:
            actual = source.keep(f"{variable}.shape", name)
            require(f"len({actual}) == {len(shape)}")
            for dim, size in enumerate(shape):
                source.require_size(f"{actual}[{dim}]", size, name, values)
            require(
                f"{variable}.is_contiguous()" if tensor.is_contiguous() else f"layout({variable}) == {layout(tensor)}"
            )
        require(f"{variable}.is_neg() is {tensor.is_neg()}")
        if tensor.is_complex():
            require(f"{variable}.is_conj() is {tensor.is_conj()}")

    def _require_graph(self, roots: list[Tensor], wanted: list[Tensor]) -> None:
        """The autograd graph that the body takes a gradient through. What that has saved gets its variables here."""
        source, name, graph = self._source, "the graph of a closed-over tensor", Between(roots, wanted)
        if not graph.is_transparent or any(source.variable(tensor) is None for tensor in (*roots, *wanted)):
            raise Unguardable("its body takes a gradient through a custom `Function` from before the loop")
        structure, saved = graph.summary()
        ends = ", ".join(listed(map(source.variable, tensors)) for tensors in (roots, wanted))
        found = source.keep(f"{source.constant(summary)}({ends})", name)
        source.require(f"{found}[0] == {source.constant(structure)}", name)
        for position, tensor in enumerate(saved):
            code, place = f"{found}[1][{position}]", place_of(tensor)
            twins = [given for given in self._staged.arguments.tensors if place_of(given) == place]
            for twin in twins:
                if twin is tensor or source.variable(twin) is None:
                    source.load(code, twin, name)
            if not twins and not tensor.dim():  # Autograd saves a Python number as a tensor.
                source.require_equal(f"{code}.item()", tensor.item(), name)

    def arguments(self) -> str:
        """The code for the program's tensors, places and objects. The walk is over."""
        source, program, (tensors, places, objects) = self._source, self._staged.program, self._staged.arguments
        for roots, wanted in self._staged.readings:
            self._require_graph(roots, wanted)
        self._require_fixed()
        decisions = self._footprint.decisions
        if any(source.variable(t) is None for t in (*tensors, *(t for made in decisions for t in made.tensors))):
            raise Unguardable(
                "its body reads a tensor that no variable, attribute or item leads to. Close over that tensor"
            )
        codes = {(made.key, listed(map(source.variable, made.tensors))): made for made in decisions}
        for (_, operands), made in codes.items():
            source.require(f"{source.constant(made.truth)}(*{operands}) is {made.answer}", "a condition on a tensor")
        if any(source.variable(value) is None for value in objects):
            raise Unguardable("its body changes or stores an object that no variable, attribute or item leads to")
        for place in places:
            if source.variable(place.holder) is None:
                raise Unguardable(f"its body assigns `{place.name}`, which no variable, attribute or item leads to")
        state = [given for given in program.inputs if given.is_written and given.role is not Role.CARRY]
        state += [program.carries[carry] for carry in sorted(program.aliases.buffers)] if program.aliases else []
        if written := {id(tensors[position]): tensors[position] for given in state for position in given.sources}:
            groups = [*written.values()], [*{id(t): t for t in tensors if id(t) not in written}.values()]
            both = ", ".join(listed(map(source.variable, group)) for group in groups)
            source.require(
                f"sharing({both}) == {sharing(*groups)}", "the part of written state that another tensor is a view of"
            )
        slots = [
            f"Slot({source.constant(p.name)}, {source.variable(p.holder)}, {source.constant(p.key)}, {p.is_buffer})"
            for p in places
        ]
        found = [listed(map(source.variable, values)) for values in (tensors, objects)]
        return f"[{found[0][1:-1]}], [{', '.join(slots)}], {found[1]}"
