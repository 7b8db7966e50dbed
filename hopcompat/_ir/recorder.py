"""A fake tensor mode that writes down each operator that reaches it.

`make_fx` would do, but it needs its inputs before it starts, generates and keeps Python source for every graph, and
cannot nest inside every tracer that may surround a loop.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from hopcompat import _compat
from hopcompat._compat import DataDependentOutputException, FakeTensor, FakeTensorMode, autograd
from hopcompat._compat.export import autograd_state
from hopcompat._compat.layouts import estimates, set_view_bits
from hopcompat._errors import TraceError, fail, user_line
from hopcompat._ir import layouts, slices, strided
from hopcompat._ir.marks import Rule, marked
from hopcompat._ir.records import Record, Size, Spec, nested, result_specs
from hopcompat._ir.requirements import Requirements, note_silent
from hopcompat._ir.strided import Window
from hopcompat._state import local_sizes
from hopcompat._state.local_sizes import SYMBOLIC

aten = torch.ops.aten

# These read only their argument's shape. As plain factories they keep no tensor alive for backward.
_FILLS = {
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.empty_like.default: 0,
    aten.new_empty.default: 0,
    aten.new_empty_strided.default: 0,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
}
_FILL_POSITION = {aten.full_like.default: 1, aten.new_full.default: 2, aten.fill.Scalar: 1}
LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_WINDOWS = (aten.as_strided.default, aten.as_strided_copy.default)
# No back end need know conjugate and negative views. XLA, which lacks `_conj_physical`, keeps `_conj`.
_PHYSICAL = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
# What a write to a view becomes. The result takes the place of the first argument.
_SCATTERS = (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter)


class Recorder(FakeTensorMode):
    shape_env: ShapeEnv | None

    def __init__(self, shape_env: Any, hoist: Callable[[Tensor], Node]) -> None:
        """`hoist` makes an input of a real tensor, such as the result of `torch.tensor([1, 2])`."""
        super().__init__(shape_env=shape_env, allow_non_fake_inputs=True)
        self.graph = Graph()
        self.requirements = Requirements()
        self._hoist = hoist
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        self._owners: dict[int, Tensor] = {}  # by storage, the tensor that the others are views of
        self._lines: dict[int | None, str] = {}  # by the number of an autograd node
        self._overwritten: Tensor | None = None
        self.paused = False  # while a fake kernel runs, whose own calls are no part of the graph

    @property
    def avoid_device_init(self) -> bool:
        return True

    def close(self) -> None:
        del self._nodes, self._owners, self._hoist

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self

    def node(self, tensor: Tensor) -> Node:
        return self._nodes[id(tensor)][1]

    def bind(self, tensor: Tensor, node: Node) -> Tensor:
        self._nodes[id(tensor)] = tensor, node
        with _compat.disable_torch_function():
            self._owners.setdefault(_compat.storage_of(tensor), tensor)
        node.meta["spec"] = Spec.of(tensor)
        return tensor

    def placeholder(self, spec: Spec, strides: Sequence[Any] | None = None) -> Tensor:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder("input")
        return self.bind(self._fresh(spec, strides), node)

    def laid_out_as(self, tensor: Tensor, like: Tensor) -> Tensor:
        """The same value in memory of its own. The graph, which has no strides, does not change."""
        with _compat.disable_torch_function():
            fresh = self._fresh(Spec.of(tensor), like.stride())
            set_view_bits(fresh, like.is_conj(), like.is_neg())
        return self.bind(fresh, self.node(tensor))

    @contextlib.contextmanager
    def overwriting(self, tensor: Tensor) -> Iterator[None]:
        """A write keeps its target's strides. The pure operator in its place may not, so its result is given them."""
        before, self._overwritten = self._overwritten, tensor
        try:
            yield
        finally:
            self._overwritten = before

    def call(self, record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
        node = self.graph.call_function(nested, tuple(self.node(operand) for operand in operands))
        node.meta["record"] = record
        results = [self._fresh(spec) for spec in result_specs(record, operands)]
        self._bind_results(results, node)
        return results

    def mark(self, rule: Rule, arguments: Sequence[Tensor]) -> list[Tensor]:
        node = self.graph.call_function(marked, tuple(map(self.node, arguments)))
        node.meta.update(rule=rule, origin=object())
        results = [self._fresh(Spec.of(value)) for value in arguments[: rule.results]]
        self._bind_results(results, node)
        return results

    def full(self, spec: Spec, value: Any) -> Node:
        node = self._emit(aten.full.default, (list(spec.shape), value), {"dtype": spec.dtype, "device": spec.device})
        node.meta["spec"] = spec
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if torch.Tag.data_dependent_output in func.tags and getattr(args[0], "constant", None) is None:
            # Under export the shape environment would answer with a symbol that the graph could not compute.
            raise DataDependentOutputException(func)
        if func is aten.as_strided_scatter.default:
            return self.laid_out_as(self._through_window(_compat.bound_arguments(func, args, kwargs)), args[0])
        self._adopt(item for arg in args for item in (arg if isinstance(arg, (tuple, list)) else [arg]))
        has_local_sizes = bool(local_sizes.table(self.shape_env))
        if has_local_sizes and (result := self._through_lookup(func, args, kwargs)) is not None:
            return result
        self.paused = True
        try:
            # Only the Python dispatcher finds a meta kernel for padding that takes symbolic sizes.
            with (
                _compat.enable_python_dispatcher() if func is aten.constant_pad_nd.default else contextlib.nullcontext()
            ):
                result = super().__torch_dispatch__(func, types, args, kwargs)
            if has_local_sizes:
                note_silent(func, args, result)
        finally:
            self.paused = False
        if any(isinstance(item, Tensor) for item in (result if isinstance(result, (tuple, list)) else [result])):
            self._bind_results(result, self._record(func, args, kwargs, result))
        replaced = args[0] if func.overloadpacket in _SCATTERS else self._overwritten
        if replaced is not None and isinstance(result, Tensor) and not func.is_view and _differs(result, replaced):
            return self.laid_out_as(result, replaced)
        return result

    def _adopt(self, values: Iterable[object]) -> None:
        """A graph with local sizes may be traced again where no shape environment is active."""
        if self.shape_env is None:
            self.shape_env = next((value.node.shape_env for value in values if isinstance(value, SYMBOLIC)), None)

    def _through_lookup(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of a call on a slice, if local sizes have a say in that slice."""
        locate = slices.READS.get(func) or slices.WRITES.get(func) or slices.GRADIENTS.get(func)
        if locate is None:
            return None
        first, *rest = _compat.bound_arguments(func, args, kwargs).values()
        with _compat.disable_torch_function(), self:
            shape = rest[0] if func in slices.GRADIENTS else first.shape
            part = locate(self.requirements.known, shape, *rest[func not in slices.READS :])
            if part is None:
                return None
            if func in slices.GRADIENTS:
                return part.replaced(first.new_zeros(shape), first)
            value = part.replaced(first, rest[0]) if func in slices.WRITES else part.of(first)
        if func in slices.WRITES:
            return self.laid_out_as(value, first)
        if not func.is_view:
            return value
        self.paused = True
        try:
            with _compat.disable_torch_function():
                view = FakeTensorMode.dispatch(self, aten.as_strided.default, (), (first, *part.window(first)), {})
        finally:
            self.paused = False
        return self.bind(view, self.node(value))

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> Node:
        if func in _FILLS or func in _FILL_POSITION:
            return self.full(Spec.of(result), _FILLS[func] if func in _FILLS else args[_FILL_POSITION[func]])
        if func is aten._efficientzerotensor.default:  # It has no memory that compiled code could read.
            node = self.full(Spec.of(result), 0)
            node.meta["is_absent"] = True
            return node
        if func is aten._to_copy.default and isinstance(args[0], (bool, int, float, complex)):  # from a rule of `vmap`
            return self.full(Spec.of(result), args[0])
        if func in LIFTS and id(args[0]) not in self._nodes:
            return self._hoist(args[0])
        if func in _WINDOWS:
            return self.node(self._through_window(_compat.bound_arguments(func, args, kwargs)))
        if func in _PHYSICAL and not (args[0].is_xla and func is aten._conj.default):
            func = _PHYSICAL[func]
        if func is aten.native_batch_norm_backward.default and args[7]:
            # In training the running statistics are passed, but not read.
            args = (*args[:3], None, None, *args[5:])
        if func.__name__.endswith("attention_backward.default"):
            args = self._without_seeds(_compat.bound_arguments(func, args, kwargs), args)
        return self._emit(func, args, kwargs)

    def _without_seeds(self, given: dict[str, Any], args: Sequence[Any]) -> list[Any]:
        """Fused attention's seed and offset are said to be on the GPU and may not be, so nothing may keep or copy them.

        Without dropout its backward does not read them.
        """
        unread = () if given.get("dropout_p") else ("philox_seed", "philox_offset")

        def zeros(like: Spec) -> Tensor:
            return self.bind(self._fresh(like), self.full(like, 0))

        return [zeros(Spec.of(value)) if name in unread else value for name, value in zip(given, args)]

    def _through_window(self, arguments: dict[str, Any]) -> Tensor:
        """The value of `as_strided` or `as_strided_scatter`, from other operators."""
        tensor, offset, values = arguments["self"], arguments["storage_offset"], arguments.get("src")
        with _compat.disable_torch_function(), self:
            owner = self._owners.get(_compat.storage_of(tensor), tensor) if values is None else tensor
            offset = tensor.storage_offset() if offset is None else offset
            window = Window(arguments["size"], arguments["stride"], offset)
            if not strided.covers(owner, window):
                fail(
                    TraceError,
                    "`as_strided` reaches memory outside the tensor that the body was given, or writes outside the "
                    "view that it is called on.\nCall it on a tensor that holds all those elements.",
                )
            return strided.read(owner, window) if values is None else strided.write(owner, window, values)

    def _line(self) -> str:
        """The user's, for the call that is being made. In backward it is that of the call that is differentiated."""
        if (number := autograd.running_node()) in self._lines:
            return self._lines[number]
        self._lines.setdefault(autograd.newest_node(), line := sys.intern(user_line()))
        return line

    def _emit(self, func: Any, args: Any, kwargs: Any) -> Node:
        def load(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self.node(value) if self.owns(value) else self._hoist(value)
            return Size(value) if isinstance(value, SYMBOLIC) else value

        loaded: Any = map_aggregate((tuple(args), kwargs), load)
        node = self.graph.create_node("call_function", func, loaded[0], loaded[1], name=func.overloadpacket.__name__)
        node.meta["origin"], node.meta["line"] = object(), self._line()
        node.meta["autograd"] = autograd_state()
        if orders := layouts.noted(func, args, kwargs):
            node.meta["orders"] = orders
        return node

    def _bind_results(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            self.bind(result, node)
            return
        for position, item in enumerate(result):
            if isinstance(item, Tensor):
                self.bind(item, self.graph.call_function(operator.getitem, (node, position)))

    def _fresh(self, spec: Spec, strides: Sequence[Any] | None = None) -> Tensor:
        like: Any = {"dtype": spec.dtype, "device": spec.device}
        self._adopt(spec.shape)
        paused, self.paused = self.paused, True
        try:
            if strides is None:
                return FakeTensorMode.dispatch(self, aten.empty.memory_format, (), (list(spec.shape),), like)
            return FakeTensorMode.dispatch(self, aten.empty_strided.default, (), (list(spec.shape), strides), like)
        finally:
            self.paused = paused


def _differs(result: Tensor, replaced: Tensor) -> bool:
    """Whether `result` has the shape and dtype of `replaced`, and not its layout."""
    with _compat.disable_torch_function():
        types = [(t.dtype, estimates(t.shape)) for t in (result, replaced)]
        if types[0] != types[1] or result.layout != torch.strided:
            return False
        views = [(estimates(t.stride()), t.is_conj(), t.is_neg()) for t in (result, replaced)]
        return views[0] != views[1]
