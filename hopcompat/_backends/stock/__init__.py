"""Records as torch's own higher-order operators: for eager mode, `torch.compile` and `torch.export`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from hopcompat import _compat
from hopcompat._backends.stock import export
from hopcompat._backends.stock.operators import Operators
from hopcompat._compat.inductor import donate_nothing_in_this_compilation
from hopcompat._ir.records import Record
from hopcompat._ir.sizes import symbols


def run(record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    with _compat.checkpoint_mode_off():
        if _compat.is_exporting():
            return export.run(record, operands)
        if _compat.is_compiling():
            donate_nothing_in_this_compilation()
        return Operators(symbols(record, operands)).run(record, operands)
