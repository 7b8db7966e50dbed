"""The backward of the two primitives, itself written in the two primitives."""

from hopcompat._transforms.vjp.plans import Plan, make_plan

__all__ = ["Plan", "make_plan"]
