"""`search` with inputs other than token ids, against uncached passes over the same inputs."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, score, search
from tests import oracles
from tests.hf.architectures import AHEAD, ROTARY, SMALL, architecture
from tests.hf.models import MIXED, PROMPT, subject
from tests.oracles import assert_hits, refused

pytestmark = pytest.mark.engine

TRIE, IMAGE = Trie.from_sequences(MIXED), 120
COMMANDS = ["lights on", "lights off", "stop", "play some music"]


def expected(model, name, start, items=MIXED, eos=(2,), **inputs):
    """The plain search's hits, where the input `name` is `start` and then the item."""

    @torch.no_grad()
    def logprobs(prefix):
        ids = torch.tensor([[*start, *prefix]])
        own = {
            key: value.expand_as(ids) if "token_type" in key else value
            for key, value in inputs.items()
        }
        return model(**{name: ids}, **own).logits[0, -1].log_softmax(0).numpy()

    return oracles.beam_search(items, logprobs, eos, 2)


@cache
def whisper():
    name = "openai/whisper-tiny"
    processor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    audio = [np.sin(np.arange(length) / pitch) for length, pitch in ((9000, 5), (20_000, 20))]
    inputs = processor(audio, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    return model, transformers.WhisperTokenizer.from_pretrained(name), inputs


@pytest.mark.parametrize("how", ["language", "decoder_input_ids"])
def test_whisper_ranks_commands(how, caplog):
    caplog.set_level("INFO", "gen_plugins.hf")
    model, tokenizer, inputs = whisper()
    names = ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    start, trie = tokenizer.convert_tokens_to_ids(names), Trie.from_strings(COMMANDS, tokenizer)
    given = {"language": "de", "task": "transcribe"} if how == "language" else {how: [start] * 2}
    found = search(model, trie, **inputs, **given, num_beams=2)
    assert "tree path" in caplog.text
    items = [tokenizer.encode(text, add_special_tokens=False) for text in COMMANDS]
    for hits, features in zip(found, inputs.input_features, strict=True):
        with torch.no_grad():
            encoded = {"encoder_outputs": model.get_encoder()(features[None])}
        right = expected(
            model, "decoder_input_ids", start, items, [tokenizer.eos_token_id], **encoded
        )
        assert_hits(hits, right, 2e-3)


def test_audio_that_whisper_would_cut_or_repeat_is_refused():
    options = {"num_beams": 2, "num_return_sequences": 2, "language": "en"}
    with refused("repeats the audio"):
        features = whisper()[2].input_features[:1]
        whisper()[0].generate(features, custom_generate=TrieBeamSearch(TRIE), **options)
    with refused("3,001 frames"):
        search(whisper()[0], TRIE, input_features=torch.zeros(1, 80, 3001))


@cache
def llava():
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "image_size": 8}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, num_attention_heads=2, patch_size=4),
        text_config=transformers.LlamaConfig(**SMALL | ROTARY),
        image_token_index=IMAGE,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    for weight in model.model.multi_modal_projector.parameters():
        weight.data.normal_()
    return model


