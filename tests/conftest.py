import os
import sys
import zlib

import harness
import pytest
import torch
from sampling import pytest_addoption, pytest_collection_modifyitems, pytest_terminal_summary, pytest_testnodedown  # noqa: F401

from hopcompat import _compat

collect_ignore = [] if harness.DEVICE == "cuda" else ["cuda"]


def pytest_runtest_logreport(report):
    """With a GPU the run may be cut short, so a failure is printed when it happens."""
    if report.failed and harness.DEVICE == "cuda" and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-2000:]}", file=sys.__stdout__, flush=True)


def pytest_sessionstart():
    """A job whose device is missing fails; it does not skip."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    try:
        assert torch.ones(1).to(harness.DEVICE).device.type == harness.DEVICE
    except (AssertionError, RuntimeError) as error:
        pytest.exit(f"HOPCOMPAT_DEVICE={harness.DEVICE}, but that device is missing: {error}", returncode=1)


@pytest.fixture(autouse=True)
def _fresh_start(request):
    # Some faults show only with several threads, so every other test has two. They sleep while they wait.
    torch.set_num_threads(1 + zlib.crc32(request.node.name.encode()) % 2)
    torch.manual_seed(0)
    _compat.remove_assignment_hooks()  # left by a test of torch's own export that fails on purpose


@pytest.fixture
def float64():
    """In double precision a tight tolerance tells a fault from rounding."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
