"""The recurrent loops in plain JAX. Each step takes the torch model's parameters by name, with matrices as for `@`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softplus

Weights = dict[str, Any]


def lstm(w: Weights, carry: Any, x: Any) -> Any:
    gates = x @ w["cell.weight_ih"] + carry[0] @ w["cell.weight_hh"] + (w["cell.bias_ih"] + w["cell.bias_hh"])
    i, f, g, o = jnp.split(gates, 4, 1)
    c = sigmoid(f) * carry[1] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def layer_norm(w: Weights, name: str, x: Any) -> Any:
    scale = jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5)
    return (x - x.mean(1, keepdims=True)) * scale * w[f"{name}.weight"] + w[f"{name}.bias"]


def norm_lstm(w: Weights, carry: Any, x: Any) -> Any:
    i, f, g, o = jnp.split(layer_norm(w, "gates", x @ w["from_x"] + carry[0] @ w["from_h"]), 4, 1)
    c = sigmoid(f) * carry[1] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(layer_norm(w, "state", c))
    return (h, c), h


def gru(w: Weights, h: Any, x: Any) -> Any:
    from_x = jnp.split(x @ w["cell.weight_ih"] + w["cell.bias_ih"], 3, 1)
    from_h = jnp.split(h @ w["cell.weight_hh"] + w["cell.bias_hh"], 3, 1)
    reset, keep = sigmoid(from_x[0] + from_h[0]), sigmoid(from_x[1] + from_h[1])
    new = jnp.tanh(from_x[2] + reset * from_h[2])
    h = new + keep * (h - new)
    return h, h


@jax.custom_vjp
def spike(v: Any) -> Any:
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, gradient: (gradient / (1 + 10 * jnp.abs(v)) ** 2,))


def spiking(w: Weights, carry: Any, x: Any) -> Any:
    v, spikes = carry
    v = 0.5 * v * (1 - spikes) + (x @ w["from_x.weight"] + w["from_x.bias"] + spikes @ w["from_spikes.weight"])
    spikes = spike(v - 0.5)
    return (v, spikes), spikes


def rk4(w: Weights, y: Any, x: Any) -> Any:
    def field(y: Any) -> Any:
        return jnp.tanh(y @ w["field.0.weight"] + w["field.0.bias"]) @ w["field.2.weight"] + w["field.2.bias"] + x

    dt = 0.05
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + dt / 2 * k2)
    k4 = field(y + dt * k3)
    y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y, y


def kalman(w: Weights, carry: Any, z: Any) -> Any:
    motion, sensor = w["motion"], w["sensor"]
    mean = carry[0] @ motion.T
    spread = motion @ carry[1] @ motion.T + jnp.diag(softplus(w["drift"]))
    seen = sensor @ spread
    gain = jnp.linalg.solve(seen @ sensor.T + jnp.diag(softplus(w["noise"])), seen)
    mean = mean + (z - mean @ sensor.T) @ gain
    spread = spread - gain.T @ seen
    return (mean, (spread + spread.T) / 2), mean


STEPS = {"Lstm": lstm, "NormLstm": norm_lstm, "Gru": gru, "Spiking": spiking, "Rk4": rk4, "Kalman": kalman}


def prepare(source: Any, train: bool, step: Callable[..., object]) -> Callable[[], tuple[Any, Any]]:
    """A call that gives the output and the gradients."""

    def array(tensor: Any) -> Any:
        return jnp.asarray(tensor.detach().cpu().contiguous().numpy())

    weights = {name: array(p.t() if "weight" in name and p.dim() == 2 else p) for name, p in source.named_parameters()}
    buffers = {name: array(buffer) for name, buffer in source.named_buffers() if name != "data"}
    start, data = jax.tree.map(array, source.start(source.data)), array(source.data)

    def objective(weights: Weights, buffers: Weights, start: Any, data: Any) -> Any:
        output = jax.lax.scan(lambda carry, x: step(weights | buffers, carry, x), start, data)[1]
        return jnp.square(output).mean(), output

    function = jax.jit(jax.grad(objective, has_aux=True) if train else lambda *args: ([], objective(*args)[1]))
    return lambda: jax.block_until_ready(function(weights, buffers, start, data))[::-1]
