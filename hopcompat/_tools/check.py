"""`check`: does this model give the same numbers on every target?"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from hopcompat import _context, _requirements
from hopcompat._errors import ArgumentError, SetupError, describe, fail
from hopcompat._tools import table

if TYPE_CHECKING:
    from hopcompat._tools.targets import Outcome

_MOST_TRIPS = 2**20


@dataclass
class Row:
    """The result on one target.

    Attributes:
        status: "match" within tolerance; "mismatch"; "random" if the results differ but the model draws random
            numbers; "error" if the target raised; or "absent" if its device is not here.
        outputs: The largest absolute difference from the Python loop, as are `buffers` and `gradients`.
        first_tensor: Where a mismatch begins. It is found by running again with every loop cut short.
        first_trip: That trip, counted from 1. It is 0 if the difference is there without any trip.
    """

    target: str
    status: str
    outputs: float | None = None
    buffers: float | None = None
    gradients: float | None = None
    first_tensor: str | None = None
    first_trip: int | None = None
    detail: str = ""
    error: Exception | None = None


@dataclass(repr=False)
class Report:
    """True only if every target ran and matched."""

    rows: list[Row]

    def __bool__(self) -> bool:
        return all(row.status == "match" for row in self.rows)

    def assert_ok(self) -> None:
        """Raise an `AssertionError` that holds the table, unless the report is true."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(f"hopcompat.check failed\n{self}") from next(
                (r.error for r in self.rows if r.error), None
            )

    def __repr__(self) -> str:
        details = [f"{row.target}: {row.detail}" for row in self.rows if row.detail]
        return "\n".join([table.as_text(self._cells()), *details])

    def _repr_html_(self) -> str:
        details = ["", *(row.detail for row in self.rows)]
        return table.as_html(
            "Largest difference from eager on the CPU", [[*c, d] for c, d in zip(self._cells(), details)]
        )

    def _cells(self) -> list[list[str]]:
        columns = ["outputs", "buffers"] + ["gradients"] * any(row.gradients is not None for row in self.rows)
        numbers = [["-" if getattr(r, c) is None else f"{getattr(r, c):.1e}" for c in columns] for r in self.rows]
        return [["target", "status", *columns], *([r.target, r.status, *n] for r, n in zip(self.rows, numbers))]


def check(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    *,
    targets: Sequence[str] | None = None,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run a deep copy of `module` on each target, and compare it with the plain Python loops on the CPU.

    The module, the arguments and the random generators are left as they were. TF32 is off meanwhile.

    Args:
        targets: Any of "lowered", "compile" (torch's), "export", "cuda", "xla" and "hopcompat.compile". By default,
            those that are present.
        grad: Compare gradients too, under a seeded random cotangent.
        rtol: By default 1e-7 for float64, 1e-3 for float32, 1e-2 for float16 and 5e-2 for bfloat16. Integers must
            be equal.
        atol: By default, a tenth of the default `rtol`.
    """
    from hopcompat._tools.targets import REFERENCE, TARGETS, absence, run

    if not isinstance(module, nn.Module):
        fail(ArgumentError, f"`check` copies a module, but got a {describe(module)}. Wrap it in an `nn.Module`.")
    if not isinstance(args, (tuple, list)):
        fail(ArgumentError, f"`args` must be a tuple, but it is a {describe(args)}. Write `(x,)` for one.")
    targets = [targets] if isinstance(targets, str) else targets
    if targets is None:
        targets = [target for target in TARGETS if not absence(target)]
    if not targets or set(targets) - set(TARGETS):
        fail(ArgumentError, f"`targets` is {list(targets)}. Choose one or more of {list(TARGETS)}.")

    def outcome(target: str) -> Outcome:
        with _context.setting(validates=False):  # A difference belongs in the report.
            return run(module, args, kwargs or {}, target, grad)

    if "xla" in targets and not absence("xla"):
        # Autograd counts the devices at its first backward, which may be the reference's.
        with contextlib.suppress(SetupError):
            _requirements.torch_xla().device()
    expected = outcome(REFERENCE)

    def row(target: str) -> Row:
        if reason := absence(target):
            return Row(target, "absent", detail=reason)
        try:
            found = _compare(target, outcome(target), expected, rtol, atol)
        except Exception as error:
            return Row(target, "error", detail=f"{type(error).__name__}: {str(error).strip()}", error=error)
        if found.status == "mismatch" and expected.draws:
            found.status = "random"
            found.detail = (
                "The model draws random numbers, which differ between targets. Switch dropout off to compare."
            )
        elif found.status == "mismatch":
            _locate(found, lambda: _compare(target, outcome(target), outcome(REFERENCE), rtol, atol))
        return found

    return Report([row(target) for target in targets])


def _compare(target: str, actual: Outcome, expected: Outcome, rtol: float | None, atol: float | None) -> Row:
    from hopcompat._program.validation.comparison import difference

    row = Row(target, "match")
    for part in ("buffers", "outputs", "gradients"):
        ours, theirs = getattr(actual, part), getattr(expected, part)
        if ours is None:
            continue
        largest = 0.0
        for name in theirs if part == "buffers" else {**theirs, **ours}:
            size, close = difference(ours.get(name), theirs.get(name), rtol, atol)
            largest = max(largest, size)
            if not close and row.first_tensor is None:
                row.status, row.first_tensor = "mismatch", name
        setattr(row, part, largest)
    return row


def _locate(row: Row, again: Callable[[], Row]) -> None:
    """Find the first trip by cutting every loop short, on both sides, at more and more trips."""
    found: dict[int, Row] = {}

    def differs(trips: int) -> bool:
        with _context.setting(most_trips=trips):
            found[trips] = again()
        return found[trips].status == "mismatch"

    row.detail = f"`{row.first_tensor}` differs."
    try:
        good, bad = -1, 0
        while not differs(bad):
            good, bad = bad, max(1, 2 * bad)
            if bad > _MOST_TRIPS:
                return
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if differs(middle) else (middle, bad)
    except Exception as error:
        row.detail += f" The trip is unknown, because the model does not run with shortened loops: {error}"
        return
    row.first_trip, row.first_tensor = bad, found[bad].first_tensor
    where = f"on trip {bad}" if bad else "outside the loops"
    row.detail = f"The difference begins {where}, in `{row.first_tensor}`."
