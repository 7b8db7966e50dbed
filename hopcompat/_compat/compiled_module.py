"""What `hopcompat.compile` returns for a module. Importing this imports Dynamo."""

from __future__ import annotations

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from hopcompat._compat.frames import never_a_frame


class CompiledModule(OptimizedModule):
    """The wrapper that `torch.compile` gives, with the same keys, around a call that Dynamo has no part in."""

    def _initialize(self) -> None:
        self.forward = self.dynamo_ctx(self._orig_mod.__call__)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks:
            return nn.Module.__call__(self, *args, **kwargs)
        return self.forward(*args, **kwargs)


never_a_frame(CompiledModule.__call__)
