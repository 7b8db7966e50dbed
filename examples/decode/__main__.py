"""Decode with distilgpt2 in one compiled loop, and compare the tokens with those of `generate`."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hopcompat as hc
from examples.decode.model import CHECKPOINT, Decoder

PROMPTS = ("This article was originally published", "We will")
Function = Callable[[Tensor, Tensor], Tensor]


def through_onnx(decoder: Decoder, path: str) -> Function:
    """Writes the file, for any batch size and prompt length, and opens it in ONNX Runtime."""
    import onnxruntime

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    example = torch.zeros(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.long)
    hc.onnx.export(hc.roll(decoder, strict=True), example, path, dynamic_shapes=[sizes, sizes])
    session = onnxruntime.InferenceSession(path)
    return lambda ids, mask: torch.from_numpy(session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0])


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.decode", description=__doc__)
    parser.add_argument("--prompt", nargs="+", default=PROMPTS, help="one or more texts")
    parser.add_argument("--max-new-tokens", type=int, default=32, metavar="N", help="default: %(default)s")
    parser.add_argument("--model", default=CHECKPOINT, help="a name on the hub, or a folder. Default: %(default)s")
    parser.add_argument("--onnx", metavar="FILE", help="also write this file, and run it in ONNX Runtime")
    options = parser.parse_args(argv)
    if not all(options.prompt) or options.max_new_tokens < 1:
        parser.error("--prompt must not be empty, and --max-new-tokens must be at least 1.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"Cannot load {options.model}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(list(options.prompt), padding=True, return_tensors="pt")
    ids, mask = batch.input_ids, batch.attention_mask
    if ids.shape[1] + options.max_new_tokens > (limit := model.config.max_position_embeddings):
        parser.error(f"{ids.shape[1]} tokens of prompt and {options.max_new_tokens} new ones exceed {limit}.")

    decoder = Decoder(model, tokenizer.eos_token_id, options.max_new_tokens).eval()
    expected = decoder.reference(ids, mask)
    print(*map(repr, tokenizer.batch_decode(expected, skip_special_tokens=True)), sep="\n", flush=True)
    functions: dict[str, Function] = {
        "generate": decoder.reference,
        "compile": hc.compile(hc.roll(decoder, strict=True)),
    }
    if options.onnx:
        functions["onnx"] = through_onnx(decoder, options.onnx)
    status = 0
    for name, function in functions.items():
        function(ids, mask)  # The first call compiles.
        start = time.perf_counter()
        is_same = torch.equal(function(ids, mask), expected)
        print(f"{name:9} {'match' if is_same else 'MISMATCH':9} {time.perf_counter() - start:.2f} s", flush=True)
        status |= not is_same
    return status


if __name__ == "__main__":
    sys.exit(main())
