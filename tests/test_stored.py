"""Pickles that released versions wrote, with torch 2.13, still open and give the plain model's results."""

from pathlib import Path

import pytest
import torch
from harness import DEVICE, assert_same, lowerings, state
from stored_models import Block, Recurrent, built

import hopcompat as hc

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or torch.__version__ < "2.13", reason="torch promises only that newer releases read its pickles"
)


@pytest.mark.parametrize(("number", "name", "kind"), [(1, "fx", Block), (2, "fx", Block), (2, "rolled", Recurrent)])
def test_a_pickle_of_a_release(number, name, kind):
    loaded = torch.load(Path(__file__).parent / "stored" / f"format{number}.pt", weights_only=False)[name]
    plain, x = built(kind), torch.randn(4, 3)
    plain.load_state_dict(loaded.state_dict())
    with hc.lowered(), lowerings() as seen:
        for is_training in (True, False):
            assert_same(loaded.train(is_training)(x), plain.train(is_training)(x))
            assert_same(state(loaded), state(plain))
    assert bool(seen) == (name == "rolled")
