"""Trips that change the type of a carry or of state. Each is peeled, and the rest of the loop is rolled."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from hopcompat import _compat
from hopcompat._call import Peeled
from hopcompat._errors import HopCompatError, Peel

MOST = 8
_RAN = "a trip in Python"


class Peeling:
    """The trips that one call has peeled so far. `met` holds the states from which a place has changed its type."""

    def __init__(self, count: int = 0, met: tuple[Hashable, ...] = ()) -> None:
        self.count, self.met = count, met

    @classmethod
    def none(cls) -> Peeling:
        """For a caller that peels trips itself, as a rolled loop does."""
        return cls(MOST)

    @property
    def allow_another(self) -> bool:
        return self.count < MOST

    def may_run(self, error: HopCompatError) -> bool:
        """Whether a trip in plain Python may cure `error`, as it does for a lazy module."""
        is_wanted = error.peel is Peel.RUN and self.allow_another and _RAN not in self.met
        return is_wanted and not _compat.is_tracing()

    def after_run(self) -> Peeling:
        return Peeling(self.count + 1, (*self.met, _RAN))

    @contextlib.contextmanager
    def after(self, trip: Peeled) -> Iterator[Peeling]:
        """For the rest of the loop. If that cannot be lowered, the trip is undone."""
        try:
            yield Peeling(self.count + 1, self.met + trip.met)
        except BaseException as error:
            trip.undo()
            if isinstance(error, HopCompatError) and str(error).partition("\n")[0] == trip.cause.partition("\n")[0]:
                error.args = (trip.cause,)  # It shows the values that the user knows.
            raise
