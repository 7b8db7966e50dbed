"""Compares two values, and tells a fault from what rounding can do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from hopcompat._errors import TraceError, describe, user_line
from hopcompat._program.validation.probe import Probe

# Relative tolerances. The absolute one is a tenth. Integers and booleans must be equal.
_TOLERANCES = {
    torch.float64: 1e-7,
    torch.complex128: 1e-7,
    torch.float32: 1e-3,
    torch.complex64: 1e-3,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
_SAME_KERNELS = 1e-2  # scales the tolerances of 32 and 64 bits, where both sides call torch's own kernels
_NOISY_RUNS = 4  # in each direction
_MARGIN = 8  # A fault is this many times what noise has done.

Named = Mapping[str, object]


class Mismatch(TraceError):
    """A program does not do what Python does."""

    @classmethod
    def of(cls, subject: str, difference: str) -> Mismatch:
        return cls(
            f"{subject} {difference}\nThe code may read or change something that tracing cannot see, or hopcompat has "
            f"a fault. Keep what changes in tensors, or run this code in plain eager mode.\n  at {user_line()}"
        )


def difference(a: object, b: object, rtol: float | None = None, atol: float | None = None) -> tuple[float, bool]:
    """The largest absolute difference, and whether `a` is close to `b`."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        same = type(a) is type(b) and a == b
        return (0.0 if same else math.inf), same
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf, False
    if torch.equal(a, b):
        return 0.0, True
    wide = torch.complex128 if a.is_complex() else torch.float64
    equal = (a == b) | (a.isnan() & b.isnan())
    largest = (a.to(wide) - b.to(wide)).abs().nan_to_num(math.inf, math.inf).masked_fill(equal, 0).max().item()
    if a.dtype not in _TOLERANCES:
        return largest, bool(equal.all())
    default = _TOLERANCES[a.dtype]
    limits = (default if rtol is None else rtol), (default / 10 if atol is None else atol)
    return largest, torch.allclose(a.to(wide), b.to(wide), *limits, equal_nan=True)


def first_fault(
    probed: Named, other: Named, run: Callable[[Probe], Named], probe: Probe, *, is_compiled: bool = False
) -> str | None:
    """The name of a value that differs by more than rounding explains. `run(probe)` has given `probed`.

    A threshold or a chaotic step can make any difference out of one rounding error. So where values are not close,
    `run` is repeated with noise of the size of such errors, and the difference is held against what that does. What
    depends on a random draw is left out.
    """
    suspects: dict[str, float] = {}
    for name in {**probed, **other}:
        a, b = other.get(name), probed.get(name)
        if probe.is_drawn(b):
            continue
        size, is_close = _difference(a, b, is_compiled)
        if not is_close:
            suspects[name] = size
    for number in range(2 * _NOISY_RUNS):
        if not suspects:
            break
        noisy = run(probe.with_noise(seed=number // 2, sign=(-1) ** number))
        spreads = {name: difference(noisy.get(name), probed.get(name))[0] for name in suspects}
        suspects = {name: size for name, size in suspects.items() if not 0 < size <= _MARGIN * spreads[name]}
    return next(iter(suspects), None)


def _difference(a: object, b: object, is_compiled: bool) -> tuple[float, bool]:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return difference(a, b)
    a, b = a.detach().to(b.device), b.detach()
    if is_compiled and a.shape == b.shape and a.dtype == b.dtype and b.dtype in _TOLERANCES:
        a = torch.where(b.isfinite(), a, b)  # A fused kernel need not overflow where its parts do.
    if is_compiled or b.dtype not in _TOLERANCES or b.dtype.itemsize < 4:
        return difference(a, b)
    tolerance = _TOLERANCES[b.dtype] * _SAME_KERNELS
    return difference(a, b, tolerance, tolerance / 10)


def unique(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """The values by name, with a number after a name that comes again."""
    named: dict[str, object] = {}
    for name, value in pairs:
        named[f"{name} (value {len(named) + 1})" if name in named else name] = value
    return named


def shown(labels: tuple[str, str], a: object, b: object) -> str:
    """Two lines with the values, or with the elements that differ most."""
    texts = [describe(value) if isinstance(value, Tensor) else repr(value) for value in (a, b)]
    if isinstance(a, Tensor) and isinstance(b, Tensor) and texts[0] == texts[1]:
        a, b = a.detach().cpu(), b.detach().cpu()
        distances = (a.to(torch.complex128) - b.to(torch.complex128)).abs().nan_to_num(math.inf)
        position = distances.masked_fill((a == b) | (a.isnan() & b.isnan()), -1).argmax()
        index = [int(i) for i in torch.unravel_index(position, a.shape)] if a.dim() else []
        texts = [f"{value[tuple(index)].item()}" + (f" at {index}" if index else "") for value in (a, b)]
    return "\n".join(f"  {label}: {text}" for label, text in zip(labels, texts))
