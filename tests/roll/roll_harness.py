"""Holds a rolled function or module against the original on a deep copy."""

import copy

import pytest
import torch
from harness import DEVICE, ON_XLA, assert_same, compiled_runs, gradients, lowerings, state, sync, to
from torch import nn
from torch.utils import _pytree as pytree

import hopcompat as hc
from hopcompat._roll import outcomes

LOWERED = "xla" if ON_XLA else "lowered"
TARGETS = [LOWERED, pytest.param("compiled", marks=pytest.mark.full)]


class Cases(dict):
    """For each function, a part of the warning that says why its loop stays Python, or else None."""

    def rolls(self, function):
        self[function] = None
        return function

    def stays_python(self, cause):
        return lambda function: self.setdefault(function, cause) and function


def loss(outputs):
    generator = torch.Generator().manual_seed(0)
    leaves = [leaf for leaf in pytree.tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    return sum((leaf * torch.randn(leaf.shape, generator=generator).to(leaf)).sum() for leaf in leaves)


def prepared(function, target, strict=True):
    rolled = hc.roll(function, strict=strict)
    if target == "compiled":
        torch._dynamo.reset()
        return hc.compile(rolled)
    return hc.lowered()(rolled) if target == "lowered" else rolled


def compare(original, calls, target=LOWERED, strict=True):
    """Outputs, arguments, state and gradients over several calls. Returns the loops that were lowered."""
    is_module = isinstance(original, nn.Module)
    ours, theirs = (copy.deepcopy(original).to(DEVICE), copy.deepcopy(original)) if is_module else (original, original)
    holders = (ours, theirs) if is_module else (nn.Module(), nn.Module())
    function = prepared(ours, target, strict)
    with lowerings() as seen, compiled_runs() as ran:
        for number, args in enumerate(calls):
            given = to(args, DEVICE), to(args, "cpu")
            actual, expected = function(*given[0]), theirs(*given[1])
            if getattr(total := loss(expected), "requires_grad", False):
                total.backward()
                loss(actual).backward()
            sync()
            assert_same(actual, expected, f"call {number}, output")
            assert_same(*given, f"call {number}, argument")
            assert_same(*map(state, holders), f"call {number}, state")
            assert_same(*[gradients(*pair, zeros=True) for pair in zip(holders, given)], f"call {number}, gradient")
    loops = [lowering for lowering in seen if lowering.call.repeats]
    assert ran or not loops or target != "compiled" or ON_XLA, "nothing compiled ran"
    return loops


def operators(function, *args):
    """What each loop became, in the order of the source."""
    with outcomes.collecting() as found:
        prepared(function, LOWERED, strict=False)(*to(args, DEVICE))
    return [outcome.operator for outcome in sorted(found.values(), key=lambda o: int(o.line.rpartition(":")[2]))]


def stock_loops(program):
    graphs = [module.graph for module in program.graph_module.modules()]
    names = [getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes]
    return [name for name in names if name in ("scan", "while_loop")]


def reachable(root, objects=False):
    """By path, each tensor and constant that `root` leads to, and the first path to each object that can change.

    With `objects`, only a list of those objects, which keeps them in reach.
    """
    values, firsts, names, found = {}, {}, {}, []

    def visit(value, path):
        children = vars(value) if hasattr(value, "__dict__") and not torch.is_tensor(value) else value
        children = dict(enumerate(children)) if isinstance(children, (list, tuple)) else children
        if torch.is_tensor(value) or (isinstance(children, dict) and not isinstance(value, tuple)):
            names[path] = firsts.setdefault(id(value), path)
            found.append(value)
        if not isinstance(children, dict):
            values[path] = value
        for key, child in sorted(children.items()) if isinstance(children, dict) else ():
            visit(child, f"{path}/{key}")

    visit(root, "")
    return found if objects else (values, names)