@pytest.mark.parametrize("counts", [(1, 1, 1), (2, 1, 1), (2, 0, 1)])
def test_items_for_images(counts, caplog):
    caplog.set_level("INFO", "gen_plugins.hf")
    model, images = llava(), torch.randn(sum(counts), 3, 8, 8)
    prompts = [[IMAGE] * 4 * count + PROMPT[: 2 + n] for n, count in enumerate(counts)]
    found = search(model, TRIE, prompts, pixel_values=images, num_beams=2, batch_size=2)
    assert AHEAD in caplog.text
    for hits, prompt, own in zip(found, prompts, images.split(counts), strict=True):
        right = expected(model, "input_ids", prompt, pixel_values=own if len(own) else None)
        assert_hits(hits, right, 1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_generate_takes_images_too(side):
    model, images = llava(), torch.randn(2, 3, 8, 8)
    inputs = architecture("rotary").pad([[IMAGE] * 4 + PROMPT, [IMAGE] * 4 + [9]], side)
    found = search(model, TRIE, **inputs, pixel_values=images, num_beams=2)
    options = {"num_beams": 2, "max_new_tokens": 5, "return_dict_in_generate": True}
    method = TrieBeamSearch(TRIE)
    out = model.generate(**inputs, pixel_values=images, custom_generate=method, **options)
    assert out.sequences_scores.tolist() == pytest.approx([h[0].score for h in found], abs=1e-4)


def test_different_images_draw_independently():
    trie = Trie.from_sequences([[n] for n in range(10, 110)])
    options = {"num_beams": 1, "do_sample": True, "temperature": 1e6, "seed": 1}
    found = search(
        llava(), trie, [[IMAGE] * 4] * 9, pixel_values=torch.randn(9, 3, 8, 8), **options
    )
    assert len({hits[0].items[0] for hits in found}) > 5


def test_embeddings_and_token_types_follow_their_prompts():
    it, prompts = architecture("learned positions"), [[20, 21], PROMPT]
    ids, mask = it.pad(prompts, "right").values()
    embeds = it.model.get_input_embeddings()(ids)
    types = torch.tensor([[3, 3, 0, 0], [4, 4, 4, 4]])
    found = search(it.model, TRIE, inputs_embeds=embeds, attention_mask=mask, num_beams=2)
    typed = search(it.model, TRIE, ids, attention_mask=mask, token_type_ids=types, num_beams=2)
    for n, prompt in enumerate(prompts):
        assert_hits(found[n], expected(it.model, "input_ids", prompt), 1e-4)
        own = {"token_type_ids": types[n : n + 1, :1]}
        assert_hits(typed[n], expected(it.model, "input_ids", prompt, **own), 1e-4)


def test_a_decoder_s_prompt_and_a_forced_bos():
    model, source = architecture("BART").model, {"input_ids": torch.tensor([PROMPT])}
    right = expected(model, "decoder_input_ids", [1, 9], **source)
    for given in {"decoder_input_ids": [[1, 9]]}, {"forced_bos_token_id": 9}:
        assert_hits(search(model, TRIE, **source, **given, num_beams=2)[0], right, 1e-4)


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_an_encoder_s_outputs_take_the_place_of_its_input(with_ids, batch_size):
    it, prompts = architecture("T5"), [[20, 21], PROMPT, [9]]
    inputs = it.pad(prompts)
    given = inputs | {"encoder_outputs": it.model.get_encoder()(**inputs), "batch_size": batch_size}
    given["input_ids"] = given["input_ids"] if with_ids else None
    for hits, prompt in zip(search(it.model, TRIE, **given, num_beams=2), prompts, strict=True):
        assert_hits(hits, oracles.beam_search(MIXED, it.logprobs(prompt), it.eos, 2), 2e-4)
    scores = score(it.model, TRIE, **given)
    torch.testing.assert_close(scores, score(it.model, TRIE, prompts), atol=2e-4, rtol=1e-4)
    assert torch.autograd.grad(scores.sum(), given["encoder_outputs"][0])[0].any()


def with_two_adapters(name):
    it = architecture.__wrapped__(name, "LoRA")
    it.model.add_adapter("other", it.model.peft_config["default"])
    it.model.eval()
    return it


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["rotary", "T5", "ALiBi"])
def test_each_prompt_gets_its_adapter(name):
    it, names = with_two_adapters(name), ["other", "__base__", "default", "other"]
    prompts, right = [PROMPT, [20, 21], PROMPT, [9]], []
    for prompt, own in zip(prompts, names, strict=True):
        it.model.set_adapter(own.replace("__base__", "default"))
        with it.model.disable_adapter() if own == "__base__" else nullcontext():
            right.append(oracles.beam_search(MIXED, it.logprobs(prompt), it.eos, 2))
    for hits, own in zip(
        search(it.model, TRIE, prompts, adapter_names=names, num_beams=2), right, strict=True
    ):
        assert_hits(hits, own, 2e-4)
    options = {"num_beams": 2, "max_new_tokens": 5, "return_dict_in_generate": True}
    options |= {"adapter_names": names, "custom_generate": TrieBeamSearch(TRIE)}
    out = it.model.generate(**it.pad(prompts, "left"), **options)
    assert out.sequences_scores.tolist() == pytest.approx([own[0][2] for own in right], abs=2e-4)
    scores = score(it.model, TRIE, prompts, adapter_names=names)
    found = [
        row[MIXED.index(list(own[0][0]))].item() for row, own in zip(scores, right, strict=True)
    ]
    assert found == pytest.approx([own[0][1] for own in right], abs=2e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_search_that_fails_leaves_no_adapter_s_hook_behind():
    model, ids = with_two_adapters("rotary").model, torch.tensor([PROMPT] * 2)
    before, bad = model(ids[:1]).logits, Trie.from_sequences([[500]])
    names = {"adapter_names": ["__base__", "other"]}
    with refused("beyond the model's vocabulary"):
        search(model, bad, ids, **names)
    with refused("beyond the model's vocabulary"):
        model.generate(ids, max_new_tokens=2, custom_generate=TrieBeamSearch(bad), **names)
    with refused("cannot honour max_time"):
        model.generate(
            ids, max_time=1.0, max_new_tokens=2, custom_generate=TrieBeamSearch(TRIE), **names
        )
    for wrong in ["other"], ["other", "third"], "other":
        with refused("adapter_names"):
            search(model, TRIE, ids, adapter_names=wrong)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert model(ids[:1]).logits.equal(before)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [PROMPT], "num_beam": 3}, "num_beam is neither an option"),
        ({"input_ids": [PROMPT], "top_k": 3}, "does not take top_k"),
        ({"input_ids": [PROMPT], "logits_processor": []}, "does not take logits_processor"),
        ({}, "needs the model's input, input_ids"),
    ],
)
def test_what_is_no_input_is_refused(inputs, message):
    with refused(message, TypeError):
        search(subject("tiny-llama").model, TRIE, **inputs)
