"""These tests need CUDA. The folder is left out on other devices."""

from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def graphs(monkeypatch):
    """How many CUDA graphs were captured, and how often one was replayed."""
    counts = SimpleNamespace(captured=0, replayed=0)

    def count(method, name):
        original = getattr(torch.cuda.CUDAGraph, method)

        def counted(*args, **kwargs):
            setattr(counts, name, getattr(counts, name) + 1)
            return original(*args, **kwargs)

        monkeypatch.setattr(torch.cuda.CUDAGraph, method, counted)

    count("capture_begin", "captured")
    count("replay", "replayed")
    return counts
