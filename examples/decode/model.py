"""Greedy decoding of an unedited transformers model in one `while_loop`."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, StaticCache

import hopcompat as hc

CHECKPOINT = "distilbert/distilgpt2"


class GreedyDecoder(nn.Module):
    """Continues `[batch, length]` prompts until every row has reached `end_token`, or for `max_new_tokens`."""

    def __init__(self, model: PreTrainedModel, end_token: int, max_new_tokens: int) -> None:
        super().__init__()
        self.model = model
        self.end_token = end_token
        self.max_new_tokens = max_new_tokens

    def forward(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """The new tokens, padded to `max_new_tokens` with the end token, and how many columns were generated."""
        batch, length = prompt.shape
        cache = StaticCache(self.model.config, max_cache_len=length + self.max_new_tokens)

        def predict(ids: Tensor) -> Tensor:
            # The cache goes by position, because releases of transformers differ in the keyword.
            return self.model(ids, cache, use_cache=True).logits[:, -1].argmax(-1)

        def unfinished(count: Tensor, last: Tensor, tokens: Tensor) -> Tensor:
            return (count < self.max_new_tokens) & (last != self.end_token).any()

        def body(count: Tensor, last: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # The model writes to the cache. hopcompat finds those writes and carries the cache's tensors.
            last = torch.where(last == self.end_token, last, predict(last[:, None]))
            tokens[:, count] = last
            return count + 1, last, tokens

        first = predict(prompt)
        tokens = prompt.new_full((batch, self.max_new_tokens), self.end_token)
        tokens[:, 0] = first
        count, _, tokens = hc.while_loop(unfinished, body, (1, first, tokens))
        return tokens, count


def generate(decoder: GreedyDecoder, prompt: Tensor) -> Tensor:
    """The reference: the new tokens that transformers' own `generate` gives."""
    tokens = decoder.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=decoder.max_new_tokens,
        eos_token_id=decoder.end_token,
        pad_token_id=decoder.end_token,
    )
    return tokens[:, prompt.shape[1] :]
