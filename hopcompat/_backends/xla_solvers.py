"""`solve` and `inv`, which torch_xla cannot lower, as elimination that is unrolled over a small matrix's rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _swapped(matrix: Tensor, row: int, other: Tensor) -> Tensor:
    """`other` has a row for each matrix of the batch."""
    rows, other = torch.arange(matrix.shape[-2], device=matrix.device)[:, None], other[..., None, None]
    chosen = torch.where(rows == other, matrix, 0).sum(-2, keepdim=True)
    return torch.where(rows == row, chosen, torch.where(rows == other, matrix[..., row : row + 1, :], matrix))


def _factors(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """LAPACK's `getrf`: both triangles in one matrix, the pivots from 1, and the first zero on the diagonal."""
    positions, pivots = torch.arange(matrix.shape[-1], device=matrix.device), []
    info = torch.zeros(matrix.shape[:-2], dtype=torch.int32, device=matrix.device)
    for k in range(matrix.shape[-1]):
        pivots.append(torch.where(positions >= k, matrix[..., k].abs(), -1).argmax(-1))
        matrix = _swapped(matrix, k, pivots[-1])
        info = torch.where((info == 0) & (matrix[..., k, k] == 0), k + 1, info)
        ratios = matrix[..., k : k + 1] / matrix[..., k : k + 1, k : k + 1]
        reduced = torch.where(positions == k, ratios, matrix - ratios * matrix[..., k : k + 1, :])
        matrix = torch.where((positions[:, None] > k) & (positions >= k), reduced, matrix)
    return matrix, (torch.stack(pivots, -1) + 1).int(), info


def _substituted(triangle: Tensor, values: Tensor, is_upper: bool, is_unit: bool) -> Tensor:
    rows, order = torch.arange(triangle.shape[-1], device=values.device)[:, None], range(triangle.shape[-1])
    for k in reversed(order) if is_upper else order:
        known = values[..., k : k + 1, :] / (1 if is_unit else triangle[..., k : k + 1, k : k + 1])
        rest = torch.where(rows < k if is_upper else rows > k, values - triangle[..., k : k + 1] * known, values)
        values = torch.where(rows == k, known, rest)
    return values


def _lu_solve(factors: Tensor, pivots: Tensor, values: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, values.mH, adjoint=not adjoint).mH
    order = range(factors.shape[-1])
    if adjoint:
        values = _substituted(factors.mH, _substituted(factors.mH, values, False, False), True, True)
    for k in reversed(order) if adjoint else order:
        values = _swapped(values, k, pivots[..., k] - 1)
    return values if adjoint else _substituted(factors, _substituted(factors, values, False, True), True, False)


def _solve(matrix: Tensor, values: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = _factors(matrix)
    is_vector = values.dim() == 1 or values.shape == matrix.shape[:-1]
    result = _lu_solve(factors, pivots, values[..., None] if is_vector else values, left=left)
    return result[..., 0] if is_vector else result, factors, pivots, info


def _inverse(matrix: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factors, pivots, info = _factors(matrix)
    return _lu_solve(factors, pivots, torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)), info


REWRITES: dict[Any, Callable[..., Any]] = {
    aten._linalg_solve_ex.default: _solve,
    aten.linalg_lu_solve.default: _lu_solve,
    aten.linalg_inv_ex.default: _inverse,
}
