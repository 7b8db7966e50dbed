"""A body asks for the truth of a tensor, as `if`, `and`, `min` and `assert` do.

The statement that asks is made a region: a function that is traced once for each answer. Its sides join where it ends,
so that the next question starts from one trace again. If they cannot join, the region grows, up to the whole body.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple, NoReturn, Protocol, TypeVar

from torch import Tensor
from torch.fx import Node

from hopcompat._assertions import Failure, ensure
from hopcompat._compat.symbolic import passes_question_on
from hopcompat._errors import TraceError, user_line
from hopcompat._state.origins import is_go_between, is_library
from hopcompat._state.snapshot import watching_snapshots
from hopcompat._trace import outlining
from hopcompat._trace.outlining import Region, SourceFile

T = TypeVar("T")


class Join(Protocol):
    def __call__(self, function: Callable[[], T], /, region: Region | None) -> T:
        """Runs a region, given as a function, and joins its sides. None stands for a whole body."""


_Found = tuple[SourceFile, ast.FunctionDef] | None

_thread = threading.local()
_found_in: weakref.WeakKeyDictionary[SourceFile, weakref.WeakSet[FunctionType]] = weakref.WeakKeyDictionary()


class Unanswered(BaseException):
    """A region has no answer for this question yet."""

    def __init__(self, condition: Tensor) -> None:
        self.condition, self.line = condition, user_line()


class Restart(BaseException):
    """The regions have changed, so the outermost body must be traced again."""


class NeedsRoot(BaseException):
    """Only a region that is the whole body can hold this question."""


class Answer(NamedTuple):
    value: bool
    otherwise: Failure | None = None  # what the other side raises, if that is all it does


@dataclass
class BranchPath:
    """One run of a body or of a region."""

    root: int  # the id of the frame that runs it, which itself would keep its callers' tensors in a cycle
    answers: Iterator[Answer] | None = None  # None outside a region
    region: Region | None = None
    can_be_root: bool = True
    given: dict[Node, bool] = field(default_factory=dict)

    def answer(self, condition: Tensor, node: Node) -> bool:
        """`node` is the tensor that was asked about."""
        assert self.answers is not None
        if node not in self.given:
            if (answer := next(self.answers, None)) is None:
                raise Unanswered(condition)
            if answer.otherwise is not None:
                ensure(condition if answer.value else ~condition, *answer.otherwise)
            self.given[node] = answer.value
        return self.given[node]


class JoinAlias(NamedTuple):
    """A region's result is a tensor of its own, where one side would have left it in the same memory as another."""

    result: Tensor
    other: Tensor
    region: Region | None
    clock: int  # the history's, at the join


