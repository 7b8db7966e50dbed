"""Where a module keeps its members."""

from __future__ import annotations

import re
from typing import Any

import torch


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def submodules_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def dynamo_has_used(attribute: str) -> bool:
    """Whether the code that Dynamo is tracing has read or assigned an attribute of this name, of any object."""
    effects = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.side_effects
    if any(attribute in assigned for assigned in effects.store_attr_mutations.values()):
        return True
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    by_name_or_position = re.compile(rf"\b{re.escape(attribute)}\b|keys\(.*__dict__")
    return any(by_name_or_position.search(guard.name) for guard in guards)


# The dicts in a module's `__dict__` whose keys read as the module's attributes.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# A recurrent layer rebuilds these whenever its weights are swapped, as export swaps them.
MODULE_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
# The globals of torch's layers that a call may change: what `parametrize.cached()` keeps
LAYER_STATE = frozenset({"_cache"})


def is_table_of_hooks(name: str) -> bool:
    return name.startswith("_global") and "_hooks" in name


def is_layer_setting(name: str) -> bool:
    """Whether a global of torch's layers may change between calls, as the tables of hooks do."""
    return name.startswith("_global") or name == "_cache_enabled" or name in LAYER_STATE


def module_class(module: torch.nn.Module) -> type:
    """A module's class, without the subclasses that export and `parametrize` make for each instance."""
    cls = type(module)
    while hasattr(cls, "reset_proxy_mapping"):
        cls = cls.__bases__[-1]
    return cls.__bases__[0] if "parametrizations" in module._modules else cls
