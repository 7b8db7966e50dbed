"""Random operators as pure functions of a carried seed, so that a recomputed step draws the same numbers again.

Element `n` of a draw is a hash of the seed and `n`, in int64 arithmetic that never overflows. That runs on every
device and in an exported file. The seed comes from torch's generator, once for each call of an operator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._capture import samplers

_LOW = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits, with the low-bias multipliers found by Chris Wellons's hash prospector."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW
    return x ^ (x >> 15)


class _Source:
    """Draws of one shape, computed in float32 or float64."""

    def __init__(self, like: Tensor, next_seed: Callable[[torch.device], Tensor], shape: Sequence[int]) -> None:
        self.shape, self.like, self._next_seed = shape, like, next_seed
        self.dtype = torch.float64 if like.dtype == torch.float64 else torch.float32

    def shaped(self, shape: Sequence[int]) -> _Source:
        return _Source(self.like, self._next_seed, shape)

    def bits(self, count: int) -> Tensor:
        if count > 32:
            return (self.bits(count - 32) << 32) | self.bits(32)
        seed = self._next_seed(self.like.device)
        first = _mix(seed & _LOW)
        second = _mix((seed >> 32) ^ first)
        position = torch.arange(math.prod(self.shape), device=self.like.device).reshape(self.shape)
        return _mix(_mix((position + first) & _LOW) ^ second) >> (32 - count)

    def uniform(self, dtype: torch.dtype | None = None) -> Tensor:
        """In [0, 1), and still so when rounded to `dtype`."""
        count = 1 - round(math.log2(torch.finfo(dtype or self.dtype).eps))
        return self.bits(count).to(self.dtype) * 2.0**-count

    def exponential(self) -> Tensor:
        return (-torch.log1p(-self.uniform())).clamp(min=torch.finfo(self.dtype).eps / 4)

    def normal(self) -> Tensor:
        return torch.sqrt(2 * self.exponential()) * torch.cos(2 * math.pi * self.uniform())

    def integers(self, low: int | None, high: int) -> Tensor:
        return self.bits(62) % (high - (low or 0)) + (low or 0)


def _uniform(source: _Source, a: dict[str, Any]) -> Tensor:
    """Rounding to the result's dtype must not reach the upper bound."""
    low, high, limits = a["from"], a["to"], torch.finfo(source.like.dtype)
    exponent = math.frexp(max(abs(math.nextafter(high, -math.inf)), limits.tiny))[1]
    spacing = math.ldexp(limits.eps, exponent - 1)
    largest = (round(high / spacing) - 1) * spacing
    return (low + (high - low) * source.uniform()).clamp(max=max(largest, low))


def _bernoulli(source: _Source, a: dict[str, Any]) -> Tensor:
    return source.uniform() < a.get("p", a["self"])


def _multinomial(source: _Source, a: dict[str, Any]) -> Tensor:
    """The largest of `p / e`, with `e` exponential, is at a category drawn from `p`."""
    weights, count = a["self"], a["num_samples"]
    if a["replacement"] or count == 1:
        shape = (*weights.shape[:-1], count, weights.shape[-1])
        return (weights.unsqueeze(-2) / source.shaped(shape).exponential()).argmax(-1)
    return (weights / source.shaped(weights.shape).exponential()).topk(count).indices


_RULES: dict[str, Callable[[_Source, dict[str, Any]], Tensor]] = {
    "rand": lambda s, a: s.uniform(s.like.dtype),
    "uniform": _uniform,
    "randn": lambda s, a: s.normal(),
    "normal": lambda s, a: a["mean"] + a["std"] * s.normal(),
    "log_normal": lambda s, a: torch.exp(a["mean"] + a["std"] * s.normal()),
    "exponential": lambda s, a: s.exponential() / a["lambd"],
    "cauchy": lambda s, a: a["median"] + a["sigma"] * torch.tan(math.pi * (s.uniform() - 0.5)),
    "geometric": lambda s, a: torch.ceil(s.exponential() / -math.log1p(-a["p"])),
    "randint": lambda s, a: s.integers(a.get("low"), a["high"]),
    "randperm": lambda s, a: s.bits(62).argsort(),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "_standard_gamma": lambda s, a: samplers.gamma(s, a["self"]),
    "_sample_dirichlet": lambda s, a: samplers.dirichlet(s, a["self"]),
    "poisson": lambda s, a: samplers.poisson(s, a["self"]),
}


def _name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__).removesuffix("_").removesuffix("_like")


def draws(operator: Any, args: Any, kwargs: Any) -> bool:
    """Attention, recurrent layers and dropout are tagged as random even when they are told not to be."""
    arguments = _compat.bound_arguments(operator, args, kwargs)
    switches = [arguments.get(name) for name in ("dropout_p", "dropout", "train", "training")]
    return all(switch is None or switch for switch in switches)


def has_rule(operator: Any) -> bool:
    return _name(operator) in (*_RULES, "native_dropout")


def is_untraceable(operator: Any, args: Sequence[Tensor]) -> bool:
    """Torch finds the type of these draws by running them, which takes fixed sizes. It is that of their argument."""
    is_run = _name(operator) in ("_sample_dirichlet", "_standard_gamma")
    return is_run and not all(isinstance(size, int) for size in args[0].shape)


def draw(operator: Any, args: Any, kwargs: Any, next_seed: Callable[[torch.device], Tensor]) -> Any:
    arguments = _compat.bound_arguments(operator, args, kwargs)
    if _name(operator) == "native_dropout":
        x, p = arguments["input"], arguments["p"]
        keep = _Source(x, next_seed, x.shape).uniform() >= p
        return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep
    written = _compat.written_arguments(operator, args, kwargs)
    # torch's own draw gives the result's type, and is then dead code.
    like = written[0] if written else args[0] if is_untraceable(operator, args) else operator(*args, **kwargs)
    if like.is_complex():
        parts = [_RULES[_name(operator)](_Source(like.real, next_seed, like.shape), arguments) for _ in range(2)]
        value = torch.complex(*parts) * (math.sqrt(0.5) if _name(operator) in ("randn", "normal") else 1)
    else:
        value = _RULES[_name(operator)](_Source(like, next_seed, like.shape), arguments)
    return like.copy_(value) if written else value.to(like.dtype)
