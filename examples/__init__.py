"""Runnable examples. Start them from the checkout, as in `python -m examples.mnist`."""
