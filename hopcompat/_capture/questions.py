"""A body asks for the truth of a tensor, as `if`, `and`, `min` and `assert` do.

The statement that asks is made a region: a function that is traced once for each answer. Its sides join where it ends,
so that the next question starts from one trace again. If they cannot join, the region grows, up to the whole body.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple, NoReturn, Protocol

from torch import Tensor
from torch.fx import Node

from hopcompat._assertions import Failure, ensure
from hopcompat._capture import spans
from hopcompat._capture.spans import Source, Span
from hopcompat._errors import user_line
from hopcompat._state.origins import is_go_between, is_library
from hopcompat._state.snapshot import watching_snapshots


class Runner(Protocol):
    def __call__(self, function: Callable[[], object], /, span: Span) -> object:
        """Runs a span, given as a function."""


_Found = tuple[Source, ast.FunctionDef] | None

_thread = threading.local()
_found_in: weakref.WeakKeyDictionary[Source, weakref.WeakSet[FunctionType]] = weakref.WeakKeyDictionary()


class Asked(BaseException):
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
class Path:
    """One run of a body or of a region."""

    root: int  # the id of the frame that runs it, which itself would keep its callers' tensors in a cycle
    answers: Iterator[Answer] | None = None  # None outside a region
    span: Span | None = None
    can_be_root: bool = True
    given: dict[Node, bool] = field(default_factory=dict)

    def answer(self, condition: Tensor, node: Node) -> bool:
        """`node` is the tensor that was asked about."""
        assert self.answers is not None
        if node not in self.given:
            if (answer := next(self.answers, None)) is None:
                raise Asked(condition)
            if answer.otherwise is not None:
                ensure(condition if answer.value else ~condition, *answer.otherwise)
            self.given[node] = answer.value
        return self.given[node]


class Parted(NamedTuple):
    """A region's result is a tensor of its own, where one side would have left it in the same memory as another."""

    result: Tensor
    other: Tensor
    span: Span | None
    clock: int  # the history's, at the join


class Regions:
    """The spans that are regions while one operator, and all those inside it, are traced."""

    def __init__(self, runner: Runner, root: int) -> None:
        self._runner, self._root = runner, root
        self._wrapped = _found_at(user_line())
        self._failed: set[Span] = set()
        self._originals: dict[FunctionType, CodeType] = {}
        self._trusted: list[CodeType] = []  # the rewritten ones
        self._searched: set[Source] = set()
        self._reached: set[FunctionType] = set()  # from the body. After `gc.freeze()` the collector lists no old ones.
        self._known: dict[tuple[int, int], tuple[CodeType, _Found]] = {}  # by the id of the code, and the line
        self.doubts: list[Span] = []  # those that left a variable unset, or made a Python number a traced one

    def place(self, path: Path) -> None:
        """Make sure that the region which is running is the best for the present question."""
        span = next(self._candidates(path), None)
        if span is None or (path.span is not None and span.contains(path.span)):
            if path.answers is None and path.can_be_root:
                raise NeedsRoot
            return
        # If it is wrapped and yet not running, the function that was called is out of our reach.
        if span in self._wrapped and span.source in self._searched:
            self.give_up(span)
        if span in self._wrapped:
            _found_in.pop(span.source, None)
        self._wrapped.add(span)
        self._reached.update(
            v for snapshot in watching_snapshots() for v in snapshot.objects if type(v) is FunctionType
        )
        raise Restart

    def give_up(self, span: Span) -> NoReturn:
        """A larger one will take its questions."""
        self._failed.add(span)
        self._wrapped.discard(span)
        raise Restart

    def is_caught(self) -> bool:
        """Whether the body's own code may catch what is raised here."""
        frames = [frame for frame in _frames(self._root) if not is_library(frame.f_code.co_filename)]
        return any(spans.is_in_try(found[1], frame.f_lineno) for frame in frames if (found := self._function(frame)))

    def _candidates(self, path: Path) -> Iterator[Span]:
        for frame in _frames(path.root):
            if (found := self._function(frame)) is None:
                continue
            for span in spans.around(*found, frame.f_lineno):
                if span not in self._failed and not _is_covered(span, self._wrapped):
                    yield span

    def _function(self, frame: FrameType) -> _Found:
        if frame.f_code.co_name.startswith("<") or is_go_between(frame):
            return None
        if (key := (id(frame.f_code), frame.f_lineno)) not in self._known:
            self._known[key] = frame.f_code, self._looked_up(frame)
        return self._known[key][1]

    def _looked_up(self, frame: FrameType) -> _Found:
        code = frame.f_code
        source = spans.source_of(frame)
        function = None if source is None else source.function_at(frame.f_lineno)
        if source is None or function is None or code.co_name not in (function.name, spans.NAME):
            return None
        return (source, function) if code in self._trusted or source.made(code) else None

    def _functions(self, source: Source, in_use: Collection[Span]) -> list[FunctionType]:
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
        in_use = {span for span in self._wrapped if not _is_covered(span, self._wrapped)}
        for source in {span.source for span in in_use}:
            runners = {span: functools.partial(self._runner, span=span) for span in in_use if span.source is source}
            rewritten = functools.cache(functools.partial(source.rewritten, runners=runners))
            for function in self._functions(source, runners):
                code = function.__code__
                if source.holds(code, runners):
                    self._originals[function], function.__code__ = code, rewritten(code)
                    self._trusted += spans.codes_in(function.__code__)

    def restore(self) -> None:
        while self._originals:
            function, code = self._originals.popitem()
            function.__code__ = code


@functools.lru_cache(maxsize=256)
def _found_at(line: str) -> set[Span]:
    """The spans that were regions when the operator on this line was last traced. It saves a trace for each."""
    return set()


def _is_covered(span: Span, others: set[Span]) -> bool:
    """Sides that join only where those of a larger region do gain nothing."""
    larger = [other for other in others if other != span and other.contains(span) and not other.is_each_choice]
    return not span.is_each_choice and any((other.end, other.loop) == (span.end, span.loop) for other in larger)


def _frames(root: int) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != root:
        yield frame
        frame = frame.f_back


def current() -> Regions | None:
    return getattr(_thread, "regions", None)


@contextlib.contextmanager
def watching(regions: Regions) -> Iterator[None]:
    _thread.regions = regions
    try:
        yield
    finally:
        _thread.regions = None
        regions.restore()
