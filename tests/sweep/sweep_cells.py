"""One cell of the sweep: an entry of the table, with a tensor of some layout in some role."""

import itertools
import random
import re
import warnings
from typing import NamedTuple

import harness
import plain
import torch
from sweep_table import TABLE
from torch import nn
from torch.utils import _pytree as pytree

import hopcompat as hc

TRIPS = 2


def _permuted(x, order):
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def _transposed(x, lead):
    return _permuted(x, [*range(x.dim() - 2), x.dim() - 1, x.dim() - 2]) if x.dim() > 1 else x


def _channels_last(x, lead):
    return _permuted(x, [*range(lead + 1), *range(lead + 2, x.dim()), lead + 1]) if x.dim() > lead + 2 else x


def _expanded(x, lead):
    return x.narrow(lead, 0, 1).contiguous().expand(x.shape) if x.dim() > lead else x


def _sliced(x, lead):
    """For `xs`, the rows that `scan(dim=1)` takes."""
    if lead and x.dim() > 1:
        return _permuted(x, [1, 0, *range(2, x.dim())])
    return torch.stack([x, x], min(1, x.dim())).select(min(1, x.dim()), 1)


# Each lays out a tensor whose first `lead` dimensions count the trips.
LAYOUTS = {
    "contiguous": lambda x, lead: x,
    "transposed": _transposed,
    "expanded": _expanded,
    "channels_last": _channels_last,
    "sliced": _sliced,
    "conjugate": lambda x, lead: x.conj(),
    "negative": lambda x, lead: torch._neg_view(x),
}
ROLES = ["xs", "carry", "operand", "closure", "parameter", "gradient"]

# Entry -> the words of a refusal that it may meet. Nothing else may be refused.
REFUSALS = {"ctc_loss": ["The shape that `aten._ctc_loss.* depends on the data"]}
if torch.__version__ < "2.12":
    REFUSALS["quantile"] = ["reads the value of a tensor"]
NEGATIVE_REFUSAL = "is a negative view"
XLA_REFUSAL = "torch_xla cannot put"


class Cell(NamedTuple):
    entry: str
    layout: str
    role: str
    grad: bool

    def __str__(self):
        return f"{self.entry}-{self.layout}-{self.role}-{'grad' if self.grad else 'no_grad'}"


def cells_of(entry):
    """Without those that repeat the contiguous one."""
    _, shape, dtype = TABLE[entry]
    same = {"conjugate": not dtype.is_complex, "channels_last": len(shape) < 3}
    cross = itertools.product(LAYOUTS, ROLES, (False, True))
    return [
        Cell(entry, layout, role, grad)
        for layout, role, grad in cross
        if not same.get(layout) and (grad or role != "gradient")
    ]


def covering(entries, seed):
    """A cell for each entry, chosen so that the pairs of layout and role, and then grad, come up evenly."""
    generator, counts, chosen = random.Random(seed), {}, []
    for entry in entries:
        cells = cells_of(entry)
        generator.shuffle(cells)
        cell = min(cells, key=lambda cell: (counts.get(cell[1:3], 0), counts.get(cell[1:], 0)))
        for key in (cell[1:3], cell[1:]):
            counts[key] = counts.get(key, 0) + 1
        chosen.append(cell)
    return chosen


def _real(tensor):
    return torch.view_as_real(tensor.resolve_conj().resolve_neg()) if tensor.is_complex() else tensor


class Case(nn.Module):
    """Two with the same cell have the same values. A deep copy would lose the layouts of the parameters."""

    def __init__(self, cell, is_plain, device):
        super().__init__()
        torch.manual_seed(0)
        build, shape, dtype = TABLE[cell.entry]
        self.cell, self.role, self.is_plain, self.device = cell, cell.role, is_plain, device
        self.body = build().to(device)
        self.start = torch.randn((TRIPS, *shape) if cell.role in ("xs", "data", "gradient") else shape, dtype=dtype)
        if cell.role == "parameter":
            self.given = nn.Parameter(self.start.to(device))
            for layer in self.modules():
                for name, parameter in list(layer.named_parameters(recurse=False)):
                    setattr(layer, name, nn.Parameter(LAYOUTS[cell.layout](parameter.detach(), 0)))

    def input(self, layout):
        laid_out = LAYOUTS["contiguous" if self.role in ("parameter", "gradient") else layout]
        tensor = laid_out(self.start.clone().to(self.device), int(self.role in ("xs", "data")))
        return tensor.detach().requires_grad_(self.cell.grad and self.role != "data")

    def forward(self, x):
        ops, body = plain if self.is_plain else hc, self.body
        if self.is_plain and self.cell.entry == "MaxPool1d":
            # Without grad, torch's own kernel drops a negative view's sign. The lowered loop must not.
            body = lambda x: self.body(x.resolve_neg())  # noqa: E731
        scales = torch.arange(1, TRIPS + 1, device=x.device) / TRIPS
        if self.role in ("xs", "data"):  # Data has no gradient, which changes the kernels that torch takes.
            return ops.map(body, x)
        if self.role == "carry":
            return ops.scan(lambda carry, scale: (carry * scale, body(carry)), x, scales)
        if self.role == "operand":
            return ops.cond(scales[0] > 0, body, body, (x,))
        if self.role == "closure":
            return ops.map(lambda scale: (scale * 2, body(x)), scales)
        if self.role == "gradient":
            return ops.map(body, x), ops.cond(scales[0] > 0, body, body, (x[0],))
        if self.cell.grad:  # The backward of a while loop takes long to build.
            return ops.map(lambda scale: (scale * 2, body(self.given)), scales)

        def trip(count, total):
            leaves = [_real(leaf).flatten() for leaf in pytree.tree_leaves(body(self.given))]
            weighted = [(leaf * torch.arange(len(leaf), device=leaf.device).cos()).sum() for leaf in leaves]
            return count + 1, total / 2 + sum(weighted)

        return ops.while_loop(lambda count, _: count < TRIPS, trip, (scales[0] * 0, scales[0] * 0))[1]


