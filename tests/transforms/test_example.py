import re

import pytest
from harness import DEVICE

from examples.ode.__main__ import main


@pytest.mark.full
@pytest.mark.skipif(DEVICE != "cpu", reason="the example runs on the CPU")
def test_the_ode_example_matches_python_and_gains_from_physics(capsys, float64):
    assert main([]) == 0
    without, with_physics = map(float, re.findall(r"area (\S+)", capsys.readouterr().out))
    assert with_physics < without / 2
