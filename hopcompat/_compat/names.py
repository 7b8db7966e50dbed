"""Private names that are used as they are. Each resolves on first use."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

import torch

from hopcompat._errors import SetupError

# Our name -> the places where releases keep it.
_PRIVATE: dict[str, tuple[str, ...]] = {
    "pytree": ("torch.utils._pytree",),
    # Operators
    "while_loop_op": ("torch._higher_order_ops.while_loop:while_loop_op",),
    "scan_op": ("torch._higher_order_ops.scan:scan_op",),
    "cond_op": ("torch._higher_order_ops.cond:cond_op",),
    "OpOverload": ("torch._ops:OpOverload",),
    "decomposition_table": ("torch._decomp:decomposition_table",),
    "copy_all": ("torch:_foreach_copy_",),
    # Tracing
    "FakeTensor": ("torch._subclasses.fake_tensor:FakeTensor",),
    "FakeTensorMode": ("torch._subclasses.fake_tensor:FakeTensorMode",),
    "DataDependentOutputException": ("torch._subclasses.fake_tensor:DataDependentOutputException",),
    "DynamicOutputShapeException": ("torch._subclasses.fake_tensor:DynamicOutputShapeException",),
    "UnsupportedOperatorException": ("torch._subclasses.fake_tensor:UnsupportedOperatorException",),
    "FunctionalTensor": ("torch._subclasses.functional_tensor:FunctionalTensor",),
    "FunctionalTensorMode": ("torch._subclasses.functional_tensor:FunctionalTensorMode",),
    "TorchDispatchMode": ("torch.utils._python_dispatch:TorchDispatchMode",),
    "disable_dispatch_modes": ("torch.utils._python_dispatch:_disable_current_modes",),
    "current_dispatch_mode": ("torch.utils._python_dispatch:_get_current_dispatch_mode",),
    "pop_dispatch_mode": ("torch.utils._python_dispatch:_pop_mode_temporarily",),
    "enable_python_dispatcher": ("torch._dispatch.python:enable_python_dispatcher",),
    "func_transforms_off": ("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",),
    "DeviceContext": ("torch.utils._device:DeviceContext",),
    "disable_autocast": ("torch._C:_DisableAutocast",),
    "disable_torch_function": ("torch._C:DisableTorchFunction",),
    "preserve_version": ("torch.autograd.grad_mode:_unsafe_preserve_version_counter",),
    "top_saved_hooks": ("torch._C._autograd:_top_saved_tensors_default_hooks",),
    "pop_saved_hooks": ("torch._C._autograd:_pop_saved_tensors_default_hooks",),
    "push_saved_hooks": ("torch._C._autograd:_push_saved_tensors_default_hooks",),
    "sympy_interp": ("torch.utils._sympy.interp:sympy_interp",),
    "PythonReferenceAnalysis": ("torch.utils._sympy.reference:PythonReferenceAnalysis",),
    "BatchNorm": ("torch.nn.modules.batchnorm:_BatchNorm",),
    # Dynamo
    "dynamo_bypassing_wrapper": ("torch._higher_order_ops.wrap:dynamo_bypassing_wrapper",),
    "tag_activation_checkpoint": ("torch._higher_order_ops.wrap:tag_activation_checkpoint",),
    "compile_lock": ("torch._dynamo.convert_frame:compile_lock",),
    "comptime": ("torch._dynamo.comptime:comptime",),
    "dynamo_variables": ("torch._dynamo.variables",),
    "is_side_effect_safe": ("torch._dynamo.variables.base:is_side_effect_safe",),
    "TensorGuards": ("torch._C._dynamo.guards:TensorGuards",),
    "dict_version": ("torch._C._dynamo.guards:dict_version",),
    "empty_on_cpu": ("torch._C._dynamo.guards:_empty_strided_cpu",),
    # Inductor
    "compile_fx": ("torch._inductor.compile_fx:compile_fx",),
    "mode_options": ("torch._inductor:list_mode_options",),
    "all_options": ("torch._inductor:list_options",),
    "compile_fx_inner": ("torch._inductor.compile_fx:compile_fx_inner",),
    "autograd_config": ("torch._functorch.config",),
    "tracing_context": ("torch._guards:tracing",),
    "TracingContext": ("torch._guards:TracingContext",),
    "lookup_backend": ("torch._dynamo:lookup_backend",),
    # Calls that no mode sees, which are redirected while a body is traced
    "SingleLevelFunction": ("torch.autograd.function:_SingleLevelFunction",),
    "FunctionBase": ("torch._C:_FunctionBase",),
    "functorch_grad": ("torch._functorch.eager_transforms",),
    "functorch_vmap": ("torch._functorch.vmap",),
}


@functools.cache
def private(name: str) -> Any:
    if name not in _PRIVATE:
        raise AttributeError(name)
    for place in _PRIVATE[name]:
        path, _, attribute = place.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            module = importlib.import_module(path)
            return getattr(module, attribute) if attribute else module
    raise missing(_PRIVATE[name][0].replace(":", "."))


def missing(hook: str) -> SetupError:
    return SetupError(
        f"Lowering needs `{hook}`, which torch {torch.__version__} does not have. Plain eager mode works without it.\n"
        "Install a supported release: `pip install 'torch>=2.9,<2.17'`."
    )