class Pack(nn.Module):
    """Several cases in one program."""

    def __init__(self, cells, is_plain, device="cpu"):
        super().__init__()
        self.cases = nn.ModuleList(Case(cell, is_plain, device) for cell in cells)

    def inputs(self, layout=None):
        return [case.input(layout or case.cell.layout) for case in self.cases]

    def forward(self, inputs):
        return [case(x) for case, x in zip(self.cases, inputs)]


def observe(pack, function, holder, layout=None):
    """For each cell its results, state and gradients, by name."""
    inputs = pack.inputs(layout)
    results = function(inputs)
    found = [{f"result {i}": leaf for i, leaf in enumerate(pytree.tree_leaves(result))} for result in results]
    outputs, cotangents, leaves = [], [], {}
    for number, (case, named, x) in enumerate(zip(pack.cases, found, inputs)):
        generator, prefix = torch.Generator().manual_seed(1), f"cases.{number}."
        for result in named.values() if case.cell.grad else ():
            cotangent = torch.randn(result.shape, dtype=result.dtype, generator=generator).to(result.device)
            if result.requires_grad:
                outputs.append(result)
                cotangents.append(LAYOUTS[case.cell.layout](cotangent, 0) if case.role == "gradient" else cotangent)
        named.update({name.removeprefix(prefix): t for name, t in holder.named_buffers() if name.startswith(prefix)})
        own = {name.removeprefix(prefix): t for name, t in holder.named_parameters() if name.startswith(prefix)}
        leaves.update({(number, name): t for name, t in {**own, "x": x}.items() if case.cell.grad and t.requires_grad})
    if outputs:
        gradients = torch.autograd.grad(outputs, list(leaves.values()), cotangents, allow_unused=True)
        for (number, name), leaf, gradient in zip(leaves, leaves.values(), gradients):
            found[number][f"gradient of {name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return found


def _layouts_of_calls(target):
    """None is the cell's own. An exported program does not look at the strides that it is called with."""
    return (None, "transposed") if target == "export" else (None,)


def exists(cell, target):
    """Whether the plain loop runs."""
    if target == "export" and cell.role == "gradient" and cell.layout in ("conjugate", "negative"):
        return False  # Torch traces its operators' backward for plain gradients, and raises.
    pack = Pack([cell], is_plain=True)
    try:
        with torch.set_grad_enabled(cell.grad):
            for layout in _layouts_of_calls(target):
                observe(pack, pack, pack, layout)
    except RuntimeError:
        return False
    return True


def _assert_close(actual, expected, what):
    assert actual.keys() == expected.keys(), what
    for name, wanted in expected.items():
        got, wanted = _real(actual[name].detach().cpu()), _real(wanted.detach())
        # Sums that cancel are as uncertain as their terms are large.
        scale = max(1.0, float(wanted.abs().max()))
        tolerance = harness.TOLERANCES.get(wanted.dtype, 0)
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance / 10 * scale, msg=lambda m, n=name: f"{what}, {n}: {m}"
        )


def check(cells, target):
    """`cells` agree on grad, and run as one program."""
    device = harness.STOCK_DEVICE if target == "export" else harness.DEVICE
    ours, twin = Pack(cells, False, device), Pack(cells, True)
    # Dynamo reads neither recurrent layers nor a shape that depends on the data.
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in ours.modules())
    fullgraph = target == "tuned" or not (is_recurrent or any(cell.entry == "ctc_loss" for cell in cells))
    with (
        harness.lowerings() as seen,
        harness.compiled_runs() as ran,
        warnings.catch_warnings(record=True) as caught,
        torch.set_grad_enabled(cells[0].grad),
    ):
        warnings.filterwarnings("always", ".* runs uncompiled")
        function, holder = harness.prepare(ours, (ours.inputs(),), target, fullgraph)
        for layout in _layouts_of_calls(target):
            found = observe(ours, function, holder, layout)
            harness.sync()
            for cell, actual, expected in zip(cells, found, observe(twin, twin, twin, layout)):
                _assert_close(actual, expected, f"{cell} on {target}")
    assert bool(caught) == (not fullgraph and target in ("aot_eager", "inductor")), "a loop that is uncompiled says so"
    assert len(seen) >= len(cells), "a loop was not lowered"
    assert target != "tuned" or len(ran) >= len(cells), "a loop was not compiled"


def is_allowed(cell, target, error):
    """Whether `error` is, or wraps, a refusal that this cell may meet."""
    words = [*REFUSALS.get(cell.entry, ()), *[XLA_REFUSAL] * harness.ON_XLA]
    is_negative = cell.layout == "negative" or (cell.entry, cell.layout) == ("complex-parts", "conjugate")
    words += [NEGATIVE_REFUSAL] * (is_negative and target in ("aot_eager", "inductor"))
    while error is not None and not isinstance(error, hc.HopCompatError):
        error = error.__cause__ or error.__context__
    return error is not None and any(re.search(pattern, str(error)) for pattern in words)
