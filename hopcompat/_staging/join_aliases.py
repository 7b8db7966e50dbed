"""A region's results are fresh tensors. Where Python would have an alias, a later write must not tell them apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from hopcompat import _compat
from hopcompat._trace import data_branches
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role


def shared(session: Session, results: Sequence[Tensor]) -> Iterator[tuple[int, int | Tensor]]:
    """A side's results that share memory: each with an earlier result's position, or with a tensor from outside."""
    with session.bookkeeping():
        lifted = [*map(session.lift, results)]
        storages = [*map(_compat.storage_of, lifted)]
        owners = [*map(session.owner_of, lifted)]
    for position, (storage, owner) in enumerate(zip(storages, owners)):
        if storages.index(storage) < position:
            yield position, storages.index(storage)
        if owner is not None and owner.role is Role.CAPTURED:
            yield position, owner.source


def may_share(session: Session, a: Tensor, b: Tensor) -> bool:
    pair = {_compat.storage_of(a), _compat.storage_of(b)}
    return len(pair) == 1 or any(pair == {*map(_compat.storage_of, alias[:2])} for alias in session.join_aliases)


def check(session: Session) -> None:
    """Once the function has returned. If a write would show, the region grows until it holds that write."""
    history, outlines = session.history, data_branches.current()
    for result, other, region, clock in session.join_aliases:
        owner = session.owner_of(other)
        lives_on = owner is not None and owner.role in (Role.CAPTURED, Role.LAYER, Role.ROW)
        shows = (lives_on and history.is_written(result, clock)) or any(
            history.used_after_write(used, written, None, since=clock)
            for used, written in ((result, other), (other, result))
        )
        if shows and region is not None and outlines is not None:
            outlines.give_up(region)
