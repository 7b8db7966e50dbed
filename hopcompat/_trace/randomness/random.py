"""Random operators as pure functions of a carried seed, so that a recomputed step draws the same numbers again.

Element `n` of a draw is a hash of the seed and `n`, in int64 arithmetic that never overflows. That runs on every
device and in an exported file. The seed comes from torch's generator, once for each call of an operator. Draws
are made this way with and without grad, since a reentrant `checkpoint` runs a loop first without and then with.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._ir import layouts
from hopcompat._trace.randomness import samplers

_LOW = 0xFFFFFFFF
# For a distribution, its argument that must be above zero
_POSITIVE = {"exponential": "lambd", "cauchy": "sigma", "log_normal": "std"}
# Torch finds the type of these draws by running them, which takes fixed sizes and on CUDA moves the generator.
_RUN_WHEN_TRACED = ("_sample_dirichlet", "_standard_gamma", "binomial")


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
        return self._fraction(count)

    def _fraction(self, count: int) -> Tensor:
        """`count` binary digits. They pass through int32, since most CPUs cannot convert int64 in vectors."""
        if count > 31:
            return self._fraction(count - 31) + self._fraction(31) * 2.0 ** (31 - count)
        return self.bits(count).to(torch.int32).to(self.dtype) * 2.0**-count

    def exponential(self) -> Tensor:
        """Above zero. A `clamp` in the place of the sum would keep gcc from vectorizing what follows."""
        return torch.finfo(self.dtype).eps / 4 - torch.log1p(-self.uniform())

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
    if a["replacement"] and count != 1 and weights.device.type in ("cpu", "cuda") and not torch.compiler.is_exporting():
        return _by_search(source, weights, count)
    if a["replacement"] or count == 1:
        shape = (*weights.shape[:-1], count, weights.shape[-1])
        return (weights.unsqueeze(-2) / source.shaped(shape).exponential()).argmax(-1)
    return (weights / source.shaped(weights.shape).exponential()).topk(count).indices


def _by_search(source: _Source, weights: Tensor, count: int) -> Tensor:
    """Inverts the distribution function, which needs no number for each pair of a sample and a category."""
    totals = weights.cumsum(-1, dtype=torch.float64)
    levels = source.shaped((*weights.shape[:-1], count)).bits(48).to(torch.float64) * 2.0**-48 * totals[..., -1:]
    # Invalid weights are reported when the loop ends. Until then the result must be safe to index with.
    return torch.searchsorted(totals, levels, right=True).clamp(max=weights.shape[-1] - 1)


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


def requirements(operator: Any, args: Any, kwargs: Any) -> Iterator[tuple[Tensor | bool, str]]:
    """The conditions that torch's kernel puts on its arguments, each with the message for when it does not hold."""
    name, a = _name(operator), _compat.bound_arguments(operator, args, kwargs)
    if name in ("bernoulli", "native_dropout"):
        chance = a["p"] if "p" in a else a["self"]
        yield (chance >= 0) & (chance <= 1), f"{name} expects probabilities from 0 to 1."
    elif name == "multinomial":
        weights = a["self"]
        yield weights.is_floating_point(), "multinomial only supports floating-point dtypes for input."
        yield a["num_samples"] > 0, "multinomial cannot draw fewer than one sample."
        is_valid = (weights >= 0) & (weights < math.inf)
        yield is_valid, "multinomial: probability tensor contains either `inf`, `nan` or element < 0"
        yield (weights > 0).any(-1), "invalid multinomial distribution (sum of probabilities <= 0)"
    elif name == "poisson":
        yield a["self"] >= 0, "invalid Poisson rate, expected rate to be non-negative"
    elif name == "normal":
        yield a["std"] >= 0, "normal expects all elements of std >= 0.0"
    elif name == "uniform":
        yield a["from"] <= a["to"], "uniform_ expects a range [from, to) whose `from` is not above its `to`."
    elif name == "randint":
        yield a["high"] > (a.get("low") or 0), "randint expects `low` to be less than `high`."
    elif name == "geometric":
        yield 0 < a["p"] < 1, "geometric_ expects p to be in (0, 1)."
    elif name in _POSITIVE:
        yield a[_POSITIVE[name]] > 0, f"{name}_ expects {_POSITIVE[name]} > 0.0"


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
    """Whether only its rule can stand for the draw."""
    is_run = _name(operator) in _RUN_WHEN_TRACED and has_rule(operator)
    return is_run and not all(isinstance(size, int) for size in args[0].shape)


@contextlib.contextmanager
def generator_kept(operator: Any) -> Iterator[None]:
    """For tracing torch's own draw. What a seed gives must not depend on how often a body is traced."""
    generators = torch.cuda.default_generators if _name(operator) in _RUN_WHEN_TRACED else ()
    offsets = [generator.get_offset() for generator in generators]
    try:
        yield
    finally:
        for generator, offset in zip(generators, offsets):
            generator.set_offset(offset)


def draw(operator: Any, args: Any, kwargs: Any, next_seed: Callable[[torch.device], Tensor]) -> Any:
    arguments = _compat.bound_arguments(operator, args, kwargs)
    if _name(operator) == "native_dropout":
        x, p = arguments["input"], arguments["p"]
        keep = _Source(x, next_seed, x.shape).uniform() >= p
        return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep
    written = _compat.written_arguments(operator, args, kwargs)
    if _name(operator) in _RUN_WHEN_TRACED:
        like = args[0].new_empty(args[0].shape)
    else:  # torch's own draw gives the result's type, and is then dead code.
        like = written[0] if written else operator(*args, **kwargs)
    if like.is_complex():
        parts = [_RULES[_name(operator)](_Source(like.real, next_seed, like.shape), arguments) for _ in range(2)]
        value = torch.complex(*parts) * (math.sqrt(0.5) if _name(operator) in ("randn", "normal") else 1)
    else:
        value = _RULES[_name(operator)](_Source(like, next_seed, like.shape), arguments)
    return like.copy_(value) if written else layouts.in_order(value.to(like.dtype), layouts.order_of(like))
