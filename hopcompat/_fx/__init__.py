"""Symbolic tracing that keeps, as one node, whatever a graph would get wrong."""
