"""The backward of the two primitives, itself written in the two primitives."""
