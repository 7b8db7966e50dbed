"""`roll` on published packages, against their plain code. The default run takes each required one on one route."""

import copy
import warnings

import pytest
import torch
from harness import assert_same, compiled_runs, gradients, state
from packages import PACKAGES
from roll_harness import loss, stock_loops

import hopcompat as hc
from hopcompat._roll import outcomes

SAMPLE = {
    "torchdiffeq_rk4": "export",
    "torchdiffeq_dopri5": "inference",
    "crf_likelihood": "training",
    "pot_sinkhorn": "training",
    "torchdeq_fixed_point": "inference",
    "diffusers_ddim": "export",
    "transformers_mamba": "training",
    "transformers_rwkv": "export",
    "transformers_llama": "inference",
    "sb3_recurrent_policy": "export",
    "ncps_cfc": "training",
    "ncps_ltc": "export",
    "norse_recurrent_lif": "training",
}
CASES = [
    pytest.param(name, route, marks=() if SAMPLE.get(name) == route else pytest.mark.full)
    for name, package in PACKAGES.items()
    for route, applies in {"inference": True, "training": package.trains, "export": package.exports}.items()
    if applies
]
# These packages warn of their own deprecated calls.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def built(name):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PACKAGES[name].build()


@pytest.mark.parametrize(("name", "route"), CASES)
def test_a_package(name, route):
    (model, args), (twin, _) = built(name), built(name)
    torch._dynamo.reset()
    with outcomes.collecting() as found, compiled_runs() as ran, torch.set_grad_enabled(route == "training"):
        program = hc.export(hc.roll(model), args) if route == "export" else None
        function = hc.compile(hc.roll(model)) if program is None else program.module()
        for seed in range(2):
            results = []
            for side in (function, twin):
                torch.manual_seed(seed)
                results.append(side(*copy.deepcopy(args)))
                if route == "training":
                    loss(results[-1]).backward()
            assert_same(*results)
            if program is None:
                assert_same(state(model), state(twin))
                assert_same(gradients(model, ()), gradients(twin, ()))
    assert any(outcome.operator and PACKAGES[name].file in outcome.line for outcome in found.values()), found
    assert len(ran) >= 2 if program is None else stock_loops(program)
