"""`hopcompat.fx` on timm's RegNet and transformers' GPT-2."""

import copy

import pytest
import timm
import torch
from harness import DEVICE, assert_same, state
from torchvision.models.feature_extraction import create_feature_extractor
from transformers import GPT2Config, GPT2LMHeadModel

import hopcompat as hc

STAGES = ["s1", "s2", "s3", "s4"]


@pytest.fixture
def regnet():
    return timm.create_model("regnetx_004").to(DEVICE)


def test_regnet_traces(regnet):
    twin, traced = copy.deepcopy(regnet), hc.fx.symbolic_trace(regnet)
    assert "s4.b1.conv1.conv" in [node.target for node in traced.graph.nodes]
    for mode in (True, False):
        x = torch.randn(2, 3, 64, 64, device=DEVICE)
        assert_same(traced.train(mode)(x), twin.train(mode)(x))
        assert_same(state(traced), state(twin))


def test_regnet_features(regnet):
    twin, extractor = copy.deepcopy(regnet), hc.fx.feature_extractor(regnet, STAGES)
    for mode in (True, False):
        x = torch.randn(2, 3, 64, 64, device=DEVICE)
        h, expected = twin.train(mode).stem(x), {}
        for name in STAGES:
            h = expected[name] = twin.get_submodule(name)(h)
        assert_same(extractor.train(mode)(x), expected)
        assert_same(state(extractor), state(twin))
    with pytest.raises(hc.ArgumentError, match=r"The nearest are: `s1\.b1`"):
        hc.fx.feature_extractor(regnet, ["s1.b"])


@pytest.fixture
def gpt2():
    return GPT2LMHeadModel(GPT2Config(n_layer=3, n_head=2, n_embd=16)).to(DEVICE).eval()


def test_gpt2_is_one_node(gpt2):
    with pytest.warns(UserWarning, match="is one node"):
        traced = hc.fx.symbolic_trace(gpt2)
    tokens = torch.randint(100, (2, 4), device=DEVICE)
    assert_same(traced(input_ids=tokens).logits, gpt2(tokens).logits)


def test_gpt2_features(gpt2):
    model = gpt2
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        create_feature_extractor(copy.deepcopy(model), ["transformer.h.0.mlp"])
    names = {"transformer.drop": "embedded", "transformer.h.1": "block", "transformer.ln_f": "final"}
    twin, example = copy.deepcopy(model), torch.randint(100, (1, 4), device=DEVICE)
    extractor = hc.fx.feature_extractor(model, names, example_args=(example,))
    assert list(extractor.state_dict()) == list(model.state_dict())
    for mode, shape in [(False, (1, 4)), (False, (3, 7)), (True, (2, 5))]:
        tokens = torch.randint(100, shape, device=DEVICE)
        torch.manual_seed(1)
        features = extractor.train(mode)(tokens)
        torch.manual_seed(1)
        hidden = twin.train(mode)(tokens, output_hidden_states=True).hidden_states
        assert_same(features, {"embedded": hidden[0], "block": hidden[2], "final": hidden[3]})
