import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, TrieLogitsProcessor, search
from gen_plugins.hf.inputs import generation_fields
from tests.hf.models import ALL, HUB, MIXED, PROMPT, TINY, random_ids, subject
from tests.oracles import refused

pytestmark = pytest.mark.engine


def generate(model, trie, width, inputs=None, own=None, **options):
    defaults = {"num_return_sequences": width, "max_new_tokens": 6, "output_scores": True}
    return model.generate(
        **inputs or {"input_ids": torch.tensor([PROMPT])},
        num_beams=width,
        custom_generate=TrieBeamSearch(trie, **own or {}),
        return_dict_in_generate=True,
        **defaults | options,
    )


@pytest.mark.parametrize("name", ALL)
def test_returns_the_hits_of_search_in_generate_s_own_form(name):
    it, trie, prompts = subject(name), Trie.from_sequences(MIXED), [[40, 41], PROMPT]
    out = generate(it.model, trie, 4, it.pad(prompts), num_return_sequences=3, output_logits=True)
    hits = [hit for hits in search(it.model, trie, prompts, num_beams=4) for hit in hits[:3]]
    assert it.items(out.sequences) == [hit.token_ids for hit in hits]
    assert out.sequences_scores.tolist() == pytest.approx([hit.score for hit in hits], abs=1e-3)
    assert (
        "EncoderDecoder" in type(out).__name__ if it.start else "DecoderOnly" in type(out).__name__
    )
    for steps, normalize in ((out.scores, False), (out.logits, True)):
        parts = it.model.compute_transition_scores(
            out.sequences, steps, out.beam_indices, normalize
        )
        assert parts.sum(1).tolist() == pytest.approx([hit.logprob for hit in hits], abs=1e-3)
    plain = it.model.generate(
        **it.pad(prompts), num_beams=4, max_new_tokens=6, custom_generate=TrieBeamSearch(trie)
    )
    assert it.items(plain) == [hits[0].token_ids, hits[3].token_ids]


@pytest.mark.parametrize("name", TINY)
def test_spare_rows_are_padding_scored_minus_infinity(name):
    it = subject(name)
    out = generate(it.model, Trie.from_sequences([[5, 6], [7]]), 5)
    assert sorted(it.items(out.sequences[:2])) == [[5, 6], [7]]
    assert out.sequences_scores.isneginf().tolist() == [False, False, True, True, True]
    assert out.sequences[2:, it.skip() :].eq(it.model.generation_config.pad_token_id).all()


@pytest.mark.parametrize("name", ["smollm", *TINY])
def test_a_model_s_sampling_defaults_cost_no_beam(name, monkeypatch):
    it, trie = subject(name), Trie.from_sequences(random_ids(200))
    config = copy.deepcopy(it.model.generation_config)
    config.update(do_sample=True, top_k=20, top_p=0.8, temperature=0.7)
    monkeypatch.setattr(it.model, "generation_config", config)
    generated = it.items(generate(it.model, trie, 50).sequences)
    searched = [hit.token_ids for hit in search(it.model, trie, [PROMPT], num_beams=50)[0]]
    for items in (generated, searched):
        assert len(set(map(tuple, items))) == 50
        assert all(item in trie for item in items)


def test_a_forced_eos_cuts_no_item():
    it, ids = subject("tiny-bart"), random_ids(20)
    out = generate(it.model, Trie.from_sequences(ids), 4, max_new_tokens=it.budget(3))
    assert all(item in ids for item in it.items(out.sequences))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"encoder_repetition_penalty": 3.0},
        {"bad_words_ids": [[101]]},
        {"sequence_bias": [[[103], 9.0]]},
        {"renormalize_logits": True},
        {"use_cache": False},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": [100, 101]},
        {"remove_invalid_values": True},
        {"prefix_allowed_tokens_fn": lambda batch, _: [0, *range(100 + batch, 112, 2)]},
    ],
)
def test_honours_the_options_of_stock_beam_search(name, options):
    it, prompts = subject(name), [[100, 101], [102, 103, 104]]
    trie = Trie.from_sequences(random_ids(9000, codes=8))
    options = options | {"max_new_tokens": it.budget(3), "forced_eos_token_id": None}
    ours = generate(it.model, trie, 4, it.pad(prompts), **options)
    stock = it.model.generate(
        **it.pad(prompts),
        num_beams=4,
        num_return_sequences=4,
        logits_processor=[TrieLogitsProcessor.for_model(it.model, trie)],
        **options,
    )
    assert ours.sequences.tolist() == stock.tolist()


