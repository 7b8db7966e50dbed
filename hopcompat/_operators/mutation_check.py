"""Where a plain eager loop shows signs of a write that it cannot place, a trace of the body says what happened."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hopcompat import _compat, _context
from hopcompat._call import Request
from hopcompat._errors import CarryError, StateError, fail

if TYPE_CHECKING:
    from hopcompat._program.guard import Guard

# For the last calls that turned out to be harmless, so that a training loop does not trace on every step
_harmless: collections.deque[Guard] = collections.deque(maxlen=16)


def _refusal(request: Request) -> Exception | None:
    """Why the call cannot be traced."""
    from hopcompat._program.guard import Unguardable, footprint, make_guard
    from hopcompat._program.sizes import Sizes
    from hopcompat._program.stage import stage

    if any(not isinstance(guard(request.given), str) for guard in list(_harmless)):
        return None
    try:
        with _context.setting(observers=()), footprint.recording() as ran:
            staged = stage(request.build())
    except Exception as error:
        return error
    with contextlib.suppress(Unguardable):
        _harmless.append(make_guard(request.given, staged, ran, Sizes(), None)[0])
    return None


def explain_write_to_xs(request: Request) -> None:
    """If `xs` requires grad, autograd refuses a write to a row before we can see it."""
    from hopcompat._staging.aliasing import WritesRow

    if isinstance(refusal := _refusal(request), WritesRow):
        raise refusal


def refuse_broadcast(request: Request) -> None:
    """A size of 1 has become another. A trace tells a `cat` from a broadcast, which is a mistake."""
    if isinstance(refusal := _refusal(request), CarryError) and "Broadcasting widens" in str(refusal):
        raise refusal


class Start:
    """A loop's private copies of its initial carries. They miss what the first trip writes to the originals."""

    def __init__(self, originals: list[Tensor], request: Callable[[], Request]) -> None:
        self._originals, self._request = originals, request
        self._versions = [_compat.version(tensor) for tensor in originals]
        self.copies = [tensor.clone() for tensor in originals]

    def check(self) -> None:
        """After the first trip."""
        triples = zip(self._originals, self._versions, self.copies)
        if all([_compat.version(old) == version or torch.equal(old, copy) for old, version, copy in triples]):
            return
        if (refusal := _refusal(self._request())) is not None:
            fail(
                StateError,
                "The body writes to the tensor that the loop starts from, while the carry is a copy of it.\n"
                f"Start from a `.clone()`, and read the tensor itself for its new value. A trace says: {refusal}",
            )
