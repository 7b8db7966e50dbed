"""Greedy decoding with transformers' `StaticCache` in one `while_loop`, against `generate` and the Python loop."""

import copy

import pytest
import torch
from harness import DEVICE, TARGETS, lowerings, prepare, sync
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from examples.decode import __main__ as example
from examples.decode.model import CHECKPOINT, GreedyDecoder, generate

LIMIT = 12


def python_loop(decoder, prompt):
    """With no cache at all: each step reads the whole text again."""
    text, done = prompt, torch.zeros(len(prompt), dtype=torch.bool)
    while text.shape[1] < prompt.shape[1] + decoder.max_new_tokens and not done.all():
        token = decoder.model(text, use_cache=False).logits[:, -1].argmax(-1).masked_fill(done, decoder.end_token)
        text, done = torch.cat([text, token[:, None]], 1), token == decoder.end_token
    return text[:, prompt.shape[1] :]


@torch.no_grad()
def decode(decoder, prompts, target):
    """Holds one prepared function against both references on each prompt. Returns the numbers of new tokens."""
    ours, counts = copy.deepcopy(decoder).to(DEVICE), []
    with lowerings() as seen:
        function, _ = prepare(ours, (prompts[0].to(DEVICE),), target)
        for prompt in prompts:
            tokens, count = function(prompt.to(DEVICE))
            sync()
            tokens, count = tokens.cpu(), int(count)
            assert tokens[:, :count].tolist() == generate(decoder, prompt).tolist()
            assert tokens[:, :count].tolist() == python_loop(decoder, prompt).tolist()
            assert (tokens[:, count:] == decoder.end_token).all()
            counts.append(count)

    assert {lowering.call.label for lowering in seen} == (set() if target == "eager" else {"while_loop"})
    for lowering in seen:
        # The predicate and three carries, and then each layer's keys, values and length.
        assert lowering.record.carries == 4 + 3 * decoder.model.config.n_layer
    return counts


@pytest.mark.parametrize("target", TARGETS)
def test_rows_that_end_at_different_steps(target):
    # Large untied weights, or a random model would repeat one token.
    sizes = {"vocab_size": 32, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.5, tie_word_embeddings=False, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).double().eval()
    candidates = torch.randint(1, 32, (256, 4))
    free = generate(GreedyDecoder(model, 0, LIMIT), candidates)
    end = int(free[:, 0].mode().values)
    decoder = GreedyDecoder(model, end, LIMIT)
    lengths = (generate(decoder, candidates) != end).sum(1) + 1
    at_once, midway, never = (
        candidates[wanted] for wanted in (lengths == 1, (lengths > 3) & (lengths < LIMIT), lengths > LIMIT)
    )
    pairs = [(at_once[0], midway[0]), (at_once[0], at_once[1]), (never[0], midway[0])]

    counts = decode(decoder, [torch.stack(pair) for pair in pairs], target)
    assert 3 < counts[0] < LIMIT
    assert counts[1:] == [1, LIMIT]


@pytest.mark.parametrize("target", TARGETS)
def test_pretrained_distilgpt2(target):
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    decoder = GreedyDecoder(AutoModelForCausalLM.from_pretrained(CHECKPOINT).eval(), tokenizer.eos_token_id, LIMIT)
    # Five tokens each, so that one graph serves both. The model ends the first text and not the second.
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in (example.PROMPT, "We will update this story")]

    ended, endless = decode(decoder, prompts, target)
    assert 1 < ended < endless == LIMIT


def test_pretrained_example_reports_a_match_and_a_mismatch(monkeypatch, capsys):
    arguments = ["--targets", "lowered", "--max-new-tokens", "4"]
    assert example.main(arguments) == 0
    assert "MISMATCH" not in capsys.readouterr().out

    monkeypatch.setattr(example, "generate", lambda *args: generate(*args) + 1)
    assert example.main(arguments) == 1
    assert "MISMATCH" in capsys.readouterr().out
