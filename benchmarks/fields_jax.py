"""The loops of `fields.py` in plain JAX, as steps for `recurrent_jax.prepare`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp, sigmoid, softmax, softplus

from benchmarks.recurrent_jax import Weights, gru, layer_norm

Pair = tuple[Array, Array]


def linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def iir(w: Weights, state: Pair, x: Array) -> tuple[Pair, Array]:
    a, b = w["a"], w["b"]
    y = b[0] * x + state[0]
    return (b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y), y


def wave(w: Weights, state: Pair, x: Array) -> tuple[Pair, Array]:
    u, before = state
    curvature = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u
    new = 2 * u - before + w["speed"] * curvature + 0.1 * x * w["source"]
    return (new, u), new[0]


def sinkhorn(w: Weights, g: Array, _: Array) -> Pair:
    f = -0.5 * logsumexp((g[None, :] - w["cost"]) / 0.5, 1)
    return -0.5 * logsumexp((f[:, None] - w["cost"]) / 0.5, 0), f


def crf(w: Weights, alpha: Array, emissions: Array) -> Pair:
    alpha = logsumexp(alpha[:, :, None] + w["transitions"] + emissions[:, None, :], 1)
    return alpha, 0.01 * alpha


def transformer(w: Weights, state: tuple[Array, list[Pair]], x: Array) -> tuple[tuple[Array, list[Pair]], Array]:
    (position, caches), new = state, []
    for number, (keys, values) in enumerate(caches):
        block = f"blocks.{number}"
        q, k, v = linear(w, f"{block}.qkv", layer_norm(w, f"{block}.first", x)).reshape(3, 4, 1, -1)
        keys, values = (jax.lax.dynamic_update_slice_in_dim(*pair, position[0], 1) for pair in ((keys, k), (values, v)))
        scores = jnp.where(jnp.arange(keys.shape[1]) > position, -1e30, q @ keys.mT / q.shape[-1] ** 0.5)
        x = x + linear(w, f"{block}.out", (softmax(scores) @ values).reshape(1, -1))
        x = x + linear(w, f"{block}.down", jax.nn.gelu(linear(w, f"{block}.up", layer_norm(w, f"{block}.second", x))))
        new.append((keys, values))
    return (position + 1, new), x


def attention(w: Weights, h: Array, x: Array) -> Pair:
    scores = softmax(jnp.tanh(w["memory"] + (h @ w["query"])[:, None]) @ w["score"], 1)
    return gru(w, h, jnp.concatenate([x, (scores * w["memory"]).sum(1)], 1))


def mamba(w: Weights, h: Array, row: Array) -> Pair:
    width, states = w["decay"].shape
    x, b, c = jnp.split(row, [width, width + states], 1)
    delta = softplus(x * w["rate"])
    h = jnp.exp(delta[..., None] * w["decay"]) * h + (delta * x)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


def bodies(w: Weights, state: Pair, _: Array) -> tuple[Pair, Array]:
    position, velocity = state
    apart = position[None] - position[:, None]
    pull = w["mass"] * jax.lax.rsqrt(jnp.square(apart).sum(-1) + 0.1) ** 3
    velocity = velocity + 0.01 * (pull[..., None] * apart).sum(1)
    position = position + 0.01 * velocity
    return (position, velocity), position


def sde(w: Weights, y: Array, noise: Array) -> Pair:
    y = y + 0.01 * linear(w, "field.2", jnp.tanh(linear(w, "field.0", y))) + 0.1 * sigmoid(w["noise"] * y) * noise
    return y, y


def conv_gru(w: Weights, h: Array, x: Array) -> Pair:
    def conv(name: str, *parts: Array) -> Array:
        return (
            jax.lax.conv(jnp.concatenate(parts, 1), w[f"{name}.weight"], (1, 1), "SAME")
            + w[f"{name}.bias"][:, None, None]
        )

    reset, keep = jnp.split(sigmoid(conv("gates", x, h)), 2, 1)
    h = keep * h + (1 - keep) * jnp.tanh(conv("new", x, reset * h))
    return h, h


STEPS = {
    "Iir": iir,
    "Wave": wave,
    "Sinkhorn": sinkhorn,
    "Crf": crf,
    "Transformer": transformer,
    "Attention": attention,
    "Mamba": mamba,
    "Bodies": bodies,
    "Sde": sde,
    "ConvGru": conv_gru,
}
