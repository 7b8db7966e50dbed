"""The specification: each operator as plain Python. Nothing here uses hopcompat."""

import torch
from torch.utils import _pytree as pytree


def _tensors(tree, *beside):
    devices = [leaf.device for leaf in pytree.tree_leaves((tree, beside)) if isinstance(leaf, torch.Tensor)]
    device = next((device for device in devices if device.type != "cpu"), "cpu")
    return pytree.tree_map_only((bool, int, float), lambda number: torch.tensor(number, device=device), tree)


def _private(tree, *beside):
    return pytree.tree_map_only(torch.Tensor, torch.clone, _tensors(tree, *beside))


def _stack(ys):
    return pytree.tree_map(lambda *column: None if column[0] is None else torch.stack(column), *ys)


def while_loop(cond_fn, body_fn, carried_inputs, **_):
    carry = _private(tuple(carried_inputs))
    while cond_fn(*carry):
        carry = body_fn(*carry)
        carry = _tensors(carry if isinstance(carry, tuple) else () if carry is None else (carry,))
    return carry


def scan(combine_fn, init, xs=None, *, dim=0, reverse=False, length=None, **_):
    carry = _private(init, xs)
    steps = range(length if xs is None else pytree.tree_leaves(xs)[0].shape[dim])
    ys = {}
    for i in reversed(steps) if reverse else steps:
        carry, y = combine_fn(carry, pytree.tree_map_only(torch.Tensor, lambda x, i=i: x.select(dim, i), xs))
        ys[i] = _private(y, xs)
    stacked = _stack([ys[i] for i in steps])
    return carry, pytree.tree_map_only(torch.Tensor, lambda y: y.movedim(0, dim) if dim < y.dim() else y, stacked)


def fori_loop(lower, upper, body_fn, init):
    carry = _private(init)
    for i in range(int(lower), int(upper)):
        carry = body_fn(_tensors(i, init), carry)
    return carry


def cond(pred, true_fn, false_fn, operands=()):
    return _tensors(true_fn(*operands) if pred else false_fn(*operands), pred)


def switch(index, branches, operands=()):
    return _tensors(branches[min(max(int(index), 0), len(branches) - 1)](*operands), index)


def map(f, xs, *args):
    return scan(lambda _, x: (None, f(x, *args)), None, xs)[1]


def scan_layers(layers, x, *args, **kwargs):
    for layer in layers:
        x = layer(x, *args, **kwargs)
    return x
