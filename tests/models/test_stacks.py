"""The layers of real transformers in `scan_layers`, unedited, against the library's own forward pass."""

import copy

import pytest
import timm
import torch
import transformers
from harness import DEVICE, Fn, assert_same, compare, compiled_runs, gradients, loss, lowerings, prepare, reference
from torch import nn
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

import hopcompat as hc

full = pytest.mark.full
TARGETS = ["lowered", "tuned", "export"]
SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def language_model(family, depth=4, **options):
    config = getattr(transformers, f"{family}Config")(**SMALL, **HEADS, num_hidden_layers=depth, **options)
    config.initializer_range = 0.2
    return transformers.AutoModel.from_config(config).train()


def decode(m, ids, cache=None):
    """The library's forward pass, with `scan_layers` for its loop."""
    model, x = m.model, m.model.embed_tokens(ids)
    positions = (torch.arange(ids.shape[1], device=ids.device) + (0 if cache is None else cache.get_seq_length()))[None]
    given = model.config, x, None, cache
    arguments = {"position_embeddings": model.rotary_emb(x, positions), "cache": cache}
    masks = {"full_attention": create_causal_mask(*given, position_ids=positions)}
    if not hasattr(m, "masked"):
        return model.norm(m.ops.scan_layers(model.layers, x, attention_mask=masks["full_attention"], **arguments))
    masks["sliding_attention"] = create_sliding_window_causal_mask(*given, position_ids=positions)
    return model.norm(m.ops.scan_layers(m.masked, x, masks, **arguments))


class Masked(nn.Module):
    """Gemma's own loop picks each layer's mask like this."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, masks, **arguments):
        return self.layer(x, attention_mask=masks[self.layer.self_attn.layer_type], **arguments)


def trips(seen):
    return [lowering.call.length for lowering in seen]


def check(model, ids, target):
    model.to(DEVICE)
    assert_same(reference(model)(ids.to(DEVICE)), model.model(ids.to(DEVICE), use_cache=False).last_hidden_state)
    return trips(compare(model.cpu(), (ids,), target, grad=target != "export", calls=1 + (target == "tuned")))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", ["Llama", "Qwen3", pytest.param("Qwen2", marks=full)])
def test_decoder_layers_train_in_one_loop(family, target):
    assert check(Fn(decode, model=language_model(family)), torch.randint(32, (2, 5)), target) == [4]


@full
def test_with_the_library_s_gradient_checkpointing_and_eager_attention():
    model = language_model("Llama", attn_implementation="eager")
    model.activation_checkpointing_enable()
    assert check(Fn(decode, model=model), torch.randint(32, (2, 5)), "lowered") == [4]


@pytest.mark.parametrize("target", ["lowered", *(pytest.param(target, marks=full) for target in TARGETS[1:])])
def test_gemma_s_alternating_layers_are_one_loop(target):
    model = language_model("Gemma2", sliding_window=2)
    assert model.config.layer_types == ["sliding_attention", "full_attention"] * 2
    found = check(
        Fn(decode, model=model, masked=nn.ModuleList(map(Masked, model.layers))), torch.randint(32, (2, 5)), target
    )
    assert found in ([2], [4])  # Without a mask for the global layers, their attention is another call.


CACHES = {
    "static": lambda config: transformers.StaticCache(config, max_cache_len=8),
    "growing": lambda config: transformers.DynamicCache(config=config),
    "empty": lambda config: transformers.DynamicCache(),
}
QUICK = {("Llama", "static", "lowered"), ("Llama", "static", "tuned"), ("Llama", "growing", "lowered")}
CACHED = [(family, kind, target) for family in ("Llama", "Gemma2") for kind in CACHES for target in TARGETS]


@pytest.mark.parametrize(
    ("family", "kind", "target"), [pytest.param(*case, marks=() if case in QUICK else full) for case in CACHED]
)
def test_a_prompt_and_then_single_tokens_fill_the_cache(family, kind, target):
    def generate(m, ids):
        cache = CACHES[kind](m.model.config)
        run = (lambda part: m.model(part, cache=cache)[0]) if m.plain else (lambda part: decode(m, part, cache))
        outputs = [run(part) for part in ids.split([3, 1, 1], 1)]
        return outputs, [(layer.keys, layer.values) for layer in cache.layers]

    model = language_model(family, **({"sliding_window": 6} if family == "Gemma2" else {})).eval()
    members = {"masked": nn.ModuleList(map(Masked, model.layers))} if family == "Gemma2" else {}
    seen = compare(Fn(generate, model=model, **members), (torch.randint(32, (2, 5)),), target, calls=1)
    assert set(trips(seen)) <= ({4} if family == "Llama" else {2, 4})


def vision_transformer():
    options = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 4, "num_heads": 2, "num_classes": 3}
    vit = timm.models.VisionTransformer(**options, drop_path_rate=0.6)
    for parameter in vit.blocks.parameters():
        nn.init.normal_(parameter, std=0.3)
    return Fn(lambda m, x: m.ops.scan_layers(m.blocks, x), blocks=vit.blocks)


@pytest.mark.parametrize("target", TARGETS)
def test_a_vit_with_drop_path_in_eval_mode(target):
    seen = compare(vision_transformer().eval(), (torch.randn(2, 5, 16),), target, grad=target != "export", calls=1)
    assert trips(seen) == [4]


class Replayed(nn.Module):
    """Drop-path with the given factor for each sample."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        return x * self.factors[:, None, None]


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_vit_with_drop_path_trains(target):
    """The draws are not the Python loop's, so hooks note them, and the Python loop is given the same."""
    model, x = vision_transformer().train().to(DEVICE), torch.randn(400, 2, 16, device=DEVICE)
    twin, factors = reference(model), {}
    paths = {name: module for name, module in model.named_modules() if isinstance(module, timm.layers.DropPath)}
    for name, path in paths.items():
        path.register_forward_hook(lambda _, x, y, name=name: factors.update({name: (y / x[0]).detach()[:, 0, 0]}))
    with lowerings() as seen, compiled_runs() as ran:
        actual = prepare(model, (x,), target)[0](x)
    assert trips(seen) == [1, 3] and bool(ran) == (target == "tuned")
    for name, path in paths.items():
        kept = factors[name] != 0
        assert abs(kept.float().mean() - (1 - path.drop_prob)) < 0.1
        twin.set_submodule(name, Replayed(kept / (1 - path.drop_prob)))
    expected = twin(x)
    for result in (actual, expected):
        (loss(result) / len(x)).backward()
    assert_same((actual, gradients(model, ())), (expected, gradients(twin, ())))


def test_a_vit_with_drop_path_exports_rolled_in_train_mode():
    model, x = vision_transformer().train().to(DEVICE), torch.randn(1, 2, 16, device=DEVICE).expand(4000, 2, 16)
    with lowerings() as seen, torch.no_grad():
        actual, expected = hc.export(copy.deepcopy(model), (x,)).module()(x), reference(model)(x)
    assert trips(seen) == [1, 3]
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * expected.std(0) * (2 / len(x)) ** 0.5).all()
    assert (actual.std(0) / expected.std(0) - 1).abs().max() < 0.15
