import harness
import pytest
import torch


def pytest_sessionstart():
    """A job whose device is missing fails; it does not skip."""
    try:
        assert torch.ones(1).to(harness.DEVICE).device.type == harness.DEVICE
    except (AssertionError, RuntimeError) as error:
        pytest.exit(f"HOPCOMPAT_DEVICE={harness.DEVICE}, but that device is missing: {error}", returncode=1)
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
