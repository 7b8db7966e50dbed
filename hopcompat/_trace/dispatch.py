"""Sees the body's ATen operators: notes writes, keys random draws, and refuses what a graph cannot hold."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from hopcompat import _compat
from hopcompat._assertions import Failure
from hopcompat._compat import TorchDispatchMode
from hopcompat._compat.distributed import COLLECTIVE_NAMESPACES
from hopcompat._compat.symbolic import new_symbols_forgotten
from hopcompat._errors import FIXED_SIZES, StateError, TraceError, describe, user_line
from hopcompat._ir.recorder import LIFTS
from hopcompat._ir.tracer import map_tensors
from hopcompat._state.footprint import unwatched
from hopcompat._trace import deadline
from hopcompat._trace.randomness import random
from hopcompat._trace.rules import collectives
from hopcompat._trace.session import Session

aten = torch.ops.aten

_METADATA = frozenset((*_compat.FunctionalTensor.metadata_fns, torch.ops.prim.layout.default))


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False

    @unwatched
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        session, kwargs = self._session, kwargs or {}
        if session.internal or func in LIFTS or func in _METADATA:
            return func(*args, **kwargs)
        deadline.check()
        if not isinstance(func, _compat.OpOverload):
            session.refuse(
                TraceError,
                f"The body calls torch's higher-order operator `{func.name()}`, whose state and gradients hopcompat "
                "cannot vouch for.\nUse hopcompat's `while_loop`, `scan`, `cond` or `map` in its place.",
            )
        # Extensions, and backward passes, reach this far without having met `Calls`.
        tensors: list[Tensor] = []

        def lift(tensor: Tensor) -> Tensor:
            tensors.append(session.lift(tensor, below_autograd=True))
            session.require_fixed_shape(tensors[-1])
            return tensors[-1]

        args, kwargs = map_tensors(lift, (args, kwargs))
        if func.namespace in COLLECTIVE_NAMESPACES:
            with self:
                return collectives.call(session, func, args, kwargs)
        if func is aten.resize_.default and tuple(args[0].shape) == tuple(args[1]):
            return args[0]  # Observers do this on every call.
        written = self._note_writes(func, args, kwargs) if _compat.is_mutable(func) else []
        session.history.note_operator(tensors, written, func.__name__ if written else "")
        if not written or torch.Tag.inplace_view in func.tags:
            return self._operate(func, args, kwargs)
        for tensor in tensors:
            session.unwrap(tensor)  # Earlier writes catch up here, and not below.
        with session.recorder.overwriting(session.unwrap(written[0])):
            return self._operate(func, args, kwargs)

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.overloadpacket is aten._assert_async:
            return self._session.check(args[0], Failure(args[1] if args[1:] else "An assertion in the body failed."))
        if func is aten._linalg_check_errors.default:
            failure = Failure(f"{args[1]} failed in the body: the matrix is not suitable.")
            return self._session.check((args[0] == 0).all(), failure)
        if torch.Tag.nondeterministic_seeded in func.tags and random.draws(func, args, kwargs):
            return self._draw(func, args, kwargs)
        return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            if torch.Tag.dynamic_output_shape not in func.tags:
                return func(*args, **kwargs)
            with new_symbols_forgotten(self._session.recorder.shape_env):
                result = func(*args, **kwargs)
            if _unknown_sizes(result) - _unknown_sizes(args):
                raise _compat.DynamicOutputShapeException(func)
            return result
        except _compat.DataDependentOutputException:
            # One of torch's own functions may ask, out of the sight of `Calls`.
            is_truth = func is aten._local_scalar_dense.default and args[0].dtype == torch.bool
            if is_truth and (answer := self._session.ask(args[0])) is not None:
                return answer
            variable = self._session.variable_of(args[0])
            what = f"`{variable.name}`" if variable else "a tensor"
            message = (
                f"The body reads the value of {what} ({describe(args[0])}) in Python: with `.item()`, or as a number, "
                "a slice bound or a list index. A lowered body is traced once, without values.\n"
                "Keep numbers as tensors. For `x[:n]`, keep the full shape and mask it: "
                "`x * (torch.arange(len(x)) < n)`. For `x[i : i + 2]` write `x.narrow(0, i, 2)`. Choose from a list "
                "with `torch.stack(items)[i]`, and among functions with `hopcompat.cond` or `hopcompat.switch`."
            )
        except _compat.DynamicOutputShapeException:
            if func.overloadpacket in (aten.index, aten.nonzero, aten.masked_select):
                self._session.select_if_possible()
            message = (
                f"The shape that `{func}` returns depends on the data. A lowered body allows that only for masks and "
                f"`nonzero`. {FIXED_SIZES}\n"
                "Keep the full shape and mask it, with `torch.where` or `masked_fill`."
            )
        except _compat.UnsupportedOperatorException:
            message = (
                f"`{func}` cannot be traced, because it has no fake implementation.\n"
                "Give it one with `torch.library.register_fake`, or call it outside the loop."
            )
        self._session.refuse(TraceError, message)

    def _note_writes(self, func: Any, args: Any, kwargs: Any) -> list[Tensor]:
        if func.namespace != "aten":
            self._session.refuse(
                StateError,
                f"The custom operator `{func}` writes to its arguments, which a lowered body cannot follow.\n"
                "Call a form that returns the new value, and write that with `copy_`.",
            )
        written = _compat.written_arguments(func, args, kwargs)
        for tensor in written:
            writes = self._session.writes.setdefault(_compat.storage_of(tensor), [])
            writes.append((func.overloadpacket.__name__, user_line()))
        return written

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        session = self._session
        arguments = _compat.bound_arguments(func, args, kwargs)
        if arguments.get("generator") is not None:
            session.refuse(
                StateError,
                f"`{func}` is given a `generator`, whose state cannot be carried.\n"
                "Leave it out and seed with `torch.manual_seed`, or draw the numbers first and pass them as `xs`.",
            )
        if not session.scope.keyed_random and not random.has_rule(func):
            session.scope.prefers_keys = False
        if not session.scope.draws_from_seed:
            session.torch_draws = True
            if random.is_untraceable(func, args):
                session.needs_seed = True  # The body is traced again, with a draw from the seed in this place.
                return torch.ones_like(args[0])
            with random.generator_kept(func):
                return self._call(func, args, kwargs)
        if not random.has_rule(func):
            session.refuse(
                TraceError,
                f"`{func}` draws random numbers that cannot be drawn again in backward, on XLA or in a nested body.\n"
                "Build it from `torch.rand` or `torch.randn`, or draw the numbers first and pass them as `xs`.",
            )
        session.seed_draws = True
        for condition, message in random.requirements(func, args, kwargs):
            if isinstance(condition, Tensor):
                session.check(condition.all(), Failure(message, RuntimeError))
            elif condition is False:
                raise RuntimeError(message)
        return random.draw(func, args, kwargs, session.generator.next_seed)


def _unknown_sizes(values: Any) -> set[Any]:
    sizes = [size for leaf in _compat.pytree.tree_leaves(values) if isinstance(leaf, Tensor) for size in leaf.shape]
    return set(free_unbacked_symbols(sizes))