class Outlines:
    """The regions that are regions while one operator, and all those inside it, are traced."""

    def __init__(self, runner: Join, root: int) -> None:
        self._runner, self._root = runner, root
        self._wrapped = _found_at(user_line())
        self._failed: set[Region] = set()
        self._originals: dict[FunctionType, CodeType] = {}
        self._trusted: list[CodeType] = []  # the rewritten ones
        self._searched: set[SourceFile] = set()
        self._reached: set[FunctionType] = set()  # from the body. After `gc.freeze()` the collector lists no old ones.
        self._known: dict[tuple[int, int], tuple[CodeType, _Found]] = {}  # by the id of the code, and the line
        self.doubts: list[Region] = []  # those that left a variable unset, or made a Python number a traced one

    def afresh(self) -> Outlines:
        """Forgets which regions have failed, since a peeled trip may join sides that the loop could not."""
        self._failed.clear()
        return self

    def place(self, path: BranchPath) -> None:
        """Make sure that the region which is running is the best for the present question."""
        region = next(self._candidates(path), None)
        if region is None or (path.region is not None and region.contains(path.region)):
            if path.answers is None and path.can_be_root:
                raise NeedsRoot
            return
        # If it is wrapped and yet not running, the function that was called is out of our reach.
        if region in self._wrapped and region.source in self._searched:
            self.give_up(region)
        if region in self._wrapped:
            _found_in.pop(region.source, None)
        self._wrapped.add(region)
        self._reached.update(
            v for snapshot in watching_snapshots() for v in snapshot.objects if type(v) is FunctionType
        )
        raise Restart

    def give_up(self, region: Region) -> NoReturn:
        """A larger one will take its questions."""
        self._failed.add(region)
        self._wrapped.discard(region)
        raise Restart

    def is_caught(self) -> bool:
        """Whether the body's own code may catch what is raised here."""
        frames = [frame for frame in _frames(self._root) if not is_library(frame.f_code.co_filename)]
        return any(
            outlining.is_in_try(found[1], frame.f_lineno) for frame in frames if (found := self._function(frame))
        )

    def _candidates(self, path: BranchPath) -> Iterator[Region]:
        for frame in _frames(path.root):
            if (found := self._function(frame)) is None:
                continue
            for region in outlining.around(*found, frame.f_lineno):
                if region not in self._failed and not _is_covered(region, self._wrapped):
                    yield region

    def _function(self, frame: FrameType) -> _Found:
        if frame.f_code.co_name.startswith("<") or is_go_between(frame) or passes_question_on(frame):
            return None
        if (key := (id(frame.f_code), frame.f_lineno)) not in self._known:
            self._known[key] = frame.f_code, self._looked_up(frame)
        return self._known[key][1]

    def _looked_up(self, frame: FrameType) -> _Found:
        code = frame.f_code
        source = outlining.source_of(frame)
        function = None if source is None else source.function_at(frame.f_lineno)
        if source is None or function is None or code.co_name not in (function.name, outlining.NAME):
            return None
        return (source, function) if code in self._trusted or source.made(code) else None

    def _functions(self, source: SourceFile, in_use: Collection[Region]) -> list[FunctionType]:
        """A frame does not tell its function, so the heap is searched. Only a local function is new in each call."""
        if source not in self._searched and (source not in _found_in or any(map(source.is_local, in_use))):
            self._searched.add(source)
            functions = (value for value in (*gc.get_objects(), *self._reached) if type(value) is FunctionType)
            _found_in[source] = weakref.WeakSet(f for f in functions if f.__code__.co_filename == source.filename)
        return list(_found_in[source])

    def rewrite(self) -> None:
        """Give each function that holds a region its new code. Outside a trace, that does what the old code did."""
        self.restore()
        self.doubts = []
        in_use = {region for region in self._wrapped if not _is_covered(region, self._wrapped)}
        for source in {region.source for region in in_use}:
            runners = {
                region: functools.partial(self._runner, region=region) for region in in_use if region.source is source
            }
            rewritten = functools.cache(functools.partial(source.rewritten, runners=runners))
            for function in self._functions(source, runners):
                code = function.__code__
                if source.holds(code, runners):
                    self._originals[function], function.__code__ = code, rewritten(code)
                    self._trusted += outlining.codes_in(function.__code__)

    def original_code(self, function: FunctionType) -> CodeType:
        return self._originals.get(function, function.__code__)

    def restore(self) -> None:
        while self._originals:
            function, code = self._originals.popitem()
            function.__code__ = code


@functools.lru_cache(maxsize=256)
def _found_at(line: str) -> set[Region]:
    """The regions that were regions when the operator on this line was last traced. It saves a trace for each."""
    return set()


def _is_covered(region: Region, others: set[Region]) -> bool:
    """Sides that join only where those of a larger region do gain nothing."""
    larger = [other for other in others if other != region and other.contains(region) and not other.is_each_choice]
    return not region.is_each_choice and any((other.end, other.loop) == (region.end, region.loop) for other in larger)


def _frames(root: int) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != root:
        yield frame
        frame = frame.f_back


@contextlib.contextmanager
def doubting() -> Iterator[None]:
    """An error may come from how sides were joined, unless the code itself raises it. A larger region is then tried."""
    try:
        yield
    except Exception as error:
        if (outlines := current()) is not None and outlines.doubts:
            step = _failed_instruction(error)
            if isinstance(error, TraceError) or step.opname != "RAISE_VARARGS":
                unset = [r for r in outlines.doubts if isinstance(error, NameError) and step.argval in r.dead_after]
                outlines.give_up((unset or outlines.doubts)[-1])
        raise


def _failed_instruction(error: Exception) -> dis.Instruction:
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    return [step for step in dis.get_instructions(last.tb_frame.f_code) if step.offset <= last.tb_lasti][-1]


def current() -> Outlines | None:
    return getattr(_thread, "outlines", None)


@contextlib.contextmanager
def watching(outlines: Outlines) -> Iterator[None]:
    _thread.outlines = outlines
    try:
        yield
    finally:
        _thread.outlines = None
        outlines.restore()
