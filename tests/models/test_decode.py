"""The usual decode loop around transformers' models, with their growing caches, against `generate`."""

import functools

import onnxruntime
import pytest
import torch
import transformers as tf
from decoders import CONFIGS, VOCABULARY, Conditional, batch, beam_search, decoder, sampling, small
from harness import DEVICE, compiled_runs, lowerings, to

import hopcompat as hc
from examples.decode import __main__ as example
from examples.decode.model import CHECKPOINT, Decoder

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated:FutureWarning")
LIMIT, FOUR = 12, ["gpt2", "llama", "t5", "whisper"]
DYNAMIC = torch.export.Dim.DYNAMIC


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def ending_early(name):
    """A decoder, and a batch whose rows all end before the limit, at different steps."""
    model = decoder(name, VOCABULARY, LIMIT)
    candidates = [torch.cat(column) for column in zip(*[batch(model.model, 5, rows=4) for _ in range(20)])]
    new = model.reference(*candidates)[:, -LIMIT:]
    steps = {token: (new != token).cumprod(1).sum(1) for token in range(3, VOCABULARY)}
    model.end = max(steps, key=lambda token: len(steps[token][steps[token] < LIMIT - 1].unique()))
    rows = [int((steps[model.end] == step).nonzero()[0]) for step in steps[model.end].unique() if step < LIMIT - 1]
    assert len(rows) >= 2
    return model, tuple(tensor[[rows[0], rows[len(rows) // 2], rows[-1]]] for tensor in candidates)


def in_onnx_runtime(model, args, path, dynamic):
    made = hc.onnx.export(hc.roll(model, strict=True), args, path, dynamic_shapes=dynamic)
    session = onnxruntime.InferenceSession(path)
    return lambda *args: torch.from_numpy(session.run(None, {n: a.numpy() for n, a in zip(made.inputs, args)})[0])


def loops(seen):
    return [lowering.call.label for lowering in seen if lowering.call.repeats]


@pytest.mark.parametrize("name", [*FOUR, *(pytest.param(name, marks=full) for name in CONFIGS if name not in FOUR)])
def test_compiled_for_any_prompt_length(name):
    model, first = ending_early(name)
    calls = [first, *(batch(model.model, length) for length in (9, 3, 14))]
    expected = [model.reference(*args).tolist() for args in calls]
    function = hc.compile(hc.roll(model.to(DEVICE), strict=True))
    with lowerings() as seen, compiled_runs() as ran:
        assert [function(*to(args, DEVICE)).tolist() for args in calls] == expected
    assert len(expected[0][0]) < LIMIT + (1 if model.model.config.is_encoder_decoder else 5)
    assert ran and set(loops(seen)) == {"while_loop"}
    # The length of an encoder's output gets its symbol once it has varied.
    assert len(loops(seen)) <= (3 if name in ("t5", "bart") else 1)


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=full) for name in ("gpt2", "t5", "whisper"))])
def test_one_onnx_file_for_any_prompt_length(name, tmp_path):
    model, first = ending_early(name)
    sizes = {0: DYNAMIC} if name == "whisper" else {0: DYNAMIC, 1: DYNAMIC}
    function = in_onnx_runtime(model, first, tmp_path / "model.onnx", [sizes, sizes])
    for args in first, batch(model.model, 9, rows=2), batch(model.model, 2, rows=4):
        assert function(*args).tolist() == model.reference(*args).tolist()


def test_temperature_top_k_and_top_p_give_the_distribution_of_generate():
    """It compares the third new token, which the compiled loop has drawn after one of its own."""
    model, rows = decoder("gpt2", VOCABULARY, 4), 6000
    model.choose = sampling
    ids, mask = (tensor[:1].repeat(rows, 1) for tensor in batch(model.model, 3))
    options = {"temperature": 0.7, "top_k": 6, "top_p": 0.8, "max_new_tokens": 4, "eos_token_id": VOCABULARY}

    def shares(tokens):
        return tokens[:, -2].bincount(minlength=VOCABULARY) / rows

    theirs = shares(model.model.generate(ids, attention_mask=mask, do_sample=True, **options))
    hotter = shares(model.model.generate(ids, attention_mask=mask, do_sample=True, **options | {"temperature": 1.2}))
    with compiled_runs() as ran:
        ours = shares(hc.compile(hc.roll(model.to(DEVICE), strict=True))(*to((ids, mask), DEVICE)).cpu())
    assert ran and (ours - theirs).abs().sum() < 0.09 < (hotter - theirs).abs().sum()


