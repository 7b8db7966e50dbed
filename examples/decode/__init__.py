"""Greedy decoding of a language model in one `while_loop`."""
