"""The same workloads in Flax NNX, with the torch model's weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

RNGS = nnx.Rngs(0)


def array(tensor: Any) -> Any:
    return jnp.asarray(tensor.detach().cpu().numpy())


def linear(layer: Any) -> Any:
    ours = nnx.Linear(layer.in_features, layer.out_features, rngs=RNGS)
    ours.kernel[...], ours.bias[...] = array(layer.weight).T, array(layer.bias)
    return ours


def conv(layer: Any) -> Any:
    sizes = layer.in_channels, layer.out_channels, layer.kernel_size
    ours = nnx.Conv(*sizes, padding=layer.padding[0], use_bias=layer.bias is not None, rngs=RNGS)
    ours.kernel[...] = array(layer.weight).transpose(2, 3, 1, 0)
    if layer.bias is not None:
        ours.bias[...] = array(layer.bias)
    return ours


def norm(layer: Any) -> Any:
    ours = nnx.BatchNorm(layer.num_features, momentum=0.9, rngs=RNGS)
    ours.scale[...], ours.bias[...] = array(layer.weight), array(layer.bias)
    return ours


def carrying(model: Any, step: Any, carry: Any, xs: Any) -> Any:
    """A scan that shares the parameters and carries the statistics."""
    axes = nnx.StateAxes({nnx.Param: None, nnx.BatchStat: nnx.Carry})
    return nnx.scan(step, in_axes=(axes, nnx.Carry, 0), out_axes=(nnx.Carry, 0))(model, carry, xs)[1]


class Cell(nnx.Module):
    def __init__(self, source: Any) -> None:
        self.linear, self.bn = linear(source.linear), norm(source.bn)

    def step(self, h: Any, x: Any) -> Any:
        h = jnp.tanh(self.bn(self.linear(h + x)))
        return h, h

    def __call__(self, xs: Any) -> Any:
        return carrying(self, Cell.step, jnp.zeros_like(xs[0]), xs)


class Mnist(nnx.Module):
    def __init__(self, source: Any) -> None:
        net = source.loop.net
        self.conv1, self.bn1, self.conv2, self.bn2 = conv(net.conv1), norm(net.bn1), conv(net.conv2), norm(net.bn2)
        self.fc1, self.fc2 = linear(net.fc1), linear(net.fc2)

    def step(self, unused: Any, x: Any) -> Any:
        x = nnx.relu(nnx.max_pool(self.bn1(self.conv1(x.transpose(0, 2, 3, 1))), (2, 2), (2, 2)))
        x = nnx.relu(nnx.max_pool(self.bn2(self.conv2(x)), (2, 2), (2, 2)))
        return unused, self.fc2(nnx.relu(self.fc1(x.transpose(0, 3, 1, 2).reshape(len(x), -1))))

    def __call__(self, images: Any) -> Any:
        return carrying(self, Mnist.step, 0, images)


class Block(nnx.Module):
    def __init__(self, source: Any) -> None:
        self.conv, self.bn = conv(source.conv), norm(source.bn)


class Stack(nnx.Module):
    def __init__(self, source: Any) -> None:
        parts = [nnx.split(Block(block)) for block in source.blocks]
        self.blocks = nnx.merge(parts[0][0], jax.tree.map(lambda *rows: jnp.stack(rows), *(part[1] for part in parts)))

    def __call__(self, x: Any) -> Any:
        step = nnx.scan(lambda x, b: x + nnx.silu(b.bn(b.conv(x))), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return step(x.transpose(0, 2, 3, 1), self.blocks).transpose(0, 3, 1, 2)


class Decode(nnx.Module):
    def __init__(self, source: Any) -> None:
        self.qkv = linear(source.qkv)

    def step(self, carry: Any, x: Any) -> Any:
        (h, keys, values), i = carry, x[1]
        q, k, v = jnp.split(self.qkv(h + x[0]), 3)
        keys, values = keys.at[i].set(k), values.at[i].set(v)
        h = jnp.tanh(nnx.softmax(jnp.where(jnp.arange(len(keys)) > i, -1e30, keys @ q / 8)) @ values)
        return (h, keys, values), h

    def __call__(self, xs: Any) -> Any:
        start = jnp.zeros_like(xs[0]), jnp.zeros_like(xs), jnp.zeros_like(xs)
        return carrying(self, Decode.step, start, (xs, jnp.arange(len(xs))))


def prepare(source: Any, train: bool) -> Callable[[], tuple[Any, Any]]:
    """A call that gives the output and the gradients. The model is split once, as Flax advises for speed."""
    definition, parameters, statistics = nnx.split(globals()[type(source).__name__](source), nnx.Param, nnx.BatchStat)
    data = array(source.data)

    def objective(parameters: Any, statistics: Any, data: Any) -> Any:
        model = nnx.merge(definition, parameters, statistics, copy=True)
        output = model(data)
        return jnp.square(output).mean(), (output, nnx.state(model, nnx.BatchStat))

    function = jax.jit(jax.grad(objective, has_aux=True) if train else lambda *args: ([], objective(*args)[1]))

    def call() -> tuple[Any, Any]:
        nonlocal statistics
        gradients, (output, statistics) = jax.block_until_ready(function(parameters, statistics, data))
        return output, gradients

    return call