def test_a_beam_search_that_reorders_the_cache():
    model = small("llama")
    function = hc.compile(hc.roll(beam_search, strict=True))
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": LIMIT, "eos_token_id": None}
    with lowerings() as seen:
        for length in 4, 7:
            ids, mask = batch(model, length, rows=1)
            expected = model.generate(ids, attention_mask=mask, **options)
            assert function(model, ids, 3, LIMIT).tolist() == expected.tolist()
    assert loops(seen) == ["scan"]


@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(name, marks=full) for name in ("llama", "t5"))])
def test_generate_itself_rolls(name):
    model, (ids, mask) = ending_early(name)
    options = {"attention_mask": mask, "max_new_tokens": LIMIT, "eos_token_id": model.end}
    with lowerings() as seen:
        tokens = hc.compile(hc.roll(model.model).generate)(ids, **options)
    assert tokens.tolist() == model.model.generate(ids, **options).tolist()
    assert "while_loop" in loops(seen)


def test_a_static_cache_needs_no_program_for_each_length():
    model, loop = small("gpt2"), hc.compile(hc.fori_loop)

    def last_token(ids):
        cache = tf.StaticCache(model.config, max_cache_len=ids.shape[1] + 8)
        mask = torch.ones(2, ids.shape[1] + 8, dtype=torch.long)

        def predict(_, new):
            return model(new, past_key_values=cache, attention_mask=mask).logits[:, -1:].argmax(-1)

        return loop(0, 7, predict, predict(None, ids))

    with lowerings() as seen:
        for ids in (torch.randint(3, VOCABULARY, (2, length)) for length in (3, 5, 9, 14)):
            expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, eos_token_id=None)
            assert last_token(ids).tolist() == expected[:, -1:].tolist()
    assert loops(seen) == ["fori_loop"] * 2


def pretrained(checkpoint):
    """A decoder, and two padded batches of different sizes."""
    if "whisper" in checkpoint:
        model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(checkpoint)
        # Its rules for speech are no part of the loop.
        model.generation_config.update(suppress_tokens=None, begin_suppress_tokens=None, forced_decoder_ids=None)
        tones = [(torch.arange(8000 * n) * 0.05 * n).sin().numpy() for n in (1, 3, 2)]
        read = functools.partial(tf.AutoFeatureExtractor.from_pretrained(checkpoint), sampling_rate=16000)
        batches = [read(part, return_attention_mask=True, return_tensors="pt") for part in (tones[:2], tones)]
        calls = [(one.input_features, one.attention_mask.long()) for one in batches]
        return Conditional(model, model.config.eos_token_id, LIMIT).eval(), calls
    is_causal = checkpoint == CHECKPOINT
    tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint, padding_side="left" if is_causal else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house is small.", *example.PROMPTS, "summarize: It rains all day long."]
    calls = [tokenizer(part, padding=True, return_tensors="pt") for part in (texts[:2], texts[1:])]
    model = (tf.AutoModelForCausalLM if is_causal else tf.AutoModelForSeq2SeqLM).from_pretrained(checkpoint)
    model = (Decoder if is_causal else Conditional)(model, tokenizer.eos_token_id, LIMIT).eval()
    return model, [(call.input_ids, call.attention_mask) for call in calls]


@full
@pytest.mark.parametrize("checkpoint", [CHECKPOINT, "google-t5/t5-small", "openai/whisper-tiny"])
def test_pretrained(checkpoint, tmp_path):
    model, calls = pretrained(checkpoint)
    sizes = {0: DYNAMIC} if "whisper" in checkpoint else {0: DYNAMIC, 1: DYNAMIC}
    compiled = hc.compile(hc.roll(model, strict=True))
    for function in compiled, in_onnx_runtime(model, calls[0], tmp_path / "model.onnx", [sizes, sizes]):
        for args in calls:
            assert function(*args).tolist() == model.reference(*args).tolist()


@pytest.mark.parametrize("with_onnx", [False, pytest.param(True, marks=full)])
def test_the_example_reports_a_match_and_a_mismatch(with_onnx, monkeypatch, capsys, tmp_path):
    arguments = ["--max-new-tokens", "4", *["--onnx", str(tmp_path / "decoder.onnx")] * with_onnx]
    assert example.main(arguments) == 0
    assert capsys.readouterr().out.count(" match ") == 2 + with_onnx

    monkeypatch.setattr(example.hc, "compile", lambda decoder: lambda *args: decoder(*args) + 1)
    assert example.main(arguments[:2]) == 1
    assert "MISMATCH" in capsys.readouterr().out