def test_a_ban_drops_an_item_but_the_trie_wins_where_nothing_is_left():
    it = subject("tiny-llama")
    out = generate(it.model, Trie.from_sequences([[5], [5, 6]]), 2, min_new_tokens=2)
    assert it.items(out.sequences[out.sequences_scores.isfinite()]) == [[5, 6]]
    with pytest.warns(UserWarning, match="The trie wins") as caught:
        out = generate(it.model, Trie.from_sequences([[5], [7, 6]]), 2, min_new_tokens=5)
    assert sorted(it.items(out.sequences)) == [[5], [7, 6]]
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_an_unset_length_covers_the_longest_item_and_a_set_one_holds():
    it, trie = subject("tiny-llama"), Trie.from_sequences([[5] * 25, [6]])
    for length, count in ({}, 2), ({"max_new_tokens": 20}, 1), ({"max_length": 20}, 1):
        out = generate(it.model, trie, 2, **{"max_new_tokens": None} | length)
        assert out.sequences_scores.isfinite().sum() == count


def test_the_length_penalty_is_0_unless_it_is_set_anywhere(monkeypatch):
    model, trie = subject("tiny-llama").model, Trie.from_sequences([[5, 6]])
    config, ((hit,),) = transformers.GenerationConfig, search(model, trie, [PROMPT])

    def penalty(**options):
        return round(
            np.log2(hit.logprob / generate(model, trie, 2, **options).sequences_scores[0].item())
        )

    as_a_pipeline_s = model._prepare_generation_config(None)[0]
    assert penalty() == penalty(generation_config=config()) == 0
    assert penalty(generation_config=as_a_pipeline_s) == 0
    assert penalty(length_penalty=1.0) == penalty(generation_config=config(length_penalty=1.0)) == 1
    assert penalty(length_penalty=2.0) == 2
    monkeypatch.setattr(model.generation_config, "length_penalty", 1.0)
    assert penalty() == 1


@pytest.mark.parametrize("suffix", ["", "."])
def test_a_text_s_row_ends_with_eos_and_never_with_a_mark(suffix):
    it, names = subject("distilgpt2"), ["Paris", "New York", "Rome"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB["distilgpt2"])
    trie = Trie.from_strings(names, tokenizer, prefix=" ", suffix=suffix)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    (hits,), out = search(it.model, trie, **inputs), generate(it.model, trie, 3, inputs)
    assert it.items(out.sequences, 5) == [hit.token_ids for hit in hits]
    assert out.sequences[:, -1].tolist() == it.eos * 3
    parts = it.model.compute_transition_scores(out.sequences, out.scores, out.beam_indices)
    assert parts.sum(1).tolist() == pytest.approx([hit.logprob for hit in hits], abs=1e-3)
    longer = Trie.from_strings(["New York", "New"], tokenizer, prefix=" ", suffix=suffix)
    out = generate(it.model, longer, 2, inputs, min_new_tokens=2 + len(suffix))
    assert it.items(out.sequences[out.sequences_scores.isfinite()], 5) == [
        longer.sequences("New York")[0]
    ]


def test_prompt_embeddings_and_a_filled_cache():
    model, trie = subject("tiny-llama").model, Trie.from_sequences(MIXED)
    ids = torch.tensor([PROMPT])
    expected = generate(model, trie, 3).sequences
    embedded = generate(model, trie, 3, {"inputs_embeds": model.get_input_embeddings()(ids)})
    assert embedded.sequences.tolist() == expected[:, len(PROMPT) :].tolist()
    with torch.no_grad():
        output = model(ids[:, :2].repeat(3, 1))
    name = "cache" if "cache" in output else "past_key_values"  # In older releases.
    assert generate(model, trie, 3, **{name: output[name]}).sequences.tolist() == expected.tolist()


def test_a_prompt_that_leaves_no_room_is_refused():
    inputs = {"input_ids": torch.full((1, 1023), 5)}
    with refused("need 1,027 positions"):
        generate(subject("distilgpt2").model, Trie.from_sequences(MIXED), 2, inputs)


class Never(transformers.StoppingCriteria):
    pass


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"max_time": 1.0}, "max_time"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"do_sample": True, "min_p": 0.1}, "min_p"),
        ({"num_beam_groups": 2, "diversity_penalty": 1.0}, "diversity_penalty, num_beam_groups"),
        ({"penalty_alpha": 0.5}, "penalty_alpha"),
        ({"force_words_ids": [[5]]}, "force_words_ids"),
        ({"dola_layers": "low"}, "dola_layers"),
        ({"stopping_criteria": [Never()]}, "Never"),
    ],
)
def test_refuses_other_options_by_name(options, name):
    with refused(f"cannot honour {name}"):
        generate(subject("tiny-llama").model, Trie.from_sequences(MIXED), 2, **options)


