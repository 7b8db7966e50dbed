"""The names by which the tracer knows snapshots and their slots."""

from hopcompat._state.paths import ATOMS, MISSING, Slot, is_same
from hopcompat._state.snapshot import Change, kept_by_classes
from hopcompat._state.snapshot import Snapshot as Closure

__all__ = ["ATOMS", "MISSING", "Change", "Closure", "Slot", "is_same", "kept_by_classes"]
