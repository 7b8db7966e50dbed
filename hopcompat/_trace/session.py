"""One run of one of the user's functions, on stand-ins whose writes become new values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat import _compat
from hopcompat._assertions import Failure
from hopcompat._compat.layouts import set_view_bits
from hopcompat._context import switches
from hopcompat._errors import FIXED_SIZES, HopCompatError, Peel, StateError, TraceError, located
from hopcompat._ir import host_calls
from hopcompat._ir.records import Count, Record, Spec
from hopcompat._ir.scopes import Definition
from hopcompat._ir.simplify import are_equal
from hopcompat._ir.tracer import Tracer, current
from hopcompat._state import local_sizes
from hopcompat._state.footprint import unwatched
from hopcompat._state.local_sizes import Listener
from hopcompat._trace import data_branches, small_sizes
from hopcompat._trace.data_branches import BranchPath, JoinAlias
from hopcompat._trace.findings import Draft, Findings
from hopcompat._trace.gradients.marking import Marks
from hopcompat._trace.history import History
from hopcompat._trace.randomness.generator import Generator
from hopcompat._trace.variables import Role, Variable
from hopcompat._trace.varying import Questions, Selects, Varying


class Scope:
    """The variables of one operator call. Its functions share them, and so do repeated traces."""

    def __init__(
        self,
        names: dict[int, str],
        example: Callable[[Tensor], Tensor] = lambda tensor: tensor,
        findings: Findings | None = None,
        varying: Varying | None = None,
    ) -> None:
        """`example` gives, for one of the user's tensors, one with the sizes and strides to trace for."""
        self.names, self.example = names, example
        self.by_key: dict[Any, Variable] = {}
        self.keyed_random = False  # whether every draw must come from the carried seed
        # Whether they do so where they need not. An exported program keeps torch's own random operators. So does a body
        # with a draw that has no rule: with grad, `roll` leaves it to Python, and both must draw the same.
        self.prefers_keys = not _compat.is_exporting()
        self.enclosing = current_session()
        self.findings = findings or Findings()
        self.varying = varying or Varying(ShapeEnv, is_allowed=False)
        self.draft: Draft | None = None if self.enclosing is None else self.enclosing.scope.draft

    @property
    def draws_from_seed(self) -> bool:
        return self.keyed_random or self.prefers_keys

    def revise_draws(self, sessions: Sequence[Session], must_repeat: bool) -> bool:
        """Settle where draws come from, after a trace of each function. Returns whether they must be traced again."""
        if not any(session.torch_draws for session in sessions):
            return False
        self.keyed_random = must_repeat or any(s.generator.is_steered or s.needs_seed for s in sessions)
        return self.keyed_random or any(session.seed_draws for session in sessions)

    def captured(self, tensor: Tensor) -> Variable:
        if id(tensor) not in self.by_key:
            if self.enclosing is not None:
                self.enclosing.require_fixed_shape(tensor)
            name, like = self.names.get(id(tensor), "a closed-over tensor"), self.example(tensor)
            tracked = self.tracked(tensor)
            self.by_key[id(tensor)] = Variable(
                Role.CAPTURED, name, Spec.of(like), tensor, like.stride(), tracked.requires_grad, tracked.is_leaf
            ).viewed_as(like)
        return self.by_key[id(tensor)]

    def tracked(self, tensor: Tensor) -> Tensor | Variable:
        """What says whether `tensor` requires grad. A write in a body around this one may have made it do so."""
        if (session := self.enclosing) is None:
            return _compat.tracked_layer(tensor)
        if (variable := session.scope.by_key.get(id(tensor))) is None:
            return session.scope.tracked(tensor)
        return session.stand_ins[variable].tensor if variable in session.stand_ins else variable

    def hidden(self, role: Role, name: str, spec: Spec, source: Any = None) -> Variable:
        key = role, name, spec.dtype, spec.device
        return self.by_key.setdefault(key, Variable(role, name, spec, source))


@dataclass
class StandIn:
    tensor: Tensor  # what the body sees
    leaf: Tensor  # what gradients are taken with respect to
    start: Tensor  # the fake tensor inside `tensor` before any write
    node: Node
    version: int