# Fields that are honoured by the search, by `generate` before it starts, or by a logits processor.
HONOURED = frozenset(
    """
    bad_words_ids begin_suppress_tokens bos_token_id decoder_start_token_id do_sample
    encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id
    exponential_decay_length_penalty forced_bos_token_id length_penalty max_length
    max_new_tokens min_length min_new_tokens no_repeat_ngram_size num_beams num_return_sequences
    output_logits output_scores pad_token_id prefill_chunk_size remove_invalid_values
    renormalize_logits repetition_penalty return_dict_in_generate sequence_bias suppress_tokens
    temperature use_cache
    """.split()
)

# These would lose or cut items, or only tune a way of decoding that gives the same result.
SET_ASIDE = frozenset(
    """
    early_stopping forced_eos_token_id top_k top_p assistant_confidence_threshold
    assistant_early_exit assistant_ensemble_weight assistant_lookbehind is_assistant
    max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
    prompt_lookup_num_tokens speculation_type target_lookbehind use_mtp cache_config
    compile_config continuous_batching_config disable_compile max_cache_len
    """.split()
)


def test_every_field_of_the_generation_config_is_accounted_for_and_documented():
    fields = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    refused_fields = generation_fields.REFUSED | generation_fields.REFUSED_WHEN_SAMPLING
    known = [*HONOURED, *SET_ASIDE, *refused_fields]
    assert len(known) == len(set(known))
    assert fields - set(known) == {"transformers_version"}
    manual = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    for row, names in ("Set aside", SET_ASIDE), ("Refused", refused_fields):
        assert set(names) <= set(
            re.findall(r"`(\w+)`", "".join(re.findall(f"\\| {row}.*", manual)))
        )


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize(
    "own", [{"score_eos": False}, {"renormalize": "catalog"}, {"seed": 3}, {"seed": [3, 4]}]
)
def test_takes_the_options_that_generate_has_no_name_for(name, scores, own):
    it, prompts = subject(name), [[40, 41], PROMPT]
    trie, shared = Trie.from_sequences(MIXED + random_ids(50)), {"do_sample": "seed" in own}
    found = search(it.model, trie, prompts, num_beams=3, **shared, **own)
    out = generate(it.model, trie, 3, it.pad(prompts), own, output_scores=scores, **shared)
    expected = [hit.score for hits in found for hit in hits]
    assert out.sequences_scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_prefill_in_chunks_gives_the_same():
    it, trie = subject("tiny-llama"), Trie.from_sequences(MIXED)
    inputs = it.pad([PROMPT * 2, PROMPT])
    chunked = generate(it.model, trie, 3, inputs, prefill_chunk_size=3)
    expected = generate(it.model, trie, 3, inputs).sequences_scores.tolist()
    assert chunked.sequences_scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_no_item_within_the_limit_is_a_warning():
    with pytest.warns(UserWarning, match="no item fits"):
        out = generate(
            subject("tiny-llama").model, Trie.from_sequences([[5, 6]]), 2, max_new_tokens=1
        )
    assert out.sequences_scores.isneginf().all()


def test_a_list_as_the_forced_bos_is_its_one_token_or_is_refused():
    def generate(forced):
        method = TrieBeamSearch(Trie.from_sequences(MIXED))
        options = {"num_beams": 2, "max_new_tokens": 6, "forced_bos_token_id": forced}
        return subject("tiny-bart").model.generate(
            torch.tensor([PROMPT]), custom_generate=method, **options
        )

    assert generate([7]).tolist() == generate(7).tolist()
    with refused("forced_bos_token_id must be one token"):
        generate([7, 8])


def test_exact_and_widths_by_level_hold_in_generate_unless_it_needs_every_row():
    it, trie = subject("tiny-llama"), Trie.from_sequences(random_ids(300))
    options = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 4}
    for own in {"exact": True}, {"beam_widths": [1, 9]}:
        method, ids = TrieBeamSearch(trie, **own), torch.tensor([PROMPT])
        (hits,) = search(it.model, trie, ids, num_beams=2, **own)
        rows = it.model.generate(ids, custom_generate=method, **options)
        assert it.items(rows) == [hit.token_ids for hit in hits]
        with refused("cannot be combined with logits processors"):
            it.model.generate(ids, custom_generate=method, repetition_penalty=2.0, **options)
