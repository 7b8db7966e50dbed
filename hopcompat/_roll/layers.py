"""A Python loop over alike modules, as `scan_layers`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hopcompat import _compat, _trees
from hopcompat._operators import layers as stacks
from hopcompat._roll import aliases, objects, outcomes
from hopcompat._roll.items import Items
from hopcompat._roll.packing import Differs, Opaque, Packed, Unrollable, unpack
from hopcompat._roll.sites import Site
from hopcompat._roll.trips import Body, State
from hopcompat._roll.variables import UNBOUND, Variables, shown

FEWEST = 3
_FEWEST_MODULES = 12  # in all layers together. Fewer take less time in Python than the call of a program does.
# Each call copies the layers' tensors into one. From here on, that takes longer than the Python that it saves.
_MOST_BYTES_A_MODULE = 2**17
_INDEX = "(index)"


@dataclass
class Layers:
    """What a loop is over. With a `start` its items are numbered from there."""

    modules: list[nn.Module]
    start: int | None = None

    def __iter__(self) -> Any:
        return iter(self.modules) if self.start is None else enumerate(self.modules, self.start)

    @property
    def are_alike(self) -> bool:
        kinds = [type(module) for module in self.modules]
        return len(kinds) >= FEWEST and len(set(kinds)) == 1

    def gain(self, device: torch.device) -> bool:
        """Whether one loop over their stacked tensors will be quicker. An exported program keeps its layers."""
        modules = list(self.modules[0].modules())
        shapes = [[p.shape for p in layer.parameters() if not nn.parameter.is_lazy(p)] for layer in self.modules[-2:]]
        if _compat.is_exporting() or len(modules) * len(self.modules) < _FEWEST_MODULES or shapes[0] != shapes[1]:
            return False
        size = sum(p.nbytes for p in self.modules[-1].parameters() if not nn.parameter.is_lazy(p))
        return device.type == "xla" or size <= _MOST_BYTES_A_MODULE * len(modules)


def layers_of(value: object, start: int | None = None) -> Layers | None:
    if isinstance(value, Layers):
        return value if start is None else None
    if type(value) not in (list, tuple, nn.ModuleList, nn.Sequential):
        return None
    items: list[Any] = list(value) if len(value) >= FEWEST and isinstance(value[0], nn.Module) else []  # type: ignore
    return Layers(items, start) if items and all(isinstance(item, nn.Module) for item in items) else None


def run_some(site: Site, body: Body, rest: Layers, device: torch.device, shared: frozenset[str]) -> int:
    """Runs the first of these layers, and those after it that do the same. Returns how many that were."""
    variables = Variables(site, body, device)
    for name, value in variables.every().items():
        if type(value) is Items:
            variables[name] = value.plain()
    carry, kept = {}, set(shared)
    for name, value in variables.state([name for name in site.carried if name not in shared]).items():
        try:
            carry[name] = variables.pack(name, value)
        except Opaque:
            kept.add(name)
    if rest.start is not None:
        carry[_INDEX] = variables.pack(_INDEX, rest.start)
    with variables.restoring():
        for name in set(site.assigned) - kept:
            variables[name] = UNBOUND
        trip = _Trip(site, body, device, tuple(sorted(kept)))
        final, count = stacks.first_loop_of(rest.modules, trip, carry, device)
    variables.assign(final)
    return count


@dataclass
class _Trip:
    site: Site
    body: Body
    device: torch.device
    shared: Sequence[str]  # the variables that keep their object

    def __call__(self, layer: Any, carry: State) -> State:
        variables = Variables(self.site, self.body, self.device)
        is_traced = _compat.is_tracing()
        with variables.restoring(), outcomes.setting(in_trip=is_traced, ties=[], copies=objects.Copies()):
            variables.assign(carry)
            before = variables.state(self.site.carried)
            given = [tensor for packed in carry.values() for tensor in packed.tensors]
            versions = [*map(_compat.version, given)]
            index = unpack(carry[_INDEX], "the loop's index") if _INDEX in carry else None
            self.body(layer if index is None else (index, layer), {})
            after = variables.state(self.site.carried)
            if before.keys() != after.keys() or any(after[name] is not before[name] for name in self.shared):
                raise Differs("A variable that is read later gets its first value, or a layer, in the loop.")
            for name in (name for name in carry if name in after and after[name] is before[name]):
                raise objects.Shared(name)
            new = {name: variables.pack(name, index + 1 if name == _INDEX else after[name]) for name in carry}  # type: ignore[operator]
            if is_traced:
                self._check(carry, new, any(map(operator.ne, versions, map(_compat.version, given))))
        return new

    def _check(self, carry: State, new: State, is_written: bool) -> None:
        """The layers get copies of the variables, and give copies back."""
        names = [shown(name) for name, packed in carry.items() if _has_containers(packed)]
        results = [tensor for packed in new.values() for tensor in packed.tensors]
        if is_written or names:
            raise Unrollable("It writes in place to one of its variables, or keeps a list or a dict in one.")
        if not self.site.written_later.isdisjoint(carry) and not aliases.are_fresh(results):
            raise Unrollable("One of its variables may end as a second name, and the code after it writes in place.")


def _has_containers(packed: Packed) -> bool:
    value = packed.form.around([Tensor] * len(packed.form.leaves))
    return any(not isinstance(node, tuple) for node in _trees.containers(value))