class _Computed(torch.autograd.Function):
    """Makes `twin` a result of `leaf`, so that it may be written. A clone would lose strides that are not dense."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, twin: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return twin[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None


class Session(Tracer):
    def __init__(self, scope: Scope, interceptors: Callable[[Session], list[Any]]) -> None:
        super().__init__()
        self.scope = scope
        self.stand_ins: dict[Variable, StandIn] = {}
        self.writes: dict[int, list[tuple[str, str]]] = {}  # by storage
        self.history = History()
        self.marks = Marks(self, self.recorder.graph)
        self.generator = Generator(self)
        self.has_grad = torch.is_grad_enabled()
        self.torch_draws = False  # whether a draw was left to torch's own operator
        self.seed_draws = False  # whether a draw came from the carried seed
        self.needs_seed = False  # for a draw that torch cannot trace
        self.inner: list[Any] = []  # a `Lowering` for each loop and branch in the body
        self.refusal: Exception | None = None
        self.internal = False
        self.is_in_backward = False
        self.path: BranchPath | None = None  # None where a question cannot be answered
        self.join_aliases: list[JoinAlias] = []
        self.selections: set[int] = set()  # the memory of the tensors that stand for what a mask selects
        self.assumed: set[Variable] = set()  # those whose values have decided a condition
        self.sizes: list[Definition] = []  # the local ones
        self.escaped: Tensor | None = None  # the tensor for which the body holds a token
        self._functional = _compat.FunctionalTensorMode()
        # Made once and kept: on 2.9, collecting them empties the tensors that they share with autograd.
        self._interceptors = interceptors(self)

    @property
    def draws(self) -> bool:
        return self.torch_draws or self.seed_draws

    def modes(self) -> list[Any]:
        # The Python dispatcher gives BatchNorm a schema that admits to its writes, for cuDNN's too.
        # Backward must run on this thread, where the modes and this session are.
        return [
            _compat.enable_python_dispatcher(),
            self._functional,
            torch.autograd.set_multithreading_enabled(False),
            _autocast_cache_off(),
            _compat.assignment_hook_off(),
            self.generator.watching(),
            small_sizes.checked() if torch.compiler.is_exporting() else contextlib.nullcontext(),
            *self._interceptors,
        ]

    def listener(self) -> Listener:
        return Questions(self, self.recorder.requirements, self.scope.varying.postponed)

    def size_of(self, count: Tensor, most: Count | None = None, example: int | None = None) -> torch.SymInt:
        """A local size for the value of a tensor, which must be from 0 to `most`. Equal calls give one size."""
        varying, value = self.scope.varying, self.lift(count)
        varying.is_used, self.recorder.shape_env = True, varying.environment()
        with self.bookkeeping():
            node = self.node(value.to("cpu", torch.int64))
        for size, other in self.sizes:
            if are_equal(node, other):
                return size
        self.sizes.append(Definition(local_sizes.create(self.recorder.shape_env, example, most), node))
        return self.sizes[-1].size

    def refuse(self, kind: type[HopCompatError], message: str, peel: Peel | None = None) -> NoReturn:
        """Raise, and remember: torch's argument parser, or the body itself, may swallow the error."""
        error = located(kind, message, peel=peel)
        self.refusal = self.refusal or error
        raise error

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """What runs inside is ours, not the body's."""
        before, self.internal = self.internal, True
        try:
            with _compat.disable_torch_function(), _compat.func_transforms_off():
                yield
        finally:
            self.internal = before

    @contextlib.contextmanager
    def handling_selections(self) -> Iterator[None]:
        """In here, a tensor that stands for a selection is an ordinary one."""
        before, self.selections = self.selections, set()
        try:
            yield
        finally:
            self.selections |= before

    def require_fixed_shape(self, tensor: Tensor) -> None:
        if self.selections:
            with self.bookkeeping():
                is_selection = self.owns(tensor) and _compat.storage_of(tensor) in self.selections
            if is_selection:
                self.refuse_selection()

    def select_if_possible(self) -> None:
        """Has the body traced again, with masks that select. It returns if sizes cannot vary, or they do already."""
        if self.scope.varying.is_allowed and not self.scope.varying.selects:
            raise Selects

    def refuse_selection(self) -> NoReturn:
        self.select_if_possible()
        self.refuse(
            TraceError,
            f"The shape of `x[mask]` depends on the data. {FIXED_SIZES} There it may go through "
            "elementwise functions, and then be summed or assigned through the same mask.\n"
            "For anything else keep the full shape and mask it, with `torch.where` or `masked_fill`.",
        )

    def owns(self, tensor: Tensor) -> bool:
        tensor = _compat.func_unwrapped(tensor)
        return isinstance(tensor, _compat.FunctionalTensor) and self.recorder.owns(_compat.inner_fake(tensor))

    def lift(self, tensor: Tensor, below_autograd: bool = False) -> Tensor:
        if self.owns(tensor):
            return tensor
        if (variable := self.scope.by_key.get(id(tensor))) in self.stand_ins:
            return self.stand_ins[variable].tensor
        if isinstance(inner := _compat.inside_xla_wrapper(tensor), _compat.FunctionalTensor) and inner is not tensor:
            return self.lift(inner, below_autograd)
        name = self.scope.names.get(id(tensor), "a tensor")
        if torch.nn.parameter.is_lazy(tensor):
            self.refuse(
                StateError,
                f"`{name}` belongs to a lazy module that is not initialized yet.\n"
                "Call the module once on an example input before the loop.",
                Peel.RUN,
            )
        with self.bookkeeping():
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
                self.refuse(StateError, f"`{name}` is sparse, nested or quantized. A lowered body takes dense tensors.")
            return self.stand_in(self.scope.captured(tensor), below_autograd)

    @unwatched
    def stand_in(self, variable: Variable, below_autograd: bool = False) -> Tensor:
        if variable not in self.stand_ins:
            with self.bookkeeping():
                fake = self.recorder.placeholder(variable.spec, variable.strides)
                set_view_bits(fake, variable.is_conj, variable.is_neg)
                node = self.recorder.node(fake)
                tensor = leaf = _compat.FunctionalTensor.to_functional(fake).requires_grad_(variable.requires_grad)
                if variable.requires_grad and not variable.is_leaf and not below_autograd:
                    twin = _compat.FunctionalTensor.to_functional(self.recorder.laid_out_as(fake, fake))
                    with torch.enable_grad():
                        tensor = _Computed.apply(leaf, [twin])
                start = self.unwrap(tensor)
                self.stand_ins[variable] = StandIn(tensor, leaf, start, node, _compat.version(tensor))
        return self.stand_ins[variable].tensor

    def check(self, condition: Tensor, failure: Failure) -> None:
        """An assertion has no result, so it would be dead code, and XLA has none. A carried flag keeps it.

        Python stops at the first that fails, so one more flag says whether any has.
        """
        spec, condition = Spec((), torch.bool, condition.device), condition.reshape(())
        all_held = self.stand_in(self.scope.hidden(Role.CHECK, "all checks", spec))
        self.stand_in(self.scope.hidden(Role.CHECK, failure.message, spec, failure)).logical_and_(condition | ~all_held)
        all_held.logical_and_(condition)
        if (channel := switches.channel) is not None and not self.is_in_backward:
            self.lift(channel.count).masked_fill_(~condition.cpu(), host_calls.STOPPED)

    def ask(self, tensor: Tensor) -> bool | None:
        """The truth of a tensor of one element, on the path that is being traced. None if there is no answer."""
        outlines = data_branches.current()
        if self.path is None or outlines is None or getattr(self.unwrap(tensor), "constant", None) is not None:
            return None
        outlines.place(self.path)
        if self.path.answers is None:
            return None
        return self.path.answer((tensor if tensor.dtype == torch.bool else tensor != 0).reshape(()), self.node(tensor))

    def unless_failed(self, predicate: Tensor) -> Tensor:
        """A `raise` may be all that ends a loop."""
        for variable, held in list(self.stand_ins.items()):
            if variable.role is Role.CHECK and variable.source is None:
                predicate = predicate & held.tensor.to(predicate.device)
        return predicate

    def variable_of(self, tensor: Tensor) -> Variable | None:
        return next((variable for variable, held in self.stand_ins.items() if held.tensor is tensor), None)

    def owner_of(self, tensor: Tensor) -> Variable | None:
        """The variable that `tensor` is, or is a view of."""
        storage = _compat.storage_of(_compat.func_unwrapped(tensor))
        return next((v for v, held in self.stand_ins.items() if _compat.storage_of(held.tensor) == storage), None)

    def hoist(self, constant: Tensor) -> Node:
        with _compat.outer_modes_off():
            spec, values = Spec.of(constant), constant.tolist()
        if not spec.shape:
            return self.recorder.full(spec, values)
        variable = self.scope.hidden(Role.CONSTANT, repr(values), spec, values)
        if variable not in self.stand_ins:
            fake = self.recorder.placeholder(spec)
            self.stand_ins[variable] = StandIn(fake, fake, fake, self.recorder.node(fake), 0)
        return self.stand_ins[variable].node

    @unwatched
    def unwrap(self, tensor: Tensor) -> Tensor:
        """The fake tensor that holds a stand-in's present value."""
        with self.bookkeeping():
            return tensor.from_functional() if isinstance(tensor, _compat.FunctionalTensor) else tensor

    def node(self, tensor: Tensor) -> Node:
        self.require_fixed_shape(tensor)
        return self.recorder.node(self.unwrap(self.lift(tensor)))

    @unwatched
    def call(self, record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
        lifted = [self.lift(operand) for operand in operands]
        for operand in lifted:
            self.require_fixed_shape(operand)
        self.history.note_operator(lifted)
        fakes = [self.unwrap(operand) for operand in lifted]
        with self.bookkeeping():
            return [_compat.FunctionalTensor.to_functional(fake) for fake in self.recorder.call(record, fakes)]


def sizes_may_vary() -> bool:
    """Whether the function that is being traced may give back other sizes than it was given."""
    return (session := current_session()) is not None and session.scope.varying.is_allowed


def is_under_no_grad() -> bool:
    """Whether a body that is being traced with grad has turned it off. A tensor from before still has its gradient."""
    session = current_session()
    if session is None or not session.has_grad or session.is_in_backward:
        return False
    return not torch.is_grad_enabled() and not _compat.in_function_forward()


def current_session() -> Session | None:
    tracer = current()
    return tracer if isinstance(tracer, Session) else None


@contextlib.contextmanager
def _autocast_cache_off() -> Iterator[None]:
    """The cache would keep our stand-ins, and would miss a write to a weight."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
