"""Small random models of transformers, and the loops that people write around them."""

import torch
import transformers as tf

from examples.decode.model import Decoder

VOCABULARY, PAD, START = 40, 0, 1
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": 2}
# Large untied weights, or a random model would repeat one token.
_LIVELY = {"initializer_range": 0.4, "tie_word_embeddings": False}
_LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 256, **_TOKENS, **_LIVELY}
_SEQUENCES = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
_SEQUENCES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.4, **_TOKENS}
_SEQUENCES |= {"decoder_start_token_id": START, "tie_word_embeddings": False}

CONFIGS = {
    "gpt2": lambda: tf.GPT2Config(n_positions=256, n_embd=16, n_layer=2, n_head=2, **_TOKENS, **_LIVELY),
    "llama": lambda: tf.LlamaConfig(**_LLAMA),
    "t5": lambda: tf.T5Config(
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=START,
        initializer_factor=3.0,
        **_TOKENS,
    ),
    "whisper": lambda: tf.WhisperConfig(
        num_mel_bins=4, max_source_positions=6, max_target_positions=256, begin_suppress_tokens=None, **_SEQUENCES
    ),
    "mistral": lambda: tf.MistralConfig(sliding_window=16, **_LLAMA),
    "gemma2": lambda: tf.Gemma2Config(sliding_window=16, head_dim=4, **_LLAMA),
    "qwen3": lambda: tf.Qwen3Config(head_dim=4, **_LLAMA),
    "phi": lambda: tf.PhiConfig(**_LLAMA),
    "neox": lambda: tf.GPTNeoXConfig(rotary_pct=0.5, **_LLAMA),
    "opt": lambda: tf.OPTConfig(ffn_dim=24, init_std=0.4, **_LLAMA),
    "bloom": lambda: tf.BloomConfig(hidden_size=16, n_layer=2, n_head=2, **_TOKENS, **_LIVELY),
    "falcon": lambda: tf.FalconConfig(**_LLAMA),
    "gptj": lambda: tf.GPTJConfig(n_embd=16, n_layer=2, n_head=2, rotary_dim=4, **_TOKENS, **_LIVELY),
    "bart": lambda: tf.BartConfig(forced_eos_token_id=None, **_SEQUENCES),
}


def small(name):
    config = CONFIGS[name]()
    kinds = {"whisper": tf.AutoModelForSpeechSeq2Seq}
    kind = kinds.get(name, tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM)
    return kind.from_config(config).eval()


class Conditional(Decoder):
    """For a model with an encoder."""

    def forward(self, source, mask):
        encoded = self.model.get_encoder()(source, attention_mask=mask)
        ids = torch.full_like(mask[:, :1], self.model.config.decoder_start_token_id)
        past, new, done = None, ids, torch.zeros_like(ids, dtype=torch.bool)
        for _ in range(self.limit):
            out = self.model(encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=new, past_key_values=past)
            past, new = out.past_key_values, self.choose(out.logits[:, -1]).masked_fill(done, self.end)
            ids = torch.cat([ids, new], 1)
            done = done | (new == self.end)
            if done.all():
                break
        return ids

    def reference(self, source, mask):
        """Whisper's own `generate` adds rules for speech, and drops the first token."""
        options = {"max_new_tokens": self.limit, "eos_token_id": self.end, "pad_token_id": self.end}
        return tf.GenerationMixin.generate(self.model, source, attention_mask=mask, **options)


def decoder(name, end, limit):
    model = small(name)
    return (Conditional if model.config.is_encoder_decoder else Decoder)(model, end, limit).eval()


def batch(model, length, rows=3):
    """Each row has one more padding token than the one before it."""
    if model.config.model_type == "whisper":
        return torch.randn(rows, 4, 12, dtype=model.dtype), torch.ones(rows, 12, dtype=torch.long)
    mask = (torch.arange(length) >= torch.arange(rows)[:, None].clamp(max=length - 1)).long()
    mask = mask.flip(1) if model.config.is_encoder_decoder else mask
    return torch.randint(3, VOCABULARY, (rows, length)) * mask, mask


def sampling(logits, temperature=0.7, top_k=6, top_p=0.8):
    logits = logits / temperature
    logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    ordered, order = logits.sort(descending=True)
    probabilities = ordered.softmax(-1)
    probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return order.gather(1, torch.multinomial(probabilities, 1))


def beam_search(model, ids, beams, limit):
    """For one prompt. The best text comes first."""
    ids = ids.expand(beams, -1)
    past, new = None, ids
    scores = torch.zeros(beams, dtype=model.dtype).masked_fill(torch.arange(beams) > 0, -torch.inf)
    for _ in range(limit):
        out = model(new, past_key_values=past)
        totals = scores[:, None] + out.logits[:, -1].log_softmax(-1)
        scores, best = totals.flatten().topk(beams)
        parents, new = best // totals.shape[1], (best % totals.shape[1])[:, None]
        past = out.past_key_values
        past.reorder_cache(parents)
        ids = torch.cat([ids[parents], new], 1)
    return ids
