"""Decode greedily with distilgpt2 in one while_loop, and compare the tokens with those of `generate`."""

import argparse
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hopcompat as hc
from examples.decode.model import CHECKPOINT, GreedyDecoder, generate

TARGETS = ("lowered", "compile", "export")
PROMPT = "This article was originally published"


def prepare(decoder: GreedyDecoder, prompt: Tensor, target: str) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    if target == "compile":
        return torch.compile(decoder, fullgraph=True)
    if target == "export":
        return torch.export.export(decoder, (prompt,)).module()
    return hc.lowered()(decoder)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.decode", description=__doc__)
    parser.add_argument("--prompt", default=PROMPT, help="default: %(default)r")
    parser.add_argument("--max-new-tokens", type=int, default=32, metavar="N", help="default: %(default)s")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS, help="default: all")
    parser.add_argument("--model", default=CHECKPOINT, help="a name on the hub, or a folder. Default: %(default)s")
    options = parser.parse_args(argv)
    if not options.prompt or options.max_new_tokens < 1:
        parser.error("--prompt must not be empty, and --max-new-tokens must be at least 1.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    except (OSError, ValueError) as error:
        parser.error(f"Cannot load {options.model}: {error}")
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    if prompt.shape[1] + options.max_new_tokens > (limit := model.config.max_position_embeddings):
        parser.error(f"{prompt.shape[1]} tokens of prompt and {options.max_new_tokens} new ones exceed {limit}.")

    def show(name: str, tokens: Tensor, verdict: str) -> None:
        print(f"{name:9} {verdict:9} {tokens.shape[1]:3} tokens  {tokenizer.decode(tokens[0])!r}", flush=True)

    decoder = GreedyDecoder(model, tokenizer.eos_token_id, options.max_new_tokens)
    print(f"Prompt: {options.prompt!r}, at most {options.max_new_tokens} new tokens")
    expected = generate(decoder, prompt)
    show("generate", expected, "reference")
    status = 0
    for target in options.targets:
        with torch.no_grad():
            tokens, count = prepare(decoder, prompt, target)(prompt)
        same = torch.equal(tokens[:, :count], expected)
        show(target, tokens[:, :count], "match" if same else "MISMATCH")
        status |= not same
    return status


if __name__ == "__main__":
    sys.exit(main())
