"""Tells the changes that a body makes from those that other threads make while it is traced."""

from __future__ import annotations

import collections
import sys
import threading
import traceback

from hopcompat._state.footprint import Footprint
from hopcompat._state.origins import is_users, module_of

ANY = ""  # in the place of a name: any code may take this step


class Writers:
    def __init__(self) -> None:
        self._steps: list[tuple[int, str, int]] = []  # from an object, by a name, to an object
        self._ran: Footprint | None = None
        self._has_company = False

    def step(self, start: object, end: object, name: str = ANY) -> None:
        """Code that says `name` gets from `start` to `end`. A start of None is a root."""
        self._steps.append((id(start), name, id(end)))

    def watch(self, ran: Footprint) -> None:
        self._ran, self._has_company = ran, threading.active_count() > 1

    def is_body(self, holder: object, name: str | None = None, is_resized: bool = False) -> bool:
        """Whether the code that ran can have changed `holder`, or its attribute of this name."""
        ran = self._ran
        if ran is None or ran.is_blind or not ran.codes:  # Nothing is known of the code.
            return True
        if id(holder) in ran.receivers or not (self._has_company or threading.active_count() > 1):
            return True
        if name is not None and name not in ran.uses.stores and not ran.sets_any_name:
            return False
        names = {step for _, step, end in self._steps if end == id(holder)}
        is_wanted = not names.isdisjoint(_names_in_other_threads(ran))
        # A list grows by its methods, whose calls are seen, or else by `+=`, which assigns it.
        if self._reaches(ran, holder):
            return not (is_resized and is_wanted and ran.receivers and names.isdisjoint(ran.uses.stores))
        return ran.uses.is_reflective and not is_resized and not is_wanted

    def may_call(self, function: str, argument: object) -> bool:
        """Whether the code that ran names a global function, and a path to the argument."""
        ran = self._ran
        return ran is not None and any(function in names for _, names in ran.globals) and self._reaches(ran, argument)

    def _reaches(self, ran: Footprint, holder: object) -> bool:
        following = collections.defaultdict(list)
        for start, step, end in self._steps:
            if step == ANY or step in ran.uses.names:
                following[start].append(end)
        reached, stack = set(), [id(None)]
        while stack:
            reached.add(start := stack.pop())
            stack += following.pop(start, ())
        return id(holder) in reached


def _names_in_other_threads(ran: Footprint) -> set[str]:
    """Those in the user's code that other threads are running now, and that is no part of the body."""
    tops = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    codes = [frame.f_code for top in tops for frame, _ in traceback.walk_stack(top) if is_users(module_of(frame))]
    return {name for code in codes if not ran.includes(code) for name in (*code.co_names, *code.co_freevars)}
