"""The usual decode loop around an unedited transformers model. It is plain Python, and its cache grows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

CHECKPOINT = "distilbert/distilgpt2"


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


class Decoder(nn.Module):
    """Continues prompts, padded on the left, until each has reached the token `end`, or for `limit` tokens."""

    def __init__(
        self, model: PreTrainedModel, end: int, limit: int, choose: Callable[[Tensor], Tensor] = greedy
    ) -> None:
        super().__init__()
        self.model, self.end, self.limit, self.choose = model, end, limit, choose

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        past, new, done = None, ids, torch.zeros_like(ids[:, :1], dtype=torch.bool)
        for _ in range(self.limit):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
            out = self.model(new, attention_mask=mask, position_ids=positions, past_key_values=past)
            past, new = out.past_key_values, self.choose(out.logits[:, -1]).masked_fill(done, self.end)
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
            done = done | (new == self.end)
            if done.all():
                break
        return ids

    def reference(self, ids: Tensor, mask: Tensor) -> Tensor:
        """What transformers' own `generate` gives."""
        ends = {"eos_token_id": self.end, "pad_token_id": self.end}
        return self.model.generate(ids, attention_mask=mask, max_new_tokens=self.limit, do_sample=False, **ends)
