"""The same in JAX, with the torch model's numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.transforms import Curvature, PerSample, Solver

Weights = list[Array]


def loss(weights: Weights, xs: Array) -> Array:
    w_input, w_hidden, b_input, b_hidden = weights

    def step(h: Array, x: Array) -> tuple[Array, Array]:
        from_x, from_h = jnp.split(x @ w_input.T + b_input, 3, -1), jnp.split(h @ w_hidden.T + b_hidden, 3, -1)
        reset, keep = (jax.nn.sigmoid(from_x[i] + from_h[i]) for i in range(2))
        h = (1 - keep) * jnp.tanh(from_x[2] + reset * from_h[2]) + keep * h
        return h, h

    return jnp.square(jax.lax.scan(step, jnp.zeros((*xs.shape[1:-1], w_hidden.shape[1])), xs)[1]).sum() / len(xs)


def per_sample(data: Array, weights: Weights) -> Array:
    return jnp.concatenate([g.reshape(len(data), -1) for g in jax.vmap(jax.grad(loss), (None, 0))(weights, data)], 1)


def curvature(how: str, data: Array, weights: Weights, vector: Weights) -> Array:
    gradient = partial(jax.grad(loss), xs=data.swapaxes(0, 1))
    found = gradient(weights) if how == "gradient" else jax.jvp(gradient, (weights,), (vector,))[1]
    return jnp.concatenate([part.ravel() for part in found])


def solve(b: Array, shift: Array, matrix: Array) -> Array:
    def trip(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, r, p, error = state
        product = matrix @ p + shift * p
        length = error / (p @ product)
        r = r - length * product
        return x + length * p, r, r + (r @ r) / error * p, r @ r

    return jax.lax.while_loop(lambda state: state[3] > 1e-9, trip, (jnp.zeros_like(b), b, b, b @ b))[0]


def prepare(model: PerSample | Solver | Curvature, train: bool) -> Callable[[], tuple[Array, list[Array]]]:
    function: Callable[..., Array]
    if isinstance(model, Solver):
        function, tensors = jax.vmap(solve, (0, 0, None)), [model.shifts, model.matrix]
    elif isinstance(model, PerSample):
        function, tensors = per_sample, [list(model.cell.parameters())]
    else:
        vector = [model.vector[name] for name, _ in model.cell.named_parameters()]
        function, tensors = partial(curvature, model.how), [list(model.cell.parameters()), vector]
    compiled = jax.jit(function)
    arguments = jax.tree.map(lambda tensor: jnp.asarray(tensor.detach().cpu().numpy()), [model.data, *tensors])
    return lambda: (compiled(*arguments).block_until_ready(), [])
