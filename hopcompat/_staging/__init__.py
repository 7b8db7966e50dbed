"""Traces a call's functions until the facts about them stop changing, and checks that a graph can stand for them."""
